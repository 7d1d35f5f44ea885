"""Preparing the prediction for one plane, so that it can be linked with others."""

from dataclasses import replace

import numpy as np

from anysize.analysis.linking.tracks import WEAK_SHARE
from anysize.analysis.linking.volumes import separate
from anysize.io.calibration import Calibration
from anysize.methods.objects import InstancePrediction
from anysize.structures.boxes import box_areas
from anysize.structures.objects import Objects

ROW = "row"


def list_linkable(prediction: InstancePrediction, candidates: Objects) -> Objects:
    """Return a plane's candidates without their overlaps, and with their rows in the column `ROW`.

    Those that count get the masks that they have in a single image. The others get the pixels that are left, since
    they may be the faint end of a 3D object, or a poor view of a tracked one.
    """
    separated = divide_pixels(candidates, ~prediction.find_counted(candidates))
    return separated[prediction.find_large(separated)]


def divide_pixels(objects: Objects, is_weak: np.ndarray) -> Objects:
    """Give each shared pixel to the object with the smaller box, or to the earlier of two with equal box areas.

    Those that are weak, by (N,) bools, come after all others. The rows that remain keep their order, and are in `ROW`.
    """
    order = np.lexsort((np.where(is_weak, 0, box_areas(objects.boxes)), is_weak))
    numbered = replace(objects, columns={**objects.columns, ROW: np.arange(len(objects))})
    separated = separate(numbered[order], is_weak[order])
    return separated[np.argsort(separated.columns[ROW])]


def list_trackable(prediction: InstancePrediction, candidates: Objects) -> Objects:
    """Return those of `list_linkable` that a tracker may use."""
    assert candidates.scores is not None
    # The candidates are sorted by score, so dropping the last ones changes no row.
    count = np.count_nonzero(candidates.scores >= WEAK_SHARE * prediction.settings.score_threshold)
    return list_linkable(prediction, candidates[:count])


def take_min_voxels(prediction: InstancePrediction) -> float:
    """Return `--min-area` in voxels, and lift it from the slice, since it applies to whole objects."""
    limit, prediction.min_area = prediction.min_area, None
    return 0.0 if limit is None else Calibration.of(prediction.image).count_voxels(limit)
