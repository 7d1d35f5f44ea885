"""The files that `predict` writes for keypoints."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from anysize.io.output_record import OUTLINES_ENDING, SCORES_ENDING, Role
from anysize.methods.heatmaps import KeypointPrediction
from anysize.progress import portion
from anysize.structures import Schema
from anysize.structures.raster import Georeference
from anysize.tasks.instance.encoding import crs_member, on_map
from anysize.tasks.keypoints import coco
from anysize.tasks.keypoints.result import KeypointResult
from anysize.tasks.picture import overlay_size, write_overlay
from anysize.tasks.semantic.output import scores_writer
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


class _Row(NamedTuple):
    name: str
    x: float
    y: float
    score: float


class PointWriter(Writer):
    tables = (COCO_FILE, "keypoints.csv")

    def __init__(self, schema: Schema, outputs: Outputs, threshold: float) -> None:
        super().__init__(schema, outputs)
        self._threshold = threshold

    def endings(self, source: Path) -> list[str]:
        return [OUTLINES_ENDING, *self.view_endings()]

    def write(self, prediction: KeypointPrediction, source: Path, stem: Path) -> Written:
        image, passes = prediction.image, 2 if self.outputs.scores else 1
        files: dict[Path, Role] = {}
        with portion(0, passes):
            result = KeypointResult.of(prediction)
        if image.georeference is not None:
            files[_write_geojson(result, image.georeference, Path(f"{stem}{OUTLINES_ENDING}"))] = "view"
        if self.outputs.overlay:
            files[write_overlay(stem, result.overlay(max(overlay_size(image.size))))] = "view"
        if self.outputs.scores:
            with portion(1, passes):
                files[_write_heatmaps(prediction, Path(f"{stem}{SCORES_ENDING}"))] = "view"
        annotations, rows = map(json.dumps, result.iter_annotations()), map(json.dumps, _rows(result))
        return Written(files, {"annotations": annotations, "rows": rows})

    def write_tables(self, parts: Sequence[Part], folder: Path) -> list[Path]:
        images = [PurePosixPath(part.name).name for part in parts]
        if len(set(images)) < len(images):
            images = [part.name for part in parts]
        rows = (
            [as_text(image), as_text(name), *numbers]
            for image, part in zip(images, parts, strict=True)
            for name, *numbers in part.read("rows")
        )
        return [
            write_coco(folder, "Keypoints", coco.categories(self.schema), parts, self._threshold),
            write_table(folder / "keypoints.csv", ["image", *_Row._fields], rows),
        ]


def _rows(result: KeypointResult) -> Iterator[_Row]:
    positions, scores = result.points.round(coco.DECIMALS), result.scores.round(6)
    for name, position, score in zip(result.names, positions, scores, strict=True):
        yield _Row(name, float(position[0]), float(position[1]), float(score))


def _write_geojson(result: KeypointResult, place: Georeference, path: Path) -> Path:
    features = (
        {
            "type": "Feature",
            "properties": row._asdict(),
            "geometry": {"type": "Point", "coordinates": position.tolist()},
        }
        for row, position in zip(_rows(result), on_map(result.points + 0.5, place), strict=True)
    )
    return write_json(path, {"type": "FeatureCollection", **crs_member(place)}, "features", features)


def _write_heatmaps(prediction: KeypointPrediction, path: Path) -> Path:
    with scores_writer(path, prediction.image, prediction.schema.names) as write:
        for window, heat in prediction.heatmaps():
            write(window, heat.transpose(1, 2, 0))
    return path
