"""Running a graph with ONNX Runtime on the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import onnx
import onnxruntime
import torch
from torch import Tensor

from anysize.errors import InputError
from anysize.geometry import Size

INPUT = "image"


def bands_of(values: Sequence[float]) -> Tensor:
    """One number a band, as (1, C, 1, 1)."""
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)


def fixed_size(model: onnx.ModelProto) -> Size | None:
    """The one size that a graph takes, or None if its sides are free."""
    height, width = (side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim[2:])
    return (height, width) if height and width else None


class Session:
    """Takes an image (1, C, H, W) in its own units, and gives the values `names` of a graph, outputs or not.

    It uses `model` up. `path` is for messages.
    """

    def __init__(self, model: onnx.ModelProto, names: Sequence[str], path: Path) -> None:
        self._names, self._path = list(names), path
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised too.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.intra_op_num_threads = torch.get_num_threads()
        # Between tiles, torch needs the cores and the memory.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        with self._errors():
            _end_at(model.graph, names)
            model.ClearField("metadata_props")  # ONNX Runtime can take its settings from there.
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, image: Tensor) -> dict[str, Tensor]:
        with self._errors():
            arrays = self._session.run(self._names, {INPUT: image.contiguous().numpy()})
        return {name: torch.from_numpy(array) for name, array in zip(self._names, arrays, strict=True)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions share no base of their own.
            if isinstance(error, MemoryError) or any(words in str(error) for words in ("bad_alloc", "to allocate")):
                raise MemoryError from error
            cause = f"cannot be run by ONNX Runtime ({' '.join(str(error).split())[:300]})"
            raise InputError(cause, "Upgrade onnxruntime, or use the model's folder.", self._path) from error


def _end_at(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Make `names` the outputs, and drop the nodes that follow them: ONNX Runtime would run those too."""
    last = max(index for index, node in enumerate(graph.node) if any(name in names for name in node.output))
    del graph.node[last + 1 :]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
