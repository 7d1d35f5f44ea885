"""Ranking images by how likely their labels are wrong.

Each disagreement with the model is measured against the usual ones of its kind in the other images. So a class that
the model often confuses with another needs more evidence than one that it always gets right.
"""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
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

KIND_NAMES = {
    "missing": "missing label",
    "shifted": "shifted label",
    "wrong_class": "wrong class",
    "extra": "label on nothing",
}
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
        for group, found in {_group(found): found for found in sorted(evidence, key=attrgetter("strength"))}.items():
            strengths.setdefault(group, []).append(found.strength)
    # The strongest is never the usual one, however few images there are.
    exceeding = max(int((1 - _USUAL_QUANTILE) * len(images)), 1)
    return {group: sorted(values)[-1 - exceeding] for group, values in strengths.items() if len(values) > exceeding}


def weigh_evidence(evidence: Sequence[Evidence], usual: Mapping[tuple[object, ...], float]) -> tuple[float, Evidence]:
    """Return how many times the usual disagreement an image has, and the clearest evidence for that.

    One wrong class disagrees with each of the classes that are really there, so the evidence on a class adds up.
    """
    by_subject: dict[tuple[object, ...], list[tuple[float, Evidence]]] = {}
    for found in evidence:
        ratio = found.strength / (usual.get(_group(found), 0) + _MIN_USUAL_STRENGTH)
        classes = [(side, index) for side, index in enumerate((found.labelled, found.predicted)) if index is not None]
        for subject in [_group(found)] if found.kind == "shifted" else classes:
            by_subject.setdefault(subject, []).append((ratio, found))
    totals = {subject: math.hypot(*(ratio for ratio, _ in cases)) for subject, cases in by_subject.items()}
    best = max(totals, key=totals.__getitem__)
    return totals[best], max(by_subject[best], key=itemgetter(0))[1]


def _to_score(ratio: float) -> float:
    return round(100 * ratio / (1 + ratio), 2)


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
        if len(self._evidence).bit_count() <= 2:  # Ever more rarely, since it reads all the evidence.
            self._usual_so_far = measure_usual_strengths(list(self._evidence.values()))

    def estimate(self, name: str) -> tuple[float, tuple[float, ...]] | None:
        """Return an image's suspicion and its place, as far as the images that were added before can tell."""
        if not self._evidence[name]:
            return None
        ratio, evidence = weigh_evidence(self._evidence[name], self._usual_so_far)
        return _to_score(ratio), evidence.box

    def merge(self, other: Self) -> None:
        self._evidence |= other._evidence

    def finish(self, scores: Any) -> list[dict[str, Any]]:
        images = {name: self._evidence[name] for name in scores.per_image if name in self._evidence}
        usual = measure_usual_strengths(list(images.values()))
        weighed = [(*weigh_evidence(evidence, usual), name) for name, evidence in images.items() if evidence]
        weighed.sort(key=itemgetter(0), reverse=True)
        # With many classes, most images have something unusual. So at most a fifth of the images get over 50.
        ordinary = max(len(images) // 5, 2)
        scale = max(weighed[ordinary][0], 1) if ordinary < len(weighed) else 1
        return [
            {"image": name, "score": score, **self._explain(found), "trained_on": name in scores.trained_on}
            for ratio, found, name in weighed
            if (score := _to_score(ratio / scale)) >= 1
        ]

    def _explain(self, found: Evidence) -> dict[str, Any]:
        classes = self._schema.classes
        labelled, predicted = (
            None if index is None else classes[index].name for index in (found.labelled, found.predicted)
        )
        return {
            "kind": found.kind,
            "message": _describe(found, labelled, predicted),
            "box": [round(side, 1) for side in found.box],
            "labelled_as": labelled,
            "predicted_as": predicted,
            "offset": found.offset and [round(length, 1) for length in found.offset],
        }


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
