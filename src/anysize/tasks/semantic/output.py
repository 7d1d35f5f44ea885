"""Predictions in the dataset's own values: as files, and in memory."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anysize.geometry import Size, Window
from anysize.io.open import is_tiff
from anysize.io.output_record import SCORES_ENDING
from anysize.io.write import Write, fits_png, raster_writer
from anysize.methods.pixels import SemanticPrediction, shares
from anysize.structures import IGNORE, Schema
from anysize.structures.raster import Raster, blocks
from anysize.tasks.picture import overlay_size, picture, write_overlay
from anysize.tasks.semantic.drawing import LabelPreview, draw_labels
from anysize.tasks.writing import Outputs, Writer, Written


class RawLabels:
    """Turns class indices into the values of the user's masks, with a spare value for gaps in the image."""

    def __init__(self, schema: Schema, image: Raster) -> None:
        values = schema.raw_values()
        self.nodata = _spare_value(schema, image.nodata) if image.may_have_gaps else None
        spare = self.nodata or 0
        self.dtype = np.promote_types(values.dtype, np.min_scalar_type(spare))
        # IGNORE is -1, so it picks the last row.
        self._table = np.concatenate([values, np.full((1, *values.shape[1:]), spare)]).astype(self.dtype)
        self.channels = 3 if schema.encoding == "colours" else 1
        self.palette = None
        if schema.encoding == "palette" and self.dtype == np.uint8:
            self.palette = np.zeros((256, 3), np.uint8)
            self.palette[values] = schema.colours()

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        """(h, w) indices to (h, w) values, or (h, w, 3) colours."""
        return self._table[indices]


def _spare_value(schema: Schema, nodata: float | None) -> int:
    """An ignore value, else the image's own nodata value, else the highest byte: the first that no class uses."""
    values = schema.raw_values()
    limits = np.iinfo(values.dtype)
    taken = set(values.ravel().tolist())
    preferred = [value for value in schema.ignore if isinstance(value, int)]
    if nodata is not None and limits.min <= nodata <= limits.max and nodata == int(nodata):
        preferred.append(int(nodata))
    if schema.encoding == "colours" and len(taken) == 256:
        taken = {int(colour[0]) for colour in values if len(set(colour)) == 1}
    return next(value for value in chain(preferred, range(255, -1, -1), range(65535, 255, -1)) if value not in taken)


def mask_ending(source: Path, size: Size, dtype: np.dtype) -> str:
    return ".png" if not is_tiff(source) and fits_png(size, dtype) else ".tif"


def write_prediction(prediction: SemanticPrediction, source: Path, stem: Path, outputs: Outputs) -> list[Path]:
    image, schema = prediction.image, prediction.schema
    raw = RawLabels(schema, image)
    whole = Window.of(image.size)
    paths = [Path(f"{stem}{mask_ending(source, image.size, raw.dtype)}")]
    preview = LabelPreview(whole, overlay_size(image.size)) if outputs.overlay else None
    with ExitStack() as files:
        options: dict[str, Any] = {"georeference": image.georeference, "nodata": raw.nodata, "palette": raw.palette}
        write_mask = files.enter_context(raster_writer(paths[0], image.size, raw.channels, raw.dtype, **options))
        labelled = prediction.label_blocks()
        if outputs.scores:
            paths.append(Path(f"{stem}{SCORES_ENDING}"))
            labelled = _writing_scores(prediction, files.enter_context(scores_writer(paths[1], image, schema.names)))
        for window, labels in labelled:
            write_mask(window, raw(labels))
            if preview:
                preview.add(window, labels)
    if preview:
        shown = picture(image, whole, overlay_size(image.size))
        paths.append(write_overlay(stem, _drawn_over(shown, preview.labels, schema)))
    return paths


def _writing_scores(prediction: SemanticPrediction, write: Write) -> Iterator[tuple[Window, np.ndarray]]:
    """`label_blocks`, with the probabilities written on the way. What is not written is nodata."""
    for block in prediction.blocks():
        if not (gaps := block.labels == IGNORE).all():
            planes = prediction.probabilities(block.scores).permute(1, 2, 0).cpu().numpy()
            planes[gaps] = np.nan
            write(block.window, planes)
        yield block.window, block.labels


def scores_writer(path: Path, image: Raster, names: Sequence[str]) -> AbstractContextManager[Write]:
    """For a float32 band of each name, in the image's place, with NaN in its gaps."""
    nodata = np.nan if image.may_have_gaps else None
    return raster_writer(
        path, image.size, len(names), np.float32, georeference=image.georeference, nodata=nodata, band_names=names
    )


def _drawn_over(shown: np.ndarray, labels: np.ndarray, schema: Schema) -> np.ndarray:
    """`draw_labels` in place, by blocks with a margin for the outlines, so that no second picture is held."""
    whole = Window(0, 0, *labels.shape)
    for block in blocks(whole, 512):
        near = Window.between(block.top - 1, block.left - 1, block.bottom + 1, block.right + 1).intersect(whole)
        drawn = draw_labels(shown[near.slices], labels[near.slices], schema)
        shown[block.slices] = drawn[block.relative_to(near).slices]
    return shown


class MaskWriter(Writer):
    def endings(self, source: Path) -> list[str]:
        masks = [".tif"] if is_tiff(source) else [".png", ".tif"]
        return [*masks, *self.view_endings()]

    def write(self, prediction: SemanticPrediction, source: Path, stem: Path) -> Written:
        mask, *views = write_prediction(prediction, source, stem, self.outputs)
        return Written({mask: "mask", **dict.fromkeys(views, "view")})


@dataclass(frozen=True, eq=False)
class SemanticResult:
    """One image's prediction, at the image's own size."""

    labels: np.ndarray
    """(H, W) in the dataset's own values; (H, W, 3) where those are colours."""
    indices: np.ndarray = field(repr=False)
    """(H, W) int16 indices into `schema.classes`; -1 where the image has no data."""
    schema: Schema = field(repr=False)
    nodata: int | None
    """What `labels` holds where the image has no data."""
    scores: np.ndarray | None = field(repr=False)
    """If asked for, (K, H, W) float32 as the network gives them (mmsegmentation's `seg_logits`): logits, or
    Mask2Former's non-negative scores. With test-time augmentation, mean probabilities."""
    _image: Raster = field(repr=False)
    _are_logits: bool = field(repr=False)

    @property
    def probabilities(self) -> np.ndarray | None:
        """`scores` as (K, H, W) shares that sum to one at each pixel."""
        return None if self.scores is None else shares(torch.from_numpy(self.scores), self._are_logits).numpy()

    def overlay(self) -> np.ndarray:
        """The labels drawn over the image, (H, W, 3) uint8 RGB."""
        size = self._image.size
        return draw_labels(picture(self._image, Window.of(size), size), self.indices, self.schema)


def collect_prediction(prediction: SemanticPrediction, *, scores: bool) -> SemanticResult:
    image, schema = prediction.image, prediction.schema
    indices = np.empty(image.size, np.int16)
    planes = np.empty((len(schema.classes), *image.size), np.float32) if scores else None
    if planes is None:
        for window, labels in prediction.label_blocks():
            indices[window.slices] = labels
    else:
        for block in prediction.blocks():
            indices[block.window.slices] = block.labels
            planes[:, *block.window.slices] = block.scores.cpu().numpy()
    raw = RawLabels(schema, image)
    return SemanticResult(raw(indices), indices, schema, raw.nodata, planes, image, prediction.are_logits)
