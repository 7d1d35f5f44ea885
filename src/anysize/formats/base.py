"""The contract that every label format implements. The formats are listed in `table.py`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from anysize.formats.annotations import AnnotationFile
from anysize.formats.export import Exporter
from anysize.formats.index import FileIndex
from anysize.io.atomic import atomic

FormatKind = Literal["annotations", "masks", "corrections"]


@dataclass(frozen=True)
class Match:
    """A file or a folder that is in some format."""

    index: FileIndex
    path: Path
    content: Any
    """What `detect` has parsed or worked out already, so that `read` need not do it again."""


class Format(ABC):
    """Finds, reads and perhaps writes the labels of one format."""

    title: ClassVar[str]
    """The name in messages. In lower case, it is the value of `data.format`."""
    kind: ClassVar[FormatKind] = "annotations"
    """A dataset is read from annotation files or from masks. Corrections add to either."""
    locates_images: ClassVar[bool] = False
    """Whether `read` sets the images' paths and splits. Otherwise they are found from the names that it gives."""
    is_fallback: ClassVar[bool] = False
    """It is read only if asked for, or if the data has no masks and no earlier format has labels for the task."""
    first_label_rules: ClassVar[int] = 1
    """The first value of `data.label_rules` under which it is read. A run must resume with the labels that it had."""
    exporter: ClassVar[type[Exporter] | None] = None
    """Writes predictions in this format, so that `read` gives them back."""

    @abstractmethod
    def detect(self, index: FileIndex) -> Iterable[Match]:
        """Find the labels that are in this format. Each match is read before the next is asked for."""

    @abstractmethod
    def read(self, match: Match) -> list[AnnotationFile]:
        """Read a match. Raises InputError, or one of `MALFORMED`, for a damaged file."""


def write_json(path: Path, members: dict[str, Any], key: str, entries: Iterable[Any]) -> Path:
    """Write a JSON object with `members`, and under `key` a list of entries. They are streamed, one on each line."""
    with atomic(path, suffix="") as temporary, temporary.open("w", encoding="ascii", newline="\n") as file:
        file.write(f'{json.dumps(members).removesuffix("}")}, "{key}": [')
        for index, entry in enumerate(entries):
            file.write(f"{',' if index else ''}\n{json.dumps(entry)}")
        file.write("\n]}\n")
    return path
