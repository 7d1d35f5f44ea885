"""Visiting every file of a dataset in threads."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from anysize.data.allowance import is_memory_tight
from anysize.errors import InputError
from anysize.progress import bar

T = TypeVar("T")
R = TypeVar("R")

# Each thread holds a decoded image, and beyond this many they only wait for the interpreter.
_MAX_THREADS = 8
_BATCH = 256


def visit(items: Sequence[T], work: Callable[[T], R], title: str) -> Iterator[tuple[T, R | InputError]]:
    """Each item in order, with its result or the reason why it is unusable, under a progress bar."""

    def attempt(item: T) -> R | InputError:
        try:
            return work(item)
        except InputError as error:
            # A fresh error holds no frames, and so no pixels.
            return InputError(error.cause, error.remedy, error.path)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with bar(title) as show, ThreadPoolExecutor(1 if is_memory_tight() else min(cores, _MAX_THREADS)) as pool:
        for start in range(0, len(items), _BATCH):
            for index, result in enumerate(pool.map(attempt, items[start : start + _BATCH]), start):
                show((index + 1) / len(items), f"{index + 1}/{len(items)}")
                yield items[index], result
