"""One image's keypoints in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from anysize.geometry import Transform, Window
from anysize.methods.heatmaps import KeypointPrediction
from anysize.methods.peaks import Peaks
from anysize.structures import Schema
from anysize.structures.raster import Raster
from anysize.tasks.keypoints import coco
from anysize.tasks.keypoints.drawing import draw_peaks
from anysize.tasks.picture import fitted, picture


@dataclass(frozen=True, eq=False, repr=False)
class KeypointResult:
    """The points that reach the score threshold: by heatmap, then from the highest score down."""

    schema: Schema
    heatmaps: np.ndarray | None
    """If asked for, (K, H, W) float32 from 0 to 1; NaN where the image has no data."""
    _peaks: Peaks
    _image: Raster
    _one_object: bool

    @classmethod
    def of(cls, prediction: KeypointPrediction, *, heatmaps: bool = False) -> "KeypointResult":
        planes = None
        if heatmaps:
            planes = np.empty((len(prediction.schema.classes), *prediction.image.size), np.float32)
            for window, heat in prediction.heatmaps():
                planes[:, *window.slices] = heat
        peaks = prediction.peaks(prediction.settings.least_score)
        return cls(prediction.schema, planes, peaks, prediction.image, prediction.one_object)

    def __len__(self) -> int:
        return len(self._peaks)

    def __repr__(self) -> str:
        return f"KeypointResult({len(self)} points)"

    @property
    def points(self) -> np.ndarray:
        """(N, 2) float64 as (x, y) in the image's own pixels; the middle of the top left pixel is (0, 0)."""
        return self._peaks.positions - 0.5

    @property
    def names(self) -> list[str]:
        known = self.schema.names
        return [known[channel] for channel in self._peaks.channels]

    @property
    def scores(self) -> np.ndarray:
        """(N,) from 0 to 1."""
        return self._peaks.scores

    def annotations(self) -> list[dict[str, Any]]:
        """As in `predictions.json`, without the ids."""
        return list(self.iter_annotations())

    def iter_annotations(self) -> Iterator[dict[str, Any]]:
        assert self.schema.keypoints is not None
        return coco.annotations(self._peaks, self.schema.keypoints, one_object=self._one_object)

    def overlay(self, longest: int | None = None) -> np.ndarray:
        """The points and skeleton drawn over the image, (H, W, 3) uint8 RGB, shrunk to a `longest` side if given."""
        size = self._image.size
        shown = Transform.identity(size).resize(fitted(size, longest or max(size)))
        return draw_peaks(picture(self._image, Window.of(size), shown.canvas), self._peaks.moved(shown), self.schema)
