"""The table of an image's keypoints, and the keypoint names of a dataset with their heatmaps and flip pairs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from anysize.errors import InputError
from anysize.geometry import Size, Transform, Window
from anysize.settings import Settings
from anysize.structures.boxes import box_corners

UNLABELLED, OCCLUDED, VISIBLE = 0, 1, 2
"""COCO's visibility flags."""
OUTSIDE = 3
"""The flag of a point beyond the image or the crop. It is kept because part of its Gaussian may reach inside."""

Pair = tuple[str, str]

_MIN_OUTSIDE_REACH = 64
"""OUTSIDE points are kept up to the canvas's longer side away from it, and at least this many pixels."""
_BOX_MARGIN = 0.1
_ARRAY_COLUMNS = ("positions", "names", "objects", "visibility", "regions", "areas", "scores")
_SIDES = (("left", "right"), ("links", "rechts"), ("gauche", "droit"), ("izquierd", "derech"), ("左", "右"))
_L_AT_WORD_EDGE = re.compile(r"(?<![a-z])l|l(?![a-z])")


class PointCategory(Settings):
    """A category of objects with keypoints, as the dataset lists it."""

    id: int
    name: str
    keypoints: Annotated[tuple[str, ...], Field(min_length=1)]
    skeleton: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()
    """Pairs of indices into `keypoints`, counted from 0. COCO files count from 1."""


class PointNames(Settings):
    """The keypoint names of a dataset, which of them share a heatmap, and which swap places in a flip."""

    categories: Annotated[tuple[PointCategory, ...], Field(min_length=1)]
    channels: tuple[Annotated[tuple[str, ...], Field(min_length=1)], ...]
    """The keypoint names of each heatmap. A name may be in no heatmap."""
    flip_pairs: tuple[Pair, ...] = ()
    one_object: bool = False
    """True if no image contains more than one object."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not (names_each_once(self.channels, self.names) and names_each_once(self.flip_pairs, self.names)):
            raise ValueError("channels and flip_pairs may hold only the categories' keypoints, each at most once")
        if any(max(bone) >= len(category.keypoints) for category in self.categories for bone in category.skeleton):
            raise ValueError("a skeleton must hold indices into its category's keypoints, counted from 0")
        return self

    @property
    def names(self) -> list[str]:
        """Every name once. Categories that use the same name share its heatmap."""
        return names_of(self.categories)

    def channel_of(self) -> np.ndarray:
        """Return the heatmap channel of each name, or -1 for none, as (names,) int64."""
        channels = {name: index for index, channel in enumerate(self.channels) for name in channel}
        return np.array([channels.get(name, -1) for name in self.names], np.int64)

    def count_per_channel(self) -> np.ndarray:
        """Return how many of each category's keypoints are in each heatmap, as (categories, channels) int64."""
        categories = [set(category.keypoints) for category in self.categories]
        return np.array([[len(names.intersection(channel)) for channel in self.channels] for names in categories])

    def list_kinds(self) -> list[tuple[list[int], int]]:
        """Return the channels of each set of categories that share some, and the fewest that one of them has."""
        kinds: list[tuple[set[int], int]] = []
        for counts in self.count_per_channel():
            if channels := set(np.flatnonzero(counts).tolist()):
                shared = [(channels, len(channels)), *(kind for kind in kinds if kind[0] & channels)]
                kinds = [kind for kind in kinds if not kind[0] & channels]
                kinds.append((set().union(*(kind[0] for kind in shared)), min(kind[1] for kind in shared)))
        return [(sorted(channels), fewest) for channels, fewest in kinds]

    def mirror(self) -> np.ndarray:
        """Return the index of each name's flip partner, or of the name itself if it has none, as (names,) int64."""
        indices = {name: index for index, name in enumerate(self.names)}
        partners = dict(self.flip_pairs) | {second: first for first, second in self.flip_pairs}
        return np.array([indices[partners.get(name, name)] for name in indices], np.int64)

    def mirrored_channels(self) -> list[int] | None:
        """Return the channel that each heatmap becomes in a flip, or None if a flip would split or lose a heatmap."""
        channels = self.channel_of()
        moves = set(zip(channels.tolist(), channels[self.mirror()].tolist(), strict=True)) - {(-1, -1)}
        return [target for _, target in sorted(moves)] if len(moves) == len(self.channels) else None

    def unpaired_sides(self) -> list[str]:
        """Return the names in use that say left or right but have no flip partner."""
        paired = {name for pair in self.flip_pairs for name in pair}
        return [name for channel in self.channels for name in channel if name not in paired and _is_left_or_right(name)]


