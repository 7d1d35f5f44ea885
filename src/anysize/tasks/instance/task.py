"""Instance segmentation as a task of the spine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from anysize.data.dataset import Dataset
from anysize.geometry import Window
from anysize.methods.instance_settings import InstanceSettings
from anysize.methods.objects import InstancePrediction
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.models.targets import InstanceTargets
from anysize.ops.fields import require_finite
from anysize.plan.rules import instance, nesting
from anysize.plan.rules.base import MODEST, Choice, ComputeBudget, Context
from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.tasks.base import Task
from anysize.tasks.instance.drawing import draw_objects
from anysize.tasks.instance.ids import remove_overlaps
from anysize.tasks.instance.result import InstanceResult
from anysize.tasks.instance.scorer import InstanceScorer
from anysize.tasks.instance.writer import ObjectWriter
from anysize.tasks.writing import Outputs
from anysize.tiling.view import View


class InstanceTask(Task):
    name = "instance"
    score_name = "mask AP"
    unit = "objects"
    heads = ("maskrcnn", "mask2former")

    def __init__(self, settings: InstanceSettings | None = None) -> None:
        super().__init__(settings or InstanceSettings())

    def choose_scale(self, dataset: Dataset, means: ComputeBudget = MODEST) -> Choice:
        return instance.choose_scale(dataset)

    def choose_model(
        self, dataset: Dataset, scale: float, *, pretrained: bool, means: ComputeBudget = MODEST
    ) -> Choice:
        return instance.choose_model(dataset, scale, pretrained=pretrained, means=means)

    def choose_settings(self, dataset: Dataset, context: Context) -> dict[str, Choice]:
        return instance.choose_settings(dataset, context) | nesting.choose_settings(dataset)

    def read_annotations(self, labels: Objects, window: Window) -> Objects:
        return labels.crop(window)

    def reading(self, schema: Schema) -> dict[str, Any]:
        return {"classes": [entry.value for entry in schema.classes], "names": schema.names}

    def draw(self, picture: np.ndarray, annotations: Objects, schema: Schema) -> np.ndarray:
        return draw_objects(picture.copy(), annotations, (picture.shape[0], picture.shape[1]), schema)

    def targets(self, annotations: Sequence[Objects]) -> list[InstanceTargets]:
        return [InstanceTargets.of(objects) for objects in annotations]

    def decode(self, network: Network, tiles: Tensor) -> list[Objects]:
        features = network.features(tiles)
        # A score that is NaN passes no threshold, so an overflow would look like an image without objects.
        require_finite(features[-1], "features")
        return network.head.objects(features, tiles)

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> InstancePrediction:
        return InstancePrediction(image, views, schema, self.settings)

    def scorer(self, schema: Schema, *, calibrate: bool) -> InstanceScorer:
        return InstanceScorer(schema, self.settings, calibrate=calibrate)

    def writer(self, schema: Schema, outputs: Outputs) -> ObjectWriter:
        return ObjectWriter(schema, outputs, self.settings.score_threshold)

    def collect(self, prediction: InstancePrediction, *, scores: bool) -> InstanceResult:
        found = prediction.objects()
        counted, _ = remove_overlaps(found[prediction.confident(found)])
        return InstanceResult(counted, found, prediction.schema, prediction.image)
