"""Compiling the Numba kernels, and launching them on torch's threads.

An array of the type `fx` is float32 or bfloat16, whose bits Numba sees as uint16. Arithmetic is float32 for both.

Numba's thread pools are not used. Each of them either competes with torch's, whose idle threads spin, or aborts the
process when it is entered from two threads or after a fork.
"""

import ctypes
import inspect
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from anysize.ops.cpu import vectors

_MAX_BATCHES_PER_THREAD = 32
"""Each batch of work items is a call from Python, so batches must not be too small."""
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def choose_dtype(*tensors: Tensor) -> torch.dtype:
    """Return the type in which `tensors` are passed to a kernel's `fx` arrays."""
    return torch.bfloat16 if all(tensor.dtype == torch.bfloat16 for tensor in tensors) else torch.float32


def _to_array(tensor: Tensor) -> Any:
    return (tensor.detach().view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()


class NumbaKernel:
    """A parallel loop over work items. `function(first, last, *arguments)` processes those in `range(first, last)`.

    No two items may write to the same element, so that the result does not depend on the number of threads.
    """

    def __init__(self, function: Callable[..., None], argument_types: str) -> None:
        self._function, self._signature = function, f"void(i8, i8, {argument_types})"
        self._compiled: dict[str, Callable[..., None]] = {}

    def _compile(self, signature: str) -> Callable[..., None]:
        options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
        try:
            # Numba names its cache file after the function, and would miss a change to these options or to `vectors`.
            # Each signature has its own file, since two processes that add to one index may mix up their entries.
            source = inspect.getsource(vectors) + inspect.getsource(sys.modules[__name__])
            checksum = zlib.crc32((signature + source).encode())
            self._function.__qualname__ = f"{self._function.__name__}_{checksum:x}"
            # The cache is beside the source or, if that folder is read-only, in the user's cache folder.
            return vectors.njit(signature, cache=True, **options)(self._function)
        except Exception:  # Neither folder can be written, or the cache file is damaged.
            return vectors.njit(signature, **options)(self._function)

    def __call__(self, items: int, *arguments: Any) -> None:
        """Run `items` work items. Tensors among `arguments` are passed as NumPy arrays that share their memory."""
        is_half = any(isinstance(value, Tensor) and value.dtype == torch.bfloat16 for value in arguments)
        signature = self._signature.replace("fx", "u2" if is_half else "f4")
        if signature not in self._compiled:
            self._compiled[signature] = self._compile(signature)
        compiled, threads = self._compiled[signature], torch.get_num_threads()
        values = [_to_array(value) if isinstance(value, Tensor) else value for value in arguments]
        if threads == 1 or items <= 1:
            compiled(0, items, *values)
            return
        batches, errors = iter(_split_work(items, threads)), []

        def work(_: object = None) -> None:
            try:
                for first, last in batches:
                    compiled(first, last, *values)
            except BaseException as error:  # ctypes would only print an exception, even KeyboardInterrupt.
                errors.append(error)

        if parallel := _find_openmp_parallel():
            parallel(_Callback(work), None, threads, 0)
            work()  # Batches remain if a thread could not enter Python.
        else:
            with ThreadPoolExecutor(threads - 1) as pool:
                for _ in range(threads - 1):
                    pool.submit(work)
                work()
        if errors:
            raise errors[0]


def kernel(argument_types: str) -> Callable[[Callable[..., None]], NumbaKernel]:
    """Return a decorator that makes a `NumbaKernel`, given Numba's types for the arguments after `first` and `last`."""
    return lambda function: NumbaKernel(function, argument_types)


def _split_work(items: int, threads: int) -> list[tuple[int, int]]:
    """Split the items into batches of decreasing size (guided scheduling), so that all threads finish together."""
    smallest = max(items // (_MAX_BATCHES_PER_THREAD * threads), 1)
    bounds = [0]
    while remaining := items - bounds[-1]:
        bounds.append(bounds[-1] + min(max(remaining // (2 * threads), smallest), remaining))
    return list(pairwise(bounds))


@cache
def _find_openmp_parallel() -> Any:
    """Return the function that starts a parallel region in torch's OpenMP library, or None if there is none."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = [_Callback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel
