"""Counting the values in a dataset's masks, and separating classes from antialiasing and JPEG noise."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding, count, none_readable, some
from anysize.formats.masks.class_pixels import RawValueCounts, count_raw_values
from anysize.formats.masks.names import ImageFile
from anysize.formats.masks.planes import (
    COLOUR,
    NAN_KEY,
    find_edges,
    find_runs,
    gather_neighbours,
    key_distance,
    key_of,
    measure_ramps,
    open_plane,
    pack_colours,
    unpack_colours,
    value_of,
)
from anysize.geometry import Window
from anysize.io.scan_cache import ScanResult, scan_with_cache
from anysize.structures import RawValue
from anysize.structures.raster import Raster, split_into_blocks
from anysize.structures.schema import MAX_CLASSES

JPEG_NOISE = 24
"""How far JPEG compression moves the values inside a uniform area."""

_MIN_SOLID_SHARE = 0.1
"""A value forms areas if this share of its pixels is solid, as in a square of 3 by 3 pixels."""
_SMALL_IDS = 16
"""Values below this are likely to be class numbers."""
_MAX_PIXELS_EXAMINED = 20_000
_MAX_KEYS_PER_MASK = 512


class ValueHistogram:
    """Counts the pixels of each key, and how they are arranged. `keys` is (N,) and ascending, and `counts` is (6, N).

    The rows of `counts` are named below. The last four are counted only for values that form no areas.

    - `pixels`: all pixels with the key.
    - `solid`: those equal to all eight neighbours.
    - `smooth`: those within JPEG_NOISE of all neighbours.
    - `blended`: those whose key is between the keys of two opposite neighbours.
    - `boundary`: those that touch two other keys.
    - `isolated`: those with no equal neighbour.
    """

    def __init__(self, keys: np.ndarray, counts: np.ndarray) -> None:
        self.keys, self.counts = keys, counts
        self.pixels, self.solid, self.smooth, self.blended, self.boundary, self.isolated = counts


def _sum_histograms(histograms: Sequence[ValueHistogram]) -> ValueHistogram:
    if len(histograms) == 1:
        return histograms[0]
    keys, bins = np.unique(np.concatenate([histogram.keys for histogram in histograms]), return_inverse=True)
    rows = np.concatenate([histogram.counts for histogram in histograms], axis=1)
    return ValueHistogram(keys, np.stack([np.bincount(bins, row, len(keys)) for row in rows]))


def _count_values(plane: Raster) -> ValueHistogram:
    total = _sum_histograms(
        [_count_block(plane.read(window)[:, :, 0]) for window in split_into_blocks(Window.of(plane.size))]
    )
    is_number = total.keys != NAN_KEY
    return ValueHistogram(total.keys[is_number], total.counts[:, is_number])


def _count_block(block: np.ndarray) -> ValueHistogram:
    starts, lengths, values = find_runs(block)
    keys, run_bins = np.unique(values, return_inverse=True)
    counts = np.zeros((6, len(keys)))
    counts[0] = np.bincount(run_bins, lengths)
    counts[1] = counts[0] - np.bincount(np.searchsorted(keys, block[find_edges(block)]), minlength=len(keys))
    is_thin = counts[1] < _MIN_SOLID_SHARE * counts[0]
    if is_thin.any():
        pixels = np.flatnonzero(np.repeat(is_thin[run_bins], lengths))
        if len(pixels) > _MAX_PIXELS_EXAMINED:
            # The first pixel of every value is kept, so that rare values are examined too.
            firsts = starts[np.unique(run_bins, return_index=True)[1]][is_thin]
            pixels = np.union1d(np.random.default_rng(0).choice(pixels, _MAX_PIXELS_EXAMINED), firsts)
        centres, neighbours = block.ravel()[pixels], gather_neighbours(block, pixels)
        differs = neighbours != centres
        first_other = np.take_along_axis(neighbours, differs.argmax(axis=0)[None], axis=0)
        smooth = key_distance(neighbours, centres).max(axis=0) <= JPEG_NOISE
        blended = measure_ramps(centres, neighbours) > 0
        boundary = (differs & (neighbours != first_other)).any(axis=0)
        isolated = differs.all(axis=0)
        bins = np.searchsorted(keys, centres)
        weights = counts[0] / np.maximum(np.bincount(bins, minlength=len(keys)), 1)
        counts[2:] = [np.bincount(bins, row, len(keys)) * weights for row in (smooth, blended, boundary, isolated)]
    return ValueHistogram(keys.astype(np.int64), counts)


@dataclass(frozen=True)
class ClassValues:
    """The keys of a dataset's masks that are not noise, in ascending order."""

    keys: list[int]
    antialiased: bool
    """Whether edges are antialiased throughout, so that even a pixel with a class's key may be a blend."""

    def snap_to(self, known: list[int]) -> list[int]:
        """Return the keys. In antialiased masks, a key that is close to a `known` key is replaced by it."""
        if not self.antialiased or not known:
            return self.keys
        distances = key_distance(np.array(self.keys, np.int64)[:, None], np.array(known)[None])
        rows = zip(self.keys, distances, strict=True)
        return sorted({known[row.argmin()] if row.min() <= JPEG_NOISE / 2 else key for key, row in rows})


