"""Starting a job's processes, connecting them, and ending them all with one message when any of them fails."""

import ipaddress
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from anysize.distributed.children import start_child
from anysize.distributed.ranks import RankInfo, find_rank
from anysize.distributed.world import ERROR_KEY, World
from anysize.errors import InputError
from anysize.progress import console

_START_TIMEOUT = timedelta(minutes=10)
_EXIT_GRACE_SECONDS = 5
_START_REMEDY = "Start the same command on every machine, and check MASTER_ADDR and MASTER_PORT."
_RESUME_REMEDY = "Training and prediction continue with --resume."

_job_numbers = count()
_last_rank = 0


def was_main_process() -> bool:
    """Return whether this process was rank 0 of its latest job, or worked alone."""
    return _last_rank == 0


@contextmanager
def join_job(
    devices: int | None, nodes: int | None, child_main: Callable[[World], Any], arguments: object = None
) -> Iterator[World]:
    """Connect to the job's other processes, and start those on this machine if no launcher did.

    The processes that are started here run only `child_main`, which must be a module-level function.
    If no counts are given, launched processes work together only if their `arguments` are the same.
    """
    global _last_rank
    _last_rank, info = 0, find_rank(devices, nodes)
    if info.size > 1:
        _require_torch_distributed(info)
        with ExitStack() as stack:
            if info.address is None:
                folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                name = str(Path(folder) / "store")
            else:
                name = f"anysize/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_job_numbers)}"
            store = _open_store(info, name)
            if info.has_children:
                stack.enter_context(_start_children(info, name, store, child_main))
            world = stack.enter_context(_connect(info, store))
            has_counts = devices is not None or nodes is not None
            if has_counts or len(set(world.all_gather(ascii(arguments)))) == 1:
                _last_rank = world.rank
                stack.enter_context(_adopt_main_process_context(world))
                yield world
                return
    yield World()


def run_child() -> None:
    """Run a process that `join_job` started. Its parent sends the details on standard input, and reports any error."""
    info, name, child_main = pickle.load(sys.stdin.buffer)

    def exit_with_parent() -> None:
        os.read(0, 1)  # This returns when the pipe closes.
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    store = _open_store(info, name)
    with suppress(Exception), _connect(info, store) as world, _adopt_main_process_context(world):
        child_main(world)
    os._exit(0)


def _require_torch_distributed(info: RankInfo) -> None:
    remedy = "Give --devices 1 --nodes 1."
    if not dist.is_available():
        raise InputError("this build of PyTorch has no torch.distributed", remedy)
    if dist.is_initialized() and not (info.launched and dist.get_world_size() == info.size):
        raise InputError("this program already has a process group, of other processes than those asked for", remedy)


@contextmanager
def _adopt_main_process_context(world: World) -> Iterator[None]:
    """Silence the other ranks, and give them rank 0's working folder, since it sends them relative paths."""
    folder = world.broadcast(Path.cwd())
    with ExitStack() as stack:
        if not world.is_main:
            stack.callback(setattr, console, "quiet", console.quiet)
            console.quiet = True
            if folder.is_dir():
                stack.enter_context(chdir(folder))
        yield


