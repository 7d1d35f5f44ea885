"""Measuring what a run can spend."""

import time
from functools import cache

import psutil
import torch

from anysize.plan.hardware import pick_device
from anysize.plan.rules.base import ComputeBudget
from anysize.plan.train_settings import TrainSettings

DEFAULT_MINUTES = 10.0
_SIDE = 768
_SECONDS = 0.15


@cache
def cpu_speed() -> float:
    """GFLOP/s in the quickest of some float32 matrix products, to two digits."""
    matrix = torch.ones(_SIDE, _SIDE)
    product, times = matrix @ matrix, [time.perf_counter()]
    while len(times) < 4 or times[-1] - times[0] < _SECONDS:
        torch.mm(matrix, matrix, out=product)
        times.append(time.perf_counter())
    return float(f"{2e-9 * _SIDE**3 / torch.tensor(times, dtype=torch.float64).diff().min():.2g}")


def measure_means(train: TrainSettings) -> ComputeBudget:
    """With a budget in steps or epochs nothing is timed, so that such a run repeats."""
    device = pick_device(train.device)
    on_gpu = device.type != "cpu"
    minutes = None if train.steps or train.epochs else train.minutes or DEFAULT_MINUTES
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total
    speed = None if on_gpu or minutes is None else cpu_speed() * train.nodes
    return ComputeBudget(on_gpu, memory / 1e9, speed, minutes, train.steps)
