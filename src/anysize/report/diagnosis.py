"""Messages that say that a model has failed, with the likely causes and what to try."""

import math
from typing import TYPE_CHECKING

import numpy as np

from anysize.data.dataset import Dataset
from anysize.findings import Finding, count, some
from anysize.metrics.base import Scores
from anysize.plan.plan import Plan
from anysize.training.state import RunState

if TYPE_CHECKING:  # Importing it loads the training libraries, which evaluation and prediction do not need.
    from anysize.training.validation import RunScores

_FEW_STEPS = 1000
_RARE_FRACTION = 0.02
_MIN_WIDTHS = {"pixels": 4, "objects": 12}
"""Shapes that are narrower than this, after rescaling, are hard to find. The keys are values of `Task.unit`."""
_CHECK_LABELS = "The labels may not fit the images; `anysize check` with --report labels.html draws them."


def missed_class_findings(scores: Scores, split: str) -> list[Finding]:
    if missed := scores.missed_classes():
        names = some((f"'{name}'" for name in missed), 20)
        return [Finding("warning", f"These classes are labelled in the {split} split, but never predicted: {names}.")]
    return []


def diagnose_run(scores: "RunScores", plan: Plan, dataset: Dataset, state: RunState) -> str | None:
    """Return a message if the run's model has failed or cannot be shown to work, and otherwise None."""
    failure, split = scores.validation.failure(), "validation"
    has_foreground = scores.validation.foreground_score() is not None
    if failure is None and scores.test is not None:
        failure, split = scores.test.failure(), "test"
        if failure is not None and has_foreground:
            return (
                f"The model failed on the test split: it {failure}. The test images or labels probably differ from "
                "the others; add images like them to the training data."
            )
    if failure is not None:
        causes = [*_find_data_causes(plan, dataset), *_find_training_causes(plan, state), _CHECK_LABELS]
        numbered = " ".join(f"({number}) {cause}" for number, cause in enumerate(causes, 1))
        return f"Training failed: on the {split} split, the model {failure}. Likely causes: {numbered}"
    if not has_foreground and scores.test is None:
        cause, remedy = "the validation labels have", "Put labelled examples in the validation split."
        if state.validation_part is not None:
            cause = "the part of the validation split that there was time for has"
            remedy = "`anysize evaluate` scores all of the split."
        return (
            f"Training may have failed: {cause} no foreground, so the score cannot show whether the model finds any. "
            f"The last weights are kept. {remedy}"
        )
    return None


def diagnose_evaluation(scores: Scores) -> str | None:
    """Return a message if the model has failed on the evaluated images, and otherwise None."""
    if (failure := scores.failure()) is None:
        return None
    return (
        f"The model failed on this data: it {failure}. Likely causes: (1) Its training failed; the run's report.html "
        "says whether, and why. (2) These images differ from the training images in content, bands or pixel size; "
        "try --scale, or fine-tune with `anysize train` and --from. "
        f"(3) {_CHECK_LABELS}"
    )


def _find_training_causes(plan: Plan, state: RunState) -> list[str]:
    causes = []
    if state.skipped_steps > 0.05 * state.step:
        causes.append(
            f"{state.skipped_steps:,} of {count(state.step, 'step')} were skipped because the loss was not finite; "
            f"try --set train.lr={plan.train.lr / 10:g} --set train.precision=fp32."
        )
    minutes = plan.train.minutes
    if state.step < _FEW_STEPS:
        longer = f"--minutes {math.ceil(5 * minutes)}" if minutes else f"--steps {max(5 * state.step, _FEW_STEPS)}"
        is_from_scratch = plan.model.pretrained is None and plan.train.start_from is None
        start = ", from random weights" if is_from_scratch else ""
        causes.append(f"It trained for only {count(state.step, 'step')}{start}; train for longer, such as {longer}.")
    elif plan.train.patience is not None and minutes and state.seconds < 0.9 * 60 * minutes:
        causes.append(
            f"It ended early because the score did not rise; train for longer with --minutes {3 * minutes:g}."
        )
    if (quarter := len(state.losses) // 4) >= 5:
        losses = [point.value for point in state.losses]
        first, last = np.mean(losses[:quarter]), np.mean(losses[-quarter:])
        if last > 0.95 * first:
            causes.append(
                f"The loss went from {first:.3g} to {last:.3g}, so the learning rate (train.lr={plan.train.lr:g}) may "
                "be too high or too low."
            )
    return causes


def _find_data_causes(plan: Plan, dataset: Dataset) -> list[str]:
    records, counts = dataset.splits["train"], dataset.survey.class_pixels["train"]
    unit, background, causes = plan.get_task().unit, None, []
    may_ignore_a_class = bool(plan.data.ignore)
    if unit == "pixels":
        background = int(counts.argmax())
        foreground = counts.sum() - counts[background]
        ignored_pixels = sum(record.region.area for record in records) - counts.sum()
        may_ignore_a_class = ignored_pixels > foreground
        if 0 < foreground < _RARE_FRACTION * counts.sum():
            remedy = "Label more of it" if plan.augment.class_centred >= 0.7 else "Try --set augment.class_centred=0.7"
            causes.append(f"The foreground is only {100 * foreground / counts.sum():.2g}% of the pixels. {remedy}.")
    if may_ignore_a_class and (ignored := plan.labels.ignore or plan.data.ignore):
        causes.append(
            f"Pixels with the mask value {some(ignored)} are not learnt (data.ignore); if they belong to a class, "
            'use --set "data.ignore=[]".'
        )
    empty = sum(
        not any(len(locations) for index, locations in record.class_locations.items() if index != background)
        for record in records
    )
    if 2 * empty >= len(records):
        causes.append(
            f"{empty:,} of {count(len(records), 'training image')} have no foreground in their labels; if they are "
            "not labelled yet, label them or move them out of the data."
        )
    return causes + _find_size_causes(plan, dataset, background)


def _find_size_causes(plan: Plan, dataset: Dataset, background: int | None) -> list[str]:
    unit, records = plan.get_task().unit, dataset.splits["train"]
    scale = float(
        np.median([plan.data.working_size(size)[0] / size[0] for size in (record.rescaled_size for record in records)])
    )
    if unit not in _MIN_WIDTHS:
        if scale < 0.5:
            larger = f"--set data.scale={2 * plan.data.scale:g}"
            return [f"The images are shrunk to {scale:.0%}, which may hide the details at the points; try {larger}."]
        return []
    widths = np.delete(dataset.survey.class_widths, [] if background is None else [background])
    widths = widths[np.isfinite(widths) & (widths > 0)]
    if not len(widths):
        return []
    width = scale * float(np.median(widths))
    size = f"The labelled shapes are about {width:.3g} pixels wide at data.scale={plan.data.scale:g}"
    if width < _MIN_WIDTHS[unit]:
        factor = min(2 ** math.ceil(math.log2(_MIN_WIDTHS[unit] / width)), 8)
        return [f"{size}, which is too small; try --set data.scale={min(factor * plan.data.scale, 64):g}."]
    if unit == "objects" and width > min(plan.augment.crop):
        return [f"{size}, which is larger than the crops; try --set data.scale={plan.data.scale / 2:g}."]
    return []
