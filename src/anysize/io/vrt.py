"""GDAL's virtual rasters. A VRT can name URLs and hold Python code, so GDAL gets only a checked copy of its text."""

import re
from pathlib import Path
from typing import ClassVar
from xml.etree import ElementTree

from anysize.errors import InputError
from anysize.io.gdal import GdalSource, Jpeg2000Source
from anysize.io.pictures import PictureSource
from anysize.io.source import lazy_property, report_read_errors
from anysize.io.text import read_text
from anysize.io.tiff import TiffSource

_FILE_TAGS = ("sourcefilename", "sourcedataset")
_SUBCLASSES = {
    *("vrtwarpeddataset", "vrtpansharpeneddataset", "vrtpansharpenedrasterband"),
    *("vrtsourcedrasterband", "vrtderivedrasterband", "vrtwarpedrasterband", "vrtrawrasterband"),
}
_UNSUPPORTED_TAGS = ("dempath", "geoloctransformer", "arraysource")
"""These name further files, which are not checked."""
_REMOTE = re.compile(r"://|^\s*/vsi", re.IGNORECASE)
_MAX_DEPTH = 8
_CONVERT = "If you trust it, make a TIFF of it: gdal_translate -co TILED=YES IN.vrt OUT.tif"


class VrtSource(GdalSource):
    """A mosaic, band stack or warped view of local image files."""

    suffixes = frozenset({".vrt"})
    format_names = ("VRT",)
    driver = "VRT"
    options: ClassVar[dict[str, str]] = {
        "GDAL_VRT_ENABLE_PYTHON": "NO",
        "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
        # The overviews and masks beside a source file could be VRTs that have not been checked.
        "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    }

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
        return text.startswith(b"<") and b"<VRTDataset" in text

    @lazy_property
    def _checked(self) -> tuple[str, list[Path]]:
        files: dict[Path, None] = {}
        with report_read_errors(self.path):
            return _check_file(self.path, files, depth=0), list(files)

    def _get_dataset_name(self) -> str:
        return self._checked[0]

    def list_files(self) -> list[Path]:
        return [*super().list_files(), *self._checked[1]]


def _check_file(path: Path, files: dict[Path, None], depth: int) -> str:
    """Return a VRT's XML with absolute paths and with nested VRTs written out. Add the files it names to `files`."""
    if depth > _MAX_DEPTH:
        raise InputError("the VRT refers to itself", "Build it again from the image files.", path)
    root = ElementTree.fromstring(read_text(path).lstrip())
    for parent in list(root.iter()):
        for child in list(parent):
            tag = child.tag.lower()
            if tag == "overview" or (tag == "metadata" and child.get("domain") != "RPC"):
                parent.remove(child)
    for element in root.iter():
        _check_element(element, path)
    for parent in list(root.iter()):
        for child in list(parent):
            if child.tag.lower() in _FILE_TAGS:
                _check_source(parent, child, path, files, depth)
    return ElementTree.tostring(root, encoding="unicode")


def _check_element(element: ElementTree.Element, path: Path) -> None:
    # GDAL ignores the case of names, and treats an attribute like a child element.
    attributes = {key.lower(): value for key, value in element.attrib.items()}
    for name, value in (*attributes.items(), (element.tag.lower(), element.text or "")):
        if name == "pixelfunctioncode" or (name == "pixelfunctionlanguage" and value.strip().lower() != "c"):
            raise InputError("the VRT computes its pixels with Python code, which is never run", _CONVERT, path)
        if name != "description" and _REMOTE.search(value):
            cause = f"the VRT refers to {value.strip()[:200]}, and only local files are read"
            raise InputError(cause, _CONVERT, path)
        is_unknown_kind = name == "subclass" and value.lower() not in _SUBCLASSES
        if is_unknown_kind or name in _UNSUPPORTED_TAGS or "}" in name or (name in _FILE_TAGS and name in attributes):
            cause = f"the VRT uses {value if is_unknown_kind else element.tag}, which is not supported"
            raise InputError(cause, _CONVERT, path)


def _check_source(
    parent: ElementTree.Element, element: ElementTree.Element, path: Path, files: dict[Path, None], depth: int
) -> None:
    name = (element.text or "").strip()
    beside = path.resolve().parent
    # A VRT that was moved with its files, or written on Windows, still names them as they were.
    portable = name.replace("\\", "/")
    candidates = [beside / name, beside / portable, beside / portable.rpartition("/")[2]]
    if element.get("relativeToVRT", "0") == "0":
        candidates.insert(1, Path(name).absolute())
    source = next((candidate for candidate in candidates if "<" not in name and candidate.is_file()), None)
    if source is None:
        raise InputError(f"the VRT refers to {name[:200]}, which is missing", "Copy that file beside it.", path)
    files[source] = None
    # Without sharing, two open VRTs never use one file handle from two threads.
    element.attrib, element.text = {"relativeToVRT": "0", "shared": "0"}, str(source)
    if parent.get("subClass", "").lower() == "vrtrawrasterband":
        return
    with source.open("rb") as file:
        head = file.read(1024)
    if VrtSource.detect(source, head):
        element.text = _check_file(source, files, depth + 1)
    elif b"<VRTDataset" in head or not any(k.detect(source, head) for k in (TiffSource, PictureSource, Jpeg2000Source)):
        raise InputError(f"the VRT refers to {name}, which is not a TIFF, JPEG 2000 or picture", _CONVERT, path)
    if parent.find("OpenOptions") is None:
        # A file can name any other as its overviews.
        options = ElementTree.SubElement(parent, "OpenOptions")
        ElementTree.SubElement(options, "OOI", key="OVERVIEW_LEVEL").text = "NONE"
