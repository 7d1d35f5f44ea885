"""Building the module that `FILE.py:FACTORY` names. This executes the user's file."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import reduce
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from anysize.errors import InputError, suggest
from anysize.probing.failure import is_user_file
from anysize.probing.trials import CodeLocation, summarise_exception

_TEMPORARY_PACKAGE = "_anysize_probed"


def split_source(source: str) -> tuple[Path, str]:
    """Split `FILE.py:FACTORY` into the file's absolute path and the factory's name, which may be empty."""
    file, colon, factory = source.rpartition(":")
    if not colon or "/" in factory or "\\" in factory:  # A colon before a path belongs to a Windows drive.
        file, factory = source, ""
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError("is not a file", "Give FILE.py:FACTORY, such as net.py:UNet.", path)
    return path.absolute(), factory.strip().removesuffix("()")


def build_module(path: Path, name: str) -> tuple[nn.Module, dict[str, CodeLocation]]:
    """Return the module that `name` in the file is or builds, and the line that constructed each submodule, by name.

    Those lines are reported when a failure passes through none of the user's code, as in a plain `nn.Sequential`.
    """
    built_at: dict[nn.Module, CodeLocation] = {}

    def record(layer: nn.Module, *_: Any) -> None:
        if layer in built_at:
            return
        for frame, line in traceback.walk_stack(sys._getframe()):
            if is_user_file(frame.f_code.co_filename):
                built_at[layer] = CodeLocation(frame.f_code.co_filename, line, None)
                return

    with register_module_module_registration_hook(record), register_module_parameter_registration_hook(record):
        with _report_user_errors("importing it", path):
            namespace = _import_file(path)
        module = _get_factory(namespace, name, path)
        if not isinstance(module, nn.Module):
            _require_no_arguments(module, name, path)
            with _report_user_errors(f"calling '{name}'", path):
                module = module()
    if not isinstance(module, nn.Module):
        raise InputError(f"'{name}' returns {type(module).__name__}, not a torch.nn.Module", "Return the module.", path)
    return module, {key: built_at[layer] for key, layer in module.named_modules() if layer in built_at}


@contextmanager
def allow_local_imports(path: Path) -> Iterator[None]:
    """Let a file import local modules, as if it were run from its folder or project root, and then unload them."""
    # The parent of the outermost package comes first, since the file's folder may contain a module of the same name.
    first_roots = [*(folder.parent for folder in _find_packages(path)[-1:]), path.parent]
    last_roots = [path.parent.parent, Path.cwd()]
    loaded_before, saved = set(sys.modules), (sys.path[:], sys.argv, sys.dont_write_bytecode)
    sys.path[:] = [*map(str, first_roots), *sys.path, *map(str, last_roots)]
    sys.argv, sys.dont_write_bytecode = [str(path)], True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:], sys.argv, sys.dont_write_bytecode = saved
        for name in sys.modules.keys() - loaded_before:
            top = name.partition(".")[0]
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or top
            is_local = any((root / top).exists() or (root / f"{top}.py").exists() for root in first_roots + last_roots)
            if top == _TEMPORARY_PACKAGE or (is_local and top not in loaded_before and is_user_file(file)):
                del sys.modules[name]


@contextmanager
def redirect_prints_to_stderr() -> Iterator[None]:
    """Send standard output to standard error, also for compiled libraries and subprocesses."""
    sys.stdout.flush()
    with ExitStack() as stack:
        with suppress(OSError):
            original = os.dup(1)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, 1)
            stack.callback(sys.stdout.flush)
            os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield


def _find_packages(path: Path) -> list[Path]:
    """Return the folders of the packages that contain a file, innermost first."""

    def is_package(folder: Path) -> bool:
        return (folder / "__init__.py").is_file() and folder.name.isidentifier()

    return list(takewhile(is_package, path.parents))


def _import_file(path: Path) -> ModuleType:
    packages = _find_packages(path)
    if packages and path.stem.isidentifier() and packages[-1].name not in sys.modules:
        return importlib.import_module(".".join([*(folder.name for folder in reversed(packages)), path.stem]))
    # The file's folder becomes a temporary package, so that `from .blocks import ...` works without an __init__.py.
    sys.modules[_TEMPORARY_PACKAGE] = ModuleType(_TEMPORARY_PACKAGE)
    sys.modules[_TEMPORARY_PACKAGE].__path__ = [str(path.parent)]
    loader = SourceFileLoader(f"{_TEMPORARY_PACKAGE}.{path.stem.replace('.', '_')}", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(sys.modules[loader.name])
    return sys.modules[loader.name]


@contextmanager
def _report_user_errors(action: str, path: Path) -> Iterator[None]:
    """Turn any exception from the user's code into an `InputError` that names the line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        remedy = (
            "Install what it imports." if isinstance(error, ModuleNotFoundError) else "Fix that error, and try again."
        )
        raise InputError(f"{action} failed{where} with {summarise_exception(error)}", remedy, path) from error


def _get_factory(namespace: ModuleType, name: str, path: Path) -> Any:
    try:
        return reduce(getattr, name.split("."), namespace)
    except AttributeError:
        defined = []
        for key, value in vars(namespace).items():
            is_defined_here = callable(value) and getattr(value, "__module__", "") == namespace.__name__
            if is_defined_here or isinstance(value, nn.Module):
                defined.append(key)
        remedy = suggest(name, defined) if defined else "It defines no class, function or module."
        raise InputError(f"has no '{name}'" if name else "needs :FACTORY after it", remedy, path) from None


def _require_no_arguments(factory: Any, name: str, path: Path) -> None:
    try:
        inspect.signature(factory).bind()
    except ValueError:
        return  # Some built-in callables have no signature to check.
    except TypeError as error:
        remedy = "Name a module, or a function that builds one, such as `def build(): return UNet(3, 2)`."
        raise InputError(f"'{name}' cannot be called with no arguments ({error})", remedy, path) from None
