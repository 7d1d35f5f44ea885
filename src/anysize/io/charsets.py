"""The encoding of text that is not Unicode, as Windows programs save it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from anysize.errors import InputError

_JUDGED_BYTES = 1 << 22
# Many of these decode the same bytes, so each must give letters that are usual in it. The narrowest come first.
_LETTERS = {
    "euc_kr": "\uac00-\ud7a3",
    "gb2312": "\u3000-\u303f\u4e00-\u9fff\uff01-\uff5e",
    "cp932": "\u3000-\u30ff\u4e00-\u9fff\uff01-\uff5e",
    "cp950": "\u3000-\u303f\u4e00-\u9fff\uff01-\uff5e",
    "gb18030": "\u3000-\u303f\u4e00-\u9fff\uff01-\uff5e",
    "cp1251": "\u0400-\u04ff",
}

_choice: ContextVar[tuple[str | None, dict[Path, str]] | None] = ContextVar("encoding", default=None)


@contextmanager
def legacy_encoding(given: str | None) -> Iterator[dict[Path, str]]:
    """Within it, such text is read as `given`. Yields the files whose encoding had to be guessed, with the guess."""
    guessed: dict[Path, str] = {}
    token = _choice.set((given, guessed))
    try:
        yield guessed
    finally:
        _choice.reset(token)


def decode_legacy(data: bytes, path: Path) -> str:
    given, guessed = _choice.get() or (None, {})
    if given is None:
        words = re.findall(rb"[A-Za-z]?[\x80-\xff]+[A-Za-z]?", data[:_JUDGED_BYTES])
        # Western accents stand singly or in twos, among plain letters.
        if 2 * sum(bool(re.search(rb"[\x80-\xff]{3}|^[\x80-\xff]{2}$", word)) for word in words) <= len(words):
            return data.decode("cp1252", "replace")
        given = guessed[path] = next((name for name in _LETTERS if _fits(data, name)), "cp1252")
    try:
        return data.decode(given, "replace")
    except (LookupError, ValueError) as error:
        raise InputError(f"data.encoding: '{given}' is no text encoding", "Give one such as gbk or cp1251.") from error


def _fits(data: bytes, name: str) -> bool:
    with suppress(UnicodeDecodeError):
        text = data.decode(name)
        return not re.search(f"[^\0-\x7f{_LETTERS[name]}]", text)
    return False
