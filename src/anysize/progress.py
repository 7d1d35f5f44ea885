"""Notes and progress bars. All of it goes to standard error, which keeps standard output for results."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

T = TypeVar("T")

# Markup is off because messages quote users' file and class names.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LOG_LINES = 20
_SECONDS_BEFORE_AN_ESTIMATE = 2
_bar_is_open = False
_nested_callback: Callable[[float], None] | None = None
"""Receives the progress, from 0 to 1, of a bar that is opened inside another. `following` sets it."""


def say(message: str) -> None:
    console.print(message)


def clock(seconds: float) -> str:
    """Format seconds as m:ss or h:mm:ss."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


@contextmanager
def bar(title: str, *, prompt: bool = False) -> Iterator[Callable[..., None]]:
    """Open a progress bar, and yield `show(done, detail="", seconds_left=None)`, where `done` is from 0 to 1.

    Without a terminal it prints log lines instead. With `prompt`, the first comes as soon as there is an estimate.
    A bar that is opened inside another is not shown. It passes its progress to the callback of `following`, if any.
    """
    global _bar_is_open
    if _bar_is_open:
        callback = _nested_callback

        def forward(done: float, *_: object, **__: object) -> None:
            if callback is not None:
                callback(done)

        yield forward
        return
    columns = (TextColumn(title, markup=False), BarColumn(24), TaskProgressColumn())
    display = Progress(*columns, TextColumn("{task.description}", markup=False), console=console, transient=True)
    task = display.add_task("", total=1)
    started = time.monotonic()
    next_line = started + (_SECONDS_BEFORE_AN_ESTIMATE if prompt else _SECONDS_BETWEEN_LOG_LINES)

    def show(done: float, detail: str = "", seconds_left: float | None = None) -> None:
        nonlocal next_line
        now = time.monotonic()
        if seconds_left is None and done > 0:
            seconds_left = (now - started) * (1 - done) / done
        text = detail if seconds_left is None else f"{clock(max(seconds_left, 0))} left  {detail}".rstrip()
        display.update(task, completed=done, description=text)
        if not console.is_terminal and now >= next_line and (done > 0 or not prompt):
            next_line = now + _SECONDS_BETWEEN_LOG_LINES
            say(f"{title} {done:4.0%}  {text}")

    _bar_is_open = True
    try:
        if console.is_terminal:
            display.start()
        yield show
    finally:
        _bar_is_open = False
        if console.is_terminal:
            display.stop()


@contextmanager
def following(callback: Callable[[float], None] | None) -> Iterator[None]:
    """Within the block, pass the progress of nested bars to `callback`."""
    global _nested_callback
    previous, _nested_callback = _nested_callback, callback
    try:
        yield
    finally:
        _nested_callback = previous


def portion(index: int, count: int) -> AbstractContextManager[None]:
    """Within the block, count a nested bar as pass number `index` of `count` equal passes."""
    callback = _nested_callback
    if callback is None:
        return following(None)
    return following(lambda done: callback((index + done) / count))


def track(items: Sequence[T], title: str) -> Iterator[T]:
    """Iterate under a progress bar."""
    with bar(title) as show:
        for index, item in enumerate(items):
            show(index / len(items), f"{index}/{len(items)}")
            yield item
