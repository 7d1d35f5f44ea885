"""A hidden folder in which one job writes its outputs before they are moved into place."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from anysize.inference.checkpoints import CHECKPOINT_FILE
from anysize.io.atomic import report_write_errors
from anysize.io.locks import hold_lock
from anysize.io.output_record import RECORD_FOLDER

_PREFIX = "staging-"
_UNFINISHED = "unfinished-"


@contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """Yield a new folder below `out`, and delete it afterwards, along with any folder created for it that is empty.

    Staging folders that killed jobs left behind are deleted first. Only what has a checkpoint is kept.
    """
    parent = out / RECORD_FOLDER
    created = [folder for folder in (parent, out) if not folder.exists()]
    staging = parent / f"{_PREFIX}{uuid.uuid4().hex[:12]}"
    try:
        with ExitStack() as stack:
            with report_write_errors(out):
                parent.mkdir(parents=True, exist_ok=True)
                # On a file system without locks, a killed job cannot be distinguished from a running one.
                if stack.enter_context(hold_lock(staging.with_suffix(".lock"))):
                    _remove_abandoned(parent)
                staging.mkdir()
            yield staging
    finally:
        _remove(staging)
        for folder in created:
            with suppress(OSError):
                folder.rmdir()


def _remove_abandoned(parent: Path) -> None:
    for staging in parent.glob(f"{_PREFIX}????????????"):
        with suppress(OSError):
            with hold_lock(staging.with_suffix(".lock"), wait=False):
                pass
            _remove(staging)


def adopt_unfinished(staging: Path, name: str) -> Path:
    """Return a path in `staging` for work that has checkpoints. What an earlier job left as `name` is moved there."""
    folder = staging / f"{_UNFINISHED}{name}"
    with suppress(OSError):
        (staging.parent / folder.name).rename(folder)
    return folder


def remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.unlink()  # It was a link.


def _remove(staging: Path) -> None:
    for checkpoint in list(staging.glob(f"{_UNFINISHED}*/{CHECKPOINT_FILE}")):
        with suppress(OSError):
            checkpoint.parent.rename(staging.parent / checkpoint.parent.name)
    shutil.rmtree(staging, ignore_errors=True)
    with suppress(OSError):
        staging.with_suffix(".lock").unlink()
