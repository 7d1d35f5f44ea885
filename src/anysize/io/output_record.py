"""An SQLite database in each output folder, which lists the files written there with their inputs and models."""

import json
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.io.axes import UndeclaredAxesError
from anysize.io.digest import file_digest, raster_digest, value_digest
from anysize.io.locks import hold_lock
from anysize.io.open import list_refs, open_source, open_stored
from anysize.io.source import ImageRef
from anysize.io.views import MappedRaster

RECORD_FOLDER = ".anysize"
OUTLINES_ENDING = ".geojson"
OVERLAY_ENDING = ".overlay.jpg"
STACK_OVERLAY_ENDING = ".overlay.tif"
VIDEO_OVERLAY_ENDING = ".overlay.mp4"
FRAMES_ENDING = ".frames.csv"
SCORES_ENDING = ".scores.tif"
PLANE_COLUMNS = ("frame", "z", "series", "time")
_DATABASE = "outputs.sqlite"
_VERSION = 2
_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (name BLOB PRIMARY KEY, position INTEGER, entry TEXT);
CREATE TABLE lines (name BLOB, kind TEXT, line TEXT);
CREATE INDEX lines_by_entry ON lines (name, kind);
CREATE TABLE folder (key TEXT PRIMARY KEY, value TEXT);
PRAGMA user_version = {_VERSION};
COMMIT;
"""
MAX_COMPARED_PIXELS = 1 << 26
"""Larger masks are compared by their bytes alone, since decoding them again would take long."""

_STATISTICS = re.compile(
    r'<MDI key="STATISTICS_.*?</MDI>|<Histograms>.*?</Histograms>|<Metadata domain="IMAGE_STRUCTURE">.*?</Metadata>'
    r"|</?Metadata>|</?PAMRasterBand[^>]*>|\s",
    re.DOTALL,
)
"""What a GIS adds to an `.aux.xml` when it merely displays the raster."""

Role = Literal["mask", "ids", "outlines", "view", "export", "sidecar"]
"""The kind of an output: class mask, instance id mask, GeoJSON, "view" for an overlay or a score map, "export" for a
file of `--format`, or "sidecar" for the world file or `.aux.xml` of another output, or a video's list of frames."""


@dataclass(frozen=True)
class OutputFile:
    path: str
    """Relative to the output folder, with forward slashes."""
    role: Role
    digest: str
    pixel_digest: str | None = None
    """A digest of each plane's pixels, separated by spaces."""
    series: int = 0
    """The series of the input that it belongs to."""

    def is_unchanged(self, folder: Path) -> bool:
        return output_digest(folder / self.path, self.role) == self.digest

    def has_same_content(self, folder: Path) -> bool:
        """Return whether the file is unchanged, or was only saved again with the same pixels."""
        if self.is_unchanged(folder):
            return True
        return self.pixel_digest is not None and pixel_digest(folder / self.path) == self.pixel_digest


class PredictedPlane(NamedTuple):
    """One image of an input. An index is None if the input has no such axis."""

    size: Size
    t: int | None = None
    """The time point, the frame of a video, or the position of a file in a sequence."""
    z: int | None = None
    series: int | None = None
    time: float | None = None
    """The seconds since the first frame of a video."""

    @property
    def columns(self) -> dict[str, Any]:
        """The plane's indices and time, under the names that they have in tables, COCO and GeoJSON."""
        indices = zip(PLANE_COLUMNS, (self.t, self.z, self.series, self.time), strict=True)
        return {name: index for name, index in indices if index is not None}

    def name_lines(self, kind: str) -> str:
        """Return the kind under which the record stores this plane's lines of `kind`."""
        return kind + "".join(f":{name}={index}" for name, index in self.columns.items() if name != "time")


