"""Preparing the prediction for one slice, so that the whole volume can be linked."""

from anysize.io.calibration import Calibration
from anysize.methods.objects import InstancePrediction


def take_min_voxels(prediction: InstancePrediction) -> float:
    """Return `--min-area` in voxels, and lift it from the slice, since it applies to whole objects."""
    limit, prediction.min_area = prediction.min_area, None
    return 0.0 if limit is None else Calibration.of(prediction.image).count_voxels(limit)
