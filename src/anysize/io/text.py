"""Reading text, JSON, YAML, XML and tables, in any common encoding and with any common separator."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import charset_normalizer
import yaml

from anysize.errors import InputError

MAX_JSON_BYTES = 1 << 31
MAX_TEXT_BYTES = 1 << 28
MAX_YAML_BYTES = 1 << 20

_HEADER_CHARACTERS = 1 << 14
# UTF-16 without a byte order mark is left out, because charset-normalizer sometimes prefers it for plain ASCII.
_UNICODE = ["utf_8", "utf_16", "utf_32"]
# On files as short as a class list, charset-normalizer prefers cp932, Big5, GBK and cp1251 to a correct cp1252, and
# EUC-KR to a correct GB2312. Those encodings must therefore be named by `data.encoding`.
_CODE_PAGES = ["cp1252", "gb2312"]
_MAX_MESS_RATIO = 0.03
"""charset-normalizer's limit on implausible characters. It is stricter than the default."""

_encoding_context: ContextVar[tuple[str | None, dict[Path, str]] | None] = ContextVar("encoding", default=None)


@contextmanager
def use_encoding(encoding: str | None) -> Iterator[dict[Path, str]]:
    """Within the block, read text that is not Unicode as `encoding`, or guess its encoding if that is None.

    The yielded dictionary collects the files whose encoding was guessed, each with the guess.
    """
    guesses: dict[Path, str] = {}
    token = _encoding_context.set((encoding, guesses))
    try:
        yield guesses
    finally:
        _encoding_context.reset(token)


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a text file of at most `limit` bytes, normalising line ends and stripping BOM, Ctrl-Z and NUL."""
    try:
        if not path.is_file():
            raise InputError("there is no such file", "Check the path.", path)
        if path.stat().st_size > limit:
            raise InputError(f"it is larger than the limit of {limit >> 20:,} MB", "Split it into several files.", path)
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror})", "Check the path.", path) from error
    return decode_text(data, path).strip("\ufeff\x1a\0").replace("\r\n", "\n").replace("\r", "\n")


def decode_text(data: bytes, path: Path) -> str:
    """Decode the bytes of the file `path`. A byte order mark may remain."""
    # Valid UTF-8 is never left to the guess, which sometimes prefers a code page.
    with suppress(UnicodeDecodeError):
        return data.decode("utf-8")
    encoding, guesses = _encoding_context.get() or (None, {})
    candidates = _UNICODE if encoding else _UNICODE + _CODE_PAGES
    # With its preemptive behaviour, it would take the `encoding:` line of a plan for the encoding of the plan.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=candidates, threshold=_MAX_MESS_RATIO, preemptive_behaviour=False
    ).best()
    if match is not None:
        if match.encoding not in _UNICODE:
            guesses[path] = match.encoding
        return str(match)
    if encoding is None:
        remedy = "Save it as UTF-8, or name its encoding, as in --set data.encoding=cp1252."
        raise InputError("it is not Unicode text, and its encoding cannot be guessed", remedy, path)
    try:
        return data.decode(encoding, "replace")
    except (LookupError, ValueError) as error:
        cause = f"data.encoding: there is no text encoding named '{encoding}'"
        raise InputError(cause, "Use a Python codec name, such as gbk or cp1251.") from error


def parse_json(text: str, path: Path) -> Any:
    """Parse the text of the JSON file `path`. Strings may contain control characters."""
    try:
        return json.loads(text, strict=False)
    except RecursionError as error:
        raise InputError("its JSON is nested too deeply", "Export it again.", path) from error
    except ValueError as error:
        raise InputError(f"its JSON is damaged or cut short ({error})", "Export it again.", path) from error


def read_yaml(path: Path) -> Any:
    """Read a YAML file. Every value stays a string, so that a class may be called `no` or `007`."""
    # Editors indent with tabs, and text copied from web pages has no-break spaces. YAML accepts neither.
    text = read_text(path, MAX_YAML_BYTES).replace("\u00a0", " ").expandtabs(4)
    try:
        return yaml.load(text, yaml.BaseLoader)
    except RecursionError as error:
        raise InputError("its YAML is nested too deeply", "Simplify it.", path) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"its YAML is damaged ({' '.join(str(error).split())})", "Fix that line.", path) from error


def read_xml(path: Path) -> Element:
    """Return the root of an XML file. Entities are refused, since they can expand without limit or name other files."""
    from defusedxml import DefusedXmlException, ElementTree

    try:
        return ElementTree.fromstring(read_text(path).lstrip())
    except DefusedXmlException as error:
        raise InputError("its XML declares entities, and none is allowed", "Export it again.", path) from error
    except ParseError as error:
        raise InputError(f"its XML is damaged or cut short ({error})", "Export it again.", path) from error


def read_head(path: Path, length: int) -> bytes:
    """Return the first bytes of a file, or none if it cannot be read."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(length)
    except OSError:
        pass
    return b""


def parse_rows(text: str, path: Path) -> list[list[str]]:
    """Split a table into rows of stripped cells, at the separator that yields the most column names."""

    def split(part: str, separator: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(part), delimiter=separator, skipinitialspace=True)
        return [[cell.strip().strip("\ufeff") for cell in row] for row in reader]

    def count_names(separator: str) -> int:
        cells = (cell for row in split(text[:_HEADER_CHARACTERS], separator) for cell in row)
        return sum(bool(re.fullmatch(r"[A-Za-z_]+", cell)) for cell in cells)

    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    try:
        return split(text, max(",;\t|", key=count_names))
    except csv.Error as error:
        raise InputError(f"its table is damaged ({error})", "Export it again.", path) from error
