"""Loading each backbone from the weights that its authors, timm, torchvision, transformers and OpenMMLab save."""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.geometry import Size
from anysize.models.backbones.openmmlab_names import OPENMMLAB_NAMES
from anysize.models.backbones.transformer import CLASS_ROWS, resample_absolute, resample_relative, resample_rows
from anysize.models.pretrained import fetch_backbone_weights, load_backbone
from anysize.models.weights import RenameRules, Weights, pack_qkv, range_pattern, rename, rename_key

_PATCH_KERNEL = "patch_embed.projection.weight"
_BIAS_TABLE = "attn.relative_position_bias_table"
_TRANSFORMER_BLOCK: RenameRules = (
    # transformers saves names such as `query` and `output.dense`. In memory, its 5.x has `q_proj` and `o_proj`.
    (r"\.attention\.((self|attention)\.)?(q|k|v)(uery|ey|alue|_proj)\.", r".attn.\3."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"(\.attention(\.self|\.attention)?|\.attn)?(\.relative_position_bias)?(\.relative_position_\w+)$", r".attn\4"),
    (r"\.(intermediate\.dense|mlp\.fc1|mlp\.0|ffn\.layers\.0\.0)\.", ".ffn.fc1."),
    (r"\.(output\.dense|mlp\.fc2|mlp\.3|ffn\.layers\.1)\.", ".ffn.fc2."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"^(embeddings\.patch_embeddings\.projection|patch_embed\.proj)\.", "patch_embed.projection."),
)
_RESNET: RenameRules = (
    (r"\.convolution\.", ".conv."),
    (r"\.normalization\.", ".bn."),
    (r"^embedder\.embedder\.", "stem.0."),
    (r"^encoder\.stages\.(\d)\.layers\.", lambda match: f"layer{int(match[1]) + 1}."),
    (r"\.layer\.(\d)\.(conv|bn)\.", lambda match: f".{match[2]}{int(match[1]) + 1}."),
    (r"\.shortcut\.conv\.", ".downsample.0."),
    (r"\.shortcut\.bn\.", ".downsample.1."),
    # The stem is a flat sequence of convolution, BatchNorm and ReLU triples.
    (r"^stem\.(\d)\.(conv|bn)\.", lambda match: f"stem.{3 * int(match[1]) + (match[2] == 'bn')}."),
    (r"^conv1\.(?=\d)", "stem."),
    (r"^conv1\.", "stem.0."),
)
_CONVNEXT: RenameRules = (
    (r"^features\.([0246])\.", lambda match: f"downsample_layers.{int(match[1]) // 2}."),
    (r"^features\.(\d)\.", lambda match: f"stages.{int(match[1]) // 2}."),
    (r"^stem\.", "downsample_layers.0."),
    (r"^embeddings\.patch_embeddings\.", "downsample_layers.0.0."),
    (r"^embeddings\.layernorm\.", "downsample_layers.0.1."),
    (r"^(encoder\.)?stages\.(\d)\.(downsample|downsampling_layer)\.", r"downsample_layers.\2."),
    (r"^(encoder\.)?stages\.(\d)\.(blocks|layers)\.", r"stages.\2."),
    (r"^hidden_states_norms\.stage(\d)", lambda match: f"norm{int(match[1]) - 1}"),
    (r"\.(dwconv|conv_dw|block\.0)\.", ".depthwise_conv."),
    (r"\.(layernorm|block\.2)\.", ".norm."),
    (r"\.(pwconv1|mlp\.fc1|block\.3)\.", ".pointwise_conv1."),
    (r"\.(pwconv2|mlp\.fc2|block\.5)\.", ".pointwise_conv2."),
    (r"\.layer_scale(_parameter)?$", ".gamma"),
)
_SWIN: RenameRules = (
    (r"^features\.0\.0\.", "patch_embed.projection."),
    (r"^(features\.0\.2|embeddings\.norm)\.", "patch_embed.norm."),
    (r"^features\.(\d)\.(?=\d)", lambda match: f"stages.{int(match[1]) // 2}.blocks."),
    (r"^features\.(\d)\.", lambda match: f"stages.{int(match[1]) // 2 - 1}.downsample."),
    (r"^(encoder\.)?layers\.", "stages."),
    (r"^hidden_states_norms\.stage(\d)", lambda match: f"norm{int(match[1]) - 1}"),
    (r"^layernorm\.", "norm."),
    (r"\.w_msa\.", "."),
    *_TRANSFORMER_BLOCK,
)
_VIT: RenameRules = (
    (r"^(blocks|encoder\.layer)\.", "layers."),
    (r"^embeddings\.position_embeddings$", "pos_embed"),
    (r"^embeddings\.cls_token$", "cls_token"),
    (r"^(norm|layernorm)\.", "ln1."),
    (r"^(rel_pos_bias|shared_position_bias|encoder\.relative_position_bias)\.", "shared."),
    (r"\.attn\.attn\.in_proj_", ".attn.qkv."),
    (r"\.attn\.attn\.out_proj\.", ".attn.proj."),
    (r"\.(lambda_|ls|layer_scale|attn\.gamma|ffn\.gamma)([12])(\.gamma|\.lambda1|\.weight)?$", r".gamma_\2"),
    *_TRANSFORMER_BLOCK,
    (r"\.norm([12])\.", r".ln\1."),
)
_UNET: RenameRules = (
    (r"^(encoder\.\d+)\.\d\.", r"\1."),
    (r"\.interp_upsample\.1\.", "."),
    (r"\.conv_block\.", "."),
)
_MIT: RenameRules = (
    # transformers' names, in its files and in memory.
    (r"^encoder\.patch_embeddings\.(\d)\.", r"stages.\1.embed."),
    (r"^encoder\.block\.(\d)\.", r"stages.\1.blocks."),
    (r"^encoder\.layer_norm\.(\d)\.", r"stages.\1.norm."),
    (r"\.attention\.self\.(sr|layer_norm)\.", r".attn.\1."),
    (r"\.attention\.sequence_reduction\.sequence_reduction\.", ".attn.sr."),
    (r"\.attention\.sequence_reduction\.", ".attn."),
    (r"\.patch_embeddings\.", ".embed."),
    (r"\.layer_norm_?(\d?)\.", r".norm\1."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    *_TRANSFORMER_BLOCK[:2],
    # The names of SegFormer's authors, in which stages count from 1.
    (r"^patch_embed(\d)\.", lambda match: f"stages.{int(match[1]) - 1}.embed."),
    (r"^block(\d)\.", lambda match: f"stages.{int(match[1]) - 1}.blocks."),
    (r"^norm(\d)\.", lambda match: f"stages.{int(match[1]) - 1}.norm."),
    # The names of Twins' authors and of timm.
    (r"^patch_embeds\.(\d)\.", r"stages.\1.embed."),
    (r"^blocks\.(\d)\.", r"stages.\1.blocks."),
    (r"^pos_block\.(\d)\.proj\.0\.", r"stages.\1.position."),
    (r"\.embed\.proj\.", ".embed.projection."),
    (r"\.mlp\.(dense|fc)(\d)\.", r".fc\2."),
    (r"\.mlp\.dwconv\.dwconv\.", ".dwconv."),
)


def _fetch_openmmlab_weights(backbone: nn.Module, source: str, layout: str) -> Weights:
    """Read `source`, and give the tensors that have mmsegmentation's names for `layout` those of `backbone`."""
    names = {rename_key(f".{name}", OPENMMLAB_NAMES[layout])[1:]: name for name in backbone.state_dict()}
    return {names.get(name, name): tensor for name, tensor in fetch_backbone_weights(source).items()}


def load_mit(backbone: nn.Module, source: str, twins: bool) -> None:
    weights = pack_qkv(rename(_fetch_openmmlab_weights(backbone, source, "twins" if twins else "mit"), _MIT))
    for name in [name for name in weights if ".attn.kv." in name]:
        query = name.replace(".kv.", ".q.")
        if query in weights and weights[query].shape[1:] == weights[name].shape[1:]:
            weights[name.replace(".kv.", ".qkv.")] = torch.cat([weights.pop(query), weights.pop(name)])
    later = range_pattern(_count_children(backbone, "stages"))
    unused = rf"(decode_head|norm)\..*|(stages|layers|position_encodings|norm_list)\.{later}\..*"
    optional = r"stages\.\d\.norm\..*" if twins else ""
    load_backbone(backbone, weights, source, stem="stages.0.embed.projection.weight", optional=optional, unused=unused)


def load_hrnet(backbone: nn.Module, source: str) -> None:
    """Load HRNet's weights, which its authors, timm and mmsegmentation name alike."""
    weights = _fetch_openmmlab_weights(backbone, source, "hrnet")
    unused = r"(incre_modules|downsamp_modules|final_layer)\..*"  # These belong to the classifier.
    load_backbone(backbone, weights, source, stem="stem.0.conv.weight", unused=unused)


def load_mscan(backbone: nn.Module, source: str) -> None:
    load_backbone(backbone, _fetch_openmmlab_weights(backbone, source, "mscan"), source, stem="embeds.0.0.weight")


def load_encoder(backbone: nn.Module, source: str, layout: str, *, required: str, stem: str) -> None:
    """Load a network of which an ImageNet classifier has only the layers whose names start with `required`."""
    state = backbone.state_dict()
    weights = {
        name: tensor
        for name, tensor in _fetch_openmmlab_weights(backbone, source, layout).items()
        if re.match(required, name) or (name in state and tensor.shape == state[name].shape)
    }
    load_backbone(backbone, weights, source, stem=stem, optional=f"(?!{required}).*")


def load_unet(backbone: nn.Module, source: str) -> None:
    weights = rename(fetch_backbone_weights(source), _UNET)
    load_backbone(backbone, weights, source, stem="encoder.0.convs.0.conv.weight")


def convert_resnet_weights(weights: Weights) -> Weights:
    """Return `weights` under the names that `ResNet` uses."""
    weights = rename(weights, _RESNET)
    has_deep_stem = "stem.6.weight" in weights
    return rename(weights, [(r"^bn1\.", "stem.7." if has_deep_stem else "stem.1.")])


def load_resnet(backbone: nn.Module, source: str) -> None:
    weights = convert_resnet_weights(fetch_backbone_weights(source))
    stages = sum(name.startswith("layer") for name, _ in backbone.named_children())
    load_backbone(backbone, weights, source, stem="stem.0.weight", unused=rf"layer{range_pattern(stages + 1)}\..*")


def load_convnext(backbone: nn.Module, source: str) -> None:
    weights = rename(fetch_backbone_weights(source), _CONVNEXT)
    stages = _count_children(backbone, "stages")
    # A classifier's final norm comes after pooling, so it does not belong to any feature map.
    unused = rf"(norm\d?|layernorm)\..*|(stages|downsample_layers)\.{range_pattern(stages)}\..*"
    load_backbone(backbone, weights, source, stem="downsample_layers.0.0.weight", optional=r"norm\d\..*", unused=unused)


def convert_swin_weights(weights: Weights) -> Weights:
    """Return `weights` in the names and channel order that `Swin` uses. A classifier's final norm stays `norm`."""
    is_openmmlab = any(name.startswith("stages.") for name in weights)
    weights = pack_qkv(rename(weights, _SWIN))
    if not any(name.startswith("stages.0.downsample.") for name in weights):
        # timm stores each patch merging layer in the stage that follows it.
        weights = rename(weights, [(r"(?<=^stages\.)\d(?=\.downsample)", lambda match: str(int(match[0]) - 1))])
    for name, tensor in weights.items():
        if ".downsample." in name and not is_openmmlab and tensor.ndim and tensor.shape[-1] % 4 == 0:
            # Patch merging puts channel c of the cell (dy, dx) at 4c + 2dy + dx here and in OpenMMLab,
            # but at (2dx + dy) C + c elsewhere.
            weights[name] = tensor.unflatten(-1, (2, 2, -1)).transpose(-3, -1).flatten(-3)
    return weights


def load_swin(backbone: nn.Module, source: str) -> None:
    """Load Swin's weights, and resample the relative position tables if the window size differs."""
    weights = convert_swin_weights(fetch_backbone_weights(source))
    state = backbone.state_dict()
    saved_stages = [int(match[1]) for name in weights if (match := re.match(r"stages\.(\d)\.blocks", name))]
    for name, tensor in list(weights.items()):
        if name.startswith("norm."):  # A classifier's final norm becomes the norm of the last feature map.
            weights.setdefault(name.replace("norm", f"norm{max(saved_stages, default=0)}"), tensor)
        elif name.endswith("bias_table") and name in state and tensor.ndim == 2:
            old_side, new_side = math.isqrt(len(tensor)), math.isqrt(len(state[name]))
            if old_side**2 == len(tensor) > 0:
                weights[name] = resample_rows(tensor, (old_side, old_side), (new_side, new_side))
    stages = _count_children(backbone, "stages")
    unused = rf"norm\d?\..*|stages\.{stages - 1}\.downsample\..*|stages\.{range_pattern(stages)}\..*"
    load_backbone(backbone, weights, source, stem=_PATCH_KERNEL, optional=r"norm\d\..*", unused=unused)


def convert_vit_weights(weights: Weights) -> Weights:
    """Return the weights of a ViT, MAE, BEiT or DINOv2 under the names that `ViT` uses."""
    return pack_qkv(rename(weights, _VIT))


def load_vit(backbone: nn.Module, source: str, grid: Size, depth: int) -> None:
    """Load a ViT's weights, and resample its position tables to `grid` (rows, columns of patches).

    `depth` is the architecture's full number of layers. Those after the backbone's last output are not built.
    """
    weights = convert_vit_weights(fetch_backbone_weights(source))
    state = backbone.state_dict()
    layers = _count_children(backbone, "layers")
    shared_table = weights.pop(f"shared.{_BIAS_TABLE}", None)
    for index in range(layers):
        _convert_qkv_bias(weights, state, f"layers.{index}.attn.")
        if shared_table is not None:
            name = f"layers.{index}.{_BIAS_TABLE}"
            has_table = name in weights and weights[name].shape == shared_table.shape
            weights[name] = weights[name] + shared_table if has_table else shared_table

    # A parameter that the saved model did not have gets the value at which it has no effect.
    neutral_values = {"gamma_1": 1, "gamma_2": 1, "projection.bias": 0}
    if "pos_embed" in state:  # Without absolute positions, missing relative ones are an error.
        neutral_values[_BIAS_TABLE] = 0
    for suffix, value in neutral_values.items():
        if not any(name.endswith(suffix) for name in weights):
            weights |= {name: torch.full_like(state[name], value) for name in state if name.endswith(suffix)}

    for name in state.keys() & weights.keys():
        tensor = weights[name]
        if tensor.shape != state[name].shape and tensor.ndim == state[name].ndim and tensor.numel():
            weights[name] = _resize_vit_weight(name, tensor.float(), state[name], grid)
    unused = rf"cls_token|(ln1|ln2|fc_norm|lm_head)\..*|decoder[._].*|layers\.{range_pattern(layers, depth)}\..*"
    load_backbone(backbone, weights, source, stem=_PATCH_KERNEL, optional=r"ln1\..*", unused=unused)


def _count_children(backbone: nn.Module, name: str) -> int:
    return len(list(backbone.get_submodule(name).children()))


def _convert_qkv_bias(weights: Weights, state: Weights, prefix: str) -> None:
    """Convert in place between one `qkv.bias` and BEiT's `q_bias` and `v_bias`. Softmax cancels a key bias."""
    packed, query, value = (prefix + name for name in ("qkv.bias", "q_bias", "v_bias"))
    if packed in state and query in weights and value in weights:
        query_bias, value_bias = weights.pop(query), weights.pop(value)
        weights[packed] = torch.cat([query_bias, torch.zeros_like(query_bias), value_bias])
    elif query in state and packed in weights and weights[packed].shape == (3 * len(state[query]),):
        weights[query], _, weights[value] = weights.pop(packed).chunk(3)


def _resize_vit_weight(name: str, tensor: Tensor, expected: Tensor, grid: Size) -> Tensor:
    """Resize the patch kernel, or a position table that was made for a square grid. Other tensors are unchanged."""
    if name == _PATCH_KERNEL:
        return _resize_patch_kernel(tensor, expected.shape[2])
    if name == "pos_embed":
        side = math.isqrt(tensor.shape[1])
        if side**2 == tensor.shape[1]:  # The table has no row for the class token.
            tensor = F.pad(tensor, (0, 0, 1, 0))
        if side**2 + 1 == tensor.shape[1]:
            return resample_absolute(tensor, (side, side), grid)
    elif name.endswith(_BIAS_TABLE):
        side = (math.isqrt(len(tensor)) + 1) // 2
        if (2 * side - 1) ** 2 + CLASS_ROWS == len(tensor):
            return resample_relative(tensor, (side, side), grid)
    return tensor


def _resize_patch_kernel(kernel: Tensor, patch: int) -> Tensor:
    """Resize a kernel to `patch` x `patch` as FlexiViT does, so that a resized patch gives the same response."""

    def invert_resize(side: int) -> Tensor:
        resize_matrix = F.interpolate(torch.eye(side)[None, None], (side, patch), mode="bicubic", antialias=True)
        return torch.linalg.pinv(resize_matrix[0, 0])

    height, width = kernel.shape[2:]
    return kernel if height == width == patch else invert_resize(height) @ kernel @ invert_resize(width).T
