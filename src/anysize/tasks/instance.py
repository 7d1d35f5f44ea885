"""Writing predicted objects to files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from anysize.analysis.linking import Tracker
from anysize.drawing.overlays import draw_objects
from anysize.drawing.pictures import overlay_size, render_image
from anysize.formats.coco import encode_categories, encode_objects, write_predictions
from anysize.formats.export import ImageResult
from anysize.formats.id_masks import choose_id_dtype, paint_id_blocks
from anysize.geometry import Size, Window
from anysize.io.output_record import OUTLINES_ENDING, PredictedPlane
from anysize.methods.objects import InstancePrediction
from anysize.structures import Labels, Schema
from anysize.structures.objects import Objects
from anysize.structures.traits import INSTANCE
from anysize.tasks.instance_links import PendingPlane, link_planes
from anysize.tasks.instance_result import InstanceResult
from anysize.tasks.object_table import OBJECT_TABLES, VolumeTable, measure_plane, write_object_tables
from anysize.tasks.output_files import OutputFiles, Series
from anysize.tasks.ranking import ranking_lines_of_objects
from anysize.tasks.track_table import DOUBTS_FILE, doubt_lines, list_track_columns, write_doubts
from anysize.tasks.writer import COCO_FILE, Lines, Outputs, SpooledLines, Writer

_LARGE_IMAGE_PIXELS = 25_000_000
"""An image of this size gets an id raster and GeoJSON even without --ids."""


def get_data_settings(schema: Schema) -> dict[str, Any]:
    return {"classes": [entry.value for entry in schema.classes], "names": schema.names}


class _OpenVolume:
    """The measurements of the volume that is being written. A job resumes only between volumes, so none is saved."""

    table: VolumeTable

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class InstanceWriter(Writer):
    """An object's `id` counts from 1 within its image, stack or sequence, and is the same in the CSV, id raster and
    GeoJSON. With tracking, it is the track."""

    traits = INSTANCE
    tables: tuple[str, ...] = (COCO_FILE, *OBJECT_TABLES)

    def __init__(self, schema: Schema, settings: Any, outputs: Outputs) -> None:
        super().__init__(schema, settings, outputs)
        if outputs.track:
            self.tables = (*self.tables, DOUBTS_FILE)

    def notes(self) -> list[str]:
        if not self.outputs.scores:
            return []
        return ["--scores is left out: an instance model has no map of scores. Each object's score is in the tables."]

    def _task_endings(self, series: Series) -> list[str]:
        return [OUTLINES_ENDING, *(series.raster_endings if self.outputs.ids or self.outputs.track else [".tif"])]

    def is_linking(self, series: Series) -> bool:
        """Return whether `write` is to be given the results of `link` in place of predictions."""
        return self.outputs.track or series.slices > 1

    def link(self, planes: Iterable[PendingPlane], files: OutputFiles) -> Iterator[InstanceResult]:
        return link_planes(planes, files.series.slices, self._get_tracker(files), files.object_count, files.stem.parent)

    def _get_tracker(self, files: OutputFiles) -> Tracker | None:
        return files.keep("tracks", partial(Tracker, self.outputs.animals)) if self.outputs.track else None

    def write(
        self, prediction: InstancePrediction | InstanceResult, plane: PredictedPlane, files: OutputFiles
    ) -> Lines:
        if isinstance(prediction, InstancePrediction):
            prediction = InstanceResult.from_prediction(prediction, scores=False)
        image, candidates, counted = prediction._image, prediction.candidates, prediction.objects
        numbers = counted.track_ids
        if numbers is None:
            numbers = files.object_count + 1 + np.arange(len(counted))
        highest = max(files.object_count, int(numbers.max(initial=0)))
        is_for_gis = image.georeference is not None or image.size[0] * image.size[1] >= _LARGE_IMAGE_PIXELS
        if is_for_gis or self.outputs.ids or self.outputs.track or files.series.is_stack:
            dtype = choose_id_dtype(highest + image.may_have_nodata)
            nodata = np.iinfo(dtype).max if image.may_have_nodata else None
            with files.open_labels("ids", image, 1, dtype, tiff=is_for_gis, nodata=nodata) as write:
                for window, ids in paint_id_blocks(replace(counted, track_ids=numbers), image, dtype):
                    write(window, ids)
        if self.outputs.overlay:
            picture = render_image(image, Window.of(image.size), overlay_size(image.size))
            files.write_overlay(image, draw_objects(picture, counted, image.size, self.schema))
        tracks = list_track_columns(counted)
        measure = cache(partial(measure_plane, counted, numbers, image, self.schema, tracks))
        lines: Lines = {"annotations": map(json.dumps, _encode_candidates(candidates, self.schema, image.size))}
        if files.series.slices == 1:
            lines |= measure().lines()
        else:
            volume, z = files.keep("volume", _OpenVolume), plane.z or 0
            if z == 0:
                volume.table = VolumeTable(self.schema)
            volume.table.add(counted, numbers, image, z, tracks)
            if z == files.series.slices - 1:
                lines |= volume.table.finish().lines()
        lines |= ranking_lines_of_objects(image, candidates)
        if self.outputs.track and not plane.z:
            lines["doubts"] = doubt_lines(self._get_tracker(files))
        result = ImageResult(image, Labels(objects=counted), plane, numbers, lambda: measure().rows())
        lines |= self.export(result, files, outlines=is_for_gis)
        files.object_count = highest
        return lines

    def write_tables(self, planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
        categories, images = encode_categories(self.schema), [part.to_coco() for part in planes]
        return [
            write_predictions(folder / COCO_FILE, "Objects", categories, images, self.settings.score_threshold),
            *write_object_tables(planes, folder),
            *(write_doubts(planes, folder) if self.outputs.track else ()),
        ]


def _encode_candidates(candidates: Objects, schema: Schema, size: Size) -> Iterator[dict[str, Any]]:
    """Yield COCO annotations. One that is counted and linked has its id in the raster as `track_id`."""
    annotations = encode_objects(candidates, schema, size, candidates.columns["counted"])
    if candidates.track_ids is None:
        return annotations
    pairs = zip(annotations, candidates.track_ids.tolist(), strict=True)
    return (entry | {"track_id": track} if track else entry for entry, track in pairs)
