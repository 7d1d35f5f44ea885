"""Reading an mmsegmentation config, together with the base configs that it inherits, into plain values."""

import ast
import io
import json
import os
import tokenize
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from anysize.errors import InputError
from anysize.interop.mmseg.bases import (
    MissingBaseError,
    explain_missing_base,
    find_base,
    find_generation,
    find_shipped_base,
    find_shipped_configs,
    get_generation,
)
from anysize.interop.mmseg.interpreter import (
    FLAT_CONFIG_REMEDY,
    ExpressionEvaluator,
    StatementInterpreter,
)
from anysize.interop.mmseg.values import BoundedOperations, InheritedDict, OpaqueName, UnknownValue
from anysize.interop.section import ConfigSection
from anysize.io.text import read_text

_MAX_BYTES = 1_000_000
_MAX_FILES = 200
_ESSENTIAL_VARIABLES = (
    *("model", "data", "optimizer", "optimizer_config", "optim_wrapper", "param_scheduler", "lr_config", "runner"),
    *("train_cfg", "train_dataloader", "val_dataloader", "test_dataloader", "test_pipeline", "tta_pipeline"),
)
"""It is an error if one of these cannot be evaluated. Any other such variable is skipped with a note."""


def read_config(path: Path, text: str | None = None) -> ConfigSection:
    """Return the top-level variables of the config at `path`, with its bases merged in.

    If `text` is given, it is the flat config stored in the checkpoint at `path`, and no file is read.
    """
    if text is not None and len(text) > _MAX_BYTES:
        raise InputError(f"it is longer than {_MAX_BYTES:,} characters", "Give the config file as well.", path)
    loader = _ConfigLoader()
    try:
        try:
            variables = loader.load(path, ()) if text is None else loader.interpret(text, path, None)
        except MissingBaseError as error:
            loader, variables = _load_with_shipped_bases(path, error)
        values = {name: _to_plain(value) for name, value in variables.items() if not isinstance(value, OpaqueName)}
    except (RecursionError, MemoryError):
        raise InputError("is nested too deeply to be a config", FLAT_CONFIG_REMEDY, path) from None
    except ValueError as error:
        raise InputError(f"cannot be read as a config: {error}", FLAT_CONFIG_REMEDY, path) from None
    for name, value in list(values.items()):
        if isinstance(value, UnknownValue):
            if name in _ESSENTIAL_VARIABLES:
                cause = f"line {value.line}: {value.cause}, and configs are never run"
                raise InputError(cause, FLAT_CONFIG_REMEDY, value.path)
            loader.skipped.append(f"the value of {name}")
            del values[name]
    if isinstance(custom_imports := values.get("custom_imports"), dict):
        loader.skipped.append(f"custom_imports ({custom_imports.get('imports')})")
    config = ConfigSection(values, path, "docs/how-to/mmsegmentation.md")
    if loader.skipped:
        config.note(f"Configs are never run, so these parts were skipped: {', '.join(dict.fromkeys(loader.skipped))}.")
    if loader.shipped and loader.borrowed:
        names = ", ".join(dict.fromkeys(loader.borrowed))
        config.note(
            f"These bases are not where the config says: {names}. Those of mmsegmentation "
            f"{get_generation(loader.shipped)} in {loader.shipped} are used. If you edited them, restore your copies."
        )
    return config


def _load_with_shipped_bases(path: Path, error: MissingBaseError) -> tuple["_ConfigLoader", dict[str, Any]]:
    """Load a config with its missing bases from a copy of mmsegmentation that has them, and is of its generation."""
    folders, generation = find_shipped_configs(path), None
    for folder in folders:
        loader = _ConfigLoader(folder)
        try:
            variables = loader.load(path, ())
        except MissingBaseError as later_error:
            error = error if generation else later_error
            continue
        generation = find_generation(loader.own_names)
        if generation in (None, get_generation(folder)):
            return loader, variables
    raise explain_missing_base(error, folders, generation) from None


