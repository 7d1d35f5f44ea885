"""Cutting an image into tiles, running the graph on them, and blending its outputs."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from anysize.geometry import Size, Window, round_up, scale_size
from anysize.geometry.tiles import Axis, TileGrid, fit_tiles
from anysize.interop.onnx.standalone.inputs import convert, filter_image, get_input_spec, stack_slices
from anysize.interop.onnx.standalone.resizing import (
    apply_resize_rule,
    read_resized,
    resize_as_opencv,
    resize_as_pillow,
)
from anysize.interop.onnx.standalone.settings import (
    ANTIALIASES,
    BLEND,
    CHECKSUM,
    CONTEXT,
    FILE_NAME,
    FILTERS,
    GRAPH_MULTIPLE,
    GRAPH_NEEDS_PADDING,
    GRAPH_SIZE,
    HALO,
    HAS_RESIZE_RULE,
    MAY_HAVE_NODATA,
    MEAN,
    MINIMUM,
    MULTIPLE,
    NORMALISES_BY_IMAGE,
    OVERLAP,
    PAD_MULTIPLE,
    PAD_SIZE,
    RESCALES,
    RESIZE,
    RESIZES_AS_OPENCV,
    RESIZES_AS_PILLOW,
    SCALE,
    STRIDE,
    TILE,
    VALUE_RANGE,
)
from anysize.io.intensity import Stretch
from anysize.io.slices import choose_measured_slices
from anysize.structures.raster import ArrayRaster


def make_axis(side: int, axis: int) -> Axis:
    """Place the tiles along the height (axis 0) or the width (axis 1) of the working image."""
    length = round_up(round_up(max(side, PAD_SIZE[axis]), PAD_MULTIPLE), MULTIPLE)
    tile = length if TILE is None else TILE[axis]
    max_stride = max(tile * 3 // 4, 1)
    stride = max_stride // MULTIPLE * MULTIPLE or max_stride
    if STRIDE is not None:
        stride = STRIDE[axis]
    elif OVERLAP is not None:
        tile, stride = fit_tiles(length, tile, min(OVERLAP, tile // 4), MULTIPLE)
    halo = max(tile - stride, 0) // 4 if HALO is None else HALO
    return Axis.cover(length, tile, stride, halo if BLEND == "smooth" else None)


def get_input_size(tile: Size) -> Size:
    """Return the size to which a tile is padded, at its right and its bottom."""
    size = round_up(max(tile[0], MINIMUM), MULTIPLE), round_up(max(tile[1], MINIMUM), MULTIPLE)
    if GRAPH_NEEDS_PADDING:
        height, width = (round_up(max(pair), GRAPH_MULTIPLE) for pair in zip(size, GRAPH_SIZE, strict=True))
        if (height, width) != size:
            message = f"A tile of {size} is padded to {height, width} for the graph, so results differ from anysize's."
            warnings.warn(message, stacklevel=1)
        size = height, width
    return size


class WorkingImage:
    """An image at the `size` at which the network sees it. `source` is the image at its own size."""

    def __init__(self, session: onnxruntime.InferenceSession, source: ArrayRaster) -> None:
        self._session, self.source, self.size = session, source, source.size
        self._strips: dict[int, np.ndarray] = {}
        if RESCALES:
            self.size = scale_size(source.size, SCALE)
        if HAS_RESIZE_RULE:
            self.size = scale_size(apply_resize_rule(source.size, RESIZE["multiple"]), SCALE)
        self.grid = TileGrid(make_axis(self.size[0], 0), make_axis(self.size[1], 1))
        self._pixels = source.read()
        if FILTERS:
            self._pixels = filter_image(self._pixels, after_resize=False)
        if RESIZES_AS_OPENCV:
            sizes = scale_size(apply_resize_rule(source.size, None), SCALE), self.size
            for size in () if source.may_have_nodata else sizes:
                self._pixels = resize_as_opencv(self._pixels, size)
        if RESIZES_AS_PILLOW:
            self._pixels = self._pixels if source.may_have_nodata else resize_as_pillow(self._pixels, self.size)
        if FILTERS:
            self._pixels = filter_image(self._pixels, after_resize=True)
        if NORMALISES_BY_IMAGE:
            self.stretch = Stretch()

    def _read_source(self, window: Window) -> np.ndarray:
        """Return the planes (C, h, w) in a window of the image before it is rescaled."""
        pixels = self._pixels[window.slices].astype(np.float32)
        if MAY_HAVE_NODATA:
            # A further band is 1 where there is data. Dividing by it after resizing keeps nodata out of its neighbours.
            valid = np.isfinite(pixels).all(axis=2, keepdims=True)
            pixels = np.concatenate([np.where(valid, pixels, 0), valid], axis=2)
        return pixels.transpose(2, 0, 1)

    def read(self, window: Window) -> np.ndarray:
        """Return the pixels (h, w, C) in a window, which must be inside the image. Nodata is NaN."""
        if RESCALES:
            planes = read_resized(self._read_source, self._pixels.shape[:2], self.size, window, ANTIALIASES)
        else:
            planes = self._read_source(window)
        if MAY_HAVE_NODATA:
            planes = planes[:-1] / np.where(planes[-1] >= 0.5, planes[-1], np.float32("nan"))
        return planes.transpose(1, 2, 0)

    def run(self, window: Window, outputs: list[str], **inputs: np.ndarray) -> list[np.ndarray]:
        """Return the graph's outputs for one tile. The graph itself subtracts the mean and divides by the deviation."""
        tile = np.full((*get_input_size(window.size), len(MEAN)), MEAN, np.float32)
        if (inside := window.intersect(Window.of(self.size))).area:
            pixels = self.read(inside)
            if NORMALISES_BY_IMAGE:
                pixels = self.stretch.apply(pixels)
            if VALUE_RANGE:
                pixels = pixels.clip(VALUE_RANGE[0], VALUE_RANGE[1])
            if MAY_HAVE_NODATA:
                pixels = np.where(np.isnan(pixels), MEAN, pixels)
            tile[: inside.height, : inside.width] = pixels
        arrays = self._session.run(outputs, {"image": np.ascontiguousarray(tile.transpose(2, 0, 1)[None]), **inputs})
        # NaN passes no threshold, so it would look like an image without objects.
        if not all(np.isfinite(array).all() for array in arrays):
            raise ValueError("The network returned values that are not finite.")
        return list(arrays)

    def blend(self, window: Window, outputs: list[str]) -> np.ndarray:
        """Return the weighted mean (K, h, w) of the tiles' outputs. If windows go downwards, each tile runs once."""
        rows = self.grid.rows
        needed = rows.contributing(window.top, window.bottom)
        self._strips = {row: strip for row, strip in self._strips.items() if row in needed}
        self._strips |= {row: self._blend_row(row, outputs) for row in needed if row not in self._strips}
        total = np.zeros((len(self._strips[needed[0]]), *window.size), np.float32)
        for row, strip in self._strips.items():
            in_grid = Window(rows.starts[row], 0, *strip.shape[1:])
            shared = in_grid.intersect(window)
            total[:, *shared.relative_to(window).slices] += strip[:, *shared.relative_to(in_grid).slices]
        return total

    def _blend_row(self, row: int, outputs: list[str]) -> np.ndarray:
        grid, (height, width) = self.grid, self.grid.tile
        for column, left in enumerate(grid.columns.starts):
            planes = np.concatenate(self.run(grid.window(row, column), outputs), axis=1)[0, :, :height, :width]
            if column == 0:
                strip = np.zeros((len(planes), height, grid.size[1]), np.float32)
            strip[:, :, left : left + width] += planes * np.outer(grid.rows.weights[row], grid.columns.weights[column])
        return strip


