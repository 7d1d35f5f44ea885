"""Measurements of objects, of a semantic mask's regions and of volumes, as scikit-image's `regionprops` defines them.

An image is read block by block, and an object is measured once its last block has passed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from anysize.analysis import hulls
from anysize.analysis.sums import HALO, LabelledBlock, Sums, sum_block
from anysize.formats.object_blocks import paint_object_blocks
from anysize.geometry import Window
from anysize.io.calibration import Calibration
from anysize.structures import IGNORE
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.tiling.regions import Regions, list_blocks, read_padded

Columns = dict[str, np.ndarray]
"""(N,) arrays by name."""

INTENSITIES = ("mean", "std", "min", "max")
_INNER = np.s_[HALO:-HALO, HALO:-HALO]
_POINTS_AT_ONCE = 100_000
"""Objects are measured in batches, whose outlines have about this many points."""


def name_bands(image: Raster) -> list[str]:
    """Return the name of each band in the image's file, or its number from 1 if it has no name of its own."""
    image = image.original or image
    numbers = [str(number) for number in range(1, image.channels + 1)]
    names = image.band_names or numbers
    uses = Counter([*names, *numbers])
    return [name if name and uses[name] == 1 else number for name, number in zip(names, numbers, strict=True)]


class Measurer:
    """Measures the objects of one plane. Both methods yield the sums of whole objects, in batches."""

    def __init__(self, image: Raster, calibration: Calibration, z: int = 0) -> None:
        self._image, self._calibration, self._z = image, calibration, z
        self.valid_area = 0, 0.0
        """How much of the blocks so far has data, in pixels and calibrated."""

    def sum_objects(self, objects: Objects) -> Iterator[Sums]:
        """The objects must not overlap. The keys are their indices."""
        blocks = paint_object_blocks(objects, list_blocks(Window.of(self._image.size)), HALO)
        return self._sum_blocks(
            LabelledBlock(window, labels, self._ignore_nodata(with_halo, window.grow(HALO)), ids - 1, *rest)
            for window, labels, with_halo, ids, *rest in blocks
        )

    def sum_regions(self, regions: Regions) -> Iterator[Sums]:
        """The keys are the regions' ids less one."""
        return self._sum_blocks(
            LabelledBlock(window, labels, read_padded(regions.classes, window, HALO, regions.region), ids - 1, *rest)
            for window, labels, ids, *rest, _ in regions.blocks()
        )

    def _ignore_nodata(self, ids: np.ndarray, window: Window) -> np.ndarray:
        """Return a window's ids with IGNORE beyond the image, and where the background has no data."""
        image, has_data = self._image, ids > 0
        inside = window.intersect(Window.of(image.size))
        has_data[inside.relative_to(window).slices] |= (
            image.valid(image.read(inside)) if image.may_have_nodata else True
        )
        return np.where(has_data, ids, IGNORE)

    def _sum_blocks(self, blocks: Iterable[LabelledBlock]) -> Iterator[Sums]:
        waiting, ended, points = list[Sums](), [], 0
        for block in blocks:
            self._count_valid(block)
            ended.append(block.keys[block.is_last])
            if block.labels.any():
                waiting.append(sum_block(block, self._image.original or self._image, self._calibration, self._z))
                points += len(waiting[-1].outline)
            if points >= _POINTS_AT_ONCE:
                merged = Sums.merge(waiting)
                is_whole = np.isin(merged.keys, np.concatenate(ended))
                waiting, ended, points = [merged.select(~is_whole)], [], 0
                if is_whole.any():
                    yield merged.select(is_whole)
        if any(map(len, waiting)):
            yield Sums.merge(waiting)

    def _count_valid(self, block: LabelledBlock) -> None:
        window, counts = block.window, np.count_nonzero(block.surroundings[_INNER] != IGNORE, axis=1)
        middles = np.arange(window.height)[:, None] * [0, 1] + [window.left + window.width / 2, window.top + 0.5]
        calibrated = float((counts * self._calibration.measure_areas(middles)).sum())
        self.valid_area = self.valid_area[0] + int(counts.sum()), self.valid_area[1] + calibrated


def describe_areas(sums: Sums, calibration: Calibration, bands: list[str]) -> Columns:
    """Return the measurements of whole objects in a plane. Positions are in pixels, and lengths are calibrated."""
    steps = np.broadcast_to(calibration.measure_steps(sums.centres[:, :2] + 0.5), (len(sums), 2, 2))
    widths, heights = np.linalg.norm(steps, axis=1).T
    minor, major = _measure_axes(sums.scatter[:, :2, :2], sums.areas, steps)
    filled = hulls.fill_hulls(sums.outline)
    shape = {
        "calibrated_area": sums.calibrated_areas,
        "perimeter": (sums.steps.T * [widths, heights, np.hypot(widths, heights)]).sum(axis=0),
        "axis_major_length": major,
        "axis_minor_length": minor,
        "feret_diameter_max": hulls.measure_diameters(filled, steps),
        "solidity": sums.areas / hulls.count_pixels(filled),
        "touches_border": sums.border_pixels > 0,
    }
    return _describe_position(sums) | shape | _describe_intensities(sums, bands)


def describe_volumes(sums: Sums, calibration: Calibration, bands: list[str], slices: range) -> Columns:
    """Return the measurements of whole objects in a stack of `slices`."""
    assert calibration.step is not None
    steps = np.zeros((len(sums), 3, 3))
    steps[:, :2, :2], steps[:, 2, 2] = calibration.measure_steps(sums.centres[:, :2] + 0.5), calibration.step
    minor, middle, major = _measure_axes(sums.scatter, sums.areas, steps)
    first, end = sums.starts[:, 2], sums.ends[:, 2]
    shape = {
        "z": sums.centres[:, 2],
        "first_z": first,
        "depth": end - first,
        "calibrated_volume": sums.calibrated_areas * calibration.step,
        "axis_major_length": major,
        "axis_middle_length": middle,
        "axis_minor_length": minor,
        "touches_border": (sums.border_pixels > 0) | (first == slices.start) | (end == slices.stop),
    }
    return _describe_position(sums) | shape | _describe_intensities(sums, bands)


def _measure_axes(scatter: np.ndarray, areas: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the axes (D, N), shortest first, of the ellipses or ellipsoids with the objects' second moments."""
    variances = np.linalg.eigvalsh(steps @ scatter @ steps.transpose(0, 2, 1)).T / areas
    return 2 * np.sqrt((len(variances) + 2) * variances.clip(0))


def _describe_position(sums: Sums) -> Columns:
    (x, y, _), (left, top, _), (width, height, _) = sums.centres.T, sums.starts.T, (sums.ends - sums.starts).T
    box = {"left": left, "top": top, "width": width, "height": height}
    return {"class": sums.classes, "area": sums.areas, "x": x, "y": y} | box


def _describe_intensities(sums: Sums, bands: list[str]) -> Columns:
    counts, totals, squares = sums.moments.T
    with np.errstate(invalid="ignore"):
        means = totals / counts
        values = means, np.sqrt((squares / counts - means**2).clip(0)), sums.minima.T, sums.maxima.T
    return {
        f"{name}_{band}": by_band[index]
        for index, band in enumerate(bands)
        for name, by_band in zip(INTENSITIES, values, strict=True)
    }
