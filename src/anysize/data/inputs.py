"""What a dataset's images have in common: their bands, type, pixel size and levels, which become the model's input."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from anysize.data.dataset import Dataset, Record
from anysize.data.statistics import ImageStatistics, MeasuredImage
from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.io.bands import RGB, BandNames, drop_generic_names, find_requested_bands, make_band_key
from anysize.io.conversion import (
    IMAGES,
    Conversion,
    FileOptions,
    find_pixel_size,
    get_value_dtype,
    parse_pixel_size,
    plan_conversion,
    select_bands,
)
from anysize.io.intensity import CLEAR_CONTRAST, Levels, Stretch, sample_values
from anysize.structures import InputSpec
from anysize.structures.pixel_size import PixelSize, find_rescaling
from anysize.structures.raster import Raster
from anysize.structures.schema import BandLevels

H = TypeVar("H", bound=Hashable)

_COLOUR_NAMES = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}
_MAX_IMAGES_MEASURED = 96
_MAX_CONTRAST = 200
_MICROSCOPIC_METRES = 1e-4
_MEASURED_QUANTITY = re.compile(
    r"b\d+a?|sr\w*b\d+|v[vh]|h[hv]|d[est]m|hu|.*(nir|swir|rededge|ndvi|elevation|height|depth|temperature|reflect).*"
)
"""The keys of band names that stand for a physical quantity."""


M = TypeVar("M", bound=MeasuredImage)


def choose_input(images: Mapping[str, ImageStatistics], channels: int | None, options: FileOptions) -> InputSpec:
    """Choose the bands, the type and the pixel size that most images have. `images` is by file name.

    The mean and the deviation are left for `fit_normalisation`.
    """
    spec = _choose_bands(images, channels, options)
    usable, errors = [], []
    for name, image in images.items():
        try:
            plan_conversion([image.sample], spec, name, options, choose_units=False)
        except InputError as error:
            errors.append(error)
        else:
            usable.append(image)
    if not usable:
        raise errors[0]
    dtype = _find_commonest(get_value_dtype(image.sample) for image in usable)
    pixel_size = parse_pixel_size(options.pixel_size) if options.pixel_size else _choose_pixel_size(usable)
    spec = spec.model_copy(update={"dtype": dtype.name, "pixel_size": pixel_size and str(pixel_size)})

    typical = pick_examples([image for image in usable if get_value_dtype(image.sample) == dtype])
    samples = convert_samples(typical, spec, options)
    # Images in other units must not widen the range, or they would seem to fit as they are.
    highs = [abs(float(np.quantile(sample_values([sample]), 0.99))) for sample in samples]
    middle = sorted(highs)[len(highs) // 2] if highs else 0
    core = [sample for sample, high in zip(samples, highs, strict=True) if middle / 6 <= high <= 6 * middle]
    spec = spec.model_copy(update={"levels": summarise_levels(samples if dtype == np.uint8 else core)})
    if spec.levels and find_absolute_meaning(samples, spec) is None:
        spec = spec.model_copy(update={"normalisation": "image"})
    return spec if dtype == np.uint8 else fit_normalisation(pick_examples(usable), spec, options)


def _find_commonest(values: Iterable[H]) -> H:
    """Return the commonest value. Of equally common ones it is the largest, whatever the order of the files."""
    return max(Counter(values).items(), key=lambda entry: (entry[1], entry[0]))[0]


def _choose_bands(images: Mapping[str, ImageStatistics], channels: int | None, options: FileOptions) -> InputSpec:
    samples = [image.sample for image in images.values()]
    file_bands, selection = None, tuple[int, ...]()
    if options.bands:
        if channels not in (None, len(options.bands)):
            cause = f"--bands gives {count(len(options.bands), 'band')}, and data.channels is {channels}"
            raise InputError(cause, "Leave out data.channels.")
        selected, errors = [], []
        for name, image in images.items():
            try:
                selected.append((image.sample, tuple(find_requested_bands(image.sample, options.bands, name))))
            except InputError as error:
                errors.append(error)
        if not selected:
            raise errors[0]
        file_bands, indices = _find_commonest((sample.channels, indices) for sample, indices in selected)
        channels, selection = len(indices), tuple(index + 1 for index in indices)
        names = [select_bands(sample, indices).band_names for sample, indices in selected if sample.band_names]
        total = len(selected)
    else:
        if channels is None:
            counts = Counter(image.bands for image in images.values())
            channels = _find_commonest(counts.elements())
            # Grey images lose nothing as RGB, but a stray colour figure does not make a colour dataset.
            if channels == 1 and counts[3] >= max(2, len(images) / 20):
                channels = 3
        samples = [image.sample for image in images.values() if image.bands == channels]
        names, total = [sample.band_names[:channels] for sample in samples if sample.band_names], len(samples)
    return InputSpec(
        mean=(0,) * channels,
        std=(1,) * channels,
        apply_scale=True,
        find_nodata=True,
        band_names=_choose_names(names, total),
        file_bands=file_bands,
        selection=selection,
    )


def _choose_names(names_by_image: Sequence[BandNames], total: int) -> BandNames:
    """Return the names that at least half of the `total` images have, in their commonest order."""
    by_keys = defaultdict(list)
    for names in filter(None, map(drop_generic_names, names_by_image)):
        by_keys[tuple(sorted(make_band_key(name) or "" for name in names))].append(tuple(name or "" for name in names))
    groups = sorted(by_keys.values(), key=len, reverse=True)
    if not groups or 2 * len(groups[0]) < total or (len(groups) > 1 and len(groups[1]) == len(groups[0])):
        return ()
    return tuple(name or None for name in _find_commonest(groups[0]))


def _choose_pixel_size(images: Sequence[ImageStatistics]) -> PixelSize | None:
    """Return the median pixel size, if at least half of the images have one."""
    sizes = [size for image in images if (size := find_pixel_size(image.sample))]
    if 2 * len(sizes) < len(images):
        return None
    return sorted(sizes, key=lambda size: (size.height * size.width, size))[(len(sizes) - 1) // 2]


def pick_examples(images: Sequence[ImageStatistics]) -> list[ImageStatistics]:
    """Return a bounded number of the images, chosen by their content and not by their names."""
    return sorted(images, key=lambda image: image.fingerprint)[:_MAX_IMAGES_MEASURED]


def _plan_for_sample(image: ImageStatistics, spec: InputSpec, name: str, options: FileOptions) -> Conversion:
    # The fill values were found on the whole image, and are already nodata in its sample.
    return plan_conversion([image.sample], spec, name, options, fills=())


def convert_samples(images: Sequence[ImageStatistics], spec: InputSpec, options: FileOptions) -> list[Raster]:
    """Return the images' samples with the bands and units of `spec`. Empty and unconvertible ones are left out."""
    samples = []
    for image in images:
        with suppress(InputError):
            sample = _plan_for_sample(image, spec, "", options).apply(image.sample)
            if not sample.may_have_nodata or sample.valid(sample.read()).any():
                samples.append(sample)
    return samples


