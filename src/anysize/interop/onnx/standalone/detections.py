"""Instance segmentation by detecting the objects of each tile, and stitching them across tiles."""

import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from anysize.geometry import Size, Window
from anysize.interop.onnx.standalone.instances import Result, make_result, map_to_source
from anysize.interop.onnx.standalone.settings import (
    DUPLICATE_COVER,
    DUPLICATE_IOU,
    LIMITS,
    MAY_HAVE_NODATA,
    MIN_AREA,
    MIN_SCORE,
    QUERIES,
    REDO_CROWDED,
    THRESHOLD,
)
from anysize.interop.onnx.standalone.tiles import BaseModel, WorkingImage, get_input_size
from anysize.methods.objects import TileDetector
from anysize.models.heads.maskrcnn.head import _PROPOSALS_PER_OBJECT
from anysize.models.heads.maskrcnn.roi_heads import paste_mask
from anysize.models.parts import ObjectLimit
from anysize.structures.objects import Objects, find_covered, find_duplicates
from anysize.tiling.stitching import stitch


class Model(BaseModel):
    def decode(self, image: WorkingImage) -> Result:
        settings: Any = SimpleNamespace(
            min_score=MIN_SCORE,
            score_threshold=THRESHOLD,
            duplicate_iou=DUPLICATE_IOU,
            duplicate_cover=DUPLICATE_COVER,
            redoes_crowded_tiles=REDO_CROWDED,
        )
        view: Any = TileRunner(image)
        detector, cells = TileDetector(view, settings), image.grid.overlapping(Window.of(image.size))
        tiles = list(detector.detect([image.grid.window(*cell) for cell in cells]))
        if detector.reached_limit:
            warnings.warn("A tile has as many objects as the network can find, so some may be missed.", stacklevel=3)
        objects = map_to_source(stitch(tiles, max(MIN_SCORE, THRESHOLD)), image)
        objects = objects[~find_duplicates(objects, DUPLICATE_IOU, across_classes=False)]
        objects = objects[~find_covered(objects, DUPLICATE_COVER)]
        if MIN_AREA:
            objects = objects[objects.pixel_counts() >= MIN_AREA]
        objects = objects[~find_duplicates(objects, DUPLICATE_IOU, across_classes=True)]
        return make_result(objects, image.source.size)


class TileRunner:
    """Runs the windows that a `TileDetector` asks for, one at a time."""

    batch = 1

    def __init__(self, image: WorkingImage) -> None:
        self._image, self.size = image, image.size

    def run(self, windows: Sequence[Window]) -> list[Objects]:
        return [self.rerun(window, 1) for window in windows]

    def rerun(self, window: Window, factor: int) -> Objects:
        """Return a window's objects, relative to its corner. `factor` multiplies Mask R-CNN's limits."""
        inputs = {"limit_factor": np.array([factor], np.int64)} if factor > 1 else {}
        boxes, classes, scores, logits = self._image.run(window, ["boxes", "classes", "scores", "masks"], **inputs)
        size = get_input_size(window.size)
        masks = [paste_mask(mask, box, size) for mask, box in zip(logits, boxes.tolist(), strict=True)]
        return Objects.of(masks, classes, scores=scores)

    def object_limit(self, tile: Size) -> ObjectLimit:
        if LIMITS:
            (height, width), area = get_input_size(tile), LIMITS[2] ** 2
            proposals, objects = (max(count, (count * height * width + area // 2) // area) for count in LIMITS[:2])
            crowded = max(min(proposals // _PROPOSALS_PER_OBJECT, objects * 3 // 4), 1)
            limit = ObjectLimit(min(proposals, objects), crowded, can_rise=True)
        else:
            limit = ObjectLimit(QUERIES, (QUERIES + 1) // 2, can_rise=False)
        return limit

    def is_blank(self, window: Window) -> bool:
        if MAY_HAVE_NODATA:
            blank = not np.isfinite(self._image.read(window.intersect(Window.of(self.size)))).any()
        else:
            blank = False
        return blank

    def prefetch(self, windows: Sequence[Window]) -> None:
        """Tiles are read only when they are run."""
