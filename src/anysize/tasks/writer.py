"""The `Writer` base class and shared output helpers.

`predict` writes in two stages. First each input gets its own files, such as a mask, and yields lines of JSON, which
are spooled to disk. At the end, the tables that all inputs share, such as `predictions.json`, are built from them.
"""

import csv
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from anysize.formats.coco import CocoImage
from anysize.geometry import Size
from anysize.io.atomic import atomic
from anysize.io.output_record import OVERLAY_ENDING, SCORES_ENDING, Role
from anysize.io.write import Write, raster_writer, write_jpeg
from anysize.structures import Schema
from anysize.structures.raster import Raster

COCO_FILE = "predictions.json"


@dataclass(frozen=True)
class Outputs:
    """The optional outputs of `predict`: an overlay, class probabilities or heatmaps, and a raster of object ids."""

    overlay: bool = False
    scores: bool = False
    ids: bool = False


@dataclass(frozen=True)
class WrittenFiles:
    """The files that were written for one input, and its lines for the tables."""

    files: dict[Path, Role]
    lines: dict[str, Iterable[str]] = field(default_factory=dict)
    """Lines of JSON, by kind: "annotations" for COCO and "rows" for CSV. They are lazy, and can be read only once."""


@dataclass(frozen=True)
class SpooledLines:
    """One input's `WrittenFiles.lines`, as they are read back to build the tables."""

    name: str
    size: Size
    lines: Callable[[str], Iterable[str]]
    """Returns the lines of one kind."""

    def read(self, kind: str) -> Iterator[Any]:
        return map(json.loads, self.lines(kind))

    def to_coco(self) -> CocoImage:
        return CocoImage(self.name, self.size, partial(self.read, "annotations"))


class Writer(ABC):
    """Writes a task's predictions. It keeps no state, so inputs can be skipped or divided among ranks."""

    tables: tuple[str, ...] = ()
    """The names of the files that all inputs share."""

    def __init__(self, schema: Schema, settings: Any, outputs: Outputs) -> None:
        self.schema, self.settings, self.outputs = schema, settings, outputs

    @abstractmethod
    def _task_endings(self, source: Path) -> list[str]:
        """Return the file name endings of this task's outputs (at least one), except the overlay and scores."""

    @abstractmethod
    def write(self, prediction: Any, source: Path, stem: Path) -> WrittenFiles:
        """Write the prediction for the input file `source`. Each file's name is `stem` plus one of the `endings`."""

    def write_tables(self, inputs: Sequence[SpooledLines], folder: Path) -> list[Path]:
        return []

    def endings(self, source: Path) -> list[str]:
        """Return every file name ending that `write` may use for this input, with the likeliest first."""
        endings = self._task_endings(source)
        if self.outputs.overlay:
            endings.append(OVERLAY_ENDING)
        if self.outputs.scores:
            endings.append(SCORES_ENDING)
        return endings

    def notes(self) -> list[str]:
        """Return a message for each option that was given but does not apply to the task."""
        return ["--ids is left out, because only an instance model numbers objects."] if self.outputs.ids else []


def write_overlay(stem: Path, picture: np.ndarray) -> Path:
    path = Path(f"{stem}{OVERLAY_ENDING}")
    write_jpeg(path, picture)
    return path


def open_scores_file(path: Path, image: Raster, names: Sequence[str]) -> AbstractContextManager[Write]:
    """Open a TIFF with the image's size and georeference, a float32 band for each name, and NaN as nodata."""
    nodata = np.nan if image.may_have_nodata else None
    return raster_writer(
        path, image.size, len(names), np.float32, georeference=image.georeference, nodata=nodata, band_names=names
    )


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> Path:
    """Write a table. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    # Bad characters are replaced, so that one file name that is not valid UTF-8 does not lose the whole table.
    with atomic(path, suffix="") as temporary, temporary.open("w", encoding="utf-8", errors="replace") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(columns)
        table.writerows(map(_escape_formula, row) for row in rows)
    return path


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
