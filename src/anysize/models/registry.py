"""Every backbone, neck and head that a plan can name, with its traits, and the names that `--model` takes.

To add a part, write its class and add one entry here. This module does not import torch: an entry gives its class as
`module:Class`, which is imported when the part is first built.
"""

from dataclasses import dataclass, replace
from typing import Literal

from anysize.errors import InputError, suggest
from anysize.models.settings import ModelSettings, PartSettings

Family = Literal["conv", "swin", "convnext", "vit"]
"""Backbones of one family train well with the same optimiser settings."""


@dataclass(frozen=True)
class PartEntry:
    """One value of `kind` in the model section of a plan."""

    class_path: str
    """The class as `module:Class`, relative to `anysize.models`."""


@dataclass(frozen=True)
class BackboneEntry(PartEntry):
    family: Family = "conv"
    tile_overlap: int | None = None
    """The overlap in pixels at which tiled and whole-image results match. None if the receptive field is global."""
    stem_options: PartSettings | None = None
    """The options that make it also return its stem's map, if it can."""
    dilation_options: PartSettings | None = None
    """The options that keep its last stages at stride 8, if it can be dilated."""
    has_output_norms: bool = False
    """Whether each output has a norm layer, which would never learn if no head read that output."""


@dataclass(frozen=True)
class HeadEntry(PartEntry):
    description: str
    tasks: tuple[str, ...]
    default_backbone: str | None
    """The preset that `--model HEAD` uses, or None if `--model` cannot name this head."""
    is_local: bool = False
    """Whether it has no global pooling or attention, so that the tile size does not change its result."""
    detects_objects: bool = False
    """Whether it returns objects itself. For instances, the other heads predict flows."""
    uses_queries: bool = False
    """Whether it is a transformer decoder that predicts a mask for each of a fixed number of queries."""
    scales_with_backbone: bool = False
    """Whether its `width` is the preset's `head_width`."""
    has_auxiliary: bool = False
    """Whether it trains together with an FCN head on the second coarsest map."""
    reads_one_map: bool = False
    """Whether it uses only the feature map selected by its `level`, which must therefore not be too coarse."""
    reads_fine_map: bool = False
    """Whether it then adds detail from the map at stride 4."""
    reads_stem: bool = False
    """Whether it uses a map at stride 2, if the backbone has one."""
    dilations: tuple[int, ...] | None = None
    """Its `dilations` on a backbone that is dilated to stride 8."""


BACKBONES = {
    "plain": BackboneEntry("backbones.simple:PlainEncoder", tile_overlap=128),
    "dilated": BackboneEntry("backbones.simple:DilatedNetwork", tile_overlap=128),
    "unet": BackboneEntry("backbones.simple:UNet", tile_overlap=128),
    "resnet": BackboneEntry(
        "backbones.resnet:ResNet",
        tile_overlap=256,
        stem_options={"stem_output": True},
        dilation_options={"strides": (1, 2, 1, 1), "dilations": (1, 1, 2, 4), "contract_dilation": True},
    ),
    "convnext": BackboneEntry("backbones.convnext:ConvNeXt", "convnext", has_output_norms=True),
    "swin": BackboneEntry("backbones.swin:Swin", "swin", has_output_norms=True),
    "vit": BackboneEntry("backbones.vit:ViT", "vit"),
    "timm": BackboneEntry("backbones.timm_features:TimmBackbone"),
    "own": BackboneEntry("custom:CustomBackbone"),
}

NECKS = {
    "detail": PartEntry("necks:DetailNeck"),
    "multilevel": PartEntry("necks:MultiLevelNeck"),
    "pyramid": PartEntry("necks:PyramidNeck"),
}

