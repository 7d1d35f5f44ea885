"""What the axes of a stored array mean: which are rows, columns and bands, and which count planes.

T is time, Z is depth, C is bands, Y is rows and X is columns. A file's declaration may also have S (the samples of an
interleaved pixel, which are bands), P (positions, each of which is a series) and Q (an axis that is not declared).
"""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anysize.errors import InputError

Shape = tuple[int, ...]
Index = tuple[int | slice, ...]

_MEANINGS = {"Z": "slices", "T": "time points", "C": "bands"}
_TWO_AXES = ("TZ", "ZC", "TC", "CZ", "CT")


class Plane(NamedTuple):
    """One image of an array. `t` or `z` is None if the array has only one time point or slice."""

    position: int = 0
    t: int | None = None
    z: int | None = None


class UndeclaredAxesError(InputError):
    """A file does not say whether its pages are bands, slices or time points, and nothing else has settled it."""

    def __init__(self, path: Path, shape: Shape, count: int, choices: tuple[str, ...]) -> None:
        self.shape = shape
        self.count = count
        """The number of bands that the file has if it is opened as one image, with `ImageRef(path)`."""
        self.choices = choices
        """The values of `--axes` that fit the file."""
        cause = (
            f"the file holds an array of {_describe_shape(shape)} and does not say whether that is a stack of planes "
            f"or one image with {count} bands"
        )
        *others, last = (f"--axes {axes} for {_describe_reading(axes, shape)}" for axes in choices)
        super().__init__(cause, f"Pass {', '.join(others)}, or {last}.", path)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.shape, self.count, self.choices)


@dataclass(frozen=True)
class Axes:
    """The shape of a stored array, with a letter for each axis."""

    letters: str
    shape: Shape

    def count(self, letters: str) -> int:
        """Return the product of the lengths of the axes that have one of these letters."""
        total = 1
        for axis, letter in enumerate(self.letters):
            if letter in letters:
                total *= self.shape[axis]
        return total

    @property
    def bands(self) -> int:
        return self.count("CSQ")

    @property
    def is_one_picture(self) -> bool:
        """Whether the array is a grey or interleaved colour picture, which can be read in only one way."""
        return self.squeeze().letters in ("YX", "YXS")

    def squeeze(self) -> "Axes":
        """Drop the axes of length 1, except rows and columns."""
        if 1 not in self.shape:
            return self
        kept = self._find_long_axes()
        return Axes("".join(self.letters[axis] for axis in kept), tuple(self.shape[axis] for axis in kept))

    def _find_long_axes(self) -> list[int]:
        return [axis for axis, letter in enumerate(self.letters) if letter in "YX" or self.shape[axis] != 1]

    def list_planes(self) -> list[Plane]:
        times, slices = (range(count) if count > 1 else [None] for count in (self.count("T"), self.count("Z")))
        return [Plane(*numbers) for numbers in product(range(self.count("P")), times, slices)]

    def has_plane(self, t: int | None, z: int | None) -> bool:
        times, slices = self.count("T"), self.count("Z")
        has_time = times == 1 if t is None else times > 1 and 0 <= t < times
        return has_time and (slices == 1 if z is None else slices > 1 and 0 <= z < slices)

    def select(self, plane: Plane) -> Index:
        """Return the index that takes one plane, with all its bands, from the array."""
        index: list[int | slice] = [slice(None)] * len(self.shape)
        for letter, number in (("P", plane.position), ("T", plane.t or 0), ("Z", plane.z or 0)):
            axis = len(self.letters)
            while (axis := self.letters.rfind(letter, 0, axis)) >= 0:
                number, index[axis] = divmod(number, self.shape[axis])
        return tuple(index)

    def arrange(self, plane: np.ndarray) -> np.ndarray:
        """Turn a plane that `select` took, or a window of it, into (h, w, bands)."""
        letters = [letter for letter in self.letters if letter not in "PTZ"]
        plane = np.moveaxis(plane, (letters.index("Y"), letters.index("X")), (0, 1))
        return plane.reshape(*plane.shape[:2], self.bands)

    def resolve(self, override: str | None, path: Path) -> "Axes":
        """Return the axes by which to read the array: the user's if given, and otherwise these with what is certain.

        An undeclared axis stays Q if it could be bands. It is read as bands, but `check_declared` refuses it.
        """
        if override is None and "Q" not in self.letters:
            return self
        squeezed = self.squeeze()
        if override is not None and not self.is_one_picture:
            return self._apply_override(override, path)
        letters = self.letters
        if "Q" in squeezed.letters and self.count("CS") > 1 and squeezed.letters.count("Q") == 1:
            # Colour pages cannot be bands. They are usually the frames of a film.
            free = next((letter for letter in "TZ" if letter not in squeezed.letters), "P")
            letters = letters.replace("Q", free)
        return Axes(letters, self.shape)

    def _apply_override(self, override: str, path: Path) -> "Axes":
        squeezed = self.squeeze()
        # The colours of an interleaved pixel need no letter, so that ZYX fits a stack of RGB images.
        letters = override + "S" if squeezed.letters.endswith("S") and override.endswith("X") else override
        if len(letters) == len(self.shape):
            return Axes(letters, self.shape)
        if len(letters) == len(squeezed.shape):
            by_axis = dict(zip(self._find_long_axes(), letters, strict=True))
            return Axes("".join(by_axis.get(axis, "C") for axis in range(len(self.shape))), self.shape)
        cause = f"--axes {override} does not fit the file, which holds an array of {_describe_shape(squeezed.shape)}"
        example = "TZCYX"[-len(squeezed.shape) :] if "Q" in squeezed.letters else squeezed.letters.replace("S", "C")
        raise InputError(cause, f"Give one letter for each of its axes, in order, such as --axes {example}.", path)

    def check_declared(self, path: Path) -> None:
        """Raise UndeclaredAxesError if an axis is not declared and could be either bands or planes."""
        squeezed = self.squeeze()
        if "Q" not in squeezed.letters:
            return
        letters = squeezed.letters.replace("S", "C")
        patterns = [letters]
        if letters.endswith("YXQ"):
            patterns.insert(0, "Q" * (len(letters) - 2) + "YX")
        elif letters == "QYX" and squeezed.shape[0] == squeezed.shape[1] != squeezed.shape[2]:
            patterns.append("YXQ")
        fillings = {1: tuple("ZTC"), 2: _TWO_AXES}.get(letters.count("Q"), ("TZC", "TCZ", "CTZ"))
        choices = [_fill(pattern, filling) for pattern in patterns for filling in fillings]
        distinct = tuple(axes for axes in choices if len(set(axes)) == len(axes))
        if len(distinct) < 2:
            cause = f"the file holds an array of {_describe_shape(squeezed.shape)}, which has too many axes"
            raise InputError(cause, "Save it with at most the axes time, depth, band, height and width.", path)
        raise UndeclaredAxesError(path, squeezed.shape, self.bands, distinct)


