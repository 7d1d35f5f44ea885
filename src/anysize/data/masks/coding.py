"""Turning a mask's keys into class indices."""

from collections.abc import Mapping

import numpy as np

from anysize.data.masks.planes import BLANK, distance, runs
from anysize.data.masks.tally import edge_pixels, neighbours, slope
from anysize.geometry import Window
from anysize.io.views import View
from anysize.structures import IGNORE
from anysize.structures.raster import Raster

_REACHES = (1, 2, 4, 8)
_MARGIN = _REACHES[-1] + 1
_CHUNK = 1 << 17
_STRAY = IGNORE - 1


class Coding:
    """The class index, or IGNORE, of each meant key. Any other key is a stray, and joins a class around it."""

    def __init__(self, indices: Mapping[int, int], by_colour: bool, smeared: bool) -> None:
        self.by_colour, self.smeared = by_colour, smeared
        table = dict(sorted({BLANK: IGNORE, **indices}.items()))
        self.keys = np.array(list(table), np.int64)
        self.indices = np.array(list(table.values()), np.int16)
        self._of_bytes, is_byte = np.full(256, _STRAY, np.int16), (self.keys >= 0) & (self.keys < 256)
        self._of_bytes[self.keys[is_byte]] = self.indices[is_byte]

    @property
    def meaning(self) -> str:
        """Equal for codings that decode alike."""
        return repr((self.keys.tolist(), self.indices.tolist(), self.by_colour, self.smeared))

    def decode(self, keys: np.ndarray) -> np.ndarray:
        """(h, w) keys as (h, w) int16 indices."""
        if keys.dtype == np.uint8 and keys.size:
            import cv2

            if (indices := cv2.LUT(keys, self._of_bytes)).min() > _STRAY:
                return indices
        _, lengths, values = runs(keys)
        slots = np.minimum(np.searchsorted(self.keys, values), len(self.keys) - 1)
        known = self.keys[slots] == values
        if known.all():
            return np.repeat(self.indices[slots], lengths).reshape(keys.shape)
        strays, inverse = np.unique(values[~known], return_inverse=True)
        slots[~known] = self._nearest(strays)[inverse]
        plane = np.repeat(slots.astype(np.int16), lengths).reshape(keys.shape)
        doubtful = self._blends(keys, plane) if self.smeared else np.flatnonzero(np.repeat(~known, lengths))
        return self.indices[self._settled(keys, plane, doubtful)]

    def _nearest(self, strays: np.ndarray) -> np.ndarray:
        parts = np.array_split(strays, len(strays) * len(self.keys) // (8 * _CHUNK) + 1)
        return np.concatenate([distance(part[:, None], self.keys[None]).argmin(axis=1) for part in parts])

    @staticmethod
    def _blends(keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Pixels on a slope between classes: halfway from 0 to 200 is not the class 100."""
        places = np.flatnonzero(edge_pixels(slots))
        parts = np.array_split(places, len(places) // _CHUNK + 1)
        return places[np.concatenate([slope(keys.ravel()[part], neighbours(keys, part)) > 16 for part in parts])]

    def _settled(self, keys: np.ndarray, slots: np.ndarray, doubtful: np.ndarray) -> np.ndarray:
        """Give each doubtful pixel the closest value among the sure pixels around it, if there are any."""
        sure = slots.copy()
        sure.ravel()[doubtful] = -1
        for places in np.array_split(doubtful, len(doubtful) // _CHUNK + 1):
            own, chosen = keys.ravel()[places], slots.ravel()[places]
            best = np.full(len(places), np.inf, np.float32)
            first, mixed = np.full(len(places), -1, np.int16), np.zeros(len(places), bool)
            for reach in _REACHES if self.smeared else _REACHES[:2]:
                # A blend has two sides; once both are seen, what lies further away is not part of it.
                rest = np.flatnonzero(~mixed)
                for around in neighbours(sure, places[rest], reach):
                    away = np.where(around >= 0, distance(self.keys[around], own[rest]), np.inf)
                    better = away < best[rest]
                    best[rest[better]], chosen[rest[better]] = away[better], around[better]
                    first[rest] = np.where(first[rest] < 0, around, first[rest])
                    mixed[rest] |= (around >= 0) & (around != first[rest])
            slots.ravel()[places] = chosen
        return slots


class ClassIndices(View):
    """A plane of keys, read as one int16 band of class indices."""

    def __init__(self, keys: Raster, coding: Coding) -> None:
        super().__init__(keys)
        self._coding = coding
        self.dtype, self.nodata, self.georeference = np.dtype(np.int16), None, None

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        # Strays are settled by what lies around them, which must not depend on the window.
        grown = Window(window.top - _MARGIN, window.left - _MARGIN, *(side + 2 * _MARGIN for side in window.size))
        outer = grown.intersect(Window.of(self.size))
        return self._coding.decode(self.source.read(outer)[:, :, 0])[window.relative_to(outer).slices][:, :, None]
