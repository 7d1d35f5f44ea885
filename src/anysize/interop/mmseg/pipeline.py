"""Reading how a config prepares images and predicts: normalisation, resizing, padding, sliding windows and TTA."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from anysize.geometry import Resize, Size
from anysize.interop.section import ConfigSection
from anysize.models.settings import PartSettings
from anysize.settings import SizeSetting
from anysize.structures import InputSpec
from anysize.structures.schema import MAX_CLAHE_TILES, ImageFilter

_GDAL_LOADERS = ("LoadSingleRSImageFromFile", "LoadMultipleRSImageFromFile")
_LOADERS = ("LoadImageFromFile", "LoadImageFromNDArray", "LoadImage", "InferencerLoader", *_GDAL_LOADERS)
FORMATTING_STEPS = {
    *("LoadAnnotations", "PackSegInputs", "Normalize", "ImageToTensor", "DefaultFormatBundle", "Collect"),
    *("ConcatCDInput", *_LOADERS),
}
"""The steps that only load, normalise or pack the data."""
FILTER_STEPS = ("CLAHE", "AdjustGamma")
_DEFAULT_TTA_SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)
_Scale = PositiveInt | tuple[PositiveInt, PositiveInt]
_TileCount = Annotated[int, Field(gt=0, le=MAX_CLAHE_TILES)]


@dataclass(frozen=True)
class InputNormalisation:
    spec: InputSpec
    """Its bands are in the order of the image file, which is RGB for colour images."""
    band_order: tuple[int, ...]
    """Band `i` of a file is the input channel `band_order[i]` of mmsegmentation's network."""
    is_configured: bool
    """False if the config does not normalise at all."""


@dataclass
class PredictionPipeline:
    resize: Resize = field(default_factory=Resize)
    filters: tuple[ImageFilter, ...] = ()
    inference: dict[str, Any] = field(default_factory=dict)
    """The keys of the plan's `inference` section."""
    unsupported: list[str] = field(default_factory=list)
    """Descriptions of the steps that change predictions but cannot be reproduced."""


def is_label_step(step: ConfigSection) -> bool:
    """Return whether a step is a user's own way of loading labels, which cannot change a prediction."""
    return step.kind != "LoadAnnotations" and bool(re.search("Load.*Annotation", step.kind))


def format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]} (height x width)"


def get_preprocessor(config: ConfigSection) -> ConfigSection:
    return config.section("model").section("data_preprocessor") or config.section("data_preprocessor")


def flatten_pipeline(steps: list[ConfigSection]) -> list[ConfigSection]:
    """Replace 0.x's MultiScaleFlipAug by the steps inside it."""
    flat = []
    for step in steps:
        flat += step.sections("transforms") if step.kind == "MultiScaleFlipAug" else [step]
    return flat


def read_normalisation(config: ConfigSection, steps: list[ConfigSection], bands: int) -> InputNormalisation:
    """Read the band order, mean and standard deviation from 1.x's data preprocessor or 0.x's Normalize step."""
    loader = next((step for step in steps if step.kind in _LOADERS), config.make_child("pipeline", {}))
    keeps_file_order = loader.kind in _GDAL_LOADERS or loader.get("imdecode_backend", str) == "tifffile"
    preprocessor = get_preprocessor(config)
    swaps_channels = preprocessor.get("bgr_to_rgb", bool, False) or preprocessor.get("rgb_to_bgr", bool, False)
    source = next((step for step in steps if step.kind == "Normalize"), preprocessor)
    if source is not preprocessor:
        if "mean" in preprocessor:
            raise config.unsupported_error(f"normalising twice, in {source.key} and in {preprocessor.key},")
        swaps_channels ^= source.get("to_rgb", bool, True)

    order = list(range(bands))
    # OpenCV decodes to BGR or BGRA, and mmsegmentation swaps the channels of three-channel images only.
    decodes_to_bgr = bands in (3, 4) and not keeps_file_order
    swaps_after_decoding = bands == 3 and swaps_channels
    if decodes_to_bgr != swaps_after_decoding:
        order[:3] = 2, 1, 0
    mean = source.get_per_band("mean", float, bands, 0.0)
    std = source.get_per_band("std", PositiveFloat, bands, 1.0)
    dtype = "uint8"
    if keeps_file_order or loader.get("color_type", str) == "unchanged":
        # Such a loader keeps any bit depth, and only the mean and standard deviation indicate which one.
        largest = max(*mean, *std) if "mean" in source else 255
        if largest <= 1 or min(mean) < 0:
            dtype = "float32"
        elif largest > 255:
            dtype = "uint16"
        config.note(f"The config does not state its images' type; the normalisation suggests {dtype} (input.dtype).")
    spec = InputSpec(dtype=dtype, mean=tuple(mean[i] for i in order), std=tuple(std[i] for i in order))
    if loader.kind == "LoadMultipleRSImageFromFile":
        config.note(f"The config joins two images into one input, so give each pair as one file of {bands} bands.")
    return InputNormalisation(spec, tuple(order), "mean" in source)


