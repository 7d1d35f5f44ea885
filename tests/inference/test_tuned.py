import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from anysize.inference.tuned import GraphReplay, tune
from anysize.models.network import build_network, fill_defaults
from anysize.models.settings import ModelSettings
from anysize.ops import memory
from anysize.ops.tuning import plain

RESNET = {"kind": "resnet", "depth": 18, "blocks": (1, 1), "strides": (1, 2), "dilations": (1, 1)}
RESNET |= {"out_indices": (0, 1), "stem_width": 8}


def stirred(module):
    """In evaluation mode, with norms that do something."""
    torch.manual_seed(0)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                if values is not None:
                    values.data.uniform_(0.5, 1.5)
    return module.eval()


def norms_run(network, images):
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        network(images)
    return sum(event.name == "aten::batch_norm" for event in profile.events())


def assert_agree(twin, network, images):
    with torch.no_grad():
        with plain():
            expected = network(images)
        torch.testing.assert_close(twin(images), expected, rtol=0, atol=2e-5 * expected.abs().max())


@pytest.mark.parametrize("head", [{"kind": "unet", "width": 4}, {"kind": "upernet", "width": 32}])
def test_the_twin_agrees_and_follows_the_weights(head):
    network = stirred(build_network(fill_defaults(ModelSettings(name="tiny", backbone=RESNET, head=head)), 3, 5))
    images, before = torch.randn(1, 3, 128, 136), copy.deepcopy(network.state_dict())
    twin = tune(network)
    assert_agree(twin, network, images)
    assert norms_run(twin, images) < norms_run(network, images) / 1.5
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    for weight in network.state_dict().values():
        weight.mul_(2)
    assert_agree(twin, network, images)


def test_only_a_norm_that_alone_follows_a_convolution_is_folded():
    class Shortcut(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

        def forward(self, planes):
            planes = self.conv1(planes)
            return planes + self.bn1(planes)

    reflecting = nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")
    unfixed = nn.BatchNorm2d(4, track_running_stats=False)
    layers = reflecting, nn.BatchNorm2d(4, affine=False), nn.LeakyReLU(), Shortcut(), nn.Conv2d(4, 4, 1), unfixed
    network, images = stirred(nn.Sequential(*layers)), torch.randn(1, 3, 9, 9)
    assert_agree(tune(network), network, images)
    assert norms_run(tune(network), images) == 2
    reflecting.register_forward_hook(lambda *_: None)
    assert tune(network) is network


@pytest.mark.parametrize("width", [10, 11])
def test_strips_join_without_seams(width, monkeypatch):
    monkeypatch.setattr(memory, "VALUES_PER_STRIP", 0)
    layers, heights = nn.Sequential(nn.Conv2d(5, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1)), []

    def merge(coarse, fine):
        heights.append(fine.shape[2])
        return layers(torch.cat([F.interpolate(coarse, fine.shape[2:], mode="bilinear"), fine], dim=1))

    coarse, fine = torch.randn(2, 3, 129, 5), torch.randn(2, 2, 258, width)
    with torch.no_grad():
        torch.testing.assert_close(memory.run_in_strips(merge, coarse, fine), merge(coarse, fine))
    assert heights == [68, 72, 72, 70, 6, 258]


def doubled(images):
    return [2 * images]


def test_a_recording_serves_only_its_own_shape():
    replays = []
    replayed = GraphReplay(doubled, lambda features, _: lambda images: replays.append(len(images)) or features(images))
    for shape in [(2, 1, 3, 3)] * 7 + [(1, 1, 3, 3), (2, 1, 3, 3), (2, 1, 4, 4)] + [(2, 1, 3, 3)] * 7:
        images = torch.randn(shape)
        assert replayed(images)[0].equal(2 * images)
    assert replays == [2] * 4


def test_a_recording_that_is_wrong_is_given_up():
    replayed = GraphReplay(doubled, lambda features, example: lambda _: features(example))
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        for images in torch.randn(8, 1, 1, 3, 3):
            assert replayed(images)[0].equal(2 * images)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.filterwarnings("error:The network runs without")
def test_a_cuda_graph_gives_the_same_features():
    settings = ModelSettings(name="tiny", backbone=RESNET, head={"kind": "fpn"})
    network = stirred(build_network(fill_defaults(settings), 3, 5)).cuda()
    replayed = GraphReplay(tune(network).features)
    with torch.no_grad():
        for images in torch.randn(8, 2, 3, 64, 64, device="cuda"):
            torch.testing.assert_close(replayed(images), network.features(images), rtol=0.02, atol=0.05)
