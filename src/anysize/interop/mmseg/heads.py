"""Reading mmsegmentation's per-pixel heads as model parts of a plan. Defaults are those of its constructors."""

from collections.abc import Callable
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from anysize.interop.mmseg.backbones import convert_level
from anysize.interop.mmseg.layers import read_layer_norm_eps, require_batch_norm, require_kind
from anysize.interop.mmseg.losses import read_loss
from anysize.interop.section import ConfigSection
from anysize.models.settings import LossSettings, PartSettings

BILATERAL_HEADS = {"PIDHead": "PIDNet", "DDRHead": "DDRNet"}
"""Each of these heads runs only on its backbone, and that backbone only with it."""
_KNET_BASES = ("FCNHead", "PSPHead", "ASPPHead", "UPerHead")
_HEADS_OF_SEVERAL_MAPS = ("upernet", "segformer", "semanticfpn", "segnext")


def read_class_count(head: ConfigSection) -> int | None:
    """Return the number of classes that the config gives to a head of any kind."""
    things_and_stuff = head.get("num_things_classes", int, 0) + head.get("num_stuff_classes", int, 0)
    return head.get("num_classes", int, things_and_stuff) or None


def _read_convolutions(part: ConfigSection, kind: str, *names: str, **renamed: str) -> PartSettings:
    """Read a head of convolutions with BatchNorm, with the options that `ConfigSection.pick` is given."""
    require_batch_norm(part, by_default=part.kind in BILATERAL_HEADS).note_unless(requires_grad=True)
    return _read_classifier(part) | {"kind": kind} | part.pick(*names, **renamed)


def _read_classifier(part: ConfigSection) -> PartSettings:
    return {"width": part.get_required("channels", int), "dropout": max(part.get("dropout_ratio", float, 0.1), 0.0)}


def _read_fcn(part: ConfigSection) -> PartSettings:
    if part.get("num_convs", int) == 0 and part.get("concat_input", bool) is False:
        part.skip("norm_cfg", "act_cfg", "conv_cfg", "kernel_size", "dilation")  # It is only a classifier.
        return _read_classifier(part) | {"kind": "fcn", "num_convs": 0, "concat_input": False}
    return _read_convolutions(part, "fcn", "num_convs", "dilation", "concat_input", kernel="kernel_size")


def _read_deeplabv3plus(part: ConfigSection) -> PartSettings:
    has_low_level_branch = part.get_required("c1_in_channels", int) != 0
    width = part.get_required("c1_channels", int) if has_low_level_branch else 0
    return _read_convolutions(part, "deeplabv3plus", "dilations") | {"detail_level": 0, "detail_width": width}


def _read_segformer(part: ConfigSection) -> PartSettings:
    part.require(interpolate_mode="bilinear")
    return _read_convolutions(part, "segformer")


def _read_non_local(part: ConfigSection) -> PartSettings:
    part.require(mode="embedded_gaussian", use_scale=True, kernel_size=3, dilation=1)
    head = _read_convolutions(part, "nonlocal", "reduction", "concat_input")
    if part.kind == "DNLHead":
        head |= {"disentangled": True, "temperature": part.get("temperature", PositiveFloat, 0.05)}
    return head


def _read_gcnet(part: ConfigSection) -> PartSettings:
    part.require(pooling_type="att", fusion_types=("channel_add",), kernel_size=3, dilation=1)
    return _read_convolutions(part, "gcnet", "ratio", "concat_input")


def _read_segnext(part: ConfigSection) -> PartSettings:
    require_kind(part, "conv_cfg", "Conv2d", "Conv")
    require_kind(part, "act_cfg", "ReLU")
    norm, factorisation = require_kind(part, "norm_cfg", "GN", "GroupNorm"), part.section("ham_kwargs")
    norm.require(eps=1e-5, affine=True)
    factorisation.require(MD_S=1)
    steps = factorisation.pick("train_steps", steps="eval_steps")
    rank = factorisation.get("MD_R", int, 64)
    factorisation.reject_unread("inv_t", "rand_init")  # mmsegmentation overrides `inv_t`.
    options = {"context_width": part.get("ham_channels", int, 512), "groups": norm.get_required("num_groups", int)}
    return {"kind": "segnext", **_read_classifier(part), **options, "rank": rank, **steps}


