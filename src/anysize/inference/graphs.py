"""Replaying a network's kernels on a CUDA device, without the cost of launching each from Python."""

import warnings
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

Features = Callable[[Tensor], list[Tensor]]

_CALLS_BEFORE_RECORDING = 4
"""Recording costs about three passes, so it waits for signs of a long job."""
_TOLERANCE = 0.02


class Recorder(Protocol):
    def __call__(self, features: Features, example: Tensor) -> Features: ...


def cuda_graph(features: Features, example: Tensor) -> Features:
    """`features` for inputs like `example`, as one CUDA graph."""
    given, graph, kind = example.clone(), torch.cuda.CUDAGraph(), example.device.type
    # Cached casts of weights would be freed while the graph still points at them.
    casts = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)
    with torch.cuda.device(example.device), casts:
        torch.clear_autocast_cache()
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            features(given)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = features(given)

    def replay(images: Tensor) -> list[Tensor]:
        with torch.cuda.device(given.device):
            given.copy_(images)
            graph.replay()
            return [output.clone() for output in outputs]

    return replay


class Replayed:
    """`features`, recorded once inputs of one shape keep coming. A recording is checked on an input of its own.

    An input of another size ends it, since the network may then drop tables that the recording points at.
    """

    def __init__(self, features: Features, record: Recorder = cuda_graph) -> None:
        self._features, self._record = features, record
        self._replay: Features | None = None
        self._shape = torch.Size()
        self._calls = 0
        self._is_off = False

    def stop(self) -> None:
        self._replay, self._is_off = None, True

    def __call__(self, images: Tensor) -> list[Tensor]:
        if self._shape and images.shape[1:] != self._shape[1:]:
            self.stop()
        if self._is_off or (self._shape and len(images) < self._shape[0]):
            return self._features(images)
        if images.shape != self._shape:
            self._shape, self._calls, self._replay = images.shape, 0, None
        self._calls += 1
        if self._calls > _CALLS_BEFORE_RECORDING and self._replay is None:
            return self._recorded(images)
        return (self._replay or self._features)(images)

    def _recorded(self, images: Tensor) -> list[Tensor]:
        expected = self._features(images)
        try:
            replay = self._record(self._features, torch.randn_like(images))
            for own, wanted in zip(replay(images), expected, strict=True):
                if not (own - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
                    raise RuntimeError("it gave other results")
            self._replay = replay
        except RuntimeError as error:
            warnings.warn(f"The network runs without a CUDA graph: {str(error)[:200]}", stacklevel=2)
            self.stop()
        return expected
