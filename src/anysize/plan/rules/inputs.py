"""Rules for what the network is given: how values are normalised, and whether colours may be jittered."""

from collections.abc import Sequence
from statistics import median_high
from typing import Any

import numpy as np

from anysize.data.dataset import Dataset
from anysize.data.inputs import (
    convert_samples,
    find_absolute_meaning,
    fit_normalisation,
    has_channel_names,
    has_dark_background,
    measure_mean_and_std,
)
from anysize.data.statistics import centre_window
from anysize.errors import InputError
from anysize.io.bands import make_band_key
from anysize.io.conversion import FileOptions
from anysize.io.intensity import Stretch, sample_values
from anysize.io.slices import get_slice_step
from anysize.plan.keys import validate_settings
from anysize.plan.rules.base import Choice, Draft, Level
from anysize.structures import InputSpec
from anysize.structures.raster import Raster

_MAX_IMAGES, _MAX_PIXELS, _WINDOW_SIDE = 16, 1 << 25, 2048
_POINTS_PER_CLASS, _MAX_POINTS, _NEIGHBOURS = 24, 2000, 5
_MIN_CORRELATION = 0.5
_CONTEXT = 3
_BAND_KEYS = ("band_names", "file_bands", "selection")


def choose_input(draft: Draft, dataset: Dataset, options: FileOptions) -> InputSpec:
    """Return the plan's `input`: what the survey found, with the normalisation and what the user or a config gives."""
    found, requested = dataset.survey.input, dict(draft.requested.get("input") or {})
    mean = requested.get("mean", found.mean)
    if isinstance(mean, list | tuple) and len(mean) != found.channels:
        cause = f"input.mean has {len(mean)} entries, and the images have {found.channels} bands"
        raise InputError(cause, "Give one for each band.")
    # The bands are always those of this data, though an earlier model's order is kept.
    bands = _follow_order(found, requested.get("band_names"))
    requested = {key: value for key, value in requested.items() if key not in _BAND_KEYS}
    if requested.get("normalisation") != "image" or not requested.get("levels"):
        requested.pop("levels", None)
    if found.pixel_size is not None:
        reason = "This is the typical pixel size of the training images. Every image is rescaled to it."
        draft.choose(Level.GENERAL, {"input.pixel_size": Choice(found.pixel_size, reason)})
    context = _choose_context(draft, dataset, requested)
    spec = validate_settings(InputSpec, found.model_dump() | bands | context | requested, "input")

    # Where there are several kinds of region or object, their brightness may be what tells them apart.
    has_kinds = not dataset.schema.keypoints and len(dataset.schema.classes) > 1 + (dataset.task == "semantic")

    def fit(normalisation: str) -> InputSpec:
        if normalisation == found.normalisation == "fixed":
            return spec
        images = dataset.survey.examples
        fitted = spec.model_copy(update={"normalisation": normalisation})
        if "levels" not in requested:
            fitted = fit_normalisation(images, fitted, options, keep_brightness=has_kinds)
        fitted = measure_mean_and_std(convert_samples(images, fitted, options), fitted, stretch=True)
        return fitted.model_copy(update={key: getattr(spec, key) for key in ("mean", "std") if key in requested})

    if "normalisation" in requested:
        return fit(spec.normalisation)
    if "mean" in requested or "std" in requested:
        reason = "The given mean and standard deviation are for absolute values."
    elif spec.dtype == "uint8" and (spec.filters or draft.augment.needs_bytes):
        reason = "Gamma and CLAHE apply to the 8-bit values as they are stored."
    elif found.normalisation == "fixed":
        samples = convert_samples(dataset.survey.examples, spec, options)
        reason = find_absolute_meaning(samples, spec) or "The values of the images have a fixed meaning."
    elif _needs_absolute_values(dataset, by_image := fit("image")):
        reason = "Absolute values tell the classes apart far better than values that are normalised by image."
    else:
        reason = "Brightness depends on the exposure, as in fluorescence, so each whole image is normalised by itself."
        draft.choose(Level.GENERAL, {"input.normalisation": Choice("image", reason)})
        return by_image
    draft.choose(Level.GENERAL, {"input.normalisation": Choice("fixed", reason)})
    return fit("fixed")


