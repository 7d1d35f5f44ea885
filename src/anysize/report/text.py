"""Datasets, plans and scores as plain text for a terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from anysize.data.dataset import Dataset
from anysize.findings import Finding, sort_findings
from anysize.metrics.base import Scores
from anysize.plan.plan import SUMMARY_KEYS, Plan, list_main_settings
from anysize.report.summary import describe_dataset
from anysize.training.state import RunState

if TYPE_CHECKING:  # Importing it loads the training libraries, which evaluation and prediction do not need.
    from anysize.training.validation import RunScores

_MAX_LISTED_FILES = 5
_MAX_LISTED_CLASSES = 40


def format_table(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> str:
    """Return indented lines with aligned columns. With `numbers`, all columns but the first are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    align = str.rjust if numbers else str.ljust
    lines = ("  ".join(["", row[0].ljust(widths[0]), *map(align, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def format_findings(findings: Sequence[Finding]) -> list[str]:
    """Return a line for each finding, the weightiest first, followed by a line with the first few of its files."""
    lines = []
    for finding in sort_findings(findings):
        lines.append(f"{finding.level.capitalize()}: {finding.message}")
        if finding.files:
            hidden = len(finding.files) - _MAX_LISTED_FILES
            more = f", and {hidden} more" if hidden > 0 else ""
            lines.append(f"  {', '.join(finding.files[:_MAX_LISTED_FILES])}{more}")
    return lines


def _format_classes(dataset: Dataset, plan: Plan) -> str:
    by_split = dataset.survey.class_pixels
    rows = [["Class", "Value", *(f"Of {split} {plan.get_task().unit}" for split in by_split)]]
    for index, entry in enumerate(plan.labels.classes[:_MAX_LISTED_CLASSES]):
        percentages = (f"{100 * counts[index] / max(counts.sum(), 1):.3g}%" for counts in by_split.values())
        rows.append([entry.name, str(entry.value), *percentages])
    hidden = len(plan.labels.classes) - _MAX_LISTED_CLASSES
    more = f"\n  and {hidden} more; --json lists them all" if hidden > 0 else ""
    return format_table(rows, numbers=True) + more


def format_check(dataset: Dataset, plan: Plan) -> str:
    """Return what `check` prints: how the data was read, the findings, and the main settings with their reasons."""
    findings = [finding for finding in sort_findings(dataset.findings, plan.notes) if finding.topic is None]
    settings = [row for row in list_main_settings(plan) if row[0] in SUMMARY_KEYS]
    return join_paragraphs(
        f"Data: {dataset.root}\n{format_table(describe_dataset(dataset, plan))}",
        _format_classes(dataset, plan),
        "\n".join(format_findings(findings)),
        f"Plan (change any key with --set KEY=VALUE):\n{format_table(settings)}\n"
        "To see the other settings and their reasons, run `anysize check` with --report check.html or with --json.",
    )


def explain_scores(scores: "RunScores", score_name: str, state: RunState) -> list[str]:
    """Return a line on the validation score and one on the test score, which say how far each can be trusted."""
    chosen = "the weights and the threshold" if scores.validation.calibration() else "the weights"
    validation = f"Validation {score_name} {scores.validation.primary_metric:.2f}. "
    validation += f"This split was used to choose {chosen}, so its score may be too high."
    if state.validation_part is not None:
        validation += " To keep to --minutes, only a part of it was scored."
    if scores.test is None:
        return [f"{validation} There is no test score; for an independent one, evaluate on other labelled images."]
    test = f"Test {score_name} {scores.test.primary_metric:.2f}. "
    test += "This score is independent: the test split was scored once, at the end, and had no effect on the model."
    if scores.test_is_partial:
        test += " To keep to --minutes, only a part of it was scored; `anysize evaluate` with --split test scores all."
    return [validation, test]


def format_run(scores: "RunScores", score_name: str, state: RunState, findings: Sequence[Finding]) -> str:
    """Return what `train` prints at the end: the tables of scores, the findings, and the primary metric."""
    return join_paragraphs(
        f"Validation split:\n{format_scores(scores.validation)}",
        "" if scores.test is None else f"Test split:\n{format_scores(scores.test)}",
        "\n".join(format_findings(findings)),
        "\n".join(explain_scores(scores, score_name, state)),
    )


def format_scores(scores: Scores, *, in_full: bool = False) -> str:
    """Return the table of classes and the summary. `in_full` adds the tables of objects and images."""
    classes, *others = (format_table(table, numbers=True) for table in scores.tables().values())
    rows = scores.summary_rows()
    lines = format_table([row[:2] for row in rows], numbers=True).splitlines()
    summary = "\n".join(f"{line}  {row[2]}".rstrip() for line, row in zip(lines, rows, strict=True))
    return join_paragraphs(classes, summary, *(others if in_full else ()), "\n".join(scores.remarks()))
