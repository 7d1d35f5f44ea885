"""Grouping peaks into objects, given where each peak says that its object's centre is.

Shapes: N peaks and M objects.
"""

from typing import NamedTuple

import numpy as np

from anysize.ops.assignment import assign

_REACH = 0.25
"""Two votes within this share of the object's size of each other may start one object. A peak may join an object
from twice as far."""
_TOLERANCE = 0.15
"""A vote that is this share of the object's size from a centre supports it half as much as an exact one."""
_NEAREST_VOTES, _NEAREST_CENTRES = 32, 8
"""Only this many are considered for a peak, since a barely trained network has peaks everywhere."""
_ROUNDS = 3
_MIN_STRENGTH, _MIN_REPEATED = 1 / 3, 1 / 4
"""Within an object's size of a stronger group, a group must have the first share of that one's score, and the second
in points that both have. Only those show that there are two objects."""


class Votes(NamedTuple):
    centres: np.ndarray
    """(N, 2) as (x, y): where each peak puts its object's centre."""
    sizes: np.ndarray
    """(N,) the size of each peak's object, in the same units."""
    channels: np.ndarray
    """(N,) int64. An object has at most one peak of each channel."""
    scores: np.ndarray


def group_votes(votes: Votes) -> np.ndarray:
    """Return the object (N,) of each peak, or -1 for one that has none. Some numbers may be unused.

    As in k-means, this alternates between assigning peaks to centres and moving the centres. Time and memory grow
    with the number of peaks, and not with its square.
    """
    objects = _start_objects(votes)
    if not len(objects):
        return objects
    for _ in range(_ROUNDS):
        objects, previous = _assign_to_centres(votes, objects), objects
        if (objects == previous).all():
            break
    is_fragment = _find_fragments(votes, objects)
    return _assign_to_centres(votes, np.where(is_fragment, -1, objects)) if is_fragment.any() else objects


def _find_nearest(votes: Votes, places: np.ndarray, count: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances (N, count) to the nearest places in units of the object's size, and their indices.

    The index is -1 beyond `reach`.
    """
    from scipy.spatial import KDTree

    distances, indices = KDTree(places).query(votes.centres, count)
    distances /= votes.sizes[:, None]
    return distances, np.where(distances <= reach, indices, -1)


def _start_objects(votes: Votes) -> np.ndarray:
    """From the highest score down, each peak joins the object of the nearest vote that has room, or starts one."""
    objects, channels = np.full(len(votes.scores), -1), votes.channels.tolist()
    _, neighbours = _find_nearest(votes, votes.centres, _NEAREST_VOTES, _REACH)
    members: list[set[int]] = []
    for peak in np.argsort(-votes.scores, kind="stable").tolist():
        nearby = objects[neighbours[peak][neighbours[peak] >= 0]].tolist()
        with_room = (number for number in nearby if number >= 0 and channels[peak] not in members[number])
        objects[peak] = number = next(with_room, len(members))
        if number == len(members):
            members.append(set())
        members[number].add(channels[peak])
    return objects


def _summarise_objects(votes: Votes, objects: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the numbers (M,) of the objects in ascending order, their sums of scores, and their centres (M, 2)."""
    is_member = objects >= 0
    numbers, rows = np.unique(objects[is_member], return_inverse=True)
    weights = votes.scores[is_member]
    strengths = np.bincount(rows, weights)
    sums = np.column_stack([np.bincount(rows, weights * axis) for axis in votes.centres[is_member].T])
    return numbers, strengths, sums / strengths[:, None]


def _find_fragments(votes: Votes, objects: np.ndarray) -> np.ndarray:
    """Return (N,) bools for the peaks of groups that are part of a stronger one, such as wings that vote far off."""
    numbers, strengths, centres = _summarise_objects(votes, objects)
    members = np.flatnonzero(objects >= 0)
    rows = np.searchsorted(numbers, objects[members])
    scores = np.zeros((len(numbers), votes.channels.max() + 1))
    scores[rows, votes.channels[members]] = votes.scores[members]
    sizes = np.bincount(rows, votes.sizes[members]) / np.bincount(rows)
    _, nearest = _find_nearest(votes._replace(centres=centres, sizes=sizes), centres, _NEAREST_CENTRES, 1)
    repeated = np.minimum(scores[:, None], scores[nearest]).sum(axis=2)
    shares = np.where(nearest >= 0, strengths[:, None] / strengths[nearest], 1)
    is_part = (shares < _MIN_STRENGTH) | ((shares < 1) & (repeated < _MIN_REPEATED * strengths[nearest]))
    return np.isin(objects, numbers[is_part.any(axis=1)])


def _assign_to_centres(votes: Votes, objects: np.ndarray) -> np.ndarray:
    """Assign the peaks to the centres of `objects`, so that their total support is the highest."""
    numbers, strengths, centres = _summarise_objects(votes, objects)
    distances, nearest = _find_nearest(votes, centres, _NEAREST_CENTRES, 2 * _REACH)
    peaks, owners, errors = np.nonzero(nearest >= 0)[0], nearest[nearest >= 0], distances[nearest >= 0] / _TOLERANCE
    # Weighting by the object's strength keeps a few false peaks from taking the points of a real object.
    support = votes.scores[peaks] * strengths[owners] / strengths.max() / (1 + errors**2)

    chosen = assign(peaks, owners * (votes.channels.max() + 1) + votes.channels[peaks], support)
    assigned = np.full(len(objects), -1)
    assigned[peaks[chosen]] = numbers[owners[chosen]]
    return assigned
