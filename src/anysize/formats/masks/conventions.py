"""What the mask values 0, 1 and 255 mean if neither a setting nor a class file says so.

- Masks of 0 and 1, or of 0 and 255, are binary: they contain the background and the object.
- If some binary masks use 1 and others use 255, the two values are aliases of one class.
- Beside class numbers, 255 means unlabelled. Beside grey levels, as in 0/128/255, it is a class.
- Among object ids, 255 means unlabelled, unless 254 is an id too.
- 0 is the background if it covers most of the pixels. If it is only a few gaps between the classes, it is unlabelled.

Training, evaluation and the matching of class files all take these rules from here.
"""

from collections.abc import Collection, Sequence

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.masks.names import follows_first_rules
from anysize.formats.masks.noise import JPEG_NOISE
from anysize.formats.masks.planes import COLOUR, key_distance, unpack_colours
from anysize.formats.masks.values import MaskScan, describe_keys
from anysize.formats.settings import DataSettings

UNLABELLED = 255
SPECIAL_KEYS = (0, UNLABELLED)
"""These have a meaning by convention, so a class file need not name them."""
BINARY_KEYS = (1, 255, 65535)
"""The values with which programs mark the object of a binary mask."""

_MAX_CLASS_NUMBER = 40
"""Values up to this are class numbers and not grey levels, even if few of them are used."""


def is_binary(keys: Sequence[int]) -> bool:
    """Return whether ascending keys are those of binary masks, in which 255 is the object and not unlabelled."""
    return list(keys) in ([0, 1], [0, 255])


def are_mixed_binary(keys: Sequence[int]) -> bool:
    """Return whether ascending keys may come from binary masks that mark the object with different values."""
    return len(keys) == 3 and keys[0] == 0 and set(keys[1:]) <= set(BINARY_KEYS)


def drop_unlabelled(keys: Sequence[int]) -> list[int]:
    """Return the keys that a list of class names has to cover: all but 255, unless there are only two."""
    return [key for key in keys if key != UNLABELLED or len(keys) == 2]


def may_ignore_255(class_keys: Sequence[int]) -> bool:
    """Return whether a trained model's classes are numbered, so that a 255 in new masks means unlabelled."""
    are_numbered = len(class_keys) > 1 and max(class_keys) <= max(_MAX_CLASS_NUMBER, 2 * len(class_keys))
    return are_numbered and UNLABELLED not in class_keys


def list_object_ids(keys: Collection[int]) -> list[int]:
    """Return the ascending keys that may be instance ids: not 0, and 255 only if 254 is there too."""
    return sorted(set(keys) - ({0} if UNLABELLED - 1 in keys else {0, UNLABELLED}))


def guess_ignored_ids(keys: Collection[int], nodata: Collection[float], start_at_one: bool) -> set[int]:
    """Return the keys that mean unlabelled in masks of objects: those that usually do, unless they continue the ids.

    255 is an id too if there are larger ones, or if the ids of the dataset do not `start_at_one`.
    """
    highest = max((key for key in keys if not is_usually_unlabelled(key, nodata)), default=0)
    ignored = {key for key in keys if is_usually_unlabelled(key, nodata) and (key < 0 or key - 1 not in keys)}
    return ignored if UNLABELLED in nodata or (start_at_one and highest < UNLABELLED) else ignored - {UNLABELLED}


def is_mostly_zero(scan: MaskScan, keys: Collection[int] | None = None) -> bool:
    """Return whether 0 covers over half of all pixels, or of those with one of `keys`. It is then the background."""
    pixels, found = scan.histogram.pixels, scan.histogram.keys
    counted = pixels if keys is None else pixels[np.isin(found, list(keys))]
    return bool(pixels[found == 0].sum() > counted.sum() / 2)


