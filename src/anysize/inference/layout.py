"""The tiles that a plan asks for: the views of an image, their tile grids, and reading the tiles' pixels."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np

from anysize.data.warp import warp_image
from anysize.geometry import Size, Transform, Window, round_up
from anysize.geometry.sizes import scale_size
from anysize.geometry.tiles import Axis, TileGrid, fit_tiles
from anysize.io.intensity import Stretch
from anysize.plan.plan import Plan
from anysize.structures.pixel_size import NO_RESCALING, Factors, rescale_size
from anysize.structures.raster import Raster, split_into_blocks
from anysize.tiling.view import ViewGrid

_TILE_SHRINK_FACTORS = (3 / 4, 1 / 2, 3 / 8, 1 / 4)
_MIN_SHRUNK_TILE = 128
_MAX_PIXELS_RESIZED_WHOLE = 1 << 28
_BLOCK_SIDE = 512
_MAX_LOOKUP_BANDS = 4


class ViewScale(NamedTuple):
    """The size of a resized image, before and after its sides are stretched to the resize rule's multiple."""

    unstretched: Size
    size: Size


@dataclass(frozen=True)
class TileLayout:
    """How `plan` cuts images into tiles. Tiles begin at multiples of `multiple`, which the network sets."""

    plan: Plan
    multiple: int
    rescaling: Factors = NO_RESCALING
    """The factors that give the images the model's pixel size."""

    def scales(self, size: Size) -> list[ViewScale]:
        """Return each scale at which an image of `size` is run. There are several with test-time augmentation."""
        data, settings, size = self.plan.data, self.plan.inference, rescale_size(size, self.rescaling)
        rule = (settings.tta_resize or data.resize) if settings.tta else data.resize
        unstretched = rule.model_copy(update={"multiple": None})
        return [
            ViewScale(
                scale_size(unstretched.apply(size, ratio), data.scale), scale_size(rule.apply(size, ratio), data.scale)
            )
            for ratio in (settings.tta_scales if settings.tta else (1.0,))
        ]

    def views(self, size: Size) -> list[ViewGrid]:
        """Return all views of an image of `size`."""
        return [view for scale in self.scales(size) for view in self.views_at(scale)]

    def views_at(self, scale: ViewScale) -> list[ViewGrid]:
        grid = TileGrid(*(self._make_axis(side, axis) for axis, side in enumerate(scale.size)))
        flips = (False, True) if self.plan.inference.tta and self.plan.inference.tta_flip else (False,)
        return [ViewGrid(scale.size, mirrored, grid) for mirrored in flips]

    def whole_resizes(self, image: Raster, scale: ViewScale) -> list[Size]:
        """Return the sizes to resize the whole image to in turn, to match the library that a model came from.

        If there are none, each tile resamples its own window of the image.
        """
        resampling = self.plan.data.resampling
        is_large = max(map(math.prod, (image.size, *scale))) > _MAX_PIXELS_RESIZED_WHOLE
        if resampling == "area" or is_large or image.may_have_nodata:
            return []
        # mmsegmentation stretches to a multiple in a separate step, and transformers does not.
        steps = list(scale) if resampling == "bilinear" else [scale.size]
        return [size for before, size in zip((image.size, *steps), steps, strict=False) if size != before]

    def shrink_tiles(self) -> Iterator["TileLayout"]:
        """Yield layouts with decreasing tile sizes. There are none if the user or an import set the tile or stride."""
        plan, settings = self.plan, self.plan.inference
        has_fixed_stride = settings.stride and not plan.is_automatic("inference.stride")
        if settings.whole or not plan.is_automatic("inference.tile") or has_fixed_stride:
            return

        def shrink(sides: Size, factor: float) -> Size:
            height, width = (min(round_up(max(int(side * factor), 1), self.multiple), side) for side in sides)
            return height, width

        for factor in _TILE_SHRINK_FACTORS:
            if max(tile := shrink(settings.tile, factor)) >= _MIN_SHRUNK_TILE:
                update = {"tile": tile, "stride": shrink(settings.stride, factor) if settings.stride else None}
                yield replace(self, plan=plan.model_copy(update={"inference": settings.model_copy(update=update)}))

    def _make_axis(self, side: int, axis: int) -> Axis:
        settings, multiple = self.plan.inference, self.multiple
        padded = max(side, settings.pad_size[axis]) if settings.pad_size else side
        length = round_up(round_up(padded, settings.pad_multiple or 1), multiple)
        tile = length if settings.whole else settings.tile[axis]
        # A stride that is a multiple of the network's keeps the feature cells of all tiles on one grid.
        max_stride = max(tile * 3 // 4, 1)
        stride = max_stride // multiple * multiple or max_stride
        if settings.stride:
            stride = settings.stride[axis]
        elif settings.overlap is not None:
            tile, stride = fit_tiles(length, tile, min(settings.overlap, tile // 4), multiple)
        halo = max(tile - stride, 0) // 4 if settings.halo is None else settings.halo
        return Axis.cover(length, tile, stride, halo if settings.blend == "smooth" else None)


class TileReader:
    """Reads the network's inputs for one view, prefetching up to `prefetch_count` tiles on `thread`.

    `stretch` was measured on the whole image, `transform` maps `image` to the view, and `input_size` gives
    the size to which a tile is padded.
    """

    def __init__(
        self,
        plan: Plan,
        image: Raster,
        stretch: Stretch,
        transform: Transform,
        input_size: Callable[[Size], Size],
        thread: Executor,
        prefetch_count: int,
    ) -> None:
        self._plan, self._image, self._transform, self._input_size = plan, image, transform, input_size
        self._stretch, self._thread, self._prefetch_count = stretch, thread, prefetch_count
        self._resizes = transform.source != transform.canvas
        self._is_copy = np.array_equal(transform.matrix, np.eye(3)) and not image.may_have_nodata
        self._queue: deque[Window] = deque()
        self._started: dict[Window, Future[np.ndarray]] = {}

    def prefetch(self, windows: Sequence[Window]) -> None:
        self._queue = deque(windows)

    def read(self, windows: Sequence[Window]) -> np.ndarray:
        """Return normalised tiles as (N, H, W, C) float32, and start to read the next queued ones."""
        started = self._started
        tiles = [started.pop(window).result() if window in started else self._read_tile(window) for window in windows]
        if windows[-1] in self._queue:
            while self._queue.popleft() != windows[-1]:
                pass
        self._started = {
            window: started.get(window) or self._thread.submit(self._read_tile, window)
            for window in islice(self._queue, self._prefetch_count)
        }
        # `tile[None]` would have a stride of 0, and PyTorch would then not recognise it as channels-last.
        return tiles[0].reshape(1, *tiles[0].shape) if len(tiles) == 1 else np.stack(tiles)

    def is_blank(self, window: Window) -> bool:
        """Return whether there is only nodata in a tile and in the margin that resizing interpolates from."""
        if not self._image.may_have_nodata:
            return False
        shrink = max(np.divide(self._transform.source, self._transform.canvas))
        source = self._transform.crop(window).source_window(math.ceil(2 * shrink) + 1 if self._resizes else 0)
        # For most tiles, the first pixel gives the answer.
        parts = (source.intersect(source._replace(height=1, width=1)), *split_into_blocks(source, _BLOCK_SIDE))
        return not any(self._image.valid(self._image.read(part)).any() for part in parts if part.area)

    def _read_tile(self, window: Window) -> np.ndarray:
        antialias = self._plan.data.resampling != "bilinear"
        tile = np.zeros((*self._input_size(window.size), self._plan.input.network_channels), np.float32)
        if self._image.dtype == np.uint8 and self._is_copy:
            inside = window.intersect(Window.of(self._image.size))
            if inside.area and tile.shape[2] <= _MAX_LOOKUP_BANDS:
                pixels = cv2.LUT(self._image.read(inside), self._make_lookup_table())
                tile[inside.relative_to(window).slices] = np.atleast_3d(pixels)
                return tile
        # Small blocks stay in the CPU's cache. A resized tile is read whole, since rounding depends on a block's start.
        for part in [window] if self._resizes else split_into_blocks(window, _BLOCK_SIDE):
            pixels, valid = warp_image(self._image, self._transform.crop(part), antialias=antialias)
            for channel, plane in enumerate(self._plan.input.normalise(self._stretch.apply(pixels), valid)):
                tile[*part.relative_to(window).slices, channel] = plane
        return tile

    def _make_lookup_table(self) -> np.ndarray:
        """Return the network's input for each 8-bit value, as (1, 256, C) float32. It is many times quicker to use."""
        values = np.arange(256, dtype=np.float32)[None, :, None].repeat(self._image.channels, axis=2)
        planes = self._plan.input.normalise(self._stretch.apply(values), np.ones((1, 256), bool))
        return np.ascontiguousarray(planes.transpose(1, 2, 0))
