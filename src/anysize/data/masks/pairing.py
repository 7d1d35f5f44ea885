"""Matching images with masks by name, whatever prefixes and suffixes each side has."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from anysize.data.masks.naming import ASIDE_WORDS, ROLE_WORDS, SPLITS, Place, canonical_split, words
from anysize.errors import InputError
from anysize.findings import some
from anysize.io.open import IMAGE_SUFFIXES

_Affix = tuple[str, str]
"""A prefix and a suffix."""
MayCross = Callable[["File", "File"], bool]

_AFFIXES_TRIED = 24
_EXAMPLES = 8
_SEPARATORS = " _-."


class Kind(NamedTuple):
    """The words of a mask's path that its image's lacks. Masks of one kind were made alike."""

    folders: tuple[str, ...]
    stem: tuple[str, ...]

    @property
    def words(self) -> tuple[str, ...]:
        return self.folders + self.stem


@dataclass(frozen=True)
class File:
    path: Path
    name: str
    """The path below the dataset's folder, with forward slashes."""
    place: Place

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def stem(self) -> str:
        """In lower case, and without the image's suffix that a name such as `a.jpg.png` keeps."""
        stem = unicodedata.normalize("NFC", self.path.stem).casefold()
        inner, dot, suffix = stem.rpartition(".")
        return inner if inner and dot + suffix in IMAGE_SUFFIXES else stem

    @cached_property
    def key(self) -> str:
        """The stem, with no zeros before its numbers."""
        return re.sub(r"(?<!\d)0+(?=\d)", "", self.stem)


@dataclass(frozen=True)
class Pair:
    image: File
    mask: File
    parts: tuple[tuple[File, str], ...] = field(default=(), compare=False)
    """Where the labels are a binary file for each object or class: all of them, each with its class's name or ""."""
    passed: tuple[tuple[str, tuple[File, ...]], ...] = field(default=(), compare=False)
    """Each reason for which this mask was taken, with the image's other masks that it rules out."""

    @cached_property
    def kind(self) -> Kind:
        shared = {*self.image.name.casefold().split("/")[:-1], self.image.stem}
        folders = (folder for folder in self.mask.name.split("/")[:-1] if folder.casefold() not in shared)
        spoken = (word for folder in folders for word in words(folder) if canonical_split(word) not in SPLITS)
        own = Counter(words(self.image.path.stem))
        return Kind(
            tuple(word for word in spoken if word.isalpha() and (len(self.image.stem) < 4 or word not in own)),
            tuple(filter(str.isalpha, Counter(words(self.mask.path.stem)) - own)),
        )


class AmbiguityError(InputError):
    """Several masks fit one image, or several images one mask."""

    def __init__(self, file: File, candidates: Sequence[File], key: str) -> None:
        cause = f"it pairs with several {key}: {some(candidate.name for candidate in candidates)}"
        remedy = f"Give text that only the right ones have in their paths, with --set data.{key}=TEXT."
        parts = " If each marks one object or one class, use --set data.parts=true."
        super().__init__(cause, remedy + parts * (key == "masks"), file.path)


def pair_up(
    images: Sequence[File], masks: Sequence[File], may_cross: MayCross | None = None, made: Sequence[Pair] = ()
) -> list[Pair]:
    """Pair by the rule that explains the most names, then what is left by further rules. A file may pair with several.

    Files pair within like folders; with `may_cross`, across the folders that it allows. `made` are the dataset's other
    pairs: they show what prefixes and suffixes it has, and a new rule must not be much rarer than theirs.
    """
    pairs: list[Pair] = []
    alike = sum(pair.image.place.split == images[0].place.split for pair in made) if images else 0
    enough = max(alike, min(len(images), len(masks))) / 2
    while images and masks:
        found = _match(images, masks, _best_rules(images, masks, enough, made[:_EXAMPLES]), may_cross)
        if not found:
            break
        pairs += found
        images, masks = unpaired(images, found), unpaired(masks, found)
    return pairs


def unpaired(files: Sequence[File], pairs: Sequence[Pair]) -> list[File]:
    taken = {file.name for pair in pairs for file in (pair.image, pair.mask)}
    return [file for file in files if file.name not in taken]


def _core(stem: str, affix: _Affix) -> str | None:
    prefix, suffix = affix
    if not (stem.startswith(prefix) and stem[len(prefix) :].endswith(suffix)):
        return None
    return stem[len(prefix) : len(stem) - len(suffix)].strip(_SEPARATORS) if prefix or suffix else stem


def _is_usual(affix: _Affix) -> bool:
    return all(word in ROLE_WORDS for word in words(" ".join(affix)))


