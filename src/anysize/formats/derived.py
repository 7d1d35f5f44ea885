"""Recognising images that were made from another one: masks, predictions, overlays, previews and resized copies."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from anysize.formats.masks.names import (
    DERIVED_WORDS,
    DOCUMENT_WORDS,
    MASK_WORDS,
    split_words,
)
from anysize.formats.masks.planes import looks_like_mask

_WORDS = MASK_WORDS | DERIVED_WORDS | {"roi", "aoi", "edge", "edges", "boundary", "boundaries", "superpixels"}
_SURE_WORDS = DERIVED_WORDS | {"mask", "masks", "label", "labels", "gt", "groundtruth", "segmentation", "roi", "aoi"}
"""These mark a file as derived even if its name does not say from which image."""
_MAX_FIGURES = 8


def has_derived_word(name: str) -> bool:
    """Whether a file or a folder is named like something that was made from an image."""
    return not _WORDS.isdisjoint(split_words(name))


@lru_cache(maxsize=4096)
def _count_derived_folders(folders: tuple[str, ...]) -> int:
    return sum(map(has_derived_word, folders))


def find_derived(images: Sequence[Path], root: Path) -> dict[Path, Path]:
    """Map each image whose path shows that it was made from another of the `images` to that source.

    Examples beside `a.tif` are `a_pred.tif`, `mask.tif`, `previews/a.jpg`, and `a.png` if it looks like a mask.
    """
    words = {path: tuple(split_words(path.stem)) for path in images}
    marks = {path: _count_derived_folders(path.parts[len(root.parts) : -1]) for path in images}
    by_words: dict[tuple[str, ...], Path] = {}
    for path in sorted(images, key=marks.__getitem__):
        by_words.setdefault(words[path], path)
    derived = {}
    for path in images:
        sources = (by_words[name] for name in _list_source_names(words[path]) if name in by_words)
        source = next(sources, by_words[words[path]])
        if marks[source] < marks[path] or (words[source] != words[path] and marks[source] == marks[path]):
            derived[path] = source
    unmarked = {path.parts[:-1]: path for path in images if _SURE_WORDS.isdisjoint(words[path])}
    for path in images:
        if path.parts[:-1] in unmarked and not _SURE_WORDS.isdisjoint(words[path]):
            derived.setdefault(path, unmarked[path.parts[:-1]])
    return _find_namesake_masks(path for path in images if path not in derived) | derived


def find_figures(images: Sequence[Path]) -> set[Path]:
    """Return the images that are named like the figures of a document, if they are few and have no long number."""
    figures = {path for path in images if not DOCUMENT_WORDS.isdisjoint(split_words(path.stem))}
    if len(figures) > min(len(images) // 4, _MAX_FIGURES):
        return set()
    return {path for path in figures if not re.search(r"\d\d", path.stem)}


def _list_source_names(words: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return the words that the source's name may have. Those of `a_unet_pred_2` are `a_unet` and `a`, among others."""
    first = next((position for position, word in enumerate(words) if word in _WORDS), None)
    if first is None:
        return []
    names = [tuple(word for word in words if word not in _WORDS), words[:first]]
    if first > 1 and words[first - 1].isalpha():
        names.append(words[: first - 1])
    return [name for name in names if name]


def _find_namesake_masks(images: Iterable[Path]) -> dict[Path, Path]:
    """Of files that differ only in their extension, map those that look like masks to one that does not."""
    namesakes = defaultdict(list)
    for path in images:
        namesakes[path.parts[:-1], path.stem].append(path)
    cases = defaultdict(list)
    for group in namesakes.values():
        if len(group) > 1:
            cases[tuple(path.suffix for path in group)].append(group)
    derived: dict[Path, Path] = {}
    for groups in cases.values():
        is_mask = [looks_like_mask(path) for path in groups[len(groups) // 2]]
        if not all(is_mask):
            for group in groups:
                source = group[is_mask.index(False)]
                derived |= {path: source for path, found in zip(group, is_mask, strict=True) if found}
    return derived