def _measure_each(samples: Sequence[Raster]) -> list[Levels]:
    return [Levels.measure(sample_values([sample]), [True] * sample.channels) for sample in samples]


def summarise_levels(samples: Sequence[Raster], *, keep_brightness: bool = False) -> tuple[BandLevels, ...]:
    """Return the levels of each band in these images.

    With `keep_brightness`, an image is stretched less if it lacks the brightest objects, so that dim ones stay dim.
    """
    if not samples:
        return ()
    low, median, high, noise = np.array(_measure_each(samples)).transpose(1, 2, 0)
    levels = []
    for band in range(samples[0].channels):
        span = high[band] - low[band]
        contrasts = np.divide(span, noise[band], out=np.where(span > 0, np.inf, 0), where=noise[band] > 0)
        # Empty images say nothing about how objects look, unless all images look like that.
        is_clear = contrasts >= CLEAR_CONTRAST
        chosen = np.flatnonzero(is_clear if is_clear.mean() >= 0.2 else contrasts >= 0)
        contrast, sharp = np.quantile(np.minimum(contrasts[chosen], 1e6), (0.5, 0.75))
        # A higher limit keeps hazy slices dim, and a lower one brightens noisy images of a short exposure.
        min_contrast = 0.7 * contrast if keep_brightness else np.clip(sharp / 2, min(30, contrast), 150)
        middle = chosen[np.argsort(span[chosen], kind="stable")[len(chosen) // 2]]
        position = np.median((median[band] - low[band])[chosen] / np.where(span > 0, span, 1)[chosen])
        values = {
            "low": low[band, middle],
            "median": low[band, middle] + position * span[middle],
            "high": high[band, middle],
            "lowest": np.quantile(low[band], 0.02, method="nearest"),
            "highest": np.quantile(high[band], 0.98, method="nearest"),
            "highest_low": np.quantile(low[band], 0.98, method="nearest"),
            "lowest_high": np.quantile(high[band], 0.02, method="nearest"),
            "min_contrast": min(min_contrast, _MAX_CONTRAST),
        }
        levels.append(BandLevels(**{key: float(f"{value:.7g}") for key, value in values.items()}))
    return tuple(levels)


def has_dark_background(spec: InputSpec) -> bool:
    """Return whether most of a typical image is near its low level in every band, as in fluorescence."""
    is_skewed = all(band.median - band.low <= 0.2 * (band.high - band.low) for band in spec.levels)
    return is_skewed and (spec.dtype != "uint8" or all(band.median < 64 for band in spec.levels))


def has_channel_names(spec: InputSpec) -> bool:
    """Return whether the bands have names, and those are not red, green and blue in that order."""
    return bool(spec.band_names) and tuple(map(make_band_key, spec.band_names)) != RGB


def find_absolute_meaning(samples: Sequence[Raster], spec: InputSpec) -> str | None:
    """Return a sentence that says why the values of these converted samples have a fixed meaning, or None."""
    if 2 * sum(sample.georeference is not None for sample in samples) >= len(samples):
        return "The images are georeferenced, so their values are measurements such as reflectance or elevation."
    if any(_MEASURED_QUANTITY.fullmatch(make_band_key(name) or "") for name in spec.band_names):
        return "The names of the bands show that their values are physical measurements."
    if spec.dtype == "uint8":
        # Bright things on a dark ground count as fluorescence only if their brightness is low, or varies.
        if has_dark_background(spec):
            spans = [(levels.high - levels.low).max() for levels in _measure_each(samples)]
            dim, bright = np.quantile(spans, (0.2, 0.8))
            if bright > 1.5 * dim or bright < 80:
                return None
        return "The images are 8-bit pictures, whose range is fixed."
    if any(band.low < -(band.high - band.low) / 4 for band in spec.levels):
        return "The values are signed, as those of CT or elevation are, so they have a fixed meaning."
    if all(band.high - band.low < 0.15 * band.low for band in spec.levels):
        return "The values lie in a narrow range far from zero, as temperatures do, so they have a fixed meaning."
    is_microscopy = spec.pixel_size is not None and max(PixelSize.parse(spec.pixel_size)) < _MICROSCOPIC_METRES
    if spec.channels >= 3 and not (has_dark_background(spec) or has_channel_names(spec) or is_microscopy):
        return "The images look like colour or spectral ones, in which the ratios of the bands matter."
    return None


def check_convertible(image: M | InputError, spec: InputSpec, options: FileOptions) -> M | InputError:
    """Return the image with its record's pixel size, or the error that says why it cannot be converted to `spec`."""
    if isinstance(image, InputError):
        return image
    try:
        size = _plan_for_sample(image.statistics, spec, str(image.record.image), options).pixel_size
    except InputError as error:
        return InputError(error.cause, error.remedy, image.record.image)
    if size is None:
        return image
    record = replace(image.record, pixel_size=size, rescaling=find_rescaling(size, spec.pixel_size))
    return replace(image, record=record)  # type: ignore[type-var]


def adopt_input(dataset: Dataset, spec: InputSpec) -> Dataset:
    """Return the dataset with its images converted to a plan's `spec`, which may differ from the survey's."""

    def rescale(records: Sequence[Record]) -> list[Record]:
        return [replace(record, rescaling=find_rescaling(record.pixel_size, spec.pixel_size)) for record in records]

    survey = replace(dataset.survey, input=spec)
    if spec.pixel_size != dataset.survey.input.pixel_size:
        splits = {name: rescale(records) for name, records in dataset.splits.items()}
        ratios = [
            new.rescaling[0] / old.rescaling[0]
            for new, old in zip(splits["train"], dataset.splits["train"], strict=True)
        ]
        survey = replace(survey, class_widths=survey.class_widths * np.median(ratios))
        dataset = replace(dataset, splits=splits, test=rescale(dataset.test))
    return replace(dataset, survey=survey, open=partial(dataset.open, spec=spec))  # type: ignore[call-arg]


def fit_normalisation(
    images: Sequence[ImageStatistics], spec: InputSpec, options: FileOptions, *, keep_brightness: bool = False
) -> InputSpec:
    """Return `spec` with the levels, the mean and the standard deviation of the valid pixels of these images."""
    examples = pick_examples(images)
    if spec.normalisation == "image":
        # These images are not converted to common units, so only those of the model's type give typical levels.
        examples = [image for image in examples if get_value_dtype(image.sample) == spec.dtype]
    levels = summarise_levels(convert_samples(examples, spec, options), keep_brightness=keep_brightness)
    fitted = spec.model_copy(update={"levels": levels or spec.levels})
    return measure_mean_and_std(convert_samples(images, spec, options), fitted, stretch=False)


def measure_mean_and_std(samples: Sequence[Raster], spec: InputSpec, *, stretch: bool) -> InputSpec:
    """Return `spec` with the statistics of converted samples. With `stretch`, they are normalised by image first."""
    limits = None
    if spec.levels and spec.dtype != "uint8":
        lowest, highest = np.array([(band.lowest, band.highest) for band in spec.levels]).T[:, :, None]
        margin = np.where(highest > lowest, 3 * (highest - lowest), np.inf)
        limits = lowest - margin, highest + margin
    total, mean, squared_deviations = 0, np.zeros(spec.channels), np.zeros(spec.channels)
    for sample in samples:
        pixels = sample.read()
        valid = pixels[sample.valid(pixels)] if sample.may_have_nodata else pixels[:, 0]
        if stretch:
            valid = Stretch.measure(sample, spec).apply(valid.astype(np.float32))
        # NumPy sums along a row far faster than down a narrow column.
        values = valid.T.astype(np.float64, order="C")
        if limits is not None:
            values = values.clip(*limits)  # A few extreme pixels would otherwise set the deviation.
        # Chan's update of the variance stays exact for a narrow range of values far from zero.
        shift, share = values.mean(axis=1) - mean, len(valid) / (total + len(valid))
        squared_deviations += values.var(axis=1) * len(valid) + shift**2 * total * share
        mean, total = mean + shift * share, total + len(valid)
    deviation = np.sqrt(squared_deviations / max(total, 1))
    deviation = np.where(deviation > 1e-7 * np.abs(mean), deviation, 1)
    return spec.model_copy(update={"mean": tuple(mean.tolist()), "std": tuple(deviation.tolist())})


def describe_conversions(images: Mapping[str, ImageStatistics], spec: InputSpec, options: FileOptions) -> list[Finding]:
    """Describe what is done to the images that differ from `spec`, and warn of those that still differ afterwards."""
    names_by_remark = defaultdict(list)
    for name, image in images.items():
        sample = image.sample
        conversion = _plan_for_sample(image, spec, name, options)
        remarks = [(remark.level, remark.message) for remark in conversion.remarks]
        if len(conversion.bands) == sample.channels != spec.channels:
            stored, wanted = _COLOUR_NAMES[sample.channels], _COLOUR_NAMES[spec.channels]
            remarks.append(("note", f"The pixels of {IMAGES} are stored as {stored}, and are converted to {wanted}."))
        if sample.has_alpha and sample.channels == spec.channels and not options.bands:
            remedy = f"To drop it, use --set data.channels={spec.channels - 1}."
            remarks.append(("note", f"The last band of {IMAGES} is marked as alpha, but is read as data. {remedy}"))
        if (dtype := get_value_dtype(sample)) != spec.dtype and conversion.dtype is not None:
            remarks.append(
                ("note", f"The pixels of {IMAGES} are stored as {dtype}, and are converted to {spec.dtype}.")
            )
        if spec.find_nodata and image.fill is not None:
            remarks.append(("note", f"The value {image.fill:.6g} in {IMAGES} is taken as nodata."))
        for remark in remarks:
            names_by_remark[remark].append(name)
    return [
        Finding(level, message.replace(IMAGES, count(len(names), "image")), tuple(names))
        for (level, message), names in names_by_remark.items()
    ]
