"""The bands, depth and normalisation of a set of images."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Protocol, TypeVar

import cv2
import numpy as np

from anysize.data.dataset import Record
from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.geometry import Window
from anysize.io.conform import conform, with_bands
from anysize.io.scan_cache import Facts
from anysize.structures import InputSpec
from anysize.structures.raster import ArrayRaster, Georeference, Raster, blocks, glimpse

THUMBNAIL_SIDE = 32
_OVERVIEW_PIXELS = 1 << 22
_PIXELS_IN_ALL = 1 << 22
_LEAST_GLIMPSE, _GLIMPSE = 1 << 12, 1 << 16
_BAND_NAMES = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True, slots=True)
class Look:
    """What is kept of an image once it has been decoded."""

    sample: Raster
    """A column of its pixels, with its bands, depth and nodata."""
    fingerprint: bytes
    """Equal for images with equal pixels."""
    bands: int
    """Without a last band that is only opacity."""
    thumbnail: np.ndarray | None
    """(32, 32) uint8 grey, stretched from 0 to 255; all 0 for a flat image. None for an image that is read by window
    and has no overview."""

    @classmethod
    def at(cls, image: Raster, images: int) -> "Look":
        """Sample an image that is one of `images`: the more there are, the less is kept of each."""
        is_held = isinstance(image, ArrayRaster)
        pixels = glimpse(image, _LEAST_GLIMPSE if is_held and sample_size(images) <= _LEAST_GLIMPSE else _GLIMPSE)
        # The sum sees every pixel, at a fraction of the cost of hashing them all.
        data = np.ascontiguousarray(image.read() if is_held else pixels).reshape(-1).view(np.uint8)
        total = data[len(data) % 8 :].view(np.uint64).sum()
        digest = hashlib.sha256(repr((image.size, int(total))).encode() + pixels.tobytes())
        step = len(pixels) // sample_size(images) | 1
        sample = ArrayRaster(pixels[::step].copy(), image.georeference, image.nodata)
        sample.has_alpha = image.has_alpha
        # Near infrared is often declared as alpha, but real opacity is nearly all full or nothing.
        last = pixels[:, 0, -1]
        opacity = image.has_alpha and np.mean((last == 0) | (last == last.max())) >= 0.75
        return cls(sample, digest.digest(), image.channels - bool(opacity), _make_thumbnail(image))

    def facts(self) -> Facts:
        sample = self.sample
        place = sample.georeference and astuple(sample.georeference)
        look = self.fingerprint.hex(), self.bands, sample.nodata, sample.has_alpha, place
        return {"look": look, "sample": sample.read(), "thumbnail": self.thumbnail}

    @classmethod
    def of(cls, facts: Facts) -> "Look":
        fingerprint, bands, nodata, has_alpha, place = facts["look"]
        sample = ArrayRaster(facts["sample"], place and Georeference(place[0], tuple(place[1])), nodata)
        sample.has_alpha = has_alpha
        return cls(sample, bytes.fromhex(fingerprint), bands, facts["thumbnail"])


def _make_thumbnail(image: Raster) -> np.ndarray | None:
    if not isinstance(image, ArrayRaster):
        image = image.coarser((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        if Window.of(image.size).area > _OVERVIEW_PIXELS:
            return None
    # Four to eight pixels a side are enough for each pixel of the thumbnail.
    down, across = (max(length // (4 * THUMBNAIL_SIDE), 1) for length in image.size)
    pixels = image.read()[down // 2 :: down, across // 2 :: across]
    grey = np.zeros(pixels.shape[:2])
    with np.errstate(all="ignore"):
        for band in range(min(max(image.channels - image.has_alpha, 1), 3)):
            grey += pixels[:, :, band]
        if image.may_have_gaps:
            valid = image.valid(pixels)
            grey[~valid] = grey[valid].mean() if valid.any() else 0
        small = cv2.resize(grey - grey.min(), (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
        return np.nan_to_num(np.rint((small - small.min()) / np.ptp(small) * 255)).astype(np.uint8)


class Surveyed(Protocol):
    @property
    def record(self) -> Record: ...

    @property
    def look(self) -> Look: ...


Looked = TypeVar("Looked", bound=Surveyed)


def conforming(result: Looked | InputError, spec: InputSpec) -> Looked | InputError:
    """The surveyed image, or why it cannot be given the spec's bands and depth."""
    try:
        if not isinstance(result, InputError):
            conform(result.look.sample, spec, result.record.image)
    except InputError as error:
        return error
    return result


