"""Choosing the images that a report shows, and keeping their pictures in bounded memory."""

import bisect
import math
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple, Self

import numpy as np

from anysize.drawing.pictures import EXAMPLE_SIDE
from anysize.drawing.scenes import Scene
from anysize.geometry import Window, scale_size
from anysize.methods.peaks import Peaks
from anysize.metrics.outcomes import Collector, Mistake, ScoredImage
from anysize.metrics.suspects import MIN_REPORTED_SCORE, SuspectCollector
from anysize.structures import Labels, Schema
from anysize.structures.boxes import box_areas, shared_box_areas
from anysize.structures.objects import Objects

_LIMITS = {"lowest": 16, "highest": 3, "misses": 12, "false_alarms": 12, "flagged": 20, "unflagged": 20, "suspect": 24}
"""How many images are kept from the top of each ranking."""
_MAX_CROPS = 4
_MIN_CROP_SIDE, _MAX_DETAIL_SIDE = 48, 320
_MIN_PIXELS_ACROSS_CROP = 16
_MAX_OBJECTS_IN_OVERVIEW = 400


class Example(NamedTuple):
    overview: Scene
    """The scored region or, if that has too many objects for a small picture, a part of it."""
    details: list[Scene]
    """Windows around some mistakes, if the overview does not show them at full resolution."""
    region: Window
    extent: tuple[int, ...] | None
    """The box around all labelled objects or points, if that is a small part of the region."""
    is_for_gallery: bool = True
    """False if the image was kept only as a suspect."""

    def find_crop(self, box: Sequence[float]) -> tuple[Scene, Window] | None:
        """Return the window around a box and the scene that shows it best, or None if none shows it well enough."""
        window = surround(box, self.region)
        scenes = [scene for scene in (self.overview, *self.details) if scene.window.intersect(window) == window]
        best = max(scenes, key=lambda scene: scene.scale, default=None)
        return (
            (best, window)
            if best and best.scale * max(window.size) >= min(_MIN_PIXELS_ACROSS_CROP, *window.size)
            else None
        )


def choose_cropped(mistakes: Sequence[Mistake]) -> list[Mistake]:
    """Return the few mistakes that get a crop: the first misses and false alarms in turn, each in a new place."""
    kinds = ([mistake for mistake in mistakes if mistake.kind == kind] for kind in ("miss", "false_alarm"))
    chosen: list[Mistake] = []
    for mistake in filter(None, chain(*zip_longest(*kinds))):
        box, earlier = np.array(mistake.box), np.reshape([other.box for other in chosen], (-1, 4))
        if (3 * shared_box_areas(box, earlier) < np.maximum(box_areas(box[None]), box_areas(earlier))).all():
            chosen.append(mistake)
        if len(chosen) == _MAX_CROPS:
            break
    return chosen


def surround(box: Sequence[float], region: Window) -> Window:
    """Return a square around a box (left, top, right, bottom), as far as `region` has room for one."""
    left, top, right, bottom = box
    side = max(math.ceil(1.4 * max(right - left, bottom - top)) + 16, _MIN_CROP_SIDE)
    return _centre_in(region, (side, side), (top + bottom) / 2, (left + right) / 2)


def _centre_in(region: Window, size: tuple[int, int], y: float, x: float) -> Window:
    height, width = min(size[0], region.height), min(size[1], region.width)
    top = min(max(round(y - height / 2), region.top), region.bottom - height)
    return Window(top, min(max(round(x - width / 2), region.left), region.right - width), height, width)


