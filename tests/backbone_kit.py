"""Tiny backbones, and helpers for comparing them with other libraries' models."""

from functools import partial

import torch

from anysize.models.backbones.convnext import ConvNeXt
from anysize.models.backbones.resnet import ResNet
from anysize.models.backbones.simple import UNet
from anysize.models.backbones.swin import Swin
from anysize.models.backbones.vit import ViT

vit = partial(ViT, width=16, depth=4, heads=2, patch=8, grid=(4, 4), out_indices=(0, 1, 2, 3))
TINY = {
    "swin": partial(Swin, width=8, depths=(2, 2, 2, 2), heads=(1, 2, 2, 4), window=4),
    "vit": partial(vit, final_norm="last"),
    "mae": partial(vit, relative=True, layer_scale=1.0),
    "beit": partial(vit, absolute=False, relative=True, qkv_bias="qv", layer_scale=0.1),
    "dinov2": partial(vit, layer_scale=1.0, final_norm="all"),
    "convnext": partial(ConvNeXt, widths=(8, 16, 24, 32), depths=(1, 2, 1, 1)),
    "resnet": partial(ResNet, depth=18, width=4, stem_width=4, stem_output=True),
    "resnetv1d": partial(ResNet, width=2, stem_width=8, deep_stem=True, avg_down=True, drop_path=0.1),
    "unet": partial(UNet, width=2),
}


@torch.no_grad()
def randomised(module):
    """`module` in evaluation mode with no tensor left at 0 or 1, where a wrong mapping could hide."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith("running_var") or (name.endswith("weight") and tensor.ndim == 1):
                tensor.copy_(0.7 + 0.2 * noise.abs())
            else:
                tensor.copy_(noise / tensor[0].numel() ** 0.5 if name.endswith("weight") else 0.5 * noise)
    return module.eval()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def loaded(backbone, weights, folder):
    """`backbone` in evaluation mode, after `weights` came to it through a file."""
    torch.save(weights, folder / "weights.pth")
    backbone.load_pretrained(str(folder / "weights.pth"))
    return backbone.eval()


def assert_same(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
