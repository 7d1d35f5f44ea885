"""Choosing which images are trained on, which validate a run, and which `evaluate` scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from anysize.data.dataset import Dataset, Record
from anysize.data.groups.grouping import STACK_EVIDENCE, group_images
from anysize.data.groups.holdout import FEWEST_TO_HOLD_OUT, describe_holdout, hold_out, hold_out_images, split_by_region
from anysize.data.history import ImageHistory, ImageUse
from anysize.data.labelled_region import split_labelled_part
from anysize.data.survey import LabelReader, SurveyedImage
from anysize.errors import InputError, suggest
from anysize.findings import Finding, count
from anysize.formats.masks.names import canonical_split
from anysize.formats.settings import DataSettings
from anysize.io.overview import subsample
from anysize.structures import IGNORE
from anysize.structures.raster import Raster

T = TypeVar("T")
_Split = tuple[list[SurveyedImage], list[SurveyedImage], list[Finding]]
"""The training images, the validation images, and the findings on how they were chosen."""

_ALL_TRAINED = (
    "The starting weights were trained on every image that could be used for validation, so the validation scores "
    "are too high. Add labelled images that the model has not seen."
)


def with_training_split(on_disk: Mapping[str, list[T]]) -> tuple[dict[str, list[T]], list[Finding]]:
    """Return the splits. If there is no `train` split, the first one is renamed to `train`."""
    if "train" in on_disk:
        return dict(on_disk), []
    (name, items), *others = on_disk.items()
    # A folder that holds all labelled images is no split, whatever its name.
    finding = Finding("warning" if others else "note", f"There is no train split, so {name} is trained on.")
    return {"train": items, **dict(others)}, [finding]


def choose_validation(
    train: list[SurveyedImage],
    val: list[SurveyedImage] | None,
    reader: LabelReader,
    history: ImageHistory | None = None,
    split_by_name: Mapping[str, str] | None = None,
) -> _Split:
    """Use the splits on disk, or hold out a part of `train`. No image that `history` has trained on is validated on.

    `split_by_name` gives the earlier split of images that `history` cannot identify because they were edited.
    """

    def split(images: Sequence[SurveyedImage], known: Mapping[str, str]) -> _Split:
        return make_holdout(images, reader, reader.settings, known, reader.counts_pixels)

    if history is None:
        return (train, val, []) if val else split(train, {})
    if val:
        return train, *_leave_out_trained(val, history)
    uses = dict(zip(train, history.look_up([image.record for image in train]), strict=True))
    regions = {image: use.regions for image, use in uses.items() if use.regions}
    whole = [image for image in train if image not in regions and not uses[image].buffer]
    known = {}
    for image in whole:
        if uses[image].held_out or uses[image].trained:
            known[image.record.name] = "val" if uses[image].held_out else "train"
        elif split_by_name and image.record.name in split_by_name:
            known[image.record.name] = split_by_name[image.record.name]
    new = [image for image in whole if image.record.name not in known]
    train, val, findings = split(whole, known) if new or len(set(known.values())) > 1 else ([], [], [])
    if not (train and val):
        # Any new images share their source with training images, but they are still better for validation.
        train, val, findings = split(new, {}) if new else ([], [], [])
        train += [image for image in whole if known.get(image.record.name) == "train"]
        val += [image for image in whole if known.get(image.record.name) == "val"]
    if regions:
        train = [reader.limit_to_region(image, pair[0]) for image, pair in regions.items()] + train
        val = [reader.limit_to_region(image, pair[1]) for image, pair in regions.items()] + val
        message = f"The same strip as before is held out of {count(len(regions), 'image')}."
        findings.append(Finding("note", f"There is no validation split. {message}", topic="Splits"))
    if not (train and val):
        train, val, findings = split(whole, {})
    if any(known.get(image.record.name) == "train" for image in val):
        findings.append(Finding("warning", _ALL_TRAINED))
    # A resumed run, and each further process, draws the same samples only if the images come in the same order.
    position = {image.record.name: index for index, image in enumerate(uses)}
    train, val = (sorted(part, key=lambda image: position[image.record.name]) for part in (train, val))
    return train, val, findings


def _leave_out_trained(val: list[SurveyedImage], history: ImageHistory) -> tuple[list[SurveyedImage], list[Finding]]:
    uses = history.look_up([image.record for image in val])
    trained = {image for image, use in zip(val, uses, strict=True) if (use.trained or use.regions) and not use.held_out}
    if not trained:
        return val, []
    if len(trained) == len(val):
        return val, [Finding("warning", _ALL_TRAINED)]
    message = f"Validation leaves out {count(len(trained), 'image')} that the starting weights were trained on."
    names = tuple(sorted(image.record.name for image in trained))
    return [image for image in val if image not in trained], [Finding("warning", message, names)]


def make_holdout(
    images: Sequence[SurveyedImage],
    reader: LabelReader,
    settings: DataSettings,
    known: Mapping[str, str],
    has_background: bool = True,
) -> _Split:
    """Split images by group, or by region if there are very few. `has_background` says that class 0 is background.

    `known` maps the names of images that a run has used already to their split, `train` or `val`, which they keep.
    """
    by_name = sorted(images, key=lambda image: image.record.name)
    names = [image.record.name for image in by_name]
    classes = [image.record.class_locations.keys() for image in by_name]
    known_by_index = {index: known[name] for index, name in enumerate(names) if name in known}
    background = {0} if has_background else set()
    grouping = group_images(by_name, settings.group, background)
    has_given_groups = settings.group not in ("auto", "image", "none") and len(grouping.groups) > 1
    if _count_scenes(images, settings) < FEWEST_TO_HOLD_OUT and not known_by_index and not has_given_groups:
        return _hold_out_regions(images, reader, settings.val_share)
    if settings.group == "image" and STACK_EVIDENCE not in grouping.evidence:
        holdout = hold_out_images(grouping, classes, settings.val_share, known_by_index)
    else:
        holdout = hold_out(grouping, classes, background, settings.val_share, known_by_index)
    chosen, unused = ({by_name[index] for index in part} for part in (holdout.val, holdout.left_out))
    train = [image for image in images if image not in chosen and image not in unused]
    val = [image for image in images if image in chosen]
    return train, val, describe_holdout(names, grouping, holdout, settings.group)


def _count_scenes(images: Sequence[SurveyedImage], settings: DataSettings) -> int:
    """Count the different images. Dates of one place that share their labels count once, since they would leak."""
    different = len({image.statistics.fingerprint for image in images})
    if settings.group != "auto" or settings.label_rules == 1:
        return different
    places = set()
    for image in images:
        place, labels = image.statistics.sample.georeference, image.record.labels
        # With other labels, a tiling tool may have given each tile the georeference of the whole.
        if place is None or labels is None or labels.suffix.lower() not in (".geojson", ".shp", ".gpkg"):
            return different
        places.add((place, image.record.size, labels))
    return min(different, len(places))


def _hold_out_regions(images: Sequence[SurveyedImage], reader: LabelReader, share: float) -> _Split:
    train, val = [], []
    for image in images:
        overview = _make_overview(*reader.open_class_indices(image.record))
        if image.record.labelled_locations is None:
            train_region, val_region = split_by_region(overview, image.record.size, share)
        else:
            train_region, val_region = split_labelled_part(overview, image.record, share)
        train.append(reader.limit_to_region(image, train_region))
        val.append(reader.limit_to_region(image, val_region))
    part = sum(image.record.region.area for image in val) / sum(image.record.region.area for image in images)
    message = f"The data has no validation split and only {count(len(images), 'image')}, so a strip of "
    message += f"{'each' if len(images) > 1 else 'it'}, {part:.0%} of the area, is held out."
    return train, val, [Finding("note", message, topic="Splits")]


def _make_overview(image: Raster, labels: Raster) -> np.ndarray:
    """Return (h, w) class indices of about a megapixel, with IGNORE where the image has no data."""
    return np.where(image.valid(subsample(image)), subsample(labels)[:, :, 0], IGNORE).astype(np.int16)


def split_to_score(on_disk: Mapping[str, list[T]], split: str | None, root: Path) -> tuple[str, list[T], bool]:
    """Return the name and the items of the split, and whether a holdout must still be taken from them."""
    name = canonical_split(split) if split else next((name for name in ("val", "test") if name in on_disk), "all")
    if name.casefold() == "all":
        return "all", list(dict.fromkeys(item for items in on_disk.values() for item in items)), False
    if name == "val" and name not in on_disk:
        return name, with_training_split(on_disk)[0]["train"], True
    if name not in on_disk:
        raise InputError(f"has no split '{split}'", suggest(name, {*on_disk, "all"}), root)
    return name, on_disk[name], False


class AllTrainedError(InputError):
    """The model was trained on every image that could be scored."""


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
        uses = [(_in_region(record, use, "train"), use) for record, use in uses if use.trained or use.regions]
    trained = tuple(record.name for record, use in uses if use.trained or use.regions)
    message = (
        f"The model was trained on {len(trained):,} of the {count(len(uses), 'image')} that are scored, "
        "so the scores are higher than on new images."
    )
    return Selection(name, [record for record, _ in uses], (), [Finding("warning", message, trained)])


def _is_held_out_part(name: str, asked: str | None, uses: list[tuple[Record, ImageUse]]) -> bool:
    """Whether the images are not a validation split on disk, but the images that the run held out."""
    if asked is not None:
        return asked == "val"
    return name == "all" and any(use.held_out or use.regions for _, use in uses)


def _in_region(record: Record, use: ImageUse, split: Literal["train", "val"]) -> Record:
    """Limit the record of an image that was split by region to its region in `split`."""
    if use.regions is None:
        return record
    train, val = use.regions
    return replace(record, region=train if split == "train" else val)


def _without_training_images(
    name: str, asked: str | None, uses: list[tuple[Record, ImageUse]], root: Path
) -> Selection:
    records = [_in_region(record, use, "val") for record, use in uses if not (use.trained or use.buffer)]
    if not records:
        where = "here" if name == "all" else f"in the {name} split"
        cause = f"the model was trained on every image {where}, so its scores on them would be too high"
        raise AllTrainedError(cause, "Give images that it has not seen, or score these anyway with --split all.", root)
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
    if partly_trained := tuple(record.name for record, use in uses if use.regions and not use.trained):
        message = (
            f"The model was trained on a part of {count(len(partly_trained), 'image')}, and only the rest is scored."
        )
        findings.append(Finding("note", message, partly_trained))
    if _is_held_out_part(name, asked, uses):
        name = "val"
    return Selection("unseen" if name == "all" else name, records, excluded + adjoining, findings)
