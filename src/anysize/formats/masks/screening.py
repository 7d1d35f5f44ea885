"""Scanning a dataset's masks until it is known how to read them: their bands, outliers, palettes and false rims."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.masks.names import ImageFile
from anysize.formats.masks.noise import SMALL_IDS
from anysize.formats.masks.odd_masks import Outliers, find_outliers, find_palette_outliers
from anysize.formats.masks.planes import COLOUR, read_centre, unpack_colours
from anysize.formats.masks.reading import MaskReading
from anysize.formats.masks.rims import find_rim_radius
from anysize.formats.masks.values import MaskScan, describe_keys, palettes_agree, scan_masks
from anysize.formats.settings import DataSettings
from anysize.io.scan_cache import ScanResult, scan_with_cache

_MASKS_FOR_RIMS, _SIDE_FOR_RIMS = 8, 1024


def screen_masks(
    masks: Sequence[ImageFile],
    settings: DataSettings,
    find_declared: Callable[[MaskScan], Collection[int]],
    model: Collection[int] = (),
    *,
    by_colour: bool = False,
) -> MaskScan:
    """Return the scan of the masks as they should be read. It has findings for all that was corrected.

    `find_declared` gives the keys that a setting or a file declares, and `model` has those of a trained model.
    """
    scan = scan_masks(masks, MaskReading(by_colour))
    if settings.label_rules == 1:
        return _settle_palettes(scan)
    scan = _settle_bands(scan, model)
    if not settings.snap:
        return _settle_palettes(scan)
    if _are_painted_over_pictures(scan):
        scan = _rescan(scan, over_picture=True)
        message = "The classes are painted in colour over the grey images, so every grey pixel is read as background."
        scan.findings.append(Finding("note", message))
    if scan.palettes:
        outliers = find_palette_outliers(scan)
        scan = _settle_palettes(scan) if outliers is None else _apply(outliers, scan)
    outliers = find_outliers(scan, find_declared(scan), model)
    scan = _settle_palettes(_apply(outliers, scan))
    scan.rare_keys = {key for keys in outliers.rare.values() for key in keys}
    if scan.find_class_values(settings).keys != [0, 255] and (radius := find_false_rims(scan)):
        scan = _rescan(scan, rim_radius=radius)
        scan.findings.append(describe_false_rims())
    return scan


def _rescan(scan: MaskScan, masks: Sequence[ImageFile] | None = None, **changes: Any) -> MaskScan:
    rescan = scan_masks(list(scan.masks) if masks is None else masks, replace(scan.reading, **changes))
    return replace(rescan, errors=scan.errors + rescan.errors, findings=scan.findings, rare_keys=scan.rare_keys)


def _apply(outliers: Outliers, scan: MaskScan) -> MaskScan:
    if not outliers.corrections and not outliers.left_out:
        return scan
    scan.errors += outliers.left_out.values()
    scan.findings += outliers.describe_corrections()
    corrections = {mask.ref: correction for mask, correction in outliers.corrections.items()}
    for ref, earlier in scan.reading.corrections.items():
        later = corrections.get(ref)
        composed = (
            {key: later.keys.get(target, target) for key, target in earlier.keys.items()} if later else earlier.keys
        )
        corrections[ref] = earlier._replace(keys=composed)
    return _rescan(scan, [mask for mask in scan.masks if mask not in outliers.left_out], corrections=corrections)


def _settle_palettes(scan: MaskScan) -> MaskScan:
    if palettes_agree(scan):
        return scan
    # A correction turns a mask's keys into the usual indices, which mean nothing once colours are read.
    return _rescan(scan, by_colour=True, corrections={})


def have_class_bands(scan: MaskScan) -> bool:
    """Return whether masks of three bands, which were read as colours, have a band for each class."""
    keys = scan.histogram.keys
    if keys.max(initial=0) < COLOUR or scan.palettes or scan.reading.by_colour:
        return False
    levels = set(np.unique(unpack_colours(keys)).tolist())
    return levels <= {0, 1} or (levels <= {0, 255} and all(values.storage.has_pages for values in scan.masks.values()))


def _are_painted_over_pictures(scan: MaskScan) -> bool:
    """Return whether the coloured pixels form uniform areas, while the grey ones are many and do not."""
    histogram = scan.histogram
    is_grey = histogram.keys < COLOUR
    grey, coloured = histogram.select(is_grey), histogram.select(~is_grey)
    return bool(
        not scan.lossy
        and len(grey.keys) >= 32
        and grey.pixels[~grey.forms_areas].sum() > max(0.1 * histogram.pixels.sum(), 0.3 * grey.pixels.sum())
        and coloured.pixels[coloured.forms_areas].sum() > 0.7 * coloured.pixels.sum()
    )


def settle_id_bands(scan: MaskScan) -> MaskScan:
    """If some masks have a band of ids for each class, read all so. One object in each band looks like binary bands."""
    kinds = {values.bands for values in scan.masks.values()}
    return _rescan(scan, id_bands=True) if "id bands" in kinds else scan


def _settle_bands(scan: MaskScan, model: Collection[int]) -> MaskScan:
    scan = settle_id_bands(scan)
    if have_class_bands(scan):
        scan = _rescan(scan, class_bands=True)
    bands = max(values.storage.bands for values in scan.masks.values())
    if not any(values.has_class_bands for values in scan.masks.values()):
        return scan
    # If some band marks every pixel, the masks are one-hot, and the first band is the value 0.
    if 0 not in scan.histogram.keys and bands not in model:
        scan = _rescan(scan, first_band=0)
    first = scan.reading.first_band
    values = describe_keys(range(first, first + bands))
    message = f"Each of the {bands} bands or pages of a mask marks one class, and they are read as the values {values}."
    if any(values.has_nan for values in scan.masks.values()):
        message += " Where two overlap and neither lies inside the other, pixels are ignored in training and in scores."
    scan.findings.append(Finding("note", message))
    return scan


def find_false_rims(scan: MaskScan, *, are_ids: bool = False) -> int:
    """Return the radius for `remove_rims`, or 0 if the masks were not resized smoothly.

    Blends between class values that lie far apart are stray values, which `find_class_values` finds.
    """
    keys = scan.histogram.keys[scan.histogram.solid > 0]
    if (
        scan.lossy
        or len(keys) < 3
        or keys[-1] >= 1 << 24
        or any(values.has_class_bands for values in scan.masks.values())
    ):
        return 0
    if not are_ids and np.diff(scan.histogram.keys[scan.histogram.forms_areas]).min(initial=SMALL_IDS) >= SMALL_IDS:
        return 0
    masks = [mask for mask, values in scan.masks.items() if len(values.keys) > 1]
    refs = [mask.ref for mask in masks[:: len(masks) // _MASKS_FOR_RIMS + 1]]

    def measure(_: object) -> ScanResult:
        sample = []
        for ref in refs:
            with suppress(InputError):
                sample.append(read_centre(scan.reading.open(ref).keys, _SIDE_FOR_RIMS)[:, :, 0])
        return {"radius": find_rim_radius(sample)}

    context = repr((scan.reading, list(map(scan.reading.corrections.get, refs))))
    ((_, result),) = scan_with_cache([refs], list, measure, context, "Looking at the edges of masks")
    return 0 if isinstance(result, InputError) else result["radius"]


def describe_false_rims() -> Finding:
    message = (
        "The masks were resized smoothly, which left thin rims of in-between values, such as 1 between 0 and 2. "
        "These pixels are given the value beside them. If the rims are real, use --set data.snap=false."
    )
    return Finding("warning", message)
