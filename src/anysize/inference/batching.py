"""Predicting many images in turn. They are opened ahead, and small ones go through the network together."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Size, Window
from anysize.inference.predictor import Predictor, Setup
from anysize.io.memory import whole_image_bytes
from anysize.structures.raster import Raster
from anysize.tiling.view import View

T = TypeVar("T")

Predict = Callable[[], Any]
"""Returns the prediction for an image. It is called again if memory runs out."""

MIN_BATCHED_IMAGES = 32
"""Batches would gain little in a smaller job."""
_MAX_IMAGES_AHEAD = 4


@dataclass(eq=False)
class _Member:
    """An image that is one tile."""

    image: Raster
    setup: Setup
    view: View
    pixels: Future[np.ndarray]
    """The network's (1, H, W, C) input, which is read while the batch fills."""


class _Batch:
    """Images of one tile size, which are all run when the first is asked for.

    Rounding depends on the size of a batch, but not on what else is in it. So the last batch of a run of alike images
    `is_filled` with copies, and an image's result is the same wherever a resumed job began.
    """

    def __init__(self, predictor: Predictor, setup: Setup, tile: Size, *, is_filled: bool) -> None:
        self._predictor, self._runner, self._is_filled = predictor, setup.runner, is_filled
        self.tile, self.capacity, self.count = tile, setup.memory.batch, 0
        self._waiting: dict[int, _Member] = {}
        self._decoded: dict[int, Any] | None = None

    def add(self, member: _Member) -> Predict:
        self._waiting[self.count] = member
        self.count += 1
        return partial(self._predict, self.count - 1, member.image)

    def _predict(self, index: int, image: Raster) -> Any:
        if index not in self._waiting:
            return self._predictor.predict(image)  # Memory ran out, so the image needs a new plan.
        members = dict(self._waiting)
        member = self._waiting.pop(index)
        if self._decoded is None:
            self._decoded = {}  # If this fails, each image is run alone.
            self._decoded = dict(zip(members, self._run(list(members.values())), strict=False))
        return self._predictor.merge(image, [replace(member.view, run=partial(self._take, index, member.view))])

    def _run(self, members: list[_Member]) -> list[Any]:
        def read(part: Sequence[_Member]) -> np.ndarray:
            return np.concatenate([member.pixels.result() for member in part])

        copies = self.capacity - len(members) if self._is_filled else 0
        return self._runner.run_batches(read, [*members, *members[-1:] * copies], self.tile)

    def _take(self, index: int, view: View, windows: Sequence[Window]) -> list[Any]:
        return [self._decoded.pop(index)] if self._decoded and index in self._decoded else view.run(windows)


def predict_in_turn(
    predictor: Predictor, items: Iterable[tuple[T, Raster | None]], *, batched: bool
) -> Iterator[tuple[T, Predict | None]]:
    """Replace each image by a function that predicts it. These must be called in order."""
    setups = _SetupCache(predictor, batched)
    batch: _Batch | None = None
    last_tile: Size | None = None
    waiting: deque[tuple[T, Predict | None]] = deque()
    for item, image in items:
        member = setups.make_member(image) if batched and image is not None else None
        if batch is not None and image is not None and (member is None or member.view.grid.tile != batch.tile):
            batch = None
            yield from _drain(waiting)
        if member is None:
            waiting.append((item, None if image is None else partial(setups.predict, image)))
        else:
            tile = member.view.grid.tile
            batch = batch or _Batch(predictor, member.setup, tile, is_filled=last_tile in (None, tile))
            last_tile = tile
            waiting.append((item, batch.add(member)))
        del image, member
        if batch is None or batch.count == batch.capacity:
            batch = None
            yield from _drain(waiting)
    yield from _drain(waiting)


def _drain(waiting: deque[T]) -> Iterator[T]:
    while waiting:
        yield waiting.popleft()


class _SetupCache:
    """Keeps the last image's setup, which takes as long to make as a small image takes to predict."""

    def __init__(self, predictor: Predictor, batched: bool) -> None:
        self._predictor, self._batched = predictor, batched
        self._setup: Setup | None = None
        self._key: object = None

    def predict(self, image: Raster) -> Any:
        views = self._predictor.read_views(image, self._get(image))
        return self._predictor.merge(image, [view for view, _ in views])

    def make_member(self, image: Raster) -> _Member | None:
        """Return None unless the image is one tile, and several such fit in a batch."""
        with suppress(InputError):  # It is raised again in the image's own turn.
            if image.memory_bytes and self._predictor.is_one_tile(image):
                setup = self._get(image)
                if setup.memory.batch > 1:
                    ((view, reader),) = self._predictor.read_views(image, setup)
                    if view.grid.tile == view.grid.size:  # The tile may have shrunk to fit the memory.
                        return _Member(image, setup, view, setup.thread.submit(reader.read, [view.grid.window(0, 0)]))
        return None

    def _get(self, image: Raster) -> Setup:
        key = self._predictor.describe_needs(image)
        # The plan for an image that is read by window may leave no room, so memory is measured again for each.
        if self._setup is None or key != self._key or not image.memory_bytes:
            self._setup = None
            self._setup, self._key = self._predictor.set_up(image, with_others=self._batched), key
        return self._setup


def read_ahead(items: Iterator[tuple[T, Raster | None]]) -> Generator[tuple[T, Raster | None]]:
    """Yield the items, and meanwhile open further ones for as long as all open images are small and in memory."""
    held: deque[float] = deque()
    started: deque[Future[list[tuple[T, Raster | None]]]] = deque()

    def open_next() -> list[tuple[T, Raster | None]]:
        for item, image in items:
            held.append(0 if image is None else image.memory_bytes or math.inf)
            return [(item, image)]
        return []

    def open_if_there_is_room() -> list[tuple[T, Raster | None]]:
        return open_next() if sum(held.copy()) <= whole_image_bytes() // 2 else []

    with ThreadPoolExecutor(1, "anysize-opener") as opener:
        try:
            while True:
                opened: list[tuple[T, Raster | None]] = []
                while started and not opened:
                    opened = started.popleft().result()
                if not (opened := opened or open_next()):
                    return
                while len(started) < _MAX_IMAGES_AHEAD:
                    started.append(opener.submit(open_if_there_is_room))
                yield opened.pop()
                held.popleft()
        finally:
            opener.shutdown(cancel_futures=True)
