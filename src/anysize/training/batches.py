"""Making the batches of a training step: its samples, their targets and any cached features."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anysize.data.crop_schedule import CropSchedule, Place
from anysize.data.dataset import Dataset
from anysize.data.lost_files import LostFiles
from anysize.data.sampling import Sampler, ViewSampler
from anysize.errors import InputError
from anysize.geometry import Transform
from anysize.io.source import ImageRef
from anysize.models.network import Network
from anysize.plan.hardware import pick_precision
from anysize.plan.plan import Plan
from anysize.training.feature_cache import FEATURE_FOLDER, FeatureCache
from anysize.training.label_shift import remove_label_shift
from anysize.training.labelled_regions import list_regions

Batch = tuple[Tensor, Any] | tuple[Tensor, Any, list[Tensor]]
"""Images (N, C, H, W), the method's targets and, if they are cached, the frozen backbone's feature maps."""


class StepData(NamedTuple):
    crops: list[tuple[str, Transform]]
    """The name of each sample's image, and the transform that cut it from there."""
    batches: list[Batch]


class StepRequest(NamedTuple):
    """The numbers of a step's samples, the most that a batch may have, and `RunState.label_shift`."""

    numbers: range
    batch: int
    label_shift: tuple[float, float]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function to the tensors in nested lists and tuples, named or not."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, list | tuple):
        return value
    mapped = [map_tensors(function, item) for item in value]
    return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)


class BatchMaker:
    """A sample depends only on the seed, its number, the hard negatives of `schedule` and the `lost` files."""

    def __init__(self, plan: Plan, dataset: Dataset, network: Network, folder: Path, device: torch.device) -> None:
        self._method = plan.get_task().method
        self.lost = LostFiles(dataset.root, dataset.splits | {"test": dataset.test})
        seed, canvas = plan.train.seed, network.input_size(plan.augment.crop)
        region_share, hard_share = plan.augment.region_centred, plan.augment.hard_negatives
        regions = list_regions(dataset, self.lost, seed) if region_share else {}
        self.schedule = schedule = CropSchedule(regions, region_share, hard_share, seed)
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

    def make(self, request: StepRequest, apply: Callable[..., Iterable[Any]] = map) -> StepData:
        """`apply` maps a function over the samples' numbers."""
        samples = list(apply(self._draw, request.numbers))
        count, batches = math.ceil(len(samples) / request.batch), list[Any]()
        for index in range(count):
            part = samples[index * len(samples) // count : (index + 1) * len(samples) // count]
            images = torch.from_numpy(np.stack([sample.image for sample in part]))
            cached = [] if self.cache is None else [self.cache.read([sample.crop for sample in part])]
            labels = [remove_label_shift(sample, request.label_shift) for sample in part]
            batches.append((images, self._method.targets(labels), *cached))
        return StepData([(sample.record.name, sample.transform) for sample in samples], batches)

    def make_in_worker(
        self, request: StepRequest, hard_negatives: Sequence[Place], errors: dict[ImageRef, InputError], threads: int
    ) -> StepData | None:
        """Return None if anything goes wrong. The training process then makes the step itself, and deals with it."""
        self.schedule.hard_negatives, self.lost.errors = hard_negatives, dict(errors)
        try:
            with ThreadPoolExecutor(threads) as pool:
                data = self.make(request, pool.map if threads > 1 else map)
        except Exception:
            return None
        return data if len(self.lost.errors) == len(errors) else None

    def _draw(self, number: int) -> Any:
        sample: Any = self._sampler.sample(number)
        # A crop may be readable although its whole view is not. The sampler then leaves that image out.
        while self.cache is not None and not self.cache.prepare(sample.crop.view):
            sample = self._sampler.sample(number)
        return sample
