"""Reading a mask file as one plane of integer keys, and turning keys into class indices.

A key stands for one mask value. The key of a number is that number, the key of a grey colour is its level, and the key
of any other colour is COLOUR plus its 24 bits of red, green and blue.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.formats.masks.bands import (
    ClassBands,
    IdBands,
    are_binary_bands,
    are_id_bands,
    find_id_and_class_bands,
    find_segmentation_band,
)
from anysize.formats.rle import find_runs
from anysize.geometry import Size, Window
from anysize.io.open import as_ref, is_tiff, open_stored
from anysize.io.source import ImageRef
from anysize.io.views import MappedRaster, RasterView, apply_orientation, load_if_small
from anysize.structures import IGNORE, RawValue
from anysize.structures.raster import Raster, sample_pixels

COLOUR = 1 << 40
"""Keys of at least this value are colours."""
NAN_KEY = -COLOUR

_NEIGHBOUR_OFFSETS = np.array([(0, 1), (1, 0), (1, 1), (1, -1), (0, -1), (-1, 0), (-1, -1), (-1, 1)])
"""Neighbours `i` and `i + 4` are opposite each other."""
SEARCH_RADII = (1, 2, 4, 8)
_CHUNK_PIXELS = 1 << 17
_UNKNOWN = IGNORE - 1
_MAX_FLAT_STEP = 16
"""A larger difference between opposite neighbours is a ramp between classes, not JPEG noise."""


def key_of(value: RawValue) -> int:
    return value if isinstance(value, int) else int(pack_colours(np.array([[value]], np.uint8))[0, 0, 0])


def value_of(key: int, as_colour: bool = False) -> RawValue:
    if key >= COLOUR:
        return key >> 16 & 255, key >> 8 & 255, key & 255
    return (key, key, key) if as_colour else key


def pack_colours(colours: np.ndarray) -> np.ndarray:
    """Convert (h, w, 3) colours to (h, w, 1) keys."""
    red, green, blue = (colours[:, :, band : band + 1] for band in range(3))
    grey = (red == green) & (red == blue)
    if grey.all():
        return np.ascontiguousarray(red)
    if colours.dtype != np.uint8:
        shift = 8 if colours.max() > 255 else 0
        red, green, blue = (band.astype(np.int64) >> shift & 255 for band in (red, green, blue))
    packed = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    return np.where(grey, colours[:, :, :1], packed + np.int64(COLOUR))


def unpack_colours(keys: np.ndarray) -> np.ndarray:
    """Convert keys of any shape to (3, ...) int64 red, green and blue. A number is repeated for all three."""
    keys = keys.astype(np.int64)
    return np.stack([np.where(keys >= COLOUR, keys >> shift & 255, keys) for shift in (16, 8, 0)])


def key_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the root mean square difference between keys over red, green and blue. The arrays are broadcast."""
    first, second = first.astype(np.int64), second.astype(np.int64)
    if max(first.max(initial=0), second.max(initial=0)) < COLOUR:
        return np.abs(first - second).astype(np.float32)
    bands = zip(unpack_colours(first), unpack_colours(second), strict=True)
    return np.sqrt(sum(np.square((a - b).astype(np.float32)) for a, b in bands) / 3)


def gather_neighbours(keys: np.ndarray, indices: np.ndarray, radius: int = 1) -> np.ndarray:
    """Return the (8, N) keys at `radius` around the pixels with the (N,) flat `indices`. The border is repeated."""
    rows, columns = np.divmod(indices, keys.shape[1])
    rows = np.clip(rows + radius * _NEIGHBOUR_OFFSETS[:, :1], 0, keys.shape[0] - 1)
    return keys[rows, np.clip(columns + radius * _NEIGHBOUR_OFFSETS[:, 1:], 0, keys.shape[1] - 1)]


