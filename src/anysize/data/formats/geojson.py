"""GeoJSON polygons, brought into the pixels of the rasters that they lie on."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from anysize.data.annotated.attributes import USUAL_KEYS, category_of, class_key
from anysize.data.annotated.documents import Category, Document, Mark, Sheet, Tally
from anysize.data.annotated.finder import Finder
from anysize.data.annotated.naming import holds_labels, split_in
from anysize.data.annotated.shapes import Outline, coordinates
from anysize.errors import InputError
from anysize.geometry import Size
from anysize.io.open import is_tiff, open_stored
from anysize.structures.raster import Georeference

NAME = "GeoJSON"

_LONGITUDE_LATITUDE = 4326
Parts = list[list[np.ndarray]]


def recognise(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, dict) and first.get("type") in ("FeatureCollection", "Feature")


class Maps:
    """Where the rasters of a folder lie. Each is opened once, however many files are laid over it."""

    def __init__(self, finder: Finder) -> None:
        self._own = finder
        self._places: dict[Path, tuple[Georeference | None, Size]] = {}

    @cached_property
    def _finder(self) -> Finder:
        return self._own if self._own.images else self._own.neighbours

    @cached_property
    def _numbered(self) -> dict[tuple[str, ...], list[Path]]:
        groups: dict[tuple[str, ...], list[Path]] = {}
        for path in filter(is_tiff, self._own.images):
            if not self._own.is_label(path.parent):
                groups.setdefault(_numbers(path), []).append(path)
        return groups

    def namesake(self, path: Path) -> Path | None:
        """The raster of the same name, or else the only one with the same numbers in its name."""
        sheet = Sheet(f"{path.stem}.tif", split=split_in(path.parts[-3:-1]))
        self._finder.locate(Document(path, NAME, [sheet]))
        numbered = self._numbered.get(_numbers(path), []) if _numbers(path) else []
        return sheet.image or (numbered[0] if len(numbered) == 1 else None)

    def georeferenced(self) -> list[Path]:
        return [path for paths in self._numbered.values() for path in paths if self.place(path)[0]]

    def place(self, path: Path) -> tuple[Georeference | None, Size]:
        if path not in self._places:
            raster = open_stored(path).raster
            self._places[path] = raster.georeference, raster.size
        return self._places[path]


def read(path: Path, content: Any, tally: Tally, key: str | None, maps: Maps) -> Document:
    features = (
        content if isinstance(content, list) else [content] if content["type"] == "Feature" else content["features"]
    )
    key = class_key([feature.get("properties") or {} for feature in features], USUAL_KEYS, key, path, tally)
    namesake = maps.namesake(path)
    # Files that are laid over the same rasters are commonly one a class.
    layer = not (key or namesake or _numbers(path) or holds_labels(path.stem) or split_in([path.stem]))
    shapes: list[tuple[Category, Parts]] = []
    for feature in features:
        with tally.entry(path):
            if parts := list(_polygons(feature["geometry"])):
                shapes.append((category_of(path.stem if layer else (feature.get("properties") or {}).get(key)), parts))
            else:
                tally.add("warning", "Features that are not polygons are left out: <n>.", path)
    rings = [ring for _, parts in shapes for part in parts for ring in part]
    corners = np.concatenate([np.empty((0, 2)), *rings])
    ends = np.cumsum([0, *(sum(len(ring) for part in parts for ring in part) for _, parts in shapes)])
    code = _code(content.get("crs") if isinstance(content, dict) else None, corners)
    sheets, projected, placed = [], {}, np.zeros(len(shapes), bool)
    for image in [namesake] if namesake else maps.georeferenced():
        place, size = maps.place(image)
        if place is None:
            tally.add("note", "Images without a georeference, whose GeoJSON is taken to be in pixels: <n>.", image)
        elif place.crs not in projected:
            projected[place.crs] = _reprojected(corners, code, place.crs, path)
        pixels = corners if place is None else _in_pixels(projected[place.crs], place)
        low, high = (extreme.reduceat(pixels, ends[:-1]) for extreme in (np.minimum, np.maximum))
        inside = ((high > 0) & (low < size[::-1]) & np.isfinite(high - low)).all(axis=1)
        marks = [
            Mark(shapes[index][0], _outline(shapes[index][1], pixels[ends[index] : ends[index + 1]]))
            for index in np.flatnonzero(inside)
        ]
        sheets += [Sheet(image.name, marks, image=image)] if marks or namesake else []
        placed |= inside
    if shapes and not placed.any():
        cause = f"none of its polygons lies on {namesake or 'a georeferenced TIFF of this folder'}"
        raise InputError(cause, "Check the file's crs, or name the rasters with --set data.images=FOLDER.", path)
    tally.add("note", "Features that lie outside the rasters are left out: <n>.", path, int((~placed).sum()))
    scored = bool(features) and all("score" in (feature.get("properties") or {}) for feature in features)
    return Document(path, NAME, sheets, partial=namesake is None, predicted=scored)


def _numbers(path: Path) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", path.stem))


def _polygons(geometry: dict[str, Any] | None) -> Iterator[list[np.ndarray]]:
    kind = geometry and geometry["type"]
    if geometry and kind == "GeometryCollection":
        yield from (polygon for member in geometry["geometries"] for polygon in _polygons(member))
    elif geometry and kind in ("Polygon", "MultiPolygon"):
        for polygon in [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]:
            if rings := [coordinates([position[:2] for position in ring]) for ring in polygon if ring]:
                yield rings


def _outline(parts: Parts, pixels: np.ndarray) -> Outline:
    rings = iter(np.split(pixels.copy(), np.cumsum([len(ring) for part in parts for ring in part])))
    return Outline([[next(rings) for _ in part] for part in parts], exact=True)


def _code(crs: dict[str, Any] | None, corners: np.ndarray) -> int | None:
    """The EPSG code, or None for the raster's own system. GDAL never gets the name: it would follow a URL."""
    if not crs:
        return _LONGITUDE_LATITUDE if (np.abs(corners) <= (360, 90)).all() else None
    name = str(crs["properties"].get("name") or f"EPSG:{crs['properties']['code']}")
    if re.search(r"CRS:?84$", name, re.IGNORECASE):
        return _LONGITUDE_LATITUDE
    if match := re.search(r"EPSG\b.*?(\d{4,6})$", name[:200], re.IGNORECASE):
        return int(match[1])
    raise ValueError(f"its crs '{name}' is not an EPSG code")


def _reprojected(corners: np.ndarray, code: int | None, wkt: str | None, path: Path) -> np.ndarray:
    if code is None or wkt is None or not len(corners):
        return corners
    import rasterio
    from rasterio.warp import transform

    try:
        with rasterio.Env():
            return np.column_stack(transform(rasterio.CRS.from_epsg(code), rasterio.CRS.from_wkt(wkt), *corners.T))
    except Exception as error:  # GDAL's errors have no public base class.
        cause = f"its coordinates cannot be brought from EPSG:{code} into the raster's system ({error})"
        raise InputError(cause, "Check the file's crs; longitude comes before latitude.", path) from error


def _in_pixels(corners: np.ndarray, place: Georeference) -> np.ndarray:
    matrix = np.reshape(place.transform, (2, 3))
    with np.errstate(invalid="ignore"):
        return (corners - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T
