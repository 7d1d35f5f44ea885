"""The report of a run or an evaluation."""

from collections.abc import Sequence
from pathlib import Path

from anysize.findings import Finding, LeftOut, count
from anysize.plan.plan import Plan
from anysize.progress import clock
from anysize.report import charts
from anysize.report.html import write_page
from anysize.report.text import score_lines
from anysize.tasks import task_named
from anysize.tasks.base import Scores
from anysize.training.state import RunState
from anysize.training.validation import RunScores


def write_run_report(
    path: Path,
    title: str,
    plan: Plan,
    scores: RunScores,
    findings: Sequence[Finding],
    state: RunState,
    failure: str | None,
) -> None:
    score_name = task_named(plan.task).score_name
    sentences = [f"{state.step:,} steps in {clock(state.seconds)}."]
    if state.best is not None:
        sentences.append(f"The scores are of the weights that were kept, from step {state.best.step:,}.")
    if state.skipped_steps:
        sentences.append(f"{state.skipped_steps} steps were skipped because their loss was not finite.")
    validations = sorted([*state.earlier_validations, *state.validations], key=lambda point: point.step)
    curves = [
        charts.curve(name, [point.step for point in points], [point.value for point in points])
        for name, points in (("Training loss", state.losses), (f"Validation {score_name}", validations))
        if points
    ]
    _write(
        path,
        plan,
        scores.validation,
        findings,
        title=title,
        account=" ".join([f"{plan.model.name}.", *sentences]),
        failure=failure,
        statements=score_lines(scores, score_name, state),
        heading="Validation split",
        test=scores.test,
        curves=curves,
        left_out=(),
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
    _write(
        path,
        plan,
        scores,
        findings,
        title=title,
        account=f"{plan.model.name}.",
        failure=failure,
        statements=[f"Left out: {count(len(left_out), 'image')} that could not be scored."] if left_out else [],
        heading=None,
        test=None,
        curves=[],
        left_out=left_out,
    )


def _write(path: Path, plan: Plan, scores: Scores, findings: Sequence[Finding], **values: object) -> None:
    matrix = scores.confusion()
    write_page(
        path,
        "report.html",
        plan,
        findings,
        score_name=task_named(plan.task).score_name,
        scores=scores,
        chart={"width": charts.WIDTH, "height": charts.HEIGHT},
        confusion=None if matrix is None else charts.confusion(plan.labels.names, matrix),
        **values,
    )
