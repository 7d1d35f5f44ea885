"""Fitting a prediction into the budget: the tile, the batch, the room for merging, and the points or objects found.

Only the tile changes the result. So it gives way last, only under a ceiling that the user gave, and only if it was
chosen automatically. The memory that happens to be free never changes a result.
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
from anysize.models.network import Network
from anysize.progress import say
from anysize.structures.raster import Raster
from anysize.tiling import sweep
from anysize.tiling.schedule import TileCost

_GPU_BATCH_PIXELS = 1 << 21
_FRAGMENTATION = 1.1
_FIXED_BYTES = 110 << 20
"""For libraries that load on first use, their threads' buffers, and transformed filters."""
_PLENTY_BYTES, _PLENTY_PER_PIXEL = 1 << 30, 8 << 10
"""Several times what any of the catalogue's networks needs. With so much to spare, nothing has to be measured."""
_INPUT_COPIES = 4
_USUAL_TILE = 1024
_MARGIN = 1.04
"""A tile that is named must still fit in the next run, when a little less may be free."""
_MOST_READ_AT_ONCE = 1 << 22
"""Pixels, where shrinking averages them strip by strip."""
_RESULT_COPIES = 5
"""Sorting the points or objects of an image, removing duplicates and writing take this many times their bytes."""
_LEAST_RESULT_BYTES = 8 << 20
"""Part of the fixed bytes."""
_RESULT_SHARE = 1 / 4
"""Of the spare memory, until an image's results have needed more."""


class HopelessBudget(InputError):
    """No image at all would fit."""


class ResultsOverflowError(Exception):
    """The points or objects outgrew their share of the memory. They get a larger one when the image starts again."""


