"""The collectives that training, evaluation and prediction use. With one process, none of them communicates."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from anysize.distributed.ranks import RankInfo

T = TypeVar("T")
R = TypeVar("R")

ERROR_KEY = "error"
"""The key in the store under which the first rank that fails stores its exception."""
_STEP_TIMEOUT = timedelta(minutes=30)
"""The timeout inside a training step. It ends a job whose machine stops responding without closing its sockets."""
_LONG_TIMEOUT = timedelta(days=7)
"""The timeout elsewhere, such as while rank 0 reads the data or another rank predicts a very large image."""
_UNUSED_TAG = 1
_CLOSE_TAG = 2


class World:
    """All processes of one job. Every rank must call the same methods in the same order.

    Python objects are pickled and sent over gloo. Gradients use the process group that `tensor_group` returns.
    """

    def __init__(self, info: RankInfo | None = None, store: Any = None) -> None:
        self.info = info or RankInfo()
        self.rank, self.size, self.is_main = self.info.rank, self.info.size, self.info.rank == 0
        self._store = store
        self._rounds = count()
        self._nccl_group: Any = None
        self._nccl_watcher = threading.Thread(target=self._abort_nccl_on_failure, daemon=True)
        if self.size > 1:
            self._long_group: Any = dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
            self._step_group: Any = dist.new_group(backend="gloo", timeout=_STEP_TIMEOUT)

    def select_device(self, name: str) -> torch.device:
        """Return this rank's device, given the name of the first device on its machine."""
        device = self.info.pick_device(name)
        if device.type == "cuda" and self.size > 1:
            torch.cuda.set_device(device)
        return device

    def broadcast(self, value: Any = None) -> Any:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self._long_group)
        return value if self.is_main else values[0]

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value` on rank 0, in the order of the ranks. The other ranks get an empty list."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(value, values or None, 0, self._long_group)
        return values

    def all_gather(self, value: T, *, in_step: bool = False) -> list[T]:
        """Return every rank's `value` on every rank. `in_step` chooses the short timeout of a training step."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._step_group if in_step else self._long_group)
        return values

    def barrier(self) -> None:
        """Wait for all ranks. Unlike the other collectives, this can be interrupted by Ctrl-C."""
        if self.size > 1:
            waiting: Any = dist.barrier(self._long_group, async_op=True)
            while not waiting.is_completed():
                time.sleep(0.002)
            waiting.wait()

    def seconds_since(self, started: float) -> float:
        """Return the time since rank 0's `time.monotonic()` was `started`, so that all ranks get the same value."""
        return self.broadcast(time.monotonic() - started)

    def claim(self, items: Sequence[T]) -> Iterator[T]:
        """Yield the items that this rank is to work on. Each item goes to the next rank that is free."""
        counter = f"claimed/{next(self._rounds)}"
        index = self.rank  # The first item is fixed, so that every rank takes part however quick the others are.
        while index < len(items):
            if self.size > 1 and self._store.check([ERROR_KEY]):
                raise dist.DistError("another rank has failed")
            yield items[index]
            if self.size == 1:
                index += 1
            else:  # The shared counter numbers the items after the first one of each rank.
                index = self.size + self._store.add(counter, 1) - 1

    def map_unordered(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Share the calls of `function` among the ranks, and yield every result on rank 0 soon after it is ready.

        The other ranks must iterate too, and get nothing. Results pass through the store, so they must be small.
        """
        queue = f"results/{next(self._rounds)}"
        received = 0

        def receive() -> Iterator[R]:
            nonlocal received
            while self.size > 1 and self._store.check([f"{queue}/{received + 1}"]):
                received += 1
                yield pickle.loads(self._store.get(f"{queue}/{received}"))

        for result in map(function, self.claim(items)):
            if self.is_main:
                yield result
                yield from receive()
            else:
                self._store.set(f"{queue}/{self._store.add(queue, 1)}", pickle.dumps(result))
        self.barrier()
        if self.is_main:
            yield from receive()

    def tensor_group(self, device: torch.device) -> Any:
        """Return the process group for DistributedDataParallel and SyncBatchNorm on `device`."""
        if device.type != "cuda" or not dist.is_nccl_available():
            return self._step_group
        if self._nccl_group is None:
            self._nccl_group = dist.new_group(backend="nccl", timeout=_STEP_TIMEOUT)
            self._nccl_watcher.start()
        return self._nccl_group

    def close(self, *, failed: bool) -> None:
        """Destroy the process groups. If the job has `failed`, the other ranks' collectives raise at once."""
        if failed:
            self._disconnect(self._long_group)
            self._disconnect(self._step_group)
        if self._nccl_group is not None:
            with suppress(RuntimeError):
                if not failed:
                    dist.send(torch.zeros(1), (self.rank - 1) % self.size, self._long_group, _CLOSE_TAG)
                self._nccl_watcher.join()
                dist.destroy_process_group(self._nccl_group)
        dist.destroy_process_group(self._long_group)
        dist.destroy_process_group(self._step_group)

    def _disconnect(self, group: Any) -> None:
        # A destroyed gloo group keeps its sockets open while a traceback or a model still refers to it. But gloo
        # closes all of a group's sockets when a receive times out. A peer that has left already causes no timeout.
        for peer in range(self.size):
            if peer != self.rank:
                with suppress(RuntimeError):
                    receiving = dist.irecv(torch.zeros(1), peer, group, _UNUSED_TAG)
                    receiving.wait(timedelta(milliseconds=1))  # type: ignore[union-attr]

    def _abort_nccl_on_failure(self) -> None:
        """Wait for the message that the next rank sends in `close`, and abort NCCL if the connection breaks first.

        Unlike gloo, NCCL does not notice that a peer has died, and would wait until its timeout.
        An aborted step is never applied, because its losses are exchanged over gloo first, and that raises.
        """
        try:
            receiving: Any = dist.irecv(torch.zeros(1), (self.rank + 1) % self.size, self._long_group, _CLOSE_TAG)
            receiving.wait(timedelta(days=3650))
        except RuntimeError:
            self._nccl_group.abort()
