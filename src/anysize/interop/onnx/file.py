"""Reading an exported file: its metadata and checksum, its weights, and a session that runs its graph."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Self

import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError, Message
from torch import Tensor

from anysize.errors import InputError
from anysize.geometry import Size, describe, round_up
from anysize.io.digest import value_digest
from anysize.models.custom import CustomBackbone
from anysize.models.network import Network
from anysize.models.parts import FeatureSpec
from anysize.plan.files import (
    HISTORY_KEY,
    attach_history,
    build_plan_network,
    encode_history,
    format_plan,
    load_weights,
    parse_stored_plan,
    parse_yaml,
    read_yaml,
)
from anysize.plan.plan import Plan
from anysize.plan.shareable import remove_local_paths
from anysize.structures import InputSpec

INPUT_NAME = "image"
LIMIT_NAME = "limit_factor"
"""Mask R-CNN's optional input, (1,) int64, which multiplies its limits on proposals and objects."""
WEIGHT_PREFIX = "network."
"""A weight's name in the graph is this prefix followed by its name in the state dict."""
MAX_FILE_BYTES = 2**31 - 1
"""The size limit of a protobuf message."""

_LAYOUT_VERSION, _INT8_LAYOUT_VERSION = "1", "1-int8"
"""The version of the graph's names and of the metadata. The plan is versioned separately."""
_CHECKSUM_KEY, _PLAN_CHECKSUM_KEY, _OUTLINE_KEY = "anysize.sha256", "anysize.plan_sha256", "anysize.outline_sha256"
_REMEDY = "Copy the file again, or repeat `anysize export`."


class OnnxFile(NamedTuple):
    plan: Plan
    model: onnx.ModelProto
    is_converted: bool
    """Whether the graph was quantised or optimised, so that its weights and inner tensors cannot be found."""


def write_metadata(model: onnx.ModelProto, plan: Plan, multiple: int, minimum: int, *, int8: bool = False) -> None:
    """Write the metadata. The graph must not change afterwards."""
    size_limits = {"multiple": multiple, "minimum": minimum, "tile": plan.inference.tile}
    resizing = plan.data.model_dump(mode="json", include={"scale", "resize"})
    metadata = {
        "anysize.layout": _INT8_LAYOUT_VERSION if int8 else _LAYOUT_VERSION,
        "anysize.task": plan.task,
        "anysize.schema": plan.labels.model_dump_json(),
        "anysize.input": json.dumps(plan.input.model_dump(mode="json") | size_limits | resizing),
        "anysize.plan": format_plan(remove_local_paths(plan)[0]),
        **encode_history(plan),
    }
    metadata[_PLAN_CHECKSUM_KEY], metadata[_OUTLINE_KEY] = _digest_plan(metadata).hexdigest(), _digest_outline(model)
    metadata[_CHECKSUM_KEY] = _compute_checksum(model, metadata)
    onnx.helper.set_model_props(model, metadata)
    # Programs that build a new model around the graph lose the metadata, but mostly keep the graph's description.
    model.graph.doc_string = json.dumps(metadata)


def get_checksum(model: onnx.ModelProto) -> str:
    return _read_metadata(model)[_CHECKSUM_KEY]


def _digest_plan(metadata: dict[str, str]) -> "hashlib._Hash":
    return hashlib.sha256((metadata["anysize.plan"] + metadata.get(HISTORY_KEY, "")).encode())


def _compute_checksum(model: onnx.ModelProto, metadata: dict[str, str]) -> str:
    """Protobuf has no checksum, so without this a damaged weight would go unnoticed."""
    digest = _digest_plan(metadata)
    for part in (*model.graph.input, *model.graph.node, *model.graph.initializer):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.hexdigest()


def _digest_outline(model: onnx.ModelProto) -> str:
    """Digest the operators and the weights' types. Converting a graph changes them, and damage to a value does not."""
    operators, types = [node.op_type for node in model.graph.node], [part.data_type for part in model.graph.initializer]
    return value_digest(operators, types)


def _has_new_outline(model: onnx.ModelProto, metadata: dict[str, str]) -> bool:
    if _OUTLINE_KEY in metadata:
        return metadata[_OUTLINE_KEY] != _digest_outline(model)
    # Earlier releases stored no outline. They wrote only standard operators, in float32.
    types = {part.data_type for part in model.graph.initializer}
    narrow_types = {onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT16}
    return bool(types & narrow_types) or len(model.opset_import) > 1 or model.producer_name != "pytorch"


def _read_metadata(model: onnx.ModelProto) -> dict[str, str]:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if "anysize.plan" not in metadata:
        with suppress(ValueError, TypeError, RecursionError):
            metadata = dict(json.loads(model.graph.doc_string))
    return {key: value for key, value in metadata.items() if isinstance(value, str)}