class Fit(NamedTuple):
    layout: Layout
    batch: int
    room: int
    """For the merger."""
    is_tight: bool
    result_bytes: float = math.inf
    """For the points or objects that are found."""
    total: float = 0
    """The bytes that the plan's own tile needs without them, where memory is tight."""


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
        self._results_come_first = False

    def fit(self, layout: Layout, job: Job) -> Fit:
        budget, image = self._budget, job.image
        pixels = math.prod(self._input_size(layout, image))
        batch = max(_GPU_BATCH_PIXELS // pixels, 1) if self._batches else 1
        plenty = _PLENTY_BYTES + _PLENTY_PER_PIXEL * pixels * batch + self._beside(layout, job)
        room = budget.left(budget.used() + plenty, really=True)
        views = len(layout.resizings(image.size)) * len(layout.mirrorings)
        spare = room - sweep.TILE_BYTES * views
        if spare >= 0 and pixels <= _GPU_BATCH_PIXELS and not self.setbacks and not self._results_come_first:
            results = (spare + _PLENTY_BYTES / 2) / _RESULT_COPIES if budget.on_host else math.inf
            return Fit(layout, batch, room, is_tight=False, result_bytes=results)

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
        if budget.given:
            index = self._choose_tile(layouts, totals, image, batched=batch > 1)
        else:
            index = 0
            self._require_free_memory(layouts, totals, image)
        chosen = layouts[index]

        spare = max(budget.left(now + needs[index], really=True), 0) >> self.setbacks
        each, results = self._pass_bytes(chosen, image), math.inf
        if budget.on_host:
            reserved = spare if self._results_come_first else int(_RESULT_SHARE * spare)
            spare -= reserved
            # The copies are made when the network is done, so they can take its place.
            results = _LEAST_RESULT_BYTES + min(reserved, (reserved + each) // _RESULT_COPIES)
        batch = min(max(batch >> self.setbacks, 1), 1 + spare // 2 // each)
        room = job.least_room(chosen, tile) + int((spare - (batch - 1) * each) / _FRAGMENTATION)
        return Fit(chosen, batch, room, is_tight=True, result_bytes=results, total=totals[0])

    def count_results(self, fit: Fit, held: int, done: float) -> None:
        """Raise if the `held` bytes of points or objects, found in the share `done` of an image, do not fit."""
        if held <= fit.result_bytes:
            return
        if not self._results_come_first:
            self._results_come_first = True
            raise ResultsOverflowError
        doing = "the points or objects that are found in this image"
        # The ceiling that is named must hold even if the rest of the image is three times as dense.
        expected = held * (1 + 3 * (1 - done) / done)
        raise self._budget.refusal(doing, fit.total + _RESULT_COPIES * expected, ", or cut the image into parts")

    def _choose_tile(self, layouts: list[Layout], totals: list[float], image: Raster, *, batched: bool) -> int:
        """The index of the first layout that fits the ceiling that the user gave."""
        budget = self._budget
        if budget.left(min(totals)) < 0 and not self.setbacks:
            best = layouts[totals.index(min(totals))]
            raise self._refusal(best, min(totals), image, f", or {_smaller_tile(best)}" if len(layouts) == 1 else "")
        # After an out-of-memory error, halve the batch; after further ones, also shrink the tile.
        first = min(max(self.setbacks - batched, 0), len(layouts) - 1)
        fitting = (index for index, total in enumerate(totals) if index >= first and budget.left(total) >= 0)
        index = next(fitting, totals.index(min(totals)))
        if self._input_size(layouts[index], image) != self._input_size(layouts[0], image):
            self._tell(layouts[index], layouts[0], totals[0])
        return index

    def _require_free_memory(self, layouts: list[Layout], totals: list[float], image: Raster) -> None:
        """Refuse unless the first layout fits what is free, and name a tile that does."""
        budget = self._budget
        # The estimate errs on the safe side. A GPU can simply try, since it fails cleanly where a host kills.
        if not budget.on_host or budget.left(totals[0]) >= 0:
            return
        budget.give_up_caches()
        if budget.left(totals[0]) >= 0:
            return
        fitting = (each for each, total in zip(layouts, totals, strict=True) if budget.left(_MARGIN * total) >= 0)
        if smaller := next(fitting, None):
            otherwise = f", or {_tile_option(smaller.plan.inference.tile)}, which changes the result slightly"
        else:
            otherwise = f", or {_smaller_tile(layouts[0])}" if len(layouts) == 1 else ""
        raise self._refusal(layouts[0], totals[0], image, otherwise)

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

    def _refusal(self, layout: Layout, total: float, image: Raster, otherwise: str) -> InputError:
        doing = f"tiles of {describe(self._input_size(layout, image))} of"
        if layout.plan.inference.whole:
            doing = "one whole pass over"
        refusal = self._budget.refusal(f"{doing} an image of {describe(image.size)}", total, otherwise)
        hopeless = self._budget.left((self._resting or 0) + _FIXED_BYTES) < 0
        return HopelessBudget(refusal.cause, refusal.remedy) if hopeless else refusal

    def _tell(self, chosen: Layout, wished: Layout, need: float) -> None:
        if (tile := chosen.plan.inference.tile) not in self._told:
            self._told.add(tile)
            own, least = describe(wished.plan.inference.tile), self._budget.least(need)
            remedy = "" if self.setbacks else f" The model's own, of {own}, need --memory {least}."
            say(f"To fit the memory, tiles are {describe(tile)}.{remedy}")


def _tile_option(tile: Size) -> str:
    size = f"{tile[0]}x{tile[1]}"
    return f"give --tile {size} (in training, --set inference.tile={size})"


def _smaller_tile(layout: Layout) -> str:
    return "predict in tiles with --tile 512" if layout.plan.inference.whole else "give a smaller --tile"


def out_of_memory_remedy(tile: Size) -> str:
    """What to do when one tile of this size has run out of memory."""
    smaller = min(max(tile[0] // 2, 1), _USUAL_TILE), min(max(tile[1] // 2, 1), _USUAL_TILE)
    return f"Free some memory, or leave out --whole and {_tile_option(smaller)}."
