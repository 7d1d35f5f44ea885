"""Reading mmsegmentation's backbones and necks as model parts of a plan. Defaults are those of its constructors."""

from collections.abc import Callable
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from anysize.errors import InputError, suggest
from anysize.interop.section import ConfigSection
from anysize.models.settings import PartSettings
from anysize.settings import SizeSetting

_BATCH_NORMS = ("BN", "BN2d", "SyncBN", "MMSyncBN", "BatchNorm2d", "SyncBatchNorm")
LAYER_NORMS = ("LN", "LN2d", "LayerNorm", "LayerNorm2d")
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


def require_kind(part: ConfigSection, name: str, *kinds: str) -> ConfigSection:
    """Return the section `name` of a model part, after checking that it is missing or has one of the types `kinds`."""
    section = part.section(name)
    if section.kind and section.kind not in kinds:
        raise part.unsupported_error(f"{section.kind} as {section.key}", f"Only {kinds[0]} is supported there.")
    return section


def require_batch_norm(part: ConfigSection, *, by_default: bool) -> ConfigSection:
    """Check that a part uses plain convolutions, BatchNorm and ReLU, and return its `norm_cfg`.

    `by_default` says whether mmsegmentation gives this part BatchNorm when the config has no `norm_cfg`.
    """
    require_kind(part, "conv_cfg", "Conv2d", "Conv")
    require_kind(part, "act_cfg", "ReLU")
    norm = require_kind(part, "norm_cfg", *_BATCH_NORMS)
    if not norm and (not by_default or "norm_cfg" in part.values):
        raise part.unsupported_error(f"{part.key} without a norm_cfg", "Only BN and SyncBN are supported there.")
    norm.require(eps=1e-5, affine=True, track_running_stats=True)
    norm.note_unless(momentum=0.1)
    return norm


def _read_layer_norm_eps(part: ConfigSection) -> float:
    """Check that a part uses LayerNorm and GELU, and return the norm's epsilon."""
    require_kind(part, "act_cfg", "GELU").require(approximate="none")
    return require_kind(part, "norm_cfg", *LAYER_NORMS).get("eps", PositiveFloat, 1e-5)


def _read_out_indices(part: ConfigSection, count: int, default: Any) -> tuple[int, ...]:
    indices = part.get("out_indices", list[int] | int, default)
    indices = [indices] if isinstance(indices, int) else indices
    # mmsegmentation ignores an index that is out of range.
    return tuple(sorted({index % count for index in indices if -count <= index < count}))


def _read_swin(part: ConfigSection) -> PartSettings:
    options = part.pick(
        *("depths", "mlp_ratio", "qkv_bias", "patch_norm", "frozen_stages"),
        width="embed_dims",
        heads="num_heads",
        window="window_size",
        patch="patch_size",
        drop_path="drop_path_rate",
    )
    stages = len(part.get("depths", list[int], [0] * 4))
    supported_strides = [options.get("patch", 4)] + [2] * (stages - 1)
    if part.get("strides", list[int], [4, 2, 2, 2])[:stages] != supported_strides:
        raise part.unsupported_error(f"{part.full_key('strides')} other than the patch size followed by twos")
    if _read_layer_norm_eps(part) != 1e-5:
        raise part.unsupported_error(f"{part.full_key('norm_cfg.eps')} other than 1e-5")
    part.require(qk_scale=None, use_abs_pos_embed=False)
    part.note_unless(drop_rate=0, attn_drop_rate=0)
    part.skip("pretrain_img_size")
    return {"kind": "swin", **options, "out_indices": _read_out_indices(part, stages, range(4))}


def _read_vit(part: ConfigSection) -> PartSettings:
    is_mae = part.kind == "MAE"
    depth, patch = part.get("num_layers", PositiveInt, 12), part.get("patch_size", PositiveInt, 16)
    part.require(patch_norm=False, num_fcs=2)
    part.note_unless(attn_drop_rate=0, norm_eval=False)
    qkv_bias = "qkv"
    if not is_mae:
        qkv_bias = "qv" if part.get("qv_bias", bool, True) else "none"
    return {
        "kind": "vit",
        **part.pick("mlp_ratio", width="embed_dims", heads="num_heads"),
        "depth": depth,
        "patch": patch,
        "grid": tuple(max(side // patch, 1) for side in part.get("img_size", SizeSetting, (224, 224))),
        "absolute": is_mae,
        "relative": True,
        "qkv_bias": qkv_bias,
        "layer_scale": part.get("init_values", NonNegativeFloat, 0.1) or 1e-6,
        "eps": _read_layer_norm_eps(part),
        "final_norm": "last" if part.get("final_norm", bool) else "none",
        "pad": False,
        "drop_path": part.get("drop_path_rate", float, 0.0),
        "out_indices": _read_out_indices(part, depth, -1),
    }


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
    if _read_layer_norm_eps(part) != 1e-6 and "norm_cfg" in part:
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
        "out_indices": _read_out_indices(part, len(widths), -1),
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
        "deep_stem": part.get("deep_stem", bool, False) or part.kind != "ResNet",
        "avg_down": part.get("avg_down", bool, False) or part.kind == "ResNetV1d",
        "train_norms": require_batch_norm(part, by_default=True).get("requires_grad", bool, True),
        "out_indices": _read_out_indices(part, stages, range(4)),
    }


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


def _read_pyramid(part: ConfigSection) -> PartSettings:
    require_batch_norm(part, by_default=True)
    part.skip("embed_dim")
    return {"kind": "pyramid", "finest": 4 if 4 in part.get("rescales", list[float], [4]) else 2}


def _read_multilevel(part: ConfigSection) -> PartSettings:
    scales = part.get("scales", tuple[float, ...], (0.5, 1, 2, 4))
    return {"kind": "multilevel", "width": part.get_required("out_channels", int), "scales": scales}


BACKBONE_READERS: dict[str, Callable[[ConfigSection], PartSettings]] = {
    "SwinTransformer": _read_swin,
    "BEiT": _read_vit,
    "MAE": _read_vit,
    "ConvNeXt": _read_convnext,
    "ResNet": _read_resnet,
    "ResNetV1c": _read_resnet,
    "ResNetV1d": _read_resnet,
    "UNet": _read_unet,
}
NECK_READERS: dict[str, Callable[[ConfigSection], PartSettings]] = {
    "Feature2Pyramid": _read_pyramid,
    "MultiLevelNeck": _read_multilevel,
}
