"""As much of a semantic prediction as is needed to give its mask at any of some thresholds, in bounded memory."""

import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from anysize.geometry import Window
from anysize.io.atomic import report_write_errors
from anysize.io.disk_copy import ScratchRaster
from anysize.io.views import MappedRaster
from anysize.methods.pixels import ScoreBlock, SemanticPrediction
from anysize.structures import IGNORE, Schema
from anysize.structures.raster import Raster
from anysize.tiling.regions import find_background, list_blocks, make_class_raster

_MAX_SPOOL_MEMORY = 4 << 20


class StoredScores(NamedTuple):
    """Rasters of the image's size, written within one region. Without a background class only the first is."""

    likeliest: ScratchRaster
    """Each pixel's likeliest class, or IGNORE on nodata."""
    foreground: ScratchRaster
    """The same among the classes besides the background."""
    levels: ScratchRaster
    """How many of the thresholds the probability of those classes reaches."""
    image: Raster
    area_scale: float

    @classmethod
    def allocate(cls, image: Raster, schema: Schema, area_scale: float) -> Self:
        size = (0, 0) if find_background(schema) is None else image.size
        rasters = make_class_raster(image.size, schema), make_class_raster(size, schema), ScratchRaster(size, np.uint8)
        return cls(*rasters, image, area_scale)

    @classmethod
    def predict(
        cls,
        prediction: SemanticPrediction,
        region: Window,
        thresholds: np.ndarray,
        on_scores: Callable[[ScoreBlock], None] | None,
    ) -> Self:
        """Run the network on a region. There must be fewer than 256 `thresholds`, in rising order."""
        stored = cls.allocate(prediction.image, prediction.schema, prediction.area_scale)
        has_background = find_background(prediction.schema) is not None
        if on_scores is None and not has_background:
            for window, labels in prediction.class_blocks(region):
                stored.likeliest.write(window, labels)
            return stored
        for block in prediction.score_blocks(region):
            stored.likeliest.write(block.window, block.labels)
            if has_background:
                probability, classes = prediction.split_foreground(block.scores)
                classes[block.labels == IGNORE] = IGNORE
                levels = torch.bucketize(probability, probability.new_tensor(thresholds), right=True, out_int32=True)
                stored.foreground.write(block.window, classes)
                stored.levels.write(block.window, levels.to(torch.uint8).cpu().numpy())
            if on_scores is not None:
                on_scores(block)
        return stored

    def reaching(self, step: int) -> Raster:
        """Return a raster that is 1 at the pixels that reach the threshold whose level is `step`."""
        return MappedRaster(self.levels, lambda levels: (levels >= step).view(np.uint8))

    def class_blocks(self, region: Window, step: int | None, schema: Schema) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield the int16 class indices at the threshold whose level is `step`, or else the likeliest classes."""
        background = find_background(schema)
        for window in list_blocks(region):
            classes = (self.likeliest if step is None else self.foreground).read(window)[:, :, 0].astype(np.int16)
            if step is not None and background is not None:
                classes[(self.levels.read(window)[:, :, 0] < step) & (classes != IGNORE)] = background
            yield window, classes


class ScoreSpool:
    """Keeps the `StoredScores` of any number of images in one compressed temporary file."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._file = schema, tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, stored: StoredScores, region: Window) -> Callable[[Raster], StoredScores]:
        """Return a function that gives the scores back, for the image when it has been opened again."""
        start, lengths, area_scale = self._file.seek(0, 2), [], stored.area_scale
        with report_write_errors(Path(tempfile.gettempdir())):
            for window in list_blocks(region):
                lengths += [self._file.write(zlib.compress(raster.read(window).tobytes(), 1)) for raster in stored[:3]]
            self._file.flush()

        def restore(image: Raster) -> StoredScores:
            restored, remaining = StoredScores.allocate(image, self._schema, area_scale), iter(lengths)
            self._file.seek(start)
            for window in list_blocks(region):
                for raster in restored[:3]:
                    values = np.frombuffer(zlib.decompress(self._file.read(next(remaining))), raster.dtype)
                    raster.write(window, values.reshape(window.size))
            return restored

        return restore