class LabelledObject(NamedTuple):
    """The keypoints of one object in a label file, in the image's continuous coordinates."""

    names: Sequence[int] | np.ndarray
    """(n,) indices into `PointNames.names`."""
    positions: np.ndarray
    """(n, 2) as (x, y). The position of an unlabelled point is ignored."""
    visibility: Sequence[int] | np.ndarray
    """(n,) COCO visibility flags."""
    box: tuple[float, float, float, float] | None = None
    """(left, top, right, bottom), if the file has one."""
    area: float | None = None


@dataclass(frozen=True, eq=False)
class Keypoints:
    """A flat table with a row for each keypoint of each object, whether it is labelled or not.

    It is not an (objects, K, 3) array, because categories differ in their keypoints, an object may have several points
    of one name, and an ungrouped point is an object by itself.
    """

    positions: np.ndarray
    """(P, 2) float64 as (x, y), with pixel centres at +0.5. They are NaN where UNLABELLED."""
    names: np.ndarray
    """(P,) int64 indices into `PointNames.names`."""
    objects: np.ndarray
    """(P,) int64: the row of each point's object in `Objects`."""
    visibility: np.ndarray
    """(P,) int64: UNLABELLED, OCCLUDED, VISIBLE or OUTSIDE."""
    regions: np.ndarray
    """(P, 4) boxes as (left, top, right, bottom), in which an unlabelled point may be. Its heatmap is not supervised
    there, and a detection there is not counted as false."""
    areas: np.ndarray
    """(P,) the area of each point's object in the source image, for OKS."""
    mirror: np.ndarray
    """The lookup table `PointNames.mirror()`."""
    channel_of: np.ndarray
    """The lookup table `PointNames.channel_of()`."""
    scores: np.ndarray | None = None
    """(P,) confidences from 0 to 1, in predictions."""

    @classmethod
    def of(
        cls, objects: Sequence[LabelledObject], names: PointNames, size: Size, *, visible_only: bool = False
    ) -> "Keypoints":
        """Build the table for an image of `size`. With `visible_only`, occluded points count as background."""
        parts = [_make_rows(entry, index, size) for index, entry in enumerate(objects)]
        rows = np.concatenate([np.empty((0, 10)), *parts])
        indices, object_indices, visibility = rows[:, 2:5].T.astype(np.int64)
        lookups = names.mirror(), names.channel_of()
        points = cls(rows[:, :2], indices, object_indices, visibility, rows[:, 5:9], rows[:, 9], *lookups)
        return (points[visibility != OCCLUDED] if visible_only else points).clip(size)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, which: np.ndarray | slice) -> "Keypoints":
        """Select points by indices, a slice or (P,) bools."""
        columns = {name: column[which] for name in _ARRAY_COLUMNS if (column := getattr(self, name)) is not None}
        return replace(self, **columns)

    def select_objects(self, rows: np.ndarray) -> "Keypoints":
        """Return the points of these objects, renumbered so that object `rows[i]` becomes object i."""
        order = np.argsort(self.objects, kind="stable")
        starts, ends = np.searchsorted(self.objects[order], [rows, rows + 1])
        objects = np.repeat(np.arange(len(rows)), ends - starts)
        offsets = np.arange(len(objects)) - np.searchsorted(objects, objects)
        return replace(self[order[starts[objects] + offsets]], objects=objects)

    @property
    def present(self) -> np.ndarray:
        """(P,) bool, true for the points that are labelled and inside the image."""
        return (self.visibility == OCCLUDED) | (self.visibility == VISIBLE)

    @property
    def channels(self) -> np.ndarray:
        """(P,) int64: each point's heatmap channel, or -1 for none."""
        return self.channel_of[self.names]

    def shift(self, down: int, right: int) -> "Keypoints":
        offset = np.array([right, down])
        return replace(self, positions=self.positions + offset, regions=self.regions + np.tile(offset, 2))

    def clip(self, size: Size) -> "Keypoints":
        """Mark the points beyond a canvas of `size` as OUTSIDE, and drop those that are too far away to affect it."""
        ends = np.array(size[::-1])
        beyond = np.maximum(-self.positions, self.positions - ends).max(axis=1)
        region_overlaps = (self.regions[:, :2] < ends).all(axis=1) & (self.regions[:, 2:] > 0).all(axis=1)
        kept = np.where(self.visibility == UNLABELLED, region_overlaps, beyond < max(*size, _MIN_OUTSIDE_REACH))
        return replace(self, visibility=np.where(beyond > 0, OUTSIDE, self.visibility))[kept]

    def crop(self, window: Window) -> "Keypoints":
        """Return the points clipped to `window`, in coordinates relative to its top left corner."""
        return self.shift(-window.top, -window.left).clip(window.size)

    def warp(self, transform: Transform) -> "Keypoints":
        """Return the points on the transform's canvas. Any reflection, a transpose included, swaps the flip pairs."""
        corners = transform.to_canvas(box_corners(self.regions))
        return replace(
            self,
            positions=transform.to_canvas(self.positions),
            names=self.mirror[self.names] if np.linalg.det(transform.matrix) < 0 else self.names,
            regions=np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1),
        ).clip(transform.canvas)

    def restrict_to(self, valid: np.ndarray) -> "Keypoints":
        """Mark the points as OUTSIDE where `valid` (H, W) is false."""
        present = np.flatnonzero(self.present)
        columns, rows = np.minimum(self.positions[present].astype(np.intp), np.array(valid.shape[::-1]) - 1).T
        visibility = self.visibility.copy()
        visibility[present[~valid[rows, columns]]] = OUTSIDE
        return replace(self, visibility=visibility)


