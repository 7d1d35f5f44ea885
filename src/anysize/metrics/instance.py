"""Metrics of objects: COCO's mask and box AP, and counts at one score threshold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar

import numpy as np

from anysize.analysis.linking.candidates import list_linkable, list_trackable, take_min_voxels
from anysize.data.dataset import Record
from anysize.methods.objects import InstancePrediction, crop_to_valid
from anysize.methods.settings import InstanceSettings
from anysize.metrics.base import Scores, key_by_class_name, mean_score
from anysize.metrics.detection import best_threshold
from anysize.metrics.intervals import Resampling
from anysize.metrics.object_matches import (
    MOSTLY_UNLABELLED,
    ImageMatches,
    ObjectMatches,
    cut_to_labelled,
    match_image,
    match_volume,
)
from anysize.metrics.outcomes import SIZE_LIMITS, ImageDetections, MatchedObjects, ScoredImage
from anysize.metrics.scorer import Scorer
from anysize.metrics.sequences import KeptPlane, list_volumes
from anysize.structures import Labels, Schema
from anysize.structures.objects import find_duplicates

_SCORE_THRESHOLDS = np.arange(1, 20) / 20
_F1_TOLERANCE = 0.01
"""On a few images, which threshold has the very best F1 is mostly noise."""
_AP_LABELS = {"mask_ap": "Mask AP", "mask_ap50": "AP50", "mask_ap75": "AP75", "box_ap": "Box AP"}


@dataclass(frozen=True, eq=False, repr=False)
class InstanceScores(Scores):
    """The primary metric is mask AP, over the classes that have labelled objects."""

    table_headings: ClassVar = {
        "name": "Class",
        "value": "Value",
        **_AP_LABELS,
        "objects": "Labelled",
        "found": "Predicted",
    }
    noun: ClassVar = "object"

    schema: Schema
    masks: ObjectMatches
    boxes: ObjectMatches
    images: tuple[np.ndarray, np.ndarray]
    """The index of the image of each predicted object in `masks` and `boxes`, and of each labelled one."""
    volumes: int = 0
    """The number of z-stacks that were scored in 3D."""
    single_slices: int = 0
    """The number of slices that were not."""

    @cached_property
    def _aps(self) -> dict[str, np.ndarray]:
        classes = len(self.schema.classes)
        return {"mask": self.masks.compute_aps(classes), "box": self.boxes.compute_aps(classes)}

    def _compute_headline(self, keep: np.ndarray, classes: Sequence[int] | slice) -> dict[str, float | None]:
        predicted, labelled = (keep[images] for images in self.images)
        return {
            key: mean_score(matches.select(predicted, labelled).compute_aps(len(self.schema.classes))[classes])
            for key, matches in (("mask_ap", self.masks), ("box_ap", self.boxes))
        }

    def foreground_score(self) -> float | None:
        return mean_score(self._aps["mask"][:, 0])

    def failure(self) -> str | None:
        return self._describe_detection_failure()

    def missed_classes(self) -> list[str]:
        per_class = self._metrics["per_class"]
        return [name for name, metrics in per_class.items() if metrics["objects"] and not metrics["found"]]

    def calibration(self) -> dict[str, Any]:
        return {"instance.score_threshold": self.threshold}

    def definition(self) -> str:
        text = (
            "AP is COCO's, over IoU 0.5 to 0.95, at full resolution and with no limit on the objects in an image. "
            "A class with no labelled object is shown as - and is left out of the means. "
            "Objects found, precision and recall are counted at the score threshold and IoU 0.5."
        )
        if self.volumes:
            text += " The objects of z-stacks are counted and matched in 3D, but each slice's own score is in 2D."
        if self.single_slices:
            text += (
                " Slices without labelled neighbours, or whose labels do not keep their ids from slice to slice, "
                "are scored in 2D and without --min-area."
            )
        return text

    def _summarise_aps(self, classes: slice) -> dict[str, float | None]:
        """Return COCO's six AP figures for masks and for boxes, as means over some classes."""
        metrics = {}
        for kind, aps in self._aps.items():
            metrics[f"{kind}_ap"] = mean_score(aps[classes, 0])
            metrics[f"{kind}_ap50"] = mean_score(aps[classes, 0, 0])
            metrics[f"{kind}_ap75"] = mean_score(aps[classes, 0, 5])
            for index, size in enumerate(SIZE_LIMITS, 1):
                metrics[f"{kind}_ap_{size}"] = mean_score(aps[classes, index])
        return metrics

    def _compute_metrics(self) -> dict[str, Any]:
        def summarise(classes: slice) -> dict[str, Any]:
            counts = self._totals.summarise_objects(range(len(self.schema.classes))[classes])
            metrics = self._summarise_aps(classes) | {"objects": counts["labelled"], "found": counts["predicted"]}
            return metrics | {key: counts[key] for key in ("precision", "recall")}

        per_class = [summarise(slice(index, index + 1)) for index in range(len(self.schema.classes))]
        return {
            **summarise(slice(None)),
            "score_threshold": self.threshold,
            "volumes": self.volumes,
            "single_slices": self.single_slices,
            "per_class": key_by_class_name(self.schema, per_class),
        }

    def _summary_labels(self) -> dict[str, str]:
        labels = _AP_LABELS | {f"mask_ap_{size}": f"Mask AP, {size}" for size in SIZE_LIMITS}
        labels |= {"score_threshold": "Score threshold"}
        labels |= {"objects": "Objects labelled", "found": "Objects found"}
        if self.volumes:
            labels["volumes"] = "Stacks scored in 3D"
        return labels | ({"single_slices": "Slices scored in 2D"} if self.single_slices else {})


