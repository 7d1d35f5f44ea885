"""Finding XML files by their root element, and the image of a label file that is named after it."""

import re
from collections.abc import Iterator
from pathlib import Path

from anysize.formats.annotations import Annotation, ImageAnnotations
from anysize.formats.base import Match
from anysize.formats.image_matching import ImageMatcher
from anysize.formats.index import FileIndex
from anysize.io.text import read_head

_HEAD_BYTES = 4096


def find_xml(index: FileIndex, root_tag: str) -> Iterator[Match]:
    """Yield a match, without content, for each XML file whose root element has this name."""
    return (Match(index, path, None) for path, tag in index.compute_once(_read_root_tags).items() if tag == root_tag)


def _read_root_tags(index: FileIndex) -> dict[Path, str]:
    tags = {}
    for path in index.files([".xml", ".rsml"]):
        # Without its zero bytes, the start of a UTF-16 file reads as ASCII.
        head = re.sub(rb"(?s)<!--.*?-->", b"", read_head(path, _HEAD_BYTES).replace(b"\0", b""))
        if tag := re.search(rb"<([A-Za-z_]\w*)", head):
            tags[path] = tag[1].decode()
    return tags


def label_named_image(match: Match, annotations: list[Annotation], stated: str | None = None) -> ImageAnnotations:
    """Return the labels of the image that has the file's name, or else the name that the file states."""
    index, path = match.index, match.path
    matcher = index.compute_once(ImageMatcher)
    image = ImageAnnotations(stated or path.stem, annotations, path=matcher.find_same_name(path.stem, path))
    index.locate([image], path, split_in_name=False)
    if image.path is None:
        image.path = matcher.find(path, [path.stem])
        index.locate([image], path, split_in_name=False)
    return image