def _make_rows(entry: LabelledObject, index: int, size: Size) -> np.ndarray:
    """Return (n, 10) rows of x, y, name, object, visibility, the four sides of the region, and area."""
    positions = np.array(entry.positions, np.float64).reshape(-1, 2)
    flags = np.where(np.isfinite(positions).all(axis=1), np.clip(entry.visibility, UNLABELLED, VISIBLE), UNLABELLED)
    positions[flags == UNLABELLED] = np.nan
    labelled = positions[flags != UNLABELLED]
    sides = np.ptp(labelled, axis=0) if len(labelled) else np.zeros(2)
    if entry.box is not None and entry.box[2] > entry.box[0] and entry.box[3] > entry.box[1]:
        low, high = np.reshape(entry.box, (2, 2))
        sides = high - low
        region = [*(low - _BOX_MARGIN * sides.max()), *(high + _BOX_MARGIN * sides.max())]
    elif sides.any():
        # The fewer points are labelled, the further the object may extend beyond them.
        reach = sides.max() * (len(positions) - 1) / (len(labelled) - 1)
        region = [*(labelled.min(axis=0) - reach), *(labelled.max(axis=0) + reach)]
    else:
        region = [0, 0, size[1], size[0]]
    shared = np.tile([*region, entry.area or np.prod(sides)], (len(positions), 1))
    return np.column_stack([positions, entry.names, np.full(len(positions), index), flags, shared])


def names_of(categories: Sequence[PointCategory]) -> list[str]:
    return list(dict.fromkeys(name for category in categories for name in category.keypoints))


def names_each_once(groups: Sequence[Sequence[str]], names: Sequence[str]) -> bool:
    """Return whether `groups`, such as flip pairs, contain only known names and none twice."""
    used = [name for group in groups for name in group]
    return len(set(used)) == len(used) and set(used) <= set(names)


def parse_groups(text: str, names: Sequence[str], key: str) -> tuple[tuple[str, ...], ...]:
    """Parse `a=b:c` into ((a, b), (c,)). Error messages name the setting `key`."""
    known = {name.strip(): name for name in names}
    parts = ([name.strip() for name in group.split("=") if name.strip()] for group in text.split(":"))
    groups = [group for group in parts if group]
    if unknown := [name for group in groups for name in group if name not in known]:
        raise InputError(f"{key}: there is no keypoint '{unknown[0]}'", f"The data has: {', '.join(names)}.")
    if not groups or not names_each_once(groups, list(known)):
        raise InputError(f"{key} must name some keypoints, and none twice", "Write it as a=b:c.")
    return tuple(tuple(known[name] for name in group) for group in groups)


def infer_flip_pairs(names: Sequence[str]) -> tuple[Pair, ...]:
    """Pair the names that differ only by side, as (left, right). It handles leftear, Left_Eye, LHip and paw_fl."""
    unpaired = {_split_words(name): name for name in names}
    pairs = []
    for name in names:
        words = _split_words(name)
        partner = next((other for other in _spell_as_right(words) if other in unpaired), None)
        if partner is not None and words in unpaired:
            pairs.append((unpaired.pop(words), unpaired.pop(partner)))
    return tuple(pairs)


def _split_words(name: str) -> str:
    """Return the name in lower case, with a space wherever camel case begins a word."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()


def _spell_as_right(words: str) -> Iterator[str]:
    yield from (words.replace(left, right) for left, right in _SIDES if left in words)
    yield from (f"{words[: match.start()]}r{words[match.end() :]}" for match in _L_AT_WORD_EDGE.finditer(words))


def _is_left_or_right(name: str) -> bool:
    words = _split_words(name)
    return any(side in words for pair in _SIDES for side in pair) or bool(re.search(r"(?<![a-z])[lr](?![a-z])", words))
