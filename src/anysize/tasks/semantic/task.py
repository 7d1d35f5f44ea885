"""Semantic segmentation as a task of the spine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.data.dataset import Dataset
from anysize.geometry import Window
from anysize.methods.pixels import SemanticPrediction
from anysize.models.parts import Head
from anysize.plan.rules import semantic
from anysize.plan.rules.base import MODEST, Choice, ComputeBudget, Context
from anysize.structures import LabelMap, Schema
from anysize.structures.raster import Raster
from anysize.tasks.base import Task
from anysize.tasks.semantic import output
from anysize.tasks.semantic.drawing import draw_labels
from anysize.tasks.semantic.scorer import SemanticScorer
from anysize.tasks.writing import Outputs
from anysize.tiling.view import View


class SemanticTask(Task):
    name = "semantic"
    score_name = "mIoU"
    unit = "pixels"
    result_bytes = 6
    heads = ("unet", "fpn", "linear", "upernet", "fcn", "psp", "deeplabv3", "deeplabv3plus", "mask2former", "own")

    def choose_scale(self, dataset: Dataset, means: ComputeBudget = MODEST) -> Choice:
        return semantic.choose_scale(dataset, means)

    def choose_model(
        self, dataset: Dataset, scale: float, *, pretrained: bool, means: ComputeBudget = MODEST
    ) -> Choice:
        if not pretrained:
            return Choice("unet-plain", "from scratch, a small network learns most in a given time")
        return semantic.choose_head(dataset, scale, means)

    def choose_settings(self, dataset: Dataset, context: Context) -> dict[str, Choice]:
        return semantic.choose_settings(dataset, context)

    def read_annotations(self, labels: Raster, window: Window) -> LabelMap:
        return LabelMap(labels.read(window)[:, :, 0] if window.area else np.empty((0, 0), np.int16))

    def targets(self, annotations: Sequence[LabelMap]) -> Tensor:
        return torch.from_numpy(np.stack([labels.indices for labels in annotations])).long()

    def draw(self, picture: np.ndarray, annotations: LabelMap, schema: Schema) -> np.ndarray:
        return draw_labels(picture, annotations.indices, schema)

    def reading(self, schema: Schema) -> dict[str, Any]:
        return {"classes": [entry.value for entry in schema.classes], "names": schema.names, "ignore": schema.ignore}

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> SemanticPrediction:
        return SemanticPrediction(image, views, head, schema)

    def scorer(self, schema: Schema, *, calibrate: bool) -> SemanticScorer:
        return SemanticScorer(schema)

    def writer(self, schema: Schema, outputs: Outputs) -> output.MaskWriter:
        return output.MaskWriter(schema, outputs)

    def collect(self, prediction: SemanticPrediction, *, scores: bool) -> output.SemanticResult:
        return output.collect_prediction(prediction, scores=scores)
