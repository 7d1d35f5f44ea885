"""Reading a config's `model` as the `model` section of a plan, and choosing its pretrained weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import torch
from pydantic import Field

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.interop.mmseg.backbones import BACKBONE_READERS, NECK_READERS
from anysize.interop.mmseg.datasets import locate
from anysize.interop.mmseg.heads import DENSE_HEADS, read_dense_head, read_mask2former
from anysize.interop.mmseg.losses import read_loss
from anysize.interop.section import ConfigSection
from anysize.models.network import Network, build_network, fill_defaults
from anysize.models.registry import BACKBONE_PRESETS
from anysize.models.settings import LossSettings, ModelSettings, PartSettings

_SUPPORTED_TYPES = {
    "model": ("EncoderDecoder", "EncoderDecoderMask2Former"),
    "backbone": tuple(BACKBONE_READERS),
    "neck": tuple(NECK_READERS),
    "decode_head": (*DENSE_HEADS, "Mask2FormerHead"),
}
_MAX_LAYERS = 1000
_LAYER_COUNTS = ("depth", "depths", "encoder_convs", "decoder_convs", "encoder_layers", "decoder_layers", "num_convs")
_ARCHITECTURE_OPTIONS = (
    *("kind", "width", "widths", "depth", "depths", "heads", "patch", "mlp_ratio"),
    *("stem_width", "deep_stem", "avg_down", "style", "absolute", "relative", "qkv_bias"),
)
"""Two backbones that agree in these options can use the same pretrained weights."""


def read_model_settings(config: ConfigSection) -> ModelSettings:
    """Read the model, with every default filled in and without pretrained weights."""
    model = config.section("model")
    if not model.section("backbone") and model.kind in ("", *_SUPPORTED_TYPES["model"]):
        remedy = "Give a whole mmsegmentation config, not one of the dataset or schedule files that it inherits."
        raise InputError("has no model with a backbone", remedy, config.path)
    _check_part_types(model)
    backbone_section = model.section("backbone")
    backbone = BACKBONE_READERS[backbone_section.kind](backbone_section)
    backbone_section.reject_unread("in_channels", "with_cp", "pretrained", "init_cfg")
    neck = None
    for section in model.sections("neck"):
        neck = NECK_READERS[section.kind](section)
        section.reject_unread("in_channels", "init_cfg")

    is_unet = backbone_section.kind == "UNet"
    decode_head = get_decode_head(config)
    if is_unet and (neck or decode_head.kind == "Mask2FormerHead"):
        raise model.unsupported_error("a neck or Mask2FormerHead on UNet")
    if decode_head.kind == "Mask2FormerHead":
        head, loss = read_mask2former(decode_head, model)
    else:
        head, loss = read_dense_head(decode_head, coarsest_first=is_unet), read_loss(decode_head)
    auxiliary = tuple(_read_auxiliary_head(section, loss, is_unet) for section in find_auxiliary_heads(config).values())
    model.reject_unread("auxiliary_head", "data_preprocessor", "train_cfg", "test_cfg", "pretrained", "init_cfg")
    name = f"{head['kind']}-{backbone_section.kind.lower().removesuffix('transformer')}"
    settings = ModelSettings(name=name, backbone=backbone, neck=neck, head=head, auxiliary=auxiliary, loss=loss)
    with _report_build_errors(config):
        return fill_defaults(settings)


def get_decode_head(config: ConfigSection) -> ConfigSection:
    return config.section("model").sections("decode_head")[0]


def read_band_count(config: ConfigSection) -> int:
    return config.section("model").section("backbone").get("in_channels", Annotated[int, Field(gt=0, le=4096)], 3)


def find_auxiliary_heads(config: ConfigSection) -> dict[str, ConfigSection]:
    """Return the supported auxiliary heads by the prefix of their weights. They only affect the training loss."""
    heads = {}
    for section in config.section("model").sections("auxiliary_head"):
        try:
            if section.kind not in DENSE_HEADS:
                raise section.unsupported_error(section.kind)
            read_dense_head(section, coarsest_first=False)
        except InputError as error:
            reason = error.cause.partition(", and it")[0]  # An auxiliary head does not change the predictions.
            section.note_ignored(f"the auxiliary head {section.key}, because {reason}")
        else:
            # `model.auxiliary_head[0]` becomes `auxiliary_head.0`.
            heads[section.key.removeprefix("model.").replace("[", ".").removesuffix("]")] = section
    return heads


def with_input_size(model: ModelSettings, size: Size) -> ModelSettings:
    """Return `model` with its position embeddings, if it has any, sized for inputs of `size` (height, width)."""
    if "grid" not in model.backbone:
        return model
    grid = tuple(max(side // model.backbone["patch"], 1) for side in size)
    return model.model_copy(update={"backbone": model.backbone | {"grid": grid}})


def build_meta_network(config: ConfigSection, model: ModelSettings, class_count: int) -> Network:
    """Build the network on the meta device, where its weights have names and shapes but use no memory."""
    for part in (model.backbone, model.head, *model.auxiliary):
        for option in _LAYER_COUNTS:
            counts = part.get(option, 0)
            if (sum(counts) if isinstance(counts, tuple) else counts) > _MAX_LAYERS:
                raise InputError(f"the {part['kind']} has more than {_MAX_LAYERS} layers", "Correct it.", config.path)
    with _report_build_errors(config), torch.device("meta"):
        return build_network(model, read_band_count(config), class_count)


def choose_pretrained(config: ConfigSection, model: ModelSettings) -> str | None:
    """Choose the backbone's weights: the config's local file, else matching weights on the hub, else its URL."""
    if source := config.get("load_from", str):
        config.note(f"load_from is ignored. To start from {source}, `anysize import` it and train with --from MODEL.")
    source = _read_pretrained_source(config.section("model"))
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


def _read_pretrained_source(model: ConfigSection) -> str | None:
    backbone = model.section("backbone")
    sources = [model.get("pretrained", str), backbone.get("pretrained", str)]
    sources += [init.get("checkpoint", str) for init in backbone.sections("init_cfg") if init.kind == "Pretrained"]
    return next(filter(None, sources), None)


def _find_hub_weights(model: ModelSettings) -> str | None:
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
    # Other OpenMMLab packages have different classes of the same names. Only ConvNeXt always comes from one of them.
    backbone = model.section("backbone")
    scoped_type = str(backbone.values.get("type"))
    is_from_other_package = "." in scoped_type and not scoped_type.startswith("mmseg.")
    if is_from_other_package and backbone.kind in BACKBONE_READERS and backbone.kind != "ConvNeXt":
        unsupported.append(("backbone", scoped_type))
    if unsupported:
        names = " and ".join(f"the {role} {kind}" for role, kind in unsupported)
        verb = "is" if len(unsupported) == 1 else "are"
        choices = "; ".join(f"{role}: {', '.join(_SUPPORTED_TYPES[role])}" for role in dict(unsupported))
        raise InputError(f"{names} {verb} not supported", f"Choose from {choices}.", model.path)
    if len(parts["decode_head"]) != 1 or len(parts["neck"]) > 1:
        raise InputError("the model needs one decode_head, and at most one neck", "Correct it.", model.path)


def _read_auxiliary_head(section: ConfigSection, main_loss: LossSettings, coarsest_first: bool) -> PartSettings:
    """Read an auxiliary head. All heads share one loss, so only its weight relative to the main head is kept."""
    loss = read_loss(section)
    weights = {*loss.terms, *main_loss.terms}
    options = [settings.model_dump(exclude=weights) for settings in (loss, main_loss)]
    if loss.terms.keys() != main_loss.terms.keys() or options[0] != options[1]:
        section.note("The auxiliary heads are trained with the decode head's loss terms and class weights.")
    if loss.cross_entropy and main_loss.cross_entropy:
        weight = loss.cross_entropy / main_loss.cross_entropy
    else:
        weight = sum(loss.terms.values()) / (sum(main_loss.terms.values()) or 1)
    return read_dense_head(section, coarsest_first=coarsest_first) | {"loss_weight": weight}


@contextmanager
def _report_build_errors(config: ConfigSection) -> Iterator[None]:
    """Turn an error in building the network, which names only keys of the plan, into one about the config file."""
    try:
        yield
    except (InputError, RuntimeError, OverflowError, TypeError) as error:
        cause = error.cause if isinstance(error, InputError) else str(error).partition("\n")[0]
        raise InputError(f"its model cannot be built ({cause})", "Correct the config's model.", config.path) from error
