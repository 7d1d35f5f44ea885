"""What the tasks' writers share: each input is written on its own, and the shared files are gathered at the end."""

import csv
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anysize.geometry import Size
from anysize.io.atomic import atomic
from anysize.tasks.base import Outputs

Entries = dict[str, list[str]]
"""What the shared files need of one input: by kind, lines of JSON."""


@dataclass(frozen=True)
class Written:
    paths: list[Path]
    """The input's own files."""
    entries: Entries = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """An input that has been written, by this process or by another."""

    source: Path
    name: str
    size: Size
    lines: Callable[[str], Iterable[str | bytes]]
    """Its entries of one kind, which may lie on disk."""

    def entries(self, kind: str) -> Iterator[Any]:
        return map(json.loads, self.lines(kind))


class FileWriter(ABC):
    """`write` keeps nothing, so that inputs can be skipped or shared out. `add` and `close` serve a simple caller."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs = outputs
        self._added: list[Part] = []

    @abstractmethod
    def write(self, prediction: Any, source: Path, stem: Path) -> Written:
        """Write the prediction of the file `source` to `stem` plus endings."""

    @abstractmethod
    def gather(self, parts: Sequence[Part]) -> list[Path]:
        """Write the files that all inputs share. There is at least one part."""

    def remarks(self) -> list[str]:
        """On what was asked for and is not written."""
        return ["--ids is left out: only an instance model numbers objects."] * self.outputs.ids

    def add(self, prediction: Any, source: Path, name: str, stem: Path) -> list[Path]:
        written = self.write(prediction, source, stem)
        self._added.append(Part(source, name, prediction.image.size, written.entries.__getitem__))
        return written.paths

    def close(self) -> list[Path]:
        return self.gather(self._added) if self._added else []


def write_json(path: Path, members: dict[str, Any], key: str, entries: Iterable[Any]) -> Path:
    """An object with `members`, and under `key` a list of entries, one on each line."""
    with atomic(path, suffix="") as temporary, temporary.open("w", encoding="ascii") as file:
        file.write(f'{json.dumps(members).removesuffix("}")}, "{key}": [')
        for index, entry in enumerate(entries):
            file.write(f"{',' if index else ''}\n{json.dumps(entry)}")
        file.write("\n]}\n")
    return path


def write_coco(
    folder: Path, what: str, categories: list[dict[str, Any]], parts: Sequence[Part], names: Sequence[str]
) -> Path:
    """predictions.json, with the parts' entries of the kind `annotations`. Both they and the images count from 1."""
    images = [
        {"id": number, "file_name": name, "height": part.size[0], "width": part.size[1]}
        for number, (part, name) in enumerate(zip(parts, names, strict=True), 1)
    ]
    owned = ((number, entry) for number, part in enumerate(parts, 1) for entry in part.entries("annotations"))
    annotations = ({"id": own, "image_id": image, **entry} for own, (image, entry) in enumerate(owned, 1))
    members = {"info": {"description": f"{what} predicted by anysize"}, "images": images, "categories": categories}
    return write_json(folder / "predictions.json", members, "annotations", annotations)


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> Path:
    # A file name that is not valid UTF-8 must not lose the whole table.
    with atomic(path, suffix="") as temporary, temporary.open("w", encoding="utf-8", errors="replace") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(columns)
        table.writerows(rows)
    return path
