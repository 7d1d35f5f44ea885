"""Removing the paths of this machine from what people share: plans, exported files and reports."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from anysize.data.dataset import Finding
from anysize.plan.plan import Plan

LOCAL = "<local>"
"""Stands in a shared plan for starting weights that lay on the machine where it was trained."""

_NAME = r"""[^\s/\\'"`,;:()\[\]<>]+"""
_FOLDERS = re.compile(rf"(?<![\w.:/\\>)\]%-])(?:(?:~\w*|\.\.|[A-Za-z]:|[/\\]{{1,2}}{_NAME})[/\\])(?:{_NAME}[/\\])*")
"""The folders of a path that is absolute or climbs out, in a sentence. An address does not match."""


def shareable(plan: Plan, findings: Sequence[Finding] = (), root: Path | None = None) -> tuple[Plan, list[Finding]]:
    """The plan and the findings without paths outside the data. `root` is the data that the findings are about.

    A file in the data is named from the data's folder, and any other by its name alone.
    """
    roots = [path for path in (root, plan.data.path) if path is not None]
    pretrained = plan.model.pretrained if _is_local(plan.model.pretrained or "") else None
    folders = _known_folders(roots, filter(None, (plan.train.start_from, pretrained)))
    data = shareable_data(plan.data.model_dump())
    model = plan.model.model_dump()
    model["pretrained"] = LOCAL if pretrained else plan.model.pretrained
    changes = {
        "data": type(plan.data).model_validate(data),
        "model": type(plan.model).model_validate(_clean_all(model, folders)),
        "train": plan.train.model_copy(update={"start_from": plan.train.start_from and LOCAL}),
        "reasons": _clean_all(plan.reasons, folders),
        "notes": _clean_all(plan.notes, folders),
    }
    return plan.model_copy(update=changes), [_clean_finding(finding, folders) for finding in findings]


def shareable_data(data: dict[str, Any]) -> dict[str, Any]:
    """A plan's `data` section, with paths inside the data made relative and all others left out."""
    result = data | {"path": None}
    for key in ("images", "masks", "class_file"):
        # `images` and `masks` may also be a piece of a path, such as `/gt/`.
        if data[key] and not (key != "class_file" and re.fullmatch(r"/[^/]+/?", data[key])):
            result[key] = _inside(data[key], data["path"])
    result["splits"] = {}
    for name, paths in data["splits"].items():
        moved = {key: _inside(paths[key], data["path"]) for key in ("images", "masks", "list_file") if paths[key]}
        if None in moved.values():
            return result | {"splits": {}}
        result["splits"][name] = paths | moved
    return result


def _is_local(weights: str) -> bool:
    """Whether `model.pretrained` is a path, and not an address or a hub repository."""
    if not weights or weights.startswith(("https://", "hf:")):
        return False
    is_file = weights.lower().endswith((".safetensors", ".pth", ".pt", ".bin", ".ckpt"))
    return is_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights) or Path(weights).exists()


def _leaves_folder(path: str) -> bool:
    parsed = PureWindowsPath(path)  # It reads both kinds of slash.
    return bool(parsed.anchor) or path.startswith("~") or ".." in parsed.parts


def _inside(path: str, data: str | None) -> str | None:
    """`path` relative to the data's folder, or None if it lies outside."""
    if not _leaves_folder(path):
        return path
    if data is None:
        return None
    root = Path(data).parent if Path(data).is_file() else Path(data)
    whole = root / os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    for candidate in (Path(os.path.normpath(whole)), whole.resolve()):
        if candidate.is_relative_to(root) and not _leaves_folder(relative := candidate.relative_to(root).as_posix()):
            return relative
    return None


def _known_folders(roots: Iterable[Path | str], weights: Iterable[str]) -> re.Pattern[str]:
    """Matches the folders that are known to lead to the run's files. Unlike others, they are found with spaces too."""
    folders = {Path.cwd()}
    for root in map(Path, roots):
        folders |= {root.absolute(), root.resolve()}
    folders |= {Path(path).absolute().parent for path in weights}
    folders |= {parent for folder in folders for parent in folder.parents}
    texts = sorted((str(folder) for folder in folders if folder != folder.parent), key=len, reverse=True)
    return re.compile(rf"(?<![\w.:/\\])(?:{'|'.join(map(re.escape, texts)) or '(?!)'})(?:[/\\]|(?![\w-]|\.\w))")


def _clean(text: str, folders: re.Pattern[str]) -> str:
    def shorten(match: re.Match[str]) -> str:
        return "" if match[0].endswith(("/", "\\")) else Path(match[0]).name

    return _FOLDERS.sub("", folders.sub(shorten, text))


def _clean_all(value: Any, folders: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {key: _clean_all(item, folders) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_clean_all(item, folders) for item in value)
    return _clean(value, folders) if isinstance(value, str) else value


def _clean_finding(finding: Finding, folders: re.Pattern[str]) -> Finding:
    message, files = finding.message, []
    for file in finding.files:
        name = file
        if _leaves_folder(file):
            name = _clean(file, folders) if folders.match(file) else PureWindowsPath(file).name
            message = message.replace(file, name)
        files.append(name)
    return replace(finding, message=_clean(message, folders), files=tuple(files))


def restore_local(shared: Any, local: Any, cleaned: Any) -> Any:
    """Settings with the values of `local` back in place. `cleaned` is what `shareable` makes of `local`.

    A value that was edited since it was shared stays as it is.
    """
    if shared == cleaned:
        return local
    if not all(isinstance(section, dict) for section in (shared, local, cleaned)):
        return shared
    return {
        key: restore_local(value, local[key], cleaned[key]) if key in local and key in cleaned else value
        for key, value in shared.items()
    }
