"""An object's mask in the form that its file gives it. `to_rle(size)` rasterises it on an image of that size."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from anysize.formats.masks.planes import key_of, open_plane
from anysize.formats.rle import EMPTY, RLE, difference, encode_values, expand_ranges, union
from anysize.geometry import Size, Window
from anysize.io.source import check_fits

MAX_COORDINATE = 1e9
_ELLIPSE_CORNERS = 96
_COCO_UPSAMPLING = 5
"""pycocotools traces polygons on a grid that is this much finer than the pixels."""


def parse_points(values: Any) -> np.ndarray:
    """Return (N, 2) float64 from flat or nested numbers. Raises ValueError for anything else."""
    array = np.array(values, np.float64)
    if array.ndim > 1 and array.shape[-1] != 2:
        raise ValueError(f"points have {array.shape[-1]} numbers each")
    if not (np.abs(array) <= MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number, or is too large")
    return array.reshape(-1, 2)


def bound_readable(values: Any) -> np.ndarray | None:
    """Return the (2, 2) box around the readable corners of a malformed polygon, or None if they span no area.

    `values` has x and y in turn, in flat or nested lists.
    """
    corners, lists = [], [values] if isinstance(values, list) else []
    while lists:
        items = lists.pop()
        lists += [item for item in items if isinstance(item, list)]
        for pair in zip(items[::2], items[1::2], strict=False):
            if all(isinstance(value, int | float) and abs(value) <= MAX_COORDINATE for value in pair):
                corners.append(pair)
    if not corners or not np.ptp(corners, axis=0).all():
        return None
    return np.array([np.min(corners, axis=0), np.max(corners, axis=0)], np.float64)


@dataclass(frozen=True, slots=True, eq=False)
class Polygons:
    parts: list[list[np.ndarray]]
    """Each part is an outer ring and then its holes. A ring is (N, 2) corners (x, y), with pixel centres at +0.5."""
    by_centre: bool = False
    """A pixel is inside if its centre is, as in GDAL. Otherwise the pixels are exactly those of pycocotools."""

    @classmethod
    def from_rings(cls, rings: Sequence[np.ndarray]) -> "Polygons":
        return cls([[ring] for ring in rings])

    @classmethod
    def rectangle(cls, left: float, top: float, right: float, bottom: float) -> "Polygons":
        return cls([[parse_points([left, top, right, top, right, bottom, left, bottom])]])

    @classmethod
    def ellipse(cls, centre: Sequence[float], radii: Sequence[float], radians: float = 0) -> "Polygons":
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
        (x, y), (radius_x, radius_y) = parse_points([centre, radii])
        ring = (radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)) * np.exp(1j * float(radians))
        return cls([[parse_points(np.column_stack([ring.real + x, ring.imag + y]))]])

    @classmethod
    def stroke(cls, points: np.ndarray, width: float) -> "Polygons":
        """Return the line through (N, 2) points (x, y), drawn with a round pen that is `width` pixels wide."""
        import shapely

        if not len(points) or not 0 < width <= MAX_COORDINATE:
            raise ValueError("a line has no points or no width")
        line = shapely.LineString(points) if len(points) > 1 else shapely.Point(points[0])
        outlines = map(shapely.get_rings, shapely.get_parts(line.buffer(width / 2, quad_segs=8)))
        return cls([[shapely.get_coordinates(ring) for ring in rings] for rings in outlines], by_centre=True)

    def to_rle(self, size: Size) -> RLE:
        filled = [_fill(part, size, self.by_centre) for part in self.parts if part and len(part[0]) >= 3]
        return union(filled) if filled else EMPTY


@dataclass(frozen=True, slots=True, eq=False)
class RunCounts:
    """COCO's run lengths over a whole image of `size`. They take far less memory than an `RLE`."""

    counts: np.ndarray
    size: Size

    @classmethod
    def from_rle(cls, rle: RLE, size: Size) -> "RunCounts":
        counts = rle.to_counts(size[0])
        return cls(counts.astype(np.min_scalar_type(counts.max(initial=0))), size)

    def to_rle(self, size: Size) -> RLE:
        return RLE.from_counts(self.counts, self.size[0]).resize(self.size, size)