@dataclass
class MaskScan:
    """Statistics from one pass over all masks of a dataset."""

    by_colour: bool
    """Whether palette masks were read by their colours."""
    histogram: ValueHistogram = field(default_factory=lambda: ValueHistogram(np.zeros(0, np.int64), np.zeros((6, 0))))
    keys_by_mask: dict[ImageFile, np.ndarray] = field(default_factory=dict)
    """The keys in each readable mask. Of a mask with very many keys, only the commonest are kept."""
    raw_value_counts: dict[ImageFile, RawValueCounts] = field(default_factory=dict)
    """The statistics of each noise-free mask, which save decoding it a second time."""
    palettes: dict[bytes, np.ndarray] = field(default_factory=dict)
    """Each distinct palette, as the key of the colour at each index."""
    has_masks_without_palette: bool = False
    nodata: set[float] = field(default_factory=set)
    lossy: bool = False
    errors: list[InputError] = field(default_factory=list)

    @property
    def palette(self) -> np.ndarray | None:
        """The longest palette, if the masks were read as palette indices."""
        return max(self.palettes.values(), key=len, default=None)

    def find_masks_with(self, keys: Collection[int]) -> list[ImageFile]:
        wanted = set(keys)
        return [mask for mask, mask_keys in self.keys_by_mask.items() if not wanted.isdisjoint(mask_keys.tolist())]

    def find_class_values(self, snap: bool) -> ClassValues:
        """Separate the class values from the noise. Without `snap`, every value is a class."""
        if not snap or not len(self.histogram.keys):
            return ClassValues(self.histogram.keys.tolist(), antialiased=False)
        return _find_class_values(self.histogram, self.lossy)

    def check_recoverable(self, values: ClassValues) -> None:
        """Raise an error if the masks are too noisy for `values` to be trusted."""
        histogram, total = self.histogram, self.histogram.pixels.sum()
        noisiest = max(self.keys_by_mask, key=lambda mask: len(self.keys_by_mask[mask])).path
        remedy = "Export the masks again as PNG, without smoothing, or list the true values in data.classes."
        unexplained = histogram.pixels[distance_to_nearest(histogram.keys, values.keys[:256]) > JPEG_NOISE].sum()
        if len(values.keys) < 2 or unexplained / total > 0.35 or histogram.solid.sum() < 0.05 * total:
            cause = f"the masks hold {len(histogram.keys):,} different values, and none of them stand out as classes"
            raise InputError(cause, f"Check that these files are masks. {remedy}", noisiest)
        forms_areas = histogram.solid >= np.maximum(0.3 * histogram.pixels, 64)
        ids = histogram.keys[(histogram.keys < _SMALL_IDS) & forms_areas]
        if self.lossy and len(ids) > 1 and np.diff(ids).min() <= 4:
            raise InputError("JPEG has mixed class numbers that lie too close to be told apart", remedy, noisiest)

    def describe_noise(self, class_keys: Collection[int]) -> list[Finding]:
        is_noise = ~np.isin(self.histogram.keys, list(class_keys))
        if not is_noise.any():
            return []
        share = self.histogram.pixels[is_noise].sum() / self.histogram.pixels.sum()
        noise = self.histogram.keys[is_noise].tolist()
        message = (
            f"{100 * share:.2g}% of the mask pixels hold {count(len(noise), 'stray value')}, probably from smoothing "
            "or JPEG compression. These pixels are given the class around them. To keep a value as a class, list it in "
            "data.classes."
        )
        return [Finding("warning", message, tuple(mask.name for mask in self.find_masks_with(noise)))]

    def parse_classes(self, values: Sequence[RawValue] | None) -> list[int] | None:
        """Return the keys of the setting `data.classes`, or None if it is not set."""
        if values is None:
            return None
        keys = [self._parse_value(value) for value in values]
        if len(set(keys)) < len(keys):
            raise InputError(f"data.classes lists a value twice: {some(values)}", "List each value once.")
        return keys

    def parse_ignore(self, values: Sequence[RawValue] | None) -> list[int]:
        """Return the keys of the setting `data.ignore`. For masks in colour, three numbers are one colour."""
        values = values or ()
        in_colour = self.histogram.keys.max(initial=0) >= COLOUR
        is_triple = len(values) == 3 and all(isinstance(value, int) and 0 <= value <= 255 for value in values)
        if is_triple and (in_colour or (self.palettes and len(set(values)) < 3)):
            values = [tuple(values)]  # type: ignore[list-item]
        return list(dict.fromkeys(map(self._parse_value, values)))

    def _parse_value(self, value: RawValue) -> int:
        """A colour that is given for palette masks stands for its index, preferably one that the masks use."""
        key = key_of(value)
        if self.palette is None or isinstance(value, int) or key not in self.palette:
            return key
        indices = np.flatnonzero(self.palette == key).tolist()
        return next((index for index in indices if index in self.histogram.keys), indices[0])

    def make_value_error(self, keys: Sequence[int], problem: str, remedy: str) -> InputError:
        """Make an error that names a mask with some of the keys. `problem` continues the words "..., which"."""
        masks = self.find_masks_with(keys) or list(self.keys_by_mask)
        in_first = [key for key in keys if key in self.keys_by_mask[masks[0]]] or keys
        cause = f"the mask holds the value {describe_keys(in_first)}, which {problem}"
        if len(masks) > 1:
            cause += f"; {count(len(masks), 'mask')} in all hold {describe_keys(keys)}"
        return InputError(cause, remedy, masks[0].path)


