"""An image's pixel values: its robust levels, its undeclared fill values, and its units compared with a model's.

Everything is measured on a fixed sample of the whole image, so that no tile size or memory limit changes it.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from anysize.geometry import Window, nearest_indices
from anysize.structures import InputSpec
from anysize.structures.raster import Raster, split_into_blocks

_BLOCK_SIDE, _MAX_BLOCKS = 512, 256
_MAX_SAMPLED_PIXELS, _MAX_SAMPLED_VALUES = 1 << 17, 1 << 21
_NOISE_QUANTILES = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
_NORMAL_STEPS = np.diff([-2.326, -1.282, -0.524, 0, 0.524, 1.282, 2.326])
"""The distances between those quantiles in a standard normal distribution."""
_ROUNDING_NOISE = 0.3
_SPOT_DEVIATIONS, _MIN_SPOT_PIXELS = 6, 8
CLEAR_CONTRAST = 10
"""Levels that are this many deviations of the noise apart show more than noise, whose levels are 4.7 apart."""

_NEGATIVE_FILLS = (-999, -9999, -32767, -32768, -99999, -999999, -2147483647, -2147483648)
_POSITIVE_FILLS = (32767, 65535, 2147483647, 4294967295)
_HUGE = 1e20
_WHITES = (1, 255, 4095, 10_000, 65535)
"""The usual values of white: floats, 8, 12 and 16 bits, and reflectance as satellites store it."""


def _choose_blocks(image: Raster) -> list[Window]:
    """Return blocks that cover the image, or that are spread over a very large one, in reading order."""
    blocks = list(split_into_blocks(Window.of(image.size), _BLOCK_SIDE))
    if len(blocks) <= _MAX_BLOCKS:
        return blocks
    # One block is drawn from each stretch, since even steps could all fall in one column.
    starts = np.arange(_MAX_BLOCKS + 1) * len(blocks) // _MAX_BLOCKS
    return [blocks[index] for index in np.random.default_rng(0).integers(starts[:-1], starts[1:])]


def sample_values(images: Sequence[Raster]) -> np.ndarray:
    """Return an (N, C) sample of the valid pixels of one image, or of several planes of one stack."""
    wanted = min(_MAX_SAMPLED_PIXELS, _MAX_SAMPLED_VALUES // images[0].channels) / len(images)
    parts = []
    for image in images:
        blocks = _choose_blocks(image)
        # An odd step avoids aliasing with patterns that repeat every 2, 4 or 8 pixels.
        step = math.ceil(math.sqrt(sum(block.area for block in blocks) / wanted)) | 1
        for block in blocks:
            pixels = image.read(block)[::step, ::step]
            parts.append(
                pixels[image.valid(pixels)] if image.may_have_nodata else pixels.reshape(-1, image.channels).copy()
            )
    return np.concatenate(parts)


class Levels(NamedTuple):
    """Robust statistics of an image. Each is (C,) float64."""

    low: np.ndarray
    median: np.ndarray
    high: np.ndarray
    noise: np.ndarray
    """The standard deviation of the background."""

    @classmethod
    def measure(cls, values: np.ndarray, find_spots: Sequence[bool] | None = None) -> "Levels":
        """Measure (N, C) values, N > 0. In the bands with `find_spots`, objects that cover under 1% count too."""
        spots = find_spots or [False] * values.shape[1]
        bands = [_measure_band(band, flag) for band, flag in zip(values.T, spots, strict=True)]
        return cls(*np.array(bands).T)


def _measure_band(band: np.ndarray, find_spots: bool) -> tuple[float, float, float, float]:
    values = np.sort(band.astype(np.float32) if band.dtype.itemsize < 4 else band).astype(np.float64)
    low, median, high = values[(np.array([0.01, 0.5, 0.99]) * len(values)).astype(int)]
    noise = _estimate_noise(values, is_integer=band.dtype.kind != "f")
    if find_spots:
        bright = values[values > median + _SPOT_DEVIATIONS * noise]
        dark = values[values < median - _SPOT_DEVIATIONS * noise]
        if len(bright) >= _MIN_SPOT_PIXELS:
            high = max(high, bright[len(bright) * 3 // 4])
        if len(dark) >= max(_MIN_SPOT_PIXELS, len(bright)):
            low = min(low, dark[len(dark) // 4])
    return low, median, high, noise


def _estimate_noise(values: np.ndarray, *, is_integer: bool) -> float:
    """Estimate the background's deviation from where sorted values lie closest together.

    Differences of neighbouring pixels would miss haze, shading, and noise that resampling or compression has smoothed.
    """
    gaps = np.diff(values)
    gaps = gaps[gaps > 0]
    is_lattice = len(gaps) >= 5 or (len(gaps) >= 2 and np.allclose(gaps, gaps[0], rtol=1e-3, atol=0))
    rounding = _ROUNDING_NOISE * (float(np.median(gaps)) if is_lattice else float(is_integer))
    # The extreme values may be clipped, and then say nothing about the noise.
    inner = values[(values > values[0]) & (values < values[-1])]
    if not len(inner):
        return rounding
    return max(float(np.min(np.diff(inner[(_NOISE_QUANTILES * len(inner)).astype(int)]) / _NORMAL_STEPS)), rounding)


class Stretch(NamedTuple):
    """A gain and an offset for each band, each (C,) float32, or None to leave the values as they are."""

    gain: np.ndarray | None = None
    offset: np.ndarray | None = None

    @classmethod
    def measure(cls, image: Raster | Sequence[Raster], spec: InputSpec) -> "Stretch":
        """Return what `spec` does to a whole image, or to some slices together, before its mean and deviation apply."""
        planes = [image] if isinstance(image, Raster) else image
        if spec.normalisation == "fixed" or not len(values := sample_values(planes)):
            return cls()
        low, _, high, noise = Levels.measure(values, [band.min_contrast >= CLEAR_CONTRAST for band in spec.levels])
        typical = np.array([(band.low, band.median, band.high, band.min_contrast) for band in spec.levels])
        typical_low, typical_median, typical_high, min_contrast = typical.T
        typical_span = np.where(typical_high > typical_low, typical_high - typical_low, 1)
        # An empty image is stretched only until its noise is as strong as in the training images. It is then placed
        # where their background is, which is the low end for fluorescence and the high end for bright field.
        span = np.maximum(high - low, min_contrast * noise)
        gain = typical_span / np.where(span > 0, span, typical_span)
        unused = 1 - gain * (high - low) / typical_span
        offset = typical_low + unused * (typical_median - typical_low) - gain * low
        return cls(gain.astype(np.float32), offset.astype(np.float32))

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Stretch (..., C) float32 pixels, which may have the bands of several slices in turn."""
        if self.gain is None or self.offset is None:
            return pixels
        # NumPy is several times slower if the innermost axis is only a few bands long.
        repeats = math.prod(pixels.shape[1:]) // len(self.gain)
        rows = pixels.reshape(-1, repeats * len(self.gain)) * np.tile(self.gain, repeats)
        return (rows + np.tile(self.offset, repeats)).reshape(pixels.shape)


