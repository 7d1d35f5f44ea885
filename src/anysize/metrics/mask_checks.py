"""Finding where a semantic mask disagrees with a prediction in a way that a wrong label would explain.

A model's usual errors lie along outlines. A wrong label makes a whole region disagree, or every outline on one side.
"""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from anysize.drawing.overlays import find_edges
from anysize.geometry import Window
from anysize.metrics.label_checks import EXTRA_WEIGHT, Evidence, Kind
from anysize.structures import IGNORE
from anysize.structures.raster import Raster, split_into_blocks
from anysize.tiling.regions import find_row_runs, label_regions

_BLOCK_SIDE = 1024
_CLEAR_SIDE = 48
"""A region of this side, in pixels, that disagrees as a whole is one clear case."""
_MAX_EVIDENCE = 12
_RIM, _RIM_WEIGHT = 3, 0.25
"""Wrong pixels this close to a right one count for less, but for something, so that a crack can be missing too."""
_UNLABELLED_WEIGHT = 0.5
_SHIFT_WEIGHT = 16
"""With right labels, no offset mends more than a few per cent of the errors."""
_SHIFT_SAMPLE, _SHIFT_STEPS, _MAX_SHIFT, _MIN_SHIFT = 400, 10, 40, 2


def check_mask(truth: Raster, predicted: Raster, region: Window, background: int | None) -> list[Evidence]:
    """Compare two rasters of class indices within `region`. A shift is sought in the block with the most errors."""
    strongest: dict[tuple[object, ...], Evidence] = {}
    most_errors, worst = 0, region
    for window in split_into_blocks(region, _BLOCK_SIDE):
        first, second = (raster.read(window)[:, :, 0] for raster in (truth, predicted))
        if np.array_equal(first, second):
            continue
        most_errors, worst = max((most_errors, worst), (_count_errors(first, second), window))
        for found in _check_regions(first, second, window, background):
            key = found.kind, found.labelled, found.predicted
            strongest[key] = max(strongest.get(key, found), found, key=lambda evidence: evidence.strength)
    evidence = sorted(strongest.values(), key=lambda found: -found.strength)[:_MAX_EVIDENCE]
    if most_errors:
        evidence += _check_shift(truth.read(worst)[:, :, 0], predicted.read(worst)[:, :, 0], worst)
    return evidence


def _count_errors(truth: np.ndarray, predicted: np.ndarray) -> int:
    return int(np.count_nonzero((truth != predicted) & (truth != IGNORE) & (predicted != IGNORE)))


