"""Choosing between two ways to compute something, by timing them once on this machine."""

import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from anysize.errors import InputError
from anysize.io.atomic import write_text
from anysize.io.cache_folder import cache_folder
from anysize.io.digest import value_digest

_REPEATS = 6

speedups: dict[str, float] = {}
"""The measurements that this process has used, by name. A run stores them, so that it resumes with the same kernels."""


def measure_speedup(name: str, prepare: Callable[[], tuple[Callable[[], object], Callable[[], object]]]) -> float:
    """Return how many times faster the second function that `prepare` returns is than the first.

    The answer is cached on disk under `name`, so that a busy moment cannot change later results.
    """
    if name not in speedups:
        folder = cache_folder()
        machine = value_digest(platform.node(), torch.backends.cpu.get_cpu_capability(), str(torch.__version__))
        path = None if folder is None else folder / f"speedup-{machine[:16]}-{name.replace(' ', '-')}"
        with suppress(OSError, ValueError):
            if path is not None:
                return speedups.setdefault(name, float(path.read_bytes()))
        # A new thread does not inherit the caller's autocast, gradient mode or tensor modes.
        with ThreadPoolExecutor(1) as thread:
            speedups[name] = thread.submit(lambda: _compare_times(*prepare())).result()
        with suppress(OSError, InputError):
            if path is not None:
                write_text(path, str(speedups[name]))
    return speedups[name]


def _compare_times(baseline: Callable[[], object], candidate: Callable[[], object]) -> float:
    """They take turns and the best times count, so that other programs and first calls matter little."""
    best = [float("inf")] * 2
    for _ in range(_REPEATS):
        for index, function in enumerate((baseline, candidate)):
            started = time.perf_counter()
            function()
            best[index] = min(best[index], time.perf_counter() - started)
    return round(best[0] / best[1], 2)
