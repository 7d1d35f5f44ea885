import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import anysize
from anysize.ops.fields import ProjectedField
from anysize.tiling import sweep
from drawn import noise, random_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"))


@given(
    st.integers(1, 90),
    st.integers(1, 90),
    st.sampled_from([None, 17, "24x40", 200]),
    st.sampled_from([None, 0.3, 1.5]),
    st.booleans(),
)
@settings(max_examples=30)
def test_any_size_in_gives_that_size_out(model, height, width, tile, scale, tta):
    labels = model.predict(noise(height, width, 3), tile=tile, scale=scale, tta=tta and scale != 1.5).labels
    assert labels.shape == (height, width)
    assert set(np.unique(labels)) <= {0, 100, 200}


@pytest.mark.parametrize("size", [(1, 1), (1, 40_000), (40_000, 1)])
def test_extreme_shapes(model, size):
    assert model.predict(noise(*size, 3), scale=0.9, whole=True).labels.shape == size


@given(st.integers(60, 170), st.integers(60, 170))
@settings(max_examples=10)
def test_tiles_with_a_full_halo_equal_one_pass(model, height, width):
    image = noise(height, width, 3)
    whole = model.predict(image, whole=True, scores=True)
    tiled = model.predict(image, tile=80, stride=32, set={"inference.halo": 24}, scores=True)
    np.testing.assert_allclose(tiled.scores, whole.scores, atol=1e-4)
    assert len(np.unique(whole.labels)) == 3


def test_a_whole_pass_is_the_network_on_the_normalised_image(model):
    image = noise(36, 44, 3)
    with torch.no_grad():
        expected = model.network((torch.from_numpy(image).permute(2, 0, 1)[None] - 128.0) / 64)[0]
    result = model.predict(Image.fromarray(image), scores=True)
    np.testing.assert_allclose(result.scores, expected, atol=1e-4)
    np.testing.assert_allclose(result.probabilities, expected.softmax(0), atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"scale": 0.6}, {"tta": True}])
def test_the_block_size_does_not_change_the_result(model, options, monkeypatch):
    image = noise(70, 150, 3)
    expected = model.predict(image, tile=24, scores=True, **options).scores
    for name, value in (("BLOCK_BYTES", 3000), ("MAX_BYTES_PER_VIEW", 0), ("STRIPE_STEP", 16)):
        monkeypatch.setattr(sweep, name, value)
    np.testing.assert_allclose(model.predict(image, tile=24, scores=True, **options).scores, expected, atol=1e-5)


def test_each_tile_runs_once_and_scores_come_in_small_blocks(tmp_path, monkeypatch):
    model = random_model(tmp_path, values=range(150))
    monkeypatch.setattr(sweep, "BLOCK_BYTES", 1 << 20)
    tiles, blocks, read = [], [], ProjectedField.read
    model.network.backbone.register_forward_hook(lambda *_: tiles.append(1))
    monkeypatch.setattr(ProjectedField, "read", lambda *given: blocks.append(read(*given)) or blocks[-1])
    model.predict(noise(160, 208, 3), tile=64, stride=48)
    assert len(tiles) == 3 * 4
    assert max(block.numel() * 4 for block in blocks) <= 1 << 20


def test_augmentation_is_the_mean_of_unflipped_views(model):
    image = noise(32, 48, 3)
    views = [model.predict(image, scores=True).probabilities]
    views.append(model.predict(image[:, ::-1], scores=True).probabilities[:, :, ::-1])
    result = model.predict(image, tta=True, set={"inference.tta_scales": [1]}, scores=True)
    np.testing.assert_allclose(result.scores, np.mean(views, axis=0), atol=1e-5)


def test_the_training_scale_is_used_and_undone(tmp_path):
    model = random_model(tmp_path, data__scale=0.5)
    small = noise(24, 32, 3)
    expected = torch.from_numpy(model.predict(small, scale=1, scores=True).scores)[None]
    result = model.predict(small.repeat(2, 0).repeat(2, 1), scores=True)
    np.testing.assert_allclose(
        result.scores, torch.nn.functional.interpolate(expected, scale_factor=2, mode="bilinear")[0], atol=1e-4
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_close(model, precision):
    image = noise(24, 24, 3)
    assert (model.predict(image, precision=precision).labels == model.predict(image).labels).mean() > 0.95


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_agrees_with_the_cpu(tmp_path):
    model, image = random_model(tmp_path), noise(300, 400, 3)
    labels = [model.predict(image, tile=64, tta=True, device=device).labels for device in ("cpu", "cuda")]
    assert (labels[0] == labels[1]).mean() > 0.97


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tile": "big"}, "HxW"),
        ({"tile": 0}, "greater than 0"),
        ({"tile": 32, "stride": 64}, "leaves gaps"),
        ({"tile": 32, "whole": True}, "--whole"),
        ({"scale": -1}, "data.scale"),
        ({"device": "cuda:99"}, "no device"),
        ({"precision": "int4"}, "fp32"),
        ({"tiles": 3}, "Did you mean 'tile'"),
        ({"set": ["train.lr=1"]}, "after training"),
    ],
)
def test_bad_options_are_named(model, options, words):
    with pytest.raises(anysize.InputError, match=words):
        model.predict(noise(8, 8, 3), **options)


def test_scores_that_are_not_finite_are_not_turned_into_labels(tmp_path):
    model = random_model(tmp_path)
    model.network.head.classifier.bias.data[1] = float("nan")
    with pytest.raises(anysize.InputError, match="not finite"):
        model.predict(noise(8, 8, 3))
