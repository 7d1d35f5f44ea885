"""Recognising masks whose few values only keep neighbouring objects apart, as the colours of a map do."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from anysize.errors import InputError
from anysize.formats.masks.comparing import sample_evenly
from anysize.formats.masks.names import Pair
from anysize.formats.masks.planes import read_centre
from anysize.formats.masks.reading import MaskReading

_SAMPLED_MASKS, _SAMPLED_SIDE = 8, 1024
_MAX_VALUES, _MIN_REGIONS, _MIN_AREA = 8, 30, 16


def are_map_colours(pairs: Sequence[Pair], values: Sequence[int], reading: MaskReading) -> bool:
    """Return whether each region has the lowest of the ascending `values` that none of its neighbours has.

    A region then lies beside regions of all lower values, and each value is rarer than the one before it.
    """
    import cv2

    if not 3 <= len(values) <= _MAX_VALUES:
        return False
    totals: Counter[int] = Counter()
    misfits = 0
    for pair in sample_evenly(pairs, _SAMPLED_MASKS):
        try:
            keys = read_centre(reading.open(pair.mask.ref).keys, _SAMPLED_SIDE)[:, :, 0]
        except InputError:
            continue
        to_lower: list[np.ndarray] = []
        for value in values:
            _, regions, boxes, _ = cv2.connectedComponentsWithStats((keys == value).astype(np.uint8))
            for number in np.flatnonzero(boxes[1:, 4] >= _MIN_AREA) + 1:
                left, top, width, height, area = boxes[number]
                window = np.s_[top : top + height, left : left + width]
                inside = regions[window] == number
                totals[value] += 1
                misfits += any(distances[window][inside].min() > np.sqrt(area) for distances in to_lower)
            if misfits > 2 + 0.05 * totals.total():
                return False
            to_lower.append(cv2.distanceTransform((keys != value).astype(np.uint8), cv2.DIST_L2, 3))
    counts = [totals[value] for value in values]
    later = sum(counts[1:])
    get_rarer = bool((np.diff(counts) < 0).all()) and counts[0] >= 3 * counts[-1]
    return get_rarer and later >= _MIN_REGIONS and misfits <= 0.05 * later
