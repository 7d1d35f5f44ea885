"""Instance segmentation by detecting objects in each tile and stitching them across tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.geometry.tiles import Axis, TileGrid
from anysize.io.calibration import Calibration
from anysize.methods.base import Method, Prediction
from anysize.methods.settings import InstanceSettings
from anysize.models.network import Network
from anysize.models.parts import Head, ObjectLimit
from anysize.models.targets import InstanceTargets
from anysize.ops.fields import require_finite
from anysize.progress import bar, portion
from anysize.structures import Labels, Schema
from anysize.structures.masks import CroppedMask
from anysize.structures.min_area import MinArea
from anysize.structures.objects import Objects, find_covered, find_duplicates
from anysize.structures.raster import Raster, split_into_blocks
from anysize.tiling.stitching import EDGE_MARGIN, TileDetections, stitch, stitch_lines
from anysize.tiling.sweep import TileCost
from anysize.tiling.view import View, ViewGrid

_TILES_AT_ONCE = 32
_MAX_TILES_PER_ROW = 32
_MERGE_BYTES = 150 << 20
"""The memory for stitching, and for a crowded tile's masks, which a measurement on noise does not include."""
_OBJECT_BYTES = 200
"""The memory for one object without its mask: its columns, and its share of the search for duplicates."""
_CONFIDENT_RANGE = 0.25, 0.5
"""To judge crowding, the score threshold is clipped to this range, since weak candidates fill any limit."""
_LIMIT_FACTORS = (2, 4, 8, 16, 32, 64)
_MIN_SPLIT_SIDE = 32
_FULL_FRACTION = 0.75
"""A tile is full when its count reaches this fraction of the network's limit on objects."""
_COUNT_NOISE = 0.1
"""Moving the tiles changes a count by up to this fraction, or by one, so a smaller increase is not significant."""


class ObjectDetection(Method):
    """The head detects each tile's objects, from regions or from queries, and they are stitched across tiles."""

    def __init__(self, settings: InstanceSettings) -> None:
        self.settings = settings

    def channels(self, schema: Schema) -> int:
        return len(schema.classes)

    def targets(self, labels: Sequence[Labels]) -> list[InstanceTargets]:
        return [InstanceTargets.of(item.objects, item.labelled_mask()) for item in labels if item.objects is not None]

    def decode(self, network: Network, tiles: Tensor) -> list[Objects]:
        features = network.features(tiles)
        # A score that is NaN passes no threshold, so an overflow would look like an image without objects.
        require_finite(features[-1], "features")
        return network.head.objects(features, tiles)

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> "InstancePrediction":
        return InstancePrediction(image, views, schema, self.settings)

    def merge_bytes(
        self, size: Size, views: Sequence[ViewGrid], head: Head, schema: Schema, tile: TileCost | None, scores: bool
    ) -> int:
        return _MERGE_BYTES


