"""The frames that a damaged container has lost altogether. They are counted, so that later ones keep their numbers.

A gap in the timestamps is no sign of damage by itself, since the frame rate may vary. It is one where the reader also
had to pass over bytes of the file.
"""

import numpy as np

MAX_REORDERED_FRAMES = 16
_MAX_LOST_FRAMES = 1 << 20
_HEADER_BYTES, _HEADER_SHARE = 32, 0.05
"""A container may put this much more than usual before a packet, and this share of its size within it."""


def find_holes(positions: np.ndarray, payloads: np.ndarray) -> np.ndarray:
    """Return the packets before which bytes were passed over.

    Each packet has its position in the file, or -1, and the number of bytes in all streams' packets before it.
    """
    known = np.flatnonzero(positions >= 0)
    if len(known) < 3:
        return known[:0]
    payload = np.diff(payloads[known])
    unexplained = np.diff(positions[known]) - payload * (1 + _HEADER_SHARE)
    return known[1:][unexplained > 2 * max(np.percentile(unexplained, 90), 0) + _HEADER_BYTES]


def count_missing(ticks: np.ndarray) -> np.ndarray:
    """Return how many frames would fit after each frame, at the usual rate."""
    steps = np.diff(ticks)
    median = np.percentile(steps, 50, method="lower")
    usual = steps[np.abs(steps - median) <= median / 2].mean()  # Each step is rounded to whole ticks.
    return np.where(steps > 1.75 * usual, np.round(steps / usual).astype(np.int64) - 1, 0)


def insert_lost_frames(
    packets: np.ndarray, ticks: np.ndarray, holes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill the gaps in time around `holes` with frames at the usual rate. The arrays are those of `VideoIndex`.

    Return both arrays, and the packets that are thereby taken as damaged: the last before each hole. The lost frames
    are assigned to these.
    """
    steps, missing = np.diff(ticks), count_missing(ticks)
    counts, sources = np.zeros(len(packets), np.int64), packets.copy()
    is_regular = (missing > 0).mean() < 0.1
    for hole in holes.tolist():
        near = np.flatnonzero(np.abs(packets - hole) <= MAX_REORDERED_FRAMES)
        if len(near) and not is_regular:
            near = near[[steps[near].argmax()]]
        counts[near], sources[near] = missing[near], hole - 1
    if not 0 < counts.sum() <= _MAX_LOST_FRAMES:
        return packets, ticks, packets[:0]
    before = np.repeat(np.arange(len(packets)), counts)
    order = np.arange(len(before)) - np.searchsorted(before, before) + 1
    times = ticks[before] + steps[before] * order // (counts[before] + 1)
    return np.insert(packets, before + 1, sources[before]), np.insert(ticks, before + 1, times), sources[counts > 0]
