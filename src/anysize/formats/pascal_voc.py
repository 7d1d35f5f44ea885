"""Pascal VOC's XML. It is not read, but recognised, so that a user learns why."""

from anysize.errors import InputError
from anysize.formats.index import FileIndex
from anysize.io.text import read_head

_HEAD_BYTES = 1 << 16
_FILES_TO_TRY = 20


def explain_pascal_voc(index: FileIndex) -> InputError | None:
    """Return the error for data without usable labels, if it has Pascal VOC files."""
    for path in index.files([".xml"])[:_FILES_TO_TRY]:
        head = read_head(path, _HEAD_BYTES).replace(b"\0", b"")
        if b"<annotation" in head and b"<bndbox" in head:
            if b"<polygon" in head or b"<segm>" in head:
                cause = "this is Pascal VOC XML with polygons added, which anysize does not read"
                return InputError(cause, "Export the labels as a COCO segmentation.", path)
            cause = "this is a boxes-only export: Pascal VOC XML has boxes only, and no masks or keypoints"
            return InputError(cause, "Export the labels as a segmentation, with polygons or masks.", path)
    return None
