"""A comparison of models as tables, as sentences and as JSON."""

from typing import Any

from anysize.findings import count
from anysize.metrics.comparison import ModelPair, ScoreComparison
from anysize.metrics.intervals import Difference, Interval
from anysize.metrics.tables import format_metric
from anysize.report.text import format_table, join_paragraphs

_MAX_PRINTED_IMAGES = 5
_MAX_PRINTED_CLASSES = 40


def find_winner(comparison: ScoreComparison, pair: ModelPair) -> int | None:
    """Return the model of a pair whose primary metric is higher by more than chance, if there is one."""
    difference = pair.differences.get(comparison.metric)
    if difference is None or not difference.is_significant:
        return None
    return pair.first if difference.value > 0 else pair.second


def find_best(comparison: ScoreComparison) -> str | None:
    """Return the name of the model that is better than each of the others."""
    winners, models = [find_winner(comparison, pair) for pair in comparison.pairs], comparison.models
    return next((model.name for index, model in enumerate(models) if winners.count(index) == len(models) - 1), None)


def _format_interval(interval: Interval | None) -> str:
    return f" ({interval.low:.2f} to {interval.high:.2f})" if interval else ""


def _format_difference(difference: Difference | None) -> str:
    if difference is None:
        return "-"
    return (
        f"{difference.value:+.2f}{_format_interval(difference.interval)}{' *' if difference.is_significant else '  '}"
    )


def get_metric_label(comparison: ScoreComparison, key: str | None = None) -> str:
    return comparison.models[0].scores.headline_labels()[key or comparison.metric]


def state_verdicts(comparison: ScoreComparison) -> list[str]:
    """Return a sentence for each pair of models, after one on the best of three or more."""
    label, lines = get_metric_label(comparison), []
    if len(comparison.models) > 2:
        best = find_best(comparison)
        lines.append(f"{best} is better than each of the others." if best else "No model is clearly the best.")
    for pair in comparison.pairs:
        first, second = comparison.models[pair.first].name, comparison.models[pair.second].name
        if (difference := pair.differences.get(comparison.metric)) is None:
            lines.append(f"{first} and {second} have no {label} to compare, since nothing is labelled in the images.")
            continue
        value, interval, p_value = difference
        if value < 0:
            first, second, value, interval = second, first, -value, interval and Interval(-interval.high, -interval.low)
        details = [] if interval is None else [f"95% interval {interval.low:.2f} to {interval.high:.2f}"]
        if p_value is not None:
            details.append("p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}")
        gap = f"{label} is {value:.2f} higher" + (f" ({', '.join(details)})" if details else "")
        if not value and not any(image.scores[pair.first] != image.scores[pair.second] for image in comparison.images):
            lines.append(f"{first} and {second} have the same {label} on every image.")
        elif p_value is None:
            lines.append(f"There are too few images to tell whether {first} is better than {second}. Its {gap}.")
        elif difference.is_significant:
            lines.append(f"{first} is better than {second}: its {gap}, which is more than noise.")
        else:
            lines.append(f"{first} is not clearly better than {second}: its {gap}, which may be noise.")
    return lines


def list_remarks(comparison: ScoreComparison) -> list[str]:
    pairs = len(comparison.pairs)
    several = f" They allow for the {pairs} pairs of models." if pairs > 1 else ""
    return [
        comparison.resampling.describe(),
        f"The tests are paired, and * marks a difference that is more than noise.{several} They compare these "
        "trained models: training again with another seed gives somewhat different scores.",
    ]


def tabulate_scores(comparison: ScoreComparison) -> list[list[str]]:
    """Return a column for each model and, if there are two, one for their difference."""
    pairs = comparison.pairs if len(comparison.pairs) == 1 else []
    rows = [["Score", *(model.name for model in comparison.models), *("Difference  " for _ in pairs)]]
    has_negatives = any(scores["image_level.false_alarm_rate"] is not None for scores in comparison.scores)
    for key in comparison.scores[0]:
        if has_negatives or not key.startswith("image_level."):
            cells = [
                format_metric(key, scores[key]) + _format_interval(intervals.get(key))
                for scores, intervals in zip(comparison.scores, comparison.intervals, strict=True)
            ]
            differences = [_format_difference(pair.differences.get(key)) for pair in pairs]
            rows.append([get_metric_label(comparison, key), *cells, *differences])
    return rows


