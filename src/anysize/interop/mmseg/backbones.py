"""Reading mmsegmentation's backbones and necks as model parts of a plan. Defaults are those of its constructors."""

from collections.abc import Callable
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anysize.errors import InputError, suggest
from anysize.interop.mmseg.layers import (
    BATCH_NORMS,
    Count,
    read_layer_norm_eps,
    read_out_indices,
    require_batch_norm,
    require_kind,
)
from anysize.interop.mmseg.transformers import read_beit, read_mit, read_pcpvt, read_swin, read_vit
from anysize.interop.section import ConfigSection
from anysize.models.settings import PartSettings

_CONVNEXT_SIZES = {
    "atto": (40, (2, 2, 6, 2)),
    "femto": (48, (2, 2, 6, 2)),
    "pico": (64, (2, 2, 6, 2)),
    "nano": (80, (2, 2, 8, 2)),
    "tiny": (96, (3, 3, 9, 3)),
    "small": (96, (3, 3, 27, 3)),
    "base": (128, (3, 3, 27, 3)),
    "large": (192, (3, 3, 27, 3)),
    "xlarge": (256, (3, 3, 27, 3)),
    "huge": (352, (3, 3, 27, 3)),
}
"""The first stage's width, and the depth of each stage."""
_STDC_DEPTHS = {"STDCNet1": (2, 2, 2), "STDCNet2": (4, 5, 3)}
_STDC_LEVELS = (0, 3, 1, 2)


def _read_convnext(part: ConfigSection) -> PartSettings:
    arch = part.get("arch", str | dict, "tiny")
    if isinstance(arch, dict):
        widths = part.section("arch").get_required("channels", tuple[int, ...])
        depths = part.section("arch").get_required("depths", tuple[int, ...])
    elif arch in _CONVNEXT_SIZES:
        width, depths = _CONVNEXT_SIZES[arch]
        widths = tuple(width * 2**stage for stage in range(4))
    else:
        raise InputError(f"{part.full_key('arch')} '{arch}' is not known", suggest(arch, _CONVNEXT_SIZES), part.path)
    if read_layer_norm_eps(part) != 1e-6 and "norm_cfg" in part:
        raise part.unsupported_error(f"{part.full_key('norm_cfg.eps')} other than 1e-6")
    if part.get("gap_before_final_norm", bool, True):
        raise part.unsupported_error(f"{part.full_key('gap_before_final_norm')} = True", "Set it to False.")
    part.require(linear_pw_conv=True, use_grn=False)
    return {
        "kind": "convnext",
        "widths": widths,
        "depths": depths,
        **part.pick("frozen_stages", patch="stem_patch_size"),
        "layer_scale": part.get("layer_scale_init_value", NonNegativeFloat, 1e-6) or None,
        "drop_path": part.get("drop_path_rate", float, 0.0),
        "out_indices": read_out_indices(part, len(widths), -1),
    }


def _read_resnet(part: ConfigSection) -> PartSettings:
    stages = part.get("num_stages", PositiveInt, 4)
    part.require(dcn=None, plugins=None)
    part.note_unless(zero_init_residual=True)
    part.skip("stage_with_dcn")
    return {
        "kind": "resnet",
        "depth": part.get_required("depth", int),
        **part.pick("strides", "dilations", "style", "contract_dilation", "multi_grid"),
        **part.pick("frozen_stages", "norm_eval", width="base_channels", stem_width="stem_channels"),
        "deep_stem": part.get("deep_stem", bool, False) or part.kind in ("ResNetV1c", "ResNetV1d"),
        "avg_down": part.get("avg_down", bool, False) or part.kind == "ResNetV1d",
        "train_norms": require_batch_norm(part, by_default=True).get("requires_grad", bool, True),
        "out_indices": read_out_indices(part, stages, range(4)),
    }


def _read_resnext(part: ConfigSection) -> PartSettings:
    return _read_resnet(part) | part.pick("groups", group_width="base_width")


