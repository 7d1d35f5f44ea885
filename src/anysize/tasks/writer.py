"""The `Writer` base class and shared output helpers.

`predict` writes in two stages. First each input's planes are written, in order, to its files, such as a mask, and yield
lines of JSON, which are spooled to disk. At the end, the tables that all inputs share, such as `predictions.json`, are
built from them.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

from anysize.errors import InputError
from anysize.findings import count
from anysize.formats.coco import CocoImage
from anysize.formats.export import EncodedPlane, ImageResult
from anysize.formats.geojson import GeoJsonExporter, PixelOutlinesExporter
from anysize.io.output_record import PLANE_COLUMNS, SCORES_ENDING, PredictedPlane
from anysize.io.tables import write_csv as write_csv
from anysize.io.write_metadata import make_sidecars
from anysize.progress import say
from anysize.structures import Schema
from anysize.structures.traits import TaskTraits
from anysize.tasks.exports import list_formats, make_exporters, spool_plane, write_series
from anysize.tasks.output_files import OutputFiles, Series

COCO_FILE = "predictions.json"


@dataclass(frozen=True)
class Outputs:
    """The optional outputs of `predict`: an overlay, class probabilities or heatmaps, and a raster of object ids."""

    overlay: bool = False
    scores: bool = False
    ids: bool = False
    track: bool = False
    animals: int | None = None
    """The number of objects that there are to track, if it is known."""
    formats: tuple[str, ...] = ()
    """The names of further formats to write."""


Lines = dict[str, Iterable[str]]
"""One plane's lines of JSON, by kind: "annotations" for COCO and "rows" for CSV. They can be read only once."""


@dataclass(frozen=True)
class SpooledLines:
    """One plane's `Lines`, as they are read back to build the tables."""

    name: str
    """The name of its input."""
    plane: PredictedPlane
    lines: Callable[[str], Iterable[str]]
    """Returns the input's lines of a kind that `PredictedPlane.name_lines` gives."""

    def read(self, kind: str) -> Iterator[Any]:
        return map(json.loads, self.lines(self.plane.name_lines(kind)))

    def to_encoded(self, format: str) -> EncodedPlane | None:
        """Return the entries of a format, or None if the plane was predicted without it."""
        if not any(True for _ in self.read(format)):
            return None
        return EncodedPlane(self.name, self.plane, lambda: islice(self.read(format), 1, None))

    def to_coco(self) -> CocoImage:
        return CocoImage(self.name, self.plane.size, partial(self.read, "annotations"), self.plane.columns)


class Writer(ABC):
    """Writes a task's predictions. It keeps no state, so inputs can be skipped or divided among ranks."""

    traits: ClassVar[TaskTraits]
    tables: tuple[str, ...] = ()
    """The names of the files that all inputs share."""
    unlisted_tables: tuple[str, ...] = ("summary.csv",)
    """Those that `predict` does not return, so that a script can take all that it returns for masks, for example."""

    def __init__(self, schema: Schema, settings: Any, outputs: Outputs) -> None:
        self.schema, self.settings, self.outputs = schema, settings, outputs
        self._exporters = make_exporters(outputs.formats, schema, self.traits)
        self._outlines = PixelOutlinesExporter(schema, self.traits)
        if not outputs.track and (names := [exporter.name for exporter in self._exporters if exporter.needs_tracks]):
            raise InputError(f"--format {names[0]} describes tracks", "Add --track.")
        self.tables = (*self.tables, *(name for exporter in self._exporters for name in exporter.tables))

    @abstractmethod
    def _task_endings(self, series: Series) -> list[str]:
        """Return the file name endings of this task's outputs (at least one), except the overlay and scores."""

    @abstractmethod
    def write(self, prediction: Any, plane: PredictedPlane, files: OutputFiles) -> Lines:
        """Write the prediction for the next plane of `files`. If memory runs out, it is called again."""

    def finish(self, files: OutputFiles) -> Lines:
        """Called once after the last plane of a series, or of a sequence of files. An override must call this too."""
        for exporter in (*self._exporters, self._outlines):
            write_series(exporter, files)
        return {}

    def write_tables(self, planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
        return []

    def check_input(self, path: Path, series: Series) -> None:
        """Raise an InputError if one of the formats cannot describe this input."""
        for exporter in self._exporters:
            if reason := exporter.explain_refusal(series):
                others = make_exporters(list_formats(self.traits), self.schema, self.traits)
                names = ", ".join(o.name for o in others if not (o.needs_tracks or o.explain_refusal(series)))
                remedy = f"These formats can be written for it: {names}." if names else "Leave --format out."
                raise InputError(f"--format {exporter.name} cannot be written, because {reason}", remedy, path)

    def export(self, result: ImageResult, files: OutputFiles, *, outlines: bool = False) -> Lines:
        """Encode a plane in each format of `--format`. `write` returns these lines with its own.

        With `outlines`, the input gets a GeoJSON file even if that format was not asked for.
        """
        if outlines and GeoJsonExporter.name not in self.outputs.formats:
            spool_plane(self._outlines, result, files)
        lines: Lines = {}
        for exporter in self._exporters:
            encoded = spool_plane(exporter, result, files)
            if exporter.tables:
                # The first line tells a plane without objects from one that was predicted without this format.
                lines[exporter.name] = chain(["null"], encoded)
        return lines

    def export_tables(self, planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
        """Write the tables of `--format`, for the planes that were predicted with each format."""
        for exporter in (exporter for exporter in self._exporters if exporter.tables):
            encoded = [plane.to_encoded(exporter.name) for plane in planes]
            if missing := {plane.name for plane, found in zip(planes, encoded, strict=True) if found is None}:
                say(
                    f"{exporter.tables[0]} leaves out {count(len(missing), 'input')} that an earlier job predicted "
                    f"without --format {exporter.name}, such as {min(missing)}."
                )
            exporter.write_tables([plane for plane in encoded if plane is not None], folder)
        return list_table_files([name for exporter in self._exporters for name in exporter.tables], folder)

    def endings(self, series: Series) -> list[str]:
        """Return every file name ending that `write` may use for an image or stack, with the likeliest first."""
        endings = self._task_endings(series)
        if self.outputs.overlay:
            endings.append(series.overlay_ending)
        if self.outputs.scores:
            endings.append(SCORES_ENDING)
        endings += [sidecar for ending in endings for sidecar in make_sidecars(ending, series.georeference)]
        return endings + [ending for exporter in self._exporters for ending in exporter.endings(series)]

    def notes(self) -> list[str]:
        """Return a message for each option that was given but does not apply to the task."""
        return ["--ids is left out, because only an instance model numbers objects."] if self.outputs.ids else []


def list_table_files(names: Iterable[str], folder: Path) -> list[Path]:
    """Return the tables that exist in `folder`. A name that ends in a slash stands for all files below that folder."""
    found: list[Path] = []
    for name in names:
        found += sorted(filter(Path.is_file, (folder / name).rglob("[!.]*"))) if name.endswith("/") else [folder / name]
    return list(filter(os.path.lexists, found))


def list_plane_columns(planes: Sequence[SpooledLines]) -> list[str]:
    """Return the columns that say which plane a row is from. A table has those that any of its inputs needs."""
    used = {name for part in planes for name in part.plane.columns}
    return [name for name in PLANE_COLUMNS if name in used]