class _ConfigLoader:
    """Loads a config and its bases, which share one step limit and one file limit.

    Bases that are missing are taken from `shipped`, a folder of mmsegmentation's own configs.
    """

    def __init__(self, shipped: Path | None = None) -> None:
        self.shipped = shipped
        self.borrowed: list[str] = []
        self.own_names: set[str] = set()
        """The variables that are set outside `shipped`."""
        self.operations = BoundedOperations()
        self.file_count = 0
        self.skipped: list[str] = []

    def load(self, path: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
        """Return the variables of the file `path`. `chain` lists the files whose `_base_` led to it."""
        self.file_count += 1
        if os.path.realpath(path) in map(os.path.realpath, chain):
            cycle = " -> ".join(file.name for file in (*chain, path))
            raise InputError(f"inherits from itself ({cycle})", "Remove one of these from its _base_.", path)
        if self.file_count > _MAX_FILES:
            raise InputError(f"has more than {_MAX_FILES} bases", FLAT_CONFIG_REMEDY, chain[0])
        return self.interpret(_read_source(path), path, (*chain, path))

    def interpret(self, text: str, path: Path, chain: tuple[Path, ...] | None) -> dict[str, Any]:
        """Return the variables of one file's `text`, merged over its bases. A `chain` of None forbids bases."""

        def load_base(name: Any) -> dict[str, Any]:
            if chain is None:
                raise InputError("it needs other files", "Give the config file as well.", path)
            return self.operations.copy(self.load(self._find_base(str(name), path), chain), InheritedDict)

        def load_module(name: str, level: int) -> dict[str, Any]:
            file = name.replace(".", "/") + ".py"
            if level:  # A relative import.
                return load_base("../" * (level - 1) + file)
            return load_base(file.replace("/", "::../../", 1))  # `PACKAGE::` starts in PACKAGE/.mim/configs.

        placeholders = {
            "fileDirname": path.absolute().parent.as_posix(),
            "fileBasename": path.name,
            "fileBasenameNoExtension": path.stem,
            "fileExtname": path.suffix,
        }
        evaluator = ExpressionEvaluator(self.operations, placeholders)
        interpreter = StatementInterpreter(str(path), evaluator, load_module)
        statements = _parse(text, path, evaluator)

        # mmengine reads `_base_` before anything else, wherever it is in the file.
        interpreter.run([node for node in statements if _declares_bases(node)])
        bases = evaluator.names.get("_base_") or []
        inherited = InheritedDict()
        for name in bases if isinstance(bases, list | tuple) else [bases]:
            variables = {key: value for key, value in load_base(name).items() if not isinstance(value, OpaqueName)}
            if duplicates := sorted(variables.keys() & inherited.keys()):
                cause = f"two of its bases both set {', '.join(duplicates)}"
                raise InputError(cause, "Keep one of them in _base_.", path)
            inherited |= variables

        evaluator.names["_base_"] = inherited
        evaluator.names["__file__"] = str(path.absolute())
        interpreter.run([node for node in statements if not _declares_bases(node)])
        self.skipped += interpreter.skipped
        public = [key for key in evaluator.names if key != "_base_" and not str(key).startswith("__")]
        if self.shipped and not path.is_relative_to(self.shipped):
            self.own_names.update(public)
        merged = self.operations.copy(inherited, InheritedDict)
        merged.update(self.operations.copy({key: evaluator.names[key] for key in public}))
        return merged

    def _find_base(self, name: str, config: Path) -> Path:
        if found := find_base(name, config):
            return found
        if self.shipped and (found := find_shipped_base(name, self.shipped)):
            self.borrowed.append(found.relative_to(self.shipped).as_posix())
            return found
        raise MissingBaseError(name, config)


def _read_source(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror or error})", "Give a config file.", path) from error
    is_checkpoint = data.startswith((b"PK\x03\x04", b"\x80\x02"))  # A zip archive or a pickle, from torch.save.
    if len(data) > _MAX_BYTES or is_checkpoint:
        raise InputError(f"is not a config of up to {_MAX_BYTES:,} bytes", "Give the config's .py file.", path)
    # Python source may declare its encoding in a comment such as `# coding: gbk`.
    with suppress(SyntaxError, UnicodeError, LookupError):
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        if encoding != "utf-8":
            return data.decode(encoding)
    return read_text(path)


def _parse(text: str, path: Path, evaluator: ExpressionEvaluator) -> list[ast.stmt]:
    """Return the statements of a Python config. For JSON or YAML, store the values in `evaluator` and return none."""
    try:
        if path.suffix.lower() in (".json", ".yaml", ".yml"):
            evaluator.names.update(json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text))
            return []
        with warnings.catch_warnings(action="ignore"):  # Windows paths are full of invalid escapes.
            return ast.parse(text).body
    except SyntaxError as error:
        raise InputError(f"line {error.lineno or 1}: {error.msg}", "Correct that line.", path) from None
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"is not a config: {error}", "Correct it.", path) from None


def _declares_bases(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "_base_"


def _to_plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_plain(item) for key, item in value.items() if key != "_delete_"}
    if isinstance(value, list | tuple):
        return type(value)(map(_to_plain, value))
    return str(value) if isinstance(value, OpaqueName) else value
