"""What every backbone and neck promises."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anysize.errors import InputError
from anysize.models.backbones import swin, transformer, vit
from anysize.models.backbones.base import DropPath
from anysize.models.backbones.simple import PlainEncoder
from anysize.models.necks import MultiLevelNeck, PyramidNeck
from anysize.models.network import build_network
from anysize.models.settings import ModelSettings
from backbone_kit import TINY, assert_same, loaded, noise, randomised

each_backbone = pytest.mark.parametrize("name", TINY)


def score(features):
    return sum((maps.float() * noise(*maps.shape)).mean() for maps in features)


def gradients(backbone, images):
    backbone.zero_grad()
    torch.manual_seed(0)
    score(backbone(images)).backward()
    return {name: parameter.grad for name, parameter in backbone.named_parameters()}


def assert_follows(spec, features, height, width):
    assert [maps.shape[1] for maps in features] == list(spec.channels)
    for maps, stride in zip(features, spec.strides, strict=True):
        assert maps.isfinite().all()
        for cells, side in zip(maps.shape[2:], (height, width), strict=True):
            assert cells >= 1
            assert abs(cells * stride - side) < (1 if side % spec.multiple == 0 else spec.multiple)


@each_backbone
@settings(max_examples=6)
@given(st.integers(0, 70), st.integers(0, 70), st.sampled_from([1, 3, 5]), st.booleans())
def test_any_size_and_band_count_runs(name, extra_height, extra_width, bands, training):
    backbone = TINY[name](bands).train(training)
    height, width = backbone.spec.minimum + extra_height, backbone.spec.minimum + extra_width
    assert backbone.spec.bands == bands
    assert_follows(backbone.spec, backbone(noise(1, bands, height, width)), height, width)


@each_backbone
def test_memory_layout_and_batch_mates_do_not_change_features(name):
    backbone, images = randomised(TINY[name](3)), noise(2, 3, 37, 50)
    alone = backbone(images[1:])
    together = backbone.to(memory_format=torch.channels_last)(images.to(memory_format=torch.channels_last))
    assert_same([maps[1:] for maps in together], alone)


@each_backbone
def test_checkpointing_after_inference_changes_neither_gradients_nor_statistics(name):
    plain, images = randomised(TINY[name](3)), noise(2, 3, 45, 67)
    with torch.inference_mode():
        plain(images)
    thrifty = copy.deepcopy(plain.train())
    thrifty.set_checkpointing(True)
    expected = gradients(plain, images)
    assert all(gradient is not None for gradient in expected.values())
    assert_same(gradients(thrifty, images), expected)
    statistics = [{key: value for key, value in b.named_buffers() if "running" in key} for b in (thrifty, plain)]
    assert_same(*statistics)


def kept_for_backward(backbone, images):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backbone(images)
    return sum(sizes.values())


@each_backbone
def test_checkpointing_keeps_less(name):
    backbone, images = TINY[name](3), noise(2, 3, 64, 64)
    everything = kept_for_backward(backbone, images)
    backbone.set_checkpointing(True)
    assert kept_for_backward(backbone, images) < 0.6 * everything


@each_backbone
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(name, dtype):
    backbone, images = randomised(TINY[name](3)), noise(2, 3, 37, 50)
    with torch.autocast("cpu", dtype):
        features = backbone(images)
    for half, full in zip(features, backbone(images), strict=True):
        assert (half - full).norm() < 0.1 * full.norm()


@each_backbone
def test_only_learnt_values_are_saved_and_each_has_a_depth(name):
    backbone = TINY[name](3)
    assert all("running_" in key or "tracked" in key for key, _ in backbone.named_buffers())
    depths = backbone.layer_depths()
    assert depths.keys() == dict(backbone.named_parameters()).keys()
    stem = next(key for key, value in backbone.named_parameters() if value.ndim == 4 and value.shape[1] == 3)
    assert set(depths.values()) == set(range(1, depths[stem] + 1))


def test_transformer_depths_count_layers_from_the_top():
    depths = TINY["mae"](3).layer_depths()
    assert [depths[key] for key in ("pos_embed", "cls_token", "layers.0.gamma_1", "layers.3.ln1.bias")] == [5, 5, 4, 1]


@each_backbone
def test_own_weights_load_for_other_bands_and_keep_the_answer_to_grey(name, tmp_path):
    source, grey = randomised(TINY[name](3)), noise(1, 1, 40, 33)
    weights = {f"backbone.{key}": value for key, value in source.state_dict().items()} | {"head.bias": noise(2)}
    for bands in (1, 5):
        backbone = loaded(TINY[name](bands), weights, tmp_path)
        assert_same(backbone(grey.expand(-1, bands, -1, -1)), source(grey.expand(-1, 3, -1, -1)))


@pytest.mark.parametrize("name", ["swin", "mae", "beit"])
def test_working_in_chunks_changes_nothing(name, monkeypatch):
    backbone, images = randomised(TINY[name](3)), noise(2, 3, 53, 70)
    whole, whole_gradients = backbone(images), gradients(backbone, images)
    for module in (transformer, swin, vit):
        monkeypatch.setattr(module, "MAX_CHUNK_VALUES", 2500)
    with torch.no_grad():
        assert_same(backbone(images), whole)
    assert_same(gradients(backbone, images), whole_gradients)


def test_training_on_a_large_grid_never_holds_the_bias_of_every_pair(monkeypatch):
    monkeypatch.setattr(vit, "MAX_CHUNK_VALUES", 2**17)
    backbone = TINY["beit"](1, patch=2, depth=1, out_indices=(0,))
    assert kept_for_backward(backbone, noise(1, 1, 80, 80)) < 4 * 2 * 40**4 / 5


def test_stochastic_depth_drops_whole_images_and_keeps_the_mean():
    torch.manual_seed(0)
    kept = DropPath(0.25)(torch.ones(4000, 2, 3))
    assert (kept == kept[:, :1, :1]).all()
    assert (kept == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert kept.mean().item() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(
    ("name", "options", "frozen"),
    [
        ("resnet", {"frozen_stages": 1}, ("stem", "layer1")),
        ("swin", {"frozen_stages": 1}, ("patch_embed", "stages.0", "norm0")),
        ("convnext", {"frozen_stages": 1}, ("downsample_layers.0", "stages.0")),
    ],
)
def test_frozen_stages_neither_learn_nor_drift(name, options, frozen):
    backbone = TINY[name](3, **options).train()
    before = copy.deepcopy(backbone.state_dict())
    for key, gradient in gradients(backbone, noise(2, 3, 64, 64)).items():
        assert (gradient is None) == key.startswith(frozen)
    assert all(torch.equal(value, before[key]) for key, value in backbone.named_buffers() if key.startswith(frozen))


def test_norm_eval_fixes_statistics_but_not_scales():
    backbone = TINY["resnet"](3, norm_eval=True).train()
    assert gradients(backbone, noise(2, 3, 32, 32))["stem.1.weight"] is not None
    assert not any(value.any() for key, value in backbone.named_buffers() if key.endswith("running_mean"))


def test_resnet_dilations_follow_the_options():
    def dilations(**options):
        backbone = TINY["resnetv1d"](3, strides=(1, 2, 1, 1), dilations=(1, 1, 2, 4), **options)
        assert backbone.spec.strides == (4, 8, 8, 8)
        return [block.conv2.dilation[0] for block in (*backbone.layer3[:2], *backbone.layer4)]

    assert dilations() == [2, 2, 4, 4, 4]
    assert dilations(contract_dilation=True) == [1, 2, 2, 4, 4]
    assert dilations(multi_grid=(1, 2, 4)) == [2, 2, 1, 2, 4]


@pytest.mark.parametrize(
    ("make", "taps", "strides"),
    [
        (PyramidNeck, (0, 1, 2, 3), (2, 4, 8, 16)),
        (lambda spec: PyramidNeck(spec, finest=2), (0, 1, 2, 3), (4, 8, 16, 32)),
        (PyramidNeck, (1, 2, 3), (2, 4, 8)),
        (lambda spec: MultiLevelNeck(spec, width=4), (0, 1, 2, 3), (2, 4, 8, 16)),
        (lambda spec: MultiLevelNeck(spec, width=4), (3,), (2, 4, 8, 16)),
    ],
)
def test_necks_give_the_pyramid_that_they_declare(make, taps, strides):
    backbone = TINY["vit"](5, out_indices=taps)
    neck = make(backbone.spec)
    assert (neck.spec.strides, neck.spec.bands) == (strides, 5)
    for size in [(neck.spec.minimum,) * 2, (45, 71), (64, 96)]:
        assert_follows(neck.spec, neck(backbone(noise(1, 5, *size))), *size)


@pytest.mark.parametrize(
    ("backbone", "head", "message"),
    [
        ({"kind": "swin", "width": 8}, {}, "between 3 heads"),
        ({"kind": "swin", "heads": [3]}, {}, "heads needs 4 entries"),
        ({"kind": "vit", "depth": 2}, {}, "layers 0 to 1"),
        ({"kind": "resnet", "depth": 20}, {}, "depth cannot be 20"),
        ({"kind": "resnet", "multi_grid": [1]}, {}, "multi_grid needs 3"),
        ({"kind": "convnext", "out_indices": [2, 1]}, {}, "must rise"),
        ({"kind": "unet", "width": 2}, {"level": 5}, "from 0 to 4"),
        ({"kind": "unet", "width": 2}, {"kernel": 2}, "must be odd"),
    ],
)
def test_options_that_cannot_be_built_are_named(backbone, head, message):
    with pytest.raises(InputError, match=message):
        build_network(ModelSettings(name="test", backbone=backbone, head={"kind": "fcn", **head}), 3, 2)


def test_checkpointing_leaves_the_plain_encoders_running_statistics_alone():
    images, states = torch.randn(2, 3, 32, 32), []
    for enabled in (False, True):
        torch.manual_seed(0)
        encoder = PlainEncoder(3)
        encoder.set_checkpointing(enabled)
        encoder(images)[-1].sum().backward()
        states.append({name: value for name, value in encoder.state_dict().items() if "running" in name})
    torch.testing.assert_close(*states)
