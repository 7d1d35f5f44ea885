"""Reading a config's `model` as the `model` section of a plan, and choosing its pretrained weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import torch
from pydantic import Field, PositiveInt

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.interop.mmseg.backbones import BACKBONE_READERS, NECK_READERS, is_from_other_package
from anysize.interop.mmseg.datasets import get_pipeline, locate
from anysize.interop.mmseg.heads import (
    BILATERAL_HEADS,
    DENSE_HEADS,
    read_bilateral_head,
    read_dense_head,
    read_further_head,
    read_knet,
)
from anysize.interop.mmseg.losses import read_loss
from anysize.interop.mmseg.mask2former import read_mask2former
from anysize.interop.section import ConfigSection
from anysize.models.network import Network, build_network, fill_defaults
from anysize.models.presets import BACKBONE_PRESETS
from anysize.models.settings import LossSettings, ModelSettings, PartSettings

_SUPPORTED_TYPES = {
    "model": ("EncoderDecoder", "CascadeEncoderDecoder", "EncoderDecoderMask2Former"),
    "backbone": tuple(BACKBONE_READERS),
    "neck": tuple(NECK_READERS),
    "decode_head": (*DENSE_HEADS, *BILATERAL_HEADS, "OCRHead", "IterativeDecodeHead", "Mask2FormerHead"),
}
_MAX_LAYERS = 1000
_LAYER_COUNTS = (
    *("depth", "depths", "encoder_convs", "decoder_convs", "encoder_layers", "decoder_layers", "num_convs"),
    *("detail_depth", "context_depth", "mask_layers", "stages", "steps", "train_steps"),
)
_SHORT_NAMES = {"MixVisionTransformer": "mit", "VisionTransformer": "vit", "STDCContextPathNet": "stdc"}
_ARCHITECTURE_OPTIONS = (
    *("kind", "width", "widths", "depth", "depths", "heads", "patch", "mlp_ratio"),
    *("stem_width", "deep_stem", "avg_down", "style", "absolute", "relative", "qkv_bias"),
    *("blocks", "units", "patches", "reductions", "mlp_ratios", "twins", "groups", "group_width"),
)
"""Two backbones that agree in these options can use the same pretrained weights."""


def read_model_settings(config: ConfigSection) -> ModelSettings:
    """Read the model, with every default filled in and without pretrained weights."""
    model = config.section("model")
    if not model.section("backbone") and model.kind in ("", *_SUPPORTED_TYPES["model"]):
        remedy = "Give a whole mmsegmentation config, not one of the dataset or schedule files that it inherits."
        raise InputError("has no model with a backbone", remedy, config.path)
    _check_part_types(model)
    _check_part_combination(model)
    backbone_section = model.section("backbone")
    backbone = BACKBONE_READERS[backbone_section.kind](backbone_section)
    backbone_section.reject_unread("in_channels", "with_cp", "pretrained", "init_cfg")
    neck = None
    for section in model.sections("neck"):
        neck = NECK_READERS[section.kind](section)
        section.reject_unread("in_channels", "init_cfg")

    head, loss = _read_decode_head(config)
    further = find_auxiliary_heads(config).values()
    auxiliary = tuple(read_further_head(section, _get_source_kind(model), loss) for section in further)
    model.reject_unread("auxiliary_head", "data_preprocessor", "train_cfg", "test_cfg", "pretrained", "init_cfg")
    short_name = _SHORT_NAMES.get(backbone_section.kind, backbone_section.kind.lower().removesuffix("transformer"))
    name = f"{head['kind']}-timm/{backbone['name']}" if backbone["kind"] == "timm" else f"{head['kind']}-{short_name}"
    settings = ModelSettings(name=name, backbone=backbone, neck=neck, head=head, auxiliary=auxiliary, loss=loss)
    with _report_build_errors(config):
        return fill_defaults(settings)


def _read_decode_head(config: ConfigSection) -> tuple[PartSettings, LossSettings]:
    model = config.section("model")
    *earlier, last = model.sections("decode_head")
    source_kind = _get_source_kind(model)
    if last.kind == "Mask2FormerHead":
        return read_mask2former(last, model)
    if last.kind == "IterativeDecodeHead":
        return read_knet(last, source_kind)
    if last.kind in BILATERAL_HEADS:
        edges = [step for step in get_pipeline(config, "train") if step.kind == "GenerateEdge"]
        return read_bilateral_head(last, edges[0].get("edge_width", PositiveInt, 3) if edges else 4)
    head, loss = read_dense_head(last, source_kind), read_loss(last)
    if earlier:
        head["base"] = read_further_head(earlier[0], source_kind, loss)
    return head, loss


def _get_source_kind(model: ConfigSection) -> str:
    """Return the type of the part whose maps the heads read."""
    return (model.sections("neck") or [model.section("backbone")])[-1].kind


def get_decode_head(config: ConfigSection) -> ConfigSection:
    """Return the section that has the model's classes and its loss. It is empty if there is no head."""
    model = config.section("model")
    heads = model.sections("decode_head") or [model.section("decode_head")]
    return heads[-1].section("kernel_generate_head") or heads[-1]


