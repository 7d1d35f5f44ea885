"""Ranking images by how likely their labels are wrong.

Each disagreement with the model is measured against the usual ones of its kind in the other images. So a class that
the model often confuses with another needs more evidence than one that it always gets right.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from anysize.findings import count
from anysize.methods.peaks import Peaks
from anysize.metrics.label_checks import Evidence, check_objects, check_points
from anysize.metrics.mask_checks import check_mask
from anysize.metrics.outcomes import Collector, ScoredImage
from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.tiling.regions import find_background

KIND_NAMES = {"missing": "missing", "shifted": "shifted", "wrong_class": "wrong class", "extra": "label on nothing"}
MIN_REPORTED_SCORE, _MIN_PRINTED_SCORE = 35, 60
_USUAL_QUANTILE = 0.9
_MIN_USUAL_STRENGTH = 0.25


def _group(evidence: Evidence) -> tuple[object, ...]:
    """Return what evidence must share to be compared. A shift hardly depends on the class."""
    if evidence.kind == "shifted":
        return evidence.kind, not evidence.cases
    return evidence.labelled, evidence.predicted


def measure_usual_strengths(images: Sequence[Sequence[Evidence]]) -> dict[tuple[object, ...], float]:
    """Return, for each group of evidence, the strength that few images exceed."""
    strengths: dict[tuple[object, ...], list[float]] = {}
    for evidence in images:
        for group, found in {_group(found): found for found in sorted(evidence, key=lambda e: e.strength)}.items():
            strengths.setdefault(group, []).append(found.strength)
    # The strongest is never the usual one, however few images there are.
    exceeding = max(int((1 - _USUAL_QUANTILE) * len(images)), 1)
    return {group: sorted(values)[-1 - exceeding] for group, values in strengths.items() if len(values) > exceeding}


def score_evidence(evidence: Sequence[Evidence], usual: Mapping[tuple[object, ...], float]) -> tuple[float, Evidence]:
    """Return an image's suspicion from 0 to 100, and the evidence for it. It is 50 at the top of the usual range."""
    ratios = [found.strength / (usual.get(_group(found), 0) + _MIN_USUAL_STRENGTH) for found in evidence]
    best = int(np.argmax(ratios))
    return 100 * ratios[best] / (1 + ratios[best]), evidence[best]


class SuspectCollector(Collector):
    """Gives the JSON's `suspects`: every image whose labels disagree with the model, the likeliest first."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._evidence: dict[str, list[Evidence]] = {}
        self._usual_so_far: dict[tuple[object, ...], float] = {}

    def add(self, image: ScoredImage) -> None:
        region = image.record.region
        if isinstance(image.predicted, Peaks | Objects):
            if isinstance(image.predicted, Peaks):
                evidence = check_points(image.truth, image.predicted, image.radius)
            else:
                evidence = check_objects(image.truth, image.predicted)
            corner = (region.left, region.top) * 2
            evidence = [found._replace(box=tuple(np.add(found.box, corner).tolist())) for found in evidence]
        else:
            evidence = check_mask(image.truth, image.predicted, region, find_background(self._schema))
        self._evidence[image.name] = evidence
        if (images := len(self._evidence)) & (images - 1) == 0:
            self._usual_so_far = measure_usual_strengths(list(self._evidence.values()))

    def estimate(self, name: str) -> tuple[float, tuple[float, ...]] | None:
        """Return an image's suspicion and its place, as far as the images that were added before can tell."""
        if not self._evidence[name]:
            return None
        score, evidence = score_evidence(self._evidence[name], self._usual_so_far)
        return score, evidence.box

    def merge(self, other: Self) -> None:
        self._evidence |= other._evidence

    def finish(self, scores: Any) -> list[dict[str, Any]]:
        images = {name: self._evidence[name] for name in scores.per_image if name in self._evidence}
        usual, suspects = measure_usual_strengths(list(images.values())), []
        for name, evidence in images.items():
            if evidence:
                score, found = score_evidence(evidence, usual)
                labelled, predicted = (
                    None if index is None else self._schema.classes[index].name for index in found[3:5]
                )
                suspects.append(
                    {
                        "image": name,
                        "score": round(score, 2),
                        "kind": found.kind,
                        "box": [round(side, 1) for side in found.box],
                        "labelled_as": labelled,
                        "predicted_as": predicted,
                        "offset": found.offset and [round(length, 1) for length in found.offset],
                        "trained_on": name in scores.trained_on,
                        "message": _describe(found, labelled, predicted),
                    }
                )
        return sorted(suspects, key=lambda suspect: -suspect["score"])


def _describe(evidence: Evidence, labelled: str | None, predicted: str | None) -> str:
    others = f" There {'is' if evidence.cases == 2 else 'are'} {count(evidence.cases - 1, 'similar place')}."
    others = others if evidence.cases > 1 else ""
    if evidence.offset is not None:
        sides = zip(evidence.offset, (("left", "right"), ("up", "down")), strict=True)
        ways = (
            " and ".join(f"{abs(step):.0f} px {words[step > 0]}" for step, words in sides if round(step))
            or "under 1 px"
        )
        subject = f"A label '{labelled}'" if evidence.cases else "The labels"
        return f"{subject} may be shifted, by {ways}.{others}"
    if evidence.kind == "extra":
        return f"The label '{labelled}' may mark nothing: the model finds nothing there.{others}"
    if evidence.kind == "wrong_class":
        return f"The label '{labelled}' may be wrong: the model finds '{predicted}' there.{others}"
    where = "there is no label" if labelled is None else f"the labels have '{labelled}'"
    return f"A label may be missing: the model finds '{predicted}' where {where}.{others}"


def describe_suspects(suspects: Sequence[Mapping[str, Any]]) -> str | None:
    """Name the first few images that stand out, if any do."""
    unusual = [suspect for suspect in suspects if suspect["score"] >= _MIN_PRINTED_SCORE]
    if not unusual:
        return None
    first = ", ".join(f"{suspect['image']} ({KIND_NAMES[suspect['kind']]})" for suspect in unusual[:3])
    return (
        f"The labels of {count(len(unusual), 'image')} may be wrong{', such as' if len(unusual) > 3 else ':'} {first}. "
        "--report shows them, and --json lists them under `suspects`."
    )
