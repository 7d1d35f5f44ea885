"""A user's module through train, load, predict and evaluate."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import anysize
import own_networks as own
from anysize import wrap
from anysize.cli import app
from dots import write_dots
from drawn import noise, write_discs

QUICK = {"augment.crop": 32, "train.batch": 4, "train.lr": 0.03}


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("discs"))


@pytest.fixture(scope="module")
def trained(discs, tmp_path_factory):
    torch.manual_seed(0)
    net = own.UNet(channels=1, width=8)
    return net, anysize.train(discs, model=wrap(net), out=tmp_path_factory.mktemp("run"), steps=60, set=QUICK)


def predicted(net, pixels, folder, **options):
    Image.fromarray(pixels).save(folder / "image.png")
    (written,) = anysize.predict(net, folder / "image.png", folder / "out", **options)
    return np.asarray(Image.open(written))


def as_input(pixels):
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


def test_a_module_is_trained_in_place_and_then_predicts_as_its_run(trained, discs):
    net, model = trained
    assert model.evaluate(discs).miou > 80
    assert anysize.evaluate(net, discs).miou == model.evaluate(discs).miou
    assert set(np.unique(anysize.load(net).predict(discs / "images/validation/1000.bmp").labels)) == {0, 100, 200}


def test_its_folder_opens_only_with_the_module(trained, discs):
    _, model = trained
    with pytest.raises(anysize.InputError, match=r"your own UNet.*module=net"):
        anysize.load(model.folder)
    with pytest.raises(anysize.InputError, match="does not fit"):
        anysize.load(model.folder, module=own.UNet(channels=1, width=4))
    opened = anysize.load(model.folder, module=own.UNet(channels=1, width=8))
    pixels = noise(37, 61)
    assert np.array_equal(opened.predict(pixels, scores=True).scores, model.predict(pixels, scores=True).scores)


def test_a_run_resumes_with_the_module(discs, tmp_path):
    anysize.train(discs, model=own.UNet(), out=tmp_path, steps=2, set=QUICK)
    with pytest.raises(anysize.InputError, match="your own UNet"):
        anysize.train(discs, out=tmp_path, steps=3, resume=True)
    assert anysize.train(discs, model=own.UNet(), out=tmp_path, steps=3, resume=True).plan.train.steps == 3


def test_a_module_trains_for_keypoints_at_its_own_stride(tmp_path):
    data = tmp_path / "dots"
    write_dots(data, [(60, 72)] * 4)
    net = nn.Conv2d(1, 2, 4, 2, 1)
    before = net.weight.clone()
    model = anysize.train(data, model=net, out=tmp_path / "run", steps=2, set=QUICK)
    assert (model.plan.task, model.network.head.stride) == ("keypoints", 2)
    assert not torch.equal(net.weight, before)


def test_the_command_prints_one_object(capsys):
    arguments = ["probe", f"{own.__file__}:discriminator", "--size", "28x64", "--json"]
    app(arguments, standalone_mode=False)
    found = json.loads(capsys.readouterr().out)
    assert (found["minimum"], found["failure"]["nearest"]) == ([48, 48], [[48, 64]])


def test_a_fixed_module_trains_on_its_own_size(discs, tmp_path):
    plan = anysize.train(discs, model=own.Transformer(4, 6, 4), out=tmp_path, steps=2).plan
    assert plan.augment.crop == plan.inference.tile == (16, 24)


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (own.UNet(classes=5), {}, "5 output channels, and the data has 3 classes"),
        (own.Flattening(), {}, "does not give a score for each class"),
        (own.UNet(), {"devices": 2}, "torchrun"),
    ],
)
def test_what_cannot_be_trained_is_refused(discs, tmp_path, net, options, message):
    with pytest.raises(anysize.InputError, match=message):
        anysize.train(discs, model=net, out=tmp_path, steps=1, **options)


def test_tiled_prediction_equals_the_module_on_the_whole_padded_image(tmp_path):
    torch.manual_seed(1)
    net, pixels = own.UNet().eval(), noise(150, 203, 3)
    with torch.no_grad():
        net.last.bias -= net(as_input(noise(32, 32, 3))).mean((0, 2, 3))
        expected = net(F.pad(as_input(pixels), (0, 1, 0, 2)))[0, :, :150, :203].argmax(0)
    assert len(expected.unique()) == 3
    assert (predicted(wrap(net), pixels, tmp_path, tile=128, stride=64) == expected.numpy()).mean() > 0.999


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_one_channel_is_two_classes_with_or_without_a_sigmoid(tmp_path, last):
    conv, pixels = nn.Conv2d(1, 1, 1, bias=False), noise(21, 34)
    nn.init.ones_(conv.weight)
    net = wrap(nn.Sequential(conv, last), input={"mean": [100.5], "std": [50]})
    assert np.array_equal(predicted(net, pixels, tmp_path), pixels > 100)


def test_a_view_in_the_module_meets_contiguous_tensors(tmp_path):
    net, pixels = own.Function(lambda x: x.view(len(x), -1).view(x.shape)[:, :2]), noise(64, 64, 3)
    net.conv = nn.Sequential(nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, 3, padding=1))
    assert (predicted(net, pixels, tmp_path) == net(as_input(pixels))[0].argmax(0).numpy()).mean() > 0.999


def test_a_bare_module_is_scored_on_the_classes_in_order(discs):
    conv = nn.Conv2d(1, 3, 1)
    levels = torch.tensor([30, 120, 220]) / 255
    conv.load_state_dict({"weight": 2 * levels.view(3, 1, 1, 1), "bias": -(levels**2)})
    assert anysize.evaluate(wrap(conv), discs).miou > 99
