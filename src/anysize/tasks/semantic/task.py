"""Semantic segmentation as a task of the spine."""

from typing import Any

import numpy as np

from anysize.methods.pixels import PixelClasses, SemanticPrediction
from anysize.structures import Labels, Schema
from anysize.structures.raster import Raster
from anysize.tasks.base import Task
from anysize.tasks.semantic import output
from anysize.tasks.semantic.drawing import draw_labels
from anysize.tasks.semantic.scorer import SemanticScorer
from anysize.tasks.writing import Outputs


class SemanticTask(Task):
    name = "semantic"
    score_name = "mIoU"
    unit = "pixels"
    result_bytes = 6

    @property
    def method(self) -> PixelClasses:
        return PixelClasses()

    def select(self, labels: Labels) -> Raster:
        assert labels.semantic is not None
        return labels.semantic

    def draw(self, picture: np.ndarray, annotations: Raster, schema: Schema) -> np.ndarray:
        return draw_labels(picture, annotations.read()[:, :, 0], schema)

    def reading(self, schema: Schema) -> dict[str, Any]:
        return {"classes": [entry.value for entry in schema.classes], "names": schema.names, "ignore": schema.ignore}

    def scorer(self, schema: Schema, *, calibrate: bool) -> SemanticScorer:
        return SemanticScorer(schema)

    def writer(self, schema: Schema, outputs: Outputs) -> output.MaskWriter:
        return output.MaskWriter(schema, outputs)

    def collect(self, prediction: SemanticPrediction, *, scores: bool) -> output.SemanticResult:
        return output.collect_prediction(prediction, scores=scores)