def _read_unet(part: ConfigSection) -> PartSettings:
    require_batch_norm(part, by_default=True)
    upsampling = require_kind(part, "upsample_cfg", "InterpConv")
    upsampling.require(conv_first=False, kernel_size=1, stride=1, padding=0)
    upsampling.section("upsample_cfg").require(scale_factor=2, mode="bilinear", align_corners=False)
    upsampling.reject_unread()
    part.require(dcn=None, plugins=None)
    part.skip("num_stages")
    options = part.pick(
        *("strides", "downsamples", "norm_eval"),
        width="base_channels",
        encoder_convs="enc_num_convs",
        decoder_convs="dec_num_convs",
        encoder_dilations="enc_dilations",
        decoder_dilations="dec_dilations",
    )
    return {"kind": "unet", **options}


def _read_hrnet(part: ConfigSection) -> PartSettings:
    extra = part.section("extra")
    stages = [extra.section(f"stage{number}") for number in (1, 2, 3, 4)]
    widths = stages[3].get_required("num_channels", tuple[int, int, int, int])
    blocks = [stage.get_required("num_blocks", tuple[Count, ...]) for stage in stages]
    for number, (stage, counts) in enumerate(zip(stages, blocks, strict=True), 1):
        if len(counts) != number or len(set(counts)) != 1:
            raise stage.unsupported_error(f"{stage.full_key('num_blocks')} other than {number} equal numbers")
        stage.require(num_branches=number, block="BASIC" if number > 1 else "BOTTLENECK")
        if number > 1:
            stage.require(num_channels=widths[:number])
    part.require(multiscale_output=True)
    part.skip("zero_init_residual")
    return {
        "kind": "hrnet",
        "widths": widths,
        "blocks": tuple(counts[0] for counts in blocks),
        "units": tuple(stage.get_required("num_modules", Count) for stage in stages[1:]),
        "width": stages[0].get_required("num_channels", tuple[int])[0],
        **part.pick("frozen_stages", "norm_eval"),
        "train_norms": require_batch_norm(part, by_default=True).get("requires_grad", bool, True),
    }


def _read_ddrnet(part: ConfigSection) -> PartSettings:
    require_batch_norm(part, by_default=True).note_unless(requires_grad=True)
    return {"kind": "ddrnet", **part.pick("align_corners", width="channels", pool_width="ppm_channels")}


def _read_pidnet(part: ConfigSection) -> PartSettings:
    depths = part.pick(detail_depth="num_stem_blocks", context_depth="num_branch_blocks")
    return {"width": 64} | _read_ddrnet(part) | depths | {"kind": "pidnet"}


def _read_stdc(part: ConfigSection) -> PartSettings:
    encoder, fusion = require_kind(part, "backbone_cfg", "STDCNet"), part.section("ffm_cfg")
    require_batch_norm(part, by_default=True)
    require_batch_norm(encoder, by_default=False).note_unless(requires_grad=True)
    require_batch_norm(fusion, by_default=True)
    widths = encoder.get_required("channels", tuple[int, int, int, int, int])
    depths = _STDC_DEPTHS[encoder.get_required("stdc_type", Literal["STDCNet1", "STDCNet2"])]
    encoder.require(bottleneck_type="cat", num_convs=4, with_final_conv=False)
    encoder.get_required("act_cfg", dict)
    encoder.reject_unread("in_channels", "pretrained", "init_cfg")
    part.require(upsample_mode="nearest", align_corners=None, last_in_channels=(widths[4], widths[3]))
    options = part.pick(context_width="out_channels") | fusion.pick(width="out_channels", gate_reduction="scale_factor")
    fusion.reject_unread("in_channels", "init_cfg")
    return {"kind": "stdc", "stem_widths": widths[:2], "stage_widths": widths[2:], "stage_depths": depths, **options}


def _read_mscan(part: ConfigSection) -> PartSettings:
    require_kind(part, "act_cfg", "GELU").require(approximate="none")
    require_kind(part, "norm_cfg", *BATCH_NORMS).require(eps=1e-5, affine=True, track_running_stats=True)
    for name, supported in (("sizes", [5, [1, 7], [1, 11], [1, 21]]), ("paddings", [2, [0, 3], [0, 5], [0, 10]])):
        if part.get(f"attention_kernel_{name}", list[int | list[int]], supported) != supported:
            raise part.unsupported_error(f"{part.full_key(f'attention_kernel_{name}')} other than {supported}")
    part.note_unless(drop_rate=0)
    stages = part.get("num_stages", PositiveInt, 4)
    return {
        "kind": "mscan",
        "widths": part.get("embed_dims", tuple[int, ...], (64, 128, 256, 512))[:stages],
        "depths": part.get("depths", tuple[int, ...], (3, 4, 6, 3))[:stages],
        "mlp_ratios": part.get("mlp_ratios", tuple[PositiveFloat, ...], (4.0,) * 4)[:stages],
        "drop_path": part.get("drop_path_rate", float, 0.0),
    }


