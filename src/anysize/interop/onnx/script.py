"""The script that `export` writes beside an ONNX file: its settings, its text, and its check against `predict`."""

import textwrap
import warnings
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch

from anysize.errors import InputError
from anysize.formats.class_masks import MaskEncoder
from anysize.geometry import Resize
from anysize.inference.in_memory import predict_in_memory
from anysize.inference.options import apply_options, forget_training_files
from anysize.inference.predictor import Predictor
from anysize.interop.onnx.converted import ConvertedNetwork
from anysize.interop.onnx.export import make_test_images
from anysize.interop.onnx.file import Sizes, get_checksum, get_sizes, read_file
from anysize.interop.onnx.linker import link
from anysize.interop.onnx.network import OnnxNetwork
from anysize.io.atomic import atomic
from anysize.io.bands import match_bands
from anysize.io.digest import DIGITS
from anysize.io.signature import predicted_from, sign
from anysize.methods.heatmaps import effective_sigma
from anysize.methods.settings import InstanceSettings, KeypointSettings, SemanticSettings
from anysize.models.heads.dense import DenseHead
from anysize.models.heads.maskrcnn.head import MaskRCNNHead
from anysize.models.network import Network
from anysize.models.parts import FeatureSpec
from anysize.plan.files import build_plan_network
from anysize.plan.hardware import pick_inference_precision
from anysize.plan.plan import Plan
from anysize.progress import console
from anysize.structures import InputSpec
from anysize.structures.min_area import MinArea
from anysize.structures.pixel_size import PixelSize
from anysize.structures.raster import ArrayRaster
from anysize.structures.schema import _MAX_DEVIATIONS
from anysize.tiling.regions import find_background

_PACKAGE = "anysize.interop.onnx.standalone"
_HEADER = '''"""Predicts as anysize does, with only NumPy and ONNX Runtime. `anysize export` wrote it for one model.

    model = Model()                 # opens the ONNX file beside this one
    result = model.predict(image)   # an array of any size, (H, W) or (H, W, bands), with colours in RGB order

The settings come first, and `Result` and `Model` last. Sizes are (height, width), and points are (x, y).
{notes}"""

'''
_CHECK_THRESHOLD = 0.05
"""Few models are confident of anything in a drawn image, so the check compares weak objects and points too."""
_MAX_SHARES = {"pixels": 0.005, "objects": 0.1, "points": 0.1}
"""These may differ in the check. Rounding decides near ties, and drawn images are full of them."""


class Script(NamedTuple):
    text: str
    checksum: str
    notes: list[str]
    """Sentences on where it differs from `predict`. They are also at the top of the text."""


def choose_script_path(model_path: Path) -> Path:
    """Return FILE.py for FILE.onnx, or FILE_2.py and so on if a person made or edited that file."""
    paths = (model_path.with_name(model_path.stem + (f"_{n}" if n > 1 else "") + ".py") for n in count(1))
    return next(path for path in paths if not (path.exists() or path.is_symlink()) or predicted_from(path))


def write_script(script: Script, path: Path) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(script.text.encode())
        sign(temporary, script.checksum[:DIGITS])


def make_script(path: Path, file_name: str) -> Script:
    """Return the script for the exported file at `path`, which it will find beside itself as `file_name`."""
    plan, model, _ = read_file(path)
    network = build_plan_network(plan)
    return link_script(plan, network, get_sizes(model, network.spec), file_name, get_checksum(model))


