"""Comparing images by their thumbnails. Images are given and returned as indices."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from anysize.data.dataset import Record
from anysize.data.statistics import THUMBNAIL_SIDE

_LENGTH = 250
"""Descriptors are whole numbers of about this norm, so that their products are exact on every machine."""
_UNRELATED = 2 * _LENGTH**2
"""The squared distance of uncorrelated descriptors."""
_NEIGHBOURS = 8
_EXACT_SEARCH, _LEAF, _TREES = 2048, 256, 4
_MARGIN = 4
"""The largest shift between near-duplicates, in thumbnail pixels."""
_BLOCKS = 4
_SHORTEST_SEQUENCE, _SHORTEST_STACK = 8, 12


class Thumbnails:
    def __init__(self, thumbnails: Sequence[np.ndarray | None], records: Sequence[Record]) -> None:
        blank = np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
        self._thumbnails = [blank if thumbnail is None else thumbnail for thumbnail in thumbnails]
        self._records = records
        batches = (self._thumbnails[start : start + 1024] for start in range(0, len(thumbnails), 1024))
        self._descriptors = np.concatenate([_describe(np.stack(batch)) for batch in batches])
        self._usable = np.flatnonzero(self._descriptors.any(axis=1))
        self._typical, self._typical_distance = self._find_typical()

    def distances(self, first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> np.ndarray:
        """Squared, pair by pair. An image without a thumbnail is unrelated to all."""
        one, other = self._descriptors[np.asarray(first, int)], self._descriptors[np.asarray(second, int)]
        return np.where(one.any(axis=1) & other.any(axis=1), np.square(one - other).sum(axis=1), _UNRELATED)

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """(E, 2) pairs that are much closer than is typical of either image, and (E,) their squared distances as a
        share of the typical one. The closest come first."""
        size = len(self._records)
        codes = [np.zeros(0, np.int64)]
        for leaf in self._leaves():
            keys = self._table(leaf, leaf) * len(leaf) + np.arange(len(leaf))
            most = min(_NEIGHBOURS, len(leaf) - 1)
            distances, columns = np.divmod(np.partition(keys, most)[:, : most + 1], len(leaf))
            first, second = np.broadcast_arrays(leaf[:, None], leaf[columns])
            close = (first != second) & (distances < 0.3 * _UNRELATED) & (self._share(distances, first, second) < 0.3)
            codes.append((np.minimum(first, second) * size + np.maximum(first, second))[close])
        first, second = np.divmod(np.unique(np.concatenate(codes)), size)
        parts = np.array_split(np.arange(len(first)), len(first) // 65536 + 1)
        shares = self._share(np.concatenate([self.distances(first[at], second[at]) for at in parts]), first, second)
        order = np.argsort(shares, kind="stable")
        return np.stack([first, second], axis=1)[order], shares[order]

    def are_near_duplicates(self, first: int, second: int, area: float = 0.5) -> bool:
        """Whether a candidate pair has its labels in the same places, and the same details over a share of its area."""
        if not _labels_meet(self._records[first], self._records[second]):
            return False
        agreeing, detailed = _compare_details(self._thumbnails[first], self._thumbnails[second])
        return agreeing >= area * _BLOCKS**2 or (agreeing >= area * detailed and self.are_same(first, second))

    def are_same(self, first: int, second: int) -> bool:
        return bool(cv2.absdiff(self._thumbnails[first], self._thumbnails[second]).max() <= 24)

    def are_turned_copies(self, first: int, second: int) -> bool:
        """Whether two images show the same details, after any flip or quarter turn."""
        thumbnail = self._thumbnails[second]
        turned = (np.rot90(view, turns).copy() for view in (thumbnail, thumbnail.T) for turns in range(4))
        return any(2 * _compare_details(self._thumbnails[first], view)[0] >= _BLOCKS**2 for view in turned)

    def has_common_background(self, index: int) -> bool:
        agreeing, _ = _compare_details(self._thumbnails[index], self._thumbnails[self._typical[index]])
        return 4 * agreeing >= _BLOCKS**2

    def share_only_background(self, first: int, second: int) -> bool:
        """Whether two images are not much closer than others that have their background and an object elsewhere."""
        typical = self._typical[first]
        near, usual = self.distances([first, first], [second, typical])
        is_elsewhere = not _labels_meet(self._records[first], self._records[typical])
        return near > 0.1 * usual and is_elsewhere and self.has_common_background(first)

    def find_shots(self, series: list[int]) -> list[list[int]]:
        """A series in its order as sequences, cut where the picture changes. Empty if its images are unrelated."""
        if len(series) < _SHORTEST_SEQUENCE:
            return []
        lag = max(len(series) // 4, 3)
        steps = self.distances(series[:-1], series[1:])
        are_alike = np.median(steps) < 0.4 * np.median(self.distances(series[:-lag], series[lag:]))
        # Slices of a stack are far from duplicates, but each is more like the next than like the fourth.
        change_gradually = np.quantile(steps, 0.7) < np.quantile(self.distances(series[:-4], series[4:]), 0.2)
        if not are_alike and not (change_gradually and len(series) >= _SHORTEST_STACK):
            return []
        cuts = np.flatnonzero(steps > max(0.5 * _UNRELATED, 4 * np.median(steps))) + 1
        return [series[start:stop] for start, stop in pairwise([0, *cuts, len(series)])]

    def look_distinct(self, groups: Sequence[Sequence[int]]) -> bool:
        """Whether the images of a group, given in their order, are much more alike than those of different groups."""
        within = np.concatenate([self.distances(members[:-1], members[1:]) for members in groups])
        return bool(np.median(within) < 0.4 * self._between(groups))

    def look_unrelated(self, first: Sequence[int], second: Sequence[int]) -> bool:
        """Whether each of two sets is alike in itself, and no image of one is as near to the other set."""
        within = np.concatenate([self.distances(members[:-1], members[1:]) for members in (first, second)])
        table = self._table(_spread(first, 512), _spread(second, 512))
        return len(within) > 0 and table.min() > 2 * np.median(within)

    def _between(self, groups: Sequence[Sequence[int]]) -> float:
        pairs = [self.distances(one, np.resize(other, len(one))) for one, other in pairwise([*groups, groups[0]])]
        return float(np.median(np.concatenate(pairs)))

    def _share(self, distances: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return distances / np.maximum(np.minimum(self._typical_distance[first], self._typical_distance[second]), 1)

    def _table(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """(rows, columns) int64 squared distances."""
        one, other = self._descriptors[rows], self._descriptors[columns]
        return (np.square(one).sum(axis=1)[:, None] + np.square(other).sum(axis=1) - 2 * one @ other.T).astype(np.int64)

    def _find_typical(self) -> tuple[np.ndarray, np.ndarray]:
        """For each image: a fairly close other image, with which it shares only background, and a usual distance."""
        everything = np.arange(len(self._records))
        sample = _spread(self._usable if len(self._usable) else everything, 127)
        ranks = [min(1 + int(share * (len(sample) - 1)), len(sample) - 1) for share in (0.4, 0.6)]
        keys = [
            np.partition(self._table(rows, sample) * len(sample) + np.arange(len(sample)), ranks)[:, ranks]
            for rows in np.array_split(everything, len(everything) // 4096 + 1)
        ]
        distances, columns = np.divmod(np.concatenate(keys), len(sample))
        return sample[columns[:, 0]], distances[:, 1]

    def _leaves(self) -> Iterator[np.ndarray]:
        """Small sets within which near neighbours are sought: the leaves of random projection trees."""
        if len(self._usable) <= _EXACT_SEARCH:
            if len(self._usable):
                yield self._usable
            return
        # The legacy generator is the one whose numbers NumPy promises to keep.
        random = np.random.RandomState(0)
        pending = [self._usable] * _TREES
        while pending:
            members = pending.pop()
            if len(members) <= _LEAF:
                yield members
                continue
            one, other = self._descriptors[members[random.randint(len(members), size=2, dtype=np.int64)]]
            order = np.argsort(self._descriptors[members] @ (one - other), kind="stable")
            pending += np.array_split(members[order], 2)


def _spread(members: Sequence[int] | np.ndarray, most: int) -> np.ndarray:
    count = min(most, len(members))
    return np.asarray(members)[np.arange(count) * len(members) // count]


def _describe(thumbnails: np.ndarray) -> np.ndarray:
    """(N, 64) float32 from (N, 32, 32): the blurred pictures, without brightness and contrast. Zero for flat ones."""
    offsets = np.arange(THUMBNAIL_SIDE) - np.arange(1.5, THUMBNAIL_SIDE, 4)[:, None]
    weights = np.exp(-0.5 * (offsets / 1.75) ** 2)
    weights = np.rint(1024 * weights / weights.sum(axis=1, keepdims=True))
    values = (weights @ thumbnails @ weights.T // 4096).reshape(len(thumbnails), -1)
    values -= values.sum(axis=1, keepdims=True) // values.shape[1]
    lengths = np.sqrt(np.square(values).sum(axis=1, keepdims=True))
    return np.rint(values * _LENGTH / np.maximum(lengths, 1)).astype(np.float32)


def _compare_details(first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
    """Of the blocks of two thumbnails at their best shift: how many show the same details, and how many show any."""
    one, other = _details(first)[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN], _details(second)
    shifted = sliding_window_view(other, one.shape)
    # By signs, so that one bright object does not decide the shift against all of the background.
    scores = cv2.matchTemplate(np.sign(other).astype(np.float32), np.sign(one).astype(np.float32), cv2.TM_CCORR)
    other = shifted[np.unravel_index(np.rint(scores).argmax(), scores.shape)]
    side = len(one) // _BLOCKS
    products = np.stack([one * one, other * other, one * other]).reshape(3, _BLOCKS, side, _BLOCKS, side)
    first_energy, second_energy, shared = products.sum(axis=(2, 4)).astype(np.float64)
    detailed = np.minimum(first_energy, second_energy) > side**2 * 128**2
    return int((detailed & (shared > 0.7 * np.sqrt(first_energy * second_energy))).sum()), int(detailed.sum())


def _details(thumbnail: np.ndarray) -> np.ndarray:
    """int64, in 256ths of a grey level: without the finest grain, which a shift changes, and without gradients."""
    scaled = thumbnail.astype(np.uint16) << 8
    return cv2.GaussianBlur(scaled, (3, 3), 0).astype(np.int64) - cv2.GaussianBlur(scaled, (7, 7), 0)


def _labels_meet(first: Record, second: Record) -> bool:
    """False for two parts on one background that have their defects in different places, or only one of them any."""
    if (
        first.class_locations.keys() != second.class_locations.keys()
        and min(len(first.class_locations), len(second.class_locations)) <= 1
    ):
        return False
    shared = first.class_locations.keys() & second.class_locations.keys()
    apart = 0
    for label in shared:
        one, other = first.class_locations[label] / first.size, second.class_locations[label] / second.size
        apart += max((one.min(axis=0) - other.max(axis=0)).max(), (other.min(axis=0) - one.max(axis=0)).max()) > 0.1
    return 4 * apart <= len(shared)
