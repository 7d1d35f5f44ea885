"""The metrics that all tasks share, as rows of text and sentences. They are read from the JSON of `Scores`."""

from collections.abc import Iterator
from typing import Any

from anysize.findings import count
from anysize.metrics.thresholds import ThresholdChoice

_OBJECT_HEADINGS = {
    "labelled": "Labelled",
    "missed": "Missed",
    "predicted": "Predicted",
    "false_alarms": "False",
    "recall": "Recall",
    "precision": "Precision",
    "count_error": "Count error",
    "area_error": "Area error, %",
    "boundary_f1": "Boundary F1",
}


def format_metric(key: str, value: Any) -> str:
    if key == "value" or isinstance(value, str):
        return str(value)
    if value is None:
        return "-"
    if key.endswith(("threshold", "min_area")):
        return f"{value:g}"
    return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


def _list_groups(metrics: dict[str, Any], level: str, is_present: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield one level's metrics for all objects, then by size and by class where there are several."""

    def occurs(group: dict[str, Any]) -> bool:
        return bool(group[is_present] or group.get("false_alarms"))

    yield "all", metrics[level]
    sizes = [(f"{name} ones", group) for name, group in metrics[level].get("by_size", {}).items() if occurs(group)]
    classes = [(name, entry[level]) for name, entry in metrics["per_class"].items() if occurs(entry[level])]
    for groups in (sizes, classes):
        if len(groups) > 1:
            yield from groups


def _tabulate(first: str, headings: dict[str, str], groups: Iterator[tuple[str, dict[str, Any]]]) -> list[list[str]]:
    rows = [[name, *(format_metric(key, group.get(key)) for key in headings)] for name, group in groups]
    return [[first, *headings.values()], *rows]


def tabulate_objects(metrics: dict[str, Any], noun: str) -> list[list[str]]:
    headings = {key: heading for key, heading in _OBJECT_HEADINGS.items() if key in metrics["object_level"]}
    if noun == "region":
        # Regions merge and split, so a size's predicted and labelled areas are not those of the same things.
        sizes = {name: group | {"area_error": None} for name, group in metrics["object_level"]["by_size"].items()}
        metrics = metrics | {"object_level": metrics["object_level"] | {"by_size": sizes}}
    return _tabulate(f"{noun.capitalize()}s", headings, _list_groups(metrics, "object_level", "labelled"))


def tabulate_images(metrics: dict[str, Any], noun: str) -> list[list[str]]:
    headings = {"positives": f"With {noun}s", "found": "Flagged", "recall": "Recall"}
    headings |= {"negatives": f"Without {noun}s", "false_alarms": "Flagged", "false_alarm_rate": "False-alarm rate"}
    return _tabulate("Images", headings, _list_groups(metrics, "image_level", "positives"))


def describe_choice(choice: ThresholdChoice, metrics: dict[str, Any], noun: str) -> list[str]:
    """Say that the threshold was chosen on the scored images, and what to expect on others."""
    if choice.earlier_images:
        some = "these" if choice.earlier_images == metrics["images"] else f"{choice.earlier_images:,} of these"
        text = f"The model's threshold was chosen on {some} images, so the scores may be better than on new ones."
        return [text]
    text = "The threshold was chosen on these same images, so the scores may be better than on new ones."
    if fitted := choice.cross_fitted:
        text += (
            f" With a cross-validated threshold, {fitted['found']:,} of "
            f"{count(fitted['positives'], 'image')} with {noun}s are flagged, and {fitted['false_alarms']:,} of "
            f"{fitted['negatives']:,} without."
        )
    remarks = [text]
    if choice.target_recall is not None:
        level = "image_level" if metrics["image_level"]["negatives"] else "object_level"
        if level == "object_level":
            remarks.append(f"Every image has {noun}s, so the target recall applies to the {noun}s too.")
        if (recall := metrics[level]["recall"] or 0) < 100 * choice.target_recall - 1e-6:
            remedy = " A lower --min-area may help." if metrics.get("min_area") else ""
            remarks.append(
                f"No threshold reaches the target recall of {choice.target_recall:g}: the highest is "
                f"{recall / 100:.3g}.{remedy}"
            )
    return remarks
