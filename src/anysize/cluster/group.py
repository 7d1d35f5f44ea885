"""The processes of one job. The leader decides and writes; each of the others runs a `Worker` at its orders."""

from __future__ import annotations

import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.distributed import Store

from anysize.cluster.messages import as_message, decode, own_class
from anysize.cluster.pulse import Pulse
from anysize.cluster.seats import Seat

if TYPE_CHECKING:
    from lightning_fabric.plugins.collectives import TorchCollective

T = TypeVar("T")

_HIRE, _FINISH = "hire", "finish"
_GPU_PATIENCE = timedelta(hours=1)
_MOST_UNREAD = 64


class Stopped(KeyboardInterrupt):
    """A process of the job got a signal. `number` is given if it was this one."""

    def __init__(self, number: int | None = None) -> None:
        super().__init__()
        self.number = number


class Worker:
    """What a follower does. It is built with its group and `hire`'s arguments; its public methods are the orders."""

    def __init__(self, group: Group) -> None:
        self.group = group


class Group:
    """A job of one process, which has nobody to tell anything."""

    def __init__(self, seat: Seat | None = None) -> None:
        self.seat = seat or Seat()
        self.rank, self.size = self.seat.rank, self.seat.size

    def device(self, name: str) -> torch.device:
        """This process's device, when the leader's is called `name`."""
        return self.seat.device(name)

    def hire(self, worker: type[Worker], *arguments: Any) -> None:
        self.order(_HIRE, worker.__module__, worker.__name__, Path.cwd(), *arguments)

    def order(self, method: str, *arguments: Any) -> None:
        """Have every follower call a method of its worker. The leader does not wait for them to finish."""

    def follow(self) -> Any:
        """Carry out the leader's orders, and return what it gives to `finish`."""
        raise TypeError("the leader follows nobody")

    def finish(self, result: T) -> T:
        """Let the followers go, with the job's result."""
        self.order(_FINISH, result)
        return result

    def gather(self, value: Any, device: torch.device | None = None) -> list[Any]:
        """On the leader, the followers' values by rank, with their tensors on `device`. Every process calls it."""
        return []

    def claims(self, total: int) -> Iterator[int]:
        """This process's numbers below `total`. Each goes to whichever asks first. Every process calls it."""
        return iter(range(total))

    def results(self, total: int, work: Callable[[int], T]) -> Iterator[T]:
        """Share out `work` on the numbers below `total`. Every process iterates; the leader gets each as it is done."""
        return map(work, self.claims(total))

    def check(self) -> None:
        """Raise if the job cannot go on."""

    def link_for(self, device: torch.device) -> TorchCollective | None:
        """Collectives for tensors on `device`. Every process calls it."""
        return None


class JoinedGroup(Group):
    """Orders travel over `link`, on the CPU. `cleanup` is unwound when the job ends."""

    def __init__(self, seat: Seat, store: Store, link: TorchCollective, pulse: Pulse, cleanup: ExitStack) -> None:
        super().__init__(seat)
        self._store, self._link, self._pulse, self.cleanup = store, link, pulse, cleanup
        self._rounds = count()

    def order(self, method: str, *arguments: Any) -> None:
        if method != _FINISH:
            self.check()
        message = as_message((method, arguments))
        self._link.broadcast(torch.tensor([len(message)]), 0)
        self._link.broadcast(message, 0)

    def follow(self) -> Any:
        self._pass_on_signals()
        worker = None
        while True:
            length = self._link.broadcast(torch.tensor([0]), 0)
            method, arguments = decode(self._link.broadcast(torch.empty(int(length), dtype=torch.uint8), 0).numpy())
            if method == _FINISH:
                return arguments[0]
            if method == _HIRE:
                worker = self._hired(*arguments)
            elif method.startswith("_"):
                raise pickle.UnpicklingError(f"{method} is not an order")
            else:
                getattr(worker, method)(*arguments)
            del arguments  # they may be a whole checkpoint

    def _hired(self, module: str, name: str, folder: Path, *arguments: Any) -> Worker:
        if not issubclass(kind := own_class(module, name), Worker):
            raise pickle.UnpicklingError(f"{name} is not a worker")
        if folder.is_dir():
            self.cleanup.enter_context(chdir(folder))  # orders may hold relative paths
        return kind(self, *arguments)

    def _pass_on_signals(self) -> None:
        """The leader saves on a signal and then ends the job, so a follower must outlive one."""

        def note(*_: object) -> None:
            self.check()
            self._pulse.signalled = True

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, note)
                self.cleanup.callback(signal.signal, number, previous or signal.SIG_DFL)

    def gather(self, value: Any, device: torch.device | None = None) -> list[Any]:
        if self.rank:
            message = as_message(value)
            self._link.send(torch.tensor([len(message)]), 0)
            self._link.send(message, 0)
            return []
        values = []
        for rank in range(1, self.size):
            length = self._link.recv(torch.tensor([0]), rank)
            values.append(decode(self._link.recv(torch.empty(int(length), dtype=torch.uint8), rank).numpy(), device))
        return values

    def claims(self, total: int) -> Iterator[int]:
        counter = f"claims/{next(self._rounds)}"
        # The first is dealt, so that every process takes part however quick the others are.
        number = self.rank
        while number < total:
            self.check()
            yield number
            number = self.size + self._store.add(counter, 1) - 1

    def results(self, total: int, work: Callable[[int], T]) -> Iterator[T]:
        queue = f"results/{next(self._rounds)}"
        if self.rank:
            self._post(queue, map(work, self.claims(total)))
            return
        own, taken = self.claims(total), 0
        while total:
            if self._store.check([key := f"{queue}/{taken + 1}"]):
                rank, length = map(int, self._store.get(key).split())
                yield decode(self._link.recv(torch.empty(length, dtype=torch.uint8), rank).numpy())
                taken += 1
            elif (number := next(own, None)) is not None:
                yield work(number)
            else:
                self.check()
                time.sleep(0.01)
                continue
            total -= 1

    def _post(self, queue: str, values: Iterator[Any]) -> None:
        """Send values to the leader without waiting for it to end its own piece of work."""
        sent: deque[Any] = deque()
        for message in map(as_message, values):
            sent.append(torch.distributed.isend(message, 0, self._link.group))  # type: ignore[arg-type]
            self._store.set(f"{queue}/{self._store.add(queue, 1)}", f"{self.rank} {len(message)}")
            if len(sent) > _MOST_UNREAD:
                sent.popleft().wait()
        for sending in sent:
            sending.wait()

    def check(self) -> None:
        if self._pulse.trouble is not None:
            raise RuntimeError("another process has left")  # as a collective would; `joined` tells why
        if self._pulse.signalled and not self.rank:
            raise Stopped

    def link_for(self, device: torch.device) -> TorchCollective:
        if device.type != "cuda" or not torch.distributed.is_nccl_available():
            return self._link
        link = TorchCollective().create_group(backend="nccl", timeout=_GPU_PATIENCE)
        self.cleanup.callback(lambda: self._pulse.trouble or link.teardown())  # it would wait for the dead
        return link

    def device(self, name: str) -> torch.device:
        if (device := super().device(name)).type == "cuda":
            torch.cuda.set_device(device)
        return device
