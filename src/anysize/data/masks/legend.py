"""Fitting the classes that a file or a well-known dataset names to the values that the masks hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from anysize.data.formats import ade20k, cityscapes, voc
from anysize.data.masks.census import Census
from anysize.data.masks.class_files import Label, find_class_files, promises_classes, read_class_file
from anysize.data.masks.naming import words
from anysize.data.masks.planes import COLOUR, key_of, value_of
from anysize.data.masks.strays import Meant, gaps
from anysize.data.masks.tally import NOISE
from anysize.errors import InputError
from anysize.findings import Finding, count, some
from anysize.formats.settings import DataSettings

_WELL_KNOWN = (cityscapes, voc, ade20k)
_VOID_NAMES = {"void", "ignore", "ignored", "unlabeled", "unlabelled", "unannotated", "unknown", "nodata", "dontcare"}
_BACKGROUND_NAMES = {"background", "bg", "backdrop", "nothing", "none"}


def is_background(name: str) -> bool:
    return "".join(words(name)) in _BACKGROUND_NAMES


@dataclass(frozen=True)
class Legend:
    labels: dict[int, Label] = field(default_factory=dict)
    """By key, in class order."""
    findings: list[Finding] = field(default_factory=list)

    def voids(self) -> list[int]:
        named = [key for key, label in self.labels.items() if "".join(words(label.name)) in _VOID_NAMES]
        # Beside a single class, "unlabelled" is what the class is told from.
        return named if len(self.labels) - len(named) > 1 else [key for key in named if key]


def find_legend(census: Census, meant: Meant, settings: DataSettings, root: Path, files: Sequence[Path]) -> Legend:
    """The first class file that fits the masks, completed by what is known of the dataset."""
    given = settings.class_file
    if given is not None and given.casefold() == "none":
        return Legend()
    findings: list[Finding] = []
    source, labels, fit = "", [], {}
    for path in find_class_files(files) if given is None else [root / Path(given).expanduser()]:
        try:
            own = read_class_file(path)
            if own or given or promises_classes(path):
                source, labels, fit = path.name, own, _fitted(own, census, meant, settings, path)
                break
        except InputError as error:
            if given:
                raise
            findings.append(Finding("warning", f"Class names not used: {error}", (str(path),)))
    mask = next(iter(census.held)).path
    for dataset in _WELL_KNOWN:
        known = {label.number: label for label in dataset.labels(mask, labels) if label.number is not None}
        if known and set(meant.keys) - {255} <= known.keys():
            source, fit = f"{dataset.NAME}'s conventions", known
    if not fit:
        return Legend(findings=findings)
    findings = [Finding("note", f"The classes are named by {source}; --set data.class_file=none leaves them unnamed.")]
    if unnamed := [key for key in meant.beside(list(fit)) if key not in fit and key not in (0, 255)]:
        message = f"The masks also hold {some(map(value_of, unnamed))}, not named by {source}; see data.ignore."
        findings.append(Finding("warning", message, tuple(file.name for file in census.holders(unnamed))))
    return Legend(fit, findings)


def _fitted(
    labels: Sequence[Label], census: Census, meant: Meant, settings: DataSettings, path: Path
) -> dict[int, Label]:
    """The reading that names the most values. It must name more than half, 0 and 255 apart."""
    if not labels:
        raise InputError("it names no classes", "Write one name a line, or a name with each value or colour.", path)
    found = np.array(meant.keys, np.int64)
    telling = ~np.isin(found, (0, 255)) if len(found) > 2 else found != 0
    best: dict[int, Label] = {}
    most = (0, 0)
    for keys in _readings(labels, census, meant.keys, settings.reduce_zero_label):
        fit: dict[int, Label] = {}
        for key, label in zip(keys, labels, strict=True):
            if key is not None:
                fit.setdefault(key, label)
        named = gaps(found, list(fit)) <= (NOISE / 2 if meant.smeared else 0)
        score = int(named[telling].sum()), int(named.sum())
        if score > most and (2 * score[0] > telling.sum() or named.all()):
            best, most = fit, score
    if not best:
        values = some(map(value_of, meant.keys))
        cause = f"its {count(len(labels), 'name')} cannot be matched with the masks' values ({values})"
        raise InputError(cause, "Write each class's value or colour beside its name, or set data.names.", path)
    return best if max(best) >= COLOUR else dict(sorted(best.items()))


def _readings(
    labels: Sequence[Label], census: Census, found: list[int], from_one: bool
) -> Iterator[Sequence[int | None]]:
    """The key of each label, for each way in which the file may be meant, the likeliest first."""
    colours = [label.colour for label in labels]
    in_colour, palette = max(found, default=0) >= COLOUR, census.palette()
    if any(colours) and palette is not None:
        # A palette may repeat a colour, as its padding does black: an index in use comes first, then the lowest.
        order = sorted(range(len(palette)), key=lambda index: (index in found, -index))
        index_of = {int(palette[index]): index for index in order}
        yield [colour and index_of.get(key_of(colour)) for colour in colours]
    elif any(colours):
        keys = [colour and key_of(colour) for colour in colours]
        if in_colour or not set(found) - {0} - set(keys):
            yield keys
        if in_colour:
            yield [colour and key_of((colour[2], colour[1], colour[0])) for colour in colours]
    if in_colour:
        return
    numbers = [label.number for label in labels]
    if None not in numbers and len(set(numbers)) == len(numbers):
        # A list of objects that counts from 0, as YOLO's does, leaves out the masks' background.
        counts_objects = numbers == list(range(len(labels))) and len(labels) in found
        if not counts_objects:
            yield numbers
            if set(found) == {0, 255} and set(numbers) <= {0, 1}:
                yield [number and 255 for number in numbers]
            return
    yield from _by_position(labels, census, found, from_one)


def _by_position(labels: Sequence[Label], census: Census, found: list[int], from_one: bool) -> Iterator[Sequence[int]]:
    total, ids = len(labels), [key for key in found if key != 255 or len(found) == 2]
    starts_with_background = is_background(labels[0].name) if labels else False
    zero_dominates = census.tally.pixels[census.tally.keys == 0].sum() > census.tally.pixels.sum() / 2
    if total and labels[0].name == "__ignore__":
        yield [255, *range(total - 1)]
    elif from_one:
        yield range(1, total + 1)
    elif len(found) == total or len(ids) == total:
        yield found if len(found) == total else ids
    elif max(ids, default=0) < total or (starts_with_background and max(ids) == total):
        # Where the last class has no pixels, a list without the background cannot be told from one with it.
        if starts_with_background or not zero_dominates or 0 not in found:
            yield range(total)
    elif zero_dominates and not starts_with_background and (max(ids) == total or len(ids) == total + 1):
        yield range(1, total + 1) if max(ids) == total else [key for key in ids if key]
    elif 0 not in found and max(ids) == total:
        yield range(1, total + 1)
