"""Running a network on batches of tiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from anysize.geometry import Window, describe
from anysize.inference.fitting import out_of_memory_remedy
from anysize.inference.reading import TileReader
from anysize.inference.tuned import GraphReplay, is_tunable, shallow_copy, tune
from anysize.models.network import Network
from anysize.ops.tuning import emulate_half_precision
from anysize.plan.hardware import is_out_of_memory, memory_errors
from anysize.tasks.base import Task


def decode(task: Task, network: Network, tiles: np.ndarray, device: torch.device, dtype: torch.dtype) -> list[Any]:
    """`Method.decode` for normalised tiles (N, H, W, C)."""
    inputs = torch.from_numpy(tiles)
    if device.type == "cuda":
        # From pinned memory the copy waits its turn on the device, and this thread goes on.
        inputs = inputs.pin_memory()
    inputs = inputs.to(device, non_blocking=device.type == "cuda").permute(0, 3, 1, 2)
    with (
        emulate_half_precision(device, dtype),
        torch.no_grad(),
        torch.autocast(device.type, dtype, dtype != torch.float32),
    ):
        return task.method.decode(network, inputs)


class Runner:
    """Runs the tiles of one image, `batch` at a time, and fewer from the moment that memory runs out.

    With `replay`, a CUDA graph may hold the memory of a second pass.
    """

    def __init__(
        self, task: Task, network: Network, device: torch.device, dtype: torch.dtype, batch: int, *, replay: bool
    ) -> None:
        self._task, self._network, self._device, self._dtype = task, tune(network), device, dtype
        self._batch = batch
        self._replayed = GraphReplay(self._network.features)
        if replay and device.type == "cuda" and is_tunable(network):
            self._network = shallow_copy(self._network, features=self._replayed)

    def run(self, reader: TileReader, windows: Sequence[Window]) -> list[Any]:
        decoded: list[Any] = []
        while len(decoded) < len(windows):
            batch = windows[len(decoded) : len(decoded) + self._batch]
            with memory_errors(f"a tile of {describe(batch[0].size)}", out_of_memory_remedy(batch[0].size)):
                try:
                    decoded += decode(self._task, self._network, reader.take(batch), self._device, self._dtype)
                except RuntimeError as error:
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                    self._batch = len(batch) // 2
                    self._replayed.stop()
        return decoded
