"""The page of `compare --report`, with pictures of the images on which the models differ most."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from anysize.data.dataset import Record
from anysize.drawing.layers import draw_layer
from anysize.drawing.pictures import EXAMPLE_SIDE
from anysize.drawing.scenes import FALSE_ALARM_COLOUR, MISS_COLOUR, WRONG_CLASS_COLOUR, ErrorBox, Scene
from anysize.findings import Finding, some
from anysize.geometry import Window
from anysize.metrics.comparison import ImageDifference, ScoreComparison
from anysize.metrics.examples import choose_overview, surround, to_labels
from anysize.metrics.outcomes import Collector, Count, ImageOutcome, Mistake, ScoredImage
from anysize.report import comparison as text
from anysize.report.gallery import Card, Gallery, Picture
from anysize.report.page import write_page
from anysize.structures import Schema
from anysize.structures.boxes import find_overlaps

_MAX_PICTURES = 48
"""The number of images with pictures, times the number of models."""
_CROPS_PER_IMAGE, _CROP_SIDE, _PICTURE_SIDE = 3, 160, 480
_ERRORS, _PREDICTION, _LABELS = "Errors", "Prediction", "Labels"


class Disagreement(NamedTuple):
    """A mistake that some models make, and at least one does not."""

    window: Window
    model: int
    mistake: str
    """What that model does there, such as "misses crack"."""


class SceneCollector(Collector):
    """Keeps an overview of each image, and then the windows of its disagreements."""

    def __init__(self, schema: Schema, disagreements: Mapping[str, Sequence[Disagreement]]) -> None:
        self._schema, self._disagreements = schema, disagreements
        self._scenes: dict[str, list[Scene]] = {}

    def add(self, image: ScoredImage) -> None:
        region = image.record.region
        truth, predicted = (to_labels(labels, region, self._schema) for labels in (image.truth, image.predicted))
        capture = partial(Scene.capture, image.image, truth, predicted, self._schema)
        crops = [capture(window, 2 * _CROP_SIDE) for window, *_ in self._disagreements[image.name]]
        scenes = [capture(choose_overview(truth, region), EXAMPLE_SIDE), *crops]
        self._scenes[image.name] = [scene.apply_threshold(image.threshold or 0.0) for scene in scenes]

    def merge(self, other: Self) -> None:
        self._scenes |= other._scenes

    def finish(self, scores: Any) -> dict[str, list[Scene]]:
        return self._scenes


def choose_disagreements(comparison: ScoreComparison, records: Sequence[Record]) -> dict[str, list[Disagreement]]:
    """Return the images that get pictures, by name, each with a few places where the models disagree."""
    regions = {record.name: record.region for record in records}
    images = [image for image in comparison.images if image.differs][: _MAX_PICTURES // len(comparison.models)]
    return {image.name: _find_disagreements(comparison, image, regions[image.name]) for image in images}


def _find_disagreements(comparison: ScoreComparison, image: ImageDifference, region: Window) -> list[Disagreement]:
    best, *_, worst = image.rank_models()
    found = []
    for index, other in ((worst, best), (best, worst)):
        model, others = comparison.models[index], comparison.models[other].scores.outcomes[image.name]
        mistakes = model.scores.outcomes[image.name].mistakes
        for kind, total, verb in (("miss", others.missed, "misses"), ("false_alarm", others.false_alarms, "adds")):
            rivals = [mistake for mistake in others.mistakes if mistake.kind == kind]
            # Only an image's first mistakes are listed, and the other model may make this one among the rest.
            if len(rivals) == total:
                only = _drop_overlapping([mistake for mistake in mistakes if mistake.kind == kind], rivals)
                found += [
                    (rank, Disagreement(surround(box, region), index, f"{verb} {model.schema.names[label]}"))
                    for rank, (_, box, label, *_) in enumerate(only)
                ]
    chosen: list[Disagreement] = []
    for _, disagreement in sorted(found, key=lambda item: item[0]):
        window = disagreement.window
        # The overview already shows a mistake that fills much of the image, and an earlier crop may show it too.
        if 2 * window.area < region.area and all(
            2 * window.intersect(crop.window).area < window.area for crop in chosen
        ):
            chosen.append(disagreement)
    return chosen[:_CROPS_PER_IMAGE]


def _drop_overlapping(mistakes: Sequence[Mistake], others: Sequence[Mistake]) -> list[Mistake]:
    boxes = (np.array([mistake.box for mistake in part], np.float64).reshape(-1, 4) for part in (mistakes, others))
    shared = set(find_overlaps(*boxes)[0].tolist())
    return [mistake for index, mistake in enumerate(mistakes) if index not in shared]


def _draw_scene(caption: str, scene: Scene, mistakes: Sequence[Mistake], side: int) -> Picture:
    view = scene.view(side=side)
    errors = [ErrorBox(mistake.kind == "miss", mistake.box, mistake.class_index) for mistake in mistakes]
    draw: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        _ERRORS: partial(view.draw_errors, errors=errors),
        _PREDICTION: view.draw_prediction,
        _LABELS: view.draw_labels,
    }
    return Picture(caption, view.image, {name: draw_layer(view.transform.canvas, each) for name, each in draw.items()})


def _make_card(
    comparison: ScoreComparison,
    image: ImageDifference,
    disagreements: Sequence[Disagreement],
    scenes: Sequence[Sequence[Scene]],
) -> Card:
    """`scenes` has those of each model, or is empty."""
    names, label = [model.name for model in comparison.models], text.get_metric_label(comparison)
    figures: dict[str, float | None] = {f"Difference in {label}": image.spread}
    figures |= {f"{label} of {name}": score for name, score in zip(names, image.scores, strict=True)}
    figures |= {f"Errors of {name}": errors for name, errors in zip(names, image.errors, strict=True)}
    outcomes = [model.scores.outcomes[image.name] for model in comparison.models]
    tags = {
        "Best model": [names[image.rank_models()[0]]] if image.differs else [],
        "Class": [name for name, row in comparison.classes.items() if _differ_in_class(outcomes, row)],
    }
    note = ""
    if len(set(image.is_flagged)) > 1:
        flagging = [name for name, is_flagged in zip(names, image.is_flagged, strict=True) if is_flagged]
        note = f"{'Has' if outcomes[0].is_positive else 'Has no'} labels, and is flagged only by {some(flagging)}."
    if not scenes:
        return Card(image.name, figures, tags, note=note)
    pictures = [
        _draw_scene(name, overview, outcome.mistakes, _PICTURE_SIDE)
        for name, outcome, (overview, *_) in zip(names, outcomes, scenes, strict=True)
    ]
    crops = []
    for number, (_, mistaken, mistake) in enumerate(disagreements, 1):
        for model, (name, outcome) in enumerate(zip(names, outcomes, strict=True)):
            caption = f"{number}: {name} {mistake}" if model == mistaken else f"{number}: {name}"
            crops.append(_draw_scene(caption, scenes[model][number], outcome.mistakes, _CROP_SIDE))
    return Card(image.name, figures, tags, pictures, crops, note)


def _differ_in_class(outcomes: Sequence[ImageOutcome], indices: Sequence[int]) -> bool:
    """Return whether the models find or predict different numbers of a class, whose index in each is given."""
    counts = {
        outcome.counts[outcome.classes == index][..., [Count.OBJECTS, Count.MATCHED]].sum(axis=(0, 1)).tobytes()
        for outcome, index in zip(outcomes, indices, strict=True)
    }
    return len(counts) > 1


def write_comparison_report(
    path: Path,
    title: str,
    comparison: ScoreComparison,
    disagreements: Mapping[str, Sequence[Disagreement]],
    scenes: Sequence[Mapping[str, Sequence[Scene]]],
    findings: Sequence[Finding],
) -> None:
    """`scenes` has what a `SceneCollector` kept for each model."""
    cards = [
        _make_card(
            comparison,
            image,
            disagreements.get(image.name, ()),
            [of_model[image.name] for of_model in scenes if image.name in of_model],
        )
        for image in comparison.images
    ]
    legend = {"Missed": MISS_COLOUR, "False alarm": FALSE_ALARM_COLOUR}
    if len(comparison.classes) > 2 and any(scene.truth.semantic for scene, *_ in scenes[0].values()):
        legend["Wrong class"] = WRONG_CLASS_COLOUR
    write_page(
        path,
        "compare.html",
        title,
        findings,
        verdicts=text.state_verdicts(comparison),
        remarks=text.list_remarks(comparison),
        scores=text.tabulate_scores(comparison),
        classes=text.tabulate_classes(comparison),
        label=text.get_metric_label(comparison),
        images=Gallery(cards, "Largest difference first", [_ERRORS, _PREDICTION, _LABELS], legend),
    )