def mark_fills(pixels: np.ndarray, fills: Sequence[float]) -> np.ndarray:
    """Return an (h, w) mask of the pixels that have one of `fills` in any band. Infinity stands for any huge number."""
    marked = np.zeros(pixels.shape[:2], bool)
    if not fills or not pixels.size:
        return marked
    lowest, highest = float(np.fmin.reduce(pixels, axis=None)), float(np.fmax.reduce(pixels, axis=None))
    for fill in fills:
        if fill == math.inf and max(-lowest, highest) >= _HUGE:
            marked |= (np.abs(pixels) >= np.float64(_HUGE)).any(axis=2)
        elif lowest <= fill <= highest:
            marked |= (pixels == np.float64(fill)).any(axis=2)
    return marked


def find_fills(images: Sequence[Raster]) -> tuple[float, ...]:
    """Return the usual fill values that lie far from all other values of an image, or of some planes of a stack.

    An integer image that has none of them gets none, so that it does not gain a nodata value.
    """
    first = images[0]
    is_float = first.dtype.kind == "f"
    if first.dtype.itemsize == 1:
        return ()
    lowest, highest, present = math.inf, -math.inf, set[float]()
    for values in _read_valid_values(images):
        if values.size and (values.min() <= _NEGATIVE_FILLS[0] or values.max() >= _POSITIVE_FILLS[0]):
            values = values[np.abs(values.astype(np.float64)) < _HUGE]
            is_fill = np.isin(values, _NEGATIVE_FILLS + _POSITIVE_FILLS)
            present.update(np.unique(values[is_fill]).tolist())
            values = values[~is_fill]
        if values.size:
            lowest, highest = min(lowest, float(values.min())), max(highest, float(values.max()))
    # Blocks of a very large image, and planes of a stack, have not been read.
    may_be_unseen = is_float or sum(block.area for block in _choose_blocks(first)) < math.prod(first.size)
    candidates = _NEGATIVE_FILLS if may_be_unseen and first.dtype.kind != "u" else present
    smallest = -math.inf if is_float else np.iinfo(first.dtype).min
    fills = [float(fill) for fill in candidates if smallest <= fill < 0 and lowest > fill / 2]
    if is_float:
        fills.append(math.inf)
    bright = [fill for fill in present if fill > 0 and highest < fill / 2]
    if bright and not _may_be_saturated(images, bright, highest):
        fills += bright
    return tuple(sorted(fills))


