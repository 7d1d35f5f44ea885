"""Padding, tiling and cropping around a module."""

from collections import namedtuple
from dataclasses import dataclass
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import own_networks as own
from anysize import InputError, probe, wrap

sizes = st.tuples(st.integers(1, 130), st.integers(1, 130))


@cache
def wrapped(build):
    torch.manual_seed(0)
    return wrap(build().eval())


def fixed_and_local():
    net = own.Checking(lambda height, width: (height, width) == (48, 64))
    return nn.Sequential(net, nn.Conv2d(2, 2, 3, padding=1))


def small_transformer():
    return own.Transformer(3, 5, 8)


def small_table():
    return own.cut_table(40, 70)


def one_over():
    return own.Checking(lambda height, width: height % 8 == width % 8 == 1)


def overgrown():
    return nn.ConvTranspose2d(3, 2, 5)


@pytest.mark.parametrize(
    "build", [own.UNet, own.hourglass, own.square, own.Unpadded, small_transformer, small_table, one_over, overgrown]
)
@settings(max_examples=12)
@given(size=sizes)
def test_any_size_gives_that_size_and_gradients(build, size):
    net = wrapped(build)
    net.zero_grad()
    images = torch.randn(2, net.contract.channels, *size, requires_grad=True)
    result = net(images)
    assert result.shape[2:] == size
    result.square().sum().backward()
    assert images.grad.isfinite().all()
    assert all(parameter.grad is not None for parameter in net.parameters())


@pytest.mark.parametrize(
    ("build", "size"), [(own.UNet, (8, 20)), (small_transformer, (24, 40)), (own.discriminator, (50, 70))]
)
def test_an_accepted_size_is_exact(build, size):
    images = torch.randn(2, 3, *size)
    assert torch.equal(wrapped(build)(images), wrapped(build).module(images))


def test_padding_lies_right_and_below():
    net, images = wrapped(own.UNet), torch.randn(1, 3, 9, 14)
    assert torch.equal(net(images), net.module(F.pad(images, (0, 2, 0, 3)))[..., :9, :14])


def test_unpadded_convolutions_are_given_their_margin():
    net, images = wrapped(own.Unpadded), torch.randn(1, 1, 40, 60)
    torch.testing.assert_close(net(images)[..., 12:-12, 12:-12], net.module(images))
    net, images = wrapped(overgrown), torch.randn(1, 3, 7, 9)
    torch.testing.assert_close(net(images), net.module(images)[..., 2:-2, 2:-2])


@given(sizes)
def test_tiles_equal_one_pass_of_a_local_network_in_values_and_gradients(size):
    net, images = wrapped(fixed_and_local), torch.randn(1, 3, *size, requires_grad=True)
    first, second = net.module
    # Where the image is smaller than a tile, the second layer sees the first one's bias beyond the edge.
    padded = F.pad(images, (0, max(64 - size[1], 0), 0, max(48 - size[0], 0)))
    results = net(images), second(nn.Conv2d.forward(first, padded))[..., : size[0], : size[1]]
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)
    gradients = (torch.autograd.grad(result.square().mean(), [images, second.weight]) for result in results)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_the_discriminator_takes_a_small_mask():
    assert wrapped(own.discriminator)(torch.randn(2, 3, 28, 28)).shape == (2, 1, 1, 1)


def test_one_small_image_trains_through_batch_norm():
    net = nn.Sequential(own.Checking(lambda h, w: h % 8 == w % 8 == 0), nn.MaxPool2d(8), nn.BatchNorm2d(2))
    assert wrap(net).train()(torch.randn(1, 3, 5, 5)).shape == (1, 2, 1, 1)


Pair = namedtuple("Pair", "coarse labels")


@dataclass(frozen=True)
class Result:
    out: torch.Tensor
    more: dict


