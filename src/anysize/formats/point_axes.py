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
_FROM_ONE = "If the first pixel is (1, 1), as in MATLAB and R, add --set data.point_axes=xy-from-1."
_MIN_AT_BORDER = 2
_MIN_IMAGES_FOR_DETAIL, _FAR_MORE = 6, 2.0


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
            if axes == "xy" and values.min() >= 1:
                message += f" {_FROM_ONE}"
            index.log.add("note", f"{message} The report of check shows the points on the images.")
    for image in images:
        image.is_normalised, image.is_y_up = is_normalised, axes == "y-up"
        for entry in image.annotations:
            if axes == "yx" and entry.points is not None:
                entry.points = entry.points[:, [1, 0, 2]]
            elif axes == "xy-from-1" and entry.points is not None and not is_normalised:
                entry.points = entry.points - (1, 1, 0)


def _list_points(image: ImageAnnotations) -> np.ndarray:
    """Return the labelled points as (N, 2)."""
    rows = np.concatenate(
        [np.zeros((0, 3)), *(entry.points for entry in image.annotations if entry.points is not None)]
    )
    return rows[rows[:, 2] > 0, :2]


def _check_axes(images: Sequence[ImageAnnotations], usual: str, is_normalised: bool, file: AnnotationFile) -> None:
    shares: dict[str, list[np.ndarray]] = {axes: [] for axes in _CHOICES}
    contrasts, lowest = [], min((_list_points(image).min() for image in images), default=0)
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
        by_axes = dict(zip(_CHOICES, np.transpose(contrasts, (1, 2, 0)), strict=True))
        margins = np.array([[_CLEARLY_MORE], [_FAR_MORE if len(contrasts) >= _MIN_IMAGES_FOR_DETAIL else np.inf]])
        better = [axes for axes in fitting if (by_axes[axes] / margins > by_axes[usual]).mean(axis=1).max() >= 0.75]
        if better:
            raise ask(f"the points fit the images better if {_CHOICES[better[0]]}", better)
    if usual == "xy" and lowest >= 1 and joined["xy"].max() == 1 and (joined["xy"] == 1).sum() >= _MIN_AT_BORDER:
        cause = "no coordinate is 0, and some equal the width or the height of their image"
        raise InputError(cause, f"{_FROM_ONE} If it is (0, 0), add --set data.point_axes=xy.", file.path)


def _measure_contrasts(raster: Raster, readings: Sequence[np.ndarray]) -> list[tuple[float, float]]:
    """Return how far the pixels near each set of points differ from the image's median, and from each other.

    Points are (N, 2) shares. The second figure tells landmarks, which lie on edges and corners, in unevenly lit scenes.
    """
    step = max(max(raster.size) // 512, 1)
    pixels = np.nan_to_num(raster.read()[::step, ::step].astype(np.float32))
    deviation = np.abs(pixels - np.median(pixels, axis=(0, 1))).mean(axis=2)
    offsets, limits = np.mgrid[-2:3, -2:3].reshape(2, -1).T, np.array(deviation.shape)
    contrasts = []
    for points in readings:
        near = ((points[:, None, ::-1] * limits).astype(np.int64) + offsets).clip(0, limits - 1)
        around = near[..., 0], near[..., 1]
        contrasts.append((float(deviation[around].mean()), float(pixels[around].std(axis=1).mean())))
    return contrasts
