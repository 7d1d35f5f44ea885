"""Segmentation on data as it is, at any image size, in bounded memory.

For example:

    import anysize
    model = anysize.train("data/", minutes=10)
    labels = model.predict("scan.tif").labels
"""

import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from anysize import models
from anysize.errors import InputError

if TYPE_CHECKING:
    from anysize.api.checking import Check, check
    from anysize.api.comparing import Comparison, compare
    from anysize.api.converting import convert, export
    from anysize.api.demo import demo
    from anysize.api.doctor import Doctor, doctor
    from anysize.api.evaluating import Evaluation
    from anysize.api.model import Model, evaluate, load, predict
    from anysize.api.probing import Probe, probe, wrap
    from anysize.api.training import train

__all__ = [
    "Check",
    "Comparison",
    "Doctor",
    "Evaluation",
    "InputError",
    "Model",
    "Probe",
    "check",
    "compare",
    "convert",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "load",
    "models",
    "predict",
    "probe",
    "train",
    "wrap",
]

# Imported on first use, so that `anysize --help` does not wait for torch.
_MODULES = {
    "api.checking": ("Check", "check"),
    "api.comparing": ("Comparison", "compare"),
    "api.converting": ("convert", "export"),
    "api.evaluating": ("Evaluation",),
    "api.model": ("Model", "evaluate", "load", "predict"),
    "api.probing": ("Probe", "probe", "wrap"),
    "api.training": ("train",),
    "api.doctor": ("Doctor", "doctor"),
    "api.demo": ("demo",),
}


def _import_without_collecting(module: str) -> ModuleType:
    """Importing torch makes some 300,000 lasting objects, which the garbage collector would search again and again."""
    if "torch" in sys.modules or not gc.isenabled():
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        # The pair moves every object to the oldest generation without a search.
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("anysize")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(_import_without_collecting(f"anysize.{module}"), name)
    raise AttributeError(f"module 'anysize' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