def read_scales(step: ConfigSection, *names: str) -> list[tuple[int, int]]:
    """Read one or several (width, height) scales from the first of the keys `names` that the step has."""
    name = next((name for name in names if name in step), names[0])
    value = step.values.get(name)
    is_nested = isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value)
    scales = step.get(name, list[_Scale], []) if is_nested or name == "scales" else [step.get(name, _Scale)]
    return [(scale, scale) if isinstance(scale, int) else scale for scale in scales if scale]


def read_resize(step: ConfigSection, scale: tuple[int, int] | None, *, is_0x: bool) -> Resize:
    """Read a Resize step at `scale` (width, height). Only in 0.x does it keep the aspect ratio by default."""
    keep_ratio = step.get("keep_ratio", bool, is_0x)
    min_size = step.get("min_size", PositiveInt) if keep_ratio else None
    if step.get("resize_type", str, step.kind).endswith("ResizeShortestEdge"):
        return Resize(short_side=min(scale) if scale else None, long_side=step.get("max_size", PositiveInt))
    if scale is None:
        return Resize(factor=step.get("scale_factor", PositiveFloat), min_short_side=min_size)
    if not keep_ratio:
        return Resize(size=(scale[1], scale[0]))
    if min_size:
        return Resize(short_side=min(scale), min_short_side=min_size)
    return Resize(short_side=min(scale), long_side=max(scale))


def read_filter(step: ConfigSection) -> ImageFilter:
    """Read one of the `FILTER_STEPS`."""
    if step.kind == "AdjustGamma":
        return ImageFilter(gamma=1 / step.get("gamma", Annotated[float, Field(ge=1e-3)], 1.0))
    columns, rows = step.get("tile_grid_size", tuple[_TileCount, _TileCount], (8, 8))
    limit = step.get("clip_limit", float, 40.0)
    return ImageFilter(clahe=limit if limit > 0 else 256, grid=(rows, columns))  # Neither 0 nor 256 clips at all.