def describe_keys(keys: Sequence[int]) -> str:
    return some(map(value_of, keys))


def scan_masks(masks: Sequence[ImageFile], by_colour: bool = False) -> MaskScan:
    """Read every mask. Palette masks are read by index, unless `by_colour` is set or their palettes disagree."""
    scan = _read_masks(masks, by_colour)
    if not scan.keys_by_mask:
        raise none_readable(scan.errors, "masks")
    return scan if _palettes_agree(scan) else _read_masks(masks, by_colour=True)


def _read_masks(masks: Sequence[ImageFile], by_colour: bool) -> MaskScan:
    def read(mask: ImageFile) -> ScanResult:
        plane = open_plane(mask.ref, by_colour)
        histogram = _count_values(plane.keys)
        result = {"keys": histogram.keys, "counts": histogram.counts, "palette": plane.palette}
        file_info = {"nodata": plane.nodata, "lossy": plane.lossy}
        return result | file_info | count_raw_values(plane, histogram.keys, mask.path.name)

    scan = MaskScan(by_colour)
    histograms = [scan.histogram]
    results = scan_with_cache(masks, lambda mask: [mask.ref], read, str(by_colour), "Reading masks")
    for mask, result in results:
        if isinstance(result, InputError):
            scan.errors.append(result)
            continue
        histogram, palette = ValueHistogram(result["keys"], result["counts"]), result["palette"]
        scan.keys_by_mask[mask] = histogram.keys[np.argsort(-histogram.pixels)[:_MAX_KEYS_PER_MASK]]
        if "size" in result:
            scan.raw_value_counts[mask] = RawValueCounts.from_cache(result, histogram.keys)
        scan.lossy |= result["lossy"]
        if result["nodata"] is not None:
            scan.nodata.add(result["nodata"])
        if palette is None:
            scan.has_masks_without_palette |= bool(histogram.keys.any())
        elif palette.tobytes() not in scan.palettes:
            scan.palettes[palette.tobytes()] = pack_colours(palette[None]).ravel().astype(np.int64)
        histograms.append(histogram)
        if len(histograms) > 64:  # Summing as we go bounds the memory.
            histograms = [_sum_histograms(histograms)]
    scan.histogram = _sum_histograms(histograms)
    return scan


