"""Masks that differ from all the others, so that no single file decides the classes.

A value that only one mask holds may be a rare class. It is one if that mask is otherwise like the rest. A mask that
only spells the usual values differently is corrected, and one that differs in several ways is left out.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding, count, some
from anysize.formats.masks.conventions import BINARY_KEYS, is_usually_unlabelled
from anysize.formats.masks.names import ImageFile
from anysize.formats.masks.noise import JPEG_NOISE, SMALL_IDS, distance_to_nearest
from anysize.formats.masks.planes import COLOUR, key_distance, value_of
from anysize.formats.masks.reading import ValueCorrection
from anysize.formats.masks.values import MaskScan, MaskValues, describe_keys

T = TypeVar("T", bound=Hashable)
_Masks = Mapping[ImageFile, MaskValues]

_MIN_USUAL_MASKS = 3
_MAX_SHIFT = 3
"""Programs that convert colours or depths move a value by up to this much."""


@dataclass
class Outliers:
    corrections: dict[ImageFile, ValueCorrection] = field(default_factory=dict)
    left_out: dict[ImageFile, InputError] = field(default_factory=dict)
    rare: dict[ImageFile, list[int]] = field(default_factory=dict)
    """The masks that are kept as they are, each with its values that hardly any other mask holds."""
    are_palettes: bool = False
    """The corrected masks only store their colours in another way."""

    def describe_corrections(self) -> list[Finding]:
        """Make one finding for each kind of correction. Only values that are changed by much cause a warning."""
        groups: dict[tuple[Literal["note", "warning"], str], tuple[list[str], dict[str, None]]] = {}
        for mask, correction in self.corrections.items():
            changes = {} if self.are_palettes else {a: b for a, b in correction.keys.items() if a != b}
            level: Literal["note", "warning"] = "note"
            if self.are_palettes:
                text = "They have another palette than the others, or none, and are matched with them"
            elif changes:
                text = "Their values are spelled differently, so "
                if key_distance(np.array(list(changes)), np.array(list(changes.values()))).max() > _MAX_SHIFT:
                    level = "warning"
            else:
                text = "Stray values are given the class around them"
                level = "note" if correction.antialiased else "warning"
            names, listed = groups.setdefault((level, text), ([], {}))
            names.append(mask.name)
            listed |= {f"{describe_keys([a])} is read as {describe_keys([b])}": None for a, b in changes.items()}
        start = "Saved differently from the other masks"
        return [
            Finding(level, f"{start}: {count(len(names), 'mask')}. {text}{some(listed)}.", tuple(names))
            for (level, text), (names, listed) in groups.items()
        ]


def _find_majority(items: Iterable[T], share: float = 0.9) -> T | None:
    counts = Counter(items)
    return next((item for item, number in counts.most_common(1) if number >= share * counts.total()), None)


def find_palette_outliers(scan: MaskScan) -> Outliers | None:
    """Correct the few masks that have the usual colours, but in another palette or in none.

    Returns None if no palette, nor the lack of one, is usual.
    """
    usual = _find_majority((values.palette for values in scan.masks.values()), 0.75)
    if usual is None:
        return None
    outliers = Outliers(are_palettes=True)
    others = {mask: values for mask, values in scan.masks.items() if values.palette != usual}
    if not others:
        return outliers
    used = {key for values in scan.masks.values() if values.palette == usual for key in values.keys.tolist()}
    palette = scan.palettes[usual].tolist() if usual else []
    # A palette may repeat a colour. An index in use wins, and then the lowest.
    order = sorted(range(len(palette)), key=lambda index: (index in used, -index))
    key_of_colour = {palette[index]: index for index in order} if usual else {key: key for key in used}
    for mask, values in others.items():
        keys = colours = values.keys.tolist()
        if values.palette:
            colours = scan.palettes[values.palette].take(values.keys, mode="clip").tolist()
        elif used.issuperset(keys):
            continue
        if all(colour in key_of_colour for colour in colours) and len(set(colours)) == len(colours):
            corrected = {key: key_of_colour[colour] for key, colour in zip(keys, colours, strict=True)}
            if list(corrected.values()) != keys or not usual:
                outliers.corrections[mask] = ValueCorrection(corrected)
        elif used.issuperset(keys) and max(used) < COLOUR:
            outliers.corrections[mask] = ValueCorrection({key: key for key in keys})
    return outliers


def find_outliers(scan: MaskScan, declared: Collection[int], model: Collection[int] = ()) -> Outliers:
    """Judge each mask that holds unusual values. `declared` keys, and those of a trained `model`, are never unusual."""
    outliers, known = Outliers(), {*declared, *model}
    usual, support, is_clean = _find_usual_masks(scan.masks, known, bool(model))
    if not usual or len(usual) == len(scan.masks):
        return outliers
    profile = _Profile(usual, scan, known, is_clean)
    # A value that several files agree on is no accident.
    limit = max(len(scan.masks) // 100, 1)
    for mask, values in scan.masks.items():
        if mask in usual or not (new := profile.find_new_keys(values)):
            continue
        if is_clean and (correction := profile.match_values(values)):
            outliers.corrections[mask] = correction
        elif min(support[key] for key in new) <= limit and (cause := profile.explain_misfit(mask, values, new)):
            areas = [key for key in new if key in values.areas] or new
            classes = str([value_of(key) for key in sorted({*profile.keys, *areas})]).replace(" ", "")
            classes = classes.replace("(", "[").replace(")", "]")
            remedy = f'Correct or remove it. If it is right, use --set "data.classes={classes}".'
            cause = f"the mask holds {describe_keys(areas)}, unlike the other {len(usual):,} masks, and {cause}"
            outliers.left_out[mask] = InputError(cause, remedy, mask.path)
        elif is_clean and (correction := profile.remove_noise(values, new)):
            outliers.corrections[mask] = correction
        else:
            outliers.rare[mask] = [key for key in new if support[key] <= limit]
    return outliers


def _find_usual_masks(masks: _Masks, known: set[int], has_model: bool) -> tuple[_Masks, Counter[int], bool]:
    """Return the masks with no rare key, the number of files with each key, and whether most masks are free of noise.

    No mask is usual if so many have rare keys that this is normal for the dataset.
    """
    # The planes of a stack count as one file, unless there are too few files to compare.
    by_file = len({mask.path for mask in masks}) > _MIN_USUAL_MASKS
    are_noisy = 2 * sum(values.lossy or values.is_noise.sum() > 8 for values in masks.values()) >= len(masks)
    for is_clean in (False,) if are_noisy else (True, False):
        keys = {mask: values.keys.tolist() if is_clean else values.areas for mask, values in masks.items()}
        files: dict[Hashable, set[int]] = {}
        for mask, found in keys.items():
            files.setdefault(mask.path if by_file else mask, set()).update(found)
        support = Counter(key for found in files.values() for key in found)
        if has_model:
            usual = {mask: masks[mask] for mask, found in keys.items() if known.issuperset(found)}
            if 2 * len(usual) >= len(masks):
                return usual, support, is_clean
        for limit in sorted({max(len(files) // divisor, 1) for divisor in (10, 100, len(files))}, reverse=True):
            rare = {key for key, number in support.items() if number <= limit} - known
            usual = (
                {mask: masks[mask] for mask, found in keys.items() if rare.isdisjoint(found)} if rare else dict(masks)
            )
            if len(usual) >= max(0.6 * len(masks), _MIN_USUAL_MASKS):
                return usual, support, is_clean
    return {}, Counter(), False


class _Profile:
    """What the usual masks of a dataset have in common. A property on which they do not agree is None."""

    def __init__(self, usual: _Masks, scan: MaskScan, known: set[int], is_clean: bool) -> None:
        self._is_clean, self._known, self._nodata = is_clean, known, scan.nodata
        found = [values.keys.tolist() if is_clean else values.areas for values in usual.values()]
        self.keys = sorted({key for keys in found for key in keys})
        self._dominant = _find_majority(values.dominant for values in usual.values())
        self._storage = _find_majority(values.storage for values in usual.values())
        self._size = _find_majority(values.size for values in usual.values())
        self._has_objects = any(len(keys) > 1 for keys in found)
        folders = Counter(mask.path.parent for mask in scan.masks)
        self._lone_folders = {folder for folder, number in folders.items() if number == 1}
        if 4 * len(self._lone_folders) > len(scan.masks):
            self._lone_folders = set()
        self._in_colour = max(self.keys, default=0) >= COLOUR
        self._numbers = [key for key in self.keys if not is_usually_unlabelled(key, self._nodata)]
        self._is_binary = len(self.keys) == 2 and self.keys[0] == 0 and not self._in_colour
        targets = np.array(sorted({*self.keys, *known}), np.int64)[:256]
        gaps = key_distance(targets[:, None], targets[None])
        self._are_close = bool(((gaps > 0) & (gaps < SMALL_IDS)).any()) and is_clean

    def find_new_keys(self, values: MaskValues) -> list[int]:
        usual = [*self.keys, *self._known]
        if self._is_clean:
            return sorted(set(values.keys.tolist()).difference(usual))
        areas = np.array(values.areas, np.int64)
        return sorted(areas[distance_to_nearest(areas, usual[:256]) > JPEG_NOISE].tolist())

    def match_values(self, values: MaskValues) -> ValueCorrection | None:
        """Correct a mask that marks a binary object with another value, or whose values are slightly off."""
        keys = sorted(values.keys.tolist())
        if self._is_binary and len(keys) == 2 and keys[0] == 0:
            is_spelling = keys[1] in BINARY_KEYS or (keys[1] >= COLOUR and values.storage != self._storage)
            # If a file or a model says that 1 is a class number, 255 means unlabelled.
            if is_spelling and self.keys[1] in BINARY_KEYS and not (self.keys[1] == 1 and len(self._known) > 2):
                return ValueCorrection({0: 0, keys[1]: self.keys[1]})
        if self._are_close or not values.areas:
            return None
        if values.lossy:
            is_near = distance_to_nearest(np.array(values.areas), self.keys[:256]) <= JPEG_NOISE
            return ValueCorrection({key: key for key in self.keys}, antialiased=True) if is_near.all() else None
        targets = np.array(sorted({*self.keys, *self._known}), np.int64)
        distances = key_distance(values.keys[:, None], targets[None])
        rows = list(
            zip(values.keys.tolist(), targets[distances.argmin(axis=1)].tolist(), distances.min(axis=1), strict=True)
        )
        near = {key: target for key, target, distance in rows if distance <= _MAX_SHIFT}
        areas = [near[key] for key in values.areas if key in near]
        # Two values that both form areas in one mask are two classes, however close they are.
        if len(set(areas)) < len(areas) or all(near.get(key, key) == key for key in values.areas):
            return None
        return ValueCorrection({key: near.get(key, key) for key in keys if key in near or key in values.areas})

    def explain_misfit(self, mask: ImageFile, values: MaskValues, new: Sequence[int]) -> str | None:
        """Return why a mask with the `new` keys cannot be one of the set, or None if they may be rare classes."""
        if len(self._numbers) > 1 and all(is_usually_unlabelled(key, self._nodata) for key in new):
            return None
        keys, is_stored_otherwise = set(values.keys.tolist()), self._storage not in (None, values.storage)
        if is_stored_otherwise and not self._in_colour and any(key >= COLOUR for key in values.areas):
            return "it is in colour while they are not"
        if values.lossy and self._are_close:
            return "JPEG has mixed its class numbers"
        has_other_background = self._dominant not in (None, values.dominant)
        if has_other_background and self._dominant not in keys and len(values.areas) > 1:
            shift = values.dominant - (self._dominant or 0)
            if abs(shift) == 1 and all(key - shift in self.keys for key in values.areas):
                return "all its values are off by one"
        has_no_usual_class = self._has_objects and keys.isdisjoint(set(self.keys) - {self._dominant})
        differences = {
            "it is stored in another way": is_stored_otherwise,
            "it has another size": self._size not in (None, values.size),
            "it is alone in its folder": mask.path.parent in self._lone_folders,
        }
        found = [text for text, differs in differences.items() if differs]
        # An image with the next class number may well come from another source, with another size and folder.
        if self._continue_numbering(new):
            return None
        if (has_other_background or has_no_usual_class) and (found or self._are_foreign(values, new)):
            content = "its background is another" if has_other_background else "it has none of their classes"
            return " and ".join([content, *found[:1]])
        return " and ".join(found) if is_stored_otherwise and len(found) > 1 else None

    def _continue_numbering(self, new: Sequence[int]) -> bool:
        return self._are_close and not self._in_colour and max(new) <= 2 * max(self._numbers, default=0) + SMALL_IDS

    def _are_foreign(self, values: MaskValues, new: Sequence[int]) -> bool:
        """Return whether keys that do not continue the numbering are unlikely to be further classes."""
        has_other_background = self._dominant not in (None, values.dominant)
        is_mostly_new = has_other_background and len(set(new) & set(values.areas)) > max(len(values.areas) / 2, 1)
        are_small_numbers = self._are_close and max(self._numbers, default=0) < SMALL_IDS
        return is_mostly_new or are_small_numbers or (self._is_binary and self.keys[1] in BINARY_KEYS)

    def remove_noise(self, values: MaskValues, new: Sequence[int]) -> ValueCorrection | None:
        """Correct a mask that alone has specks, antialiased edges or JPEG noise."""
        if values.lossy:
            areas = np.array(values.areas, np.int64)
            kept = [*self.keys, *areas[distance_to_nearest(areas, self.keys) > JPEG_NOISE].tolist()]
            return ValueCorrection({key: key for key in kept}, antialiased=True)
        noise = set(new).intersection(values.keys[values.is_noise].tolist())
        if len(noise) < 2:
            return None
        is_antialiased = len(noise) > 8 and not self._are_close
        # Beside other specks, a value of a few pixels is one too.
        dropped = set(new).difference(values.areas) if len(noise) > 4 else noise
        kept = [key for key in values.keys.tolist() if key not in dropped]
        return ValueCorrection({key: key for key in kept or self.keys}, is_antialiased)
