"""Matching predictions with labels image by image. Only the verdicts are kept, and pictures of a few images."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anysize.data.dataset import Record
from anysize.geometry import Size, Window
from anysize.geometry.resize import scaled
from anysize.methods.instance_settings import InstanceSettings
from anysize.methods.objects import InstancePrediction, visible
from anysize.structures import Schema
from anysize.structures.masks import PackedMasks
from anysize.structures.objects import Objects
from anysize.structures.overlaps import duplicates
from anysize.tasks.examples import EXAMPLE_SIDE
from anysize.tasks.instance.drawing import draw_objects
from anysize.tasks.instance.matching import Matches, match_boxes, match_masks
from anysize.tasks.instance.scores import InstanceScores, best_threshold, mean_ap
from anysize.tasks.picture import fitted, picture
from anysize.tasks.scoring import Drawing, TallyScorer

_MOST_SHOWN = 400


class _Tally(NamedTuple):
    masks: Matches
    boxes: Matches
    counted: Matches
    """Of the masks, with one that was given several classes counted once."""


class InstanceScorer(TallyScorer[_Tally]):
    def __init__(self, schema: Schema, settings: InstanceSettings, *, calibrate: bool) -> None:
        super().__init__()
        self._schema, self._settings, self._calibrate = schema, settings, calibrate

    def _measure(
        self, record: Record, prediction: InstancePrediction, labels: Objects
    ) -> tuple[_Tally, float | None, Drawing]:
        found, truth = prediction.objects(record.region), visible(labels, prediction.image, record.region)
        truth = replace(truth, masks=PackedMasks.of(truth.masks))
        distinct = found[~duplicates(found, self._settings.duplicate_iou, across_classes=True)]
        masks = match_masks(found, truth)
        tally = _Tally(
            masks, match_boxes(found, truth), masks if len(distinct) == len(found) else match_masks(distinct, truth)
        )

        def draw() -> dict[str, np.ndarray]:
            part = _legible_part(truth, record.region.size)
            shown = picture(prediction.image, part.shift(*record.region[:2]), fitted(part.size, EXAMPLE_SIDE))
            counted = distinct[tally.counted.scores >= self._threshold()]
            return {
                caption: draw_objects(shown.copy(), objects.crop(part), part.size, self._schema)
                for caption, objects in (("Labels", truth), ("Prediction", counted))
            }

        return tally, mean_ap(masks.average_precision(len(self._schema.classes))[:, 0]), draw

    def _pooled(self) -> _Tally:
        nothing = Objects.of([], [], scores=[])
        tallies = [_Tally(*[match_masks(nothing, nothing)] * 3), *self._tallies.values()]
        return _Tally(*(Matches.pooled(kind) for kind in zip(*tallies, strict=True)))

    def _threshold(self) -> float:
        chosen = best_threshold(self._pooled().counted) if self._calibrate else None
        return chosen or self._settings.score_threshold

    def result(self) -> InstanceScores:
        shown = self._extremes.by_heading()
        return InstanceScores(self._schema, *self._pooled(), self._threshold(), self._per_image, shown)


def _legible_part(truth: Objects, size: Size) -> Window:
    """All of an image or, where its objects are too many for a small picture, the part round one of them."""
    if len(truth) <= _MOST_SHOWN:
        return Window.of(size)
    part = scaled(size, math.sqrt(_MOST_SHOWN / len(truth)))
    top, left = np.clip(truth.windows[len(truth) // 2, :2] - np.array(part) // 2, 0, np.subtract(size, part)).tolist()
    return Window(top, left, *part)
