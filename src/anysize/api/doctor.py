"""`anysize doctor`: which device is used and why, and whether it computes what the CPU does."""

import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

from anysize.api.json_view import JsonView
from anysize.io.scan_cache import count_cores
from anysize.ops.flows import SINK_KERNELS
from anysize.ops.linear import INT16_KERNELS
from anysize.ops.precision import DTYPES
from anysize.ops.transformer import (
    ADD_SCORES_KERNELS,
    ATTENTION_KERNELS,
    BEST_SCORES_KERNELS,
    DEFORMABLE_KERNELS,
    MLP_KERNELS,
    WINDOW_KERNELS,
)
from anysize.ops.tuning import Kernels, describe_error
from anysize.ops.winograd import WINOGRAD_KERNELS
from anysize.plan.hardware import (
    get_device_name,
    measure_speed,
    measure_usable_bytes,
    pick_device,
    pick_precision,
)
from anysize.plan.installation import explain_unused_gpu
from anysize.progress import track
from anysize.training.device_check import Case, compare_with_cpu

_PACKAGES = (
    "anysize",
    "torch",
    "torchvision",
    "timm",
    "numpy",
    "numba",
    "pillow",
    "tifffile",
    "imagecodecs",
    "rasterio",
)
_CASES = (
    Case("semantic", "unet", False),
    Case("semantic", "linear", True),
    Case("semantic", "upernet", False),
    Case("semantic", "mask2former", True),
    Case("instance", "maskrcnn", False),
    Case("instance", "mask2former", False),
    Case("instance", "unet", False),
    Case("keypoints", "fpn", False),
)
_KERNELS: tuple[Kernels, ...] = (
    WINOGRAD_KERNELS,
    WINDOW_KERNELS,
    MLP_KERNELS,
    DEFORMABLE_KERNELS,
    ADD_SCORES_KERNELS,
    BEST_SCORES_KERNELS,
    SINK_KERNELS,
    INT16_KERNELS,
    ATTENTION_KERNELS[torch.float32],
)
_PATH = re.compile(r"""(?:(?<![\w:/])/|\b[A-Za-z]:[\\/]|\\\\|~[\\/])(?:[^\\/'"\n]+[\\/])+""")
"""The folders of an absolute path, which may have spaces in their names."""


class DoctorCheck(NamedTuple):
    name: str
    ok: bool
    message: str


@dataclass(frozen=True, eq=False, repr=False)
class Doctor(JsonView):
    """The results of `doctor`. Print it for a text that can be pasted into a bug report."""

    device: str
    results: list[DoctorCheck]

    def as_json(self) -> dict[str, Any]:
        checks = [check._asdict() for check in self.results]
        return {"ok": all(check.ok for check in self.results), "device": self.device, "checks": checks}

    def __repr__(self) -> str:
        lines = [f"{'ok' if check.ok else 'FAILED':<7} {check.name}: {check.message}" for check in self.results]
        failed = sum(not check.ok for check in self.results)
        return "\n".join([*lines, "", f"{failed} of {len(lines)} checks failed." if failed else "All checks passed."])


def _check_versions() -> DoctorCheck:
    system = f"Python {platform.python_version()} on {platform.system()} {platform.release()} ({platform.machine()})"
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return DoctorCheck("versions", True, f"{system}; {packages}; CUDA {torch.version.cuda or 'none'}.")


def _check_device(device: torch.device, precision: str, *, is_automatic: bool) -> DoctorCheck:
    speed = measure_speed(device, DTYPES[precision])
    message = f"{device} ({get_device_name(device)}) in {precision}, at {speed:,.0f} GFLOP/s"
    message += f", with {count_cores()} CPU cores and {measure_usable_bytes(device) / 1e9:.1f} GB for training."
    if device.type != "cpu" or not is_automatic:
        return DoctorCheck("device", True, message)
    reason = explain_unused_gpu()
    return DoctorCheck("device", reason is None, f"{message} {reason or 'No usable GPU was found.'}")


def _check_kernels(device: torch.device) -> Iterator[DoctorCheck]:
    for kernels in track([kernels for kernels in _KERNELS if device.type in kernels.paths], "Checking kernels"):
        name = f"kernel for {kernels.name}"
        try:
            kernels.load(device, gradients=True)
        except ImportError as error:  # Triton is not published for Windows.
            yield DoctorCheck(name, True, f"Plain PyTorch is used, which is slower, since {error.name} is missing.")
        except Exception as error:
            yield DoctorCheck(name, False, f"Plain PyTorch is used, since it fails: {describe_error(error)}.")
        else:
            yield DoctorCheck(name, True, "It equals its reference.")


def doctor(*, device: str | None = None) -> Doctor:
    """Check this installation: the device, a tiny training and prediction of each method, and the tuned kernels.

    The result has `ok`, `device` and `checks`, and names no folder of this machine.
    """
    chosen = pick_device(device or "auto")
    precision = pick_precision("auto", chosen)
    checks = [_check_versions(), _check_device(chosen, precision, is_automatic=device in (None, "auto"))]
    runs = [(case, name) for case in _CASES for name in dict.fromkeys(("fp32", precision))]
    for case, name in track(runs, "Training tiny networks"):
        checks.append(DoctorCheck(f"{case}, in {name}", *compare_with_cpu(case, chosen, name)))
    checks += _check_kernels(chosen)
    return Doctor(str(chosen), [check._replace(message=_PATH.sub("", check.message)) for check in checks])
