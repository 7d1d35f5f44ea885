"""Rules for instance masks, which follow from the sizes and the numbers of the labelled objects."""

import math
from functools import partial

import numpy as np

from anysize.data.augment import AugmentSettings
from anysize.data.dataset import Dataset
from anysize.formats.masks.names import split_words
from anysize.formats.settings import DataSettings
from anysize.geometry import Size, Transform, round_up
from anysize.methods.settings import InstanceSettings
from anysize.models.registry import HEADS
from anysize.plan.rules import flows
from anysize.plan.rules.base import Choice, Choices, ComputeBudget, Draft, Level, TaskRules, TrainingSetup
from anysize.plan.rules.general import (
    CLIP_SPIKES,
    SHORT_RUN_BETAS,
    SLOWER_BACKBONE,
    UNMEASURED,
    find_foundation_obstacle,
)
from anysize.plan.rules.instance_size import CROP_MARGIN, choose_scale, choose_size_for_model
from anysize.plan.rules.object_statistics import NETWORK_STRIDE, ObjectStatistics
from anysize.plan.rules.semantic import choose_horizontal_flip
from anysize.plan.rules.symmetry import disable_confusing_transforms
from anysize.structures.labels import IGNORE, Labels
from anysize.structures.objects import find_covered

_MIN_CPU_CROP = 256
_CLOSE_UP_SHARE = 1 / 3
"""In everyday photographs, a typical object is longer than this share of the image's short side."""
_THREE_STAGE_RECEPTIVE_FIELD = 211
"""The receptive field of ResNet-18's third stage, in pixels."""
_ORIENTATION_WORDS = {"up", "down", "upper", "lower", "top", "bottom", "horizontal", "vertical"}
_CPU_MASKRCNN = {"width": 64, "box_width": 256, "mask_width": 64}
_CPU_MASK2FORMER = {
    "width": 64,
    "groups": 16,
    "encoder_layers": 2,
    "encoder_heads": 4,
    "encoder_ffn": 256,
    "decoder_layers": 3,
    "decoder_heads": 4,
    "decoder_ffn": 256,
}
_NARROW_HEAD = "A narrow head allows more steps in this budget."
_SMALL_BATCH = Choice(2, "In this budget, many small steps learn the fastest.")
_CLIP_OUTLIERS = "Clipping limits the gradient of an outlier RoI."


def choose_model(draft: Draft, dataset: Dataset, scale: float, budget: ComputeBudget, allow_large: bool) -> Choice:
    has_options = any(
        draft.get_level(key) >= Level.CONFIG for key in ("model.head", "train.adversarial", "model.backbone")
    )
    objects = ObjectStatistics.measure(dataset, DataSettings())
    if not has_options and (choice := flows.choose_model(dataset, objects, budget)):
        return choice
    if allow_large and budget.is_large:
        return Choice("maskrcnn-convnext-t", f"This budget can train a stronger backbone than a ResNet. {UNMEASURED}")
    if allow_large and budget.is_medium_or_large:
        return Choice("maskrcnn-resnet50", f"There is time to train Mask R-CNN's published backbone. {UNMEASURED}")
    if allow_large and dataset.survey.input.channels == 3 and not find_foundation_obstacle(dataset, scale):
        are_close_up = objects.long_side(50) >= _CLOSE_UP_SHARE * np.median(objects.image_sizes.min(axis=1))
        if are_close_up or objects.long_side(95) * scale > _THREE_STAGE_RECEPTIVE_FIELD:
            reason = "The objects are large, so they need large crops, which train quickly only with a frozen backbone."
            return Choice("maskrcnn-dinov2-s-detail", reason)
    return Choice("maskrcnn-resnet18", "Mask R-CNN learns from few images in few steps, with any number of objects.")


