"""Objects from mask files: a value for each object, or values that are classes, whose connected parts are objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from anysize.data.annotated.documents import IGNORED, UNNAMED, Category, Document, Mark, Sheet, Tally
from anysize.data.annotated.id_evidence import CODE, Ids, evidence, sampled_pieces
from anysize.data.annotated.mask_runs import Regions, read_regions
from anysize.data.annotated.part_masks import part_marks
from anysize.data.annotated.pieces import pieces_of, spans_by_value
from anysize.data.annotated.shapes import Runs
from anysize.data.annotated.spans import Spans, union
from anysize.data.masks.census import take_census
from anysize.data.masks.classes import decide_classes
from anysize.data.masks.coding import ClassIndices, Coding
from anysize.data.masks.layout import Layout, find_layout
from anysize.data.masks.pairing import File, Pair
from anysize.data.masks.planes import BLANK, key_of, open_plane
from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.settings import DataSettings
from anysize.io.views import Stretched, held
from anysize.structures import IGNORE
from anysize.structures.raster import Raster

NAME = "masks"

_OBJECT_WORDS = ("instanceids", "segmentationobject", "instances", "instance", "_inst")
_READINGS = {
    "objects": "each value is one object",
    "classes": "values are classes, and each connected part is one object",
    "coded": f"a value is the class times {CODE}, plus the object's number",
}
_NONE = -2
"""Stands for a class index where there is no class."""


def read_id_masks(layout: Layout, settings: DataSettings, tally: Tally, task: str = "instance") -> list[Document]:
    own = _with_object_masks(layout, settings, tally) if task == "instance" else layout
    tally.others += own.findings
    if own.has_parts:
        marks = part_marks(own.pairs, task, settings, tally)
    else:
        marks = _marks(own, None if own is layout or layout.has_parts else layout, settings, tally)
    return [
        Document(pair.mask.path, NAME, [Sheet(pair.image.name, list(marks[pair]), image=pair.image.path, split=split)])
        for split, pairs in own.splits.items()
        for pair in pairs
        if pair in marks
    ]


def _with_object_masks(layout: Layout, settings: DataSettings, tally: Tally) -> Layout:
    """Where the images have masks of classes and masks of objects, the latter."""
    if settings.masks or settings.splits:
        return layout
    spare = [mask.name.casefold() for pair in layout.pairs for _, masks in pair.passed for mask in masks]
    for word in (word for word in _OBJECT_WORDS if any(word in name for name in spare)):
        try:
            return find_layout(layout.root, settings.model_copy(update={"masks": word}), layout.files)
        except InputError as error:
            tally.add("note", f"The files named '{word}' are not used: {error.cause}.")
    return layout


def _marks(layout: Layout, of_classes: Layout | None, settings: DataSettings, tally: Tally) -> dict[Pair, list[Mark]]:
    sample = sampled_pieces([pair.mask for pair in layout.pairs])
    values = {value for pieces in sample for value in pieces}
    ignored = {key_of(value) for value in settings.ignore or ()}
    if settings.ignore is None and {1, 255} <= values and 254 not in values and max(values) == 255:
        ignored = {255}
    ids = settings.ids
    if ids is None:
        ids, reason = evidence([{value: own[value] for value in own.keys() - ignored} for own in sample])
        if of_classes is not None and ids == "classes" and len(values - ignored) > 1:
            ids, reason = "objects", "they are named so, beside masks of classes"
        others = " or ".join(name for name in _READINGS if name != ids)
        message = f"In the masks, {_READINGS[ids]}, because {reason}; --set data.ids={others} reads them otherwise."
        tally.add("note", message)
    if ids == "classes":
        return _by_class(of_classes if of_classes and settings.ids is None else layout, settings, tally)
    if ignored and settings.ignore is None:
        tally.add("note", "The mask value 255 is ignored; --set data.ignore=[] makes it an object.")
    classes = _classes_beside(of_classes, settings, tally) if of_classes else None
    return _by_object(layout.pairs, ids, ignored, classes, tally)


@dataclass(frozen=True)
class _Classes:
    """Masks of classes, by their images."""

    masks: Mapping[File, File]
    coding: Coding
    categories: Sequence[Category]
    background: int
    findings: list[Finding]

    @classmethod
    def of(cls, layout: Layout, settings: DataSettings) -> "_Classes":
        census = take_census([pair.mask for pair in layout.pairs])
        # data.classes and data.names speak of the objects' categories, which leave out the background.
        plain = settings.model_copy(update={"classes": None, "names": None})
        schema, coding, findings = decide_classes(census, plain, layout.root, layout.others)
        categories = [Category(own.name, own.value if isinstance(own.value, int) else None) for own in schema.classes]
        background = _NONE if schema.background is None else schema.background
        return cls({pair.image: pair.mask for pair in layout.pairs}, coding, categories, background, findings)

    def labels(self, image: File) -> Raster:
        return ClassIndices(open_plane(self.masks[image].path, self.coding.by_colour).keys, self.coding)

    def commonest(self, labels: Raster, spans: Spans) -> int:
        under = labels.read(spans.window)[:, :, 0][spans.mask(spans.window)]
        return int(np.bincount(under - IGNORE).argmax()) + IGNORE


def _classes_beside(layout: Layout, settings: DataSettings, tally: Tally) -> _Classes | None:
    try:
        classes = _Classes.of(layout, settings)
    except InputError as error:
        tally.add("warning", f"The masks of classes are not used: {error.cause}.")
        return None
    tally.add("note", f"Each object takes its class from the mask of classes, such as {layout.pairs[0].mask.name}.")
    return classes


def _by_object(
    pairs: Sequence[Pair], ids: Ids, ignored: set[int], classes: _Classes | None, tally: Tally
) -> dict[Pair, list[Mark]]:
    def files(pair: Pair) -> list[Path]:
        return [file.path for file in (pair.mask, classes and classes.masks.get(pair.image)) if file]

    def find(pair: Pair) -> Regions:
        keys = open_plane(pair.mask.path, by_colour=False).keys
        labels = held(Stretched(classes.labels(pair.image), keys.size)) if classes and files(pair)[1:] else None
        for value, spans in spans_by_value(keys, 0).items():
            yield (value, classes.commonest(labels, spans) if classes and labels else _NONE), spans, keys.size

    results = read_regions(pairs, files, find, f"objects {classes and classes.coding.meaning}", tally)
    things = {value // CODE for own in results.values() for (value, _), _ in own if value >= CODE}

    def mark(value: int, index: int, shape: Runs) -> Mark | None:
        # A class's bare number marks a crowd of it; other small values are not objects.
        number, crowd = value // CODE or value, ids == "coded" and value < CODE
        if value in ignored or value == BLANK:
            return Mark(IGNORED, shape)
        if ids == "coded" and number not in things:
            return None
        if classes is None:
            return Mark(UNNAMED if ids == "objects" else Category(str(number), number), shape, crowd)
        if index in (IGNORE, _NONE, classes.background):
            return Mark(IGNORED, shape)
        category = classes.categories[index]
        return Mark(category if ids == "objects" else replace(category, id=number), shape, crowd)

    return {pair: [own for tag, shape in found if (own := mark(*tag, shape))] for pair, found in results.items()}


def _by_class(layout: Layout, settings: DataSettings, tally: Tally) -> dict[Pair, list[Mark]]:
    classes = _Classes.of(layout, settings)
    tally.others += classes.findings

    def find(pair: Pair) -> Regions:
        labels = classes.labels(pair.image)
        for index, parts in pieces_of(labels, classes.background, pair.mask.path).items():
            yield from (((0, index), part, labels.size) for part in ([union(parts)] if index == IGNORE else parts))

    context = f"classes {classes.coding.meaning} {classes.background}"
    return {
        pair: [Mark(IGNORED if index == IGNORE else classes.categories[index], shape) for (_, index), shape in found]
        for pair, found in read_regions(layout.pairs, lambda pair: [pair.mask.path], find, context, tally).items()
    }
