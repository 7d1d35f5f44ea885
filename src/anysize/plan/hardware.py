"""The hardware of this machine: its devices and their precisions, its speed and its free memory."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path

import psutil
import torch

from anysize.errors import InputError
from anysize.plan.cpu_precision import find_fastest_precision
from anysize.plan.installation import explain_unused_gpu, find_missing_kernels
from anysize.plan.plan import Plan
from anysize.plan.settings import Precision
from anysize.progress import say

_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|MX[45]50|\bT(400|5[05]0|600|1000|1200|2000)\b")
"""On these Turing cards fp16 is no faster, and is reported to give NaN (pytorch issues 58123 and 77955)."""
_GPU_LIBRARY_BYTES = 300_000_000
"""What cuDNN and cuBLAS take outside PyTorch's allocator."""
_USABLE_SHARE_OF_GPU = 0.8
"""The rest is for fragmentation, the workspaces of convolutions, and validation."""
_USABLE_SHARE_OF_HOST = 0.35
"""A Mac's GPU shares its memory with the system and all other programs, and it swaps before it fails."""
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}
"""For the controllers of cgroups v2 and v1: the files of the limits and the usage, and the counters of cached files."""


def pick_device(name: str = "auto") -> torch.device:
    """Return the device called `name`. `auto` is the first usable CUDA device, else Apple's GPU, else the CPU."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    kind, _, index = name.lower().replace("gpu", "cuda").partition(":")
    if kind == "auto":
        device = next(device for device in map(torch.device, present) if find_missing_kernels(device) is None)
        if device.type == "cpu":
            _warn_of_unused_gpu()
        return device
    wanted = f"cuda:{index or 0}" if kind == "cuda" else f"{kind}:{index}".removesuffix(":0").removesuffix(":")
    if wanted not in present:
        reason = explain_unused_gpu() if kind == "cuda" else None
        raise InputError(f"this machine has no device '{name}'", reason or f"Choose from: {', '.join(present)}.")
    if reason := find_missing_kernels(torch.device(wanted)):
        raise InputError(f"the device '{name}' cannot be used", reason)
    return torch.device(wanted)


@cache
def _warn_of_unused_gpu() -> None:
    if reason := explain_unused_gpu():
        say(f"Warning: The CPU is used, which is many times slower than a GPU. {reason}")


def pick_precision(precision: Precision, device: torch.device) -> str:
    """Return the key of `DTYPES` that `precision` stands for on `device`."""
    if precision == "int16" and device.type != "cpu":
        return "fp32"
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "fp32"
    major = torch.cuda.get_device_capability(device)[0]
    if major < 7 or _WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device)):
        return "fp32"
    # Older GPUs emulate bf16, slowly.
    return "bf16" if major >= 8 else "fp16"


def pick_inference_precision(plan: Plan, device: torch.device) -> str:
    """On a CPU, a model predicts in the precision that it was validated in, or a finer one, if that is faster."""
    if plan.is_automatic("train.precision") and plan.inference.precision == "auto" and device.type == "cpu":
        validated = {"bf16": ("bf16", "int16"), "int16": ("int16",)}
        return find_fastest_precision(plan.model, validated.get(plan.train.precision, ()))
    return pick_precision(plan.inference.precision, device)


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.mps.get_name() if device.type == "mps" else torch.backends.cpu.get_cpu_capability()


@cache
def measure_speed(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """Return the GFLOP/s of the fastest matrix product in about 0.15 seconds, to two significant digits."""
    side = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    product, times = matrix @ matrix, [time.perf_counter()]
    while len(times) < 5 or times[-1] - times[1] < 0.15:
        torch.mm(matrix, matrix, out=product)
        product[0, 0].item()  # This waits for a GPU.
        times.append(time.perf_counter())
    return float(f"{2e-9 * side**3 / min(late - early for early, late in pairwise(times)):.2g}")


def _measure_allocatable_bytes(device: torch.device) -> int:
    """Return how much of a CUDA device PyTorch's allocator can have, including what it has already."""
    return max(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - _GPU_LIBRARY_BYTES, 0)


def measure_usable_bytes(device: torch.device) -> int:
    """Return how much memory the tensors of a training run may take on `device`."""
    if device.type == "cuda":
        return int(_USABLE_SHARE_OF_GPU * _measure_allocatable_bytes(device))
    return int(_USABLE_SHARE_OF_HOST * psutil.virtual_memory().total)


@contextmanager
def keep_within_gpu_memory(device: torch.device) -> Iterator[None]:
    """Make CUDA's allocator fail when the card is full.

    On Windows and WSL, the driver would otherwise continue in the host's memory, silently and many times slower.
    """
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    share = _measure_allocatable_bytes(device) / torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(share, before), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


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
