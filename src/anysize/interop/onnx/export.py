"""Writing a model as one ONNX file, which is kept only if it agrees with PyTorch."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from onnxscript import ir, optimizer
from torch import Tensor, nn

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.interop.onnx.file import (
    INPUT,
    MAX_FILE_BYTES,
    WEIGHT_PREFIX,
    Session,
    per_band,
    read_file,
    rebuild_network,
    write_metadata,
)
from anysize.interop.onnx.network import RegionAdapter, find_adapter, raw_output_names
from anysize.io.atomic import atomic
from anysize.models.custom import CustomBackbone, use_module
from anysize.models.heads.maskrcnn.roi_heads import Detections
from anysize.models.network import Network
from anysize.models.registry import uses_attention
from anysize.ops.tuning import plain
from anysize.plan.hardware import explain_memory_errors
from anysize.plan.plan import Plan
from anysize.structures import InputSpec

Runtime = Callable[[Tensor], Mapping[str, Tensor]]
"""A function from an image (1, C, H, W) to named outputs."""

OPSET = 18
_SIDES = {2: "height", 3: "width"}
_LONGEST_SIDE = 1 << 16
_GRAPH_BYTES = 32 << 20
"""The space reserved in a file for all that is not a weight."""
_ROUNDING = 1e-5
_UNMATCHED_SHARE = 0.1
"""The share of objects that may differ. Rounding decides between nearly equal scores, and at thresholds."""


class ExportedModel(nn.Module):
    """The module that is traced. From raw pixels (1, C, H, W) it gives the file's outputs, then the head's raw ones."""

    mean: Tensor
    std: Tensor

    def __init__(self, plan: Plan, network: Network) -> None:
        super().__init__()
        self.network, self._task = network, plan.task
        self.register_buffer("mean", per_band(plan.input.mean))
        self.register_buffer("std", per_band(plan.input.std))

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        head, normalised = self.network.head, (image - self.mean) / self.std
        features, adapter = self.network.features(normalised), find_adapter(head)
        tensors = adapter.raw_outputs(head, features, normalised)
        # The map is copied because it may also be a raw output, and a value in a graph has only one name.
        inner = dict(zip(raw_output_names(head), [*tensors, features[-1].clone()], strict=True))
        return adapter.file_outputs(head, tensors, (image.shape[2], image.shape[3]), self._task) | inner


def write_onnx(plan: Plan, network: Network, path: Path, *, fixed: bool) -> Size | None:
    """Write the file, and return its fixed input size, which is the plan's tile, or None if it takes any size."""
    if sum(weight.nbytes for weight in network.state_dict().values()) > MAX_FILE_BYTES - _GRAPH_BYTES:
        raise InputError("the weights take over 2 GB, which one ONNX file cannot hold", "Use the model's folder.")
    exported = ExportedModel(plan, deepcopy(network).cpu()).to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    tile = network.input_size(plan.inference.tile, aligned=plan.inference.align)
    out_of_memory = explain_memory_errors(f"a tile of {describe(tile)}", "Give a smaller --tile.")
    with torch.no_grad(), plain(), out_of_memory, atomic(path) as temporary:
        temporary.touch()  # A place that cannot be written is refused before the long part.
        if not fixed and _may_have_dynamic_size(plan, network) and _try_export(exported, plan, None, temporary) is None:
            return None
        if problem := _try_export(exported, plan, tile, temporary):
            raise InputError(f"was not written, because {problem}", "Use the model's folder.", path)
    return tile


def _may_have_dynamic_size(plan: Plan, network: Network) -> bool:
    """Attention and adaptive pooling depend on the input size. With dynamic axes they trace for minutes, and fail."""
    cells = (module.output_size for module in network.modules() if isinstance(module, nn.AdaptiveAvgPool2d))
    return not uses_attention(plan.model) and all(size in (1, (1, 1)) for size in cells)


def _try_export(exported: ExportedModel, plan: Plan, size: Size | None, path: Path) -> str | None:
    """Write a graph for `size`, or with dynamic axes, and read it back. Return what is wrong with it, if anything."""
    try:
        model = build_graph(exported, size)
        write_metadata(model, plan, exported.network)
        path.write_bytes(model.SerializeToString())
        model = read_file(path)[1]
        return _verify(exported, plan, model, size, path)
    except InputError as error:
        return f"it {error.cause}" if error.path else error.cause


def _verify(exported: ExportedModel, plan: Plan, model: onnx.ModelProto, size: Size | None, path: Path) -> str | None:
    network = exported.network
    step = network.spec.multiple
    sizes = [size] if size else list(map(network.input_size, (plan.inference.tile, (1, 1), (9 * step, 2 * step))))
    images, tolerance = make_test_images(plan.input, sizes), find_adapter(network.head).tolerance
    with use_module(network.backbone.wrapped if isinstance(network.backbone, CustomBackbone) else None):
        rebuilt = ExportedModel(plan, rebuild_network(model, plan, path))
    if problem := find_disagreement(rebuilt, exported, {"noise": images["noise"]}, tolerance):
        return f"the weights in the graph do not give the model again ({problem})"
    del rebuilt
    session = Session(model, [output.name for output in model.graph.output] + raw_output_names(network.head), path)
    if problem := find_disagreement(session, exported, images, tolerance):
        return f"ONNX Runtime does not agree with PyTorch ({problem})"
    return None


