"""The record of which inputs a job has finished, for `--resume` and for the files that all inputs share.

A job appends to one file: for each input its entries, and then a line that commits them. So a job that is killed
loses at most its last input. The file lies in the output folder until the job ends, and then in the user's cache.
"""

import hashlib
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO

from anysize.errors import InputError
from anysize.io.atomic import atomic_file, remove_leftovers, writing
from anysize.io.cache import cache_folder
from anysize.io.open import is_tiff
from anysize.io.sidecars import sidecars

_PREFIX = ".anysize-resume-"
_COMMIT = b"#"
_MOST_CACHED_JOBS, _MOST_CACHED_BYTES = 256, 1 << 30
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16


@dataclass(frozen=True)
class Done:
    """One finished input. Its stem and outputs are counted from the output folder."""

    stem: str
    source: str
    fingerprint: str
    method: str
    """A digest of all else that the outputs depend on."""
    size: Sequence[int]
    outputs: dict[str, list[int]]
    """The `stamp` of each file."""
    spans: dict[str, list[int]]
    """For each kind of entry, where its lines begin in the journal and how many they are."""


def stamp(path: Path) -> list[int]:
    """What changes when a file does; empty if there is none."""
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


def fingerprint(source: Path) -> str:
    """Of an input and the files beside it. Copies and archives can keep a time, so its bytes are sampled too."""
    checksum = 0
    with suppress(OSError), source.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        for start in range(0, length, max(length // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return digest(checksum, [stamp(path) for path in [source, *(sidecars(source) if is_tiff(source) else ())]])


def recorded_outputs(out: Path, sources: Iterable[Path]) -> set[Path]:
    """The files below `out`, resolved, that earlier jobs made of these inputs and that are as they left them."""
    found, known = set(), {str(source.resolve()) for source in sources}
    for path in _journals(out):
        with suppress(OSError), path.open("rb") as file:
            outputs = (item for done in _commits(file) if done.source in known for item in done.outputs.items())
            found |= {(out / name).resolve() for name, was in outputs if stamp(out / name) == was}
    return found


class Journal(ExitStack):
    """Of the job that writes `stems` below `out`. Other jobs may write other stems there at the same time."""

    def __init__(self, out: Path, stems: Iterable[str], method: str) -> None:
        super().__init__()
        self.method = method
        self._out, self._stems, self._started = out, set(stems), time.time()
        self._family = f"{_PREFIX}{digest(sorted(self._stems))[:12]}-"
        self._path = out / f"{self._family}{uuid.uuid4().hex[:12]}"
        self.done: dict[str, Done] = {}
        with writing(out):
            self._made_folder = not out.exists()
            out.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a+b")
        self.callback(self._shut)

    def take_over(self, sources: dict[str, Path]) -> None:
        """Copy from earlier jobs each stem whose method, input and outputs are all as they were."""
        for path in _journals(self._out):
            with suppress(OSError), path.open("rb") as file:
                for done in list(_commits(file)):
                    wanted = done.stem in sources and done.stem not in self.done and done.method == self.method
                    intact = wanted and all(stamp(self._out / name) == was for name, was in done.outputs.items())
                    if intact and done.fingerprint == fingerprint(sources[done.stem]):
                        self.add(done, {kind: _lines(file, *span) for kind, span in done.spans.items()})

    def add(self, done: Done, entries: Mapping[str, Iterable[bytes]]) -> None:
        """Record an input, with its entries as whole lines in place of its `spans`."""
        spans = {}
        with writing(self._out):
            for kind, lines in entries.items():
                spans[kind] = [self._file.seek(0, os.SEEK_END), sum(self._file.write(line) > 0 for line in lines)]
            done = replace(done, spans=spans)
            self._file.write(_COMMIT + json.dumps(asdict(done)).encode() + b"\n")
            self._file.flush()
        self.done[done.stem] = done

    def lines(self, stem: str, kind: str) -> Iterator[bytes]:
        return _lines(self._file, *self.done[stem].spans[kind])

    def finish(self, *, keep: bool) -> None:
        """Leave only outputs in the folder; with `keep`, this record too if the cache cannot take it."""
        cached = self._copy_to_cache()
        self._shut()
        superseded = [path for path in self._out.glob(f"{_PREFIX}*") if path != self._path and self._covers(path)]
        for folder in {self._out, *((self._out / stem).parent for stem in self._stems)} if superseded else ():
            remove_leftovers(folder, self._started)
        for path in superseded + [self._path] * (cached or not keep):
            with suppress(OSError):
                path.unlink()

    def _covers(self, other: Path) -> bool:
        if other.name.startswith(self._family):
            return True
        with suppress(OSError), other.open("rb") as file:
            stems = {done.stem for done in _commits(file)}
            return bool(stems) and stems <= self._stems
        return False

    def _copy_to_cache(self) -> bool:
        if (start := _cached(self._out)) is None:
            return False
        try:
            with atomic_file(Path(f"{start}{self._family}")) as copy:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)
        except InputError:
            return False
        with suppress(OSError):
            held, newest_first = 0, sorted(start.parent.iterdir(), key=os.path.getmtime, reverse=True)
            for count, path in enumerate(newest_first):
                held += path.stat().st_size
                if count and (count >= _MOST_CACHED_JOBS or held > _MOST_CACHED_BYTES):
                    path.unlink()
        return True

    def _shut(self) -> None:
        # After a write has failed, closing tries it again.
        with suppress(OSError):
            self._file.close()
        if not self.done:
            with suppress(OSError):
                self._path.unlink()
                if self._made_folder:
                    self._out.rmdir()


def _cached(out: Path) -> Path | None:
    """How the paths of the records of finished jobs in `out` begin."""
    folder = cache_folder()
    return folder and folder / "finished" / digest(str(out.resolve()))


def _journals(out: Path) -> list[Path]:
    cached = _cached(out)
    return [*out.glob(f"{_PREFIX}*"), *(cached.parent.glob(f"{cached.name}*") if cached else ())]


def _commits(file: IO[bytes]) -> Iterator[Done]:
    """Up to the first line that is torn, or that a loss of power has left blank."""
    for line in file:
        if not line.endswith(b"\n") or b"\0" in line:
            return
        if line.startswith(_COMMIT):
            try:
                yield Done(**json.loads(line[len(_COMMIT) :]))
            except (ValueError, TypeError):
                return


def _lines(file: IO[bytes], start: int, count: int) -> Iterator[bytes]:
    file.seek(start)
    yield from islice(file, count)
