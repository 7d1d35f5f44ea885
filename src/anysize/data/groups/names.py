"""Inferring the sources of images from their paths. Images are given and returned as indices."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

import numpy as np

from anysize.errors import InputError

K = TypeVar("K", bound=Hashable)

_MANY_GROUPS = 10
"""With this many groups, holding out whole ones costs little, even if they turn out not to be sources."""
_MANY_FOLDERS = 3
_MAX_NUMBERED_COPIES = 4

# The marks that Roboflow, file managers, and augmenting and tiling tools add to the name of an image.
_EXPORTED = r"(_(jpe?g|png|bmp|tiff?))?\.rf\.\w+$"
_COPIED = r"^(copy of |aug(mented)?[-_ ]?\d*[-_ ](?=.*\d))"
_COPY = r"copy( ?\(?\d+\)?)?"
_AUGMENTED = r"aug(mented)?|[hv]?flip(ped)?(_?(h|v|lr|ud))?|mirror(ed)?|rot(ated?)?|orig(inal)?"
_COPY_MARKS = re.compile(rf"{_EXPORTED}|{_COPIED}|([-_ .]+({_COPY}|({_AUGMENTED})([-_ ]?-?\d+)*))+$")
_COPY_AND_TILE_MARKS = re.compile(
    rf"{_EXPORTED}|{_COPIED}|([-_ .]+({_COPY}|({_AUGMENTED}|tile|patch|crop)([-_ ]?-?\d+)*|[xy]\d+[-_][xy]\d+))+$"
)
# The position of an image within its source, such as `frame12`, `tile_3_4` or `z05`.
_POSITION = re.compile(
    r"(frame|slice)s?[-_ ]?(no|num|idx|id)?[-_ ]?\d+"
    r"|(?<![a-z])(tile|patch|crop|chip)([-_ ]?\d+)+"
    r"|(?<![a-z])(frm|fr|slc|sl|plane|section|layer|timepoint|mp4|mov|avi|mkv|webm)[-_ .]?\d+(?![a-z\d])"
    r"|(?<![a-z])(r|row|c|col|x|y|top|left)[-_]?\d+[-_]?(r|row|c|col|x|y|top|left)[-_]?\d+(?![a-f\d])"
    r"|(?<![a-z])[tz][-_]?\d{1,5}(?![a-bd-su-y\d])"
    r"|(?<=[-_])f\d+$"
)
_TWO_NUMBERS = re.compile(r"(.*?)(?<![^-_ /])(?:[xyrc]|row|col)?(\d+)[-_ ,]+(?:[xyrc]|row|col)?(\d+)")
_BOX = re.compile(r"(.*(?<!\d)(\d+)_+(\d+))_+(\d+)_+(\d+)")
_DATE = re.compile(
    r"(?<![\d@])((19|20)\d\d(?P<a>[-_./]?)[01]\d(?P=a)[0-3]\d|[0-3]\d[-_.][0-3]\d[-_.]20\d\d"
    r"|\d\d[01]\d[0-3]\d(?=[-_ /]))"
    r"([-_ t]+[0-2]\d[-_.:h]?[0-5]\d[-_.:m]?[0-5]\d)?(?!\d)|(?<![^-_ /])(19[89]|20[0-4])\d(?=[-_ /])"
)
_PATIENT_WORDS = "patient|subject|participant|donor|case|pat|subj|sub"
_SOURCE_WORDS = rf"{_PATIENT_WORDS}|video|vid|clip|movie|sequence|seq|scene|slide|volume|vol|stack|series|flight"
_PATIENT = re.compile(rf"(?<![a-z])({_PATIENT_WORDS})[-_ ]?\d+(?![-_ ]\d+[-_ ]\D)")
_NUMBERED_SOURCE = re.compile(rf"(?<![a-z])({_SOURCE_WORDS})[-_ ]?\d")
_SOURCE_WORD = re.compile(rf"({_SOURCE_WORDS})s?")
_LETTERED_SOURCE = re.compile(rf"({_SOURCE_WORDS})[a-z]")
_NUMBERED_CATEGORIES = "class|cls|category|label|type|grade|defect|batch|part|fold|set"
# Categories into which people sort images, whatever their source.
_CATEGORY = re.compile(
    rf"({_NUMBERED_CATEGORIES}|cat|images|train|data|extra|new|old|orig(inal)?|aug(mented)?|synthetic|real|other|empty"
    r"|good|bad|ok|nok|ng|defective|(ab)?normal|healthy|diseased|benign|malignant|pos(itive)?|neg(ative)?|with(out)?"
    r"|crack|scratch|dent|hole|stain|easy|hard|small|candidates)s?\d*"
)


@dataclass(frozen=True)
class NamedGroup:
    """Images whose paths show that they share a source."""

    label: str
    members: list[int]
    is_certain: bool = True
    """This is False for a prefix that could also be a date, a category or a camera setting."""


def group_by(keys: Iterable[K], members: Iterable[int] | None = None) -> dict[K, list[int]]:
    """Return the members that have each key. By default, the members are the positions of the keys."""
    keys = list(keys)
    groups = defaultdict(list)
    for key, member in zip(keys, range(len(keys)) if members is None else members, strict=True):
        groups[key].append(member)
    return dict(groups)


def natural_key(name: str) -> list[str]:
    """Return a sort key that puts `2` before `10`."""
    return [part.rjust(24, "0") if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def strip_suffix(name: str) -> str:
    return re.sub(r"(?<=[^/])\.[^./]+$", "", name.casefold())


def find_originals(names: Sequence[str], of_tiles: bool = False) -> list[str]:
    """Return each path in lower case, without its suffix and the marks of a copy, or with `of_tiles` also of a tile."""
    marks = _COPY_AND_TILE_MARKS if of_tiles else _COPY_MARKS
    paths = [strip_suffix(name) for name in names]
    present, originals = set(paths), []
    if not of_tiles:
        # Many files that are numbered in this way were saved under one name, and are not copies.
        numbered = Counter(path.rpartition("(")[0].rstrip() for path in paths if path.endswith(")"))
        present -= {path for path, number in numbered.items() if number > _MAX_NUMBERED_COPIES}
    for path in paths:
        folder, slash, stem = path.rpartition("/")
        stem = marks.sub("", stem) or stem
        if not of_tiles:
            # An exported file may have been an augmented one.
            stem = marks.sub("", stem) or stem
        # "a (2)" is a copy only if there is an "a", since Windows also numbers unrelated files in this way.
        unnumbered = re.sub(r" ?\(\d+\)$", "", folder + slash + stem)
        originals.append(unnumbered if unnumbered in present else folder + slash + stem)
    return originals


def group_by_rule(names: Sequence[str], rule: str) -> list[NamedGroup]:
    """Group images by the setting `data.group`, which is `folder` or a regular expression."""
    if rule == "folder":
        keys: list[str | None] = [name.rpartition("/")[0] or "." for name in names]
    else:
        matches = map(re.compile(rule).search, names)
        keys = [match[min(match.re.groups, 1)] if match else None for match in matches]
    if not any(keys):
        raise InputError(
            f"data.group={rule} matches the path of no image, such as {names[0]}",
            "Give auto, folder, image, none, or a regular expression that finds the source in such a path.",
        )
    return [NamedGroup(key, members) for key, members in group_by(keys).items() if key]


def find_grids(paths: Sequence[str]) -> dict[str, dict[int, tuple[int, int]]]:
    """Find tiles that are named by pixel offsets (`a_256_0`, `a_256_0_768_512`) or by row and column (`a_1_0`).

    The result maps each prefix to its tiles, and each tile to its two numbers.
    """
    candidates: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
    for index, path in enumerate(paths):
        box = _BOX.fullmatch(path)
        if box and int(box[4]) - int(box[2]) == int(box[5]) - int(box[3]) >= 16:
            path = box[1]
        if match := _TWO_NUMBERS.fullmatch(path):
            candidates[match[1]][index] = int(match[2][-9:]), int(match[3][-9:])
    grids = {}
    for prefix, tiles in candidates.items():
        coordinates = [np.unique(axis) for axis in zip(*tiles.values(), strict=True)]
        steps = np.concatenate([np.diff(axis) for axis in coordinates])
        is_full = len(tiles) > 1 and 3 * len(tiles) >= len(coordinates[0]) * len(coordinates[1])
        if not is_full or not len(steps):
            continue
        starts_at_zero = coordinates[0][0] == coordinates[1][0] == 0
        are_offsets = np.median(steps) >= 16 and (starts_at_zero or np.gcd.reduce(np.concatenate(coordinates)) >= 16)
        # If there is only one prefix, `a_1_0` could also be frame 0 of video 1.
        if are_offsets or (starts_at_zero and len(candidates) > 1 and min(map(len, coordinates)) > 1):
            grids[prefix] = tiles
    return grids


def find_series(paths: Sequence[str], members: Sequence[int]) -> dict[str, list[int]]:
    """Group numbered images by the text before their last number. Each series is in the order of its numbers."""
    numbered = [index for index in members if re.search(r"\d", paths[index])]
    numbered.sort(key=lambda index: natural_key(paths[index]))
    return group_by((re.sub(r"\d[-_.:\d]*\D*$", "", paths[index]) for index in numbered), numbered)


def names_a_source(prefix: str) -> bool:
    return _NUMBERED_SOURCE.search(prefix) is not None


def group_by_names(
    paths: Sequence[str], classes: Sequence[Collection[int]], look_distinct: Callable[[list[list[int]]], bool]
) -> list[NamedGroup]:
    """Find the largest groups that folders and prefixes give. `paths` come from `find_originals`, so copies are equal.

    The paths form a prefix tree of words, which is walked from its root. The branches of a node are sources if they are
    numbered or named as sources, if `look_distinct` says that their pixels differ, or if there are many of them. They
    are never sources if they only sort the images by class. `classes` lists the classes in each image.
    """
    tile_prefixes = {index: prefix for prefix, tiles in find_grids(paths).items() for index in tiles}
    parsed = [_parse_path(tile_prefixes.get(index, path)) for index, path in enumerate(paths)]
    words = [path_words for path_words, _ in parsed]
    has_position = [positioned or index in tile_prefixes for index, (_, positioned) in enumerate(parsed)]
    common = takewhile(lambda pair: pair[0] == pair[1], zip(min(words), max(words), strict=False))
    shared_depth = max((number + 1 for number, (word, _) in enumerate(common) if word.endswith("/")), default=0)
    groups: list[NamedGroup] = []

    def has_several_images(members: list[int]) -> bool:
        return any(paths[index] != paths[members[0]] for index in members)

    def add_group(members: list[int], depth: int, is_certain: bool = True) -> None:
        if has_several_images(members):
            label = "_".join(word.removeprefix("@") for word in words[members[0]][shared_depth:depth])
            groups.append(NamedGroup(label.replace("/_", "/").rstrip("/") or paths[members[0]], members, is_certain))

    pending = [(list(range(len(paths))), 0)]
    while pending:
        members, depth = pending.pop()
        branches = group_by(("".join(words[index][depth : depth + 1]) for index in members), members)
        add_group([index for index in branches.pop("", []) if has_position[index]], depth)
        before = words[members[0]][max(depth - 2, 0) : depth]
        named = [word for word in branches if _is_identifier(word, before)]
        if len(named) > 1 and not _are_sorted_by_class([branches[word] for word in named], classes):
            candidates = [branches[word] for word in named if has_several_images(branches[word])]
            are_distinct = len(candidates) > 1 and look_distinct(candidates)
            for word in named:
                branch = branches.pop(word)
                is_explicit = word.endswith("/") or has_position[branch[0]] or names_a_source("_".join([*before, word]))
                add_group(branch, depth + 1, are_distinct or is_explicit)
        candidates = [branch for branch in branches.values() if has_several_images(branch)]
        categories = [word for word in branches if _CATEGORY.fullmatch(word.rstrip("/"))]
        are_categories = 2 * len(categories) >= len(branches) or (len(candidates) < _MANY_GROUPS and bool(categories))
        if len(candidates) > 1 and not are_categories and not _are_sorted_by_class(candidates, classes):
            is_certain = look_distinct(candidates)
            are_many = len(candidates) >= _MANY_GROUPS and 4 * max(map(len, candidates)) <= len(members)
            are_folders = len(candidates) >= _MANY_FOLDERS and all(
                word[0] != "@" and word[-1] == "/" for word in branches
            )
            if is_certain or are_many or are_folders:
                for branch in candidates:
                    add_group(branch, depth + 1, is_certain)
                continue
        pending += [(branch, depth + 1) for branch in candidates]
    return groups


def _are_sorted_by_class(groups: Sequence[Sequence[int]], classes: Sequence[Collection[int]]) -> bool:
    """Return whether most groups have a class that most of their images show, and that no other group has."""
    counts = [Counter(label for index in members for label in classes[index]) for members in groups]
    totals = Counter(label for members in groups for index in members for label in classes[index])
    with_class = sum(
        any(number == totals[label] and 2 * number > len(members) for label, number in count.items())
        for members, count in zip(groups, counts, strict=True)
    )
    return 2 * with_class > len(groups)


def _parse_path(path: str) -> tuple[list[str], bool]:
    """Return the words of a path without its position in a source, and whether it had such a position.

    A folder's last word ends in a slash. A date becomes one word that starts with @.
    """
    path, positions = _POSITION.subn("", path)
    path = _COPY_MARKS.sub("", path.rstrip("-_ ."))
    path = _DATE.sub(lambda match: "_@" + re.sub(r"\D", "", match[0])[:8], path)
    # A patient is one source, whichever folders and visits the images are sorted into.
    patient = _PATIENT.search(path)
    words = re.findall(r"[^-_ .,()/]+/?", path)
    return [re.sub(r"[-_ ]", "", patient[0]), *words] if patient else words, positions > 0


def _is_identifier(word: str, before: Sequence[str]) -> bool:
    """Return whether a word names one source, as `video3` does, or any word after `patient` or `labeled-data/`."""
    word, before = word.rstrip("/"), [earlier.rstrip("/") for earlier in before]
    if before == ["labeled", "data"] or _LETTERED_SOURCE.fullmatch(word):
        return True
    if word.startswith("@") or _CATEGORY.fullmatch(word):
        return False
    if before and _SOURCE_WORD.fullmatch(before[-1]):
        return True
    numbers_a_category = word.isdecimal() and bool(before) and re.fullmatch(_NUMBERED_CATEGORIES, before[-1])
    return re.search(r"\d", word) is not None and not numbers_a_category
