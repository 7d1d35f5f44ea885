"""An exported file: a graph, with the plan and a checksum in its metadata, and weights under their own names."""

import hashlib
import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError, Message

from anysize.errors import InputError
from anysize.models.custom import CustomBackbone
from anysize.models.network import Network
from anysize.plan.files import (
    HISTORY_KEY,
    history_metadata,
    load_weights,
    network_for,
    parse_yaml,
    plan_text,
    stored_plan,
    with_history,
)
from anysize.plan.plan import Plan
from anysize.plan.shareable import shareable

WEIGHT_PREFIX = "network."
"""In a graph, a weight has this before the name that it has in a model folder."""
MOST_BYTES = 2**31 - 1
"""What one protobuf message can hold."""

_LAYOUT = "1"
"""The version of the graph's names and of the metadata. The plan has a version of its own."""
_AGAIN = "Copy it again, or write it anew with `anysize export`."


def describe_in(model: onnx.ModelProto, plan: Plan, network: Network) -> None:
    """Write the metadata. The graph must not change afterwards."""
    sides = {"multiple": network.spec.multiple, "minimum": network.spec.minimum, "tile": plan.inference.tile}
    resizing = plan.data.model_dump(mode="json", include={"scale", "resize"})
    metadata = {
        "anysize.layout": _LAYOUT,
        "anysize.task": plan.task,
        "anysize.schema": plan.labels.model_dump_json(),
        "anysize.input": json.dumps(plan.input.model_dump(mode="json") | sides | resizing),
        "anysize.plan": plan_text(shareable(plan)[0]),
        **history_metadata(plan),
    }
    onnx.helper.set_model_props(model, metadata | {"anysize.sha256": _checksum(model, metadata)})


def _checksum(model: onnx.ModelProto, metadata: dict[str, str]) -> str:
    """Protobuf has none, so that a damaged weight would go unnoticed."""
    digest = hashlib.sha256((metadata["anysize.plan"] + metadata.get(HISTORY_KEY, "")).encode())
    for part in (*model.graph.input, *model.graph.node, *model.graph.initializer):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.hexdigest()


def read_file(path: Path) -> tuple[Plan, onnx.ModelProto]:
    """A file that `export` wrote, and that needs nothing outside itself."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError("is over 2 GB, which no ONNX file can be", _AGAIN, path)
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})", "Check the path.", path) from error
    except (DecodeError, UnicodeDecodeError):
        raise InputError("is damaged, or is not an ONNX file", _AGAIN, path) from None
    metadata = {entry.key: entry.value for entry in model.metadata_props if isinstance(entry.value, str)}
    if "anysize.plan" not in metadata:
        cause = "holds no plan, so its classes and normalisation are unknown"
        raise InputError(cause, "Give a whole file that `anysize export` wrote.", path)
    if (layout := metadata.get("anysize.layout")) != _LAYOUT:
        raise InputError(f"has layout version {layout}, and this release reads {_LAYOUT}", "Upgrade anysize.", path)
    plan = stored_plan(parse_yaml(metadata["anysize.plan"].encode(), path), path)
    if model.functions or not _is_self_contained(model.graph):
        raise InputError("refers to other files, or to operators that are not ONNX's own", _AGAIN, path)
    if metadata.get("anysize.sha256") != _checksum(model, metadata):
        raise InputError("is damaged, or was changed after it was exported", _AGAIN, path)
    if [len(given.type.tensor_type.shape.dim) for given in model.graph.input] != [4]:
        raise InputError("takes no image", _AGAIN, path)
    return with_history(plan, metadata, path), model


def _is_self_contained(part: Any) -> bool:
    """Tensors can name a file for their data, and so can the operators of other domains, at any depth."""
    if isinstance(part, onnx.TensorProto):
        return part.data_location == onnx.TensorProto.DEFAULT and not part.external_data
    if isinstance(part, onnx.NodeProto) and part.domain:
        return False
    fields = (value for field, value in part.ListFields() if field.message_type is not None)
    return all(all(map(_is_self_contained, [value] if isinstance(value, Message) else value)) for value in fields)


def network_in(model: onnx.ModelProto, plan: Plan, path: Path) -> Network:
    """The plan's network in PyTorch, with the graph's weights. Those that prediction never uses are zero."""
    network = network_for(plan)
    if isinstance(network.backbone, CustomBackbone):
        network = deepcopy(network)  # The user's module must not lose those weights.
    weights = {name: torch.zeros_like(weight) for name, weight in network.state_dict().items()}
    for tensor in model.graph.initializer:
        name = str(tensor.name).removeprefix(WEIGHT_PREFIX)
        if name in weights:
            try:
                weights[name] = torch.tensor(onnx.numpy_helper.to_array(tensor))
            except (ValueError, TypeError, KeyError) as error:
                raise InputError(f"has a damaged weight, {name}", _AGAIN, path) from error
    load_weights(network, weights, path)
    return network.eval()
