"""The values of a config, and the operations allowed on them. All operations count towards one step limit."""

import ast
import math
import operator
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

_MAX_STEPS = 1_000_000
"""A step is an expression evaluated or an item visited. A Mask2Former config with its bases takes about 8,000."""
_MAX_DEPTH = 60
_MAX_INT_BITS = 1024
_CHARACTERS_PER_STEP = 16


class NeedsExecutionError(Exception):
    """Raised for valid Python whose value could only be found by executing the config."""


@dataclass(frozen=True)
class UnknownValue:
    """Marks a variable whose value needs the config to be executed. That is an error only if the variable is used."""

    cause: str
    line: int
    path: str


class OpaqueName(str):
    """The name of an import, function or class. As a string it is the last part, so `type=FCN` means `type='FCN'`."""

    dotted: str

    def __new__(cls, dotted: str) -> "OpaqueName":
        name = super().__new__(cls, dotted.rpartition(".")[2])
        name.dotted = dotted
        return name


class InheritedDict(dict[Any, Any]):
    """A mapping from a base config. As in mmengine, `update` merges recursively unless a value has `_delete_`."""

    def update(self, *others: Any, **named: Any) -> None:  # type: ignore[override]
        for key, value in dict(*others, **named).items():
            is_merged = isinstance(value, dict) and not value.get("_delete_")
            if is_merged and isinstance(self.get(key), UnknownValue):
                continue  # What is merged into an unknown value is unknown too.
            if is_merged and isinstance(self.get(key), dict):
                self[key] = InheritedDict(self[key])
                self[key].update(value)
            else:
                self[key] = value


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (dict, list, tuple, set, int, float, str, bool, len, abs, min, max, sorted, any, all)},
    **{f.__name__: f for f in (range, zip, enumerate, reversed)},
    **{f"math.{f.__name__}": f for f in (math.ceil, math.floor, math.sqrt, math.log)},
    **{f"os.path.{f.__name__}": f for f in (posixpath.join, posixpath.dirname, posixpath.basename)},
    "os.path.expanduser": str,
    # `digits` is limited because rounding an integer computes 10 ** -digits.
    "round": lambda number, digits=None: round(number, None if digits is None else max(digits, -99)),
}
BUILTINS = {*(name for name in _FUNCTIONS if "." not in name), "sum", "print", "open"}
_METHODS = {
    dict: {"update", "get", "pop", "copy", "items", "keys", "values", "setdefault"},
    list: {"append", "extend", "insert", "pop", "remove", "copy", "index"},
    tuple: {"index"},
    str: {"format", "join", "split", "replace", "lower", "upper", "strip", "rstrip", "startswith", "endswith"},
}


class BoundedOperations:
    """Operations that count their cost first, and raise ValueError instead of using much time or memory."""

    def __init__(self) -> None:
        self._steps_left = _MAX_STEPS

    def spend(self, steps: int) -> None:
        self._steps_left -= max(steps, 0)
        if self._steps_left < 0:
            raise ValueError(f"it takes more than {_MAX_STEPS:,} steps to evaluate")

    def copy(self, value: Any, mapping: type[dict[Any, Any]] = dict, depth: int = 0) -> Any:
        """Return a deep copy in which every dictionary has the type `mapping`."""
        self.spend(1 + len(value) // _CHARACTERS_PER_STEP if isinstance(value, str | bytes) else 1)
        if depth > _MAX_DEPTH:
            raise ValueError(f"a value contains itself, or is nested more than {_MAX_DEPTH} deep")
        if isinstance(value, dict):
            return mapping((key, self.copy(item, mapping, depth + 1)) for key, item in value.items())
        if isinstance(value, list | tuple | set):
            return type(value)(self.copy(item, mapping, depth + 1) for item in value)
        return value

    def to_list(self, values: Any) -> list[Any]:
        if isinstance(values, OpaqueName):
            raise NeedsExecutionError(f"'{values.dotted}' is imported, so its contents are not known")
        self.spend(len(values))
        return list(values)

    def apply_operator(self, op: ast.AST, *operands: Any) -> Any:
        if type(op) not in _OPERATORS:
            raise NeedsExecutionError(f"the operator {type(op).__name__} is not supported")
        self._check_arguments(operands)
        left, right = operands[0], operands[-1]
        if isinstance(op, ast.Mult):
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, list | tuple | str | bytes) and isinstance(count, int):
                    self.spend(len(sequence) * count)
        elif isinstance(op, ast.Mod) and isinstance(left, str | bytes):
            # A field width of four or more digits, or of `*`, could produce a huge string.
            self._check_template(str(left), right, forbidden=r"%[^a-zA-Z%]*(\d{4}|\*)")
        elif isinstance(op, ast.Pow) and isinstance(right, int) and right > _MAX_INT_BITS:
            raise ValueError("a number is too large")
        result = _OPERATORS[type(op)](*operands)
        if isinstance(result, int) and result.bit_length() > _MAX_INT_BITS:
            raise ValueError("a number is too large")
        return result

    def format(self, value: Any, spec: str) -> str:
        self._check_template(spec, value, forbidden=r"\d{4}")
        return format(value, spec)

    def call_function(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name == "copy.deepcopy":
            return self.copy(args[0], type(args[0]) if isinstance(args[0], dict) else dict)
        if name == "sum":
            total = args[1] if len(args) > 1 else 0
            for item in self.to_list(args[0]):
                total = self.apply_operator(ast.Add(), total, item)
            return total
        if name not in _FUNCTIONS:
            raise NeedsExecutionError(f"{name}() would have to be run")
        self._check_arguments(args, count_size=name != "len")
        result = _FUNCTIONS[name](*args, **kwargs)
        if isinstance(result, range):
            return self.to_list(result)
        return list(result) if name in ("zip", "enumerate", "reversed") else result

    def call_method(self, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name == "merge" and isinstance(owner, InheritedDict):
            name = "update"
        if not any(isinstance(owner, kind) and name in names for kind, names in _METHODS.items()):
            raise NeedsExecutionError(f"the method {name}() of a {type(owner).__name__} is not supported")
        self._check_arguments([*args, kwargs])
        self.spend(len(owner))
        if isinstance(owner, str):
            # Reject attribute access, indexing, widths of four or more digits, and nested fields.
            forbidden = r"\{[^{}:]*[.\[]|\{[^{}]*:[^{}]*(\d{4}|\{)" if name == "format" else None
            self._check_template(owner, [args, kwargs], forbidden)
        elif name in ("index", "remove"):
            self._spend_on_size(owner)
        result = getattr(owner, name)(*args, **kwargs)
        return list(result) if name in ("items", "keys", "values") else result

    def _spend_on_size(self, value: Any) -> int:
        """Spend and return the steps needed to visit all of `value`. A list that occurs twice counts twice."""
        before = self._steps_left
        self.copy(value)
        return before - self._steps_left

    def _check_template(self, text: str, values: Any, forbidden: str | None) -> None:
        """Spend steps on the longest string that `text` and `values` could form, and reject the pattern `forbidden`."""
        self.spend(len(text) * self._spend_on_size(values) // 4)
        if forbidden and re.search(forbidden, text):
            raise NeedsExecutionError("a format with a very wide field or an attribute is not supported")

    def _check_arguments(self, values: Iterable[Any], count_size: bool = True) -> None:
        for value in values:
            if isinstance(value, OpaqueName):
                raise NeedsExecutionError(f"'{value.dotted}' is imported, so its value is not known")
            if count_size:
                self._spend_on_size(value)
