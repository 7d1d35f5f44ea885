"""The table of an image's objects, and searches for the objects that overlap."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import ArrayLike

from anysize.geometry import Size, Transform, Window
from anysize.structures.boxes import box_corners, boxes_to_windows, find_overlaps, shared_box_areas, windows_to_boxes
from anysize.structures.keypoints import UNLABELLED, Keypoints
from anysize.structures.masks import CroppedMask, PackedMasks

_ARRAY_COLUMNS = ("windows", "classes", "crowd", "scores", "areas", "given_boxes", "track_ids")


@dataclass(frozen=True, eq=False)
class Objects:
    """A table with a row for each object, like detectron2's `Instances`. Objects may overlap.

    All columns are indexed, cropped and warped together. An object stays in a crop if part of its mask does. In a
    table without masks, it stays if one of its keypoints does, and in one without either, if part of its box does.
    """

    windows: np.ndarray
    """(N, 4) int64 boxes as (top, left, height, width). They are tight around the masks."""
    masks: Sequence[np.ndarray] | None
    """Bool arrays, each the size of its window, and none empty. The sequence may decode each one on demand."""
    classes: np.ndarray
    """(N,) int64 indices into `Schema.classes` or, in keypoint data, into `Schema.keypoints.categories`."""
    crowd: np.ndarray
    """(N,) bool, true for a region of many objects. It is not supervised, and detections in it are ignored."""
    scores: np.ndarray | None = None
    """(N,) confidences from 0 to 1, in predictions."""
    areas: np.ndarray | None = None
    """(N,) areas as the label file gives them. COCO's metrics sort objects into sizes by these."""
    given_boxes: np.ndarray | None = None
    """(N, 4) float (left, top, right, bottom) as the label file gives them. COCO's box AP compares with these."""
    keypoints: Keypoints | None = None
    """The points of all objects. `keypoints.objects` gives each point's row in this table."""
    track_ids: np.ndarray | None = None
    """(N,) int64 ids that identify an object across video frames or slices. In labels, -1 is no id."""
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Further (N, ...) columns by name. Crops and warps do not change their values."""

    @classmethod
    def of(
        cls,
        cropped_masks: Iterable[CroppedMask | None],
        classes: ArrayLike,
        *,
        crowd: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        areas: ArrayLike | None = None,
    ) -> "Objects":
        """Build the table from masks that `CroppedMask.tight` made. An object whose mask is None is left out.

        The other arguments are read only after the last mask, so a generator of masks may fill them as it goes.
        """
        kept, windows, masks = _pack(cropped_masks)
        return cls(
            windows,
            masks,
            np.asarray(classes, np.int64)[kept],
            np.zeros(len(kept), bool) if crowd is None else np.asarray(crowd, bool)[kept],
            None if scores is None else np.asarray(scores, np.float64)[kept],
            None if areas is None else np.asarray(areas, np.float64)[kept],
        )

    @classmethod
    def of_keypoints(cls, keypoints: Keypoints, classes: ArrayLike | None = None) -> "Objects":
        """Build a table without masks, whose row i is object i of `keypoints`. All classes are 0 by default.

        An object's box encloses the pixels of its labelled points. It is empty if the object has none.
        """
        if classes is None:
            classes = np.zeros(keypoints.objects.max(initial=-1) + 1)
        classes = np.asarray(classes, np.int64)
        labelled = keypoints.visibility != UNLABELLED
        rows, pixels = keypoints.objects[labelled], np.floor(keypoints.positions[labelled]).astype(np.int64)
        boxes = np.zeros((len(classes), 4), np.int64)
        boxes[rows] = np.tile(pixels, 2)
        for axis in (0, 1):
            np.minimum.at(boxes[:, axis], rows, pixels[:, axis])
            np.maximum.at(boxes[:, axis + 2], rows, pixels[:, axis] + 1)
        return cls(boxes_to_windows(boxes), None, classes, np.zeros(len(classes), bool), keypoints=keypoints)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, which: np.ndarray | Sequence[int] | slice) -> "Objects":
        """Select rows by indices, a slice or (N,) bools."""
        is_listed = isinstance(which, np.ndarray) and which.dtype.kind == "i" and which.min(initial=0) >= 0
        rows, masks = np.asarray(which) if is_listed else np.arange(len(self))[which], self.masks
        if masks is not None:
            masks = masks.take(rows) if isinstance(masks, PackedMasks) else [masks[row] for row in rows.tolist()]
        return Objects(
            masks=masks,
            keypoints=None if self.keypoints is None else self.keypoints.select_objects(rows),
            columns={name: column[rows] for name, column in self.columns.items()},
            **{name: column[rows] for name in _ARRAY_COLUMNS if (column := getattr(self, name)) is not None},
        )

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) int64 boxes as (left, top, right, bottom), with the right and bottom excluded."""
        return windows_to_boxes(self.windows)

    def patch(self, index: int) -> CroppedMask:
        """Return one object's mask with its window."""
        assert self.masks is not None
        return CroppedMask(Window(*self.windows[index].tolist()), self.masks[index])

    def patches(self) -> Iterator[CroppedMask]:
        """Yield each object's mask with its window."""
        return map(self.patch, range(len(self)))

    def pack_masks(self) -> "Objects":
        """Return the table with lazy masks decoded once, and stored at one bit a pixel."""
        return replace(self, masks=_pack(self.patches())[2])

    def pixel_counts(self) -> np.ndarray:
        """Return the (N,) int64 areas of the masks."""
        return np.fromiter((cropped.area for cropped in self.patches()), np.int64, len(self))

    def find_overlapping(self, window: Window) -> np.ndarray:
        """Return the indices of the objects whose boxes overlap `window`."""
        top, left, height, width = self.windows.T
        in_rows = np.maximum(top, window.top) < np.minimum(top + height, window.bottom)
        in_columns = np.maximum(left, window.left) < np.minimum(left + width, window.right)
        return np.flatnonzero(in_rows & in_columns)

    def shift(self, down: int, right: int) -> "Objects":
        return replace(
            self,
            windows=self.windows + np.array([down, right, 0, 0]),
            given_boxes=None if self.given_boxes is None else self.given_boxes + np.array([right, down, right, down]),
            keypoints=None if self.keypoints is None else self.keypoints.shift(down, right),
        )

    def crop(self, window: Window) -> "Objects":
        """Return the objects inside `window`, in coordinates relative to its top left corner."""
        inside = self
        if self.masks is not None:
            inside = self[self.find_overlapping(window)].cut(lambda cropped: cropped.clip(window))
        return inside.shift(-window.top, -window.left)._clip(window.size)

    def warp(self, transform: Transform) -> "Objects":
        """Return the objects on the transform's canvas, without the label file's areas and boxes.

        A mask keeps the canvas pixels that it covers by at least half.
        """
        nearby = self if self.masks is None else self[self.find_overlapping(transform.source_window())]
        if not len(nearby):
            return nearby
        corners = transform.to_canvas(box_corners(nearby.boxes).astype(np.float64))
        # Rounding the bounds of the valid region keeps the pixels whose centres are in it.
        low = np.maximum(np.floor(corners.min(axis=1) + 1e-6), transform.valid.min(axis=0, initial=np.inf).round())
        high = np.minimum(np.ceil(corners.max(axis=1) - 1e-6), transform.valid.max(axis=0, initial=0).round())
        windows = boxes_to_windows(np.concatenate([np.minimum(low, high), high], axis=1).astype(np.int64))
        keypoints = None if nearby.keypoints is None else nearby.keypoints.warp(transform)
        warped = replace(nearby, windows=windows, keypoints=keypoints, areas=None, given_boxes=None)
        if nearby.masks is None:
            return warped._clip(transform.canvas)
        pairs = zip(nearby.patches(), windows.tolist(), strict=True)
        warped = warped._replace_masks(cropped.warp(transform, Window(*window)) for cropped, window in pairs)
        is_axis_aligned = np.count_nonzero(transform.matrix[:2, :2]) == 2
        return warped if is_axis_aligned else warped.restrict_to(transform.valid_mask())

    def restrict_to(self, valid: np.ndarray) -> "Objects":
        """Remove the mask pixels where `valid` (H, W) is false, and mark the points there as OUTSIDE."""
        objects = self if self.keypoints is None else replace(self, keypoints=self.keypoints.restrict_to(valid))
        if self.masks is None or valid.all():
            return objects
        return objects.cut(
            lambda cropped: CroppedMask.tight(cropped.mask & valid[cropped.window.slices], *cropped.window[:2])
        )

    def cut(self, trim: Callable[[CroppedMask], CroppedMask | None]) -> "Objects":
        """Replace each mask by the part that `trim` returns, and drop the objects for which it returns None.

        For an object that loses pixels, the mask's area and box replace those from the label file.
        """
        areas = array("q")

        def trim_masks() -> Iterator[CroppedMask | None]:
            for cropped in self.patches():
                if part := trim(cropped):
                    areas.extend((cropped.area, part.area))
                yield part

        cut = self._replace_masks(trim_masks())
        before, after = np.array(areas, np.int64).reshape(-1, 2).T
        if cut.areas is not None:
            cut = replace(cut, areas=np.where(before == after, cut.areas, after))
        if cut.given_boxes is not None:
            cut = replace(cut, given_boxes=np.where((before == after)[:, None], cut.given_boxes, cut.boxes))
        return cut

    def _replace_masks(self, cropped_masks: Iterable[CroppedMask | None]) -> "Objects":
        kept, windows, masks = _pack(cropped_masks)
        return replace(replace(self, masks=None)[kept], windows=windows, masks=masks)

    def _clip(self, size: Size) -> "Objects":
        """Limit the points and boxes to a canvas of `size`. Masks must be inside it already."""
        objects = self if self.keypoints is None else replace(self, keypoints=self.keypoints.clip(size))
        if self.masks is not None:
            return objects
        if objects.keypoints is None:
            objects = objects[objects.find_overlapping(Window.of(size))]
        else:
            objects = objects[np.unique(objects.keypoints.objects)]
        return replace(objects, windows=boxes_to_windows(np.clip(objects.boxes, 0, size[::-1] * 2)))


