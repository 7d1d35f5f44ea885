"""Starting a machine's other processes, and finding those of the other machines."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cache

import torch
from torch.distributed import DistError, FileStore, PrefixStore, Store, TCPStore

from anysize.cluster.pulse import LOST
from anysize.cluster.seats import Seat
from anysize.errors import InputError

_PATIENCE = timedelta(minutes=10)
_SECONDS_TO_TIDY = 2
"""For a child to remove what it had half written."""
_REMEDY = "Start the same command on every machine, and check MASTER_ADDR and MASTER_PORT."
# Ctrl-C reaches the children too, and would print a traceback from each while it loads torch.
_CHILD = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "import anysize.cluster.child as child; child.main(*sys.argv[1:])"
)

Children = dict[int, subprocess.Popen[bytes]]
"""By rank."""


def is_loopback(address: str | None) -> bool:
    try:
        return address in (None, "localhost") or ipaddress.ip_address(str(address)).is_loopback
    except ValueError:
        return False


@contextmanager
def children_of(seat: Seat, place: str) -> Iterator[Children]:
    """Start the other processes of this machine, which share its cores. They run no code of the caller's."""
    children: Children = {}
    threads = torch.get_num_threads()
    share = max(threads // seat.devices, 1)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": str(share)}
    try:
        for local in range(1, seat.devices):
            own = replace(seat, rank=seat.rank + local, local_rank=local)
            command = [sys.executable, "-P", "-c", _CHILD, str(os.getpid()), json.dumps(asdict(own)), place, str(share)]
            children[own.rank] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=environment
            )
        torch.set_num_threads(share)
        yield children
    finally:
        torch.set_num_threads(threads)
        deadline = time.monotonic() + _SECONDS_TO_TIDY
        for child in children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - time.monotonic(), 0))
            child.kill()
            child.wait()


def death_among(children: Children) -> InputError | None:
    for rank, child in children.items():
        if code := child.poll():
            how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
            return InputError(f"process {rank} {how}", LOST.remedy)
    return None


@cache
def _tcp_store(address: str, port: int, *, serve: bool) -> Store:
    """Kept for the life of the process, so that a quick follower cannot reach the store of the job before."""
    try:
        listener = None
        if serve and is_loopback(address) and ":" not in address and os.name == "posix":
            listener = socket.create_server((address, port)).detach()  # torch would listen to the whole network
        return TCPStore(
            address,
            port,
            is_master=serve,
            timeout=_PATIENCE,
            wait_for_workers=False,
            master_listen_fd=listener,
            use_libuv=sys.platform != "win32",
        )
    except (OSError, DistError) as error:
        if serve:
            raise InputError(f"port {port} cannot be opened on this machine", "Set another MASTER_PORT.") from error
        raise InputError(f"the leading process does not answer at {address}, port {port}", _REMEDY) from error


def meet(seat: Seat, place: str, children: Children) -> Store:
    """Wait for every process. `place` names this job: a file on one machine, else a prefix in the leader's store."""
    store: Store
    if seat.address is None:
        store = FileStore(place)
    else:
        serve = seat.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = PrefixStore(place, _tcp_store(seat.address, seat.port, serve=serve))
    if store.add(f"seat/{seat.rank}", 1) > 1:
        raise InputError(f"two processes have the rank {seat.rank}", "Give each machine its own NODE_RANK.")
    if store.compare_set("size", "", str(seat.size)).decode() != str(seat.size):
        raise InputError("the machines were given other --devices or --nodes", _REMEDY)
    arrived, deadline = store.add("arrived", 1), time.monotonic() + _PATIENCE.total_seconds()
    while arrived < seat.size:
        if death := death_among(children):
            raise death
        if time.monotonic() > deadline:
            remedy = f"{_REMEDY} For one process to work alone, give --devices 1 --nodes 1."
            raise InputError(f"only {arrived} of the job's {seat.size} processes have come", remedy)
        time.sleep(0.05)
        arrived = int(store.get("arrived"))
    return store