def _get_encoder(config: ConfigSection) -> ConfigSection:
    """Return the section of the backbone, or of the one that it wraps."""
    backbone = config.section("model").section("backbone")
    return backbone.section("backbone_cfg") or backbone


def read_band_count(config: ConfigSection) -> int:
    return _get_encoder(config).get("in_channels", Annotated[int, Field(gt=0, le=4096)], 3)


def find_auxiliary_heads(config: ConfigSection) -> dict[str, ConfigSection]:
    """Return the supported auxiliary heads by the prefix of their weights. They only affect the training loss."""
    heads = {}
    backbone_kind = config.section("model").section("backbone").kind
    for section in config.section("model").sections("auxiliary_head"):
        try:
            if section.kind not in DENSE_HEADS:
                raise section.unsupported_error(section.kind or "a head without a type")
            if backbone_kind in BILATERAL_HEADS.values():
                raise section.unsupported_error(f"a further head on {backbone_kind}")
            read_dense_head(section, backbone_kind)
        except InputError as error:
            reason = error.cause.partition(", and it")[0]  # An auxiliary head does not change the predictions.
            section.note_ignored(f"the auxiliary head {section.key}, because {reason}")
        else:
            # `model.auxiliary_head[0]` becomes `auxiliary_head.0`.
            heads[section.key.removeprefix("model.").replace("[", ".").removesuffix("]")] = section
    return heads


