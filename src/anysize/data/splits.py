"""Which of the splits on disk is trained on, and which is scored."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from anysize.data.dataset import Dataset, Record
from anysize.data.history import ImageHistory, ImageUse
from anysize.errors import InputError, suggest
from anysize.findings import Finding, count
from anysize.formats.masks.names import canonical_split

T = TypeVar("T")


def with_training_split(on_disk: Mapping[str, list[T]]) -> tuple[dict[str, list[T]], list[Finding]]:
    """Return the splits, of which the first becomes `train` if none is."""
    if "train" in on_disk:
        return dict(on_disk), []
    (name, items), *others = on_disk.items()
    return {"train": items, **dict(others)}, [Finding("warning", f"There is no train split, so {name} is trained on.")]


def split_to_score(on_disk: Mapping[str, list[T]], split: str | None, root: Path) -> tuple[str, list[T], bool]:
    """Return the name and the items of the split, and whether it must still be held out of those, as in training."""
    name = canonical_split(split) if split else next((name for name in ("val", "test") if name in on_disk), "all")
    if name.casefold() == "all":
        return "all", list(dict.fromkeys(item for items in on_disk.values() for item in items)), False
    if name == "val" and name not in on_disk:
        return name, with_training_split(on_disk)[0]["train"], True
    if name not in on_disk:
        raise InputError(f"has no split '{split}'", suggest(name, {*on_disk, "all"}), root)
    return name, on_disk[name], False


class Selection(NamedTuple):
    """What `evaluate` scores."""

    split: str
    records: list[Record]
    excluded: tuple[str, ...]
    """The names of the images that were left out because they are, or adjoin, training images."""
    findings: list[Finding]


def select_to_score(dataset: Dataset, history: ImageHistory | None, split: str | None) -> Selection:
    """Leave the training images out of a dataset's one split, unless `split` asks for them."""
    ((name, records),) = dataset.splits.items()
    asked = canonical_split(split).casefold() if split else None
    if history is None:
        message = (
            "This model has no record of its training images, so they cannot be left out. "
            "If it was trained on some of these images, the scores are too high."
        )
        findings = [Finding("note", message)] if name in ("all", "train") else []
        return Selection(name, records, (), findings)
    uses = list(zip(records, history.look_up(records), strict=True))
    if not any(use.trained or use.regions or use.buffer for _, use in uses):
        return Selection("val" if _is_held_out_part(name, asked, uses) else name, records, (), [])
    if asked not in ("train", "all"):
        return _without_training_images(name, asked, uses, dataset.root)
    if asked == "train" and not {"train", "val"} <= dataset.found.keys():
        uses = [(_in_region(record, use, 0), use) for record, use in uses if use.trained or use.regions]
    trained = tuple(record.name for record, use in uses if use.trained or use.regions)
    message = (
        f"The model was trained on {len(trained):,} of the {count(len(uses), 'image')} that are scored, "
        "so the scores are higher than on new images."
    )
    return Selection(name, [record for record, _ in uses], (), [Finding("warning", message, trained)])


def _is_held_out_part(name: str, asked: str | None, uses: list[tuple[Record, ImageUse]]) -> bool:
    """Whether the images are not a validation split on disk, but stand for the one that the run held out."""
    if asked is not None:
        return asked == "val"
    return name == "all" and any(use.held_out or use.regions for _, use in uses)


def _in_region(record: Record, use: ImageUse, side: int) -> Record:
    """Limit the record of an image that was split by region to its training (0) or validation (1) region."""
    return record if use.regions is None else replace(record, region=use.regions[side])


def _without_training_images(
    name: str, asked: str | None, uses: list[tuple[Record, ImageUse]], root: Path
) -> Selection:
    records = [_in_region(record, use, 1) for record, use in uses if not (use.trained or use.buffer)]
    if not records:
        where = "here" if name == "all" else f"in the {name} split"
        cause = f"the model was trained on every image {where}, so its scores on them would be too high"
        raise InputError(cause, "Give images that it has not seen, or score these anyway with --split all.", root)
    findings = []
    if excluded := tuple(record.name for record, use in uses if use.trained):
        message = (
            f"The model was trained on {len(excluded):,} of the {count(len(uses), 'image')}, which are not scored."
        )
        level: Literal["note", "warning"] = "note" if name in ("all", "train") else "warning"
        findings.append(Finding(level, f"{message} --split all scores them too.", excluded))
    if adjoining := tuple(record.name for record, use in uses if use.buffer):
        message = f"Images that adjoin or overlap training images are not scored: {len(adjoining):,}."
        findings.append(Finding("note", message, adjoining))
    if banded := tuple(record.name for record, use in uses if use.regions and not use.trained):
        message = f"The model was trained on a part of {count(len(banded), 'image')}, and only the rest is scored."
        findings.append(Finding("note", message, banded))
    if _is_held_out_part(name, asked, uses):
        name = "val"
    return Selection("unseen" if name == "all" else name, records, excluded + adjoining, findings)