def _choose_context(draft: Draft, dataset: Dataset, requested: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of `input` that show the network the neighbouring slices of z-stacks."""
    records = dataset.splits["train"]
    slices = [record for record in records if record.ref.z is not None]
    # A given mean comes with a network or a config, whose channels are settled.
    is_chosen = dataset.task == "instance" and 2 * len(slices) > len(records) and not {"mean", "context"} & {*requested}
    if is_chosen:
        reason = "The neighbouring slices show where an object ends in Z."
        draft.choose(Level.GENERAL, {"input.context": Choice(_CONTEXT, reason)})
    if not (slices and (is_chosen or requested.get("context"))):
        return {}
    steps = [get_slice_step(dataset.open(record)[0]) for record in slices[:: max(len(slices) // _MAX_IMAGES, 1)]]
    return {"context": _CONTEXT, "slice_step": median_high(filter(None, steps)) if any(steps) else None}


def _follow_order(found: InputSpec, names: Any) -> dict[str, Any]:
    """Return the changes that put the data's named bands in the order of `names`, if those are the same bands."""
    keys = [make_band_key(name) for name in found.band_names]
    wanted = [make_band_key(str(name)) for name in names] if isinstance(names, list | tuple) else []
    if wanted == keys or len(wanted) != len(keys) or set(wanted) != set(keys):
        return {}
    order = [keys.index(key) for key in wanted]
    selection = found.selection or range(1, found.channels + 1)
    per_band: dict[str, Sequence[Any]] = {key: getattr(found, key) for key in ("band_names", "mean", "std", "levels")}
    changes = {key: [values[index] for index in order] for key, values in (per_band | {"selection": selection}).items()}
    return changes | {"file_bands": found.file_bands or found.channels}


def _needs_absolute_values(dataset: Dataset, spec: InputSpec) -> bool:
    """Return whether normalising by image makes the classes of single pixels much harder to tell apart."""
    records, rng = dataset.splits["train"], np.random.default_rng(0)
    absolute, normalised, owners = [], [], []
    classes: list[np.ndarray] = []
    pixels_read = 0
    for number in np.unique(np.linspace(0, len(records) - 1, _MAX_IMAGES).astype(int)):
        record = records[number]
        if pixels_read > _MAX_PIXELS or sum(map(len, classes)) > _MAX_POINTS:
            break
        try:
            image, _ = dataset.open(record)
            window = centre_window(record.region, _WINDOW_SIDE)
            pixels, stretch = image.read(window), Stretch.measure(image, spec)
        except InputError:
            continue  # Training reports a file that has become unreadable.
        pixels_read += record.size[0] * record.size[1]
        locations = {label: points - window[:2] for label, points in record.class_locations.items()}
        if dataset.task != "semantic":
            locations[-1] = rng.integers(window.size, size=(_POINTS_PER_CLASS, 2))  # Most of these are background.
        for label, points in locations.items():
            inside = points[((points >= 0) & (points < window.size)).all(axis=1)].astype(int)
            values = pixels[*rng.permutation(inside)[:_POINTS_PER_CLASS].T][:, None]
            values = values[image.valid(values)].astype(np.float32)
            absolute.append(values)
            normalised.append(stretch.apply(values))
            classes.append(np.full(len(values), label))
            owners.append(np.full(len(values), number))
    if not classes or len(np.unique(np.concatenate(owners))) < 3:
        return False
    labels, images = np.concatenate(classes), np.concatenate(owners)
    errors = [_measure_error(np.concatenate(values) / spec.std, labels, images) for values in (absolute, normalised)]
    return errors[1] > 2 * errors[0] + 0.05


def _measure_error(values: np.ndarray, labels: np.ndarray, images: np.ndarray) -> float:
    """Return how often the nearest (N, C) values in other images have another label, averaged over the labels."""
    squares = np.square(values - values.mean(axis=0)).sum(axis=1)
    centred = values - values.mean(axis=0)
    distances = squares[:, None] + squares - 2 * centred @ centred.T
    distances[images[:, None] == images] = np.inf
    count = min(_NEIGHBOURS, len(values) - 1)
    wrong = (labels[distances.argpartition(count, axis=1)[:, :count]] != labels[:, None]).mean(axis=1)
    return float(np.mean([wrong[labels == label].mean() for label in np.unique(labels)]))


def find_colour_obstacle(dataset: Dataset, options: FileOptions) -> str | None:
    """Return a clause that says why three bands are not the colours of a photograph, or None if they are."""
    spec = dataset.survey.input
    if has_channel_names(spec) or (spec.selection not in ((), (1, 2, 3)) and not spec.band_names):
        return "The bands are separate channels"
    if spec.dtype != "uint8":
        return "The images are not 8-bit photographs"
    samples = convert_samples(dataset.survey.examples, spec, options)
    is_dark = all(band.median < 96 for band in spec.levels)
    if samples and (has_dark_background(spec) or (is_dark and _measure_correlation(samples) < _MIN_CORRELATION)):
        return "The images look like fluorescence, in which each colour is a separate stain"
    return None


def _measure_correlation(samples: Sequence[Raster]) -> float:
    """Return the correlation of the two least alike bands, in a typical image. In photographs it is high."""
    with np.errstate(all="ignore"):
        matrices = [np.corrcoef(values.T) for sample in samples if len(values := sample_values([sample])) > 1]
    return float(np.median([np.nan_to_num(matrix).min() for matrix in matrices] or [1]))
