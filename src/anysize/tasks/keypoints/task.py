"""Keypoints as a task of the spine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from anysize.data.dataset import Dataset
from anysize.geometry import Window
from anysize.methods.heatmap_targets import HeatmapTargets
from anysize.methods.heatmaps import KeypointPrediction
from anysize.methods.keypoint_settings import KeypointSettings
from anysize.models.heads.dense import DenseHead
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.ops.fields import Field, ResizedField, StoredField
from anysize.plan.rules import keypoints
from anysize.plan.rules.base import MODEST, Choice, ComputeBudget, Context
from anysize.structures import Schema
from anysize.structures.keypoints import Keypoints
from anysize.structures.raster import Raster
from anysize.tasks.base import Task
from anysize.tasks.keypoints import output
from anysize.tasks.keypoints.drawing import draw_labels
from anysize.tasks.keypoints.result import KeypointResult
from anysize.tasks.keypoints.scorer import KeypointScorer
from anysize.tasks.writing import Outputs
from anysize.tiling.view import View


class KeypointTask(Task):
    name = "keypoints"
    score_name = "weighted AP"
    unit = "points"
    heads = ("unet", "fpn", "linear", "own")
    settings: KeypointSettings

    def __init__(self, settings: KeypointSettings | None = None) -> None:
        super().__init__(settings or KeypointSettings())

    def choose_scale(self, dataset: Dataset, means: ComputeBudget = MODEST) -> Choice:
        return keypoints.choose_scale(dataset)

    def choose_model(
        self, dataset: Dataset, scale: float, *, pretrained: bool, means: ComputeBudget = MODEST
    ) -> Choice:
        return keypoints.choose_model(dataset, scale, pretrained=pretrained, means=means)

    def choose_settings(self, dataset: Dataset, context: Context) -> dict[str, Choice]:
        return keypoints.choose_settings(dataset, context)

    def read_annotations(self, labels: Keypoints, window: Window) -> Keypoints:
        return labels.crop(window)

    def targets(self, annotations: Sequence[Keypoints]) -> list[HeatmapTargets]:
        return [HeatmapTargets.of(points, self.settings.sigma) for points in annotations]

    def reading(self, schema: Schema) -> dict[str, Any]:
        assert schema.keypoints is not None
        return {"keypoints": schema.keypoints.channels, "flip_pairs": schema.keypoints.flip_pairs}

    def draw(self, picture: np.ndarray, annotations: Keypoints, schema: Schema) -> np.ndarray:
        return draw_labels(picture, annotations, schema)

    def decode(self, network: Network, tiles: Tensor) -> list[Field]:
        # Interpolated logits would peak on the cells' centres; interpolated heatmaps keep their middles.
        heatmaps = network.head(network.features(tiles), tiles).float().sigmoid().contiguous()
        return [ResizedField(StoredField(planes), (tiles.shape[2], tiles.shape[3])) for planes in heatmaps]

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> KeypointPrediction:
        assert isinstance(head, DenseHead)
        return KeypointPrediction(image, views, head.stride, schema, self.settings)

    def scorer(self, schema: Schema, *, calibrate: bool) -> KeypointScorer:
        return KeypointScorer(schema, self.settings, calibrate=calibrate)

    def writer(self, schema: Schema, outputs: Outputs) -> output.PointWriter:
        return output.PointWriter(schema, outputs, self.settings.least_score)

    def collect(self, prediction: KeypointPrediction, *, scores: bool) -> KeypointResult:
        return KeypointResult.of(prediction, heatmaps=scores)
