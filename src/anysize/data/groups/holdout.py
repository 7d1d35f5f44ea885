"""Choosing validation images for data that has no validation split. Images are given and returned as indices.

The choice follows from the names and the contents of the images alone, so it is the same on every machine.
"""

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import product
from math import ceil

import numpy as np

from anysize.data.groups.grouping import Group, Grouping
from anysize.data.groups.names import group_by, group_by_rule
from anysize.findings import Finding, count, some
from anysize.geometry import Size, Window

FEWEST_TO_HOLD_OUT = 4
"""If there are fewer different images than this, each image is split by region."""
MAX_SHARE_OF_SOURCE = 0.8
"""If one source has a larger share of the images, folds and confidence intervals use contiguous blocks of it."""

_MAX_HELD_OUT_SHARE = 0.6
_ENOUGH_TO_SCORE = 20
"""This many images are enough for validation, however small a share of the data they are."""
_MAX_VAL_SHARE_OF_CLASS = 0.6
"""A class counts as trained on if the validation strip has at most this share of its pixels."""
_MAX_BUFFER_SHARE = 0.05
"""At most this share of a sequence is left out on each side of a held-out block."""

_Block = list[int]
"""Images that are held out together or not at all: a whole group, or a contiguous part of one."""


@dataclass(frozen=True)
class Holdout:
    val: set[int]
    left_out: set[int] = field(default_factory=set)
    """The images that are in neither split, because they overlap or nearly repeat an image of the other split."""


def hold_out(
    grouping: Grouping, classes: Sequence[Collection[int]], background: Set[int], share: float, known: Mapping[int, str]
) -> Holdout:
    """Hold out about `share` of the images: whole groups if possible, and else contiguous blocks of groups.

    `classes` lists the classes in each image. `known` maps the images that a run has used to the split that they keep.
    """
    return _Splitter(grouping, classes, background, share, known).split()


def hold_out_images(
    grouping: Grouping, classes: Sequence[Collection[int]], share: float, known: Mapping[int, str]
) -> Holdout:
    """Hold out groups in their fixed order until there are enough. Stored runs depend on exactly this choice."""
    return _Splitter(grouping, classes, set(), share, known).split_in_order()


