"""Files that say which images are in which split: lists, YAML and JSON files, and tables with a column of splits."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.formats.index import TABLE_SUFFIXES, YAML_SUFFIXES
from anysize.formats.masks.names import SPLITS, Pair, canonical_split, parse_folders, split_words
from anysize.io.open import IMAGE_SUFFIXES, is_image
from anysize.io.text import parse_json, parse_rows, read_head, read_text, read_yaml

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv")
_COLUMN_TITLES = {"id", "ids", "name", "file", "filename", "path", "image", "images", "img", "mask", "label", "split"}
_SPLIT_COLUMN = re.compile(r"\b(split|subset|set|partition|phase|usage)\b", re.IGNORECASE)
_MAX_FILES_TRIED = 16
_HEAD_BYTES = 4096
_Tail = tuple[str, ...]


class SplitExample(NamedTuple):
    """An image with its label file, and the split that their paths or that file give it."""

    image: Path
    labels: Path | None
    split: str | None = None


class Declaration(NamedTuple):
    """The examples, by their positions, that a file puts in a split."""

    file: Path
    members: list[int]
    unmatched: list[str]
    """The entries that name no example."""

    def report(self) -> list[Finding]:
        message = f"{self.file.name} has {count(len(self.unmatched), 'line')} for which no labelled image was found."
        return [Finding("warning", message, tuple(self.unmatched))] if self.unmatched else []


class ExampleLookup:
    """Finds examples by a stem, a folder or a path from any machine."""

    def __init__(self, examples: Sequence[SplitExample]) -> None:
        self._examples = examples
        self._by_file: dict[_Tail, list[int]] = defaultdict(list)
        self._by_folder: dict[_Tail, list[int]] = defaultdict(list)
        in_folders: dict[tuple[Path, Path], list[int]] = defaultdict(list)
        for position, (image, labels, _) in enumerate(examples):
            tails = set(_path_tails(image.as_posix()))
            if labels is not None:
                tails.update(_path_tails(labels.as_posix()), _shared_tails(image, labels))
            for tail in tails:
                self._by_file[tail].append(position)
            in_folders[image.parent, (labels or image).parent].append(position)
        for parents, positions in in_folders.items():
            folders = {folder for parent in parents for folder in (parent, *parent.parents)}
            for tail in {tail for folder in folders for tail in _path_tails(folder.as_posix())}:
                self._by_folder[tail] += positions

    def find(self, line: str, split: str | None = None) -> list[int]:
        """Return the examples that a line names, alone or beside other columns. Of namesakes, those in `split` win."""
        cells = [line, *re.split(r"[,;\t]", line)[::-1], *line.split()]
        if tails := [tail for cell in cells for tail in _path_tails(cell) if tail in self._by_file]:
            # The longest match wins, so that a row number counts only if nothing else matches.
            found = self._by_file[max(tails, key=lambda tail: (len(tail), len(tail[-1])))]
        else:
            tails = _path_tails(line.rstrip("/\\"))
            found = next((self._by_folder[tail] for tail in tails if tail in self._by_folder), [])
            if len(found) == len(self._examples):
                return []
        return [position for position in found if self._examples[position].split == split] or found

    def declare(self, file: Path, lines: Iterable[str], split: str | None = None) -> Declaration:
        members: dict[int, None] = {}
        unmatched = []
        for line in filter(None, dict.fromkeys(map(str.strip, lines))):
            if found := self.find(line, split):
                members |= dict.fromkeys(found)
            elif not line.startswith("#") and not _is_header(line):
                unmatched.append(line)
        return Declaration(file, list(members), unmatched)

    def read_list(self, path: Path, split: str | None = None) -> Declaration:
        return self.declare(path, read_text(path).split("\n"), split)


def find_split_lists(files: Iterable[Path]) -> dict[str, Path]:
    """Find the file that lists the images of each split, such as `train.txt`. All are taken from one folder."""
    folders: dict[Path, dict[str, Path]] = defaultdict(dict)
    lists = (path for path in files if path.suffix.lower() in _LIST_SUFFIXES)
    for path in sorted(lists, key=lambda path: (len(path.name), path.parts)):
        split, role, rest = parse_folders((path.stem,))
        if split and role != "mask" and set(rest) <= {"files", "names", "split", "filenames"}:
            folders[path.parent].setdefault(split, path)
    if not folders:
        return {}
    # Pascal VOC has lists for several tasks, of which ImageSets/Segmentation is the right one.
    best = min(folders, key=lambda folder: ("segmentation" not in split_words(folder.name), len(folder.parts), folder))
    return folders[best]


def read_split_list(path: Path, pairs: Sequence[Pair]) -> tuple[list[Pair], list[Finding]]:
    """Return the pairs that a list file names, and a warning about the lines that name none."""
    found = ExampleLookup([SplitExample(pair.image.path, pair.mask.path) for pair in pairs]).read_list(path)
    return [pairs[position] for position in found.members], found.report()


def read_split_mappings(files: Sequence[Path]) -> Iterator[tuple[Path, dict[str, list[str]]]]:
    """Yield the YAML files, and JSON files named for splits, that define `val` or `test`, with their entries."""
    candidates = [
        path
        for path in files
        if path.suffix.lower() in YAML_SUFFIXES or (path.suffix.lower() == ".json" and "split" in path.stem.lower())
    ]
    for path in _take_shallowest(candidates):
        try:
            content = parse_json(read_text(path), path) if path.suffix.lower() == ".json" else read_yaml(path)
        except InputError:
            if "split" in path.stem.lower():
                raise
            continue
        # nnU-Net's splits_final.json is a list of folds.
        content = content[0] if isinstance(content, list) and content else content
        for section in [content, *content.values()] if isinstance(content, dict) else ():
            entries: dict[str, list[str]] = defaultdict(list)
            for key, value in section.items() if isinstance(section, dict) else ():
                split, _, rest = parse_folders((str(key),))
                if split and set(rest) <= {"files", "names", "split", "path", "folder", "cases"}:
                    entries[split] += _list_entries(value, path)
            if any(entries[split] for split in ("val", "test")):
                yield path, entries


def _list_entries(value: Any, file: Path, depth: int = 0) -> list[str]:
    """Return the names and paths in a value of a YAML file. A list file stands for its lines."""
    if isinstance(value, list) and depth < 2:
        items = (str(item) if type(item) is int else item for item in value)
        return [entry for item in items for entry in _list_entries(item, file, depth + 1)]
    if isinstance(value, dict) and depth < 2:
        return [entry for item in value.values() for entry in _list_entries(item, file, depth + 1)]
    if not isinstance(value, str):
        return []
    if value.lower().endswith(_LIST_SUFFIXES):
        with suppress(InputError):
            if (path := find_moved_path(file.parent, value)) is not None:
                return read_text(path).split("\n")
    return [value]


def find_moved_path(folder: Path, stated: str) -> Path | None:
    """Return the longest end of a stated path that exists below the folder, since datasets get moved."""
    parts = [part for part in re.split(r"[\\/]", stated.strip()) if part not in ("", ".", "..") and ":" not in part]
    return next(filter(os.path.exists, (folder.joinpath(*parts[start:]) for start in range(len(parts)))), None)


def read_split_tables(files: Sequence[Path]) -> Iterator[tuple[Path, list[dict[str, list[str]]]]]:
    """Yield the tables that have a column of splits. Each of their other columns is given as its cells by split."""
    for path in _take_shallowest([path for path in files if path.suffix.lower() in TABLE_SUFFIXES]):
        try:
            if not _SPLIT_COLUMN.search(read_head(path, _HEAD_BYTES).replace(b"\0", b"").decode("latin-1")):
                continue
            rows = parse_rows(read_text(path), path)
        except InputError:
            continue
        # A title or comments may come before the header.
        headers = (
            number for number, row in enumerate(rows[:8]) if len(row) > 1 and any(map(_SPLIT_COLUMN.search, row))
        )
        if (start := next(headers, None)) is None:
            continue
        header, rows = rows[start], rows[start + 1 :]
        columns = list(zip(*(row for row in rows if len(row) == len(header)), strict=True))
        for title, column in zip(header, columns, strict=False):
            splits = [canonical_split(cell.strip()) for cell in column]
            if _SPLIT_COLUMN.search(title) and len(SPLITS.keys() & splits) > 1:
                yield path, [_group_cells(cells, splits) for cells in columns if cells is not column]


def _group_cells(cells: Sequence[str], splits: Sequence[str]) -> dict[str, list[str]]:
    return {name: [cell for cell, split in zip(cells, splits, strict=True) if split == name] for name in SPLITS}


def _take_shallowest(files: Sequence[Path]) -> list[Path]:
    return sorted(files, key=lambda path: (len(path.parts), path.parts))[:_MAX_FILES_TRIED]


def _path_tails(text: str) -> list[_Tail]:
    """Return the last six, five, ... and one parts of a path, in lower case and without an image suffix."""
    parts = unicodedata.normalize("NFC", text).casefold().strip(" \t\"'\u00a0").replace("\\", "/").split("/")
    stem, dot, suffix = parts[-1].rpartition(".")
    if dot + suffix in IMAGE_SUFFIXES:
        parts[-1] = stem
    return [tuple(parts[start:]) for start in range(max(len(parts) - 6, 0), len(parts))]


def _shared_tails(image: Path, labels: Path) -> list[_Tail]:
    """Return the path tails of the name that an image and its mask start with, or else of their common folder."""
    folder, stem = image.parent.as_posix(), image.stem.casefold()
    starts = [stem[: word.end()] for word in re.finditer(r"[^\W_]+", stem)]
    if not is_image(labels):
        return []
    if shared := [start for start in starts if labels.stem.casefold().startswith(start)]:
        return _path_tails(f"{folder}/{shared[-1]}")
    return _path_tails(folder) if image.parent == labels.parent else []


def _is_header(line: str) -> bool:
    return all(word in _COLUMN_TITLES or canonical_split(word) != word for word in split_words(line))
