"""Evaluating a Python config from its syntax tree. Nothing in a config is ever executed."""

import ast
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from anysize.errors import InputError
from anysize.interop.mmseg.values import (
    BUILTINS,
    BoundedOperations,
    InheritedDict,
    NeedsExecutionError,
    OpaqueName,
    UnknownValue,
)

FLAT_CONFIG_REMEDY = (
    "Replace the expression with its value, or give the flat config that mmsegmentation saves in its work_dir."
)
_ENVIRONMENT_VARIABLE = re.compile(r"\$(\w+)\s*:\s*(.*)")
_PLACEHOLDER = re.compile(r"\{\{([^{}]*)\}\}")
_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("r"): repr, ord("s"): str}
_UNPACK = object()
"""The stand-in key of a `**mapping` entry."""


class ExpressionEvaluator:
    """Evaluates expressions with the variables in `names`. `placeholders` fill mmengine's `{{fileDirname}}` etc."""

    def __init__(self, operations: BoundedOperations, placeholders: dict[str, str]) -> None:
        self.operations = operations
        self.placeholders = placeholders
        self.names: ChainMap[str, Any] = ChainMap()
        self.line = 1

    def evaluate(self, node: ast.expr | None) -> Any:
        if node is None:
            return None
        self.operations.spend(1)
        self.line = node.lineno
        match node:
            case ast.Constant(value=str(text)):
                return _PLACEHOLDER.sub(lambda match: self._fill_placeholder(match[1].strip(), match[0]), text)
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name):
                return self._get_variable(name)
            case ast.Set(elts=[ast.Set(elts=[inner])]):
                return self._evaluate_double_braces(inner)
            case ast.List(elts=items):
                return self._evaluate_items(items)
            case ast.Tuple(elts=items):
                return tuple(self._evaluate_items(items))
            case ast.Set(elts=items):
                return set(self.operations.copy(self._evaluate_items(items)))
            case ast.Dict():
                keys = [_UNPACK if key is None else self._evaluate_key(key) for key in node.keys]
                return self._build_dict(keys, node.values)
            case ast.Attribute(value=owner, attr=name):
                return self._get_attribute(self.evaluate(owner), name)
            case ast.Subscript(value=owner, slice=index):
                return self._get_item(self.evaluate(owner), self._evaluate_key(index))
            case ast.Slice():
                return slice(self.evaluate(node.lower), self.evaluate(node.upper), self.evaluate(node.step))
            case ast.BinOp():
                return self.operations.apply_operator(node.op, self.evaluate(node.left), self.evaluate(node.right))
            case ast.UnaryOp():
                return self.operations.apply_operator(node.op, self.evaluate(node.operand))
            case ast.BoolOp():
                short_circuit_on = isinstance(node.op, ast.Or)  # `or` stops at a true value, `and` at a false one.
                for operand in node.values:
                    result = self.evaluate(operand)
                    if bool(result) == short_circuit_on:
                        break
                return result
            case ast.Compare():
                operands = self._evaluate_items([node.left, *node.comparators])
                return all(map(self.operations.apply_operator, node.ops, operands, operands[1:]))
            case ast.IfExp():
                return self.evaluate(node.body if self.evaluate(node.test) else node.orelse)
            case ast.JoinedStr(values=parts):
                return self.operations.call_method("", "join", [self._evaluate_items(parts)], {})
            case ast.FormattedValue():
                value = self.operations.copy(self.evaluate(node.value))
                if node.conversion in _CONVERSIONS:
                    value = _CONVERSIONS[node.conversion](value)
                return self.operations.format(value, self.evaluate(node.format_spec) or "")
            case ast.ListComp() | ast.GeneratorExp():
                return [self.evaluate(node.elt) for _ in self._iterate(node.generators)]
            case ast.DictComp():
                iterations = self._iterate(node.generators)
                return {self._evaluate_key(node.key): self.evaluate(node.value) for _ in iterations}
            case ast.Call():
                return self._call(node)
        raise NeedsExecutionError(f"Python's {type(node).__name__} is not supported")

    def _evaluate_key(self, node: ast.expr) -> Any:
        """Evaluate a value that will be hashed. Hashing visits all of it, so it is copied to count those steps."""
        return self.operations.copy(self.evaluate(node))

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(id=name):
                self.names[name] = value
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                for inner, item in zip(targets, self.operations.to_list(value), strict=True):
                    self.assign(inner, item)
            case _:
                owner, key = self.resolve_target(target)
                owner[key] = self.operations.to_list(value) if isinstance(key, slice) else value

    def resolve_target(self, target: ast.expr) -> tuple[Any, Any]:
        """Return the container and the key that a name, an attribute or a subscript refers to."""
        if isinstance(target, ast.Name):
            return self.names, target.id
        if not isinstance(target, ast.Attribute | ast.Subscript):
            raise NeedsExecutionError(f"assigning to Python's {type(target).__name__} is not supported")
        owner = self.evaluate(target.value)
        if isinstance(owner, OpaqueName):  # An assignment such as os.environ[...] = ... is discarded.
            return {}, None
        return owner, target.attr if isinstance(target, ast.Attribute) else self._evaluate_key(target.slice)

    def _get_variable(self, name: str) -> Any:
        if name not in self.names:
            if name in ("inf", "nan"):  # mmengine writes these names when it dumps a config.
                return float(name)
            if name in BUILTINS:
                return OpaqueName(name)
            raise NameError(f"'{name}' is not defined (a base's variable is written _base_.{name})")
        return _require_known(self.names[name], name)

    def _get_attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, OpaqueName):
            return OpaqueName(f"{owner.dotted}.{name}")
        if not isinstance(owner, dict):
            raise NeedsExecutionError(f"the attribute {name} of a {type(owner).__name__} is not supported")
        return self._get_item(owner, name)

    def _get_item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, OpaqueName):
            raise NeedsExecutionError(f"'{owner.dotted}' is imported, so its contents are not known")
        if isinstance(key, slice):
            self.operations.spend(len(owner))
        if isinstance(owner, dict) and key not in owner:
            raise LookupError(f"there is no key {key!r} here")
        return _require_known(owner[key], key)

    def _fill_placeholder(self, name: str, default: str) -> str:
        variable = _ENVIRONMENT_VARIABLE.fullmatch(name)
        return os.environ.get(variable[1], variable[2]) if variable else self.placeholders.get(name, default)

    def _evaluate_double_braces(self, inner: ast.expr) -> Any:
        """`{{_base_.x}}` is a copy of that value; `{{'$NAME:3'}}` is an environment variable or its default."""
        value = self.operations.copy(self.evaluate(inner), InheritedDict)
        if isinstance(inner, ast.Constant) and isinstance(value, str):
            value = self._fill_placeholder(value, value)
            with suppress(ValueError, SyntaxError):
                return ast.literal_eval(value)
        return value

    def _evaluate_items(self, nodes: list[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.operations.to_list(self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return items

    def _build_dict(self, keys: list[Any], nodes: list[ast.expr]) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, node in zip(keys, nodes, strict=True):
            value = self.evaluate(node)
            result |= self.operations.call_function("dict", [value], {}) if key is _UNPACK else {key: value}
        return result

    def _iterate(self, loops: list[ast.comprehension]) -> Iterator[None]:
        """Yield once for each iteration of a comprehension, with its variables set."""
        if not loops:
            yield
            return
        items = self.operations.to_list(self.evaluate(loops[0].iter))
        outer, self.names = self.names, self.names.new_child()
        try:
            for item in items:
                self.assign(loops[0].target, item)
                if all(self.evaluate(condition) for condition in loops[0].ifs):
                    yield from self._iterate(loops[1:])
        finally:
            self.names = outer

    def _call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Attribute):
            owner, method = self.evaluate(node.func.value), node.func.attr
        else:
            owner, method = self.evaluate(node.func), ""
        args = self._evaluate_items(node.args)
        keys = [keyword.arg or _UNPACK for keyword in node.keywords]
        kwargs = self._build_dict(keys, [keyword.value for keyword in node.keywords])
        self.line = node.lineno
        if isinstance(owner, OpaqueName):
            return self.operations.call_function(f"{owner.dotted}.{method}".rstrip("."), args, kwargs)
        return self.operations.call_method(owner, method, args, kwargs)


def _require_known(value: Any, name: Any) -> Any:
    if isinstance(value, UnknownValue):
        raise NeedsExecutionError(f"{name} is not known, because at line {value.line} {value.cause}"[:300])
    return value


class StatementInterpreter:
    """Interprets the statements of one file.

    `read_base(module, level)` returns the variables of a module that a `with read_base():` block imports from.
    """

    def __init__(
        self, path: str, evaluator: ExpressionEvaluator, read_base: Callable[[str, int], dict[str, Any]]
    ) -> None:
        self.path = path
        self.evaluator = evaluator
        self.read_base = read_base
        self.skipped: list[str] = []
        """The imports, definitions and calls that were not executed, for a note to the user."""

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.evaluator.line = statement.lineno
            try:
                self.evaluator.operations.spend(1)
                self._run_statement(statement)
            except NeedsExecutionError as error:
                self._defer_error(statement, error)
            except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError) as error:
                raise InputError(f"line {self.evaluator.line}: {error}", "Correct that line.", self.path) from None

    def _defer_error(self, statement: ast.stmt, error: NeedsExecutionError) -> None:
        """Allow a variable that cannot be evaluated, such as a work_dir with the date in it, until it is used."""
        names = self._find_changed_names(statement)
        if not names or "_base_" in names:
            cause = f"line {self.evaluator.line}: {error}, and configs are never run"
            raise InputError(cause, FLAT_CONFIG_REMEDY, self.path) from None
        self.evaluator.names.update(dict.fromkeys(names, UnknownValue(str(error), self.evaluator.line, self.path)))

    def _find_changed_names(self, statement: ast.stmt) -> list[str]:
        """Return all variables that an assignment or a method call may change, or none if that cannot be told."""
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]):
                return [name]
            case ast.Assign(targets=[target]) | ast.AugAssign(target=target):
                pass
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=target))):
                pass
            case _:
                return []
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        variables = self.evaluator.names
        if not isinstance(target, ast.Name) or isinstance(variables.get(target.id), OpaqueName | UnknownValue | None):
            return []
        # A list such as train_pipeline is also part of the dataloader that was made from it.
        changed = self._list_containers(variables[target.id])
        return [target.id, *(name for name, value in variables.items() if changed & self._list_containers(value))]

    def _list_containers(self, value: Any) -> set[int]:
        """Return the identities of the lists and dictionaries in `value`."""
        self.evaluator.operations.spend(1)
        if not isinstance(value, dict | list | tuple):
            return set()
        items = value.values() if isinstance(value, dict) else value
        return set().union(() if isinstance(value, tuple) else [id(value)], *map(self._list_containers, items))

    def _run_statement(self, node: ast.stmt) -> None:
        evaluator = self.evaluator
        match node:
            case ast.Assign():
                value = evaluator.evaluate(node.value)
                for target in node.targets:
                    evaluator.assign(target, value)
            case ast.AnnAssign() if node.value:
                evaluator.assign(node.target, evaluator.evaluate(node.value))
            case ast.AugAssign():
                current, operand = evaluator.evaluate(node.target), evaluator.evaluate(node.value)
                if isinstance(current, list) and isinstance(node.op, ast.Add):
                    current += evaluator.operations.to_list(operand)
                else:
                    evaluator.assign(node.target, evaluator.operations.apply_operator(node.op, current, operand))
            case ast.Expr(value=ast.Call(func=function)) if self._is_external_call(function):
                self.skipped.append(f"{ast.unparse(function)}()")
            case ast.Expr():
                evaluator.evaluate(node.value)
            case ast.If():
                self.run(node.body if evaluator.evaluate(node.test) else node.orelse)
            case ast.For(orelse=[]):
                for item in evaluator.operations.to_list(evaluator.evaluate(node.iter)):
                    evaluator.assign(node.target, item)
                    self.run(node.body)
            case ast.Delete():
                for owner, key in map(evaluator.resolve_target, node.targets):
                    del owner[key]
            case ast.With(items=[ast.withitem(context_expr=ast.Call(func=ast.Name(id="read_base")))]):
                for statement in node.body:
                    self._import_base(statement)
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.FunctionDef() | ast.ClassDef():
                evaluator.names[node.name] = OpaqueName(f"<config>.{node.name}")
                self.skipped.append(f"the definition of {node.name}")
            case ast.Pass() | ast.Assert() | ast.AnnAssign():
                pass
            case _:
                raise NeedsExecutionError(f"Python's {type(node).__name__} statement is not supported")

    def _is_external_call(self, function: ast.expr) -> bool:
        """Return whether this is a built-in or imported function, such as `print` or `sys.path.append`."""
        while isinstance(function, ast.Attribute):
            function = function.value
        owner = self.evaluator.evaluate(function)
        return isinstance(owner, OpaqueName) and not owner.dotted.startswith("<config>")

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                name, dotted = alias.asname or alias.name, f"{node.module}.{alias.name}"
            else:
                name = alias.asname or alias.name.partition(".")[0]
                dotted = alias.name if alias.asname else name
            self.evaluator.names[name] = OpaqueName(dotted)
            self.skipped.append(f"the import of {dotted.partition('.')[0]}")

    def _import_base(self, node: ast.stmt) -> None:
        if not isinstance(node, ast.ImportFrom) or node.module is None:
            raise NeedsExecutionError("read_base() contains something other than `from MODULE import NAMES`")
        variables = self.read_base(node.module, node.level)
        for alias in node.names:
            imported = variables if alias.name == "*" else {alias.asname or alias.name: variables[alias.name]}
            self.evaluator.names.update(imported)
