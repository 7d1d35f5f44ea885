"""Masks that mark each object with one pixel or a small dot, as in data for counting. They are read as keypoints."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from anysize.errors import InputError
from anysize.findings import some
from anysize.formats.annotations import UNNAMED, Annotation, FindingLog
from anysize.formats.masks.alignment import align_with_image
from anysize.formats.masks.comparing import read_size, sample_evenly
from anysize.formats.masks.names import Pair
from anysize.formats.masks.planes import (
    have_same_aspect_ratio,
    open_plane,
    pack_colours,
    read_centre,
    unpack_colours,
    value_of,
)
from anysize.formats.rle import connected_components
from anysize.io.scan_cache import ScanResult, scan_with_cache
from anysize.io.views import MappedRaster
from anysize.structures.keypoints import VISIBLE
from anysize.structures.raster import Raster

_SAMPLED_MASKS, _SAMPLED_SIDE = 16, 4096
_SAMPLED_DOTS = 200
_MAX_SIDE = 5
_MAX_COVERED_SHARE = 0.05
_MIN_DOTS = 10


def _open_dots(pair: Pair) -> Raster:
    """Open the keys of a mask. In a JPEG file, each band is cut halfway, which removes the noise around the dots."""

    def remove_noise(keys: np.ndarray) -> np.ndarray:
        is_set = np.moveaxis(unpack_colours(keys[:, :, 0]) > 127, 0, -1)
        return pack_colours(is_set * np.uint8(255)).astype(np.int64)

    plane = open_plane(pair.mask.ref, by_colour=False)
    return MappedRaster(plane.keys, remove_noise) if plane.lossy else plane.keys


def are_dot_masks(pairs: Sequence[Pair], *, is_expected: bool) -> bool:
    """Return whether the masks hold only dots. Unless dots are expected, they must be many and identical.

    Small objects differ in size or in shape, while dots are all stamped with one symmetric brush.
    """
    import cv2

    shapes: Counter[tuple[tuple[int, ...], ...]] = Counter()
    has_dots = False
    for pair in sample_evenly(pairs, _SAMPLED_MASKS):
        try:
            marked = read_centre(_open_dots(pair), _SAMPLED_SIDE)[:, :, 0] != 0
        except InputError:
            continue
        if marked.mean() > _MAX_COVERED_SHARE:
            return False
        boxes = cv2.connectedComponentsWithStats(np.ascontiguousarray(marked).view(np.uint8))[2][1:]
        has_dots |= len(boxes) > 0
        # Two dots may touch.
        if (boxes[:, 2:4].max(axis=1) > _MAX_SIDE).sum() > 0.2 * len(boxes):
            return False
        for left, top, width, height, _ in sample_evenly(boxes.tolist(), _SAMPLED_DOTS):
            # The image's border may cut a dot.
            if left and top and left + width < marked.shape[1] and top + height < marked.shape[0]:
                patch = marked[top : top + height, left : left + width][: 2 * _MAX_SIDE, : 2 * _MAX_SIDE]
                shapes[tuple(map(tuple, patch.tolist()))] += 1
    if is_expected or shapes.total() < _MIN_DOTS:
        return is_expected and has_dots
    ((stamp, number),) = shapes.most_common(1)
    # Dots that touch form a larger shape, but none can be smaller than the stamp or another shape of its size.
    has_others = any(np.sum(shape) <= np.sum(stamp) for shape in shapes if shape != stamp)
    return number >= 0.9 * shapes.total() and not has_others and np.array_equal(stamp, np.transpose(stamp))


def _find_dots(pair: Pair) -> ScanResult:
    """Return each dot's value, and its centre as (x, y) in the pixels of the image."""
    keys = align_with_image(_open_dots(pair), pair.mask, pair.image, 0)
    size = read_size(pair.image.ref)
    if all(size) and not have_same_aspect_ratio(keys.size, size):
        remedy = "Export the mask at the image's size, or check that they belong together."
        raise InputError(f"the mask has another shape than its image {pair.image.name}", remedy, pair.mask.path)
    values, centres = [], []
    components = connected_components(keys, 0, pair.mask.path)
    areas = [dot.area for dots in components.values() for dot in dots]
    # Where a dot is one pixel, two pixels that touch are two objects.
    are_pixels = 2 * areas.count(1) > len(areas)
    for value, dots in components.items():
        for columns, tops, bottoms in dots:
            if are_pixels:
                runs = zip(columns, tops, bottoms, strict=True)
                found = [(x + 0.5, y + 0.5) for x, top, bottom in runs for y in range(top, bottom)]
            else:
                found = [tuple(np.average([columns + 0.5, (tops + bottoms) / 2], axis=1, weights=bottoms - tops))]
            values += [value] * len(found)
            centres += found
    scale = np.divide(size, keys.size)[::-1] if all(size) else 1
    return {"values": np.array(values, np.int64), "centres": np.reshape(centres, (-1, 2)) * scale}


def read_dots(pairs: Sequence[Pair], log: FindingLog) -> dict[Pair, list[Annotation]]:
    """Return a keypoint for each dot. Its value gives its name, unless the values number the objects."""
    results = {}
    for pair, result in scan_with_cache(
        pairs, lambda pair: [pair.image.ref, pair.mask.ref], _find_dots, "centres of dots", "Finding dots"
    ):
        if isinstance(result, InputError):
            log.failures.append(result)
        else:
            results[pair] = list(zip(result["values"].tolist(), result["centres"], strict=True))
    if not results:
        raise log.failures[0]
    values = [{value for value, _ in dots} for dots in results.values()]
    are_unique = all(len(found) == len(dots) for found, dots in zip(values, results.values(), strict=True))
    has_one_name = len(set.union(*values)) == 1 or (are_unique and len(set(map(len, values))) > 3)
    log.add("note", "The masks hold only dots, so each dot is read as a keypoint; --task semantic reads them as areas.")
    return {
        pair: [
            Annotation(
                UNNAMED,
                point_names=("point" if has_one_name else f"point {some([value_of(value)])}",),
                # In an annotation, the centre of the first pixel is (0, 0).
                points=np.array([(*(centre - 0.5), VISIBLE)]),
                is_ungrouped=True,
            )
            for value, centre in dots
        ]
        for pair, dots in results.items()
    }
