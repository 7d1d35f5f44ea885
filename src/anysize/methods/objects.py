"""From the tiles of an image's views to its objects."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
from torch import Tensor

from anysize.geometry import Window
from anysize.methods.base import Method
from anysize.methods.crowding import CrowdedTiles
from anysize.methods.instance_settings import InstanceSettings
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.models.targets import InstanceTargets
from anysize.ops.fields import require_finite
from anysize.progress import bar, portion
from anysize.structures import Labels, Schema
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.overlaps import covered, duplicates
from anysize.structures.raster import Raster, blocks
from anysize.tiling.detections import Sighting
from anysize.tiling.schedule import TileCost
from anysize.tiling.stitching import join, join_lines
from anysize.tiling.view import View

_TILES_AT_ONCE = 32
_LONGEST_ROW = 32
_ROOM = 150 << 20
"""For the masks of a crowded tile, which a trial on noise does not show, and for joining."""
_OBJECT_BYTES = 200
"""Of an object's columns and its share of the tables that find duplicates, without its mask."""


class InstancePrediction:
    """An image's objects in its own coordinates. They are computed when `objects` is called."""

    def __init__(self, image: Raster, views: Sequence[View], schema: Schema, settings: InstanceSettings) -> None:
        self.image, self.schema, self.settings = image, schema, settings
        self._views = views
        self._held_bytes = 0.0

    def objects(self, region: Window | None = None) -> Objects:
        """All that reach `min_score`, by falling score. With `region`, what lies in it, counted from its corner."""
        whole = Window.of(self.image.size)
        region = region or whole
        self._held_bytes = 0.0
        crowds = [CrowdedTiles(view, self.settings) for view in self._views]
        sightings = [
            Sighting(whole, whole.size, self._view_objects(index, region, crowd)) for index, crowd in enumerate(crowds)
        ]
        if limits := [crowd.binding_limit for crowd in crowds if crowd.binding_limit]:
            self._warn_of_limit(max(limits))
        found = visible(join(sightings, self.settings.min_score), self.image, region)
        assert found.scores is not None
        found = found[np.argsort(-found.scores, kind="stable")]
        found = found[~duplicates(found, self.settings.duplicate_iou, across_classes=False)]
        return found[~covered(found, self.settings.duplicate_cover)]

    def confident(self, objects: Objects) -> np.ndarray:
        """(N,) bool: which of `objects()` are counted. A mask that was given several classes counts once."""
        assert objects.scores is not None
        counted = objects.scores >= self.settings.score_threshold
        counted[counted] = ~duplicates(objects[counted], self.settings.duplicate_iou, across_classes=True)
        return counted

    def least_room(self, tile: TileCost | None, *, scores: bool) -> int:
        """The bytes that the views' `room` must have. The objects that are found come on top of it."""
        return _ROOM

    def _warn_of_limit(self, limit: int) -> None:
        remedy = "If they are real objects and not noise, give a smaller --tile."
        if not self.settings.redoes_crowded_tiles:
            remedy = "To redo such tiles, add --set instance.redo_crowded=true."
        cause = f"A tile holds about as many objects as the network's limit of {limit}, so the count may be too low."
        self._views[0].warn(f"{cause} {remedy}")

    def _view_objects(self, index: int, region: Window, crowd: CrowdedTiles) -> Objects:
        view = self._views[index]
        to_image = view.frame_to(self.image.size)
        shown = to_image.crop(region).source_window()
        rows, columns = (
            view.grid.rows.touching(shown.top, shown.bottom),
            view.grid.columns.touching(shown.left, shown.right),
        )
        # A wide strip goes column by column, so that the fragments that wait to be joined stay few.
        axis = int(len(columns) > max(2 * len(rows), _LONGEST_ROW))
        lines = [[view.grid.window(row, column) for column in columns] for row in rows]
        lines = [list(line) for line in zip(*lines, strict=True)] if axis else lines
        with portion(index, len(self._views)), bar("Predicting") as show:
            tiles = [tile for line in lines for tile in line]
            seen = self._count_results(index, _sightings(view, tiles, crowd, show), len(tiles))
            if len(rows) == len(columns) == 1:
                joined = join(list(seen), self.settings.min_score)
            else:
                in_lines = (list(islice(seen, len(line))) for line in lines)
                joined = join_lines(in_lines, [line[0][axis] for line in lines], axis, self.settings.min_score)
        return joined if view.size == self.image.size and not view.mirrored else joined.warp(to_image)

    def _count_results(self, index: int, sightings: Iterator[Sighting], tiles: int) -> Iterator[Sighting]:
        """The sightings of a view, each counted against the memory at the size that its masks have in the image."""
        view = self._views[index]
        zoom = max(math.prod(self.image.size) / math.prod(view.size), 1)
        for done, sighting in enumerate(sightings, 1):
            sides = sighting.objects.windows[:, 2:]
            self._held_bytes += _OBJECT_BYTES * len(sides) + zoom * sides.prod(axis=1).sum() / 8
            view.count_results(int(self._held_bytes), (index + done / tiles) / len(self._views))
            yield sighting


