"""The files that `predict` writes for objects."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anysize.geometry import Size, Window
from anysize.io.open import is_tiff
from anysize.io.raster import Georeference
from anysize.structures import Schema
from anysize.structures.instances import Instances
from anysize.tasks.base import Outputs
from anysize.tasks.instance import encoding
from anysize.tasks.instance.drawing import draw_objects
from anysize.tasks.instance.ids import write_ids
from anysize.tasks.instance.merge import InstancePrediction
from anysize.tasks.picture import overlay_size, picture, write_overlay
from anysize.tasks.sheets import as_text
from anysize.tasks.writing import FileWriter, Part, Written, write_coco, write_json, write_table

LARGE_PIXELS = 25_000_000
"""From this size up, an image gets an id raster and GeoJSON without being asked."""
_COLUMNS = ("image", "id", "class", "score", "area", "x", "y", "left", "top", "width", "height", "map_x", "map_y")


class ObjectWriter(FileWriter):
    """An object's `id` counts from 1 within its image. It is the same in the table, the id raster and the GeoJSON."""

    def __init__(self, folder: Path, schema: Schema, outputs: Outputs) -> None:
        super().__init__(outputs)
        self._folder, self._schema = folder, schema

    def remarks(self) -> list[str]:
        remark = "--scores is left out: an instance model has no map of scores. Each object's score is in the tables."
        return [remark] * self.outputs.scores

    def write(self, prediction: InstancePrediction, source: Path, stem: Path) -> Written:
        image, found = prediction.image, prediction.objects()
        counted = found[prediction.confident(found)]
        mapped = image.georeference is not None or image.size[0] * image.size[1] >= LARGE_PIXELS
        rows = [json.dumps(row) for row in self._described(counted, image.georeference)]
        paths = []
        if mapped or self.outputs.ids:
            paths.append(write_ids(counted, image, stem, tiff=mapped or is_tiff(source)))
        if mapped:
            paths.append(_write_geojson(counted, rows, image.georeference, Path(f"{stem}.geojson")))
        if self.outputs.overlay:
            shown = picture(image, Window.of(image.size), overlay_size(image.size))
            paths.append(write_overlay(stem, draw_objects(shown, counted, image.size, self._schema)))
        return Written(paths, {"annotations": list(self._annotations(found, image.size)), "rows": rows})

    def gather(self, parts: Sequence[Part]) -> list[Path]:
        categories = [{"id": entry.value, "name": entry.name} for entry in self._schema.classes]
        named = (
            row | {"image": as_text(part.name), "class": as_text(row["class"])}
            for part in parts
            for row in part.entries("rows")
        )
        return [
            write_coco(self._folder, "Objects", categories, parts, [part.name for part in parts]),
            write_table(self._folder / "objects.csv", _COLUMNS, (map(row.get, _COLUMNS) for row in named)),
        ]

    def _annotations(self, objects: Instances, size: Size) -> Iterator[str]:
        assert objects.scores is not None
        for patch, label, score in zip(objects.patches(), objects.classes, objects.scores.tolist(), strict=True):
            annotation = {
                "category_id": self._schema.classes[label].value,
                "score": score,
                "bbox": [patch.window.left, patch.window.top, patch.window.width, patch.window.height],
                "area": patch.area,
                "iscrowd": 0,
                "segmentation": encoding.run_length_code(patch, size),
            }
            yield json.dumps(annotation)

    def _described(self, objects: Instances, place: Georeference | None) -> Iterator[dict[str, Any]]:
        assert objects.scores is not None
        for index, patch in enumerate(objects.patches()):
            x, y = patch.centre()
            row = {"id": index + 1, "class": self._schema.classes[objects.classes[index]].name}
            row |= {"score": round(float(objects.scores[index]), 4), "area": patch.area}
            row |= {"x": round(x, 2), "y": round(y, 2), **patch.window._asdict()}
            if place is not None:
                row["map_x"], row["map_y"] = encoding.on_map(np.array([x, y]), place).tolist()
            yield row


def _write_geojson(objects: Instances, rows: list[str], place: Georeference | None, path: Path) -> Path:
    import rasterio

    frame = place or encoding.PIXELS
    features = (
        {"type": "Feature", "properties": json.loads(row), "geometry": encoding.geometry(patch, frame)}
        for row, patch in zip(rows, objects.patches(), strict=True)
    )
    with rasterio.Env():  # else GDAL is set up anew for each outline
        return write_json(path, {"type": "FeatureCollection", **encoding.crs_member(frame)}, "features", features)
