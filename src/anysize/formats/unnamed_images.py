"""Finding the images of a dataset that no annotation file names, and what their folders' names say about them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from anysize.formats.annotations import ImageAnnotations
from anysize.formats.index import FileIndex
from anysize.formats.masks.names import parse_folders

_NO_OBJECT = re.compile(
    r"\b(good|ok|okay|normals?|negatives?|neg|backgrounds?|bg|free|defectfree|healthy|empty|blank|flawless|intact)$"
    r"|^(good|ok|normal|negative|background|empty) (parts?|samples?|examples?|cases?|tiles?|patches|products?|only)$"
    r"|^(no|non|not|without) ?(defect|anomal|object|damage|crack|fault|lesion|finding|tumou?r)\w*$"
)
_NEGATION = re.compile(r"\b(no|non|not|n|un|ab|false|surface) (good|ok|okay|normal|negative|healthy|empty)")
_NOT_LABELLED = re.compile(r"\b(un|not |non )(label+ed|annotated)\b|\b(todo|to do|to annotate|to predict|unlabel)\b")


def _list_words(folder: str) -> str:
    """Return a folder's words, without numbers and without those for splits, images and labels."""
    return " ".join(filter(str.isalpha, " ".join(parse_folders((folder,)).rest).split()))


@lru_cache(maxsize=4096)
def says_background(folder: str) -> bool:
    """Whether a folder's name, such as `good` or `no_defect`, says that its images contain no object."""
    words = _list_words(folder)
    return bool(_NO_OBJECT.search(words)) and not _NEGATION.search(words)


@lru_cache(maxsize=4096)
def says_unlabelled(folder: str) -> bool:
    return bool(_NOT_LABELLED.search(_list_words(folder)))


def folders_of(path: Path, root: Path) -> list[Path]:
    """Return the folders between `root` and a file. The root's own name says nothing."""
    return list(path.parents[: max(len(path.parts) - len(root.parts) - 1, 0)]) if path.is_relative_to(root) else []


def find_unnamed_images(
    labelled: Sequence[ImageAnnotations], named: Iterable[ImageAnnotations], index: FileIndex
) -> dict[Path, str | None]:
    """Return the images that are not `named`, and lie beside `labelled` ones or in a folder of good images.

    Each comes with its split. An image that a damaged label file may be for is not among them.
    """
    taken = {path for image in named for path in (image.path, *image.band_files)}
    splits: dict[Path, set[str | None]] = defaultdict(set)
    for image in labelled:
        if image.path:
            splits[image.path.parent].add(image.split)
    unnamed = [path for path in index.finder.images if path not in taken and path not in index.claimed]
    damaged = {Path(error.path).stem for error in index.log.failures if error.path}
    found = {}
    for path in unnamed:
        if path.stem in damaged or path.name in damaged:
            continue
        if shared := splits.get(path.parent):
            found[path] = next(iter(shared)) if len(shared) == 1 else None
            continue
        is_good = any(says_background(folder.name) for folder in folders_of(path, index.root))
        if is_good and not index.finder.is_label_folder(path.parent):
            found[path] = index.split_of_image(path)
    return found
