"""Compiling a Numba kernel once, and running it on torch's threads.

Numba's own thread pools are not used. Each either competes with torch's, whose idle threads spin, or aborts the
process when it is entered from two threads or after a fork.
"""

import ctypes
import inspect
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.ops.cpu import vectors

_FINEST_PART = 32
"""No part is less than a thread's work divided by this: each is a call from Python."""
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Kernel:
    """`function(first, last, *arguments)` does the pieces of work from `first` up to `last`.

    No two pieces write to one place, so the result does not depend on the number of threads.
    """

    def __init__(self, function: Callable[..., None], argument_types: str) -> None:
        self._function, self._signature = function, f"void(i8, i8, {argument_types})"

    @cached_property
    def _compiled(self) -> Callable[..., None]:
        options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
        try:
            # Numba names its cache after the function, and would not notice a change in the vectors that it inlines.
            self._function.__qualname__ += f"_{zlib.crc32(inspect.getsource(vectors).encode()):x}"
            # Beside the source or, if that is read-only, in the user's cache folder.
            return vectors.njit(self._signature, cache=True, **options)(self._function)
        except Exception:  # neither can be written, or the cached file is damaged
            return vectors.njit(self._signature, **options)(self._function)

    def __call__(self, pieces: int, *arguments: Any) -> None:
        """Tensors among `arguments` are shared with the kernel as arrays."""
        compiled, threads = self._compiled, torch.get_num_threads()
        values = [value.detach().numpy() if isinstance(value, Tensor) else value for value in arguments]
        if threads == 1 or pieces <= 1:
            compiled(0, pieces, *values)
            return
        parts, errors = iter(_parts(pieces, threads)), []

        def work(_: object = None) -> None:
            try:
                for first, last in parts:
                    compiled(first, last, *values)
            except BaseException as error:  # ctypes would only print it, Ctrl-C included
                errors.append(error)

        if parallel := _openmp_parallel():
            parallel(_Callback(work), None, threads, 0)
            work()  # whatever a thread left that could not enter Python
        else:
            with ThreadPoolExecutor(threads - 1) as pool:
                for _ in range(threads - 1):
                    pool.submit(work)
                work()
        if errors:
            raise errors[0]


def kernel(argument_types: str) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates a kernel's function, given Numba's types for what follows `first` and `last`."""
    return lambda function: Kernel(function, argument_types)


def whole_vectors(tensor: Tensor) -> Tensor:
    """`tensor` as contiguous float32, its last axis filled with zeros to a multiple of LANES."""
    missing = -tensor.shape[-1] % vectors.LANES
    return (F.pad(tensor, (0, missing)) if missing else tensor).float().contiguous()


def _parts(pieces: int, threads: int) -> list[tuple[int, int]]:
    """Runs of pieces that get ever shorter, so that the threads that take them in turn finish together."""
    bounds = [0]
    while left := pieces - bounds[-1]:
        bounds.append(bounds[-1] + min(max(left // (2 * threads), pieces // (_FINEST_PART * threads), 1), left))
    return list(pairwise(bounds))


@cache
def _openmp_parallel() -> Any:
    """The call that starts a parallel region in the OpenMP library that torch is linked to, where there is one."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = [_Callback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel
