"""Reading Mask2FormerHead as a model part of a plan, in the config layouts of both mmdetection 2 and 3."""

from pydantic import NonNegativeFloat, PositiveInt

from anysize.interop.mmseg.heads import read_class_count
from anysize.interop.mmseg.layers import LAYER_NORMS, require_kind
from anysize.interop.mmseg.losses import read_class_weights
from anysize.interop.section import ConfigSection
from anysize.models.settings import LossSettings, PartSettings

_ENCODER_ORDER = ("self_attn", "norm", "ffn", "norm")
_MATCHING_COSTS = ("ClassificationCost", "CrossEntropyLossCost", "DiceCost")
_MASK2FORMER_LOSSES = (
    ("class_weight", "loss_cls", "CrossEntropyLoss"),
    ("mask_weight", "loss_mask", "CrossEntropyLoss"),
    ("dice_weight", "loss_dice", "DiceLoss"),
)
"""For each loss term: the plan's option for its weight, its key in the config, and its supported type."""


def read_mask2former(part: ConfigSection, model: ConfigSection) -> tuple[PartSettings, LossSettings]:
    head = {
        "kind": "mask2former",
        "width": part.get_required("feat_channels", int),
        "mask_stride": 1,  # mmsegmentation makes masks from the finest map, whatever its stride.
        "levels": part.get("num_transformer_feat_level", PositiveInt, 3),
        **part.pick(queries="num_queries", mask_width="out_channels", project_inputs="enforce_decoder_input_project"),
    }
    head |= _read_pixel_decoder(require_kind(part, "pixel_decoder", "MSDeformAttnPixelDecoder"), head["levels"])
    head |= _read_query_decoder(part.section("transformer_decoder"))
    head |= _read_matching(part.section("train_cfg") or model.section("train_cfg"))
    _require_sine_encoding(part)
    if part.get("align_corners", bool):
        head["align_corners"] = True

    for option, name, kind in _MASK2FORMER_LOSSES:
        term = part.section(name)
        head |= term.pick(**{option: "loss_weight"})
        if term.kind not in (kind, ""):
            term.note_ignored(f"{term.kind} ({term.key}). It uses {kind} instead")
    weights = read_class_weights(part.section("loss_cls"))
    if weights:
        # The list should end with the small weight of "no object", but edited configs often omit that entry.
        has_extra_entry = len(weights) == (read_class_count(part) or 0) + 1
        if has_extra_entry or weights[-1] < min(weights[:-1], default=0):
            head["no_object_weight"], weights = weights[-1], weights[:-1]
        else:
            part.note(f'{part.key}.loss_cls.class_weight has no entry for "no object", which gets the usual 0.1.')
    part.reject_unread(
        *("in_channels", "in_index", "strides", "num_classes", "num_things_classes", "num_stuff_classes"),
        *("ignore_index", "init_cfg", "test_cfg"),
    )
    return head, LossSettings(class_weights=weights if weights and set(weights) != {1.0} else None)


def _require_sine_encoding(part: ConfigSection) -> None:
    encoding = require_kind(part, "positional_encoding", "SinePositionalEncoding")
    if encoding and not encoding.get("normalize", bool):
        raise part.unsupported_error(f"{encoding.key} without normalize=True")
    encoding.require(temperature=10000, eps=1e-6, offset=0)
    encoding.reject_unread("num_feats", "init_cfg")


def _read_transformer_layer(stack: ConfigSection, order: tuple[str, ...]) -> tuple[list[ConfigSection], int]:
    """Check the layer config of an encoder or decoder, and return its attention sections and feed-forward width."""
    layer = stack.section("layer_cfg") or stack.section("transformerlayers")
    layer.require(operation_order=order)
    require_kind(layer, "norm_cfg", *LAYER_NORMS).require(eps=1e-5)
    attentions = [*layer.sections("self_attn_cfg"), *layer.sections("cross_attn_cfg"), *layer.sections("attn_cfgs")]
    for attention in attentions:
        attention.note_unless(dropout=0, attn_drop=0, proj_drop=0, dropout_layer=None)
        attention.require(norm_cfg=None, value_proj_ratio=1)
    ffn = layer.section("ffn_cfg") or layer.section("ffn_cfgs")
    require_kind(ffn, "act_cfg", "ReLU")
    ffn.require(num_fcs=2, add_identity=True, layer_scale_init_value=0)
    ffn.note_unless(ffn_drop=0, dropout_layer=None)
    ffn_width = layer.get("feedforward_channels", int) or ffn.get("feedforward_channels", int, 1024)
    ffn.reject_unread("embed_dims", "feedforward_channels", "init_cfg", "with_cp")
    layer.note_unless(ffn_dropout=0)
    layer.reject_unread("ffn_cfgs", "batch_first", "init_cfg", "with_cp")
    return attentions or [layer.make_child("self_attn_cfg", {})], ffn_width


def _read_pixel_decoder(decoder: ConfigSection, levels: int) -> PartSettings:
    encoder = decoder.section("encoder")
    [attention, *_], ffn_width = _read_transformer_layer(encoder, _ENCODER_ORDER)
    if attention.get("num_levels", int, 4) != levels or decoder.get("num_outs", int, 3) < levels:
        raise decoder.unsupported_error(f"{decoder.key} with a number of levels other than num_transformer_feat_level")
    require_kind(decoder, "act_cfg", "ReLU")
    _require_sine_encoding(decoder)
    norm = require_kind(decoder, "norm_cfg", "GN", "GroupNorm")
    norm.require(eps=1e-5)
    decoder.reject_unread("in_channels", "strides", "feat_channels", "out_channels", "init_cfg")
    return {
        "encoder_layers": encoder.get_required("num_layers", int),
        "encoder_ffn": ffn_width,
        **attention.pick(encoder_heads="num_heads", encoder_points="num_points"),
        **norm.pick(groups="num_groups"),
    }


def _read_query_decoder(decoder: ConfigSection) -> PartSettings:
    attentions, ffn_width = _read_transformer_layer(decoder, ("cross_attn", "norm", *_ENCODER_ORDER))
    if len({attention.get("num_heads", int, 8) for attention in attentions}) > 1:
        raise decoder.unsupported_error(f"{decoder.key} with different num_heads in its two attentions")
    require_kind(decoder, "post_norm_cfg", *LAYER_NORMS).require(eps=1e-5)
    return {
        "decoder_layers": decoder.get_required("num_layers", int),
        "decoder_ffn": ffn_width,
        **attentions[0].pick(decoder_heads="num_heads", decoder_width="embed_dims"),
    }


def _read_matching(training: ConfigSection) -> PartSettings:
    options = training.pick(
        loss_points="num_points", oversample="oversample_ratio", uncertain_share="importance_sample_ratio"
    )
    assigner = training.section("assigner")
    costs = [cost for name in ("match_costs", "cls_cost", "mask_cost", "dice_cost") for cost in assigner.sections(name)]
    weights = [0.0, 0.0, 0.0]
    for cost in costs:
        if cost.kind in _MATCHING_COSTS:
            weights[_MATCHING_COSTS.index(cost.kind)] = cost.get("weight", NonNegativeFloat, 1.0)
        else:
            cost.note_ignored(f"{cost.kind} ({cost.key})")
    if any(weights):
        options["match_weights"] = tuple(weights)
    return options