def choose_settings(draft: Draft, setup: TrainingSetup) -> None:
    objects = ObjectStatistics.measure(setup.dataset, setup.data)
    paint = partial(_paint_classes, len(setup.dataset.schema.classes))
    flips = disable_confusing_transforms(_choose_flips(draft, setup.dataset, objects), setup, paint)
    draft.choose(Level.TASK, flips)
    if not HEADS[setup.head].detects_objects:
        flows.choose_settings(draft, setup, objects)
        return
    draft.choose(Level.TASK, {"augment.crop": _choose_crop(objects, setup)})
    crop = draft.augment.crop
    per_crop = float(np.median(objects.count_in_area(math.prod(objects.limit_to_images(crop)))))
    if per_crop < 1:
        reason = "A random crop would often contain no object."
        draft.choose(Level.TASK, {"augment.class_centred": Choice(0.6, reason)})
    draft.choose(Level.TASK, choose_duplicate_cover(setup.dataset))

    if setup.head == "mask2former":
        draft.choose(Level.TASK, _choose_for_mask2former(objects, setup, crop))
    if setup.head == "maskrcnn":
        draft.choose(Level.TASK, _choose_anchors(objects, setup, draft.augment))
        draft.choose(Level.TASK, _choose_detection_limits(objects, setup))
        if not setup.budget.has_large_steps:
            _choose_roi_counts(draft, setup, per_crop)
        draft.choose(Level.TASK, _choose_maskrcnn_training(setup))
        if not setup.requests_tiling:
            draft.choose(Level.TASK, _choose_tiles(objects, setup, crop))
        if setup.is_short_run and setup.is_pretrained and setup.has_resnet and "train.optimizer" not in setup.requested:
            draft.choose(Level.SPECIAL_CASE, _choose_for_short_run(objects, per_crop))


def _has_oriented_name(name: str) -> bool:
    return name in ("6", "9") or not _ORIENTATION_WORDS.isdisjoint(split_words(name))


def _choose_flips(draft: Draft, dataset: Dataset, objects: ObjectStatistics) -> Choices:
    """Flip and rotate freely, unless the name or the shape of a class suggests that it has a fixed orientation."""
    flip = choose_horizontal_flip(dataset)
    by_class = [objects.log_aspects[objects.classes == label] for label in np.unique(objects.classes)]
    mean_aspects = [abs(aspects.mean()) for aspects in by_class if len(aspects) >= 10]
    is_square_on_average = bool(mean_aspects) and max(mean_aspects) <= 0.25
    can_mirror = flip.value > 0 and draft.augment.flip > 0
    if not can_mirror or not is_square_on_average or any(map(_has_oriented_name, dataset.schema.names)):
        return {"augment.flip": flip}
    probability = Choice(0.5, "No class is mostly tall or mostly wide, so objects seem to have no fixed orientation.")
    return {
        "augment.flip": flip,
        "augment.vertical_flip": probability,
        "augment.transpose": probability,
        "augment.rotate": probability,
        "augment.degrees": Choice((-45.0, 45.0), "Together with the flips, this range gives every angle."),
    }


def _paint_classes(background: int, labels: Labels, transform: Transform) -> np.ndarray:
    objects = labels.objects
    assert objects is not None
    window = transform.source_window()
    classes = np.full(window.size, background, np.int16)
    for index in objects.find_overlapping(window).tolist():
        mask = objects.patch(index)
        overlap = mask.window.intersect(window)
        label = IGNORE if objects.crowd[index] else objects.classes[index]
        classes[overlap.relative_to(window).slices][mask.part(overlap)] = label
    return Labels.of_indices(classes).warp(transform.from_window(window)).class_indices()


def _choose_crop(objects: ObjectStatistics, setup: TrainingSetup) -> Choice:
    min_side, max_side = (640, 1024) if setup.budget.has_large_steps else (_MIN_CPU_CROP, 448)
    length = objects.long_side(90)
    side = min(max(CROP_MARGIN * length, min_side), max_side)
    reason = f"Nine in ten objects are under {length:.0f} working pixels long."
    if setup.data.resize.long_side and setup.requested.get("inference.whole"):
        side, reason = setup.data.resize.long_side * setup.data.scale, "The crop covers the whole resized image."
    return Choice(objects.limit_to_images((side, side)), reason)


