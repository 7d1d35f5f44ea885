"""Removing the paths of this machine from what people share: plans, exported files and reports."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from anysize.data.dataset import Dataset
from anysize.findings import Finding
from anysize.plan.plan import Plan

LOCAL = "<local>"
"""In a shared plan, this replaces the path of starting weights that were a local file or folder."""

_NAME = r"""[^\s/\\'"`,;:()\[\]<>]+"""
_FOLDER = rf"(?:{_NAME}(?<!\.\w\w)(?<!\.\w\w\w)(?<!\.\w\w\w\w)(?<!\.) ){{0,3}}{_NAME}[/\\]"
"""A folder's name may have a few spaces, but none after a file extension or a full stop."""
_FOLDERS = re.compile(
    rf"(?<![\w.:/\\>)\]%-])(?:(?:~\w*|\.\.|[A-Za-z]:)[/\\]|[/\\]{{1,2}}{_NAME}[/\\](?={_NAME}))(?:{_FOLDER})*"
)
"""This matches the folders of a path in a sentence, if it is absolute or starts with `..`. A URL does not match."""


def remove_local_paths(
    plan: Plan, findings: Sequence[Finding] = (), root: Path | None = None
) -> tuple[Plan, list[Finding]]:
    """Return the plan and the findings without paths outside the data.

    A file in the data is named relative to the data's folder, and any other by its name alone. `root` is the data
    that the findings are about.
    """
    remover = _PathRemover(plan, root)
    model = plan.model.model_dump()
    if _is_local(plan.model.pretrained or ""):
        model["pretrained"] = LOCAL
    changes = {
        "data": type(plan.data).model_validate(make_data_paths_relative(plan.data.model_dump())),
        "model": type(plan.model).model_validate(remover.clean_all(model)),
        "train": plan.train.model_copy(update={"start_from": plan.train.start_from and LOCAL}),
        "reasons": remover.clean_all(plan.reasons),
        "notes": remover.clean_all(plan.notes),
    }
    return plan.model_copy(update=changes), list(map(remover.clean_finding, findings))


def remove_dataset_paths(plan: Plan, dataset: Dataset) -> Dataset:
    """Return the dataset with a layout and findings that name no path outside it."""
    remover = _PathRemover(plan, dataset.root)
    findings = list(map(remover.clean_finding, dataset.findings))
    return replace(dataset, layout=remover.clean(dataset.layout), findings=findings)


def make_data_paths_relative(data: dict[str, Any]) -> dict[str, Any]:
    """Return a plan's `data` section, with paths inside the data made relative and all others left out."""
    result = data | {"path": None}
    for key in ("images", "masks", "class_file"):
        # `images` and `masks` may also be a part of a path to search for, such as `/gt/`.
        if data[key] and (key == "class_file" or not re.fullmatch(r"/[^/]+/?", data[key])):
            result[key] = _make_relative(data[key], data["path"])
    splits = {}
    for name, paths in data["splits"].items():
        new = {key: _make_relative(paths[key], data["path"]) for key in ("images", "masks", "list_file") if paths[key]}
        if None in new.values():
            return result | {"splits": {}}
        splits[name] = paths | new
    return result | {"splits": splits}


def _is_local(weights: str) -> bool:
    """Whether `model.pretrained` is a path, and not a URL or a hub repository."""
    if not weights or weights.startswith(("https://", "hf:")):
        return False
    is_file = weights.lower().endswith((".safetensors", ".pth", ".pt", ".bin", ".ckpt"))
    return is_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights) or Path(weights).exists()


def _leaves_folder(path: str) -> bool:
    parsed = PureWindowsPath(path)  # It reads both kinds of slash.
    return bool(parsed.anchor) or path.startswith("~") or ".." in parsed.parts


def _make_relative(path: str, data: str | None) -> str | None:
    """Return `path` relative to the data's folder, or None if it is outside."""
    if not _leaves_folder(path):
        return path
    if data is None:
        return None
    root = Path(data).parent if Path(data).is_file() else Path(data)
    absolute = root / os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    for candidate in (Path(os.path.normpath(absolute)), absolute.resolve()):
        if candidate.is_relative_to(root) and not _leaves_folder(relative := candidate.relative_to(root).as_posix()):
            return relative
    return None


class _PathRemover:
    """Removes folders from sentences. Folders that the plan names are found even if their names have spaces."""

    def __init__(self, plan: Plan, root: Path | None) -> None:
        data = plan.data
        roots = {Path(path).absolute() for path in (root, data.path) if path is not None}
        roots = {path.parent if path.is_file() else path for path in roots | {path.resolve() for path in roots}}
        locations = [
            data.images,
            data.class_file,
            *(location for paths in data.splits.values() for _, location in paths),
        ]
        known = {Path(os.path.normpath(folder / location)) for folder in roots for location in locations if location}
        known |= {Path(path).absolute() for path in (plan.train.start_from, plan.model.pretrained, ".") if path}
        known |= {parent for path in known | roots for parent in path.parents}
        self._roots = roots
        outside = {path for path in known if path != path.parent and not any(map(path.is_relative_to, roots))}
        names = sorted(map(str, outside | roots), key=len, reverse=True)
        starts = "|".join(map(re.escape, names)) or "(?!)"
        self._known = re.compile(rf"(?<![\w.:/\\])({starts})(?:([/\\](?:{_FOLDER})*)|(?![\w-]|\.\w))")

    def clean(self, text: str) -> str:
        return _FOLDERS.sub("", self._known.sub(self._shorten, text))

    def _shorten(self, match: re.Match[str]) -> str:
        known, below = Path(match[1]), match[2]
        if below is None:
            return known.name
        return below[1:] if known in self._roots else ""

    def clean_all(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.clean_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.clean_all, value))
        return self.clean(value) if isinstance(value, str) else value

    def clean_finding(self, finding: Finding) -> Finding:
        message, files = finding.message, []
        for file in finding.files:
            name = file
            if _leaves_folder(file):
                inside = (_make_relative(file, str(root)) for root in self._roots)
                name = next(filter(None, inside), PureWindowsPath(file).name)
                message = message.replace(file, name)
            files.append(name)
        return replace(finding, message=self.clean(message), files=tuple(files))


def restore_local(shared: Any, local: Any, cleaned: Any) -> Any:
    """Return `shared` with the values of `local` restored.

    `cleaned` is what `remove_local_paths` makes of `local`. A value that was edited after sharing stays as it is.
    """
    if shared == cleaned:
        return local
    if not all(isinstance(section, dict) for section in (shared, local, cleaned)):
        return shared
    return {
        key: restore_local(value, local[key], cleaned[key]) if key in local and key in cleaned else value
        for key, value in shared.items()
    }