@contextmanager
def _start_children(info: RankInfo, name: str, store: Any, child_main: Callable[[World], Any]) -> Iterator[None]:
    """Start the other processes of this machine, and share the threads among all. None outlives the block."""
    threads = torch.get_num_threads()
    threads_per_process = max(threads // info.devices, 1)
    children = []

    def report_death(child: subprocess.Popen[bytes], rank: int) -> None:
        if code := child.wait():
            how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
            _post_error(store, _lost_process_error(f"process {rank} {how}"))

    try:
        for local_rank in range(1, info.devices):
            child = start_child(run_child, threads_per_process, bufsize=0, stdout=subprocess.DEVNULL)
            child_info = replace(info, rank=info.rank + local_rank, local_rank=local_rank)
            watcher = threading.Thread(target=report_death, args=(child, child_info.rank), daemon=True)
            watcher.start()
            children.append((child, watcher))
            assert child.stdin is not None
            child.stdin.write(pickle.dumps((child_info, name, child_main)))
        torch.set_num_threads(threads_per_process)
        yield
    finally:
        torch.set_num_threads(threads)
        deadline = time.monotonic() + _EXIT_GRACE_SECONDS  # A child gets time to remove its half-written files.
        for child, watcher in children:
            watcher.join(max(deadline - time.monotonic(), 0))
            with child:
                child.kill()
            watcher.join()


def _is_loopback(address: str | None) -> bool:
    try:
        return address in (None, "localhost") or ipaddress.ip_address(str(address)).is_loopback
    except ValueError:
        return False


def _open_store(info: RankInfo, name: str) -> Any:
    """Open the job's key-value store. `name` is a file on one machine, and otherwise a prefix in rank 0's store."""
    if info.address is None:
        return dist.FileStore(name)
    is_server = info.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return dist.PrefixStore(name, _open_tcp_store(info.address, info.port, is_server))


@cache
def _open_tcp_store(address: str, port: int, is_server: bool) -> Any:
    """The store stays open for later jobs, so that a quick rank cannot connect to one that is about to close."""
    try:
        listener = None
        if is_server and _is_loopback(address) and ":" not in address and os.name == "posix":
            listener = socket.create_server((address, port)).detach()  # torch would listen on every interface.
        return dist.TCPStore(
            address,
            port,
            is_master=is_server,
            timeout=_START_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener,
            use_libuv=sys.platform != "win32",
        )
    except (OSError, dist.DistError) as error:
        if is_server:
            raise InputError(f"port {port} cannot be opened on this machine", "Set another MASTER_PORT.") from error
        raise InputError(f"the first process does not answer at {address}, port {port}", _START_REMEDY) from error


@contextmanager
def _connect(info: RankInfo, store: Any) -> Iterator[World]:
    """Create the process groups. An exception on any rank is raised on all of them."""
    world = None
    with ExitStack() as stack:
        if _is_loopback(info.address) and sys.platform != "win32":
            for variable in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
                os.environ[variable] = "lo" if sys.platform == "linux" else "lo0"
                stack.callback(os.environ.pop, variable)
        try:
            _wait_for_all_ranks(info, store)
            world = _create_world(info, store, stack)
            yield world
            world.barrier()
        except BaseException as error:
            is_connection_error = isinstance(error, dist.DistError) or (
                isinstance(error, RuntimeError) and "gloo" in str(error).lower()
            )
            if is_connection_error:
                reason = _read_error(store)
            else:
                _post_error(store, _describe_for_other_ranks(error, info.rank))
            if world is not None:
                world.close(failed=True)
            if info.address is not None:
                _wait_for_others_to_exit(info, store)
            if is_connection_error:
                raise reason from error
            raise
        world.close(failed=False)


def _wait_for_all_ranks(info: RankInfo, store: Any) -> None:
    """Report misconfigured and missing ranks, for which `init_process_group` would only time out."""
    if store.add(f"rank/{info.rank}", 1) > 1:
        raise InputError(f"two processes have the rank {info.rank}", "Give each machine a different NODE_RANK.")
    if store.compare_set("size", "", str(info.size)).decode() != str(info.size):
        raise InputError("the machines were given different --devices or --nodes", _START_REMEDY)
    deadline = time.monotonic() + _START_TIMEOUT.total_seconds()
    arrived = store.add("arrived", 1)
    while arrived < info.size:
        if store.check([ERROR_KEY]):
            raise _read_error(store)
        if time.monotonic() > deadline:
            remedy = f"{_START_REMEDY} For one process to work alone, give --devices 1 --nodes 1."
            raise InputError(f"only {arrived} of the job's {info.size} processes have started", remedy)
        time.sleep(0.05)
        arrived = int(store.get("arrived"))


def _create_world(info: RankInfo, store: Any, cleanup: ExitStack) -> World:
    cleanup.callback(setattr, sys, "excepthook", sys.excepthook)  # torch would prefix all later tracebacks with a rank.
    # Some releases of gloo report each connection on standard output, which would corrupt `--json`.
    with _silence(1), _batch_scheduling():
        try:
            if not dist.is_initialized():
                dist.init_process_group(
                    "gloo", store=store, rank=info.rank, world_size=info.size, timeout=_START_TIMEOUT
                )
                cleanup.callback(dist.destroy_process_group)
            return World(info, store)
        except RuntimeError as error:
            remedy = "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines."
            raise InputError(f"the processes cannot connect ({str(error)[:300]})", remedy) from error


def _lost_process_error(cause: str) -> InputError:
    return InputError(cause, f"It may have run out of memory. {_RESUME_REMEDY}")


def _describe_for_other_ranks(error: BaseException, rank: int) -> Exception:
    if isinstance(error, InputError):
        return InputError(error.cause, error.remedy, error.path)
    if isinstance(error, Exception):
        return RuntimeError(f"Process {rank} failed.\n{''.join(traceback.format_exception(error))}")
    return InputError(f"process {rank} was stopped", _RESUME_REMEDY)


def _post_error(store: Any, error: Exception) -> None:
    """Store the reason for the job's end, unless another rank has already done so."""
    with suppress(RuntimeError):
        store.compare_set(ERROR_KEY, "", pickle.dumps(error))


def _read_error(store: Any) -> Exception:
    """Return the reason for a broken connection. A parent needs a moment to report that its child has died."""
    # If the store has ended with rank 0, torch prints a C++ stack trace.
    with suppress(RuntimeError), _silence(2):
        store.wait([ERROR_KEY], timedelta(seconds=1))
        return pickle.loads(store.get(ERROR_KEY))
    error = _lost_process_error("another process of this job has ended or stopped answering")
    with _silence(2):
        _post_error(store, error)
    return error


def _wait_for_others_to_exit(info: RankInfo, store: Any) -> None:
    """Give the others time to read the error. The store ends with rank 0, and torchrun kills all when one exits."""
    with suppress(RuntimeError), _silence(2):
        store.set(f"left/{info.rank}", "")
        store.wait([f"left/{rank}" for rank in range(info.size)], timedelta(seconds=_EXIT_GRACE_SECONDS))


@contextmanager
def _silence(descriptor: int) -> Iterator[None]:
    """Discard what native code writes to standard output (1) or standard error (2)."""
    original = os.dup(descriptor)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), descriptor)
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Keep the threads that start in this block from preempting others when they wake.

    With no core to spare, a gloo thread would take the core of the thread whose lock it needs, and then spin.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