@dataclass(frozen=True, slots=True, eq=False)
class Bitmap:
    """A mask that was given as pixels at some position in the image."""

    rle: RLE

    @classmethod
    def from_png(cls, data: bytes, top: int, left: int, path: Path) -> "Bitmap":
        """Read a PNG that the file `path` embeds. The mask is its opaque part, or its bright part if all is opaque."""
        try:
            with Image.open(io.BytesIO(data), formats=["PNG"]) as picture:
                check_fits(4 * picture.width * picture.height, path)
                values = np.asarray(picture.convert("RGBA").getchannel("A"))
                if not picture.has_transparency_data:
                    values = np.asarray(picture.convert("L"))
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"a mask is not a valid PNG ({error})") from error
        return cls(RLE.from_mask(values > values.max() // 2, top, left))

    def to_rle(self, size: Size) -> RLE:
        return self.rle.clip(Window.of(size))


@dataclass(frozen=True, slots=True, eq=False)
class ShapeGroup:
    """Several shapes that make one object."""

    members: list["Shape"]
    holes: list["Shape"] = field(default_factory=list)

    def to_rle(self, size: Size) -> RLE:
        whole = union([member.to_rle(size) for member in self.members])
        return difference(whole, union([hole.to_rle(size) for hole in self.holes])) if self.holes else whole


@dataclass(frozen=True, slots=True, eq=False)
class PanopticSegment:
    """The pixels of one id in a PNG of segment ids. A colour stands for the id red + 256 * green + 65536 * blue."""

    path: Path
    id: int
    modified: int
    """The file's modification time, so that the cache never returns an older version."""

    def to_rle(self, size: Size) -> RLE:
        masks, file_size = _read_segments(self.path, self.modified)
        colour = key_of((self.id & 255, self.id >> 8 & 255, self.id >> 16 & 255))
        return masks.get(colour, masks.get(self.id, EMPTY)).resize(file_size, size)


Shape = Polygons | RunCounts | Bitmap | ShapeGroup | PanopticSegment


@lru_cache(maxsize=64)
def _read_segments(path: Path, modified: int) -> tuple[dict[int, RLE], Size]:
    keys = open_plane(path, by_colour=False).keys
    return encode_values(keys, 0), keys.size


def _fill(rings: list[np.ndarray], size: Size, by_centre: bool) -> RLE:
    """Return the pixels that are inside an odd number of the rings."""
    starts = np.concatenate(rings)
    ends = np.concatenate([part for ring in rings for part in (ring[1:], ring[:1])])
    find_crossings = _find_exact_crossings if by_centre else _find_coco_crossings
    columns, rows = find_crossings(starts, ends, size[1])
    rows = np.ceil(rows - 0.5).clip(0, size[0]).astype(np.int64)
    order = np.lexsort((rows, columns))
    return RLE.without_empty_runs(columns[order[::2]], rows[order[::2]], rows[order[1::2]])


def _find_crossed_columns(start_x: np.ndarray, end_x: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the edge and the column for each time that an edge passes a column's centre."""
    bounds = np.ceil(np.array([np.minimum(start_x, end_x), np.maximum(start_x, end_x)]) - 0.5)
    return expand_ranges(*bounds.clip(0, width).astype(np.int64))


def _find_exact_crossings(starts: np.ndarray, ends: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the column and the y at which each edge passes the centre of a column."""
    edge, columns = _find_crossed_columns(starts[:, 0], ends[:, 0], width)
    (x, y), (dx, dy) = starts[edge].T, (ends - starts)[edge].T
    return columns, y + (columns + 0.5 - x) * dy / dx


def _find_coco_crossings(starts: np.ndarray, ends: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the crossings as pycocotools finds them: it walks each edge along its longer axis on a fine grid."""
    scale = _COCO_UPSAMPLING
    starts, ends = np.trunc(scale * starts + 0.5), np.trunc(scale * ends + 0.5)
    edge, columns = _find_crossed_columns(starts[:, 0] / scale, ends[:, 0] / scale, width)
    extent = ends - starts
    steep = np.abs(extent[:, 0]) < np.abs(extent[:, 1])
    backwards = np.where(steep, extent[:, 1], extent[:, 0]) < 0
    (x, y), (dx, dy) = np.where(backwards[:, None], ends, starts)[edge].T, extent[edge].T
    before = scale * columns + scale // 2
    slope = dy / dx
    rows = np.trunc(y + slope * (before - x + (slope < 0)) + 0.5)
    steep = steep[edge]
    x, y, before, x_per_row = x[steep], y[steep], before[steep], dx[steep] / dy[steep]
    # Rounding can move the step one row from where the line crosses, so the neighbouring rows are tried too.
    near = np.floor((before + 0.5 - x) / x_per_row) + np.arange(-1, 2)[:, None]
    not_yet = (np.trunc(x + x_per_row * near + 0.5) <= before) == (x_per_row > 0)
    rows[steep] = y + near[0] + not_yet.sum(axis=0) - 1
    return columns, (rows + 0.5) / scale
