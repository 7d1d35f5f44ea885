"""Noticing labels that are probably scribbles, or outline only some objects. A few windows of a few images are read."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from anysize.data.appearance import Appearance, MarkedPixels, dilate, erode
from anysize.data.dataset import Dataset, Record
from anysize.data.partial import choose_step, list_object_locations, place_windows, read_example
from anysize.errors import InputError
from anysize.formats.masks.class_table import is_background
from anysize.formats.settings import DataSettings
from anysize.structures.traits import TASK_TRAITS

_MAX_LABELLED_IMAGES = 200
"""Nobody who has labelled more images is still making a start."""
_MAX_MARKED_SHARE = 0.3
_VOTERS = 3
_SIDE = 192
_MIN_LOOKALIKES, _MANY_LOOKALIKES = 4, 10
_FEW_IMAGES = 10
_MIN_RECALL = 0.7
_STROKE_SHAPE = 7
"""A stroke's area is at least this many times the square of its half width. For a disc, the factor is pi."""
_COMPLETE = "--set data.coverage=complete"


class CoverageDoubt(NamedTuple):
    cause: str
    remedy: str


def find_coverage_doubt(
    dataset: Dataset, settings: DataSettings, *, may_change_task: bool = True
) -> CoverageDoubt | None:
    """Say why the unmarked pixels are probably not all background, unless `data.coverage` has settled that."""
    traits, background, names = TASK_TRAITS[dataset.task], dataset.schema.background, dataset.schema.names
    # An empty `data.ignore` is the answer to a question of whether the unmarked pixels are unlabelled.
    if settings.coverage or settings.ignore == () or settings.label_rules == 1 or not traits.wants_masks:
        return None
    all_records = [record for records in dataset.splits.values() for record in records]
    if traits.class_masks:
        pixels = sum(dataset.survey.class_pixels.values())
        if background is None or np.take(pixels, background) < (1 - _MAX_MARKED_SHARE) * np.sum(pixels):
            return None
    records = [record for record in all_records if record.class_locations.keys() - {background}]
    records = list(
        {record.ref: record for record in records if len(list_object_locations(record, background))}.values()
    )
    if not 0 < len(records) <= _MAX_LABELLED_IMAGES:
        return None
    step, voters = choose_step(dataset), records[:: max(len(records) // _VOTERS, 1)][:_VOTERS]

    @cache
    def read(record: Record) -> MarkedPixels:
        window = next(place_windows(record, background, step, _SIDE))
        return read_example(*dataset.open(record), window, step, background)

    def vote(test: Callable[[MarkedPixels], int]) -> tuple[Record, int] | None:
        """Return the first image that passes, with its result, if most do, or if one of a few has many lookalikes."""
        passed = []
        for seen, record in enumerate(voters, 1):
            with suppress(InputError):  # Training reports a file that has become unreadable.
                if result := test(read(record)):
                    passed.append((record, result))
                if result >= _MANY_LOOKALIKES and len(records) <= _FEW_IMAGES:
                    return record, result
            if 2 * len(passed) > len(voters) or 2 * (seen - len(passed)) >= len(voters):
                break
        return passed[0] if 2 * len(passed) > len(voters) else None

    marked = [name for index, name in enumerate(names) if index != background]
    has_drawn_background = any(map(is_background, marked))
    if (len(marked) > 1 or traits.object_masks) and (
        found := vote(lambda example: _are_scribbles(example, has_drawn_background, len(marked)))
    ):
        cause = (
            f"the labels of {found[0].name} look like scribbles: they are thin strokes, and most pixels are unmarked"
        )
        option = "--set data.coverage=scribbles"
        remedy = f"If they are scribbles, add {option}."
        if traits.object_masks and len(marked) > 1 and may_change_task:
            remedy = (
                f"If they are scribbles on regions, add --task semantic {option}. "
                f"If each runs along one object, add --task instance {option}."
            )
        return CoverageDoubt(cause, f"{remedy} If the unmarked pixels are background, add {_COMPLETE}.")
    if found := vote(_count_lookalikes):
        cause = (
            f"only some objects seem to be labelled: {found[0].name} has at least {found[1]} unmarked regions that "
            "look like the labelled ones"
        )
        remedy = (
            f"If they are unlabelled objects, add --set data.coverage=partial. If they are background, add {_COMPLETE}."
        )
        return CoverageDoubt(cause, remedy)
    return None


class _Region(NamedTuple):
    area: int
    half_width: float
    pixels: np.ndarray
    """Flat indices."""
    is_stroke: bool
    """Whether it is long, and about equally wide all along."""


def _list_regions(mask: np.ndarray) -> Iterator[_Region]:
    count, ids = cv2.connectedComponents(mask.astype(np.uint8))
    depths = cv2.distanceTransform(np.pad(mask.astype(np.uint8), 1), cv2.DIST_L2, 3)[1:-1, 1:-1].ravel()
    pixels = np.flatnonzero(mask)
    pixels = pixels[np.argsort(ids.ravel()[pixels], kind="stable")]
    for part in np.split(pixels, np.cumsum(np.bincount(ids.ravel())[1:-1])) if count > 1 else ():
        half_width = float(depths[part].max())
        is_stroke = len(part) >= _STROKE_SHAPE * half_width**2 and depths[part].mean() >= 0.42 * half_width
        yield _Region(len(part), half_width, part, bool(is_stroke))


def _are_scribbles(example: MarkedPixels, has_drawn_background: bool, classes: int) -> bool:
    """Whether the labels are thin, and yet follow no edge of the image, as the labels of vessels or cracks would."""
    marks, regions = example.is_object, list(_list_regions(example.is_object))
    if not regions or marks.mean() > _MAX_MARKED_SHARE:
        return False
    stroke_share = sum(region.area for region in regions if region.is_stroke) / marks.sum()
    if has_drawn_background or stroke_share < 0.75:
        return has_drawn_background and stroke_share > 0.25
    # With one class, long lines are roads, roots or fibres, and not strokes along objects.
    if classes == 1 and np.median([region.area / (2 * region.half_width) for region in regions]) > _SIDE / 4:
        return False
    smooth = cv2.GaussianBlur(example.pixels.mean(axis=2), (0, 0), 1)
    slopes = cv2.magnitude(*(cv2.Sobel(smooth, -1, x, 1 - x) for x in (0, 1)))
    near = dilate(marks, 1 if np.median([region.half_width for region in regions]) > 2 else 0)
    around = dilate(marks, 6) & ~near
    return around.any() and slopes[near].mean() < (1.1 if classes > 1 else 0.95) * slopes[around].mean()


def _count_lookalikes(example: MarkedPixels) -> int:
    """Count the unmarked regions with the look and the size of the labelled ones. Return 0 if they are few."""
    labelled = [region for region in _list_regions(example.is_object) if region.half_width >= 2]
    if not labelled or example.is_object.mean() > _MAX_MARKED_SHARE:
        return 0
    if (appearance := Appearance.fit([example], samples=400, units=32, folds=1)) is None:
        return 0
    scores = appearance.score(example.pixels)
    is_similar = dilate(erode(scores > appearance.boundary, 1), 1)
    # Unless the classifier finds the labelled objects and their outlines, what else it finds means nothing.
    rim = dilate(example.is_object, 3) & ~dilate(example.is_object, 1)
    if is_similar[example.is_object].mean() < _MIN_RECALL or not rim.any() or is_similar[rim].mean() > 0.25:
        return 0
    area, half_width = np.median([region[:2] for region in labelled], axis=0)
    typical_score = np.median(scores[example.is_object])
    lookalikes = [
        region
        for region in _list_regions(is_similar & example.is_unmarked & ~dilate(example.is_object, 2))
        if 0.4 * area <= region.area <= 8 * area
        and 0.6 * half_width <= region.half_width <= 2 * half_width
        and np.median(scores.ravel()[region.pixels]) > (typical_score + appearance.boundary) / 2
    ]
    is_much = sum(region.area for region in lookalikes) >= 0.4 * example.is_object.sum()
    return len(lookalikes) if is_much and len(lookalikes) >= _MIN_LOOKALIKES else 0
