"""Choosing between a kernel and torch by a measurement that is kept."""

import time

import pytest
import torch

from anysize.ops import timing
from anysize.ops.tuning import Kernels


@pytest.fixture(autouse=True)
def forget_measurements(monkeypatch):
    monkeypatch.setattr(timing, "speedups", {})


def measure(monkeypatch, baseline_seconds):
    """On a clock that only the two functions advance."""
    clock = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    timing.speedups.clear()
    return timing.measure_speedup(
        "some work", lambda: (lambda: clock.append(baseline_seconds), lambda: clock.append(2))
    )


def test_the_first_measurement_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSIZE_CACHE", str(tmp_path))
    assert measure(monkeypatch, 5) == measure(monkeypatch, 1) == 2.5
    next(tmp_path.rglob("speedup-*")).write_text("")
    assert measure(monkeypatch, 3) == measure(monkeypatch, 1) == 1.5
    monkeypatch.setenv("ANYSIZE_CACHE", "off")
    assert measure(monkeypatch, 1) == 0.5


@pytest.mark.parametrize(("speedup", "expected"), [(0.7, None), (0.9, torch.negative)])
def test_a_kernel_that_loses_is_not_used(speedup, expected):
    timing.speedups["negation"] = speedup
    kernels = Kernels("negation", torch.neg, lambda _: (torch.ones(2),), tuple, 0.8, cpu="torch:negative")
    assert kernels.choose(torch.ones(2)) is expected
