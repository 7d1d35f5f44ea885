"""From marks with keypoints to a model's channels, and to each image's Keypoints."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from anysize.data.annotated.classes import numbered, place_of
from anysize.data.annotated.documents import UNNAMED, Category, Mark, Tally
from anysize.errors import InputError
from anysize.findings import some
from anysize.formats.settings import DataSettings
from anysize.geometry import Size
from anysize.structures import Schema
from anysize.structures.keypoints import Keypoints, LabelledObject
from anysize.structures.point_names import Pair, PointCategory, PointNames, names_each_once, names_of, parse_groups


def joined(images: Sequence[list[Mark]], tally: Tally) -> Sequence[list[Mark]]:
    """Each image's loose points as one object, if there are several names and no image has one of them twice."""
    loose = [[mark for mark in marks if mark.loose] for marks in images]
    if any(len({mark.names for mark in own}) < len(own) for own in loose) or all(len(own) < 2 for own in loose):
        return images
    tally.add(
        "note", "No image has two ungrouped points of one name, so the points of an image are taken as one object."
    )
    for marks, own in zip(images, loose, strict=True):
        if own:
            rows = np.concatenate([mark.points for mark in own if mark.points is not None])
            whole = Mark(UNNAMED, names=tuple(mark.names[0] for mark in own), points=rows)
            marks[:] = [*(mark for mark in marks if not mark.loose), whole]
    return images


def point_categories(marks: Iterable[Mark], root: Path, tally: Tally) -> tuple[list[PointCategory], list[Pair] | None]:
    """The kinds of object that have points, and the flip pairs if the files give any."""
    used = dict.fromkeys((mark.category, mark.names) for mark in marks if mark.points is not None)
    if not used:
        raise InputError("no image that is used has keypoints", "Check the labels, or choose another split.", root)
    own: dict[str, list[Category]] = {}
    names: dict[str, dict[str, None]] = {}
    for category, listed in used:
        own.setdefault(category.name, []).append(category)
        names.setdefault(category.name, {}).update(dict.fromkeys(listed))
    categories = []
    for name, number in numbered((category for category, _ in used), tally).items():
        order = list(names[name])
        bones = dict.fromkeys(bone for category in own[name] for bone in category.skeleton if set(bone) <= set(order))
        skeleton = tuple((order.index(start), order.index(end)) for start, end in bones)
        categories.append(PointCategory(id=number, name=name, keypoints=tuple(order), skeleton=skeleton))
    pairs = list(dict.fromkeys(pair for category, _ in used for pair in category.flip_pairs or ()))
    return categories, pairs if pairs and names_each_once(pairs, names_of(categories)) else None


def point_schema(
    images: Sequence[Sequence[Mark]],
    categories: Sequence[PointCategory],
    pairs: list[Pair] | None,
    settings: DataSettings,
    tally: Tally,
) -> Schema:
    if settings.flip_pairs is not None:
        groups = (
            parse_groups(settings.flip_pairs, names_of(categories), "data.flip_pairs") if settings.flip_pairs else ()
        )
        if any(len(group) != 2 for group in groups):
            raise InputError("data.flip_pairs must name keypoints in twos", "Write it as left_ear=right_ear:a=b.")
        pairs = [(group[0], group[1]) for group in groups]
    kinds = {category.name for category in categories}
    single = all(sum(mark.category.name in kinds for mark in marks) <= 1 for marks in images)
    schema = Schema.of_keypoints(categories, settings.keypoints, pairs, one_object=single)
    if schema.keypoints and (unpaired := schema.keypoints.unpaired_sides()):
        cause = f"These keypoints name a side and have no twin, so images are not flipped: {some(unpaired)}."
        tally.add("note", f"{cause} --set data.flip_pairs=a=b:c=d pairs them.")
    return schema


def matched_names(own: Sequence[str], model: PointNames, root: Path, tally: Tally) -> dict[str, int]:
    """Each of the data's keypoints as an index into the model's."""
    known = model.names
    index = {name: place for name in own if (place := place_of(name, known)) is not None}
    nameless = any(all(name.isdecimal() for name in side) for side in (own, known))
    if nameless and len(own) == len(known) and set(own) != set(known):
        tally.add("warning", "The keypoints of the data or of the model have no names, and are matched in order.")
        return {name: place for place, name in enumerate(own)}
    if not index:
        cause = f"none of its keypoints ({some(own)}) is one of the model's ({some(known)})"
        raise InputError(cause, "Rename them in the labels.", root)
    if unknown := [name for name in own if name not in index]:
        tally.add("warning", f"The model does not know these keypoints, which are left out: {some(unknown)}.")
    if absent := [name for place, name in enumerate(known) if place not in index.values()]:
        tally.add("warning", f"The data does not label these keypoints of the model: {some(absent)}.")
    return index


class PointReader:
    """Makes an image's Keypoints. `index` gives each of the data's names its place among `names`."""

    def __init__(
        self, categories: Sequence[PointCategory], names: PointNames, index: Mapping[str, int], *, visible_only: bool
    ) -> None:
        self._names, self._index, self._visible_only = names, index, visible_only
        unseen = [place for place in range(len(names.names)) if place not in index.values()]
        self._expected = {
            category.name: [index[name] for name in category.keypoints if name in index] + unseen
            for category in categories
        }

    def __call__(self, marks: Sequence[Mark], size: Size) -> Keypoints:
        objects = [self._object(mark) for mark in marks if mark.category.name in self._expected]
        return Keypoints.of(
            [own for own in objects if len(own.names)], self._names, size, visible_only=self._visible_only
        )

    def _object(self, mark: Mark) -> LabelledObject:
        """With every keypoint of its kind: those that the file leaves out are unlabelled."""
        known = [place for place, name in enumerate(mark.names) if name in self._index]
        names = [self._index[mark.names[place]] for place in known]
        rows = np.zeros((0, 3)) if mark.points is None else mark.points[known]
        missing = [] if mark.loose else [place for place in self._expected[mark.category.name] if place not in names]
        rows = np.concatenate([rows, np.zeros((len(missing), 3))])
        box = None if mark.box is None else tuple(mark.box.ravel().tolist())
        return LabelledObject(names + missing, rows[:, :2], np.ceil(rows[:, 2]).astype(np.int64), box, mark.area)
