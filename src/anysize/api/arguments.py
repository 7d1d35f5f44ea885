"""Turning the API's arguments into paths, and into a recipe and overrides for the planner."""

import codecs
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from anysize.errors import InputError
from anysize.interop import maskrcnn_benchmark as maskrcnn
from anysize.plan.files import read_plan, read_settings
from anysize.plan.keys import Overrides, check_keys, merge_settings, nest_keys, validate_settings
from anysize.plan.plan import Plan
from anysize.plan.request import Recipe
from anysize.plan.settings import TrainSettings
from anysize.training.run import with_local_settings

PathLike = str | os.PathLike[str]

# Top-level keys of YOLO's and DeepLabCut's YAML files, which no plan has.
_DATASET_KEYS = re.compile(rb"^(names|nc|val|bodyparts)\s*:", re.MULTILINE)


def as_path(given: PathLike) -> Path:
    return Path(given).expanduser()


def is_recipe(source: Path) -> bool:
    """Return whether `source` is a plan file or a config, and not data."""
    if not source.is_file() or source.suffix.lower() not in (".py", ".yaml", ".yml"):
        return False
    with source.open("rb") as file:
        # Without its zero bytes, ASCII text in UTF-16 matches too.
        start = file.read(1 << 20).replace(b"\0", b"").removeprefix(codecs.BOM_UTF8)
    return source.suffix.lower() == ".py" or not _DATASET_KEYS.search(start)


def _read_plan_recipe(path: Path, data: PathLike | None) -> Recipe:
    settings = read_settings(path)
    if "format_version" in settings:  # It is a run's plan, or an edited copy of it in the same folder.
        settings = with_local_settings(settings, path.parent)
    section = dict(settings.get("data") or {})
    if data is not None:
        section.pop("splits", None)
    elif isinstance(section.get("path"), str) and not as_path(section["path"]).exists():
        # A path that does not exist from the working folder is relative to the plan file.
        section["path"] = str(path.parent / section["path"].replace("\\", "/"))
    classes = (settings.get("labels") or {}).get("classes")
    names: tuple[str, ...] = ()
    if data is None and isinstance(classes, list):
        names = tuple(str(entry.get("name")) for entry in classes if isinstance(entry, dict))
    return Recipe(settings | {"data": section}, class_names=names)


def make_recipe(source: PathLike, data: PathLike | None, overrides: dict[str, Any], model: str | None = None) -> Recipe:
    """Return the recipe for DATA, PLAN.yaml or CONFIG. `data` and `model` replace those of a plan or a config."""
    path = as_path(source)
    if not path.exists():
        raise InputError("does not exist", "Give a data folder, a plan.yaml or an mmsegmentation config.", path)
    check_keys(Plan, overrides)
    if not is_recipe(path):
        if data is not None:
            raise InputError(
                "is a dataset, and --data names a second one", "Use --data only with a plan or a config.", path
            )
        return Recipe({"data": {"path": str(path)}})
    data_path = None if data is None else str(as_path(data))
    if path.suffix.lower() == ".py":
        from anysize.interop.mmseg.conversion import read_recipe

        return read_recipe(path, data_path, model)
    if maskrcnn.is_maskrcnn_config(path):
        counts = {key: (overrides.get("train") or {}).get(key, 1) for key in ("devices", "nodes")}
        processes = validate_settings(TrainSettings, counts, "train").processes
        return maskrcnn.read_recipe(path, data_path, processes)
    recipe = _read_plan_recipe(path, data)
    if data_path is not None:
        recipe.settings["data"]["path"] = data_path
    if not recipe.settings["data"].get("path"):
        raise InputError("names no data", "Add --data FOLDER.", path)
    return recipe


def inherit_architecture(recipe: Recipe, folder: Path) -> Recipe:
    """Give the recipe the architecture and normalisation of the model in `folder`, unless it specifies a model."""
    plan = read_plan(folder)
    if "model" in recipe.settings:
        return recipe
    inherited = {
        "model": plan.model.model_dump(exclude={"loss"}),
        "input": plan.input.model_dump(exclude={"pixel_size"}),
    }
    return replace(recipe, settings=merge_settings(inherited, recipe.settings))


def merge_flags(flags: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Merge the flags, which have dotted keys and are None if not given, over `--set`. Return nested settings."""
    given = nest_keys({key: value for key, value in flags.items() if value is not None})
    return merge_settings(nest_keys(overrides), given, one_budget=False)
