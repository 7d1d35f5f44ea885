"""Following objects through time, one frame after another.

Each track predicts where its object will be, and one assignment pairs the tracks with a frame's objects by distance
and shape. How far an object may move follows from its size and from the motion seen so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from anysize.analysis.linking.detections import Detection, list_detections
from anysize.errors import InputError
from anysize.ops.assignment import assign
from anysize.structures.objects import Objects

PARENT_TRACK = "parent_track"
"""The int64 column of the track that divided into an object's track, or 0."""
FRAMES_AHEAD = 2
"""A division is recorded only if the daughters are still apart in this many later frames."""
WEAK_SHARE = 0.5
"""A mask may continue a track if it reaches this share of the score threshold."""

_MAX_GAP = 5
"""A track ends after this many frames without its object."""
_MAX_COVERED_GAP = 50
"""The same, while another object's mask covers its place."""
_NEIGHBOURS = 8
"""A track is compared with this many of the nearest objects, for each keypoint name if points are ungrouped."""
_MIN_CROWD = 5
_REACH_IN_STEPS = 4
_RECENT_FRAMES = 15
_MOTION_MEMORY = 0.9
"""The weight that the motion statistics of one frame keep in the next."""
_GAP_COST, _CLASS_COST, _YOUTH_COST, _AMOUNT_COST = 0.3, 0.3, 0.5, 0.5
_MAX_COST = 3.5
"""The cost of leaving a track and an object unpaired. A distance of a track's whole reach costs 1."""
_WEAK_COST = 1.5
"""So a weak mask continues only a track that it fits well, and that no other object fits about as well."""
_DOUBTFUL_GAP = 3
_DOUBTFUL_REACHES = 4
"""A new track may be a missing one if it starts within this multiple of that one's reach."""
_DOUBT_MARGIN = 0.3
"""Two identities are in doubt if exchanging them would add less than this to the cost."""
_MAX_DAUGHTER_SHARE, _MIN_DAUGHTER_RATIO, _MIN_DAUGHTERS_SHARE = 0.9, 0.35, 0.4
"""Of the mother's size, of the sister's, and of the mother's for both daughters together."""
_WEAK_DAUGHTER_SHARES = 0.4, 0.75
"""If a daughter is weak, both must be closer to half of the mother."""


class Doubt(NamedTuple):
    """A reason to check a track's identity in one frame."""

    track: int
    other_track: int
    """The track that it may be confused with, or 0."""
    reason: str
    x: float
    y: float
    """The centre of the top left pixel is (0, 0)."""


class _Track(NamedTuple):
    id: int
    parent: int
    last: Detection
    velocity: np.ndarray
    """(x, y) in pixels a frame."""
    age: int = 1
    """The number of frames in which it was seen."""
    gap: int = 0
    """The number of frames since then."""


@dataclass(frozen=True)
class _State:
    tracks: tuple[_Track, ...] = ()
    last_id: int = 0
    steps: tuple[float, ...] = ()
    """The median step of each recent frame, in pixels."""
    momentum: tuple[float, ...] = (0.0, 0.0)
    """Fading sums of each step times the velocity before it, and of that velocity squared."""
    frame: int = -1

    @property
    def persistence(self) -> float:
        """The share of its velocity that an object keeps: near 1 for running animals, and 0 for a random walk."""
        return float(np.clip(self.momentum[0] / self.momentum[1], 0, 1)) if self.momentum[1] else 0.0


