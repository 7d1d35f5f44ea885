"""What the results of all tasks share: a picture in notebooks, and errors that point to the right attribute."""

from abc import ABC, abstractmethod
from io import BytesIO
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image

from anysize.tasks.object_table import ObjectTable

if TYPE_CHECKING:
    from pandas import DataFrame

PICTURE_SIDE = 1024
"""The longest side of a result's picture in a notebook."""

_ATTRIBUTES = {
    "a semantic": ("labels", "indices", "probabilities", "table"),
    "an instance": ("ids", "masks", "boxes", "classes", "names", "areas", "centres", "objects", "candidates", "table"),
    "a keypoint": ("points", "names", "heatmaps", "annotations", "object_ids"),
}
_EQUIVALENTS = (
    ("labels", "ids", "points"),
    ("indices", "ids", "points"),
    ("masks", "labels", "points"),
    ("probabilities", "heatmaps", "scores"),
    ("centres", "points", "table"),
    ("classes", "names", "table"),
    ("boxes", "areas", "objects", "annotations", "table", "points"),
)
"""For an attribute that a result lacks, the first of its group that the result has is suggested."""


class Result:
    """The base of what `Model.predict` returns."""

    _kind: ClassVar[str]
    """A key of `_ATTRIBUTES`."""

    def _draw(self, longest: int) -> np.ndarray:
        """Return the overlay as (h, w, 3) uint8 RGB, with no side above `longest`."""
        return self.overlay(longest)  # type: ignore[attr-defined]

    def _repr_png_(self) -> bytes:
        file = BytesIO()
        Image.fromarray(self._draw(PICTURE_SIDE)).save(file, "PNG")
        return file.getvalue()

    def _explain_missing(self, name: str) -> str | None:
        """Return what to use in place of another task's attribute, or None if `name` is not one."""
        owners = [kind for kind, names in _ATTRIBUTES.items() if name in names]
        if not owners or self._kind in owners:
            return None
        available = (*_ATTRIBUTES[self._kind], "scores")
        similar = (other for group in _EQUIVALENTS if name in group for other in group if other in available)
        other = next(similar, available[0])
        call = "()" if other in ("table", "annotations") else ""
        return f"'{name}' belongs to {owners[0]} model's result, and this is {self._kind} model's. Use .{other}{call}."

    if not TYPE_CHECKING:  # Type checkers would otherwise accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and (message := self._explain_missing(name)):
                raise AttributeError(message)
            return object.__getattribute__(self, name)


class MeasuredResult(Result, ABC):
    """A result whose objects or regions have an area."""

    @abstractmethod
    def _measure(self) -> ObjectTable: ...

    def table(self) -> "DataFrame":
        """Return the measurements that `objects.csv` has, as a pandas DataFrame with a row for each object."""
        return self._measure().to_frame()

    def summary(self) -> dict[str, Any]:
        """Return the counts and area shares that `summary.csv` has."""
        return self._measure().summarise()
