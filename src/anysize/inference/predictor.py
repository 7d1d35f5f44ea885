"""The one path from an image to a prediction, shared by validation, `evaluate` and `predict`."""

import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from anysize.data.warp import resize_whole
from anysize.errors import InputError
from anysize.geometry import Size, Transform, Window, describe
from anysize.inference.footprint import Footprint
from anysize.inference.layout import TileLayout, TileReader
from anysize.inference.memory import MemoryLimit, MemoryPlan, MemoryPlanner, ResultsOverflowError, out_of_memory_remedy
from anysize.inference.tuned import GraphReplay, is_tunable, load_kernels, shallow_copy, tune
from anysize.io.conversion import IMAGES, FileOptions, Remark, find_pixel_size, plan_conversion
from anysize.io.filters import apply_filters
from anysize.io.slices import Slice, add_context, measure_stretch
from anysize.methods.base import Method
from anysize.models.network import Network
from anysize.ops.devices import make_contiguous_on_mps, upload
from anysize.ops.memory import keep_freed_memory
from anysize.ops.precision import use_precision
from anysize.plan.hardware import (
    explain_memory_errors,
    is_out_of_memory,
    pick_inference_precision,
    pick_precision,
)
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.structures.pixel_size import NO_RESCALING, Factors, find_rescaling
from anysize.structures.raster import Raster
from anysize.tiling.view import View

T = TypeVar("T")

_MAX_OOM_RETRIES = 4
_MAX_IMAGES_WARNED_OF = 10
_LARGE_SHRINK = 4
_NO_CONTEXT = (
    "Warning: This model learned from z-stacks, and is less accurate on an image that has no neighbouring slices. "
    "If the input is a z-stack, give it as one file, with --axes if it does not declare them."
)