class Tracker:
    """Gives the objects of consecutive frames their track ids. It remembers only the tracks that may continue.

    With a number of `animals`, the ids are 1 to that number, no track ends or divides, and surplus objects are dropped.
    """

    def __init__(self, animals: int | None = None) -> None:
        if animals is not None and animals < 1:
            raise InputError(
                f"--animals {animals} leaves nothing to track", "Give the number of animals, or leave it out."
            )
        self.animals = animals
        self.doubts: list[Doubt] = []
        """Those of the frame that was linked last."""
        self._state = self._previous = _State()

    def link(
        self, objects: Objects, frame: int | None = None, ahead: Sequence[Objects] = (), threshold: float = 0.0
    ) -> Objects:
        """Return the next frame's objects with `track_ids`, which count from 1, and the column `PARENT_TRACK`.

        Frame numbers may skip, and a call with the same number as the last one replaces it. `ahead` has the objects of
        up to `FRAMES_AHEAD` later frames. A mask whose score is below `threshold` is kept only if it continues a track.
        """
        if frame != self._state.frame:
            self._previous = self._state
        state = self._previous
        frame = state.frame + 1 if frame is None else frame
        if skipped := frame - state.frame - 1:
            state = replace(state, tracks=tuple(track._replace(gap=track.gap + skipped) for track in state.tracks))
        linking = _Frame(state, objects, self.animals, threshold)
        linking.continue_tracks()
        if self.animals is None and objects.masks is not None:
            linking.find_divisions(ahead)
        state, tracks = linking.finish()
        self._state, self.doubts = replace(state, frame=frame), linking.doubts
        ids, parents = np.array([(track.id, track.parent) for track in tracks.values()], np.int64).reshape(-1, 2).T
        kept = objects[list(tracks)]
        return replace(kept, track_ids=ids, columns={**kept.columns, PARENT_TRACK: parents})

    def state_dict(self) -> dict[str, Any]:
        """Return what `load_state_dict` needs to continue with the same results, as values that JSON can store."""
        tracks = [
            [number, parent, last.to_json(), velocity.tolist(), age, gap]
            for number, parent, last, velocity, age, gap in self._state.tracks
        ]
        return vars(self._state) | {"tracks": tracks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        tracks = tuple(
            _Track(number, parent, Detection.from_json(last), np.array(velocity), age, gap)
            for number, parent, last, velocity, age, gap in state["tracks"]
        )
        self._state = self._previous = _State(
            tracks, state["last_id"], tuple(state["steps"]), tuple(state["momentum"]), state["frame"]
        )


def _list_centres(detections: Sequence[Detection]) -> np.ndarray:
    return np.array([detection.centre for detection in detections]).reshape(-1, 2)


def _find_nearest(points: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    """Return (len(points), n) indices of the nearest n <= `count` of `others`, the nearest first."""
    from scipy.spatial import KDTree

    if not len(points) or not len(others):
        return np.empty((len(points), 0), np.intp)
    return KDTree(others).query(points, list(range(1, min(count, len(others)) + 1)))[1]


def _measure_reach(track: _Track, typical_step: float) -> float:
    """Return how far from its expected place a track's object may be."""
    motion = max(_REACH_IN_STEPS * typical_step, float(np.hypot(*track.velocity)))
    return track.last.size + motion * min(track.gap + 1, _MAX_GAP) ** 0.5


class _Frame:
    """The linking of one frame. Tracks are named by their index in the state, and objects by their row."""

    def __init__(self, state: _State, objects: Objects, animals: int | None, threshold: float) -> None:
        self._state, self._tracks, self._animals = state, state.tracks, animals
        self._found, self._scores = list_detections(objects), objects.scores
        self._is_weak = np.zeros(len(objects), bool) if objects.scores is None else objects.scores < threshold
        self._centres = _list_centres(self._found)
        self._row_of: dict[int, int] = {}
        self._mother_of: dict[int, int] = {}
        self.doubts: list[Doubt] = []
        kept = state.persistence
        self._steps = [
            track.velocity * sum(kept**n for n in range(1, min(track.gap, _MAX_GAP) + 2)) for track in self._tracks
        ]
        """Each track's expected motion since it was seen."""
        self._places = _list_centres([track.last for track in self._tracks]) + np.reshape(self._steps, (-1, 2))
        are_lone = bool(self._found) and all(found.is_seen.sum() == 1 for found in self._found)
        self._nearest = _find_nearest(
            self._places, self._centres, _NEIGHBOURS * (len(self._found[0].points) if are_lone else 1)
        )
        self._step = self._measure_typical_step()
        typical = median_low(state.steps) if state.steps else 0.0
        # One object that leaves while another comes is no evidence of motion, but many that move at once are.
        if not state.steps or min(len(self._tracks), len(self._found)) >= _MIN_CROWD:
            typical = max(typical, self._step or 0.0)
        self._reaches = [_measure_reach(track, typical) for track in self._tracks]

    def _measure_typical_step(self) -> float | None:
        """Return the median distance between the tracks and objects that are each other's nearest, if there are any."""
        recent = [index for index, track in enumerate(self._tracks) if not track.gap]
        if not recent or not self._found:
            return None
        places, rows = _list_centres([self._tracks[index].last for index in recent]), self._nearest[recent, 0]
        are_mutual = _find_nearest(self._centres, self._places[recent], 1)[rows, 0] == np.arange(len(recent))
        return (
            median_low(np.hypot(*(self._centres[rows] - places)[are_mutual].T).tolist()) if are_mutual.any() else None
        )

    def _compare(self, index: int, row: int) -> tuple[float, float]:
        """Return the distance of an object from a track, as a share of the track's reach, and the cost of the pair."""
        track, found, step = self._tracks[index], self._found[row], self._steps[index]
        distance = track.last.measure_distance(found, step) / self._reaches[index]
        cost = distance + _GAP_COST * bool(track.gap) + _CLASS_COST * (found.class_index != track.last.class_index)
        # A fragment of an object may have started a track, which must not take the whole object from its old one.
        cost += _YOUTH_COST / track.age
        if found.mask is None:
            missed = np.count_nonzero(track.last.is_seen & ~found.is_seen) / np.count_nonzero(track.last.is_seen)
            return distance, cost + distance + _AMOUNT_COST * missed
        shared = track.last.measure_overlap(found, step) if distance < 1 else 0.0
        cost += 1 - shared / (track.last.amount + found.amount - shared)
        return distance, cost + _AMOUNT_COST * abs(float(np.log(found.amount / track.last.amount)))

    def continue_tracks(self) -> None:
        costs = {}
        for index, rows in enumerate(self._nearest):
            reach = self._reaches[index] + self._tracks[index].last.size
            for row in rows[np.hypot(*(self._centres[rows] - self._places[index]).T) <= reach].tolist():
                distance, cost = self._compare(index, row)
                if self._is_weak[row]:
                    cost += _WEAK_COST if self._tracks[index].age > 1 else np.inf
                if distance <= 1 and cost < _MAX_COST:
                    costs[index, row] = cost
        # Otherwise two pairs with a few stray keypoints would outweigh the one pair of a track with its whole animal.
        shares = {(index, row): self._tracks[index].last.share_points(self._found[row]) for index, row in costs}
        self._pair({pair: (_MAX_COST - cost) * shares[pair] for pair, cost in costs.items()})
        index_of = {row: index for index, row in self._row_of.items()}
        for (index, row), cost in costs.items():
            other, own_row = index_of.get(row), self._row_of.get(index)
            if other is None or own_row is None or index >= other or (other, own_row) not in costs:
                continue
            if cost + costs[other, own_row] - costs[index, own_row] - costs[other, row] < _DOUBT_MARGIN:
                self._doubt(self._tracks[index].id, self._tracks[other].id, "close to another", self._centres[own_row])
        if self._animals is not None:
            self._continue_at_any_distance()

    def _pair(self, gains: dict[tuple[int, int], float]) -> list[list[int]]:
        pairs = np.array(list(gains), np.intp).reshape(-1, 2)
        chosen = pairs[assign(pairs[:, 0], pairs[:, 1], np.array(list(gains.values())))].tolist()
        self._row_of.update(chosen)
        return chosen

    def _list_free_rows(self) -> list[int]:
        """Return the objects that have no track and may start one, the most confident first."""
        taken = {*self._row_of.values(), *self._mother_of}
        order = range(len(self._found)) if self._scores is None else np.argsort(-self._scores, kind="stable").tolist()
        return [row for row in order if row not in taken and not self._is_weak[row]]

    def _continue_at_any_distance(self) -> None:
        """Give the missing animals the objects that are left, once every animal has a track."""
        assert self._animals is not None
        missing = [index for index in range(len(self._tracks)) if index not in self._row_of]
        rows = self._list_free_rows()[: len(missing) + self._animals - len(self._tracks)]
        costs = {(index, row): self._compare(index, row)[1] for index in missing for row in rows}
        gains = {pair: 1 / (1 + cost) for pair, cost in costs.items() if np.isfinite(cost)}
        if len(rows) > self._animals - len(self._tracks):
            for index, row in self._pair(gains):
                self._doubt(self._tracks[index].id, 0, "far from where it was", self._centres[row])

    def find_divisions(self, ahead: Sequence[Objects]) -> None:
        """Find the tracks whose object has become two smaller ones, on either side of its place."""
        free, candidates = set(range(len(self._found))) - set(self._row_of.values()), []
        for index, track in enumerate(self._tracks):
            own = self._row_of.get(index)
            rows = [
                row
                for row in self._nearest[index].tolist()
                if row in free and (track.age > 1 or not self._is_weak[row])
            ]
            pairs = combinations(rows, 2) if own is None else [(own, row) for row in rows]
            if track.gap <= 1:
                candidates += [(cost, index, pair) for pair in pairs if (cost := self._cost_division(index, pair)) < 1]
        later = [_list_centres(list_detections(objects)) for objects in ahead if candidates and len(objects)]
        successors = [_find_nearest(self._centres, centres, 1)[:, 0] for centres in later]
        divided = set()
        for _, index, pair in sorted(candidates):
            # The two parts of a mask that was split by mistake soon have the same nearest object.
            stay_apart = all(nearest[pair[0]] != nearest[pair[1]] for nearest in successors)
            if stay_apart and index not in divided and self._mother_of.keys().isdisjoint(pair):
                divided.add(index)
                self._row_of.pop(index, None)
                self._mother_of |= dict.fromkeys(pair, index)

    def _cost_division(self, index: int, pair: tuple[int, int]) -> float:
        """Return a cost that is below 1 if two objects can be the daughters of a track."""
        mother, step, reach = self._tracks[index].last, self._steps[index], self._reaches[index]
        daughters = [self._found[row] for row in pair]
        small, large = sorted(daughter.amount / mother.amount for daughter in daughters)
        if large > _MAX_DAUGHTER_SHARE or small < _MIN_DAUGHTER_RATIO * large or small + large < _MIN_DAUGHTERS_SHARE:
            return np.inf
        if self._is_weak[list(pair)].any() and not _WEAK_DAUGHTER_SHARES[0] < small <= large < _WEAK_DAUGHTER_SHARES[1]:
            return np.inf
        offset = float(np.hypot(*(self._centres[list(pair)].mean(axis=0) - self._places[index])))
        farthest = max(mother.measure_distance(daughter, step) for daughter in daughters)
        return max(2 * offset, farthest / 2) / reach

    def finish(self) -> tuple[_State, dict[int, _Track]]:
        """Return the state after this frame, and the track of each row that has one, in the order of the rows."""
        state, by_row = self._state, {}
        products, squares = (_MOTION_MEMORY * total for total in state.momentum)
        for index, row in self._row_of.items():
            track, found = self._tracks[index], self._found[row]
            velocity = track.last.measure_step(found) / (track.gap + 1)
            if track.gap >= _DOUBTFUL_GAP:
                self._doubt(track.id, 0, "found again", found.centre)
            if not track.gap:
                products += float(velocity @ track.velocity)
                squares += float(track.velocity @ track.velocity)
            velocity = (velocity + track.velocity) / 2 if track.age > 1 else velocity
            by_row[row] = _Track(track.id, track.parent, found.complete_from(track.last), velocity, track.age + 1)
        ended = {*self._row_of, *self._mother_of.values()}
        missing = [index for index in range(len(self._tracks)) if index not in ended]
        last_id = state.last_id
        new_rows = [*self._mother_of, *self._list_free_rows()]
        for row, nearest in zip(
            new_rows, _find_nearest(self._centres[new_rows], self._places[missing], 1), strict=True
        ):
            if last_id == self._animals:
                self._doubt(0, 0, "surplus object left out", self._centres[row])
                continue
            last_id += 1
            parent = self._tracks[self._mother_of[row]].id if row in self._mother_of else 0
            by_row[row] = _Track(last_id, parent, self._found[row], np.zeros(2))
            if missing and not parent:
                index = missing[nearest[0]]
                if np.hypot(*(self._places[index] - self._centres[row])) < _DOUBTFUL_REACHES * self._reaches[index]:
                    self._doubt(last_id, self._tracks[index].id, "new while another is missing", self._centres[row])
        waiting = [self._tracks[index] for index in missing if self._may_return(index, by_row)]
        tracks = [*by_row.values(), *(track._replace(gap=track.gap + 1) for track in waiting)]
        steps = state.steps if self._step is None else (*state.steps, self._step)[-_RECENT_FRAMES:]
        tracks.sort(key=lambda track: track.id)
        return _State(tuple(tracks), last_id, steps, (products, squares)), dict(sorted(by_row.items()))

    def _may_return(self, index: int, by_row: dict[int, _Track]) -> bool:
        """Return whether to keep a track that has no object in this frame."""
        track = self._tracks[index]
        for row in self._nearest[index].tolist():
            covers = 2 * track.last.measure_overlap(self._found[row], self._steps[index]) > track.last.amount
            if covers and row in by_row and track.gap < min(track.age - 1, _MAX_COVERED_GAP):
                self._doubt(track.id, by_row[row].id, "merged with another", self._places[index])
                return True
        return self._animals is not None or track.gap < _MAX_GAP

    def _doubt(self, track: int, other_track: int, reason: str, place: np.ndarray) -> None:
        x, y = (place - 0.5).round(1).tolist()
        self.doubts.append(Doubt(track, other_track, reason, x, y))
