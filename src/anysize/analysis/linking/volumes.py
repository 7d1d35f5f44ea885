"""The 3D objects of a z-stack, from the masks of its slices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import cv2
import numpy as np

from anysize.analysis.linking.detections import VOXELS, Z_RANGE
from anysize.analysis.linking.matching import measure_overlaps
from anysize.analysis.linking.sections import label_sections
from anysize.geometry import Window
from anysize.structures.boxes import find_overlaps
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects, shared_mask_areas

NUMBER = "number"
"""The column of an object's number in its `Volume`."""
_MIN_DEPTH_FOR_SPECKS = 3
"""An object in one slice is a speck if the typical object has this many. With thicker slices it is ordinary."""


class Volume:
    """M objects, numbered from 0 by their first slice. It keeps a few numbers for each mask, and reads three slices at
    a time, so `slices` may be on disk.

    The masks of a slice must have scores and must not overlap.
    """

    def __init__(self, slices: Sequence[Objects]) -> None:
        from scipy.sparse import csr_array

        self._slices, self._starts = slices, [0]
        rows, recent = [np.empty((0, 6))], list[Objects]()
        edges = [[np.empty((3, 0), np.int64)] for _ in range(2)]
        for z, objects in enumerate(slices):
            assert objects.scores is not None
            centres = np.reshape([mask.centre() for mask in objects.patches()], (-1, 2))
            rows.append(
                np.column_stack(
                    [np.full(len(objects), z), objects.pixel_counts(), objects.classes, objects.scores, centres]
                )
            )
            for back, earlier in enumerate(recent):
                first, second, shared = measure_overlaps(earlier, objects)
                edges[back].append(np.stack([first + self._starts[z - 1 - back], second + self._starts[z], shared]))
            recent = [objects, *recent[:1]]
            self._starts.append(self._starts[-1] + len(objects))
        table = np.concatenate(rows)
        depths, areas, classes = table[:, :3].T.astype(np.int64)
        near, far = (
            csr_array((shared, (first, second)), shape=(len(table), len(table)))
            for first, second, shared in (np.concatenate(parts, axis=1) for parts in edges)
        )
        labels = label_sections(areas, table[:, 4:], near, far) if len(table) else np.empty(0, np.int64)
        self._labels = _drop_specks(labels, depths, areas * table[:, 3], len(slices))
        kept = self._labels >= 0
        labels, areas, weights = self._labels[kept], areas[kept], (areas * table[:, 3])[kept]
        self.scores = np.bincount(labels, weights) / np.bincount(labels, areas)
        """(M,) the mean score of each object's voxels."""
        votes = np.zeros((len(self), classes.max(initial=0) + 1))
        np.add.at(votes, (labels, classes[kept]), weights)
        self.classes = votes.argmax(axis=1)
        self.z_ranges = _find_ranges(labels, depths[kept])
        """(M, 2) from each object's first slice to beyond its last."""
        self.voxels = np.bincount(labels, areas).astype(np.int64)
        """(M,) not counting the slices that are filled in."""

    def __len__(self) -> int:
        return len(self.scores)

    def find_counted(self, threshold: float, min_voxels: float) -> np.ndarray:
        """Return the numbers of the objects that reach a score and a size."""
        return np.flatnonzero((self.scores >= threshold) & (self.voxels >= min_voxels))

    def list_objects(self, numbers: np.ndarray) -> Objects:
        """Return a table of these objects without masks, for `read_slice`. Their ids count from 1."""
        return Objects(
            np.zeros((len(numbers), 4), np.int64),
            None,
            self.classes[numbers],
            np.zeros(len(numbers), bool),
            self.scores[numbers],
            track_ids=np.arange(len(numbers)) + 1,
            columns={NUMBER: numbers, Z_RANGE: self.z_ranges[numbers], VOXELS: self.voxels[numbers]},
        )

    def project(self, numbers: np.ndarray) -> Objects:
        """Return the same table with each object's outline as seen along Z, which is what the tracker follows."""
        masks: dict[int, CroppedMask] = {}
        for z in range(len(self._slices)):
            for label, mask in self._join_sections(z).items():
                masks[label] = _unite(masks[label], mask) if label in masks else mask
        outlines = Objects.of(map(masks.get, numbers.tolist()), numbers)
        return replace(self.list_objects(numbers), windows=outlines.windows, masks=outlines.masks)

    def read_slice(self, z: int, chosen: Objects) -> Objects:
        """Return the rows of `chosen`, from `list_objects` or `project`, that are in a slice, with their masks there.

        They are sorted by descending score.
        """
        masks, numbers = self._join_sections(z), chosen.columns[NUMBER]
        rows = np.flatnonzero((self.z_ranges[numbers, 0] <= z) & (z < self.z_ranges[numbers, 1]))
        # A mask that is filled in comes last, and so takes no pixel from one that was predicted.
        is_missed = np.array([number not in masks for number in numbers[rows].tolist()], bool)
        rows = rows[np.argsort(is_missed, kind="stable")]
        if is_missed.any():
            above, below = self._join_sections(z - 1), self._join_sections(z + 1)
            masks |= {n: _interpolate(above[n], below[n]) for n in numbers[rows].tolist() if n not in masks}
        found = Objects.of(map(masks.get, numbers[rows].tolist()), rows)
        objects = replace(chosen[rows], windows=found.windows, masks=found.masks)
        objects = separate(objects) if is_missed.any() else objects
        return objects[np.argsort(-self.scores[objects.columns[NUMBER]], kind="stable")]

    def sum_sections(self, values: np.ndarray) -> np.ndarray:
        """Return (M,) sums of `values`, which has an entry for each mask of each slice in turn."""
        return np.bincount(self._labels + 1, values, len(self) + 1)[1:]

    def _join_sections(self, z: int) -> dict[int, CroppedMask]:
        parts: dict[int, list[CroppedMask]] = {}
        labels = self._labels[self._starts[z] : self._starts[z + 1]].tolist()
        for label, mask in zip(labels, self._slices[z].patches(), strict=True):
            if label >= 0:
                parts.setdefault(label, []).append(mask)
        return {label: reduce(_unite, masks) for label, masks in parts.items()}