class Predictor:
    """Runs `network`, which must be in evaluation mode and on `device`, with the method and settings of `plan`.

    The memory limit must also fit dense `scores` if they will be read, and the result if it is `kept` in memory.
    If the plan sets no limit, the free memory is divided among `processes`.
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
        self.plan, self.method, self.network, self.device = plan, plan.get_task().method, network, device
        # An exported graph has its own precision, so that of training does not carry over to it.
        asked = pick_precision(plan.inference.precision, device)
        self._precision = asked if network.is_exported else pick_inference_precision(plan, device)
        self._input_size = partial(network.input_size, aligned=plan.inference.align)
        self._layout = TileLayout(plan, network.spec.multiple if plan.inference.align else 1)
        self._limit = MemoryLimit(plan.inference.memory, device, processes)
        measure = partial(_measure_footprint, self.method, network, plan, device, self._precision)
        self._planner = MemoryPlanner(
            self._limit, network, self.method, measure, allow_batches=device.type != "cpu", scores=scores, kept=kept
        )
        self._warn_once = cache(say)
        self._reported: dict[str, set[str]] = {}

    def limit_memory(self) -> AbstractContextManager[None]:
        """Return a context that enforces the memory limit. Open, predict, and write or score an image inside it."""
        return self._limit.enforce()

    def prepare(self, image: Raster, name: str | Path) -> Raster:
        """Convert an image to the model's bands and units. `name` is the image's name in messages."""
        return self.make_preparer([image], name)(image)

    def make_preparer(self, planes: Sequence[Raster], name: str | Path) -> Callable[[Raster], Raster]:
        """Return a function that does what `prepare` does, in one way for all planes of a stack, given a few."""
        options = FileOptions(self.plan.data.bands, self.plan.data.pixel_size)
        conversion = plan_conversion(planes, self.plan.input, name, options, check_8_bits=True)
        for remark in conversion.remarks:
            self._report(remark, str(name))
        side = self.plan.data.resize.short_side
        if side and self.plan.is_automatic("data.resize.short_side") and min(planes[0].size) > _LARGE_SHRINK * side:
            message = f"This model shrinks {IMAGES} to a short side of {side} pixels, as it did its training images."
            self._report(Remark("note", f"{message} For a mosaic or a wide scene, give --scale instead."), str(name))
        return conversion.apply

    def _report(self, remark: Remark, name: str) -> None:
        """Say a note for the first image that it applies to, and a warning for the first few."""
        names = self._reported.setdefault(remark.message, set())
        if name in names or len(names) > (_MAX_IMAGES_WARNED_OF if remark.level == "warning" else 0):
            return
        names.add(name)
        more = "The same goes for further inputs, which are not listed." if len(names) > _MAX_IMAGES_WARNED_OF else ""
        parts = f"{remark.level.capitalize()}:", remark.message.replace(IMAGES, name), remark.detail, more
        say(" ".join(filter(None, parts)))

    def predict(self, image: Raster) -> Any:
        """Return the method's lazy `Prediction` for an image that conforms to `plan.input`."""
        return self.merge(image, self.views(image))

    def merge(self, image: Raster, views: Sequence[View]) -> Any:
        """Return the prediction from `views`, whose `run` may have been wrapped to share tiles among processes."""
        return self.method.merge(image, views, self.network.head, self.plan.labels)

    def views(self, image: Raster) -> list[View]:
        """Return the views of an image, with tiles that fit the memory limit. Raise an InputError if none do."""
        return [view for view, _ in self.read_views(image, self.set_up(image))]

    def set_up(self, image: Raster, *, with_others: bool = False) -> "Setup":
        """Plan the memory for an image. `with_others`, an image that is one tile may share its batch with others."""
        shares_batch = with_others and self.is_one_tile(image)
        memory = self._planner.plan(self._get_layout(image), add_context(image, self.plan.input), shares_batch)
        keep_freed_memory()
        runner = self._make_runner(self.network, memory.batch, replay=memory.fits_graph)
        return Setup(memory, runner, ThreadPoolExecutor(1, "anysize-tiles"))

    def describe_needs(self, image: Raster) -> Hashable:
        """Return a value that is equal for images that can use the same `Setup`."""
        pixels = image.size, image.channels, image.dtype, image.may_have_nodata, image.memory_bytes, image.decode_bytes
        return pixels, self._get_layout(image).rescaling, self._planner.retries

    def is_one_tile(self, image: Raster) -> bool:
        first, *others = self._get_layout(image).views(image.size)
        return not others and first.grid.tile == first.grid.size

    def _get_layout(self, image: Raster) -> TileLayout:
        rescaling = find_rescaling(find_pixel_size(image, self.plan.data.pixel_size), self.plan.input.pixel_size)
        return replace(self._layout, rescaling=rescaling)

    def read_views(self, image: Raster, setup: "Setup") -> list[tuple[View, TileReader]]:
        """Return each view of an image with the reader of its tiles."""
        if self.plan.input.context and not isinstance(image, Slice):
            self._warn_once(_NO_CONTEXT)
        stretch, image = measure_stretch(image, self.plan.input), add_context(image, self.plan.input)
        filters = self.plan.input.filters
        image = apply_filters(image, (step for step in filters if not step.after_resize))
        memory, runner, thread = setup
        views = []
        for scale in memory.layout.scales(image.size):
            source = image
            for size in memory.layout.whole_resizes(image, scale):
                source = resize_whole(source, size, self.plan.data.resampling)
            source = apply_filters(source, (step for step in filters if step.after_resize))
            resize = Transform.identity(source.size).resize(scale.size)
            for geometry in memory.layout.views_at(scale):
                transform = resize.flip() if geometry.mirrored else resize
                reader = TileReader(self.plan, source, stretch, transform, self._input_size, thread, memory.batch)
                view = View(
                    geometry.size,
                    geometry.mirrored,
                    geometry.grid,
                    run=partial(runner.run, reader),
                    batch=memory.batch,
                    is_blank=reader.is_blank,
                    prefetch=reader.prefetch,
                    max_bytes=memory.merge_bytes,
                    check_results=partial(self._planner.check_results, memory),
                    object_limit=lambda tile: self.network.head.object_limit(self._input_size(tile)),
                    rerun=partial(self._rerun, reader),
                    warn=self._warn_once,
                    area_scale=math.prod(memory.layout.rescaling),
                )
                views.append((view, reader))
        return views

    def call_with_retries(self, work: Callable[[], T]) -> T:
        """Call `work`, which predicts one image. If memory runs out, call it again with a smaller memory plan."""
        with explain_memory_errors("this prediction", out_of_memory_remedy(self.plan.inference.tile)):
            while True:
                try:
                    return work()
                except ResultsOverflowError:
                    say("This image's points or objects need more memory. Starting it again, with less for the tiles.")
                    continue
                except (InputError, RuntimeError) as error:
                    cause = error.__cause__ if isinstance(error, InputError) else error
                    if not is_out_of_memory(cause) or self._planner.oom_retries == _MAX_OOM_RETRIES:
                        raise
                self._planner.oom_retries += 1
                say("Memory ran out. Starting this image again, with fewer pixels at a time.")

    def count_pixels(self, size: Size, region: Window, rescaling: Factors = NO_RESCALING) -> int:
        """Return how many pixels go through the network to predict `region` of an image of `size`."""
        pixels = 0
        for view in replace(self._layout, rescaling=rescaling).views(size):
            needed = Transform.identity(view.size).resize(size).crop(region).source_window()
            pixels += len(view.grid.overlapping(needed)) * math.prod(view.grid.tile)
        return pixels

    def _make_runner(self, network: Network, batch: int, *, replay: bool) -> "TileRunner":
        return TileRunner(self.method, network, self.device, self._precision, self._limit, batch, replay)

    def _rerun(self, reader: TileReader, window: Window, factor: int) -> Any:
        network = self.network if factor == 1 else self.network.with_higher_limits(factor)
        return self._make_runner(network, 1, replay=False).run(reader, [window])[0]


