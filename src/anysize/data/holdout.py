"""Making a validation split where the data has none."""

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from math import ceil

import numpy as np

from anysize.data.groups.find import Group, Grouping
from anysize.geometry import Size, Window

FEWEST_TO_HOLD_OUT = 4
"""With fewer different images than this, each is split by region."""

_MOST_HELD_OUT = 0.6
_ENOUGH_TO_SCORE = 20
"""So many images make a validation split, however small a share they are."""
_LONGEST_GAP = 0.05
"""Of a sequence, on each side of a held-out block."""


@dataclass(frozen=True)
class Holdout:
    """Images as indices."""

    val: set[int]
    left_out: set[int]
    """In neither split, because they overlap or nearly repeat an image of the other side."""


def hold_out(
    grouping: Grouping,
    classes: Sequence[Collection[int]],
    background: Set[int],
    share: float,
    known: Mapping[int, str],
) -> Holdout:
    """Hold out whole groups, or else contiguous blocks of them. `known` images keep their split.

    The choice follows from names and contents alone, so it is the same everywhere.
    """
    return _Splitter(grouping, classes, background, share, known).split()


def hold_out_images(
    grouping: Grouping, classes: Sequence[Collection[int]], share: float, known: Mapping[int, str]
) -> Holdout:
    """Hold out groups in their fixed order until there are enough. Stored runs depend on this very choice."""
    return _Splitter(grouping, classes, set(), share, known).split_in_order()


