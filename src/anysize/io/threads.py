"""Visiting every file of a dataset in threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from anysize.errors import InputError
from anysize.io.allowance import is_memory_tight
from anysize.progress import bar

T = TypeVar("T")
R = TypeVar("R")

# Each thread holds a decoded image, and beyond this many they only wait for the interpreter.
_MAX_THREADS = 8
_SHARES_AHEAD = 4
_FEWEST_SHARES = 64
_MOST_AT_ONCE = 16


def visit(items: Sequence[T], work: Callable[[T], R], title: str) -> Iterator[tuple[T, R | InputError]]:
    """Each item in order, with its result or the reason why it is unusable, under a progress bar."""

    def attempt(item: T) -> R | InputError:
        try:
            return work(item)
        except InputError as error:
            # A fresh error holds no frames, and so no pixels.
            return InputError(error.cause, error.remedy, error.path)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = 1 if is_memory_tight() else min(cores, _MAX_THREADS)
    # Handing over each of many small files alone would cost a tenth of reading it.
    size = min(len(items) // _FEWEST_SHARES + 1, _MOST_AT_ONCE)
    pool = ThreadPoolExecutor(threads)
    starts = range(0, len(items), size)
    shares = (pool.submit(lambda own: [*map(attempt, own)], items[start : start + size]) for start in starts)
    try:
        with bar(title) as show:
            # Only a few shares are under way, so results cannot pile up before a slow reader.
            ahead = deque(islice(shares, _SHARES_AHEAD * threads))
            for start in starts:
                results = ahead.popleft().result()
                ahead.extend(islice(shares, 1))
                show((start + len(results)) / len(items), f"{start + len(results)}/{len(items)}")
                yield from zip(items[start : start + size], results, strict=True)
    finally:
        pool.shutdown(cancel_futures=True)
