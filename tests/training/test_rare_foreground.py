"""Crops cover every labelled region and the model's false alarms, and such a run still resumes exactly."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import anysize
from anysize.data.augment import AugmentSettings
from anysize.data.crop_schedule import CropSchedule, Place
from anysize.data.lost_files import LostFiles
from anysize.data.open import open_dataset
from anysize.data.sampling import Sampler, ViewSampler
from anysize.formats.settings import DataSettings
from anysize.metrics.semantic import SemanticScores
from anysize.models.network import build_meta_network, fill_defaults
from anysize.models.registry import HEADS, list_heads, parse_model_name
from anysize.structures import IGNORE
from anysize.training import labelled_regions, mining, run
from anysize.training.loader import BatchLoader
from anysize.training.loop import Trainer
from anysize.training.state import RunState
from drawn import TINY, write_discs
from runs import assert_same_run

SIZE, DECOY = (96, 128), (70, 30)
FROZEN = {
    "model.backbone": {"width": 16, "heads": 2, "depth": 2, "out_indices": [0, 1], "grid": [4, 4]},
    "model.neck": {"width": 8, "context": 16},
    "train": {"backbone_lr": 0, "cache": {"views": 16, "size": 128}, "batch": 4, "lr": 0.02},
    "augment.crop": 32,
    "data.scale": 1,
}
MODELS = {"unet-plain": TINY | {"train.lr": 0.02}, "linear-dinov2-s-detail": FROZEN}


def draw_mask(number):
    """The first three images have a large defect, and the first also has specks. The others are good."""
    mask = np.zeros(SIZE, np.uint8)
    if number < 3:
        mask[10 + 9 * number : 28 + 9 * number, 60:78] = 255
    if number == 0:
        mask[[0, 50, 80, 95], [0, 10, 120, 60]] = 255
    return mask


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The good images have a bright spot that is no defect."""
    folder = tmp_path_factory.mktemp("parts")
    for split, numbers in (("train", (0, 1, 3, 4, 5, 6)), ("val", (2, 7))):
        for number in numbers:
            mask = draw_mask(number)
            image = np.random.default_rng(number).integers(40, 60, SIZE, np.uint8) + mask // 2
            if not mask.any():
                image[DECOY[0] - 6 : DECOY[0] + 6, DECOY[1] - 6 : DECOY[1] + 6] += 127
            for kind, pixels in (("images", image), ("masks", mask)):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / kind / split / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def dataset(data):
    return open_dataset(DataSettings(path=str(data), snap=False))


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(mining, "_CROPS_PER_ROUND", 32)