def _sightings(
    view: View, tiles: list[Window], crowd: CrowdedTiles, show: Callable[[float], None]
) -> Iterator[Sighting]:
    show(0)
    view.expect(tiles)
    step = 1 if view.at_once == 1 else max(view.at_once, _TILES_AT_ONCE)
    for first in range(0, len(tiles), step):
        batch = tiles[first : first + step]
        shown = [tile for tile in batch if not view.is_blank(tile)]
        found = dict(zip(shown, view.run(shown) if shown else [], strict=True))
        show((first + len(batch)) / len(tiles))
        for tile in batch:
            seen = tile.intersect(Window.of(view.size))
            objects = Objects.of([], [], scores=[])
            if tile in found:
                objects = crowd.complete(tile, found[tile]).crop(Window.of(seen.size))
            yield Sighting(seen, view.size, objects.shift(tile.top, tile.left))


def visible(objects: Objects, image: Raster, region: Window) -> Objects:
    """What lies in `region` of the image and not on its nodata, counted from the region's corner."""
    if region != Window.of(image.size):
        objects = objects.crop(region)
    if not image.may_have_gaps:
        return objects
    # By block first: a file gives one large window far more quickly than many small ones.
    gappy = set()
    for block in blocks(region):
        near = objects.touching(block.relative_to(region))
        if len(near) and not (valid := image.valid(image.read(block))).all():
            for box in objects.windows[near].tolist():
                shared = Window(*box).shift(region.top, region.left).intersect(block)
                if not valid[shared.relative_to(block).slices].all():
                    gappy.add(Window(*box))

    def rest(patch: CroppedMask) -> CroppedMask | None:
        if patch.window not in gappy:
            return patch
        mask = patch.mask.copy()
        for block in blocks(patch.window):
            mask[block.relative_to(patch.window).slices] &= image.valid(image.read(block.shift(*region[:2])))
        return CroppedMask.tight(mask, *patch.window[:2])

    return objects.cut(rest) if gappy else objects


class ObjectDetection(Method):
    """The head finds each tile's objects, from regions or from queries, and they are stitched across tiles."""

    def __init__(self, settings: InstanceSettings) -> None:
        self.settings = settings

    def targets(self, labels: Sequence[Labels]) -> list[InstanceTargets]:
        return [InstanceTargets.of(sample.objects) for sample in labels if sample.objects is not None]

    def decode(self, network: Network, tiles: Tensor) -> list[Objects]:
        features = network.features(tiles)
        # A score that is NaN passes no threshold, so an overflow would look like an image without objects.
        require_finite(features[-1], "features")
        return network.head.objects(features, tiles)

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> InstancePrediction:
        return InstancePrediction(image, views, schema, self.settings)
