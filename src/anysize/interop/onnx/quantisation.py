"""Quantising an exported graph to 8-bit integers with ONNX Runtime's tools, and timing it."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static
from torch import Tensor

from anysize.data.dataset import Dataset, Record
from anysize.errors import InputError
from anysize.geometry import Size, Transform
from anysize.inference.predictor import Predictor
from anysize.interop.onnx.export import silence_warnings
from anysize.interop.onnx.file import (
    INPUT_NAME,
    WEIGHT_PREFIX,
    Session,
    Sizes,
    get_sizes,
    read_file,
    to_raw_pixels,
    write_metadata,
)

_MAX_TILES, _MAX_PIXELS = 64, 1 << 23
"""Calibration ends at whichever of these it reaches first."""
_BETWEEN_CONVOLUTIONS = frozenset({"Add", "Concat", "MaxPool", "Relu", "Resize"})
_LAST_LAYERS = ("classifier", "predictor", "regressor", "cls_embed", "mask_embed", "sampling_offsets")
"""Layers with these names stay in float32. They are cheap, and their outputs are scores and positions."""
_TIMED_TILES = 5


class QuantisationEffect(NamedTuple):
    tile_count: int
    """How many tiles were calibrated on."""
    tile: Size
    seconds: list[float]
    """The time for one `tile`, before and after."""
    file_bytes: list[int]


def quantise_file(path: Path, predictor: Predictor, dataset: Dataset, records: Sequence[Record]) -> QuantisationEffect:
    """Replace an exported file by its 8-bit version, calibrated on `records`."""
    plan, original, _ = read_file(path)
    sizes = get_sizes(original, predictor.network.spec)
    tiles = _read_tiles(predictor, dataset, records, sizes)
    quantised, original_bytes = _quantise(path, tiles), path.stat().st_size
    write_metadata(quantised, plan, sizes.multiple, predictor.network.spec.minimum, int8=True)
    path.write_bytes(quantised.SerializeToString())
    tile = max(tiles, key=Tensor.numel)
    seconds = _time_graphs([original, quantised], tile, path)
    return QuantisationEffect(
        len(tiles), (tile.shape[2], tile.shape[3]), seconds, [original_bytes, path.stat().st_size]
    )


def _read_tiles(predictor: Predictor, dataset: Dataset, records: Sequence[Record], sizes: Sizes) -> list[Tensor]:
    """Return raw tiles (1, C, H, W) as `predict` would cut them from `records`, spread over the images.

    They are padded to the graph's `sizes`.
    """
    rng, tiles, network = np.random.default_rng(0), list[Tensor](), predictor.network
    pixels, per_image = 0, -(-_MAX_TILES // len(records))
    for index in rng.permutation(len(records))[:_MAX_TILES]:
        record, image = records[index], dataset.open(records[index])[0]
        view, reader = predictor.read_views(image, predictor.set_up(image))[0]
        region = Transform.identity(view.size).resize(image.size).crop(record.region).source_window()
        cells = [cell for cell in view.grid.overlapping(region) if not reader.is_blank(view.grid.window(*cell))]
        for row, column in rng.permutation(cells)[:per_image]:
            window = view.grid.window(row, column)
            # An image that was split by region must not show its scored part.
            shown, part = window.intersect(region), reader.read([window])[0]
            part = part[shown.relative_to(window).slices]
            tile = np.zeros((1, *sizes.pad(network.input_size(shown.size)), part.shape[2]), np.float32)
            tile[0, : shown.height, : shown.width] = part
            tiles.append(to_raw_pixels(torch.from_numpy(tile).permute(0, 3, 1, 2), predictor.plan.input).contiguous())
            pixels += tile[..., 0].size
        if pixels >= _MAX_PIXELS:
            break
    if not tiles:
        raise InputError(
            "has no training image with data", "Give the data that the model was trained on.", dataset.root
        )
    return tiles


class _TileReader(CalibrationDataReader):
    def __init__(self, tiles: Sequence[Tensor]) -> None:
        self._inputs = ({INPUT_NAME: tile.numpy()} for tile in tiles)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def _quantise(path: Path, tiles: Sequence[Tensor]) -> onnx.ModelProto:
    """Return the file's graph with 8-bit convolutions, whose ranges are measured on `tiles`, and 8-bit linear layers.

    A linear layer's range is measured on each input, because those of transformers have rare and huge values.
    """
    with tempfile.TemporaryDirectory() as folder, silence_warnings():
        work = Path(folder) / "model.onnx"
        options = onnxruntime.SessionOptions()
        # This level folds BatchNorm into the convolutions, and adds only standard operators.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = str(work), 4
        try:
            onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
            graph = onnx.load(work).graph
            # Seven-bit weights keep the 16-bit sums of processors without VNNI from overflowing.
            shared = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
            if nodes := list(_list_convolutional_nodes(graph)):
                reader = _TileReader(tiles)
                quantize_static(work, work, reader, nodes_to_quantize=nodes, activation_type=QuantType.QUInt8, **shared)
            if nodes := list(_list_linear_nodes(graph)):
                quantize_dynamic(work, work, ["MatMul"], nodes_to_quantize=nodes, **shared)
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            cause = f"was not written, because ONNX Runtime cannot quantise it ({' '.join(str(error).split())[:300]})"
            raise InputError(cause, "Leave out --int8.", path) from error
        return onnx.load(work)


def _is_last_layer(node: onnx.NodeProto) -> bool:
    weights = (name for name in node.input if name.startswith(f"{WEIGHT_PREFIX}head."))
    return any(word in name for name in weights for word in _LAST_LAYERS)


def _list_convolutional_nodes(graph: onnx.GraphProto) -> Iterator[str]:
    """Yield the convolutions, and the operations on their maps that would otherwise need float32 in between."""
    weights, maps = {part.name for part in graph.initializer}, set[str]()
    for node in graph.node:
        inputs = node.input if node.op_type in ("Add", "Concat") else node.input[:1]
        is_convolution = node.op_type == "Conv" and node.input[1] in weights and not _is_last_layer(node)
        if is_convolution or (node.op_type in _BETWEEN_CONVOLUTIONS and maps.issuperset(inputs)):
            maps.update(node.output)
            yield node.name


def _list_linear_nodes(graph: onnx.GraphProto) -> Iterator[str]:
    weights = {part.name for part in graph.initializer}
    for node in graph.node:
        if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights and not _is_last_layer(node):
            yield node.name if node.op_type == "MatMul" else f"{node.name}_MatMul"


def _time_graphs(models: Sequence[onnx.ModelProto], tile: Tensor, path: Path) -> list[float]:
    """Return the median seconds that each graph takes for a tile. They take turns, to share any other load."""
    sessions = [Session(model, [value.name for value in model.graph.output], path) for model in models]
    seconds = np.empty((1 + _TIMED_TILES, len(models)))
    for turn, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        sessions[index](tile)
        seconds[turn, index] = time.perf_counter() - start
    return [float(median) for median in np.median(seconds[1:], axis=0)]
