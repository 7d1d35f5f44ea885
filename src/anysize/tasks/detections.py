"""Judging whether a model that detects objects or points works at all."""

_LEAST_F1 = 0.05
"""An untrained network hits a few labels by chance."""


def describe_failure(noun: str, *, correct: int, reported: int, labelled: int, threshold: float) -> str | None:
    """`Scores.failure`, from the counts of `noun` (a plural) at the score threshold."""
    if not labelled or 2 * correct >= _LEAST_F1 * (reported + labelled):
        return None
    if not reported:
        return f"finds no {noun} at the score threshold {threshold:g}, where {labelled:,} are labelled"
    found = f"only {correct:,}" if correct else "none"
    return (
        f"finds {found} of the {labelled:,} labelled {noun} at the score threshold {threshold:g}, "
        f"and reports {reported - correct:,} that match no label"
    )
