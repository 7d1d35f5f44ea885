"""What the tracker knows of an object in one frame, whether it is a mask, a volume or a set of keypoints."""

import base64
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from anysize.geometry import Window
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects

Z_RANGE, VOXELS = "z_range", "voxels"
"""The columns of objects whose masks are volumes projected along Z: (N, 2) slices from the first to beyond the last,
and (N,) sizes."""


@dataclass(frozen=True, eq=False)
class Detection:
    points: np.ndarray
    """(K, 2) as (x, y): the keypoint of each name, with NaN for a hidden one, or the centre of a mask."""
    class_index: int
    mask: CroppedMask | None = None
    amount: float = 0.0
    """The pixels of a mask, or the voxels of a volume."""
    z_range: tuple[int, int] = (0, 1)

    @cached_property
    def is_seen(self) -> np.ndarray:
        return ~np.isnan(self.points[:, 0])

    @cached_property
    def centre(self) -> np.ndarray:
        return self.points[self.is_seen].mean(axis=0)

    @cached_property
    def size(self) -> float:
        """The diagonal of the points' box, or the diameter of a disc with the mask's area. It is at least a pixel."""
        if self.mask is not None:
            return 2 * (self.mask.area / np.pi) ** 0.5
        return max(float(np.hypot(*np.ptp(self.points[self.is_seen], axis=0))), 1.0)

    def share_points(self, later: "Detection") -> float:
        """Return the share of the fuller one's points that both have, counting at least one. It is 1 for masks."""
        return float(max((self.is_seen & later.is_seen).sum(), 1) / max(self.is_seen.sum(), later.is_seen.sum()))

    def measure_step(self, later: "Detection") -> np.ndarray:
        """Return the (x, y) motion to `later`. Points that only one of them has would shift a plain centre."""
        shared = self.is_seen & later.is_seen
        return (later.points[shared] - self.points[shared]).mean(axis=0) if shared.any() else later.centre - self.centre

    def measure_distance(self, later: "Detection", step: np.ndarray) -> float:
        """Return how far the points of `later` are from these after a motion by `step`, in pixels."""
        shared = self.is_seen & later.is_seen
        if not shared.any():
            # A lone point is no animal, so it continues only a point of the same name.
            are_lone = self.is_seen.sum() == later.is_seen.sum() == 1
            return np.inf if are_lone else float(np.hypot(*(later.centre - self.centre - step))) + self.size / 2
        in_plane = float(np.hypot(*(later.points[shared] - self.points[shared] - step).T).mean())
        # The slice step may be unknown, so an object counts as being as deep as it is wide.
        depth = max(self.z_range[1] - self.z_range[0], later.z_range[1] - later.z_range[0])
        return float(np.hypot(in_plane, (sum(later.z_range) - sum(self.z_range)) / 2 / depth * self.size))

    def measure_overlap(self, later: "Detection", step: np.ndarray) -> float:
        """Return the pixels or voxels that `later` shares with this mask after a motion by `step`."""
        if self.mask is None or later.mask is None:
            return 0.0
        right, down = np.rint(step).astype(int).tolist()
        area = CroppedMask(self.mask.window.shift(down, right), self.mask.mask).shared_area(later.mask)
        slices = min(self.z_range[1], later.z_range[1]) - max(self.z_range[0], later.z_range[0])
        return area * max(slices, 0) * min(self._fill, later._fill)

    @cached_property
    def _fill(self) -> float:
        """The share of a volume's projection, times its depth, that the volume fills. It is 1 for a mask."""
        assert self.mask is not None
        return self.amount / (self.mask.area * (self.z_range[1] - self.z_range[0]))

    def complete_from(self, earlier: "Detection") -> "Detection":
        """Give the hidden points the places that they had in `earlier`, moved with the object."""
        if self.is_seen.all():
            return self
        moved = earlier.points + earlier.measure_step(self)
        return replace(self, points=np.where(self.is_seen[:, None], self.points, moved))

    def to_json(self) -> list[Any]:
        mask = None
        if self.mask is not None:
            mask = [list(self.mask.window), base64.b64encode(np.packbits(self.mask.mask).tobytes()).decode()]
        return [self.points.tolist(), self.class_index, mask, self.amount, list(self.z_range)]

    @classmethod
    def from_json(cls, entry: list[Any]) -> "Detection":
        points, class_index, mask, amount, z_range = entry
        if mask is not None:
            mask = unpack_mask(Window(*mask[0]), base64.b64decode(mask[1]))
        return cls(np.array(points), class_index, mask, amount, tuple(z_range))


def unpack_mask(window: Window, bits: bytes) -> CroppedMask:
    """Undo `np.packbits` for a mask of the window's size."""
    mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=window.area)
    return CroppedMask(window, mask.view(bool).reshape(window.size))


def list_detections(objects: Objects) -> list[Detection]:
    """Return a detection for each row. An object of keypoints must have at least one."""
    classes = objects.classes.tolist()
    if objects.masks is None:
        return list(map(Detection, tabulate_points(objects), classes))
    amounts = objects.columns.get(VOXELS, objects.pixel_counts()).tolist()
    z_ranges = objects.columns.get(Z_RANGE, np.tile([0, 1], (len(objects), 1))).tolist()
    return [
        Detection(np.array([mask.centre()]), class_index, mask, amount, tuple(z_range))
        for mask, class_index, amount, z_range in zip(objects.patches(), classes, amounts, z_ranges, strict=True)
    ]


def tabulate_points(objects: Objects) -> np.ndarray:
    """Return (N, names, 2) positions, with NaN for absent points. The points of one name in an object are averaged."""
    assert objects.keypoints is not None
    points = objects.keypoints[objects.keypoints.present]
    sums = np.zeros((len(objects), len(points.channel_of), 3))
    np.add.at(sums, (points.objects, points.names), np.column_stack([points.positions, np.ones(len(points))]))
    return sums[:, :, :2] / np.where(sums[:, :, 2:] > 0, sums[:, :, 2:], np.nan)
