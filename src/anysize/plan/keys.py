"""Nested settings as dotted keys: parsing `--set`, merging, and errors that name the key."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from anysize.errors import InputError, suggest

Section = TypeVar("Section", bound=BaseModel)

Overrides = Mapping[str, Any] | Iterable[str] | None
"""Dotted keys with their values, or `KEY=VALUE` strings as `--set` takes them."""

BUDGETS = ("minutes", "steps", "epochs")


def nest_keys(overrides: Overrides) -> dict[str, Any]:
    """Return overrides as nested dictionaries, as in plan.yaml."""
    if isinstance(overrides, str):
        overrides = [overrides]
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_assignment, overrides or ())
    result: dict[str, Any] = {}
    for key, value in pairs:
        for name in reversed(key.split(".")):
            value = {name: value}
        result = merge_settings(result, value, one_budget=False)
    return result


def _parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"--set {text} has no value", "Write --set KEY=VALUE, such as --set data.ignore=255.")
    if value.lower() == "none":
        return key, None
    if value.isdecimal():
        return key, int(value)  # YAML would read 011 as octal
    if re.fullmatch(r"\d+(:\d+)+", value):
        return key, value  # YAML would read 1:2 in base 60
    try:
        return key, yaml.safe_load(value)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InputError(f"--set {text} cannot be read", "Write a number, a word or a list such as [0, 255].") from None


def merge_settings(base: Mapping[str, Any], update: Mapping[str, Any], *, one_budget: bool = True) -> dict[str, Any]:
    """Return `base` with the values of `update`, section by section.

    A model part of another `kind` replaces the old part entirely. With `one_budget`, a new budget removes the old one.
    """
    result = dict(base)
    if one_budget and any(update.get(name) is not None for name in BUDGETS):
        result = {key: value for key, value in result.items() if key not in BUDGETS}
    for key, value in update.items():
        old = result.get(key)
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            same_kind = "kind" not in old or value.get("kind", old["kind"]) == old["kind"]
            result[key] = merge_settings(old, value, one_budget=one_budget) if same_kind else value
        else:
            result[key] = value
    return result


def flatten_keys(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one dictionary of dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten_keys(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def get_section_type(annotation: Any) -> type[BaseModel] | None:
    if get_origin(annotation) in (dict, tuple):
        return None
    options = (annotation, *get_args(annotation))
    return next((option for option in options if isinstance(option, type) and issubclass(option, BaseModel)), None)


def _list_keys(model: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        section = get_section_type(field.annotation)
        keys += [prefix + name, *(_list_keys(section, f"{prefix}{name}.") if section else ())]
    return keys


def check_keys(model: type[BaseModel], settings: Mapping[str, Any], path: Path | None = None) -> None:
    """Refuse a key that `model` does not have, and suggest the most similar one that it has."""

    def walk(section: type[BaseModel], values: Mapping[str, Any], prefix: str) -> None:
        for name, value in values.items():
            if name not in section.model_fields:
                elsewhere = [key for key in _list_keys(model) if key.endswith(f".{name}")]
                siblings = [prefix + known for known in section.model_fields]
                remedy = f"Did you mean '{elsewhere[0]}'?" if elsewhere else suggest(f"{prefix}{name}", siblings)
                raise InputError(f"'{prefix}{name}' is not a setting", remedy, path)
            field = section.model_fields[name]
            if not (inner := get_section_type(field.annotation)):
                continue
            if isinstance(value, Mapping):
                walk(inner, value, f"{prefix}{name}.")
            elif not isinstance(value, inner) and (value is not None or field.default is not None):
                remedy = f"Set one of its keys: {', '.join(f'{prefix}{name}.{key}' for key in inner.model_fields)}."
                raise InputError(f"'{prefix}{name}' is a section, and cannot be {value!r}", remedy, path)

    walk(model, settings, "")


def validate_settings(model: type[Section], settings: Any, prefix: str = "", path: Path | None = None) -> Section:
    """Return `settings` as a `model`, or raise an InputError that names the key. `prefix` is the section's key."""
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        names = [part for part in first["loc"] if isinstance(part, str) and part.isidentifier() and part != "int"]
        key = ".".join([prefix, *names]).strip(".") or "the plan"
        problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        shown = "" if isinstance(first["input"], Mapping) else f" = {first['input']!r}"
        cause = f"{key} is missing" if first["type"] == "missing" else f"{key}{shown} cannot be used: {problem}"
        raise InputError(cause, "Correct it; docs/reference/settings.md lists every key.", path) from None