def _choose_tiles(objects: ObjectStatistics, setup: TrainingSetup, crop: Size) -> Choices:
    length = objects.long_side(95)
    overlap = round_up(math.ceil(min(max(1.1 * length, 96), 448)), NETWORK_STRIDE)
    if setup.is_foundation:
        side, reason = max(2 * overlap, 512, *crop), "Attention would be too slow on a larger tile."
    else:
        side, reason = (
            max(3 * overlap, 1024 if setup.budget.has_large_steps else 768, *crop),
            "Large tiles cut fewer objects.",
        )
    choices = {"inference.tile": Choice((side, side), reason)}
    if setup.requested.get("inference.overlap") is None:  # A stride would take precedence over the user's overlap.
        reason = f"Tiles overlap by {overlap} pixels, so most objects fit inside one tile."
        choices["inference.stride"] = Choice((side - overlap, side - overlap), reason)
    return choices


def choose_duplicate_cover(dataset: Dataset) -> Choices:
    """Disable duplicate suppression by coverage if same-class labels often overlap."""
    records, is_covered = dataset.splits["train"], []
    for record in records[:: max(len(records) // 30, 1)]:
        objects = dataset.annotations(record)
        rows = np.flatnonzero(~objects.crowd)
        # The 100 topmost objects are a bounded sample that keeps neighbours together.
        top_to_bottom = rows[np.argsort(objects.windows[rows, 0])]
        topmost = objects[top_to_bottom[:100]]
        largest_first = topmost[np.argsort(-topmost.pixel_counts())]
        is_covered.append(find_covered(largest_first, InstanceSettings().duplicate_cover))
    share = np.concatenate(is_covered).sum() / max(sum(map(len, is_covered)), 1)
    reason = f"{share:.0%} of the labelled objects mostly overlap another of their class, so predictions may too."
    return {"instance.duplicate_cover": Choice(1.0, reason)} if share > 0.02 else {}


def _choose_anchors(objects: ObjectStatistics, setup: TrainingSetup, augment: AugmentSettings) -> Choices:
    """Fit the anchors to the boxes as they are after augmentation, which may swap their heights and widths."""
    aspects = objects.log_aspects
    if augment.transpose > 0 or (augment.rotate > 0 and max(map(abs, augment.degrees)) > 45):
        aspects = np.concatenate([aspects, -aspects])
    widest, tallest = np.percentile(aspects, [5, 95]).round().clip(-3, 3)
    ratios = tuple(2.0**power for power in range(int(widest), int(tallest) + 1))
    choices = {"model.head.anchor_ratios": Choice(ratios, "Nine in ten boxes have about these height-to-width ratios.")}
    if "model.head.anchor_strides" not in setup.requested:
        low, high = np.percentile(np.sqrt(objects.box_sizes.prod(axis=1)), [2, 99]).clip(8)
        count = round(math.log2(high / low) / 0.8) + 1  # one size for every 0.8 octaves
        sizes = np.geomspace(low, high, count) if high > 1.4 * low else [(low + high) / 2]
        reason = f"The objects measure {low:.0f} to {high:.0f} working pixels."
        choices["model.head.anchor_sizes"] = Choice(tuple(float(round(size)) for size in sizes), reason)
    return choices


def _choose_detection_limits(objects: ObjectStatistics, setup: TrainingSetup) -> Choices:
    """Choose how many proposals and detections Mask R-CNN keeps for each square of `limits_side` pixels."""
    # The square is no larger than a typical image, so the limit per pixel does not drop when images are stitched.
    typical_side = round(math.sqrt(np.median(objects.image_sizes.prod(axis=1))))
    side = int(setup.requested.get("model.head.limits_side", min(max(typical_side, 256), 512)))
    # The density of an image that is smaller than the square is extrapolated to at most four times its area.
    count = math.ceil(np.minimum(objects.count_in_area(side**2), 4 * objects.counts).max())
    reason = f"The densest image has {count} objects in {side}x{side} working pixels."
    return {
        "model.head.limits_side": Choice(side, "max_objects and proposals apply per square of this side."),
        "model.head.max_objects": Choice(max(100, 2 * count), reason),
        "model.head.proposals": Choice(max(1000 if setup.budget.has_large_steps else 200, 3 * count), reason),
    }


def _choose_roi_counts(draft: Draft, setup: TrainingSetup, objects_per_crop: float) -> None:
    """Choose how many RoIs Mask R-CNN samples from each training crop in a small step."""
    reason = f"A crop has about {objects_per_crop:.0f} objects, and few RoIs allow more steps in this budget."
    draft.choose(Level.TASK, {"model.head.regions": Choice(64 if objects_per_crop < 12 else 128, reason)})
    rois = draft.apply_to_model(setup.model).head["regions"]
    options = {"train_proposals": 2 * rois, "object_share": 0.5, "mask_regions": max(rois // 5, 1)}
    reason = f"This suits {rois} RoIs per crop."
    draft.choose(Level.TASK, {f"model.head.{name}": Choice(value, reason) for name, value in options.items()})


def _choose_maskrcnn_training(setup: TrainingSetup) -> Choices:
    choices = {"train.clip": Choice(5.0, _CLIP_OUTLIERS)}
    # This weight suits the default optimiser. With SGD, it would also enlarge the updates.
    if "train.optimizer" not in setup.requested:
        choices["model.head.mask_weight"] = Choice(4.0, "Otherwise the box loss would dominate the shared layers.")
    if not setup.budget.has_large_steps:
        choices |= {f"model.head.{name}": Choice(size, _NARROW_HEAD) for name, size in _CPU_MASKRCNN.items()}
        choices["train.batch"] = _SMALL_BATCH
    if setup.is_pretrained and setup.family == "conv":
        choices["train.lr"] = Choice(2e-3, "The head is new and normalised throughout, so it tolerates a high rate.")
        choices["train.backbone_lr"] = Choice(0.2, SLOWER_BACKBONE)
    if setup.is_pretrained and setup.has_resnet:
        choices["model.backbone.norm_eval"] = Choice(True, "The BatchNorm statistics of a small batch are noisy.")
        # The weights of extra channels start as copies of the first three, so the first stage must be trained for them.
        if setup.dataset.survey.input.channels <= 3:
            choices["model.backbone.frozen_stages"] = Choice(1, "The first stage is slow to train and changes little.")
    return choices


def _choose_for_short_run(objects: ObjectStatistics, objects_per_crop: float) -> Choices:
    """Return the defaults for a short CPU run of Mask R-CNN with a pretrained ResNet."""
    choices = {
        "model.head.mask_weight": Choice(12.0, "Boxes are learnt quickly, so a short run concentrates on the masks."),
        "train.clip": Choice(10.0, _CLIP_OUTLIERS),
        "train.betas": SHORT_RUN_BETAS,
        "train.settle_norms": Choice(
            0.7, "BatchNorm statistics are frozen after 70% of training, because small batches make them noisy."
        ),
    }
    if (length := objects.long_side(95)) <= _THREE_STAGE_RECEPTIVE_FIELD:
        reason = f"Three stages cover objects of {length:.0f} pixels, and the fourth takes a third of the step time."
        choices["model.backbone.out_indices"] = Choice((0, 1, 2), reason)
    if 1 <= objects_per_crop < 4:
        choices["augment.class_centred"] = Choice(0.5, "A random crop contains few objects.")
    return choices


def _choose_for_mask2former(objects: ObjectStatistics, setup: TrainingSetup, crop: Size) -> Choices:
    # Objects that are partly inside a crop need a query too, so the crop is enlarged by the length of one object.
    enlarged = np.minimum(np.add(crop, objects.long_side(50)), objects.image_sizes)
    count = math.ceil((objects.counts * (enlarged / objects.image_sizes).prod(axis=1)).max())
    queries = max(round_up(math.ceil(1.5 * count), 8), 100 if setup.budget.has_large_steps else 24)
    reason = f"Each query finds one object, and a crop has up to about {count}."
    choices = {"model.head.queries": Choice(queries, reason)}
    narrow = {f"model.head.{name}": Choice(size, _NARROW_HEAD) for name, size in _CPU_MASK2FORMER.items()}
    if not setup.budget.has_large_steps and narrow.keys().isdisjoint(setup.requested):
        choices |= narrow | {"train.clip": CLIP_SPIKES, "train.batch": _SMALL_BATCH}
        choices["train.lr"] = Choice(2e-3, "A narrow head tolerates a high rate.")
        if setup.is_pretrained:
            choices["train.backbone_lr"] = Choice(0.05, SLOWER_BACKBONE)
    return choices


RULES = TaskRules(choose_scale, choose_model, "maskrcnn-plain", choose_settings, choose_size_for_model)
