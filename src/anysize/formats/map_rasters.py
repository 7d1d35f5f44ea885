"""The georeferenced images of a dataset, and conversion between their pixels and map coordinates."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import ImageAnnotations
from anysize.formats.derived import has_derived_word
from anysize.formats.image_matching import ImageMatcher
from anysize.formats.index import FileIndex
from anysize.formats.masks.comparing import MAX_READ_SIDE, describe_details, shrink
from anysize.geometry import Size, Window
from anysize.io.open import list_refs, open_raster, open_stored
from anysize.io.pictures import PictureSource
from anysize.io.source import ImageRef
from anysize.structures.raster import Georeference, sample_pixels

_SIDECAR = re.compile(r"\.(\w{2,4}w|wld|aux\.xml)$", re.IGNORECASE)
"""Matches world files and GDAL's sidecar, which give a PNG or a JPEG its position."""
_SAME_GROUND = 0.9
"""Two rasters show the same ground if this share of one lies on the other."""
_MIN_FLAT_SHARE = 0.8
"""In a mask, at least this share of the sampled pixels equal the one before them. In an image, few do."""
_COMPARED_SIDE = 128
_MIN_CORRELATION = 0.97
_REFINEMENTS = 6
_EDGE_INSET = 1e-3
"""A footprint is this many pixels smaller than its raster, so that shapes which only touch it are outside."""


class MapRaster(NamedTuple):
    path: Path
    georeference: Georeference | None
    size: Size
    bands: int

    @property
    def footprint(self) -> Any:
        """The raster's outline in map coordinates, as a Shapely polygon."""
        import shapely

        assert self.georeference is not None
        outline = shapely.box(_EDGE_INSET, _EDGE_INSET, self.size[1] - _EDGE_INSET, self.size[0] - _EDGE_INSET)
        if self.georeference.is_fitted:
            outline = outline.segmentize(max(self.size) / 8)
        return shapely.transform(outline, self.georeference.to_map)


