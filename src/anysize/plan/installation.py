"""Why this installation of PyTorch cannot use the machine's GPU, and the command that mends it."""

import os
import platform
import re
import shutil
import subprocess
import sys
from functools import cache

import torch

_PIP = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/"
_NEW_CUDA, _OLD_CUDA = "cu130", "cu126"
_NEW_CUDA_CAPABILITY, _NEW_CUDA_DRIVER = 7.5, 580
"""CUDA 13 needs at least a Turing card and this driver."""
_MIN_CAPABILITY = 5.0


def _suggest_build(capability: float, driver: float = _NEW_CUDA_DRIVER) -> str:
    if capability < _MIN_CAPABILITY:
        return "The card is too old for any current PyTorch."
    if capability >= _NEW_CUDA_CAPABILITY and driver >= _NEW_CUDA_DRIVER:
        return f"To use it, run: {_PIP}{_NEW_CUDA}"
    if capability >= 10:
        return f"To use it, update the NVIDIA driver and run: {_PIP}{_NEW_CUDA}"
    return f"To use it, run: {_PIP}{_OLD_CUDA}"


def find_missing_kernels(device: torch.device) -> str | None:
    """Return sentences with a remedy if this build has no kernels for the card, whose first operation would crash."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, built_major, built_minor in built:
        # Binary code runs on later cards of its generation. The driver compiles PTX for all later cards.
        if (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major):
            return None
    card = f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
    return f"This build of PyTorch does not support the {card}. {_suggest_build(major + minor / 10)}"


@cache
def _query_driver() -> tuple[str, float, float] | None:
    """Return the name, the compute capability and the driver version of the first NVIDIA card, if there is one."""
    if (program := shutil.which("nvidia-smi")) is None:
        return None
    command = [program, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
        name, capability, driver = lines[0].rsplit(",", 2)
        return name.strip(), float(capability), float(driver.partition(".")[0])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None


def explain_unused_gpu() -> str | None:
    """Return sentences that say why a GPU of this machine cannot be used, or None if it has none or it is hidden."""
    if torch.cuda.is_available():
        return find_missing_kernels(torch.device("cuda", 0))
    if sys.platform == "darwin" and platform.machine() == "arm64" and not torch.backends.mps.is_available():
        return "PyTorch cannot use this Mac's GPU. It needs macOS 14 or later, outside a virtual machine."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or (card := _query_driver()) is None:
        return None
    name, capability, driver = card
    if torch.version.cuda is None:
        return (
            f"This machine has an {name}, but this build of PyTorch has no CUDA. {_suggest_build(capability, driver)}"
        )
    if torch.version.cuda.startswith("13") and driver < _NEW_CUDA_DRIVER:
        problem = f"The driver {driver:.0f} of the {name} is too old for PyTorch's CUDA {torch.version.cuda}."
        return f"{problem} {_suggest_build(capability, driver)}"
    return f"PyTorch cannot open the {name}. Check CUDA_VISIBLE_DEVICES, or restart after a driver update."
