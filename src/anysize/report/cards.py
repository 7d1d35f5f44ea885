"""The two galleries of a report: every scored image with its mistakes, and the images whose labels are suspect."""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np

from anysize.drawing.layers import draw_layer
from anysize.drawing.pictures import shrink_to_fit
from anysize.drawing.scenes import FALSE_ALARM_COLOUR, MISS_COLOUR, WRONG_CLASS_COLOUR, ErrorBox, SceneView
from anysize.metrics.base import Scores
from anysize.metrics.examples import Example, choose_cropped
from anysize.metrics.outcomes import Count, ImageOutcome, Mistake
from anysize.metrics.suspects import KIND_NAMES, MIN_REPORTED_SCORE
from anysize.report.gallery import Card, Gallery, Picture
from anysize.structures import Schema
from anysize.tiling.regions import find_background

_LAYERS = ("Errors", "Labels", "Prediction")
_OVERVIEW_SIDE, _CROP_SIDE, _SUSPECT_SIDE = 256, 160, 240
"""A smaller overview is enlarged to the first, so that its boxes and numbers do not cover it."""
_EXTENT_SIDE = 400
_MAX_SUSPECTS = 1000
_SUSPECT_COLOUR = (255, 230, 0)


def list_images(scores: Scores, schema: Schema, score_name: str) -> Gallery:
    """Return a card for each image. Those that are wrongly passed or wrongly flagged come first, then low scores."""
    examples, noun = scores.collected.get("examples", {}), scores.noun

    def rank(name: str) -> tuple[int, float]:
        outcome, score = scores.outcomes[name], scores.per_image[name]
        if outcome.is_positive != outcome.is_flagged:
            return int(outcome.is_flagged), -(outcome.score or 0)
        return 2, np.inf if score is None else score

    cards = []
    for name in sorted(scores.per_image, key=rank):
        outcome, example = scores.outcomes[name], examples.get(name)
        figures = {score_name: scores.per_image[name], "Misses": outcome.missed, "False alarms": outcome.false_alarms}
        figures["Labelled"] = outcome.labelled
        if scores.curves():
            figures["Highest score"] = outcome.score
        pictures, crops = _draw_example(example, outcome, schema) if example and example.is_for_gallery else ([], [])
        cards.append(Card(name, figures, _list_tags(outcome, schema, noun), pictures, crops))
    legend = {"Miss": MISS_COLOUR, "False alarm": FALSE_ALARM_COLOUR}
    if any(example.overview.truth.semantic for example in examples.values()) and len(schema.classes) > 2:
        legend["Wrong class"] = WRONG_CLASS_COLOUR
    return Gallery(cards, "Worst first", _LAYERS, legend)


def _list_tags(outcome: ImageOutcome, schema: Schema, noun: str) -> dict[str, list[str]]:
    errors = {
        "misses": outcome.missed,
        "false alarms": outcome.false_alarms,
        f"flagged, though it has no {noun}": outcome.is_flagged and not outcome.is_positive,
        f"not flagged, though it has {noun}s": outcome.is_positive and not outcome.is_flagged,
        "none": not (outcome.missed or outcome.false_alarms),
    }
    tags = {"Errors": [tag for tag, applies in errors.items() if applies]}
    if _has_several_classes(schema):
        is_wrong = (outcome.counts[..., Count.OBJECTS] != outcome.counts[..., Count.MATCHED]).any(axis=(1, 2))
        tags["In class"] = [schema.classes[index].name for index in outcome.classes[is_wrong]]
    return tags


def _has_several_classes(schema: Schema) -> bool:
    return len(schema.classes) > 1 + (find_background(schema) is not None)


def _to_error_box(mistake: Mistake) -> ErrorBox:
    return ErrorBox(mistake.kind == "miss", mistake.box, mistake.class_index)


