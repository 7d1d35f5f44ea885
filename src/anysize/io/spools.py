"""Files that grow while a series is predicted, and from which its outputs are built at the end."""

import io
import os
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from anysize.io.atomic import report_write_errors

SPOOL_ENDING = ".spool"


class Spools(ExitStack):
    """Named files that are only appended to, so that cutting them to earlier lengths restores an earlier state."""

    def __init__(self, stem: Path) -> None:
        super().__init__()
        self._stem = stem
        self._spools: dict[str, IO[bytes]] = {}

    def open(self, name: str) -> IO[bytes]:
        """Return the file for appending and reading, positioned at its end. It stays open until all are closed."""
        with report_write_errors(self._stem):
            if name not in self._spools:
                path = Path(f"{self._stem}.{name}{SPOOL_ENDING}")
                path.parent.mkdir(parents=True, exist_ok=True)
                self._spools[name] = path.open("a+b")
                self.callback(self._close, self._spools[name])
            self._spools[name].seek(0, io.SEEK_END)
        return self._spools[name]

    def _close(self, file: IO[bytes]) -> None:
        with report_write_errors(self._stem):
            file.close()

    def sync(self) -> None:
        """Make sure that all that was appended is on the disk."""
        with report_write_errors(self._stem):
            for file in self._spools.values():
                file.flush()
                os.fsync(file.fileno())