class Setup(NamedTuple):
    """What an image is predicted with. Images that are alike can use the same."""

    memory: MemoryPlan
    runner: "TileRunner"
    thread: ThreadPoolExecutor


class TileRunner:
    """Runs tiles, `batch` at a time. It halves the batch whenever memory runs out.

    With `replay`, the backbone may run as a CUDA graph, which uses as much memory as a second pass.
    """

    def __init__(
        self,
        method: Method,
        network: Network,
        device: torch.device,
        precision: str,
        limit: MemoryLimit,
        batch: int,
        replay: bool,
    ) -> None:
        tuned = tune(network)
        self._limit, self._batch, self._graph = limit, batch, GraphReplay(tuned.features)
        if replay and device.type == "cuda" and is_tunable(network):
            tuned = shallow_copy(tuned, features=self._graph)
        self._decode = partial(_decode, method, tuned, device, precision)

    def run(self, reader: TileReader, windows: Sequence[Window]) -> list[Any]:
        """Return what `Method.decode` gives for each window."""
        return self.run_batches(reader.read, windows, windows[0].size) if windows else []

    def run_batches(self, read: Callable[[Sequence[T]], np.ndarray], tiles: Sequence[T], size: Size) -> list[Any]:
        """Decode tiles of `size`. `read` gives the (N, H, W, C) inputs of some."""
        self._limit.trim_heap_if_nearly_full()
        decoded: list[Any] = []
        while len(decoded) < len(tiles):
            batch = tiles[len(decoded) : len(decoded) + self._batch]
            with explain_memory_errors(f"a tile of {describe(size)}", out_of_memory_remedy(size)):
                try:
                    decoded += self._decode(read(batch))
                except RuntimeError as error:
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                    self._batch = len(batch) // 2
                    self._graph.stop()
        return decoded


def _decode(method: Method, network: Network, device: torch.device, precision: str, tiles: np.ndarray) -> list[Any]:
    """Call `Method.decode` on normalised tiles (N, H, W, C)."""
    inputs = torch.from_numpy(tiles)
    if device.type == "cuda":
        # A copy from pinned memory is asynchronous, so this thread does not wait for the device.
        inputs = inputs.pin_memory()
    inputs = make_contiguous_on_mps(upload(inputs, device).permute(0, 3, 1, 2))
    with use_precision(device, precision), torch.no_grad():
        return method.decode(network, inputs)


def _measure_footprint(method: Method, network: Network, plan: Plan, device: torch.device, precision: str) -> Footprint:
    def decode_noise(size: Size) -> Any:
        noise = np.random.default_rng(0).standard_normal((1, *size, plan.input.network_channels), np.float32)
        return _decode(method, network, device, precision, noise)[0]

    load_kernels(network)
    return Footprint.measure(network, decode_noise, aligned=plan.inference.align)