def read_prediction_pipeline(
    config: ConfigSection, steps: list[ConfigSection], crop: Size | None, backbone: PartSettings
) -> PredictionPipeline:
    """Read the test pipeline `steps` and the config's `test_cfg`, for a model that is trained on crops of `crop`."""
    pipeline = PredictionPipeline(inference={"blend": "uniform", "align": False, "tta_scales": _DEFAULT_TTA_SCALES})
    tta_step = next((step for step in steps if step.kind == "MultiScaleFlipAug"), None)
    is_normalised = is_resized = False
    for step in flatten_pipeline(steps):
        if is_label_step(step):
            continue
        if step.kind == "Normalize":
            is_normalised = True
        elif step.kind in ("Resize", "ResizeShortestEdge", "ResizeToMultiple"):
            _add_resize(step, tta_step, pipeline)
            is_resized = True
        elif step.kind in FILTER_STEPS and not is_normalised:
            pipeline.filters += (read_filter(step).model_copy(update={"after_resize": is_resized}),)
        elif step.kind in _LOADERS and step.get("to_float32", bool):
            config.note("to_float32 is ignored, so resized 8-bit images are rounded. This changes scores slightly.")
        elif step.kind == "Pad" and is_normalised:
            _add_padding(step, step, pipeline)
        elif step.kind not in FORMATTING_STEPS and not (tta_step and step.kind == "RandomFlip"):
            pipeline.unsupported.append(f"the step {step.kind} ({step.key})")
    preprocessor = get_preprocessor(config)
    _add_padding(preprocessor.section("test_cfg"), preprocessor, pipeline)
    if tta_step:
        _add_0x_tta(tta_step, pipeline)
    else:
        _add_1x_tta(config, pipeline)
    _add_sliding_window(config, crop, backbone, pipeline)
    return pipeline


def _add_resize(step: ConfigSection, tta_step: ConfigSection | None, pipeline: PredictionPipeline) -> None:
    interpolation, backend = step.get("interpolation", str, "bilinear"), step.get("backend", str, "cv2")
    if (interpolation, backend) != ("bilinear", "cv2"):
        pipeline.unsupported.append(f"{interpolation} resizing with {backend} ({step.key})")
    if any(settings.after_resize for settings in pipeline.filters):
        pipeline.unsupported.append(f"resizing both before and after CLAHE or AdjustGamma ({step.key})")
    if step.kind == "ResizeToMultiple":
        pipeline.resize = pipeline.resize.model_copy(update={"multiple": step.get("size_divisor", PositiveInt, 32)})
        return
    if pipeline.resize != Resize():
        pipeline.unsupported.append(f"a second resize ({step.key})")
    scales = read_scales(tta_step or step, "img_scale", "scale", "scales")
    is_0x = tta_step is not None or "img_scale" in step
    pipeline.resize = read_resize(step, scales[0] if scales else None, is_0x=is_0x)
    if pipeline.resize.factor and not step.get("keep_ratio", bool):
        step.note(f"{step.key} is applied with keep_ratio, which can change a side of the resized image by a pixel.")


def _add_padding(size_source: ConfigSection, value_source: ConfigSection, pipeline: PredictionPipeline) -> None:
    size, multiple = size_source.get("size", SizeSetting), size_source.get("size_divisor", PositiveInt)
    if size:
        pipeline.inference["pad_size"] = size
    if multiple:
        pipeline.inference["pad_multiple"] = multiple
    if (size or multiple) and (value := value_source.values.get("pad_val")):
        pipeline.unsupported.append(f"padding with {value} ({value_source.key})")


def _add_0x_tta(tta_step: ConfigSection, pipeline: PredictionPipeline) -> None:
    """Read MultiScaleFlipAug. Its ratios multiply `img_scale`, and several scales or a flip turn TTA on by default."""
    scales = read_scales(tta_step, "img_scale", "scale", "scales")
    ratios = tta_step.get("img_ratios", tuple[PositiveFloat, ...] | PositiveFloat) or _to_ratios(scales) or 1.0
    if isinstance(ratios, float):
        ratios = (ratios,)
    flip = tta_step.get("flip", bool, False)
    if not scales:
        pipeline.inference["tta_resize"] = pipeline.resize.model_copy(update={"factor": 1.0})
    if flip and tta_step.values.get("flip_direction", "horizontal") not in ("horizontal", ["horizontal"]):
        pipeline.unsupported.append(f"a vertical flip ({tta_step.key})")
    if flip or ratios != (1.0,):
        pipeline.inference |= {"tta": True, "tta_scales": ratios, "tta_flip": flip}


