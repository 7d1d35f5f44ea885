"""An object's mask as its file describes it. Pixels are made only when they are asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from anysize.data.annotated.pieces import spans_by_value
from anysize.data.annotated.spans import Spans, difference, fill, union
from anysize.data.masks.planes import key_of, open_plane
from anysize.geometry import Size, Window

MAX_COORDINATE = 1e9
_ELLIPSE_CORNERS = 96
_NO_SPANS = Spans(*np.empty((3, 0), np.int64))


def coordinates(values: Any, columns: int = 2) -> np.ndarray:
    """(N, columns) float64 from flat or nested numbers. Raises ValueError for anything else."""
    array = np.array(values, np.float64)
    if array.ndim > 1 and array.shape[-1] != columns:
        raise ValueError(f"points have {array.shape[-1]} numbers each")
    if not (np.abs(array) <= MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number, or is too large")
    return array.reshape(-1, columns)


@dataclass(frozen=True, slots=True, eq=False)
class Outline:
    parts: list[list[np.ndarray]]
    """Each part is a ring and its holes: (N, 2) corners (x, y), with pixel centres at +0.5."""
    exact: bool = False
    """Whether pixels are chosen by their centres, as on maps, rather than by COCO's rule."""

    @classmethod
    def of(cls, rings: Sequence[np.ndarray]) -> "Outline":
        """A part for each ring."""
        return cls([[ring] for ring in rings])

    @classmethod
    def rectangle(cls, left: float, top: float, right: float, bottom: float) -> "Outline":
        return cls.of([coordinates([left, top, right, top, right, bottom, left, bottom])])

    @classmethod
    def ellipse(cls, centre: Sequence[float], radii: Sequence[float], radians: float = 0) -> "Outline":
        turns = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
        (x, y), (across, down) = coordinates([centre, radii])
        ring = (across * np.cos(turns) + 1j * down * np.sin(turns)) * np.exp(1j * float(radians))
        return cls.of([coordinates(np.column_stack([ring.real + x, ring.imag + y]))])

    def scaled(self, factors: np.ndarray) -> "Outline":
        return replace(self, parts=[[ring * factors for ring in part] for part in self.parts])

    def spans(self, size: Size) -> Spans:
        filled = [fill(part, size, exact=self.exact) for part in self.parts if part and len(part[0]) >= 3]
        return union(filled) if filled else _NO_SPANS


@dataclass(frozen=True, slots=True, eq=False)
class Runs:
    """COCO's run lengths over a whole image of `size`."""

    counts: np.ndarray
    size: Size

    @classmethod
    def of(cls, spans: Spans, size: Size) -> "Runs":
        edges = np.sort(np.concatenate([spans.columns * size[0] + rows for rows in (spans.tops, spans.bottoms)]))
        counts = np.diff(edges, prepend=0)
        return cls(counts.astype(np.min_scalar_type(counts.max(initial=0))), size)

    def spans(self, size: Size) -> Spans:
        spans = Spans.of_runs(self.counts, self.size[0])
        return spans if size == self.size else spans.stretched(self.size, size)


@dataclass(frozen=True, slots=True, eq=False)
class Pixels:
    """A mask that came as pixels."""

    held: Spans

    def spans(self, size: Size) -> Spans:
        return self.held.clip(Window.of(size))


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """Shapes that make one object."""

    members: list["Shape"]
    holes: list["Shape"] = field(default_factory=list)

    def spans(self, size: Size) -> Spans:
        whole = union([member.spans(size) for member in self.members])
        return difference(whole, union([hole.spans(size) for hole in self.holes])) if self.holes else whole


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """The pixels of one id in a picture of ids, which colours spell as red + 256 * green + 65536 * blue."""

    path: Path
    id: int
    changed: int
    """When the file last changed, so that nothing is recalled of an older one."""

    def spans(self, size: Size) -> Spans:
        by_key, own_size = _segments(self.path, self.changed)
        colour = key_of((self.id & 255, self.id >> 8 & 255, self.id >> 16 & 255))
        spans = by_key.get(colour) or by_key.get(self.id) or _NO_SPANS
        return spans if size == own_size else spans.stretched(own_size, size)


@lru_cache(maxsize=64)
def _segments(path: Path, changed: int) -> tuple[dict[int, Spans], Size]:
    keys = open_plane(path, by_colour=False).keys
    return spans_by_value(keys, 0), keys.size


Shape = Outline | Runs | Pixels | Group | Segment
