"""One pass over all masks of a dataset, which finds the values that each of them holds."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding, count, format_option, none_readable, some
from anysize.formats.masks.class_pixels import RawValueCounts, count_raw_values
from anysize.formats.masks.names import ImageFile
from anysize.formats.masks.noise import (
    JPEG_NOISE,
    MAX_DRIFT,
    MIN_SOLID_SHARE,
    SMALL_IDS,
    ClassValues,
    ValueHistogram,
    count_values,
    distance_to_nearest,
    drop_soft_edges,
    find_class_values,
    sum_histograms,
    undo_drift,
)
from anysize.formats.masks.planes import COLOUR, NAN_KEY, Storage, key_of, pack_colours, value_of
from anysize.formats.masks.reading import MaskReading
from anysize.formats.settings import DataSettings
from anysize.geometry import Size
from anysize.io.scan_cache import Dependency, ScanResult, scan_with_cache, to_key_bytes
from anysize.structures import RawValue

_MAX_KEYS_PER_MASK = 512
_MAX_ROUTINE_NOISE = 0.1
_MAX_UNEXPLAINED = 0.4
_MAX_SHADED = 0.3
_MANY_LINE_VALUES = 8


@dataclass(frozen=True, eq=False, slots=True)
class MaskValues:
    """What one mask holds."""

    keys: np.ndarray
    """(N,), the commonest first. Of a mask with very many keys, only the commonest are kept."""
    solid_shares: np.ndarray
    """(N,): the share of each key's pixels that equal all their neighbours."""
    is_noise: np.ndarray
    """(N,): whether a key occurs mostly as single pixels, or as a blend of its neighbours."""
    size: Size
    storage: Storage
    palette: bytes
    """The name of its palette in `MaskScan.palettes`. It is empty if there is none."""
    bands: str
    """As in `MaskPlane`."""
    has_nan: bool

    @property
    def areas(self) -> list[int]:
        """The keys that form areas."""
        return self.keys[self.solid_shares >= MIN_SOLID_SHARE].tolist()

    @property
    def dominant(self) -> int:
        return int(self.keys[0]) if len(self.keys) else NAN_KEY

    @property
    def lossy(self) -> bool:
        return self.storage.lossy

    @property
    def has_class_bands(self) -> bool:
        return self.bands == "class bands"