def _read_segmenter(part: ConfigSection) -> PartSettings:
    part.require(num_fcs=2, qkv_bias=True)
    part.note_unless(drop_rate=0, attn_drop_rate=0)
    part.skip("channels", "dropout_ratio", "init_std")  # It has no convolution for the first two to apply to.
    options = part.pick(
        "mlp_ratio", width="embed_dims", depth="num_layers", heads="num_heads", drop_path="drop_path_rate"
    )
    return {"kind": "segmenter", "eps": read_layer_norm_eps(part), **options}


def _read_ocr(part: ConfigSection) -> PartSettings:
    part.require(scale=1)
    return _read_convolutions(part, "ocr", key_width="ocr_channels")


DENSE_HEADS: dict[str, Callable[[ConfigSection], PartSettings]] = {
    "FCNHead": _read_fcn,
    "PSPHead": lambda part: _read_convolutions(part, "psp", "pool_scales"),
    "ASPPHead": lambda part: _read_convolutions(part, "deeplabv3", "dilations"),
    "DepthwiseSeparableASPPHead": _read_deeplabv3plus,
    "UPerHead": lambda part: _read_convolutions(part, "upernet", "pool_scales"),
    "SegformerHead": _read_segformer,
    "FPNHead": lambda part: _read_convolutions(part, "semanticfpn", strides="feature_strides"),
    "LightHamHead": _read_segnext,
    "NLHead": _read_non_local,
    "DNLHead": _read_non_local,
    "GCHead": _read_gcnet,
    "DAHead": lambda part: _read_convolutions(part, "danet", key_width="pam_channels"),
    "SegmenterMaskTransformerHead": _read_segmenter,
}
"""The heads that stand alone and have one list of losses, so that they can also be auxiliary heads."""
_READERS = DENSE_HEADS | {
    "OCRHead": _read_ocr,
    "PIDHead": lambda part: _read_convolutions(part, "pidnet"),
    "DDRHead": lambda part: _read_convolutions(part, "ddrnet"),
}


def read_dense_head(part: ConfigSection, source_kind: str) -> PartSettings:
    """Read a per-pixel head, without its loss. `source_kind` is the type of the backbone or neck that it reads."""
    head = _READERS[part.kind](part)
    part.get("input_transform", Literal["resize_concat", "multiple_select"])  # Only validated: `in_index` implies it.
    index = part.get("in_index", int | tuple[int, ...], -1)
    if part.kind not in BILATERAL_HEADS:
        levels = tuple(convert_level(source_kind, level) for level in ((index,) if isinstance(index, int) else index))
        if head["kind"] in _HEADS_OF_SEVERAL_MAPS:
            head["levels"] = levels
        else:
            head["level"] = levels[0] if isinstance(index, int) else levels
    if "detail_level" in head:
        head["detail_level"] = convert_level(source_kind, 0)
    head["align_corners"] = part.get("align_corners", bool, False)
    part.skip("sampler", "loss_decode")  # These belong to the loss.
    part.reject_unread("in_channels", "num_classes", "out_channels", "threshold", "ignore_index", "init_cfg")
    return head


def read_relative_weight(part: ConfigSection, loss: LossSettings, main_loss: LossSettings) -> float:
    """Return the weight of a further output, whose own `loss` is replaced by the one that all outputs share."""
    weights = {*loss.terms, *main_loss.terms}
    options = [settings.model_dump(exclude=weights) for settings in (loss, main_loss)]
    if loss.terms.keys() != main_loss.terms.keys() or options[0] != options[1]:
        part.note("The auxiliary heads are trained with the decode head's loss terms and class weights.")
    if loss.cross_entropy and main_loss.cross_entropy:
        return loss.cross_entropy / main_loss.cross_entropy
    return sum(loss.terms.values()) / (sum(main_loss.terms.values()) or 1)


def read_further_head(part: ConfigSection, source_kind: str, main_loss: LossSettings) -> PartSettings:
    """Read an auxiliary head, or the first head of a cascade."""
    return read_dense_head(part, source_kind) | {"loss_weight": read_relative_weight(part, read_loss(part), main_loss)}


