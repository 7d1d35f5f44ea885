"""What the tasks' writers share: each input's files are written on their own, and the tables at the end."""

import csv
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anysize.data.formats.coco import annotations_digest
from anysize.geometry import Size
from anysize.io.atomic import atomic
from anysize.io.output_record import OVERLAY_ENDING, SCORES_ENDING, Role
from anysize.structures import Schema

COCO_FILE = "predictions.json"


@dataclass(frozen=True)
class Outputs:
    """What `predict` writes beside its main output."""

    overlay: bool = False
    scores: bool = False
    """Class probabilities, or heatmaps."""
    ids: bool = False
    """A raster of object ids."""


@dataclass(frozen=True)
class Written:
    """What a writer made of one input."""

    files: dict[Path, Role]
    lines: dict[str, Iterable[str]] = field(default_factory=dict)
    """What the tables need of it: lines of JSON, by kind. They are made as they are read, once."""


@dataclass(frozen=True)
class Part:
    """One input's share of the tables."""

    name: str
    size: Size
    lines: Callable[[str], Iterable[str]]
    """Its lines of one kind."""

    def read(self, kind: str) -> Iterator[Any]:
        return map(json.loads, self.lines(kind))


class Writer(ABC):
    """Writes a task's predictions. It keeps no state, so inputs can be skipped or shared among processes."""

    tables: tuple[str, ...] = ()
    """The names of the files that all inputs share."""

    def __init__(self, schema: Schema, outputs: Outputs) -> None:
        self.schema, self.outputs = schema, outputs

    @abstractmethod
    def endings(self, source: Path) -> list[str]:
        """Every ending, and at least one, that `write` may add to a stem for this input. The likeliest is first."""

    def view_endings(self) -> list[str]:
        """The endings of the overlay and the scores, if they were asked for."""
        asked = {OVERLAY_ENDING: self.outputs.overlay, SCORES_ENDING: self.outputs.scores}
        return [ending for ending, is_asked in asked.items() if is_asked]

    @abstractmethod
    def write(self, prediction: Any, source: Path, stem: Path) -> Written:
        """Write the prediction of the file `source` to `stem` plus endings."""

    def write_tables(self, parts: Sequence[Part], folder: Path) -> list[Path]:
        return []

    def notes(self) -> list[str]:
        """Messages about options that do not apply to the task."""
        return ["--ids is left out: only an instance model numbers objects."] if self.outputs.ids else []


def write_json(path: Path, members: dict[str, Any], key: str, entries: Iterable[Any]) -> Path:
    """Write an object with `members`, and under `key` a list of entries, one on each line."""
    with atomic(path, suffix="") as temporary, temporary.open("w", encoding="ascii", newline="\n") as file:
        file.write(f'{json.dumps(members).removesuffix("}")}, "{key}": [')
        for index, entry in enumerate(entries):
            file.write(f"{',' if index else ''}\n{json.dumps(entry)}")
        file.write("\n]}\n")
    return path


def write_coco(
    folder: Path, what: str, categories: list[dict[str, Any]], parts: Sequence[Part], threshold: float
) -> Path:
    """Write the parts' lines of the kind `annotations` as a COCO file. Images and annotations count from 1."""
    info = {
        "description": f"{what} predicted by anysize",
        "score_threshold": threshold,
        # By these, training tells the images that a person has corrected from the rest.
        "unedited_images": [annotations_digest(part.name, part.read("annotations"), threshold) for part in parts],
    }
    images = [
        {"id": number, "file_name": part.name, "height": part.size[0], "width": part.size[1]}
        for number, part in enumerate(parts, 1)
    ]
    found = ((image, entry) for image, part in enumerate(parts, 1) for entry in part.read("annotations"))
    annotations = ({"id": number, "image_id": image, **entry} for number, (image, entry) in enumerate(found, 1))
    members = {"info": info, "images": images, "categories": categories}
    return write_json(folder / COCO_FILE, members, "annotations", annotations)


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> Path:
    # A file name that is not valid UTF-8 must not lose the whole table.
    with atomic(path, suffix="") as temporary, temporary.open("w", encoding="utf-8", errors="replace") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(columns)
        table.writerows(rows)
    return path
