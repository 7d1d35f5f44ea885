"""The UPerNet, FCN, PSP and DeepLab heads against other implementations of them."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.models import segmentation
from transformers import UperNetConfig
from transformers.models.upernet.modeling_upernet import UperNetHead as TheirUPerNet

from anysize.models.heads.context import DeepLabV3Head, DeepLabV3PlusHead, FCNHead, PSPHead, UPerNetHead
from anysize.models.parts import FeatureSpec
from backbone_kit import assert_same, noise, randomised

SPEC = FeatureSpec((3, 4, 6, 8, 12), (2, 4, 8, 16, 32), 32)
IMAGES = noise(2, 3, 75, 101)
FEATURES = [
    noise(2, width, -(-75 // step), -(-101 // step)) for width, step in zip(SPEC.channels, SPEC.strides, strict=True)
]


def copy_weights(*pairs):
    """For each (target, source): the tensors of two modules that differ only in their names."""
    for target, source in pairs:
        target.load_state_dict(dict(zip(target.state_dict(), source.state_dict().values(), strict=True)))


def resized(maps, like, align_corners):
    return F.interpolate(maps, like.shape[2:], mode="bilinear", align_corners=align_corners)


@pytest.mark.parametrize("align_corners", [False, True])
def test_upernet_matches_transformers(align_corners):
    theirs = randomised(TheirUPerNet(UperNetConfig(hidden_size=8, num_labels=3), list(SPEC.channels[1:])))
    theirs.align_corners = theirs.psp_modules.align_corners = align_corners
    ours = UPerNetHead(SPEC, 3, width=8, align_corners=align_corners).eval()
    copy_weights(*((module, getattr(theirs, name)) for name, module in ours.named_children() if name != "dropout"))
    assert_same(ours(FEATURES, IMAGES), theirs(FEATURES[1:]))


def test_psp_matches_the_pooling_of_transformers():
    theirs = randomised(TheirUPerNet(UperNetConfig(hidden_size=8), [6]))
    ours = PSPHead(SPEC, 3, width=8, level=2).eval()
    copy_weights((ours.psp_modules, theirs.psp_modules), (ours.bottleneck, theirs.bottleneck))
    assert_same(ours.embed(FEATURES, IMAGES), theirs.psp_forward(FEATURES[2:3]))


def test_fcn_matches_torchvision():
    theirs = randomised(segmentation.fcn.FCNHead(12, 5))
    ours = FCNHead(SPEC, 5, width=3, num_convs=1, concat_input=False).eval()
    copy_weights((ours.convs, torch.nn.Sequential(theirs[0], theirs[1])), (ours.classifier, theirs[4]))
    assert_same(ours(FEATURES, IMAGES), theirs(FEATURES[-1]))


def test_fcn_without_convolutions_classifies_the_joined_maps():
    head = FCNHead(SPEC, 5, level=(1, -1), num_convs=0, concat_input=False, align_corners=True).eval()
    joined = torch.cat([FEATURES[1], resized(FEATURES[-1], FEATURES[1], True)], dim=1)
    assert_same(head(FEATURES, IMAGES), head.classifier(joined))


def test_deeplabv3_has_the_branches_of_torchvision():
    theirs = randomised(segmentation.deeplabv3.ASPP(6, (2, 5), 8))
    ours = randomised(DeepLabV3Head(SPEC, 3, width=8, level=2, dilations=(1, 2, 5)))
    copy_weights((ours.image_pool, theirs.convs[-1]), (ours.aspp_modules, theirs.convs[:-1]))
    branches = [theirs.convs[index](FEATURES[2]) for index in (-1, 0, 1, 2)]
    assert_same(ours.embed(FEATURES, IMAGES), ours.bottleneck(torch.cat(branches, dim=1)))


@pytest.mark.parametrize(("options", "level"), [({}, 1), ({"detail_level": 0}, 0), ({"detail_width": 0}, -1)])
def test_deeplabv3plus_decodes_at_the_stride_of_its_detail(options, level):
    assert DeepLabV3PlusHead(SPEC, 3, width=8, **options)(FEATURES, IMAGES).shape[2:] == FEATURES[level].shape[2:]


@pytest.mark.parametrize("kind", [UPerNetHead, FCNHead, PSPHead, DeepLabV3Head, DeepLabV3PlusHead])
def test_a_batch_of_one_trains_every_weight_in_half_precision(kind):
    head = kind(SPEC, 3, width=8).train()
    with torch.autocast("cpu", torch.bfloat16):
        logits = head([maps[:1] for maps in FEATURES], IMAGES[:1])
    logits.float().square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())
