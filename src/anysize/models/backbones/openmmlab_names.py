"""The names that mmsegmentation gives to backbones' weights. Both pretrained files and imported models use them."""

from anysize.models.weights import RenameRules

TORCH_ATTENTION: RenameRules = ((r"\.qkv\.", ".attn.in_proj_"), (r"\.attn\.proj\.", ".attn.attn.out_proj."))
"""For an attention layer that wraps torch's `MultiheadAttention`."""
_BILATERAL: RenameRules = (
    (r"^\.(compression|down|diff|pag)s\.(\d)\.", lambda match: f".{match[1]}_{int(match[2]) + 1}."),
    (r"\.(conv|bn)(\d)\.", r".conv\2.\1."),
)

OPENMMLAB_NAMES: dict[str, RenameRules] = {
    "mit": (
        (r"^\.stages\.(\d+)\.embed\.", r".layers.\1.0."),
        (r"^\.stages\.(\d+)\.blocks\.", r".layers.\1.1."),
        (r"^\.stages\.(\d+)\.norm\.", r".layers.\1.2."),
        (r"\.fc1\.", ".ffn.layers.0."),
        (r"\.dwconv\.", ".ffn.layers.1."),
        (r"\.fc2\.", ".ffn.layers.4."),
        *TORCH_ATTENTION,
    ),
    "twins": (
        (r"^\.stages\.(\d+)\.embed\.", r".patch_embeds.\1."),
        (r"^\.stages\.(\d+)\.blocks\.", r".layers.\1."),
        (r"^\.stages\.(\d+)\.position\.", r".position_encodings.\1.proj."),
        (r"^\.stages\.(\d+)\.norm\.", r".norm_list.\1."),
        (r"\.fc1\.", ".ffn.layers.0.0."),
        (r"\.fc2\.", ".ffn.layers.1."),
        *TORCH_ATTENTION,
    ),
    "mscan": (
        (r"^\.embeds\.0\.", ".patch_embed1.proj."),
        (r"^\.embeds\.(\d)\.0\.", lambda match: f".patch_embed{int(match[1]) + 1}.proj."),
        (r"^\.embeds\.(\d)\.1\.", lambda match: f".patch_embed{int(match[1]) + 1}.norm."),
        (r"^\.(block|norm)s\.(\d)\.", lambda match: f".{match[1]}{int(match[2]) + 1}."),
        (r"\.strips\.(\d)\.(\d)\.", lambda match: f".spatial_gating_unit.conv{match[1]}_{int(match[2]) + 1}."),
        (r"\.local\.", ".spatial_gating_unit.conv0."),
        (r"\.mix\.", ".spatial_gating_unit.conv3."),
    ),
    "hrnet": (
        (r"^\.stem\.(\d)\.(conv|bn)\.", lambda match: f".{match[2]}{int(match[1]) + 1}."),
        (r"^\.narrow\.", ".transition1.0."),
        (r"^\.transitions\.(\d)\.", lambda match: f".transition{int(match[1]) + 1}.{int(match[1]) + 1}.0."),
        (r"^\.stages\.(\d)\.", lambda match: f".stage{int(match[1]) + 2}."),
        (r"\.conv\.", ".0."),
        (r"\.bn\.", ".1."),
    ),
    "ddrnet": ((r"^\.context\.", ".context_branch_layers."), (r"^\.detail\.", ".spatial_branch_layers."), *_BILATERAL),
    "pidnet": (
        (r"^\.detail\.", ".p_branch_layers."),
        (r"^\.context\.", ".i_branch_layers."),
        (r"^\.boundary\.", ".d_branch_layers."),
        (r"\.downsample\.0\.", ".downsample.conv."),
        (r"\.downsample\.1\.", ".downsample.bn."),
        *_BILATERAL,
    ),
    "stdc": (
        (r"^\.stages\.", ".backbone.stages."),
        (r"^\.refinements\.(\d)\.", r".arms.\1.conv_layer."),
        (r"^\.gates\.(\d)\.", r".arms.\1.atten_conv_layer.1."),
        (r"^\.fusion\.", ".ffm.conv0."),
        (r"^\.fusion_gate\.0\.", ".ffm.attention.1.conv."),
        (r"^\.fusion_gate\.2\.", ".ffm.attention.2.conv."),
    ),
}
"""For each layout, the rules that turn a name of the backbone's state dict, after a dot, into mmsegmentation's."""
