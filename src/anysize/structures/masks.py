"""Object masks that are stored only within their bounding boxes."""

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from anysize.geometry import Transform, Window

_BLOCK_SIDE = 4096
"""Masks are warped in blocks, because OpenCV cannot warp an image with a side above 32,767."""
FULL_COVERAGE = 254
"""The value of a fully covered pixel. It is even, so that half coverage is a whole number."""


class CroppedMask(NamedTuple):
    """One object's mask, and its bounding window in the image."""

    window: Window
    mask: np.ndarray
    """A bool array the size of the window. It must not be modified."""

    @classmethod
    def tight(cls, mask: np.ndarray, top: int = 0, left: int = 0) -> "CroppedMask | None":
        """Crop the empty margins off a bool mask whose corner is at (top, left). Return None if it is empty."""
        rows = np.flatnonzero(mask.any(axis=1))
        if not len(rows):
            return None
        columns = np.flatnonzero(mask.any(axis=0))
        window = Window.between(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        # A view would keep the larger array alive.
        return cls(window.shift(top, left), mask if window.size == mask.shape else mask[window.slices].copy())

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask))

    def part(self, window: Window) -> np.ndarray:
        """Return a view of the mask in `window`, which must be inside `self.window` or be empty."""
        return self.mask[window.relative_to(self.window).slices]

    def clip(self, window: Window) -> "CroppedMask | None":
        """Return the part inside `window`, in the same coordinates, or None if there is none."""
        shared = self.window.intersect(window)
        return self if shared == self.window else CroppedMask.tight(self.part(shared), shared.top, shared.left)

    def shared_area(self, other: "CroppedMask") -> int:
        shared = self.window.intersect(other.window)
        return int(np.count_nonzero(self.part(shared) & other.part(shared)))

    def centre(self) -> tuple[float, float]:
        """Return the centre of mass (x, y), with pixel centres at +0.5."""
        columns, rows = np.count_nonzero(self.mask, axis=0), np.count_nonzero(self.mask, axis=1)
        x, y = (float(counts @ np.arange(len(counts)) / counts.sum()) + 0.5 for counts in (columns, rows))
        return self.window.left + x, self.window.top + y

    def warp(self, transform: Transform, target: Window) -> "CroppedMask | None":
        """Return the pixels in `target`, a window of the canvas, that the object covers by at least half."""
        coverage = np.empty(target.size, np.uint8)
        shrink = 1 / np.linalg.norm(transform.matrix[:2, :2], axis=0)
        box = max(round(shrink[0]), 1), max(round(shrink[1]), 1)
        side = max(_BLOCK_SIDE // max(box), 1)
        for top in range(0, target.height, side):
            for left in range(0, target.width, side):
                block = Window(top, left, side, side).intersect(Window.of(target.size))
                coverage[block.slices] = self._measure_coverage(transform, block.shift(target.top, target.left), box)
        return threshold_coverage(coverage, target.top, target.left)

    def _measure_coverage(self, transform: Transform, block: Window, box: tuple[int, int]) -> np.ndarray:
        """Return the coverage of a canvas block, up to FULL_COVERAGE. `box` is a pixel's (x, y) source size."""
        corners = np.array([[x, y] for x in (block.left, block.right) for y in (block.top, block.bottom)])
        points, margin = transform.to_source(corners), max(box) + 1
        left, top = (math.floor(low) - margin for low in points.min(axis=0))
        right, bottom = (math.ceil(high) + margin for high in points.max(axis=0))
        # Stopping at the image's edge and replicating it keeps the corners of an object that the edge cuts.
        source_window = Window.between(top, left, bottom, right).intersect(Window.of(transform.source))
        if not (shared := source_window.intersect(self.window)).area:
            return np.zeros(block.size, np.uint8)
        plane: np.ndarray = np.zeros(source_window.size, np.uint8)
        plane[shared.relative_to(source_window).slices] = self.part(shared) * np.uint8(FULL_COVERAGE)
        if box != (1, 1):
            # With 8 bits, OpenCV adds 1 to the mean of two pixels, which would decide every tie.
            wide = plane.astype(np.uint16) if math.prod(box) == 2 else plane
            plane = cv2.blur(wide, box, borderType=cv2.BORDER_REPLICATE).astype(np.uint8, copy=False)
        # OpenCV puts pixel centres on whole numbers, and centres a box of even size half a pixel early.
        origin = np.array([source_window.left + box[0] % 2 / 2, source_window.top + box[1] % 2 / 2])
        offset = transform.to_canvas(origin) - (block.left + 0.5, block.top + 0.5)
        matrix = np.column_stack([transform.matrix[:2, :2], offset])
        return cv2.warpAffine(plane, matrix, block.size[::-1], borderMode=cv2.BORDER_REPLICATE)


def threshold_coverage(coverage: np.ndarray, top: int, left: int) -> CroppedMask | None:
    """Return the pixels that are at least half covered. `coverage` is uint8, and its corner is at (top, left)."""
    # At half size, whole edges are covered by exactly half. Always keeping or dropping them would bias the areas.
    # They are kept if that is closer to the true area. Close cases are decided by the parity of the position.
    above, tied = coverage > FULL_COVERAGE // 2, coverage == FULL_COVERAGE // 2
    missing = int(coverage.sum(dtype=np.int64)) / FULL_COVERAGE - np.count_nonzero(above)
    thirds = 1 + (top + left) % 2
    keep = missing > np.count_nonzero(tied) * thirds / 3
    return CroppedMask.tight(above | tied if keep else above, top, left)


class PackedMasks(Sequence[np.ndarray]):
    """Bool masks stored at one bit a pixel in a single buffer, and unpacked on demand."""

    def __init__(self) -> None:
        self._bits = bytearray()
        self._table = array("q")
        """For each mask in turn: its first byte, its height and its width."""

    def append(self, mask: np.ndarray) -> None:
        self._table.extend((len(self._bits), *mask.shape))
        self._bits += np.packbits(mask).tobytes()

    def take(self, indices: np.ndarray) -> "PackedMasks":
        """Return the masks at `indices` (N,), sharing this buffer."""
        taken = PackedMasks()
        taken._bits = self._bits
        taken._table.frombytes(np.frombuffer(self._table, np.int64).reshape(-1, 3)[indices].tobytes())
        return taken

    def __len__(self) -> int:
        return len(self._table) // 3

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.take(np.arange(len(self))[index])
        row = 3 * range(len(self))[index]
        start, height, width = self._table[row : row + 3]
        bits = np.frombuffer(self._bits[start : start + (height * width + 7) // 8], np.uint8)
        return np.unpackbits(bits, count=height * width).view(bool).reshape(height, width)