class MapRasters:
    """The rasters of a dataset. Each is opened once, however many files cover it. Get it with `index.compute_once`."""

    def __init__(self, index: FileIndex) -> None:
        self._index = index
        self._matcher = index.compute_once(ImageMatcher)
        self._images = set(self._matcher.images)
        self._unreadable: list[Path] = []
        self._seems_derived = cache(self._examine)
        self._headers: dict[Path, MapRaster] = {}

    def find_for(self, file: Path) -> MapRaster | None:
        """Return the raster that has the file's name, or else the only one with the same numbers in its name."""
        image = self._matcher.find_same_name(file.stem, file)
        if image is None or self._is_derived_namesake(image):
            numbered = self._by_numbers.get(list_numbers(file.stem), []) if list_numbers(file.stem) else []
            if len(numbered) > 1:
                numbered = [path for path in numbered if path not in self._other_products]
            image = numbered[0] if len(numbered) == 1 else None
        if image is None and not self._georeferenced:
            image = self._matcher.find(file, [file.stem])
        return None if image is None else self._read_header(image, self.list_stack(image))

    def list_stack(self, image: Path) -> Sequence[ImageRef]:
        """Return the planes of an image that declares several. Undeclared pages are bands."""
        with suppress(InputError):
            if len(planes := list_refs(image, self._index.settings.axes)) > 1:
                return planes
        return ()

    def _is_derived_namesake(self, image: Path) -> bool:
        """Whether the raster with a label file's name was made from that file, as `roofs.tif` from `roofs.shp`."""
        raster = self._read_header(image, self.list_stack(image))
        if raster.georeference is None or self._index.settings.label_rules == 1:
            return False
        if image not in self._images:
            return bool(self._georeferenced)
        return (raster.bands == 1 or has_derived_word(image.stem)) and self._is_derived(image)

    @cached_property
    def sources(self) -> list[MapRaster]:
        """The georeferenced rasters, without those that were derived from the labels or from another raster."""
        left_out = set(filter(self._is_derived, self._overlaps))
        # One band on the same ground as a colour image holds scores, heights or an index.
        left_out |= {
            path
            for path, others in self._overlaps.items()
            if self._headers[path].bands == 1
            and any(other.bands >= 3 and other.path not in left_out for other in others)
        }
        left_out |= self._other_products
        # Tiles that were cut from a scene, and its previews, would repeat its objects in several splits.
        copies: dict[tuple[Path, Size, Path], bool] = {}
        for path, others in self._overlaps.items():
            raster = self._headers[path]
            larger = max((other for other in others if other.path not in left_out), key=_count_pixels, default=raster)
            if path not in left_out and _count_pixels(larger) > _count_pixels(raster):
                key = path.parent, raster.size, larger.path
                copies[key] = copies.get(key) or _is_cut_from(raster, larger)
        left_out |= {
            path
            for path, others in self._overlaps.items()
            if any(copies.get((path.parent, self._headers[path].size, other.path)) for other in others)
        }
        return [raster for raster in self._georeferenced if raster.path not in left_out]

    @cached_property
    def _other_products(self) -> set[Path]:
        """The rasters that share their extent with one of other bands, which is finer or has more of them.

        A scene is often delivered as panchromatic, multispectral and sharpened files. A single band ranks last.
        """

        def rank(raster: MapRaster) -> tuple[bool, int, int]:
            return raster.bands > 1, _count_pixels(raster), raster.bands

        def is_better(other: MapRaster, raster: MapRaster) -> bool:
            if other.bands == raster.bands or rank(other) < rank(raster) or self._is_derived(other.path):
                return False
            return _SAME_GROUND < other.footprint.area / raster.footprint.area < 1 / _SAME_GROUND

        return {
            path
            for path, others in self._overlaps.items()
            if any(is_better(other, self._headers[path]) for other in others)
        }

    def set_aside_derived(self, labelled: Collection[Path | None]) -> None:
        """Claim the rasters that are no sources, so that they do not count as images that lack labels."""
        if self._matcher.finder is not self._index.finder:
            return
        sources = {raster.path for raster in self.sources}
        for raster in self._georeferenced:
            if raster.path not in sources and raster.path not in labelled:
                self._index.claimed.add(raster.path)
                message = (
                    "Masks, predictions, copies and other bands on the same ground as an image are not images: <n>. "
                    "--set data.images=NAME chooses the rasters whose path contains NAME."
                )
                self._index.log.add("note", message, raster.path)
        for path in self._unreadable:
            self._index.log.add("warning", "Images that cannot be opened get no labels: <n>.", path)

    @cached_property
    def _candidates(self) -> list[Path]:
        """The images that may be georeferenced. Opening every PNG and JPEG to find out would decode it."""
        sidecars = (
            path for path in self._index.folders.all_files(self._matcher.finder.root) if _SIDECAR.search(path.name)
        )
        placed = {path.parent / _SIDECAR.sub("", path.name) for path in sidecars}
        if self._index.settings.label_rules == 1:
            placed.clear()
        return [
            path
            for path in self._matcher.images
            if path.suffix.lower() not in PictureSource.suffixes or path in placed or path.with_suffix("") in placed
        ]

    @cached_property
    def _by_numbers(self) -> dict[tuple[str, ...], list[Path]]:
        groups = defaultdict(list)
        for path in self._candidates:
            if not self._is_derived(path):
                groups[list_numbers(path.stem)].append(path)
        return groups

    @cached_property
    def _georeferenced(self) -> list[MapRaster]:
        rasters = []
        for path in self._candidates:
            try:
                rasters.append(self._read_header(path))
            except InputError:
                self._unreadable.append(path)
        return [raster for raster in rasters if raster.georeference is not None]

    @cached_property
    def _overlaps(self) -> dict[Path, list[MapRaster]]:
        """For each raster that lies on the same ground as others, those others."""
        import shapely

        rasters = self._georeferenced if self._index.settings.label_rules > 1 else []
        systems = [raster.georeference.crs for raster in rasters if raster.georeference]
        footprints = np.array([raster.footprint for raster in rasters], object)
        for system in set(systems[1:]) - {None, *systems[:1]} if systems and systems[0] else ():
            chosen = np.array([other == system for other in systems])
            try:
                footprints[chosen] = reproject(footprints[chosen], system, systems[0], rasters[0].path)
            except InputError:
                footprints[chosen] = None
        first, second = shapely.STRtree(footprints).query(footprints)
        first, second = first[first != second], second[first != second]
        shared = shapely.area(shapely.intersection(footprints[first], footprints[second]))
        is_same = shared >= _SAME_GROUND * np.minimum(*shapely.area([footprints[first], footprints[second]]))
        others = defaultdict(list)
        for number, other in zip(first[is_same].tolist(), second[is_same].tolist(), strict=True):
            others[rasters[number].path].append(rasters[other])
        return dict(others)

    def _is_derived(self, path: Path) -> bool:
        """Whether a raster is named as a mask or a prediction, or looks like a mask, and lies on one that does not."""
        others = self._overlaps.get(path, ())
        return (
            bool(others) and self._seems_derived(path) and not all(self._seems_derived(other.path) for other in others)
        )

    def _examine(self, path: Path) -> bool:
        if has_derived_word(path.stem):
            return True
        raster = open_stored(ImageRef(path, axes=self._index.settings.axes)).raster
        try:
            pixels = sample_pixels(raster)
        except InputError:
            return False
        is_flat = (pixels[1:] == pixels[:-1]).all(axis=(1, 2))
        # An image may have wide margins without data, but the rest of it varies.
        values, counts = np.unique(pixels[:, 0, 0], return_counts=True)
        is_rest = pixels[1:, 0, 0] != values[counts.argmax()]
        return len(values) <= 32 or bool(is_flat[is_rest].mean() >= _MIN_FLAT_SHARE)

    def _read_header(self, path: Path, planes: Sequence[ImageRef] = ()) -> MapRaster:
        if path not in self._headers:
            raster = open_stored(next(iter(planes), ImageRef(path, axes=self._index.settings.axes))).raster
            image = ImageAnnotations(path.name, path=path)
            self._matcher.finder.add_bands(image)
            bands = len(image.band_files) or raster.channels
            if image.band_files and raster.georeference is not None:
                # The bands are read on the grid of the finest, which need not be this file's.
                with suppress(InputError):
                    raster = open_stored(image.ref._replace(axes=self._index.settings.axes)).raster
                    bands = raster.channels
            self._headers[path] = MapRaster(path, raster.georeference, raster.size, bands)
        return self._headers[path]


