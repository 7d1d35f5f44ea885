"""Stitching whole objects from the fragments that tiles, or the views of test-time augmentation, have detected.

Fragments from two tiles are linked if their masks agree where the tiles overlap. Links join fragments into groups.
The tiles then vote on the mask, the class and the score of each group.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from anysize.geometry import Size, Window
from anysize.structures.boxes import find_overlaps, shared_box_areas, windows_to_boxes
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.raster import split_into_blocks

EDGE_MARGIN = 4
"""When a tile's edge cuts an object, networks end its mask up to this many pixels before the edge."""
FRAGMENTS_AT_ONCE = 10_000
_MIN_AGREEMENT = 0.5
"""The IoU that links two fragments, or the fraction of a cut fragment that the other must cover."""
_SEAM_WIDTH = 2
"""Tiles that do not overlap are compared on this many pixels at each side of their seam."""
_FULL_VOTE_DISTANCE = 64
"""A tile's vote grows with the distance from its edge, up to this many pixels."""
_CUT_FRAGMENT_WEIGHT = 0.25
_BLOCK_SIDE = 1024

Fragment = tuple[int, int]
"""The index of a tile, and the index of an object among that tile's detections."""
FragmentGroup = dict[int, list[int]]
"""The fragments of one object, as lists of object indices by tile index."""
_Stitched = tuple[CroppedMask, int, float]
"""An object's mask, class and score."""


@dataclass(frozen=True, eq=False)
class TileDetections:
    """The objects that the tile at `window` detected, in the coordinates of the whole image."""

    window: Window
    image_size: Size
    objects: Objects

    @cached_property
    def inner_edges(self) -> np.ndarray:
        """The tile as (left, top, right, bottom), with infinity for the image's edges, which cut nothing off."""
        edges = _to_boxes([self.window])[0]
        height, width = self.image_size
        return np.where(edges == (0, 0, width, height), (-np.inf, -np.inf, np.inf, np.inf), edges)

    @cached_property
    def is_cut(self) -> np.ndarray:
        """(N,) bool, true for the objects that may continue beyond the tile."""
        return _distance_inside(self.objects.boxes, self.inner_edges) < EDGE_MARGIN

    def score(self, index: int) -> float:
        assert self.objects.scores is not None
        return float(self.objects.scores[index])


class _Link(NamedTuple):
    strength: float
    first: Fragment
    second: Fragment


def stitch(tiles: Sequence[TileDetections], min_score: float) -> Objects:
    """Return each object that reaches `min_score` once, in the coordinates of the image."""
    if len(tiles) == 1:
        objects = tiles[0].objects
        assert objects.scores is not None
        return objects[objects.scores >= min_score]
    neighbours = _find_neighbours(tiles)
    return _collect(_vote(tiles, neighbours, _group_fragments(tiles, neighbours), min_score))


def stitch_lines(lines: Iterable[list[TileDetections]], starts: Sequence[int], axis: int, min_score: float) -> Objects:
    """Stitch rows (`axis` 0) or columns (`axis` 1) of tiles that begin at `starts`, with only a few in memory."""

    def stitch_finished() -> Iterator[_Stitched]:
        tiles: list[TileDetections] = []
        carried_over = 0
        for line, next_start in zip(lines, (*starts[1:], math.inf), strict=True):
            tiles += line
            # Fragments that are carried over are compared again, so wait until they are a small part of the work.
            if next_start < math.inf and _count_fragments(tiles) < max(FRAGMENTS_AT_ONCE, 3 * carried_over):
                continue
            neighbours = _find_neighbours(tiles)
            unfinished = {index for index, tile in enumerate(tiles) if tile.window.slices[axis].stop >= next_start}
            groups = _group_fragments(tiles, neighbours, unfinished)
            yield from _vote(tiles, neighbours, groups, min_score)
            tiles = _remove_groups(tiles, neighbours, groups, unfinished)
            carried_over = _count_fragments(tiles)

    return _collect(stitch_finished())


def _count_fragments(tiles: Sequence[TileDetections]) -> int:
    return sum(len(tile.objects) for tile in tiles)


