"""Settling, by names and then by content, which files count where several pair with one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import permutations
from typing import TypeVar

import numpy as np

from anysize.data.masks.likeness import Sketch, follows_from, is_fixed, is_one_picture, overlap
from anysize.data.masks.naming import ASIDE_WORDS
from anysize.data.masks.pairing import AmbiguityError, File, Kind, Pair
from anysize.data.masks.parts import part_names
from anysize.data.masks.planes import looks_like_mask
from anysize.data.masks.reader import same_shape
from anysize.errors import InputError
from anysize.io.open import open_raster

T = TypeVar("T")

_SAMPLED_IMAGES = 6
_SAMPLED_MASKS = 32
_MOST_OVERLAP = 0.15
"""Of masks that are parts of one labelling. Two people's outlines of one thing share twice as much."""


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: -(-len(items) // most) or 1]


def _is_jpeg(file: File) -> bool:
    return file.path.suffix.lower() in (".jpg", ".jpeg", ".jpe", ".jfif")


def one_image_each(pairs: Sequence[Pair]) -> list[Pair]:
    """Of several images for one mask, the only photograph, or the best copy of one picture."""
    images: dict[File, list[File]] = defaultdict(list)
    for pair in pairs:
        images[pair.mask].append(pair.image)
    contests: dict[object, list[File]] = defaultdict(list)
    for mask, own in images.items():
        if len(own) > 1:
            own.sort(key=lambda image: (_is_jpeg(image), image.name))
            contests[tuple((Pair(mask, image).kind, image.path.suffix) for image in own)].append(mask)
    for masks in contests.values():
        rows = [images[mask] for mask in _spread(masks, 3)]
        places = [at for at in range(len(rows[0])) if not all(looks_like_mask(row[at].path) for row in rows)]
        if not places or (len(places) > 1 and not all(is_one_picture([row[at].path for at in places]) for row in rows)):
            raise AmbiguityError(masks[0], rows[0], "images")
        images |= {mask: [images[mask][places[0]]] for mask in masks}
    return [Pair(own[0], mask) for mask, own in images.items()]


def one_labelling_each(pairs: Sequence[Pair], parts: bool | None) -> list[Pair]:
    """A pair for each image: with its best mask, or with all its masks as parts. `parts` is as in the settings."""
    groups: dict[File, list[Pair]] = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: (pair.image.name, len(pair.mask.name), pair.mask.name)):
        groups[pair.image].append(pair)
    if len(groups) == len(pairs):
        return [own[0] for own in groups.values()]
    return _Contest(groups).settled(parts)


