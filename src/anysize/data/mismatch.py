"""Noticing labels that fit another image far better than their own, as after a wrong renaming."""

from collections import defaultdict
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
_LABEL_SIDE = 4 * THUMBNAIL_SIDE
_MIN_FIT = 0.45
_FAR_BETTER = 4


def find_mismatched_labels(images: Sequence[SurveyedImage], reader: LabelReader) -> list[Finding]:
    """Compare the labels of a few suspects with the thumbnails of all images. The cost is linear."""
    images = [
        image
        for image in dict.fromkeys(images)
        if image.statistics.thumbnail is not None and max(image.record.size) <= MAX_READ_SIDE
    ]
    if len(images) < 2 or reader.schema.keypoints:
        return []
    thumbnails = np.stack([image.statistics.thumbnail for image in images if image.statistics.thumbnail is not None])
    if not (suspects := _find_suspects(images, thumbnails, reader.schema.background)):
        return []
    details = np.concatenate([describe_details(part) for part in np.array_split(thumbnails, len(images) // 1024 + 1)])

    def read_labels(position: int) -> np.ndarray:
        labels = reader.open_class_indices(images[position].record)[1]
        return ResizedRaster(labels, (_LABEL_SIDE, _LABEL_SIDE)).read()[:, :, 0]

    found = {}
    for position in suspects:
        with suppress(InputError):
            labels = read_labels(position)
            fits = measure_fit(labels, details)
            best = int(fits.argmax())
            if fits[best] < max(_MIN_FIT, _FAR_BETTER * fits[position]):
                continue
            # Simple shapes fit some image by chance, but that image's labels then fit it at least as well.
            other = read_labels(best)
            if np.array_equal(labels, other) or 2 * measure_fit(other, details[best : best + 1])[0] < fits[best]:
                found[images[position].record.name] = images[best].record.name
    if not found:
        return []
    name, better = next(iter(found.items()))
    message = (
        f"The labels of {name} fit {better} far better than their own image. That holds for {len(found)} of the "
        f"{len(suspects)} images whose labels fit worst. Check that the files are named correctly."
    )
    return [Finding("warning", message, tuple(found))]


def _find_suspects(images: Sequence[SurveyedImage], thumbnails: np.ndarray, background: int | None) -> list[int]:
    """Return the images whose classes stand out least in the usual way, by the grey levels at their sampled pixels."""
    contrasts: dict[int, dict[int, float]] = defaultdict(dict)
    means = thumbnails.mean(axis=(1, 2))
    for position, image in enumerate(images):
        record = image.record
        if classes := [index for index in record.class_locations if index != background]:
            points = [record.class_locations[index] for index in classes]
            lengths = [len(part) for part in points]
            cells = (np.concatenate(points) * THUMBNAIL_SIDE // record.size).astype(np.intp).clip(0, THUMBNAIL_SIDE - 1)
            sums = np.bincount(np.repeat(np.arange(len(classes)), lengths), thumbnails[position][tuple(cells.T)])
            for index, total, length in zip(classes, sums.tolist(), lengths, strict=False):
                contrasts[index][position] = total / max(length, 1) - means[position]
    agreement, expected = np.zeros(len(images)), np.zeros(len(images))
    for by_position in contrasts.values():
        positions, values = list(by_position), np.array(list(by_position.values()))
        usual = values.mean()
        agreement[positions] += values * usual
        expected[positions] += usual**2
    scores = agreement / np.maximum(expected, 1e-9)
    order = [position for position in np.argsort(scores, kind="stable").tolist() if expected[position]]
    # If all labels are misplaced, none is unusual. So a few are always compared.
    return order[: np.clip(np.count_nonzero(scores[order] < 0.5), _MIN_SUSPECTS, _MAX_SUSPECTS)]
