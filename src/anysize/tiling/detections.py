"""What each tile saw, and which of those fragments belong to one object."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from anysize.geometry import Size, Window
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.overlaps import corners, overlapping

EDGE_MARGIN = 4
"""Networks end the mask of an object that a tile cuts up to this many pixels short of the edge."""
_AGREEMENT = 0.5
_SEAM = 2
"""Tiles that do not overlap are compared on this many rows or columns at each side of their seam."""

Fragment = tuple[int, int]
"""Indices of a sighting, and of an object in it."""


@dataclass(frozen=True, eq=False)
class Sighting:
    """The objects that one tile found, in the coordinates of the image of `size` that holds it."""

    window: Window
    size: Size
    objects: Objects

    @cached_property
    def inner_edges(self) -> np.ndarray:
        """The tile as (left, top, right, bottom), with infinity for an edge of the image: that cuts nothing off."""
        window = self.window
        edges = np.array([window.left, window.top, window.right, window.bottom])
        return np.where(edges == (0, 0, *self.size[::-1]), (-np.inf, -np.inf, np.inf, np.inf), edges)

    @cached_property
    def is_cut(self) -> np.ndarray:
        """(N,) bool: whether each object may go on beyond the tile."""
        return clearance(self.objects.boxes, self.inner_edges) < EDGE_MARGIN

    def score(self, index: int) -> float:
        assert self.objects.scores is not None
        return float(self.objects.scores[index])


def clearance(boxes: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """How far boxes lie inside `edges`; negative for one that reaches beyond. Both are (..., 4), and broadcast."""
    return np.minimum(boxes[..., :2] - edges[..., :2], edges[..., 2:] - boxes[..., 2:]).min(axis=-1)


def neighbours(sightings: Sequence[Sighting]) -> list[list[int]]:
    """For each sighting, those whose tiles overlap or adjoin its own, itself included."""
    boxes = corners(np.array([sighting.window for sighting in sightings]))
    ours, theirs = overlapping(boxes + np.array([-1, -1, 1, 1]), boxes)
    return [part.tolist() for part in np.split(theirs, np.flatnonzero(np.diff(ours)) + 1)]


class _Link(NamedTuple):
    """Links sort from the least to the most certain."""

    strength: float
    one: Fragment
    other: Fragment


def _evidence(sighting: Sighting, other: Window) -> dict[int, CroppedMask]:
    """What each object shows in the part of its tile that the tile at `other` saw too, or else along their seam."""
    own = sighting.window
    shared = own.intersect(other)
    seam = None if shared.area else int(shared.height > 0)
    strip = shared
    if seam == 0:
        strip = own.intersect(shared._replace(top=shared.top - _SEAM, height=2 * _SEAM))
    elif seam == 1:
        strip = own.intersect(shared._replace(left=shared.left - _SEAM, width=2 * _SEAM))
    parts = {}
    for index in sighting.objects.touching(strip).tolist():
        if part := sighting.objects.patch(index).clip(strip):
            if seam is not None:
                line = part.mask.max(axis=seam, keepdims=True)
                corner = (part.window.top, shared.left) if seam else (shared.top, part.window.left)
                part = CroppedMask(Window(*corner, *line.shape), line)
            parts[index] = part
    return parts


def _links(sightings: Sequence[Sighting], first: int, second: int) -> Iterator[_Link]:
    """The pairs of fragments that agree where both tiles looked."""
    one, other = sightings[first], sightings[second]
    ours, theirs = list(_evidence(one, other.window).items()), list(_evidence(other, one.window).items())
    boxes = (corners(np.array([part.window for _, part in side]).reshape(-1, 4)) for side in (ours, theirs))
    for row, column in zip(*overlapping(*boxes), strict=True):
        (index, part), (partner, counterpart) = ours[row], theirs[column]
        if not (shared := part.shared_area(counterpart)):
            continue
        areas, cut = (part.area, counterpart.area), (one.is_cut[index], other.is_cut[partner])
        iou = shared / (sum(areas) - shared)
        same_class = bool(one.objects.classes[index] == other.objects.classes[partner])
        # A tile that sees only part of an object may take it for another class, or see two arms of it as two objects.
        is_part = any(is_cut and shared >= _AGREEMENT * area for is_cut, area in zip(cut, areas, strict=True))
        if (iou >= _AGREEMENT and (same_class or any(cut))) or (same_class and is_part):
            strength = iou * math.sqrt(one.score(index) * other.score(partner))
            yield _Link(strength if same_class else strength / 2, (first, index), (second, partner))


def _comparable(sightings: Sequence[Sighting], near: list[list[int]]) -> Iterator[tuple[int, int]]:
    """Pairs of tiles that overlap, and of tiles that adjoin along a seam that no other tile looks across."""
    windows = [sighting.window for sighting in sightings]
    overlaps = [
        {other for other in near[tile] if own.intersect(windows[other]).area} for tile, own in enumerate(windows)
    ]
    for first, others in enumerate(near):
        for second in others:
            if first < second and (second in overlaps[first] or not overlaps[first] & overlaps[second]):
                yield first, second


def _may_be_one(sighting: Sighting, index: int, partner: int) -> bool:
    """Whether two objects of one tile may meet beyond it. If they touch, the tile has told them apart."""
    if not (sighting.is_cut[index] and sighting.is_cut[partner]):
        return False
    window, mask = sighting.objects.patch(index)
    grown = cv2.dilate(np.pad(mask, 1).view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    return not CroppedMask(Window(window.top - 1, window.left - 1, *grown.shape), grown).shared_area(
        sighting.objects.patch(partner)
    )


def _connected(fragments: set[Fragment], links: Sequence[_Link]) -> set[Fragment]:
    """These fragments, and all that a chain of links leads to."""
    partners = defaultdict(list)
    for link in links:
        partners[link.one].append(link.other)
        partners[link.other].append(link.one)
    found, waiting = set(), list(fragments)
    while waiting:
        found.add(fragment := waiting.pop())
        waiting += partners.pop(fragment, ())
    return found


def group(
    sightings: Sequence[Sighting], near: list[list[int]], unfinished: Container[int] = ()
) -> list[dict[int, list[int]]]:
    """Each object as its fragments, by sighting. What may yet be joined through an `unfinished` sighting is left out.

    The most certain links are followed first, and none that would unite what one tile told apart. So a doubtful mask
    over two objects cannot chain them together.
    """
    links = sorted((link for pair in _comparable(sightings, near) for link in _links(sightings, *pair)), reverse=True)
    fragments = [(tile, index) for tile, seen in enumerate(sightings) for index in range(len(seen.objects))]
    undecided = _connected({fragment for fragment in fragments if fragment[0] in unfinished}, links)
    groups = {(tile, index): {tile: [index]} for tile, index in fragments if (tile, index) not in undecided}
    for link in (link for link in links if link.one not in undecided):
        small, large = sorted((groups[link.one], groups[link.other]), key=len)
        if small is large:
            continue
        rivals = ((tile, pair) for tile, own in small.items() for pair in product(own, large.get(tile, ())))
        if all(_may_be_one(sightings[tile], *pair) for tile, pair in rivals):
            for tile, indices in small.items():
                large.setdefault(tile, []).extend(indices)
                groups.update(((tile, index), large) for index in indices)
    return list({id(members): members for members in groups.values()}.values())