def tabulate_classes(comparison: ScoreComparison) -> list[list[str]]:
    """Return the primary metric by class, those that differ most first. Of several pairs, the widest is shown."""
    names, is_one_pair = [model.name for model in comparison.models], len(comparison.pairs) == 1
    rows = []
    for name, scores in comparison.class_scores.items():
        found = [pair.by_class[name] for pair in comparison.pairs if name in pair.by_class]
        widest = max(found, key=lambda difference: abs(difference.value), default=None)
        if widest and widest.value < 0 and not is_one_pair:
            interval = widest.interval and Interval(-widest.interval.high, -widest.interval.low)
            widest = Difference(-widest.value, interval, widest.p_value)
        cells = [format_metric(comparison.metric, score) for score in scores]
        rows.append((abs(widest.value) if widest else -1, [name, *cells, _format_difference(widest)]))
    headings = ["Class", *names, "Difference  " if is_one_pair else "Best minus worst  "]
    return [headings, *(row for _, row in sorted(rows, key=lambda item: -item[0]))]


def format_comparison(comparison: ScoreComparison) -> str:
    label, names = get_metric_label(comparison), [model.name for model in comparison.models]
    differing = [image for image in comparison.images if image.differs]
    images = [["Image", *names]]
    for image in differing[:_MAX_PRINTED_IMAGES]:
        cells = zip(image.scores, image.errors, strict=True)
        images.append(
            [image.name, *(f"{format_metric(comparison.metric, score)} ({errors:,})" for score, errors in cells)]
        )
    heading = (
        f"The models differ on {len(differing):,} of {count(len(comparison.images), 'image')}. "
        f"These differ most ({label}, and the number of misses and false alarms):"
    )
    classes = format_table(tabulate_classes(comparison)[: _MAX_PRINTED_CLASSES + 1], numbers=True)
    return join_paragraphs(
        format_table(tabulate_scores(comparison), numbers=True),
        f"{label} by class:\n{classes}" if len(comparison.classes) > 1 else "",
        f"{heading}\n{format_table(images, numbers=True)}" if differing else "",
        "\n".join(list_remarks(comparison)),
        "\n".join(state_verdicts(comparison)),
    )


def _difference_as_json(difference: Difference | None) -> dict[str, Any]:
    value, interval, p_value = difference or (None, None, None)
    is_significant = difference is not None and difference.is_significant
    return {
        "difference": value,
        "interval": interval and list(interval),
        "p_value": p_value,
        "significant": is_significant,
    }


def comparison_as_json(comparison: ScoreComparison) -> dict[str, Any]:
    names = [model.name for model in comparison.models]
    models = [
        {"name": name, **scores, "intervals": {key: interval and list(interval) for key, interval in intervals.items()}}
        for name, scores, intervals in zip(names, comparison.scores, comparison.intervals, strict=True)
    ]
    pairs = [
        {
            "models": [names[pair.first], names[pair.second]],
            "better": None if (winner := find_winner(comparison, pair)) is None else names[winner],
            **_difference_as_json(pair.differences.get(comparison.metric)),
            "metrics": {key: _difference_as_json(difference) for key, difference in pair.differences.items()},
            "per_class": {name: _difference_as_json(difference) for name, difference in pair.by_class.items()},
        }
        for pair in comparison.pairs
    ]
    per_image = {
        image.name: {"scores": image.scores, "missed": image.missed, "false_alarms": image.false_alarms}
        for image in comparison.images
    }
    return {
        "metric": comparison.metric,
        "best": find_best(comparison),
        "verdicts": state_verdicts(comparison),
        "images": comparison.resampling.images,
        "sources": comparison.resampling.sources,
        "models": models,
        "pairs": pairs,
        "per_class": comparison.class_scores,
        "per_image": per_image,
        "remarks": list_remarks(comparison),
    }