@dataclass
class MaskScan:
    """Statistics from one pass over all masks of a dataset."""

    reading: MaskReading
    histogram: ValueHistogram = field(default_factory=lambda: ValueHistogram(np.zeros(0, np.int64), np.zeros((6, 0))))
    masks: dict[ImageFile, MaskValues] = field(default_factory=dict)
    """The masks that can be used."""
    raw_value_counts: dict[ImageFile, RawValueCounts] = field(default_factory=dict)
    """The statistics of each noise-free mask, which save decoding it a second time."""
    palettes: dict[bytes, np.ndarray] = field(default_factory=dict)
    """Each distinct palette, as the key of the colour at each index."""
    has_masks_without_palette: bool = False
    nodata: set[float] = field(default_factory=set)
    lossy: bool = False
    band_names: tuple[str | None, ...] = ()
    """The names of the bands, if each marks a class."""
    rare_keys: set[int] = field(default_factory=set)
    """The keys that hardly any mask holds, if that is unusual for these masks."""
    errors: list[InputError] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def palette(self) -> np.ndarray | None:
        """The longest palette, if the masks were read as palette indices."""
        return max(self.palettes.values(), key=len, default=None)

    def find_masks_with(self, keys: Collection[int]) -> list[ImageFile]:
        wanted = set(keys)
        return [mask for mask, values in self.masks.items() if not wanted.isdisjoint(values.keys.tolist())]

    def find_class_values(self, settings: DataSettings) -> ClassValues:
        """Separate the class values from the noise. Without `data.snap`, every value is a class."""
        if not settings.snap or not len(self.histogram.keys):
            return ClassValues(self.histogram.keys.tolist(), antialiased=False)
        values = find_class_values(self.histogram, self.lossy)
        if settings.label_rules == 1:
            return values
        values = undo_drift(values, self.histogram, self.lossy)
        return values if self.lossy else drop_soft_edges(values, self.histogram)

    def check_recoverable(self, values: ClassValues) -> None:
        """Raise an error if the masks are too noisy for `values` to be trusted."""
        histogram, total = self.histogram, self.histogram.pixels.sum()
        noisiest = max(self.masks, key=lambda mask: len(self.masks[mask].keys)).path
        remedy = "Export the masks again as PNG, without smoothing."
        if self.lossy:
            self._check_numbers_are_not_mixed(remedy)
        unexplained = histogram.pixels[distance_to_nearest(histogram.keys, values.keys[:256]) > JPEG_NOISE].sum()
        if len(values.keys) < 2 or unexplained / total > 0.35 or histogram.solid.sum() < 0.05 * total:
            cause = f"the masks hold {len(histogram.keys):,} different values, and none of them stand out as classes"
            if histogram.keys[-1] <= 255:
                remedy += f" If they are white on black, add {format_keys('classes', [0, 255])}."
            raise InputError(cause, f"Check that these files are masks. {remedy}", noisiest)

    def check_explained(self, values: ClassValues, asks_about_lines: bool) -> None:
        """Raise an error if classes that nothing declares explain little of the masks, or are many thin lines."""
        histogram, path = self.histogram, max(self.masks, key=lambda mask: len(self.masks[mask].keys)).path
        if values.antialiased and not self.lossy:
            is_far = distance_to_nearest(histogram.keys, values.keys[:256]) > MAX_DRIFT
            if (share := histogram.pixels[is_far].sum() / histogram.pixels.sum()) > _MAX_UNEXPLAINED:
                cause = f"{share:.0%} of the mask pixels hold none of the likely classes {describe_keys(values.keys)}"
                remedy = (
                    "If the classes were painted over the image, save the paint alone on a plain background. "
                    f"If the other values are noise, add {format_keys('classes', values.keys)}."
                )
                raise InputError(cause, remedy, path)
            # A blend at an edge differs much from some neighbour, and a pixel of a lit surface from none.
            marked = histogram.pixels.sum() - histogram.pixels.max()
            if histogram.keys[-1] >= COLOUR and histogram.smooth[is_far].sum() > _MAX_SHADED * marked:
                cause = "the colours of the masks change gradually within their regions, as in a shaded rendering"
                remedy = (
                    "Render or paint each class in one flat colour. "
                    "If all that is not black is one class, add --task semantic --set data.ids=objects. "
                    f"If the colours nearest to {describe_keys(values.keys)} are the classes, add "
                    f"{format_keys('classes', values.keys)}."
                )
                raise InputError(cause, remedy, path)
        is_line = (histogram.solid == 0) & (histogram.pixels >= 32) & (histogram.isolated < histogram.pixels / 2)
        lines = np.intersect1d(histogram.keys[is_line & (histogram.keys >= SMALL_IDS)], values.keys).tolist()
        if asks_about_lines and len(lines) >= max(_MANY_LINE_VALUES, 0.75 * len(values.keys)):
            cause = f"{len(lines)} values of the masks ({describe_keys(lines)}) form only thin lines, as outlines do"
            remedy = (
                "If they outline objects, fill them first. If the lines are all one class, add --task semantic "
                "--set data.ids=objects. If each value is a class, add --task semantic --set data.ids=classes."
            )
            raise InputError(cause, remedy, path)

    def _check_numbers_are_not_mixed(self, remedy: str) -> None:
        """Raise an error if JPEG masks hold small class numbers. Two qualities also give 0 and 1, but in two files."""
        histogram = self.histogram
        areas = histogram.keys[histogram.solid >= np.maximum(0.3 * histogram.pixels, 64)]
        ids = areas[areas < SMALL_IDS]
        are_all_dark = histogram.keys.max() <= JPEG_NOISE
        for mask, values in self.masks.items():
            found = np.intersect1d(values.keys[values.solid_shares >= 0.3], ids) if len(ids) > 1 else ids
            if (are_all_dark and len(values.keys) > 1) or np.diff(found).min(initial=SMALL_IDS) <= 4:
                raise InputError("JPEG has mixed class numbers that lie too close to be told apart", remedy, mask.path)

    def describe_noise(self, class_keys: Collection[int], classes: Sequence[int] = ()) -> list[Finding]:
        """`class_keys` are all keys that have a meaning, and `classes` those that `data.classes` would list."""
        is_noise = ~np.isin(self.histogram.keys, list(class_keys))
        if not is_noise.any():
            return []
        # JPEG may move a whole area by a level or two, which leaves no doubt about its class.
        is_far = distance_to_nearest(self.histogram.keys, list(class_keys)[:256]) > MAX_DRIFT if self.lossy else True
        share = self.histogram.pixels[is_noise & is_far].sum() / self.histogram.pixels.sum()
        noise = self.histogram.keys[is_noise].tolist()
        commonest = noise[int(self.histogram.pixels[is_noise].argmax())]
        message = (
            f"{100 * share:.2g}% of the mask pixels hold {count(len(noise), 'stray value')}, probably from smoothing "
            "or JPEG compression. These pixels are given the class around them."
        )
        if classes:
            option = format_keys("classes", sorted({*classes, commonest}))
            message += f" If the commonest, {describe_keys([commonest])}, is a class, add {option}."
        level: Literal["note", "warning"] = (
            "warning" if share > _MAX_ROUTINE_NOISE or self._may_be_a_class(class_keys) else "note"
        )
        return [Finding(level, message, tuple(mask.name for mask in self.find_masks_with(noise)))]

    def _may_be_a_class(self, class_keys: Collection[int]) -> bool:
        """Return whether a common stray value is neither a blend of its neighbours nor very near a class's value."""
        noise = self.histogram.select(~np.isin(self.histogram.keys, list(class_keys)))
        reach = JPEG_NOISE if self.lossy else MAX_DRIFT if len(noise.keys) > 8 else 0
        noise = noise.select(distance_to_nearest(noise.keys, list(class_keys)[:256]) > reach)
        is_common = noise.pixels >= max(0.05 * noise.pixels.sum(), 64 if self.lossy else 0)
        return bool((is_common & (noise.blended < 0.3 * noise.pixels)).any())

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
        masks = self.find_masks_with(keys) or list(self.masks)
        in_first = [key for key in keys if key in self.masks[masks[0]].keys] or keys
        cause = f"the mask holds the value {describe_keys(in_first)}, which {problem}"
        if len(masks) > 1:
            cause += f"; {count(len(masks), 'mask')} in all hold {describe_keys(keys)}"
        return InputError(cause, remedy, masks[0].path)


