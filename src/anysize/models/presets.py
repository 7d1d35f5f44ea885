"""The backbones that `--model` can name, each with its size and its pretrained weights."""

from dataclasses import dataclass, replace

from anysize.models.settings import PartSettings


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
    is_non_commercial: bool = False
    """Whether the licence of the pretrained weights forbids commercial use."""


def _resnet(depth: int, description: str) -> BackbonePreset:
    part = {"kind": "resnet", "depth": depth}
    return BackbonePreset(part, f"timm/resnet{depth}.a1_in1k", description, 128 if depth < 50 else 512)


def _resnet_v1c(depth: int) -> BackbonePreset:
    part = {"kind": "resnet", "depth": depth, "deep_stem": True}
    description = f"ResNet-{depth} with mmsegmentation's deep stem"
    if depth < 50:
        return BackbonePreset(part, None, f"{description}; the hub has no weights for it", 128)
    return BackbonePreset(part, f"timm/resnet{depth}c.gluon_in1k", description)


def _resnext(depth: int) -> BackbonePreset:
    part = {"kind": "resnet", "depth": depth, "groups": 32}
    return BackbonePreset(part, f"timm/resnext{depth}_32x4d.gluon_in1k", f"ResNeXt-{depth}, 32x4d")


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
    width = {"tiny": 192, "small": 384, "base": 768, "large": 1024}[size]
    layers = {"depth": 24, "out_indices": (7, 11, 15, 23), "drop_path": 0.2} if size == "large" else {}
    part = {"kind": "vit", "width": width, "heads": width // 64, **layers, **options}
    return BackbonePreset(part, weights, description, min(width, 256) if width <= 384 else width)


def _plain_vit(size: str) -> BackbonePreset:
    weights = f"timm/vit_{size}_patch16_384.augreg_in21k_ft_in1k"
    return _vit(size, {"grid": (24, 24), "final_norm": "last"}, weights, f"ViT, {size}")


def _mae(size: str) -> BackbonePreset:
    options = {"relative": True, "layer_scale": 1.0}
    preset = _vit(size, options, f"timm/vit_{size}_patch16_224.mae", f"MAE, {size}; its weights are non-commercial")
    return replace(preset, is_non_commercial=True)


def _beit(size: str) -> BackbonePreset:
    options = {"absolute": False, "relative": True, "qkv_bias": "qv", "layer_scale": 0.1}
    return _vit(size, options, f"timm/beit_{size}_patch16_224.in22k_ft_in22k", f"BEiT, {size}")


def _dinov2(size: str) -> BackbonePreset:
    # Its patch of 14 pixels is resampled to 16 on loading, so that the pyramid has integer strides.
    # It was distilled without stochastic depth, and fine-tunes worse with it.
    options = {"grid": (37, 37), "layer_scale": 1.0, "final_norm": "all", "drop_path": 0.0}
    return _vit(size, options, f"facebook/dinov2-{size}", f"DINOv2, {size}; strong with few labels")


def _dinov2_detail(size: str) -> BackbonePreset:
    preset = _dinov2(size)
    part = preset.part | {"out_indices": (11, 23) if size == "large" else (5, 11)}
    description = f"DINOv2, {size}, with a branch for outlines; trains frozen and cached on a CPU"
    return replace(preset, part=part, description=description, head_width=128, neck={"kind": "detail"})


def _mit(size: int, depths: tuple[int, ...]) -> BackbonePreset:
    part = {"kind": "mit", "widths": (64, 128, 320, 512) if size else (32, 64, 160, 256), "depths": depths}
    description = f"SegFormer's MiT-B{size}; its weights are non-commercial"
    return BackbonePreset(part, f"nvidia/mit-b{size}", description, 256, is_non_commercial=True)


def _pcpvt(size: str, depths: tuple[int, ...]) -> BackbonePreset:
    part: PartSettings = {"kind": "mit", "widths": (64, 128, 320, 512), "depths": depths, "patches": (4, 2, 2, 2)}
    part |= {"mlp_ratios": (8.0, 8.0, 4.0, 4.0), "twins": True, "stage_norms": False, "eps": 1e-5}
    return BackbonePreset(part, f"timm/twins_pcpvt_{size}.in1k", f"Twins-PCPVT, {size}")


def _hrnet(width: int, small: bool = False) -> BackbonePreset:
    part = {"kind": "hrnet", "widths": tuple(width << branch for branch in range(4))}
    if small:
        part |= {"blocks": (2, 2, 2, 2), "units": (1, 3, 2)}
        return BackbonePreset(part, "timm/hrnet_w18_small_v2.ms_in1k", "HRNet-W18, small", 128)
    return BackbonePreset(part, f"timm/hrnet_w{width}.ms_in1k", f"HRNet-W{width}", 256 if width == 18 else 512)


def _untrained(kind: str, name: str, head_width: int, **options: object) -> BackbonePreset:
    return BackbonePreset({"kind": kind, **options}, None, f"{name}; the hub has no weights for it", head_width)


_MIT_DEPTHS = ((2, 2, 2, 2), (2, 2, 2, 2), (3, 4, 6, 3), (3, 4, 18, 3), (3, 8, 27, 3), (3, 6, 40, 3))
_MSCAN_WIDTHS = (64, 128, 320, 512)

BACKBONE_PRESETS = {
    "plain": BackbonePreset({"kind": "plain"}, None, "a small encoder that needs no download", 64),
    "dilated": BackbonePreset({"kind": "dilated"}, None, "never downsamples; for keypoints, as unet-dilated", 64),
    "resnet18": _resnet(18, "fast on a CPU"),
    **{f"resnet{depth}": _resnet(depth, f"ResNet-{depth}") for depth in (34, 50, 101, 152)},
    **{f"resnetv1c-{depth}": _resnet_v1c(depth) for depth in (18, 50, 101)},
    **{f"resnext{depth}": _resnext(depth) for depth in (50, 101)},
    "convnext-t": _convnext("tiny", 96, 9),
    "convnext-s": _convnext("small", 96, 27),
    "convnext-b": _convnext("base", 128, 27),
    "convnext-l": _convnext("large", 192, 27),
    "swin-t": _swin("tiny", 96, 6, 7),
    "swin-s": _swin("small", 96, 18, 7),
    "swin-b": _swin("base", 128, 18, 12),
    "swin-l": _swin("large", 192, 18, 12),
    **{f"vit-{size[0]}": _plain_vit(size) for size in ("tiny", "small", "base", "large")},
    **{f"mae-{size[0]}": _mae(size) for size in ("base", "large")},
    **{f"beit-{size[0]}": _beit(size) for size in ("base", "large")},
    **{f"dinov2-{size[0]}": _dinov2(size) for size in ("small", "base", "large")},
    **{f"dinov2-{size[0]}-detail": _dinov2_detail(size) for size in ("small", "base", "large")},
    **{f"mit-b{size}": _mit(size, depths) for size, depths in enumerate(_MIT_DEPTHS)},
    "pcpvt-s": _pcpvt("small", (3, 4, 6, 3)),
    "pcpvt-b": _pcpvt("base", (3, 4, 18, 3)),
    "pcpvt-l": _pcpvt("large", (3, 8, 27, 3)),
    "hrnet-w18s": _hrnet(18, small=True),
    **{f"hrnet-w{width}": _hrnet(width) for width in (18, 32, 48)},
    "mscan-t": _untrained("mscan", "SegNeXt's MSCAN, tiny", 256),
    "mscan-s": _untrained("mscan", "SegNeXt's MSCAN, small", 256, widths=_MSCAN_WIDTHS, depths=(2, 2, 4, 2)),
    "mscan-b": _untrained("mscan", "SegNeXt's MSCAN, base", 512, widths=_MSCAN_WIDTHS, depths=(3, 3, 12, 3)),
    "mscan-l": _untrained("mscan", "SegNeXt's MSCAN, large", 1024, widths=_MSCAN_WIDTHS, depths=(3, 5, 27, 3)),
    "pidnet-s": _untrained("pidnet", "PIDNet, small", 128),
    "pidnet-m": _untrained("pidnet", "PIDNet, medium", 128, width=64),
    "pidnet-l": _untrained("pidnet", "PIDNet, large", 256, width=64, pool_width=112, detail_depth=3, context_depth=4),
    "ddrnet-23s": _untrained("ddrnet", "DDRNet-23-slim", 64),
    "ddrnet-23": _untrained("ddrnet", "DDRNet-23", 128, width=64),
    "stdc1": _untrained("stdc", "STDC1, as fcn-stdc1", 256),
    "stdc2": _untrained("stdc", "STDC2, as fcn-stdc2", 256, stage_depths=(4, 5, 3)),
}
