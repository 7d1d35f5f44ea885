"""Redoing a tile that holds more objects than the network gives in one pass."""

import math

import numpy as np

from anysize.geometry import Window
from anysize.geometry.tiles import Axis, TileGrid
from anysize.methods.instance_settings import InstanceSettings
from anysize.models.parts import ObjectLimit
from anysize.structures.objects import Objects
from anysize.structures.overlaps import covered, duplicates
from anysize.tiling.detections import EDGE_MARGIN, Sighting
from anysize.tiling.stitching import join
from anysize.tiling.view import View

_CONFIDENT = 0.25, 0.5
"""The score threshold is clipped to this range. A doubtful network fills any limit with weaker candidates."""
_LIMIT_FACTORS = (2, 4, 8, 16, 32, 64)
_SHORTEST_SPLIT_SIDE = 32
_FULL_SHARE = 0.75
_COUNT_NOISE = 0.1
"""Other tiles give a count that differs by up to this share, or by one. Unless a tile is full, that is no gain."""


class CrowdedTiles:
    """Completes the tiles of one view. A tile's result is replaced only by one with more confident objects."""

    def __init__(self, view: View, settings: InstanceSettings) -> None:
        self._view, self._settings = view, settings
        self._confident = float(np.clip(settings.score_threshold, *_CONFIDENT))
        self.binding_limit: int | None = None
        """The limit of a tile that was still full in the end, if there was one."""

    def complete(self, tile: Window, objects: Objects) -> Objects:
        """All objects of a window of the grid, given those of one pass. Both are counted from its corner."""
        limit = self._view.object_limit(tile.size)
        if limit is None:
            return objects
        if self._settings.redoes_crowded_tiles and _count(objects, self._confident) >= limit.crowded:
            if limit.can_rise:
                objects, limit = self._raise_limits(tile, objects, limit)
            # An untrained network's confident queries are copies of a few masks, which is no crowd.
            elif (before := self._distinct(objects)) >= limit.crowded and (parts := self._split(tile, objects)):
                joined = join([self._run_part(tile, part) for part in parts], self._settings.min_score)
                noise = 0 if before >= _FULL_SHARE * limit.most else max(_COUNT_NOISE * before, 1)
                return joined if self._distinct(joined) > before + noise else objects
        if _count(objects, self._settings.score_threshold) >= _FULL_SHARE * limit.most:
            self.binding_limit = limit.most
        return objects

    def _raise_limits(self, tile: Window, objects: Objects, first: ObjectLimit) -> tuple[Objects, ObjectLimit]:
        # The limits rise no further than they must, since the least likely proposals add false objects.
        for factor in _LIMIT_FACTORS:
            more = self._view.rerun(tile, factor)
            limit = first._replace(most=factor * first.most, crowded=factor * first.crowded)
            if self._distinct(more) <= self._distinct(objects):
                break
            objects = more
            if _count(objects, self._confident) < limit.crowded:
                break
        return objects, limit

    def _split(self, tile: Window, objects: Objects) -> list[Window]:
        """Up to four parts that overlap by more than most objects are long, counted from the tile's corner.

        There are none if the tile is too small.
        """
        assert objects.scores is not None
        confident = objects[objects.scores >= self._confident]
        wished = math.ceil(np.median(confident.windows[:, 2:].max(axis=1)) * 1.25) + 2 * EDGE_MARGIN
        sides = tile.intersect(Window.of(self._view.size)).size
        axes = []
        for side in sides:
            is_split = side >= max(_SHORTEST_SPLIT_SIDE, max(sides) / 2)
            part = math.ceil((side + min(wished, side // 3)) / 2) if is_split else side
            axes.append(Axis.cover(side, part, part, None))
        grid = TileGrid(*axes)
        parts = [grid.window(*place) for place in grid.touching(Window.of(sides))]
        return parts if len(parts) > 1 else []

    def _run_part(self, tile: Window, part: Window) -> Sighting:
        window = part.shift(tile.top, tile.left)
        objects = self.complete(window, self._view.rerun(window, 1)).crop(Window.of(part.size))
        return Sighting(part, tile.intersect(Window.of(self._view.size)).size, objects.shift(part.top, part.left))

    def _distinct(self, objects: Objects) -> int:
        """How many confident objects are left without second guesses at the same ones."""
        assert objects.scores is not None
        confident = objects[np.argsort(-objects.scores, kind="stable")[: _count(objects, self._confident)]]
        confident = confident[~duplicates(confident, self._settings.duplicate_iou, across_classes=True)]
        return int(np.count_nonzero(~covered(confident, self._settings.duplicate_cover)))


def _count(objects: Objects, least_score: float) -> int:
    assert objects.scores is not None
    return int(np.count_nonzero(objects.scores >= least_score))
