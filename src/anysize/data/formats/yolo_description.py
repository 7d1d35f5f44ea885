"""What a YOLO dataset's YAML file, or its plain list of names, says: classes, keypoints and splits."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anysize.data.annotated.documents import MALFORMED, Category, Tally, parsing, text_of
from anysize.data.annotated.finder import folded, parts_of
from anysize.data.annotated.naming import split_in
from anysize.errors import InputError
from anysize.io.text import read_text, read_yaml
from anysize.structures.schema import MAX_CLASSES

NAME_LISTS = ("classes.txt", "obj.names", "classes.names")


def recognise(content: Any) -> bool:
    keys = content.keys() if isinstance(content, dict) else set()
    return bool(keys & {"names", "nc"}) and not isinstance(content.get("train"), dict)


@dataclass
class Description:
    files: set[Path] = field(default_factory=set)
    """The files that this was read from."""
    names: dict[int, str] = field(default_factory=dict)
    pose: tuple[int, int] | None = None
    """The count of keypoints, and of numbers for each."""
    point_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By class number or name."""
    mirror: tuple[int, ...] | None = None
    splits: dict[str, set[Path | str]] = field(default_factory=dict)
    """Folders, and the ends of the paths that list files give."""
    missing: dict[str, Path] = field(default_factory=dict)
    """For each split whose stated list or folder does not exist, where it should be."""

    def category(self, index: int, pose: tuple[int, int] | None) -> Category:
        name = self.names.get(index, str(index))
        if pose is None:
            return Category(name, index)
        names = self.point_names.get(str(index)) or self.point_names.get(name) or tuple(map(str, range(pose[0])))
        pairs = [(names[own], names[twin]) for own, twin in enumerate(self.mirror or ()) if own < twin]
        # Exporters write the identity when they do not know, so that is no table.
        return Category(name, index, names, flip_pairs=tuple(pairs) or None)

    def split_of(self, image: Path) -> str | None:
        """The split that names the image most exactly; of equals, the first."""
        keys: list[Path | str] = [_end(image.parts[-length:]) for length in (3, 2, 1)]
        return next((name for key in [*keys, *image.parents] for name, own in self.splits.items() if key in own), None)


def describe(files: Sequence[Path], tally: Tally) -> Description:
    """From the first YAML file that is YOLO's, preferring the usual names, or else from a list of names."""
    yamls = [path for path in files if path.suffix.lower() in (".yaml", ".yml")]
    for path in sorted(yamls, key=lambda path: (len(path.parts), path.stem.lower() not in ("data", "dataset"))):
        try:
            content = read_yaml(path)
        except InputError:
            if path.stem.lower() in ("data", "dataset"):
                raise
            continue
        if recognise(content):
            with parsing(path, "YOLO dataset"):
                return _described(path, content, tally)
    for path in (path for path in files if path.name.lower() in NAME_LISTS):
        return Description({path}, dict(enumerate(filter(None, map(str.strip, read_text(path).splitlines())))))
    return Description()


def _described(path: Path, content: dict[str, Any], tally: Tally) -> Description:
    names = content.get("names") or range(min(int(content["nc"]), MAX_CLASSES))
    names = [names] if isinstance(names, str) else names
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    found = Description({path}, {int(index): text_of(name) for index, name in numbered})
    if content.get("kpt_shape"):
        count, numbers = found.pose = int(content["kpt_shape"][0]), int(content["kpt_shape"][1])
        found.point_names = {
            text_of(key): tuple(map(text_of, own)) for key, own in (content.get("kpt_names") or {}).items()
        }
        if not 0 < count <= MAX_CLASSES or numbers not in (2, 3) or {*map(len, found.point_names.values())} - {count}:
            raise ValueError("kpt_shape must be [count, 2] or [count, 3], and kpt_names must name that many")
        with suppress(*MALFORMED):
            mirror = tuple(map(int, content["flip_idx"]))
            found.mirror = (
                mirror if min(mirror) >= 0 and [mirror[twin] for twin in mirror] == list(range(count)) else None
            )
        if content.get("flip_idx") and found.mirror is None:
            tally.add("warning", "flip_idx does not pair the keypoints, and is not used.", path)
    for key in ("train", "val", "valid", "validation", "test"):
        stated = content.get(key) or []
        for place in map(text_of, stated if isinstance(stated, list) else [stated]):
            if (own := _locate(path.parent, text_of(content.get("path") or ""), place)) is not None:
                found.files.add(own)
                listed = {own} if own.is_dir() else {_end(parts_of(line)[-3:]) for line in read_text(own).splitlines()}
                found.splits.setdefault(split_in([key]) or key, set()).update(listed)
            elif key == "train" or place.lower().endswith(".txt"):
                # Roboflow names a validation folder even in an export that has none, so that is no loss.
                found.missing[split_in([key]) or key] = path.parent.joinpath(*(p for p in parts_of(place) if p != ".."))
    return found


def _end(parts: Sequence[str]) -> str:
    return folded("/".join(parts))


def _locate(folder: Path, base: str, place: str) -> Path | None:
    """The longest end of the stated path that exists below the folder: datasets get moved."""
    parts = [part for part in (*parts_of(base), *parts_of(place)) if part not in ("", "..") and ":" not in part]
    ends = (folder.joinpath(*parts[start:]) for start in range(len(parts)))
    return next(filter(os.path.exists, ends), None)