def with_input_size(model: ModelSettings, size: Size) -> ModelSettings:
    """Return `model` sized for inputs of `size` (height, width), if mmsegmentation runs it at only one size."""
    if not model.backbone.get("relative"):
        return model
    grid = tuple(max(side // model.backbone["patch"], 1) for side in size)
    return model.model_copy(update={"backbone": model.backbone | {"grid": grid}})


def build_meta_network(config: ConfigSection, model: ModelSettings, class_count: int) -> Network:
    """Build the network on the meta device, where its weights have names and shapes but use no memory."""
    for part in (model.backbone, model.head, model.head.get("base", {}), *model.auxiliary):
        for option in _LAYER_COUNTS:
            counts = part.get(option, 0)
            if (sum(counts) if isinstance(counts, tuple) else counts) > _MAX_LAYERS:
                raise InputError(f"the {part['kind']} has more than {_MAX_LAYERS} layers", "Correct it.", config.path)
    # Some of timm's models need real values while they are built.
    with _report_build_errors(config), torch.device("cpu" if model.backbone["kind"] == "timm" else "meta"):
        return build_network(model, read_band_count(config), class_count)


def choose_pretrained(config: ConfigSection, model: ModelSettings) -> str | None:
    """Choose the backbone's weights: the config's local file, else matching weights on the hub, else its URL."""
    if source := config.get("load_from", str):
        config.note(f"load_from is ignored. To start from {source}, `anysize import` it and train with --from MODEL.")
    backbone = _get_encoder(config)
    source = _read_pretrained_source(config)
    if source is None and backbone.kind == "TIMMBackbone":
        is_pretrained = backbone.get("pretrained", bool, not is_from_other_package(backbone))
        return f"timm/{model.backbone['name']}" if is_pretrained else None
    if source is None:
        return None
    if "://" not in source and (file := locate(source, config.path)):
        return str(file)
    if repository := _find_hub_weights(model):
        config.note(
            f"The backbone starts from {repository} instead of {source}. --set model.pretrained=FILE changes that."
        )
        return repository
    if source.startswith("https://"):
        return source
    config.note(f"{source} was not found and the hub has no weights for this backbone, so it starts from random ones.")
    return None


def _read_pretrained_source(config: ConfigSection) -> str | None:
    backbone = _get_encoder(config)
    key = "checkpoint_path" if backbone.kind == "TIMMBackbone" else "pretrained"
    sources = [config.section("model").get("pretrained", str), backbone.get(key, str)]
    sources += [init.get("checkpoint", str) for init in backbone.sections("init_cfg") if init.kind == "Pretrained"]
    return next(filter(None, sources), None)


def _find_hub_weights(model: ModelSettings) -> str | None:
    if model.backbone["kind"] == "timm":
        return f"timm/{model.backbone['name']}"
    for preset in BACKBONE_PRESETS.values():
        if preset.part["kind"] == model.backbone["kind"]:
            candidate = fill_defaults(model.model_copy(update={"backbone": preset.part})).backbone
            if all(candidate.get(option) == model.backbone.get(option) for option in _ARCHITECTURE_OPTIONS):
                return preset.pretrained
    return None


def _check_part_types(model: ConfigSection) -> None:
    """Raise one InputError that names all unsupported parts."""
    parts = {role: [model] if role == "model" else model.sections(role) for role in _SUPPORTED_TYPES}
    unsupported = [
        (role, section.kind or "without a type")
        for role, sections in parts.items()
        for section in sections
        if section.kind not in _SUPPORTED_TYPES[role]
    ]
    # Other OpenMMLab packages have different classes of the same names. Only two of those are read.
    backbone = model.section("backbone")
    if is_from_other_package(backbone) and backbone.kind in BACKBONE_READERS.keys() - {"ConvNeXt", "TIMMBackbone"}:
        unsupported.append(("backbone", backbone.values["type"]))
    if unsupported:
        names = " and ".join(f"the {role} {kind}" for role, kind in unsupported)
        verb = "is" if len(unsupported) == 1 else "are"
        choices = "; ".join(f"{role}: {', '.join(_SUPPORTED_TYPES[role])}" for role in dict(unsupported))
        raise InputError(f"{names} {verb} not supported", f"Choose from {choices}.", model.path)


def _check_part_combination(model: ConfigSection) -> None:
    backbone, necks = model.section("backbone").kind, model.sections("neck")
    heads = [section.kind for section in model.sections("decode_head")]
    if model.kind == "CascadeEncoderDecoder" or "OCRHead" in heads:
        if len(heads) != 2 or heads[0] not in DENSE_HEADS or heads[1] != "OCRHead":
            raise model.unsupported_error("a cascade other than one per-pixel head followed by OCRHead")
        model.require(num_stages=2)
    elif len(heads) != 1:
        raise InputError("the model needs one decode_head", "Correct it.", model.path)
    if len(necks) > 1:
        raise InputError("the model can have at most one neck", "Correct it.", model.path)
    # These two do not order their maps from the finest.
    if backbone in ("UNet", "STDCContextPathNet") and (necks or "Mask2FormerHead" in heads):
        raise model.unsupported_error(f"a neck or Mask2FormerHead on {backbone}")
    for head, its_backbone in BILATERAL_HEADS.items():
        if (head in heads or backbone == its_backbone) and (heads, backbone, necks) != ([head], its_backbone, []):
            raise model.unsupported_error(f"{head} or {its_backbone} with other parts than each other")


@contextmanager
def _report_build_errors(config: ConfigSection) -> Iterator[None]:
    """Turn an error in building the network, which names only keys of the plan, into one about the config file."""
    try:
        yield
    except (InputError, RuntimeError, OverflowError, TypeError) as error:
        cause = error.cause if isinstance(error, InputError) else str(error).partition("\n")[0]
        raise InputError(f"its model cannot be built ({cause})", "Correct the config's model.", config.path) from error
