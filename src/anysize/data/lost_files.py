"""Keeping track of files that become unreadable while a command runs, as when a disk is unplugged."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from anysize.data.dataset import Record
from anysize.errors import InputError
from anysize.findings import LeftOut, count, explain, relative_error
from anysize.io.source import ImageRef


class LostSplitError(InputError):
    """A split, or most of it, cannot be read."""


class LostFiles:
    """The images that are left out because their pixels or labels became unreadable during a command.

    `splits` are the records of the data at `root`. Several threads may use this at once.
    """

    def __init__(self, root: Path, splits: Mapping[str, Sequence[Record]]) -> None:
        self._root, self._splits = root, splits
        self.errors: dict[ImageRef, InputError] = {}
        """The error for each lost image, in the order of their occurrence, with paths relative to the data folder."""
        self._errors_when_checked: dict[str, int] = {}
        """For each split, how many errors there were when it was last found to be usable."""

    def __contains__(self, record: Record) -> bool:
        return record.ref in self.errors

    @contextmanager
    def skip_if_unreadable(self, record: Record) -> Iterator[None]:
        """If one of the record's files cannot be read, leave the record out and end the block. Raise other errors."""
        try:
            yield
        except InputError as error:
            if not is_about(record, error):
                raise
            self.errors.setdefault(record.ref, relative_error(error, self._root))
            if not all(map(_exists, record.image_files)):
                self._leave_out_missing(lambda other: other.image_files)
            elif not _exists(record.labels) and Path(error.path or "") == record.labels:
                self._leave_out_missing(lambda other: [other.labels])

    def _leave_out_missing(self, list_files: Callable[[Record], Sequence[Path]]) -> None:
        """Look for all missing files at once, so that an unplugged disk stops a run before it takes another step."""
        for records in self._splits.values():
            for record in records:
                if record not in self and (missing := [path for path in list_files(record) if not _exists(path)]):
                    error = InputError("there is no such file", "Check the path.", missing[0])
                    self.errors[record.ref] = relative_error(error, self._root)

    def list_lost(self, records: Sequence[Record]) -> list[LeftOut]:
        """Return those of `records` that are lost, each with the reason."""
        return [explain(record.name, self.errors[record.ref]) for record in records if record in self]

    def require_most_of(self, split: str, remedy: str) -> None:
        """Raise LostSplitError if more than half of a split's images are left out."""
        if (total := len(self.errors)) == self._errors_when_checked.get(split, 0):
            return
        images = dict.fromkeys(record.ref for record in self._splits[split])
        errors = [self.errors[image] for image in images if image in self.errors]
        if 2 * len(errors) > len(images):
            cause = (
                f"{len(errors):,} of the {count(len(images), 'image')} of the {split} split can no longer be read, "
                f"such as {errors[0].path}: {errors[0].cause}"
            )
            raise LostSplitError(cause, remedy, self._root)
        self._errors_when_checked[split] = total


def is_about(record: Record, error: InputError) -> bool:
    """Return whether the error concerns one of the record's files, and not the settings or the machine."""
    return error.path is not None and Path(error.path) in (*record.image_files, record.labels)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False
