"""Finding a process's rank and device from `--devices`, `--nodes` and the variables of torchrun or SLURM."""

import os
import re
from dataclasses import dataclass

import torch
import torch.distributed as dist

from anysize.errors import InputError
from anysize.plan.hardware import pick_device
from anysize.plan.keys import validate_settings
from anysize.plan.settings import TrainSettings


@dataclass(frozen=True)
class RankInfo:
    """A process's place in a job that has `devices` processes on each of `nodes` machines."""

    rank: int = 0
    local_rank: int = 0
    devices: int = 1
    nodes: int = 1
    launched: bool = False
    """Whether a launcher started every process. If not, the first process of each machine starts the others."""
    address: str | None = None
    port: int = 0
    """Where rank 0 listens. The address is None if rank 0 starts all other processes itself."""

    @property
    def size(self) -> int:
        return self.devices * self.nodes

    @property
    def has_children(self) -> bool:
        """Whether anysize starts some of the processes. Those run none of the caller's code."""
        return self.devices > 1 and not self.launched

    def pick_device(self, name: str) -> torch.device:
        """Return this process's device, given the name of the first device on its machine."""
        first = pick_device(name)
        if first.type == "mps" and self.devices > 1:
            raise InputError("Apple's GPU cannot be shared between processes", "Leave out --devices.")
        # A scheduler may make only one GPU visible to each process.
        if first.type != "cuda" or (self.launched and torch.cuda.device_count() == 1):
            return first
        if not self.launched and first.index + self.devices > torch.cuda.device_count():
            cause = f"--devices {self.devices} needs as many GPUs from {first} on"
            raise InputError(f"{cause}, and this machine has {torch.cuda.device_count()}", "Give fewer --devices.")
        return pick_device(f"cuda:{first.index + self.local_rank}")


def is_launched() -> bool:
    """Return whether torchrun or SLURM started this process along with others."""
    return _read_launcher() is not None


def find_rank(devices: int | None, nodes: int | None) -> RankInfo:
    """Return this process's place in the job. A count that is None is taken from the launcher, or else is 1."""
    counts = {name: count for name, count in (("devices", devices), ("nodes", nodes)) if count is not None}
    requested = validate_settings(TrainSettings, counts)
    if devices is not None and nodes is not None and requested.processes == 1:
        return RankInfo()
    launched = _read_launcher()
    if launched is None:
        return _rank_without_launcher(requested.devices, requested.nodes)
    if not counts and dist.is_available() and dist.is_initialized():
        return RankInfo()  # The caller's program manages these processes, and the others may never make this call.
    if nodes is None and devices is not None and requested.devices == 1 and launched.devices > 1:
        return RankInfo()  # `--devices 1` makes each launched process work alone.
    devices = requested.devices if "devices" in counts else launched.devices
    nodes = requested.nodes if "nodes" in counts else launched.nodes
    if devices * nodes == launched.size:
        return RankInfo(launched.rank, launched.local_rank, devices, nodes, True, launched.address, launched.port)
    if launched.devices == 1 and nodes == launched.nodes:
        # The launcher started one process on each machine, and that process starts the others.
        return RankInfo(launched.rank * devices, 0, devices, nodes, False, launched.address, launched.port)
    cause = f"{launched.size} processes were started, {launched.devices} on each machine"
    remedy = "Leave both out, or make them agree with torchrun's or SLURM's counts."
    raise InputError(f"{cause}, and --devices or --nodes give different counts", remedy)


def _read_launcher() -> RankInfo | None:
    """Return the rank that torchrun or srun gave this process, or None if it was started alone."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        size, rank, local_rank = _read_int("WORLD_SIZE", 1), _read_int("RANK"), _read_int("LOCAL_RANK")
        nodes = size // _read_int("LOCAL_WORLD_SIZE", size)
        address, port = env.get("MASTER_ADDR", "127.0.0.1"), _read_int("MASTER_PORT", 12910)
    elif _is_slurm_task():
        size, rank, local_rank = _read_int("SLURM_NTASKS"), _read_int("SLURM_PROCID"), _read_int("SLURM_LOCALID", 0)
        nodes = _read_int("SLURM_STEP_NUM_NODES", _read_int("SLURM_NNODES", 1))
        address = env.get("MASTER_ADDR") or _first_host(env.get("SLURM_NODELIST", "127.0.0.1"))
        # The port depends on the job, so that two jobs can share a machine.
        port = _read_int("MASTER_PORT", 15000 + _read_int("SLURM_JOB_ID", 0) % 10000)
    else:
        return None
    if size == 1:
        return None
    if size % nodes:
        nodes = size  # The machines have different numbers of processes, and only the total matters.
    return RankInfo(rank, local_rank, size // nodes, nodes, True, address, port)


def _is_slurm_task() -> bool:
    """A batch script and an interactive shell also have the variables of a task, although they run only once."""
    env = os.environ
    is_batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    is_shell = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return "SLURM_NTASKS" in env and "SLURM_PROCID" in env and not is_batch_script and not is_shell


def _first_host(hosts: str) -> str:
    """Return the first name in a SLURM host list: `gpu[03-05,09],cpu1` gives `gpu03`."""
    return re.split("[ ,]", re.sub(r"\[([^,\]-]*)[^\]]*\]", r"\1", hosts))[0]


def _rank_without_launcher(devices: int, nodes: int) -> RankInfo:
    """Read the variables that a user sets to start a job by hand."""
    env = os.environ
    launched = "LOCAL_RANK" in env and "MASTER_PORT" in env
    if nodes == 1 and (devices == 1 or not launched or "TORCHELASTIC_RUN_ID" in env or _is_slurm_task()):
        return RankInfo(devices=devices)
    remedy = f"On each, set MASTER_ADDR and MASTER_PORT to the first machine's, and NODE_RANK from 0 to {nodes - 1}."
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in env]
    if nodes > 1 and missing:
        cause = f"the job is for {nodes} machines, and {missing[0]} is not set"
        raise InputError(cause, f"{remedy} Or give --nodes 1.")
    node, local_rank = _read_int("NODE_RANK", 0), _read_int("LOCAL_RANK", 0)
    if not (0 <= node < nodes and 0 <= local_rank < devices):
        raise InputError(f"there is no process {local_rank} on machine {node} in this job", remedy)
    address, port = env.get("MASTER_ADDR", "127.0.0.1"), _read_int("MASTER_PORT")
    return RankInfo(node * devices + local_rank, local_rank, devices, nodes, launched, address, port)


def _read_int(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, "")
    if not text and default is not None:
        return default
    try:
        return int(text)
    except ValueError:
        cause = f"the variable {variable}, which gives this process its place in the job, is missing or not a number"
        raise InputError(cause, "Correct it, or give --devices 1 --nodes 1 to work alone.") from None
