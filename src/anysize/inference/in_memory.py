"""Predicting files, arrays and PIL images into results in memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from anysize.errors import InputError
from anysize.inference.inputs import PlaneReader, count_planes, group_by_series, list_planes, sample_planes
from anysize.inference.predictor import Predictor
from anysize.io.axes import parse_axes
from anysize.io.open import as_raster, split_array
from anysize.io.slices import join_slices
from anysize.structures.raster import Raster
from anysize.tasks.stacks import StackResult

_MAX_COLOUR_BANDS = 4


def predict_in_memory(predictor: Predictor, image: Path | np.ndarray | Image, name: str, *, scores: bool) -> Any:
    """Return the result for an image, a `StackResult` for a stack, or a list of these for several positions.

    `name` is the name of an array or a PIL image in messages.
    """
    task, axes = predictor.plan.get_task(), predictor.plan.data.axes

    def predict(plane: Raster) -> Any:
        return predictor.call_with_retries(lambda: task.collect(predictor.predict(plane), scores=scores))

    if isinstance(image, Path):
        refs = list_planes(image, (), predictor.plan)
        reader, results = PlaneReader(refs, predictor), []
        for series in group_by_series(refs):
            lengths = {axis: count for axis, count in zip("TZ", count_planes(series), strict=True) if count > 1}
            results.append(_predict_series(predict, [partial(reader.open, ref) for ref in series], lengths))
        return results if len(results) > 1 else results[0]
    if isinstance(image, Image) or not hasattr(image, "__array__"):
        return predict(predictor.prepare(as_raster(image), name))
    pixels = np.asarray(image)
    if axes is None:
        return predict(predictor.prepare(_read_as_one_image(pixels, predictor, name), name))
    planes = [plane for _, _, plane in split_array(pixels, axes)]
    prepare = predictor.make_preparer(sample_planes(planes), name)
    shape = dict(zip(parse_axes(axes), pixels.shape, strict=True))
    lengths = {axis: shape[axis] for axis in "TZ" if axis in shape}
    openers: list[Callable[[], Raster]] = [partial(prepare, plane) for plane in planes]
    if "Z" in lengths:
        openers = join_slices(openers, lengths["Z"], predictor.plan.input)
    return _predict_series(predict, openers, lengths)


def _predict_series(
    predict: Callable[[Raster], Any], openers: list[Callable[[], Raster]], lengths: dict[str, int]
) -> Any:
    """Predict the planes in order. `lengths` has the length of the axes `T` and `Z`, or is empty for a single image."""
    results = np.empty(len(openers), object)
    for index, open_plane in enumerate(openers):
        plane = open_plane()
        results[index] = predict(plane)
    return StackResult(results.reshape(*lengths.values()), "".join(lengths), plane.spacing) if lengths else results[0]


def _read_as_one_image(pixels: np.ndarray, predictor: Predictor, name: str) -> Raster:
    """Return an array without axes as one image. Raise an InputError if it could be a stack."""
    if pixels.ndim > 3:
        examples = 'axes="TZYX", axes="TCYX" or axes="TYXC"' if pixels.ndim == 4 else 'axes="TZCYX" or axes="TZYXC"'
        remedy = f"Name its axes in order with T (time), Z (depth), C (bands), Y and X, as in {examples}."
        raise InputError(f"an array of shape {pixels.shape} is not a single image", remedy, name)
    raster = as_raster(pixels)
    if pixels.ndim == 2 or raster.channels == 1:
        return raster
    has_bands_last = raster.size == pixels.shape[:2]
    # A grey or RGB model takes both kinds of image, so three planes fit it as well as three bands do.
    fits_model = raster.channels == predictor.plan.input.channels != 3
    if fits_model or (has_bands_last and (raster.channels <= _MAX_COLOUR_BANDS or predictor.plan.data.bands)):
        return raster
    cause = f"an array of shape {pixels.shape} could be a stack of planes or one image with {raster.channels} bands"
    bands = "YXC" if has_bands_last else "CYX"
    remedy = f'Pass axes="TYX" for time points, axes="ZYX" for slices, or axes="{bands}" for bands.'
    raise InputError(cause, remedy, name)
