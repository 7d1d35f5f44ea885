"""Typed access to another project's config. It records which keys were read, so that none is silently ignored."""

from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError

from anysize.errors import InputError


@cache
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))


@dataclass(eq=False)
class ConfigSection:
    """One mapping of the config file `path`. A missing section is empty and false; a key set to None is missing."""

    values: dict[Any, Any]
    path: Path
    docs_page: str
    """The page that lists what is supported, for error messages."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the user. All sections of a config share one list."""
    key: str = ""
    """The dotted key of this section, which is empty at the top level."""
    _read_keys: set[str] = field(default_factory=lambda: {"type", "_scope_"}, init=False)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    @property
    def kind(self) -> str:
        """The section's `type`, without a scope such as `mmdet.`."""
        return str(self.values.get("type") or "").rpartition(".")[2]

    def full_key(self, name: str) -> str:
        return f"{self.key}.{name}".strip(".")

    def get(self, name: str, annotation: Any, default: Any = None) -> Any:
        """Return the value of `name`, validated as the type `annotation`, or `default` if it is missing."""
        self._read_keys.add(name)
        if name not in self:
            return default
        try:
            return _get_adapter(annotation).validate_python(self._decode(self.values[name], annotation))
        except ValidationError as error:
            cause = f"{self.full_key(name)} = {self.values[name]!r:.200} cannot be used"
            raise InputError(cause, f"{error.errors()[0]['msg']}.", self.path) from None

    def get_nullable(self, name: str, annotation: Any, default: Any) -> Any:
        """Like `get`, but return None if the config explicitly sets `name` to None."""
        return self.get(name, annotation, None if name in self.values else default)

    def get_required(self, name: str, annotation: Any) -> Any:
        if name not in self:
            raise InputError(f"{self.full_key(name)} is missing", "Add it to the config.", self.path)
        return self.get(name, annotation)

    def get_per_band(self, name: str, annotation: Any, bands: int, default: Any) -> tuple[float, ...]:
        """Return one number of the type `annotation` for each band. A single number applies to all bands."""
        values = self.get(name, list[annotation] | annotation, default)
        values = tuple(values) if isinstance(values, list) else (values,)
        if len(values) not in (1, bands):
            cause = f"{self.full_key(name)} has {len(values)} values, but the backbone expects {bands} bands"
            raise InputError(cause, "Give one mean and one standard deviation for each band.", self.path)
        return values * (bands // len(values))

    def pick(self, *names: str, **renamed: str) -> dict[str, Any]:
        """Return the named options that are set, without validation. `new="old"` renames `old` to `new`."""
        sources = renamed | {name: name for name in names}
        self.skip(*sources.values())
        return {option: self.values[name] for option, name in sources.items() if name in self}

    def skip(self, *names: str) -> None:
        """Mark options that have no effect here as read."""
        self._read_keys.update(names)

    def section(self, name: str) -> Self:
        return self.make_child(name, self.get(name, dict, {}))

    def sections(self, name: str) -> list[Self]:
        """Return the list of mappings under `name`. A single mapping counts as a list of one."""
        if isinstance(self.values.get(name), dict):
            return [self.section(name)] if self.values[name] else []
        return [self.make_child(f"{name}[{index}]", item) for index, item in enumerate(self.get(name, list[dict], []))]

    def make_child(self, name: str, values: dict[Any, Any]) -> Self:
        return replace(self, values=values, key=self.full_key(name))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_ignored(self, what: str) -> None:
        self.note(f"Training does not use {what}.")

    def unsupported_error(self, what: str, remedy: str = "") -> InputError:
        cause = f"{what} is not supported, and it changes the predictions"
        return InputError(cause, remedy or f"See {self.docs_page} for what is supported.", self.path)

    def require(self, **supported: Any) -> None:
        """Raise an InputError if any of these options differs from its supported value."""
        if differences := self._find_differences(supported):
            raise self.unsupported_error(differences[0])

    def note_unless(self, **supported: Any) -> None:
        """Add a note for each of these training options that differs from its supported value."""
        for difference in self._find_differences(supported):
            self.note_ignored(difference)

    def unread_keys(self) -> list[Any]:
        return [name for name in self.values if name not in self._read_keys and name in self]

    def reject_unread(self, *irrelevant: str) -> None:
        """Raise an InputError if an option is set that was never read and is not one of `irrelevant`."""
        for name in self.unread_keys():
            if name not in irrelevant:
                raise self.unsupported_error(self._describe(name))

    def note_unread(self, *irrelevant: str) -> None:
        """Add a note for each training option that was never read and is not one of `irrelevant`."""
        for name in self.unread_keys():
            if name not in irrelevant:
                self.note_ignored(self._describe(name))

    def _decode(self, value: Any, annotation: Any) -> Any:
        """Prepare a value for validation. A subclass overrides this if its format encodes values as text."""
        return value

    def _describe(self, name: str) -> str:
        return f"{self.full_key(name)} = {self.values[name]!r:.120}"

    def _find_differences(self, supported: dict[str, Any]) -> list[str]:
        return [
            self._describe(name)
            for name, value in self.pick(*supported).items()
            if (tuple(value) if isinstance(value, list) else value) != supported[name]
        ]