HEADS = {
    "unet": HeadEntry(
        "heads.light:UNetHead",
        "decodes to full resolution; for thin structures",
        tasks=("semantic", "instance", "keypoints"),
        default_backbone="resnet18",
        is_local=True,
        reads_stem=True,
    ),
    "fpn": HeadEntry(
        "heads.light:FPNHead",
        "a light feature pyramid at stride 4",
        tasks=("semantic", "instance", "keypoints"),
        default_backbone="resnet18",
        is_local=True,
    ),
    "linear": HeadEntry(
        "heads.light:LinearHead",
        "a linear classifier on the finest map; best for runs of a few minutes",
        tasks=("semantic", "instance", "keypoints"),
        default_backbone="dinov2-s-detail",
        is_local=True,
    ),
    "upernet": HeadEntry(
        "heads.context:UPerNetHead",
        "a wide feature pyramid with pooled context",
        tasks=("semantic",),
        default_backbone="swin-t",
        scales_with_backbone=True,
        has_auxiliary=True,
    ),
    "fcn": HeadEntry(
        "heads.context:FCNHead",
        "a few convolutions on one map",
        tasks=("semantic",),
        default_backbone="resnet50",
        is_local=True,
        scales_with_backbone=True,
        reads_one_map=True,
    ),
    "psp": HeadEntry(
        "heads.context:PSPHead",
        "PSPNet's pyramid pooling",
        tasks=("semantic",),
        default_backbone="resnet50",
        scales_with_backbone=True,
        has_auxiliary=True,
        reads_one_map=True,
    ),
    "deeplabv3": HeadEntry(
        "heads.context:DeepLabV3Head",
        "parallel dilated convolutions (ASPP)",
        tasks=("semantic",),
        default_backbone="resnet50",
        scales_with_backbone=True,
        has_auxiliary=True,
        reads_one_map=True,
        dilations=(1, 12, 24, 36),
    ),
    "deeplabv3plus": HeadEntry(
        "heads.context:DeepLabV3PlusHead",
        "DeepLabV3 with finer edges",
        tasks=("semantic",),
        default_backbone="resnet50",
        scales_with_backbone=True,
        has_auxiliary=True,
        reads_one_map=True,
        reads_fine_map=True,
        dilations=(1, 12, 24, 36),
    ),
    "maskrcnn": HeadEntry(
        "heads.maskrcnn.head:MaskRCNNHead",
        "Mask R-CNN: a box and a mask for each object",
        tasks=("instance",),
        detects_objects=True,
        default_backbone="resnet18",
    ),
    "mask2former": HeadEntry(
        "heads.mask2former.head:Mask2FormerHead",
        "predicts whole masks from queries; slow without a GPU",
        tasks=("semantic", "instance"),
        default_backbone="swin-t",
        detects_objects=True,
        uses_queries=True,
    ),
    "own": HeadEntry(
        "custom:CustomHead",
        "returns the logits of a user's module",
        tasks=("semantic", "keypoints"),
        default_backbone=None,
    ),
}

_TIMM_PREFIXES: dict[Family, tuple[str, ...]] = {
    "swin": ("swin",),
    "convnext": ("convnext",),
    "vit": ("vit_", "deit", "beit", "eva", "flexivit"),
}


def list_heads(task: str) -> list[str]:
    """Return the kinds of head that support `task`."""
    return [kind for kind, head in HEADS.items() if task in head.tasks]


def get_family(backbone: PartSettings) -> Family:
    """Return a backbone's family. For a timm model, the prefix of its name decides."""
    if backbone["kind"] == "timm":
        for family, prefixes in _TIMM_PREFIXES.items():
            if backbone["name"].startswith(prefixes):
                return family
    return BACKBONES[backbone["kind"]].family


def uses_attention(model: ModelSettings) -> bool:
    """Return whether the backbone or the head is a transformer."""
    return get_family(model.backbone) in ("swin", "vit") or HEADS[model.head["kind"]].uses_queries


@dataclass(frozen=True)
class BackbonePreset:
    """A backbone of a given size with its pretrained weights, which `--model HEAD-BACKBONE` can name."""

    part: PartSettings
    pretrained: str | None
    description: str
    head_width: int = 512
    neck: PartSettings | None = None
    """Replaces the pyramid neck that a plain vision transformer usually gets."""
    pyramid_levels: int = 4
    """The number of maps that the pyramid neck returns."""


def _resnet(depth: int, description: str) -> BackbonePreset:
    part = {"kind": "resnet", "depth": depth}
    return BackbonePreset(part, f"timm/resnet{depth}.a1_in1k", description, 128 if depth < 50 else 512)


