"""A process's place in a job, from `--devices`, `--nodes` and what torchrun or SLURM say."""

import os
from dataclasses import dataclass

import torch

from anysize.errors import InputError
from anysize.plan.hardware import pick_device
from anysize.plan.keys import validated
from anysize.plan.train_settings import TrainSettings


@dataclass(frozen=True)
class Seat:
    """Rank 0 leads. The job has `devices` processes on each of `nodes` machines."""

    rank: int = 0
    local_rank: int = 0
    devices: int = 1
    nodes: int = 1
    launched: bool = False
    """Whether every process was started from outside. If not, each machine's first starts that machine's others."""
    address: str | None = None
    port: int = 0
    """Where the leader is found. Processes that it starts by itself need neither."""

    @property
    def size(self) -> int:
        return self.devices * self.nodes

    @property
    def has_children(self) -> bool:
        """Whether some processes of the job run none of the caller's code."""
        return self.devices > 1 and not self.launched

    def device(self, name: str) -> torch.device:
        """This process's device, when the first on its machine has the one called `name`."""
        first = pick_device(name)
        if first.type == "mps" and self.devices > 1:
            raise InputError("Apple's GPU cannot be shared between processes", "Leave out --devices.")
        # A scheduler may show each process only its own GPU.
        if first.type != "cuda" or (self.launched and torch.cuda.device_count() == 1):
            return first
        if not self.launched and first.index + self.devices > torch.cuda.device_count():
            cause = f"--devices {self.devices} needs as many GPUs from {first} on"
            raise InputError(f"{cause}, and this machine has {torch.cuda.device_count()}", "Give fewer --devices.")
        return pick_device(f"cuda:{first.index + self.local_rank}")


def _may_have_company() -> bool:
    """A first look, since Fabric takes seconds and 200 MB to load, and a process that works alone does without it."""
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_NTASKS"))


def is_launched() -> bool:
    """Whether torchrun or SLURM started this process along with others."""
    if not _may_have_company():
        return False
    from anysize.cluster.launchers import find_launcher

    return (launcher := find_launcher()) is not None and launcher[0].world_size() > 1


def find_seat(devices: int | None, nodes: int | None) -> Seat:
    """A count that is None is the launcher's, or 1."""
    counts = {name: count for name, count in (("devices", devices), ("nodes", nodes)) if count is not None}
    asked = validated(TrainSettings, counts)
    if asked.processes == 1 and (len(counts) == 2 or not _may_have_company()):
        return Seat()
    from anysize.cluster.launchers import read_seat

    return read_seat(devices and asked.devices, nodes and asked.nodes)