def link_script(plan: Plan, network: Network, sizes: Sizes, file_name: str, checksum: str) -> Script:
    """Return the script for a graph that takes `sizes`."""
    plan, notes = _restrict(plan)
    settings = {"FILE_NAME": file_name, "CHECKSUM": checksum} | _describe_input(plan.input)
    settings |= _describe_tiles(plan, network, sizes)
    values, encoder = plan.labels.raw_values(), MaskEncoder(plan.labels, ArrayRaster(np.zeros((1, 1), np.float32)))
    dtype = encoder.dtype if settings["MAY_HAVE_NODATA"] else values.dtype
    settings |= {"NAMES": plan.labels.names, "VALUES": values.tolist(), "VALUE_DTYPE": dtype.name}
    settings["NODATA_VALUE"] = encoder.nodata
    module, decoding = _describe_method(plan, network)
    if settings["GRAPH_NEEDS_PADDING"]:
        notes.append(
            f"The graph takes only {sizes}. The script pads any other tile, with a warning, "
            "and the result then differs from that of `anysize predict`."
        )
    methods = ["predict", "decode", *(["predict_slices"] if plan.input.context else [])]
    header = _HEADER.format(notes="".join(f"\n{textwrap.fill(note, 120)}\n" for note in notes))
    return Script(header + link(f"{_PACKAGE}.{module}", "Model", methods, settings | decoding), checksum, notes)


def _restrict(plan: Plan) -> tuple[Plan, list[str]]:
    """Return the plan that the script follows, and a sentence on each thing that it leaves to its user."""
    notes, plan, spec = [], forget_training_files(plan), plan.input
    if plan.inference.tta:
        notes.append("The script does no test-time augmentation, which this model's plan asks for.")
    if pick_inference_precision(plan, torch.device("cpu")) != "fp32":
        notes.append("The graph computes in float32. To compare it with `anysize predict`, add --precision fp32.")
    plan = apply_options(plan, {"tta": False, "precision": "fp32"})
    if spec.pixel_size:
        notes.append(f"An array has no pixel size. Give the script images with pixels of {spec.pixel_size}.")
    if plan.data.resampling == "pillow" and plan.data.resize.size:
        notes.append("Where a tall image is stretched, its values may differ from Pillow's by 1.")
    if spec.context:
        notes.append("Give a z-stack to `predict_slices`. The script does not join objects across slices.")
    settings = plan.get_task().settings
    if getattr(settings, "min_area", None) and (limit := MinArea.parse(settings.min_area)).dimensions:
        area = None
        if limit.dimensions == 2 and spec.pixel_size:
            area = f"{limit.value / float(np.prod(PixelSize.parse(spec.pixel_size))):.9g}"
        else:
            notes.append("The script does not apply the model's minimum area, which is not a number of pixels.")
        plan = plan.model_copy(update={plan.task: settings.model_copy(update={"min_area": area})})
    return plan, notes


