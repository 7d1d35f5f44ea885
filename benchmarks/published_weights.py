"""Load published weights from the hub, and compare the features with those of the weights' own library.

python benchmarks/published_weights.py PHOTOGRAPH [REPOSITORY...]

Each line gives the largest difference over all feature maps, relative to that map's standard deviation.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torch import Tensor

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.models.network import build_network
from anysize.models.parts import Backbone
from anysize.models.registry import parse_model_name

Pairs = Iterator[tuple[Tensor, Tensor]]
ODD, PATCHES_14, PATCHES_16 = (301, 427), (294, 420), (304, 432)


def compare_timm(repository: str, backbone: Backbone, image: Tensor, **options: object) -> Pairs:
    """A classifier has no norms on its earlier maps, so its maps are passed through those of the backbone."""
    model = timm.create_model(repository.removeprefix("timm/"), pretrained=True, features_only=True, **options).eval()
    ours = backbone(image)
    for index, (mine, theirs) in enumerate(zip(ours, model(image)[-len(ours) :], strict=True)):
        normed = getattr(backbone, f"norm{index}", torch.nn.Identity())(theirs)
        yield mine, normed if normed.shape == mine.shape else normed.permute(0, 3, 1, 2)


def compare_swin(repository: str, backbone: Backbone, image: Tensor) -> Pairs:
    """Only the last map has a trained norm. The others are compared through the fresh one that both sides give them."""
    model = transformers.AutoModel.from_pretrained(repository).eval()
    theirs = model.encoder(
        *model.embeddings(image),
        output_hidden_states=True,
        output_hidden_states_before_downsampling=True,
        always_partition=True,
    ).reshaped_hidden_states[1:]
    for index, (mine, other) in enumerate(zip(backbone(image), theirs, strict=True)):
        tokens = other.permute(0, 2, 3, 1)
        tokens = model.layernorm(tokens) if index == 3 else torch.layer_norm(tokens, tokens.shape[-1:])
        yield mine, tokens.permute(0, 3, 1, 2)


def compare_vit(repository: str, backbone: Backbone, image: Tensor, **options: object) -> Pairs:
    tokens = transformers.AutoModel.from_pretrained(repository).eval()(image, **options).last_hidden_state
    mine = backbone(image)[-1]
    yield mine, tokens[:, 1:].mT.unflatten(2, mine.shape[2:])


def compare_mit(repository: str, backbone: Backbone, image: Tensor) -> Pairs:
    model = transformers.AutoModel.from_pretrained(repository).eval()
    yield from zip(backbone(image), model(image, output_hidden_states=True).hidden_states, strict=True)


CASES: dict[str, tuple[str, dict[str, object], Size, Callable[..., Pairs]]] = {
    "microsoft/swin-tiny-patch4-window7-224": ("swin-t", {}, ODD, compare_swin),
    # timm shifts a map before it pads it, so the two agree only on whole windows.
    "timm/swin_tiny_patch4_window7_224.ms_in1k": ("swin-t", {}, (448, 672), partial(compare_timm, img_size=(448, 672))),
    "timm/convnext_tiny.in12k_ft_in1k": ("convnext-t", {}, ODD, compare_timm),
    "timm/convnext_tiny.fb_in22k": ("convnext-t", {}, ODD, compare_timm),
    "facebook/dinov2-small": ("dinov2-s", {"patch": 14}, PATCHES_14, compare_vit),
    "facebook/dinov2-base": ("dinov2-b", {"patch": 14}, PATCHES_14, compare_vit),
    "google/vit-base-patch16-224": (
        "vit-b",
        {"grid": (14, 14), "eps": 1e-12},
        PATCHES_16,
        partial(compare_vit, interpolate_pos_encoding=True),
    ),
    "timm/resnet18.a1_in1k": ("resnet18", {}, ODD, compare_timm),
    "timm/resnet50.a1_in1k": ("resnet50", {}, ODD, compare_timm),
    "timm/mobilenetv2_100.ra_in1k": ("timm/mobilenetv2_100", {"pad": False}, ODD, compare_timm),
    "nvidia/mit-b0": ("mit-b0", {"eps": 1e-5}, ODD, compare_mit),
}
"""For each repository: the backbone of `--model`, further options, the image's size, and the comparison."""


@torch.no_grad()
def main(photograph: str, *repositories: str) -> None:
    transformers.logging.set_verbosity_error()
    print(f"timm {timm.__version__}, transformers {transformers.__version__}")
    for repository in repositories or CASES:
        preset, options, size, compare = CASES[repository]
        model = parse_model_name(f"fpn-{preset}")
        backbone = build_network(model.model_copy(update={"backbone": model.backbone | options}), 3, 2).backbone.eval()
        try:
            backbone.load_pretrained(repository)
        except InputError as error:
            print(f"{repository:45} not compared: {error.cause}")
            continue
        pixels = np.array(Image.open(photograph).convert("RGB").resize(size[::-1]), np.float32)
        image = (torch.from_numpy(pixels).permute(2, 0, 1)[None] - 115) / 58
        difference = max(
            (mine - theirs).abs().max() / theirs.std() for mine, theirs in compare(repository, backbone, image)
        )
        print(f"{repository:45} {size[0]}x{size[1]} {difference:9.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
