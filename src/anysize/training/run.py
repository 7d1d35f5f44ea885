"""A run's folder: a model folder with the best weights, which also contains the last weights, logs and a checkpoint."""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from anysize.errors import InputError
from anysize.io.atomic import remove_leftovers, report_write_errors, write_text
from anysize.io.locks import hold_lock
from anysize.plan.files import PLAN_FILE, check_version, migrate, read_tensors, write_tensors
from anysize.plan.plan import Plan
from anysize.plan.shareable import remove_local_paths, restore_local
from anysize.progress import say
from anysize.training import format1
from anysize.training.state import RunState

CHECKPOINT_FILE = "checkpoint.safetensors"
LAST_FOLDER = "last"
LOG_FOLDER = "logs"
REPORT_FILE = "report.html"
_LOCK_FILE = ".lock"
_RELATIVE_DATA_KEY = "data_from_run"


def numbered_folders(first: Path) -> Iterator[Path]:
    """Yield `NAME`, `NAME-2`, `NAME-3` and so on."""
    return (first if number == 1 else first.with_name(f"{first.name}-{number}") for number in count(1))


def default_folder(name: str, *, resume: bool) -> Path:
    """Return the first free folder of `runs/NAME`, `runs/NAME-2` and so on. To resume, return the last one in use."""
    folders = numbered_folders(Path("runs") / name)
    if not resume:
        return next(filter(is_free, folders))
    used = list(takewhile(lambda folder: not is_free(folder) or (folder / _LOCK_FILE).exists(), folders))
    return used[-1] if used else Path("runs") / name


def is_free(folder: Path) -> bool:
    """Return whether a new run or model can go there without replacing anything."""
    return not folder.exists() or (folder.is_dir() and all(entry.name.startswith(".") for entry in folder.iterdir()))


def require_free(folder: Path) -> None:
    if is_free(folder):
        return
    if (folder / CHECKPOINT_FILE).exists():
        raise InputError("already holds a run", "Continue it with --resume, or choose another --out.", folder)
    cause = "already holds a model" if (folder / PLAN_FILE).exists() else "exists and is not an empty folder"
    raise InputError(cause, "Choose another --out.", folder)


class _FolderInUseError(InputError):
    """Another process holds the lock of a run's folder."""


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock a run's folder against other runs. If nothing is written, the folder is left as it was found."""
    existed = folder.exists()
    lock = ExitStack()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not lock.enter_context(hold_lock(folder / _LOCK_FILE, wait=False)):
            say(f"The file system of {folder} has no locks, so a second run could write to it at the same time.")
    except TimeoutError:
        remedy = "Wait for it, or choose another --out."
        raise _FolderInUseError("is in use by another run", remedy, folder) from None
    except OSError as error:
        raise InputError(f"cannot be written ({error.strerror})", "Choose another --out.", folder) from error
    try:
        yield
    finally:
        with suppress(OSError):
            if is_free(folder):
                (folder / _LOCK_FILE).unlink()  # After the release, it could be another run's lock.
        lock.close()
        with suppress(OSError):
            if not existed:
                folder.rmdir()


@contextmanager
def lock_run_folder(out: Path | None, name: str, *, resume: bool) -> Iterator[Path]:
    """Lock `out`, or else a default folder, and yield it. It is empty, or with `resume` it may contain a run."""
    fixed_folder = out or (default_folder(name, resume=True) if resume else None)

    def require_usable(folder: Path) -> None:
        if not (resume and (folder / CHECKPOINT_FILE).exists()):
            require_free(folder)

    candidates = [fixed_folder] if fixed_folder else filter(is_free, numbered_folders(Path("runs") / name))
    for folder in candidates:
        with ExitStack() as stack:
            if fixed_folder:
                require_usable(folder)  # No lock file may be put among files that are not a run's.
            try:
                stack.enter_context(lock_folder(folder))
            except _FolderInUseError:
                if fixed_folder:
                    raise
                continue
            if not (fixed_folder or is_free(folder)):
                continue
            require_usable(folder)  # Another run may have started and ended before the lock was taken.
            _remove_half_written(folder)
            yield folder
            return


def _remove_half_written(folder: Path) -> None:
    for inner in (folder, folder / LAST_FOLDER, folder / LOG_FOLDER):
        remove_leftovers(inner, math.inf)
        for leftover in inner.glob(".tmp??????"):  # The temporary files of safetensors have these names.
            with suppress(OSError):
                leftover.unlink()


