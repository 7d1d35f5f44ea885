"""Finding the tiles of a web map under a vector file, from the three numbers in their names or folders."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.formats.image_matching import ImageMatcher
from anysize.formats.index import FileIndex
from anysize.formats.map_rasters import MapRaster, reproject
from anysize.io.open import open_raster
from anysize.io.web_tiles import WEB_MERCATOR, georeference_tile, locate_tile

_ORDERS = ((0, 1, 2), (2, 0, 1), (0, 2, 1))
"""Where the zoom, the column and the row stand among the numbers: z/x/y, x-y-z and z/y/x."""
_MIN_ZOOM = 8
"""A tile of a lower zoom is so large that shapes may lie on it by chance."""


def find_web_tiles(geometries: Sequence[object], crs: str, file: Path, index: FileIndex) -> list[MapRaster]:
    """Return the tiles within the geometries' bounds, under the numbering that puts the most tiles beneath them."""
    import shapely

    numbers = {}
    for path in index.compute_once(ImageMatcher).images:
        text = "/".join((*path.parts[-3:-1], re.sub(r"@\dx$", "", path.stem)))
        if len(found := re.findall(r"\d{1,9}", text)) >= 3:
            numbers[path] = [int(number) for number in found[-3:]]
    if not numbers or not len(geometries):
        return []
    tree = shapely.STRtree(reproject(np.array(geometries, object), crs, WEB_MERCATOR, file))
    best: dict[Path, tuple[float, float, float, float]] = {}
    extent, most_touched = shapely.box(*shapely.total_bounds(tree.geometries)), 0
    for order, counts_from_south in product(_ORDERS, (False, True)):
        within, touched = {}, 0
        for path, values in numbers.items():
            zoom, column, row = (values[position] for position in order)
            if zoom >= _MIN_ZOOM and (bounds := locate_tile(zoom, column, row)):
                if counts_from_south:
                    bounds = bounds[0], -bounds[3], bounds[2], -bounds[1]
                if shapely.intersects(extent, outline := shapely.box(*bounds)):
                    within[path] = bounds
                    touched += len(tree.query(outline, "intersects")) > 0
        if touched > most_touched:
            best, most_touched = within, touched
    tiles = []
    for path, bounds in best.items():
        try:
            raster = open_raster(path)
        except InputError:
            index.log.add("warning", "Images that cannot be opened get no labels: <n>.", path)
            continue
        tiles.append(MapRaster(path, georeference_tile(bounds, raster.size), raster.size, raster.channels))
    if tiles:
        index.log.add("note", "The images are placed as the tiles of a web map, by the numbers in their paths.", file)
    return tiles
