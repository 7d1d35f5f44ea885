"""Every backbone, neck and head that a plan can name, with its traits, and the names that `--model` takes.

To add a part, write its class and add one entry here. This module does not import torch: an entry gives its class as
`module:Class`, which is imported when the part is first built.
"""

from dataclasses import dataclass
from typing import Any, Literal

from anysize.errors import InputError, suggest
from anysize.models.presets import BACKBONE_PRESETS, BackbonePreset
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
    main_level: int | tuple[int, ...] = (-2, -1)
    """The `level` of a head that reads one map."""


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
    skips_fine_map: bool = False
    """Whether it uses all maps but the one at stride 4."""
    reads_stem: bool = False
    """Whether it uses a map at stride 2, if the backbone has one."""
    dilations: tuple[int, ...] | None = None
    """Its `dilations` on a backbone that is dilated to stride 8."""
    neck: PartSettings | None = None
    """The neck that it was published with, for a backbone that has none of its own."""
    base: PartSettings | None = None
    """The head whose result it refines."""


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
    "mit": BackboneEntry("backbones.mit:MiT", "swin"),
    "mscan": BackboneEntry("backbones.mscan:MSCAN", "convnext"),
    "hrnet": BackboneEntry("backbones.hrnet:HRNet", main_level=(0, 1, 2, 3)),
    "pidnet": BackboneEntry("backbones.bilateral:PIDNet", main_level=-1),
    "ddrnet": BackboneEntry("backbones.bilateral:DDRNet", main_level=-1),
    "stdc": BackboneEntry("backbones.stdc:STDC", main_level=2),
    "timm": BackboneEntry("backbones.timm_features:TimmBackbone"),
    "own": BackboneEntry("custom:CustomBackbone"),
}

NECKS = {
    "detail": PartEntry("necks:DetailNeck"),
    "fpn": PartEntry("necks:FeaturePyramid"),
    "multilevel": PartEntry("necks:MultiLevelNeck"),
    "pyramid": PartEntry("necks:PyramidNeck"),
}

OCR_BASE = {"kind": "fcn", "num_convs": 1, "kernel": 1, "concat_input": False, "dropout": 0.0, "loss_weight": 0.4}
KNET_BASE = {"kind": "upernet"}


def _semantic_head(class_path: str, description: str, default_backbone: str, **traits: Any) -> HeadEntry:
    """Return the entry of a head for semantic masks only, whose width follows the backbone."""
    traits = {"scales_with_backbone": True} | traits
    return HeadEntry(f"heads.{class_path}", description, ("semantic",), default_backbone, **traits)


_ON_DILATED_RESNET: dict[str, Any] = {"default_backbone": "resnet50", "has_auxiliary": True, "reads_one_map": True}
_ASPP_DILATIONS = (1, 12, 24, 36)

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
    "upernet": _semantic_head(
        "context:UPerNetHead", "a wide feature pyramid with pooled context", "swin-t", has_auxiliary=True
    ),
    "fcn": _semantic_head(
        "context:FCNHead", "a few convolutions on one map", "resnet50", is_local=True, reads_one_map=True
    ),
    "psp": _semantic_head("context:PSPHead", "PSPNet's pyramid pooling", **_ON_DILATED_RESNET),
    "deeplabv3": _semantic_head(
        "context:DeepLabV3Head", "parallel dilated convolutions (ASPP)", dilations=_ASPP_DILATIONS, **_ON_DILATED_RESNET
    ),
    "deeplabv3plus": _semantic_head(
        "context:DeepLabV3PlusHead",
        "DeepLabV3 with finer edges",
        reads_fine_map=True,
        dilations=_ASPP_DILATIONS,
        **_ON_DILATED_RESNET,
    ),
    "segformer": _semantic_head(
        "pyramids:SegFormerHead", "SegFormer; the weights of MiT are non-commercial", "mit-b0", is_local=True
    ),
    "segnext": _semantic_head(
        "pyramids:SegNeXtHead", "SegNeXt: context from a matrix factorisation", "mscan-t", skips_fine_map=True
    ),
    "semanticfpn": _semantic_head(
        "pyramids:SemanticFPNHead",
        "the semantic branch of Panoptic FPN",
        "resnet50",
        is_local=True,
        scales_with_backbone=False,
        neck={"kind": "fpn"},
    ),
    "ocr": _semantic_head(
        "attention:OCRHead", "OCRNet: attends to each class's region", "hrnet-w18", reads_one_map=True, base=OCR_BASE
    ),
    "nonlocal": _semantic_head("attention:NonLocalHead", "attention between all positions", **_ON_DILATED_RESNET),
    "gcnet": _semantic_head("attention:GCNetHead", "one attention-weighted global context", **_ON_DILATED_RESNET),
    "danet": _semantic_head("attention:DANetHead", "attention over positions and channels", **_ON_DILATED_RESNET),
    "segmenter": _semantic_head(
        "stages:SegmenterHead", "a transformer with a token for each class", "dinov2-s", reads_one_map=True
    ),
    "knet": _semantic_head(
        "stages:KNetHead",
        "K-Net: adapts UPerNet's classifier to each image",
        "swin-t",
        scales_with_backbone=False,
        has_auxiliary=True,
        base=KNET_BASE,
    ),
    "pidnet": _semantic_head(
        "bilateral:PIDNetHead", "real-time, with a loss on class boundaries", "pidnet-s", reads_one_map=True
    ),
    "ddrnet": _semantic_head("bilateral:DDRNetHead", "real-time, in two branches", "ddrnet-23s", reads_one_map=True),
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
    # A size alone, as in `segformer-b2`, is a size of the head's default backbone.
    sized = f"{default_backbones[head_kind].partition('-')[0]}-{backbone_name.lower()}"
    backbone_name = sized if sized in BACKBONE_PRESETS else backbone_name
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
        head["level"] = backbone_entry.main_level
        if backbone_entry.has_output_norms:
            backbone["out_indices"] = (0, 2, 3) if head_entry.reads_fine_map else (2, 3)
    elif head_entry.skips_fine_map and neck:
        head["levels"] = tuple(range(preset.pyramid_levels))  # The layers of an unused map would get no gradient.
    elif head_entry.skips_fine_map and backbone_entry.has_output_norms:
        backbone["out_indices"] = (1, 2, 3)
    if head_entry.base:
        level = {"level": head["level"]} if "level" in head else {}
        head["base"] = head_entry.base | {"width": preset.head_width} | level

    auxiliary = {"kind": "fcn", "level": -2, "num_convs": 1, "concat_input": False, "loss_weight": 0.4}
    return ModelSettings(
        name=name,
        backbone=backbone,
        neck=neck or head_entry.neck,
        head=head,
        auxiliary=({**auxiliary, "width": min(preset.head_width // 2, 256)},) if head_entry.has_auxiliary else (),
        pretrained=preset.pretrained,
    )