class ExampleCollector(Collector):
    """Keeps the images at the top of several rankings. `share` scales how many, since drawing them takes time."""

    def __init__(self, schema: Schema, suspects: SuspectCollector, share: float) -> None:
        self._schema, self._suspects = schema, suspects
        self._limits = {ranking: max(round(share * limit), 3) for ranking, limit in _LIMITS.items()}
        self._rankings: dict[str, list[tuple[float, str]]] = {ranking: [] for ranking in _LIMITS}
        """Each is sorted, and a lower value is more worth showing."""
        self._examples: dict[str, Example] = {}

    def _list_values(self, image: ScoredImage) -> dict[str, float]:
        """Return the image's value in each ranking that it belongs in."""
        outcome, values = image.outcome, dict[str, float]()
        if image.score is not None and outcome.is_positive:
            values |= {"lowest": image.score, "highest": -image.score}
        if outcome.missed:
            values["misses"] = -outcome.missed
        if outcome.false_alarms:
            values["false_alarms"] = -outcome.false_alarms
        # These two count scores below the threshold too, since validation may yet change it.
        scores = getattr(image.predicted, "scores", None)
        highest = outcome.score if scores is None or not len(scores) else float(scores.max())
        if not outcome.is_positive and (outcome.is_flagged or highest is not None):
            values["flagged"] = -(highest or 0.0)
        if outcome.is_positive and not outcome.is_flagged:
            values["unflagged"] = highest or 0.0
        # The estimate may be too low, so the limit is below the report's.
        if (suspect := self._suspects.estimate(image.name)) and suspect[0] >= MIN_REPORTED_SCORE / 2:
            values["suspect"] = -suspect[0]
        return values

    def add(self, image: ScoredImage) -> None:
        # What counts as usual has changed since the earlier suspects were added.
        estimates = ((self._suspects.estimate(name), name) for _, name in self._rankings["suspect"])
        self._rankings["suspect"] = sorted((-estimate[0], name) for estimate, name in estimates if estimate)
        entries = {ranking: (value, image.name) for ranking, value in self._list_values(image).items()}
        if any(bisect.bisect(self._rankings[key], entry) < self._limits[key] for key, entry in entries.items()):
            self._keep({key: [entry] for key, entry in entries.items()}, {image.name: self._capture(image)})

    def merge(self, other: Self) -> None:
        self._keep(other._rankings, other._examples)

    def _keep(self, rankings: dict[str, list[tuple[float, str]]], examples: dict[str, Example]) -> None:
        for ranking, entries in rankings.items():
            self._rankings[ranking] = sorted({*self._rankings[ranking], *entries})[: self._limits[ranking]]
        names = {name for entries in self._rankings.values() for _, name in entries}
        self._examples = {name: example for name, example in (self._examples | examples).items() if name in names}

    def _capture(self, image: ScoredImage) -> Example:
        region = image.record.region
        truth, predicted = (to_labels(labels, region, self._schema) for labels in (image.truth, image.predicted))
        boxes = [mistake.box for mistake in choose_cropped(image.outcome.mistakes)]
        if suspect := self._suspects.estimate(image.name):
            boxes.append(suspect[1])
        if extent := _find_small_extent(truth, region):
            boxes.append(extent)

        def capture(window: Window, max_side: int) -> Scene:
            return Scene.capture(image.image, truth, predicted, self._schema, window, max_side)

        overview, details = capture(choose_overview(truth, region), EXAMPLE_SIDE), []
        for window in dict.fromkeys(surround(box, region) for box in boxes):
            is_shown = overview.window.intersect(window) == window
            is_sharp = overview.scale >= min(_MAX_DETAIL_SIDE / max(window.size), 1)
            if not (is_shown and is_sharp) and choose_overview(truth, window) == window:
                details.append(capture(window, _MAX_DETAIL_SIDE))
        return Example(overview, details, region, extent)

    def finish(self, scores: Any) -> dict[str, Example]:
        """Return the examples by image name, with the predictions that reach the final threshold."""
        threshold = scores.threshold or 0.0
        for_gallery = {
            name for ranking, entries in self._rankings.items() if ranking != "suspect" for _, name in entries
        }
        return {
            name: example._replace(
                overview=example.overview.apply_threshold(threshold),
                details=[scene.apply_threshold(threshold) for scene in example.details],
                is_for_gallery=name in for_gallery,
            )
            for name, example in self._examples.items()
            if name in scores.per_image
        }


def to_labels(labels: Any, region: Window, schema: Schema) -> Labels:
    """Turn the truth or the prediction of a `ScoredImage` into labels in the whole image's frame."""
    names = schema.keypoints
    if isinstance(labels, Peaks) and names is not None:
        # Only an object that has each name at most once has a skeleton.
        is_one_object = names.one_object and not labels.ranks().any()
        labels = (labels if labels.objects is None else labels.renumber_objects()).to_objects(names, is_one_object)
    elif names is not None:
        labels = Objects.of_keypoints(labels)
    return Labels(objects=labels.shift(region.top, region.left)) if isinstance(labels, Objects) else Labels(labels)


def _find_small_extent(truth: Labels, region: Window) -> tuple[int, ...] | None:
    if truth.objects is None or not len(boxes := truth.objects[truth.objects.find_overlapping(region)].boxes):
        return None
    extent = (*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist())
    return extent if 4 * surround(extent, region).area <= region.area else None


def choose_overview(truth: Labels, region: Window) -> Window:
    """Return `region` or, if it has too many objects for a small picture, a window around one of them."""
    if truth.objects is None or len(inside := truth.objects.find_overlapping(region)) <= _MAX_OBJECTS_IN_OVERVIEW:
        return region
    top, left = truth.objects.windows[inside[len(inside) // 2], :2].tolist()
    return _centre_in(region, scale_size(region.size, math.sqrt(_MAX_OBJECTS_IN_OVERVIEW / len(inside))), top, left)


def make_collectors(schema: Schema, gallery_share: float) -> dict[str, Collector]:
    """Return the usual collectors, in the order in which they must see each image. A share of 0 keeps no pictures."""
    suspects = SuspectCollector(schema)
    if not gallery_share:
        return {"suspects": suspects}
    return {"suspects": suspects, "examples": ExampleCollector(schema, suspects, gallery_share)}
