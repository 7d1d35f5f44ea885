"""Training without a shift that all keypoint labels share, such as that of a tool which counts pixels from 1.

Under flips and rotations such a shift is noise in the targets. A network can still memorise it on the training images,
and its points then lie differently on frames that resemble those than on new ones. So once validation has measured
the shift, it is taken off the targets. Prediction adds it again, as `keypoints.calibrated_shift`.
"""

from dataclasses import replace

from anysize.structures.labels import Labels, Sample
from anysize.training.state import RunState

_EARLIEST, _LATEST = 0.1, 0.6
"""Shares of the budget. Before the first, points are too imprecise, and after the second, too few steps are left."""


def adopt_label_shift(state: RunState) -> None:
    """Take the shift from the last validation, once. Taken each time, the validation images' own bias would add up."""
    if state.label_shift == (0, 0) and _EARLIEST <= state.done <= _LATEST:
        x, y = state.last_calibration.get("keypoints.calibrated_shift", (0.0, 0.0))
        state.label_shift = x, y


def remove_label_shift(sample: Sample, shift: tuple[float, float]) -> Labels:
    """Return the sample's labels without `shift`, which is (x, y) in the pixels of the source image."""
    objects = sample.labels.objects
    if shift == (0, 0) or objects is None or objects.keypoints is None:
        return sample.labels
    positions = objects.keypoints.positions - sample.transform.matrix[:2, :2] @ shift
    return replace(sample.labels, objects=replace(objects, keypoints=replace(objects.keypoints, positions=positions)))