def _read_valid_values(images: Sequence[Raster]) -> Iterator[np.ndarray]:
    for image in images:
        for block in _choose_blocks(image):
            pixels = image.read(block)
            valid = image.valid(pixels) if image.may_have_nodata else None
            yield pixels if valid is None or valid.all() else pixels[valid]


def _may_be_saturated(images: Sequence[Raster], fills: Sequence[float], highest: float) -> bool:
    """Return whether pixels at the top of the range may be bright objects, which must not become nodata."""
    image = images[0]
    if image.georeference is not None:
        return False
    if highest >= min(fills) / 4 or highest == -math.inf:
        return True
    values = sample_values(images)
    others = values[~mark_fills(values[:, None], fills)[:, 0]]
    if not len(others):
        return True
    low, _, high, noise = Levels.measure(others, [True] * image.channels)
    if (high - low > CLEAR_CONTRAST * noise).any():
        return False
    # The image shows nothing else. They are its objects, unless they cover one of its sides.
    height, width = image.size
    rows, columns = nearest_indices(height, 5).tolist(), nearest_indices(width, 5).tolist()
    sides = [[(row, column) for column in columns] for row in (0, height - 1)]
    sides += [[(row, column) for row in rows] for column in (0, width - 1)]
    return not any(all(mark_fills(image.read(Window(*at, 1, 1)), fills).item() for at in side) for side in sides)


