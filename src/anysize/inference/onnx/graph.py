"""From a network to an ONNX graph."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.inference.onnx.cuts import cut_of, inner_names
from anysize.inference.onnx.file import WEIGHT_PREFIX
from anysize.inference.onnx.session import INPUT, bands_of
from anysize.models.network import Network
from anysize.plan.plan import Plan

OPSET = 18
_SIDES = {2: "height", 3: "width"}
_LONGEST_SIDE = 1 << 16


class Deployed(nn.Module):
    """What a graph computes of an image (1, C, H, W) in its own units: the file's outputs, then the inner values."""

    mean: Tensor
    std: Tensor

    def __init__(self, plan: Plan, network: Network) -> None:
        super().__init__()
        self.network, self._task = network, plan.task
        self.register_buffer("mean", bands_of(plan.input.mean))
        self.register_buffer("std", bands_of(plan.input.std))

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        head, normalised = self.network.head, (image - self.mean) / self.std
        features, cut = self.network.features(normalised), cut_of(head)
        tensors = cut.tensors(head, features, normalised)
        # A copy, since a head may be cut at that very map, and a value has one name.
        inner = dict(zip(inner_names(head), [*tensors, features[-1].clone()], strict=True))
        return cut.outputs(head, tensors, (image.shape[2], image.shape[3]), self._task) | inner


def graph_of(deployed: Deployed, size: Size | None) -> onnx.ModelProto:
    """A graph for images of `size`. None asks for free sides, and fails unless torch proves that one graph fits all."""
    with torch.no_grad(), _quiet():
        try:
            program = _traced(deployed, size)
            names = list(program.call_spec.out_spec.context)
            converted = torch.onnx.export(
                program, input_names=[INPUT], output_names=names, opset_version=OPSET, optimize=False, verbose=False
            )
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Tracing runs timm's code and torch's, which raise all kinds.
            why = str(error.__cause__ or error).strip().partition("\n")[0][:300]
            raise InputError(f"the model has an operation that torch cannot export ({why})") from error
        assert converted is not None
        _tidy(converted.model)
    model = ir.to_proto(converted.model)
    inner = len(inner_names(deployed.network.head))
    del model.graph.output[-inner:]
    if size is None:
        for axis, name in _SIDES.items():
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    return model


def _traced(deployed: Deployed, size: Size | None) -> torch.export.ExportedProgram:
    spec, sides = deployed.network.spec, {}
    if size is None:
        least, most = math.ceil(spec.minimum / spec.multiple), _LONGEST_SIDE // spec.multiple
        sides = {axis: spec.multiple * torch.export.Dim(name, min=least, max=most) for axis, name in _SIDES.items()}
        # A side of one cell, or two equal sides, would be taken for a rule.
        size = (least + 6) * spec.multiple, (least + 10) * spec.multiple
    example = torch.zeros(1, deployed.mean.shape[1], *size)
    return torch.export.export(deployed, (example,), dynamic_shapes=[sides], strict=False)


def _tidy(model: ir.Model) -> None:
    """Fold constants but leave the weights as they are, and drop the notes that name this machine's files."""

    def may_fold(node: ir.Node) -> bool | None:
        names = (value.name or "" for value in node.inputs if value is not None)
        return False if any(name.startswith(WEIGHT_PREFIX) for name in names) else None

    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=may_fold)
    optimizer.remove_unused_nodes(model)
    for holder in (model.graph, *ir.traversal.RecursiveGraphIterator(model.graph)):
        holder.metadata_props.clear()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of things that its users can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
