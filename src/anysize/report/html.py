"""The HTML reports. This module computes their numbers and pictures, and the templates contain their text.

Each report is a self-contained file. The templates escape every value, so users' text stays text.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from anysize.findings import Finding, LeftOut
from anysize.metrics.base import Scores
from anysize.plan.plan import Plan
from anysize.report.page import require_html_name as require_html_name
from anysize.report.page import write_page
from anysize.report.text import explain_scores
from anysize.training.state import RunState

if TYPE_CHECKING:  # Importing it loads the training libraries, which evaluation and prediction do not need.
    from anysize.training.validation import RunScores

_CHART_WIDTH, _CHART_HEIGHT = 440, 200
_MAX_CHART_POINTS = 300
_MAX_MATRIX_CLASSES = 30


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
    write_page(
        path, "report.html", title, findings, plan, normalise=_normalise_confusion, explanations=explanations, **values
    )


def write_evaluation_report(
    path: Path,
    title: str,
    plan: Plan,
    scores: Scores,
    findings: Sequence[Finding],
    left_out: Sequence[LeftOut],
    failure: str | None,
) -> None:
    write_page(
        path,
        "report.html",
        title,
        findings,
        plan,
        normalise=_normalise_confusion,
        scores=scores,
        failure=failure,
        left_out=left_out,
    )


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
