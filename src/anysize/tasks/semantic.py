"""Semantic predictions in the dataset's original mask values, as files and in memory."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from anysize.drawing.overlays import draw_classes
from anysize.drawing.pictures import LabelPreview, overlay_size, render_image
from anysize.formats.class_masks import MaskEncoder
from anysize.geometry import Window
from anysize.io.output_record import PredictedPlane
from anysize.io.write import Write
from anysize.methods.pixels import SemanticPrediction, to_probabilities
from anysize.structures import IGNORE, Schema
from anysize.structures.raster import Raster
from anysize.tasks.output_files import OutputFiles, Series
from anysize.tasks.writer import Lines, Writer


def get_data_settings(schema: Schema) -> dict[str, Any]:
    listed = [(value, entry.name) for entry in schema.classes for value in (entry.value, *entry.aliases)]
    return {"classes": [value for value, _ in listed], "names": [name for _, name in listed], "ignore": schema.ignore}


class SemanticWriter(Writer):
    """Writes a mask for each input, block by block."""

    def _task_endings(self, series: Series) -> list[str]:
        return series.raster_endings

    def write(self, prediction: SemanticPrediction, plane: PredictedPlane, files: OutputFiles) -> Lines:
        image, whole = prediction.image, Window.of(prediction.image.size)
        encoder = MaskEncoder(self.schema, image)
        preview = LabelPreview(whole, overlay_size(image.size)) if self.outputs.overlay else None
        with ExitStack() as stack:
            mask = files.open_labels(
                "mask", image, encoder.channels, encoder.dtype, nodata=encoder.nodata, palette=encoder.palette
            )
            write_mask = stack.enter_context(mask)
            blocks = prediction.label_blocks()
            if self.outputs.scores:
                write_scores = stack.enter_context(files.open_scores(image, self.schema.names))
                blocks = _write_probabilities(prediction, write_scores)
            for window, indices in blocks:
                write_mask(window, encoder.encode(indices))
                if preview:
                    preview.add(window, indices)
        if preview:
            picture = render_image(image, whole, overlay_size(image.size))
            files.write_overlay(image, draw_classes(picture, preview.indices, self.schema))
        return {}


def _write_probabilities(prediction: SemanticPrediction, write: Write) -> Iterator[tuple[Window, np.ndarray]]:
    """Write each block's probabilities, and yield its window and class indices. Unwritten blocks read as nodata."""
    for block in prediction.blocks():
        is_nodata = block.labels == IGNORE
        if not is_nodata.all():
            probabilities = prediction.probabilities(block.scores).permute(1, 2, 0).cpu().numpy()
            probabilities[is_nodata] = np.nan
            write(block.window, probabilities)
        yield block.window, block.labels


@dataclass(frozen=True, eq=False)
class SemanticResult:
    """One image's prediction, at the original image size."""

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
        if scores:
            indices = np.empty(image.size, np.int16)
            class_scores = np.empty((len(schema.classes), *image.size), np.float32)
            for block in prediction.blocks():
                indices[block.window.slices] = block.labels
                class_scores[:, *block.window.slices] = block.scores.cpu().numpy()
        else:
            indices, class_scores = prediction.to_labels().class_indices(), None
        encoder = MaskEncoder(schema, image)
        return cls(encoder.encode(indices), indices, schema, encoder.nodata, class_scores, image, prediction.are_logits)

    @property
    def probabilities(self) -> np.ndarray | None:
        """The `scores` as (K, H, W) probabilities, which sum to one at each pixel."""
        if self.scores is None:
            return None
        return to_probabilities(torch.from_numpy(self.scores), self._are_logits).numpy()

    def overlay(self) -> np.ndarray:
        """Return the labels drawn over the image, as (H, W, 3) uint8 RGB."""
        size = self._image.size
        return draw_classes(render_image(self._image, Window.of(size), size), self.indices, self.schema)
