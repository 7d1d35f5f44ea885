"""bf16 is chosen on a CPU only where it measures faster, and prediction follows only such a choice."""

import numpy as np
import pytest
import torch

import anysize
from anysize.plan import bfloat16
from anysize.plan.hardware import pick_inference_precision
from mask_drawing import scatter, write_pairs

CPU = torch.device("cpu")


@pytest.fixture
def set_speedup(monkeypatch):
    def set_to(speedup):
        bfloat16.is_bf16_faster.cache_clear()
        monkeypatch.setattr(bfloat16, "_time_convolution", lambda dtype: speedup if dtype == torch.float32 else 1)

    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    yield set_to
    bfloat16.is_bf16_faster.cache_clear()


def test_the_first_measurement_is_kept(set_speedup, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSIZE_CACHE", str(tmp_path))
    set_speedup(2)
    assert bfloat16.is_bf16_faster()
    set_speedup(1)
    assert bfloat16.is_bf16_faster()
    monkeypatch.setenv("ANYSIZE_CACHE", "off")
    set_speedup(1)
    assert not bfloat16.is_bf16_faster()


def test_timed_flows_train_and_predict_in_bf16_where_it_is_faster(set_speedup, tmp_path):
    random = np.random.default_rng(0)
    masks = [scatter(random, range(1, 8)) for _ in range(4)]
    write_pairs(
        tmp_path, [((mask > 0) * 150 + random.integers(40, size=mask.shape)).astype(np.uint8) for mask in masks], masks
    )

    def plan(speedup, **settings):
        set_speedup(speedup)
        return anysize.check(tmp_path, task="instance", set={"train.device": "cpu"} | settings).plan

    assert plan(1.1).train.precision == plan(2, **{"train.steps": 100}).train.precision == "auto"
    assert pick_inference_precision(plan(2, **{"train.precision": "bf16"}), CPU) == "fp32"
    chosen = plan(2)
    assert chosen.train.precision == pick_inference_precision(chosen, CPU) == "bf16"
    set_speedup(1.1)
    assert pick_inference_precision(chosen, CPU) == "fp32"