def write_checkpoint(folder: Path, tensors: dict[str, Tensor], plan: Plan, state: RunState) -> None:
    """Write the plan, the weights, the optimiser and the progress to one file, so that they can never disagree."""
    texts = {"plan": json.dumps(plan.model_dump()), "state": json.dumps(state.model_dump())}
    packed = {name: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8) for name, text in texts.items()}
    write_tensors(folder / CHECKPOINT_FILE, tensors | packed, _relative_data_path(plan, folder))
    validations = state.earlier_validations + state.validations
    for name, column, points in (("loss", "loss", state.losses), ("validation", "score", validations)):
        rows = [f"{point.step},{point.seconds:.1f},{point.value:.6g}\n" for point in points]
        # Excel locks a file while it shows it. The next checkpoint writes all rows again, so nothing is lost.
        with suppress(InputError):
            write_text(folder / LOG_FOLDER / f"{name}.csv", "".join([f"step,seconds,{column}\n", *rows]), wait=False)


def _relative_data_path(plan: Plan, folder: Path) -> dict[str, str] | None:
    """Return metadata with the path from the run to its data, which stays right if the two are moved together."""
    if plan.data.path is None or Path(plan.data.path).anchor != folder.resolve().anchor:
        return None
    return {_RELATIVE_DATA_KEY: Path(os.path.relpath(plan.data.path, folder.resolve())).as_posix()}


def read_checkpoint(folder: Path) -> tuple[dict[str, Tensor], Plan, RunState]:
    tensors = read_tensors(folder / CHECKPOINT_FILE)
    try:
        plan, state = _read_plan(folder), _decode(tensors.pop("state"))
        del tensors["plan"]
        if "fingerprints" in state:
            state["format1_checksums"] = format1.stored_checksums(state)
        return tensors, plan, RunState.model_validate(state)
    except (KeyError, ValueError, SafetensorError) as error:
        remedy = "Start a new run from its best weights with --from."
        raise InputError("is not a checkpoint of a run", remedy, folder / CHECKPOINT_FILE) from error


def _decode(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())


def _read_plan(folder: Path) -> Plan:
    """Read a checkpoint's plan, with the current path of its data. The weights are not read."""
    with safe_open(folder / CHECKPOINT_FILE, "pt") as file:
        settings, metadata = _decode(file.get_tensor("plan")), file.metadata() or {}
        check_version(settings, folder / CHECKPOINT_FILE)
        if "history" not in settings:
            settings["history"] = format1.history_from_state(_decode(file.get_tensor("state")))
    if _RELATIVE_DATA_KEY in metadata:
        data_path = (folder / metadata[_RELATIVE_DATA_KEY]).resolve()
        if data_path.exists():
            settings["data"]["path"] = str(data_path)
    return Plan.model_validate(migrate(settings))


def with_local_settings(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the settings of a model folder's plan, with the local paths that only its run's checkpoint stores."""
    try:
        local = _read_plan(folder.resolve().parent if folder.resolve().name == LAST_FOLDER else folder)
    except (OSError, KeyError, ValueError, SafetensorError, InputError):
        return settings  # A model needs no checkpoint, so a missing or damaged one is ignored.
    with_paths = local.model_dump(mode="json", exclude={"history"})
    without_paths = remove_local_paths(local)[0].model_dump(mode="json", exclude={"history"})
    restored: dict[str, Any] = restore_local(settings, with_paths, without_paths)
    if "history" in settings and settings["history"] is None and local.history and local.history.has_checksums:
        restored["history"] = local.history.model_dump()
    return restored


class TensorBoardLog:
    """Writes curves for TensorBoard. They replace the points from `first_step` on that an earlier command logged.

    Torch's SummaryWriter is not used, because its thread loses events when it is killed, and crashes on a full disk.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        with report_write_errors(folder):
            self._records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb", buffering=0))
        self._write(first_step, file_version="brain.Event:2")
        self._write(first_step, session_log={"status": "START"})

    def add(self, step: int, values: dict[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]})

    def close(self) -> None:
        self._records.close()

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        with suppress(OSError):  # If the disk is still full at the next checkpoint, that stops the run.
            self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