def read_bilateral_head(part: ConfigSection, edge_width: int) -> tuple[PartSettings, LossSettings]:
    """Read PIDHead or DDRHead, in whose `loss_decode` each entry belongs to another output."""
    head, terms = read_dense_head(part, ""), part.sections("loss_decode")
    if part.kind == "PIDHead":
        head["boundary_width"] = edge_width
    if len(terms) != (4 if part.kind == "PIDHead" else 2):
        if terms:
            part.note_ignored(f"{part.full_key('loss_decode')}, which does not have one entry for each output")
        return head, read_loss(part, [])
    if part.kind == "DDRHead":
        loss, detail_loss = (read_loss(part, [term]) for term in terms)
        return head | {"detail_weight": read_relative_weight(part, detail_loss, loss)}, loss
    detail, main, boundary, near_boundary = terms
    loss, detail_loss, near_loss = (read_loss(part, [term]) for term in (main, detail, near_boundary))
    if boundary.kind != "BoundaryLoss":
        boundary.note_ignored(f"{boundary.kind} ({boundary.key}). It uses BoundaryLoss instead")
    # The detail output is trained on all pixels in any case, so that difference needs no note.
    on_all_pixels = loss.model_copy(update=detail_loss.model_dump(include={"hard_pixels", "hard_below", "average"}))
    return head | {
        "detail_weight": read_relative_weight(part, detail_loss, on_all_pixels),
        "near_boundary_weight": read_relative_weight(part, near_loss, loss),
        "boundary_weight": boundary.get("loss_weight", NonNegativeFloat, 1.0),
    }, loss


def read_knet(part: ConfigSection, source_kind: str) -> tuple[PartSettings, LossSettings]:
    base, stages = require_kind(part, "kernel_generate_head", *_KNET_BASES), part.sections("kernel_update_head")
    options = [_read_kernel_stage(stage) for stage in stages]
    if not base.kind or not options or any(later != options[0] for later in options):
        raise part.unsupported_error(f"{part.key} without a kernel_generate_head and equal kernel_update_heads")
    part.require(num_stages=len(stages))
    part.reject_unread("init_cfg")
    return {"kind": "knet", "base": read_dense_head(base, source_kind), "stages": len(stages), **options[0]}, read_loss(
        base
    )


def _read_kernel_stage(stage: ConfigSection) -> PartSettings:
    update, transform = require_kind(stage, "kernel_updator_cfg", "KernelUpdator"), stage.section("feat_transform_cfg")
    if stage.kind != "KernelUpdateHead":
        raise stage.unsupported_error(f"{stage.kind} as {stage.key}")
    if transform.values.get("act_cfg", "ReLU") is not None:
        raise stage.unsupported_error(f"{stage.key} without a feat_transform_cfg that has act_cfg = None")
    require_kind(transform, "conv_cfg", "Conv2d", "Conv")
    transform.require(kernel_size=1)
    transform.reject_unread()
    width = update.get("in_channels", PositiveInt, 256)
    if update.get("feat_channels", int, 64) != width:
        raise update.unsupported_error(f"{update.full_key('feat_channels')} other than its in_channels")
    update.require(out_channels=width, gate_sigmoid=True, gate_norm_act=False, activate_out=False)
    require_kind(update, "norm_cfg", "LN").require(eps=1e-5)
    for section, name in ((update, "act_cfg"), (stage, "act_cfg"), (stage, "ffn_act_cfg")):
        require_kind(section, name, "ReLU")
    update.reject_unread()
    stage.require(num_ffn_fcs=2, conv_kernel_size=1, with_ffn=True, feat_gather_stride=1, mask_transform_stride=1)
    stage.note_unless(dropout=0)
    options = {
        "update_width": width,
        "heads": stage.get("num_heads", int, 8),
        "ffn_width": stage.get("feedforward_channels", int, 2048),
        "mask_layers": stage.get("num_mask_fcs", int, 3),
    }
    stage.reject_unread("num_classes", "in_channels", "out_channels", "kernel_init")
    return options
