"""Masks that belong to an image by where they lie, or by a name that goes on from its name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from anysize.data.masks.naming import place_of
from anysize.data.masks.pairing import File, Pair


def pair_by_home(images: Sequence[File], masks: Sequence[File]) -> list[Pair]:
    """Masks in a folder that is named as one image is, or that holds one image, where that is the dataset's way."""
    inside = Counter(folder for image in images for folder in _folders(image))
    by_folder = {
        folder: image
        for image in images
        for folder in _folders(image)
        if inside[folder] == 1 and place_of((folder.rpartition("/")[2],)).rest
    }
    by_folder = by_folder if 2 * len(set(by_folder.values())) > max(len(images), 2) else {}
    # Where images lie in a folder of that name too, it is a sequence's name.
    shared = {folder.rpartition("/")[2].casefold() for folder in inside}
    by_name = defaultdict(list)
    for image in images:
        by_name[image.stem].append(image)
    pairs = []
    for mask in masks:
        folders = _folders(mask)
        name = folders[-1].rpartition("/")[2].casefold() if folders else ""
        named = [] if name in shared else by_name.get(name, [])
        named = [image for image in named if mask.place.split in (None, image.place.split)]
        owner = named[0] if len(named) == 1 else next(filter(None, map(by_folder.get, folders)), None)
        pairs += [Pair(owner, mask)] if owner else []
    return pairs


def _folders(file: File) -> list[str]:
    return [file.name[: match.start()] for match in re.finditer("/", file.name)]


def further_masks(pairs: Sequence[Pair], images: Sequence[File], spare: Sequence[File]) -> list[Pair]:
    """Spare masks such as `a_mask_2` or `a_hair`. `a_2` is none, unless a's own mask is numbered too."""
    first = {pair.image: pair.mask for pair in pairs}
    by_key = defaultdict(list)
    for image in images:
        by_key[image.key].append(image)
    found = []
    for mask in spare:
        starts = (mask.key[: match.start()] for match in re.finditer(r"[\W_]|$", mask.key))
        owners = next((by_key[start] for start in reversed(list(starts)) if start in by_key), [])
        owners = [image for image in owners if mask.place.split in (None, image.place.split)]
        if len(owners) > 1:
            owners = [image for image in owners if image.place.rest == mask.place.rest[: len(image.place.rest)]]
        if len(owners) == 1 and _goes_on(mask, owners[0], first.get(owners[0])):
            found.append(Pair(owners[0], mask))
    # An image with no mask so far gets one only of a kind that other images have.
    kinds = {pair.kind for pair in (*pairs, *found) if pair.image in first}
    return [pair for pair in found if pair.kind in kinds]


def _goes_on(mask: File, image: File, sibling: File | None) -> bool:
    ending = mask.key[len(image.key) :]
    if not re.match(r"[\W_]*\d", ending):
        return True
    own = sibling.key[len(image.key) :] if sibling and sibling.key.startswith(image.key) else ""
    return bool(re.match(r"[\W_]*\d", own))