@dataclass(frozen=True)
class Entry:
    """One input that has been predicted."""

    name: str
    """The input's name in the result tables."""
    stem: str
    """The common prefix of the paths of its output files."""
    location: str
    """Identifies the input's path, as `location_of` does."""
    digest: str
    planes: tuple[PredictedPlane, ...]
    axes: str | None
    """The axes by which the input was read, if they are not the ones that it declares."""
    model: str
    """A digest of the weights, the classes and the thresholds."""
    settings: str
    """A digest of the other settings that the outputs depend on."""
    files: tuple[OutputFile, ...]
    has_rows: bool
    """Whether the folder's tables list it."""
    is_in_sequence: bool = False
    """Whether `t` of its planes is its position in a sequence of files, and not an index within it."""


class OutputRecord:
    """An open output record, as returned by `open_record` and `lock_record`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def get(self, key: str, default: Any = None) -> Any:
        """Return a value that applies to the whole folder, such as its `model`."""
        row = self._database.execute("SELECT value FROM folder WHERE key = ?", (key,)).fetchone()
        return default if row is None else json.loads(row[0])

    def put(self, key: str, value: Any) -> None:
        self._database.execute("REPLACE INTO folder VALUES (?, ?)", (key, json.dumps(value)))

    def entry(self, name: str) -> Entry | None:
        return next(iter(self._select("WHERE name = ?", os.fsencode(name))), None)

    def entries(self) -> list[Entry]:
        """Return all entries in table order, followed by those that are not in the tables yet."""
        return self._select("ORDER BY position IS NULL, position, name")

    def listed_entries(self) -> list[Entry]:
        """Return the entries that were in the tables when the tables were last written."""
        return self._select("WHERE position IS NOT NULL")

    def _select(self, clause: str, *values: Any) -> list[Entry]:
        rows = self._database.execute(f"SELECT entry FROM entries {clause}", values)
        return [_parse_entry(text) for (text,) in rows]

    def add(self, entry: Entry, lines: Iterable[tuple[str, str]]) -> None:
        """Add an entry, replacing any of the same name. `lines` are its table rows, as (kind, text) pairs."""
        self.remove(entry.name)
        name = os.fsencode(entry.name)
        self._database.execute(f"PRAGMA user_version = {_VERSION}")
        self._database.execute(
            "INSERT INTO entries VALUES (?, NULL, ?)", (name, json.dumps(vars(entry), default=asdict))
        )
        self._database.executemany("INSERT INTO lines VALUES (?, ?, ?)", ((name, *line) for line in lines))

    def remove(self, name: str) -> None:
        self._database.execute("DELETE FROM entries WHERE name = ?", (os.fsencode(name),))
        self._database.execute("DELETE FROM lines WHERE name = ?", (os.fsencode(name),))

    def set_order(self, names: Iterable[str]) -> None:
        positions = ((position, os.fsencode(name)) for position, name in enumerate(names))
        self._database.executemany("UPDATE entries SET position = ? WHERE name = ?", positions)

    def lines(self, name: str, kind: str) -> Iterator[str]:
        query = "SELECT line FROM lines WHERE name = ? AND kind = ? ORDER BY rowid"
        return (line for (line,) in self._database.execute(query, (os.fsencode(name), kind)))

    def commit(self) -> None:
        self._database.commit()


def _parse_entry(text: str) -> Entry:
    fields = json.loads(text)
    # The record may be untrusted, so paths that point outside the folder are dropped.
    files = tuple(OutputFile(**file) for file in fields["files"] if is_inside(file["path"]))
    if "planes" not in fields:  # Version 1 knew only still images, and stored their paths.
        fields |= {"planes": [[fields.pop("size")]], "axes": None, "location": value_digest(fields["location"])}
    planes = tuple(PredictedPlane(tuple(size), *indices) for size, *indices in fields["planes"])
    return Entry(**fields | {"planes": planes, "files": files})


def is_inside(path: str) -> bool:
    """Return whether a path is relative and cannot leave its base folder."""
    return not Path(path).anchor and ".." not in Path(path).parts


def has_record(folder: Path) -> bool:
    return os.path.isfile(folder / RECORD_FOLDER / _DATABASE)  # noqa: PTH113 (Path.is_file raises PermissionError)


@contextmanager
def open_record(folder: Path) -> Iterator[OutputRecord]:
    """Open the record for reading. If the folder has none, yield an empty one and create nothing."""
    if not has_record(folder):
        with closing(sqlite3.connect(":memory:")) as database:
            database.executescript(_SCHEMA)
            yield OutputRecord(database)
    elif os.access(folder / RECORD_FOLDER, os.W_OK):
        with lock_record(folder) as record:
            yield record
    else:
        with _connect(folder, "ro") as record:
            yield record


@contextmanager
def lock_record(folder: Path) -> Iterator[OutputRecord]:
    """Open the record for writing, and lock it until the block ends. Uncommitted changes are discarded."""
    (folder / RECORD_FOLDER).mkdir(parents=True, exist_ok=True)
    with hold_lock(folder / RECORD_FOLDER / "lock"), _connect(folder, "rwc") as record:
        yield record


@contextmanager
def _connect(folder: Path, mode: str) -> Iterator[OutputRecord]:
    path = folder / RECORD_FOLDER / _DATABASE
    # SQLite's locking fails on many network drives, so the lock file is used instead.
    address = f"file:{quote(os.fsencode(path.absolute()), safe='')}?mode={mode}&nolock=1"
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            database.execute("PRAGMA synchronous = NORMAL")  # One flush fewer for each image.
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > _VERSION:
                raise InputError("was written by a later version of anysize", "Upgrade anysize.", path)
            if version == 0:
                database.executescript(_SCHEMA)
            yield OutputRecord(database)
    except sqlite3.OperationalError as error:
        remedy = "Free some space, or choose a place that you can write to."
        raise InputError(f"cannot be updated ({error})", remedy, path) from error
    except sqlite3.DatabaseError as error:
        remedy = "Delete this file. It only lists the predictions in the folder, which stay as they are."
        raise InputError(f"is damaged ({error})", remedy, path) from error


def location_of(source: Path, folder: Path) -> str:
    """Return a digest of an input's path relative to an output folder, so that both can be moved together.

    The path itself is not stored, because the folder may be shared and the path may name a patient or a client.
    """
    source, folder = source.resolve(), folder.resolve()
    relative = Path(os.path.relpath(source, folder)) if source.anchor == folder.anchor else source
    return value_digest(relative.as_posix())


def digest_of(path: Path) -> str | None:
    """Return a digest of a whole file, or None if it cannot be read."""
    try:
        return file_digest(path, whole=True) if path.is_file() else None
    except OSError:
        return None


def output_digest(path: Path, role: Role) -> str | None:
    """Return a digest that changes if an output is edited, or None if it cannot be read."""
    if role != "sidecar":
        return digest_of(path)
    try:
        return value_digest(_STATISTICS.sub("", path.read_text("latin-1"))) if path.is_file() else None
    except OSError:
        return None


def files_digest(files: Sequence[Path]) -> str:
    """Return a digest of all the files that an input is read from."""
    return value_digest([digest_of(path) for path in files])


def input_digest(path: Path) -> str | None:
    """Return the `files_digest` of the image at `path`, or None if it cannot be opened."""
    try:
        return files_digest(open_source(path).list_files())
    except InputError:
        return None


def list_mask_planes(path: Path) -> Sequence[ImageRef]:
    """List the planes of a predicted mask in order, even if an editor has saved it without its axes."""
    try:
        return list_refs(path)
    except UndeclaredAxesError as error:
        return list_refs(path, error.choices[0])


def plane_digest(ref: ImageRef) -> str:
    """Return a digest of the values of one plane that does not depend on their dtype."""
    return raster_digest(MappedRaster(open_stored(ref).raster, lambda pixels: pixels.astype(np.float32)))


def pixel_digest(path: Path) -> str | None:
    """Return the digests of a mask's planes, or None if it cannot be read."""
    try:
        return " ".join(map(plane_digest, list_mask_planes(path)))
    except InputError:
        return None
