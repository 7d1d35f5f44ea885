"""Streaming predictions into a confusion matrix, keeping pictures of the best and worst images."""

from functools import partial

import numpy as np

from anysize.data.dataset import Record
from anysize.geometry import Window
from anysize.methods.pixels import SemanticPrediction
from anysize.structures import IGNORE, Schema
from anysize.structures.raster import Raster
from anysize.tasks.examples import EXAMPLE_SIDE
from anysize.tasks.picture import fitted, picture
from anysize.tasks.scoring import Drawing, TallyScorer
from anysize.tasks.semantic.drawing import LabelPreview, draw_errors, draw_labels
from anysize.tasks.semantic.scores import SemanticScores, class_scores, mean_score


def count_pairs(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """(K, K) int64 counts of (truth, prediction) over the pixels where neither is IGNORE."""
    counted = (truth != IGNORE) & (predicted != IGNORE)
    pairs = truth[counted].astype(np.intp) * classes + predicted[counted]
    return np.bincount(pairs, minlength=classes * classes).astype(np.int64, copy=False).reshape(classes, classes)


class SemanticScorer(TallyScorer[np.ndarray]):
    """A tally is (2, N): the flat indices of the cells of an image's matrix that are not 0, and their counts."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self._schema = schema

    def _empty_matrix(self) -> np.ndarray:
        return np.zeros((len(self._schema.classes),) * 2, np.int64)

    def _measure(
        self, record: Record, prediction: SemanticPrediction, labels: Raster
    ) -> tuple[np.ndarray, float | None, Drawing]:
        size = fitted(record.region.size, EXAMPLE_SIDE)
        true_preview, predicted_preview = LabelPreview(record.region, size), LabelPreview(record.region, size)
        matrix = self._empty_matrix()
        for window, predicted in prediction.label_blocks(record.region):
            truth = labels.read(window)[:, :, 0]
            matrix += count_pairs(truth, predicted, len(matrix))
            true_preview.add(window, truth)
            predicted_preview.add(window, predicted)
        cells = np.flatnonzero(matrix)
        draw = partial(self._pictures, prediction.image, record.region, true_preview.labels, predicted_preview.labels)
        return np.stack([cells, matrix.flat[cells]]), mean_score(class_scores(matrix)["iou"]), draw

    def _pictures(
        self, image: Raster, region: Window, truth: np.ndarray, predicted: np.ndarray
    ) -> dict[str, np.ndarray]:
        shown = picture(image, region, (truth.shape[0], truth.shape[1]))
        return {
            "Labels": draw_labels(shown, truth, self._schema),
            "Prediction": draw_labels(shown, predicted, self._schema),
            "Errors": draw_errors(shown, truth, predicted),
        }

    def result(self) -> SemanticScores:
        matrix = self._empty_matrix()
        for cells, counts in self._tallies.values():
            matrix.flat[cells] += counts
        return SemanticScores(self._schema, matrix, self._per_image, self._extremes.by_heading())
