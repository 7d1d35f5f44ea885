"""Tiny Mask2Former models of transformers."""

import torch
import transformers

STAGES = {"out_features": ["stage1", "stage2", "stage3", "stage4"]}
SWIN = {"model_type": "swin", "embed_dim": 8, "depths": [2, 2, 2, 2], "num_heads": [1, 2, 2, 4], "window_size": 4}
RESNET = {"model_type": "resnet", "embedding_size": 6, "hidden_sizes": [8, 16, 32, 64], "depths": [1, 2, 1, 1]}
DINOV2 = {"model_type": "dinov2", "hidden_size": 16, "num_hidden_layers": 5, "num_attention_heads": 2, "image_size": 56}
HEAD = {
    "feature_size": 64,
    "hidden_dim": 64,
    "mask_feature_size": 24,
    "encoder_feedforward_dim": 48,
    "dim_feedforward": 40,
    "encoder_layers": 2,
    "decoder_layers": 5,
    "num_attention_heads": 4,
    "num_queries": 9,
    "id2label": {0: "sky", 1: "Straße", 2: "tree"},
}


def random_peer(backbone, **head):
    torch.manual_seed(0)
    backbone_config = transformers.AutoConfig.for_model(**STAGES | backbone)
    config = transformers.Mask2FormerConfig(backbone_config=backbone_config, **HEAD | head)
    peer = transformers.Mask2FormerForUniversalSegmentation(config).eval()
    for name, value in peer.state_dict().items():
        if value.ndim > 1:
            value.normal_(std=value[0].numel() ** -0.5)
        elif value.is_floating_point() and not name.startswith("criterion"):
            value.uniform_(-0.3, 0.3).add_(name.endswith(("weight", "running_var", "lambda1")))
    return peer