class InstancePrediction(Prediction):
    """An image's objects, which are computed when `objects` is called."""

    def __init__(self, image: Raster, views: Sequence[View], schema: Schema, settings: InstanceSettings) -> None:
        super().__init__(image, views, schema)
        self.settings = settings
        self.min_area = None if settings.min_area is None else MinArea.parse(settings.min_area)
        """It is set to None for a slice of a volume, since the limit then applies to whole objects."""
        self._result_bytes = 0.0

    def to_labels(self) -> Labels:
        """Return all of `objects()`. The bool column "counted" is the result of `find_counted`."""
        objects = self.objects()
        return Labels(objects=replace(objects, columns={"counted": self.find_counted(objects)}))

    def objects(self, region: Window | None = None) -> Objects:
        """Return the objects that reach `min_score` and `min_area`, by descending score, cropped to any `region`."""
        region = region or Window.of(self.image.size)
        if self.min_area is None:
            return self._find_objects(region)
        Calibration.of(self.image).check(self.min_area)
        objects = self._find_objects(region)
        return objects[self.find_large(objects.shift(region.top, region.left))]

    def find_large(self, objects: Objects) -> np.ndarray:
        """Return (N,) bools for the objects that reach `min_area`. They are in the image's coordinates."""
        if self.min_area is None:
            return np.ones(len(objects), bool)
        centres = objects.boxes.reshape(-1, 2, 2).mean(axis=1)
        return objects.pixel_counts() >= Calibration.of(self.image).count_pixels(self.min_area, centres)

    def _find_objects(self, region: Window) -> Objects:
        whole, settings = Window.of(self.image.size), self.settings
        self._result_bytes = 0.0
        detectors = [TileDetector(view, settings) for view in self._views]
        # The views of test-time augmentation are stitched as if each were one tile over the whole image.
        views = [
            TileDetections(whole, whole.size, self._predict_view(index, region, detector))
            for index, detector in enumerate(detectors)
        ]
        if limit := max(detector.reached_limit for detector in detectors):
            self._warn_of_limit(limit)
        found = crop_to_valid(stitch(views, settings.min_score), self.image, region)
        found = sort_by_score(found)
        found = found[~find_duplicates(found, settings.duplicate_iou, across_classes=False)]
        return found[~find_covered(found, settings.duplicate_cover)]

    def find_counted(self, objects: Objects) -> np.ndarray:
        """Return (N,) bools for which of `objects()` are counted. A mask that was given several classes counts once."""
        counted = _reaches(objects, self.settings.score_threshold)
        counted[counted] = ~find_duplicates(objects[counted], self.settings.duplicate_iou, across_classes=True)
        return counted

    def _warn_of_limit(self, limit: int) -> None:
        remedy = "If they are real objects and not noise, give a smaller --tile."
        if not self.settings.redoes_crowded_tiles:
            remedy = "To redo such tiles, add --set instance.redo_crowded=true."
        cause = f"A tile contains about as many objects as the network's limit of {limit}, so the count may be too low."
        self._views[0].warn(f"{cause} {remedy}")

    def _predict_view(self, index: int, region: Window, detector: "TileDetector") -> Objects:
        """Return the stitched objects of one view's tiles over `region`, in the image's coordinates."""
        view = self._views[index]
        to_image = view.transform_to(self.image.size)
        needed = to_image.crop(region).source_window()
        rows = view.grid.rows.overlapping(needed.top, needed.bottom)
        columns = view.grid.columns.overlapping(needed.left, needed.right)
        # A wide strip is stitched column by column, so that few fragments wait for their neighbours.
        if len(columns) > max(2 * len(rows), _MAX_TILES_PER_ROW):
            axis, lines = 1, [[view.grid.window(row, column) for row in rows] for column in columns]
        else:
            axis, lines = 0, [[view.grid.window(row, column) for column in columns] for row in rows]
        windows = [window for line in lines for window in line]
        area_scale = max(math.prod(self.image.size) / math.prod(view.size), 1)

        def detect_within_memory() -> Iterator[TileDetections]:
            for done, tile in enumerate(detector.detect(windows), 1):
                show(done / len(windows))
                sides = tile.objects.windows[:, 2:]
                mask_bytes = area_scale * sides.prod(axis=1).sum() / 8  # Packed masks use one bit per pixel.
                self._result_bytes += _OBJECT_BYTES * len(sides) + mask_bytes
                view.check_results(int(self._result_bytes), (index + done / len(windows)) / len(self._views))
                yield tile

        with portion(index, len(self._views)), bar("Predicting") as show:
            show(0)
            tiles = detect_within_memory()
            if len(windows) == 1:
                objects = stitch(list(tiles), self.settings.min_score)
            else:
                tiles_by_line = (list(islice(tiles, len(line))) for line in lines)
                starts = [line[0].slices[axis].start for line in lines]
                objects = stitch_lines(tiles_by_line, starts, axis, self.settings.min_score)
        return objects if view.size == self.image.size and not view.mirrored else objects.warp(to_image)