def find_aliases(scan: MaskScan, keys: Sequence[int]) -> dict[int, int]:
    """Map each key that another program wrote for a class to the commoner key of that class.

    Examples are 1 and 255 in binary masks, and 254 and 255 among values that are otherwise far apart. Two keys that
    occur in the same mask are aliases only if they look alike, and the masks are binary apart from that.
    """
    # Nobody numbers two classes 1 and 128: one is a number and the other a grey level.
    is_one_and_grey = len(keys) == 3 and list(keys[:2]) == [0, 1] and 100 <= keys[2] < UNLABELLED
    binary = are_mixed_binary(keys) or (is_one_and_grey and not follows_first_rules())
    pairs = []
    if binary:
        pairs = [(keys[1], keys[2])]
    elif 2 < len(keys) <= 64 and max(keys) >= 128:
        distances = key_distance(np.array(keys)[:, None], np.array(keys)[None])
        close = [(keys[first], keys[second]) for first, second in np.argwhere(np.triu(distances <= 3, 1))]
        if not ((distances > 3) & (distances < JPEG_NOISE)).any() and 2 * len(close) <= len(keys):
            # Other neighbouring numbers may well be two classes.
            pairs = [(first, second) for first, second in close if second in (128, 255) or first >= COLOUR]
    aliases, may_share_masks = {}, len(keys) == 3 and not binary and not follows_first_rules()
    for first, second in pairs:
        with_first, with_second = set(scan.find_masks_with([first])), set(scan.find_masks_with([second]))
        if with_first & with_second and not (may_share_masks and unpack_colours(np.array([first])).max() >= 100):
            continue
        # If 255 only ever fills whole masks, those are unlabelled images.
        if binary and with_second.isdisjoint(scan.find_masks_with([0])):
            continue
        if len(with_second) >= len(with_first):
            aliases[first] = second
        else:
            aliases[second] = first
    return {alias: key for alias, key in aliases.items() if key not in aliases}


def redirect_aliases(aliases: dict[int, int], known: Collection[int]) -> dict[int, int]:
    """Of each two aliases of which only one is `known`, map the other to that one."""
    both_ways = [*aliases.items(), *((key, alias) for alias, key in aliases.items())]
    return {alias: key for alias, key in both_ways if key in known and alias not in known}


def choose_aliases(scan: MaskScan, keys: list[int], known: list[int], settings: DataSettings) -> dict[int, int]:
    """Choose the aliases for training. `known` are the keys that `data.classes` lists or a class file names."""
    if settings.ignore or settings.reduce_zero_label:
        return {}
    aliases = find_aliases(scan, keys)
    if not known:
        return aliases
    aliases = redirect_aliases(aliases, known)
    # If 1 is known to be a class number, 255 means unlabelled.
    return {} if aliases == {UNLABELLED: 1} and settings.ignore is None else aliases


def is_usually_unlabelled(key: int, nodata: Collection[float]) -> bool:
    return key < 0 or key in (UNLABELLED, 65535) or (key != 0 and key in nodata)


def guess_ignored_keys(scan: MaskScan, keys: Sequence[int]) -> list[int]:
    """Return the keys that usually mean unlabelled: 255 beside class numbers, 65535, negative numbers and nodata."""
    if max(keys, default=0) >= COLOUR:
        return []
    candidates = [key for key in keys if is_usually_unlabelled(key, scan.nodata)]
    ids = [key for key in keys if key not in candidates]
    # A rare class does not change what 255 means in all the other masks.
    if scan.rare_keys.isdisjoint(candidates):
        ids = [key for key in ids if key not in scan.rare_keys]
    if len(ids) < 2:
        return [key for key in candidates if key < 0 and len(keys) > 2]
    are_dense = ids[-1] <= _MAX_CLASS_NUMBER or len(ids) >= ids[-1] / 4
    are_palette_indices = bool(scan.palettes) and len(ids) > 2
    are_numbered = ids[-1] < UNLABELLED and (are_dense or are_palette_indices)
    return [key for key in candidates if key != UNLABELLED or are_numbered or key in scan.nodata]


def _is_zero_unpainted(scan: MaskScan, keys: Sequence[int]) -> bool:
    """Return whether 0 is only what a minority of masks leave unpainted, while the classes fill all the others."""
    histogram = scan.histogram
    zero = histogram.select(histogram.keys == 0)
    if len(keys) < 3 or 0 not in keys or not 0 < zero.pixels.sum() < 0.01 * histogram.pixels.sum():
        return False
    # Black is seldom chosen for a rare class, but the number 0 may be one, unless it is only thin lines.
    is_gap = max(keys) >= COLOUR or not zero.forms_areas.any()
    return is_gap and 2 * len(scan.find_masks_with([0])) < len(scan.masks)