def _count_pixels(raster: MapRaster) -> int:
    return raster.size[0] * raster.size[1]


def _is_cut_from(part: MapRaster, whole: MapRaster) -> bool:
    """Whether the middle of `part` shows the same picture as `whole` does there. Another day's image does not."""
    assert part.georeference and whole.georeference
    if part.georeference.crs != whole.georeference.crs or part.bands != whole.bands:
        return False
    size = np.minimum(part.size, _COMPARED_SIDE)
    start = (part.size - size) // 2
    corners = np.array([start, start + size])
    there = to_pixels(part.georeference.to_map(corners[:, ::-1]), whole.georeference)[:, ::-1].round().astype(int)
    if (there[0] < 0).any() or (there[1] > whole.size).any() or (there[1] <= there[0]).any():
        return False
    if np.prod(there[1] - there[0]) > MAX_READ_SIDE**2:
        return False
    details = []
    for raster, ends in ((part, corners), (whole, there)):
        try:
            pixels = open_raster(raster.path).read(Window.between(*ends.ravel().tolist()))
        except InputError:
            return False
        details.append(describe_details(shrink(pixels[:, :, 0], _COMPARED_SIDE // 8)[None])[0])
    return bool(details[0] @ details[1] > _MIN_CORRELATION)


def list_numbers(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", name))


def reproject(geometries: np.ndarray, source: str | None, target: str | None, path: Path) -> np.ndarray:
    """Transform Shapely geometries between systems, each AUTHORITY:CODE or WKT. An unknown one equals the other.

    A geometry that has no place in the target system becomes None.
    """
    if source is None or target is None or source == target:
        return geometries
    import rasterio
    import shapely
    from rasterio.warp import transform

    try:
        with rasterio.Env():
            systems = [
                rasterio.CRS.from_wkt(name) if "[" in name else rasterio.CRS.from_authority(*name.split(":"))
                for name in (source, target)
            ]
            if systems[0] == systems[1] or not all(crs.is_geographic or crs.is_projected for crs in systems):
                return geometries

            def move(points: np.ndarray) -> np.ndarray:
                return np.column_stack(transform(*systems, *points.T))

            moved = _move_possible(geometries, move)
    except Exception as error:  # GDAL's errors have no public base class.
        name = "its own system" if "[" in source else source
        cause = f"its coordinates cannot be transformed from {name} into the raster's system ({error})"
        raise InputError(cause, "Check the file's coordinate system; longitude comes before latitude.", path) from error
    return np.where(np.isfinite(shapely.bounds(moved)).all(axis=1), moved, np.array(None))


def _move_possible(geometries: np.ndarray, move: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Move the geometries, and put None for those outside a projection's domain. Raises if all of them are."""
    import shapely

    moved, errors, pending = np.full(len(geometries), None), [], [np.arange(len(geometries))]
    while pending:
        numbers = pending.pop()
        try:
            moved[numbers] = shapely.transform(geometries[numbers], move)
        except Exception as error:
            errors = [error]
            pending += np.array_split(numbers, 2) if len(numbers) > 1 else []
    if errors and shapely.is_missing(moved).all():
        raise errors[0]
    return moved


def to_pixels(points: np.ndarray, georeference: Georeference) -> np.ndarray:
    """Return map points (N, 2) as image points (x, y), with pixel centres at +0.5."""
    matrix = np.reshape(georeference.transform, (2, 3))
    inverse = np.linalg.inv(matrix[:, :2]).T
    pixels = (points - matrix[:, 2]) @ inverse
    # For control points the transform is only a fit. Its error is corrected, unless that diverges far outside.
    for _ in range(_REFINEMENTS if georeference.is_fitted else 0):
        step = (points - georeference.to_map(pixels)) @ inverse
        remainder = (points - georeference.to_map(pixels + step)) @ inverse
        pixels = pixels + np.where((np.hypot(*remainder.T) < np.hypot(*step.T))[:, None], step, 0)
    return pixels
