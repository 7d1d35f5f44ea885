"""The HTML reports. This module computes their numbers and pictures, and the templates contain their text.

Each report is a self-contained file. The templates escape every value, so users' text stays text.
"""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from anysize.data.dataset import Dataset
from anysize.data.sampling import Sampler
from anysize.data.statistics import centre_window, measure_object_sizes
from anysize.drawing.overlays import draw_labels
from anysize.drawing.pictures import EXAMPLE_SIDE, render_image, shrink_to_fit
from anysize.errors import InputError
from anysize.findings import Finding, LeftOut, count, sort_findings
from anysize.geometry import Size, Transform, Window
from anysize.io.atomic import write_text
from anysize.metrics.base import Scores
from anysize.plan.plan import Plan, list_main_settings
from anysize.progress import clock
from anysize.report.summary import describe_dataset
from anysize.report.text import explain_scores
from anysize.structures import Labels, Schema
from anysize.structures.raster import ArrayRaster, Raster
from anysize.training.state import RunState

if TYPE_CHECKING:  # Importing it loads the training libraries, which evaluation and prediction do not need.
    from anysize.training.validation import RunScores

_CHART_WIDTH, _CHART_HEIGHT = 440, 200
_MAX_CHART_POINTS = 300
_MAX_MATRIX_CLASSES = 30
_SAMPLES_PER_SPLIT = {"train": 6, "val": 3}
_MAX_SAMPLE_SIDE = 6144
"""Only the middle of a larger image is shown."""
_CROP_COUNT = 12
_MAX_LISTED_SIZES = 8


def require_html_name(path: Path) -> None:
    """Refuse other file names, so that a typing mistake cannot replace one of the user's files with a report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError("is not the name of an HTML file", "Give --report FILE.html.", path)


def write_run_report(
    path: Path,
    title: str,
    plan: Plan,
    scores: "RunScores",
    findings: Sequence[Finding],
    state: RunState,
    failure: str | None,
) -> None:
    score_name = plan.get_task().score_name
    validations = sorted([*state.earlier_validations, *state.validations], key=lambda point: point.step)
    charts = {
        name: _lay_out_chart([point.step for point in points], [point.value for point in points])
        for name, points in (("Training loss", state.losses), (f"Validation {score_name}", validations))
        if points
    }
    values = {"scores": scores.validation, "test": scores.test, "failure": failure, "state": state, "charts": charts}
    explanations = explain_scores(scores, score_name, state)
    _write_page(path, "report.html", title, plan, findings, explanations=explanations, **values)


def write_evaluation_report(
    path: Path,
    title: str,
    plan: Plan,
    scores: Scores,
    findings: Sequence[Finding],
    left_out: Sequence[LeftOut],
    failure: str | None,
) -> None:
    _write_page(path, "report.html", title, plan, findings, scores=scores, failure=failure, left_out=left_out)


def write_data_report(path: Path, dataset: Dataset, plan: Plan) -> None:
    """Write the page of `check --report`, which shows the data as it was read and as the network will see it."""
    sizes = {record.name: record.size for records in dataset.splits.values() for record in records}
    sides, measured_images = measure_object_sizes(dataset)
    _write_page(
        path,
        "check.html",
        dataset.root.resolve().name,
        plan,
        [finding for finding in dataset.findings if finding.topic is None],
        facts=describe_dataset(dataset, plan),
        samples=_draw_samples(dataset, plan.labels),
        counts={split: counts.tolist() for split, counts in dataset.survey.class_pixels.items()},
        widths=[width if math.isfinite(width) else None for width in dataset.survey.class_widths],
        image_sizes=_count_image_sizes(list(sizes.values())),
        object_sides=_count_object_sides(sides),
        measured_images=measured_images,
        crops=_draw_crops(dataset, plan),
    )


def _write_page(path: Path, template: str, title: str, plan: Plan, findings: Sequence[Finding], **values: Any) -> None:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("anysize.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters.update(data_url=_to_data_url, with_noun=count, clock=clock, normalise=_normalise_confusion)
    page = templates.get_template(template).render(
        title=title,
        plan=plan,
        task=plan.get_task(),
        colours=[f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue in plan.labels.colours()],
        findings=sort_findings(findings, plan.notes),
        settings=list_main_settings(plan),
        **values,
    )
    write_text(path, page)


def _to_data_url(picture: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


class _LineChart(NamedTuple):
    """Positions are in SVG units, with y growing downwards. A tick is a position and its label."""

    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    width: int = _CHART_WIDTH
    height: int = _CHART_HEIGHT


def _lay_out_chart(steps: Sequence[int], values: Sequence[float]) -> _LineChart:
    """Place a series on a chart. A long series is shortened by averaging consecutive points."""
    groups = np.array_split(np.arange(len(steps)), min(len(steps), _MAX_CHART_POINTS))
    x, y = ([float(np.take(series, group).mean()) for group in groups] for series in (steps, values))
    x_ticks, y_ticks = _choose_ticks(0, max(x), 1), _choose_ticks(min(y), max(y), 1e-3)

    def place_x(value: float) -> float:
        return round(_CHART_WIDTH * value / x_ticks[-1], 1)

    def place_y(value: float) -> float:
        return round(_CHART_HEIGHT * (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0]), 1)

    return _LineChart(
        points=list(zip(map(place_x, x), map(place_y, y), strict=True)),
        x_ticks=[(place_x(tick), f"{tick:g}") for tick in x_ticks],
        y_ticks=[(place_y(tick), f"{tick:g}") for tick in y_ticks],
    )


def _choose_ticks(low: float, high: float, min_step: float) -> list[float]:
    """Return about five round numbers that span `low` to `high`."""
    rough_step = max((high - low) / 5, min_step)
    unit = 10 ** math.floor(math.log10(rough_step))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough_step)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _normalise_confusion(matrix: np.ndarray, names: list[str]) -> tuple[list[str], list[list[float]]]:
    """Return the names of the classes with the most errors, and their confusion matrix in per cent of each row."""
    errors = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * np.diag(matrix)
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MAX_MATRIX_CLASSES])
    percentages = 100 * matrix[np.ix_(shown, shown)] / np.maximum(matrix.sum(axis=1), 1)[shown, None]
    return [names[index] for index in shown], percentages.tolist()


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