def _affixes(files: Sequence[File], examples: Sequence[File]) -> list[_Affix]:
    counts: Counter[_Affix] = Counter()
    for file in [*files[:: max(len(files) // 2000, 1)], *examples]:
        stem, tokens = file.key, list(re.finditer(r"[^\W\d_]+|\d+", file.key))
        prefixes = ["", *(stem[: token.end()] for token in tokens[:2])]
        suffixes = ["", *(stem[token.start() :] for token in tokens[-4:])]
        for affix in ((prefix, suffix) for prefix in prefixes for suffix in suffixes):
            core = _core(stem, affix)
            if core or (core == "" and _is_usual(affix)):
                counts[affix] += 1
    # Only words can be told from the name proper without a second file to compare with.
    shared = [affix for affix, count in counts.most_common() if count > 1 and not _is_usual(affix)]
    alone = [affix for affix in counts if len(files) == 1 and not re.search(r"\d", "".join(affix))]
    return list(dict.fromkeys([*filter(_is_usual, counts), *shared[:_AFFIXES_TRIED], *alone]))


def _cores(files: Sequence[File], examples: Sequence[File]) -> dict[_Affix, Counter[str]]:
    return {
        affix: Counter(core for file in files if (core := _core(file.key, affix)) is not None)
        for affix in _affixes(files, examples)
    }


def _best_rules(
    images: Sequence[File], masks: Sequence[File], enough: float, examples: Sequence[Pair]
) -> list[tuple[_Affix, _Affix]]:
    """The (image affix, mask affix) rules that tie for the most pairs. An unusual one must make `enough` of them."""
    if (Counter(file.key for file in images) & Counter(file.key for file in masks)).total() == len(masks):
        return [(("", ""), ("", ""))]
    left = _cores(images, [pair.image for pair in examples])
    right = _cores(masks, [pair.mask for pair in examples])
    scores = {}
    for rule in ((first, second) for first in left for second in right):
        ours, theirs = left[rule[0]], right[rule[1]]
        pairs = sum(min(ours[core], theirs[core]) for core in ours.keys() & theirs.keys())
        usual = all(map(_is_usual, rule))
        # Numbers that differ on both sides tell images apart; they do not mark masks.
        numbered = all(any(word.isdigit() for word in words(" ".join(affix))) for affix in rule)
        if pairs and (usual or (pairs >= enough and not (numbered and _only_numbers_differ(*rule)))):
            scores[rule] = pairs, usual
    best = max(scores.values(), default=None)
    return [rule for rule, score in scores.items() if score == best]


def _only_numbers_differ(first: _Affix, second: _Affix) -> bool:
    ours, theirs = ([word for word in words(" ".join(affix)) if word not in ROLE_WORDS] for affix in (first, second))
    return [word for word in ours if not word.isdigit()] == [word for word in theirs if not word.isdigit()]


def _match(
    images: Sequence[File], masks: Sequence[File], rules: Sequence[tuple[_Affix, _Affix]], may_cross: MayCross | None
) -> list[Pair]:
    masks_of: dict[File, dict[File, None]] = defaultdict(dict)
    for image_affix, mask_affix in rules:
        index: dict[Hashable, list[File]] = defaultdict(list)
        for mask in masks:
            if (core := _core(mask.key, mask_affix)) is not None:
                index[core, may_cross or mask.place.rest].append(mask)
        for image in images:
            for mask in index.get((_core(image.key, image_affix), may_cross or image.place.rest), ()):
                if may_cross is None or may_cross(image, mask):
                    masks_of[image][mask] = None
    images_of: dict[File, list[File]] = defaultdict(list)
    for image, candidates in masks_of.items():
        for mask in _nearest(image, list(candidates), are_images=False):
            images_of[mask].append(image)
    return [Pair(image, mask) for mask, own in images_of.items() for image in _nearest(mask, own, are_images=True)]


def _nearest(file: File, candidates: list[File], are_images: bool) -> list[File]:
    """Those whose names fit the file's best."""
    if len(candidates) == 1:
        return candidates
    numbers = set(re.findall(r"\d+", file.stem))
    preferences: tuple[Callable[[File], int], ...] = (
        lambda other: len(set(words(" ".join(other.place.rest))) & set(words(" ".join(file.place.rest)))),
        lambda other: are_images and other.place.role == "image",
        lambda other: (
            are_images and (ASIDE_WORDS - {"rgb", "color", "colour"}).isdisjoint(Pair(file, other).kind.words)
        ),
        lambda other: len(numbers.intersection(re.findall(r"\d+", other.stem))),
        lambda other: other.path.name.startswith(file.path.name) or file.path.name.startswith(other.path.name),
        lambda other: other.path.stem == file.path.stem,
        lambda other: other.stem == file.stem,
    )
    for preference in preferences:
        best = max(map(preference, candidates))
        candidates = [other for other in candidates if preference(other) == best]
    return candidates
