"""Instance segmentation as a task of the spine."""

from typing import Any

import numpy as np

from anysize.methods.instance_settings import InstanceSettings
from anysize.methods.objects import InstancePrediction, ObjectDetection
from anysize.structures import Labels, Schema
from anysize.structures.objects import Objects
from anysize.tasks.base import Task
from anysize.tasks.instance.drawing import draw_objects
from anysize.tasks.instance.ids import remove_overlaps
from anysize.tasks.instance.result import InstanceResult
from anysize.tasks.instance.scorer import InstanceScorer
from anysize.tasks.instance.writer import ObjectWriter
from anysize.tasks.writing import Outputs


class InstanceTask(Task):
    name = "instance"
    score_name = "mask AP"
    unit = "objects"

    def __init__(self, settings: InstanceSettings | None = None) -> None:
        super().__init__(settings or InstanceSettings())

    def reading(self, schema: Schema) -> dict[str, Any]:
        return {"classes": [entry.value for entry in schema.classes], "names": schema.names}

    @property
    def method(self) -> ObjectDetection:
        return ObjectDetection(self.settings)

    def select(self, labels: Labels) -> Objects:
        assert labels.objects is not None
        return labels.objects

    def draw(self, picture: np.ndarray, annotations: Objects, schema: Schema) -> np.ndarray:
        return draw_objects(picture.copy(), annotations, (picture.shape[0], picture.shape[1]), schema)

    def scorer(self, schema: Schema, *, calibrate: bool) -> InstanceScorer:
        return InstanceScorer(schema, self.settings, calibrate=calibrate)

    def writer(self, schema: Schema, outputs: Outputs) -> ObjectWriter:
        return ObjectWriter(schema, outputs, self.settings.score_threshold)

    def collect(self, prediction: InstancePrediction, *, scores: bool) -> InstanceResult:
        found = prediction.objects()
        counted, _ = remove_overlaps(found[prediction.confident(found)])
        return InstanceResult(counted, found, prediction.schema, prediction.image)
