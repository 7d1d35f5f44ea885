"""COCO's object keypoint similarity and its AP, for images with at most one object."""

from collections.abc import Sequence

import numpy as np

from anysize.errors import InputError
from anysize.methods.peaks import Peaks
from anysize.structures.keypoints import Keypoints
from anysize.structures.point_names import PointNames

_PERSON_PARTS = {"eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072, "wrist": 0.062}
_PERSON_PARTS |= {"hip": 0.107, "knee": 0.087, "ankle": 0.089}
_PERSON = {"nose": 0.026} | {f"{side}_{part}": k for part, k in _PERSON_PARTS.items() for side in ("left", "right")}
_USUAL_SIGMA = 0.1


def oks_sigmas(names: PointNames, given: Sequence[float] | None) -> np.ndarray:
    """(names,) each keypoint's tolerance, as a share of the object's size."""
    count = len(names.names)
    if given is None:
        given = [_PERSON[name] for name in names.names] if set(names.names) == set(_PERSON) else [_USUAL_SIGMA]
    if len(given) not in (1, count):
        raise InputError(f"keypoints.oks_sigmas has {len(given)} entries for {count} keypoints", "Give one, or all.")
    return np.broadcast_to(given, count)


def oks_ap(images: Sequence[tuple[Keypoints, Peaks]], sigmas: np.ndarray) -> float | None:
    """From 0 to 100, as COCO counts it. Each image has its labels and at most one reported peak a channel."""
    scores, similarities, objects = [], [], 0
    for labels, found in images:
        truth = labels[labels.present & (labels.channels >= 0)]
        if len(np.unique(labels.objects)) > 1 or not truth.areas.all():
            return None
        objects += bool(len(truth))
        if len(found) and (len(truth) or not len(labels)):
            squares = ((truth.positions[:, None] - found.positions) ** 2).sum(axis=2)
            own = np.where(truth.channels[:, None] == found.channels, squares, np.inf).min(axis=1)
            similarities.append(np.exp(-own / (8 * sigmas[truth.names] ** 2 * truth.areas)).sum() / max(len(truth), 1))
            scores.append(found.scores.mean())
    if not objects:
        return None
    ranked = np.array(similarities)[np.argsort(-np.array(scores), kind="stable")]
    precisions = []
    for least in np.linspace(0.5, 0.95, 10):
        hits = (ranked >= least).cumsum()
        best = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
        precisions.append(np.append(best, 0)[np.searchsorted(hits / objects, np.linspace(0, 1, 101))])
    return 100 * float(np.mean(precisions))
