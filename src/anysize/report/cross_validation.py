"""The result of `train --folds`, as a table, as sentences and as JSON."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anysize.findings import Finding, count
from anysize.metrics.base import Scores
from anysize.metrics.tables import format_metric
from anysize.report.text import format_findings, format_scores, format_table, join_paragraphs


class FoldScores(NamedTuple):
    scores: Scores | None
    """It is None if none of the fold's images could be read."""
    training_images: int
    images: int
    is_partial: bool
    """Whether only a part of the fold was scored, to keep to the budget."""

    @property
    def primary_metric(self) -> float | None:
        return None if self.scores is None else _compute_primary_metric(self.scores)[1]


def _compute_primary_metric(scores: Scores) -> tuple[str, float | None]:
    key, (value,) = next(iter(scores.headline(np.ones((1, len(scores.per_image)))).items()))
    return key, None if np.isnan(value) else float(value)


@dataclass(frozen=True, eq=False)
class CrossValidation:
    scores: Scores
    """The scores of all folds' images together, each predicted by the model that did not see it."""
    folds: list[FoldScores]
    findings: list[Finding]

    def _measure_spread(self) -> dict[str, float | None]:
        values = [value for fold in self.folds if (value := fold.primary_metric) is not None]
        return {
            "mean": float(np.mean(values)) if values else None,
            "std": float(np.std(values, ddof=1)) if len(values) > 1 else None,
            "min": min(values, default=None),
            "max": max(values, default=None),
        }

    def table(self) -> list[list[str]]:
        key = _compute_primary_metric(self.scores)[0]
        rows = [["Fold", "Trained on", "Scored", self.scores.headline_labels()[key]]]
        for number, fold in enumerate(self.folds, 1):
            counts = fold.training_images, len(fold.scores.per_image) if fold.scores else 0
            rows.append([str(number), *(f"{images:,}" for images in counts), format_metric(key, fold.primary_metric)])
        return rows

    def explain(self) -> list[str]:
        (key, value), spread = _compute_primary_metric(self.scores), self._measure_spread()
        text = f"Cross-validated {self.scores.headline_labels()[key]} {format_metric(key, value)}"
        if interval := self.scores.intervals.get(key):
            text += f" (95% interval {interval.low:.2f} to {interval.high:.2f})"
        text += f" on {count(len(self.scores.per_image), 'image')}."
        if spread["std"] is not None:
            low, high, deviation = spread["min"], spread["max"], spread["std"]
            text += f" The folds range from {low:.2f} to {high:.2f}, with a standard deviation of {deviation:.2f}."
        lines = [
            text,
            "Each image was predicted by a model whose training, weights and threshold it had no part in. "
            "The interval covers the choice of images; the spread between folds also shows chance in training.",
        ]
        scored = [fold.scores for fold in self.folds if fold.scores is not None]
        outcomes = [item for scores in scored for item in scores.outcomes.items()]
        if any(self.scores.outcomes[name].predicted != outcome.predicted for name, outcome in outcomes):
            lines.append(
                f"The pooled {self.scores.noun}s are counted at the median of the folds' thresholds. Some of these "
                "images helped to choose it, so the rates that depend on it may be a little too high. AP does not."
            )
        if any(fold.is_partial or fold.scores is None for fold in self.folds):
            lines.append("To keep to --minutes, only a part of the images was scored. --resume takes more minutes.")
        return lines

    def as_json(self) -> dict[str, Any]:
        key = _compute_primary_metric(self.scores)[0]
        folds = [
            {
                "model": f"fold-{number}",
                key: fold.primary_metric,
                "threshold": fold.scores and fold.scores.threshold,
                "training_images": fold.training_images,
                "images": list(fold.scores.per_image) if fold.scores else [],
            }
            for number, fold in enumerate(self.folds, 1)
        ]
        findings = [finding.as_json() for finding in self.findings]
        spread = {"metric": key, **self._measure_spread()}
        return self.scores.as_json() | {"folds": folds, "spread": spread, "findings": findings}

    def __str__(self) -> str:
        return join_paragraphs(
            f"Cross-validation, all folds together:\n{format_scores(self.scores)}",
            format_table(self.table(), numbers=True),
            "\n".join(format_findings([finding for finding in self.findings if finding.level != "note"])),
            "\n".join(self.explain()),
        )
