"""Opening a model from a folder, an ONNX file or the Hugging Face hub."""

import os
from pathlib import Path

from anysize.api.arguments import PathLike, as_path
from anysize.errors import InputError
from anysize.interop.onnx import require
from anysize.io.hub import download_file
from anysize.models.network import Network
from anysize.plan.files import PLAN_FILE, WEIGHTS_FILE, read_model, read_model_plan, read_plan
from anysize.plan.plan import Plan
from anysize.training.run import with_local_settings


def open_model(source: PathLike) -> tuple[Plan, Network, Path]:
    """Return the plan, the network and the local path of a folder, an ONNX file or `hf:REPO[@REVISION]`."""
    path = locate_model(source)
    if not is_onnx(path):
        plan, network = read_model(path)
        return _with_local_settings(plan, path), network, path
    require("onnx", "onnxruntime")
    from anysize.interop.onnx.converted import read_onnx

    return *read_onnx(path), path


def open_plan(folder: Path) -> Plan:
    """Return the same plan as `open_model`, without building the network."""
    return _with_local_settings(read_model_plan(folder), folder)


def _with_local_settings(plan: Plan, folder: Path) -> Plan:
    return Plan.model_validate(with_local_settings(plan.model_dump(mode="json"), folder))


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def locate_model(source: PathLike) -> Path:
    """Return the model's local path. For `hf:REPO`, only the plan and the weights are downloaded."""
    name = os.fspath(source)
    if not name.startswith("hf:"):
        return as_path(source)
    name = name.replace("\\", "/")  # On Windows, a Path replaces the slash with a backslash.
    plan_file = download_file(name, PLAN_FILE)
    if plan_file is None:
        remedy = f"If it is a transformers model, convert it first: anysize import {name} --out MODEL."
        raise InputError(f"has no {PLAN_FILE}", remedy, name)
    try:
        read_plan(plan_file.parent)  # A plan that cannot be used is refused before the long download.
    except InputError as error:
        raise InputError(error.cause, error.remedy, f"{name}, {PLAN_FILE}") from None
    # The cache folder is named after the commit. Pinning it makes the weights match the plan, even after a new push.
    repository, commit = name.partition("@")[0].rstrip("/ "), plan_file.parent.name
    if download_file(f"{repository}@{commit}", WEIGHTS_FILE) is None:
        raise InputError(f"has no {WEIGHTS_FILE}", f"Upload it beside {PLAN_FILE}.", name)
    return plan_file.parent
