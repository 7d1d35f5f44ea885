# ruff: noqa: RUF001
import json

import pytest

from anysize.errors import InputError
from anysize.io.text import read_text, use_encoding

NAMES = "background\nGebäude\n建筑物\nдорога\n"


def read(tmp_path, data, encoding=None):
    """Return the text, and the encodings that were guessed."""
    (tmp_path / "a.txt").write_bytes(data)
    with use_encoding(encoding) as guesses:
        return read_text(tmp_path / "a.txt"), list(guesses.values())


@pytest.mark.parametrize("named", [None, "cp1251"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text", [NAMES, "", "1", "background\nздание\n", json.dumps({"counts": "PQ[3`0;O1N2^<" * 400})]
)
def test_unicode_is_read_without_a_guess(tmp_path, text, encoding, named):
    assert read(tmp_path, text.replace("\n", "\r\n").encode(encoding), named) == (text, [])


@pytest.mark.parametrize(("text", "encoding"), [("Bär 2\ncafé\n", "cp1252"), ("背景\n建筑物\n", "gb2312")])
def test_a_guess_is_recorded(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == (text, [encoding])


@pytest.mark.parametrize(
    ("text", "encoding"), [("ひび割れ", "cp932"), ("건물", "euc_kr"), ("建築物", "big5"), ("трещина", "cp1251")]
)
def test_a_named_encoding_is_used(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding), encoding) == (text, [])


def test_bytes_that_are_no_text_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt.*data\.encoding"):
        read(tmp_path, bytes(range(256)))