def _palettes_agree(scan: MaskScan) -> bool:
    """Return whether each palette index that is used stands for the same class in all masks."""
    longest, used = scan.palette, scan.histogram.keys
    if longest is None:
        return True
    if used.max(initial=0) >= COLOUR:
        return False
    used = used[(used >= 0) & (used < len(longest))]
    for palette in scan.palettes.values():
        shared = used[used < len(palette)]
        if (palette[shared] != longest[shared]).any():
            return False
    # If the files have different palettes, two indices of one colour come from palettes that were truncated.
    if len(scan.palettes) > 1 and len(set(longest[used].tolist())) < len(used):
        return False
    # If other masks are plain grey, the class values are the grey levels of a grey palette, and not its indices.
    is_grey = longest.max() < COLOUR
    return not (scan.has_masks_without_palette and is_grey and (longest != np.arange(len(longest))).any())


def distance_to_nearest(keys: np.ndarray, targets: list[int]) -> np.ndarray:
    """Return the (N,) distances from N keys to the nearest of the target keys."""
    nearest = np.full(len(keys), np.inf, np.float32)
    for target in targets:
        np.minimum(nearest, key_distance(keys, np.array([target])), out=nearest)
    return nearest


def _find_class_values(histogram: ValueHistogram, lossy: bool) -> ClassValues:
    keys = histogram.keys
    forms_areas = histogram.solid >= _MIN_SOLID_SHARE * histogram.pixels
    blends = int((~forms_areas & (histogram.blended >= 0.3 * histogram.pixels)).sum())
    # Among small class numbers, tiny objects and thin rings look like blends, so more evidence is needed.
    if keys[keys != 255].max(initial=0) < _SMALL_IDS:
        antialiased = blends >= max(3, forms_areas.sum() / 4) and forms_areas.sum() > 1
    else:
        antialiased = blends >= max(2, forms_areas.sum() / 4)
    if not (antialiased or lossy):
        return ClassValues(keys[~_find_rare_noise(histogram, forms_areas)].tolist(), antialiased=False)
    if not lossy and not forms_areas.any() and len(keys) <= _SMALL_IDS:
        return ClassValues(keys.tolist(), antialiased=False)
    classes = _find_large_classes(histogram, forms_areas, is_noisy=lossy or keys[-1] >= COLOUR)
    _add_small_classes(histogram, classes)
    _add_outlying_classes(histogram, classes)
    return ClassValues(sorted(classes), antialiased=True)


