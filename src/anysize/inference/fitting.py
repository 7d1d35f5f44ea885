"""Fitting a prediction into the budget: the tile, the batch, and the room for merging.

Only the tile changes the result, so it gives way last, and only if it was chosen automatically.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.inference.budget import Budget
from anysize.inference.footprint import Footprint
from anysize.inference.layout import Layout
from anysize.io.allowance import whole_image_bytes
from anysize.io.raster import Raster
from anysize.models.network import Network
from anysize.progress import say
from anysize.tasks import sweep
from anysize.tasks.course import TileCost

_GPU_BATCH_PIXELS = 1 << 21
_FRAGMENTATION = 1.1
_FIXED_BYTES = 110 << 20
"""For libraries that load on first use, their threads' buffers, and transformed filters."""
_PLENTY_BYTES, _PLENTY_PER_PIXEL = 1 << 30, 8 << 10
"""Several times what any of the catalogue's networks needs. With so much to spare, nothing has to be measured."""
_INPUT_COPIES = 4
_MOST_READ_AT_ONCE = 1 << 22
"""Pixels, where shrinking averages them strip by strip."""


class HopelessBudget(InputError):
    """No image at all would fit."""


class Fit(NamedTuple):
    layout: Layout
    batch: int
    room: int
    """For the merger."""
    is_tight: bool


@dataclass(frozen=True)
class Job:
    """One image's prediction."""

    image: Raster
    extra: int
    """Bytes that it takes on the host whatever the tile."""
    least_room: Callable[[Layout, TileCost | None], int]
    measure: Callable[[], Footprint]


class Fitter:
    def __init__(self, budget: Budget, network: Network, *, batches: bool) -> None:
        self._budget, self._network, self._batches = budget, network, batches
        self._footprint: Footprint | None = None
        self._resting: int | None = None
        self._told: set[Size] = set()
        self.setbacks = 0
        """How often memory has run out all the same. Each time, less is tried."""

    def fit(self, layout: Layout, job: Job) -> Fit:
        budget, image = self._budget, job.image
        pixels = math.prod(self._input_size(layout, image))
        batch = max(_GPU_BATCH_PIXELS // pixels, 1) if self._batches else 1
        plenty = _PLENTY_BYTES + _PLENTY_PER_PIXEL * pixels * batch + self._beside(layout, job)
        room = budget.left(budget.used() + plenty, really=True)
        views = len(layout.resizings(image.size)) * len(layout.mirrorings)
        if room >= sweep.TILE_BYTES * views and pixels <= _GPU_BATCH_PIXELS and not self.setbacks:
            return Fit(layout, batch, room, is_tight=False)

        self._footprint = self._footprint or job.measure()
        tile = self._footprint.tile
        now = budget.used(exactly=True) - budget.on_host * image.held_bytes
        # The first figure stays, so that the tile is the same for every image, and a long run is not refused midway.
        self._resting = self._resting or now
        layouts = [layout, *layout.smaller()]
        needs = [self._need(each, job) + _FRAGMENTATION * job.least_room(each, tile) for each in layouts]
        # While a model is loaded, its weights are held twice.
        loading = budget.on_host * sum(weight.nbytes for weight in self._network.state_dict().values())
        totals = [self._resting + max(need, loading) for need in needs]
        if budget.left(min(totals)) < 0 and not self.setbacks:
            refusal = self._refusal(layouts, totals, image)
            hopeless = budget.left(self._resting + _FIXED_BYTES) < 0
            raise HopelessBudget(refusal.cause, refusal.remedy) if hopeless else refusal
        # A setback first takes the batch, where there is one, and each further one a step of the tile.
        first = min(max(self.setbacks - (batch > 1), 0), len(layouts) - 1)
        fitting = (index for index, total in enumerate(totals) if index >= first and budget.left(total) >= 0)
        index = next(fitting, totals.index(min(totals)))
        chosen = layouts[index]
        if self._input_size(chosen, image) != self._input_size(layout, image):
            self._tell(chosen, layout, totals[0])

        spare = max(budget.left(now + needs[index], really=True), 0) >> self.setbacks
        each = self._pass_bytes(chosen, image)
        batch = min(max(batch >> self.setbacks, 1), 1 + spare // 2 // each)
        room = job.least_room(chosen, tile) + int((spare - (batch - 1) * each) / _FRAGMENTATION)
        return Fit(chosen, batch, room, is_tight=True)

    def _input_size(self, layout: Layout, image: Raster) -> Size:
        tiles = (layout.grid(size).tile for _, size in layout.resizings(image.size))
        return self._network.input_size(max(tiles, key=math.prod), aligned=layout.plan.inference.align)

    def _pass_bytes(self, layout: Layout, image: Raster) -> int:
        assert self._footprint is not None
        return math.ceil(_FRAGMENTATION * self._footprint.peak(self._input_size(layout, image)))

    def _need(self, layout: Layout, job: Job) -> int:
        return _FIXED_BYTES + self._pass_bytes(layout, job.image) + self._beside(layout, job)

    def _beside(self, layout: Layout, job: Job) -> int:
        """What the image, the reading of tiles and the result take."""
        if not self._budget.on_host:
            return 0
        image, sizes = job.image, [size for _, size in layout.resizings(job.image.size)]
        pixels = math.prod(self._input_size(layout, image))
        under = min(pixels * math.prod(image.size) // min(map(math.prod, sizes)), math.prod(image.size))
        under = under if layout.plan.data.resampling == "bilinear" else min(under, _MOST_READ_AT_ONCE)
        waiting = pixels * len(sizes) * len(layout.mirrorings)
        reading = 4 * (image.channels + 1) * (max(_INPUT_COPIES * pixels, 3 * under) + waiting)
        # A small image is part of the share for files.
        held = image.held_bytes if image.held_bytes > whole_image_bytes() else 0
        return job.extra + held + image.reading_bytes + reading

    def _refusal(self, layouts: list[Layout], totals: list[float], image: Raster) -> InputError:
        least = min(totals)
        best = layouts[totals.index(least)]
        if best.plan.inference.whole:
            doing, otherwise = "one whole pass over", ", or predict in tiles with --tile 512"
        else:
            doing = f"tiles of {describe(self._input_size(best, image))} of"
            otherwise = ", or give a smaller --tile" if len(layouts) == 1 else ""
        return self._budget.refusal(f"{doing} an image of {describe(image.size)}", least, otherwise)

    def _tell(self, chosen: Layout, wished: Layout, need: float) -> None:
        if (tile := chosen.plan.inference.tile) not in self._told:
            self._told.add(tile)
            own, least = describe(wished.plan.inference.tile), self._budget.least(need)
            remedy = "" if self.setbacks else f" The model's own, of {own}, need --memory {least}."
            say(f"To fit the memory, tiles are {describe(tile)}.{remedy}")