def _read_timm(part: ConfigSection) -> PartSettings:
    """Read the TIMMBackbone of mmsegmentation, or that of a classification package, which has other defaults."""
    if not part.get("features_only", bool, not is_from_other_package(part)):
        raise part.unsupported_error(f"{part.key} without features_only = True")
    if part.get("norm_layer", str, "BN") not in BATCH_NORMS:
        part.require(norm_layer="BN")
    part.skip("checkpoint_path")
    options = part.pick("out_indices", "output_stride", drop_path="drop_path_rate")
    return {"kind": "timm", "name": part.get_required("model_name", str), "pad": False, **options}


def is_from_other_package(part: ConfigSection) -> bool:
    """Return whether the part's type has the scope of another OpenMMLab package, as `mmpretrain.ConvNeXt` does."""
    scoped_type = str(part.values.get("type"))
    return "." in scoped_type and not scoped_type.startswith("mmseg.")


def convert_level(backbone_kind: str, index: int) -> int:
    """Return the place here, where maps are ordered from the finest, of a backbone's output `index`."""
    if backbone_kind == "UNet":
        return -1 - index
    return _STDC_LEVELS[index] if backbone_kind == "STDCContextPathNet" and -4 <= index < 4 else index


def _read_fpn(part: ConfigSection) -> PartSettings:
    first, inputs = part.get("start_level", NonNegativeInt, 0), len(part.get_required("in_channels", list[int]))
    # With as many outputs as inputs, the options for extra outputs have no effect.
    part.require(num_outs=inputs - first, end_level=-1, no_norm_on_lateral=False, act_cfg=None)
    part.skip("add_extra_convs", "extra_convs_on_inputs", "relu_before_extra_convs")
    has_norms = "norm_cfg" in part
    require_kind(part, "conv_cfg", "Conv2d", "Conv")
    require_kind(part, "norm_cfg", *BATCH_NORMS).require(eps=1e-5, affine=True, track_running_stats=True)
    upsampling = part.section("upsample_cfg")
    mode = upsampling.get("mode", Literal["nearest", "bilinear"], "nearest")
    upsampling.require(align_corners=False)
    upsampling.reject_unread()
    width = part.get_required("out_channels", int)
    return {"kind": "fpn", "width": width, "norms": has_norms, "first": first, "upsampling": mode}


def _read_pyramid(part: ConfigSection) -> PartSettings:
    require_batch_norm(part, by_default=True)
    part.skip("embed_dim")
    return {"kind": "pyramid", "finest": 4 if 4 in part.get("rescales", list[float], [4]) else 2}


def _read_multilevel(part: ConfigSection) -> PartSettings:
    scales = part.get("scales", tuple[float, ...], (0.5, 1, 2, 4))
    return {"kind": "multilevel", "width": part.get_required("out_channels", int), "scales": scales}


BACKBONE_READERS: dict[str, Callable[[ConfigSection], PartSettings]] = {
    "SwinTransformer": read_swin,
    "VisionTransformer": read_vit,
    "BEiT": read_beit,
    "MAE": read_beit,
    "MixVisionTransformer": read_mit,
    "PCPVT": read_pcpvt,
    "ConvNeXt": _read_convnext,
    "ResNet": _read_resnet,
    "ResNetV1c": _read_resnet,
    "ResNetV1d": _read_resnet,
    "ResNeXt": _read_resnext,
    "UNet": _read_unet,
    "HRNet": _read_hrnet,
    "MSCAN": _read_mscan,
    "PIDNet": _read_pidnet,
    "DDRNet": _read_ddrnet,
    "STDCContextPathNet": _read_stdc,
    "TIMMBackbone": _read_timm,
}
NECK_READERS: dict[str, Callable[[ConfigSection], PartSettings]] = {
    "FPN": _read_fpn,
    "Feature2Pyramid": _read_pyramid,
    "MultiLevelNeck": _read_multilevel,
}