def describe_keys(keys: Iterable[int]) -> str:
    return some(map(value_of, keys))


def format_keys(setting: str, keys: Iterable[int]) -> str:
    """Return the option that sets `data.classes` or `data.ignore` to the keys."""
    values = ",".join(some([value_of(key)]).replace(" ", "") for key in keys)
    return format_option(f"data.{setting}", f"[{values}]")


def scan_masks(masks: Sequence[ImageFile], reading: MaskReading) -> MaskScan:
    """Read every mask, or load what it holds from the cache."""

    def read(mask: ImageFile) -> ScanResult:
        plane = reading.open(mask.ref)
        histogram = count_values(plane.keys)
        has_nan = bool(histogram.keys[0] == NAN_KEY)
        if has_nan:
            histogram = histogram.select(histogram.keys != NAN_KEY)
        result = {"keys": histogram.keys, "counts": histogram.counts, "palette": plane.palette}
        file = [plane.nodata, plane.lossy, plane.keys.size, plane.storage, plane.bands, plane.band_names, has_nan]
        return result | {"file": file} | count_raw_values(plane, histogram.keys, mask.path.name)

    def list_dependencies(mask: ImageFile) -> list[Dependency]:
        correction = reading.corrections.get(mask.ref)
        return [mask.ref] if correction is None else [mask.ref, to_key_bytes(correction)]

    scan = MaskScan(reading)
    histograms, nodata_votes, storages = [scan.histogram], Counter[float](), dict[Storage, Storage]()
    palette_names: dict[bytes, bytes] = {}
    for mask, result in scan_with_cache(masks, list_dependencies, read, repr(reading), "Reading masks"):
        if isinstance(result, InputError):
            scan.errors.append(result)
            continue
        histogram, palette = ValueHistogram(result["keys"], result["counts"]), result["palette"]
        nodata, lossy, (height, width), stored, bands, band_names, has_nan = result["file"]
        name, storage = b"" if palette is None else palette.tobytes(), Storage(*stored)
        order = np.argsort(-histogram.pixels)[:_MAX_KEYS_PER_MASK]
        _, solid, _, blended, _, isolated = histogram.counts[:, order] / histogram.pixels[order]
        scan.masks[mask] = MaskValues(
            histogram.keys[order],
            solid.astype(np.float32),
            (solid < MIN_SOLID_SHARE) & ((blended >= 0.3) | (isolated >= 0.5)),
            (height, width),
            storages.setdefault(storage, storage),
            palette_names.setdefault(name, name),
            bands,
            has_nan,
        )
        if "size" in result:
            scan.raw_value_counts[mask] = RawValueCounts.from_cache(result, histogram.keys)
        scan.lossy |= lossy
        scan.band_names = scan.band_names or tuple(band_names)
        if nodata is not None:
            nodata_votes[nodata] += 1
        if palette is None:
            # A corrected mask has the keys of the other masks, whether or not those are palette indices.
            scan.has_masks_without_palette |= bool(histogram.keys.any()) and mask.ref not in reading.corrections
        elif name not in scan.palettes:
            scan.palettes[name] = pack_colours(palette[None]).ravel().astype(np.int64)
        histograms.append(histogram)
        if len(histograms) > 64:  # Summing as we go bounds the memory.
            histograms = [sum_histograms(histograms)]
    if not scan.masks:
        raise none_readable(scan.errors, "masks")
    scan.histogram = sum_histograms(histograms)
    # A value that one file declares as nodata may be a class in all the others.
    for value, votes in nodata_votes.items():
        if value in scan.histogram.keys and 2 * votes >= len(scan.find_masks_with([int(value)])):
            scan.nodata.add(value)
    return scan


def palettes_agree(scan: MaskScan) -> bool:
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
