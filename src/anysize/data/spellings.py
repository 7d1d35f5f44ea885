"""Giving one spelling to a class or a keypoint that different files spell differently."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import combinations

from anysize.data.class_matching import normalise_name
from anysize.findings import some
from anysize.formats.annotations import IGNORED, LABELLED_REGION, UNNAMED, AnnotationFile, Category
from anysize.formats.index import FileIndex
from anysize.structures import Schema

_MIN_LETTERS = 3
"""In a shorter name, such as that of a character or an allele, letter case may tell classes apart."""
_MIN_SIMILARITY = 0.8


def unify_spellings(files: Sequence[AnnotationFile], index: FileIndex, model: Schema | None) -> None:
    """Rename the rarer spellings. Names stay apart if one file, the model or the settings have both."""
    settings = index.settings
    if len(files) < 2 or settings.label_rules == 1:
        return
    used = [Counter((entry.category, entry.point_names) for entry in file.annotations) for file in files]
    classes, points = [Counter[str]() for _ in files], [Counter[str]() for _ in files]
    for counts, class_counts, point_counts in zip(used, classes, points, strict=True):
        for (category, names), number in counts.items():
            if category not in (IGNORED, LABELLED_REGION, UNNAMED):
                class_counts[category.name] += number
            point_counts.update(dict.fromkeys(names, number))
    class_names = set[str]().union(*classes)
    known_classes = [name for entry in model.classes for name in (entry.name, *entry.categories)] if model else []
    known_points = model.keypoints.names if model and model.keypoints else re.split("[=:]", settings.keypoints or "")
    new_classes = _choose_spellings(classes, _pair_alike(class_names), known_classes)
    if len(set(settings.names or settings.classes or ()) - {"background", 0}) >= len(class_names) or (
        settings.names and len(settings.names) - ("background" in settings.names) == len(class_names)
    ):
        new_classes = {}
    lists = {category.keypoints for counts in used for category, _ in counts if category.keypoints}
    new_points = _choose_spellings(points, _pair_alike(set[str]().union(*points)) + _pair_typos(lists), known_points)
    if not (new_classes or new_points):
        return
    pairs = some(f"'{old}' as '{new}'" for old, new in (new_classes | new_points).items())
    index.log.add("note", f"Names that files spell differently are read as one: {pairs}.")

    def rename(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(new_points.get(name, name) for name in names)

    def rename_pairs(edges: Sequence[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
        return tuple((new_points.get(start, start), new_points.get(end, end)) for start, end in edges)

    renamed: dict[Category, Category] = {}
    for category in {category for counts in used for category, _ in counts}.union(*(file.categories for file in files)):
        new = replace(
            category,
            name=new_classes.get(category.name, category.name),
            keypoints=rename(category.keypoints),
            skeleton=rename_pairs(category.skeleton),
            flip_pairs=category.flip_pairs and rename_pairs(category.flip_pairs),
        )
        if new != category:
            renamed[category] = new
    for file in files:
        file.categories = tuple(renamed.get(category, category) for category in file.categories)
        for entry in file.annotations:
            entry.category = renamed.get(entry.category, entry.category)
            entry.point_names, entry.absent_points = rename(entry.point_names), rename(entry.absent_points)


def _pair_alike(names: Collection[str]) -> list[tuple[str, str]]:
    """Return the pairs of names that differ only in letter case or separators."""
    groups = defaultdict(list)
    for name in sorted(names):
        if sum(map(str.isalpha, name)) >= _MIN_LETTERS:
            groups[normalise_name(name), tuple(re.findall(r"\d+|-$", name))].append(name)
    return [pair for group in groups.values() for pair in combinations(group, 2)]


def _pair_typos(lists: Collection[tuple[str, ...]]) -> list[tuple[str, str]]:
    """Return the similar names at one position of two keypoint lists that otherwise agree."""

    def is_typo(first: str, second: str) -> bool:
        # A side or a number is marked at either end of a name, or by a digit.
        marks = [(name[:1], name[-1:], re.findall(r"\d+", name)) for name in (first, second)]
        return marks[0] == marks[1] and SequenceMatcher(None, first, second).ratio() >= _MIN_SIMILARITY

    pairs = []
    for first, second in combinations(sorted(lists), 2):
        if len(first) == len(second):
            differing = [pair for pair in zip(first, second, strict=True) if len(set(map(normalise_name, pair))) > 1]
            if 2 * len(differing) < len(first) and all(is_typo(*map(normalise_name, pair)) for pair in differing):
                pairs += differing
    return pairs


def _choose_spellings(
    by_file: Sequence[Counter[str]], pairs: Sequence[tuple[str, str]], known: Collection[str]
) -> dict[str, str]:
    """Return the new name of each name that changes. A `known` spelling wins, and then the commonest."""
    new: dict[str, str] = {}
    for pair in pairs:
        if not any(all(name in names for name in pair) for names in (known, *by_file)):
            ratings = {name: (name in known, sum(counts[name] for counts in by_file), name) for name in pair}
            rare, common = sorted(pair, key=ratings.__getitem__)
            new[rare] = common
    for name in new:
        while new[name] in new:
            new[name] = new[new[name]]
    return new
