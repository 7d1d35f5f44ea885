"""The files that `predict` writes for keypoints."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from anysize.io.raster import Georeference
from anysize.progress import portion
from anysize.structures import Schema
from anysize.tasks.base import Outputs
from anysize.tasks.instance.encoding import crs_member, on_map
from anysize.tasks.keypoints import coco
from anysize.tasks.keypoints.merge import KeypointPrediction
from anysize.tasks.keypoints.result import KeypointResult
from anysize.tasks.picture import overlay_size, write_overlay
from anysize.tasks.semantic.output import SCORES_ENDING, scores_writer
from anysize.tasks.sheets import as_text
from anysize.tasks.writing import FileWriter, Part, Written, write_coco, write_json, write_table

MAP_ENDING = ".geojson"


class _Row(NamedTuple):
    name: str
    x: float
    y: float
    score: float


class PointWriter(FileWriter):
    def __init__(self, folder: Path, schema: Schema, outputs: Outputs) -> None:
        super().__init__(outputs)
        self._folder, self._schema = folder, schema

    def write(self, prediction: KeypointPrediction, source: Path, stem: Path) -> Written:
        image, paths, passes = prediction.image, [], 1 + self.outputs.scores
        with portion(0, passes):
            result = KeypointResult.of(prediction)
        if image.georeference is not None:
            paths.append(_write_geojson(result, image.georeference, Path(f"{stem}{MAP_ENDING}")))
        if self.outputs.overlay:
            paths.append(write_overlay(stem, result.overlay(max(overlay_size(image.size)))))
        if self.outputs.scores:
            with portion(1, passes):
                paths.append(_write_heatmaps(prediction, Path(f"{stem}{SCORES_ENDING}")))
        annotations, rows = (list(map(json.dumps, entries)) for entries in (result.annotations(), _rows(result)))
        return Written(paths, {"annotations": annotations, "rows": rows})

    def gather(self, parts: Sequence[Part]) -> list[Path]:
        rows = (
            [as_text(image), as_text(name), *numbers]
            for image, part in zip(_distinct_names(parts, first=0), parts, strict=True)
            for name, *numbers in part.entries("rows")
        )
        categories = coco.categories(self._schema)
        return [
            write_coco(self._folder, "Keypoints", categories, parts, _distinct_names(parts, first=1)),
            write_table(self._folder / "keypoints.csv", ["image", *_Row._fields], rows),
        ]


def _distinct_names(parts: Sequence[Part], first: int) -> tuple[str, ...]:
    """The shortest way to name the inputs, from the `first` on, that tells them all apart."""
    ways = list(zip(*((part.source.name, part.name, part.source.as_posix()) for part in parts), strict=True))
    return next((names for names in ways[first:] if len(set(names)) == len(names)), ways[-1])


def _rows(result: KeypointResult) -> Iterator[_Row]:
    positions, scores = result.points.round(coco.DECIMALS).tolist(), result.scores.round(6).tolist()
    return (_Row(name, x, y, score) for name, (x, y), score in zip(result.names, positions, scores, strict=True))


def _write_geojson(result: KeypointResult, place: Georeference, path: Path) -> Path:
    features = (
        {"type": "Feature", "properties": row._asdict(), "geometry": {"type": "Point", "coordinates": coordinates}}
        for row, coordinates in zip(_rows(result), on_map(result.points + 0.5, place).tolist(), strict=True)
    )
    return write_json(path, {"type": "FeatureCollection", **crs_member(place)}, "features", features)


def _write_heatmaps(prediction: KeypointPrediction, path: Path) -> Path:
    with scores_writer(path, prediction.image, prediction.schema.names) as write:
        for window, heat in prediction.heatmaps():
            write(window, heat.transpose(1, 2, 0))
    return path
