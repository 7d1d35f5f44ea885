"""Opening a model wherever it is kept: in a folder, in an exported file or on the hub."""

import os
from pathlib import Path

from anysize.api.sources import PathLike, as_path
from anysize.errors import InputError
from anysize.interop.huggingface.files import SavedModel
from anysize.interop.onnx import require
from anysize.models.network import Network
from anysize.plan.files import PLAN_FILE, WEIGHTS_FILE, read_model, read_model_plan, read_plan
from anysize.plan.plan import Plan
from anysize.training.run import with_local_settings


def open_model(source: PathLike) -> tuple[Plan, Network, Path]:
    """The plan and the network of a folder, an ONNX file or `hf:REPO[@REVISION]`, and where it lies on this machine."""
    path = model_folder(source)
    if not is_onnx(path):
        plan, network = read_model(path)
        return _with_local_settings(plan, path), network, path
    require("onnx", "onnxruntime")
    from anysize.interop.onnx.network import read_onnx

    return *read_onnx(path), path


def open_plan(folder: Path) -> Plan:
    """The plan of a model folder as `open_model` gives it, without the network."""
    return _with_local_settings(read_model_plan(folder), folder)


def _with_local_settings(plan: Plan, folder: Path) -> Plan:
    return Plan.model_validate(with_local_settings(plan.model_dump(mode="json"), folder))


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def model_folder(source: PathLike) -> Path:
    """`source` as a path on this machine. A repository's plan and weights, and nothing else, go to the hub's cache."""
    name = os.fspath(source)
    if not name.startswith("hf:"):
        return as_path(source)
    name = name.replace("\\", "/")  # A Path on Windows has turned the slash round.
    plan = SavedModel(name).find(PLAN_FILE)
    if plan is None:
        remedy = f"If it holds a transformers model, convert it first: anysize import {name} --out MODEL."
        raise InputError(f"has no {PLAN_FILE}", remedy, name)
    try:
        read_plan(plan.parent)  # A plan that cannot be used is refused before the long download.
    except InputError as error:
        raise InputError(error.cause, error.remedy, f"{name}, {PLAN_FILE}") from None
    # The cache names the folder after the commit. Asking for that one keeps a push from parting plan and weights.
    if SavedModel(f"{name.partition('@')[0].rstrip('/ ')}@{plan.parent.name}").find(WEIGHTS_FILE) is None:
        raise InputError(f"has no {WEIGHTS_FILE}", f"Upload it beside {PLAN_FILE}.", name)
    return plan.parent
