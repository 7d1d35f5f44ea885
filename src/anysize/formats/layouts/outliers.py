"""Leaving out pairs that are not part of a dataset: figures, and resized or tiled copies of other pairs."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.formats.annotations import FindingLog
from anysize.formats.masks.comparing import is_tile_of, read_size, sample_evenly, show_same_picture
from anysize.formats.masks.names import DOCUMENT_WORDS, ImageFile, Pair, list_name_starts, split_words
from anysize.formats.masks.planes import have_same_aspect_ratio, looks_like_mask
from anysize.io.open import open_stored

_MAX_ODD_PAIRS = 8
_MAX_NAMESAKES = 4
"""More images than this with one name are the frames of several videos, and not copies."""
_MAX_KINDS_OF_COPY = 32
_DISCARDED = re.compile(r"(?:^|/)[_.]?(discards?|discarded|excluded|unused|do[ _-]?not[ _-]?use)/", re.IGNORECASE)
"""`rejected` and `trash` are not listed, since they are classes in inspection and in waste sorting."""


def drop_discarded(files: Sequence[ImageFile], log: FindingLog) -> list[ImageFile]:
    """Leave out the files in folders such as `discarded`, if they are the smaller part of the data."""
    folders = {folder for folder in {file.name.rpartition("/")[0] for file in files} if _DISCARDED.search(f"{folder}/")}
    dropped = dict.fromkeys(file for file in files if file.name.rpartition("/")[0] in folders) if folders else {}
    if not dropped or 2 * len(dropped) >= len(files):
        return list(files)
    message = (
        f"Left out: {count(len(dropped), 'file')} in folders that are named as discarded, such as {min(folders)}. "
        "To use them, rename the folder."
    )
    log.findings.append(Finding("note", message, tuple(file.name for file in dropped)))
    return [file for file in files if file not in dropped]


def undo_stand_ins(pairs: Sequence[Pair], lone_images: Sequence[ImageFile]) -> tuple[list[Pair], list[Pair]]:
    """Return the pairs to keep, and those whose mask has lost its image and took a namesake from another folder.

    Such a folder, with infrared views for example, holds more namesakes of other labelled images than it has pairs.
    """
    if not lone_images:
        return list(pairs), []
    folders = [(pair.image.name.rpartition("/")[0], pair.mask.name.rpartition("/")[0]) for pair in pairs]
    paired = {(pair.image.stem, masks) for pair, (_, masks) in zip(pairs, folders, strict=True)}
    lone_stems = defaultdict(list)
    for image in lone_images:
        lone_stems[image.name.rpartition("/")[0]].append(image.stem)
    counts, totals = Counter(folders), Counter(masks for _, masks in folders)
    wrong = {
        (images, masks)
        for (images, masks), number in counts.items()
        if 2 * number < totals[masks] and sum((stem, masks) in paired for stem in lone_stems[images]) >= number
    }
    undone = dict.fromkeys(pair for pair, both in zip(pairs, folders, strict=True) if both in wrong)
    return [pair for pair in pairs if pair not in undone] if undone else list(pairs), list(undone)


def drop_odd_pairs(pairs: Sequence[Pair], log: FindingLog) -> list[Pair]:
    """Leave out the few pairs that differ from all others both in their paths and in their content."""
    limit = min(len(pairs) // 4, _MAX_ODD_PAIRS)
    odd_places, odd_names = _find_odd_places(pairs, limit), _find_odd_names(pairs, limit)
    if not (suspects := odd_places | odd_names):
        return list(pairs)
    usual = sample_evenly([pair for pair in pairs if pair not in suspects], 4)
    storages = {_describe_storage(pair.mask) for pair in usual}
    usual_are_copies = any(map(_is_saved_twice, usual))
    odd = [
        pair
        for pair in pairs
        if pair in suspects
        and (
            (not usual_are_copies and _is_saved_twice(pair))
            or (_describe_storage(pair.mask) not in storages and pair in odd_places and pair in odd_names)
        )
    ]
    if odd:
        message = f"Left out: {count(len(odd), 'pair')} of files whose names and contents are unlike all the others."
        log.findings.append(
            Finding(
                "warning",
                message,
                tuple(f.name for pair in odd for f in (pair.image, pair.mask)),
                images_left_out=len(odd),
            )
        )
    return [pair for pair in pairs if pair not in odd]


def _find_odd_places(pairs: Sequence[Pair], limit: int) -> set[Pair]:
    """Return the pairs that lie above nearly all others, or in a folder for documents, if there are few."""
    folders = [pair.image.name.rpartition("/")[0] for pair in pairs]
    counts = Counter(folders)
    depths = Counter(folder.count("/") + bool(folder) for folder in folders)
    usual_depth = depths.most_common(1)[0][0]
    odd_folders = {
        folder
        for folder in counts
        if folder.count("/") + bool(folder) < usual_depth or not DOCUMENT_WORDS.isdisjoint(split_words(folder))
    }
    odd = {pair for pair, folder in zip(pairs, folders, strict=True) if folder in odd_folders}
    return odd if len(odd) <= limit else set()


def _find_odd_names(pairs: Sequence[Pair], limit: int) -> set[Pair]:
    """Return the pairs that are named like figures, or have no number where all others have, if there are few."""
    document = re.compile(rf"(?<![a-z])({'|'.join(DOCUMENT_WORDS)})(?![a-z])")
    unnumbered = {pair for pair in pairs if not re.search(r"\d", pair.image.stem)}
    figures = {pair for pair in pairs if document.search(pair.image.stem)}
    return {pair for odd in (unnumbered, figures) if len(odd) <= limit for pair in odd}


def _is_saved_twice(pair: Pair) -> bool:
    return show_same_picture([pair.image.ref, pair.mask.ref])


def _describe_storage(mask: ImageFile) -> Hashable:
    try:
        stored = open_stored(mask.ref)
    except InputError:
        return None
    return stored.raster.channels, stored.raster.dtype, stored.palette is None, looks_like_mask(mask.ref, True)


def drop_copies(pairs: Sequence[Pair], log: FindingLog) -> list[Pair]:
    """Leave out the pairs whose images are smaller copies or tiles of other labelled images, or in another format."""
    by_stem = defaultdict(list)
    for pair in pairs:
        by_stem[pair.image.stem].append(pair.image)
    # Copies that are named in the same way are decided together, from a few examples.
    kinds: dict[tuple[Path, Path, str], list[tuple[ImageFile, ImageFile]]] = defaultdict(list)
    for image in (pair.image for pair in pairs):
        for start in list_name_starts(image.stem):
            sources = by_stem.get(start, ())
            for source in sources if len(sources) <= _MAX_NAMESAKES else ():
                if source is not image and len({image.folders.split, source.folders.split} - {None}) < 2:
                    ending = re.sub(r"\d+", "0", image.stem[len(start) :])
                    kinds[image.path.parent, source.path.parent, ending].append((image, source))
    copies: dict[ImageFile, ImageFile] = {}
    for found in sorted(kinds.values(), key=len, reverse=True)[:_MAX_KINDS_OF_COPY]:
        examples = sample_evenly(found, 3)
        if _is_smaller(*found[0]) and 2 * sum(_is_copy(*example) for example in examples) > len(examples):
            copies.update(found)
        elif _may_be_equal(*found[0]):
            masks = {pair.image: pair.mask for pair in pairs}
            both = [*examples, *((masks[image], masks[source]) for image, source in examples)]
            if all(show_same_picture([first.ref, second.ref], 0) for first, second in both):
                copies.update(found)
    if copies:
        copy, source = next(iter(copies.items()))
        message = (
            f"Left out: {count(len(copies), 'image')} copied, resized or cut from other labelled images, such as "
            f"{copy.name} from {source.name}. To use the copies instead, give a folder that holds only them."
        )
        log.findings.append(Finding("note", message, tuple(file.name for file in copies), images_left_out=len(copies)))
    return [pair for pair in pairs if pair.image not in copies]


def _may_be_equal(image: ImageFile, source: ImageFile) -> bool:
    """Whether the paths suit a PNG that was saved from a TIFF, or a file that was copied into a split's folder."""
    suffixes = image.path.suffix.lower(), source.path.suffix.lower()
    is_in_split = image.folders.split is None and source.folders.split is not None
    return image.stem == source.stem and (is_in_split or suffixes in ((".png", ".tif"), (".png", ".tiff")))


def _is_smaller(image: ImageFile, source: ImageFile) -> bool:
    return 0 < math.prod(read_size(image.ref)) < math.prod(read_size(source.ref))


def _is_copy(image: ImageFile, source: ImageFile) -> bool:
    if not _is_smaller(image, source):
        return False
    is_similar = have_same_aspect_ratio(read_size(image.ref), read_size(source.ref))
    if is_similar and show_same_picture([image.ref, source.ref]):
        return True
    return image.stem != source.stem and is_tile_of(image.ref, source.ref)
