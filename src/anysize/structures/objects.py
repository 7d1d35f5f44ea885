"""Objects, each with a mask that is held only within its own box."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anysize.geometry import Transform, Window
from anysize.structures.keypoints import Keypoints
from anysize.structures.masks import CroppedMask, PackedMasks


@dataclass(frozen=True, eq=False)
class Objects:
    """Columns that are indexed together. Objects may overlap, and none is empty."""

    windows: np.ndarray
    """(N, 4) int64 tight boxes as (top, left, height, width)."""
    masks: Sequence[np.ndarray]
    """Bool arrays, each of its window's size. The sequence may decode them when they are asked for."""
    classes: np.ndarray
    """(N,) int64 indices into `Schema.classes`."""
    crowd: np.ndarray
    """(N,) bool: a region of many objects, where nothing is taught or counted as wrong."""
    scores: np.ndarray | None = None
    """(N,) from 0 to 1, in predictions."""
    areas: np.ndarray | None = None
    """(N,) areas as the label file gives them. COCO's scores sort objects into sizes by these."""
    valid: np.ndarray | None = None
    """(H, W) bool after `within`: false on the canvas's padding and nodata."""
    given_boxes: np.ndarray | None = None
    """(N, 4) float (left, top, right, bottom) as the label file gives them. COCO's box AP compares with these."""
    keypoints: Keypoints | None = None
    """The objects' points, where they have any."""

    @classmethod
    def of_keypoints(cls, keypoints: Keypoints) -> "Objects":
        """Objects that have points and no masks."""
        return replace(cls.of([], []), keypoints=keypoints, valid=keypoints.valid)

    @classmethod
    def of(
        cls,
        patches: Iterable[CroppedMask | None],
        classes: Sequence[int] | np.ndarray,
        *,
        crowd: Sequence[bool] | np.ndarray | None = None,
        scores: Sequence[float] | np.ndarray | None = None,
        areas: Sequence[float] | np.ndarray | None = None,
    ) -> "Objects":
        """From tight patches, as `CroppedMask.tight` makes them. An object whose patch is None is left out.

        Masks are packed one at a time, and the other columns are read after the last.
        """
        indices, windows, masks = array("q"), array("q"), PackedMasks()
        for index, patch in enumerate(patches):
            if patch is not None:
                indices.append(index)
                windows.extend(patch.window)
                masks.append(patch.mask)
        kept = np.array(indices, np.intp)
        return cls(
            np.array(windows, np.int64).reshape(-1, 4),
            masks,
            np.asarray(classes, np.int64)[kept],
            np.zeros(len(kept), bool) if crowd is None else np.asarray(crowd, bool)[kept],
            None if scores is None else np.asarray(scores, np.float64)[kept],
            None if areas is None else np.asarray(areas, np.float64)[kept],
        )

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, which: np.ndarray | Sequence[int] | slice) -> "Objects":
        """The objects picked by indices, a slice or (N,) bools."""
        picked, masks = np.arange(len(self))[which], self.masks
        return Objects(
            self.windows[picked],
            masks.take(picked) if isinstance(masks, PackedMasks) else [masks[index] for index in picked.tolist()],
            self.classes[picked],
            self.crowd[picked],
            None if self.scores is None else self.scores[picked],
            None if self.areas is None else self.areas[picked],
            self.valid,
            None if self.given_boxes is None else self.given_boxes[picked],
        )

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) int64 as (left, top, right, bottom), the ends excluded."""
        corners = self.windows[:, [1, 0]]
        return np.concatenate([corners, corners + self.windows[:, [3, 2]]], axis=1)

    def patch(self, index: int) -> CroppedMask:
        return CroppedMask(Window(*self.windows[index].tolist()), self.masks[index])

    def patches(self) -> Iterator[CroppedMask]:
        return map(self.patch, range(len(self)))

    def pixel_counts(self) -> np.ndarray:
        """(N,) int64 areas of the masks."""
        return np.fromiter((patch.area for patch in self.patches()), np.int64, len(self))

    def touching(self, window: Window) -> np.ndarray:
        """Indices of the objects whose boxes reach into `window`."""
        top, left, height, width = self.windows.T
        rows = np.maximum(top, window.top) < np.minimum(top + height, window.bottom)
        return np.flatnonzero(rows & (np.maximum(left, window.left) < np.minimum(left + width, window.right)))

    def crop(self, window: Window) -> "Objects":
        """What lies in `window`, counted from its corner."""
        if self.keypoints is not None:
            return Objects.of_keypoints(self.keypoints.crop(window))
        return self[self.touching(window)].cut(lambda patch: patch.clip(window)).shift(-window.top, -window.left)

    def shift(self, down: int, right: int) -> "Objects":
        given = None if self.given_boxes is None else self.given_boxes + np.array([right, down, right, down])
        return replace(self, windows=self.windows + np.array([down, right, 0, 0]), valid=None, given_boxes=given)

    def warp(self, frame: Transform) -> "Objects":
        """The objects on the frame's canvas. One that covers no pixel by half is dropped."""
        if self.keypoints is not None:
            return Objects.of_keypoints(self.keypoints.warp(frame))
        near = self[self.touching(frame.source_window())]
        if not len(near):
            return replace(near, valid=None)
        corners = frame.to_canvas(near.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]].astype(np.float64))
        # Rounding the valid region's bounds keeps the pixels whose centres are in it.
        low = np.maximum(np.floor(corners.min(axis=1) + 1e-6), frame.valid.min(axis=0).round())
        high = np.minimum(np.ceil(corners.max(axis=1) - 1e-6), frame.valid.max(axis=0).round())
        bounds = np.concatenate([low[:, ::-1], high[:, ::-1]], axis=1).astype(np.int64)
        targets = (Window.between(*box.tolist()) for box in bounds)
        patches = (patch.warp(frame, target) for patch, target in zip(near.patches(), targets, strict=True))
        warped = Objects.of(patches, near.classes, crowd=near.crowd, scores=near.scores)
        upright = np.count_nonzero(frame.matrix[:2, :2]) == 2
        return warped if upright else replace(warped.within(frame.valid_mask()), valid=None)

    def within(self, valid: np.ndarray) -> "Objects":
        """The objects without their pixels where `valid` (H, W) is false."""
        if self.keypoints is not None:
            return Objects.of_keypoints(self.keypoints.within(valid))
        if valid.all():
            return replace(self, valid=valid)
        cut = self.cut(lambda patch: CroppedMask.tight(patch.mask & valid[patch.window.slices], *patch.window[:2]))
        return replace(cut, valid=valid)

    def largest_share(self) -> float:
        if self.keypoints is not None:
            return self.keypoints.largest_share()
        counts = np.bincount(self.classes, self.pixel_counts())
        return float(counts.max() / counts.sum()) if len(counts) else 1.0

    def cut(self, rest: Callable[[CroppedMask], CroppedMask | None]) -> "Objects":
        """What `rest` leaves of each object. For one that loses pixels, the mask's area and box replace the file's."""
        counts = np.zeros((len(self), 2), np.int64)

        def parts() -> Iterator[CroppedMask | None]:
            for index, patch in enumerate(self.patches()):
                part = rest(patch)
                counts[index] = patch.area, part.area if part else 0
                yield part

        cut = Objects.of(parts(), self.classes, crowd=self.crowd, scores=self.scores)
        kept = counts[:, 1] > 0
        before, after = counts[kept].T
        areas = None if self.areas is None else np.where(before == after, self.areas[kept], after)
        if self.given_boxes is not None:
            cut = replace(cut, given_boxes=np.where((before == after)[:, None], self.given_boxes[kept], cut.boxes))
        return replace(cut, areas=areas)
