"""Rules for keypoints, which follow from the sizes and directions of the objects and the spacing of their points."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import cv2
import numpy as np

from anysize.data.dataset import Dataset
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.geometry import Transform
from anysize.methods.heatmaps import INITIAL_LOGIT
from anysize.methods.settings import KeypointSettings
from anysize.plan.rules.base import Choice, Choices, ComputeBudget, Draft, Level, TaskRules, TrainingSetup
from anysize.plan.rules.general import UNMEASURED, find_foundation_obstacle
from anysize.plan.rules.poses import choose_video_scale, find_unique_categories
from anysize.plan.rules.symmetry import disable_confusing_transforms
from anysize.structures import Labels
from anysize.structures.keypoints import Keypoints, PointNames

_MAX_SPAN = 320
"""A keypoint is recognised by its position in the object, so a crop must show most of the object."""
_SPAN_IN_SIGMAS = 30
"""This follows the usual human pose models, in which people are about 240 pixels tall and sigma is 8."""
_MIN_SPACING_IN_SIGMAS = 4
_MIN_SIGMA, _USUAL_SIGMA, _MAX_SIGMA = 1.0, 2.0, 8.0
_MIN_SIGMA_AT_STRIDE_4 = 3.5
_MIN_GROUPED_SPAN_AT_STRIDE_4, _MIN_GROUPED_SPACING_AT_STRIDE_4 = 32, 8
_GROUPED_UNET_WIDTH = 32
_MIN_PLACES_FOR_DIRECTION = 20
"""Animals that were labelled in fewer places of a video may face one way only because they have not moved yet."""
_SMALL_CROP_SIDE, _TINY_CROP_SIDE = 128, 96


@dataclass(frozen=True)
class KeypointStatistics:
    """Measurements of a sample of the training labels. Lengths are in working pixels."""

    span: float
    """The median distance between an object's two furthest points. It is 0 if the objects are single points."""
    large_span: float
    """Nine in ten objects span no more than this."""
    spacing: float
    """Nine in ten points are at least this far from the nearest one in their heatmap. It is inf if each is alone."""
    direction_spread: float
    """Nine in ten objects face within this many degrees of the mean direction. It is inf if the labels cannot tell."""
    unique_categories: tuple[str, ...] | None
    """None unless the points suit grouping. The objects of these categories are not measured."""

    @classmethod
    def measure(cls, dataset: Dataset, data: DataSettings) -> Self:
        """Measure up to 20 objects in each of up to 200 images."""
        from scipy.spatial import KDTree

        records = dataset.splits["train"]
        unique = find_unique_categories(dataset)
        assert dataset.schema.keypoints is not None
        is_unique = KeypointSettings(unique_categories=unique or ()).find_unique_channels(dataset.schema.keypoints)
        objects: list[Keypoints] = []
        scales: list[float] = []
        spacings: list[float] = []
        for record in records[:: math.ceil(len(records) / 200)]:
            points = dataset.annotations(record)
            assert isinstance(points, Keypoints)
            points = points[points.present & (points.channels >= 0) & ~is_unique[points.channels]]
            scale = math.sqrt(math.prod(data.working_size(record.rescaled_size)) / math.prod(record.size))
            for index in np.unique(points.objects)[:20]:
                objects.append(points[points.objects == index])
                scales.append(scale)
            for channel in np.unique(points.channels):
                positions = points.positions[points.channels == channel]
                distances, _ = KDTree(positions).query(positions, k=[2])  # the first neighbour is the point itself
                spacings.extend(distances[:, 0] * scale)
        spans = np.array([_find_furthest_pair(points)[0] for points in objects]) * scales
        span, large_span = np.quantile(spans[spans > 0] if spans.any() else [0.0], (0.5, 0.9)).tolist()
        spacing = float(np.quantile(spacings, 0.1, method="lower")) if spacings else math.inf
        spread = _measure_direction_spread([objects[index] for index in np.flatnonzero(spans)])
        is_filmed_group = unique is not None and objects and records[0].ref.t is not None
        if is_filmed_group and _count_places(objects, span / float(np.median(scales))) < _MIN_PLACES_FOR_DIRECTION:
            spread = math.inf
        return cls(span, large_span, spacing, spread, unique)


def _find_furthest_pair(points: Keypoints) -> tuple[float, int, int]:
    """Return the distance between an object's two furthest points, and their name indices in ascending order."""
    distances = np.linalg.norm(points.positions[:, None] - points.positions, axis=2)
    first, second = sorted(points.names[list(np.unravel_index(distances.argmax(), distances.shape))].tolist())
    return float(distances.max()), first, second