def read_through(image: Raster) -> None:
    """Only reading finds a damaged tile."""
    for window in blocks(Window.of(image.size)):
        image.read(window)


def sample_size(images: int) -> int:
    """How many pixels are kept of each of so many images. It changes rarely, so that cached samples stay good."""
    return max(_PIXELS_IN_ALL >> (images - 1).bit_length(), 128)


def choose_input(looks: Mapping[str, Look], channels: int | None) -> InputSpec:
    """The bands and depth of most images, normalised on all that have them. `looks` is by file name."""
    kinds = Counter(look.bands for look in looks.values())
    bands = channels or kinds.most_common(1)[0][0]
    if channels is None and bands == 1 and 3 in kinds:
        bands = 3
    dtype = Counter(look.sample.dtype.name for look in looks.values()).most_common(1)[0][0]
    usable, errors = [], []
    for name, look in looks.items():
        try:
            if look.sample.dtype == dtype:
                usable.append(with_bands(look.sample, bands, name))
        except InputError as error:
            errors.append(error)
    if not usable:
        raise errors[0]
    return _normalisation(usable, dtype)


def normalised_on(looks: Sequence[Look], spec: InputSpec) -> InputSpec:
    """The spec with the mean and deviation of these images' valid pixels."""
    return _normalisation([conform(look.sample, spec, "") for look in looks], spec.dtype)


def conversions(looks: Mapping[str, Look], spec: InputSpec) -> list[Finding]:
    """What is done to the images that are not as the spec says."""
    groups: dict[str, list[str]] = {}
    for name, look in looks.items():
        sample = look.sample
        if sample.channels != spec.channels and {sample.channels - sample.has_alpha, spec.channels} <= {1, 3}:
            change = f"Read as {_BAND_NAMES[spec.channels]}, though stored as {_BAND_NAMES[sample.channels]}"
            groups.setdefault(change, []).append(name)
        if sample.has_alpha and sample.channels == spec.channels:
            change = f"The last band is read as data, not as alpha (data.channels={spec.channels - 1} drops it)"
            groups.setdefault(change, []).append(name)
        if sample.dtype != spec.dtype:
            groups.setdefault(f"Stored as {sample.dtype}, where {spec.dtype} is expected", []).append(name)
    return [Finding("note", f"{text}: {count(len(names), 'image')}.", tuple(names)) for text, names in groups.items()]


def _normalisation(samples: Sequence[Raster], dtype: str) -> InputSpec:
    bands = samples[0].channels
    total, mean, squares = 0, np.zeros(bands), np.zeros(bands)
    for sample in samples:
        pixels = sample.read()
        kept = pixels[sample.valid(pixels)] if sample.may_have_gaps else pixels[:, 0]
        if not len(kept):
            continue
        # NumPy sums along a row far faster than down a narrow column.
        values = kept.T.astype(np.float64, order="C")
        # Merged about each part's own mean, which keeps a narrow range far from zero exact.
        shift, share = values.mean(axis=1) - mean, len(kept) / (total + len(kept))
        squares += values.var(axis=1) * len(kept) + shift**2 * total * share
        mean, total = mean + shift * share, total + len(kept)
    deviation = np.sqrt(squares / max(total, 1))
    deviation = np.where(deviation > 1e-7 * np.abs(mean), deviation, 1)
    return InputSpec(dtype=dtype, mean=tuple(mean.tolist()), std=tuple(deviation.tolist()))
