"""What the user should know of their masks and splits before training."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from anysize.data.groups.findings import find_leaks
from anysize.data.masks.survey import Entry, class_pixels
from anysize.findings import Finding, count, some
from anysize.formats.settings import DataSettings
from anysize.structures import Schema


def on_files(entries: Sequence[Entry], exif: str) -> list[Finding]:
    rotated, assumed = "Rotated by EXIF, with", "stored" if exif == "stored" else "upright"
    other = "upright" if exif == "stored" else "stored"
    kinds: list[tuple[Literal["note", "warning"], str, Callable[[Entry], object]]] = [
        ("warning", "The mask has another size than its image, and is scaled to it", lambda entry: entry.stretched),
        ("note", f"{rotated} the mask drawn on the upright view", lambda entry: entry.view == "upright"),
        ("note", f"{rotated} the mask drawn on the stored view and turned alike", lambda entry: entry.view == "stored"),
        (
            "warning",
            f"{rotated} a mask that fits either view; the {assumed} one is taken (see data.exif={other})",
            lambda entry: entry.view == "either",
        ),
        ("note", "NaN or nodata pixels are left out of statistics, loss and scores", lambda entry: entry.measure.gaps),
        ("note", "No pixel is labelled", lambda entry: not entry.measure.pixels.any()),
    ]
    findings = []
    for level, text, applies in kinds:
        if names := tuple(entry.record.name for entry in entries if applies(entry)):
            findings.append(Finding(level, f"{text}: {count(len(names), 'image')}.", names))
    return findings


def on_repeats(splits: Mapping[str, Sequence[Entry]], settings: DataSettings) -> list[Finding]:
    return find_leaks(splits, settings.group)


def on_classes(splits: Mapping[str, Sequence[Entry]], schema: Schema) -> list[Finding]:
    present = {split: class_pixels(entries) > 0 for split, entries in splits.items()}
    anywhere = np.any(list(present.values()), axis=0)
    kinds = {
        "No pixels in any split": ~anywhere,
        "No pixels in train, so it cannot be learned": anywhere & ~present["train"],
        "No pixels in val, so it is not scored": present["train"] & ~present["val"],
    }
    names = [
        entry.name if entry.name.startswith("class ") else f"{entry.name} ({some([entry.value])})"
        for entry in schema.classes
    ]
    return [
        Finding("warning", f"{text}: {some((names[index] for index in np.flatnonzero(absent)), 20)}.")
        for text, absent in kinds.items()
        if absent.any()
    ]