def assign_folds(grouping: Grouping, classes: Sequence[Collection[int]], number: int, kept: Set[int]) -> list[Holdout]:
    """Divide the images into `number` folds of whole groups, or fewer if there are too few. `kept` ones are in none.

    A group with nearly all of the images is cut into contiguous blocks, since nothing else could be trained on.
    """
    splitter = _Splitter(grouping, classes, set(), 1 / number, dict.fromkeys(kept, "train"))
    return splitter.split_into_folds(number)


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
        self._total, self._target_size = len(classes), max(round(share * len(classes)), 1)
        self._max_size = min(max(int(_MAX_HELD_OUT_SHARE * self._total), 2 * self._target_size), self._total - 1)
        self._class_counts = self._count_classes(range(self._total))
        self._foreground = self._class_counts.keys() - background
        self._scorable_classes = sum(self._class_counts[label] > 1 for label in self._foreground)
        self._new_groups: list[Group] = []
        self._already_held_out: set[int] = set()
        # Sorting by a hash gives an order that looks random but is fixed.
        hashes = [hashlib.sha256(ascii(key).encode()).digest() for key in grouping.keys]
        for _, group in sorted(zip(hashes, grouping.groups, strict=True), key=lambda item: item[0]):
            if any(index in known for index in _flatten(group)):
                self._already_held_out.update(_extend_known_split(group, known))
            else:
                self._new_groups.append(group)

    def split_in_order(self) -> Holdout:
        blocks = [_flatten(group) for group in self._new_groups]
        val = self._select_blocks(blocks, 2 * self._target_size, self._total // 2, len(blocks), min_train_blocks=2)
        return Holdout(val or set(min(blocks, key=len, default=())))

    def split(self) -> Holdout:
        choices = [self._choose([_flatten(group) for group in self._new_groups])]
        if self._already_held_out or self._is_acceptable(choices[0]):
            return choices[0]
        for blocks_per_share in (1, 2, 4, 8):
            choices.append(self._choose(self._cut_into_blocks(blocks_per_share)))
            if self._is_acceptable(choices[-1]) and self._count_scored_classes(choices[-1]) == self._scorable_classes:
                break
        best = max(choices, key=self._score)
        if best.val and len(best.val) + len(best.left_out) < self._total:
            return best
        # Every choice takes a class out of training, or all images overlap. Findings warn of both.
        steps = [step for group in self._new_groups for step in group]
        if len(steps) == 1 and not self._known:
            steps = [[index] for index in steps[0]]
        return Holdout(set(min(steps, key=len, default=())))

    def split_into_folds(self, number: int) -> list[Holdout]:
        total = sum(len(_flatten(group)) for group in self._new_groups)
        blocks = []
        for group in self._new_groups:
            members = _flatten(group)
            if len(members) > MAX_SHARE_OF_SOURCE * total:
                parts = np.array_split(np.arange(len(group)), min(number, len(group)))
                blocks += [_flatten(group[part[0] : part[-1] + 1]) for part in parts]
            else:
                blocks.append(members)
        folds: list[set[int]] = [set() for _ in range(min(number, len(blocks)))]
        fold_classes: list[Counter[int]] = [Counter() for _ in folds]

        def find_rarest(block: _Block) -> int:
            return min(self._find_classes(block), key=lambda label: (self._class_counts[label], label), default=-1)

        # Large blocks go first, so that small ones can even out the sizes. Among blocks of one size, those of a rare
        # class come one after another, and so go to different folds.
        for block in sorted(blocks, key=lambda block: (-len(block), find_rarest(block))):
            rarest = find_rarest(block)
            chosen = min(range(len(folds)), key=lambda fold: (len(folds[fold]), fold_classes[fold][rarest]))
            folds[chosen].update(block)
            fold_classes[chosen].update(self._count_classes(block))
        return [self._add_buffer(fold) for fold in folds]

    def _choose(self, blocks: list[_Block]) -> Holdout:
        """Return the best of a few greedy choices among blocks, which are given in order of preference."""
        # If there is one large group, the small ones must not all be held out, because training needs their variety.
        max_blocks = len(blocks) if self._known else ceil(min(2 * self._share, (1 + self._share) / 2) * len(blocks))
        limits = sorted({min(ceil(factor * self._target_size), self._max_size) for factor in (1, 1.25, 1.5, 2)})
        first = self._add_buffer(self._select_blocks(blocks, limits[0], limits[0], max_blocks))
        is_exact = len(first.val) == self._target_size and not first.left_out
        if is_exact and self._count_scored_classes(first) == self._scorable_classes:
            return first
        orders = blocks, self._put_rare_classes_first(blocks)
        choices = [self._select_blocks(order, limit, limit, max_blocks) for order, limit in product(orders, limits)]
        # Also try a single block: the smallest, and a large one, since the smallest may show too few classes.
        for order in (sorted(blocks, key=len), [block for block in blocks if len(block) > limits[-1]]):
            choices.append(self._select_blocks(order, 0, self._max_size, max_blocks=1))
        return max((self._add_buffer(set(val)) for val in dict.fromkeys(map(frozenset, choices))), key=self._score)

    def _select_blocks(
        self, blocks: list[_Block], limit: int, first_limit: int, max_blocks: int, min_train_blocks: int = 1
    ) -> set[int]:
        """Take blocks in their order, up to `limit` images in all, or up to `first_limit` for a single block.

        A block is never taken if training would lose a class. Once there are enough images, a block is taken only for
        a class that validation lacks, and that training keeps in at least `min_train_blocks` other blocks.
        """
        chosen = set(self._already_held_out)
        in_val = self._find_classes(chosen)
        block_classes = [self._find_classes(block) for block in blocks]
        in_train = self._count_classes(set(range(self._total)).difference(chosen, *blocks))
        in_train.update(label for labels in block_classes for label in labels)
        for block, labels in zip(blocks, block_classes, strict=True):
            size = len(chosen) + len(block)
            adds_class = any(in_train[label] > min_train_blocks for label in labels - in_val)
            is_needed = len(chosen) < self._target_size or adds_class
            fits = size < self._total and size <= (limit if chosen else max(limit, first_limit))
            if max_blocks and is_needed and fits and all(in_train[label] > 1 for label in labels):
                chosen.update(block)
                in_val |= labels
                in_train.subtract(labels)
                max_blocks -= 1
        return chosen

    def _put_rare_classes_first(self, blocks: list[_Block]) -> list[_Block]:
        first_block_with: dict[int, int] = {}
        for number, block in enumerate(blocks):
            if len(block) <= 2 * self._target_size:
                for label in self._find_classes(block):
                    first_block_with.setdefault(label, number)
        front, covered = [], set()
        for label in sorted(first_block_with, key=lambda label: (self._class_counts[label], label)):
            if label not in covered:
                front.append(first_block_with[label])
                covered |= self._find_classes(blocks[front[-1]])
        return [blocks[number] for number in dict.fromkeys([*front, *range(len(blocks))])]

    def _cut_into_blocks(self, blocks_per_share: int) -> list[_Block]:
        """Cut the large groups into blocks. Whole groups are preferred, and then the two ends of a group."""
        whole, ends, starts, middles = [], [], [], []
        for group in self._new_groups:
            members = _flatten(group)
            if len(members) <= self._target_size and not self._contain_all_of_a_class(members):
                whole.append(members)
                continue
            last, *others = _cut_from_end(group, max(round(self._share * len(members) / blocks_per_share), 1))
            ends.append(last)
            starts += others[-1:]
            middles += others[:-1]
        return whole + ends + starts + middles

    def _add_buffer(self, val: set[int]) -> Holdout:
        """Leave out the new images that overlap the other split, or nearly repeat a close validation frame."""
        is_val, is_known, left_out, repeats_val = np.zeros((4, self._total), bool)
        is_val[list(val)], is_known[list(self._known)] = True, True
        if footprints := self._grouping.footprints:
            left_out = is_val & ~is_known & footprints.find_overlapping(is_known & ~is_val)
            is_val &= ~left_out
            left_out |= ~is_val & ~is_known & footprints.find_overlapping(is_val)
        pairs = self._grouping.near_duplicates
        # Mark the other image of each pair that has a validation image.
        repeats_val[pairs[:, ::-1][is_val[pairs]]] = True
        sequences = [group for group in self._grouping.groups if len(group) > 1] if repeats_val.any() else []
        for group in sequences:
            is_val_step = np.array([is_val[step[0]] for step in group])
            radius = max(int(_MAX_BUFFER_SHARE * len(group)), 1)
            # A moving sum finds the steps within `radius` of a validation step.
            running_count = np.cumsum(np.pad(is_val_step, (radius + 1, radius)))
            is_near_val = running_count[2 * radius + 1 :] > running_count[: len(group)]
            for number in np.flatnonzero(is_near_val & ~is_val_step):
                step = group[number]
                left_out[step] |= repeats_val[step].any() & ~is_known[step] & ~is_val[step]
        return Holdout(set(np.flatnonzero(is_val).tolist()), set(np.flatnonzero(left_out).tolist()))

    def _score(self, holdout: Holdout) -> tuple[float, ...]:
        """Return a sort key in which larger is better. Earlier entries take priority."""
        size = len(holdout.val)
        checks = size > 0, self._keeps_classes(holdout), self._is_acceptable(holdout), size <= 2 * self._target_size
        return *checks, self._count_scored_classes(holdout), -abs(size - self._target_size) - len(holdout.left_out)

    def _is_acceptable(self, holdout: Holdout) -> bool:
        is_large_enough = len(holdout.val) >= min(self._target_size / 4, _ENOUGH_TO_SCORE)
        shows_objects = self._count_scored_classes(holdout) > 0 or self._scorable_classes == 0
        return is_large_enough and shows_objects and self._keeps_classes(holdout)

    def _keeps_classes(self, holdout: Holdout) -> bool:
        removed = holdout.val | holdout.left_out
        return len(removed) < self._total and not self._contain_all_of_a_class(removed)

    def _contain_all_of_a_class(self, images: Iterable[int]) -> bool:
        return any(number == self._class_counts[label] for label, number in self._count_classes(images).items())

    def _count_scored_classes(self, holdout: Holdout) -> int:
        return len(self._find_classes(holdout.val) & self._foreground)

    def _count_classes(self, images: Iterable[int]) -> Counter[int]:
        return Counter(label for index in images for label in self._classes[index])

    def _find_classes(self, images: Iterable[int]) -> set[int]:
        return {label for index in images for label in self._classes[index]}


def _flatten(group: Group) -> list[int]:
    return [index for step in group for index in step]


def _cut_from_end(group: Group, length: int) -> Iterator[_Block]:
    """Yield blocks of whole steps, the last one first. Each has as near to `length` images as the steps allow."""
    block: _Block = []
    for step in reversed(group):
        if block and len(block) + len(step) / 2 > length:
            yield block
            block = []
        block += step
    yield block


def _extend_known_split(group: Group, known: Mapping[int, str]) -> Iterator[int]:
    """Yield the validation images of a group of which a run has already used some images.

    If the group has training images, a new image goes to validation only if it lies between validation images.
    """
    step_splits = [{known[index] for index in step if index in known} for step in group]
    has_training_images = any("train" in splits for splits in step_splits)
    used = [number for number, splits in enumerate(step_splits) if splits]
    for number, step in enumerate(group):
        if step_splits[number]:
            is_inside_val = step_splits[number] == {"val"}
        else:
            after = bisect_left(used, number)
            is_inside_val = [step_splits[other] for other in used[max(after - 1, 0) : after + 1]] == [{"val"}, {"val"}]
        default = "val" if is_inside_val or not has_training_images else "train"
        yield from (index for index in step if known.get(index, default) == "val")


def split_by_region(overview: np.ndarray, size: Size, share: float, is_sparse: bool = False) -> tuple[Window, Window]:
    """Split an image of size `size` into training and validation windows, so that both contain most of its classes.

    The validation window is a strip along one side. `overview` is a small (h, w) map of the class indices of the whole
    image, and is negative where the image is unlabelled. If the labels are sparse, the strip may have any width that
    leaves half of the labelled pixels for training.
    """
    totals = np.bincount(overview[overview >= 0], minlength=1)
    best, best_score = (Window.of(size), Window.of(size)), (-1, -1, 0, 0.0, 0.0)
    classes = np.count_nonzero(totals)
    shares = [share, *(wider for wider in (1.5 * share, 2 * share, 0.5) if share < wider <= 0.5)]
    further = [step / 40 for step in range(1, 40)] if is_sparse else []
    for position, (strip_share, axis) in enumerate(product(shares + further, (0, 1))):
        is_further = position >= 2 * len(shares)
        if size[axis] == 1 or (is_further and best_score[:3] == (classes, classes, 0)):
            continue
        length = min(max(round(strip_share * size[axis]), 1), size[axis] - 1)
        for start in (size[axis] - length, 0):
            ends = (round(edge * overview.shape[axis] / size[axis]) for edge in (start, start + length))
            strip = overview.take(np.arange(*ends), axis)
            in_val = np.bincount(strip[strip >= 0], minlength=len(totals))[totals > 0] / totals[totals > 0]
            # A window counts as containing a class only if it has enough of the class's pixels.
            trained, scored = int((in_val <= _MAX_VAL_SHARE_OF_CLASS).sum()), int((in_val >= share / 4).sum())
            if is_further and 2 * np.count_nonzero(strip >= 0) > totals.sum():
                continue
            if is_further:
                score = trained, scored, -1, 0.0, -float(np.abs(in_val - share).sum())
            else:
                score = trained, scored, 0, -strip_share, -float(np.abs(in_val - strip_share).sum())
            if score > best_score:
                train = _make_strip(size, axis, 0 if start else length, size[axis] - length)
                best, best_score = (train, _make_strip(size, axis, start, length)), score
    return best


def _make_strip(size: Size, axis: int, start: int, length: int) -> Window:
    return Window(start, 0, length, size[1]) if axis == 0 else Window(0, start, size[0], length)


def describe_holdout(names: Sequence[str], grouping: Grouping, holdout: Holdout, rule: str) -> list[Finding]:
    """Tell the user which images were held out and how they were grouped. `rule` is the setting `data.group`."""

    def list_files(images: Iterable[int]) -> tuple[str, ...]:
        return tuple(sorted(names[index] for index in images))

    val, train = holdout.val, set(range(len(names))) - holdout.val - holdout.left_out
    message = (
        f"The data has no validation split, so {len(val):,} of its {len(names):,} training images "
        "are held out for validation."
    )
    findings = [Finding("note", message, list_files(val), topic="Splits")]
    groups = [set(_flatten(group)) for group in grouping.groups]
    divided = sum(bool(group & val and group & train) for group in groups)
    if evidence := [f"{kind} ({count(number, 'image')})" for kind, number in grouping.evidence.items() if number]:
        message = f"The images form {count(len(groups), 'group')} of related images, found by {'; '.join(evidence)}."
        if grouping.group_names:
            message += f" The names that group them include {some(grouping.group_names, 4)}."
        if not divided:
            message += " No group is in both training and validation."
        if rule == "auto":
            message += " To change that, use --set data.group=folder, --set data.group=none or --set data.group=REGEX."
        findings.append(Finding("note", message, topic="Splits"))
    folders = group_by(name.rpartition("/")[0] for name in names).values()
    mixed = sum(0 < len(val.intersection(members)) < len(members) for members in folders)
    if rule == "auto" and not grouping.group_names and len(folders) > 1 and mixed:
        message = (
            f"Both training and validation take images from {count(mixed, 'folder')}. "
            "If each folder is one video, scene or patient, use --set data.group=folder."
        )
        findings.append(Finding("note", message))
    if divided:
        message = (
            "There are too few groups to hold out a whole one, so validation uses consecutive images from "
            f"{count(divided, 'group')}. Scores on a new video, scene or patient may be lower."
        )
        findings.append(Finding("note", message, topic="Splits"))
    if holdout.left_out:
        message = (
            f"Left out: {count(len(holdout.left_out), 'image')} on the border between training and validation, "
            "so that no validation image overlaps or nearly repeats a training image."
        )
        findings.append(Finding("note", message, list_files(holdout.left_out), images_left_out=len(holdout.left_out)))
    if grouping.footprints:
        overlaps_train = grouping.footprints.find_overlapping(np.isin(np.arange(len(names)), list(train)))
        if leaking := [index for index in val if overlaps_train[index]]:
            message = (
                f"Training tiles overlap {count(len(leaking), 'validation tile')}, which flatters the scores. "
                "Label some tiles of another area."
            )
            findings.append(Finding("warning", message, list_files(leaking)))
    if rule not in ("auto", "image", "none"):
        matched = {index for group in group_by_rule(names, rule) for index in group.members}
        if unmatched := set(range(len(names))) - matched:
            message = f"data.group={rule} does not match {count(len(unmatched), 'image')}, so each is a separate group."
            findings.append(Finding("warning", message, list_files(unmatched)))
    return findings
