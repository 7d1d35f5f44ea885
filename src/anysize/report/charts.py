"""The positions and numbers of a report's line charts and confusion matrices. The templates draw them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_WIDTH, _HEIGHT = 440, 200
_MAX_POINTS = 300
_MAX_MATRIX_CLASSES = 30
_PERCENT_TICKS = [0.0, 20.0, 40.0, 60.0, 80.0, 100.0]
_LINEAR_TICKS, _LOGIT_TICKS = [0, 0.2, 0.4, 0.6, 0.8, 1], [0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999]
_RATE_NAMES = {"precision": "Precision", "recall": "Recall", "false_alarm_rate": "False-alarm rate"}

_Point = tuple[float, float, str]
"""x, y, and the text that the point shows under the pointer."""


class LineChart(NamedTuple):
    """Positions are in SVG units, with y growing downwards. A tick is a position and its label."""

    title: str
    x_label: str
    lines: dict[str, list[_Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    rings: list[_Point]
    """The points at the threshold in use."""
    width: int = _WIDTH
    height: int = _HEIGHT


def _lay_out(
    title: str,
    x_label: str,
    lines: Mapping[str, Sequence[_Point]],
    x_ticks: Sequence[float],
    y_ticks: Sequence[float],
    rings: Sequence[_Point] = (),
    stretch: Callable[[float], float] = float,
) -> LineChart:
    """The x axis is linear in `stretch` of the values."""

    def place_x(value: float) -> float:
        first, last = stretch(x_ticks[0]), stretch(x_ticks[-1])
        return round(_WIDTH * (stretch(value) - first) / (last - first), 1)

    def place_y(value: float) -> float:
        return round(_HEIGHT * (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0]), 1)

    def place(points: Sequence[_Point]) -> list[_Point]:
        return [(place_x(x), place_y(y), text) for x, y, text in points]

    return LineChart(
        title,
        x_label,
        {name: place(points) for name, points in lines.items() if points},
        [(place_x(tick), f"{tick:g}") for tick in x_ticks],
        [(place_y(tick), f"{tick:g}") for tick in y_ticks],
        place(rings),
    )


def chart_steps(title: str, steps: Sequence[int], values: Sequence[float]) -> LineChart:
    """Chart a series of a run. A long one is shortened by averaging consecutive points."""
    groups = np.array_split(np.arange(len(steps)), min(len(steps), _MAX_POINTS))
    x, y = ([float(np.take(series, group).mean()) for group in groups] for series in (steps, values))
    points = [(step, value, f"Step {step:,.0f}: {value:.4g}") for step, value in zip(x, y, strict=True)]
    return _lay_out(title, "Step", {title: points}, _choose_ticks(0, max(x), 1), _choose_ticks(min(y), max(y), 1e-3))


def _choose_ticks(low: float, high: float, min_step: float) -> list[float]:
    """Return about five round numbers that span `low` to `high`."""
    rough_step = max((high - low) / 5, min_step)
    unit = 10 ** math.floor(math.log10(rough_step))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough_step)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def chart_thresholds(
    curves: Mapping[str, Any], metrics: Mapping[str, Any], threshold: float | None, noun: str
) -> list[LineChart]:
    """Chart `Scores.curves`: precision against recall, then each level's rates against the threshold.

    `metrics` is the JSON of the scores. It gives the rings, since the threshold in use need not be on the curves.
    """
    levels = {"objects": f"{noun.capitalize()}s", "pixels": "Pixels"}
    if metrics.get("image_level", {}).get("negatives"):
        levels["images"] = "Images"
    in_use = {"objects": metrics.get("object_level", {}), "images": metrics.get("image_level", {})}
    charts, trade_offs, trade_off_rings = [], {}, []
    # A region's score is that of its likeliest pixel, so most of the differences lie just below 1.
    is_logit = "pixels" in curves or not 0.05 <= (threshold or 0.5) <= 0.95
    x_label, x_ticks = ("Threshold, stretched near 0 and 1", _LOGIT_TICKS) if is_logit else ("Threshold", _LINEAR_TICKS)
    for level, name in levels.items():
        if level not in curves:
            continue
        keys = [key for key in _RATE_NAMES if key in curves[level]]
        rows = [
            (value, {key: curves[level][key][index] for key in keys})
            for index, value in enumerate(curves["thresholds"])
        ]
        chosen = [(threshold, {key: in_use[level][key] for key in keys})] if level in in_use and threshold else []
        trade_offs[name] = _list_points(rows, "recall", "precision")
        trade_off_rings += _list_points(chosen, "recall", "precision")
        lines = {_RATE_NAMES[key]: _list_points(rows, None, key) for key in keys}
        rings = [point for key in keys for point in _list_points(chosen, None, key)]
        charts.append(
            _lay_out(
                f"{name} by threshold", x_label, lines, x_ticks, _PERCENT_TICKS, rings, _logit if is_logit else float
            )
        )
    if any(trade_offs.values()):
        ticks = _PERCENT_TICKS
        charts.insert(0, _lay_out("Precision against recall", "Recall", trade_offs, ticks, ticks, trade_off_rings))
    return [chart for chart in charts if chart.lines]


def _logit(probability: float) -> float:
    probability = min(max(probability, _LOGIT_TICKS[0]), _LOGIT_TICKS[-1])
    return math.log(probability / (1 - probability))


def _list_points(rows: Sequence[tuple[float, Mapping[str, Any]]], x_key: str | None, y_key: str) -> list[_Point]:
    """Each row is a threshold and its rates. Without `x_key`, x is the threshold. Undefined points are left out."""
    points = []
    for threshold, rates in rows:
        x, y = rates[x_key] if x_key else threshold, rates[y_key]
        if x is not None and y is not None:
            known = (f"{_RATE_NAMES[key].lower()} {rate:.1f}" for key, rate in rates.items() if rate is not None)
            points.append((x, y, f"Threshold {threshold:g}: {', '.join(known)}"))
    return points


def shorten_confusion(matrix: np.ndarray, names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the names of the classes that occur, and their matrix. Of too many, those with the best IoU are pooled.

    IoU gives a rare class the same weight as a common one, which a count of errors would not.
    """
    unions = matrix.sum(axis=0) + matrix.sum(axis=1) - np.diag(matrix)
    present = np.flatnonzero(unions)
    is_pooled = len(present) > _MAX_MATRIX_CLASSES
    by_iou = present[np.argsort(np.diag(matrix)[present] / unions[present], kind="stable")]
    shown = np.sort(by_iou[: _MAX_MATRIX_CLASSES - is_pooled])
    groups = np.full(len(matrix), len(shown))
    groups[shown] = np.arange(len(shown))
    rows, columns = np.nonzero(matrix)
    short = np.zeros((len(shown) + is_pooled,) * 2, np.int64)
    np.add.at(short, (groups[rows], groups[columns]), matrix[rows, columns])
    short_names = [names[index] for index in shown]
    return [*short_names, f"{len(present) - len(shown):,} others"] if is_pooled else short_names, short
