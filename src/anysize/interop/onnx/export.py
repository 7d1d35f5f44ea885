"""Writing a model as one ONNX file, which is kept only if it agrees with PyTorch."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
import torch
import torch.nn.functional as F
import torchvision  # noqa: F401 (it must register how its operators are traced before tracing begins)
from onnxscript import ir, optimizer
from torch import Tensor
from torch.fx.experimental import _config as symbolic_config

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.interop.onnx.file import (
    INPUT_NAME,
    LIMIT_NAME,
    MAX_FILE_BYTES,
    WEIGHT_PREFIX,
    Session,
    Sizes,
    get_sizes,
    read_file,
    rebuild_network,
    to_band_tensor,
    write_metadata,
)
from anysize.interop.onnx.network import ExportedModel, MaskRCNNAdapter, find_adapter, get_raw_output_names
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
_SPATIAL_AXES = {2: "height", 3: "width"}
_MAX_SIDE = 1 << 16
_GRAPH_BYTES = 32 << 20
"""The space reserved in a file for everything except the weights."""
_ABSOLUTE_TOLERANCE = 1e-5
_MAX_UNMATCHED_FRACTION = 0.1
"""The fraction of objects that may differ, because rounding errors reorder near ties and cross thresholds."""


def write_onnx(plan: Plan, network: Network, path: Path, *, fixed: bool) -> Sizes:
    """Write the file, and return the sizes that it takes. A fixed size is the plan's tile."""
    if sum(weight.nbytes for weight in network.state_dict().values()) > MAX_FILE_BYTES - _GRAPH_BYTES:
        raise InputError("the weights exceed the 2 GB limit of an ONNX file", "Use the model's folder.")
    exported = ExportedModel(plan, deepcopy(network).cpu()).to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    tile = network.input_size(plan.inference.tile, aligned=plan.inference.align)
    out_of_memory = explain_memory_errors(f"a tile of {describe(tile)}", "Give a smaller --tile.")
    with torch.no_grad(), plain(), out_of_memory:
        for multiple in [] if fixed else _list_multiples(plan, network):
            if _try_export(exported, plan, None, multiple, path) is None:
                return Sizes(None, multiple)
        if problem := _try_export(exported, plan, tile, network.spec.multiple, path):
            raise InputError(f"was not written, because {problem}", "Use the model's folder.", path)
    return Sizes(tile, network.spec.multiple)


def _is_built_in(plan: Plan) -> bool:
    return plan.model.backbone["kind"] not in ("timm", "own")


def _list_multiples(plan: Plan, network: Network) -> list[int]:
    """Return the multiples that a graph with dynamic axes may ask of its sides, the best first.

    Other libraries' attention, and tables of relative positions, which SciPy resamples, trace slowly and then fail.
    """
    has_relative_table = any(getattr(module, "table_grid", None) for module in network.modules())
    if has_relative_table or (uses_attention(plan.model) and not _is_built_in(plan)):
        return []
    multiple, inference = network.spec.multiple, plan.inference
    if inference.align or multiple == 1:
        return [multiple]
    # An imported model runs on tiles that are not padded.
    has_odd_tile = not inference.whole and any(side % multiple for side in inference.tile)
    return [1] if has_odd_tile else [1, multiple]


def _try_export(exported: ExportedModel, plan: Plan, size: Size | None, multiple: int, path: Path) -> str | None:
    """Write a graph for `size`, or with dynamic axes, and read it back. Return what is wrong with it, if anything."""
    try:
        model = build_graph(exported, size, multiple)
        write_metadata(model, plan, multiple, exported.network.spec.minimum)
        path.write_bytes(model.SerializeToString())
        model = read_file(path).model
        return _verify(exported, plan, model, path)
    except InputError as error:
        return f"it {error.cause}" if error.path else error.cause


