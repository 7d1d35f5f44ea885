"""Locating tiles, and finding those that overlap or touch. Images are given and returned as indices."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from anysize.data.groups.names import group_by
from anysize.geometry import Size
from anysize.structures.raster import Georeference

_TOLERANCE = 1e-3
"""An overlap or a gap of less than this share of a tile's side is a rounding error."""


@dataclass(frozen=True)
class Footprints:
    centres: np.ndarray
    """The (N, 2) centres, in the pixel coordinates of one tile of the same map or scene, or NaN if unknown."""
    overlapping: np.ndarray
    """The (E, 2) pairs that show some of the same ground."""
    touching: np.ndarray
    """The (E, 2) pairs that only share a border."""
    stacks: np.ndarray
    """For each of the N images, the first image with exactly the same footprint. The pairs list only those."""

    def find_overlapping(self, chosen: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the images that overlap some other image in the (N,) mask `chosen`."""
        counts = np.bincount(self.stacks[chosen], minlength=len(chosen))
        reached = np.zeros(len(chosen), bool)
        for one, other in (self.overlapping.T, self.overlapping.T[::-1]):
            reached[other[counts[one] > 0]] = True
        return reached[self.stacks] | (counts[self.stacks] > chosen)

    def for_planes(self, files: Sequence[Sequence[int]]) -> "Footprints":
        """Return the footprints of the images' planes. `files` lists the planes of each of the N images."""
        firsts, total = np.array([planes[0] for planes in files]), sum(map(len, files))
        centres, stacks = np.full((total, 2), np.nan), np.arange(total)
        for planes, centre, stack in zip(files, self.centres, self.stacks, strict=True):
            if np.isfinite(centre).all():
                centres[planes], stacks[planes] = centre, firsts[stack]
        return Footprints(centres, firsts[self.overlapping], firsts[self.touching], stacks)


def find_footprints(
    georeferences: Sequence[Georeference | None],
    sizes: Sequence[Size],
    grids: Sequence[Mapping[int, tuple[int, int]]] = (),
) -> Footprints:
    """Locate images by their georeference, or else by the pixel offsets in their names, as `find_grids` gives them."""
    located = {
        index: georeference
        for index, georeference in enumerate(georeferences)
        if georeference and np.linalg.det(_linear_part(georeference))
    }
    maps = group_by((georeference.crs for georeference in located.values()), located)
    corners = {index: _locate_corners(georeference, sizes[index]) for index, georeference in located.items()}
    mosaics = []
    for members in maps.values():
        # In the pixel coordinates of one tile, the tiles of a rotated map are axis-aligned.
        inverse = np.linalg.inv(_linear_part(located[members[0]]))
        origin = corners[members[0]][0]
        mosaics.append((members, (np.stack([corners[index] for index in members]) - origin) @ inverse.T))
    for tiles in grids:
        if located.keys().isdisjoint(tiles):
            starts = np.array(list(tiles.values()), float)
            sides = np.array([min(sizes[index]) for index in tiles])[:, None]
            if np.median(np.concatenate([np.diff(np.unique(axis)) for axis in starts.T])) > 1:
                mosaics.append((list(tiles), np.stack([starts, starts + sides], axis=1)))
    centres = np.full((len(georeferences), 2), np.nan)
    found = [(np.zeros((0, 2), np.int32), np.zeros(0, bool))]
    stacks = np.arange(len(georeferences))
    for members, points in mosaics:
        centres[members] = points.mean(axis=1)
        for stack in group_by((box.tobytes() for box in points), members).values():
            stacks[stack] = stack[0]
        is_first = stacks[members] == members
        found.append(_find_contacts(np.array(members)[is_first], points[is_first]))
    if len(maps.keys() - {None}) > 1:
        # Tiles in different coordinate systems are compared in longitude and latitude.
        firsts = {crs: [index for index in members if stacks[index] == index] for crs, members in maps.items()}
        pairs, overlap = _find_contacts(*_convert_to_degrees(firsts, corners))
        across = np.array([located[first].crs != located[second].crs for first, second in pairs.tolist()], bool)
        found.append((pairs[across], overlap[across]))
    pairs, overlap = (np.concatenate(parts) for parts in zip(*found, strict=True))
    return Footprints(centres, pairs[overlap], pairs[~overlap], stacks)


def _linear_part(georeference: Georeference) -> np.ndarray:
    return np.nan_to_num(np.reshape(georeference.transform, (2, 3))[:, :2])


def _locate_corners(georeference: Georeference, size: Size) -> np.ndarray:
    """Return the (4, 2) map coordinates of an image's corners."""
    pixels = np.array([(0, 0), (size[1], 0), (0, size[0]), (size[1], size[0])])
    return pixels @ _linear_part(georeference).T + georeference.transform[2::3]


def _convert_to_degrees(
    maps: Mapping[str | None, list[int]], corners: Mapping[int, np.ndarray]
) -> tuple[list[int], np.ndarray]:
    from rasterio.warp import transform

    located, degrees = [], [np.zeros((0, 4, 2))]
    for crs, members in maps.items():
        points = np.concatenate([corners[index] for index in members])
        # A local or missing coordinate system cannot be converted. GDAL's errors share no public base class.
        with suppress(Exception):
            degrees.append(np.transpose(transform(crs, "EPSG:4326", *points.T)).reshape(-1, 4, 2))
            located += members
    return located, np.concatenate(degrees)


def _find_contacts(members: Sequence[int] | np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the (E, 2) pairs whose bounding boxes of (N, P, 2) points meet, and an (E,) mask of those that overlap."""
    from scipy.spatial import KDTree

    is_finite = np.isfinite(points).all(axis=(1, 2))
    indices, points = np.array(members, np.int32)[is_finite], points[is_finite]
    pairs, overlaps = [np.zeros((0, 2), np.int32)], [np.zeros(0, bool)]
    low, high = points.min(axis=1), points.max(axis=1)
    centres, sides = (low + high) / 2, (high - low).max(axis=1)
    tree = KDTree(centres)
    for start in range(0, len(points), 1024):
        part = slice(start, start + 1024)
        # This radius reaches every box that meets a box and is not larger than it.
        near = tree.query_ball_point(centres[part], sides[part] * (1 + 2 * _TOLERANCE), p=np.inf)
        first, second = np.repeat(np.arange(len(points))[part], list(map(len, near))), np.concatenate(near)
        depth = (np.minimum(high[first], high[second]) - np.maximum(low[first], low[second])).min(axis=1)
        depth /= np.minimum(sides[first], sides[second])
        is_larger = (sides[first] > sides[second]) | ((sides[first] == sides[second]) & (first < second))
        meet = is_larger & (depth > -_TOLERANCE)
        pairs.append(indices[np.stack([first, second], axis=1)[meet]])
        overlaps.append(depth[meet] > _TOLERANCE)
    return np.concatenate(pairs), np.concatenate(overlaps)
