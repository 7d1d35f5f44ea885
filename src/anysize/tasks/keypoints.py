"""Predicted keypoints, as files and in memory. In both, the centre of the top left pixel is (0, 0)."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from anysize.analysis.linking import Tracker
from anysize.drawing.overlays import draw_peaks
from anysize.drawing.pictures import overlay_size, render_image, shrink_to_fit
from anysize.formats.coco import (
    POSITION_DECIMALS,
    SCORE_DECIMALS,
    CocoPoint,
    encode_categories,
    encode_points,
    write_predictions,
)
from anysize.formats.export import ImageResult
from anysize.geometry import Transform, Window
from anysize.io.output_record import OUTLINES_ENDING, PredictedPlane
from anysize.io.tables import write_csv
from anysize.methods.heatmaps import KeypointPrediction
from anysize.methods.peaks import Peaks
from anysize.progress import portion
from anysize.structures import Labels, Schema
from anysize.structures.keypoints import PointNames
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.structures.traits import KEYPOINTS
from anysize.tasks.output_files import OutputFiles, Series
from anysize.tasks.result import Result
from anysize.tasks.track_table import DOUBTS_FILE, doubt_lines, write_doubts
from anysize.tasks.writer import COCO_FILE, Lines, Outputs, SpooledLines, Writer, list_plane_columns

_CSV_FILE = "keypoints.csv"
_COLUMNS = ("name", "x", "y", "score", "object", "track")
"""A row ends after the score if the points are neither grouped nor tracked, and after the object if not tracked."""
_NO_TRACK = 0


def get_data_settings(schema: Schema) -> dict[str, Any]:
    assert schema.keypoints is not None
    return {"keypoints": schema.keypoints.channels, "flip_pairs": schema.keypoints.flip_pairs}


def _iterate_peaks(peaks: Peaks) -> Iterator[CocoPoint]:
    x, y = (peaks.positions - 0.5).round(POSITION_DECIMALS).T
    return map(CocoPoint, map(int, peaks.channels), map(float, x), map(float, y), map(float, peaks.scores))


def encode_peaks(peaks: Peaks, names: PointNames, *, one_object: bool) -> Iterator[dict[str, Any]]:
    """Yield COCO annotations, without ids: one for each object of `Peaks.number_objects`, in order."""
    channel_of = dict(zip(names.names, names.channel_of().tolist(), strict=True))
    slot_channels = [(category.id, [channel_of[name] for name in category.keypoints]) for category in names.categories]
    if peaks.objects is not None:
        order = np.argsort(peaks.objects, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(peaks.objects[order])) + 1) if len(peaks) else ():
            yield encode_points(list(_iterate_peaks(peaks[rows])), slot_channels)
    elif not one_object:
        yield from (encode_points([peak], slot_channels) for peak in _iterate_peaks(peaks))
    elif len(peaks):
        yield encode_points(list(_iterate_peaks(peaks)), slot_channels)


@dataclass(frozen=True, eq=False, repr=False)
class KeypointResult(Result):
    """One image's N points that reach the score threshold, sorted by heatmap and then by descending score."""

    _kind = "a keypoint"

    schema: Schema
    heatmaps: np.ndarray | None
    """If requested, (K, H, W) float32 from 0 to 1, with NaN where the image has no data."""
    _peaks: Peaks
    _image: Raster
    _one_object: bool
    _is_unique: np.ndarray
    """(K,) bool, true for the heatmaps of categories that are not tracked, such as the corners of an arena."""
    _tracks: np.ndarray | None = None
    """The track of each object."""

    @classmethod
    def from_prediction(cls, prediction: KeypointPrediction, *, scores: bool) -> "KeypointResult":
        heatmaps = None
        if scores:
            heatmaps = np.empty((len(prediction.schema.classes), *prediction.image.size), np.float32)
            for window, block in prediction.heatmaps():
                heatmaps[:, *window.slices] = block
        peaks = prediction.peaks(prediction.settings.effective_threshold)
        return cls(prediction.schema, heatmaps, peaks, prediction.image, prediction.one_object, prediction.is_unique)

    def __len__(self) -> int:
        return len(self._peaks)

    def __repr__(self) -> str:
        return f"KeypointResult({len(self)} points)"

    @property
    def points(self) -> np.ndarray:
        """(N, 2) float64 as (x, y), in original image pixels."""
        return self._peaks.positions - 0.5

    @property
    def names(self) -> list[str]:
        heatmap_names = self.schema.names
        return [heatmap_names[channel] for channel in self._peaks.channels]

    @property
    def scores(self) -> np.ndarray:
        """(N,) from 0 to 1."""
        return self._peaks.scores

    @property
    def object_ids(self) -> np.ndarray:
        """(N,) the object of each point, counting from 1. Points that the model does not group are an object each."""
        return self._peaks.number_objects(self._one_object) + 1

    @property
    def track_ids(self) -> np.ndarray | None:
        """If tracked, (N,) the track of each point, counting from 1. It is 0 for a point of a unique category."""
        return None if self._tracks is None else self._tracks[self.object_ids - 1]

    def to_objects(self) -> Objects:
        """Return the table of the objects, in which pixel centres are at +0.5."""
        assert self.schema.keypoints is not None
        return replace(self._peaks.to_objects(self.schema.keypoints, self._one_object), track_ids=self._tracks)

    @property
    def objects(self) -> Objects:
        """The objects that a tracker links. Their column `row` is their row in `to_objects`."""
        objects = self.to_objects()
        rows = np.unique(self.object_ids[~self._is_unique[self._peaks.channels]]) - 1
        return replace(objects[rows], columns={"row": rows})

    def with_tracks(self, linked: Objects) -> "KeypointResult":
        """Return the result with the tracks of `objects`, and without those that the tracker has dropped."""
        assert linked.track_ids is not None
        rows = self.object_ids - 1
        tracks = np.full(rows.max(initial=-1) + 1, _NO_TRACK)
        tracks[linked.columns["row"]] = linked.track_ids
        is_kept = (tracks[rows] != _NO_TRACK) | self._is_unique[self._peaks.channels]
        peaks = self._peaks[is_kept]
        kept_rows, numbers = np.unique(rows[is_kept], return_inverse=True)
        if peaks.objects is not None:
            peaks = replace(peaks, objects=numbers)
        return replace(self, _peaks=peaks, _tracks=tracks[kept_rows])

    def annotations(self) -> list[dict[str, Any]]:
        """Return the annotations as `predictions.json` stores them, without their ids."""
        return list(self.iter_annotations())

    def iter_annotations(self) -> Iterator[dict[str, Any]]:
        assert self.schema.keypoints is not None
        annotations = encode_peaks(self._peaks, self.schema.keypoints, one_object=self._one_object)
        if self._tracks is None:
            return annotations
        pairs = zip(annotations, self._tracks.tolist(), strict=True)
        return (entry if track == _NO_TRACK else entry | {"track_id": track} for entry, track in pairs)

    def iter_rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield each point's cells of `keypoints.csv`: its name, x, y and score, and any object and track."""
        x, y = self.points.round(POSITION_DECIMALS).T
        columns = [self.names, map(float, x), map(float, y), map(float, self.scores.round(SCORE_DECIMALS))]
        if self._peaks.objects is not None or self._tracks is not None:
            columns.append(map(int, self.object_ids))
        if (tracks := self.track_ids) is not None:
            columns.append(None if track == _NO_TRACK else int(track) for track in tracks)
        return zip(*columns, strict=True)

    def overlay(self, longest: int | None = None) -> np.ndarray:
        """Return the points drawn over the image as (H, W, 3) uint8 RGB, shrunk so that no side exceeds `longest`."""
        size = self._image.size
        to_picture = Transform.identity(size).resize(shrink_to_fit(size, longest or max(size)))
        picture = render_image(self._image, Window.of(size), to_picture.canvas)
        return draw_peaks(picture, self._peaks.warp(to_picture), self.schema, self.track_ids)


