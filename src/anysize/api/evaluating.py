"""`anysize evaluate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anysize.api.json_view import JsonView
from anysize.api.sharing import Reading, hire_assistants
from anysize.api.sources import PathLike, as_path
from anysize.cluster.group import Group
from anysize.data.dataset import Finding
from anysize.data.settings import DataSettings
from anysize.inference.evaluation import score_records
from anysize.inference.predictor import Predictor
from anysize.plan.keys import Overrides, nested, validated
from anysize.progress import say
from anysize.report.html import require_html_name
from anysize.report.page import write_report
from anysize.report.text import finding_lines, scores_text
from anysize.tasks.base import Scores


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(JsonView):
    """Scores from 0 to 100, such as `evaluation.miou` or `evaluation["per_class"]`. Print it for the table."""

    split: str
    scores: Scores
    findings: list[Finding]

    def as_json(self) -> dict[str, Any]:
        return {"split": self.split, **self.scores.as_json()}

    def __repr__(self) -> str:
        return f"Split: {self.split}\n\n{scores_text(self.scores)}"


def evaluate_data(
    predictor: Predictor,
    group: Group,
    source: Path,
    data: PathLike,
    split: str | None,
    report: PathLike | None,
    overrides: Overrides,
) -> Evaluation:
    """Score one split of `data` with the model that was loaded from `source`."""
    plan, root = predictor.plan, as_path(data)
    if report is not None:
        require_html_name(as_path(report))
    reading = Reading(_data_at(root, plan.data, nested(overrides).get("data", {})), split, plan.data.path)
    with predictor.limits():
        dataset = reading.open(plan)
    hire_assistants(group, predictor, source, reading)
    for line in finding_lines(dataset.findings):
        say(line)
    ((name, records),) = dataset.splits.items()
    scores = score_records(predictor, dataset, records, group=group)
    if report is not None:
        write_report(as_path(report), f"{source.name} on {root.name}, {name}", plan, scores, dataset.findings)
    return Evaluation(name, scores, dataset.findings)


def _data_at(root: Path, data: DataSettings, given: dict[str, Any]) -> DataSettings:
    """The settings for the data at `root`. What told where the training files lay does not hold for other data."""
    settings = dict(data) | {"path": str(root)}
    if data.path is None or Path(data.path) != root.resolve():
        for key in {"images", "masks", "format", "class_key", "class_file"} - given.keys():
            settings.pop(key, None)
        if "splits" not in given:
            settings["splits"] = {name: paths for name, paths in data.splits.items() if _lies_in(root, paths.images)}
    return validated(DataSettings, settings, "data")


def _lies_in(root: Path, folder: str) -> bool:
    path = (root / as_path(folder)).resolve()
    return path.is_dir() and path.is_relative_to(root.resolve())
