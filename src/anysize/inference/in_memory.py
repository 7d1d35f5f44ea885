"""Predicting files, arrays and PIL images into results in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from anysize.analysis.linking import Tracker
from anysize.errors import InputError
from anysize.inference.inputs import PlaneReader, count_planes, group_by_series, list_planes, sample_planes
from anysize.inference.predictor import Predictor
from anysize.inference.video_result import VideoResult
from anysize.io.axes import parse_axes
from anysize.io.open import as_raster, open_source, split_array
from anysize.io.slices import join_slices
from anysize.io.video import VideoSource
from anysize.structures.raster import Raster
from anysize.tasks.instance_links import PendingPlane
from anysize.tasks.stacks import StackResult, collect_planes
from anysize.tasks.writer import Outputs

Item = Path | np.ndarray | Image
_MAX_COLOUR_BANDS = 4


class _Series(NamedTuple):
    openers: Sequence[Callable[[], Raster]]
    """A function for each plane in order, which opens it."""
    lengths: dict[str, int]
    """The length of the axes `T` and `Z`. It is empty for a single image."""
    video: Path | None = None


def predict_in_memory(predictor: Predictor, given: Item | list[Item], name: str = "the image", **options: Any) -> Any:
    """Return the result for an image, a `StackResult` for a stack, or a list of these for several positions.

    A video gives a `VideoResult`.
    A list gives a list, unless it is tracked and its items have no time axis: they are then the frames of one stack.
    """

    outputs = Outputs(**options)

    def predict(found: list[_Series]) -> Any:
        if found[0].video is not None:
            return VideoResult(predictor, found[0].video, outputs)
        results = [_predict_series(predictor, series, outputs) for series in found]
        return results if len(results) > 1 else results[0]

    if not isinstance(given, list):
        return predict(_list_series(predictor, given, name))
    items: Iterable[list[_Series]] = (
        _list_series(predictor, item, f"image {index} of the list") for index, item in enumerate(given)
    )
    if outputs.track and given:
        items = list(items)
        lengths = items[0][0].lengths
        if "T" not in lengths and all(len(found) == 1 and found[0].lengths == lengths for found in items):
            return predict(
                [_Series([opener for (frame,) in items for opener in frame.openers], {"T": len(given)} | lengths)]
            )
    return list(map(predict, items))


def _list_series(predictor: Predictor, image: Item, name: str) -> list[_Series]:
    """`name` is the name of an array or a PIL image in messages."""
    axes = predictor.plan.data.axes
    if isinstance(image, Path):
        if isinstance(source := open_source(image), VideoSource):
            return [_Series((), {"T": len(source.index)}, image)]
        refs = list_planes(image, (), predictor.plan)
        reader, found = PlaneReader(refs, predictor), []
        for series in group_by_series(refs):
            lengths = {axis: count for axis, count in zip("TZ", count_planes(series), strict=True) if count > 1}
            found.append(_Series([partial(reader.open, ref) for ref in series], lengths))
        return found
    if isinstance(image, Image) or not hasattr(image, "__array__"):
        return [_Series([partial(predictor.prepare, as_raster(image), name)], {})]
    pixels = np.asarray(image)
    if axes is None:
        return [_Series([partial(predictor.prepare, _read_as_one_image(pixels, predictor, name), name)], {})]
    planes = [plane for _, _, plane in split_array(pixels, axes)]
    prepare = predictor.make_preparer(sample_planes(planes), name)
    shape = dict(zip(parse_axes(axes), pixels.shape, strict=True))
    lengths = {axis: shape[axis] for axis in "TZ" if axis in shape}
    openers: list[Callable[[], Raster]] = [partial(prepare, plane) for plane in planes]
    if "Z" in lengths:
        openers = join_slices(openers, lengths["Z"], predictor.plan.input)
    return [_Series(openers, lengths)]


def _predict_series(predictor: Predictor, series: _Series, outputs: Outputs) -> Any:
    if outputs.track and "T" not in series.lengths:
        remedy = 'Give a video, a time stack or a list of frames. For an array, name its axes, as in axes="TYX".'
        raise InputError("track=True needs several time points, but the image has one", remedy)
    slices, spacing = series.lengths.get("Z", 1), None

    def list_pending() -> Iterator[PendingPlane]:
        nonlocal spacing
        for index, open_plane in enumerate(series.openers):
            image = open_plane()
            spacing = image.spacing
            predict = partial(predictor.predict, image)
            # A result keeps its image, so it need not be opened again.
            yield PendingPlane(index // slices, predict, predictor.call_with_retries, partial(_keep, image))

    tracker, doubts = Tracker(outputs.animals) if outputs.track else None, []
    results = np.empty(len(series.openers), object)
    task = predictor.plan.get_task()
    for index, result in enumerate(collect_planes(task, list_pending(), slices, tracker, scores=outputs.scores)):
        results[index] = result
        if tracker is not None and not index % slices:
            doubts.append(tracker.doubts)
    if not series.lengths:
        return results[0]
    return StackResult(results.reshape(*series.lengths.values()), "".join(series.lengths), spacing, doubts)


def _keep(image: Raster) -> Raster:
    return image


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
