"""Text files as people save them: in any usual encoding, and tables with any usual separator."""

import codecs
import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import yaml

from anysize.errors import InputError
from anysize.io.charsets import decode_legacy

MAX_JSON_BYTES = 1 << 31
MAX_TEXT_BYTES = 1 << 28
MAX_YAML_BYTES = 1 << 20

_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_HEADER_CHARACTERS = 1 << 14


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """With plain line ends, and without the marks that editors put before and after."""
    try:
        if not path.is_file():
            raise InputError("there is no such file", "Check the path.", path)
        if path.stat().st_size > limit:
            raise InputError(
                f"it is larger than the limit of {limit >> 20:,} MB", "Divide it into several files.", path
            )
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror})", "Check the path.", path) from error
    unmarked = "utf-16-le" if data[1:4:2] == b"\0\0" else "utf-16-be" if data[:4:2] == b"\0\0" else "utf-8"
    try:
        text = data.decode(next((name for mark, name in _MARKS.items() if data.startswith(mark)), unmarked))
    except UnicodeDecodeError:
        text = decode_legacy(data.removeprefix(codecs.BOM_UTF8), path)
    return text.strip("\ufeff\x1a\0").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text, strict=False)
    except RecursionError as error:
        raise InputError("its JSON is nested too deeply", "Export it again.", path) from error
    except ValueError as error:
        raise InputError(f"its JSON is damaged or cut short ({error})", "Export it again.", path) from error


def read_yaml(path: Path) -> Any:
    """Every value stays text, so that a class may be called `no` or `007`."""
    # Editors indent with tabs, and web pages are copied with no-break spaces; YAML takes neither.
    text = read_text(path, MAX_YAML_BYTES).replace("\u00a0", " ").expandtabs(4)
    try:
        return yaml.load(text, yaml.BaseLoader)
    except RecursionError as error:
        raise InputError("its YAML is nested too deeply", "Write it more plainly.", path) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"its YAML is damaged ({' '.join(str(error).split())})", "Mend that line.", path) from error


def parse_rows(text: str, path: Path) -> list[list[str]]:
    """The trimmed cells of a table, by the separator that gives its header the most words."""

    def rows(part: str, separator: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(part), delimiter=separator, skipinitialspace=True)
        return [[cell.strip().strip("\ufeff") for cell in row] for row in reader]

    def words(separator: str) -> int:
        cells = (cell for row in rows(text[:_HEADER_CHARACTERS], separator) for cell in row)
        return sum(bool(re.fullmatch(r"[A-Za-z_]+", cell)) for cell in cells)

    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    try:
        return rows(text, max(",;\t|", key=words))
    except csv.Error as error:
        raise InputError(f"its table is damaged ({error})", "Export it again.", path) from error
