"""How far a long video, stack or sequence has been predicted, so that `--resume` continues from there."""

import base64
import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anysize.io.atomic import write_text
from anysize.io.spools import SPOOL_ENDING

CHECKPOINT_FILE = "checkpoint.json"
PLANES_BETWEEN_CHECKPOINTS = 64
_ARRAY_KEY = "__npy__"


class Checkpoint(NamedTuple):
    """The moment before one plane of an input, or one file of a sequence, is predicted."""

    position: int
    """The index of that plane or file."""
    state: dict[str, Any]
    """JSON values and NumPy arrays."""


def encode_checkpoint(folder: Path, key: str, checkpoint: Checkpoint) -> str:
    """Describe a checkpoint and the present lengths of the spools in `folder`. `key` is a digest of the job."""
    lengths = {path.name: path.stat().st_size for path in folder.glob(f"*{SPOOL_ENDING}")}
    return json.dumps({"key": key, "lengths": lengths, **checkpoint._asdict()}, default=_encode_array)


def save_checkpoint(folder: Path, text: str) -> None:
    write_text(folder / CHECKPOINT_FILE, text)


def restore_checkpoint(folder: Path, key: str) -> Checkpoint | None:
    """Cut the spools in `folder` back to its checkpoint, and return that if it is whole and has this `key`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads((folder / CHECKPOINT_FILE).read_bytes(), object_hook=_decode_array)
        files = {path.name: path for path in folder.iterdir() if path.name != CHECKPOINT_FILE}
        # The folder may have come from someone else, and a link would lead outside it.
        if saved["key"] != key or folder.is_symlink() or any(path.is_symlink() for path in files.values()):
            return None
        for name, length in saved["lengths"].items():
            with files.pop(name).open("rb+") as file:
                if file.seek(0, io.SEEK_END) < length:
                    return None
                file.truncate(length)
        for path in files.values():
            if path.is_file():
                path.unlink()
        return Checkpoint(saved["position"], saved["state"])
    return None


def _encode_array(value: np.ndarray | np.generic) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    buffer = io.BytesIO()
    np.save(buffer, value, allow_pickle=False)
    return {_ARRAY_KEY: base64.b64encode(buffer.getvalue()).decode()}


def _decode_array(entry: dict[str, Any]) -> Any:
    return (
        np.load(io.BytesIO(base64.b64decode(entry[_ARRAY_KEY])), allow_pickle=False) if _ARRAY_KEY in entry else entry
    )
