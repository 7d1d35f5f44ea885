"""The page of `check --report`: samples, training crops and histograms of the data."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from anysize.data.dataset import Dataset
from anysize.data.sampling import Sampler
from anysize.data.statistics import centre_window, measure_object_sizes
from anysize.drawing.overlays import draw_labels
from anysize.drawing.pictures import EXAMPLE_SIDE, render_image, shrink_to_fit
from anysize.geometry import Size, Transform, Window
from anysize.plan.plan import Plan
from anysize.report.page import write_page
from anysize.report.summary import describe_dataset
from anysize.structures import Labels, Schema
from anysize.structures.raster import ArrayRaster, Raster

_SAMPLES_PER_SPLIT = {"train": 6, "val": 3}
_MAX_SAMPLE_SIDE = 6144
"""Only the middle of a larger image is shown."""
_CROP_COUNT = 12
_MAX_LISTED_SIZES = 8


def write_data_report(path: Path, dataset: Dataset, plan: Plan) -> None:
    """Write the page of `check --report`, which shows the data as it was read and as the network will see it."""
    sizes = {record.name: record.size for records in dataset.splits.values() for record in records}
    sides, measured_images = measure_object_sizes(dataset)
    write_page(
        path,
        "check.html",
        dataset.root.resolve().name,
        [finding for finding in dataset.findings if finding.topic is None],
        plan,
        facts=describe_dataset(dataset, plan),
        samples=_draw_samples(dataset, plan.labels),
        counts={split: counts.tolist() for split, counts in dataset.survey.class_pixels.items()},
        widths=[width if math.isfinite(width) else None for width in dataset.survey.class_widths],
        image_sizes=_count_image_sizes(list(sizes.values())),
        object_sides=_count_object_sides(sides),
        measured_images=measured_images,
        crops=_draw_crops(dataset, plan),
    )


def _draw_window(image: Raster, labels: Labels, window: Window, schema: Schema) -> np.ndarray:
    """Draw a window of an image with its labels, which are in the window's coordinates."""
    size = shrink_to_fit(window.size, EXAMPLE_SIDE)
    labels = labels.warp(Transform.identity(window.size).resize(size))
    return draw_labels(render_image(image, window, size), labels, schema)


def _draw_samples(dataset: Dataset, schema: Schema) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a caption and a picture for a few evenly spaced images of each split."""
    for split, samples in _SAMPLES_PER_SPLIT.items():
        records = dataset.splits[split]
        for index in np.linspace(0, len(records) - 1, min(samples, len(records))).astype(int):
            image, labels = dataset.open(records[index])
            window = centre_window(records[index].region, _MAX_SAMPLE_SIDE)
            yield f"{records[index].name} ({split})", _draw_window(image, labels.crop(window), window, schema)


def _draw_crops(dataset: Dataset, plan: Plan) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a caption and a picture for each of the first training crops."""
    spec = plan.input
    sampler = Sampler(dataset, plan.data, plan.augment, spec, plan.train.seed)
    for counter in range(_CROP_COUNT):
        sample = sampler.sample(counter)
        pixels = sample.image.transpose(1, 2, 0)
        # All crops get the same contrast stretch, so that the colour jitter can be seen.
        # Images that are not 8-bit show 2.7 standard deviations on each side of the mean.
        pixels = pixels * spec.std + spec.mean if spec.dtype == "uint8" else 128 + 48 * pixels
        crop = ArrayRaster((pixels.clip(0, 255) * sample.valid[:, :, None]).round().astype(np.uint8))
        yield f"Crop {counter + 1}", _draw_window(crop, sample.labels, Window.of(crop.size), plan.labels)


def _count_image_sizes(sizes: list[Size]) -> list[tuple[str, int]]:
    """Return a histogram as (label, count) rows. If there are many sizes, they are binned by area in powers of two."""
    is_binned = len(set(sizes)) > _MAX_LISTED_SIZES
    bins: dict[object, list[str]] = {}
    for height, width in sorted(sizes, key=math.prod):
        key = (height * width).bit_length() if is_binned else (height, width)
        bins.setdefault(key, []).append(f"{height}x{width}")
    ranges = ((texts[0], texts[-1], len(texts)) for texts in bins.values())
    return [(first if first == last else f"{first} to {last}", images) for first, last, images in ranges]


def _count_object_sides(sides: np.ndarray) -> list[tuple[str, int]]:
    """Return a histogram as (label, count) rows, binned in powers of two."""
    powers = np.log2(np.maximum(sides, 1)).astype(int)
    rows = [(f"{2**power:,} to {2 * 2**power:,}", int(objects)) for power, objects in enumerate(np.bincount(powers))]
    return rows[min(powers, default=0) :]
