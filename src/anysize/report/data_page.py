"""The page of `check --report`: the data as it was understood, and as the network will see it."""

from collections import Counter
from pathlib import Path

import numpy as np

from anysize.data.dataset import Dataset, Record
from anysize.data.object_sizes import middle, object_sides
from anysize.data.sampling import Sampler
from anysize.geometry import Size, Transform, Window
from anysize.plan.plan import Plan
from anysize.report.html import write_page
from anysize.report.text import dataset_facts
from anysize.structures.raster import ArrayRaster
from anysize.tasks.picture import fitted, picture

_SAMPLES = {"train": 6, "val": 3}
_CROPS = 12
_SHOWN_SIDE = 640
_READ_SIDE = 6144
"""Of a larger image, only the middle is shown."""
_SIZE_ROWS = 8


def _labelled(dataset: Dataset, plan: Plan, record: Record) -> np.ndarray:
    task, (image, labels) = plan.bound_task(), dataset.open(record)
    window = middle(record.region, _READ_SIDE)
    size = fitted(window.size, _SHOWN_SIDE)
    annotations = labels.crop(window).warp(Transform.identity(window.size).resize(size))
    return task.draw(picture(image, window, size), task.select(annotations), plan.labels)


def _samples(dataset: Dataset, plan: Plan) -> list[tuple[str, np.ndarray]]:
    shown = []
    for split, most in _SAMPLES.items():
        records = dataset.splits[split]
        for index in np.linspace(0, len(records) - 1, min(most, len(records))).astype(int):
            shown.append((f"{records[index].name} ({split})", _labelled(dataset, plan, records[index])))
    return shown


def _crops(dataset: Dataset, plan: Plan) -> list[tuple[str, np.ndarray]]:
    task, spec = plan.bound_task(), plan.input
    sampler = Sampler(dataset, plan.data, plan.augment, spec, plan.train.seed)
    shown = []
    for counter in range(_CROPS):
        sample = sampler.sample(counter)
        pixels = sample.image.transpose(1, 2, 0)
        # One stretch for all crops, so that the jitter shows.
        pixels = pixels * spec.std + spec.mean if spec.dtype == "uint8" else 128 + 48 * pixels
        seen = ArrayRaster((pixels.clip(0, 255) * sample.valid[:, :, None]).round().astype(np.uint8))
        size = fitted(seen.size, _SHOWN_SIDE)
        annotations = sample.labels.warp(Transform.identity(seen.size).resize(size))
        shown.append(
            (
                f"Crop {counter + 1}",
                task.draw(picture(seen, Window.of(seen.size), size), task.select(annotations), plan.labels),
            )
        )
    return shown


def _size_rows(sizes: list[Size]) -> list[tuple[str, int]]:
    """Each size with its count; many sizes are grouped by area, to a factor of two."""
    groups: dict[object, list[Size]] = {}
    few = len(Counter(sizes)) <= _SIZE_ROWS
    for size in sorted(sizes, key=lambda size: size[0] * size[1]):
        groups.setdefault(size if few else (size[0] * size[1]).bit_length(), []).append(size)
    ends = (dict.fromkeys((group[0], group[-1])) for group in groups.values())
    labels = (" to ".join(f"{height}x{width}" for height, width in pair) for pair in ends)
    return list(zip(labels, map(len, groups.values()), strict=True))


def _side_rows(sides: np.ndarray) -> list[tuple[str, int]]:
    """Counts of objects by their side, to a factor of two."""
    powers = np.log2(np.maximum(sides, 1)).astype(int)
    counts = np.bincount(powers).tolist()
    return [
        (f"{1 << power:,} to {2 << power:,}", counts[power]) for power in range(min(powers, default=0), len(counts))
    ]


def write_data_report(path: Path, dataset: Dataset, plan: Plan) -> None:
    sizes = {record.name: record.size for records in dataset.splits.values() for record in records}
    sides, measured = object_sides(dataset)
    write_page(
        path,
        "check.html",
        plan,
        dataset.findings,
        title=dataset.root.resolve().name,
        account="The data as anysize reads it.",
        facts=dataset_facts(dataset, plan),
        samples=_samples(dataset, plan),
        classes=plan.labels.classes,
        unit=plan.bound_task().unit,
        counts={split: counts.tolist() for split, counts in dataset.survey.class_pixels.items()},
        widths=[f"{width:.0f} pixels" if np.isfinite(width) else "-" for width in dataset.survey.class_widths],
        sizes=_size_rows(list(sizes.values())),
        sides=_side_rows(sides),
        measured=measured,
        crops=_crops(dataset, plan),
    )
