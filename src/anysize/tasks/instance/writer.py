"""The files that `predict` writes for objects."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anysize.geometry import Size, Window
from anysize.io.open import is_tiff
from anysize.io.output_record import OUTLINES_ENDING, Role
from anysize.methods.objects import InstancePrediction
from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Georeference
from anysize.tasks.instance import encoding
from anysize.tasks.instance.drawing import draw_objects
from anysize.tasks.instance.ids import remove_overlaps, write_ids
from anysize.tasks.picture import overlay_size, picture, write_overlay
from anysize.tasks.sheets import as_text
from anysize.tasks.writing import (
    COCO_FILE,
    Outputs,
    Part,
    Writer,
    Written,
    write_coco,
    write_json,
    write_table,
)

LARGE_PIXELS = 25_000_000
"""From this size up, an image gets an id raster and GeoJSON without being asked."""
_COLUMNS = ("image", "id", "class", "score", "area", "x", "y", "left", "top", "width", "height", "map_x", "map_y")


class ObjectWriter(Writer):
    """An object's `id` counts from 1 within its image. It is the same in the table, the id raster and the GeoJSON."""

    tables = (COCO_FILE, "objects.csv")

    def __init__(self, schema: Schema, outputs: Outputs, threshold: float) -> None:
        super().__init__(schema, outputs)
        self._threshold = threshold

    def notes(self) -> list[str]:
        if not self.outputs.scores:
            return []
        return ["--scores is left out: an instance model has no map of scores. Each object's score is in the tables."]

    def endings(self, source: Path) -> list[str]:
        ids = [".png", ".tif"] if self.outputs.ids and not is_tiff(source) else [".tif"]
        return [OUTLINES_ENDING, *ids, *self.view_endings()]

    def write(self, prediction: InstancePrediction, source: Path, stem: Path) -> Written:
        image, candidates = prediction.image, prediction.objects()
        is_counted = prediction.confident(candidates)
        counted, is_visible = remove_overlaps(candidates[is_counted])
        is_counted[is_counted] = is_visible
        mapped = image.georeference is not None or image.size[0] * image.size[1] >= LARGE_PIXELS
        files: dict[Path, Role] = {}
        if mapped or self.outputs.ids:
            files[write_ids(counted, image, stem, tiff=mapped or is_tiff(source))] = "ids"
        if mapped:
            rows = self._rows(counted, image.georeference)
            files[_write_geojson(counted, rows, image.georeference, Path(f"{stem}{OUTLINES_ENDING}"))] = "outlines"
        if self.outputs.overlay:
            shown = picture(image, Window.of(image.size), overlay_size(image.size))
            files[write_overlay(stem, draw_objects(shown, counted, image.size, self.schema))] = "view"
        lines: dict[str, Iterable[str]] = {
            "annotations": map(json.dumps, self._annotations(candidates, is_counted, image.size)),
            "rows": map(json.dumps, self._rows(counted, image.georeference)),
        }
        return Written(files, lines)

    def write_tables(self, parts: Sequence[Part], folder: Path) -> list[Path]:
        categories = [{"id": entry.value, "name": entry.name} for entry in self.schema.classes]
        rows = (
            row | {"image": as_text(part.name), "class": as_text(row["class"])}
            for part in parts
            for row in part.read("rows")
        )
        return [
            write_coco(folder, "Objects", categories, parts, self._threshold),
            write_table(folder / "objects.csv", _COLUMNS, (map(row.get, _COLUMNS) for row in rows)),
        ]

    def _annotations(self, objects: Objects, is_counted: np.ndarray, size: Size) -> Iterator[dict[str, Any]]:
        assert objects.scores is not None
        for index, patch in enumerate(objects.patches()):
            yield {
                "category_id": self.schema.classes[objects.classes[index]].value,
                "score": float(objects.scores[index]),
                "counted": bool(is_counted[index]),
                "bbox": [patch.window.left, patch.window.top, patch.window.width, patch.window.height],
                "area": patch.area,
                "iscrowd": 0,
                "segmentation": encoding.run_length_code(patch, size),
            }

    def _rows(self, objects: Objects, place: Georeference | None) -> Iterator[dict[str, Any]]:
        """`x` and `y` are pixel indices, as for keypoints: the centre of the first pixel is (0, 0)."""
        assert objects.scores is not None
        for index, patch in enumerate(objects.patches()):
            x, y = patch.centre()
            row = {"id": index + 1, "class": self.schema.classes[objects.classes[index]].name}
            row |= {"score": round(float(objects.scores[index]), 4), "area": patch.area}
            row |= {"x": round(x - 0.5, 2), "y": round(y - 0.5, 2), **patch.window._asdict()}
            if place is not None:
                row["map_x"], row["map_y"] = encoding.on_map(np.array([x, y]), place).tolist()
            yield row


def _write_geojson(objects: Objects, rows: Iterator[dict[str, Any]], place: Georeference | None, path: Path) -> Path:
    import rasterio

    frame = place or encoding.PIXELS
    features = (
        {"type": "Feature", "properties": row, "geometry": encoding.geometry(patch, frame)}
        for row, patch in zip(rows, objects.patches(), strict=True)
    )
    with rasterio.Env():  # else GDAL is set up anew for each outline
        return write_json(path, {"type": "FeatureCollection", **encoding.crs_member(frame)}, "features", features)
