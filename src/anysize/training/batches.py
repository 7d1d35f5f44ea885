"""Loading each step's batches, and caching a frozen backbone's features of them."""

import hashlib
import math
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from anysize.data.crop_schedule import CropSchedule
from anysize.data.dataset import Dataset
from anysize.data.lost_files import LostFiles
from anysize.data.sampling import RESTORE_AND_RESUME, DrawnSample, Sampler, ViewCrop, ViewSampler
from anysize.distributed.world import World
from anysize.io.atomic import atomic
from anysize.io.scan_cache import count_cores
from anysize.models.network import Network
from anysize.models.parts import Backbone
from anysize.ops.devices import get_memory_format
from anysize.ops.precision import use_precision
from anysize.plan.hardware import pick_precision
from anysize.plan.plan import Plan
from anysize.progress import bar, say
from anysize.training.label_shift import remove_label_shift
from anysize.training.labelled_regions import list_regions
from anysize.training.mining import HardNegativeMiner
from anysize.training.state import RunState

Batch = tuple[Tensor, Any] | tuple[Tensor, Any, list[Tensor]]
"""Images (N, C, H, W), the method's targets and, if they are cached, the frozen backbone's feature maps."""
_StepData = tuple[list[DrawnSample], list[Batch]]

FEATURE_FOLDER = "features"
_MAX_THREADS = 32
_MAX_FLOAT16 = float(np.finfo(np.float16).max)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function to the tensors in nested lists and tuples, named or not."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, list | tuple):
        return value
    mapped = [map_tensors(function, item) for item in value]
    return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)