def _check_regions(
    truth: np.ndarray, predicted: np.ndarray, window: Window, background: int | None
) -> Iterator[Evidence]:
    """Yield evidence for each pair of classes, from the overlaps (P,) of a labelled with a predicted region."""
    (true_ids, true_classes), (ids, classes) = label_regions(truth, None), label_regions(predicted, None)
    starts, lengths, codes = find_row_runs(true_ids.astype(np.int64) << 32 | ids)
    codes, overlap_of_run = np.unique(codes, return_inverse=True)
    areas, true_ids, ids = np.bincount(overlap_of_run, lengths), codes >> 32, codes & 0xFFFFFFFF
    labelled, found = np.append(IGNORE, true_classes)[true_ids], np.append(IGNORE, classes)[ids]

    def measure_share(regions: np.ndarray, is_part: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
        """Return, for each overlap, the share of its region's counted pixels that lie in such parts."""
        return (np.bincount(regions, areas * is_part) / np.maximum(np.bincount(regions, areas * is_counted), 1))[
            regions
        ]

    is_labelled, is_scored = labelled != IGNORE, found != IGNORE
    is_wrong = (labelled != found) & is_labelled & is_scored
    # These say how wrong the whole predicted region is, and the whole labelled one.
    unlabelled, unpredicted = measure_share(ids, is_wrong, is_labelled), measure_share(true_ids, is_wrong, is_scored)
    wholeness = np.maximum(unlabelled * (found != background), unpredicted * (labelled != background)) ** 4
    is_inside = cv2.erode((truth != predicted).view(np.uint8), np.ones((2 * _RIM + 1,) * 2, np.uint8))
    inner_areas = np.bincount(overlap_of_run, np.add.reduceat(is_inside.ravel(), starts, dtype=np.int32))
    weights = (inner_areas + _RIM_WEIGHT * (areas - inner_areas)) * is_wrong * wholeness
    weights[found == background] *= EXTRA_WEIGHT
    if 2 * areas[is_labelled].sum() > areas[is_scored].sum():
        # Where most pixels have labels, a whole object without any may have been forgotten.
        is_gap = ~is_labelled & is_scored & (found != background)
        weights += _UNLABELLED_WEIGHT**2 * areas * is_gap * measure_share(ids, is_gap, is_scored) ** 4
    _, pair_of_overlap = np.unique(labelled << 32 | found + 1, return_inverse=True)
    totals = np.bincount(pair_of_overlap, weights)
    for pair in np.argsort(-totals, kind="stable")[: min(np.count_nonzero(totals >= 1), _MAX_EVIDENCE)]:
        pair_weights = weights * (pair_of_overlap == pair)
        best = pair_weights.argmax()
        kind: Kind = "wrong_class"
        if found[best] == background:
            kind = "extra"
        elif labelled[best] in (background, IGNORE) or unpredicted[best] < min(unlabelled[best], 0.5):
            kind = "missing"
        y, x = np.divmod(starts[overlap_of_run == best], window.width)
        box = x.min(), y.min(), (x + lengths[overlap_of_run == best]).max(), y.max() + 1
        yield Evidence(
            kind,
            math.sqrt(totals[pair]) / _CLEAR_SIDE,
            tuple(np.add(box, (window.left, window.top) * 2).tolist()),
            int(labelled[best]) if is_labelled[best] else None,
            int(found[best]),
            int(np.count_nonzero(pair_weights >= pair_weights[best] / 4)),
        )


def _check_shift(truth: np.ndarray, predicted: np.ndarray, window: Window) -> Iterator[Evidence]:
    """Find the offset at which the labels agree best beside the predicted outlines, and count the errors it mends."""
    is_near_outline = cv2.dilate(find_edges(predicted).view(np.uint8), np.ones((5, 5), np.uint8)).view(bool)
    pixels = np.flatnonzero(is_near_outline & (predicted != IGNORE))
    reach = min(_MAX_SHIFT, min(truth.shape) // 4)
    if not len(pixels) or reach < _MIN_SHIFT:
        return
    pixels = np.random.default_rng(0).choice(pixels, _SHIFT_SAMPLE)
    step = math.ceil(reach / _SHIFT_STEPS)
    padded, classes = np.pad(truth, reach + step, constant_values=IGNORE), predicted.ravel()[pixels]
    y, x = np.divmod(pixels, truth.shape[1])
    places, offset = (y + reach + step) * padded.shape[1] + x + reach + step, np.zeros(2, np.int64)
    for steps in (np.arange(-(reach // step), reach // step + 1) * step, np.arange(-step, step + 1)):
        candidates = offset + np.stack(np.meshgrid(steps, steps), axis=2).reshape(-1, 2)
        labels = padded.ravel()[places + candidates @ [[1], [padded.shape[1]]]]
        agreement = (labels == classes).sum(axis=1) / np.maximum((labels != IGNORE).sum(axis=1), _SHIFT_SAMPLE / 2)
        # Along a straight outline all offsets are alike, and the shortest is taken.
        offset = candidates[(agreement - 1e-3 * np.hypot(*candidates.T)).argmax()]
    right, down = offset.tolist()
    if math.hypot(right, down) < _MIN_SHIFT:
        return
    moved = padded[Window(reach + step + down, reach + step + right, *truth.shape).slices]
    is_scored = (moved != IGNORE) & (truth != IGNORE) & (predicted != IGNORE)
    was_wrong, is_wrong = (is_scored & (labels != predicted) for labels in (truth, moved))
    if (mended := int(was_wrong.sum()) - int(is_wrong.sum())) > 0:
        side = max(3 * max(abs(right), abs(down)), 24)
        density = cv2.blur((was_wrong & ~is_wrong).astype(np.float32), (side, side), borderType=cv2.BORDER_CONSTANT)
        y, x = np.add(np.unravel_index(density.argmax(), density.shape), window[:2]).tolist()
        place = Window(y - side // 2, x - side // 2, side, side).intersect(window)
        strength = _SHIFT_WEIGHT * mended / int(was_wrong.sum()) * min(mended / _CLEAR_SIDE**2, 1)
        yield Evidence(
            "shifted", strength, (place.left, place.top, place.right, place.bottom), cases=0, offset=(right, down)
        )
