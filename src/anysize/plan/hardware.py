"""The hardware of this machine: its devices and their precisions, its speed and its free memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import torch

from anysize.errors import InputError
from anysize.plan.settings import Precision

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}
"""For the controllers of cgroups v2 and v1: the files of the limits and the usage, and the counters of cached files."""


def pick_device(name: str = "auto") -> torch.device:
    """Return the device called `name`. `auto` is the first CUDA device, else Apple's GPU, else the CPU."""
    counts = {"cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0}
    counts |= {"mps": int(torch.backends.mps.is_available()), "cpu": 1}
    kind, _, index = name.lower().replace("gpu", "cuda").partition(":")
    if kind == "auto":
        kind = next(kind for kind, count in counts.items() if count)
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        present = [f"cuda:{number}" for number in range(counts["cuda"])]
        present += ["mps", "cpu"] if counts["mps"] else ["cpu"]
        raise InputError(f"this machine has no device '{name}'", f"Choose from: {', '.join(present)}.")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def pick_precision(precision: Precision, device: torch.device) -> str:
    """Return the key of `DTYPES` that `precision` stands for on `device`."""
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "fp32"
    # Older GPUs emulate bf16, slowly.
    return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"


@cache
def measure_cpu_speed() -> float:
    """Return the GFLOP/s of the fastest float32 matrix product in about 0.15 seconds, to two significant digits."""
    side = 768
    matrix = torch.ones(side, side)
    product, times = matrix @ matrix, [time.perf_counter()]
    while len(times) < 4 or times[-1] - times[0] < 0.15:
        torch.mm(matrix, matrix, out=product)
        times.append(time.perf_counter())
    return float(f"{2e-9 * side**3 / torch.tensor(times, dtype=torch.float64).diff().min():.2g}")


def is_out_of_memory(error: BaseException | None) -> bool:
    known = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in known)
    )


@contextmanager
def explain_memory_errors(activity: str, remedy: str) -> Iterator[None]:
    """Turn running out of memory into an InputError with a remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"there is not enough memory for {activity}", remedy) from error


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def free_bytes(root: Path = Path("/")) -> int:
    """Return the available memory of the machine, or less if a cgroup limits this process, as in a container."""
    return max(min([psutil.virtual_memory().available, *_read_cgroup_free_bytes(root)]), 0)


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8", "replace").splitlines()
    except OSError:
        return []


def _read_number(path: Path) -> int | None:
    return next((int(line) for line in _read_lines(path) if line.isdecimal()), None)


def _read_cgroup_free_bytes(root: Path) -> Iterator[int]:
    """Yield the bytes that are left under each memory limit of this process's cgroups."""
    for line in _read_lines(root / "proc/self/cgroup"):
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            limit_files, usage_file, cache_counters = _CGROUP_FILES[controller]
            # A limit applies to all groups below it. A container may see its group as the root, whatever its name.
            for ancestor in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / controllers / ancestor
                counters = dict(entry.partition(" ")[::2] for entry in _read_lines(folder / "memory.stat"))
                cached = sum(int(counters.get(counter, 0)) for counter in cache_counters)
                used = max((_read_number(folder / usage_file) or 0) - cached, 0)
                limits = (_read_number(folder / file) for file in limit_files)
                yield from (limit - used for limit in limits if limit is not None)
