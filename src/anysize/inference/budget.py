"""The ceiling on memory, and what is left of it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from anysize.errors import InputError
from anysize.io.allowance import LEAST_IO_BYTES, USUAL_IO_BYTES, io_memory
from anysize.ops.memory import release_freed_memory
from anysize.plan.amounts import amount
from anysize.plan.free_memory import free_bytes, resident_bytes

_SHARE_OF_FREE = 0.9
_IO_SHARE, _PYTORCH_BYTES = 1 / 8, 500 << 20
"""Files get this share of what PyTorch itself leaves."""
_NEARLY_FULL = 0.9
_CUDA_CONTEXT_BYTES = 600 << 20
"""The driver's and the libraries' own, which PyTorch does not count."""
_UNSTEADY = 1.04
"""What a process holds differs a little from run to run, and the least budget that is named must hold in the next."""


class Budget:
    """On a CUDA device it is that device's memory, and otherwise this process's.

    Where no ceiling is `given`, it is this process's share of what is free, among `processes` on one machine.
    """

    def __init__(self, given: int | None, device: torch.device, processes: int = 1) -> None:
        self._device, self.given = device, given
        self.on_host = device.type != "cuda"
        host = resident_bytes() + int(_SHARE_OF_FREE * free_bytes() / processes)
        self._possible = host
        if not self.on_host:
            free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            self._possible = _CUDA_CONTEXT_BYTES + int(_SHARE_OF_FREE * free)
        self.ceiling = given or self._possible
        self.io_bytes = _io_share(min(self.ceiling, host) if self.on_host else host)
        self._scopes: list[ExitStack] = []

    def used(self, *, exactly: bool = False) -> int:
        """`exactly` first hands freed memory back, which then has to be touched anew."""
        if not self.on_host:
            return _CUDA_CONTEXT_BYTES + torch.cuda.memory_allocated(self._device)
        if exactly:
            release_freed_memory()
        return resident_bytes()

    def relieve(self) -> None:
        """Near the ceiling, hand back the holes that a long run leaves in the heap."""
        if self.on_host and resident_bytes() > _NEARLY_FULL * self.ceiling:
            release_freed_memory()

    def left(self, need: float, *, really: bool = False) -> int:
        """What remains beside `need` and the share for files; `really` also holds a given ceiling to what is free."""
        ceiling = min(self.ceiling, self._possible) if really else self.ceiling
        return math.floor(ceiling - need - self.on_host * self.io_bytes)

    def give_up_caches(self) -> None:
        """From now on, leave reading and writing the least that they work with."""
        if self.io_bytes > LEAST_IO_BYTES:
            self.io_bytes = LEAST_IO_BYTES
            if self._scopes:
                self._scopes[-1].enter_context(io_memory(self.io_bytes))

    def least(self, need: float) -> str:
        """The smallest ceiling that leaves room for `need`."""
        files = _io_share((need - _PYTORCH_BYTES * _IO_SHARE) / (1 - _IO_SHARE))
        return amount(_UNSTEADY * (need + self.on_host * files))

    def refusal(self, doing: str, need: float, otherwise: str) -> InputError:
        have = f"--memory {amount(self.ceiling)} is" if self.given else f"the {amount(self.ceiling)} that are free are"
        remedy = f"Give --memory {self.least(need)} or more" if self.given else f"Free {self.least(need)} in all"
        return InputError(f"{have} not enough for {doing}", f"{remedy}{otherwise}.")

    @contextmanager
    def limits(self) -> Iterator[None]:
        """Hold reading and writing to their share, and make a GPU's allocator fail rather than pass the ceiling."""
        with io_memory(self.io_bytes), self._capped(self.given), ExitStack() as scope:
            self._scopes.append(scope)
            try:
                yield
            finally:
                self._scopes.pop()

    def lifted(self) -> AbstractContextManager[None]:
        """Without a GPU's cap: the trial that tells how small a ceiling may be must run under any."""
        return self._capped(self.given and math.inf)

    @contextmanager
    def _capped(self, ceiling: float | None) -> Iterator[None]:
        if self.on_host or not ceiling:
            yield
            return
        before = torch.cuda.get_per_process_memory_fraction(self._device)
        share = (ceiling - _CUDA_CONTEXT_BYTES) / torch.cuda.mem_get_info(self._device)[1]
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(max(share, 0.0), 1.0), self._device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self._device)


def _io_share(ceiling: float) -> int:
    return int(min(max((ceiling - _PYTORCH_BYTES) * _IO_SHARE, LEAST_IO_BYTES), USUAL_IO_BYTES))
