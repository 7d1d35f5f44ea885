"""Reading a config of maskrcnn-benchmark, or of GAN Mask R-CNN which builds on it, as a training recipe.

A missing key gets maskrcnn-benchmark's default, unless its value is derived from the data.
"""

import ast
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, get_origin

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anysize.errors import InputError
from anysize.interop.section import ConfigSection
from anysize.models.registry import parse_model_name
from anysize.models.weights import abbreviate
from anysize.plan.files import read_yaml
from anysize.plan.keys import flatten_keys
from anysize.plan.request import Recipe
from anysize.settings import Share

_SECTIONS = {"MODEL", "INPUT", "DATASETS", "DATALOADER", "SOLVER"}
_DERIVED_KEYS = (
    *("USE_FPN", "POOLER_SCALES", "SHARE_BOX_FEATURE_EXTRACTOR", "SIZE_DIVISIBILITY", "NUM_WORKERS"),
    *("ASPECT_RATIO_GROUPING", "TEST.IMS_PER_BATCH", "PATHS_CATALOG"),
)
"""The suffixes of keys that are ignored without a note, because the network or the machine determines them."""
_UNSUPPORTED_MODELS = {
    "MODEL.RETINANET_ON": "RetinaNet",
    "MODEL.RPN_ONLY": "an RPN-only model",
    "MODEL.KEYPOINT_ON": "keypoints",
}
_BOX, _MASK = "MODEL.ROI_BOX_HEAD", "MODEL.ROI_MASK_HEAD"
_SUPPORTED_MODULES = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    f"{_BOX}.FEATURE_EXTRACTOR": "FPN2MLPFeatureExtractor",
    f"{_BOX}.PREDICTOR": "FPNPredictor",
    f"{_MASK}.FEATURE_EXTRACTOR": "MaskRCNNFPNFeatureExtractor",
    f"{_MASK}.PREDICTOR": "MaskRCNNC4Predictor",
}
_MAX_LITERAL_LENGTH = 10_000
_MICRO_BATCH = 2


class _YacsConfig(ConfigSection):
    """A whole config with dotted keys. YAML has no tuples, so they are written as Python literals in strings."""

    def _decode(self, value: Any, annotation: Any) -> Any:
        if annotation is not str and isinstance(value, str) and len(value) <= _MAX_LITERAL_LENGTH:
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                value = ast.literal_eval(value.strip())
        if get_origin(annotation) is tuple and not isinstance(value, tuple | list):
            return (value,)
        return value


def is_maskrcnn_config(path: Path) -> bool:
    """Return whether a YAML file has maskrcnn-benchmark's upper-case sections. A plan's sections are lower-case."""
    return not _SECTIONS.isdisjoint(read_yaml(path))


def read_recipe(path: Path, data: str | None, devices: int = 1) -> Recipe:
    """Read the recipe for `anysize train CONFIG.yaml --data DIR`. The config's batch is divided among `devices`."""
    values = {key: value for key, value in flatten_keys(read_yaml(path)).items() if value != {}}
    config = _YacsConfig(values, path, "docs/how-to/importing.md")
    if config.get("_BASE_", str) or config.get("MODEL.WEIGHTS", str):
        remedy = "Train on the data without it: anysize train DATA --model maskrcnn-resnet50."
        raise InputError("is a Detectron2 config, and only maskrcnn-benchmark configs can be read", remedy, path)
    names = [name for split in ("TRAIN", "TEST") for name in config.get(f"DATASETS.{split}", tuple[str, ...], ())]
    if data is None:
        raise InputError("does not say where its data is", "Add --data FOLDER.", path)
    if names:
        config.note(f"DATASETS names catalogue entries ({', '.join(names)}). The splits of --data are used instead.")
    if folder := config.get("OUTPUT_DIR", str):
        config.note(f"OUTPUT_DIR: {folder} is not used; --out names the run's folder.")
    model = _read_model(config)
    resize, augment = _read_input(config)
    model["head"]["limits_side"] = resize["long_side"]
    settings = {
        "task": "instance",
        "data": {"path": data, "resize": resize},
        "model": model,
        "augment": augment,
        "train": _read_solver(config) | _read_batch(config, devices),
        "inference": {"whole": True},
    }
    class_count = config.get(f"{_BOX}.NUM_CLASSES", PositiveInt, 1) - 1  # The config counts the background.
    if unread := [key for key in config.unread_keys() if not key.endswith(_DERIVED_KEYS)]:
        config.note(f"These keys are ignored: {abbreviate(unread, limit=30)}.")
    weight_notes: tuple[str, ...] = ()
    if weight_file := config.get("MODEL.WEIGHT", str, "").strip():
        weight_notes = (
            f"MODEL.WEIGHT: {weight_file} is not read. The pretrained weights come from {model['pretrained']}, "
            "unless --set model.pretrained=FILE or --from MODEL names other weights.",
        )
    return Recipe(settings, tuple(config.notes), class_count=class_count or None, weight_notes=weight_notes)


