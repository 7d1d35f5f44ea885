"""Building a module from `FILE.py:FACTORY`. This runs the file, as the user asks by naming it."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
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
from anysize.models.own.failure import is_users
from anysize.models.own.trials import Place

_PACKAGE = "_anysize_probed"


def split_source(source: str) -> tuple[Path, str]:
    """The file, and the factory's name, which may be empty."""
    file, colon, factory = source.rpartition(":")
    if not colon or "/" in factory or "\\" in factory:  # the colon of a Windows drive
        file, factory = source, ""
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError("is not a file", "Give FILE.py:FACTORY, such as net.py:UNet.", path)
    return path.absolute(), factory.strip().removesuffix("()")


def _packages(path: Path) -> list[Path]:
    """The packages that a file lies in, innermost first."""
    return list(
        takewhile(lambda folder: (folder / "__init__.py").is_file() and folder.name.isidentifier(), path.parents)
    )


@contextmanager
def importable(path: Path) -> Iterator[None]:
    """Let a file import its neighbours, as if it were run from its folder or from its project's. Then forget them."""
    # A package comes before its folder, which may hold a file of the same name.
    first = [*(folder.parent for folder in _packages(path)[-1:]), path.parent]
    roots = [*first, path.parent.parent, Path.cwd()]
    known, saved = set(sys.modules), (sys.path[:], sys.argv, sys.dont_write_bytecode)
    sys.path[:] = [*map(str, first), *sys.path, *map(str, roots[-2:])]
    sys.argv, sys.dont_write_bytecode = [str(path)], True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:], sys.argv, sys.dont_write_bytecode = saved
        for name in sys.modules.keys() - known:
            top, attributes = name.partition(".")[0], getattr(sys.modules[name], "__dict__", {})
            beside = any((root / own).exists() for root in roots for own in (top, f"{top}.py"))
            if top == _PACKAGE or (beside and top not in known and is_users(attributes.get("__file__") or top)):
                del sys.modules[name]


def _import(path: Path) -> ModuleType:
    if (packages := _packages(path)) and path.stem.isidentifier() and packages[-1].name not in sys.modules:
        return importlib.import_module(".".join([*(folder.name for folder in reversed(packages)), path.stem]))
    # In a package of its folder, so that `from .blocks import ...` works there too.
    sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    sys.modules[_PACKAGE].__path__ = [str(path.parent)]
    loader = SourceFileLoader(f"{_PACKAGE}.{path.stem.replace('.', '_')}", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(sys.modules[loader.name])
    return sys.modules[loader.name]


@contextmanager
def _blamed(doing: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
        where = f" at {lines[-1].filename}:{lines[-1].lineno}" if lines else ""
        cause = f"{doing} failed{where} with {type(error).__name__}: {' '.join(str(error).split())[:400]}"
        remedy = "Install what it imports." if isinstance(error, ModuleNotFoundError) else "Correct that first."
        raise InputError(cause, remedy, path) from error


def _factory(file: ModuleType, name: str, path: Path) -> Any:
    try:
        return reduce(getattr, name.split("."), file)
    except AttributeError:
        own = [
            key
            for key, value in vars(file).items()
            if isinstance(value, nn.Module) or (callable(value) and getattr(value, "__module__", "") == file.__name__)
        ]
        remedy = suggest(name, own) if own else "It defines no class, function or module."
        raise InputError(f"has no '{name}'" if name else "needs :FACTORY after it", remedy, path) from None


def _require_no_arguments(factory: Any, name: str, path: Path) -> None:
    try:
        inspect.signature(factory).bind()
    except ValueError:
        return  # it has no signature to read
    except TypeError as error:
        remedy = "Name a module, or a function that builds one, such as `def build(): return UNet(3, 2)`."
        raise InputError(f"'{name}' cannot be called with no arguments ({error})", remedy, path) from None


def build(path: Path, name: str) -> tuple[nn.Module, dict[str, Place]]:
    """The module, and the line that made each of its layers, by name: a `Sequential` runs no line of the user's."""
    made: dict[nn.Module, Place] = {}

    def note(part: nn.Module, *_: Any) -> None:
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        if part not in made and (found := next((own for own in frames if is_users(own[0])), None)):
            made[part] = Place(*found, None)

    with register_module_module_registration_hook(note), register_module_parameter_registration_hook(note):
        with _blamed("importing it", path):
            file = _import(path)
        module = _factory(file, name, path)
        if not isinstance(module, nn.Module):
            _require_no_arguments(module, name, path)
            with _blamed(f"calling '{name}'", path):
                module = module()
    if not isinstance(module, nn.Module):
        raise InputError(f"'{name}' gives {type(module).__name__}, not a torch.nn.Module", "Return the module.", path)
    return module, {key: made[part] for key, part in module.named_modules() if part in made}
