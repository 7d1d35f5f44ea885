"""Finding the files that a config's `_base_` names, beside it or among mmsegmentation's own. Nothing is imported."""

import importlib.util
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from anysize.errors import InputError

_RUNTIME_FILE = "_base_/default_runtime.py"
_RELEASES = {"1.x": "1.2.2", "0.x": "0.30.0"}
_GENERATION_NAMES = {
    "1.x": {"train_dataloader", "val_dataloader", "optim_wrapper", "param_scheduler", "data_preprocessor"},
    "0.x": {"data", "runner", "lr_config", "optimizer_config", "img_norm_cfg", "evaluation"},
}
_SHIPPED_NAME = re.compile(
    r"^mmseg::|_base_/|(^|/)configs/\w+/|(\d+xb\d+-|\dx\d+_)\d+k_|cityscapes|ade20k|voc12|loveda|potsdam"
)
"""What the paths of mmsegmentation's own configs look like."""
_FLAT_REMEDY = "The flat config that mmsegmentation saves in its work_dir needs no bases."


class MissingBaseError(Exception):
    """The base `name` of the file `config` does not exist."""

    def __init__(self, name: str, config: Path) -> None:
        super().__init__(name, config)
        self.name, self.config = name.replace("\\", "/"), config


def _list_package_folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    locations = spec.submodule_search_locations if spec else None
    return [Path(folder, ".mim/configs") for folder in locations or ()]


def _list_checkout_folders(config: Path) -> list[Path]:
    roots = (Path.cwd(), *config.absolute().parents)
    return [root / subfolder for root in roots for subfolder in ("configs", "mmsegmentation/configs")]


def find_base(name: str, config: Path) -> Path | None:
    """Find a base by its path relative to `config`, or as `PACKAGE::PATH` in an installed package or a checkout."""
    package, _, relative = name.replace("\\", "/").rpartition("::")
    folders = _list_package_folders(package) + _list_checkout_folders(config) if package else [config.parent]
    candidates = [folder / os.path.expanduser(relative) for folder in folders]  # noqa: PTH111 (Path.expanduser can raise)
    return next(filter(os.path.isfile, candidates), None)


def find_shipped_configs(config: Path) -> list[Path]:
    """List the `configs` folders of the checkouts near `config`, and then of each installed mmsegmentation."""
    installed = [*_list_package_folders("mmseg"), *(Path(entry, "mmseg/.mim/configs") for entry in sys.path)]
    # Other OpenMMLab packages have folders of the same form.
    checkouts = [folder for folder in _list_checkout_folders(config) if os.path.isdir(folder.parent / "mmseg")]  # noqa: PTH112
    folders = dict.fromkeys(folder.absolute() for folder in (*checkouts, *installed))
    return [folder for folder in folders if os.path.isfile(folder / _RUNTIME_FILE)]  # noqa: PTH113 (Path's can raise)


def find_shipped_base(name: str, folder: Path) -> Path | None:
    """Find a base in mmsegmentation's `configs` folder, wherever the path `name` expects that folder to be."""
    package, _, relative = name.replace("\\", "/").rpartition("::")
    parts = PurePosixPath(relative).parts
    if package not in ("", "mmseg") or not _SHIPPED_NAME.search(name.replace("\\", "/")):
        return None
    if "_base_" in parts:
        candidates = [folder.joinpath(*parts[parts.index("_base_") :])]
    else:
        candidates = [family / parts[-1] for family in folder.iterdir() if family.name != "_base_"]
    found = list(filter(os.path.isfile, candidates))
    return found[0] if len(found) == 1 else None


def get_generation(folder: Path) -> str:
    """Return whether a `configs` folder is that of 0.x or of 1.x."""
    return "1.x" if b"default_scope" in (folder / _RUNTIME_FILE).read_bytes() else "0.x"


def find_generation(names: Collection[str]) -> str | None:
    """Return the generation of a config that sets these variables, if they show it."""
    return next((generation for generation, typical in _GENERATION_NAMES.items() if typical & set(names)), None)


def _format_install(generation: str) -> str:
    return f"`pip install --no-deps mmsegmentation=={_RELEASES[generation]}`"


def explain_missing_base(error: MissingBaseError, folders: list[Path], generation: str | None) -> InputError:
    """Say why none of the `folders` served. `generation` is the config's, if they have the base for another."""
    cause = f"its base '{error.name}' was not found"
    if generation:
        cause += f", and the config is for mmsegmentation {generation}, whose own configs are not installed"
        remedy = f"Install them with {_format_install(generation)}."
    elif (package := error.name.rpartition("::")[0]) not in ("", "mmseg"):
        remedy = f"Run from a folder that contains {package}'s `configs`, or give that base by its path."
    elif not _SHIPPED_NAME.search(error.name):
        remedy = "Bases are found relative to the config, so copy that file there, or correct _base_."
    else:
        present = {get_generation(folder) for folder in folders}
        cause += f", and it is not among those in {folders[0]}" if folders else ""
        installs = [f"{_format_install(key)} for {key}" for key in _RELEASES if key not in present]
        remedy = "If you wrote it, copy it to that path, which is relative to the config."
        if installs:
            remedy = f"If it is one of mmsegmentation's own, install those with {', or '.join(installs)}. {remedy}"
    return InputError(cause, f"{remedy} {_FLAT_REMEDY}", error.config)
