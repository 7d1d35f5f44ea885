"""Joining a job and leaving it, so that whatever ends one process ends them all with a message."""

from __future__ import annotations

import _thread
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.distributed import DistError, Store

from anysize.cluster.group import Group, JoinedGroup
from anysize.cluster.meeting import Children, children_of, death_among, is_loopback, meet
from anysize.cluster.pulse import LOST, SILENCE, News, Pulse
from anysize.cluster.seats import Seat, find_seat
from anysize.errors import InputError

if TYPE_CHECKING:
    from lightning_fabric.plugins.collectives import TorchCollective

_PATIENCE = timedelta(days=7)
"""Followers wait while the leader reads the data or writes. It is the pulse that notices a dead process."""
_SECONDS_TO_LEAVE = 120

_jobs = count()
_followed = False


def has_followed() -> bool:
    """Whether this process's last job was led by another, which prints the result."""
    return _followed


@contextmanager
def joined(devices: int | None, nodes: int | None, purpose: object = None) -> Iterator[Group]:
    """Join the job's other processes. One whose `rank` is not 0 calls `follow`, and the leader `finish`.

    Where no counts are given, processes that a launcher started each work alone unless their `purpose` is the same.
    """
    global _followed
    _followed, seat = False, find_seat(devices, nodes)
    if seat.size == 1:
        yield Group()
        return
    _require_room_for(seat)
    with ExitStack() as stack:
        if seat.address is None:
            place = str(Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))) / "store")
        else:
            place = f"anysize/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_jobs)}"
        children = stack.enter_context(children_of(seat, place)) if seat.has_children else {}
        try:
            store = meet(seat, place, children)
            alone = devices is None and nodes is None and not _agree(store, seat, str(purpose))
        except DistError as error:
            raise InputError(LOST.cause, "See what it printed.") from error
        _followed = seat.rank > 0 and not alone
        yield Group() if alone else stack.enter_context(seated(seat, store, children))


def _require_room_for(seat: Seat) -> None:
    distributed, remedy = torch.distributed, "Give --devices 1 --nodes 1."
    if not distributed.is_available():
        raise InputError("this build of PyTorch cannot join processes", remedy)
    if distributed.is_initialized() and not (seat.launched and distributed.get_world_size() == seat.size):
        raise InputError("this program already has a process group, of other processes than those asked for", remedy)


def _agree(store: Store, seat: Seat, purpose: str) -> bool:
    store.set(f"purpose/{seat.rank}", ascii(purpose))
    agreed = len(set(store.multi_get([f"purpose/{rank}" for rank in range(seat.size)]))) == 1
    store.set(f"read/{seat.rank}", "")
    if not seat.rank:
        store.wait([f"read/{rank}" for rank in range(seat.size)])  # the store ends with this process
    return agreed


@contextmanager
def seated(seat: Seat, store: Store, children: Children) -> Iterator[Group]:
    """The group of processes that have met in `store`."""
    left = threading.Event()
    deaths: list[InputError] = []

    def on_trouble(trouble: InputError | str) -> None:
        if left.wait(1):
            return
        if seat.rank:
            _thread.interrupt_main(signal.SIGTERM)  # a follower's handler then raises
        # Whatever waits for a child then fails. A wait for a silent machine, or on a GPU, cannot be broken off.
        deaths.append(_death(children))
        for child in children.values():
            child.kill()
        if (seat.rank or seat.address or torch.cuda.is_initialized()) and not left.wait(_SECONDS_TO_LEAVE):
            print(f"Error: {trouble}", file=sys.stderr, flush=True)
            os._exit(2)

    with ExitStack() as cleanup:
        cleanup.callback(left.set)
        link, beats = _links(seat, store, cleanup)
        pulse = Pulse(beats, on_trouble)
        try:
            yield JoinedGroup(seat, store, link, pulse, cleanup)
        except BaseException as error:
            pulse.end(news := _as_news(error, seat))
            # A RuntimeError is how a collective fails, and then only the sign of trouble elsewhere.
            trouble = pulse.trouble
            if not isinstance(error, RuntimeError) or trouble in (None, news):
                raise
            if trouble is LOST:
                trouble = deaths[0] if deaths else _death(children)
            raise (trouble if isinstance(trouble, InputError) else RuntimeError(trouble)) from None
        pulse.end()


def _as_news(error: BaseException, seat: Seat) -> News:
    if isinstance(error, InputError):
        return InputError(error.cause, error.remedy, error.path and os.fspath(error.path))
    if isinstance(error, Exception):
        return f"Process {seat.rank} failed.\n{''.join(traceback.format_exception(error))}"
    return InputError(f"process {seat.rank} was stopped", "Training and prediction continue with --resume.")


def _death(children: Children) -> InputError:
    for child in children.values():
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.2)
    return death_among(children) or InputError(LOST.cause, LOST.remedy)


def _links(seat: Seat, store: Store, cleanup: ExitStack) -> tuple[TorchCollective, TorchCollective]:
    """Collectives on the CPU: for orders, and for the pulse."""
    from lightning_fabric.plugins.collectives import TorchCollective

    with ExitStack() as meanwhile:
        if is_loopback(seat.address) and sys.platform != "win32" and "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
            meanwhile.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        meanwhile.enter_context(_standard_output_hidden())
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            # Gloo's threads inherit this. Else, with no core spare, one that wakes takes the core of the thread whose
            # lock it needs, and spins.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                meanwhile.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        cleanup.callback(setattr, sys, "excepthook", sys.excepthook)  # torch puts the rank before every traceback
        links = []
        try:
            TorchCollective().setup(backend="gloo", store=store, rank=seat.rank, world_size=seat.size, timeout=SILENCE)
            for timeout in (_PATIENCE, SILENCE):
                links.append(TorchCollective().create_group(backend="gloo", timeout=timeout))
                cleanup.callback(links[-1].teardown)
        except RuntimeError as error:
            remedy = "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines."
            raise InputError(f"the processes cannot connect ({str(error)[:300]})", remedy) from error
    return links[0], links[1]


@contextmanager
def _standard_output_hidden() -> Iterator[None]:
    """Some releases of gloo report each connection there, which would spoil `--json`."""
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
