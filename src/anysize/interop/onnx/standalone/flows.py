"""Instance segmentation by flows: the pixels of an object flow to its centre."""

import numpy as np

from anysize.geometry import Window
from anysize.interop.onnx.standalone.instances import Result, make_result, map_to_source
from anysize.interop.onnx.standalone.settings import MAY_HAVE_NODATA, MIN_DIVERGENCE, MIN_SCORE, THRESHOLD
from anysize.interop.onnx.standalone.tiles import BaseModel, WorkingImage, split_into_rows
from anysize.methods.flows import _SPECK_PIXELS, FLOW_GAIN
from anysize.ops.flows import label_objects
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects


class Model(BaseModel):
    def decode(self, image: WorkingImage) -> Result:
        planes = np.concatenate([image.blend(window, ["flows"]) for window in split_into_rows(image.size)], axis=1)
        foreground = planes[0] > 0
        if MAY_HAVE_NODATA:
            foreground &= np.isfinite(image.read(Window.of(image.size))[:, :, 0])
        ids = label_objects(foreground, planes[1:3] / FLOW_GAIN, MIN_DIVERGENCE)
        classes, scores = score_objects(ids[foreground], planes[:, foreground])
        numbers = np.flatnonzero(scores[1:] >= max(THRESHOLD, MIN_SCORE)) + 1
        windows = find_windows(ids)
        masks = [CroppedMask(windows[number], ids[windows[number].slices] == number) for number in numbers]
        objects = Objects.of(masks, classes[numbers], scores=scores[numbers])
        return make_result(map_to_source(objects, image), image.source.size)


def score_objects(ids: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the class and the score of each id, given the ids (N,) and the outputs (K, N) of the foreground."""
    confidence = np.minimum(np.hypot(values[1], values[2]) / FLOW_GAIN, 1) / (1 + np.exp(-values[0]))
    scores = np.bincount(ids, confidence) / (np.bincount(ids) + _SPECK_PIXELS)
    if len(values) == 3:
        return np.zeros(len(scores), np.int64), scores
    return np.argmax([np.bincount(ids, logits) for logits in values[3:]], axis=0), scores


def find_windows(ids: np.ndarray) -> list[Window]:
    """Return the bounding window of each id. That of id 0 is empty."""
    pixels = np.argwhere(ids)
    starts, ends = np.full((ids.max() + 1, 2), max(ids.shape)), np.zeros((ids.max() + 1, 2), np.int64)
    np.minimum.at(starts, ids[ids > 0], pixels)
    np.maximum.at(ends, ids[ids > 0], pixels + 1)
    return [Window.between(*box) for box in np.hstack([starts, ends]).tolist()]
