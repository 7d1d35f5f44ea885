"""Converting an array to the model's bands and units."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from anysize.inference.inputs import sample_planes
from anysize.interop.onnx.standalone.settings import (
    BANDS,
    DTYPE,
    FILTERS,
    FINDS_FILLS,
    FINDS_UNITS,
    IS_GREY,
    LEVELS,
    NORMALISES_BY_IMAGE,
)
from anysize.io.conversion import _LUMA
from anysize.io.filters import apply_filters
from anysize.io.intensity import Levels, find_fills, find_unit_factor, mark_fills, sample_values
from anysize.structures.raster import ArrayRaster


def get_input_spec() -> Any:
    levels = [SimpleNamespace(**band) for band in LEVELS]
    return SimpleNamespace(dtype=DTYPE, levels=levels, normalisation="image" if NORMALISES_BY_IMAGE else "fixed")


def select_bands(image: np.ndarray) -> np.ndarray:
    """Return the (H, W, C) bands that the model uses. Raise a ValueError if it cannot take the image."""
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    if pixels.ndim != 3 or not pixels.size or pixels.shape[2] not in BANDS:
        counts = " or ".join(map(str, BANDS))
        raise ValueError(f"The shape must be (height, width, bands), with {counts} bands, but is {pixels.shape}.")
    if pixels.dtype.name != DTYPE and not pixels.dtype.kind == np.dtype(DTYPE).kind == "f":
        raise ValueError(f"The image is {pixels.dtype}. Convert it to {DTYPE}, in the units of the training images.")
    bands = BANDS[pixels.shape[2]]
    return pixels if bands == list(range(pixels.shape[2])) else pixels[:, :, bands]


def convert(images: list[np.ndarray]) -> list[ArrayRaster]:
    """Convert one image, or all slices of a stack in the same way. NaN marks the pixels that have no data."""
    planes = [select_bands(image) for image in images]
    if FINDS_FILLS:
        fills = find_fills([ArrayRaster(plane) for plane in sample_planes(planes)])
        if any(mark_fills(plane, fills).any() for plane in planes):
            planes = [np.where(mark_fills(plane, fills)[:, :, None], np.float32("nan"), plane) for plane in planes]
    if IS_GREY:
        planes = [convert_to_grey(plane) if plane.shape[2] == 3 else plane for plane in planes]
    if FINDS_UNITS:
        values = sample_values([ArrayRaster(plane) for plane in sample_planes(planes)])
        levels = Levels.measure(values, [True] * values.shape[1]) if len(values) else None
        factor = levels and find_unit_factor(levels, np.dtype(DTYPE), get_input_spec())
        if factor and factor != 1:
            planes = [plane.astype(np.float32) * np.float32(factor) for plane in planes]
    return [ArrayRaster(plane) for plane in planes]


def convert_to_grey(pixels: np.ndarray) -> np.ndarray:
    grey = (pixels @ _LUMA)[:, :, None]
    return grey if pixels.dtype.kind == "f" else np.rint(grey).astype(pixels.dtype)


def filter_image(pixels: np.ndarray, *, after_resize: bool) -> np.ndarray:
    steps: list[Any] = [SimpleNamespace(**step) for step in FILTERS if step["after_resize"] == after_resize]
    return apply_filters(ArrayRaster(pixels), steps).read()


def stack_slices(slices: list[ArrayRaster]) -> ArrayRaster:
    """Return the bands of each slice in turn. Where a slice or the middle one has no data, the middle one stands in."""
    middle, valid = slices[len(slices) // 2].read(), slices[0].valid
    parts = [np.where((valid(middle) & valid(part.read()))[:, :, None], part.read(), middle) for part in slices]
    return ArrayRaster(np.concatenate(parts, axis=2))
