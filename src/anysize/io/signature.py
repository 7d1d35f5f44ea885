"""A checksum at the end of each output, by which an unedited prediction is recognised wherever it was copied."""

import os
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from anysize.io.digest import DIGITS, prefix_digest
from anysize.io.write import png_chunk
from anysize.io.write_metadata import AUXILIARY_ENDING

_SIGNATURE = re.compile(
    rb"unedited (?:prediction of input|script of model) ([0-9a-f]{%d}), sha256 ([0-9a-f]{%d})" % (DIGITS, DIGITS)
)
_TAIL_BYTES = 160


class _Embedding(NamedTuple):
    """How to embed text in a file format without changing what other programs read."""

    terminator: bytes
    """The bytes with which such a file must end. The text goes just before them."""
    wrap: Callable[[bytes], bytes]


_JSON = _Embedding(b"}\n", lambda text: b', "anysize": "%s"' % text)
_EMBEDDINGS = {
    ".png": _Embedding(png_chunk(b"IEND", b""), lambda text: png_chunk(b"tEXt", b"anysize\0" + text)),
    ".jpg": _Embedding(b"\xff\xd9", lambda text: b"\xff\xfe" + struct.pack(">H", len(text) + 2) + text),
    ".tif": _Embedding(b"", lambda text: text),
    ".gpkg": _Embedding(b"", lambda text: text),
    ".mp4": _Embedding(b"", lambda text: struct.pack(">I4s", len(text) + 8, b"free") + text),
    ".zip": _Embedding(b"\0\0", lambda text: struct.pack("<H", len(text) + 2) + text),
    ".xml": _Embedding(b"\n", lambda text: b"<!-- %s -->" % text),
    ".py": _Embedding(b"\n", lambda text: b"\n\n\n# " + text),
    ".json": _JSON,
    ".geojson": _JSON,
}


def sign(path: Path, input_digest: str = "0" * DIGITS) -> None:
    """Add the signature to a file that anysize has just written. A CSV file has no place for one."""
    embedding = _EMBEDDINGS.get(path.suffix)
    if embedding is None or path.name.endswith(AUXILIARY_ENDING):  # GDAL rewrites that file unasked.
        return
    with path.open("rb+") as file:
        length = file.seek(0, os.SEEK_END) - len(embedding.terminator)
        kind = "script of model" if path.suffix == ".py" else "prediction of input"
        text = f"unedited {kind} {input_digest}, sha256 {prefix_digest(file, length)}"
        file.seek(length)
        file.write(embedding.wrap(text.encode()) + embedding.terminator)


def predicted_from(path: Path) -> str | None:
    """Return the input's digest if the file is an unedited prediction, and otherwise None.

    If the file has no signature, only its last few bytes are read.
    """
    try:
        if not path.is_file():
            return None
        with path.open("rb", buffering=0) as file:
            length = file.seek(0, os.SEEK_END)
            file.seek(max(length - _TAIL_BYTES, 0))
            tail = file.read()
            match = _SIGNATURE.search(tail)
            if match is None:
                return None
            # The content decides the format, since a copy may have another extension.
            for embedding in _EMBEDDINGS.values():
                ending = embedding.wrap(match[0]) + embedding.terminator
                if tail.endswith(ending) and prefix_digest(file, length - len(ending)) == match[2].decode():
                    return match[1].decode()
    except OSError:
        pass
    return None
