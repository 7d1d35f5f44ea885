"""Data, plans and scores as plain text for a terminal."""

from collections.abc import Sequence

from anysize.data.dataset import Dataset
from anysize.findings import Finding
from anysize.geometry import describe
from anysize.plan.describe import main_settings
from anysize.plan.plan import Plan
from anysize.tasks.base import Scores
from anysize.training.state import RunState
from anysize.training.validation import RunScores

_MOST_FILES = 5
_MOST_CLASSES = 40


def columns(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> list[str]:
    """Indented lines with aligned cells; with `numbers`, all cells but the first are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = [str.rjust if numbers and index else str.ljust for index in range(len(widths))]
    return [f"  {'  '.join(map(lambda f, cell, width: f(cell, width), pad, row, widths))}".rstrip() for row in rows]


def finding_lines(findings: Sequence[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        lines.append(f"{finding.level.capitalize()}: {finding.message}")
        if finding.files:
            more = len(finding.files) - _MOST_FILES
            lines.append(f"  {', '.join(finding.files[:_MOST_FILES])}{f', and {more} more' if more > 0 else ''}")
    return lines


def dataset_facts(dataset: Dataset, plan: Plan) -> list[list[str]]:
    sizes = [record.size for records in dataset.splits.values() for record in records]
    least, most = ((pick(size[0] for size in sizes), pick(size[1] for size in sizes)) for pick in (min, max))
    span = f"{least[0]}x{least[1]} to " if least != most else ""
    spec = dataset.survey.input
    facts = [
        ["Task", dataset.task],
        ["Layout", dataset.layout],
        ["Splits", ", ".join(f"{name} {count}" for name, count in dataset.found.items())],
        ["Images", f"{span}{describe(most)}, {spec.channels} band{'s' * (spec.channels > 1)} of {spec.dtype}"],
    ]
    if dataset.objects:
        facts.append(["Objects", f"{dataset.objects:,}"])
    if plan.labels.keypoints:
        facts.append(["Keypoints", ", ".join(plan.labels.keypoints.names)])
    if plan.labels.ignore:
        facts.append(["Ignored", ", ".join(map(str, plan.labels.ignore))])
    return facts


def _dataset_lines(dataset: Dataset, plan: Plan) -> list[str]:
    pixels = dataset.survey.class_pixels
    classes = [["Class", "Value", *(f"Of {split} {plan.bound_task().unit}" for split in pixels)]]
    for index, entry in enumerate(plan.labels.classes[:_MOST_CLASSES]):
        shares = (f"{100 * counts[index] / max(counts.sum(), 1):.3g}%" for counts in pixels.values())
        classes.append([entry.name, str(entry.value), *shares])
    more = len(plan.labels.classes) - _MOST_CLASSES
    rest = [f"  and {more} more; --json lists them all"] if more > 0 else []
    return [f"Data: {dataset.root}", *columns(dataset_facts(dataset, plan)), "", *columns(classes, numbers=True), *rest]


def check_text(dataset: Dataset, plan: Plan) -> str:
    """What was understood of the data, and the plan with its reasons."""
    findings = finding_lines([*dataset.findings, *(Finding("note", note) for note in plan.notes)])
    settings = ["Plan (change any key with --set KEY=VALUE):", *columns(main_settings(plan))]
    return "\n\n".join("\n".join(lines) for lines in (_dataset_lines(dataset, plan), findings, settings) if lines)


def score_lines(scores: RunScores, score_name: str, state: RunState) -> list[str]:
    """A sentence each on the validation and the test score, which says what each can be trusted for."""
    validation = f"Validation {score_name} {scores.validation.headline:.2f}. This split chose the weights"
    validation += " and the threshold" if scores.validation.calibration() else ""
    validation += ", so its score may be too high."
    if state.validation_part is not None:
        validation += " To keep to --minutes, only a part of it was scored."
    if scores.test is None:
        return [f"{validation} There is no test score; for an independent one, evaluate on other labelled images."]
    test = (
        f"Test {score_name} {scores.test.headline:.2f}. This score is independent: the test split was scored once, "
        "at the end, and chose nothing."
    )
    if scores.test_is_partial:
        test += " To keep to --minutes, only a part of it was scored; `anysize evaluate` with --split test scores all."
    return [validation, test]


def run_text(scores: RunScores, score_name: str, state: RunState, findings: Sequence[Finding]) -> str:
    """The tables at the end of training, then `findings` about them, then the scores that matter."""
    blocks = [f"Validation split:\n{scores_text(scores.validation)}"]
    if scores.test is not None:
        blocks.append(f"Test split:\n{scores_text(scores.test)}")
    blocks += ["\n".join(lines) for lines in (finding_lines(findings), score_lines(scores, score_name, state)) if lines]
    return "\n\n".join(blocks)


def scores_text(scores: Scores) -> str:
    return "\n".join([*columns(scores.table(), numbers=True), "", *columns(scores.summary(), numbers=True)])
