"""Assembling one Python file from a class of anysize and the definitions that it needs.

The text is copied from the source files, so the script runs the code that `predict` runs. Unused definitions and
methods are left out, and so are the branches that the model's settings rule out.
"""

import ast
import dis
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import Path
from pprint import pformat
from types import CodeType
from typing import Any, NamedTuple

_ROOT = Path(__file__).parents[3]
_PACKAGE = "anysize.interop.onnx.standalone"
_SETTINGS, _REPLACEMENTS = f"{_PACKAGE}.settings", f"{_PACKAGE}.replacements"
_LIBRARIES = sys.stdlib_module_names | {"numpy", "onnxruntime"}
_WIDTH = 120
_parse = cache(ast.parse)


class _Name(NamedTuple):
    module: str
    name: str


class _Import(NamedTuple):
    module: str
    name: str | None
    """None if the module itself is imported."""
    alias: str


class _Module(NamedTuple):
    summary: str
    definitions: dict[str, str]
    """The text of each top-level name, in the order of the file."""
    imports: dict[str, _Import]


@cache
def _read_module(name: str) -> _Module:
    path = _ROOT.joinpath(*name.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    tree, lines = ast.parse(source), source.splitlines(keepends=True)
    module = _Module((ast.get_docstring(tree) or "").partition("\n")[0], {}, {})
    for node, following in pairwise([*tree.body, None]):
        assert node is not None
        if isinstance(node, ast.Import | ast.ImportFrom):
            for entry in node.names:
                alias, parent = entry.asname or entry.name, getattr(node, "module", None)
                module.imports[alias] = _Import(parent or entry.name, parent and entry.name, alias)
            continue
        names, last = [], node
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = (part for part in ast.walk(node) if isinstance(part, ast.Name))
            names = [part.id for part in targets if isinstance(part.ctx, ast.Store)]
            last = following if isinstance(following, ast.Expr) else node  # It is the constant's docstring.
        module.definitions.update(dict.fromkeys(names, "".join(lines[_first_line(node) : last.end_lineno])))
    return module


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1


def _resolve(module: str, name: str) -> _Name | _Import | None:
    """Return where a global name of a module is defined, or None for a built-in."""
    if name in _read_module(module).definitions:
        return _Name(module, name)
    found = _read_module(module).imports.get(name)
    if found is None or found.module.partition(".")[0] in _LIBRARIES:
        return found
    if not found.module.startswith("anysize.") or found.name is None:
        raise ImportError(f"the script would need {found.module}, for {module}")
    return _resolve(found.module, found.name)


def _list_globals(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif instruction.opname == "IMPORT_NAME":
            raise ImportError(f"the script would need {instruction.argval}, for {code.co_name}")
        elif isinstance(instruction.argval, CodeType):
            yield from _list_globals(instruction.argval)


class _Uses(NamedTuple):
    names: set[str]
    attributes: set[str]


@cache
def _list_uses(text: str) -> _Uses:
    attributes = {node.attr for node in ast.walk(_parse(text)) if isinstance(node, ast.Attribute)}
    return _Uses(set(_list_globals(compile(text, "<script>", "exec"))), attributes)


def _choose_branches(text: str, settings: Mapping[str, Any]) -> str:
    """Replace each `if SETTING:` by the branch that applies."""
    for node in ast.walk(_parse(text)):
        if isinstance(node, ast.If) and isinstance(node.test, ast.Name) and node.test.id in settings:
            lines, middle = text.splitlines(keepends=True), node.body[-1].end_lineno or 0
            kept = lines[node.lineno : middle] if settings[node.test.id] else lines[middle + 1 : node.end_lineno]
            lines[node.lineno - 1 : node.end_lineno] = [line.removeprefix("    ") for line in kept]
            return _choose_branches("".join(lines), settings)
    return text


def _drop_unused_methods(text: str, attributes: set[str]) -> str:
    lines, node = text.splitlines(keepends=True), _parse(text).body[0]
    for method in reversed(node.body if isinstance(node, ast.ClassDef) else []):
        if isinstance(method, ast.FunctionDef) and method.name not in attributes and not method.name.endswith("__"):
            first = _first_line(method)
            del lines[first if lines[first - 1].strip() else first - 1 : method.end_lineno]
    return "".join(lines)


def _format_setting(name: str, value: Any) -> str:
    """Write a value as a literal, with the setting's docstring. No text in it can become code."""
    literal = pformat(value, width=_WIDTH - len(name) - 3, compact=True, sort_dicts=False)
    if ast.literal_eval(literal) != value:
        raise ValueError(f"{name} is not plain data")
    docstring = _read_module(_SETTINGS).definitions[name].partition("\n")[2]
    return f"{name} = {textwrap.indent(literal, ' ' * (len(name) + 3)).lstrip()}\n{docstring}"


class _Definition(NamedTuple):
    text: str
    needs: dict[str, _Name | _Import]


def _collect(root: _Name, settings: Mapping[str, Any], attributes: set[str]) -> dict[_Name, _Definition]:
    """Return `root` and all that it needs, given that only methods with the names in `attributes` are used."""
    found: dict[_Name, _Definition] = {}
    pending = [root]
    while pending:
        if (key := pending.pop()) in found:
            continue
        if key.module == _SETTINGS:
            found[key] = _Definition(_format_setting(key.name, settings[key.name]), {})
            continue
        source = _REPLACEMENTS if key.name in _read_module(_REPLACEMENTS).definitions else key.module
        text = _read_module(source).definitions[key.name]
        text = _drop_unused_methods(text, attributes)
        if _PACKAGE in source:
            text = _choose_branches(text, settings)
        needs = {}
        for name in _list_uses(text).names:
            # A replacement uses the other replacements from the places of the definitions that they replace.
            is_replaced = source == _REPLACEMENTS and name in _read_module(source).definitions
            if needed := _resolve(key.module if is_replaced else source, name):
                needs[name] = needed
        found[key] = _Definition(text, needs)
        pending += [needed for needed in needs.values() if isinstance(needed, _Name)]
    return found


def _format_imports(imports: Iterable[_Import]) -> str:
    lines: dict[tuple[bool, bool, str], list[str]] = {}
    for module, name, alias in sorted(set(imports), key=lambda entry: entry.alias):
        text = alias if alias == (name or module) else f"{name or module} as {alias}"
        lines.setdefault(
            (module.partition(".")[0] not in sys.stdlib_module_names, name is not None, module), []
        ).append(text)
    blocks = ["", ""]
    for (is_installed, has_names, module), names in sorted(lines.items()):
        blocks[is_installed] += f"{f'from {module} ' if has_names else ''}import {', '.join(names)}\n"
    return "\n".join(blocks)


def link(module: str, name: str, methods: Iterable[str], settings: Mapping[str, Any]) -> str:
    """Return the source of a class with its public `methods`. It imports only NumPy and ONNX Runtime."""
    attributes, count = set(methods), -1
    while count < len(attributes):
        count, found = len(attributes), _collect(_Name(module, name), settings, attributes)
        attributes.update(*(_list_uses(definition.text).attributes for definition in found.values()))

    # Where modules use one name for different things, each gets its module's name as a prefix.
    names = [key.name for key in found]
    renamed = {
        key: re.sub("^_?", rf"\g<0>{key.module.rpartition('.')[2].upper()}_", key.name)
        for key in found
        if names.count(key.name) > 1 and key.module != _SETTINGS
    }
    order: TopologicalSorter[str] = TopologicalSorter()
    imports: list[_Import] = []
    texts: dict[_Name, str] = {}
    for key, (text, needs) in sorted(found.items()):
        imports += [needed for needed in needs.values() if isinstance(needed, _Import)]
        modules = {needed.module for needed in needs.values() if isinstance(needed, _Name)} | {_SETTINGS}
        order.add(key.module, *sorted(modules - {key.module}))
        for needed in (other for other in renamed if other == key or other in needs.values()):
            text = re.sub(rf"(?<![\w.]){needed.name}\b", renamed[needed], text)
        texts[key] = text

    script = _format_imports(imports)
    for section in order.static_order():
        summary, definitions, _ = _read_module(section)
        script += f"\n\n# ---- {summary if _PACKAGE in section else f'From {section}.'}\n"
        is_after_block = False
        for text in dict.fromkeys(texts[key] for name in definitions if (key := _Name(section, name)) in texts):
            is_block = text.startswith(("def ", "class ", "@"))
            script += ("\n\n" if is_block or is_after_block else "") + text
            is_after_block = is_block
    return script