def _resnet_v1c(depth: int) -> BackbonePreset:
    part = {"kind": "resnet", "depth": depth, "deep_stem": True}
    description = f"ResNet-{depth} with mmsegmentation's deep stem"
    if depth < 50:
        return BackbonePreset(part, None, f"{description}; the hub has no weights for it", 128)
    return BackbonePreset(part, f"timm/resnet{depth}c.gluon_in1k", description)


def _swin(size: str, width: int, blocks: int, window: int) -> BackbonePreset:
    heads = tuple(width // 32 * 2**stage for stage in range(4))  # Each attention head has 32 channels.
    part = {"kind": "swin", "width": width, "depths": (2, 2, blocks, 2), "heads": heads, "window": window}
    tag = "ms_in1k" if window == 7 else "ms_in22k"
    weights = f"timm/swin_{size}_patch4_window{window}_{32 * window}.{tag}"
    return BackbonePreset(part | {"drop_path": 0.3}, weights, f"Swin transformer, {size}, window {window}")


def _convnext(size: str, width: int, blocks: int) -> BackbonePreset:
    part = {"kind": "convnext", "widths": tuple(width << stage for stage in range(4)), "depths": (3, 3, blocks, 3)}
    return BackbonePreset(part | {"drop_path": 0.3}, f"timm/convnext_{size}.fb_in22k", f"ConvNeXt, {size}")


def _vit(size: str, options: PartSettings, weights: str, description: str) -> BackbonePreset:
    width = {"small": 384, "base": 768, "large": 1024}[size]
    layers = {"depth": 24, "out_indices": (7, 11, 15, 23), "drop_path": 0.2} if size == "large" else {}
    part = {"kind": "vit", "width": width, "heads": width // 64, **layers, **options}
    return BackbonePreset(part, weights, description, 256 if size == "small" else width)


def _mae(size: str) -> BackbonePreset:
    options = {"relative": True, "layer_scale": 1.0}
    return _vit(size, options, f"timm/vit_{size}_patch16_224.mae", f"MAE, {size}; its weights are non-commercial")


def _beit(size: str) -> BackbonePreset:
    options = {"absolute": False, "relative": True, "qkv_bias": "qv", "layer_scale": 0.1}
    return _vit(size, options, f"timm/beit_{size}_patch16_224.in22k_ft_in22k", f"BEiT, {size}")


def _dinov2(size: str) -> BackbonePreset:
    # Its patch of 14 pixels is resampled to 16 on loading, so that the pyramid has integer strides.
    options = {"grid": (37, 37), "layer_scale": 1.0, "final_norm": "all"}
    return _vit(size, options, f"facebook/dinov2-{size}", f"DINOv2, {size}; strong with few labels")


def _dinov2_detail(size: str) -> BackbonePreset:
    preset = _dinov2(size)
    part = preset.part | {"out_indices": (11, 23) if size == "large" else (5, 11)}
    description = f"DINOv2, {size}, with a branch for outlines; trains frozen and cached on a CPU"
    return replace(preset, part=part, description=description, head_width=128, neck={"kind": "detail"})


BACKBONE_PRESETS = {
    "plain": BackbonePreset({"kind": "plain"}, None, "a small encoder that needs no download", 64),
    "dilated": BackbonePreset({"kind": "dilated"}, None, "never downsamples; for keypoints, as unet-dilated", 64),
    "resnet18": _resnet(18, "fast on a CPU"),
    **{f"resnet{depth}": _resnet(depth, f"ResNet-{depth}") for depth in (34, 50, 101, 152)},
    **{f"resnetv1c-{depth}": _resnet_v1c(depth) for depth in (18, 50, 101)},
    "convnext-t": _convnext("tiny", 96, 9),
    "convnext-s": _convnext("small", 96, 27),
    "convnext-b": _convnext("base", 128, 27),
    "convnext-l": _convnext("large", 192, 27),
    "swin-t": _swin("tiny", 96, 6, 7),
    "swin-s": _swin("small", 96, 18, 7),
    "swin-b": _swin("base", 128, 18, 12),
    "swin-l": _swin("large", 192, 18, 12),
    **{f"mae-{size[0]}": _mae(size) for size in ("base", "large")},
    **{f"beit-{size[0]}": _beit(size) for size in ("base", "large")},
    **{f"dinov2-{size[0]}": _dinov2(size) for size in ("small", "base", "large")},
    **{f"dinov2-{size[0]}-detail": _dinov2_detail(size) for size in ("small", "base", "large")},
}


def describe_models() -> dict[str, dict[str, str]]:
    """Describe the `heads` and `backbones` that can form a model name, `HEAD` or `HEAD-BACKBONE`."""
    heads = {
        kind: f"{head.description} (default backbone: {head.default_backbone})"
        for kind, head in HEADS.items()
        if head.default_backbone
    }
    backbones = {
        name: f"{preset.description}; weights: {preset.pretrained}" if preset.pretrained else preset.description
        for name, preset in BACKBONE_PRESETS.items()
    }
    return {"heads": heads, "backbones": backbones | {"timm/NAME": "any of timm's models, with its own weights"}}


def parse_model_name(name: str) -> ModelSettings:
    """Return the parts and pretrained weights of `HEAD` or `HEAD-BACKBONE`. `timm/NAME` is any backbone of timm."""
    head_kind, _, backbone_name = name.strip().partition("-")
    head_kind = head_kind.lower()
    default_backbones = {kind: head.default_backbone for kind, head in HEADS.items() if head.default_backbone}
    if head_kind not in default_backbones:
        raise InputError(f"--model {name}: there is no head '{head_kind}'", suggest(head_kind, default_backbones))
    backbone_name = backbone_name or default_backbones[head_kind]
    if backbone_name.startswith("timm/"):
        part = {"kind": "timm", "name": backbone_name.removeprefix("timm/")}
        preset = BackbonePreset(part, backbone_name, "", head_width=256, pyramid_levels=3)
    elif backbone_name.lower() in BACKBONE_PRESETS:
        preset = BACKBONE_PRESETS[backbone_name.lower()]
    else:
        remedy = f"{suggest(backbone_name, BACKBONE_PRESETS)} For any of timm's, write {head_kind}-timm/NAME."
        raise InputError(f"--model {name}: there is no backbone '{backbone_name}'", remedy)
    return _assemble_model(f"{head_kind}-{backbone_name}", head_kind, preset)


def _assemble_model(name: str, head_kind: str, preset: BackbonePreset) -> ModelSettings:
    """Choose the neck, and the options that fit the head and the backbone to each other."""
    head_entry, backbone_entry = HEADS[head_kind], BACKBONES[preset.part["kind"]]
    head: PartSettings = {"kind": head_kind}
    backbone = dict(preset.part)
    neck = {"kind": "pyramid"} if get_family(backbone) == "vit" else None
    if head_entry.scales_with_backbone:
        head["width"] = preset.head_width

    if head_entry.reads_stem and backbone_entry.stem_options:
        backbone |= backbone_entry.stem_options
    elif head_entry.reads_one_map and backbone_entry.dilation_options:
        backbone |= backbone_entry.dilation_options
        if head_entry.dilations:
            head["dilations"] = head_entry.dilations
    elif preset.neck is not None:
        neck = dict(preset.neck)
    elif head_entry.reads_one_map and neck and head_entry.reads_fine_map:
        head["level"] = tuple(range(1 - preset.pyramid_levels, 0))  # All maps but the finest.
    elif head_entry.reads_one_map and neck:
        neck = None  # The last layer is at stride 16 already, and a pyramid would only make that coarser.
    elif head_entry.reads_one_map:
        head["level"] = (-2, -1)
        if backbone_entry.has_output_norms:
            backbone["out_indices"] = (0, 2, 3) if head_entry.reads_fine_map else (2, 3)

    auxiliary = {"kind": "fcn", "level": -2, "num_convs": 1, "concat_input": False, "loss_weight": 0.4}
    return ModelSettings(
        name=name,
        backbone=backbone,
        neck=neck,
        head=head,
        auxiliary=({**auxiliary, "width": min(preset.head_width // 2, 256)},) if head_entry.has_auxiliary else (),
        pretrained=preset.pretrained,
    )
