"""Noticing labels that fit another image far better than their own, as after a wrong renaming."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from anysize.data.statistics import THUMBNAIL_SIDE
from anysize.data.survey import LabelReader, SurveyedImage
from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.masks.comparing import MAX_READ_SIDE, describe_details, measure_fit
from anysize.io.views import ResizedRaster

_MIN_SUSPECTS, _MAX_SUSPECTS = 4, 16
_MAX_CANDIDATES = 512
_LABEL_SIDE = 4 * THUMBNAIL_SIDE
_MIN_FIT = 0.45
_FAR_BETTER = 4


def find_mismatched_labels(images: Sequence[SurveyedImage], reader: LabelReader) -> list[Finding]:
    """Compare the labels of a few suspects with the thumbnails of other images. The cost is linear."""
    images = [
        image
        for image in dict.fromkeys(images)
        if image.statistics.thumbnail is not None and max(image.record.size) <= MAX_READ_SIDE
    ]
    if len(images) < 2 or reader.schema.keypoints:
        return []
    thumbnails = np.stack([image.statistics.thumbnail for image in images if image.statistics.thumbnail is not None])
    order, unusual = _rank_by_contrast(images, thumbnails, reader.schema.background)
    # If all labels are misplaced, none is unusual. So a few are always compared.
    if not (suspects := order[: min(max(unusual, _MIN_SUSPECTS), _MAX_SUSPECTS)]):
        return []
    # The right image is likely to fit its own labels badly too, or to be next in the order of names.
    neighbours = {(position + step) % len(images) for position in suspects for step in (-1, 1)}
    candidates = sorted({*order[:_MAX_CANDIDATES], *neighbours})
    details = dict(zip(candidates, describe_details(thumbnails[candidates]), strict=True))
    all_details = np.stack(list(details.values()))

    def read_labels(position: int) -> np.ndarray:
        labels = reader.open_class_indices(images[position].record)[1]
        reader.unload(images[position].record)
        return ResizedRaster(labels, (_LABEL_SIDE, _LABEL_SIDE)).read()[:, :, 0]

    found = {}
    for position in suspects:
        with suppress(InputError):
            labels = read_labels(position)
            fits = dict(zip(candidates, measure_fit(labels, all_details).tolist(), strict=True))
            best = max(fits, key=fits.__getitem__)
            if fits[best] < max(_MIN_FIT, _FAR_BETTER * fits[position]):
                continue
            # Simple shapes fit some image by chance, but that image's labels then fit it at least as well.
            other = read_labels(best)
            if np.array_equal(labels, other) or 2 * measure_fit(other, details[best][None])[0] < fits[best]:
                found[images[position].record.name] = images[best].record.name
    if not found:
        return []
    name, better = next(iter(found.items()))
    message = (
        f"The labels of {name} fit {better} far better than their own image. That holds for {len(found)} of the "
        f"{len(suspects)} images whose labels fit worst. Check that the files are named correctly."
    )
    return [Finding("warning", message, tuple(found))]


def _rank_by_contrast(
    images: Sequence[SurveyedImage], thumbnails: np.ndarray, background: int | None
) -> tuple[list[int], int]:
    """Order the images that have objects by how much their classes stand out in the usual way, the least first.

    Also return how many of them reach less than half of the usual contrast. Only the sampled pixels are looked at.
    """
    # Each row is one class in one image.
    rows = [
        (position, index, points)
        for position, image in enumerate(images)
        for index, points in image.record.class_locations.items()
        if index != background and len(points)
    ]
    if not rows:
        return [], 0
    row_positions, row_classes, row_points = zip(*rows, strict=True)
    positions, classes = np.array(row_positions), np.array(row_classes)
    lengths = np.fromiter(map(len, row_points), np.intp)
    owners = np.repeat(positions, lengths)
    scales = THUMBNAIL_SIDE / np.array([image.record.size for image in images], np.float32)
    cells = (np.concatenate(row_points, dtype=np.float32) * scales.take(owners, axis=0)).astype(np.int16)
    cells = cells.clip(0, THUMBNAIL_SIDE - 1)
    sums = np.add.reduceat(thumbnails[owners, cells[:, 0], cells[:, 1]], np.cumsum(lengths) - lengths, dtype=np.int64)
    contrasts = sums / lengths - thumbnails.mean(axis=(1, 2), dtype=np.float32)[positions]
    usual = (np.bincount(classes, contrasts) / np.maximum(np.bincount(classes), 1))[classes]
    expected = np.bincount(positions, usual**2, len(images))
    scores = np.bincount(positions, contrasts * usual, len(images)) / np.maximum(expected, 1e-9)
    order = [position for position in np.argsort(scores, kind="stable").tolist() if expected[position]]
    return order, int(np.count_nonzero(scores[order] < 0.5))
