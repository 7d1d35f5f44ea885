"""Reading mmsegmentation's transformer backbones as model parts of a plan. Defaults are those of its constructors."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from anysize.interop.mmseg.layers import read_layer_norm_eps, read_out_indices
from anysize.interop.section import ConfigSection
from anysize.models.settings import PartSettings
from anysize.settings import SizeSetting

_Sizes = tuple[PositiveInt, ...]


def read_swin(part: ConfigSection) -> PartSettings:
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
    if read_layer_norm_eps(part) != 1e-5:
        raise part.unsupported_error(f"{part.full_key('norm_cfg.eps')} other than 1e-5")
    part.require(qk_scale=None, use_abs_pos_embed=False)
    part.note_unless(drop_rate=0, attn_drop_rate=0)
    part.skip("pretrain_img_size")
    return {"kind": "swin", **options, "out_indices": read_out_indices(part, stages, range(4))}


def _read_vit_layers(part: ConfigSection) -> PartSettings:
    depth, patch = part.get("num_layers", PositiveInt, 12), part.get("patch_size", PositiveInt, 16)
    part.require(patch_norm=False, num_fcs=2)
    part.note_unless(attn_drop_rate=0, norm_eval=False)
    return {
        "kind": "vit",
        **part.pick("mlp_ratio", width="embed_dims", heads="num_heads"),
        "depth": depth,
        "patch": patch,
        "grid": tuple(max(side // patch, 1) for side in part.get("img_size", SizeSetting, (224, 224))),
        "eps": read_layer_norm_eps(part),
        "final_norm": "last" if part.get("final_norm", bool) else "none",
        "drop_path": part.get("drop_path_rate", float, 0.0),
        "out_indices": read_out_indices(part, depth, -1),
    }


def read_beit(part: ConfigSection) -> PartSettings:
    """Read BEiT or MAE."""
    is_mae = part.kind == "MAE"
    qkv_bias = "qkv"
    if not is_mae:
        qkv_bias = "qv" if part.get("qv_bias", bool, True) else "none"
    return _read_vit_layers(part) | {
        "absolute": is_mae,
        "relative": True,
        "qkv_bias": qkv_bias,
        "layer_scale": part.get("init_values", NonNegativeFloat, 0.1) or 1e-6,
        "pad": False,
    }


def read_vit(part: ConfigSection) -> PartSettings:
    # Without `qkv_bias`, this class also loses the bias of its attention's output.
    part.require(patch_pad="corner", qkv_bias=True, pre_norm=False, out_origin=False, output_cls_token=False)
    part.note_unless(drop_rate=0, frozen_exclude=("all",))
    part.skip("patch_bias")  # A checkpoint without one gets a bias of zero.
    return _read_vit_layers(part) | {
        "class_token": part.get("with_cls_token", bool, True),
        "interpolation": part.get("interpolate_mode", Literal["bicubic", "bilinear"], "bicubic"),
    }


def _read_reduced_attention(part: ConfigSection, stages: int, default_patches: tuple[int, ...]) -> PartSettings:
    """Read what MiT and PCPVT have in common."""
    part.note_unless(drop_rate=0, attn_drop_rate=0)
    return {
        "kind": "mit",
        "heads": part.get("num_heads", _Sizes, (1, 2, 4, 8))[:stages],
        "patches": part.get("patch_sizes", _Sizes, default_patches)[:stages],
        "strides": part.get("strides", _Sizes, (4, 2, 2, 2))[:stages],
        "reductions": part.get("sr_ratios", _Sizes, (8, 4, 2, 1))[:stages],
        "drop_path": part.get("drop_path_rate", float, 0.0),
        "out_indices": read_out_indices(part, stages, range(4)),
    }


def read_mit(part: ConfigSection) -> PartSettings:
    depths = part.get("num_layers", _Sizes, (3, 4, 6, 3))
    options = _read_reduced_attention(part, len(depths), (7, 3, 3, 3))
    if any(patch <= stride for patch, stride in zip(options["patches"], options["strides"], strict=False)):
        raise part.unsupported_error(f"{part.full_key('patch_sizes')} with a patch that is no larger than its stride")
    part.require(num_stages=len(depths), qkv_bias=True)
    eps = read_layer_norm_eps(part)
    return options | {
        "widths": tuple(part.get("embed_dims", PositiveInt, 64) * heads for heads in options["heads"]),
        "depths": depths,
        "mlp_ratios": (part.get("mlp_ratio", PositiveFloat, 4.0),) * len(depths),
        "eps": eps if "norm_cfg" in part else 1e-6,
    }


def read_pcpvt(part: ConfigSection) -> PartSettings:
    depths = part.get("depths", _Sizes, (3, 4, 6, 3))
    options = _read_reduced_attention(part, len(depths), (4, 2, 2, 2))
    if options["patches"] != options["strides"]:
        raise part.unsupported_error(f"{part.full_key('patch_sizes')} other than the strides")
    if read_layer_norm_eps(part) != 1e-5:
        raise part.unsupported_error(f"{part.full_key('norm_cfg.eps')} other than 1e-5")
    if not part.get("qkv_bias", bool, False):
        raise part.unsupported_error(f"{part.key} without qkv_bias = True")
    return options | {
        "widths": part.get("embed_dims", _Sizes, (64, 128, 256, 512))[: len(depths)],
        "depths": depths,
        "mlp_ratios": part.get("mlp_ratios", tuple[PositiveFloat, ...], (4.0,) * 4)[: len(depths)],
        "twins": True,
        "stage_norms": part.get("norm_after_stage", bool, False),
        "eps": 1e-5,
    }
