import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import anysize
from anysize.data.augment import AugmentSettings
from anysize.data.open import open_dataset
from anysize.data.sampling import Sampler, ViewSampler
from anysize.distributed.world import World
from anysize.formats.settings import DataSettings
from anysize.models.backbones.simple import PlainEncoder
from anysize.training.feature_cache import FEATURE_FOLDER, FeatureCache
from anysize.training.loop import Trainer
from dots import write_dots
from drawn import write_discs
from maskrcnn_kit import write_boxes
from runs import assert_same_run

SMALL = {
    "model.backbone": {"width": 16, "heads": 2, "depth": 2, "out_indices": [0, 1], "grid": [4, 4], "drop_path": 0},
    "model.neck": {"width": 8, "context": 16},
    "train": {"backbone_lr": 0, "cache": {"views": 6, "size": 80}, "batch": 4, "lr": 0.02},
    "augment.crop": 48,
    "data.scale": 1,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("discs"), size=(70, 100))


@pytest.fixture(scope="module")
def dataset(data):
    return open_dataset(DataSettings(path=str(data)))


def view_sampler(dataset, seed=0, crop=(32, 32), may_flip=True, **changes):
    augment = AugmentSettings(crop=(64, 112), scale_range=(0.7, 1.3), vertical_flip=0.5, transpose=0.5, **changes)
    views = Sampler(dataset, DataSettings(), augment, dataset.survey.input, seed)
    return ViewSampler(views, 5, augment, crop, 16, seed, may_flip=may_flip)


@settings(max_examples=25)
@given(st.integers(0, 99), st.sampled_from([(32, 32), (16, 48), (64, 112)]), st.sampled_from([0, 1]))
def test_a_cut_of_a_view_is_the_sample(dataset, seed, crop, share):
    sampler = view_sampler(dataset, seed, crop, rotate=share, class_centred=share)
    sample = sampler.sample(seed)
    view = sampler.render_view(sample.crop.view).transpose(1, 2, 0)
    assert not any(value % 16 for value in sample.crop.window)
    # OpenCV rounds positions to a 32nd of a pixel.
    np.testing.assert_allclose(sample.crop.apply(view, 1), sample.image.transpose(1, 2, 0), atol=0.15)
    cells = view.reshape(4, 16, 7, 16, 1).mean((1, 3))
    expected = sample.image.reshape(crop[0] // 16, 16, crop[1] // 16, 16).mean((1, 3))
    np.testing.assert_allclose(sample.crop.apply(cells, 16)[:, :, 0], expected, atol=0.02)


def test_without_mirrors_no_cut_is_turned(dataset):
    sampler = view_sampler(dataset, may_flip=False)
    assert not any(any(sampler.sample(counter).crop[2:]) for counter in range(20))


def test_features_are_computed_once_and_found_again(dataset, tmp_path):
    backbone, calls = PlainEncoder(1, widths=(4, 4)), []
    backbone.register_forward_hook(lambda *_: calls.append(1))
    sampler = view_sampler(dataset, crop=(64, 112), may_flip=False)
    for _ in range(2):
        cache = FeatureCache(backbone, sampler, tmp_path, torch.device("cpu"), "fp32")
        cache.fill(None, World())
    sample = sampler.sample(0)
    cached = [maps.float() for maps in cache.read([sample.crop])]
    assert len(calls) == 5
    torch.testing.assert_close(cached, backbone(torch.from_numpy(sample.image)[None]), atol=2e-3, rtol=2e-3)


def test_views_that_there_is_no_time_for_are_given_up(dataset, tmp_path):
    sampler = view_sampler(dataset, class_centred=0.5)
    FeatureCache(PlainEncoder(1, widths=(4, 4)), sampler, tmp_path, torch.device("cpu"), "fp32").fill(0, World())
    assert {sampler.sample(counter).crop.view for counter in range(20)} == {0}


def train(data, out, model="linear", set=None, **options):
    changes = SMALL | (set or {})
    return anysize.train(data, out=out, model=f"{model}-dinov2-s-detail", pretrained=False, set=changes, **options)


def test_a_cached_run_learns_without_touching_the_backbone(data, tmp_path):
    first = train(data, tmp_path / "first", steps=1).network.backbone.state_dict()
    model = train(data, tmp_path / "run", steps=80)
    assert model.evaluate(data).miou > 65
    torch.testing.assert_close(model.network.backbone.state_dict(), first, rtol=0, atol=0)
    assert not (tmp_path / "run" / FEATURE_FOLDER).exists()


def test_a_cached_run_resumes_to_the_same_weights(data, tmp_path, monkeypatch):
    train(data, tmp_path / "whole", steps=6, set={"train.checkpoint_every": 2})
    step = Trainer._take_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_take_step", lambda self: 1 / 0 if self._state.step == 5 else step(self))
        train(data, tmp_path / "broken", steps=6, set={"train.checkpoint_every": 2})
    assert len(list((tmp_path / "broken" / FEATURE_FOLDER).iterdir())) == 12
    anysize.train(tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("task", ["instance", "adversarial", "keypoints"])
def test_the_other_tasks_train_on_cached_features(task, tmp_path):
    if task == "keypoints":
        write_dots(tmp_path / "data", [(70 + 3 * step, 101 - step) for step in range(5)])
    else:
        write_boxes(tmp_path / "data")
    head, changes = (
        ("linear", {}) if task == "keypoints" else ("maskrcnn", {"model.head": {"width": 8, "box_width": 8}})
    )
    for steps in (1, 3):
        train(tmp_path / "data", tmp_path / f"{steps}", head, changes, steps=steps, adversarial=task == "adversarial")
    before, after = (load_file(tmp_path / f"{steps}" / "last" / "weights.safetensors") for steps in (1, 3))
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"neck", "head"}


def test_a_backbone_that_learns_cannot_be_cached(data, tmp_path):
    with pytest.raises(anysize.InputError, match="only a frozen backbone"):
        train(data, tmp_path, set={"train.backbone_lr": 0.1}, steps=1)
