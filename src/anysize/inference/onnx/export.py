"""Writing a model as one ONNX file, which is kept only if it agrees with PyTorch."""

from copy import deepcopy
from pathlib import Path

import onnx
import torch
from torch import nn

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.inference.onnx.check import disagreement, trial_images
from anysize.inference.onnx.cuts import QueryCut, cut_of, inner_names
from anysize.inference.onnx.file import MOST_BYTES, describe_in, network_in, read_file
from anysize.inference.onnx.graph import Deployed, graph_of
from anysize.inference.onnx.session import Session
from anysize.io.atomic import atomic
from anysize.models.catalogue import family_of
from anysize.models.custom import CustomBackbone, use_module
from anysize.models.network import Network
from anysize.ops.tuning import plain
from anysize.plan.hardware import memory_errors
from anysize.plan.plan import Plan

_GRAPH_BYTES = 32 << 20
"""Room for all that is not a weight."""


def write_onnx(plan: Plan, network: Network, path: Path, *, fixed: bool) -> Size | None:
    """Return the one size that the file takes: that of the plan's tile. None: its sides are free."""
    if sum(weight.nbytes for weight in network.state_dict().values()) > MOST_BYTES - _GRAPH_BYTES:
        raise InputError("the weights take over 2 GB, which one ONNX file cannot hold", "Use the model's folder.")
    deployed = Deployed(plan, deepcopy(network).cpu()).to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    tile = network.input_size(plan.inference.tile, aligned=plan.inference.align)
    shortage = memory_errors(f"a tile of {describe(tile)}", "Give a smaller --tile.")
    with torch.no_grad(), plain(), shortage, atomic(path) as temporary:
        temporary.touch()  # A place that cannot be written is refused before the long part.
        if not fixed and _may_be_free(plan, network) and _fault(deployed, plan, None, temporary) is None:
            return None
        if fault := _fault(deployed, plan, tile, temporary):
            raise InputError(f"was not written, because {fault}", "Use the model's folder.", path)
    return tile


def _may_be_free(plan: Plan, network: Network) -> bool:
    """Attention and pooling into cells are laid out by the size. With free sides they trace for minutes, and fail."""
    cells = (module.output_size for module in network.modules() if isinstance(module, nn.AdaptiveAvgPool2d))
    attends = family_of(plan.model.backbone) in ("swin", "vit") or cut_of(network.head) is QueryCut
    return not attends and all(size in (1, (1, 1)) for size in cells)


def _fault(deployed: Deployed, plan: Plan, size: Size | None, path: Path) -> str | None:
    """Write a graph for `size`, or with free sides, and read it back. Return what is wrong with it."""
    try:
        model = graph_of(deployed, size)
        describe_in(model, plan, deployed.network)
        path.write_bytes(model.SerializeToString())
        model = read_file(path)[1]
        return _check(deployed, plan, model, size, path)
    except InputError as error:
        return f"it {error.cause}" if error.path else error.cause


def _check(deployed: Deployed, plan: Plan, model: onnx.ModelProto, size: Size | None, path: Path) -> str | None:
    network = deployed.network
    step = network.spec.multiple
    sizes = [size] if size else list(map(network.input_size, (plan.inference.tile, (1, 1), (9 * step, 2 * step))))
    images, tolerance = trial_images(plan.input, sizes), cut_of(network.head).tolerance
    with use_module(network.backbone.wrapped if isinstance(network.backbone, CustomBackbone) else None):
        rebuilt = Deployed(plan, network_in(model, plan, path))
    if fault := disagreement(rebuilt, deployed, {"noise": images["noise"]}, tolerance):
        return f"the weights in the graph do not give the model again ({fault})"
    del rebuilt
    session = Session(model, [output.name for output in model.graph.output] + inner_names(network.head), path)
    if fault := disagreement(session, deployed, images, tolerance):
        return f"ONNX Runtime does not agree with PyTorch ({fault})"
    return None
