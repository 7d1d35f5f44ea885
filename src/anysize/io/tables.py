"""Writing CSV files."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from anysize.io.atomic import atomic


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