def split_into_rows(size: Size, height: int = 128) -> list[Window]:
    """Cover an image with windows of its full width, from the top down."""
    return [Window(top, 0, min(height, size[0] - top), size[1]) for top in range(0, size[0], height)]


class BaseModel:
    """Opens the ONNX file beside this script, or a quantised or optimised copy of it at `path`."""

    def __init__(
        self,
        path: str | Path | None = None,
        providers: Sequence[Any] = ("CPUExecutionProvider",),
        options: onnxruntime.SessionOptions | None = None,
    ) -> None:
        path = path or Path(__file__).with_name(FILE_NAME)
        if options is None:
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 3  # Errors only.
        self.session = onnxruntime.InferenceSession(str(path), options, list(providers))
        if self.session.get_modelmeta().custom_metadata_map.get("anysize.sha256", CHECKSUM) != CHECKSUM:
            raise ValueError(f"{path} and this script come from different exports. Use the script that came with it.")

    def predict(self, image: np.ndarray) -> Any:
        """Return the `Result` for an array of any size, (H, W) or (H, W, bands). Colours are in RGB order."""
        (source,) = convert([image])
        if CONTEXT:
            warnings.warn("This model is less accurate without neighbouring slices. Use predict_slices.", stacklevel=2)
            working = WorkingImage(self.session, stack_slices([source] * (2 * CONTEXT + 1)))
        else:
            working = WorkingImage(self.session, source)
        if NORMALISES_BY_IMAGE:
            working.stretch = Stretch.measure(source, get_input_spec())
        return self.decode(working)

    def predict_slices(self, stack: np.ndarray) -> Iterator[Any]:
        """Yield the `Result` for each slice of a z-stack, (Z, H, W) or (Z, H, W, bands)."""
        slices = convert(list(stack))
        if NORMALISES_BY_IMAGE:
            measured = [slices[z] for z in choose_measured_slices(len(slices), slices[0].size)]
            stretch = Stretch.measure(measured, get_input_spec())
        for z in range(len(slices)):
            around = np.arange(z - CONTEXT, z + CONTEXT + 1).clip(0, len(slices) - 1)
            working = WorkingImage(self.session, stack_slices([slices[index] for index in around]))
            if NORMALISES_BY_IMAGE:
                working.stretch = stretch
            yield self.decode(working)

    def decode(self, image: WorkingImage) -> Any:
        raise NotImplementedError