def _read_model(config: ConfigSection) -> dict[str, Any]:
    for key, what in _UNSUPPORTED_MODELS.items():
        if config.get(key, bool):
            remedy = f"Remove {key} for Mask R-CNN, or train on the data without a config."
            raise InputError(f"{key} asks for {what}, which is not supported", remedy, config.path)
    for key, supported in _SUPPORTED_MODULES.items():
        if (requested := config.get(key, str, supported)) != supported:
            config.note(f"{key}: {requested} is not supported, so {supported} is used.")
    if not config.get("MODEL.MASK_ON", bool):
        config.note("MODEL.MASK_ON is not true, but masks are always trained.")
    model = _read_backbone(config)
    model["head"] = {"kind": "maskrcnn", **_read_rpn(config), **_read_box_head(config), **_read_mask_head(config)}
    return model


def _read_backbone(config: ConfigSection) -> dict[str, Any]:
    body = config.get("MODEL.BACKBONE.CONV_BODY", str, "R-50-C4").strip()
    if not (parts := re.fullmatch(r"R-(18|34|50|101|152)-(FPN|C4|C5)", body, re.IGNORECASE)):
        remedy = "Write R-50-FPN or R-101-FPN there. For any other backbone, also give --model maskrcnn-BACKBONE."
        raise InputError(f"MODEL.BACKBONE.CONV_BODY: {body} is not supported", remedy, config.path)
    if parts[2].upper() != "FPN":
        config.note(f"{body} is built as R-{parts[1]}-FPN, because Mask R-CNN always has a feature pyramid here.")
    groups = config.get("MODEL.RESNETS.NUM_GROUPS", PositiveInt, 1)
    if groups > 1:
        name = f"timm/resnext{parts[1]}_{groups}x{config.get('MODEL.RESNETS.WIDTH_PER_GROUP', PositiveInt, 64)}d"
    else:
        name = f"resnet{parts[1]}"
    model = parse_model_name(f"maskrcnn-{name}").model_dump(include={"name", "backbone", "pretrained"})
    if groups == 1 and (frozen := config.get("MODEL.BACKBONE.FREEZE_CONV_BODY_AT", int)) is not None:
        model["backbone"]["frozen_stages"] = max(frozen, 0) - 1  # The config counts the stem as a stage.
    if not config.get("MODEL.WEIGHT", str, "").strip():
        model["pretrained"] = None
    return model


def _read_rpn(config: ConfigSection) -> dict[str, Any]:
    strides = config.get("MODEL.RPN.ANCHOR_STRIDE", tuple[PositiveInt, ...], ())
    levels = config.get(
        "MODEL.RPN.ANCHOR_SIZES", tuple[PositiveFloat | tuple[PositiveFloat, ...], ...], (32, 64, 128, 256, 512)
    )
    levels = [sizes if isinstance(sizes, tuple) else (sizes,) for sizes in levels]
    head = {
        "anchor_sizes": [size for sizes in levels for size in sizes],
        "anchor_ratios": config.get("MODEL.RPN.ASPECT_RATIOS", tuple[PositiveFloat, ...], (0.5, 1, 2)),
        "train_proposals": config.get("MODEL.RPN.POST_NMS_TOP_N_TRAIN", PositiveInt, 2000),
        "proposals": config.get("MODEL.RPN.FPN_POST_NMS_TOP_N_TEST", PositiveInt, 2000),
    }
    if len(strides) == len(levels):
        head["anchor_strides"] = [stride for stride, sizes in zip(strides, levels, strict=True) for _ in sizes]
    elif strides:
        config.note(
            f"MODEL.RPN.ANCHOR_STRIDE has {len(strides)} entries for {len(levels)} anchor sizes, "
            "so each size is assigned to the pyramid level that matches it."
        )
    return head


def _read_box_head(config: ConfigSection) -> dict[str, Any]:
    rois_per_image = config.get("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", PositiveInt, 512)
    positive_fraction = config.get("MODEL.ROI_HEADS.POSITIVE_FRACTION", Annotated[float, Field(gt=0, le=1)], 0.25)
    legacy_width = config.get("MODEL.BACKBONE.OUT_CHANNELS", PositiveInt, 256)
    # A ratio of 0 means adaptive sampling, which is replaced by 2.
    sampling_ratios = {config.get(f"{branch}.POOLER_SAMPLING_RATIO", NonNegativeInt) or 2 for branch in (_BOX, _MASK)}
    if len(sampling_ratios) > 1:
        config.note(f"The two POOLER_SAMPLING_RATIOs differ: both heads use {max(sampling_ratios)}.")
    head = {
        "width": config.get("MODEL.RESNETS.BACKBONE_OUT_CHANNELS", PositiveInt, legacy_width),
        "samples": max(sampling_ratios),
        "per_class": not config.get("MODEL.CLS_AGNOSTIC_BBOX_REG", bool),
        "box_size": config.get(f"{_BOX}.POOLER_RESOLUTION", PositiveInt, 7),
        "box_width": config.get(f"{_BOX}.MLP_HEAD_DIM", PositiveInt, 1024),
        "regions": rois_per_image,
        "object_share": positive_fraction,
        "mask_regions": math.ceil(rois_per_image * positive_fraction),
        "min_score": config.get("MODEL.ROI_HEADS.SCORE_THRESH", Share, 0.05),
        "duplicate_iou": config.get("MODEL.ROI_HEADS.NMS", Share, 0.5),
    }
    if max_objects := config.get("MODEL.ROI_HEADS.DETECTIONS_PER_IMG", NonNegativeInt):
        head["max_objects"] = max_objects
    return head


