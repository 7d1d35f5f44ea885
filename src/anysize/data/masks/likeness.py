"""What a few files show of how rival masks, or rival images, are related."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from anysize.data.masks.planes import COLOUR, foreground, is_flat, open_plane
from anysize.errors import InputError
from anysize.geometry import Size, Window
from anysize.io.open import open_raster
from anysize.io.views import Stretched
from anysize.structures.raster import Raster

_SIDE = 256
_READ_SIDE = 4096


@dataclass(frozen=True, eq=False)
class Sketch:
    """A mask at a fixed small size, so that any two can be laid over each other."""

    keys: np.ndarray
    size: Size
    is_flat: bool

    @classmethod
    def of(cls, path: Path) -> "Sketch":
        keys = open_plane(path, by_colour=True).keys
        return cls(_thumbnail(keys)[:, :, 0].astype(np.int64), keys.size, is_flat(keys, roughly=True))

    @property
    def marked(self) -> np.ndarray:
        return foreground(self.keys, int(self.keys.max()))

    @property
    def in_colour(self) -> bool:
        return bool(self.keys.max() >= COLOUR)

    @property
    def is_binary(self) -> bool:
        """One value on black, give or take blended edges."""
        top = self.keys.max()
        if top < 128 or top >= COLOUR:
            return bool(np.isin(self.keys, (0, top)).all())
        _, counts = np.unique(self.keys[(self.keys > top / 8) & (self.keys < 7 * top / 8)], return_counts=True)
        return bool(counts.max(initial=0) <= 0.02 * self.marked.sum())


def _thumbnail(raster: Raster) -> np.ndarray:
    """Of a huge raster, only the middle."""
    if max(raster.size) <= _READ_SIDE:
        return Stretched(raster, (_SIDE, _SIDE)).read()
    steps = -(-max(raster.size) // _READ_SIDE)
    corner = (steps - 1) * _SIDE // 2
    return Stretched(raster, (steps * _SIDE, steps * _SIDE)).read(Window(corner, corner, _SIDE, _SIDE))


def overlap(sketches: Sequence[Sketch]) -> np.ndarray:
    """(2,) how many of the pixels that binary masks mark were already marked by another, and how many they mark."""
    layers = np.sum([sketch.marked for sketch in sketches], axis=0)
    return np.array([layers.sum() - np.count_nonzero(layers), layers.sum()])


def is_fixed(sketches: Sequence[Sketch]) -> bool:
    """Whether the masks of different images mark nearly one large area, as a lens's field of view does."""
    marks = np.array([sketch.marked for sketch in sketches])
    alike = marks.all(axis=0).sum() >= 0.9 * marks.any(axis=0).sum()
    return bool(len(marks) > 1 and alike and marks.mean() > 0.4 and all(sketch.is_binary for sketch in sketches))


def follows_from(coarse: Sketch, fine: Sketch) -> bool:
    """Whether each value of `fine` lies under one value of `coarse`, which then tells nothing more."""
    own, under = (np.unique(sketch.keys, return_inverse=True)[1].ravel() for sketch in (fine, coarse))
    cells, counts = np.unique(own * (under.max() + 1) + under, return_counts=True)
    explained = np.zeros(own.max() + 1, np.int64)
    np.maximum.at(explained, cells // (under.max() + 1), counts)
    # Counted against what is not background, or any two sparse masks would agree.
    return bool(len(own) - explained.sum() <= 0.02 * (len(own) - np.bincount(under).max()))


def is_one_picture(paths: Sequence[Path]) -> bool:
    """Whether the files differ only as JPEG or another size makes them."""
    import cv2

    try:
        thumbnails = [np.atleast_3d(_thumbnail(open_raster(path))).astype(np.float32) for path in paths]
    except InputError:
        return False
    first, *others = (cv2.blur(pixels[:, :, :3], (16, 16)) for pixels in thumbnails)
    return all(own.shape == first.shape and np.abs(own - first).mean() <= 0.1 * first.std() for own in others)
