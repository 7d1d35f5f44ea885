"""Finding the `--model` that is most like a config's model, which need not be supported."""

import re
from contextlib import suppress

from anysize.errors import InputError
from anysize.interop.section import ConfigSection
from anysize.models.registry import BACKBONE_PRESETS, HEADS

_HEADS = {
    "mask2former": "mask2?former",
    "segformer": "segformer",
    "segnext": "lightham",
    "segmenter": "segmenter",
    "setr": "setr",
    "knet": "iterative",
    "pidnet": "^pid",
    "ddrnet": "^ddr",
    "ocr": "ocr",
    "danet": "^dahead",
    "deeplabv3plus": "separableaspp|deeplabv3p",
    "deeplabv3": "aspp",
    "upernet": "uper|dpt",
    "semanticfpn": "fpn|point",
    "gcnet": "^gchead",
    "nonlocal": "^(nl|dnl|ann|cc|isa|psa|ema)head",
    "psp": "psp|^(apc|dm|enc)head",
    "unet": "unet",
    "fcn": "fcn",
}
"""A pattern for the types of head that each kind replaces. The first that matches wins."""
_REAL_TIME_BACKBONES = "bisenet|icnet|stdc|fastscnn|erfnet|cgnet"
_TIMM_BACKBONES = {
    "mobilenetv2": "mobilenetv2_100",
    "mobilenet": "mobilenetv3_large_100",
    "resnest": "resnest50d",
    "efficientnet": "efficientnet_b0",
}
_SIZES = {"t": 96, "b": 128, "l": 192}
_VIT_SIZES = {"t": 192, "s": 384, "b": 768, "l": 1024}


def find_nearest_model(config: ConfigSection) -> str:
    """Return a name for `--model` with the same kind of head and of backbone, as far as there is one."""
    model = config.section("model")
    backbone = model.section("backbone")
    if re.search(_REAL_TIME_BACKBONES, backbone.kind.lower()):
        return "pidnet-s"
    if "unet" in backbone.kind.lower():
        return "unet-resnet18"
    kinds = [section.kind.lower() for section in reversed(model.sections("decode_head"))]
    matches = (head for kind in kinds for head, pattern in _HEADS.items() if re.search(pattern, kind))
    head = next((head for head in matches if head in HEADS), "upernet")
    name = None
    if head not in ("pidnet", "ddrnet"):
        with suppress(InputError):  # A backbone of the user's own may give these options any type.
            name = _find_backbone(backbone)
    if name is None and head == "upernet" and not _is_tuned_for_attention(config):
        name = "resnet50"
    is_known = name in BACKBONE_PRESETS or str(name).startswith("timm/")
    return f"{head}-{name}" if is_known else head


def _is_tuned_for_attention(config: ConfigSection) -> bool:
    return (config.section("optim_wrapper").section("optimizer") or config.section("optimizer")).kind != "SGD"


def _pick_size(sizes: dict[str, int], width: int) -> str:
    return min(sizes, key=lambda size: abs(sizes[size] - width))


def _find_backbone(backbone: ConfigSection) -> str | None:
    kind = backbone.kind.lower()
    if "timm" in kind and (name := backbone.get("model_name", str)):
        return f"timm/{name}"
    if name := next((name for part, name in _TIMM_BACKBONES.items() if part in kind), None):
        return f"timm/{name}"
    if "resnext" in kind:
        return "resnext50"
    if "resnet" in kind:
        return "resnet" + _pick_size({str(depth): depth for depth in (18, 34, 50, 101)}, backbone.get("depth", int, 50))
    if "convnext" in kind or "internimage" in kind:
        return f"convnext-{str(backbone.values.get('arch', 'tiny'))[:1]}"
    if "hrnet" in kind:
        return "hrnet-w18"
    if "swin" in kind:
        size = _pick_size(_SIZES, backbone.get("embed_dims", int) or backbone.get("embed_dim", int, 96))
        return "swin-s" if size == "t" and sum(backbone.get("depths", list[int], [])) > 12 else f"swin-{size}"
    if match := re.fullmatch("mit_?(b[0-5])", kind):
        return f"mit-{match[1]}"
    if re.search("mixvision|pvt|svt|twins|mscan|poolformer", kind):
        return "mit-b0" if backbone.values.get("embed_dims") == 32 else "mit-b2"
    if match := re.search("beit|mae|dino|vit|visiontransformer", kind):
        family = {"beit": "beit", "mae": "mae", "dino": "dinov2"}.get(match[0], "vit")
        sizes = {size: width for size, width in _VIT_SIZES.items() if f"{family}-{size}" in BACKBONE_PRESETS}
        return f"{family}-{_pick_size(sizes, backbone.get('embed_dims', int, 768))}"
    return None