def _read_mask_head(config: ConfigSection) -> dict[str, Any]:
    pooler = config.get(f"{_MASK}.POOLER_RESOLUTION", PositiveInt)
    resolution = config.get(f"{_MASK}.RESOLUTION", PositiveInt)
    # The mask head upsamples the pooled features by 2, so the mask size must be even.
    size = 2 * (pooler or 14) if resolution is None else resolution + resolution % 2
    if resolution not in (None, size) or pooler not in (None, size // 2):
        config.note(
            f"{_MASK} has RESOLUTION {resolution} and POOLER_RESOLUTION {pooler or 'unset'}, but the first must be "
            f"twice the second. So masks are {size}x{size}, pooled at {size // 2}x{size // 2}. "
            "model.head.mask_size sets both."
        )
    layers = config.get(f"{_MASK}.CONV_LAYERS", tuple[PositiveInt, ...]) or (256,) * 4
    if len(set(layers)) > 1:
        config.note(f"{_MASK}.CONV_LAYERS differ in width: all get {max(layers)} channels.")
    return {"mask_size": size, "mask_width": max(layers), "mask_convs": len(layers)}


def _read_input(config: ConfigSection) -> tuple[dict[str, int], dict[str, Any]]:
    """Return the resize rule for prediction, and the plan's `augment` section."""
    short_sides = config.get("INPUT.MIN_SIZE_TRAIN", tuple[PositiveInt, ...]) or (800,)
    long_side = config.get("INPUT.MAX_SIZE_TRAIN", PositiveInt, 1333)
    # maskrcnn-benchmark tests at 800 by default, even after training at another size, which reduces accuracy.
    resize = {
        "short_side": config.get("INPUT.MIN_SIZE_TEST", PositiveInt, max(short_sides)),
        "long_side": config.get("INPUT.MAX_SIZE_TEST", PositiveInt, long_side),
    }
    if not min(short_sides) <= resize["short_side"] <= max(short_sides):
        config.note(
            f"INPUT.MIN_SIZE_TEST is {resize['short_side']}, outside the range of training sizes. "
            f"To predict at the training size: --set data.resize.short_side={max(short_sides)}."
        )
    return resize, {
        "resize": {"short_side": max(short_sides), "long_side": long_side},
        "short_sides": list(short_sides) if len(short_sides) > 1 else [],
        "flip": config.get("INPUT.HORIZONTAL_FLIP_PROB_TRAIN", Share, 0.5),
        "vertical_flip": config.get("INPUT.VERTICAL_FLIP_PROB_TRAIN", Share, 0.0),
    }


def _read_solver(config: ConfigSection) -> dict[str, Any]:
    steps = config.get("SOLVER.MAX_ITER", PositiveInt, 40000)
    milestones = config.get("SOLVER.STEPS", tuple[NonNegativeInt, ...], (30000,))
    train = {
        "steps": steps,
        "optimizer": "sgd",
        "lr": config.get("SOLVER.BASE_LR", PositiveFloat, 0.001),
        "momentum": config.get("SOLVER.MOMENTUM", Share, 0.9),
        "weight_decay": config.get("SOLVER.WEIGHT_DECAY", NonNegativeFloat, 0.0005),
        "decay_biases": config.get("SOLVER.WEIGHT_DECAY_BIAS", NonNegativeFloat, 0) > 0,
        "rules": [{"match": "bias", "lr": config.get("SOLVER.BIAS_LR_FACTOR", NonNegativeFloat, 2.0)}],
        "schedule": "step",
        "milestones": [milestone / steps for milestone in milestones if milestone < steps],
        "gamma": config.get("SOLVER.GAMMA", Share, 0.1),
        "warmup": min(config.get("SOLVER.WARMUP_ITERS", NonNegativeInt, 500) / steps, 1.0),
        "warmup_start": config.get("SOLVER.WARMUP_FACTOR", Share, 1 / 3),
        "validate_every": config.get("SOLVER.TEST_PERIOD", NonNegativeInt) or None,
        "checkpoint_every": config.get("SOLVER.CHECKPOINT_PERIOD", NonNegativeInt) or None,
    }
    if config.get("DTYPE", str) == "float16":
        train["precision"] = "fp16"
    return train


def _read_batch(config: ConfigSection, devices: int) -> dict[str, int]:
    """Divide the total batch among the devices. Each device accumulates gradients over one or two images at a time."""
    total = config.get("SOLVER.IMS_PER_BATCH", PositiveInt, 16)
    per_device = math.ceil(total / devices)
    if per_device * devices != total:
        config.note(f"SOLVER.IMS_PER_BATCH is raised from {total} to {per_device * devices} for {devices} processes.")
    batch = _MICRO_BATCH if per_device % _MICRO_BATCH == 0 else 1
    return {"batch": batch, "accumulate": per_device // batch}
