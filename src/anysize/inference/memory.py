"""Dividing a memory limit among the network, the batch, merging, files, and the points or objects that are found.

Of these, only the tile size changes the result. So it shrinks last, only under a limit that the user gave, and only if
it was chosen automatically. The amount of memory that happens to be free never changes a result.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import NamedTuple

import torch

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.inference.footprint import Footprint
from anysize.inference.layout import TileLayout
from anysize.io.memory import MAX_IO_BYTES, MIN_IO_BYTES, limit_io_memory, whole_image_bytes
from anysize.methods.base import Method
from anysize.models.network import Network
from anysize.ops.memory import release_freed_memory
from anysize.plan.hardware import free_bytes, resident_bytes
from anysize.plan.settings import format_bytes
from anysize.progress import say
from anysize.structures.raster import Raster
from anysize.tiling import sweep

_SHARE_OF_FREE = 0.9
_PYTORCH_BYTES = 500 << 20
_IO_SHARE = 1 / 8
"""Reading and writing files get this share of the limit, after _PYTORCH_BYTES is subtracted."""
_NEARLY_FULL = 0.9
_CUDA_CONTEXT_BYTES = 600 << 20
"""The memory of the driver and its libraries, which PyTorch does not count."""
_RERUN_MARGIN = 1.04
"""Memory use varies from run to run, and a limit or tile that a message suggests must fit in the next run."""
_GPU_BATCH_PIXELS = 1 << 21
_CPU_BATCH_PIXELS, _MAX_BATCHED_IMAGES = 1 << 19, 16
"""On a CPU, only small images gain from a batch."""
_FRAGMENTATION = 1.1
_FIXED_BYTES = 110 << 20
"""For libraries that load on first use, their threads' buffers, and transformed convolution filters."""
_SAFE_BYTES, _SAFE_BYTES_PER_PIXEL = 1 << 30, 8 << 10
"""This is several times what any built-in network needs. If so much is available, the network is not measured."""
_INPUT_COPIES = 4
_MAX_SUGGESTED_TILE = 1024
_MAX_PIXELS_READ_AT_ONCE = 1 << 22
_RESULT_COPIES = 5
"""Sorting the points or objects of an image, removing duplicates and writing take this many times their bytes."""
_MIN_RESULT_BYTES = 8 << 20
"""This much of _FIXED_BYTES is always available for points or objects."""
_MIN_FORECAST_SHARE = 1 / 16
_RESULT_SHARE = 1 / 4
"""The share of spare memory for points or objects, until an image needs more."""


class MemoryLimitTooLowError(InputError):
    """The limit is too low for any image, so the remaining images are not tried."""


class ResultsOverflowError(Exception):
    """The points or objects outgrew their share of the memory. They get a larger one when the image starts again."""


class MemoryLimit:
    """The limit on a CUDA device's memory or, for any other device, on the memory of this process.

    If none is `given`, the limit is this process's share of the free memory, among `processes` on one machine.
    """

    def __init__(self, given: int | None, device: torch.device, processes: int) -> None:
        self._device, self.given, self.on_host = device, given, device.type != "cuda"
        self._available = host_bytes = resident_bytes() + int(_SHARE_OF_FREE * free_bytes() / processes)
        if not self.on_host:
            free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            self._available = _CUDA_CONTEXT_BYTES + int(_SHARE_OF_FREE * free)
        self._limit = given or self._available
        self._io_bytes = _io_share(min(self._limit, host_bytes) if self.on_host else host_bytes)
        self._scopes: list[ExitStack] = []

    def used_bytes(self) -> int:
        return resident_bytes() if self.on_host else _CUDA_CONTEXT_BYTES + torch.cuda.memory_allocated(self._device)

    def spare_bytes(self, need: float) -> int:
        """Return the smaller of the limit and the free memory, minus `need` and the share for files."""
        return math.floor(min(self._limit, self._available) - self._add_io(need))

    def fits(self, need: float) -> bool:
        """Return whether `need` and the share for files are within the limit, even if less memory is free."""
        return self._add_io(need) <= self._limit

    def trim_heap_if_nearly_full(self) -> None:
        if self.on_host and resident_bytes() > _NEARLY_FULL * self._limit:
            release_freed_memory()

    def shrink_io_caches(self) -> None:
        """From now on, give reading and writing their minimum memory."""
        if self._io_bytes > MIN_IO_BYTES:
            self._io_bytes = MIN_IO_BYTES
            if self._scopes:
                self._scopes[-1].enter_context(limit_io_memory(self._io_bytes))

    def suggest_limit(self, need: float) -> str:
        """Return the lowest limit that fits `need`, as the option that sets it or as the memory to free."""
        # Solve limit = need + _io_share(limit) for the limit, and take the share of that.
        files = _io_share((need - _PYTORCH_BYTES * _IO_SHARE) / (1 - _IO_SHARE)) if self.on_host else 0
        minimum = format_bytes(_RERUN_MARGIN * (need + files))
        if self.given:
            return f"Give --memory {minimum} or more (in training, --set inference.memory={minimum})"
        return f"Free {minimum} in all"

    def make_error(self, purpose: str, need: float, alternative: str | None) -> InputError:
        limit = format_bytes(self._limit)
        subject = f"the memory limit of {limit} is" if self.given else f"the {limit} that are free are"
        remedy = self.suggest_limit(need) + (f", or {alternative}." if alternative else ".")
        return InputError(f"{subject} not enough for {purpose}", remedy)

    @contextmanager
    def enforce(self) -> Iterator[None]:
        """Limit reading and writing to their share, and make a GPU's allocator fail rather than exceed the limit."""
        with limit_io_memory(self._io_bytes), self.cap_gpu(self.given or math.inf), ExitStack() as scope:
            self._scopes.append(scope)
            try:
                yield
            finally:
                self._scopes.pop()

    @contextmanager
    def cap_gpu(self, limit: float) -> Iterator[None]:
        """Cap the GPU's allocator at `limit`. It is left alone unless the user gave a limit."""
        if self.on_host or not self.given:
            yield
            return
        before = torch.cuda.get_per_process_memory_fraction(self._device)
        share = (limit - _CUDA_CONTEXT_BYTES) / torch.cuda.mem_get_info(self._device)[1]
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(max(share, 0.0), 1.0), self._device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self._device)

    def _add_io(self, need: float) -> float:
        return need + self._io_bytes if self.on_host else need


