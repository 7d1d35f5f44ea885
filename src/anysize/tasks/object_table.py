"""The rows of `objects.csv`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.tasks.writer import SpooledLines, list_plane_columns, write_csv

OBJECTS_FILE = "objects.csv"
_COLUMNS = ("id", "class", "score", "area", "x", "y", "left", "top", "width", "height", "map_x", "map_y")


def make_rows(objects: Objects, ids: np.ndarray, image: Raster, schema: Schema) -> Iterator[dict[str, Any]]:
    """Yield each object's measurements. In `x` and `y`, the centre of the top left pixel is (0, 0)."""
    assert objects.scores is not None
    for index, mask in enumerate(objects.patches()):
        x, y = mask.centre()
        row = {"id": int(ids[index]), "class": schema.classes[objects.classes[index]].name}
        row |= {"score": round(float(objects.scores[index]), 4), "area": mask.area}
        row |= {"x": round(x - 0.5, 2), "y": round(y - 0.5, 2), **mask.window._asdict()}
        if image.georeference is not None:
            row["map_x"], row["map_y"] = image.georeference.to_map(np.array([x, y])).tolist()
        yield row


def write_object_tables(planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
    columns = [*_COLUMNS, *list_plane_columns(planes)]
    rows = ([part.name, *map((row | part.plane.columns).get, columns)] for part in planes for row in part.read("rows"))
    return [write_csv(folder / OBJECTS_FILE, ["image", *columns], rows)]