def _pack(cropped_masks: Iterable[CroppedMask | None]) -> tuple[np.ndarray, np.ndarray, PackedMasks]:
    """Return the indices, windows and packed form of the masks that are not None, unpacking one at a time."""
    indices, windows, masks = array("q"), array("q"), PackedMasks()
    for index, cropped in enumerate(cropped_masks):
        if cropped is not None:
            indices.append(index)
            windows.extend(cropped.window)
            masks.append(cropped.mask)
    return np.array(indices, np.intp), np.array(windows, np.int64).reshape(-1, 4), masks


def shared_mask_areas(first: Objects, second: Objects, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
    """Return how many pixels the masks `first[first_rows[i]]` and `second[second_rows[i]]` share, for each i."""
    pairs = zip(first_rows.tolist(), second_rows.tolist(), strict=True)
    return np.array([first.patch(row).shared_area(second.patch(other)) for row, other in pairs], np.int64)


def find_duplicates(objects: Objects, max_iou: float, *, across_classes: bool) -> np.ndarray:
    """Return (N,) bools for the objects that mask NMS suppresses. They must be sorted by descending score."""
    boxes, areas = objects.boxes, objects.pixel_counts()
    earlier, later = find_overlaps(boxes, boxes)
    total = areas[earlier] + areas[later]
    # This upper bound on the intersection rules out most pairs without reading their masks.
    bound = np.minimum(shared_box_areas(boxes[earlier], boxes[later]), np.minimum(areas[earlier], areas[later]))
    possible = (earlier < later) & (bound > max_iou * (total - bound))
    if not across_classes:
        possible &= objects.classes[earlier] == objects.classes[later]
    suppressed = np.zeros(len(objects), bool)
    for better, worse, summed_area in zip(earlier[possible], later[possible], total[possible], strict=True):
        if not (suppressed[better] or suppressed[worse]):
            shared = objects.patch(better).shared_area(objects.patch(worse))
            suppressed[worse] = shared > max_iou * (summed_area - shared)
    return suppressed


def find_covered(objects: Objects, max_share: float) -> np.ndarray:
    """Return (N,) bools for the objects that higher-scoring ones of the same class cover by over `max_share`.

    Such a mask is a duplicate, a fragment of an object, or a merge of several. It does not count as covering
    others. The objects must be sorted by descending score.
    """
    boxes = objects.boxes
    later, earlier = find_overlaps(boxes, boxes)
    possible = (earlier < later) & (objects.classes[earlier] == objects.classes[later])
    covered = np.zeros(len(objects), bool)
    for row, pairs in groupby(zip(later[possible], earlier[possible], strict=True), key=itemgetter(0)):
        cropped = objects.patch(row)
        uncovered = cropped.mask.copy()
        for better in (objects.patch(other) for _, other in pairs if not covered[other]):
            shared = cropped.window.intersect(better.window)
            uncovered[shared.relative_to(cropped.window).slices] &= ~better.part(shared)
        covered[row] = cropped.area - np.count_nonzero(uncovered) > max_share * cropped.area
    return covered
