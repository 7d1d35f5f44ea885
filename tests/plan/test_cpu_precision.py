"""A lower precision is chosen on a CPU only where it measures faster, and prediction follows only such a choice."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import anysize
from anysize.ops import timing
from anysize.plan import cpu_precision
from anysize.plan.hardware import pick_inference_precision
from anysize.training.precision_check import check_precision
from anysize.training.validation import Validator
from mask_drawing import scatter, write_pairs

CPU = torch.device("cpu")


@pytest.fixture
def set_speedups(monkeypatch):
    def set_to(bf16, int16=1.0):
        for name, speedup in {"resnet in bf16": bf16, "vit in bf16": bf16, "vit in int16": int16}.items():
            monkeypatch.setitem(timing.speedups, name, speedup)

    monkeypatch.setattr(cpu_precision, "has_native_half", lambda dtype: True)
    return set_to


@pytest.fixture
def data(tmp_path):
    random = np.random.default_rng(0)
    masks = [scatter(random, range(1, 8)) for _ in range(4)]
    images = [((mask > 0) * 150 + random.integers(40, size=mask.shape)).astype(np.uint8) for mask in masks]
    write_pairs(tmp_path / "data", images, masks)
    return tmp_path / "data"


def make_plan(data, task="instance", model=None, **settings):
    return anysize.check(data, task=task, model=model, set={"train.device": "cpu"} | settings).plan


@pytest.mark.parametrize("task", ["instance", "semantic"])
def test_timed_runs_train_and_predict_in_bf16_where_it_is_faster(set_speedups, data, task):
    set_speedups(2)
    assert make_plan(data, task, **{"train.steps": 100}).train.precision == "auto"
    assert pick_inference_precision(make_plan(data, task, **{"train.precision": "bf16"}), CPU) == "fp32"
    chosen = make_plan(data, task)
    assert chosen.train.precision == pick_inference_precision(chosen, CPU) == "bf16"
    set_speedups(1.1, int16=2)
    assert pick_inference_precision(chosen, CPU) == "fp32"
    assert make_plan(data, task).train.precision == "auto"


def test_a_frozen_transformer_never_predicts_more_coarsely_than_it_was_validated(set_speedups, data):
    set_speedups(1, int16=1.4)
    in_int16 = make_plan(data, "semantic", "linear")
    set_speedups(3, int16=1.4)
    in_bf16 = make_plan(data, "semantic", "linear")
    assert [pick_inference_precision(plan, CPU) for plan in (in_int16, in_bf16)] == ["int16", "bf16"]
    set_speedups(1, int16=1.4)
    assert pick_inference_precision(in_bf16, CPU) == "int16"
    assert make_plan(data, "semantic", "linear", **{"train.backbone_lr": 0.1}).train.precision == "auto"


@pytest.mark.parametrize("name", ["unet-resnet18", "linear"])
def test_every_workload_can_be_timed(set_speedups, data, monkeypatch, name):
    monkeypatch.setattr(timing, "speedups", {})
    monkeypatch.setattr(timing, "_REPEATS", 1)
    model = make_plan(data, "semantic", name, **{"train.steps": 1}).model
    assert 0 < cpu_precision.measure_precision_speedup(model, "bf16") < 100


@pytest.mark.parametrize(("in_bf16", "expected"), [(79.8, "bf16"), (79.0, "fp32")])
def test_a_model_that_loses_by_bf16_predicts_in_fp32(set_speedups, data, in_bf16, expected):
    def make_validator(plan):
        scores = SimpleNamespace(primary_metric=in_bf16 if plan.train.precision == "bf16" else 80.0)
        return SimpleNamespace(records=[], limit=lambda part: None, score=lambda: scores)

    set_speedups(2)
    validator = SimpleNamespace(records=[], part_that_fits=lambda seconds: None)
    checked = check_precision(make_plan(data), validator, make_validator)
    assert pick_inference_precision(checked, CPU) == expected


def test_a_run_in_bf16_records_its_score_in_both_precisions(set_speedups, data, tmp_path, monkeypatch):
    set_speedups(2)
    scored, score = [], Validator.score
    monkeypatch.setattr(Validator, "score", lambda self: scored.append(self._predictor._precision) or score(self))
    tiny = {"model.backbone.width": 8, "model.backbone.stem_width": 8, "augment.crop": 32, "train.device": "cpu"}
    options = {"task": "semantic", "model": "unet-resnet18", "set": tiny, "pretrained": False}
    first = anysize.train(data, out=tmp_path / "first", steps=1, **options)
    anysize.train(
        data, out=tmp_path / "run", minutes=0.02, start_from=first.folder, task="semantic", set={"train.device": "cpu"}
    )
    assert scored[-3:] == ["bf16", "bf16", "fp32"]
    assert "in bf16 and" in anysize.load(tmp_path / "run").plan.reasons["inference.precision"]

    # A machine that now measures otherwise resumes with the run's own measurements.
    set_speedups(1)
    anysize.train(data, out=tmp_path / "run", minutes=0.03, resume=True)
    assert timing.speedups["resnet in bf16"] == 2
