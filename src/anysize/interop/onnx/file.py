"""Reading an exported file: its metadata and checksum, its weights, and a session that runs its graph."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError, Message
from torch import Tensor

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.models.custom import CustomBackbone
from anysize.models.network import Network
from anysize.plan.files import (
    HISTORY_KEY,
    attach_history,
    build_plan_network,
    encode_history,
    format_plan,
    load_weights,
    parse_stored_plan,
    parse_yaml,
)
from anysize.plan.plan import Plan
from anysize.plan.shareable import remove_local_paths

INPUT_NAME = "image"
WEIGHT_PREFIX = "network."
"""A weight's name in the graph is this prefix followed by its name in the state dict."""
MAX_FILE_BYTES = 2**31 - 1
"""The size limit of a protobuf message."""

_LAYOUT_VERSION = "1"
"""The version of the graph's names and of the metadata. The plan is versioned separately."""
_REMEDY = "Copy the file again, or repeat `anysize export`."


def write_metadata(model: onnx.ModelProto, plan: Plan, network: Network) -> None:
    """Write the metadata. The graph must not change afterwards."""
    size_limits = {"multiple": network.spec.multiple, "minimum": network.spec.minimum, "tile": plan.inference.tile}
    resizing = plan.data.model_dump(mode="json", include={"scale", "resize"})
    metadata = {
        "anysize.layout": _LAYOUT_VERSION,
        "anysize.task": plan.task,
        "anysize.schema": plan.labels.model_dump_json(),
        "anysize.input": json.dumps(plan.input.model_dump(mode="json") | size_limits | resizing),
        "anysize.plan": format_plan(remove_local_paths(plan)[0]),
        **encode_history(plan),
    }
    onnx.helper.set_model_props(model, metadata | {"anysize.sha256": _compute_checksum(model, metadata)})


def _compute_checksum(model: onnx.ModelProto, metadata: dict[str, str]) -> str:
    """Protobuf has no checksum, so without this a damaged weight would go unnoticed."""
    digest = hashlib.sha256((metadata["anysize.plan"] + metadata.get(HISTORY_KEY, "")).encode())
    for part in (*model.graph.input, *model.graph.node, *model.graph.initializer):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.hexdigest()


def read_file(path: Path) -> tuple[Plan, onnx.ModelProto]:
    """Read a file that `export` wrote. Reject any other file, and one that refers to external data."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError("is larger than the 2 GB limit of an ONNX file", _REMEDY, path)
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})", "Check the path.", path) from error
    except (DecodeError, UnicodeDecodeError):
        raise InputError("is damaged, or is not an ONNX file", _REMEDY, path) from None
    metadata = {entry.key: entry.value for entry in model.metadata_props if isinstance(entry.value, str)}
    if "anysize.plan" not in metadata:
        cause = "contains no plan, so its classes and normalisation are unknown"
        raise InputError(cause, "Give a complete file that `anysize export` wrote.", path)
    if (layout := metadata.get("anysize.layout")) != _LAYOUT_VERSION:
        raise InputError(
            f"has layout version {layout}, and this release reads {_LAYOUT_VERSION}", "Upgrade anysize.", path
        )
    plan = parse_stored_plan(parse_yaml(metadata["anysize.plan"].encode(), path), path)
    if model.functions or not _is_self_contained(model.graph):
        raise InputError("refers to other files, or to non-standard ONNX operators", _REMEDY, path)
    if metadata.get("anysize.sha256") != _compute_checksum(model, metadata):
        raise InputError("is damaged, or was changed after it was exported", _REMEDY, path)
    if [len(value.type.tensor_type.shape.dim) for value in model.graph.input] != [4]:
        raise InputError("does not have exactly one image input", _REMEDY, path)
    if plan.is_automatic("train.precision"):
        # The graph is float32, so a CPU's bf16 must not carry over from training to prediction.
        plan = plan.model_copy(update={"train": plan.train.model_copy(update={"precision": "auto"})})
    return attach_history(plan, metadata, path), model


def _is_self_contained(message: Any) -> bool:
    """Return False if a protobuf message contains external data or a custom operator at any depth."""
    if isinstance(message, onnx.TensorProto):
        return message.data_location == onnx.TensorProto.DEFAULT and not message.external_data
    if isinstance(message, onnx.NodeProto) and message.domain:
        return False
    for field, value in message.ListFields():
        if field.message_type is not None:
            children = [value] if isinstance(value, Message) else value
            if not all(map(_is_self_contained, children)):
                return False
    return True


def rebuild_network(model: onnx.ModelProto, plan: Plan, path: Path) -> Network:
    """Build the plan's PyTorch network with the graph's weights. Weights that prediction does not use are zero."""
    network = build_plan_network(plan)
    if isinstance(network.backbone, CustomBackbone):
        network = deepcopy(network)  # Do not zero the unused weights of the user's module.
    weights = {name: torch.zeros_like(weight) for name, weight in network.state_dict().items()}
    for tensor in model.graph.initializer:
        name = str(tensor.name).removeprefix(WEIGHT_PREFIX)
        if name in weights:
            try:
                weights[name] = torch.tensor(onnx.numpy_helper.to_array(tensor))
            except (ValueError, TypeError, KeyError) as error:
                raise InputError(f"has a damaged weight, {name}", _REMEDY, path) from error
    load_weights(network, weights, path)
    return network.eval()


def to_band_tensor(values: Sequence[float]) -> Tensor:
    """Return one number for each band as a tensor (1, C, 1, 1)."""
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)


def get_fixed_size(model: onnx.ModelProto) -> Size | None:
    """Return the graph's input (height, width), or None if those axes are dynamic."""
    height, width = (side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim[2:])
    return (height, width) if height and width else None


class Session:
    """An ONNX Runtime session that maps raw pixel values (1, C, H, W) to the graph's tensors listed in `names`.

    `model` is modified and cannot be used afterwards. `path` is only for messages.
    """

    def __init__(self, model: onnx.ModelProto, names: Sequence[str], path: Path) -> None:
        self._names, self._path = list(names), path
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Log only fatal errors. The others are raised as exceptions.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.intra_op_num_threads = torch.get_num_threads()
        # Between tiles, torch needs the cores and the memory.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        with self._translate_errors():
            _truncate_graph(model.graph, names)
            model.ClearField("metadata_props")  # ONNX Runtime could read session settings from it.
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, image: Tensor) -> dict[str, Tensor]:
        with self._translate_errors():
            arrays = self._session.run(self._names, {INPUT_NAME: image.contiguous().numpy()})
        return {name: torch.from_numpy(array) for name, array in zip(self._names, arrays, strict=True)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            if isinstance(error, MemoryError) or any(words in str(error) for words in ("bad_alloc", "to allocate")):
                raise MemoryError from error
            cause = f"cannot be run by ONNX Runtime ({' '.join(str(error).split())[:300]})"
            raise InputError(cause, "Upgrade onnxruntime, or use the model's folder.", self._path) from error


def _truncate_graph(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Make `names` the outputs, and drop the nodes that follow them: ONNX Runtime would run those too."""
    last = max(index for index, node in enumerate(graph.node) if any(name in names for name in node.output))
    del graph.node[last + 1 :]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
