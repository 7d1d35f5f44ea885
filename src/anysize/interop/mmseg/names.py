"""The name that each weight of a network has in a checkpoint of mmsegmentation 1.x."""

import re
from collections.abc import Sequence

from anysize.models.backbones.openmmlab_names import OPENMMLAB_NAMES, TORCH_ATTENTION
from anysize.models.settings import ModelSettings, PartSettings
from anysize.models.weights import RenameRules, rename_key

_FEED_FORWARD = ((r"\.ffn\.fc1\.", ".ffn.layers.0.0."), (r"\.ffn\.fc2\.", ".ffn.layers.1."))
_BACKBONES: dict[str, RenameRules] = OPENMMLAB_NAMES | {
    "swin": ((r"\.attn\.", ".attn.w_msa."), *_FEED_FORWARD),
    "vit": _FEED_FORWARD,
    "unet": (
        (r"^(\.decoder\.\d+)\.convs\.", r"\1.conv_block.convs."),
        (r"\.upsample\.", ".upsample.interp_upsample.1."),
    ),
    "timm": ((r"^\.body\.", ".timm_model."),),
}
_PLAIN_STEM = ((r"^\.stem\.0\.", ".conv1."), (r"^\.stem\.1\.", ".bn1."))
_NECKS: dict[str, RenameRules] = {
    "multilevel": ((r"\.(\d+)\.", r".\1.conv."),),
    "fpn": (
        (r"^\.laterals\.", ".lateral_convs."),
        (r"^\.outputs\.", ".fpn_convs."),
        (r"\.0(\.\w+)$", r".conv\1"),
        (r"\.1(\.\w+)$", r".bn\1"),
    ),
}
_HEADS: dict[str, RenameRules] = {
    "mask2former": (
        (r"^\.pixel_decoder\.layers\.", ".pixel_decoder.encoder.layers."),
        (r"^(\.layers\.\d+\.\w+_attn)\.", r"\1.attn."),
        (r"^\.(layers|post_norm)\.", r".transformer_decoder.\1."),
        *_FEED_FORWARD,
    ),
    "segnext": (
        (r"^\.ham_in\.", ".hamburger.ham_in.conv."),
        (r"^\.ham_out\.", ".hamburger.ham_out."),
        (r"^\.bases$", ".hamburger.ham.bases"),
    ),
    "nonlocal": ((r"\.(theta|phi|g)\.", r".\1.conv."), (r"^\.block\.", ".nl_block.")),
    "gcnet": ((r"^\.block\.", ".gc_block."),),
    "danet": (
        (r"^\.position", ".pam"),
        (r"^\.channel", ".cam"),
        (r"^(\.[pc]am)\.0\.", r"\1_in_conv."),
        (r"^(\.[pc]am)\.1\.", r"\1."),
        (r"^(\.[pc]am)\.2\.", r"\1_out_conv."),
        (r"_classifier\.", "_conv_seg."),
        (r"\.gamma$", ".gamma.scale"),
    ),
    "ocr": (
        (r"^\.(\w+_project)\.", r".object_context_block.\1."),
        (r"^\.merge\.", ".object_context_block.bottleneck."),
    ),
    "segmenter": ((r"^\.classifier\.", ".mask_norm."), *TORCH_ATTENTION, *_FEED_FORWARD),
    "knet": (
        (r"^\.stages\.", ".kernel_update_head."),
        (r"\.feat_transform\.", ".feat_transform.conv."),
        *TORCH_ATTENTION,
        (r"\.attn\.attn\.", ".attention.attn."),
        (r"\.ffn\.0\.", ".ffn.layers.0.0."),
        (r"\.ffn\.2\.", ".ffn.layers.1."),
    ),
    "ddrnet": (
        (r"^\.layers\.", ".head."),
        (r"^\.detail\.", ".aux_head."),
        (r"^\.detail_classifier\.", ".aux_cls_seg."),
    ),
    "pidnet": (
        (r"^\.layers\.", ".i_head."),
        (r"^\.detail\.", ".p_head."),
        (r"^\.boundary\.", ".d_head."),
        (r"_head\.0\.", "_head.conv."),
        (r"_head\.1\.", "_head.norm."),
        (r"^\.detail_classifier\.", ".p_cls_seg."),
        (r"^\.boundary_classifier\.", ".d_cls_seg."),
    ),
}
_BASE_PREFIXES = {"ocr": "decode_head.0", "knet": "decode_head.kernel_generate_head"}


def to_mmseg_name(name: str, model: ModelSettings, auxiliary_prefixes: Sequence[str]) -> str:
    """Return mmsegmentation's name for a key of `Network.state_dict()`."""
    module, _, rest = name.partition(".")
    if module == "backbone":
        return "backbone" + rename_key(f".{rest}", _list_backbone_rules(model.backbone, rest))
    if module == "neck":
        assert model.neck is not None
        return "neck" + rename_key(f".{rest}", _NECKS.get(model.neck["kind"], ()))
    head = model.head
    prefix = "decode_head.1" if head["kind"] == "ocr" else "decode_head"
    if module == "auxiliary":
        index, _, rest = rest.partition(".")
        prefix, head = auxiliary_prefixes[int(index)], model.auxiliary[int(index)]
    elif rest.startswith("base."):
        prefix, head, rest = _BASE_PREFIXES[head["kind"]], head["base"], rest.removeprefix("base.")
    rules = [*_HEADS.get(head["kind"], ()), (r"^\.classifier\.", ".conv_seg.")]
    if head.get("disentangled"):
        rules.append((r"^\.nl_block\.", ".dnl_block."))
    return prefix + rename_key(f".{rest}", rules)


def _list_backbone_rules(part: PartSettings, name: str) -> RenameRules:
    rules = list(_BACKBONES.get("twins" if part.get("twins") else part["kind"], ()))
    if part["kind"] == "vit" and not part["relative"]:
        rules += TORCH_ATTENTION
    if part["kind"] == "resnet" and not part["deep_stem"]:
        rules += _PLAIN_STEM
    if part["kind"] == "unet" and (match := re.match(r"encoder\.(\d+)\.", name)):
        # In a stage that starts by pooling, the convolutions are the second module.
        stage = int(match[1])
        starts_with_pooling = stage > 0 and part["strides"][stage] == 1 and part["downsamples"][stage - 1]
        rules.append((r"\.convs\.", ".1.convs." if starts_with_pooling else ".0.convs."))
    return rules
