"""Whole objects from the fragments that tiles, or the views of test-time augmentation, found."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from anysize.geometry import Window
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.overlaps import corners, shared_box_areas
from anysize.structures.raster import blocks
from anysize.tiling.detections import EDGE_MARGIN, Sighting, clearance, group, neighbours

_AMPLE_CONTEXT = 64
"""A tile is trusted more the further from its edge it looks, up to this many pixels."""
_TRUST_IN_CUT = 0.25
_BLOCK_SIDE = 1024
FRAGMENTS_AT_ONCE = 10_000

Members = dict[int, list[int]]
"""One object's fragments: for each sighting, indices of its objects."""
_Voted = tuple[CroppedMask, int, float]
"""An object's mask, class and score."""


def join(sightings: Sequence[Sighting], min_score: float) -> Objects:
    """Each object once, in the sightings' coordinates."""
    if len(sightings) == 1:
        objects = sightings[0].objects
        assert objects.scores is not None
        return objects[objects.scores >= min_score]
    near = neighbours(sightings)
    return _gathered(_voted(sightings, near, group(sightings, near), min_score))


def join_lines(lines: Iterable[list[Sighting]], starts: Sequence[int], axis: int, min_score: float) -> Objects:
    """`join` for rows (`axis` 0) or columns (1) of tiles that begin at `starts`, holding only a few at a time."""

    def voted() -> Iterator[_Voted]:
        held: list[Sighting] = []
        carried = 0
        for line, following in zip(lines, (*starts[1:], math.inf), strict=True):
            held += line
            # What is carried over is compared again, so it must not be the greater part.
            if following < math.inf and _fragments(held) < max(FRAGMENTS_AT_ONCE, 3 * carried):
                continue
            near = neighbours(held)
            unfinished = {tile for tile, seen in enumerate(held) if seen.window.slices[axis].stop >= following}
            groups = group(held, near, unfinished)
            yield from _voted(held, near, groups, min_score)
            held = _rest(held, near, groups, unfinished)
            carried = _fragments(held)

    return _gathered(voted())


def _fragments(sightings: Sequence[Sighting]) -> int:
    return sum(len(seen.objects) for seen in sightings)


def _rest(
    sightings: Sequence[Sighting], near: list[list[int]], groups: list[Members], unfinished: set[int]
) -> list[Sighting]:
    """The sightings without these objects. An empty one stays for as long as it is a witness."""
    left = [np.ones(len(seen.objects), bool) for seen in sightings]
    for members in groups:
        for tile, indices in members.items():
            left[tile][indices] = False
    needed = {other for tile, own in enumerate(left) if own.any() or tile in unfinished for other in near[tile]}
    return [replace(sightings[tile], objects=sightings[tile].objects[left[tile]]) for tile in sorted(needed)]


def _voted(
    sightings: Sequence[Sighting], near: list[list[int]], groups: list[Members], min_score: float
) -> Iterator[_Voted]:
    edges = np.array([sighting.inner_edges for sighting in sightings])
    for members in groups:
        if patch := _vote_mask(sightings, members):
            witnesses = near[next(iter(members))]
            room = clearance(corners(np.array([patch.window])), edges[witnesses])
            label, score = _vote_class(sightings, members, dict(zip(witnesses, room.tolist(), strict=True)))
            if score >= min_score and score > 0:
                yield patch, label, score


def _gathered(objects: Iterable[_Voted]) -> Objects:
    classes, scores = array("q"), array("d")

    def patches() -> Iterator[CroppedMask]:
        for patch, label, score in objects:
            classes.append(label)
            scores.append(score)
            yield patch

    return Objects.of(patches(), classes, scores=scores)


def _context(sighting: Sighting, window: Window) -> np.ndarray:
    """(h, w) float32: how far each pixel of `window` lies from where the tile's sight ends."""
    left, top, right, bottom = sighting.inner_edges
    rows, columns = np.arange(window.top, window.bottom) + 0.5, np.arange(window.left, window.right) + 0.5
    down = np.minimum(np.minimum(rows - top, bottom - rows), _AMPLE_CONTEXT)
    return np.minimum.outer(down, np.minimum(columns - left, right - columns), dtype=np.float32)


def _voters(sightings: Sequence[Sighting], members: Members) -> list[int]:
    """The tiles that found the object. Beside one that saw it whole, a far more doubtful one has no say."""
    scores = {tile: max(map(sightings[tile].score, indices)) for tile, indices in members.items()}
    whole = (scores[tile] for tile, indices in members.items() if not sightings[tile].is_cut[indices[0]])
    least = max(whole, default=0) / 2
    return [tile for tile, score in scores.items() if score >= least]


def _vote_mask(sightings: Sequence[Sighting], members: Members) -> CroppedMask | None:
    """Tiles vote on each pixel that they saw."""
    tiles = _voters(sightings, members)
    if len(tiles) == 1:
        return sightings[tiles[0]].objects.patch(members[tiles[0]][0])
    boxes = corners(np.concatenate([sightings[tile].objects.windows[members[tile]] for tile in tiles]))
    (left, top), (right, bottom) = boxes[:, :2].min(axis=0).tolist(), boxes[:, 2:].max(axis=0).tolist()
    whole = Window.between(top, left, bottom, right)
    tile_boxes = corners(np.array([sightings[tile].window for tile in tiles]))
    mask = np.zeros(whole.size, bool)
    for block in blocks(whole, _BLOCK_SIDE):
        votes = np.zeros(block.size, np.float32)
        for place in np.flatnonzero(shared_box_areas(corners(np.array([block])), tile_boxes)):
            sighting, indices = sightings[tiles[place]], members[tiles[place]]
            seen = block.intersect(sighting.window)
            says = np.full(seen.size, -1, np.float32)
            for patch in map(sighting.objects.patch, indices):
                shared = patch.window.intersect(seen)
                says[shared.relative_to(seen).slices][patch.part(shared)] = 1
            trust = max(map(sighting.score, indices)) * (_TRUST_IN_CUT if sighting.is_cut[indices[0]] else 1)
            votes[seen.relative_to(block).slices] += says * _context(sighting, seen) * trust
        mask[block.relative_to(whole).slices] = votes > 0
    return CroppedMask.tight(mask, top, left)


def _vote_class(sightings: Sequence[Sighting], members: Members, room: dict[int, float]) -> tuple[int, float]:
    """The object's class and score. `room` is how far it lies inside each tile nearby.

    Tiles that saw all of it decide, and one that found nothing there votes 0: that removes the slivers that other
    tiles report along their edges. Where no tile saw all of it, its fragments vote by their area.
    """
    weights = {tile: min(margin, _AMPLE_CONTEXT) for tile, margin in room.items() if margin >= EDGE_MARGIN}
    if weights:
        ballots = [(tile, members[tile][0], weight) for tile, weight in weights.items() if tile in members]
        total = sum(weights.values())
    else:
        fragments = [(tile, index) for tile, indices in members.items() for index in indices]
        ballots = [(tile, index, sightings[tile].objects.patch(index).area) for tile, index in fragments]
        total = sum(weight for *_, weight in ballots)
    tally: dict[int, float] = {}
    for tile, index, weight in ballots:
        label = int(sightings[tile].objects.classes[index])
        tally[label] = tally.get(label, 0) + sightings[tile].score(index) * weight
    label = max(tally, key=tally.__getitem__, default=0)
    return label, min(tally.get(label, 0) / total, 1)
