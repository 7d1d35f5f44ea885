"""Choosing a device and a precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anysize.errors import InputError
from anysize.plan.train_settings import Precision

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is the first CUDA device, else Apple's GPU, else the CPU."""
    counts = {"cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0}
    counts |= {"mps": int(torch.backends.mps.is_available()), "cpu": 1}
    kind, _, index = name.lower().replace("gpu", "cuda").partition(":")
    if kind == "auto":
        kind = next(kind for kind, count in counts.items() if count)
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        present = [f"cuda:{number}" for number in range(counts["cuda"])] + ["mps"] * counts["mps"] + ["cpu"]
        raise InputError(f"this machine has no device '{name}'", f"Choose from: {', '.join(present)}.")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def pick_precision(precision: Precision, device: torch.device) -> str:
    """A key of DTYPES."""
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "fp32"
    # Older GPUs emulate bf16, slowly.
    return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"


def is_out_of_memory(error: BaseException | None) -> bool:
    known = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in known)
    )


@contextmanager
def memory_errors(doing: str, remedy: str) -> Iterator[None]:
    """Turn running out of memory into an InputError with a remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"there is not enough memory for {doing}", remedy) from error
