"""The report of a run or of an evaluation. This module gathers its parts, and `report.html` contains its text."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anysize.findings import Finding, LeftOut
from anysize.metrics.base import Scores
from anysize.plan.plan import Plan
from anysize.report.cards import list_images, list_suspects
from anysize.report.charts import chart_steps, chart_thresholds, shorten_confusion
from anysize.report.page import write_page
from anysize.report.text import explain_scores
from anysize.training.state import RunState

if TYPE_CHECKING:  # Importing these loads the training libraries, which evaluation and prediction do not need.
    from anysize.report.cross_validation import CrossValidation
    from anysize.training.validation import RunScores


def write_run_report(
    path: Path,
    title: str,
    plan: Plan,
    scores: "RunScores",
    findings: Sequence[Finding],
    state: RunState,
    failure: str | None,
    cross_validation: "CrossValidation | None" = None,
) -> None:
    """The details are those of the validation split or, after cross-validation, those of all folds' images."""
    score_name = plan.get_task().score_name
    validations = sorted([*state.earlier_validations, *state.validations], key=lambda point: point.step)
    progress = [
        chart_steps(name, [point.step for point in points], [point.value for point in points])
        for name, points in (("Training loss", state.losses), (f"Validation {score_name}", validations))
        if points
    ]
    _write_report(
        path,
        title,
        plan,
        cross_validation.scores if cross_validation else scores.validation,
        findings,
        failure=failure,
        state=state,
        run=scores,
        cross_validation=cross_validation,
        progress=progress,
        explanations=explain_scores(scores, score_name, state),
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
    _write_report(path, title, plan, scores, findings, failure=failure, left_out=left_out)


def _write_report(
    path: Path, title: str, plan: Plan, scores: Scores, findings: Sequence[Finding], **values: Any
) -> None:
    matrix, names = scores.confusion(), [*plan.labels.names, "nothing"]
    write_page(
        path,
        "report.html",
        title,
        findings,
        plan,
        scores=scores,
        curves=chart_thresholds(scores.curves(), scores.as_json(), scores.threshold, scores.noun),
        confusion=None if matrix is None else shorten_confusion(matrix, names),
        images=list_images(scores, plan.labels, plan.get_task().score_name),
        suspects=list_suspects(scores),
        **values,
    )
