"""One object's mask, held only within its own box."""

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from anysize.geometry import Transform, Window

_BLOCK_SIDE = 4096
"""OpenCV warps nothing with a side above 32,767."""
_FULL = 254
"""Even, so that half coverage is a whole number."""


class CroppedMask(NamedTuple):
    window: Window
    mask: np.ndarray
    """Bool, of the window's size. Nobody writes to it."""

    @classmethod
    def tight(cls, mask: np.ndarray, top: int = 0, left: int = 0) -> "CroppedMask | None":
        """A bool mask whose corner is at (top, left), without its empty margins; None if it is empty."""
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
        """A view of the mask in `window`, which lies inside the patch's own or is empty."""
        return self.mask[window.relative_to(self.window).slices]

    def clip(self, window: Window) -> "CroppedMask | None":
        """What lies in `window`, in the same coordinates."""
        shared = self.window.intersect(window)
        return self if shared == self.window else CroppedMask.tight(self.part(shared), shared.top, shared.left)

    def shared_area(self, other: "CroppedMask") -> int:
        shared = self.window.intersect(other.window)
        return int(np.count_nonzero(self.part(shared) & other.part(shared)))

    def centre(self) -> tuple[float, float]:
        """The centre of mass (x, y), with pixel centres at +0.5."""
        columns, rows = np.count_nonzero(self.mask, axis=0), np.count_nonzero(self.mask, axis=1)
        x, y = (float(counts @ np.arange(len(counts)) / counts.sum()) + 0.5 for counts in (columns, rows))
        return self.window.left + x, self.window.top + y

    def warp(self, frame: Transform, target: Window) -> "CroppedMask | None":
        """The canvas pixels of `target` that the object covers by half or more."""
        coverage = np.empty(target.size, np.uint8)
        shrink = 1 / np.linalg.norm(frame.matrix[:2, :2], axis=0)
        box = max(round(shrink[0]), 1), max(round(shrink[1]), 1)
        side = max(_BLOCK_SIDE // max(box), 1)
        for top in range(0, target.height, side):
            for left in range(0, target.width, side):
                block = Window(top, left, side, side).intersect(Window.of(target.size))
                coverage[block.slices] = self._coverage(frame, block.shift(target.top, target.left), box)
        # Halving makes whole edges tie. Always keeping them, or never, would make every object grow or shrink:
        # they are kept if that gives the truer area, and where both are about as true, at every other position.
        above, tied = coverage > _FULL // 2, coverage == _FULL // 2
        missing = int(coverage.sum(dtype=np.int64)) / _FULL - np.count_nonzero(above)
        keep = missing > np.count_nonzero(tied) * (1 + (target.top + target.left) % 2) / 3
        return CroppedMask.tight(above | tied if keep else above, target.top, target.left)

    def _coverage(self, frame: Transform, block: Window, box: tuple[int, int]) -> np.ndarray:
        """How much of each pixel of a canvas `block` is covered, up to _FULL. `box` is its (x, y) source size."""
        corners = np.array([[x, y] for x in (block.left, block.right) for y in (block.top, block.bottom)])
        points, margin = frame.to_source(corners), max(box) + 1
        left, top = (math.floor(low) - margin for low in points.min(axis=0))
        right, bottom = (math.ceil(high) + margin for high in points.max(axis=0))
        # Ending on the source's edge and repeating it there keeps an object that the edge cuts from being rounded.
        near = Window.between(top, left, bottom, right).intersect(Window.of(frame.source))
        if not (shared := near.intersect(self.window)).area:
            return np.zeros(block.size, np.uint8)
        plane: np.ndarray = np.zeros(near.size, np.uint8)
        plane[shared.relative_to(near).slices] = self.part(shared) * np.uint8(_FULL)
        if box != (1, 1):
            plane = cv2.blur(plane, box, borderType=cv2.BORDER_REPLICATE)
        # OpenCV puts pixel centres on whole numbers, and centres a box of even size half a pixel early.
        origin = np.array([near.left + box[0] % 2 / 2, near.top + box[1] % 2 / 2])
        matrix = np.column_stack([frame.matrix[:2, :2], frame.to_canvas(origin) - (block.left + 0.5, block.top + 0.5)])
        return cv2.warpAffine(plane, matrix, block.size[::-1], borderMode=cv2.BORDER_REPLICATE)


class PackedMasks(Sequence[np.ndarray]):
    """Bool masks at one bit a pixel, in one buffer. Each is unpacked when it is asked for."""

    def __init__(self) -> None:
        self._bits = bytearray()
        self._table = array("q")
        """For each mask in turn: its first byte, its height and its width."""

    @classmethod
    def of(cls, masks: Sequence[np.ndarray]) -> "PackedMasks":
        """The same masks. Those of a sequence that decodes them are decoded once."""
        packed = cls()
        for index in range(len(masks)):
            packed.append(masks[index])
        return packed

    def append(self, mask: np.ndarray) -> None:
        self._table.extend((len(self._bits), *mask.shape))
        self._bits += np.packbits(mask).tobytes()

    def take(self, indices: np.ndarray) -> "PackedMasks":
        """The masks at `indices` (N,). They share this one's buffer."""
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
