"""Loading each step's batches, and caching a frozen backbone's features of them."""

import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.data.dataset import Dataset
from anysize.data.lost_files import LostFiles
from anysize.data.sampling import RESTORE_AND_RESUME, Sampler, ViewCrop, ViewSampler
from anysize.distributed.world import World
from anysize.io.atomic import atomic
from anysize.models.network import Network
from anysize.models.parts import Backbone
from anysize.plan.plan import Plan
from anysize.progress import bar, say

Batch = tuple[Tensor, Any] | tuple[Tensor, Any, list[Tensor]]
"""Images (N, C, H, W), the method's targets and, if they are cached, the frozen backbone's feature maps."""

FEATURE_FOLDER = "features"
_PREFETCHED_STEPS = 2
_MAX_FLOAT16 = float(np.finfo(np.float16).max)


class BatchLoader:
    """Loads this rank's batches. A sample depends only on the seed and its number, so a resumed run repeats none.

    On a GPU, threads prepare the next steps' samples. On a CPU they would only take cores from the network.
    """

    def __init__(
        self, plan: Plan, dataset: Dataset, network: Network, folder: Path, device: torch.device, world: World
    ) -> None:
        self._settings, self._method, self._world = plan.train, plan.get_task().method, world
        self.lost = LostFiles(dataset.root, dataset.splits | {"test": dataset.test})
        """The files that any rank could not read."""
        self._shared_error_count = 0
        self._prefetches = device.type != "cpu"
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
        self._pending: dict[int, Future[Any]] = {}

        seed, canvas = plan.train.seed, network.input_size(plan.augment.crop)
        crops = Sampler(dataset, plan.data, plan.augment, plan.input, seed, canvas, self.lost)
        self.epoch_length = crops.epoch_length
        self._sampler: Sampler | ViewSampler = crops
        self.cache: FeatureCache | None = None
        if (cache := plan.train.cache) is not None:
            size = network.input_size((max(cache.size[0], canvas[0]), max(cache.size[1], canvas[1])))
            augment = plan.augment.model_copy(update={"crop": size})
            views = Sampler(dataset, plan.data, augment, plan.input, seed, size, self.lost)
            # Flipping the labels swaps left and right keypoints, but flipping cached features does not.
            may_flip = plan.labels.keypoints is None
            multiple = network.spec.multiple
            self._sampler = ViewSampler(views, cache.views, plan.augment, canvas, multiple, seed, may_flip=may_flip)
            self.cache = FeatureCache(network.backbone, self._sampler, folder / FEATURE_FOLDER, device)

    def load(self, step: int) -> list[Batch]:
        """Return the `train.accumulate` batches of a step. Raises if most training images can no longer be read."""
        if self._prefetches:
            for later_step in range(step, step + _PREFETCHED_STEPS + 1):
                for number in self._sample_numbers(later_step):
                    if number not in self._pending:
                        self._pending[number] = self._pool.submit(self._sampler.sample, number)
        samples = [self._get_sample(number) for number in self._sample_numbers(step)]
        size = self._settings.batch
        batches = [self._collate(samples[first : first + size]) for first in range(0, len(samples), size)]
        self._share_lost_files()
        self.lost.require_most_of("train", RESTORE_AND_RESUME)
        return batches

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _sample_numbers(self, step: int) -> range:
        per_rank = self._settings.batch * self._settings.accumulate
        first = (step * self._world.size + self._world.rank) * per_rank
        return range(first, first + per_rank)

    def _get_sample(self, number: int) -> Any:
        sample: Any = self._pending.pop(number).result() if self._prefetches else self._sampler.sample(number)
        # A crop may be readable although its whole view is not. The sampler then leaves that image out.
        while self.cache is not None and not self.cache.prepare(sample.crop.view):
            sample = self._sampler.sample(number)
        return sample

    def _collate(self, samples: list[Any]) -> Batch:
        images = torch.from_numpy(np.stack([sample.image for sample in samples]))
        targets = self._method.targets([sample.labels for sample in samples])
        if self.cache is None:
            return images, targets
        return images, targets, self.cache.read([sample.crop for sample in samples])

    def _share_lost_files(self) -> None:
        new = list(self.lost.errors.items())[self._shared_error_count :]
        self._shared_error_count += len(new)
        for errors in self._world.all_gather(new, in_step=True):
            self.lost.errors.update(errors)


class FeatureCache:
    """Stores a frozen backbone's features of each augmented view on disk, so that they are computed only once.

    Files are named by a hash of the view's pixels, so resumed runs and other ranks reuse them only for unchanged data.
    A file is mapped into memory only while a crop is copied from it.
    """

    def __init__(self, backbone: Backbone, views: ViewSampler, folder: Path, device: torch.device) -> None:
        self._backbone, self._views, self._folder, self._device = backbone, views, folder, device
        self._files: dict[int, list[Path]] = {}
        """For each prepared view, one file for each of the backbone's feature maps."""

    def read(self, crops: Sequence[ViewCrop]) -> list[Tensor]:
        """Return the backbone's feature maps (N, C, h, w) for a batch of crops whose views have been prepared."""
        maps = []
        for level, stride in enumerate(self._backbone.spec.strides):
            arrays = [crop.apply(np.load(self._files[crop.view][level], mmap_mode="r"), stride) for crop in crops]
            maps.append(torch.from_numpy(np.stack(arrays)).to(self._device).float().permute(0, 3, 1, 2))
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
        images = torch.from_numpy(pixels)[None].to(self._device, memory_format=torch.channels_last)
        with torch.no_grad():
            maps = self._backbone.eval()(images)
        for file, features in zip(files, maps, strict=True):
            stored = features[0].permute(1, 2, 0).clamp(-_MAX_FLOAT16, _MAX_FLOAT16).half().contiguous()
            with atomic(file) as temporary:
                np.save(temporary, stored.cpu().numpy())
