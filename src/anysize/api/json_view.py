"""The base class of results that the command line can print with `--json`."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any


class JsonView(Mapping[str, Any]):
    """A read-only mapping of the entries of `as_json()`, which can also be read as attributes."""

    @abstractmethod
    def as_json(self) -> dict[str, Any]: ...

    def __getitem__(self, key: str) -> Any:
        return self.as_json()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.as_json())

    def __len__(self) -> int:
        return len(self.as_json())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self.as_json():
            raise AttributeError(name)
        return self[name]
