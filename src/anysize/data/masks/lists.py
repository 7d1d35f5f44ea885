"""Text files that name the images of a split."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from anysize.data.masks.naming import canonical_split, place_of, words
from anysize.data.masks.pairing import Pair
from anysize.findings import Finding, count
from anysize.io.open import IMAGE_SUFFIXES
from anysize.io.text import read_text

_SUFFIXES = (".txt", ".lst", ".list", ".csv")


def find_lists(files: Iterable[Path]) -> dict[str, Path]:
    """The list file of each split, all from one folder: `train.txt`, `ImageSets/Segmentation/val.txt`."""
    folders: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in sorted(files, key=lambda path: (len(path.name), path)):
        if path.suffix.lower() in _SUFFIXES:
            split, role, rest = place_of((path.stem,))
            if split and role != "mask" and set(rest) <= {"files", "names", "split", "filenames"}:
                folders[path.parent].setdefault(split, path)
    ranked = sorted(folders, key=lambda folder: ("segmentation" not in words(folder.name), len(folder.parts), folder))
    return folders[ranked[0]] if ranked else {}


def listed(path: Path, pairs: Sequence[Pair]) -> tuple[list[Pair], list[Finding]]:
    """The pairs that a list names: by stem, folder or path, from any machine, alone or beside other columns."""
    by_tail: dict[tuple[str, ...], list[Pair]] = defaultdict(list)
    for pair in pairs:
        for tail in {tail for file in (pair.image, pair.mask) for tail in _tails(file.path.as_posix())} | _shared(pair):
            by_tail[tail].append(pair)
    by_folder: dict[tuple[str, ...], list[Pair]] = defaultdict(list)
    for pair in pairs:
        by_folder[_tails(pair.image.path.parent.name)[-1]].append(pair)
    chosen: dict[Pair, None] = {}
    missing = []
    for line in filter(None, map(str.strip, read_text(path).split("\n"))):
        cells = [line, *re.split(r"[,;\t]", line)[::-1], *line.split()]
        tails = [tail for cell in cells for tail in _tails(cell) if tail in by_tail]
        # The longest tail is the surest; a bare row number counts only where nothing else fits.
        best = max(tails, key=lambda tail: (len(tail), len(tail[-1])), default=None)
        if best is not None:
            chosen.update(dict.fromkeys(by_tail[best]))
        elif len(by_folder) > 1 and _tails(line)[-1] in by_folder:
            chosen.update(dict.fromkeys(by_folder[_tails(line)[-1]]))
        elif not line.startswith("#") and not _is_heading(line):
            missing.append(line)
    message = f"{path.name} has {count(len(missing), 'line')} naming no image that has a mask."
    return list(chosen), [Finding("warning", message, tuple(missing))] if missing else []


def _tails(text: str) -> list[tuple[str, ...]]:
    parts = unicodedata.normalize("NFC", text).casefold().strip(" \t\"'\u00a0").replace("\\", "/").split("/")
    stem, dot, suffix = parts[-1].rpartition(".")
    parts[-1] = stem if dot + suffix in IMAGE_SUFFIXES else parts[-1]
    return [tuple(parts[start:]) for start in range(max(len(parts) - 6, 0), len(parts))]


def _shared(pair: Pair) -> set[tuple[str, ...]]:
    """The name without either side's suffix, or the folder that holds just this pair."""
    image, mask = pair.image, pair.mask
    ends = [match.end() for match in re.finditer(r"[^\W_]+", image.stem)]
    common = max((end for end in ends if mask.stem.startswith(image.stem[:end])), default=0)
    name = f"/{image.stem[:common]}" if common else ""
    return set(_tails(image.path.parent.as_posix() + name)) if name or image.path.parent == mask.path.parent else set()


def _is_heading(line: str) -> bool:
    titles = {"id", "ids", "name", "file", "filename", "path", "image", "images", "img", "mask", "label", "split"}
    return all(word in titles or canonical_split(word) != word for word in words(line))
