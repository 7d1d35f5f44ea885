"""The outlines of predicted objects, or of the regions of classes, traced in blocks and joined across them."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np

from anysize.formats.export import ImageResult, LabelBlock
from anysize.formats.id_masks import paint_ids
from anysize.formats.object_blocks import paint_object_blocks
from anysize.formats.rle import RLE
from anysize.formats.shapes import Polygons
from anysize.formats.simplifying import find_junctions, simplify_rings
from anysize.geometry import Window
from anysize.structures.raster import split_into_blocks

Parts = list[list[np.ndarray]]
"""Polygons, each an outer ring and then its holes. A ring is closed, and is (N, 2) whole (x, y) at pixel corners.
The shoelace formula gives an outer ring a positive area, and a hole a negative one."""

MAX_CORNERS = 250_000
"""A region with more corners is cut into pieces along the sides of blocks, which bounds the memory."""
COCO_CLEARANCE = 0.11
"""The clearance for polygons that are filled as pycocotools does it, on a grid of a fifth of a pixel."""
_BLOCK_SIDE = 1024
_ROWS_IN_MEMORY = 1 << 22


class Outline(NamedTuple):
    id: int
    class_index: int
    parts: Parts
    row: dict[str, Any]
    """Its measurements, if they were asked for. Of a region that is cut into pieces, only the first has them."""


def trace_outlines(result: ImageResult, clearance: float | None = None, *, rows: bool = False) -> Iterator[Outline]:
    """Yield valid polygons that contain exactly the centres of each object's or region's pixels.

    They follow the edges of pixels. With a `clearance`, they are simplified, and pass each pixel centre by that much.
    """
    objects = result.labels.objects
    blocks: Iterable[LabelBlock]
    if result.regions:
        blocks = result.regions()
    else:
        assert objects is not None
        blocks = paint_object_blocks(objects, list(split_into_blocks(Window.of(result.image.size), _BLOCK_SIDE)))
    pieces: dict[int, Parts] = defaultdict(list)
    corner_counts, joined, started = Counter[int](), set[int](), set[int]()
    with _index_rows(result.rows() if rows and result.rows else None) as get_row:
        for block in blocks:
            found = _trace_block(block, result, clearance)
            facts = zip(block.classes.tolist(), block.is_last.tolist(), strict=True)
            for number, (class_index, is_last) in sorted(dict(zip(block.ids.tolist(), facts, strict=True)).items()):
                if number in pieces and found[number]:
                    joined.add(number)
                pieces[number] += found[number]
                if not is_last:
                    corner_counts[number] += sum(len(ring) for rings in found[number] for ring in rings)
                    if corner_counts[number] <= MAX_CORNERS:
                        continue
                del corner_counts[number]
                if parts := pieces.pop(number):
                    parts = _join(parts, is_simplified=clearance is not None) if number in joined else parts
                    shown = number if objects is None or result.ids is None else int(result.ids[number - 1])
                    yield Outline(shown, class_index, parts, {} if number in started else get_row(number - 1))
                joined.discard(number)
                (started.discard if is_last else started.add)(number)


def list_masks(result: ImageResult) -> Iterator[tuple[int, RLE]]:
    """Yield the class index and the pixels of each object or region."""
    if (objects := result.labels.objects) is not None:
        masks = (RLE.from_mask(mask, window.top, window.left) for window, mask in objects.patches())
        return zip(objects.classes.tolist(), masks, strict=True)
    outlines = trace_outlines(result)
    return ((found.class_index, Polygons(found.parts, by_centre=True).to_rle(result.image.size)) for found in outlines)


def join_rings(rings: list[np.ndarray]) -> np.ndarray:
    """Return one open ring for a format without holes. The other rings hang from the first by cuts of no width."""
    from scipy.spatial import KDTree

    first = rings[0][:-1]
    if len(rings) == 1:
        return first
    tree, detours = KDTree(first), defaultdict[int, list[np.ndarray]](list)
    for ring in rings[1:]:
        distances, nearest = tree.query(ring[:-1])
        start = int(distances.argmin())
        corner = int(nearest[start])
        detours[corner] += [ring[start:-1], ring[: start + 1], first[corner : corner + 1]]
    joined, position = [], 0
    for corner in sorted(detours):
        joined += [first[position : corner + 1], *detours[corner]]
        position = corner + 1
    return np.concatenate([*joined, first[position:]])


@contextmanager
def _index_rows(rows: Iterable[dict[str, Any]] | None) -> Iterator[Callable[[int], dict[str, Any]]]:
    """Yield a function that returns a row by its index. Outlines are complete in another order than rows are."""
    if rows is None:
        yield lambda index: {}
        return
    with SpooledTemporaryFile(_ROWS_IN_MEMORY) as file:
        offsets = array("q", [0])
        for row in rows:
            offsets.append(offsets[-1] + file.write(f"{json.dumps(row)}\n".encode()))

        def get_row(index: int) -> dict[str, Any]:
            file.seek(offsets[index])
            return json.loads(file.readline())

        yield get_row


def _trace_block(block: LabelBlock, result: ImageResult, clearance: float | None) -> dict[int, Parts]:
    """Return the polygons in a block, by the number of their region."""
    from rasterio.features import shapes

    found: dict[int, Parts] = defaultdict(list)
    labels, numbers = block.labels, block.ids.tolist()
    traced = list(shapes(labels, mask=labels > 0)) if numbers and labels.any() else []
    if not traced:
        return found
    listed = [ring for shape, _ in traced for ring in shape["coordinates"]]
    corners = np.array([corner for ring in listed for corner in ring]).astype(np.int64)
    bounds = np.cumsum([0, *map(len, listed)])
    if clearance is not None:
        corners, bounds = simplify_rings(corners, bounds, find_junctions(_read_keys(result, block.window)), clearance)
    rings = iter(_split_rings(corners + np.array([block.window.left, block.window.top]), bounds))
    for shape, label in traced:
        found[numbers[int(label) - 1]].append(_orient([next(rings) for _ in shape["coordinates"]]))
    return found


def _read_keys(result: ImageResult, window: Window) -> np.ndarray:
    """Return values that differ between neighbouring regions, in a window and a margin of one pixel."""
    grown, labels = window.grow(1), result.labels
    if labels.objects is not None:
        return paint_ids(labels.objects, grown, np.dtype(np.int32))
    assert labels.semantic is not None
    inside = grown.intersect(Window.of(result.image.size))
    keys = np.zeros(grown.size, np.int16)
    keys[inside.relative_to(grown).slices] = labels.semantic.read(inside)[:, :, 0]
    return keys


def _split_rings(corners: np.ndarray, bounds: np.ndarray) -> list[tuple[np.ndarray, bool]]:
    """Return each ring, and whether its area is positive."""
    (x, y), (next_x, next_y) = corners.T, np.roll(corners, -1, axis=0).T
    terms = x * next_y - next_x * y
    terms[bounds[1:] - 1] = 0
    is_positive = (np.add.reduceat(terms, bounds[:-1]) > 0).tolist()
    return list(zip((corners[start:end] for start, end in pairwise(bounds.tolist())), is_positive, strict=True))


def _orient(rings: list[tuple[np.ndarray, bool]]) -> list[np.ndarray]:
    return [ring if is_positive == (index == 0) else ring[::-1] for index, (ring, is_positive) in enumerate(rings)]


def _join(parts: Parts, *, is_simplified: bool) -> Parts:
    """Merge the polygons of several blocks. A simplified outline keeps all its corners, which its neighbours share."""
    import shapely

    merged = shapely.union_all([shapely.Polygon(rings[0], rings[1:]) for rings in parts])
    if not is_simplified:
        merged = shapely.simplify(merged, 0)
    _, corners, (bounds, polygon_bounds) = shapely.to_ragged_array(shapely.get_parts(merged))
    rings = _split_rings(corners.astype(np.int64), bounds)
    return [_orient(rings[start:end]) for start, end in pairwise(polygon_bounds.tolist())]
