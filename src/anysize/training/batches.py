"""The batches of each step."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch

from anysize.data.sampling import Sampler
from anysize.data.views import ViewSampler
from anysize.plan.train_settings import TrainSettings
from anysize.structures import Sample
from anysize.tasks.base import Task
from anysize.training.features import FeatureCache
from anysize.training.team import Team
from anysize.training.update import Batch

_STEPS_AHEAD = 2


class BatchSource(Protocol):
    def __call__(self, step: int) -> list[Batch]: ...


@contextmanager
def batch_source(
    sampler: Sampler | ViewSampler, task: Task, settings: TrainSettings, team: Team, cache: FeatureCache | None = None
) -> Iterator[BatchSource]:
    """Yield a function from a step's number to this process's batches. `cache` goes with a `ViewSampler`.

    Threads draw the coming steps while a GPU works; decoding and warping release the interpreter's
    lock. On a CPU they would only take cores from the network.
    """
    per_step = settings.batch * settings.accumulate
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    pending: dict[int, Future[Sample]] = {}

    prefetch = team.device.type != "cpu"

    def own_counters(step: int) -> range:
        first = (step * team.size + team.rank) * per_step
        return range(first, first + per_step)

    def collate(samples: list[Any]) -> Batch:
        images = torch.from_numpy(np.stack([sample.image for sample in samples]))
        targets = task.method.targets([sample.labels for sample in samples])
        return (images, targets) if cache is None else (images, targets, cache.maps([sample.cut for sample in samples]))

    def take(counter: int) -> Sample:
        sample: Any = pending.pop(counter).result() if prefetch else sampler.sample(counter)
        # A crop may be readable where its whole view is not. The sampler then leaves that image out.
        while cache is not None and not cache.prepare(sample.cut.view):
            sample = sampler.sample(counter)
        return sample

    def batches(step: int) -> list[Batch]:
        counters = own_counters(step)
        if prefetch:
            for counter in chain.from_iterable(map(own_counters, range(step, step + _STEPS_AHEAD + 1))):
                if counter not in pending:
                    pending[counter] = pool.submit(sampler.sample, counter)
        samples = [take(counter) for counter in counters]
        return [collate(samples[first : first + settings.batch]) for first in range(0, per_step, settings.batch)]

    try:
        yield batches
    finally:
        pool.shutdown(cancel_futures=True)
