"""Keypoints, with what is known of those that nobody labelled."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from anysize.geometry import Size, Transform, Window
from anysize.structures.point_names import PointNames

UNLABELLED, OCCLUDED, VISIBLE = 0, 1, 2
"""COCO's flags."""
OUTSIDE = 3
"""Beyond the image or cut off by a crop. It is absent, and stays only for the part of its Gaussian that reaches in."""

_LEAST_REACH = 64
_BOX_MARGIN = 0.1


class LabelledObject(NamedTuple):
    """One object of a label file, in the image's continuous coordinates."""

    names: Sequence[int] | np.ndarray
    """(n,) indices into `PointNames.names`."""
    positions: np.ndarray
    """(n, 2) as (x, y); NaN, or anything, where unlabelled."""
    visibility: Sequence[int] | np.ndarray
    """(n,) COCO's flags."""
    box: tuple[float, float, float, float] | None = None
    """(left, top, right, bottom), where the file has one."""
    area: float | None = None


@dataclass(frozen=True, eq=False)
class Keypoints:
    """Columns that are indexed together: a row for each keypoint of each object, labelled or not."""

    positions: np.ndarray
    """(N, 2) float64 as (x, y), with pixel centres at +0.5; NaN where UNLABELLED."""
    names: np.ndarray
    """(N,) int64 indices into `PointNames.names`."""
    objects: np.ndarray
    """(N,) int64, equal for the points of one object."""
    visibility: np.ndarray
    """(N,) int64: UNLABELLED, OCCLUDED, VISIBLE or OUTSIDE."""
    regions: np.ndarray
    """(N, 4) as (left, top, right, bottom): where the object may reach. An unlabelled point is somewhere in there,
    so its heatmap is not taught there, and a detection there is not counted as false."""
    areas: np.ndarray
    """(N,) the object's area in the source image, for OKS."""
    mirror: np.ndarray
    channel_of: np.ndarray
    """The tables of `PointNames`, by name."""
    valid: np.ndarray | None = None
    """(H, W) bool after `within`: false on the canvas's padding and nodata."""

    @classmethod
    def of(
        cls, objects: Sequence[LabelledObject], names: PointNames, size: Size, *, visible_only: bool = False
    ) -> "Keypoints":
        """The points of an image of `size`. With `visible_only`, an occluded point is background."""
        rows = np.concatenate([np.empty((0, 10)), *(_rows(entry, index, size) for index, entry in enumerate(objects))])
        labels, owners, visibility = rows[:, 2:5].T.astype(np.int64)
        tables = names.mirror(), names.channel_of()
        points = cls(rows[:, :2], labels, owners, visibility, rows[:, 5:9], rows[:, 9], *tables)
        return (points[visibility != OCCLUDED] if visible_only else points).crop(Window.of(size))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, which: np.ndarray | slice) -> "Keypoints":
        """The rows picked by indices, a slice or (N,) bools."""
        columns = (column.name for column in fields(self) if column.name not in ("mirror", "channel_of", "valid"))
        return replace(self, **{name: getattr(self, name)[which] for name in columns})

    @property
    def present(self) -> np.ndarray:
        """(N,) bool: labelled, and in the image."""
        return (self.visibility == OCCLUDED) | (self.visibility == VISIBLE)

    @property
    def channels(self) -> np.ndarray:
        """(N,) int64: each point's heatmap, or -1."""
        return self.channel_of[self.names]

    def crop(self, window: Window) -> "Keypoints":
        """The points counted from the corner of `window`. Those beyond it are OUTSIDE, or gone if they are far."""
        corner = np.array([window.left, window.top])
        moved = replace(self, positions=self.positions - corner, regions=self.regions - np.tile(corner, 2), valid=None)
        return moved._cut(window.size)

    def warp(self, frame: Transform) -> "Keypoints":
        """The points on the frame's canvas. Any mirroring, a transpose too, swaps the flip pairs."""
        corners = frame.to_canvas(self.regions[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])
        return replace(
            self,
            positions=frame.to_canvas(self.positions),
            names=self.mirror[self.names] if np.linalg.det(frame.matrix) < 0 else self.names,
            regions=np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1),
            valid=None,
        )._cut(frame.canvas)

    def within(self, valid: np.ndarray) -> "Keypoints":
        """The same points, OUTSIDE where `valid` (H, W) is false."""
        present = np.flatnonzero(self.present)
        columns, rows = np.minimum(self.positions[present].astype(np.intp), np.array(valid.shape[::-1]) - 1).T
        visibility = self.visibility.copy()
        visibility[present[~valid[rows, columns]]] = OUTSIDE
        return replace(self, visibility=visibility, valid=valid)

    def largest_share(self) -> float:
        counts = np.bincount(self.names[self.present])
        return float(counts.max() / counts.sum()) if len(counts) else 1.0

    def _cut(self, size: Size) -> "Keypoints":
        ends = np.array(size[::-1])
        beyond = np.maximum(-self.positions, self.positions - ends).max(axis=1)
        touches = (self.regions[:, :2] < ends).all(axis=1) & (self.regions[:, 2:] > 0).all(axis=1)
        kept = np.where(self.visibility == UNLABELLED, touches, beyond < max(*size, _LEAST_REACH))
        return replace(self, visibility=np.where(beyond > 0, OUTSIDE, self.visibility))[kept]


def _rows(entry: LabelledObject, index: int, size: Size) -> np.ndarray:
    """(n, 10): x, y, name, object, visibility, region and area."""
    positions = np.array(entry.positions, np.float64).reshape(-1, 2)
    flags = np.where(np.isfinite(positions).all(axis=1), np.clip(entry.visibility, UNLABELLED, VISIBLE), UNLABELLED)
    positions[flags == UNLABELLED] = np.nan
    known = positions[flags != UNLABELLED]
    sides = np.ptp(known, axis=0) if len(known) else np.zeros(2)
    if entry.box is not None and entry.box[2] > entry.box[0] and entry.box[3] > entry.box[1]:
        low, high = np.reshape(entry.box, (2, 2))
        sides = high - low
        region = [*(low - _BOX_MARGIN * sides.max()), *(high + _BOX_MARGIN * sides.max())]
    elif sides.any():
        # The fewer of its points are labelled, the less of the object they span.
        reach = sides.max() * (len(positions) - 1) / (len(known) - 1)
        region = [*(known.min(axis=0) - reach), *(known.max(axis=0) + reach)]
    else:
        region = [0, 0, size[1], size[0]]
    shared = np.tile([*region, entry.area or np.prod(sides)], (len(positions), 1))
    return np.column_stack([positions, entry.names, np.full(len(positions), index), flags, shared])
