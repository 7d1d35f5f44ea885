"""Sharing prediction among ranks: whole images where they can be spread evenly, and otherwise one image's tiles.

Rank 0 merges the tiles of all ranks in the same order as it would alone, so the result is that of one process.
"""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch

from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.geometry import Size, Window, describe
from anysize.inference.predictor import Predictor
from anysize.structures.raster import Raster
from anysize.tiling.view import View

T = TypeVar("T")

_MAX_FAIR_SHARES = 1.25
"""An image that is more work than this many times a rank's fair share would keep the other ranks waiting."""


class _TileRequest(NamedTuple):
    """Tiles of one size that rank 0 needs next. `view` is an index into `Predictor.views`."""

    view: int
    windows: list[Window]
    key: tuple[Any, ...]
    """The arguments with which the other ranks open the image."""


def split_by_cost(items: Sequence[T], costs: Sequence[int], ranks: int) -> tuple[list[T], list[T]]:
    """Return the items that go to one rank each, and those whose tiles are shared. Both start with the costliest."""
    order = sorted(range(len(items)), key=lambda index: -costs[index])
    remaining, shared_count = sum(costs), 0
    while shared_count < len(order) and costs[order[shared_count]] > _MAX_FAIR_SHARES * remaining / ranks:
        remaining -= costs[order[shared_count]]
        shared_count += 1
    return [items[index] for index in order[shared_count:]], [items[index] for index in order[:shared_count]]


def share_tiles(
    world: World, predictor: Predictor, open_image: Callable[..., Raster], use: Callable[[Callable[..., Any]], T]
) -> T | None:
    """Predict one image, or the planes of a stack, on all ranks. Each runs a fixed block of every batch of tiles.

    Rank 0 returns `use(predict)`, where `predict(image, *key)` replaces `Predictor.predict`. The other ranks open that
    image with `open_image(*key)`, and return None.
    """
    if world.is_main:
        result = use(partial(_predict_on_all_ranks, world, predictor))
        world.broadcast(None)
        return result

    @lru_cache(1)
    def open_views(*key: Any) -> tuple[Raster, list[View]]:
        image = open_image(*key)
        return image, predictor.views(image)

    def run(request: _TileRequest, windows: Sequence[Window]) -> list[Any]:
        (image, views), index = open_views(*request.key), request.view
        if views[index].grid.tile != windows[0].size:
            views[index] = _view_with_tile(predictor, image, index, windows[0].size)
        return views[index].run(windows)

    with predictor.limit_memory():
        while (request := world.broadcast()) is not None:
            _run_block(world, partial(run, request), request.windows)
    return None


def _predict_on_all_ranks(world: World, predictor: Predictor, image: Raster, *key: Any) -> Any:
    def run(index: int, view: View, windows: Sequence[Window]) -> list[Any]:
        if len(windows) == 1:
            return view.run(windows)
        world.broadcast(_TileRequest(index, list(windows), key))
        tiles = []
        for block in _run_block(world, view.run, windows):
            if isinstance(block, InputError):
                raise block
            if isinstance(block, bytes):
                block = torch.load(io.BytesIO(block), map_location=move_storage, weights_only=False)
            tiles += block
        return tiles

    def move_storage(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=predictor.device)

    views = [
        replace(view, run=partial(run, index, view), batch=world.size * view.batch, prefetch=lambda _: None)
        for index, view in enumerate(predictor.views(image))
    ]
    return predictor.merge(image, views)


def _run_block(world: World, run: Callable[[Sequence[Window]], list[Any]], windows: Sequence[Window]) -> list[Any]:
    """Run this rank's block of `windows`, and return all ranks' blocks on rank 0.

    Each is a list of tiles, a serialised list, or an InputError. Raising the error here would desynchronise the ranks.
    """
    first, last = (math.ceil(len(windows) * rank / world.size) for rank in (world.rank, world.rank + 1))
    block: Any
    try:
        block = run(windows[first:last]) if first < last else []
    except InputError as error:
        block = error
    if world.is_main:
        return [block, *world.gather(None)[1:]]
    if isinstance(block, list):
        # Unlike pickle, torch.save lets the receiver choose the GPU, and stores a batch's shared memory only once.
        stream = io.BytesIO()
        torch.save(block, stream)
        block = stream.getvalue()
    return world.gather(block)


def _view_with_tile(predictor: Predictor, image: Raster, index: int, tile: Size) -> View:
    """Return a view with rank 0's tile. A rank with more or less free memory may have chosen another one."""
    plan = predictor.plan
    inference = plan.inference.model_copy(update={"tile": tile, "stride": tile, "overlap": None, "whole": False})
    fixed = Predictor(plan.model_copy(update={"inference": inference}), predictor.network, predictor.device)
    view = fixed.views(image)[index]
    if view.grid.tile != tile:
        cause = f"one of the processes has too little memory for a tile of {describe(tile)}"
        raise InputError(cause, "Give a smaller --tile.")
    return view
