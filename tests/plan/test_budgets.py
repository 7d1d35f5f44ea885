"""The planner's choices for other hardware and budgets, and without a network."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import anysize
from anysize.io import hub
from anysize.plan import planner
from anysize.plan.files import format_plan
from anysize.plan.request import Request
from anysize.plan.rules import base, foundation
from anysize.plan.rules.base import ComputeBudget
from anysize.training import resuming
from drawn import write_discs
from maskrcnn_kit import write_boxes


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("discs"), size=(200, 300), counts=(4, 2))


def plan_for(data, monkeypatch, speed=100, **changes):
    monkeypatch.setattr(base, "measure_speed", lambda *_: speed)
    return anysize.check(data, set={key.replace("__", "."): value for key, value in changes.items()}).plan


def test_minutes_on_a_cpu_go_to_cached_features_in_proportion_to_speed_and_budget(data, monkeypatch):
    plan = plan_for(data, monkeypatch)
    assert (plan.model.name, plan.train.backbone_lr) == ("linear-dinov2-s-detail", 0)
    assert plan.train.cache.size == plan.inference.tile == (208, 304)
    assert {"train.cache.views", "train.cache.size", "train.backbone_lr"} <= plan.reasons.keys()
    for other in (plan_for(data, monkeypatch, speed=50), plan_for(data, monkeypatch, train__minutes=5)):
        assert other.train.cache.views == pytest.approx(plan.train.cache.views / 2, abs=1)


def test_the_base_size_needs_time_for_enough_of_the_data_and_yields_to_the_user(data, monkeypatch):
    monkeypatch.setattr(foundation, "measure_transformer_efficiency", lambda _: 2.0)
    small, large = "linear-dinov2-s-detail", "linear-dinov2-b-detail"
    plan = plan_for(data, monkeypatch, model__neck__width=8)
    named = anysize.check(data, model=large, set={"model.neck.width": 8}).plan
    assert (plan.model, plan.train) == (named.model, named.train) and small in plan.reasons["model.name"]
    assert anysize.check(data, model=small).plan.model.name == small
    for changes in ({"train__minutes": 3}, {"data__scale": 30}, {"train__steps": 5000}, {"train__cache": None}):
        assert plan_for(data, monkeypatch, **changes).model.name == small
    monkeypatch.setattr(hub, "is_reachable", "facebook/dinov2-small".__eq__)
    assert plan_for(data, monkeypatch).model.name == small


def test_little_data_on_frozen_features_is_regularised_and_turned_unless_it_has_a_direction(data, monkeypatch):
    little, plenty = plan_for(data, monkeypatch), plan_for(data, monkeypatch, data__scale=8)
    assert little.model.neck["dropout"] > plenty.model.neck["dropout"]
    assert little.train.weight_decay > plenty.train.weight_decay
    assert little.augment.rotate > 0 == plenty.augment.rotate
    assert plan_for(data, monkeypatch, augment__vertical_flip=0).augment.rotate == 0
    assert plan_for(data, monkeypatch, train__optimizer="sgd").train.weight_decay == plenty.train.weight_decay


def test_a_budget_in_steps_does_not_depend_on_the_speed(data, monkeypatch):
    assert plan_for(data, monkeypatch, 10, train__steps=500) == plan_for(data, monkeypatch, 900, train__steps=500)


def test_only_a_run_without_a_budget_stops_early(data, monkeypatch):
    assert plan_for(data, monkeypatch).train.patience
    assert plan_for(data, monkeypatch, train__minutes=10).train.patience is None


def test_hours_unfreeze_the_backbone_and_the_plan_says_that_this_is_unmeasured(data, monkeypatch):
    plan = plan_for(data, monkeypatch, train__minutes=600)
    assert plan.train.cache is None and plan.train.backbone_lr > 0 and plan.model.backbone["drop_path"] == 0
    assert "never measured" in plan.reasons["model.name"]


@pytest.mark.parametrize(
    ("gigabytes", "minutes", "name"),
    [(24, 10, "linear-dinov2-s-detail"), (3, 120, "linear-dinov2-s-detail"), (24, 120, "mask2former-dinov2-b")],
)
def test_a_gpu_tunes_a_model_that_suits_its_memory_and_time(data, monkeypatch, gigabytes, minutes, name):
    monkeypatch.setattr(planner, "measure_budget", lambda _: ComputeBudget("cuda", gigabytes, 25_000, minutes))
    plan = plan_for(data, monkeypatch, train__minutes=minutes)
    assert (plan.model.name, plan.train.cache) == (name, None)
    assert "never measured" in plan.reasons["model.name"]


def test_each_choice_can_be_overridden(data, monkeypatch):
    assert plan_for(data, monkeypatch, train__cache=None).train.cache is None
    assert plan_for(data, monkeypatch, train__cache__views=7).train.cache.views == 7
    assert plan_for(data, monkeypatch, inference__tile=256).train.cache.size == (208, 256)
    assert plan_for(data, monkeypatch, model__head__width=8).model.name == "fpn-resnet18"
    assert plan_for(data, monkeypatch, model__neck__width=8).model.neck["width"] == 8


@pytest.mark.parametrize(
    ("present", "name", "weights"),
    [
        (["timm/resnet18.a1_in1k", "timm/resnet18.tv_in1k"], "fpn-resnet18", "timm/resnet18.tv_in1k"),
        (["timm/resnet18.tv_in1k"], "fpn-resnet18", "timm/resnet18.tv_in1k"),
        (["timm/resnet18.a1_in1k"], "fpn-resnet18", "timm/resnet18.a1_in1k"),
        ([], "unet-plain", None),
    ],
)
def test_offline_it_says_what_it_falls_back_to(data, monkeypatch, present, name, weights):
    monkeypatch.setattr(hub, "is_reachable", present.__contains__)
    plan = plan_for(data, monkeypatch)
    assert (plan.model.name, plan.model.pretrained) == (name, weights)
    assert "facebook/dinov2-small" in plan.notes[-1] and name in plan.notes[-1]


@pytest.mark.parametrize(("bands", "stripe", "name"), [(4, 50, "fpn-resnet18"), (3, 3, "unet-resnet18")])
def test_unusual_bands_and_thin_structures_get_a_convolutional_network(tmp_path, monkeypatch, bands, stripe, name):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    for index in range(4):
        pixels = np.random.default_rng(index).integers(0, 256, (200, 200, bands), np.uint8)
        tifffile.imwrite(tmp_path / "images" / f"{index}.tif", pixels, photometric="minisblack", planarconfig="contig")
        Image.fromarray(np.uint8(np.indices((200, 200))[0] // stripe % 2)).save(tmp_path / "masks" / f"{index}.png")
    plan = plan_for(tmp_path, monkeypatch)
    assert plan.model.name == name
    assert (plan.train.settle_norms is not None) == (plan.augment.crop == (64, 64)) == (stripe == 3)
    assert plan_for(tmp_path, monkeypatch, train__minutes=60).train.settle_norms is None


def test_small_images_with_a_narrow_class_are_enlarged_as_far_as_one_view_holds_them(tmp_path, monkeypatch):
    labels = np.uint8(np.indices((300, 400))[0] // 150)
    labels[:, 100:105] = 2
    for kind, pixels in (("images", 100 * labels), ("masks", labels)):
        (tmp_path / kind).mkdir()
        for index in range(4):
            Image.fromarray(pixels + np.uint8(index * (kind == "images"))).save(tmp_path / kind / f"{index}.png")
    plan = plan_for(tmp_path, monkeypatch)
    assert (plan.data.scale, plan.train.cache.size) == (1.5, (464, 608))
    assert plan_for(tmp_path, monkeypatch, data__scale=1).data.scale == 1


def test_another_model_on_a_cached_plan_is_not_left_frozen(data, tmp_path, monkeypatch):
    (tmp_path / "plan.yaml").write_text(format_plan(plan_for(data, monkeypatch)))
    train = anysize.check(tmp_path / "plan.yaml", model="fpn-resnet18").plan.train
    assert train.cache is None and 0 < train.backbone_lr < 1


def test_a_cached_plan_follows_a_new_budget_and_never_freezes_random_weights(data, tmp_path, monkeypatch):
    short = plan_for(data, monkeypatch, train__steps=1, train__batch=1)
    (tmp_path / "plan.yaml").write_text(format_plan(short))
    assert anysize.check(tmp_path / "plan.yaml").plan.train == short.train
    longer = anysize.check(tmp_path / "plan.yaml", set={"train.steps": 600})
    assert longer.plan.train.cache.views > 10 * short.train.cache.views
    resumed = resuming.make_resumed_plan(short, Request(overrides={"train": {"steps": 600}}))
    assert resuming.with_views_for_budget(resumed, short, longer.dataset).train.cache == longer.plan.train.cache
    scratch = anysize.check(tmp_path / "plan.yaml", pretrained=False).plan.train
    assert scratch.cache is None and scratch.backbone_lr == 1 and scratch.lr < short.train.lr


def test_views_that_cannot_cover_the_images_are_noted(data, monkeypatch):
    assert "at most 3 of the 4 images" in plan_for(data, monkeypatch, train__cache__views=3).notes[-1]
    assert not plan_for(data, monkeypatch, train__epochs=1).notes


@pytest.mark.parametrize(("minutes", "name"), [(10, "maskrcnn-resnet50"), (120, "maskrcnn-convnext-t")])
def test_a_gpu_gets_a_larger_backbone_for_objects(tmp_path, monkeypatch, minutes, name):
    write_boxes(tmp_path)
    assert plan_for(tmp_path, monkeypatch).model.name == "maskrcnn-resnet18"
    monkeypatch.setattr(planner, "measure_budget", lambda _: ComputeBudget("cuda", 24, 25_000, minutes))
    plan = plan_for(tmp_path, monkeypatch)
    assert plan.model.name == name and "never measured" in plan.reasons["model.name"]


def test_a_short_run_on_small_objects_drops_a_stage_unless_the_model_is_named(tmp_path, monkeypatch):
    write_boxes(tmp_path, size=(200, 300))
    plan = plan_for(tmp_path, monkeypatch)
    assert (plan.model.name, tuple(plan.model.backbone["out_indices"])) == ("maskrcnn-resnet18", (0, 1, 2))
    assert plan.train.settle_norms is not None
    named = anysize.check(tmp_path, model="maskrcnn-resnet18").plan
    for other in (named, plan_for(tmp_path, monkeypatch, train__minutes=60)):
        assert len(other.model.backbone["out_indices"]) == 4 and other.train.settle_norms is None


def test_muon_is_for_short_runs_and_frozen_backbones(data, monkeypatch):
    assert plan_for(data, monkeypatch, train__minutes=60).train.optimizer == "muon"
    assert plan_for(data, monkeypatch, train__minutes=600).train.optimizer == "adamw"
    assert anysize.check(data, pretrained=False).plan.train.optimizer == "muon"
    assert anysize.check(data, model="upernet-swin-t").plan.train.optimizer == "adamw"


def test_large_objects_get_frozen_features_or_else_every_stage(tmp_path, monkeypatch):
    write_boxes(tmp_path, size=(400, 500), sides=((40, 56), (240, 300)))
    plan = plan_for(tmp_path, monkeypatch)
    assert plan.model.name == "maskrcnn-dinov2-s-detail" and plan.train.cache is not None
    monkeypatch.setattr(hub, "is_reachable", lambda name: "resnet" in name)
    plan = plan_for(tmp_path, monkeypatch)
    assert (plan.model.name, len(plan.model.backbone["out_indices"])) == ("maskrcnn-resnet18", 4)
