"""Telling the annotation files of a folder by their content, and reading each with its format's reader."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from anysize.data.annotated.documents import Document, Tally, parsing
from anysize.data.annotated.finder import Finder, parts_of
from anysize.data.annotated.naming import split_in
from anysize.data.folders import USE_PREDICTIONS, DataFiles
from anysize.data.formats import coco, deeplabcut, geojson, labelme, panoptic, via, yolo, yolo_description
from anysize.data.masks.naming import canonical_split
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.io.open import is_image
from anysize.io.text import MAX_JSON_BYTES, parse_json, parse_rows, read_text
from anysize.progress import track

_JSON, _TABLES, _YAML = (".json", ".geojson"), (".csv", ".tsv"), (".yaml", ".yml")
SUFFIXES = (*_JSON, *_TABLES, *_YAML)
_TELLING_KEY = re.compile(r'"(annotations|shapes|regions|Feature|FeatureCollection)"')
_HEADER_CHARACTERS = 1 << 20


def read_documents(given: Path, settings: DataSettings, files: DataFiles, tally: Tally) -> list[Document]:
    """Every annotation file of a folder, or the one given, with its images located."""
    root = given if given.is_dir() else given.parent
    if not settings.splits:
        folder = Path(os.path.normpath(root / Path(settings.images or "").expanduser()))
        return _Reader(
            given, folder if settings.images and folder.is_dir() else None, settings, files, tally
        ).documents()
    documents = []
    for name, paths in settings.splits.items():
        labels, images = (root / Path(text.replace("\\", "/")).expanduser() for text in (paths.masks, paths.images))
        own = _Reader(labels, images, settings, files, tally).documents() if labels.exists() and images.is_dir() else []
        for sheet in (sheet for document in own for sheet in document.sheets):
            sheet.split = canonical_split(name.partition("+")[0])
        documents += own
    return documents


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """For images that exist only inside annotation files. It goes when the program ends."""
    return tempfile.TemporaryDirectory(prefix="anysize-")


class _Reader:
    def __init__(
        self, given: Path, images: Path | None, settings: DataSettings, data_files: DataFiles, tally: Tally
    ) -> None:
        self._given, self._key, self._tally = given, settings.class_key, tally
        self._root = given if given.is_dir() else given.parent
        self._data_files = data_files
        files = data_files.below(self._root, chosen=[given])
        files = [path for path in files if not (path in data_files.edited and is_image(path))]
        id_folders = set(panoptic.id_folders(files))
        self._files = [path for path in files if path.parent not in id_folders] if id_folders else files
        if images is None:
            text = (settings.images or "").replace("\\", "/").casefold()
            marked = [path for path in self._files if text in path.relative_to(self._root).as_posix().casefold()]
            self._finder = Finder(self._root, marked or self._files)
        else:
            self._finder = Finder(images, (path for path in data_files.below(images) if path not in data_files.edited))
        self._maps = geojson.Maps(self._finder)

    def documents(self) -> list[Document]:
        # A YAML file describes the whole folder: it is YOLO's, or DeepLabCut's.
        whole = self._given.is_dir() or self._given.suffix.lower() in _YAML
        files = self._files if whole else [self._given]
        documents = []
        for path in track([path for path in files if path.suffix.lower() in (*_JSON, *_TABLES)], "Reading labels"):
            try:
                document = self._json(path) if path.suffix.lower() in _JSON else self._table(path)
            except InputError as error:
                self._tally.fail(error)
                continue
            if document is not None and self._leave_out_unedited(document):
                self._place(document)
                documents.append(document)
        self._tally.failures += deeplabcut.unread_tables(files)
        return documents + (self._yolo(files) if whole else [])

    def _leave_out_unedited(self, document: Document) -> bool:
        """Drop the images of a file from `predict` that nobody has corrected. Returns whether the file is still of use.

        A wholly unedited file that was given as the data was asked for, and is kept.
        """
        if document.path in self._data_files.edited:
            document.predicted = True
            document.sheets = [replace(sheet, origin="corrected") for sheet in document.sheets]
        unedited = sum(sheet.origin == "predicted" for sheet in document.sheets)
        if self._data_files.use_predictions or (document.path == self._given and unedited == len(document.sheets)):
            return True
        message = f"Images whose predictions nobody has edited are left out: <n>. {USE_PREDICTIONS} uses them."
        self._tally.add("note", message, document.path, unedited)
        document.sheets = [sheet for sheet in document.sheets if sheet.origin != "predicted"]
        if unedited and not document.sheets:
            self._data_files.unedited[document.path] = None
        return bool(document.sheets) or not unedited

    def _json(self, path: Path) -> Document | None:
        text = read_text(path, MAX_JSON_BYTES)
        if not _TELLING_KEY.search(text) and text.rstrip().endswith(("}", "]")):
            return None
        content = parse_json(text, path)
        if panoptic.recognise(content):
            with parsing(path, "COCO panoptic"):
                return panoptic.read(path, content, self._tally)
        if coco.recognise(content):
            with parsing(path, coco.NAME):
                return coco.read(path, content, self._tally)
        if labelme.recognise(content):
            with parsing(path, labelme.NAME):
                return self._labelme(path, content)
        if geojson.recognise(content):
            with parsing(path, geojson.NAME):
                return geojson.read(path, content, self._tally, self._key, self._maps)
        with parsing(path, via.NAME):
            return via.read(path, content, self._tally, self._key) if via.recognise(content) else None

    def _table(self, path: Path) -> Document | None:
        text = read_text(path)
        if via.HEADER.search(text, 0, _HEADER_CHARACTERS):
            with parsing(path, via.NAME):
                return via.read_rows(path, parse_rows(text, path), self._tally, self._key)
        if deeplabcut.recognise(text[:_HEADER_CHARACTERS]):
            with parsing(path, deeplabcut.NAME):
                return deeplabcut.read(path, parse_rows(text, path))
        return None

    def _labelme(self, path: Path, content: dict[str, Any]) -> Document:
        document = labelme.read(path, content, self._tally)
        (sheet,) = document.sheets
        # Files are often renamed in pairs, which leaves imagePath stale.
        if any(image.parent == path.parent for image in self._finder.holders(f"{path.stem}.*")):
            stated = parts_of(sheet.name)[-1]
            sheet.name = stated if Path(stated).stem == path.stem else f"{path.stem}.*"
        self._place(document)
        if sheet.image is None and (data := labelme.embedded_image(content)):
            sheet.name, sheet.embedded = path.relative_to(self._root).as_posix(), True
            sheet.image = Path(tempfile.mkdtemp(dir=_scratch().name)) / f"{path.stem}.png"
            sheet.image.write_bytes(data)
        return document

    def _yolo(self, files: Sequence[Path]) -> list[Document]:
        texts = [path for path in files if path.suffix.lower() == ".txt"]
        if not texts:
            return []
        description = yolo_description.describe(files if self._given.is_dir() else [self._given], self._tally)
        return yolo.read(self._root, texts, description, self._finder, self._tally)

    def _place(self, document: Document) -> None:
        """Find the images, and their splits: from the file's name, else its folders, else the image's folders."""
        folders = document.path.parts[len(self._root.parts) : -1]
        shared = document.format not in (labelme.NAME, geojson.NAME)
        stated = split_in([*folders, document.path.stem if shared else ""])
        for sheet in document.sheets:
            sheet.split = stated
        self._finder.locate(document)
        for sheet in document.sheets:
            if stated is None and sheet.image and sheet.image.is_relative_to(self._finder.root):
                sheet.split = split_in(sheet.image.relative_to(self._finder.root).parts[:-1])
