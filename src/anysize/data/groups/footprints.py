"""Where tiles lie, and which of them overlap or touch. Images are given and returned as indices."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from anysize.data.groups.names import group_by
from anysize.geometry import Size
from anysize.structures.raster import Georeference

_TOLERANCE = 1e-3
"""Of a tile's side. Less overlap than this is rounding, and so is a smaller gap."""


@dataclass(frozen=True)
class Footprints:
    centres: np.ndarray
    """(N, 2) in the pixels of one tile of the same map or scene; NaN where the place is not known."""
    overlapping: np.ndarray
    """(E, 2) pairs that show some of the same ground."""
    touching: np.ndarray
    """(E, 2) pairs that only share a border."""
    stacks: np.ndarray
    """(N,) the first image with the very same footprint. Only that one is paired with the neighbours."""

    def find_overlapping(self, chosen: np.ndarray) -> np.ndarray:
        """(N,) bool: the images that overlap one of (N,) bool `chosen` other than themselves."""
        counts = np.bincount(self.stacks[chosen], minlength=len(chosen))
        reached = np.zeros(len(chosen), bool)
        for one, other in (self.overlapping.T, self.overlapping.T[::-1]):
            reached[other[counts[one] > 0]] = True
        return reached[self.stacks] | (counts[self.stacks] > chosen)


def find_footprints(
    places: Sequence[Georeference | None], sizes: Sequence[Size], grids: Sequence[Mapping[int, tuple[int, int]]] = ()
) -> Footprints:
    """From georeference, or else from the pixel offsets in the names of each of `grids`."""
    placed = {index: place for index, place in enumerate(places) if place and np.linalg.det(_matrix(place))}
    maps = group_by((place.crs for place in placed.values()), placed)
    corners = {index: _corners(place, sizes[index]) for index, place in placed.items()}
    layers = []
    for members in maps.values():
        # In the pixels of one tile, the tiles of a rotated map are upright.
        inverse = np.linalg.inv(_matrix(placed[members[0]]))
        layers.append((members, (np.stack([corners[index] for index in members]) - corners[members[0]][0]) @ inverse.T))
    for tiles in grids:
        if placed.keys().isdisjoint(tiles):
            starts = np.array(list(tiles.values()), float)
            sides = np.array([min(sizes[index]) for index in tiles])[:, None]
            if np.median(np.concatenate([np.diff(np.unique(axis)) for axis in starts.T])) > 1:
                layers.append((list(tiles), np.stack([starts, starts + sides], axis=1)))
    centres = np.full((len(places), 2), np.nan)
    found = [(np.zeros((0, 2), np.int32), np.zeros(0, bool))]
    stacks = np.arange(len(places))
    for members, points in layers:
        centres[members] = points.mean(axis=1)
        for stack in group_by((box.tobytes() for box in points), members).values():
            stacks[stack] = stack[0]
        is_first = stacks[members] == members
        found.append(_find_contacts(np.array(members)[is_first], points[is_first]))
    if len(maps.keys() - {None}) > 1:
        firsts = {crs: [index for index in members if stacks[index] == index] for crs, members in maps.items()}
        pairs, overlap = _find_contacts(*_in_degrees(firsts, corners))
        across = np.array([placed[first].crs != placed[second].crs for first, second in pairs.tolist()], bool)
        found.append((pairs[across], overlap[across]))
    pairs, overlap = (np.concatenate(parts) for parts in zip(*found, strict=True))
    return Footprints(centres, pairs[overlap], pairs[~overlap], stacks)


def _matrix(place: Georeference) -> np.ndarray:
    return np.nan_to_num(np.reshape(place.transform, (2, 3))[:, :2])


def _corners(place: Georeference, size: Size) -> np.ndarray:
    """(4, 2) map coordinates."""
    pixels = np.array([(0, 0), (size[1], 0), (0, size[0]), (size[1], size[0])])
    return pixels @ _matrix(place).T + place.transform[2::3]


def _in_degrees(
    maps: Mapping[str | None, list[int]], corners: Mapping[int, np.ndarray]
) -> tuple[list[int], np.ndarray]:
    from rasterio.warp import transform

    placed, degrees = [], [np.zeros((0, 4, 2))]
    for crs, members in maps.items():
        points = np.concatenate([corners[index] for index in members])
        # A local or missing system has no place on the globe. GDAL's errors share no public base class.
        with suppress(Exception):
            degrees.append(np.transpose(transform(crs, "EPSG:4326", *points.T)).reshape(-1, 4, 2))
            placed += members
    return placed, np.concatenate(degrees)


def _find_contacts(members: Sequence[int] | np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(E, 2) pairs of members whose boxes around (N, P, 2) points meet, and (E,) whether they overlap."""
    from scipy.spatial import KDTree

    is_finite = np.isfinite(points).all(axis=(1, 2))
    indices, points = np.array(members, np.int32)[is_finite], points[is_finite]
    pairs, overlaps = [np.zeros((0, 2), np.int32)], [np.zeros(0, bool)]
    low, high = points.min(axis=1), points.max(axis=1)
    centres, sides = (low + high) / 2, (high - low).max(axis=1)
    tree = KDTree(centres)
    for start in range(0, len(points), 1024):
        part = slice(start, start + 1024)
        # A box finds all that meet it and are not larger.
        near = tree.query_ball_point(centres[part], sides[part] * (1 + 2 * _TOLERANCE), p=np.inf)
        first, second = np.repeat(np.arange(len(points))[part], list(map(len, near))), np.concatenate(near)
        depth = (np.minimum(high[first], high[second]) - np.maximum(low[first], low[second])).min(axis=1)
        depth /= np.minimum(sides[first], sides[second])
        is_larger = (sides[first] > sides[second]) | ((sides[first] == sides[second]) & (first < second))
        meet = is_larger & (depth > -_TOLERANCE)
        pairs.append(indices[np.stack([first, second], axis=1)[meet]])
        overlaps.append(depth[meet] > _TOLERANCE)
    return np.concatenate(pairs), np.concatenate(overlaps)
