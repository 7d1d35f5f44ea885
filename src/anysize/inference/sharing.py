"""Sharing prediction among processes: whole images where they can be spread evenly, and else an image's tiles.

Tiles come back to the leader, which merges them as it would its own. So the result is that of one process.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from anysize.cluster.group import Group
from anysize.data.dataset import Record
from anysize.errors import InputError
from anysize.geometry import Window
from anysize.inference.predictor import Predictor
from anysize.structures.raster import Raster
from anysize.tiling.view import View

_MOST_FAIR_SHARES = 1.25


def divided(costs: Sequence[int], processes: int) -> tuple[list[int], list[int]]:
    """The indices of the items that go to one process each, dearest first; and of those that would keep all waiting."""
    order, left = sorted(range(len(costs)), key=lambda index: -costs[index]), sum(costs)
    large = 0
    while large < len(order) and costs[order[large]] > _MOST_FAIR_SHARES * left / processes:
        left -= costs[order[large]]
        large += 1
    return order[large:], order[:large]


def own_tiles(group: Group, run: Callable[[Sequence[Window]], list[Any]], windows: Sequence[Window]) -> Any:
    """This process's run of neighbouring tiles, decoded. An InputError is returned, so that all stay in step."""
    first, last = (math.ceil(len(windows) * rank / group.size) for rank in (group.rank, group.rank + 1))
    own = windows[first:last]
    try:
        return run(own) if own else []
    except InputError as error:
        return error


class SharedPredictor(Predictor):
    """`predictor` on the image of `source`, with each request for tiles shared among `group`."""

    def __init__(self, predictor: Predictor, group: Group, source: Record | Path) -> None:
        vars(self).update(vars(predictor))
        self._group, self._source = group, source

    def views(self, image: Raster) -> list[View]:
        views = super().views(image)
        self._group.order("look_at", self._source)
        return [
            replace(
                view,
                run=partial(self._run_shared, index, view),
                at_once=self._group.size * view.at_once,
                expect=lambda _: None,
            )
            for index, view in enumerate(views)
        ]

    def _run_shared(self, index: int, view: View, windows: Sequence[Window]) -> list[Any]:
        if len(windows) == 1:
            return view.run(windows)
        self._group.order("run_tiles", index, list(windows))
        parts = [own_tiles(self._group, view.run, windows), *self._group.gather(None, self.device)]
        for part in parts:
            if isinstance(part, InputError):
                raise part
        return [tile for part in parts for tile in part]