class _Splitter:
    def __init__(
        self,
        grouping: Grouping,
        classes: Sequence[Collection[int]],
        background: Set[int],
        share: float,
        known: Mapping[int, str],
    ) -> None:
        self._grouping, self._classes, self._share, self._known = grouping, classes, share, known
        self._total, self._wanted = len(classes), max(round(share * len(classes)), 1)
        self._most = min(max(int(_MOST_HELD_OUT * self._total), 2 * self._wanted), self._total - 1)
        self._counts = Counter(label for labels in classes for label in labels)
        self._foreground = self._counts.keys() - background
        pairs = sorted(zip(grouping.keys, grouping.groups, strict=True), key=lambda pair: _shuffle_key(pair[0]))
        self._free: list[Group] = []
        self._pinned: set[int] = set()
        for _, group in pairs:
            if any(index in known for index in _flatten(group)):
                self._pinned.update(_follow_known(group, known))
            else:
                self._free.append(group)

    def split_in_order(self) -> Holdout:
        units = [_flatten(group) for group in self._free]
        val = self._take(units, 2 * self._wanted, self._total // 2, len(units), 2)
        return Holdout(val or set(min(units, key=len, default=())), set())

    def split(self) -> Holdout:
        best = self._choose([_flatten(group) for group in self._free])
        if self._pinned or self._is_sound(best):
            return best
        choices = [best]
        for pieces in (1, 2, 4, 8):
            choices.append(self._choose(self._cut(pieces)))
            if self._is_sound(choices[-1]) and self._count_scored(choices[-1]) == self._count_scorable():
                break
        best = max(choices, key=self._rate)
        if best.val and len(best.val) + len(best.left_out) < self._total:
            return best
        # Every choice takes a class out of training, or all images overlap. The findings tell of both.
        steps = [step for group in self._free for step in group]
        if len(steps) == 1 and not self._known:
            steps = [[index] for index in steps[0]]
        return Holdout(set(min(steps, key=len, default=())), set())

    def _choose(self, units: list[list[int]]) -> Holdout:
        """The best of a few greedy choices among units, which are in their order of preference."""
        # Beside one large group, the small ones must not all be held out: training needs their variety.
        most_units = ceil(min(2 * self._share, (1 + self._share) / 2) * len(units))
        if self._known:
            most_units = len(units)
        limits = sorted({min(ceil(factor * self._wanted), self._most) for factor in (1, 1.25, 1.5, 2)})
        first = self._add_gap(self._take(units, limits[0], limits[0], most_units, 1))
        if (
            len(first.val) == self._wanted
            and not first.left_out
            and self._count_scored(first) == self._count_scorable()
        ):
            return first
        taken = [
            self._take(order, limit, limit, most_units, 1)
            for order in (units, self._put_rare_classes_first(units))
            for limit in limits
        ]
        taken.append(self._take(sorted(units, key=len), 0, self._most, 1, 1))
        # A small unit may show too little, where a larger one would do.
        taken.append(self._take([unit for unit in units if len(unit) > limits[-1]], 0, self._most, 1, 1))
        return max((self._add_gap(set(val)) for val in dict.fromkeys(map(frozenset, taken))), key=self._rate)

    def _take(self, units: list[list[int]], limit: int, first_limit: int, most_units: int, spare: int) -> set[int]:
        """Take units in their order, up to `limit` images, or `first_limit` for a single one.

        Beyond the share, a unit is taken only for a class that is not scored yet and is in over `spare` units.
        """
        chosen = set(self._pinned)
        seen = self._find_classes(chosen)
        holds = [self._find_classes(unit) for unit in units]
        in_train = Counter(label for labels in holds for label in labels)
        offered = {index for unit in units for index in unit} | chosen
        in_train.update(label for index in range(self._total) if index not in offered for label in self._classes[index])
        for unit, labels in zip(units, holds, strict=True):
            size = len(chosen) + len(unit)
            is_needed = len(chosen) < self._wanted or any(in_train[label] > spare for label in labels - seen)
            fits = size < self._total and size <= max(limit, 0 if chosen else first_limit)
            if most_units and is_needed and fits and all(in_train[label] > 1 for label in labels):
                chosen.update(unit)
                seen |= labels
                in_train.subtract(labels)
                most_units -= 1
        return chosen

    def _put_rare_classes_first(self, units: list[list[int]]) -> list[list[int]]:
        first_with: dict[int, int] = {}
        for number, unit in enumerate(units):
            if len(unit) <= 2 * self._wanted:
                for label in self._find_classes(unit):
                    first_with.setdefault(label, number)
        front, seen = [], set()
        for label in sorted(first_with, key=lambda label: (self._counts[label], label)):
            if label not in seen:
                front.append(first_with[label])
                seen |= self._find_classes(units[front[-1]])
        return [units[number] for number in dict.fromkeys([*front, *range(len(units))])]

    def _cut(self, pieces: int) -> list[list[int]]:
        """The groups as blocks, of which `pieces` make up a group's share. Whole groups and ends come first."""
        ranked = []
        for group in self._free:
            members = _flatten(group)
            counts = Counter(label for index in members for label in self._classes[index])
            has_class_alone = any(number == self._counts[label] for label, number in counts.items())
            if len(members) <= self._wanted and not has_class_alone:
                ranked.append((0, members))
                continue
            blocks = list(_cut_from_end(group, max(round(self._share * len(members) / pieces), 1)))
            for number, block in enumerate(blocks):
                rank = 1 if number == 0 else 2 if number == len(blocks) - 1 else 3
                ranked.append((rank, block))
        ranked.sort(key=lambda item: item[0])
        return [unit for _, unit in ranked]

    def _add_gap(self, val: set[int]) -> Holdout:
        """Leave out the new images that overlap the other side, or nearly repeat one that is close by in a sequence."""
        is_val, is_known = np.zeros(self._total, bool), np.zeros(self._total, bool)
        is_val[list(val)], is_known[list(self._known)] = True, True
        left_out = np.zeros(self._total, bool)
        if footprints := self._grouping.footprints:
            left_out = is_val & ~is_known & footprints.find_overlapping(is_known & ~is_val)
            is_val &= ~left_out
            left_out |= ~is_val & ~is_known & footprints.find_overlapping(is_val)
        repeats = np.zeros(self._total, bool)
        for one, other in (self._grouping.near.T, self._grouping.near.T[::-1]):
            repeats[other[is_val[one]]] = True
        for group in self._grouping.groups if repeats.any() else ():
            if len(group) > 1:
                held = np.array([is_val[step[0]] for step in group])
                reach = max(int(_LONGEST_GAP * len(group)), 1)
                counts = np.cumsum(np.pad(held, (reach + 1, reach)))
                for number in np.flatnonzero(~held & (counts[2 * reach + 1 :] > counts[: len(group)])):
                    step = group[number]
                    left_out[step] |= repeats[step].any() & ~is_known[step] & ~is_val[step]
        return Holdout(set(np.flatnonzero(is_val).tolist()), set(np.flatnonzero(left_out).tolist()))

    def _is_sound(self, holdout: Holdout) -> bool:
        is_enough = len(holdout.val) >= min(self._wanted / 4, _ENOUGH_TO_SCORE)
        shows_objects = self._count_scored(holdout) > 0 or self._count_scorable() == 0
        return is_enough and shows_objects and self._keeps_classes(holdout)

    def _keeps_classes(self, holdout: Holdout) -> bool:
        gone = holdout.val | holdout.left_out
        counts = Counter(label for index in gone for label in self._classes[index])
        return len(gone) < self._total and all(number < self._counts[label] for label, number in counts.items())

    def _rate(self, holdout: Holdout) -> tuple[float, ...]:
        size = len(holdout.val)
        usable = size > 0, self._keeps_classes(holdout), self._is_sound(holdout), size <= 2 * self._wanted
        return *usable, self._count_scored(holdout), -abs(size - self._wanted) - len(holdout.left_out)

    def _count_scored(self, holdout: Holdout) -> int:
        return len(self._find_classes(holdout.val) & self._foreground)

    def _count_scorable(self) -> int:
        return sum(self._counts[label] > 1 for label in self._foreground)

    def _find_classes(self, members: Collection[int]) -> set[int]:
        return {label for index in members for label in self._classes[index]}


def _shuffle_key(key: str) -> bytes:
    """For an order that looks random but is fixed."""
    return hashlib.sha256(ascii(key).encode()).digest()


def _flatten(group: Group) -> list[int]:
    return [index for step in group for index in step]


def _cut_from_end(group: Group, length: int) -> Iterator[list[int]]:
    """Blocks of whole steps, each as near to `length` images as they allow."""
    block: list[int] = []
    for step in reversed(group):
        if block and len(block) + len(step) / 2 > length:
            yield block
            block = []
        block += step
    yield block


def _follow_known(group: Group, known: Mapping[int, str]) -> Iterator[int]:
    """The held-out images of a group that a run has used. In a divided group, a new image must lie inside a block."""
    sides = [{known[index] for index in step if index in known} for step in group]
    is_divided = any("train" in side for side in sides)
    used = [number for number, side in enumerate(sides) if side]
    for number, step in enumerate(group):
        after = bisect_left(used, number)
        around = [number] if sides[number] else used[max(after - 1, 0) : after + 1]
        is_inside = (bool(sides[number]) or len(around) == 2) and all(sides[other] == {"val"} for other in around)
        default = "val" if is_inside or not is_divided else "train"
        yield from (index for index in step if known.get(index, default) == "val")


def split_by_region(overview: np.ndarray, size: Size, share: float) -> tuple[Window, Window]:
    """(train, val) windows of one image: val is the band along a side that leaves both parts the most of each class.

    `overview` is (h, w) class indices, negative where unlabelled, that span the image of size `size`.
    """
    classes = max(int(overview.max()) + 1, 1)
    totals = np.bincount(overview[overview >= 0], minlength=classes)
    best, best_score = (Window.of(size), Window.of(size)), (-1, -1, 0.0, 0.0)
    for part in (share, *(wider for wider in (1.5 * share, 2 * share, 0.5) if share < wider <= 0.5)):
        for axis in (axis for axis in (0, 1) if size[axis] > 1):
            length = min(max(round(part * size[axis]), 1), size[axis] - 1)
            for start in (size[axis] - length, 0):
                ends = (round(edge * overview.shape[axis] / size[axis]) for edge in (start, start + length))
                band = overview.take(np.arange(*ends), axis)
                held = np.bincount(band[band >= 0], minlength=classes)[totals > 0] / totals[totals > 0]
                # A sliver of a class does not count as seeing it.
                trained, scored = int((held <= 0.6).sum()), int((held >= share / 4).sum())
                score = trained, scored, -part, -float(np.abs(held - part).sum())
                if score > best_score:
                    rest = _band(size, axis, 0 if start else length, size[axis] - length)
                    best, best_score = (rest, _band(size, axis, start, length)), score
    return best


def _band(size: Size, axis: int, start: int, length: int) -> Window:
    return Window(start, 0, length, size[1]) if axis == 0 else Window(0, start, size[0], length)
