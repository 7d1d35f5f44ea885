"""The network's inputs for the tiles of one view, read on another thread while the tiles before them are run."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from itertools import islice

import numpy as np

from anysize.data.warp import warp_image
from anysize.geometry import Size, Transform, Window
from anysize.plan.plan import Plan
from anysize.structures.raster import Raster, blocks

_BLOCK_SIDE = 512


class TileReader:
    """`frame` leads from `image` to the view. Inputs are padded to `input_size`; up to `ahead` are read in advance."""

    def __init__(
        self,
        plan: Plan,
        image: Raster,
        frame: Transform,
        input_size: Callable[[Size], Size],
        thread: Executor,
        ahead: int,
    ) -> None:
        self._plan, self._image, self._frame, self._input_size = plan, image, frame, input_size
        self._thread, self._ahead = thread, ahead
        self._expected: deque[Window] = deque()
        self._started: dict[Window, Future[np.ndarray]] = {}

    def expect(self, windows: Sequence[Window]) -> None:
        self._expected = deque(windows)

    def take(self, windows: Sequence[Window]) -> np.ndarray:
        """(N, H, W, C) float32, normalised. The expected windows after these are started."""
        tiles = [
            self._started.pop(window).result() if window in self._started else self._read(window) for window in windows
        ]
        if windows[-1] in self._expected:
            while self._expected.popleft() != windows[-1]:
                pass
        self._started = {
            window: self._started.get(window) or self._thread.submit(self._read, window)
            for window in islice(self._expected, self._ahead)
        }
        # Not `tile[None]`: with a stride of 0, PyTorch would not take it for channels-last.
        return tiles[0].reshape(1, *tiles[0].shape) if len(tiles) == 1 else np.stack(tiles)

    def is_blank(self, window: Window) -> bool:
        """Whether there is only nodata under a tile, and as far round it as resizing carries its scores."""
        if not self._image.may_have_gaps:
            return False
        shrink = max(source / canvas for source, canvas in zip(self._frame.source, self._frame.canvas, strict=True))
        margin = 0 if self._frame.source == self._frame.canvas else math.ceil(2 * shrink) + 1
        under = self._frame.crop(window).source_window(margin)
        # In most tiles, the first few pixels settle it.
        parts = (under.intersect(under._replace(height=1, width=1)), *blocks(under, _BLOCK_SIDE))
        return not any(self._image.valid(self._image.read(part)).any() for part in parts if part.area)

    def _read(self, window: Window) -> np.ndarray:
        antialias = self._plan.data.resampling != "bilinear"
        pixels = np.zeros((*self._input_size(window.size), self._plan.input.channels), np.float32)
        # Small blocks stay in the cache. Resampling rounds by where it starts, so a resized tile is read in one piece.
        for part in blocks(window, _BLOCK_SIDE) if self._frame.source == self._frame.canvas else [window]:
            planes = self._plan.input.normalise(*warp_image(self._image, self._frame.crop(part), antialias=antialias))
            for band, plane in enumerate(planes):
                pixels[*part.relative_to(window).slices, band] = plane
        return pixels
