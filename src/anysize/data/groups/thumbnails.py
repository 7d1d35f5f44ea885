"""Comparing images by their 32x32 thumbnails. Images are given and returned as indices.

A descriptor is a thumbnail blurred down to 8x8 and normalised. Descriptors find similar images quickly, and the fine
details of the thumbnails then decide whether those are near-duplicates.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import cv2
import numpy as np

from anysize.data.statistics import THUMBNAIL_SIDE, MeasuredImage

_DESCRIPTOR_NORM = 250
"""Descriptors are whole numbers of about this norm, so that their products are exact on every machine."""
_UNRELATED = 2 * _DESCRIPTOR_NORM**2
"""The squared distance of uncorrelated descriptors."""
_NEIGHBOURS = 8
_MAX_EXACT_SEARCH, _LEAF_SIZE, _TREES = 2048, 256, 4
_MAX_SHIFT = 4
"""The largest shift between near-duplicates, in thumbnail pixels."""
_BLOCKS = 4
"""Details are compared in this many blocks along each side."""
_MIN_SEQUENCE, _MIN_STACK = 8, 12
"""The minimum numbers of images to recognise a video and a stack of slices."""
_SAME_TOLERANCE = 24
"""Thumbnails count as the same if no pixel differs by more grey levels than this."""


class Thumbnails:
    def __init__(self, images: Sequence[MeasuredImage]) -> None:
        blank = np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
        self._thumbnails = [
            blank if image.statistics.thumbnail is None else image.statistics.thumbnail for image in images
        ]
        self._records = [image.record for image in images]
        self._bounds: dict[int, dict[int, list[float]]] = {}
        batches = (self._thumbnails[start : start + 1024] for start in range(0, len(images), 1024))
        self._descriptors = np.concatenate([_compute_descriptors(np.stack(batch)) for batch in batches])
        self._non_uniform = np.flatnonzero(self._descriptors.any(axis=1))
        self._typical, self._typical_distance = self._find_typical()

    def _measure_distances(self, first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the squared distance of each pair. An image without a thumbnail is unrelated to every image."""
        one, other = self._descriptors[np.asarray(first, int)], self._descriptors[np.asarray(second, int)]
        return np.where(one.any(axis=1) & other.any(axis=1), np.square(one - other).sum(axis=1), _UNRELATED)

    def find_similar_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the (E, 2) pairs that are much closer than is typical of either image, the closest first.

        Also return their (E,) squared distances, divided by the typical one.
        """
        size = len(self._records)
        # Each pair is encoded as `lower * size + higher`, so that `np.unique` removes repeats.
        codes = [np.zeros(0, np.int64)]
        for leaf in self._split_into_leaves():
            # The column is packed into each distance, so that ties are broken in the same way on every machine.
            keys = self._distance_matrix(leaf, leaf) * len(leaf) + np.arange(len(leaf))
            limit = min(_NEIGHBOURS, len(leaf) - 1)
            distances, columns = np.divmod(np.partition(keys, limit)[:, : limit + 1], len(leaf))
            first, second = np.broadcast_arrays(leaf[:, None], leaf[columns])
            close = (first != second) & (distances < 0.3 * _UNRELATED)
            close &= self._divide_by_typical(distances, first, second) < 0.3
            codes.append((np.minimum(first, second) * size + np.maximum(first, second))[close])
        first, second = np.divmod(np.unique(np.concatenate(codes)), size)
        parts = np.array_split(np.arange(len(first)), len(first) // 65536 + 1)
        distances = np.concatenate([self._measure_distances(first[part], second[part]) for part in parts])
        relative = self._divide_by_typical(distances, first, second)
        order = np.argsort(relative, kind="stable")
        return np.stack([first, second], axis=1)[order], relative[order]

    def are_near_duplicates(self, first: int, second: int, min_area: float = 0.5) -> bool:
        """Return whether a similar pair has labels in the same places, and equal details on `min_area` of its area."""
        if not self._have_similar_labels(first, second):
            return False
        agreeing, detailed = _compare_details(self._thumbnails[first], self._thumbnails[second])
        return agreeing >= min_area * _BLOCKS**2 or (agreeing >= min_area * detailed and self.are_same(first, second))

    def are_same(self, first: int, second: int) -> bool:
        return bool(cv2.absdiff(self._thumbnails[first], self._thumbnails[second]).max() <= _SAME_TOLERANCE)

    def are_rotated_copies(self, first: int, second: int) -> bool:
        """Return whether two images show the same details after some flip or quarter turn."""
        thumbnail = self._thumbnails[second]
        turned = (np.rot90(view, turns).copy() for view in (thumbnail, thumbnail.T) for turns in range(4))
        return any(2 * _compare_details(self._thumbnails[first], view)[0] >= _BLOCKS**2 for view in turned)

    def has_common_background(self, index: int) -> bool:
        """Return whether an image shares its background with a typical other image of the dataset."""
        agreeing, _ = _compare_details(self._thumbnails[index], self._thumbnails[self._typical[index]])
        return 4 * agreeing >= _BLOCKS**2

    def are_look_alikes(self, first: int, second: int) -> bool:
        """Return whether `first` resembles many images in detail, and `second` hardly more than those.

        Parts of one design and specimens of one species do so, although each is another object.
        """
        sample = _sample_evenly(self._non_uniform, 255)
        distances = self._distance_matrix(np.array([first]), sample)[0]
        start = max(len(sample) // 25, 8)
        others = np.argsort(distances, kind="stable")[start : start + 3]
        if len(others) < 3 or self._measure_distances([first], [second])[0] < 0.1 * distances[others[0]]:
            return False
        agreeing = (_compare_details(self._thumbnails[first], self._thumbnails[other])[0] for other in sample[others])
        return 2 * max(agreeing) >= _BLOCKS**2

    def share_only_background(self, first: int, second: int) -> bool:
        """Return whether two images are hardly closer than those with the same background and an object elsewhere."""
        typical = self._typical[first]
        near, usual = self._measure_distances([first, first], [second, typical])
        is_elsewhere = not self._have_similar_labels(first, typical)
        return near > 0.1 * usual and is_elsewhere and self.has_common_background(first)

    def find_shots(self, series: list[int]) -> list[list[int]]:
        """Cut an ordered series of frames or slices at scene changes. Return [] if they are unrelated."""
        if len(series) < _MIN_SEQUENCE:
            return []
        lag = max(len(series) // 4, 3)
        steps = self._measure_distances(series[:-1], series[1:])
        are_alike = np.median(steps) < 0.4 * np.median(self._measure_distances(series[:-lag], series[lag:]))
        # The slices of a stack are not duplicates, but each is more like the next one than like the fourth next.
        change_gradually = np.quantile(steps, 0.7) < np.quantile(self._measure_distances(series[:-4], series[4:]), 0.2)
        if not are_alike and not (change_gradually and len(series) >= _MIN_STACK):
            return []
        cuts = np.flatnonzero(steps > max(0.5 * _UNRELATED, 4 * np.median(steps))) + 1
        return [series[start:stop] for start, stop in pairwise([0, *cuts, len(series)])]

    def look_distinct(self, groups: Sequence[Sequence[int]]) -> bool:
        """Return whether consecutive images of a group are much more alike than images of different groups."""
        within = np.concatenate([self._measure_distances(members[:-1], members[1:]) for members in groups])
        between = [
            self._measure_distances(one, np.resize(other, len(one))) for one, other in pairwise([*groups, groups[0]])
        ]
        return bool(np.median(within) < 0.4 * float(np.median(np.concatenate(between))))

    def look_unrelated(self, first: Sequence[int], second: Sequence[int]) -> bool:
        """Return whether consecutive images of each set are much closer than any two images of different sets."""
        within = np.concatenate([self._measure_distances(members[:-1], members[1:]) for members in (first, second)])
        table = self._distance_matrix(_sample_evenly(first, 512), _sample_evenly(second, 512))
        return len(within) > 0 and table.min() > 2 * np.median(within)

    def _have_similar_labels(self, first: int, second: int) -> bool:
        """Return False if only one of two images has objects, or if their classes lie in different places."""
        one, other = self._measure_bounds(first), self._measure_bounds(second)
        if one.keys() != other.keys() and min(len(one), len(other)) <= 1:
            return False
        shared = [(one[label], other[label]) for label in one.keys() & other.keys()]
        apart = sum(max(a[0] - b[2], a[1] - b[3], b[0] - a[2], b[1] - a[3]) > 0.1 for a, b in shared)
        return 4 * apart <= len(shared)

    def _measure_bounds(self, index: int) -> dict[int, list[float]]:
        """Return the top, left, bottom and right of each class's locations, as shares of the image's size."""
        if index not in self._bounds:
            record, self._bounds[index] = self._records[index], {}
            height, width = record.size
            for label, locations in record.class_locations.items():
                rows, columns = locations.T.tolist() if len(locations) else ([0, height], [0, width])
                bounds = [min(rows) / height, min(columns) / width, max(rows) / height, max(columns) / width]
                self._bounds[index][label] = bounds
        return self._bounds[index]

    def _divide_by_typical(self, distances: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return distances / np.maximum(np.minimum(self._typical_distance[first], self._typical_distance[second]), 1)

    def _distance_matrix(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the (rows, columns) matrix of int64 squared distances."""
        one, other = self._descriptors[rows], self._descriptors[columns]
        return (np.square(one).sum(axis=1)[:, None] + np.square(other).sum(axis=1) - 2 * one @ other.T).astype(np.int64)

    def _find_typical(self) -> tuple[np.ndarray, np.ndarray]:
        """For each image, find a moderately close other image, and its typical squared distance to the others."""
        everything = np.arange(len(self._records))
        sample = _sample_evenly(self._non_uniform if len(self._non_uniform) else everything, 127)
        ranks = [min(1 + int(share * (len(sample) - 1)), len(sample) - 1) for share in (0.4, 0.6)]
        keys = [
            np.partition(self._distance_matrix(rows, sample) * len(sample) + np.arange(len(sample)), ranks)[:, ranks]
            for rows in np.array_split(everything, len(everything) // 4096 + 1)
        ]
        distances, columns = np.divmod(np.concatenate(keys), len(sample))
        return sample[columns[:, 0]], distances[:, 1]

    def _split_into_leaves(self) -> Iterator[np.ndarray]:
        """Yield the small sets in which near neighbours are sought, which are the leaves of random projection trees."""
        if len(self._non_uniform) <= _MAX_EXACT_SEARCH:
            if len(self._non_uniform):
                yield self._non_uniform
            return
        # NumPy promises to keep the numbers of the legacy generator the same in all versions.
        random = np.random.RandomState(0)
        pending = [self._non_uniform] * _TREES
        while pending:
            members = pending.pop()
            if len(members) <= _LEAF_SIZE:
                yield members
                continue
            one, other = self._descriptors[members[random.randint(len(members), size=2, dtype=np.int64)]]
            order = np.argsort(self._descriptors[members] @ (one - other), kind="stable")
            pending += np.array_split(members[order], 2)


def _sample_evenly(members: Sequence[int] | np.ndarray, limit: int) -> np.ndarray:
    count = min(limit, len(members))
    return np.asarray(members)[np.arange(count) * len(members) // count]


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Convert (N, 32, 32) thumbnails to (N, 64) float32 descriptors. Those of uniform images are zero."""
    offsets = np.arange(THUMBNAIL_SIDE) - np.arange(1.5, THUMBNAIL_SIDE, 4)[:, None]
    weights = np.exp(-0.5 * (offsets / 1.75) ** 2)
    weights = np.rint(1024 * weights / weights.sum(axis=1, keepdims=True))
    values = (weights @ thumbnails @ weights.T // 4096).reshape(len(thumbnails), -1)
    values -= values.sum(axis=1, keepdims=True) // values.shape[1]
    lengths = np.sqrt(np.square(values).sum(axis=1, keepdims=True))
    return np.rint(values * _DESCRIPTOR_NORM / np.maximum(lengths, 1)).astype(np.float32)


def _compare_details(first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
    """Align two thumbnails, and count the blocks that show the same details and the blocks that show any details."""
    one, other = _extract_details(first)[_MAX_SHIFT:-_MAX_SHIFT, _MAX_SHIFT:-_MAX_SHIFT], _extract_details(second)
    # Only signs are matched, so that one bright object does not outweigh the whole background.
    scores = cv2.matchTemplate(np.sign(other), np.sign(one), cv2.TM_CCORR)
    top, left = divmod(int(np.rint(scores).argmax()), scores.shape[1])
    side = len(one) // _BLOCKS
    pair = np.array([one, other[top : top + len(one), left : left + len(one)]], np.float64)
    blocks = pair.reshape(2, _BLOCKS, side, _BLOCKS, side).transpose(1, 3, 0, 2, 4).reshape(_BLOCKS**2, 2, side**2)
    # These are sums of whole numbers below 2 ** 53, so they are exact.
    first_energy, shared, _, second_energy = (blocks @ blocks.mT).reshape(-1, 4).T
    detailed = np.minimum(first_energy, second_energy) > side**2 * 128**2
    agrees = detailed & (shared > 0.7 * np.sqrt(first_energy * second_energy))
    return int(np.count_nonzero(agrees)), int(np.count_nonzero(detailed))


def _extract_details(thumbnail: np.ndarray) -> np.ndarray:
    """Remove gradients and the finest grain, which a shift changes. It is float32, in 256ths of a grey level."""
    scaled = thumbnail.astype(np.uint16) << 8
    return np.subtract(cv2.GaussianBlur(scaled, (3, 3), 0), cv2.GaussianBlur(scaled, (7, 7), 0), dtype=np.float32)