def _add_1x_tta(config: ConfigSection, pipeline: PredictionPipeline) -> None:
    """Read `tta_pipeline`. It is used only on request, and its factors multiply the size of the original image."""
    pipeline.inference["tta_resize"] = Resize(factor=1.0)
    tta_step = next((step for step in config.sections("tta_pipeline") if step.kind == "TestTimeAug"), None)
    if tta_step is None:
        return
    groups = tta_step.get("transforms", list[list[dict]], [])
    steps = [tta_step.make_child("transforms", values) for group in groups for values in group]
    resizes = [step for step in steps if step.kind == "Resize"]
    flips = [step for step in steps if step.kind == "RandomFlip" and step.values.get("prob")]
    directions = {str(step.values.get("direction", "horizontal")) for step in flips}
    scales = [scale for step in resizes for scale in read_scales(step, "scale")]
    ratios = _to_ratios(scales) or tuple(step.get("scale_factor", PositiveFloat, 1.0) for step in resizes) or (1.0,)
    pipeline.inference |= {"tta_scales": ratios, "tta_flip": "horizontal" in directions}
    if scales:
        pipeline.inference["tta_resize"] = read_resize(resizes[0], scales[0], is_0x=False)
    elif not (resizes and resizes[0].get("keep_ratio", bool)):
        pipeline.inference["tta_resize"] = Resize()
    kinds = {step.kind for step in (*steps, *config.sections("tta_pipeline")) if not is_label_step(step)}
    followed = {"Resize", "RandomFlip", "TestTimeAug", *(FILTER_STEPS if pipeline.filters else ())}
    ignored = kinds - FORMATTING_STEPS - followed
    ignored |= {f"the {direction} flip" for direction in directions - {"horizontal"}}
    if ignored:
        config.note(f"--tta leaves out these parts of tta_pipeline: {', '.join(sorted(ignored))}.")


def _to_ratios(scales: list[tuple[int, int]]) -> tuple[float, ...]:
    """Express each scale as a multiple of the first."""
    # Without the 1e-9, a ratio times the first scale could be truncated to one pixel less than its scale.
    return tuple(min(scale) / min(scales[0]) + (1e-9 if scale != scales[0] else 0) for scale in scales)


def _add_sliding_window(
    config: ConfigSection, crop: Size | None, backbone: PartSettings, pipeline: PredictionPipeline
) -> None:
    # mmsegmentation runs BEiT and MAE only at their training size, where they are also most accurate.
    grid, patch = backbone.get("grid") if backbone.get("relative") else None, backbone.get("patch", 1)
    fixed_size = (grid[0] * patch, grid[1] * patch) if grid else None
    test_cfg = config.section("model").section("test_cfg") or config.section("test_cfg")
    if test_cfg.get("mode", Literal["whole", "slide"]) != "slide":
        pipeline.inference["whole"] = fixed_size is None or pipeline.resize.size is not None
        pipeline.inference["tile"] = fixed_size or crop or (512, 512)
        return
    tile, stride = test_cfg.get_required("crop_size", SizeSetting), test_cfg.get_required("stride", SizeSetting)
    if fixed_size and (tile[0] // patch, tile[1] // patch) != grid:
        config.note(
            f"The sliding window, {format_size(tile)}, differs from the size that the backbone is trained at. "
            f"It is now {format_size(fixed_size)}, with the stride scaled to match."
        )
        if pipeline.resize.min_short_side == min(tile):
            config.note(f"The test Resize's min_size was equal to the window size, so it is now {min(fixed_size)}.")
            pipeline.resize = pipeline.resize.model_copy(update={"min_short_side": min(fixed_size)})
        stride = tuple(max(step * new // old, 1) for step, new, old in zip(stride, fixed_size, tile, strict=True))
        tile = fixed_size
    if stride[0] > tile[0] or stride[1] > tile[1]:
        config.note(f"The stride {format_size(stride)} is reduced, as it would leave gaps between the sliding windows.")
    pipeline.inference |= {"whole": False, "tile": tile, "stride": tuple(map(min, stride, tile))}
