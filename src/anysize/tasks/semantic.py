"""Semantic predictions in the dataset's original mask values, as files and in memory."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anysize.drawing.overlays import draw_classes
from anysize.drawing.pictures import LabelPreview, overlay_size, render_image, shrink_to_fit
from anysize.formats.class_masks import MaskEncoder
from anysize.formats.export import ImageResult
from anysize.geometry import Window
from anysize.io.output_record import PredictedPlane
from anysize.io.views import MappedRaster
from anysize.io.write import Write
from anysize.methods.pixels import ScoreBlock, SemanticPrediction, to_probabilities
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.raster import ArrayRaster, Raster
from anysize.structures.traits import SEMANTIC
from anysize.tasks.object_table import OBJECT_TABLES, ObjectTable, measure_regions, write_object_tables
from anysize.tasks.output_files import OutputFiles, Series
from anysize.tasks.ranking import ranking_lines
from anysize.tasks.result import MeasuredResult
from anysize.tasks.writer import Lines, SpooledLines, Writer
from anysize.tiling.regions import Regions, find_background, make_class_raster


def get_data_settings(schema: Schema) -> dict[str, Any]:
    listed = [(value, entry.name) for entry in schema.classes for value in (entry.value, *entry.aliases)]
    return {"classes": [value for value, _ in listed], "names": [name for _, name in listed], "ignore": schema.ignore}


class SemanticWriter(Writer):
    """Writes a mask for each input, block by block, and measures its connected regions."""

    traits = SEMANTIC
    tables = unlisted_tables = OBJECT_TABLES

    def _task_endings(self, series: Series) -> list[str]:
        return series.raster_endings

    def write(self, prediction: SemanticPrediction, plane: PredictedPlane, files: OutputFiles) -> Lines:
        image, whole = prediction.image, Window.of(prediction.image.size)
        encoder = MaskEncoder(self.schema, image)
        preview = LabelPreview(whole, overlay_size(image.size)) if self.outputs.overlay else None
        classes = make_class_raster(image.size, self.schema)
        prediction.start_measuring_uncertainty()
        with ExitStack() as stack:
            mask = files.open_labels(
                "mask", image, encoder.channels, encoder.dtype, nodata=encoder.nodata, palette=encoder.palette
            )
            write_mask = stack.enter_context(mask)
            on_scores = None
            if self.outputs.scores:
                write_scores = stack.enter_context(files.open_scores(image, self.schema.names))
                on_scores = partial(_write_probabilities, prediction, write_scores)
            for window, indices in prediction.label_blocks(on_scores=on_scores):
                classes.write(window, indices)
                write_mask(window, encoder.encode(indices))
                if preview:
                    preview.add(window, indices)
        if preview:
            picture = render_image(image, whole, overlay_size(image.size))
            files.write_overlay(image, draw_classes(picture, preview.indices, self.schema))
        regions = Regions(classes, find_background(self.schema))
        table = measure_regions(regions, image, self.schema)
        indices_raster = MappedRaster(classes, lambda values: values.astype(np.int16))
        result = ImageResult(image, Labels(semantic=indices_raster), plane, rows=table.rows, regions=regions.blocks)
        return table.lines() | ranking_lines(image, prediction.uncertainty) | self.export(result, files)

    def write_tables(self, planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
        return write_object_tables(planes, folder)


def _write_probabilities(prediction: SemanticPrediction, write: Write, block: ScoreBlock) -> None:
    """Write a block's probabilities. Unwritten blocks read as nodata."""
    is_nodata = block.labels == IGNORE
    if not is_nodata.all():
        probabilities = prediction.probabilities(block.scores).permute(1, 2, 0).cpu().numpy()
        probabilities[is_nodata] = np.nan
        write(block.window, probabilities)


@dataclass(frozen=True, eq=False)
class SemanticResult(MeasuredResult):
    """One image's prediction, at the original image size. Its `table()` lists the classes' connected regions."""

    _kind = "a semantic"

    labels: np.ndarray
    """(H, W) in the dataset's original values, or (H, W, 3) if those are colours."""
    indices: np.ndarray = field(repr=False)
    """(H, W) int16 indices into `schema.classes`, with -1 where the image has no data."""
    schema: Schema = field(repr=False)
    nodata: int | None
    """The value of `labels` where the image has no data."""
    scores: np.ndarray | None = field(repr=False)
    """If requested, the network's (K, H, W) float32 outputs (mmsegmentation's `seg_logits`). They are
    logits, or Mask2Former's non-negative scores, or mean probabilities after test-time augmentation."""
    _image: Raster = field(repr=False)
    _are_logits: bool = field(repr=False)

    @classmethod
    def from_prediction(cls, prediction: SemanticPrediction, *, scores: bool) -> "SemanticResult":
        image, schema = prediction.image, prediction.schema
        indices = np.empty(image.size, np.int16)
        values = np.empty((len(schema.classes) if scores else 0, *image.size), np.float32)

        def store(block: ScoreBlock) -> None:
            values[:, *block.window.slices] = block.scores.cpu().numpy()

        for window, labels in prediction.label_blocks(on_scores=store if scores else None):
            indices[window.slices] = labels
        encoder, class_scores = MaskEncoder(schema, image), values if scores else None
        return cls(encoder.encode(indices), indices, schema, encoder.nodata, class_scores, image, prediction.are_logits)

    @property
    def probabilities(self) -> np.ndarray | None:
        """The `scores` as (K, H, W) probabilities, which sum to one at each pixel."""
        if self.scores is None:
            return None
        return to_probabilities(torch.from_numpy(self.scores), self._are_logits).numpy()

    def overlay(self, longest: int | None = None) -> np.ndarray:
        """Return the labels drawn over the image as (H, W, 3) uint8 RGB, shrunk so that no side exceeds `longest`."""
        whole = Window.of(self._image.size)
        size = shrink_to_fit(whole.size, longest or max(whole.size))
        preview = LabelPreview(whole, size)
        preview.add(whole, self.indices)
        return draw_classes(render_image(self._image, whole, size), preview.indices, self.schema)

    def _measure(self) -> ObjectTable:
        return measure_regions(
            Regions(ArrayRaster(self.indices), find_background(self.schema)), self._image, self.schema
        )
