"""Writing predicted objects to files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anysize.drawing.overlays import draw_objects
from anysize.drawing.pictures import overlay_size, render_image
from anysize.formats.coco import encode_categories, encode_objects, write_predictions
from anysize.formats.export import ImageResult
from anysize.formats.geojson import trace_outlines
from anysize.formats.id_masks import choose_id_dtype, paint_id_blocks
from anysize.geometry import Window
from anysize.io.output_record import OUTLINES_ENDING, PredictedPlane
from anysize.methods.objects import InstancePrediction
from anysize.structures import Labels, Schema
from anysize.structures.traits import INSTANCE
from anysize.tasks.instance_result import predict_objects
from anysize.tasks.object_table import OBJECT_TABLES, measure_plane, write_object_tables
from anysize.tasks.output_files import OutputFiles, Series
from anysize.tasks.writer import COCO_FILE, Lines, SpooledLines, Writer

_LARGE_IMAGE_PIXELS = 25_000_000
"""An image of this size gets an id raster and GeoJSON even without --ids."""


def get_data_settings(schema: Schema) -> dict[str, Any]:
    return {"classes": [entry.value for entry in schema.classes], "names": schema.names}


class InstanceWriter(Writer):
    """An object's `id` counts from 1 within its image or stack, and is the same in the CSV, id raster and GeoJSON."""

    traits = INSTANCE
    tables = (COCO_FILE, *OBJECT_TABLES)

    def notes(self) -> list[str]:
        if not self.outputs.scores:
            return []
        return ["--scores is left out: an instance model has no map of scores. Each object's score is in the tables."]

    def _task_endings(self, series: Series) -> list[str]:
        return [OUTLINES_ENDING, *(series.raster_endings if self.outputs.ids else [".tif"])]

    def write(self, prediction: InstancePrediction, plane: PredictedPlane, files: OutputFiles) -> Lines:
        image, offset = prediction.image, files.object_count
        candidates, counted = predict_objects(prediction)
        numbers = offset + 1 + np.arange(len(counted))
        is_for_gis = image.georeference is not None or image.size[0] * image.size[1] >= _LARGE_IMAGE_PIXELS
        if is_for_gis or self.outputs.ids or files.series.is_stack:
            dtype = choose_id_dtype(offset + len(counted) + image.may_have_nodata)
            nodata = np.iinfo(dtype).max if image.may_have_nodata else None
            with files.open_labels("ids", image, 1, dtype, tiff=is_for_gis, nodata=nodata) as write:
                for window, ids in paint_id_blocks(counted, image, dtype, offset):
                    write(window, ids)
        if self.outputs.overlay:
            picture = render_image(image, Window.of(image.size), overlay_size(image.size))
            files.write_overlay(image, draw_objects(picture, counted, image.size, self.schema))
        table = measure_plane(counted, numbers, image, self.schema)
        result = ImageResult(image, Labels(objects=counted), plane, numbers, table.rows)
        if is_for_gis:
            properties = (row | plane.columns for row in table.rows())
            files.add_features("outlines", image, trace_outlines(counted, properties, image.georeference))
        files.object_count += len(counted)
        annotations = encode_objects(candidates, self.schema, image.size, candidates.columns["counted"])
        lines = table.lines() | {"annotations": map(json.dumps, annotations)}
        return lines | self.export(result, files)

    def write_tables(self, planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
        categories, images = encode_categories(self.schema), [part.to_coco() for part in planes]
        return [
            write_predictions(folder / COCO_FILE, "Objects", categories, images, self.settings.score_threshold),
            *write_object_tables(planes, folder),
        ]