def find_unit_factor(levels: Levels, dtype: np.dtype, spec: InputSpec) -> float | None:
    """Return the factor between two usual ranges, such as 12 and 16 bits, that brings an image to `spec.levels`.

    It is 1 if the image fits as it is, and None if no such factor makes it fit.
    """
    low, high = float(levels.low.mean()), float(levels.high.mean())
    table = np.array([(band.low, band.high, band.lowest, band.highest, band.lowest_high) for band in spec.levels])
    typical_low, typical_high, lowest, highest, dimmest = table.mean(axis=0).tolist()
    if dimmest / 2 <= high <= 2 * highest and (low >= lowest / 4 or lowest <= 0):
        return 1.0
    # A dark or empty image must not be brightened, and an image in other units has the usual background.
    has_contrast = max(band.min_contrast for band in spec.levels) >= CLEAR_CONTRAST
    is_noise = has_contrast and low < high / 4 and (levels.high - levels.low <= CLEAR_CONTRAST * levels.noise).all()
    fitting = []
    for factor in _list_factors(dtype, float(levels.high.max()), spec):
        new_low, new_high, width = factor * low, factor * high, highest - lowest
        fits = lowest - width / 4 <= new_low and dimmest / 8 <= new_high <= highest + width / 2
        has_background = new_low <= typical_low + (typical_high - typical_low) / 5
        if has_model_type(dtype, spec) and factor > 1:
            fits = fits and has_background and not is_noise and new_high >= min(typical_high / 2.5, dimmest)
        elif has_model_type(dtype, spec) and dtype.kind != "f":
            # Clouds and snow are several times as bright as the ground, but not 16 times in every pixel.
            fits = fits and has_background and new_low >= lowest / 2 and new_high >= 0.75 * dimmest
        if fits:
            fitting.append((abs(new_low - typical_low) + abs(new_high - typical_high), factor))
    return min(fitting)[1] if fitting else None


def has_model_type(dtype: np.dtype, spec: InputSpec) -> bool:
    """Return whether `dtype` is that of the training images. All floats count as one type."""
    return dtype == spec.dtype or dtype.kind == np.dtype(spec.dtype).kind == "f"


def _list_factors(dtype: np.dtype, high: float, spec: InputSpec) -> Iterator[float]:
    """Yield the factors from each white that is possible for an image to each that is possible for the model."""
    model_whites = _list_whites(np.dtype(spec.dtype), max(band.high for band in spec.levels))
    for white, model_white in product(_list_whites(dtype, high), model_whites):
        whites = {white, model_white}
        is_bit_depth = whites in ({255, 65535}, {4095, 65535}) and dtype.kind != "i"
        # Within one type, other pairs would only be a guess: elevations of 200 m and of 3,000 m are both metres.
        if has_model_type(dtype, spec) and not (1 in whites or is_bit_depth):
            continue
        yield (model_white + 1) / (white + 1) if whites == {4095, 65535} else model_white / white


def _list_whites(dtype: np.dtype, high: float) -> list[int]:
    """Return the values of white that are possible for data of this type and high level."""
    if dtype.itemsize == 1:
        return [255]
    if dtype.kind == "f":
        return [1] if high <= 1.5 else [white for white in _WHITES[1:] if high <= 1.1 * white]
    # Reflectance exceeds its nominal white in clouds and snow.
    return [white for white in _WHITES[1:] if high <= (1.6 * white if white == 10_000 else white)]


def is_far_from_training(levels: Levels, spec: InputSpec) -> bool:
    """Return whether any band of an image, which is in the model's units, lies far outside the training range."""
    if not spec.levels:
        return bool((np.abs(levels.median - spec.mean) > 8 * np.array(spec.std)).any())
    lowest, highest, dimmest = np.array([(band.lowest, band.highest, band.lowest_high) for band in spec.levels]).T
    width = np.maximum(highest - lowest, spec.std)
    is_outside = (levels.high > highest + 2 * width) | (levels.low < lowest - 2 * width)
    is_outside |= (levels.median > highest + width / 2) | (levels.median < lowest - width / 2)
    is_outside |= levels.low > [
        band.highest_low + max(band.high - band.low, band.highest_low / 2) for band in spec.levels
    ]
    # An empty image is dim too, but it shows only noise, at the usual background level.
    is_dark = (levels.high < lowest / 2) | (levels.high - levels.low > CLEAR_CONTRAST * levels.noise)
    return bool(is_outside.any() or ((levels.high < dimmest / 4) & is_dark)[dimmest > 0].sum() > spec.channels / 2)
