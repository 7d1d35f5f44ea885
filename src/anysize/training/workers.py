"""Worker processes that each call a copy of one function. Threads would share the GIL with the loop that feeds a GPU.

Results come through pipes. Shared memory, which torch's DataLoader uses, is limited to 64 MB in a default container.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

import torch
from torch import Tensor

from anysize.distributed.children import start_child
from anysize.io.memory import share_caches
from anysize.ops.memory import keep_freed_memory

_PIPE_BYTES = 1 << 20


class WorkerError(Exception):
    """A worker process has ended."""


class Workers:
    """Starts `count` processes, which unpickle `function`. `finish` is applied to each result, in a thread here."""

    def __init__(self, function: bytes, count: int, finish: Callable[[Any], Any]) -> None:
        self.count, self._finish = count, finish
        self._threads = ThreadPoolExecutor(count, "anysize-workers")
        self._idle = SimpleQueue[subprocess.Popen[bytes]]()
        self._children = [start_child(_serve, 1, stdout=subprocess.PIPE) for _ in range(count)]
        self._starts = [self._threads.submit(self._exchange, child, (count, function)) for child in self._children]

    def are_ready(self) -> bool:
        """Return whether all have started, which takes seconds. Raise WorkerError if one has failed to."""
        return all(start.done() and start.result() for start in self._starts)

    def submit(self, *arguments: Any) -> Future[Any]:
        return self._threads.submit(lambda: self._finish(self._exchange(self._idle.get(), arguments)))

    def close(self) -> None:
        for child in self._children:
            child.kill()
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            with suppress(OSError), child:  # This closes its pipes, in which a request may be left.
                pass

    def _exchange(self, child: subprocess.Popen[bytes], request: Any) -> Any:
        assert child.stdin is not None and child.stdout is not None
        try:
            _send(request, child.stdin)
            return pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise WorkerError("a worker process has ended") from error
        finally:
            self._idle.put(child)


class _TensorPickler(pickle.Pickler):
    """Writes tensors as arrays, which are read straight into their memory. torch's own way copies them twice."""

    def reducer_override(self, value: Any) -> Any:
        return (torch.as_tensor, (value.numpy(),)) if isinstance(value, Tensor) else NotImplemented


def _send(value: Any, pipe: IO[bytes]) -> None:
    _TensorPickler(pipe, pickle.HIGHEST_PROTOCOL).dump(value)
    pipe.flush()


def _serve() -> None:
    """Answer requests until the parent closes the pipe."""
    # A scheduler signals all processes, and the parent then saves the run.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the results.
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(results, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    keep_freed_memory()
    with suppress(EOFError, BrokenPipeError):
        count, pickled = pickle.load(sys.stdin.buffer)
        share_caches(count)
        function = pickle.loads(pickled)
        del pickled
        _send(True, results)
        while True:
            _send(function(*pickle.load(sys.stdin.buffer)), results)
    os._exit(0)
