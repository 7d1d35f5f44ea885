"""The `semantic`, `instance` and `keypoints` sections of a plan."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from anysize.settings import Settings, Share
from anysize.structures.keypoints import PointNames
from anysize.structures.min_area import MinArea

_MinAreaText = Annotated[
    str | None, BeforeValidator(lambda value: None if value is None else MinArea.parse(str(value)).text)
]


_Recall = Annotated[float, Field(gt=0, le=1)]


class SemanticSettings(Settings):
    threshold: Share | None = None
    """A pixel is background unless the other classes together have this probability. None means the calibrated one."""
    min_area: _MinAreaText = None
    """A smaller connected region gets the class around it. It is in pixels, or has a unit, as in `20um2`."""
    calibrated_threshold: Share | None = None
    """The threshold that validation chose. None means the likeliest class."""
    calibrated_min_area: PositiveFloat | None = None
    """The minimum area that validation chose, in pixels of the model's pixel size. `min_area` replaces it."""
    outline_threshold: Share | None = None
    """Regions that reach a higher threshold are outlined at this probability. Validation chooses it."""
    target_recall: _Recall | None = None
    """If set, validation chooses the highest threshold that flags this share of the images that have a region."""

    @property
    def effective_threshold(self) -> float | None:
        return self.calibrated_threshold if self.threshold is None else self.threshold

    @property
    def pixel_threshold(self) -> float | None:
        """The probability at a region's outline. Only pixels that reach `effective_threshold` count for its area."""
        threshold = self.effective_threshold
        return (
            threshold if threshold is None or self.outline_threshold is None else min(threshold, self.outline_threshold)
        )

    @property
    def uses_hysteresis(self) -> bool:
        return self.pixel_threshold != self.effective_threshold

    def is_calibrated_as(self, stored: Self) -> bool:
        """Return whether a value is in effect that validation chose, given the model's own settings."""
        has_threshold = self.threshold is None and stored.calibrated_threshold is not None
        return has_threshold or (self.min_area is None and stored.calibrated_min_area is not None)

    def effective_min_area(self, area_scale: float = 1.0) -> MinArea | None:
        """Return the minimum area for an image whose pixels each cover `area_scale` pixels of the model's size."""
        if self.min_area is None and self.calibrated_min_area is not None:
            return MinArea.parse(f"{self.calibrated_min_area / area_scale:g}")
        limit = None if self.min_area is None else MinArea.parse(self.min_area)
        return limit if limit and limit.value else None


class InstanceSettings(Settings):
    min_score: Share = 0.05
    """Objects below this score are dropped. It is low because AP rewards low-confidence detections."""
    score_threshold: Share = 0.5
    """Objects with at least this score are counted, listed and drawn. Validation chooses it."""
    target_recall: _Recall | None = None
    """If set, validation chooses the highest threshold that flags this share of the images that have an object."""
    min_area: _MinAreaText = None
    """Smaller objects are dropped. It is in pixels or voxels, or has a unit, as in `20um2` and `100um3`."""
    duplicate_iou: Share = 0.7
    """If two masks have a higher IoU than this, the one with the lower score is a duplicate."""
    duplicate_cover: Share = 0.7
    """A mask is also a duplicate if better ones of its class cover more than this share. At 1, objects may nest."""
    redo_crowded: bool | None = None
    """Whether to redo a tile that reaches the network's limit on objects. None means yes, unless duplicate_iou is 1."""
    min_divergence: Annotated[float, Field(ge=0, le=2)] = 0.2
    """With flows, two touching regions are separate objects if the flows across their boundary diverge this much."""
    margin: Annotated[int, Field(ge=4, le=512)] = 48
    """With flows, blocks are decoded with this margin in working pixels. A longer object takes more time."""

    @property
    def effective_threshold(self) -> float:
        return self.score_threshold

    def is_calibrated_as(self, stored: Self) -> bool:
        return self.score_threshold == stored.score_threshold

    @property
    def redoes_crowded_tiles(self) -> bool:
        # An imported model has duplicate_iou 1, and must give exactly what its original library gives.
        return self.duplicate_iou < 1 if self.redo_crowded is None else self.redo_crowded


def _to_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int | float) else value


_Numbers = Annotated[tuple[PositiveFloat, ...], BeforeValidator(_to_list), Field(min_length=1)]


class KeypointSettings(Settings):
    sigma: Annotated[float, Field(ge=0.5, le=64)] = 2.0
    """The width of the target Gaussians, in pixels of the rescaled image. At least 3/4 of the head's stride is used."""
    separation: PositiveInt | None = None
    """If two peaks of a heatmap are within this many rescaled pixels, the lower one is dropped. None means sigma."""
    threshold: Share | None = None
    """The lowest score of a point that is reported. None means `calibrated_threshold`."""
    calibrated_threshold: Share = 0.2
    """The threshold that validation chose."""
    target_recall: _Recall | None = None
    """If set, validation chooses the highest threshold that flags this share of the images that have a point."""
    calibrated_shift: tuple[float, float] = (0.0, 0.0)
    """The (x, y) that is added to every point, in original pixels. With grouping, validation chooses it."""
    max_points: PositiveInt | None = None
    """The maximum number of points for each heatmap in an image."""
    one_object: bool | None = None
    """Whether to report each name's best point only, as one object. None means yes if the data had one per image."""
    grouped: bool = False
    """Whether the network also predicts which object each point belongs to. It cannot be changed after training."""
    object_size: PositiveFloat = 64.0
    """With grouping, the span of a typical object in pixels of the rescaled image. Offsets are in units of it."""
    unique_categories: tuple[str, ...] = ()
    """With grouping, the categories that occur at most once in an image, such as the corners of an arena."""
    min_object_score: Share = 0.15
    """With grouping, an object is dropped if the mean score of its keypoints is lower. A missing one counts as 0."""
    distances: _Numbers = (2.0, 4.0)
    """The distances, in pixels of the original image, at which AP and PCK are measured."""
    match_radius: PositiveFloat = 8.0
    """A labelled point is missed if there is no detection within this many pixels of the original image."""
    oks_sigmas: _Numbers | None = None
    """One OKS sigma for all keypoints, or one for each. None means COCO's for person keypoints, otherwise 0.1."""

    @property
    def effective_threshold(self) -> float:
        return self.calibrated_threshold if self.threshold is None else self.threshold

    def is_calibrated_as(self, stored: Self) -> bool:
        return stored.threshold is None and self.effective_threshold == stored.calibrated_threshold

    def find_unique_channels(self, names: PointNames) -> np.ndarray:
        """Return (channels,) bools for the heatmaps that only `unique_categories` use."""
        may_repeat = [category.name not in self.unique_categories for category in names.categories]
        return np.asarray(names.count_per_channel()[may_repeat].sum(axis=0) == 0)

    def has_one_object(self, names: PointNames) -> bool:
        return names.one_object if self.one_object is None else self.one_object