def read_file(path: Path) -> OnnxFile:
    """Read a file that `export` wrote, or a quantised or optimised copy. Reject one that refers to external data."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError("is larger than the 2 GB limit of an ONNX file", _REMEDY, path)
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})", "Check the path.", path) from error
    except (DecodeError, UnicodeDecodeError):
        raise InputError("is damaged, or is not an ONNX file", _REMEDY, path) from None
    if not _is_self_contained(model):
        raise InputError("refers to other files", "Save it as one file, without external data.", path)
    metadata = _read_metadata(model)
    if "anysize.plan" in metadata:
        file = _read_stored_plan(model, metadata, path)
    elif (beside := path.with_suffix(".yaml")).is_file():
        file = OnnxFile(parse_stored_plan(read_yaml(beside), beside), model, is_converted=True)
    else:
        cause = "contains no plan, so its classes and normalisation are unknown"
        remedy = f"If it was made from an exported file, copy that model's plan.yaml beside it, as {beside.name}."
        raise InputError(cause, remedy, path)
    if [len(value.type.tensor_type.shape.dim) for value in _list_required_inputs(model)] != [4]:
        raise InputError("does not have exactly one image input", _REMEDY, path)
    return file


def _read_stored_plan(model: onnx.ModelProto, metadata: dict[str, str], path: Path) -> OnnxFile:
    if (layout := metadata.get("anysize.layout")) not in (_LAYOUT_VERSION, _INT8_LAYOUT_VERSION):
        cause = f"has layout version {layout}, and this release reads {_LAYOUT_VERSION}"
        raise InputError(cause, "Upgrade anysize.", path)
    plan = parse_stored_plan(parse_yaml(metadata["anysize.plan"].encode(), path), path)
    is_changed = metadata.get(_CHECKSUM_KEY) != _compute_checksum(model, metadata)
    is_plan_changed = metadata.get(_PLAN_CHECKSUM_KEY) not in (None, _digest_plan(metadata).hexdigest())
    if is_plan_changed or (is_changed and not _has_new_outline(model, metadata)):
        raise InputError("is damaged, or was changed after it was exported", _REMEDY, path)
    return OnnxFile(attach_history(plan, metadata, path), model, is_changed or layout == _INT8_LAYOUT_VERSION)


def _list_required_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    optional = {part.name for part in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in optional]


def _is_self_contained(message: Any) -> bool:
    """Return False if a protobuf message contains external data at any depth."""
    if isinstance(message, onnx.TensorProto):
        return message.data_location == onnx.TensorProto.DEFAULT and not message.external_data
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


def to_raw_pixels(images: Tensor, spec: InputSpec) -> Tensor:
    """Undo the normalisation of images (N, C, H, W), since the graph does it itself."""
    return images.detach() * to_band_tensor(spec.std * spec.slices) + to_band_tensor(spec.mean * spec.slices)


def to_band_tensor(values: Sequence[float]) -> Tensor:
    """Return one number for each band as a tensor (1, C, 1, 1)."""
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)


class Sizes(NamedTuple):
    """The inputs that a graph takes."""

    fixed: Size | None
    """Its one (height, width), or None if those axes are dynamic."""
    multiple: int

    def __str__(self) -> str:
        if self.fixed:
            return f"the size {describe(self.fixed)}"
        return "any sides" if self.multiple == 1 else f"sides that are multiples of {self.multiple}"

    def pad(self, size: Size) -> Size:
        """Return the size to which an input must be padded."""
        return self.fixed or (round_up(size[0], self.multiple), round_up(size[1], self.multiple))


def get_sizes(model: onnx.ModelProto, spec: FeatureSpec) -> Sizes:
    height, width = (side.dim_value for side in _list_required_inputs(model)[0].type.tensor_type.shape.dim[2:])
    takes_any_size = False
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        takes_any_size = json.loads(_read_metadata(model)["anysize.input"])["multiple"] == 1
    return Sizes((height, width) if height > 0 and width > 0 else None, 1 if takes_any_size else spec.multiple)


class Session:
    """An ONNX Runtime session that maps raw pixel values (1, C, H, W) to the graph's tensors listed in `names`.

    `model` is modified and cannot be used afterwards. `path` is only for messages.
    """

    def __init__(self, model: onnx.ModelProto, names: Sequence[str], path: Path) -> None:
        self._names, self._path = list(names), path
        self.takes_limit = any(value.name == LIMIT_NAME for value in model.graph.input)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Log only fatal errors. The others are raised as exceptions.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.intra_op_num_threads = torch.get_num_threads()
        # Between tiles, torch needs the cores and the memory.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        with self._translate_errors():
            if not set(names) <= {value.name for value in model.graph.output}:
                _truncate_graph(model.graph, names)
            model.ClearField("metadata_props")  # ONNX Runtime could read session settings from it.
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, image: Tensor, limit_factor: int = 1) -> dict[str, Tensor]:
        with self._translate_errors():
            declared = self._session.get_inputs()[0]
            image = image.half() if declared.type == "tensor(float16)" else image
            inputs = {declared.name: image.contiguous().numpy()}
            if limit_factor > 1:
                inputs[LIMIT_NAME] = torch.tensor([limit_factor]).numpy()
            arrays = self._session.run(self._names, inputs)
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
