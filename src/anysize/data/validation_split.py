"""Choosing the validation images of a run whose weights have seen some of the data before."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from anysize.data.dataset import Record
from anysize.data.history import ImageHistory, ImageUse
from anysize.data.masks.measure import measure
from anysize.data.masks.reader import Reader
from anysize.data.masks.survey import Entry
from anysize.findings import Finding, count
from anysize.geometry import Window

_Split = tuple[list[Entry], list[Entry], list[Finding]]
HoldOut = Callable[[Sequence[Entry], Mapping[str, str]], _Split]
"""Splits entries into (train, val, findings), given the sides that some of them must keep, by name."""

_EARLIER: ContextVar[tuple[ImageHistory, Mapping[str, str]] | None] = ContextVar("earlier", default=None)
_ALL_TRAINED = (
    "The starting weights were trained on every image that could be used for validation, so the validation scores "
    "are too high. Add labelled images that the model has not seen."
)


@contextmanager
def keeping_sides(history: ImageHistory | None, sides: Mapping[str, str] | None = None) -> Iterator[None]:
    """Data that is opened for training in here validates on no image that `history` has trained on.

    `sides` gives `train` or `val` by image name. It serves for images whose pixels were edited since.
    """
    token = _EARLIER.set(None if history is None else (history, sides or {}))
    try:
        yield
    finally:
        _EARLIER.reset(token)


def measure_region(entry: Entry, region: Window, reader: Reader) -> Entry:
    """The entry, limited to a region of its image."""
    record = entry.record
    opened = reader.opened(record.image, record.labels)
    found = measure(opened.image, opened.labels, region, len(entry.measure.pixels), record.name)
    return replace(entry, record=replace(record, region=region, class_locations=found.class_locations), measure=found)


def choose_validation(
    splits: Mapping[str, list[Entry]], hold_out: HoldOut, limit: Callable[[Entry, Window], Entry]
) -> _Split:
    """(train, val, findings) from the splits on disk. `limit` limits an entry to a region."""
    train, val = splits["train"], splits.get("val")
    earlier = _EARLIER.get()
    if earlier is None:
        return (train, val, []) if val else hold_out(train, {})
    history, sides = earlier
    if val:
        return train, *_without_trained(val, history)
    uses = dict(zip(train, history.look_up([entry.record for entry in train]), strict=True))
    regions = {entry: use.regions for entry, use in uses.items() if use.regions}
    whole = [entry for entry in train if entry not in regions and not uses[entry].buffer]
    known = {entry.record.name: side for entry in whole if (side := _side(uses[entry]) or sides.get(entry.record.name))}
    train, val, findings = _hold_out_around(whole, known, hold_out)
    if regions:
        train = [limit(entry, pair[0]) for entry, pair in regions.items()] + train
        val = [limit(entry, pair[1]) for entry, pair in regions.items()] + val
        message = (
            f"There is no validation split. The same band as before is held out of {count(len(regions), 'image')}."
        )
        findings.append(Finding("note", message))
    if not (train and val):
        train, val, findings = hold_out(whole, {})
    if any(known.get(entry.record.name) == "train" for entry in val):
        findings.append(Finding("warning", _ALL_TRAINED))
    # A resumed run, and each further process, draws the same samples only if the images come in the same order.
    position = {entry.record.name: index for index, entry in enumerate(uses)}
    train, val = (sorted(side, key=lambda entry: position[entry.record.name]) for side in (train, val))
    return train, val, findings


def buffer_records(pool: Sequence[Entry], splits: Mapping[str, Sequence[Entry]]) -> list[Record]:
    """The images of `pool` that came into neither the training nor the validation split."""
    used = {entry.record.image for name in ("train", "val") for entry in splits[name]}
    return [entry.record for entry in pool if entry.record.image not in used]


def _side(use: ImageUse) -> str | None:
    if use.held_out:
        return "val"
    return "train" if use.trained else None


def _hold_out_around(entries: list[Entry], known: Mapping[str, str], hold_out: HoldOut) -> _Split:
    """Split the entries so that those in `known` keep their side. A side may come out empty."""
    new = [entry for entry in entries if entry.record.name not in known]
    if new or len(set(known.values())) > 1:
        train, val, findings = hold_out(entries, known)
        if train and val:
            return train, val, findings
    # Any new images share their source with training images. They still serve better than those that were trained on.
    train, val, findings = hold_out(new, {}) if new else ([], [], [])
    train += [entry for entry in entries if known.get(entry.record.name) == "train"]
    val += [entry for entry in entries if known.get(entry.record.name) == "val"]
    return train, val, findings


def _without_trained(val: list[Entry], history: ImageHistory) -> tuple[list[Entry], list[Finding]]:
    uses = history.look_up([entry.record for entry in val])
    trained = {entry for entry, use in zip(val, uses, strict=True) if (use.trained or use.regions) and not use.held_out}
    if not trained:
        return val, []
    if len(trained) == len(val):
        return val, [Finding("warning", _ALL_TRAINED)]
    message = f"Validation leaves out {count(len(trained), 'image')} that the starting weights were trained on."
    names = tuple(sorted(entry.record.name for entry in trained))
    return [entry for entry in val if entry not in trained], [Finding("warning", message, names)]