class TileDetector:
    """Runs the tiles of one view, and redoes those that contain more objects than the network returns in one pass.

    A crowded tile is run again with higher limits if the head allows that, and in overlapping parts if not.
    The new result is used only if it has more confident objects.
    """

    def __init__(self, view: View, settings: InstanceSettings) -> None:
        self._view, self._settings = view, settings
        self._confident_score = float(np.clip(settings.score_threshold, *_CONFIDENT_RANGE))
        self.reached_limit = 0
        """The limit on objects of a tile that was still full in the end, or 0 if there was none."""

    def detect(self, windows: list[Window]) -> Iterator[TileDetections]:
        """Yield the detections of each window in turn, in the view's coordinates and without its padding."""
        view = self._view
        view.prefetch(windows)
        step = 1 if view.batch == 1 else max(view.batch, _TILES_AT_ONCE)
        for first in range(0, len(windows), step):
            batch = windows[first : first + step]
            with_data = [window for window in batch if not view.is_blank(window)]
            found = dict(zip(with_data, view.run(with_data) if with_data else [], strict=True))
            for window in batch:
                unpadded = window.intersect(Window.of(view.size))
                objects = Objects.of([], [], scores=[])
                if window in found:
                    objects = self._redo_if_crowded(window, found[window]).crop(Window.of(unpadded.size))
                yield TileDetections(unpadded, view.size, objects.shift(window.top, window.left))

    def _redo_if_crowded(self, tile: Window, objects: Objects) -> Objects:
        """Return all objects of a tile, given those of one pass. Both are relative to the tile's corner."""
        limit = self._view.object_limit(tile.size)
        if limit is None:
            return objects
        if self._settings.redoes_crowded_tiles and self._is_crowded(objects, limit):
            if limit.can_rise:
                objects, limit = self._raise_limits(tile, objects, limit)
            else:
                # An untrained network's confident queries are copies of a few masks, so only distinct objects count.
                before = self._count_distinct(objects)
                parts = self._split(tile, objects) if before >= limit.crowded_count else []
                if parts:
                    stitched = stitch([self._detect_part(tile, part) for part in parts], self._settings.min_score)
                    noise = 0 if before >= _FULL_FRACTION * limit.max_objects else max(_COUNT_NOISE * before, 1)
                    return stitched if self._count_distinct(stitched) > before + noise else objects
        if _reaches(objects, self._settings.score_threshold).sum() >= _FULL_FRACTION * limit.max_objects:
            self.reached_limit = limit.max_objects
        return objects

    def _raise_limits(self, tile: Window, objects: Objects, first: ObjectLimit) -> tuple[Objects, ObjectLimit]:
        # Raise the limits only as far as needed, since low-ranked proposals add false positives.
        for factor in _LIMIT_FACTORS:
            more = self._view.rerun(tile, factor)
            limit = ObjectLimit(factor * first.max_objects, factor * first.crowded_count, first.can_rise)
            if self._count_distinct(more) <= self._count_distinct(objects):
                break
            objects = more
            if not self._is_crowded(objects, limit):
                break
        return objects, limit

    def _split(self, tile: Window, objects: Objects) -> list[Window]:
        """Return up to four parts, relative to the tile's corner, or none if the tile is too small to split.

        The parts overlap by more than the length of a typical object.
        """
        lengths = objects.windows[_reaches(objects, self._confident_score), 2:].max(axis=1)
        overlap = math.ceil(np.median(lengths) * 1.25) + 2 * EDGE_MARGIN
        sides = tile.intersect(Window.of(self._view.size)).size
        axes = []
        for side in sides:
            is_split = side >= max(_MIN_SPLIT_SIDE, max(sides) / 2)
            part = math.ceil((side + min(overlap, side // 3)) / 2) if is_split else side
            axes.append(Axis.cover(side, part, part, None))
        grid = TileGrid(*axes)
        parts = [grid.window(*cell) for cell in grid.overlapping(Window.of(sides))]
        return parts if len(parts) > 1 else []

    def _detect_part(self, tile: Window, part: Window) -> TileDetections:
        window = part.shift(tile.top, tile.left)
        objects = self._redo_if_crowded(window, self._view.rerun(window, 1)).crop(Window.of(part.size))
        return TileDetections(part, tile.intersect(Window.of(self._view.size)).size, objects.shift(part.top, part.left))

    def _is_crowded(self, objects: Objects, limit: ObjectLimit) -> bool:
        return _reaches(objects, self._confident_score).sum() >= limit.crowded_count

    def _count_distinct(self, objects: Objects) -> int:
        """Count the confident objects that remain after duplicates are removed."""
        confident = sort_by_score(objects[_reaches(objects, self._confident_score)])
        confident = confident[~find_duplicates(confident, self._settings.duplicate_iou, across_classes=True)]
        return int(np.count_nonzero(~find_covered(confident, self._settings.duplicate_cover)))


def crop_to_valid(objects: Objects, image: Raster, region: Window) -> Objects:
    """Crop the objects to `region` of the image, and remove their nodata pixels."""
    if region != Window.of(image.size):
        objects = objects.crop(region)
    if not image.may_have_nodata:
        return objects
    # The boxes that contain nodata are found block by block, since one large read is far faster than many small ones.
    on_nodata = set()
    for block in split_into_blocks(region):
        near = objects.find_overlapping(block.relative_to(region))
        if len(near) and not (valid := image.valid(image.read(block))).all():
            for window in map(Window._make, objects.windows[near].tolist()):
                shared = window.shift(region.top, region.left).intersect(block)
                if not valid[shared.relative_to(block).slices].all():
                    on_nodata.add(window)

    def remove_nodata(cropped: CroppedMask) -> CroppedMask | None:
        if cropped.window not in on_nodata:
            return cropped
        mask = cropped.mask.copy()
        for block in split_into_blocks(cropped.window):
            pixels = image.read(block.shift(region.top, region.left))
            mask[block.relative_to(cropped.window).slices] &= image.valid(pixels)
        return CroppedMask.tight(mask, cropped.window.top, cropped.window.left)

    return objects.cut(remove_nodata) if on_nodata else objects


def _reaches(objects: Objects, score: float) -> np.ndarray:
    assert objects.scores is not None
    return objects.scores >= score


def sort_by_score(objects: Objects) -> Objects:
    assert objects.scores is not None
    return objects[np.argsort(-objects.scores, kind="stable")]