def _count_places(objects: list[Keypoints], span: float) -> int:
    """Count the squares of a quarter span that contain an object's centre. An animal that rests stays in a few."""
    centres = np.array([points.positions.mean(axis=0) for points in objects])
    return len(np.unique(centres // max(span / 4, 1), axis=0))


def _measure_direction_spread(objects: list[Keypoints]) -> float:
    """Measure directions between the two keypoints that are most often the furthest apart, such as nose and tail."""
    if not objects:
        return 0.0
    pairs, counts = np.unique([_find_furthest_pair(points)[1:] for points in objects], axis=0, return_counts=True)
    first, second = pairs[counts.argmax()].tolist()
    # Positions and directions are complex numbers, x + iy.
    poses = (dict(zip(points.names.tolist(), points.positions @ [1, 1j], strict=True)) for points in objects)
    directions = np.exp(1j * np.angle([pose[second] - pose[first] for pose in poses if {first, second} <= pose.keys()]))
    deviations = np.angle(directions * directions.sum().conjugate(), deg=True)
    return float(np.quantile(abs(deviations), 0.9))


def choose_scale(dataset: Dataset, budget: ComputeBudget) -> Choice:
    points = KeypointStatistics.measure(dataset, DataSettings())
    halvings = math.ceil(math.log2(max(points.span / _MAX_SPAN, 1)))
    while halvings and points.spacing / 2**halvings < _MIN_SPACING_IN_SIGMAS * _USUAL_SIGMA:
        halvings -= 1
    is_grouped = points.unique_categories is not None
    if is_grouped and (fast := choose_video_scale(dataset, budget, points.span)) and fast.value < 0.5**halvings:
        return fast
    if not halvings:
        return Choice(1.0, "A smaller size would lose precision.")
    return Choice(0.5**halvings, f"Objects span about {points.span:.0f} pixels, and a crop should show most of one.")


def choose_model(draft: Draft, dataset: Dataset, scale: float, budget: ComputeBudget, allow_large: bool) -> Choice:
    if draft.get_level("keypoints.sigma") is Level.UNSET:
        points = KeypointStatistics.measure(dataset, DataSettings(scale=scale))
        is_narrow = _choose_sigma(points).value < _MIN_SIGMA_AT_STRIDE_4
        if points.unique_categories is not None:
            # Offsets need a wide head, which is too slow at full resolution for all but the smallest objects.
            is_narrow = points.span < _MIN_GROUPED_SPAN_AT_STRIDE_4 or points.spacing < _MIN_GROUPED_SPACING_AT_STRIDE_4
    else:
        is_narrow = draft.validate_section("keypoints", KeypointSettings).sigma < _MIN_SIGMA_AT_STRIDE_4
    if is_narrow:
        return Choice("unet", "The peaks are narrow, so the heatmaps must have full resolution.")
    if allow_large and budget.is_medium_or_large and not find_foundation_obstacle(dataset, scale):
        name = "linear-dinov2-b-detail" if budget.is_large else "linear"
        return Choice(name, f"A fine-tuned vision transformer distinguishes keypoints best. {UNMEASURED}")
    return Choice("fpn", "The peaks are wide enough for a light head at stride 4, which trains faster.")


def _choose_sigma(points: KeypointStatistics) -> Choice:
    sigma = min(max(points.span / _SPAN_IN_SIGMAS, _USUAL_SIGMA), _MAX_SIGMA)
    if points.spacing < _MIN_SPACING_IN_SIGMAS * sigma:
        reason = f"Points of one heatmap come within {points.spacing:.0f} working pixels, so the peaks are narrow."
        return Choice(round(max(points.spacing / _MIN_SPACING_IN_SIGMAS, _MIN_SIGMA), 1), reason)
    if not points.span:
        return Choice(sigma, "Single points are located best with narrow peaks.")
    return Choice(round(sigma, 1), f"This width suits objects that span about {points.span:.0f} working pixels.")


def _choose_flip(names: PointNames, points: KeypointStatistics) -> Choice:
    off, remedy = "Horizontal flips are off, because", "To use flips, add --set data.flip_pairs=a=b:c=d."
    if unpaired := names.unpaired_sides():
        return Choice(0.0, f"{off} the left/right keypoint '{unpaired[0]}' has no partner. {remedy}")
    if names.flip_pairs:
        pairs = ", ".join("=".join(pair) for pair in names.flip_pairs[:3])
        more = " and more" if len(names.flip_pairs) > 3 else ""
        return Choice(0.5, f"A horizontal flip also swaps the left/right keypoints: {pairs}{more}.")
    if points.span and names.channels != (tuple(names.names),):
        return Choice(0.0, f"{off} no names pair up as left and right, so a flip might mislabel points. {remedy}")
    return Choice(0.5, "A horizontal flip cannot change which point is which.")


def _choose_rotation_range(points: KeypointStatistics) -> Choice:
    """Rotate upright objects a little, and those with no fixed orientation, such as animals from above, by any angle.

    The range grows gradually between the two, so that a few more labels or another split cannot change it much.
    """
    if math.isinf(points.direction_spread):
        return Choice((-180.0, 180.0), "The objects are labelled in too few places to show that they stay upright.")
    degrees = 5.0 * round(np.interp(points.direction_spread, (40, 70), (25, 180)) / 5)
    spread = f"Nine in ten objects face within {points.direction_spread:.0f} degrees of their mean direction"
    if degrees == 180:
        return Choice((-degrees, degrees), "The objects face in many directions, so they are rotated by any angle.")
    return Choice((-degrees, degrees), f"{spread}, so rotations are limited.")


def _paint_classes(background: int, labels: Labels, transform: Transform) -> np.ndarray:
    assert labels.keypoints is not None
    classes = np.full(transform.canvas, background, np.int16)
    points = labels.keypoints.warp(transform)
    points = points[points.present & (points.channels >= 0)]
    for centre, channel in zip(points.positions.astype(int).tolist(), points.channels.tolist(), strict=True):
        cv2.circle(classes, centre, radius=3, color=channel, thickness=cv2.FILLED)
    return classes


def _choose_for_small_objects(setup: TrainingSetup, points: KeypointStatistics) -> Choices:
    """Train a convolutional network with small crops, if most objects fit across their diagonal."""
    fits_twice = points.unique_categories is not None and 2 * points.large_span <= _TINY_CROP_SIDE
    side = _TINY_CROP_SIDE if fits_twice else _SMALL_CROP_SIDE
    image_side = np.median(np.min(setup.working_sizes, axis=1))
    fits = points.large_span <= side * math.sqrt(2) and image_side >= side
    if setup.budget.has_large_steps or setup.family != "conv" or not fits or "augment.crop" in setup.requested:
        return {}
    choices = {
        "augment.crop": Choice((side, side), "Most objects fit in this crop, and the background adds little."),
        "train.batch": Choice(8, "A small batch allows more steps in this budget."),
    }
    if setup.has_resnet:
        stages = (0, 1) if fits_twice else (0, 1, 2)
        choices["model.backbone.out_indices"] = Choice(stages, "These stages already cover such a small crop.")
    return choices


def _choose_grouping(draft: Draft, setup: TrainingSetup, points: KeypointStatistics, names: PointNames) -> Choices:
    choices = {}
    # A user's own module has one output for each heatmap, unless the user asks for grouping.
    suits_grouping = points.unique_categories is not None and setup.head != "own"
    if suits_grouping and draft.get_level("keypoints.grouped") is Level.UNSET:
        choices["keypoints.grouped"] = Choice(True, "Images show several objects that each have several points.")
    elif not draft.validate_section("keypoints", KeypointSettings).grouped:
        return {}
    if any(len(channel) > 1 for channel in names.channels):
        cause = "keypoints.grouped needs a heatmap for each name, but data.keypoints merges some"
        raise InputError(cause, "Add --set keypoints.grouped=false.")
    if math.isinf(points.direction_spread):
        choices["augment.rotate"] = Choice(0.9, "The objects hardly move, so unrotated crops would all be alike.")
    choices["keypoints.object_size"] = Choice(round(max(points.span, 4), 1), "This is a typical object's span.")
    if points.unique_categories:
        choices["keypoints.unique_categories"] = Choice(points.unique_categories, "No image has two of these.")
    if setup.head == "unet":
        choices["model.head.width"] = Choice(_GROUPED_UNET_WIDTH, "The head predicts offsets as well as heatmaps.")
    return choices


def choose_settings(draft: Draft, setup: TrainingSetup) -> None:
    dataset, names = setup.dataset, setup.dataset.schema.keypoints
    assert names is not None
    if setup.requested.get("model.loss.dice"):
        raise InputError("model.loss.dice does not apply to keypoints", "Leave it out.")
    points = KeypointStatistics.measure(dataset, setup.data)
    sigma, size = _choose_sigma(points), dataset.splits["train"][0].rescaled_size
    # The radius ignores a user's sigma, so that runs with different sigmas are scored alike.
    radius = round(4 * sigma.value * max(size) / max(setup.data.working_size(size)), 1)
    faster_classifier = ({"match": "head.classifier", "lr": 10.0},)
    choices = {
        "keypoints.sigma": sigma,
        "keypoints.match_radius": Choice(radius, "This is about the width of a peak, in source pixels."),
        "augment.flip": _choose_flip(names, points),
        "augment.class_centred": Choice(0.75, "Points are sparse, so most crops are centred on one."),
        "augment.rotate": Choice(0.5, "A rotation does not change which point is which."),
        "augment.degrees": _choose_rotation_range(points),
        "train.rules": Choice(faster_classifier, "The last layer needs large weights to produce a peak."),
        "train.betas": Choice((0.9, 0.99), "The gradients shrink quickly, so Adam should forget old ones sooner."),
    }
    if "bias" in setup.model.head:
        choices["model.head.bias"] = Choice(INITIAL_LOGIT, "Heatmaps start near zero, as nearly all targets are.")
    if setup.family == "conv":
        choices["train.optimizer"] = Choice("adamw", "For heatmaps, Muon's slower steps learn no more.")
        choices["train.lr"] = Choice(2e-3, "Locating points differs much from pretraining, so the rate is high.")
    choices |= _choose_grouping(draft, setup, points, names)
    paint = partial(_paint_classes, len(dataset.schema.classes))
    draft.choose(Level.TASK, disable_confusing_transforms(choices, setup, paint, names.mirrored_channels()))
    draft.choose(Level.SPECIAL_CASE, _choose_for_small_objects(setup, points))


RULES = TaskRules(choose_scale, choose_model, "unet-plain", choose_settings)
