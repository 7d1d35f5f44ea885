"""The one path from an image to a prediction, shared by validation, `evaluate` and `predict`."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch

from anysize.data.warp import resize_whole
from anysize.errors import InputError
from anysize.geometry import Size, Transform, Window
from anysize.inference.budget import Budget
from anysize.inference.fitting import Fitter, Job, ResultsOverflowError, out_of_memory_remedy
from anysize.inference.footprint import Footprint
from anysize.inference.layout import Layout
from anysize.inference.reading import TileReader
from anysize.inference.runner import Runner, decode
from anysize.inference.tuned import load_kernels
from anysize.models.network import Network
from anysize.ops.memory import keep_freed_memory
from anysize.plan.hardware import DTYPES, is_out_of_memory, memory_errors, pick_precision
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.structures.raster import Raster
from anysize.tiling.schedule import TileCost
from anysize.tiling.view import View

T = TypeVar("T")

_MOST_PIXELS_RESIZED_WHOLE = 1 << 28
_MOST_SETBACKS = 4


class Predictor:
    """Runs `network`, which must be in evaluation mode and on `device`, as `plan` says.

    The memory budget must also hold `scores` where they will be asked for, and the result where it is `kept` in
    memory. Where the plan sets no budget, `processes` share what is free.
    """

    def __init__(
        self,
        plan: Plan,
        network: Network,
        device: torch.device,
        *,
        scores: bool = False,
        kept: bool = False,
        processes: int = 1,
    ) -> None:
        self.plan, self.task, self.network, self.device = plan, plan.bound_task(), network, device
        self._scores, self._kept = scores, kept
        self._dtype = DTYPES[pick_precision(plan.inference.precision, device)]
        self._layout = Layout(plan, network.spec.multiple if plan.inference.align else 1)
        self._budget = Budget(plan.inference.memory, device, processes)
        self._fitter = Fitter(self._budget, network, batches=device.type != "cpu")
        self._warn = cache(say)

    def limits(self) -> AbstractContextManager[None]:
        """Open, predict, and write or score within this, for the budget to hold."""
        return self._budget.limits()

    def predict(self, image: Raster) -> Any:
        """The task's lazy prediction for an image that conforms to `plan.input`."""
        return self.merged(image, self.views(image))

    def merged(self, image: Raster, views: Sequence[View]) -> Any:
        return self.task.method.merge(image, views, self.network.head, self.plan.labels)

    def views(self, image: Raster) -> list[View]:
        """The passes over an image, with tiles that fit the budget. If none do, InputError names the least budget."""
        job = Job(image, self._extra_bytes(image), partial(self._least_room, image), self._footprint)
        fit = self._fitter.fit(self._layout, job)
        keep_freed_memory()
        runner = Runner(self.task, self.network, self.device, self._dtype, fit.batch, replay=not fit.is_tight)
        thread = ThreadPoolExecutor(1, "anysize-tiles")
        padded = partial(self.network.input_size, aligned=self.plan.inference.align)
        views = []
        for unstretched, size in fit.layout.resizings(image.size):
            source, grid = image, fit.layout.grid(size)
            for step in self._resized_whole(image, (unstretched, size)):
                source = resize_whole(source, step, self.plan.data.resampling)
            frame = Transform.identity(source.size).resize(size)
            for mirrored in fit.layout.mirrorings:
                reader = TileReader(self.plan, source, frame.flip() if mirrored else frame, padded, thread, fit.batch)
                view = View(
                    size,
                    mirrored,
                    grid,
                    run=partial(self._run, runner, reader),
                    at_once=fit.batch,
                    is_blank=reader.is_blank,
                    expect=reader.expect,
                    room=fit.room,
                    count_results=partial(self._fitter.count_results, fit),
                    object_limit=lambda tile: self.network.head.object_limit(padded(tile)),
                    rerun=partial(self._rerun, reader),
                    warn=self._warn,
                )
                views.append(view)
        return views

    def retrying(self, work: Callable[[], T]) -> T:
        """`work()`, which predicts and can start again. If memory runs out, it is tried with less at a time."""
        with memory_errors("this prediction", out_of_memory_remedy(self.plan.inference.tile)):
            while True:
                try:
                    return work()
                except ResultsOverflowError:
                    say("What is found in this image needs more memory. Starting it again, with less for the tiles.")
                    continue
                except (InputError, RuntimeError) as error:
                    ran_out = is_out_of_memory(error.__cause__ if isinstance(error, InputError) else error)
                    if not ran_out or self._fitter.setbacks == _MOST_SETBACKS:
                        raise
                self._fitter.setbacks += 1
                say("Memory ran out. Starting this image again, with less at a time.")

    def work(self, size: Size, region: Window) -> int:
        """How many pixels go through the network to predict `region` of an image of `size`."""
        pixels = 0
        for _, working in self._layout.resizings(size):
            grid = self._layout.grid(working)
            shown = Transform.identity(working).resize(size).crop(region).source_window()
            pixels += len(grid.touching(shown)) * grid.tile[0] * grid.tile[1]
        return pixels * len(self._layout.mirrorings)

    def _run(self, runner: Runner, reader: TileReader, windows: Sequence[Window]) -> list[Any]:
        self._budget.relieve()
        return runner.run(reader, windows)

    def _rerun(self, reader: TileReader, window: Window, factor: int) -> Any:
        network = self.network if factor == 1 else self.network.with_higher_limits(factor)
        return self._run(Runner(self.task, network, self.device, self._dtype, 1, replay=False), reader, [window])[0]

    def _resized_whole(self, image: Raster, sizes: Sequence[Size]) -> list[Size]:
        """The sizes to resize to in turn, if the plan asks for another library's way; else tiles resample windows."""
        small = max(map(math.prod, (image.size, *sizes))) <= _MOST_PIXELS_RESIZED_WHOLE
        if self.plan.data.resampling == "area" or not small or image.may_have_gaps:
            return []
        # mmsegmentation stretches to a multiple in a step of its own, and transformers does not.
        steps = sizes if self.plan.data.resampling == "bilinear" else sizes[-1:]
        return [size for before, size in zip((image.size, *steps), steps, strict=False) if size != before]

    def _extra_bytes(self, image: Raster) -> int:
        steps = [size for sizes in self._layout.resizings(image.size) for size in self._resized_whole(image, sizes)]
        depth = image.channels * (1 if image.dtype == np.uint8 else 4)
        resized = 2 * depth * sum(map(math.prod, (image.size, *steps))) if steps else 0
        result = self._kept * (self.task.result_bytes + self._scores * 4 * len(self.plan.labels.classes))
        return resized + result * math.prod(image.size)

    def _least_room(self, image: Raster, layout: Layout, tile: TileCost | None) -> int:
        sizes = [size for _, size in layout.resizings(image.size)]
        idle = [View(size, flip, layout.grid(size), lambda _: []) for size in sizes for flip in layout.mirrorings]
        return self.merged(image, idle).least_room(tile, scores=self._scores)

    def _footprint(self) -> Footprint:
        def run(size: Size) -> Any:
            noise = np.random.default_rng(0).standard_normal((1, *size, self.plan.input.channels), np.float32)
            return decode(self.task, self.network, noise, self.device, self._dtype)[0]

        load_kernels(self.network)
        with self._budget.lifted():
            return Footprint.measure(self.network, run, aligned=self.plan.inference.align)


def place(network: Network, device: torch.device) -> Network:
    """The network on `device`, in the memory layout that convolutions run fastest in."""
    return network.to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]
