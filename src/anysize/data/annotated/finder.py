"""Finding the images that an annotation file names, wherever they lie now."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from urllib.parse import unquote

from anysize.data.annotated.documents import Document, Sheet
from anysize.data.annotated.naming import holds_labels, split_in
from anysize.data.masks.naming import words
from anysize.errors import InputError
from anysize.io.earlier_outputs import find_earlier_outputs
from anysize.io.open import is_image, list_files

_MOST_NEIGHBOURS = 400_000
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "rgb", "color", "colour", "frames", "photos"}


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("\u00a0", " ")


def parts_of(name: str) -> list[str]:
    """The parts of a path from any system."""
    return [part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".")] or [""]


def closeness(name: str, file: Path, folder: Path) -> tuple[int, int]:
    """How well a folder fits an image's name in a file: how many of its stated folders, and of the file's, agree."""
    return _common(map(folded, parts_of(name)[-2::-1]), map(folded, folder.parts[::-1])), _common(
        file.parts, folder.parts
    )


def _common(first: Iterable[str], second: Iterable[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _grouped(named: Iterable[tuple[str, Path]]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for name, path in named:
        groups[folded(name)].append(path)
    return groups


class Finder:
    """The images below `root`, by name."""

    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root = root
        self._files = list(files)
        self._labelling: dict[Path, bool] = {}

    @cached_property
    def images(self) -> list[Path]:
        return sorted(filter(is_image, self._files))

    @cached_property
    def _named(self) -> dict[str, list[Path]]:
        return _grouped((path.name, path) for path in self.images)

    @cached_property
    def _stemmed(self) -> dict[str, list[Path]]:
        return _grouped((path.stem, path) for path in self.images if not self.is_label(path.parent))

    @cached_property
    def neighbours(self) -> "Finder":
        """The images beside a folder that holds only labels, and is named so; none for any other folder."""
        files: list[Path] = []
        if holds_labels(self.root.name) and not self._stemmed:
            with suppress(InputError):
                files.extend(islice(list_files(self.root.parent), _MOST_NEIGHBOURS))
        outputs = find_earlier_outputs(files)
        return Finder(self.root.parent, (path for path in files if path not in outputs))

    def is_label(self, folder: Path) -> bool:
        """Whether the nearest telling name above says that the folder holds masks or other pictures of labels."""
        if folder not in self._labelling:
            names = folder.parts[len(self.root.parts) :][::-1]
            telling = (name for name in names if holds_labels(name) or _IMAGE_WORDS & set(words(name)))
            self._labelling[folder] = holds_labels(next(telling, ""))
        return self._labelling[folder]

    def holders(self, name: str) -> list[Path]:
        """The images of this name; failing that, of this name with another extension."""
        for key in map(folded, (name, unquote(name))):
            if found := self._named.get(key) or self._stemmed.get(key) or self._stemmed.get(key.rpartition(".")[0]):
                return found
        return []

    def locate(self, document: Document) -> None:
        """Give each sheet its image, where there is one."""
        groups = defaultdict(list)
        for sheet in document.sheets:
            if sheet.image is None:
                groups[tuple(parts_of(sheet.name)[:-1])].append(sheet)
        for sheets in groups.values():
            self._choose(sheets, document.path)
            for sheet in sheets:
                sheet.image = sheet.image or self._as_stated(sheet.name, document.path)
            if not any(sheet.image for sheet in sheets):
                self.neighbours._choose(sheets, document.path)

    def _as_stated(self, name: str, file: Path) -> Path | None:
        stated = name.replace("\\", "/")
        # On Windows, merely testing a network path connects to its host.
        paths = (
            [] if stated.startswith("//") else [os.path.normpath(base / stated) for base in (file.parent, self.root)]
        )
        return next(map(Path, filter(os.path.isfile, paths)), None)

    def _choose(self, sheets: Sequence[Sheet], file: Path) -> None:
        """Names that state one folder are settled together, so that a missing image is not taken from elsewhere."""
        names = [parts_of(sheet.name)[-1] for sheet in sheets]
        holders = [self.holders(name) for name in names]
        folders = [{path.parent for path in paths} for paths in holders]
        votes = Counter(folder for own in folders for folder in own)
        fit = {folder: self._fit(sheets[0], file, folder) for folder in votes}
        rank = {folder: (fit[folder], votes[folder], bool(_IMAGE_WORDS & set(words(folder.name)))) for folder in votes}
        least = max(fit.values()) if any(len(own) > 1 for own in folders) else ()
        for sheet, name, paths in zip(sheets, names, holders, strict=True):
            ranked = sorted(paths, key=lambda path: (rank[path.parent], path.name == name), reverse=True)
            if not ranked or fit[ranked[0].parent] < least:
                continue
            best = ranked[0].parent
            for rival in (path for path in ranked if path.parent != best and rank[path.parent] == rank[best]):
                if not rival.samefile(ranked[0]):
                    cause = f"its image '{sheet.name}' could be {ranked[0]} or {rival}"
                    raise InputError(cause, "Name the folder with --set data.images=FOLDER.", file)
            sheet.image = ranked[0]

    def _fit(self, sheet: Sheet, file: Path, folder: Path) -> tuple[int, ...]:
        inner = folder.parts[len(self.root.parts) :]
        wanted, own = sheet.split, split_in(inner)
        stated, near = closeness(sheet.name, file, folder)
        same_split = 0 if None in (wanted, own) else 1 if wanted == own else -1
        namesake = bool(inner) and f" {' '.join(words(inner[-1]))} " in f" {' '.join(words(file.stem))} "
        return stated, not self.is_label(folder), same_split, near, namesake, folder == file.parent