def _fill(pattern: str, letters: str) -> str:
    for letter in letters:
        pattern = pattern.replace("Q", letter, 1)
    return pattern


def guess_axes(shape: Shape) -> Axes:
    """Name the axes of an array that declares none. A short last axis is bands, and other extra axes stay Q."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(long_axes) < 2:
        long_axes = [0, 1] if len(shape) == 3 and shape[2] == 1 else [len(shape) - 2, len(shape) - 1]
    names = "YX"
    if len(long_axes) > 2:
        first, middle, last = (shape[axis] for axis in long_axes[-3:])
        if last <= 4 or (last <= 16 and 2 * last <= min(first, middle)):
            names = "YXC"
        elif last < first and last <= middle:
            names = "YXQ"
    by_axis = dict(zip(long_axes[-len(names) :], names, strict=True))
    return Axes("".join(by_axis.get(axis, "Q") for axis in range(len(shape))), shape)


def parse_axes(text: str) -> str:
    """Check the value of `--axes`, and return it in capitals."""
    letters = text.strip().upper()
    letters = letters if "C" in letters else letters.replace("S", "C")
    if len(set(letters)) < len(letters) or not set("YX") <= set(letters) <= set("TZCYX"):
        remedy = "Use Y (rows), X (columns) and any of T (time), Z (depth) and C (bands) once each, as in --axes ZYX."
        raise InputError(f"'{text}' is not a list of axes", remedy)
    return letters


def _describe_shape(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def _describe_reading(letters: str, shape: Shape) -> str:
    pairs = zip(letters, shape, strict=True)
    return " of ".join(f"{length} {_MEANINGS[letter]}" for letter, length in pairs if letter in _MEANINGS)
