"""Whether the values of masks number classes or objects."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from anysize.data.annotated.pieces import Pieces, pieces_of
from anysize.data.masks.census import take_census
from anysize.data.masks.pairing import File
from anysize.data.masks.planes import BLANK, open_plane
from anysize.errors import InputError
from anysize.io.threads import visit

Ids = Literal["objects", "classes", "coded"]

CODE = 1000
"""Cityscapes and KITTI store class times this, plus the object's number."""

_SAMPLED_MASKS = 64
_MOST_CLASSES = 32


def _sampled(files: Sequence[File]) -> Sequence[File]:
    return files[:: len(files) // _SAMPLED_MASKS + 1]


def sampled_pieces(files: Sequence[File]) -> list[Pieces]:
    def work(file: File) -> Pieces:
        return pieces_of(open_plane(file.path, by_colour=False).keys, 0, file.path)

    return [own for _, own in visit(_sampled(files), work, "Looking at masks") if not isinstance(own, InputError)]


def evidence(masks: Sequence[Pieces]) -> tuple[Ids, str]:
    """How to read masks that are to give objects, and why."""
    values = sorted({value for pieces in masks for value in pieces} - {BLANK})
    if len(values) <= 1:
        return "classes", "they hold one value"
    coded, known = [value for value in values if value >= CODE], set(values)
    numbered = all(value % CODE <= 1 or value - 1 in known for value in coded)
    # Objects that count up past a thousand pass through the hundreds.
    if coded and numbered and values[-1] < 256 * CODE and not any(256 <= value < CODE for value in values):
        return "coded", f"the values count up from multiples of {CODE}"
    areas = [[piece.area for piece in own] for pieces in masks for own in pieces.values()]
    scattered = np.mean([len(own) > 1 and sorted(own)[-2] >= 0.1 * max(own) for own in areas])
    if scattered >= 0.5:
        return "classes", f"{scattered:.0%} of the values of a mask lie in several parts"
    if _count_up([sorted(pieces.keys() - {BLANK}) for pieces in masks]):
        return "objects", "the values of each mask count up, and each is mostly in one piece"
    if len(values) > min(_MOST_CLASSES, max(len(areas) / 2, 3)):
        return "objects", f"there are {len(values):,} values, each mostly in one piece"
    return "classes", f"the same {len(values)} values recur, and a mask may hold any of them"


def _count_up(masks: Sequence[list[int]]) -> bool:
    values = sorted({value for own in masks for value in own})
    return bool(np.mean([own == values[: len(own)] for own in masks]) >= 0.9)


def hint_of_objects(files: Sequence[File]) -> tuple[bool, str] | None:
    """Where masks may number objects though no task says so: whether that is the likelier reading, and why."""
    census = take_census(_sampled(files))
    if census.meant(snap=True).smeared and len(census.tally.keys) > 4 * np.count_nonzero(census.tally.solid):
        return None
    masks = [sorted(set(keys.tolist()) - {0}) for keys in census.held.values()]
    masks = [own if 254 in own else [value for value in own if value != 255] for own in masks]
    values, lengths = len({value for own in masks for value in own}), {len(own) for own in masks} - {0}
    # Classes are as many in every mask, or else skip numbers; and they recur.
    counting = _count_up(masks) and values > 2 and (len(lengths) > 1 or values > _MOST_CLASSES)
    unique = values > _MOST_CLASSES and sum(map(len, masks)) < 1.1 * values and (len(masks) >= 8 or values > 255)
    if not counting and not unique:
        return None
    ids, reason = evidence(sampled_pieces(files))
    return None if ids == "classes" else (len(lengths) > 3 or values > _MOST_CLASSES, reason)