def _is_zero_nodata(scan: MaskScan, classes: Sequence[int]) -> bool:
    """Return whether the masks declare 0 as nodata and mean it. Raises if it may as well be the background.

    Programs that rasterise objects set it by habit, and a single class cannot be learned without a background.
    """
    if 0 not in scan.nodata or len(classes) < 2:
        return False
    if is_mostly_zero(scan):
        cause = "the masks declare 0 as nodata, but most of their pixels are 0, as a background would be"
        remedy = (
            "If only the marked areas are labelled, add --set data.ignore=0. "
            'If 0 is the background, add --set "data.ignore=[]".'
        )
        raise InputError(cause, remedy, scan.find_masks_with([0])[0].path)
    return True


def _is_zero_rare(scan: MaskScan, keys: Sequence[int]) -> bool:
    pixels = scan.histogram.pixels
    is_small = 0 < pixels[scan.histogram.keys == 0].sum() < 0.05 * pixels.sum()
    return bool(len(keys) > 3 and is_small and 2 * len(scan.find_masks_with([0])) < len(scan.masks))


def _find_further_segments(scan: MaskScan, keys: Sequence[int]) -> list[int]:
    """Return the segment numbers above 2, if most masks in the Berkeley style have just a background and an object.

    Such a number means another thing in each mask: a further object, or ground that the object encloses.
    """
    plain = sum(values.bands == "segments" and set(values.keys.tolist()) <= {1, 2} for values in scan.masks.values())
    return [key for key in keys if key > 2] if 3 * plain >= 2 * len(scan.masks) else []


def choose_ignored_keys(
    scan: MaskScan, keys: list[int], listed: list[int] | None, named: dict[int, bool], settings: DataSettings
) -> tuple[list[int], list[Finding]]:
    """Choose the keys that mean unlabelled for training, and describe the choice.

    `keys` are those found in the masks, and `listed` those of `data.classes`. `named` has the keys that a class file
    names, each with whether its name means unlabelled.
    """
    in_colour = max(keys, default=0) >= COLOUR
    is_guessed = listed is None and not named
    if is_guessed:
        usual = guess_ignored_keys(scan, keys)
    elif listed is None and in_colour:
        usual = []
    else:
        usual = [key for key in keys if (key == UNLABELLED or key < 0) and key not in named]
    if listed is None and settings.names is None and settings.label_rules > 1:
        is_open = settings.ignore is None and not settings.reduce_zero_label and 0 not in named
        classes = [key for key in keys if key not in (0, *usual)]
        is_nodata = is_open and not in_colour and 0 in keys and _is_zero_nodata(scan, classes)
        unpainted = [0] if is_nodata or _is_zero_unpainted(scan, keys) else []
        usual += [key for key in unpainted + _find_further_segments(scan, keys) if key not in (*named, *usual)]
    usual = [key for key, is_unlabelled in named.items() if is_unlabelled] + usual
    usual = [key for key in usual if key not in (listed or ())]
    is_default, given = settings.ignore is None, scan.parse_ignore(settings.ignore)
    ignored = usual if is_default else given
    if settings.reduce_zero_label:
        ignored = list(dict.fromkeys([0, *ignored]))
        if is_default and UNLABELLED in keys and UNLABELLED not in ignored and not is_binary(keys):
            ignored.append(UNLABELLED)

    findings = []
    if present := [key for key in ignored if key in scan.histogram.keys]:
        share = scan.histogram.pixels[np.isin(scan.histogram.keys, present)].sum() / scan.histogram.pixels.sum()
        message = (
            f"Mask pixels with the value {describe_keys(present)} ({share:.1%} of all) count as unlabelled, so they "
            "are ignored in training and in scores."
        )
        if is_default and usual:
            message += ' To read them as a class, use --set "data.ignore=[]".'
        findings.append(Finding("note", message, topic="Ignored"))
    if is_default and is_guessed and not in_colour and 0 not in ignored and _is_zero_rare(scan, keys):
        message = "The rare mask value 0 is read as a class. If it marks missing data, use --set data.ignore=0."
        findings.append(Finding("note", message))
    if absent := [key for key in given if key not in scan.histogram.keys and key not in SPECIAL_KEYS]:
        findings.append(Finding("warning", f"data.ignore lists {describe_keys(absent)}, which no mask holds."))
    if given and (kept := [key for key in usual if key not in ignored]):
        message = f"The mask value {describe_keys(kept)} is read as a class, because data.ignore does not list it."
        findings.append(Finding("warning", message))
    if is_default and is_guessed and not in_colour and len(keys) > 2 and UNLABELLED in set(keys) - set(ignored):
        message = "The mask value 255 is read as a class. If it means unlabelled, use --set data.ignore=255."
        findings.append(Finding("note", message))
    return ignored, findings
