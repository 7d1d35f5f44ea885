"""Keypoints as a task of the spine."""

from typing import Any

import numpy as np

from anysize.methods.heatmaps import Heatmaps, KeypointPrediction
from anysize.methods.keypoint_settings import KeypointSettings
from anysize.structures import Labels, Schema
from anysize.structures.keypoints import Keypoints
from anysize.tasks.base import Task
from anysize.tasks.keypoints import output
from anysize.tasks.keypoints.drawing import draw_labels
from anysize.tasks.keypoints.result import KeypointResult
from anysize.tasks.keypoints.scorer import KeypointScorer
from anysize.tasks.writing import Outputs


class KeypointTask(Task):
    name = "keypoints"
    score_name = "weighted AP"
    unit = "points"
    settings: KeypointSettings

    def __init__(self, settings: KeypointSettings | None = None) -> None:
        super().__init__(settings or KeypointSettings())

    def reading(self, schema: Schema) -> dict[str, Any]:
        assert schema.keypoints is not None
        return {"keypoints": schema.keypoints.channels, "flip_pairs": schema.keypoints.flip_pairs}

    @property
    def method(self) -> Heatmaps:
        return Heatmaps(self.settings)

    def select(self, labels: Labels) -> Keypoints:
        assert labels.keypoints is not None
        return labels.keypoints

    def draw(self, picture: np.ndarray, annotations: Keypoints, schema: Schema) -> np.ndarray:
        return draw_labels(picture, annotations, schema)

    def scorer(self, schema: Schema, *, calibrate: bool) -> KeypointScorer:
        return KeypointScorer(schema, self.settings, calibrate=calibrate)

    def writer(self, schema: Schema, outputs: Outputs) -> output.PointWriter:
        return output.PointWriter(schema, outputs, self.settings.least_score)

    def collect(self, prediction: KeypointPrediction, *, scores: bool) -> KeypointResult:
        return KeypointResult.of(prediction, heatmaps=scores)
