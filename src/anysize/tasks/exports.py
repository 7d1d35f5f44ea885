"""Choosing the exporters that `--format` names, and spooling what they encode."""

import io
import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

from anysize.errors import InputError
from anysize.formats.ctc import CtcExporter
from anysize.formats.export import Destination, EncodedPlane, Exporter, ImageResult
from anysize.formats.table import FORMATS
from anysize.io.atomic import report_write_errors
from anysize.io.output_record import PredictedPlane
from anysize.structures import Schema
from anysize.structures.traits import TaskTraits
from anysize.tasks.output_files import OutputFiles

EXPORTERS = {entry.name: entry for entry in (*(format.exporter for format in FORMATS), CtcExporter) if entry}
_PLANE_MARK = b"plane "


def list_formats(task: TaskTraits) -> list[str]:
    return sorted(name for name, exporter in EXPORTERS.items() if task in exporter.tasks)


def make_exporters(names: Iterable[str], schema: Schema, task: TaskTraits) -> list[Exporter]:
    """Raise an InputError for a format that does not exist, or that cannot hold the task's predictions."""
    exporters = []
    for name in names:
        if name not in list_formats(task):
            cause = f"--format: there is no format '{name}'"
            if name in EXPORTERS:
                cause = f"--format {name} is only for {' and '.join(t.name for t in EXPORTERS[name].tasks)} models"
            raise InputError(cause, f"This model can write: {', '.join(list_formats(task))}.")
        exporters.append(EXPORTERS[name](schema, task))
    return exporters


def spool_plane(exporter: Exporter, result: ImageResult, files: OutputFiles) -> Iterator[str]:
    """Append a plane's entries to the exporter's spool, after a line that names the plane. Returns their lines."""
    spool = files.spool(exporter.name)
    with report_write_errors(files.stem):
        spool.seek(0, io.SEEK_END)
        spool.write(_PLANE_MARK + f"{json.dumps(result.plane)}\n".encode())
        start = spool.tell()
        spool.writelines(f"{json.dumps(entry)}\n".encode() for entry in exporter.encode(result))
        return _read_lines(spool, start, spool.tell())


def write_series(exporter: Exporter, files: OutputFiles) -> None:
    """Write a format's files for one image, stack or video, from its spool."""
    destination = Destination(files.stem, files.series, files.input_path)
    if (endings := exporter.endings(files.series)) and (planes := _list_planes(files.name, files.spool(exporter.name))):
        with report_write_errors(files.stem):
            exporter.write_series(planes, destination)
        for ending in endings:
            if destination.path(ending).exists():
                files.add_file(ending, "export")


def _list_planes(name: str, spool: IO[bytes]) -> list[EncodedPlane]:
    """Of a plane that was encoded again after memory ran out, the last attempt counts."""
    spans: dict[bytes, list[int]] = {}
    position, span = spool.seek(0), [0, 0]
    for line in spool:
        position += len(line)
        if line.startswith(_PLANE_MARK):
            span = spans[line] = [position, position]
        span[1] = position

    def read_entries(start: int, end: int) -> Iterator[Any]:
        return map(json.loads, _read_lines(spool, start, end))

    planes = []
    for line, span in spans.items():
        size, *indices = json.loads(line.removeprefix(_PLANE_MARK))
        planes.append(EncodedPlane(name, PredictedPlane(tuple(size), *indices), partial(read_entries, *span)))
    return planes


def _read_lines(spool: IO[bytes], start: int, end: int) -> Iterator[str]:
    while start < end:
        spool.seek(start)  # Several planes may be read at once.
        line = spool.readline()
        start += len(line)
        yield line[:-1].decode()