def separate(objects: Objects, is_weak: np.ndarray | None = None) -> Objects:
    """Give each shared pixel to the earlier object, and drop those that keep none.

    One that `is_weak` (N,) is dropped if it loses half of its pixels, and then takes none from others.
    """
    later, earlier = find_overlaps(objects.boxes, objects.boxes)
    is_hidden = earlier < later
    is_hidden[is_hidden] = shared_mask_areas(objects, objects, later[is_hidden], earlier[is_hidden]) > 0
    later, earlier = later[is_hidden], earlier[is_hidden]
    if not len(later):
        return objects
    starts, is_kept = np.searchsorted(later, np.arange(len(objects) + 1)), np.ones(len(objects), bool)

    def trim_masks() -> Iterator[CroppedMask | None]:
        for row, cropped in enumerate(objects.patches()):
            remaining = cropped.mask.copy()
            for other in (objects.patch(index) for index in earlier[starts[row] : starts[row + 1]] if is_kept[index]):
                shared = cropped.window.intersect(other.window)
                remaining[shared.relative_to(cropped.window).slices] &= ~other.part(shared)
            is_kept[row] = np.count_nonzero(remaining) > (
                cropped.area / 2 if is_weak is not None and is_weak[row] else 0
            )
            yield CroppedMask.tight(remaining, *cropped.window[:2]) if is_kept[row] else None

    trimmed = Objects.of(trim_masks(), objects.classes)
    return replace(objects[is_kept], windows=trimmed.windows, masks=trimmed.masks)


def _find_ranges(labels: np.ndarray, depths: np.ndarray) -> np.ndarray:
    ranges = np.tile([np.iinfo(np.int64).max, 0], (labels.max(initial=-1) + 1, 1))
    np.minimum.at(ranges[:, 0], labels, depths)
    np.maximum.at(ranges[:, 1], labels, depths + 1)
    return ranges


def _drop_specks(labels: np.ndarray, depths: np.ndarray, weights: np.ndarray, slices: int) -> np.ndarray:
    """Return the sections' labels with -1 for specks, and the others renumbered by their first section."""
    kept = np.flatnonzero(labels >= 0)
    first, end = _find_ranges(labels[kept], depths[kept])[labels[kept]].T
    if weights[kept][end - first >= _MIN_DEPTH_FOR_SPECKS].sum() > weights[kept].sum() / 2:
        # An object in the first or the last slice may continue outside the stack.
        kept = kept[(end - first > 1) | (first == 0) | (end == slices)]
    _, first_sections, inverse = np.unique(labels[kept], return_index=True, return_inverse=True)
    renumbered = np.full(len(labels), -1)
    renumbered[kept] = np.argsort(np.argsort(first_sections))[inverse]
    return renumbered


def _align(first: CroppedMask, second: CroppedMask) -> tuple[Window, np.ndarray]:
    """Return the window around two masks, and both as (2, h, w) in it."""
    one, other = first.window, second.window
    window = Window.between(
        min(one.top, other.top), min(one.left, other.left), max(one.bottom, other.bottom), max(one.right, other.right)
    )
    planes = np.zeros((2, *window.size), bool)
    for plane, cropped in zip(planes, (first, second), strict=True):
        plane[cropped.window.relative_to(window).slices] = cropped.mask
    return window, planes


def _unite(first: CroppedMask, second: CroppedMask) -> CroppedMask:
    window, planes = _align(first, second)
    return CroppedMask(window, planes[0] | planes[1])


def _interpolate(first: CroppedMask, second: CroppedMask) -> CroppedMask:
    """Return the shape halfway between two masks that overlap, by their signed distances from the outline."""
    window, planes = _align(first, second)
    depth = np.zeros((window.height + 2, window.width + 2), np.float32)
    for plane in np.pad(planes, ((0, 0), (1, 1), (1, 1))).view(np.uint8):
        depth += cv2.distanceTransform(plane, cv2.DIST_L2, 3) - cv2.distanceTransform(1 - plane, cv2.DIST_L2, 3)
    between = CroppedMask.tight(depth[1:-1, 1:-1] > 0, window.top, window.left)
    assert between is not None
    return between