def _describe_input(spec: InputSpec) -> dict[str, Any]:
    bands = {}
    for channels in sorted({1, 2, 3, 4, spec.channels, spec.file_bands or 1}):
        image = ArrayRaster(np.zeros((1, 1, channels), spec.dtype), has_alpha=channels in (2, 4))
        with suppress(InputError):
            used = match_bands(image, spec, None, "")
            if len(used) != spec.channels:  # Any alpha band is dropped, and grey stands for each colour.
                used = used[: channels - image.has_alpha]
                used *= max(spec.channels // len(used), 1)
            bands[channels] = used
    mean, reach = np.array(spec.mean * spec.slices), _MAX_DEVIATIONS * np.array(spec.std * spec.slices)
    has_wide_levels = bool(spec.levels) and spec.dtype != "uint8"
    finds_fills = spec.find_nodata and np.dtype(spec.dtype).itemsize > 1
    finds_units = has_wide_levels and spec.normalisation == "fixed"
    return {
        "DTYPE": spec.dtype,
        "BANDS": bands,
        "IS_GREY": spec.channels == 1 and 3 in map(len, bands.values()),
        "MEAN": mean.tolist(),
        "VALUE_RANGE": [(mean - reach).tolist(), (mean + reach).tolist()] if has_wide_levels else [],
        "LEVELS": [band.model_dump() for band in spec.levels],
        "FILTERS": [step.model_dump() for step in spec.filters],
        "CONTEXT": spec.context,
        "MAY_HAVE_NODATA": finds_fills or np.dtype(spec.dtype).kind == "f",
        "FINDS_FILLS": finds_fills,
        "FINDS_UNITS": finds_units,
        "NORMALISES_BY_IMAGE": spec.normalisation == "image",
    }


def _describe_tiles(plan: Plan, network: Network, sizes: Sizes) -> dict[str, Any]:
    data, inference, spec = plan.data, plan.inference, network.spec
    rescales = data.scale != 1 or data.resize != Resize()
    return {
        "SCALE": data.scale,
        "RESIZE": data.resize.model_dump(),
        "RESCALES": rescales,
        "HAS_RESIZE_RULE": data.resize != Resize(),
        "ANTIALIASES": data.resampling != "bilinear",
        "RESIZES_AS_OPENCV": rescales and data.resampling == "bilinear",
        "RESIZES_AS_PILLOW": rescales and data.resampling == "pillow",
        "ALIGN_CORNERS": network.head.align_corners,
        "TILE": None if inference.whole else inference.tile,
        "STRIDE": inference.stride,
        "OVERLAP": inference.overlap,
        "HALO": inference.halo,
        "BLEND": inference.blend,
        "PAD_SIZE": inference.pad_size or (1, 1),
        "PAD_MULTIPLE": inference.pad_multiple or 1,
        "MULTIPLE": spec.multiple if inference.align else 1,
        "MINIMUM": spec.minimum,
        "GRAPH_SIZE": sizes.fixed or (1, 1),
        "GRAPH_MULTIPLE": 1 if sizes.fixed else sizes.multiple,
        "GRAPH_NEEDS_PADDING": bool(sizes.fixed) or (not inference.align and sizes.multiple > 1),
    }


def _describe_method(plan: Plan, network: Network) -> tuple[str, dict[str, Any]]:
    """Return the module of the method's `Model`, and its settings."""
    settings, head = plan.get_task().settings, network.head
    if isinstance(settings, SemanticSettings):
        return "pixels", {
            "HAS_THRESHOLD": settings.effective_threshold is not None,
            "THRESHOLD": settings.effective_threshold,
            "OUTLINE_THRESHOLD": settings.pixel_threshold,
            "USES_HYSTERESIS": settings.uses_hysteresis,
            "MIN_AREA": area.value if (area := settings.effective_min_area()) else int(settings.uses_hysteresis),
            "BACKGROUND": find_background(plan.labels),
            "GIVES_LOGITS": head.gives_logits,
        }
    if isinstance(settings, KeypointSettings):
        assert isinstance(head, DenseHead)
        return "keypoints", _describe_keypoints(plan, settings, head.stride)
    assert isinstance(settings, InstanceSettings)
    limit = head.object_limit((1, 1))
    return "flows" if isinstance(head, DenseHead) else "detections", {
        "THRESHOLD": settings.score_threshold,
        "MIN_SCORE": settings.min_score,
        "MIN_AREA": MinArea.parse(settings.min_area).value if settings.min_area else 0,
        "MIN_DIVERGENCE": settings.min_divergence,
        "DUPLICATE_IOU": settings.duplicate_iou,
        "DUPLICATE_COVER": settings.duplicate_cover,
        "REDO_CROWDED": settings.redoes_crowded_tiles,
        "LIMITS": [head.proposals, head.max_objects, head.limits_side] if isinstance(head, MaskRCNNHead) else [],
        "QUERIES": limit and limit.max_objects,
    }


def _describe_keypoints(plan: Plan, settings: KeypointSettings, stride: int) -> dict[str, Any]:
    names = plan.labels.keypoints
    assert names is not None
    sigma, one_object = effective_sigma(settings.sigma, stride), settings.has_one_object(names)
    limits, is_unique = (
        np.full(len(names.channels), settings.max_points or np.inf),
        settings.find_unique_channels(names),
    )
    if one_object:
        limits = np.minimum(limits, names.count_per_channel().max(axis=0))
    limits[is_unique] = 1
    return {
        "THRESHOLD": settings.effective_threshold,
        "SIGMA": sigma,
        "SEPARATION": settings.separation or max(round(sigma), 1),
        "SHIFT": settings.calibrated_shift,
        "MAX_POINTS": [int(limit) if np.isfinite(limit) else None for limit in limits],
        "ONE_OBJECT": one_object,
        "GROUPS_POINTS": settings.grouped and not one_object,
        "OBJECT_SIZE": settings.object_size,
        "KINDS": [
            (channels, settings.min_object_score * points, bool(is_unique[channels].all()))
            for channels, points in names.list_kinds()
        ],
    }


def check_script(path: Path, spec: FeatureSpec) -> None:
    """Raise an InputError unless the script of the file at `path` agrees with `predict` on drawn images."""
    plan, model, _ = read_file(path)
    plan, checksum, sizes = _restrict(plan)[0], get_checksum(model), get_sizes(model, spec)
    if plan.task != "semantic":
        plan = apply_options(plan, {"threshold": _CHECK_THRESHOLD})
    # Where the script must pad its tiles, it is compared with the network that pads them too.
    pads = sizes.fixed or (not plan.inference.align and sizes.multiple > 1)
    network = (ConvertedNetwork if pads else OnnxNetwork)(plan, model, path).eval()
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(link_script(plan, network, sizes, path.name, checksum).text, namespace)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    standalone = namespace["Model"](path, options=options)
    predictor = Predictor(plan.mark_as_user_set(["inference.tile"]), network, torch.device("cpu"), kept=True)
    differing = total = 0
    for image in _draw_images(plan):
        with console.capture(), warnings.catch_warnings(action="ignore"), predictor.limit_memory():
            expected = predict_in_memory(predictor, image)
            unit, *counts = count_differences(standalone.predict(image), expected)
        differing, total = differing + counts[0], total + counts[1]
    if differing > max(_MAX_SHARES[unit] * total, 2):
        cause = f"its script does not agree with `predict` ({differing:,} of {total:,} {unit} differ)"
        raise InputError(f"was not written, because {cause}", "Use the model's folder.", path)


def _draw_images(plan: Plan) -> list[np.ndarray]:
    """Return a wide and a tall image of odd sizes, each of which takes two tiles."""
    spec, (height, width) = plan.input, np.divide(plan.inference.tile, plan.data.scale)
    sizes = [(int(height * rows) | 1, int(width * columns) | 1) for rows, columns in ((0.3, 1.3), (1.3, 0.3))]
    drawn = list(make_test_images(spec.model_copy(update={"context": 0}), sizes).values())[2:]
    limits = np.finfo(spec.dtype) if np.dtype(spec.dtype).kind == "f" else np.iinfo(spec.dtype)
    arrays = (image[0].permute(1, 2, 0).double().numpy() for image in drawn)
    return [pixels.clip(limits.min, limits.max).astype(spec.dtype) for pixels in arrays]


def count_differences(actual: Any, expected: Any) -> tuple[str, int, int]:
    """Compare a script's result with that of `predict`. Return what is counted, how many differ, and the total.

    Objects agree if they have the same class, and boxes within a pixel. Points agree if they have the same name and
    are within 0.1 pixel.
    """
    if hasattr(actual, "labels"):
        return "pixels", int(np.count_nonzero(actual.indices != expected.indices)), actual.indices.size
    unit, column, tolerance = ("points", "points", 0.1) if hasattr(actual, "points") else ("objects", "boxes", 1)
    places, names, matched = getattr(actual, column), np.array(actual.names), 0
    for place, name, score in zip(getattr(expected, column), expected.names, expected.scores, strict=True):
        is_close = (np.abs(places - place).max(axis=1) <= tolerance) & (np.abs(actual.scores - score) < 0.01)
        matched += bool((names[is_close] == name).any())
    total = max(len(places), len(expected.scores))
    return unit, total - matched, total