@pytest.mark.parametrize("exposures", [(1, 1, 1, 1), (1, 1.5, 2, 3)])
def test_exposure_is_varied_only_if_that_of_the_images_varies(tmp_path, exposures):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    for number, exposure in enumerate(2 * exposures):
        mask = np.zeros(SIZE, np.uint8)
        mask[9 * number : 9 * number + 6, 20:26] = 255
        image = exposure * (np.random.default_rng(number).integers(40, 80, SIZE) - mask // 8)
        Image.fromarray(image.astype(np.uint8)).save(tmp_path / "images" / f"{number}.png")
        Image.fromarray(mask).save(tmp_path / "masks" / f"{number}.png")
    plan = anysize.check(tmp_path, model="unet-plain", set={"train.steps": 1, "input.normalisation": "fixed"}).plan
    assert [change.gain for change in plan.augment.extra] == ([(0.6, 2.0)] if max(exposures) > 1 else [])


def list_regions(dataset, seed=0):
    return labelled_regions.list_regions(dataset, LostFiles(dataset.root, dataset.splits), seed)


def make_sampler(dataset, schedule, crop, seed):
    augment = AugmentSettings(crop=crop, vertical_flip=0.5, transpose=0.5)
    return Sampler(dataset, DataSettings(), augment, dataset.survey.input, seed, schedule=schedule)


def list_shown_regions(sample):
    """Return (image, region) for each labelled region in a sample, numbered by SciPy."""
    number = int(sample.record.image.stem)
    x, y = sample.transform.to_source(np.argwhere(sample.labels.class_indices() == 1)[:, ::-1] + 0.5).astype(int).T
    return {(number, region) for region in ndimage.label(draw_mask(number))[0][y, x].tolist()}


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_one_turn_shows_every_region_however_small(dataset, seed, is_cached, monkeypatch):
    monkeypatch.setattr("anysize.tiling.regions._BLOCK_SIDE", 64)
    schedule = CropSchedule(list_regions(dataset, seed), 0.5, 0, seed)
    sampler = make_sampler(dataset, schedule, 64 if is_cached else 16, seed)
    if is_cached:
        sampler = ViewSampler(sampler, 12, AugmentSettings(), (48, 48), 8, seed, schedule, may_flip=True)
    shown = set().union(*(list_shown_regions(sampler.sample(counter)) for counter in range(12)))
    assert shown == {(0, region) for region in range(1, 6)} | {(1, 1)}


def test_the_other_crops_still_cover_every_image_once_an_epoch(dataset):
    records = dataset.splits["train"]
    schedule = CropSchedule(list_regions(dataset), 0.25, 0.25, 0)
    schedule.hard_negatives = [Place(record, np.array([[9.0, 9.0]])) for record in records[3:]]
    sampler = make_sampler(dataset, schedule, 128, 0)
    visits = Counter(sampler.place(counter).record.image.stem for counter in range(24))
    assert visits == {"0": 2 + 5, "1": 2 + 1, "3": 2, "4": 2 + 2, "5": 2 + 2, "6": 2 + 2}


@pytest.mark.parametrize("limit", ["MAX_MASKS", "MAX_PIXELS", "MAX_REGIONS"])
def test_beyond_a_limit_no_image_loses_its_turn(dataset, monkeypatch, limit):
    monkeypatch.setattr(labelled_regions, limit, 0)
    places = list_regions(dataset)[1]
    assert sorted(place.record.image.stem for place in places) == ["0", "1"]
    assert all(draw_mask(int(record.image.stem))[*points.astype(int).T[::-1]].all() for record, points in places)


@pytest.mark.parametrize("stride", [1, 4])
def test_outlines_and_ignored_pixels_are_not_false_alarms(stride):
    labels, margins = torch.ones(2, 48, 64, dtype=torch.int16), torch.full((2, 48, 64), -20.0)
    labels[0, 4:12, 4:12], margins[0, :16, :16] = 0, 20
    labels[0, 32:], margins[0, 40:] = IGNORE, 20
    margins[0, 16:28, 44:56] = 0
    logits = torch.stack([margins, torch.zeros_like(margins)], dim=1)[:, :, ::stride, ::stride]
    (score, x, y), (clean, _, _) = mining.find_false_alarms(logits, labels, background=1).tolist()
    assert score == pytest.approx(0.5) and 44 < x < 56 and 16 < y < 28 and clean < 1e-6


def train(data, out, model, steps, **settings):
    return anysize.train(data, out=out, model=model, pretrained=False, steps=steps, set=MODELS[model] | settings)


@pytest.mark.parametrize("model", MODELS)
def test_by_default_the_decoy_is_shown_again_and_the_run_resumes_exactly(
    data, tmp_path, monkeypatch, short_rounds, model
):
    load, step, shows_decoy = BatchLoader.load, Trainer._take_step, []

    def watch(self, *arguments):
        loaded = load(self, *arguments)
        images, labels, *_ = loaded.batches[0]
        shows_decoy.append(bool(((images[:, 0] > 3) & (labels == 0)).sum(dim=(1, 2)).max() > 60))
        return loaded

    monkeypatch.setattr(BatchLoader, "load", watch)
    train(data, tmp_path / "whole", model, 48)
    worst = run.read_checkpoint(tmp_path / "whole")[2].hard_negatives[0]
    assert abs(worst.y - DECOY[0]) < 10 and abs(worst.x - DECOY[1]) < 10
    assert np.mean(shows_decoy[-24:]) > 0.4  # Without mining, about one step in eight shows it.

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_take_step", lambda self: 1 / 0 if self._state.step == 19 else step(self))
        train(data, tmp_path / "broken", model, 48)
    anysize.train(tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_the_last_weights_keep_their_own_threshold(data, tmp_path, monkeypatch):
    thresholds = [0.7, 0.3, 0.1]
    monkeypatch.setattr(RunState, "best", property(lambda self: next(iter(self.validations), None)))
    monkeypatch.setattr(SemanticScores, "calibration", lambda self: {"semantic.calibrated_threshold": thresholds[0]})
    validate = Trainer._validate
    monkeypatch.setattr(Trainer, "_validate", lambda self: (validate(self), thresholds.pop(0))[0])
    train(data, tmp_path, "unet-plain", 2, **{"train.validate_every": 1})
    plans = [anysize.load(folder).plan for folder in (tmp_path, tmp_path / run.LAST_FOLDER)]
    assert [plan.semantic.calibrated_threshold for plan in plans] == [0.7, 0.3]


def test_crops_show_the_padding_that_prediction_adds(dataset):
    augment = AugmentSettings(crop=32, pad_multiple=20)
    sampler = Sampler(dataset, DataSettings(), augment, dataset.survey.input, 0)
    shown = np.array([sampler.sample(counter).valid for counter in range(100)])
    assert shown[:, 0, 0].all()
    assert (shown[:, :, 0].sum(axis=1).min(), shown[:, 0].sum(axis=1).min()) == (32 - 100 + 96, 32 - 140 + 128)


def test_with_the_full_margin_corners_are_seen_as_often_as_the_middle(dataset):
    sampler = Sampler(dataset, DataSettings(), AugmentSettings(crop=32, edge_margin=1), dataset.survey.input, 0)
    visits = np.zeros(SIZE)
    for counter in range(1500):
        visits[sampler.place(counter).transform.source_window().slices] += 1
    assert visits.min() > 0.6 * visits[40:56, 40:88].mean()


def test_dense_labels_and_a_chosen_share_are_left_alone(data, tmp_path):
    dense = anysize.check(write_discs(tmp_path), model="unet-plain").plan.augment
    chosen = anysize.check(data, model="unet-plain", set={"augment.class_centred": 0.1}).plan.augment
    assert (dense.region_centred, dense.hard_negatives, chosen.region_centred) == (0, 0, 0)


def test_a_head_of_queries_cannot_mine(data, tmp_path):
    assert anysize.check(data, model="mask2former-plain").plan.augment.hard_negatives == 0
    with pytest.raises(anysize.InputError, match=r"augment\.hard_negatives"):
        anysize.train(data, out=tmp_path, model="mask2former-plain", steps=1, set={"augment.hard_negatives": 0.2})


@pytest.mark.slow
@pytest.mark.parametrize("head", [name for name in list_heads("semantic") if HEADS[name].default_backbone])
def test_every_head_that_scores_pixels_runs_its_classifier_once_for_the_miner(head):
    network, calls = build_meta_network(fill_defaults(parse_model_name(head)), 3, 2), []
    if not HEADS[head].uses_queries:
        network.head.classifier.register_forward_hook(lambda *_: calls.append(1))
        network.losses(torch.zeros(2, 3, 64, 64, device="meta"), torch.zeros(2, 64, 64, device="meta"))
        assert len(calls) == 1