def _remove_groups(
    tiles: Sequence[TileDetections], neighbours: list[list[int]], groups: list[FragmentGroup], unfinished: set[int]
) -> list[TileDetections]:
    """Return the tiles without these fragments. An empty tile stays while it may still vote on a neighbour's object."""
    remains = [np.ones(len(tile.objects), bool) for tile in tiles]
    for group in groups:
        for tile, indices in group.items():
            remains[tile][indices] = False
    active = (tile for tile in range(len(tiles)) if remains[tile].any() or tile in unfinished)
    needed = {neighbour for tile in active for neighbour in neighbours[tile]}
    return [replace(tiles[tile], objects=tiles[tile].objects[remains[tile]]) for tile in sorted(needed)]


def _collect(objects: Iterable[_Stitched]) -> Objects:
    """Build the table with at most one unpacked mask in memory."""
    classes, scores = array("q"), array("d")

    def split_off_masks() -> Iterator[CroppedMask]:
        for mask, label, score in objects:
            classes.append(label)
            scores.append(score)
            yield mask

    return Objects.of(split_off_masks(), classes, scores=scores)


def _to_boxes(windows: Sequence[Window]) -> np.ndarray:
    return windows_to_boxes(np.array(windows).reshape(-1, 4))


def _distance_inside(boxes: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return each box's distance from `edges`, negative if it crosses them. Both are (..., 4), and they broadcast."""
    return np.minimum(boxes[..., :2] - edges[..., :2], edges[..., 2:] - boxes[..., 2:]).min(axis=-1)


def _find_neighbours(tiles: Sequence[TileDetections]) -> list[list[int]]:
    """Return, for each tile, the indices of the tiles that overlap or touch it, including itself."""
    boxes = _to_boxes([tile.window for tile in tiles])
    indices, neighbours = find_overlaps(boxes + np.array([-1, -1, 1, 1]), boxes)
    return [part.tolist() for part in np.split(neighbours, np.flatnonzero(np.diff(indices)) + 1)]


def _group_fragments(
    tiles: Sequence[TileDetections], neighbours: list[list[int]], unfinished: Container[int] = ()
) -> list[FragmentGroup]:
    """Group the fragments by object, leaving out all that are linked to an `unfinished` tile and so may still grow.

    The strongest links are followed first. A link is skipped if it would join two objects that one tile detected
    separately, so that a low-confidence mask over both cannot merge them.
    """
    links = [link for pair in _pair_tiles(tiles, neighbours) for link in _link_fragments(tiles, *pair)]
    fragments = [(tile, index) for tile in range(len(tiles)) for index in range(len(tiles[tile].objects))]
    pending = _follow_links([fragment for fragment in fragments if fragment[0] in unfinished], links)
    groups = {(tile, index): {tile: [index]} for tile, index in fragments if (tile, index) not in pending}
    for link in sorted((link for link in links if link.first not in pending), reverse=True):
        small, large = sorted((groups[link.first], groups[link.second]), key=len)
        if small is large:
            continue
        same_tile = ((tile, pair) for tile, indices in small.items() for pair in product(indices, large.get(tile, ())))
        if all(_may_be_one_object(tiles[tile], *pair) for tile, pair in same_tile):
            for tile, indices in small.items():
                large.setdefault(tile, []).extend(indices)
                groups.update(((tile, index), large) for index in indices)
    # The fragments of one object share one dictionary, so list each dictionary once.
    return list({id(group): group for group in groups.values()}.values())


def _pair_tiles(tiles: Sequence[TileDetections], neighbours: list[list[int]]) -> Iterator[tuple[int, int]]:
    """Yield the pairs of tiles that overlap, and those that touch along a seam that no third tile covers."""
    overlaps = [
        {other for other in near if tile.window.intersect(tiles[other].window).area}
        for tile, near in zip(tiles, neighbours, strict=True)
    ]
    for first, near in enumerate(neighbours):
        for second in near:
            if first < second and (second in overlaps[first] or overlaps[first].isdisjoint(overlaps[second])):
                yield first, second


def _link_fragments(tiles: Sequence[TileDetections], first: int, second: int) -> Iterator[_Link]:
    """Yield the pairs of fragments whose masks agree in the area that both tiles cover."""
    tile, other = tiles[first], tiles[second]
    parts, other_parts = _clip_to_overlap(tile, other.window), _clip_to_overlap(other, tile.window)
    boxes = (_to_boxes([part.window for _, part in side]) for side in (parts, other_parts))
    for row, other_row in zip(*find_overlaps(*boxes), strict=True):
        (index, part), (other_index, other_part) = parts[row], other_parts[other_row]
        if not (shared := part.shared_area(other_part)):
            continue
        areas, cuts = (part.area, other_part.area), (tile.is_cut[index], other.is_cut[other_index])
        iou = shared / (sum(areas) - shared)
        same_class = bool(tile.objects.classes[index] == other.objects.classes[other_index])
        # A tile that sees only part of an object may misclassify it, or detect two arms of it as two objects.
        is_part = any(is_cut and shared >= _MIN_AGREEMENT * area for is_cut, area in zip(cuts, areas, strict=True))
        if (iou >= _MIN_AGREEMENT and (same_class or any(cuts))) or (same_class and is_part):
            strength = iou * math.sqrt(tile.score(index) * other.score(other_index))
            yield _Link(strength if same_class else strength / 2, (first, index), (second, other_index))


def _clip_to_overlap(tile: TileDetections, other: Window) -> list[tuple[int, CroppedMask]]:
    """Return (index, mask) for the tile's objects, clipped to its overlap with `other`.

    If the two tiles only touch, the masks along their seam are projected onto a line one pixel wide.
    """
    strip = shared = tile.window.intersect(other)
    seam_axis = None if shared.area else int(shared.height > 0)
    if seam_axis == 0:
        strip = tile.window.intersect(shared._replace(top=shared.top - _SEAM_WIDTH, height=2 * _SEAM_WIDTH))
    elif seam_axis == 1:
        strip = tile.window.intersect(shared._replace(left=shared.left - _SEAM_WIDTH, width=2 * _SEAM_WIDTH))
    parts = []
    for index in tile.objects.find_overlapping(strip).tolist():
        if part := tile.objects.patch(index).clip(strip):
            if seam_axis is not None:
                line = part.mask.max(axis=seam_axis, keepdims=True)
                corner = (part.window.top, shared.left) if seam_axis == 1 else (shared.top, part.window.left)
                part = CroppedMask(Window(*corner, *line.shape), line)
            parts.append((index, part))
    return parts


def _follow_links(fragments: list[Fragment], links: Sequence[_Link]) -> set[Fragment]:
    """Return these fragments and all that are connected to them."""
    linked = defaultdict(list)
    for link in links:
        linked[link.first].append(link.second)
        linked[link.second].append(link.first)
    found, stack = set(), list(fragments)
    while stack:
        fragment = stack.pop()
        found.add(fragment)
        stack += linked.pop(fragment, ())
    return found


def _may_be_one_object(tile: TileDetections, first: int, second: int) -> bool:
    """Return whether two objects of one tile may meet outside it. If they touch inside it, they are distinct."""
    if not (tile.is_cut[first] and tile.is_cut[second]):
        return False
    window, mask = tile.objects.patch(first)
    shifted = np.lib.stride_tricks.sliding_window_view(np.pad(mask, 2), (mask.shape[0] + 2, mask.shape[1] + 2))
    mask = np.asarray(shifted.any((0, 1)))
    dilated = CroppedMask(Window(window.top - 1, window.left - 1, *mask.shape), mask)
    return not dilated.shared_area(tile.objects.patch(second))


def _vote(
    tiles: Sequence[TileDetections], neighbours: list[list[int]], groups: list[FragmentGroup], min_score: float
) -> Iterator[_Stitched]:
    edges = np.array([tile.inner_edges for tile in tiles])
    for group in groups:
        if mask := _vote_on_mask(tiles, group):
            near = neighbours[next(iter(group))]
            distances = _distance_inside(_to_boxes([mask.window]), edges[near])
            label, score = _vote_on_class(tiles, group, dict(zip(near, distances.tolist(), strict=True)))
            if score >= min_score and score > 0:
                yield mask, label, score


def _vote_on_mask(tiles: Sequence[TileDetections], group: FragmentGroup) -> CroppedMask | None:
    """Let each tile of the group vote for or against each pixel that it covers."""
    scores = {tile: max(map(tiles[tile].score, indices)) for tile, indices in group.items()}
    # A tile has no vote if its score is less than half that of a tile that saw the whole object.
    best_uncut = max((scores[tile] for tile in group if not tiles[tile].is_cut[group[tile][0]]), default=0)
    voters = [tile for tile in group if scores[tile] >= best_uncut / 2]
    if len(voters) == 1:
        return tiles[voters[0]].objects.patch(group[voters[0]][0])
    boxes = windows_to_boxes(np.concatenate([tiles[tile].objects.windows[group[tile]] for tile in voters]))
    (left, top), (right, bottom) = boxes[:, :2].min(axis=0).tolist(), boxes[:, 2:].max(axis=0).tolist()
    bounds = Window.between(top, left, bottom, right)
    voter_boxes = _to_boxes([tiles[tile].window for tile in voters])
    mask = np.zeros(bounds.size, bool)
    for block in split_into_blocks(bounds, _BLOCK_SIDE):
        votes = np.zeros(block.size, np.float32)
        for index in np.flatnonzero(shared_box_areas(_to_boxes([block]), voter_boxes)):
            voter = voters[index]
            tile, indices = tiles[voter], group[voter]
            covered = block.intersect(tile.window)
            signs = np.full(covered.size, -1, np.float32)
            for fragment in map(tile.objects.patch, indices):
                shared = fragment.window.intersect(covered)
                signs[shared.relative_to(covered).slices][fragment.part(shared)] = 1
            weight = scores[voter] * (_CUT_FRAGMENT_WEIGHT if tile.is_cut[indices[0]] else 1)
            votes[covered.relative_to(block).slices] += signs * _distance_from_edges(tile, covered) * weight
        mask[block.relative_to(bounds).slices] = votes > 0
    return CroppedMask.tight(mask, top, left)


def _distance_from_edges(tile: TileDetections, window: Window) -> np.ndarray:
    """Return each pixel's distance from the tile's inner edges, up to _FULL_VOTE_DISTANCE, as (h, w) float32."""
    left, top, right, bottom = tile.inner_edges
    rows, columns = np.arange(window.top, window.bottom) + 0.5, np.arange(window.left, window.right) + 0.5
    vertical = np.minimum(np.minimum(rows - top, bottom - rows), _FULL_VOTE_DISTANCE)
    return np.minimum.outer(vertical, np.minimum(columns - left, right - columns), dtype=np.float32)


def _vote_on_class(
    tiles: Sequence[TileDetections], group: FragmentGroup, distances: dict[int, float]
) -> tuple[int, float]:
    """Return the object's class and score. `distances` gives its distance from the edge of each nearby tile.

    The tiles that contain the whole object decide, and one that detected nothing there votes 0. This removes the
    slivers that other tiles report along their edges. If no tile contains it, the fragments are weighted by area.
    """
    weights = {
        tile: min(distance, _FULL_VOTE_DISTANCE) for tile, distance in distances.items() if distance >= EDGE_MARGIN
    }
    if weights:
        votes = [(tile, group[tile][0], weight) for tile, weight in weights.items() if tile in group]
        total = sum(weights.values())
    else:
        votes = [(tile, index, tiles[tile].objects.patch(index).area) for tile in group for index in group[tile]]
        total = sum(weight for *_, weight in votes)
    sums: dict[int, float] = defaultdict(float)
    for tile, index, weight in votes:
        sums[int(tiles[tile].objects.classes[index])] += tiles[tile].score(index) * weight
    label = max(sums, key=sums.__getitem__, default=0)
    return label, min(sums[label] / total, 1)
