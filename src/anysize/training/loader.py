"""Loading each step's batches in time for a GPU, in as many worker processes as that takes."""

import math
import statistics
import time
from concurrent.futures import Future
from pathlib import Path

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from anysize.data.dataset import Dataset
from anysize.data.sampling import RESTORE_AND_RESUME
from anysize.distributed.world import World
from anysize.io.disk_copy import MIN_SPILLED_BYTES
from anysize.io.scan_cache import count_cores
from anysize.models.network import Network
from anysize.plan.hardware import free_bytes
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.training.batches import Batch, BatchMaker, StepData, StepRequest, map_tensors
from anysize.training.mining import HardNegativeMiner
from anysize.training.state import RunState
from anysize.training.workers import WorkerError, Workers

_TIMED_STEPS, _SECONDS_BEFORE_WORKERS = 5, 1.0
"""Workers take seconds to start, so a run first loads this many steps, and for this long, without them."""
_SPEED_MARGIN = 2
_MAX_WORKERS = 16
_WORKER_BYTES, _BYTES_PER_PICKLED_BYTE, _STEP_COPIES = 700 << 20, 6, 5
"""A worker needs memory for its libraries, for the labels, and for the step that it makes and the one that waits."""
_SHARE_OF_FREE_MEMORY = 0.5
_MAX_DECODED_BYTES = 32 << 30
"""Each worker keeps its own decoded copies of large images, so many of those get few workers, with several threads."""


class BatchLoader:
    """Loads this rank's batches. They are the same with any number of workers.

    On a CPU there are no workers, since they would only take cores from the network.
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
        self._settings, self._state, self._device, self._world = plan.train, state, device, world
        self._maker = maker = BatchMaker(plan, dataset, network, folder, device)
        self.epoch_length, self.cache = maker.epoch_length, maker.cache
        self.lost = maker.lost
        """The files that any rank could not read."""
        self._shared_error_count = 0
        mines = plan.augment.hard_negatives
        self.miner = HardNegativeMiner(plan, dataset, network, maker.schedule, state, world) if mines else None
        self._may_start_workers = device.type != "cpu"
        self._cores = max(count_cores() // plan.train.devices - 1, 1)
        self._records, self._input = dataset.splits["train"], plan.input
        self._workers: Workers | None = None
        self._are_workers_checked = False
        self._pending: dict[tuple[StepRequest, int], Future[StepData | None]] = {}
        self._loads: list[tuple[float, float]] = []
        """When each load without workers began and ended."""

    def load(self, step: int, batch: int) -> StepData:
        """Return a step's samples in batches of at most `batch`. Raises if most images cannot be read."""
        started, data = time.monotonic(), None
        try:
            if self._workers is not None and self._workers.are_ready():
                data = self._take_prefetched(self._workers, step, batch)
        except WorkerError as error:
            self.close()
            say(f"Warning: Training goes on without loading ahead, which is slower, because {error}.")
        data = data or self._maker.make(self._make_request(step, batch))
        # Filling the cache may drop views.
        if self._may_start_workers and (self.cache is None or self.cache.is_filled):
            self._loads.append((started, time.monotonic()))
            self._start_workers_if_due(data)
        self._share_lost_files()
        self.lost.require_most_of("train", RESTORE_AND_RESUME)
        return data

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers, self._pending = None, {}

    def _start_workers_if_due(self, data: StepData) -> None:
        loading = [end - start for start, end in self._loads]
        if len(loading) < _TIMED_STEPS or sum(loading) < _SECONDS_BEFORE_WORKERS:
            return
        self._may_start_workers = False
        computing = [later[0] - earlier[1] for earlier, later in zip(self._loads, self._loads[1:], strict=False)]
        wanted = math.ceil(_SPEED_MARGIN * statistics.median(loading) / max(min(computing), 1e-3))
        function = cloudpickle.dumps(self._maker.make_in_worker)
        step_bytes = sum(tensor.nbytes for tensor in _list_tensors(data.batches))
        worker_bytes = _WORKER_BYTES + _BYTES_PER_PICKLED_BYTE * len(function) + _STEP_COPIES * step_bytes
        fitting = int(_SHARE_OF_FREE_MEMORY * free_bytes() / self._settings.devices / worker_bytes)
        caching = max(_MAX_DECODED_BYTES // max(self._count_large_image_bytes(), 1), 1)
        if count := min(wanted, fitting, caching, self._cores, _MAX_WORKERS):
            self._workers = Workers(function, count, self._pin)

    def _count_large_image_bytes(self) -> int:
        pixel_bytes = self._input.channels * np.dtype(self._input.dtype).itemsize
        sizes = {record.ref: pixel_bytes * math.prod(record.size) for record in self._records}
        return sum(size for size in sizes.values() if size >= MIN_SPILLED_BYTES)

    def _take_prefetched(self, workers: Workers, step: int, batch: int) -> StepData | None:
        ahead = workers.count + 1
        if self.miner is not None:  # The hard negatives of the next round are not yet known.
            ahead = min(ahead, -(step + 1) % self.miner.steps_per_round)
        errors = dict(self.lost.errors)
        wanted = [(self._make_request(later, batch), len(errors)) for later in range(step, step + 1 + ahead)]
        arguments = self._maker.schedule.hard_negatives, errors, self._cores // workers.count
        self._pending = {key: self._pending.get(key) or workers.submit(key[0], *arguments) for key in wanted}
        data = self._pending.pop(wanted[0]).result()
        if data is not None and not self._are_workers_checked:
            own = _list_tensors(self._maker.make(wanted[0][0]).batches)
            theirs = _list_tensors(data.batches)
            if len(own) != len(theirs) or not all(map(_are_close, own, theirs)):
                raise WorkerError("a worker process gave other samples than this one")
            self._are_workers_checked = True
        return data

    def _make_request(self, step: int, batch: int) -> StepRequest:
        per_rank = self._settings.batch * self._settings.accumulate
        first = (step * self._world.size + self._world.rank) * per_rank
        return StepRequest(range(first, first + per_rank), batch, self._state.label_shift)

    def _pin(self, data: StepData | None) -> StepData | None:
        if data is None or self._device.type != "cuda":
            return data
        # A new thread starts on GPU 0, and pinning there would cost that GPU a context for every rank.
        with torch.cuda.device(self._device):
            return data._replace(batches=map_tensors(Tensor.pin_memory, data.batches))

    def _share_lost_files(self) -> None:
        new = list(self.lost.errors.items())[self._shared_error_count :]
        self._shared_error_count += len(new)
        for errors in self._world.all_gather(new, in_step=True):
            self.lost.errors.update(errors)


def _list_tensors(batches: list[Batch]) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(lambda tensor: tensors.append(tensor) or tensor, batches)  # type: ignore[func-returns-value]
    return tensors


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-4, equal_nan=True)