@pytest.mark.parametrize("allowed", [lambda h, w: h % 16 == w % 16 == 0, lambda h, w: (h, w) == (32, 48)])
def test_every_map_of_a_result_is_fitted_and_its_types_are_kept(allowed):
    def many(x):
        return Result(x, {"pair": Pair(x[..., ::4, ::4], x.argmax(1)), "whole": [torch.ones(1, 5)], "text": "kept"})

    net, images = own.Function(many), torch.randn(1, 3, 70, 101)
    net.conv = own.Checking(allowed)
    result, expected = wrap(net)(images), many(nn.Conv2d.forward(net.conv, images))
    assert (type(result), type(result.more["pair"]), result.more.pop("text")) == (
        Result,
        Pair,
        expected.more.pop("text"),
    )
    torch.testing.assert_close(vars(result), vars(expected))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("always", [False, True])
def test_scores_are_logits_whenever_the_module_applies_its_softmax(always, training):
    net = own.Function(lambda x: x.softmax(1) if always or not net.training else x)
    images = torch.randn(2, 3, 5, 7)
    torch.testing.assert_close(wrap(net).train(training).scores(images).softmax(1), net.conv(images).softmax(1))


def test_a_module_that_returns_no_scores_in_training_is_an_input_error():
    net = own.Function(lambda x: {"loss": x.mean()} if net.training else x)
    with pytest.raises(InputError, match="in training mode, Function returns no map with 2 channels"):
        wrap(net).train().scores(torch.randn(2, 3, 5, 7))


def test_a_wrapped_module_probes_as_taking_any_size():
    result = probe(wrapped(own.UNet))
    assert (result.multiple, result.minimum) == ([1, 1], [1, 1])


def test_bad_arguments_are_input_errors():
    with pytest.raises(InputError, match="not its class"):
        wrap(own.UNet)
    with pytest.raises(InputError, match="Choose from: 0, 1"):
        wrap(own.Function(lambda x: (x, x)), output="out")
    with pytest.raises(InputError, match=r"\(N, C, H, W\)"):
        wrapped(own.UNet)(torch.zeros(3, 8, 8))


def smp_linknet():
    smp = pytest.importorskip("segmentation_models_pytorch")
    return smp.Linknet("resnet18", encoder_depth=3, encoder_weights=None, classes=2)


def monai_unet():
    return pytest.importorskip("monai.networks.nets").UNet(2, 1, 2, (4, 4, 4), (2, 2))


def torchvision_lraspp():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation import LRASPP

    layers = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 4, 4, 4))
    return LRASPP(IntermediateLayerGetter(layers, {"0": "low", "1": "high"}), 4, 4, 2, 4)


def torchvision_vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(32, 16, 1, 2, 8, 8, num_classes=2)


def transformers_segformer():
    transformers = pytest.importorskip("transformers")
    stages = {"depths": [1, 1], "hidden_sizes": [8, 8], "num_attention_heads": [1, 1], "num_encoder_blocks": 2}
    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**stages, decoder_hidden_size=8))


@pytest.mark.parametrize(
    ("build", "multiple", "minimum", "pick", "shape"),
    [
        (smp_linknet, 8, 8, lambda result: result, (2, 2, 21, 75)),
        (monai_unet, 4, 8, lambda result: result, (2, 2, 21, 75)),
        (torchvision_lraspp, 1, 16, lambda result: result["out"], (2, 2, 21, 75)),
        (torchvision_vit, 32, 32, lambda result: result, (2, 2)),
        (transformers_segformer, 1, 29, lambda result: result.logits, (2, 2, 6, 19)),
    ],
)
def test_networks_of_other_libraries(build, multiple, minimum, pick, shape):
    net = wrapped(build)
    assert [(side.multiple, side.minimum) for side in net.contract.sides] == [(multiple, minimum)] * 2
    images = torch.randn(2, net.contract.channels, 21, 75, requires_grad=True)
    result = pick(net(images))
    assert result.shape == shape
    result.sum().backward()
    assert images.grad is not None
    accepted = torch.randn(1, net.contract.channels, 32, 32)
    assert torch.equal(pick(net(accepted)), pick(net.module(accepted)))