class BatchLoader:
    """Loads this rank's batches. A sample depends only on the seed, its number and the hard negatives in `state`.

    On a GPU, a thread for each core draws the next steps' samples, and collates and pins them. On a CPU, threads would
    only take cores from the network.
    """

    def __init__(
        self,
        plan: Plan,
        dataset: Dataset,
        network: Network,
        folder: Path,
        state: RunState,
        device: torch.device,
        world: World,
    ) -> None:
        self._settings, self._method, self._world = plan.train, plan.get_task().method, world
        self.lost = LostFiles(dataset.root, dataset.splits | {"test": dataset.test})
        """The files that any rank could not read."""
        self._shared_error_count = 0
        self._device, self._state = device, state
        threads = min(max(count_cores() // plan.train.devices, 1), _MAX_THREADS)
        self._pool = ThreadPoolExecutor(threads, "anysize-samples")
        self._collators = ThreadPoolExecutor(2, "anysize-batches")
        # Small steps are prefetched further ahead, so that every thread has a sample to draw.
        self._steps_ahead = max(math.ceil(2 * threads / (plan.train.batch * plan.train.accumulate)), 2)
        self._pending: dict[tuple[int, int, tuple[float, float]], Future[_StepData | None]] = {}

        seed, canvas = plan.train.seed, network.input_size(plan.augment.crop)
        region_share, hard_share = plan.augment.region_centred, plan.augment.hard_negatives
        regions = list_regions(dataset, self.lost, seed) if region_share else {}
        schedule = CropSchedule(regions, region_share, hard_share, seed)
        self.miner = HardNegativeMiner(plan, dataset, network, schedule, state, world) if hard_share else None
        crops = Sampler(dataset, plan.data, plan.augment, plan.input, seed, canvas, self.lost, schedule)
        self.epoch_length = crops.epoch_length
        self._sampler: Sampler | ViewSampler = crops
        self.cache: FeatureCache | None = None
        if (cache := plan.train.cache) is not None:
            size = network.input_size((max(cache.size[0], canvas[0]), max(cache.size[1], canvas[1])))
            augment = plan.augment.model_copy(update={"crop": size})
            view_schedule = CropSchedule(regions, region_share, 0, seed)
            views = Sampler(dataset, plan.data, augment, plan.input, seed, size, self.lost, view_schedule)
            # Flipping the labels swaps left and right keypoints, but flipping cached features does not.
            may_flip = plan.labels.keypoints is None
            self._sampler = ViewSampler(
                views, cache.views, plan.augment, canvas, network.spec.multiple, seed, schedule, may_flip=may_flip
            )
            precision = pick_precision(plan.train.precision, device) if device.type == "cpu" else "fp32"
            self.cache = FeatureCache(network.backbone, self._sampler, folder / FEATURE_FOLDER, device, precision)

    def load(self, step: int, batch: int) -> _StepData:
        """Return a step's samples, and their batches of at most `batch`. Raises if most images cannot be read."""
        loaded = None if self._device.type == "cpu" else self._take_prefetched(step, batch)
        if loaded is None:
            samples = [self._get_sample(number) for number in self._sample_numbers(step)]
            loaded = samples, self._collate(samples, batch)
        self._share_lost_files()
        self.lost.require_most_of("train", RESTORE_AND_RESUME)
        return loaded

    def close(self) -> None:
        for pool in (self._pool, self._collators):
            pool.shutdown(cancel_futures=True)

    def _take_prefetched(self, step: int, batch: int) -> _StepData | None:
        """Return the batches of a step, or None if the backbone must first run on one of their views."""

        def collate(futures: list[Future[Any]]) -> _StepData | None:
            samples = [future.result() for future in futures]
            if self.cache is not None and not all(sample.crop.view in self.cache for sample in samples):
                return None
            return samples, self._collate(samples, batch)

        # The first step is taken before the cache is filled, and filling it may drop views.
        is_settled = self.cache is None or self.cache.is_filled
        ahead = self._steps_ahead if is_settled else 0
        if self.miner is not None:  # The hard negatives of the next round are not yet known.
            ahead = min(ahead, -(step + 1) % self.miner.steps_per_round)
        wanted = [(later, batch, self._state.label_shift) for later in range(step, step + 1 + ahead)]
        self._pending = {key: future for key, future in self._pending.items() if key in wanted}
        for key in wanted:
            if key not in self._pending:
                futures = [self._pool.submit(self._sampler.sample, number) for number in self._sample_numbers(key[0])]
                self._pending[key] = self._collators.submit(collate, futures)
        return self._pending.pop(wanted[0]).result()

    def _sample_numbers(self, step: int) -> range:
        per_rank = self._settings.batch * self._settings.accumulate
        first = (step * self._world.size + self._world.rank) * per_rank
        return range(first, first + per_rank)

    def _get_sample(self, number: int) -> Any:
        sample: Any = self._sampler.sample(number)
        # A crop may be readable although its whole view is not. The sampler then leaves that image out.
        while self.cache is not None and not self.cache.prepare(sample.crop.view):
            sample = self._sampler.sample(number)
        return sample

    def _collate(self, samples: list[Any], batch: int) -> list[Batch]:
        count, batches = math.ceil(len(samples) / batch), []
        for index in range(count):
            part = samples[index * len(samples) // count : (index + 1) * len(samples) // count]
            images = torch.from_numpy(np.stack([sample.image for sample in part]))
            cached = [] if self.cache is None else [self.cache.read([sample.crop for sample in part])]
            labels = [remove_label_shift(sample, self._state.label_shift) for sample in part]
            batches.append((images, self._method.targets(labels), *cached))
        if self._device.type != "cuda":
            return cast(list[Batch], batches)
        # A new thread starts on GPU 0, and pinning there would cost that GPU a context for every rank.
        with torch.cuda.device(self._device):
            return cast(list[Batch], map_tensors(Tensor.pin_memory, batches))

    def _share_lost_files(self) -> None:
        new = list(self.lost.errors.items())[self._shared_error_count :]
        self._shared_error_count += len(new)
        for errors in self._world.all_gather(new, in_step=True):
            self.lost.errors.update(errors)


class FeatureCache:
    """Stores a frozen backbone's features of each augmented view on disk, so that they are computed only once.

    Files are named by a hash of the view's pixels, so resumed runs and other ranks reuse them only for unchanged data.
    Only the rows of a crop are read from a file.
    """

    def __init__(
        self, backbone: Backbone, views: ViewSampler, folder: Path, device: torch.device, precision: str
    ) -> None:
        self._backbone, self._views, self._folder, self._device = backbone, views, folder, device
        self._precision = precision
        self.is_filled = False
        self._files: dict[int, list[Path]] = {}
        """For each prepared view, one file for each of the backbone's feature maps."""

    def __contains__(self, view: int) -> bool:
        return view in self._files

    def read(self, crops: Sequence[ViewCrop]) -> list[Tensor]:
        """Return the backbone's float16 maps (N, C, h, w) for a batch of crops whose views have been prepared."""
        maps = []
        for level, stride in enumerate(self._backbone.spec.strides):
            arrays = [_read_crop(self._files[crop.view][level], crop, stride) for crop in crops]
            maps.append(torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2))
        return maps

    def fill(self, seconds: float | None, world: World) -> None:
        """Prepare this rank's share of the views. If that takes more than `seconds`, the later views are not used."""
        started, count = time.monotonic(), len(self._views)
        with bar("Computing features") as show:
            for view in range(world.rank, count, world.size):
                if seconds is not None and view > 0 and time.monotonic() - started > seconds:
                    self._views.limit(view)
                    say(f"There was time for the features of only {view} of the {count} views.")
                    break
                self.prepare(view)
                show((view + 1) / count)
        self.is_filled = True
        world.barrier()

    def prepare(self, view: int) -> bool:
        """Find or compute a view's features. Return False if its image can no longer be read."""
        if view not in self._files:
            if (pixels := self._views.render_view(view)) is None:
                return False
            pixels = np.ascontiguousarray(pixels)
            name = hashlib.sha256(pixels.data).hexdigest()[:24]
            files = [self._folder / f"{name}.{level}.npy" for level in range(len(self._backbone.spec.strides))]
            if not all(file.exists() for file in files):
                self._compute(pixels, files)
            self._files[view] = files
        return True

    def delete(self) -> None:
        self._files.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _compute(self, pixels: np.ndarray, files: list[Path]) -> None:
        """Run the backbone on one view (C, H, W), and store each feature map as (h, w, C) float16."""
        images = torch.from_numpy(pixels)[None].to(self._device, memory_format=get_memory_format(self._device))
        with use_precision(self._device, self._precision), torch.no_grad():
            maps = self._backbone.eval()(images)
        for file, features in zip(files, maps, strict=True):
            stored = features[0].permute(1, 2, 0).clamp(-_MAX_FLOAT16, _MAX_FLOAT16).half().contiguous()
            with atomic(file) as temporary:
                np.save(temporary, stored.cpu().numpy())


def _read_crop(path: Path, crop: ViewCrop, stride: int) -> np.ndarray:
    """Read the rows of a crop from a view's feature map (h, w, C), and return the crop."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        (_, width, channels), _, dtype = np.lib.format.read_array_header_1_0(file)
        top, height, row_values = crop.window.top // stride, crop.window.height // stride, width * channels
        rows = np.fromfile(file, dtype, height * row_values, offset=top * row_values * dtype.itemsize)
    return crop._replace(window=crop.window._replace(top=0)).apply(rows.reshape(height, width, channels), stride)
