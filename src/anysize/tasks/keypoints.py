"""Predicted keypoints, as files and in memory. In both, the centre of the top left pixel is (0, 0)."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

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
from anysize.geometry import Transform, Window
from anysize.io.output_record import OUTLINES_ENDING, PredictedPlane
from anysize.methods.heatmaps import KeypointPrediction
from anysize.methods.peaks import Peaks
from anysize.progress import portion
from anysize.structures import Schema
from anysize.structures.keypoints import PointNames
from anysize.structures.raster import Raster
from anysize.tasks.output_files import OutputFiles, Series
from anysize.tasks.writer import COCO_FILE, Lines, SpooledLines, Writer, list_plane_columns, write_csv

_CSV_FILE = "keypoints.csv"
_COLUMNS = ("name", "x", "y", "score")


def get_data_settings(schema: Schema) -> dict[str, Any]:
    assert schema.keypoints is not None
    return {"keypoints": schema.keypoints.channels, "flip_pairs": schema.keypoints.flip_pairs}


def _iterate_peaks(peaks: Peaks) -> Iterator[CocoPoint]:
    x, y = (peaks.positions - 0.5).round(POSITION_DECIMALS).T
    return map(CocoPoint, map(int, peaks.channels), map(float, x), map(float, y), map(float, peaks.scores))


def encode_peaks(peaks: Peaks, names: PointNames, *, one_object: bool) -> Iterator[dict[str, Any]]:
    """Yield COCO annotations, without ids: one for all the peaks with `one_object`, and otherwise one for each."""
    channel_of = dict(zip(names.names, names.channel_of().tolist(), strict=True))
    slot_channels = [(category.id, [channel_of[name] for name in category.keypoints]) for category in names.categories]
    if not one_object:
        yield from (encode_points([peak], slot_channels) for peak in _iterate_peaks(peaks))
    elif len(peaks):
        yield encode_points(list(_iterate_peaks(peaks)), slot_channels)


@dataclass(frozen=True, eq=False, repr=False)
class KeypointResult:
    """One image's N points that reach the score threshold, sorted by heatmap and then by descending score."""

    schema: Schema
    heatmaps: np.ndarray | None
    """If requested, (K, H, W) float32 from 0 to 1, with NaN where the image has no data."""
    _peaks: Peaks
    _image: Raster
    _one_object: bool

    @classmethod
    def from_prediction(cls, prediction: KeypointPrediction, *, scores: bool) -> "KeypointResult":
        heatmaps = None
        if scores:
            heatmaps = np.empty((len(prediction.schema.classes), *prediction.image.size), np.float32)
            for window, block in prediction.heatmaps():
                heatmaps[:, *window.slices] = block
        peaks = prediction.peaks(prediction.settings.effective_threshold)
        return cls(prediction.schema, heatmaps, peaks, prediction.image, prediction.one_object)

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

    def annotations(self) -> list[dict[str, Any]]:
        """Return the annotations as `predictions.json` stores them, without their ids."""
        return list(self.iter_annotations())

    def iter_annotations(self) -> Iterator[dict[str, Any]]:
        assert self.schema.keypoints is not None
        return encode_peaks(self._peaks, self.schema.keypoints, one_object=self._one_object)

    def overlay(self, longest: int | None = None) -> np.ndarray:
        """Return the points drawn over the image as (H, W, 3) uint8 RGB, shrunk so that no side exceeds `longest`."""
        size = self._image.size
        to_picture = Transform.identity(size).resize(shrink_to_fit(size, longest or max(size)))
        picture = render_image(self._image, Window.of(size), to_picture.canvas)
        return draw_peaks(picture, self._peaks.warp(to_picture), self.schema)


def _make_rows(result: KeypointResult) -> Iterator[tuple[str, float, float, float]]:
    x, y = result.points.round(POSITION_DECIMALS).T
    scores = result.scores.round(SCORE_DECIMALS)
    yield from zip(result.names, map(float, x), map(float, y), map(float, scores), strict=True)


class KeypointWriter(Writer):
    tables = (COCO_FILE, _CSV_FILE)

    def _task_endings(self, series: Series) -> list[str]:
        return [OUTLINES_ENDING]

    def write(self, prediction: KeypointPrediction, plane: PredictedPlane, files: OutputFiles) -> Lines:
        image = prediction.image
        passes = 2 if self.outputs.scores else 1
        with portion(0, passes):
            result = KeypointResult.from_prediction(prediction, scores=False)
        if self.outputs.overlay:
            files.write_overlay(image, result.overlay(max(overlay_size(image.size))))
        if self.outputs.scores:
            with portion(1, passes), files.open_scores(image, self.schema.names) as write:
                for window, heatmaps in prediction.heatmaps():
                    write(window, heatmaps.transpose(1, 2, 0))
        if image.georeference is not None:
            map_positions = image.georeference.to_map(result.points + 0.5)
            features = (
                {
                    "type": "Feature",
                    "properties": dict(zip(_COLUMNS, row, strict=True)) | plane.columns,
                    "geometry": {"type": "Point", "coordinates": position.tolist()},
                }
                for row, position in zip(_make_rows(result), map_positions, strict=True)
            )
            files.add_features("view", image, features)
        return {"annotations": map(json.dumps, result.iter_annotations()), "rows": map(json.dumps, _make_rows(result))}

    def write_tables(self, planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
        categories, images = encode_categories(self.schema), [part.to_coco() for part in planes]
        # The CSV names an image without its folder, unless two inputs would then have the same name.
        names = {part.name: PurePosixPath(part.name).name for part in planes}
        if len(set(names.values())) < len(names):
            names = {name: name for name in names}
        columns = list_plane_columns(planes)
        rows = (
            [names[part.name], *row, *map(part.plane.columns.get, columns)]
            for part in planes
            for row in part.read("rows")
        )
        return [
            write_predictions(folder / COCO_FILE, "Keypoints", categories, images, self.settings.effective_threshold),
            write_csv(folder / _CSV_FILE, ["image", *_COLUMNS, *columns], rows),
        ]