class MemoryPlan(NamedTuple):
    """How one image is predicted within the limit."""

    layout: TileLayout
    batch: int
    merge_bytes: int
    result_bytes: float
    """The memory for the points or objects that are found."""
    fits_graph: bool = True
    """Whether a second pass fits, which is what a CUDA graph keeps for itself."""
    total_bytes: float = 0
    """What the process needs with the plan's tiles, apart from points or objects, if the footprint was measured."""


class MemoryPlanner:
    """Chooses a `MemoryPlan` for each image. `measure` gives the network's footprint, and is called at most once.

    The plan must also fit dense `scores` if they will be read, and the result if it is `kept` in memory.
    """

    def __init__(
        self,
        limit: MemoryLimit,
        network: Network,
        method: Method,
        measure: Callable[[], Footprint],
        *,
        allow_batches: bool,
        scores: bool,
        kept: bool,
    ) -> None:
        self._limit, self._network, self._method, self._measure = limit, network, method, measure
        self._allow_batches, self._scores, self._kept = allow_batches, scores, kept
        self._idle_bytes = 0
        self._prioritise_results = False
        self._announced_tiles: set[Size] = set()
        self.oom_retries = 0
        """How often memory has run out despite the plan. Each retry makes later plans smaller."""

    @property
    def retries(self) -> tuple[int, bool]:
        """Changes whenever earlier plans no longer hold."""
        return self.oom_retries, self._prioritise_results

    def plan(self, layout: TileLayout, image: Raster, shares_batch: bool = False) -> MemoryPlan:
        """Return the plan for an image, or raise an InputError that states the minimum memory.

        An image that `shares_batch` is one tile, and is run together with other images.
        """
        limit, pixels = self._limit, math.prod(self._input_size(layout, image))
        batch = max(_GPU_BATCH_PIXELS // pixels, 1) if self._allow_batches else 1
        if shares_batch:
            # Each image of a batch stays in memory, and may be far larger than its tile.
            fitting = whole_image_bytes() // max(image.memory_bytes, 1)
            batch = max(min(max(batch, _CPU_BATCH_PIXELS // pixels), _MAX_BATCHED_IMAGES, fitting), 1)
        safe_bytes = _SAFE_BYTES + _SAFE_BYTES_PER_PIXEL * pixels * batch + self._image_bytes(layout, image)
        merge_bytes = limit.spare_bytes(limit.used_bytes() + safe_bytes)
        spare = merge_bytes - sweep.MAX_BYTES_PER_VIEW * len(layout.views(image.size))
        if spare < 0 or pixels > _GPU_BATCH_PIXELS or self.oom_retries or self._prioritise_results:
            return self._plan_by_footprint(layout, image, batch)
        result_bytes = (spare + _SAFE_BYTES / 2) / _RESULT_COPIES if limit.on_host else math.inf
        return MemoryPlan(layout, batch, merge_bytes, result_bytes)

    def check_results(self, plan: MemoryPlan, result_bytes: int, fraction_done: float) -> None:
        """Raise an error if the points or objects that were found so far in an image do not fit."""
        # An image that is heading for too many results starts again early, while little work is lost.
        expected = 1 if self._prioritise_results else max(fraction_done, _MIN_FORECAST_SHARE)
        if result_bytes <= expected * plan.result_bytes:
            return
        if not self._prioritise_results:
            self._prioritise_results = True
            raise ResultsOverflowError
        # The suggested limit must be enough even if the rest of the image is three times as dense.
        need = plan.total_bytes + _RESULT_COPIES * result_bytes * (1 + 3 * (1 - fraction_done) / fraction_done)
        raise self._limit.make_error("the points or objects found in this image", need, "cut the image into parts")

    @cached_property
    def _footprint(self) -> Footprint:
        # The measurement determines the minimum limit, so it has to run under any limit.
        with self._limit.cap_gpu(math.inf):
            return self._measure()

    def _plan_by_footprint(self, wanted: TileLayout, image: Raster, batch: int) -> MemoryPlan:
        limit, layouts = self._limit, [wanted, *wanted.shrink_tiles()]
        merge_needs = [self._merge_bytes(layout, image) for layout in layouts]
        needs = [
            _FIXED_BYTES + self._pass_bytes(layout, image) + self._image_bytes(layout, image) + _FRAGMENTATION * merge
            for layout, merge in zip(layouts, merge_needs, strict=True)
        ]
        image_bytes = weight_bytes = 0
        if limit.on_host:
            release_freed_memory()
            image_bytes = image.memory_bytes
            weight_bytes = sum(weight.nbytes for weight in self._network.state_dict().values())
        used = limit.used_bytes() - image_bytes
        # The first measurement is kept, so that all images get the same tile, and a long job is not refused halfway.
        self._idle_bytes = self._idle_bytes or used
        # The limit must also allow for loading the model, when its weights are in memory twice.
        totals = [self._idle_bytes + max(need, weight_bytes) for need in needs]
        index = 0
        if limit.given:
            index = self._choose_tile(layouts, totals, image, batch)
        else:
            self._require_free_memory(layouts, totals, image)

        # Each out-of-memory error halves the spare memory and the batch.
        spare = max(limit.spare_bytes(used + needs[index]), 0) >> self.oom_retries
        pass_bytes, result_bytes = self._pass_bytes(layouts[index], image), math.inf
        if limit.on_host:
            reserved = spare if self._prioritise_results else int(_RESULT_SHARE * spare)
            spare -= reserved
            # The results are copied only after the network has finished, so the copies can use its memory.
            result_bytes = _MIN_RESULT_BYTES + min(reserved, (reserved + pass_bytes) // _RESULT_COPIES)
        batch = min(max(batch >> self.oom_retries, 1), 1 + spare // 2 // pass_bytes)
        spare -= (batch - 1) * pass_bytes
        fits_graph = not limit.on_host and not self.oom_retries and spare >= 2 * batch * pass_bytes
        if fits_graph:
            spare -= batch * pass_bytes
        merge_bytes = merge_needs[index] + int(spare / _FRAGMENTATION)
        return MemoryPlan(layouts[index], batch, merge_bytes, result_bytes, fits_graph, totals[0])

    def _choose_tile(self, layouts: list[TileLayout], totals: list[float], image: Raster, batch: int) -> int:
        """Return the index of the first layout that fits the limit that the user gave."""
        limit, cheapest = self._limit, totals.index(min(totals))
        if not limit.fits(totals[cheapest]) and not self.oom_retries:
            raise self._make_error(layouts[cheapest], totals[cheapest], image, _suggest_smaller_tile(layouts))
        # After an out-of-memory error, halve the batch; after further ones, also shrink the tile.
        shrinks = self.oom_retries - 1 if batch > 1 else self.oom_retries
        first = min(max(shrinks, 0), len(layouts) - 1)
        index = next((index for index in range(first, len(layouts)) if limit.fits(totals[index])), cheapest)
        tile, wanted = layouts[index].plan.inference.tile, layouts[0].plan.inference.tile
        is_smaller = self._input_size(layouts[index], image) != self._input_size(layouts[0], image)
        if is_smaller and tile not in self._announced_tiles:
            self._announced_tiles.add(tile)
            remedy = "" if self.oom_retries else f" {limit.suggest_limit(totals[0])} to keep the model's tiles."
            say(f"To fit the memory, tiles are {describe(tile)} and not {wanted[0]}x{wanted[1]}.{remedy}")
        return index

    def _require_free_memory(self, layouts: list[TileLayout], totals: list[float], image: Raster) -> None:
        """Raise an error, which names a tile that fits, unless the first layout fits the free memory."""
        limit = self._limit
        # The estimate is conservative. On a GPU it is safe to try, since running out raises an error there.
        # On the host, the operating system would kill the process.
        if not limit.on_host or limit.fits(totals[0]):
            return
        limit.shrink_io_caches()
        if limit.fits(totals[0]):
            return
        alternative = _suggest_smaller_tile(layouts)
        for layout, total in zip(layouts, totals, strict=True):
            if limit.fits(_RERUN_MARGIN * total):
                alternative = f"{_suggest_tile(layout.plan.inference.tile)}, which changes the result slightly"
                break
        raise self._make_error(layouts[0], totals[0], image, alternative)

    def _make_error(self, layout: TileLayout, total: float, image: Raster, alternative: str | None) -> InputError:
        purpose = f"tiles of {describe(self._input_size(layout, image))} of"
        if layout.plan.inference.whole:
            purpose = "one whole pass over"
        error = self._limit.make_error(f"{purpose} an image of {describe(image.size)}", total, alternative)
        if self._limit.fits(self._idle_bytes + _FIXED_BYTES):
            return error
        return MemoryLimitTooLowError(error.cause, error.remedy)

    def _input_size(self, layout: TileLayout, image: Raster) -> Size:
        largest_tile = max((view.grid.tile for view in layout.views(image.size)), key=math.prod)
        return self._network.input_size(largest_tile, aligned=layout.plan.inference.align)

    def _pass_bytes(self, layout: TileLayout, image: Raster) -> int:
        return math.ceil(_FRAGMENTATION * self._footprint.peak(self._input_size(layout, image)))

    def _merge_bytes(self, layout: TileLayout, image: Raster) -> int:
        views, head, tile = layout.views(image.size), self._network.head, self._footprint.tile
        return self._method.merge_bytes(image.size, views, head, layout.plan.labels, tile, self._scores)

    def _image_bytes(self, layout: TileLayout, image: Raster) -> int:
        """Return the host memory for the image, for reading its tiles, and for the result if that is kept."""
        if not self._limit.on_host:
            return 0
        views, image_pixels = layout.views(image.size), math.prod(image.size)
        tile_pixels = math.prod(self._input_size(layout, image))
        source_pixels = min(tile_pixels * image_pixels // min(math.prod(view.size) for view in views), image_pixels)
        if layout.plan.data.resampling != "bilinear":
            # Antialiased shrinking reads the source strip by strip.
            source_pixels = min(source_pixels, _MAX_PIXELS_READ_AT_ONCE)
        prefetched = tile_pixels * len(views)
        bytes_per_pixel = 4 * (image.channels + 1)  # The float32 channels, and the mask of valid pixels.
        total = bytes_per_pixel * (max(_INPUT_COPIES * tile_pixels, 3 * source_pixels) + prefetched)
        # A small image is already counted in the share for files.
        if image.memory_bytes > whole_image_bytes():
            total += image.memory_bytes
        if steps := [size for scale in layout.scales(image.size) for size in layout.whole_resizes(image, scale)]:
            sample_bytes = 1 if image.dtype == "uint8" else 4
            total += 2 * image.channels * sample_bytes * (image_pixels + sum(map(math.prod, steps)))
        if self._kept:
            score_bytes = 4 * self._method.channels(layout.plan.labels) if self._scores else 0
            total += (self._method.result_bytes + score_bytes) * image_pixels
        return total + image.decode_bytes


def out_of_memory_remedy(tile: Size) -> str:
    """Return what to do when a single tile of this size has run out of memory."""
    height, width = (min(max(side // 2, 1), _MAX_SUGGESTED_TILE) for side in tile)
    return f"Free some memory, or leave out --whole and {_suggest_tile((height, width))}."


def _suggest_tile(tile: Size) -> str:
    size = f"{tile[0]}x{tile[1]}"
    return f"give --tile {size} (in training, --set inference.tile={size})"


def _suggest_smaller_tile(layouts: list[TileLayout]) -> str | None:
    """There is nothing to suggest if smaller tiles have already been tried."""
    if len(layouts) > 1:
        return None
    return "predict in tiles with --tile 512" if layouts[0].plan.inference.whole else "give a smaller --tile"


def _io_share(limit: float) -> int:
    return int(min(max((limit - _PYTORCH_BYTES) * _IO_SHARE, MIN_IO_BYTES), MAX_IO_BYTES))
