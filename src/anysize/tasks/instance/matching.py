"""COCO's matching of predicted with labelled objects, on the few pairs that overlap.

The COCO libraries compare every pair and hold runs over the whole image in 32 bits: neither suits a slide with
100,000 objects. The results are theirs.
"""

from typing import NamedTuple

import numpy as np

from anysize.structures.objects import Objects
from anysize.structures.overlaps import box_areas, overlapping, shared_box_areas, shared_mask_areas

IOUS = np.linspace(0.5, 0.95, 10)
SIZES = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
RECALLS = np.linspace(0, 1, 101)
RIGHT, WRONG, IGNORED = 1, 0, -1


class Matches(NamedTuple):
    """For D predicted objects, S sizes and T thresholds of IoU."""

    classes: np.ndarray
    scores: np.ndarray
    verdicts: np.ndarray
    """(D, S, T) int8: RIGHT, WRONG or IGNORED."""
    true_classes: np.ndarray
    """(G,)"""
    wanted: np.ndarray
    """(G, S) bool: whether a labelled object is of each size, and no crowd."""

    @classmethod
    def pooled(cls, images: list["Matches"]) -> "Matches":
        return cls(*map(np.concatenate, zip(*images, strict=True)))

    def average_precision(self, classes: int) -> np.ndarray:
        """(K, S, T) from 0 to 100; NaN where no object is labelled."""
        result = np.full((classes, len(SIZES), len(IOUS)), np.nan)
        order = np.argsort(-self.scores, kind="stable")
        for label in np.unique(self.true_classes):
            verdicts = self.verdicts[order[self.classes[order] == label]]
            for size, wanted in enumerate(self.wanted[self.true_classes == label].sum(axis=0)):
                if wanted:
                    result[label, size] = [_area_under_curve(column, wanted) for column in verdicts[:, size].T]
        return 100 * result


def _area_under_curve(verdicts: np.ndarray, wanted: int) -> float:
    right = np.cumsum(verdicts[verdicts != IGNORED] == RIGHT)
    precision = np.append(right / np.arange(1, len(right) + 1), 0)
    best_ahead = np.maximum.accumulate(precision[::-1])[::-1]
    return float(best_ahead[np.searchsorted(right / wanted, RECALLS)].mean())


def match_masks(found: Objects, truth: Objects) -> Matches:
    """`found` is in order of falling score."""
    ours, theirs = _candidates(found, truth, truth.boxes)
    shared = shared_mask_areas(found, truth, ours, theirs)
    return _match(found, truth, (ours, theirs, shared), found.pixel_counts(), truth.pixel_counts())


def match_boxes(found: Objects, truth: Objects) -> Matches:
    true_boxes = truth.boxes if truth.given_boxes is None else truth.given_boxes
    ours, theirs = _candidates(found, truth, true_boxes)
    shared = shared_box_areas(found.boxes[ours], true_boxes[theirs])
    return _match(found, truth, (ours, theirs, shared), box_areas(found.boxes), box_areas(true_boxes))


def _candidates(found: Objects, truth: Objects, true_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ours, theirs = overlapping(found.boxes, true_boxes)
    alike = found.classes[ours] == truth.classes[theirs]
    return ours[alike], theirs[alike]


def _of_each_size(areas: np.ndarray) -> np.ndarray:
    least, most = np.array(list(SIZES.values())).T
    return (areas[:, None] >= least) & (areas[:, None] <= most)


def _match(
    found: Objects, truth: Objects, pairs: tuple[np.ndarray, ...], areas: np.ndarray, true_areas: np.ndarray
) -> Matches:
    """Each prediction in turn takes the free labelled object that it overlaps most, a wanted one before any other."""
    ours, theirs, shared = pairs
    ious = shared / np.where(truth.crowd[theirs], areas[ours], areas[ours] + true_areas[theirs] - shared)
    wanted = _of_each_size(truth.pixel_counts() if truth.areas is None else truth.areas) & ~truth.crowd[:, None]
    verdicts = np.repeat(np.where(_of_each_size(areas), WRONG, IGNORED).astype(np.int8)[:, :, None], len(IOUS), axis=2)
    free = np.ones((len(truth), len(SIZES), len(IOUS)), bool)
    close = np.flatnonzero(ious >= IOUS[0])
    for run in np.split(close, np.flatnonzero(np.diff(ours[close])) + 1) if len(close) else ():
        run = run[::-1]  # of equal overlaps, COCO takes the last
        options, overlaps = theirs[run], ious[run, None, None]
        merit = np.where(free[options] & (overlaps >= IOUS), overlaps + wanted[options, :, None], 0)
        sizes, thresholds = np.nonzero(merit.any(axis=0))
        taken = options[merit.argmax(axis=0)[sizes, thresholds]]
        free[taken, sizes, thresholds] = truth.crowd[taken]
        verdicts[ours[run[0]], sizes, thresholds] = np.where(wanted[taken, sizes], RIGHT, IGNORED)
    assert found.scores is not None
    return Matches(found.classes, found.scores, verdicts, truth.classes, wanted)
