"""The one exception that means "the input cannot be used"; every other exception is a bug of ours."""

import difflib
import os
from collections.abc import Iterable


class InputError(Exception):
    """Bad input, described by its file, cause and remedy. The command line prints it and exits with code 2."""

    def __init__(self, cause: str, remedy: str = "", path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(cause, remedy, path)
        self.cause = cause
        self.remedy = remedy
        self.path = path

    def __str__(self) -> str:
        where = "" if self.path is None else f"{os.fspath(self.path)}: "
        return f"{where}{self.cause.rstrip('.')}. {self.remedy}".rstrip()


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a remedy for an unknown name, which suggests the closest known name or else lists them all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
