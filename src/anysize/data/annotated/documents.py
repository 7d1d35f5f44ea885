"""What every annotation format is read into, before its images are found or its classes are settled."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from anysize.data.annotated.shapes import Shape
from anysize.errors import InputError
from anysize.findings import Finding, left_out
from anysize.geometry import Size
from anysize.structures.point_names import Pair

MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError, StopIteration)
"""What reading a value of the wrong kind raises."""

Level = Literal["note", "warning"]


@dataclass(frozen=True)
class Category:
    name: str
    id: int | None = None
    keypoints: tuple[str, ...] = ()
    skeleton: tuple[Pair, ...] = ()
    flip_pairs: tuple[Pair, ...] | None = None
    """The file's own table, where it has a sound one."""


UNNAMED = Category("object")
IGNORED = Category("__ignore__")
"""Of a region in which nothing is taught or scored."""


@dataclass(slots=True, eq=False)
class Mark:
    """One labelled thing, in its file's coordinates."""

    category: Category
    shape: Shape | None = None
    crowd: bool = False
    area: float | None = None
    box: np.ndarray | None = None
    """(2, 2): the top left and bottom right corners as (x, y)."""
    names: tuple[str, ...] = ()
    points: np.ndarray | None = None
    """(len(names), 3): x, y and COCO's visibility flag."""
    loose: bool = False
    """A single point that its file does not tie to an object."""
    is_stuff: bool = False
    """A region such as sky: a class in a mask, but no object."""


@dataclass(slots=True, eq=False)
class Sheet:
    """The labels of one image."""

    name: str
    """The image's path, as the file spells it."""
    marks: list[Mark] = field(default_factory=list)
    size: Size | None = None
    """As the file states it."""
    relative: bool = False
    """Coordinates run from 0 to 1."""
    image: Path | None = None
    split: str | None = None
    embedded: bool = False
    """The image was inside the file, and `image` is a temporary copy."""
    pending: bool = False
    """The image is listed, but nobody has labelled it yet."""
    origin: Literal["labelled", "predicted", "corrected"] = "labelled"
    """`predicted` is an output of `predict` as it was written, and `corrected` one that a person has edited."""


@dataclass(eq=False)
class Document:
    path: Path
    format: str
    sheets: list[Sheet]
    categories: tuple[Category, ...] = ()
    """Those that the file declares, used or not."""
    partial: bool = False
    """Other files may hold more objects of the same classes on its images."""
    predicted: bool = False
    """It comes from a model, perhaps with corrections: `predict` wrote it, or every object has a score."""


class Tally:
    """Findings that many files or objects share, each told once with a count."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Level, str], tuple[int, dict[str, None]]] = {}
        self.failures: list[InputError] = []
        """Why whole files could not be read."""
        self.others: list[Finding] = []

    def add(self, level: Level, message: str, file: Path | str | None = None, count: int = 1) -> None:
        """`<n>` in the message stands for the total count."""
        if count:
            total, files = self._entries.get((level, message), (0, {}))
            if file is not None:
                files[str(file)] = None
            self._entries[level, message] = total + count, files

    def fail(self, error: InputError) -> None:
        self.failures.append(error)

    @contextmanager
    def entry(self, path: Path) -> Iterator[None]:
        """Leave out, and count, an entry of a file that turns out to be malformed."""
        try:
            yield
        except MALFORMED:
            self.add("warning", "Entries with a missing or malformed field are left out: <n>.", path)

    def findings(self, root: Path) -> list[Finding]:
        def short(file: str) -> str:
            return Path(file).relative_to(root).as_posix() if Path(file).is_relative_to(root) else file

        counted = [
            Finding(level, message.replace("<n>", f"{count:,}"), tuple(map(short, files)))
            for (level, message), (count, files) in self._entries.items()
        ]
        return [*left_out(self.failures), *self.others, *counted]


@contextmanager
def parsing(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(f"this is not a sound {format_name} file ({detail})", "Export it again.", path) from error


def text_of(value: Any) -> str:
    """A name or an id, so that 1, 1.0 and "1" are the same. Raises TypeError for what is neither."""
    if not isinstance(value, str | int | float):
        raise TypeError(f"a {type(value).__name__} stands for a name or a number")
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    text = text.encode(errors="replace").decode().replace("\0", "").replace("\u00a0", " ")
    return unicodedata.normalize("NFC", text).strip()


def whole_number(text: str) -> int | None:
    digits = text.removeprefix("-")
    return int(text) if digits.isascii() and digits.isdecimal() and len(digits) < 16 else None


def stated_size(height: Any, width: Any) -> Size | None:
    try:
        size = int(float(height)), int(float(width))
    except MALFORMED:
        return None
    return size if 0 < min(size) <= max(size) < 1 << 31 else None