def measure_ramps(centres: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """For N pixels, return the largest step between two opposite neighbours whose keys are on both sides of its key.

    `centres` is (N,) and `neighbours` is (8, N). The result is 0 for a pixel that is between no such neighbours.
    """
    to_centre, steps = key_distance(neighbours, centres), key_distance(neighbours[:4], neighbours[4:])
    between = (np.minimum(to_centre[:4], to_centre[4:]) > 0) & (np.maximum(to_centre[:4], to_centre[4:]) < steps)
    return (steps * between).max(axis=0)


def find_edges(keys: np.ndarray) -> np.ndarray:
    """Return an (h, w) mask of the pixels that differ from at least one of their eight neighbours."""
    if keys.dtype in (np.uint8, np.int16, np.uint16):
        import cv2

        return cv2.morphologyEx(np.ascontiguousarray(keys), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) != 0
    across, down = keys[:, 1:] != keys[:, :-1], keys[1:] != keys[:-1]
    in_row = np.zeros(keys.shape, bool)
    in_row[:, 1:] = across
    in_row[:, :-1] |= across
    edges = in_row.copy()
    edges[1:] |= in_row[:-1] | down
    edges[:-1] |= in_row[1:] | down
    return edges


def foreground(keys: np.ndarray, top: int) -> np.ndarray:
    """Return the foreground of a binary mask whose highest key is `top`. Antialiased edges are cut halfway."""
    return keys > (top // 2 if top < COLOUR else 0)


def have_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Return whether one size is the other times a factor, allowing for the rounding of the smaller."""
    small, large = sorted((first, second), key=max)
    factor = max(small) / max(large)
    return all(abs(large_side * factor - side) < 1 for large_side, side in zip(large, small, strict=True))


class Storage(NamedTuple):
    """How a mask file stores its pixels."""

    bands: int
    dtype: str
    has_pages: bool
    """Whether it is a TIFF whose bands are not declared as colours."""
    lossy: bool


@dataclass(frozen=True, eq=False)
class MaskPlane:
    """An open mask file."""

    keys: Raster
    """One integer band, rotated by the mask's EXIF orientation. Its integer type may differ between windows."""
    palette: np.ndarray | None
    """The (N, 3) colours, if the keys are indices into a palette."""
    lossy: bool
    nodata: float | None
    is_rotated: bool
    storage: Storage
    bands: Literal["values", "class bands", "ids and classes", "id bands", "segments"] = "values"
    """What the file's bands hold."""
    band_names: tuple[str | None, ...] = ()


def open_plane(
    mask: ImageRef | Path,
    by_colour: bool,
    *,
    ids: bool = False,
    class_bands: bool = False,
    first_band: int = 1,
    id_bands: bool = False,
) -> MaskPlane:
    """Open a mask. With `by_colour`, a palette mask is read as its colours and not as its indices.

    Of a mask with both object ids and classes, `ids` chooses the former. Binary bands are classes, numbered from
    `first_band`. Three bands are colours, unless `class_bands` is set. With `id_bands`, even binary bands hold ids.
    """
    stored, path = open_stored(mask), as_ref(mask).path
    raster = load_if_small(stored.raster)
    has_pages = raster.channels > 1 and is_tiff(path) and not stored.is_colour
    storage = Storage(raster.channels, raster.dtype.name, has_pages, stored.lossy)
    plane = MaskPlane(raster, stored.palette, stored.lossy, raster.nodata, stored.orientation > 1, storage)
    if by_colour and stored.palette is not None:
        table = np.zeros(1 << 16, np.int64)
        table[: len(stored.palette)] = pack_colours(stored.palette[None]).ravel()
        plane = replace(plane, keys=MappedRaster(raster, table.take), palette=None, nodata=None)
    elif raster.channels > 1 or raster.dtype.kind not in "ui":
        plane = _read_bands(plane, path, ids, class_bands, first_band, id_bands)
    return replace(plane, keys=apply_orientation(plane.keys, stored.orientation)) if plane.is_rotated else plane


def read_centre(raster: Raster, side: int) -> np.ndarray:
    """Return the (h, w, bands) pixels of a square at the centre of a raster, or all of them if it is smaller."""
    height, width = raster.size
    window = Window((height - side) // 2, (width - side) // 2, side, side)
    return raster.read(window.intersect(Window.of(raster.size)))


def _read_bands(
    plane: MaskPlane, path: Path, ids: bool, class_bands: bool, first_band: int, id_bands: bool
) -> MaskPlane:
    raster = plane.keys

    def select_band(band: int) -> Raster:
        return MappedRaster(raster, lambda pixels: _convert_to_integers(pixels[:, :, band : band + 1], path))

    if (band := find_segmentation_band(raster)) is not None:
        return replace(plane, keys=select_band(band), bands="segments")
    is_picture = raster.channels == 1 or (raster.channels == 3 and not class_bands and not any(raster.band_names))
    if not is_picture:
        pixels = raster.read() if raster.memory_bytes else sample_pixels(raster, 1 << 22)
        sample = pixels.reshape(-1, raster.channels)
        if raster.has_alpha:
            # Some programs declare any fourth band as alpha. A real alpha band covers what the others mark.
            has_class_bands = sample.max() == 1 and sample[sample[:, -1] == 0].any() and sample[:, -1].any()
        elif found := find_id_and_class_bands(raster, sample):
            return replace(plane, keys=select_band(found[0] if ids else found[1]), bands="ids and classes")
        else:
            differ = raster.channels != 3 and (sample != sample[:, :1]).any()
            has_class_bands = (class_bands or differ) and are_binary_bands(sample)
            if id_bands or (differ and not has_class_bands and are_id_bands(sample)):
                return replace(plane, keys=MappedRaster(raster, IdBands(sample, ids)), nodata=None, bands="id bands")
        if has_class_bands:
            keys = MappedRaster(raster, ClassBands(sample, first_band, NAN_KEY))
            return replace(plane, keys=keys, nodata=None, bands="class bands", band_names=raster.band_names)
    return replace(plane, keys=_merge_bands(raster, path))


def _merge_bands(raster: Raster, path: Path) -> Raster:
    bands = raster.channels - raster.has_alpha
    min_alpha, is_drawn_in_alpha = 0, False
    if raster.has_alpha:
        sample = raster.read() if raster.memory_bytes else sample_pixels(raster, 1 << 22)
        alpha, colour = sample[:, :, -1], sample[:, :, :-1]
        is_drawn_in_alpha = alpha.min() < alpha.max() and not colour.any()
        # Transparent pixels are read as 0, unless the program that wrote the file left alpha at zero everywhere.
        if alpha.min() < alpha.max() or (not alpha.any() and (colour == colour[0, 0]).all()):
            min_alpha = max(int(alpha.max()) // 2, 1)

    def convert_to_keys(pixels: np.ndarray) -> np.ndarray:
        if is_drawn_in_alpha:
            return _convert_to_integers(pixels[:, :, -1:], path)
        values = _convert_to_integers(pixels[:, :, :bands], path)
        if bands not in (1, 3) and (values != values[:, :, :1]).any():
            cause = f"the mask has {bands} bands that differ"
            raise InputError(
                cause, "Save it as one band of class numbers, as a 0/1 band for each class, or as RGB colours.", path
            )
        keys = pack_colours(values) if bands == 3 else values[:, :, :1]
        return keys * (pixels[:, :, -1:] >= min_alpha) if min_alpha else keys

    return MappedRaster(raster, convert_to_keys)


def _convert_to_integers(values: np.ndarray, path: Path) -> np.ndarray:
    if values.dtype.kind != "f":
        return values.view(np.uint8) if values.dtype == bool else values
    is_number = np.abs(values.astype(np.float64)) < COLOUR
    numbers = np.where(is_number, values, 0)
    if len(fractions := numbers[numbers != np.rint(numbers)]):
        cause = f"the mask holds fractions, such as {fractions[0]:.4g}"
        raise InputError(cause, "Threshold or round it to one whole number for each class.", path)
    return np.where(is_number, numbers.astype(np.int64), NAN_KEY)


def has_flat_areas(keys: Raster, allow_noise: bool) -> bool:
    """Return whether a plane consists of uniform areas of few values. `allow_noise` allows JPEG and antialiasing."""
    # In a photograph, runs of equal pixels are shorter than 2 or 3 pixels on average.
    _, lengths, values = find_runs(keys.read(Window(0, 0, 2048, 2048).intersect(Window.of(keys.size))))
    if len(values) > lengths.sum() / (2 if allow_noise else 3):
        return False
    areas = np.sort(np.bincount(np.unique(values, return_inverse=True)[1], lengths))
    return len(areas) <= 256 or (allow_noise and areas[-32:].sum() >= 0.75 * areas.sum())


def looks_like_mask(file: ImageRef | Path, allow_noise: bool = False) -> bool:
    try:
        plane = open_plane(file, by_colour=False)
        return (allow_noise or not plane.lossy) and has_flat_areas(plane.keys, allow_noise)
    except InputError:
        return False


class LookupTable:
    """Maps keys to class indices or IGNORE. A pixel whose key is not in the table is noise, and joins a nearby class.

    `antialiased` says that the masks' edges are antialiased.
    """

    def __init__(self, indices: Mapping[int, int], antialiased: bool = False) -> None:
        self.antialiased = antialiased
        table = dict(sorted({NAN_KEY: IGNORE, **indices}.items()))
        self.keys = np.array(list(table), np.int64)
        self.indices = np.array(list(table.values()), np.int16)
        is_byte = (self.keys >= 0) & (self.keys < 256)
        self._byte_table = np.full(256, _UNKNOWN, np.int16)
        self._byte_table[self.keys[is_byte]] = self.indices[is_byte]

    def decode(self, keys: np.ndarray) -> np.ndarray:
        """Convert (h, w) keys to (h, w) int16 class indices."""
        if keys.dtype == np.uint8 and keys.size:
            import cv2

            if (indices := cv2.LUT(keys, self._byte_table)).min() > _UNKNOWN:
                return indices
        # Masks have few runs, so runs are looked up and not pixels. An entry is a position in the table.
        _, lengths, values = find_runs(keys)
        entries = np.minimum(np.searchsorted(self.keys, values), len(self.keys) - 1)
        known = self.keys[entries] == values
        if known.all():
            return np.repeat(self.indices[entries], lengths).reshape(keys.shape)
        noise, inverse = np.unique(values[~known], return_inverse=True)
        entries[~known] = self._find_nearest_entries(noise)[inverse]
        plane = np.repeat(entries.astype(np.int32), lengths).reshape(keys.shape)
        uncertain = (
            _find_blended_pixels(keys, plane) if self.antialiased else np.flatnonzero(np.repeat(~known, lengths))
        )
        snap_to_neighbours(keys, plane, self.keys, uncertain, SEARCH_RADII if self.antialiased else SEARCH_RADII[:2])
        return self.indices[plane]

    def _find_nearest_entries(self, keys: np.ndarray) -> np.ndarray:
        chunks = np.array_split(keys, len(keys) * len(self.keys) // (8 * _CHUNK_PIXELS) + 1)
        return np.concatenate([key_distance(chunk[:, None], self.keys[None]).argmin(axis=1) for chunk in chunks])


def snap_to_neighbours(
    keys: np.ndarray, entries: np.ndarray, table: np.ndarray, uncertain: np.ndarray, radii: Sequence[int]
) -> None:
    """Give each uncertain pixel, in place, the entry of the certain neighbour with the closest key, if any.

    `keys` and `entries` are (h, w), an entry is a position in the keys of `table`, and `uncertain` has flat indices.
    """
    certain = entries.copy()
    certain.ravel()[uncertain] = -1
    for pixels in np.array_split(uncertain, len(uncertain) // _CHUNK_PIXELS + 1):
        pixel_keys, chosen = keys.ravel()[pixels], entries.ravel()[pixels]
        best = np.full(len(pixels), np.inf, np.float32)
        first_entry, has_two_classes = np.full(len(pixels), -1, entries.dtype), np.zeros(len(pixels), bool)
        for radius in radii:
            # A blended pixel is between two classes, so its search ends once it has seen two.
            active = np.flatnonzero(~has_two_classes)
            for seen in gather_neighbours(certain, pixels[active], radius):
                distances = np.where(seen >= 0, key_distance(table[seen], pixel_keys[active]), np.inf)
                closer = distances < best[active]
                best[active[closer]], chosen[active[closer]] = distances[closer], seen[closer]
                first_entry[active] = np.where(first_entry[active] < 0, seen, first_entry[active])
                has_two_classes[active] |= (seen >= 0) & (seen != first_entry[active])
        entries.flat[pixels] = chosen


def _find_blended_pixels(keys: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Return the flat indices of pixels on a ramp between classes. Halfway from 0 to 200 is not the class 100."""
    edges = np.flatnonzero(find_edges(entries))
    chunks = np.array_split(edges, len(edges) // _CHUNK_PIXELS + 1)
    ramps = np.concatenate([measure_ramps(keys.ravel()[chunk], gather_neighbours(keys, chunk)) for chunk in chunks])
    return edges[ramps > _MAX_FLAT_STEP]


class ClassIndices(RasterView):
    """A plane of keys, read as one int16 band of class indices."""

    def __init__(self, keys: Raster, table: LookupTable) -> None:
        super().__init__(keys)
        self._table = table
        self.dtype, self.nodata = np.dtype(np.int16), None

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        # Noise takes its class from the pixels around it. With a margin, the result does not depend on the window.
        margin = SEARCH_RADII[-1] + 1
        grown = Window(window.top - margin, window.left - margin, window.height + 2 * margin, window.width + 2 * margin)
        outer = grown.intersect(Window.of(self.size))
        return self._table.decode(self.source.read(outer)[:, :, 0])[window.relative_to(outer).slices][:, :, None]