class _Contest:
    def __init__(self, groups: dict[File, list[Pair]]) -> None:
        self._groups = groups
        self._reasons: dict[File, dict[str, list[File]]] = defaultdict(dict)

    def settled(self, parts: bool | None) -> list[Pair]:
        self._prefer("they are named as class masks", lambda pair: ASIDE_WORDS.isdisjoint(pair.kind.words))
        self._prefer("they hold the training ids", lambda pair: "trainids" in pair.mask.stem)
        self._prefer("they lie in a folder of masks", lambda pair: pair.mask.place.role == "mask")
        self._prefer("the others are JPEG", lambda pair: not _is_jpeg(pair.mask))
        self._prefer("the others are pictures, or of another shape", lambda pair: pair.kind not in self._pictures)
        self._prefer("the others mark the same area in every image", lambda pair: pair.kind not in self._fixed)
        names = part_names([pair for own in self._groups.values() for pair in own], is_sure=bool(parts))
        if self._contested() and names and (parts or (parts is None and self._are_disjoint())):
            return [
                self._explained(replace(own[0], parts=tuple((pair.mask, names[pair.kind]) for pair in own)))
                for own in self._groups.values()
            ]
        self._prefer("the others hold nothing more", lambda pair: pair.kind not in self._redundant)
        if any({"nd", "second"}.intersection(pair.kind.words) for own in self._contested() for pair in own):
            self._prefer("they are named as the first", lambda pair: not {"st", "first"}.isdisjoint(pair.kind.words))
        counts = Counter(kind for own in self._groups.values() for kind in {pair.kind for pair in own})
        self._prefer("few images have the others", lambda pair: 2 * counts[pair.kind] > len(self._groups))
        if 2 * len(self._contested()) < len(self._groups):
            plainest = {own[0] for own in self._groups.values()}
            self._prefer("their names are the plainest, and most images have only one", plainest.__contains__)
        if contested := self._contested():
            raise AmbiguityError(contested[0][0].image, [pair.mask for pair in contested[0]], "masks")
        return [self._explained(own[0]) for own in self._groups.values()]

    def _explained(self, pair: Pair) -> Pair:
        return replace(pair, passed=tuple((why, tuple(own)) for why, own in self._reasons[pair.image].items()))

    def _contested(self) -> list[list[Pair]]:
        return [own for own in self._groups.values() if len(own) > 1]

    def _prefer(self, reason: str, is_better: Callable[[Pair], bool]) -> None:
        """A kind that gives way is dropped even where it has no rival, or two kinds of label would be mixed."""
        lost: set[Pair] = set()
        kinds: set[Kind] = set()
        for own in self._contested():
            if better := {pair.kind for pair in own if is_better(pair)}:
                lost.update(pair for pair in own if not is_better(pair))
                kinds |= {pair.kind for pair in own} - better
        for image, own in list(self._groups.items()) if lost else ():
            if gone := [pair for pair in own if pair in lost or (pair.kind in kinds and not is_better(pair))]:
                self._reasons[image][reason] = [pair.mask for pair in gone]
                self._groups[image] = [pair for pair in own if pair not in gone]
        self._groups = {image: own for image, own in self._groups.items() if own}

    @cached_property
    def _sketches(self) -> dict[Pair, Sketch]:
        sketches = {}
        for own in _spread(self._contested(), _SAMPLED_IMAGES):
            for pair in own[:_SAMPLED_MASKS]:
                with suppress(InputError):
                    sketches[pair] = Sketch.of(pair.mask.path)
        return sketches

    def _sampled(self) -> list[dict[Pair, Sketch]]:
        """For each sampled image that still has rivals, its masks."""
        rows = ({pair: self._sketches[pair] for pair in own if pair in self._sketches} for own in self._contested())
        return [row for row in rows if len(row) > 1]

    def _kinds_where(self, holds: Callable[[dict[Pair, Sketch]], bool]) -> set[Kind]:
        kinds: dict[Kind, dict[Pair, Sketch]] = defaultdict(dict)
        for pair, sketch in self._sketches.items():
            kinds[pair.kind][pair] = sketch
        return {kind for kind, own in kinds.items() if holds(own)}

    @cached_property
    def _pictures(self) -> set[Kind]:
        def is_picture(pair: Pair, sketch: Sketch) -> bool:
            with suppress(InputError):
                return not sketch.is_flat or not same_shape(
                    *map(_upright, (sketch.size, open_raster(pair.image.path).size))
                )
            return False

        return self._kinds_where(lambda own: all(map(is_picture, own, own.values())))

    @cached_property
    def _fixed(self) -> set[Kind]:
        return self._kinds_where(lambda own: is_fixed(list(own.values())))

    def _are_disjoint(self) -> bool:
        rows = [list(row.values()) for row in self._sampled()]
        if not rows or not all(sketch.is_binary for row in rows for sketch in row):
            return False
        shared, marked = np.sum([overlap(row) for row in rows], axis=0)
        return bool(shared < _MOST_OVERLAP * marked)

    @cached_property
    def _redundant(self) -> set[Kind]:
        """The kinds that follow from another. Of two that say the same, the commoner stays, or that of numbers."""
        follows: dict[tuple[Kind, Kind], bool] = {}
        for row in self._sampled():
            for first, second in permutations(row, 2):
                kinds = first.kind, second.kind
                follows[kinds] = follows.get(kinds, True) and follows_from(row[first], row[second])
        counts = Counter(pair.kind for own in self._groups.values() for pair in own)
        coloured = self._kinds_where(lambda own: any(sketch.in_colour for sketch in own.values()))

        def rank(kind: Kind) -> tuple[int, bool, int, Kind]:
            return -counts[kind], kind in coloured, len(kind.words), kind

        return {
            coarse
            for (coarse, fine), holds in follows.items()
            if holds and (not follows[fine, coarse] or rank(coarse) > rank(fine))
        }


def _upright(size: Iterable[int]) -> tuple[int, int]:
    """EXIF may turn either file."""
    short, long = sorted(size)
    return long, short
