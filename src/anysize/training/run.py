"""A run's folder: a model folder holding the best weights, with the last ones, logs and a checkpoint."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from anysize.errors import InputError
from anysize.io.atomic import remove_leftovers, write_text
from anysize.plan.files import PLAN_FILE, check_version, migrate, read_tensors, write_tensors
from anysize.plan.plan import Plan
from anysize.plan.shareable import restore_local, shareable
from anysize.progress import say
from anysize.training import format1
from anysize.training.state import RunState

CHECKPOINT_FILE = "checkpoint.safetensors"
LAST_FOLDER = "last"
LOG_FOLDER = "logs"
REPORT_FILE = "report.html"
_LOCK_FILE = ".lock"
_DATA_KEY = "data_from_run"


def numbered(first: Path) -> Iterator[Path]:
    """`NAME`, `NAME-2`, `NAME-3` and so on."""
    return (first if number == 1 else first.with_name(f"{first.name}-{number}") for number in count(1))


def default_folder(name: str, *, resume: bool) -> Path:
    """Of `runs/NAME`, `runs/NAME-2` and so on, the first that is free or, to resume, the last that was begun."""
    folders = numbered(Path("runs") / name)
    begun = takewhile(lambda folder: not is_free(folder) or (folder / _LOCK_FILE).exists(), folders)
    if resume:
        return [Path("runs") / name, *begun][-1]
    return next(filter(is_free, folders))


def is_free(folder: Path) -> bool:
    """Whether a new run or model can go there without replacing anything."""
    return not folder.exists() or (folder.is_dir() and all(entry.name.startswith(".") for entry in folder.iterdir()))


def require_free(folder: Path) -> None:
    if is_free(folder):
        return
    if (folder / CHECKPOINT_FILE).exists():
        raise InputError("already holds a run", "Continue it with --resume, or choose another --out.", folder)
    cause = "already holds a model" if (folder / PLAN_FILE).exists() else "exists and is not an empty folder"
    raise InputError(cause, "Choose another --out.", folder)


class _InUse(InputError):
    pass


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold a run's folder against other processes. If nothing was written, it is left as it was found."""
    existed = folder.exists()
    lock = FileLock(folder / _LOCK_FILE, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise _InUse("is in use by another run", "Wait for it, or choose another --out.", folder) from None
    except NotImplementedError:
        say(f"The file system of {folder} has no locks, so nothing keeps a second run out of it.")
    except OSError as error:
        raise InputError(f"cannot be written ({error.strerror})", "Choose another --out.", folder) from error
    try:
        yield
    finally:
        with suppress(OSError):
            if is_free(folder):
                (folder / _LOCK_FILE).unlink()  # while it is held, or it could be another's by then
        lock.release()
        with suppress(OSError):
            if not existed:
                folder.rmdir()


@contextmanager
def claimed_run(out: Path | None, name: str, *, resume: bool) -> Iterator[Path]:
    """Hold `out`, or a default folder. It is free or, with `resume`, may hold a checkpoint."""
    chosen = out or (default_folder(name, resume=True) if resume else None)

    def require_usable(folder: Path) -> None:
        if not (resume and (folder / CHECKPOINT_FILE).exists()):
            require_free(folder)

    for folder in [chosen] if chosen else filter(is_free, numbered(Path("runs") / name)):
        with ExitStack() as stack:
            if chosen:
                require_usable(folder)  # so that no lock is put among a stranger's files
            try:
                stack.enter_context(claimed(folder))
            except _InUse:
                if chosen:
                    raise
                continue
            if not (chosen or is_free(folder)):
                continue
            require_usable(folder)  # a whole run may have passed since the first look
            _remove_half_written(folder)
            yield folder
            return


def _remove_half_written(folder: Path) -> None:
    for inner in (folder, folder / LAST_FOLDER, folder / LOG_FOLDER):
        remove_leftovers(inner, math.inf)
        for leftover in inner.glob(".tmp??????"):  # safetensors' own
            with suppress(OSError):
                leftover.unlink()


def write_checkpoint(folder: Path, tensors: dict[str, Tensor], plan: Plan, state: RunState) -> None:
    """One file, so that plan, weights, optimiser and progress can never disagree."""
    texts = {"plan": json.dumps(plan.model_dump()), "state": json.dumps(state.model_dump())}
    packed = {name: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8) for name, text in texts.items()}
    write_tensors(folder / CHECKPOINT_FILE, tensors | packed, _relative_data_path(plan, folder))
    validations = state.earlier_validations + state.validations
    for name, column, points in (("loss", "loss", state.losses), ("validation", "score", validations)):
        rows = [f"{point.step},{point.seconds:.1f},{point.value:.6g}\n" for point in points]
        write_text(folder / LOG_FOLDER / f"{name}.csv", "".join([f"step,seconds,{column}\n", *rows]))


def _relative_data_path(plan: Plan, folder: Path) -> dict[str, str] | None:
    """The way from the run to its data, which still holds when the two are moved together."""
    if plan.data.path is None or Path(plan.data.path).anchor != folder.resolve().anchor:
        return None
    return {_DATA_KEY: Path(os.path.relpath(plan.data.path, folder.resolve())).as_posix()}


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
    """A checkpoint's plan, with the place where its data lies now. The weights are not read."""
    with safe_open(folder / CHECKPOINT_FILE, "pt") as file:
        settings, metadata = _decode(file.get_tensor("plan")), file.metadata() or {}
        check_version(settings, folder / CHECKPOINT_FILE)
        if "history" not in settings:
            settings["history"] = format1.history_from_state(_decode(file.get_tensor("state")))
    settings["train"].setdefault("sync_norms", settings["train"]["devices"] == 1)  # older runs go on as they began
    if _DATA_KEY in metadata and (beside := (folder / metadata[_DATA_KEY]).resolve()).exists():
        settings["data"]["path"] = str(beside)
    return Plan.model_validate(migrate(settings))


def with_local_settings(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The settings of a model folder's plan, with the paths that only its run's checkpoint holds, if it has one."""
    try:
        local = _read_plan(folder.resolve().parent if folder.resolve().name == LAST_FOLDER else folder)
    except (OSError, KeyError, ValueError, SafetensorError, InputError):
        return settings  # A model needs no checkpoint, so a missing or damaged one is no obstacle.
    whole, cleaned = (plan.model_dump(mode="json", exclude={"history"}) for plan in (local, shareable(local)[0]))
    restored: dict[str, Any] = restore_local(settings, whole, cleaned)
    if "history" in settings and settings["history"] is None and local.history and local.history.has_checksums:
        restored["history"] = local.history.model_dump()
    return restored