class KeypointWriter(Writer):
    traits = KEYPOINTS
    tables: tuple[str, ...] = (COCO_FILE, _CSV_FILE)

    def __init__(self, schema: Schema, settings: Any, outputs: Outputs) -> None:
        super().__init__(schema, settings, outputs)
        if outputs.track:
            self.tables = (*self.tables, DOUBTS_FILE)

    def notes(self) -> list[str]:
        if "dlc" in self.outputs.formats and self.settings.grouped and not self.outputs.track:
            return [*super().notes(), "Without --track, the table's individuals may be other animals in each frame."]
        return super().notes()

    def _task_endings(self, series: Series) -> list[str]:
        return [OUTLINES_ENDING]

    def write(self, prediction: KeypointPrediction, plane: PredictedPlane, files: OutputFiles) -> Lines:
        image = prediction.image
        passes = 2 if self.outputs.scores else 1
        with portion(0, passes):
            result = KeypointResult.from_prediction(prediction, scores=False)
        lines: Lines = {}
        if self.outputs.track:
            tracker = files.keep("tracks", lambda: Tracker(self.outputs.animals))
            result = result.with_tracks(tracker.link(result.objects, plane.t or 0))
            lines["doubts"] = doubt_lines(tracker)
        if self.outputs.overlay:
            files.write_overlay(image, result.overlay(max(overlay_size(image.size))))
        if self.outputs.scores:
            with portion(1, passes), files.open_scores(image, self.schema.names) as write:
                for window, heatmaps in prediction.heatmaps():
                    write(window, heatmaps.transpose(1, 2, 0))
        is_on_map = image.georeference is not None
        if self.outputs.formats or is_on_map:
            labels = Labels(objects=result.to_objects())
            lines |= self.export(ImageResult(image, labels, plane), files, outlines=is_on_map)
        annotations, rows = result.iter_annotations(), result.iter_rows()
        return lines | {"annotations": map(json.dumps, annotations), "rows": map(json.dumps, rows)}

    def write_tables(self, planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
        categories, images = encode_categories(self.schema), [part.to_coco() for part in planes]
        # The CSV names an image without its folder, unless two inputs would then have the same name.
        names = {part.name: PurePosixPath(part.name).name for part in planes}
        if len(set(names.values())) < len(names):
            names = {name: name for name in names}
        # Earlier jobs in the folder may have tracked their inputs.
        used = _COLUMNS[: max((len(next(part.read("rows"), ())) for part in planes), default=0)]
        has_tracks = self.outputs.track or "track" in used
        columns = [*_COLUMNS[: 5 if has_tracks or self.settings.grouped else 4], *list_plane_columns(planes)]
        columns += ["track"] if has_tracks else []
        rows = (
            [names[part.name], *map((dict(zip(_COLUMNS, row, strict=False)) | part.plane.columns).get, columns)]
            for part in planes
            for row in part.read("rows")
        )
        return [
            write_predictions(folder / COCO_FILE, "Keypoints", categories, images, self.settings.effective_threshold),
            write_csv(folder / _CSV_FILE, ["image", *columns], rows),
            *(write_doubts(planes, folder) if has_tracks else ()),
        ]