def _verify(exported: ExportedModel, plan: Plan, model: onnx.ModelProto, path: Path) -> str | None:
    """Compare the graph's stored weights and its outputs with PyTorch. Return the first problem, if there is one."""
    network = exported.network
    size, multiple = get_sizes(model, network.spec)
    if size:
        sizes = [size]
    else:  # Test the tile, the minimum size and an elongated size.
        elongated = 9 * network.spec.multiple, 2 * network.spec.multiple
        sizes = [network.input_size(requested) for requested in (plan.inference.tile, (1, 1), elongated)]
        if multiple < network.spec.multiple:
            sizes += [(network.spec.minimum, elongated[0] + 2), (elongated[0] - 1, sizes[2][1] + elongated[1] // 4 + 1)]
    images, tolerance = make_test_images(plan.input, sizes), find_adapter(network.head).tolerance
    with use_module(network.backbone.wrapped if isinstance(network.backbone, CustomBackbone) else None):
        rebuilt = ExportedModel(plan, rebuild_network(model, plan, path))
    if problem := find_disagreement(rebuilt, exported, {"noise": images["noise"]}, tolerance):
        return f"the weights in the graph do not reproduce the model ({problem})"
    del rebuilt
    names = [output.name for output in model.graph.output] + get_raw_output_names(network.head)
    session = Session(model, names, path)
    if problem := find_disagreement(session, exported, images, tolerance):
        return f"ONNX Runtime does not agree with PyTorch ({problem})"
    return None


def build_graph(exported: ExportedModel, size: Size | None, multiple: int) -> onnx.ModelProto:
    """Export a graph for images of `size`, or if that is None, for any sides that are multiples of `multiple`."""
    with torch.no_grad(), silence_warnings():
        try:
            program = _trace(exported, size, multiple)
            names = list(program.call_spec.out_spec.context)
            converted = torch.onnx.export(
                program,
                input_names=[INPUT_NAME, LIMIT_NAME][: 1 + _has_limits(exported)],
                output_names=names,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Tracing runs timm and torch code, which can raise any exception type.
            reason = str(error.__cause__ or error).strip().partition("\n")[0][:300]
            raise InputError(f"the model has an operation that torch cannot export ({reason})") from error
        assert converted is not None
        _simplify(converted.model)
    model = ir.to_proto(converted.model)
    # The raw outputs were exported only to name them. They remain in the graph as intermediate tensors.
    raw_count = len(get_raw_output_names(exported.network.head))
    del model.graph.output[-raw_count:]
    if _has_limits(exported):  # An input that has an initializer is optional.
        model.graph.initializer.append(onnx.helper.make_tensor(LIMIT_NAME, onnx.TensorProto.INT64, [1], [1]))
    if size is None:
        for axis, name in _SPATIAL_AXES.items():
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    return model


def _has_limits(exported: ExportedModel) -> bool:
    return find_adapter(exported.network.head) is MaskRCNNAdapter


def _trace(exported: ExportedModel, size: Size | None, multiple: int) -> torch.export.ExportedProgram:
    spec, dynamic_axes = exported.network.spec, dict[int, Any]()
    # Our own layers do not branch on sizes, so the conditions that the tracer cannot prove only concern memory layout.
    trusted = size is None and _is_built_in(exported.plan)
    if size is None:
        min_cells, max_cells = math.ceil(spec.minimum / multiple), _MAX_SIDE // multiple
        for axis, name in _SPATIAL_AXES.items():
            cells = torch.export.Dim(name, min=min_cells, max=max_cells)
            free = torch.export.Dim.DYNAMIC if trusted else cells
            dynamic_axes[axis] = free if multiple == 1 else multiple * cells
        # The example is large and not square, because the tracer specialises on axes of size 1 and on equal axes.
        # If sides may be odd, it is too, so that the steps which pad are traced.
        size = min_cells * multiple + 6 * spec.multiple, min_cells * multiple + 10 * spec.multiple
    examples, shapes = [torch.zeros(1, exported.mean.shape[1], *size)], [dynamic_axes]
    if _has_limits(exported):
        examples, shapes = [*examples, torch.tensor([1])], [*shapes, {}]
    with symbolic_config.patch(backed_size_oblivious=trusted):  # type: ignore[attr-defined]
        return torch.export.export(
            exported,
            tuple(examples),
            dynamic_shapes=shapes,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=trusted,
        )


def _simplify(model: ir.Model) -> None:
    """Fold constants but leave the weights as they are, and drop the metadata, which contains local file paths."""

    def may_fold(node: ir.Node) -> bool | None:
        names = (value.name or "" for value in node.inputs if value is not None)
        return False if any(name.startswith(WEIGHT_PREFIX) for name in names) else None

    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=may_fold)
    optimizer.remove_unused_nodes(model)
    for item in (model.graph, *ir.traversal.RecursiveGraphIterator(model.graph)):
        item.metadata_props.clear()


@contextmanager
def silence_warnings() -> Iterator[None]:
    """Hide the exporter's warnings and logs, which users cannot act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def make_test_images(spec: InputSpec, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """Return named raw images (1, C, H, W): a blank one, noise, and random patches at each of `sizes`."""
    generator = torch.Generator().manual_seed(0)

    def make_noise(height: int, width: int) -> Tensor:
        return torch.randn(1, spec.network_channels, height, width, generator=generator)

    images = {"a blank image": torch.zeros(1, spec.network_channels, *sizes[0]), "noise": make_noise(*sizes[0])}
    for size in sizes:
        patches = F.interpolate(make_noise(size[0] // 20 + 1, size[1] // 20 + 1), size)
        images[f"patches of {describe(size)}"] = patches + 0.1 * make_noise(*size)
    return {name: image * to_band_tensor(spec.std) + to_band_tensor(spec.mean) for name, image in images.items()}


def find_disagreement(
    runtime: Runtime, reference: Runtime, images: Mapping[str, Tensor], tolerance: float
) -> str | None:
    """Describe the first difference between `runtime` and `reference`, or return None if they agree."""
    unmatched = objects = 0
    for title, image in images.items():
        actual, expected = dict(runtime(image)), dict(reference(image))
        if not all(values.isfinite().all() for values in (*actual.values(), *expected.values())):
            return f"on {title}, the values are not finite"
        is_blank = (image == image[:, :, :1, :1]).all()
        # Detections can come in any order, so they are removed from the outputs and matched separately.
        for names in (Detections._fields, MaskRCNNAdapter.raw_names):
            if names[0] not in expected:
                continue
            actual_objects = Detections(*map(actual.pop, names))
            expected_objects = Detections(*map(expected.pop, names))
            if not is_blank:  # On a blank image all locations tie, so the detections depend on rounding errors.
                count = max(len(actual_objects.scores), len(expected_objects.scores))
                objects += count
                unmatched += count - _count_matches(actual_objects, expected_objects, tolerance)
        for name, values in expected.items():
            if not _is_close(actual[name], values, tolerance):
                return f"on {title}, '{name}' differs"
    if unmatched > max(_MAX_UNMATCHED_FRACTION * objects, 1):
        return f"{unmatched} of {objects} objects differ"
    return None


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    rms_error, rms_expected = (values.double().square().mean().sqrt() for values in (actual - expected, expected))
    return bool(rms_error <= tolerance * rms_expected + _ABSOLUTE_TOLERANCE)


def _count_matches(actual: Detections, expected: Detections, tolerance: float) -> int:
    """Count the expected detections whose nearest actual detection has the same class and close values."""
    if len(actual.scores) == 0 or len(expected.scores) == 0:
        return 0

    def to_vectors(detections: Detections) -> Tensor:
        return torch.cat([field.reshape(len(field), -1).double() for field in detections], dim=1)

    def is_match(row: int, nearest: Tensor) -> bool:
        if actual.classes[nearest] != expected.classes[row]:
            return False
        return all(_is_close(a[nearest], b[row], tolerance) for a, b in zip(actual, expected, strict=True))

    distances = torch.cdist(to_vectors(expected), to_vectors(actual))
    return sum(is_match(row, nearest) for row, nearest in enumerate(distances.argmin(1)))