def _find_rare_noise(histogram: ValueHistogram, forms_areas: np.ndarray) -> np.ndarray:
    """In clean masks, flag the rare keys that are on boundaries, are single pixels, or are very near a class's key."""
    keys, pixels = histogram.keys, histogram.pixels
    classes = keys[forms_areas]
    if not 2 <= len(classes) <= MAX_CLASSES:
        return np.zeros(len(keys), bool)
    is_rare = pixels <= 0.05 * (pixels - histogram.solid).sum()
    is_near = distance_to_nearest(keys, classes.tolist()) <= 4
    is_scattered = (histogram.boundary >= 0.7 * pixels) | ((histogram.isolated == pixels) & (pixels < 10))
    is_class_number = (keys < _SMALL_IDS) & (histogram.isolated + histogram.boundary < pixels / 2)
    # If the classes are numbered closely, a nearby number is a class however few pixels it has.
    ids = classes[classes != 255]
    if classes[-1] < COLOUR and len(ids) > 1 and np.diff(ids).min() < _SMALL_IDS:
        is_class_number |= (keys <= 2 * ids.max(initial=0) + _SMALL_IDS) | np.isin(keys, (255, 65535))
    return ~forms_areas & is_rare & (is_near | is_scattered) & ~is_class_number


def _find_large_classes(histogram: ValueHistogram, forms_areas: np.ndarray, is_noisy: bool) -> list[int]:
    classes: list[int] = []
    for index in sorted(np.flatnonzero(forms_areas), key=lambda index: -histogram.solid[index])[: MAX_CLASSES + 1]:
        # JPEG leaves uniform blocks that are slightly off the true value, so a key near a larger class is dropped.
        is_mostly_solid = histogram.solid[index] >= max(0.5 * histogram.pixels[index], 64)
        radius = (3 if is_mostly_solid else JPEG_NOISE) if is_noisy else 0
        if not classes or key_distance(np.array(classes), histogram.keys[[index]]).min() > radius:
            classes.append(int(histogram.keys[index]))
    return classes


def _add_small_classes(histogram: ValueHistogram, classes: list[int]) -> None:
    """Add the classes that have no uniform area left, but whose pixels cluster about one key and are not blends."""
    unassigned = distance_to_nearest(histogram.keys, classes) > JPEG_NOISE
    # Smooth pixels count most. The epsilon ranks every unassigned key above the assigned ones.
    score = histogram.smooth + (histogram.pixels - histogram.blended) / 8 + 1e-6
    for _ in range(256):
        if not unassigned.any():
            break
        peak = int(np.argmax(np.where(unassigned, score, 0)))
        distances = key_distance(histogram.keys, histogram.keys[[peak]])
        near, surrounding = unassigned & (distances <= JPEG_NOISE / 2), distances <= 1.5 * JPEG_NOISE
        pixels, smooth, blended = (row[near].sum() for row in (histogram.pixels, histogram.smooth, histogram.blended))
        at_peak = histogram.pixels[peak]
        is_exact = at_peak >= max(0.7 * pixels, 10) and histogram.blended[peak] < 0.2 * at_peak
        is_cluster = smooth >= max(0.3 * pixels, 8, 0.55 * histogram.smooth[surrounding].sum())
        if is_exact or (is_cluster and blended < 0.9 * pixels):
            classes.append(int(histogram.keys[peak]))
            unassigned &= ~surrounding
        else:
            unassigned &= ~near


def _add_outlying_classes(histogram: ValueHistogram, classes: list[int]) -> None:
    """Add the keys that no mixture of the classes could give. They are all that JPEG leaves of a tiny class."""
    colours = unpack_colours(histogram.keys)
    while 0 < len(classes) <= MAX_CLASSES:
        known = unpack_colours(np.array(classes))
        outside = colours - colours.clip(known.min(axis=1, keepdims=True), known.max(axis=1, keepdims=True))
        excess = np.sqrt(np.square(outside, dtype=np.float64).mean(axis=0))
        near_extreme = key_distance(histogram.keys, histogram.keys[[excess.argmax()]]) <= 2 * JPEG_NOISE
        outlying = (excess > 2.5 * JPEG_NOISE) & near_extreme
        if histogram.pixels[outlying].sum() < 9:
            break
        # The median of the outlying pixels is the best estimate of the class's key.
        order = np.flatnonzero(outlying)[np.argsort(excess[outlying])]
        totals = np.cumsum(histogram.pixels[order])
        classes.append(int(histogram.keys[order[np.searchsorted(totals, totals[-1] / 2)]]))
