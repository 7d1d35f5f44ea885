"""Comparing the objects of a z-stack in 3D."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anysize.analysis.linking import Volume
from anysize.metrics.sequences import Extents, KeptPlane, sum_overlaps
from anysize.structures.boxes import find_overlaps


class VolumePairs(NamedTuple):
    """The overlapping pairs of a predicted and a labelled object of one class, in row order."""

    rows: np.ndarray
    columns: np.ndarray
    ious: np.ndarray


class VolumeComparison(NamedTuple):
    predicted: Extents
    """By descending score. Those that are marked as crowd lie mostly outside the labelled region."""
    scores: np.ndarray
    truth: Extents
    masks: VolumePairs
    boxes: VolumePairs


def compare_volume(planes: Sequence[KeptPlane]) -> VolumeComparison:
    """Link the predicted masks of consecutive slices as `predict` does, and measure their IoUs with the labels."""
    volume = Volume([plane.predicted for plane in planes])
    numbers = volume.find_counted(0, planes[0].min_voxels)
    numbers = numbers[np.argsort(-volume.scores[numbers], kind="stable")]
    unlabelled = np.concatenate([plane.predicted.crowd * plane.predicted.pixel_counts() for plane in planes])
    chosen = replace(volume.list_objects(numbers), crowd=(2 * volume.sum_sections(unlabelled) > volume.voxels)[numbers])
    slices, true_slices = [volume.read_slice(z, chosen) for z in range(len(planes))], [plane.truth for plane in planes]
    predicted, truth = Extents.of(slices), Extents.of(true_slices)

    def list_pairs(
        rows: np.ndarray, columns: np.ndarray, shared: np.ndarray, sizes: np.ndarray, true_sizes: np.ndarray
    ) -> VolumePairs:
        unions = np.where(truth.crowd[columns], sizes[rows], sizes[rows] + true_sizes[columns] - shared)
        is_same_class = predicted.classes[rows] == truth.classes[columns]
        return VolumePairs(rows[is_same_class], columns[is_same_class], (shared / unions)[is_same_class])

    ids, true_ids, shared = sum_overlaps(zip(slices, true_slices, strict=True))
    masks = list_pairs(ids - 1, np.searchsorted(truth.ids, true_ids), shared, predicted.voxels, truth.voxels)
    rows, columns = find_overlaps(predicted.boxes[:, [0, 1, 3, 4]], truth.boxes[:, [0, 1, 3, 4]])
    first, second = predicted.boxes[rows], truth.boxes[columns]
    common = np.hstack([np.maximum(first, second)[:, :3], np.minimum(first, second)[:, 3:]])
    boxes = list_pairs(rows, columns, *map(_measure_boxes, (common, predicted.boxes, truth.boxes)))
    return VolumeComparison(predicted, volume.scores[numbers], truth, masks, boxes)


def _measure_boxes(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[:, 3:] - boxes[:, :3], 0).prod(axis=1)
