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

INPUT = "image"
WEIGHT_PREFIX = "network."
"""In a graph, a weight has this before the name that it has in a model folder."""
MAX_FILE_BYTES = 2**31 - 1
"""The size limit of a protobuf message."""

_LAYOUT = "1"
"""The version of the graph's names and of the metadata. The plan has a version of its own."""
_REMEDY = "Copy it again, or write it anew with `anysize export`."


def write_metadata(model: onnx.ModelProto, plan: Plan, network: Network) -> None:
    """Write the metadata. The graph must not change afterwards."""
    sides = {"multiple": network.spec.multiple, "minimum": network.spec.minimum, "tile": plan.inference.tile}
    resizing = plan.data.model_dump(mode="json", include={"scale", "resize"})
    metadata = {
        "anysize.layout": _LAYOUT,
        "anysize.task": plan.task,
        "anysize.schema": plan.labels.model_dump_json(),
        "anysize.input": json.dumps(plan.input.model_dump(mode="json") | sides | resizing),
        "anysize.plan": format_plan(remove_local_paths(plan)[0]),
        **encode_history(plan),
    }
    onnx.helper.set_model_props(model, metadata | {"anysize.sha256": _checksum(model, metadata)})


def _checksum(model: onnx.ModelProto, metadata: dict[str, str]) -> str:
    """Protobuf has no checksum, so without this a damaged weight would go unnoticed."""
    digest = hashlib.sha256((metadata["anysize.plan"] + metadata.get(HISTORY_KEY, "")).encode())
    for part in (*model.graph.input, *model.graph.node, *model.graph.initializer):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.hexdigest()


def read_file(path: Path) -> tuple[Plan, onnx.ModelProto]:
    """Read a file that `export` wrote. Any other, or one that refers to outside files, is refused."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError("is over 2 GB, which no ONNX file can be", _REMEDY, path)
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})", "Check the path.", path) from error
    except (DecodeError, UnicodeDecodeError):
        raise InputError("is damaged, or is not an ONNX file", _REMEDY, path) from None
    metadata = {entry.key: entry.value for entry in model.metadata_props if isinstance(entry.value, str)}
    if "anysize.plan" not in metadata:
        cause = "holds no plan, so its classes and normalisation are unknown"
        raise InputError(cause, "Give a whole file that `anysize export` wrote.", path)
    if (layout := metadata.get("anysize.layout")) != _LAYOUT:
        raise InputError(f"has layout version {layout}, and this release reads {_LAYOUT}", "Upgrade anysize.", path)
    plan = parse_stored_plan(parse_yaml(metadata["anysize.plan"].encode(), path), path)
    if model.functions or not _is_self_contained(model.graph):
        raise InputError("refers to other files, or to operators that are not ONNX's own", _REMEDY, path)
    if metadata.get("anysize.sha256") != _checksum(model, metadata):
        raise InputError("is damaged, or was changed after it was exported", _REMEDY, path)
    if [len(given.type.tensor_type.shape.dim) for given in model.graph.input] != [4]:
        raise InputError("takes no image", _REMEDY, path)
    return attach_history(plan, metadata, path), model


def _is_self_contained(part: Any) -> bool:
    """Whether no tensor or custom operator, at any depth, can refer to another file."""
    if isinstance(part, onnx.TensorProto):
        return part.data_location == onnx.TensorProto.DEFAULT and not part.external_data
    if isinstance(part, onnx.NodeProto) and part.domain:
        return False
    fields = (value for field, value in part.ListFields() if field.message_type is not None)
    return all(all(map(_is_self_contained, [value] if isinstance(value, Message) else value)) for value in fields)


def rebuild_network(model: onnx.ModelProto, plan: Plan, path: Path) -> Network:
    """The plan's network in PyTorch, with the graph's weights. Those that prediction never uses are zero."""
    network = build_plan_network(plan)
    if isinstance(network.backbone, CustomBackbone):
        network = deepcopy(network)  # The user's module must not lose those weights.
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


def per_band(values: Sequence[float]) -> Tensor:
    """One number for each band, as a tensor (1, C, 1, 1)."""
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)


def fixed_size(model: onnx.ModelProto) -> Size | None:
    """The one size that a graph takes, or None if its sides are free."""
    height, width = (side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim[2:])
    return (height, width) if height and width else None


class Session:
    """Takes an image (1, C, H, W) of raw pixel values, and returns the graph's values that `names` lists.

    `model` is modified and cannot be used afterwards. `path` is only for messages.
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
            _truncate_graph(model.graph, names)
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


def _truncate_graph(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Make `names` the outputs, and drop the nodes that follow them: ONNX Runtime would run those too."""
    last = max(index for index, node in enumerate(graph.node) if any(name in names for name in node.output))
    del graph.node[last + 1 :]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
