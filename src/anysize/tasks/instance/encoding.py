"""A box-local mask as COCO and GeoJSON spell it."""

from typing import Any

import numpy as np

from anysize.geometry import Size
from anysize.structures.masks import CroppedMask
from anysize.structures.raster import Georeference

PIXELS = Georeference(None, (1, 0, 0, 0, 1, 0))
"""For images that have no georeference: x is the column and y the row."""


def _runs(patch: CroppedMask, size: Size) -> np.ndarray:
    """Lengths of the runs of background and object in turn, down the columns of an image of `size`."""
    columns, rows = np.nonzero(np.diff(patch.mask.T, axis=1, prepend=False, append=False))
    changes = (columns.astype(np.int64) + patch.window.left) * size[0] + rows + patch.window.top
    # A run that ends one column and one that begins the next are a single run.
    places, repeats = np.unique(changes, return_counts=True)
    runs = np.diff(places[repeats == 1], prepend=0, append=size[0] * size[1])
    return runs if runs[-1] else runs[:-1]


def run_length_code(patch: CroppedMask, size: Size) -> dict[str, Any]:
    """COCO's compressed RLE: from the fourth on, each run less the one two before, in signed groups of five bits."""
    runs = _runs(patch, size)
    values = np.concatenate([runs[:3], runs[3:] - runs[1:-2]])[:, None]
    shifts = np.arange(0, 60, 5)
    last = (np.where(values < 0, ~values, values) >> (shifts + 4) != 0).sum(axis=1, keepdims=True) * 5
    letters = ((values >> shifts) & 31) + 32 * (shifts < last) + 48
    return {"size": list(size), "counts": letters[shifts <= last].astype(np.uint8).tobytes().decode()}


def on_map(points: np.ndarray, place: Georeference) -> np.ndarray:
    """Image points (..., 2) in map coordinates."""
    matrix = np.reshape(place.transform, (2, 3))
    return points @ matrix[:, :2].T + matrix[:, 2]


def geometry(patch: CroppedMask, place: Georeference) -> dict[str, Any]:
    """The outline along the pixels' edges. Outer rings run anticlockwise, and those of holes clockwise."""
    from rasterio.features import shapes

    a, b, _, d, e, _ = place.transform
    polygons = []
    for shape, _ in shapes(patch.mask.astype(np.uint8), mask=patch.mask):
        rings = []
        for index, ring in enumerate(map(np.array, shape["coordinates"])):
            turn = (ring[:-1, 0] @ ring[1:, 1] - ring[1:, 0] @ ring[:-1, 1]) * (a * e - b * d)
            points = on_map(ring + np.array([patch.window.left, patch.window.top]), place)
            rings.append((points if (turn > 0) == (index == 0) else points[::-1]).tolist())
        polygons.append(rings)
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}


def crs_member(place: Georeference) -> dict[str, Any]:
    """What a GeoJSON file needs so that GDAL and QGIS do not take its coordinates for longitude and latitude."""
    from rasterio.crs import CRS

    if place.crs is None:
        return {}
    code = CRS.from_wkt(place.crs).to_epsg(confidence_threshold=100)
    name = place.crs if code is None else f"urn:ogc:def:crs:EPSG::{code}"
    return {} if code == 4326 else {"crs": {"type": "name", "properties": {"name": name}}}