def _draw_example(example: Example, outcome: ImageOutcome, schema: Schema) -> tuple[list[Picture], list[Picture]]:
    """Return the overview of an image, and numbered crops of its first mistakes or else a closer view."""
    errors, crops, cropped, closer = list(map(_to_error_box, outcome.mistakes)), [], [], []
    are_all = len(errors) >= outcome.missed + outcome.false_alarms
    for mistake in choose_cropped(outcome.mistakes):
        if found := example.find_crop(mistake.box):
            view, error = found[0].view(found[1], _CROP_SIDE), _to_error_box(mistake)
            cropped.append(error)
            tags = {"In class": schema.classes[mistake.class_index].name}
            layers = _draw_layers(
                view, partial(view.draw_errors, errors=errors, class_index=mistake.class_index, are_all=are_all)
            )
            caption = f"{len(cropped)}. {_describe_mistake(mistake, schema)}"
            crops.append(Picture(caption, view.image, layers, colour=error.colour, tags=tags))
    if not crops and example.extent and (found := example.find_crop(example.extent)):
        view = found[0].view(found[1], _EXTENT_SIDE)
        layers = _draw_layers(view, partial(view.draw_errors, errors=errors, are_all=are_all))
        closer.append(Picture(f"The labelled part, around {_describe_place(example.extent)}", view.image, layers))
    scene, overview = example.overview, _view_overview(example)

    def draw_errors(picture: np.ndarray) -> np.ndarray:
        overview.draw_errors(picture, errors, are_all=are_all)
        for number, error in enumerate(cropped, 1):
            overview.draw_box(picture, error.box, error.colour, str(number))
        return picture

    notes = []
    if scene.window != example.region:
        notes.append(f"Only the part at x {scene.window.left:,}, y {scene.window.top:,} is shown.")
    if overview.truth.semantic is None and not are_all:
        notes.append(f"Only {len(errors)} of the errors are coloured.")
    return [Picture(" ".join(notes), overview.image, _draw_layers(overview, draw_errors)), *closer], crops


def _view_overview(example: Example) -> SceneView:
    return example.overview.view(side=max(*example.overview.picture.size, _OVERVIEW_SIDE))


def _draw_layers(view: SceneView, draw_errors: Callable[[np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
    draws = draw_errors, view.draw_labels, view.draw_prediction
    return {name: draw_layer(view.transform.canvas, draw) for name, draw in zip(_LAYERS, draws, strict=True)}


def _describe_mistake(mistake: Mistake, schema: Schema) -> str:
    words = ["Miss" if mistake.kind == "miss" else "False alarm"]
    if _has_several_classes(schema):
        words[0] += f": {schema.classes[mistake.class_index].name}"
    words.append(_describe_place(mistake.box))
    if mistake.area is not None:
        words.append(f"{mistake.area:,.0f}\N{NO-BREAK SPACE}px")
    if mistake.kind != "miss" and mistake.score is not None:
        words.append(f"score\N{NO-BREAK SPACE}{mistake.score:.4g}")
    return ", ".join(words)


def _describe_place(box: Sequence[float]) -> str:
    return f"x\N{NO-BREAK SPACE}{(box[0] + box[2]) / 2:.0f}, y\N{NO-BREAK SPACE}{(box[1] + box[3]) / 2:.0f}"


def list_suspects(scores: Scores) -> Gallery:
    """Return a card for each suspect. Where it has pictures, they show its labels beside the prediction."""
    cards, examples = [], scores.collected.get("examples", {})
    for suspect in scores.collected.get("suspects", [])[:_MAX_SUSPECTS]:
        if suspect["score"] < MIN_REPORTED_SCORE:
            break
        pictures, box, example = [], suspect["box"], examples.get(suspect["image"])
        if example is not None:
            whole = _view_overview(example)
            scene, window = example.find_crop(box) or (example.overview, example.overview.window)
            view = scene.view(window, _SUSPECT_SIDE)
            place = whole.draw_box(whole.draw_labels(whole.image.copy()), box, _SUSPECT_COLOUR, thickness=3)
            place = cv2.resize(place, shrink_to_fit(place.shape[:2], _SUSPECT_SIDE)[::-1], interpolation=cv2.INTER_AREA)
            drawn = {
                "The place in the image": place,
                "Image": view.image,
                "Labels": view.draw_labels(view.image.copy()),
                "Prediction": view.draw_prediction(view.image.copy()),
            }
            pictures = [Picture(caption, picture) for caption, picture in drawn.items()]
        figures = {"Suspicion": suspect["score"], "x": round((box[0] + box[2]) / 2), "y": round((box[1] + box[3]) / 2)}
        tags = {"Kind": [KIND_NAMES[suspect["kind"]]]}
        cards.append(Card(suspect["image"], figures, tags, pictures, note=suspect["message"]))
    return Gallery(cards, "Likeliest first")