class InstanceScorer(Scorer):
    """Masks are kept only for slices and frames, which are scored together at the end."""

    _settings: InstanceSettings
    _statistics: dict[str, ImageMatches]

    def _score_image(
        self, name: str, record: Record, prediction: InstancePrediction, labels: Labels
    ) -> tuple[ImageMatches, ScoredImage]:
        assert labels.objects is not None
        region = record.region
        min_voxels = 0.0 if record.ref.z is None else take_min_voxels(prediction)
        predicted = prediction.objects(region)
        truth = crop_to_valid(labels.objects, prediction.image, region).pack_masks()
        if labels.labelled is not None:
            # An object that lies mostly outside may or may not have been labelled, so it is neither missed nor false.
            predicted, truth = (cut_to_labelled(objects, labels, region) for objects in (predicted, truth))
            truth = replace(truth, crowd=truth.crowd | truth.columns[MOSTLY_UNLABELLED])
        distinct = predicted[~find_duplicates(predicted, self._settings.duplicate_iou, across_classes=True)]
        matches = match_image(predicted, distinct, truth, region)
        if record.ref.z is not None:
            outside = predicted.columns.get(MOSTLY_UNLABELLED, predicted.crowd)
            linkable = list_linkable(prediction, replace(predicted, crowd=outside))
            self._kept = KeptPlane(record.ref, region, linkable, truth, min_voxels)
        elif self.scores_tracks_of(record):
            self.keep_frame(record, list_trackable(prediction, predicted), truth)

        threshold, classes = self._settings.score_threshold, len(self._schema.classes)
        score, outcome = (
            mean_score(matches.masks.compute_aps(classes)[:, 0]),
            matches.detections.outcome_at(threshold, classes),
        )
        return matches, ScoredImage(name, record, prediction.image, score, outcome, truth, predicted, threshold)

    def _choose_by_f1(self, images: Iterable[ImageDetections | None]) -> float:
        best = None
        if self._calibrate and (kept := [image for image in images if image is not None]):
            predicted = MatchedObjects.concatenate(image.predicted for image in kept)
            labelled = sum(len(image.labelled.classes) for image in kept)
            best = best_threshold(predicted.scores, predicted.is_matched, labelled, _SCORE_THRESHOLDS, _F1_TOLERANCE)
        return best or self._settings.score_threshold

    def _compute_scores(self, resampling: Resampling) -> InstanceScores:
        statistics, volumes = dict(self._statistics), list_volumes(self._planes)
        for names in volumes:
            for name in names[1:]:
                del statistics[name]
            statistics[names[0]] = match_volume([self._planes[name] for name in names])
        detections = {name: statistics[name].detections if name in statistics else None for name in self._statistics}
        results = self._apply_threshold(
            detections,
            lambda keep: self._choose_by_f1(compress(detections.values(), keep)),
            min(self._settings.min_score, self._settings.score_threshold),
            resampling,
        )
        for name in (name for names in volumes for name in names):
            # A mistake is shown on its slice, so it comes from the slice's own matches.
            in_slice = self._statistics[name].detections.outcome_at(results.threshold, len(self._schema.classes))
            results.outcomes[name] = results.outcomes[name]._replace(mistakes=in_slice.mistakes)
        masks, boxes, _ = zip(*statistics.values(), strict=True)
        indices = [index for index, name in enumerate(self._statistics) if name in statistics]
        sizes = np.array([(len(image.classes), len(image.true_classes)) for image in masks])
        single_slices = sum(plane.ref.z is not None for plane in self._planes.values()) - sum(map(len, volumes))
        return InstanceScores(
            self._schema,
            ObjectMatches.concatenate(masks),
            ObjectMatches.concatenate(boxes),
            (np.repeat(indices, sizes[:, 0]), np.repeat(indices, sizes[:, 1])),
            len(volumes),
            single_slices,
            per_image=self._per_image,
            **results._asdict(),
        )
