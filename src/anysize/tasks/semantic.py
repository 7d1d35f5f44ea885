"""Semantic predictions in the dataset's own mask values, as files and in memory."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anysize.drawing.overlays import draw_classes
from anysize.drawing.pictures import LabelPreview, overlay_size, render_image
from anysize.geometry import Window
from anysize.io.open import is_tiff
from anysize.io.output_record import SCORES_ENDING, Role
from anysize.io.write import Write, fits_png, raster_writer
from anysize.methods.pixels import SemanticPrediction, to_probabilities
from anysize.structures import IGNORE, Schema
from anysize.structures.raster import Raster
from anysize.tasks.writer import Writer, WrittenFiles, open_scores_file, write_overlay


def get_data_settings(schema: Schema) -> dict[str, Any]:
    return {"classes": [entry.value for entry in schema.classes], "names": schema.names, "ignore": schema.ignore}


class _MaskEncoder:
    """Turns class indices into the values of the user's masks. Nodata gets a value that no class uses."""

    def __init__(self, schema: Schema, image: Raster) -> None:
        values = schema.raw_values()
        self.nodata = _choose_nodata(schema, image.nodata) if image.may_have_nodata else None
        fill = self.nodata or 0
        self.dtype = np.promote_types(values.dtype, np.min_scalar_type(fill))
        # IGNORE is -1, so it picks the last row.
        self._table = np.concatenate([values, np.full((1, *values.shape[1:]), fill)]).astype(self.dtype)
        self.channels = 3 if schema.encoding == "colours" else 1
        self.palette = None
        if schema.encoding == "palette" and self.dtype == np.uint8:
            self.palette = np.zeros((256, 3), np.uint8)
            self.palette[values] = schema.colours()

    def encode(self, indices: np.ndarray) -> np.ndarray:
        """Map class indices (h, w) to values (h, w) or to colours (h, w, 3)."""
        return self._table[indices]


def _choose_nodata(schema: Schema, image_nodata: float | None) -> int:
    """Return the first value that no class uses among the ignore values, the image's nodata value, 255, 254 ..."""
    values = schema.raw_values()
    limits = np.iinfo(values.dtype)
    taken = set(values.ravel().tolist())
    preferred = [value for value in schema.ignore if isinstance(value, int)]
    if image_nodata is not None and limits.min <= image_nodata <= limits.max and image_nodata == int(image_nodata):
        preferred.append(int(image_nodata))
    if schema.encoding == "colours" and len(taken) == 256:
        # Every byte occurs in some colour. Nodata is written as a grey, so it is enough to avoid the greys.
        taken = {int(colour[0]) for colour in values if len(set(colour)) == 1}
    return next(value for value in chain(preferred, range(255, -1, -1), range(65535, 255, -1)) if value not in taken)


class SemanticWriter(Writer):
    """Writes a mask for each input, block by block."""

    def _main_endings(self, source: Path) -> list[str]:
        return [".tif"] if is_tiff(source) else [".png", ".tif"]

    def write(self, prediction: SemanticPrediction, source: Path, stem: Path) -> WrittenFiles:
        image, whole = prediction.image, Window.of(prediction.image.size)
        encoder = _MaskEncoder(self.schema, image)
        is_png = not is_tiff(source) and fits_png(image.size, encoder.dtype)
        path = Path(f"{stem}.png" if is_png else f"{stem}.tif")
        files: dict[Path, Role] = {path: "mask"}
        preview = LabelPreview(whole, overlay_size(image.size)) if self.outputs.overlay else None
        options: dict[str, Any] = {"georeference": image.georeference, "nodata": encoder.nodata}
        with ExitStack() as stack:
            write_mask = stack.enter_context(
                raster_writer(path, image.size, encoder.channels, encoder.dtype, palette=encoder.palette, **options)
            )
            blocks = prediction.label_blocks()
            if self.outputs.scores:
                scores_path = Path(f"{stem}{SCORES_ENDING}")
                files[scores_path] = "view"
                write_scores = stack.enter_context(open_scores_file(scores_path, image, self.schema.names))
                blocks = _write_probabilities(prediction, write_scores)
            for window, indices in blocks:
                write_mask(window, encoder.encode(indices))
                if preview:
                    preview.add(window, indices)
        if preview:
            picture = render_image(image, whole, overlay_size(image.size))
            files[write_overlay(stem, draw_classes(picture, preview.indices, self.schema))] = "view"
        return WrittenFiles(files)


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
    """One image's prediction, at the image's own size."""

    labels: np.ndarray
    """(H, W) in the dataset's own values, or (H, W, 3) if those are colours."""
    indices: np.ndarray = field(repr=False)
    """(H, W) int16 indices into `schema.classes`, with -1 where the image has no data."""
    schema: Schema = field(repr=False)
    nodata: int | None
    """The value of `labels` where the image has no data."""
    scores: np.ndarray | None = field(repr=False)
    """If they were asked for, the network's (K, H, W) float32 outputs (mmsegmentation's `seg_logits`). They are
    logits, or Mask2Former's non-negative scores, or mean probabilities after test-time augmentation."""
    _image: Raster = field(repr=False)
    _are_logits: bool = field(repr=False)

    @classmethod
    def of(cls, prediction: SemanticPrediction, *, scores: bool) -> "SemanticResult":
        image, schema = prediction.image, prediction.schema
        if scores:
            indices = np.empty(image.size, np.int16)
            planes = np.empty((len(schema.classes), *image.size), np.float32)
            for block in prediction.blocks():
                indices[block.window.slices] = block.labels
                planes[:, *block.window.slices] = block.scores.cpu().numpy()
        else:
            indices, planes = prediction.to_labels().class_indices(), None
        encoder = _MaskEncoder(schema, image)
        return cls(encoder.encode(indices), indices, schema, encoder.nodata, planes, image, prediction.are_logits)

    @property
    def probabilities(self) -> np.ndarray | None:
        """The `scores` as (K, H, W) probabilities, which sum to one at each pixel."""
        return (
            None if self.scores is None else to_probabilities(torch.from_numpy(self.scores), self._are_logits).numpy()
        )

    def overlay(self) -> np.ndarray:
        """Return the labels drawn over the image, as (H, W, 3) uint8 RGB."""
        size = self._image.size
        return draw_classes(render_image(self._image, Window.of(size), size), self.indices, self.schema)
