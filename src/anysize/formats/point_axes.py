"""Checking points against their images, for files that do not state their axes, origin or unit."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import AnnotationFile, ImageAnnotations
from anysize.formats.index import FileIndex
from anysize.io.open import open_raster
from anysize.structures.raster import Raster

_SAMPLED_IMAGES = 12
_MAX_PIXELS = 1 << 25
_MAX_OUTSIDE = 0.1
_CORNER = 0.15
"""Points that all lie within this share of the width and the height from the origin are probably not in pixels."""
_QUARTER = 0.5
"""The same for many images, whose points were probably placed on smaller copies."""
_CLEARLY_MORE = 1.2
_CHOICES = {
    "xy": "x counts pixels from the left and y from the top",
    "y-up": "y counts from the bottom",
    "yx": "x is the row and y is the column",
}


def settle_axes(files: Sequence[AnnotationFile], index: FileIndex, usual: str) -> None:
    """Apply `data.point_axes`, or else the format's `usual` axes. Raises if the images speak against those."""
    images = [image for file in files for image in file.images if len(_list_points(image))]
    if not images:
        return
    values = np.concatenate(list(map(_list_points, images)))
    is_normalised = bool(np.quantile(np.abs(values), 0.9) <= 1 and (values % 1).any())
    if is_normalised:
        index.log.add("note", "The coordinates lie between 0 and 1, so they are shares of the width and the height.")
    axes = index.settings.point_axes or usual
    if index.settings.point_axes is None:
        found = [image for image in images if image.path]
        _check_axes(found[:: max(len(found) // _SAMPLED_IMAGES, 1)], usual, is_normalised, files[0])
        if not is_normalised:
            message = f"The files do not state their axes. It is assumed that {_CHOICES[axes]}, starting at 0."
            index.log.add("note", f"{message} The report of check shows the points on the images.")
    for image in images:
        image.is_normalised, image.is_y_up = is_normalised, axes == "y-up"
        for entry in image.annotations:
            if axes == "yx" and entry.points is not None:
                entry.points = entry.points[:, [1, 0, 2]]


def _list_points(image: ImageAnnotations) -> np.ndarray:
    """Return the labelled points as (N, 2)."""
    rows = np.concatenate(
        [np.zeros((0, 3)), *(entry.points for entry in image.annotations if entry.points is not None)]
    )
    return rows[rows[:, 2] > 0, :2]


def _check_axes(images: Sequence[ImageAnnotations], usual: str, is_normalised: bool, file: AnnotationFile) -> None:
    shares: dict[str, list[np.ndarray]] = {axes: [] for axes in _CHOICES}
    contrasts = []
    for image in images:
        with suppress(InputError):  # The survey reports an unreadable image.
            raster, points = open_raster(image.ref), _list_points(image)
            size = (1, 1) if is_normalised else raster.size[::-1]
            readings = {"xy": points / size, "y-up": points / size * (1, -1) + (0, 1), "yx": points[:, ::-1] / size}
            for axes, reading in readings.items():
                shares[axes].append(reading)
            if raster.size[0] * raster.size[1] <= _MAX_PIXELS:
                contrasts.append(_measure_contrasts(raster, list(readings.values())))
    if not shares[usual]:
        return
    joined = {axes: np.concatenate(parts) for axes, parts in shares.items()}
    outside = {axes: (np.abs(points - 0.5) > 0.52).any(axis=1).mean() for axes, points in joined.items()}
    fitting = [axes for axes in _CHOICES if outside[axes] <= _MAX_OUTSIDE]

    def ask(cause: str, others: Sequence[str]) -> InputError:
        options = [f"If {_CHOICES[axes]}, add --set data.point_axes={axes}." for axes in (*others, usual)]
        advice = [] if others else ["If they are in another unit, or the images were resized, convert them to pixels."]
        return InputError(cause, " ".join(advice + options), file.path)

    if usual not in fitting:
        raise ask(f"{outside[usual]:.0%} of the points that were tried lie outside their images", fitting)
    if len(joined["xy"]) >= 20 and (joined["xy"] < (_QUARTER if len(images) >= 8 else _CORNER)).all():
        raise ask(
            "all points lie in one corner of their images, so they do not seem to be in pixels of these images", []
        )
    if len(contrasts) >= 3 or (contrasts and len(joined["xy"]) >= 20):
        by_axes = dict(zip(_CHOICES, np.transpose(contrasts), strict=True))
        better = [axes for axes in fitting if (by_axes[axes] > _CLEARLY_MORE * by_axes[usual]).mean() >= 0.75]
        if better:
            raise ask(f"the points fit the images better if {_CHOICES[better[0]]}", better)


def _measure_contrasts(raster: Raster, readings: Sequence[np.ndarray]) -> list[float]:
    """Return how far the pixels near each set of points differ from the image's median. Points are (N, 2) shares."""
    step = max(max(raster.size) // 512, 1)
    pixels = np.nan_to_num(raster.read()[::step, ::step].astype(np.float32))
    deviation = np.abs(pixels - np.median(pixels, axis=(0, 1))).mean(axis=2)
    offsets, limits = np.mgrid[-2:3, -2:3].reshape(2, -1).T, np.array(deviation.shape)
    contrasts = []
    for points in readings:
        near = ((points[:, None, ::-1] * limits).astype(np.int64) + offsets).clip(0, limits - 1)
        contrasts.append(float(deviation[near[..., 0], near[..., 1]].mean()))
    return contrasts
