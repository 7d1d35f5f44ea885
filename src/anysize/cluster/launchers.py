"""Reading a process's seat from the variables of torchrun, of SLURM, or of machines that were started by hand."""

import os
import warnings

import torch
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from anysize.cluster.seats import Seat
from anysize.errors import InputError


class _Slurm(SLURMEnvironment):
    def __init__(self) -> None:
        """Fabric's own refuses `--ntasks` without `--ntasks-per-node`, which nothing here needs."""


def find_launcher() -> tuple[ClusterEnvironment, int] | None:
    """What started this process as one of several, and on how many machines."""
    if TorchElasticEnvironment.detect():
        elastic = TorchElasticEnvironment()
        return elastic, elastic.world_size() // int(os.environ.get("LOCAL_WORLD_SIZE", elastic.world_size()))
    # A batch script has the tasks' variables too, though it runs once.
    in_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    with warnings.catch_warnings(action="ignore"):
        if "SLURM_PROCID" in os.environ and not in_script and SLURMEnvironment.detect():
            return _Slurm(), int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES") or 1)
    return None


def read_seat(devices: int | None, nodes: int | None) -> Seat:
    try:
        if (launcher := find_launcher()) is not None and launcher[0].world_size() > 1:
            return _launched_seat(*launcher, devices, nodes)
        return _own_seat(devices or 1, nodes or 1)
    except (KeyError, ValueError) as error:
        cause = f"a variable that tells this process its place in the job is missing or not a number ({error})"
        raise InputError(cause, "Correct it, or give --devices 1 --nodes 1 to work alone.") from error


def _launched_seat(launcher: ClusterEnvironment, machines: int, devices: int | None, nodes: int | None) -> Seat:
    size, rank = launcher.world_size(), launcher.global_rank()
    machines = machines if size % machines == 0 else size  # only the product of the two counts matters
    each = size // machines
    if devices == 1 and nodes is None and each > 1:
        return Seat()
    if devices is None and nodes is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        return Seat()  # the processes are the program's own, and the others may never make this call
    address, port = launcher.main_address, launcher.main_port
    if (devices or each) * (nodes or machines) == size:
        return Seat(rank, launcher.local_rank(), devices or each, nodes or machines, True, address, port)
    if each == 1 and devices is not None and nodes in (None, machines):
        return Seat(rank * devices, 0, devices, machines, False, address, port)
    cause = f"{size} processes were started, {each} on each machine, and --devices or --nodes ask for others"
    raise InputError(cause, "Leave both out, or make them agree with torchrun's or SLURM's counts.")


def _own_seat(devices: int, nodes: int) -> Seat:
    cluster = LightningEnvironment()
    launched = cluster.creates_processes_externally and "MASTER_PORT" in os.environ
    if nodes == 1 and (devices == 1 or not launched or find_launcher() is not None):
        return Seat(devices=devices)
    remedy = f"On each, set MASTER_ADDR and MASTER_PORT to the first machine's, and NODE_RANK from 0 to {nodes - 1}."
    if nodes > 1 and (missing := [n for n in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if n not in os.environ]):
        raise InputError(
            f"the job is for {nodes} machines, and {missing[0]} is not set", f"{remedy} Or give --nodes 1."
        )
    node, local = cluster.node_rank(), cluster.local_rank()
    if not (0 <= node < nodes and 0 <= local < devices):
        raise InputError(f"there is no process {local} on machine {node} in this job", remedy)
    return Seat(node * devices + local, local, devices, nodes, launched, cluster.main_address, cluster.main_port)