def build_graph(exported: ExportedModel, size: Size | None) -> onnx.ModelProto:
    """A graph for images of `size`. None asks for dynamic axes, which fails unless one graph fits all sizes."""
    with torch.no_grad(), _silence_warnings():
        try:
            program = _trace(exported, size)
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
        _simplify(converted.model)
    model = ir.to_proto(converted.model)
    inner = len(raw_output_names(exported.network.head))
    del model.graph.output[-inner:]
    if size is None:
        for axis, name in _SIDES.items():
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    return model


def _trace(exported: ExportedModel, size: Size | None) -> torch.export.ExportedProgram:
    spec, sides = exported.network.spec, {}
    if size is None:
        least, most = math.ceil(spec.minimum / spec.multiple), _LONGEST_SIDE // spec.multiple
        sides = {axis: spec.multiple * torch.export.Dim(name, min=least, max=most) for axis, name in _SIDES.items()}
        # The tracer would specialise on a side of one cell, or on two equal sides.
        size = (least + 6) * spec.multiple, (least + 10) * spec.multiple
    example = torch.zeros(1, exported.mean.shape[1], *size)
    return torch.export.export(exported, (example,), dynamic_shapes=[sides], strict=False)


def _simplify(model: ir.Model) -> None:
    """Fold constants but leave the weights as they are, and drop the metadata that names this machine's files."""

    def may_fold(node: ir.Node) -> bool | None:
        names = (value.name or "" for value in node.inputs if value is not None)
        return False if any(name.startswith(WEIGHT_PREFIX) for name in names) else None

    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=may_fold)
    optimizer.remove_unused_nodes(model)
    for holder in (model.graph, *ir.traversal.RecursiveGraphIterator(model.graph)):
        holder.metadata_props.clear()


@contextmanager
def _silence_warnings() -> Iterator[None]:
    """The exporter warns of things that its users can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def make_test_images(spec: InputSpec, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """Named images (1, C, H, W) of raw pixel values: a blank one, noise, and random patches at each of `sizes`."""
    generator = torch.Generator().manual_seed(0)

    def noise(height: int, width: int) -> Tensor:
        return torch.randn(1, spec.channels, height, width, generator=generator)

    images = {"a blank image": torch.zeros(1, spec.channels, *sizes[0]), "noise": noise(*sizes[0])}
    for size in sizes:
        patches = F.interpolate(noise(size[0] // 20 + 1, size[1] // 20 + 1), size)
        images[f"patches of {describe(size)}"] = patches + 0.1 * noise(*size)
    return {name: image * per_band(spec.std) + per_band(spec.mean) for name, image in images.items()}


def find_disagreement(
    runtime: Runtime, reference: Runtime, images: Mapping[str, Tensor], tolerance: float
) -> str | None:
    """The first way in which `runtime` differs from `reference`, in words."""
    unmatched = objects = 0
    for title, image in images.items():
        actual, expected = dict(runtime(image)), dict(reference(image))
        if not all(values.isfinite().all() for values in (*actual.values(), *expected.values())):
            return f"on {title}, the values are not finite"
        for names in (Detections._fields, RegionAdapter.names):
            if names[0] in expected:
                found, wanted = (Detections(*map(outputs.pop, names)) for outputs in (actual, expected))
                # On a blank image all places score alike, and rounding picks among them.
                if (image != image[:, :, :1, :1]).any():
                    count = max(len(found.scores), len(wanted.scores))
                    objects, unmatched = objects + count, unmatched + count - _count_matches(found, wanted, tolerance)
        for name, values in expected.items():
            if not _is_close(actual[name], values, tolerance):
                return f"on {title}, '{name}' differs"
    return f"{unmatched} of {objects} objects differ" if unmatched > max(_UNMATCHED_SHARE * objects, 1) else None


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    error, size = (values.double().square().mean().sqrt() for values in (actual - expected, expected))
    return bool(error <= tolerance * size + _ROUNDING)


def _count_matches(found: Detections, wanted: Detections, tolerance: float) -> int:
    """How many of the wanted objects were found, in any order."""
    if not (len(found.scores) and len(wanted.scores)):
        return 0
    rows = [torch.cat([column.reshape(len(column), -1).double() for column in each], dim=1) for each in (wanted, found)]
    return sum(
        bool(found.classes[nearest] == wanted.classes[row])
        and all(
            _is_close(actual[nearest], expected[row], tolerance) for actual, expected in zip(found, wanted, strict=True)
        )
        for row, nearest in enumerate(torch.cdist(rows[0], rows[1]).argmin(1))
    )
