"""Parts of scored images with their labels and predictions, kept small until a report draws them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from anysize.drawing.overlays import draw_keypoints, draw_labels, draw_mask, find_edges
from anysize.drawing.pictures import LabelPreview, render_image, shrink_to_fit
from anysize.geometry import Size, Transform, Window, scale_size
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster, Raster, split_into_blocks
from anysize.tiling.regions import find_background

MISS_COLOUR, FALSE_ALARM_COLOUR, WRONG_CLASS_COLOUR = (0, 170, 255), (255, 130, 0), (225, 60, 235)
"""Blue and orange also differ for people who cannot tell red from green."""
_CORRECT_COLOUR = (235, 235, 235)
_ERROR_OPACITY = 0.45
_MIN_BRIGHTEST, _MAX_GAIN = 160, 6
_POINT_RADIUS = 3.0
_BOX = "box"
"""The column with each object's box in the whole image."""


class ErrorBox(NamedTuple):
    """A miss or a false alarm. `box` is (left, top, right, bottom) in the whole image."""

    is_miss: bool
    box: Sequence[float]
    class_index: int

    @property
    def colour(self) -> tuple[int, int, int]:
        return MISS_COLOUR if self.is_miss else FALSE_ALARM_COLOUR


class _EncodedRaster(Raster):
    """An 8-bit picture that is stored as a JPEG, or a band of 16-bit integers that is stored as a PNG."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.size, self.channels, self.dtype = pixels.shape[:2], pixels[0, 0].size, pixels.dtype
        if pixels.ndim == 2:
            self._file = cv2.imencode(".png", pixels.view(np.uint16))[1]
        else:
            self._file = cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, 95))[1]

    def read(self, window: Window | None = None) -> np.ndarray:
        pixels = np.asarray(cv2.imdecode(self._file, cv2.IMREAD_UNCHANGED)).view(self.dtype).reshape(*self.size, -1)
        return pixels if window is None else pixels[window.slices]


@dataclass(frozen=True, eq=False)
class Scene:
    """A `window` of an image. The picture and the labels have the size of the canvas of `transform`."""

    window: Window
    transform: Transform
    """Maps the whole image to the picture."""
    picture: Raster
    truth: Labels
    predicted: Labels
    schema: Schema

    @classmethod
    def capture(
        cls, image: Raster, truth: Labels, predicted: Labels, schema: Schema, window: Window, max_side: int
    ) -> "Scene":
        """Copy a window, shrunk to `max_side`. The labels are in the image's frame, and may be of any size."""
        size = shrink_to_fit(window.size, max_side)
        picture = render_image(image, window, size)
        # Fluorescence images are often too dark to judge.
        if (brightest := max(int(picture.max()), 1)) < _MIN_BRIGHTEST:
            picture = cv2.convertScaleAbs(picture, alpha=min(_MIN_BRIGHTEST / brightest, _MAX_GAIN))
        transform = Transform.identity(image.size).crop(window).resize(size)
        copies = (_copy_labels(labels, window, size) for labels in (truth, predicted))
        return cls(window, transform, _EncodedRaster(picture), next(copies), next(copies), schema)

    @property
    def scale(self) -> float:
        return self.transform.canvas[0] / self.window.height

    def apply_threshold(self, threshold: float) -> "Scene":
        """Keep the predicted objects or points that reach a score."""
        objects = self.predicted.objects
        if objects is None or objects.scores is None:
            return self
        if (points := objects.keypoints) is not None and points.scores is not None:
            return replace(
                self, predicted=Labels(objects=replace(objects, keypoints=points[points.scores >= threshold]))
            )
        return replace(self, predicted=Labels(objects=objects[objects.scores >= threshold]))

    def view(self, window: Window | None = None, side: int | None = None) -> "SceneView":
        """Show the part of the scene in a window of the whole image, with a longer side of `side` pixels."""
        part = Window.of(self.picture.size)
        if window is not None:
            corners = self.transform.to_canvas(np.array([[window.left, window.top], [window.right, window.bottom]]))
            (left, top), (right, bottom) = np.floor(corners[0] + 1e-6), np.ceil(corners[1] - 1e-6)
            part = Window.between(int(top), int(left), int(bottom), int(right)).intersect(part)
        size = part.size if side is None else scale_size(part.size, side / max(part.size))
        zoom = Transform.identity(self.picture.size).crop(part).resize(size)
        method = cv2.INTER_CUBIC if size > part.size else cv2.INTER_AREA
        image = cv2.resize(self.picture.read(part), size[::-1], interpolation=method)
        truth, predicted = (_zoom_labels(labels, zoom) for labels in (self.truth, self.predicted))
        return SceneView(image, truth, predicted, self.transform.then(zoom), self.schema)


def _copy_labels(labels: Labels, window: Window, size: Size) -> Labels:
    if labels.semantic is not None:
        preview = LabelPreview(window, size)
        for block in split_into_blocks(window, 1024):
            preview.add(block, labels.semantic.read(block)[:, :, 0])
        return Labels(semantic=_EncodedRaster(preview.indices))
    assert labels.objects is not None
    objects = replace(labels.objects, columns={_BOX: labels.objects.boxes}).crop(window)
    return Labels(
        objects=objects if size == window.size else objects.warp(Transform.identity(window.size).resize(size))
    )


def _zoom_labels(labels: Labels, zoom: Transform) -> Labels:
    if zoom.canvas == zoom.source and np.array_equal(zoom.matrix, np.eye(3)):
        return labels if labels.semantic is None else Labels(ArrayRaster(labels.class_indices()))
    return labels.warp(zoom)


@dataclass(frozen=True, eq=False)
class SceneView:
    """A picture (H, W, 3) with the labels and the prediction at its size. The methods draw in place."""

    image: np.ndarray
    truth: Labels
    predicted: Labels
    transform: Transform
    """Maps the whole image to the picture."""
    schema: Schema

    def draw_labels(self, picture: np.ndarray) -> np.ndarray:
        return self._draw(picture, self.truth)

    def draw_prediction(self, picture: np.ndarray) -> np.ndarray:
        return self._draw(picture, self.predicted)

    def _draw(self, picture: np.ndarray, labels: Labels) -> np.ndarray:
        if labels.keypoints is not None:
            return draw_keypoints(picture, labels.keypoints, self.schema, _POINT_RADIUS)
        return draw_labels(picture, labels, self.schema)

    def draw_errors(
        self, picture: np.ndarray, errors: Sequence[ErrorBox], class_index: int | None = None, *, are_all: bool = True
    ) -> np.ndarray:
        """Colour the wrong pixels of a semantic mask, or only those of one class. Otherwise, colour `errors`.

        Correct predictions are white. Unless `errors` `are_all` that there are, it is unknown which objects those are.
        """
        if self.truth.semantic is not None:
            return self._draw_wrong_pixels(picture, class_index)
        truth, predicted = self.truth.objects, self.predicted.objects
        assert truth is not None and predicted is not None
        if predicted.keypoints is not None:
            return self._draw_wrong_points(picture, predicted.keypoints.positions.tolist() if are_all else [], errors)
        _draw_wrong_objects(picture, predicted, [error for error in errors if not error.is_miss], are_all)
        _draw_wrong_objects(picture, truth, [error for error in errors if error.is_miss], False)
        return picture

    def _draw_wrong_pixels(self, picture: np.ndarray, class_index: int | None) -> np.ndarray:
        truth, predicted, background = (
            self.truth.class_indices(),
            self.predicted.class_indices(),
            find_background(self.schema),
        )
        is_wrong = (truth != predicted) & (truth != IGNORE) & (predicted != IGNORE)
        kinds = np.zeros(truth.shape, np.uint8)
        if class_index is None:
            kinds[is_wrong] = 3
            kinds[is_wrong & (predicted == background)], kinds[is_wrong & (truth == background)] = 1, 2
            is_correct = (truth == predicted) & (truth != background) & (background is not None)
        else:
            kinds[is_wrong & (truth == class_index)], kinds[is_wrong & (predicted == class_index)] = 1, 2
            is_correct = (truth == predicted) & (truth == class_index)
        picture[is_correct & find_edges(is_correct)] = _CORRECT_COLOUR
        colours = np.array([MISS_COLOUR, FALSE_ALARM_COLOUR, WRONG_CLASS_COLOUR])[kinds[kinds > 0] - 1]
        opacity = np.where(find_edges(kinds)[kinds > 0], 0.85, _ERROR_OPACITY)[:, None]
        picture[kinds > 0] = picture[kinds > 0] * (1 - opacity) + colours * opacity
        return picture

    def _draw_wrong_points(
        self, picture: np.ndarray, points: list[list[float]], errors: Sequence[ErrorBox]
    ) -> np.ndarray:
        for x, y in points:
            cv2.circle(picture, (int(x), int(y)), 2, _CORRECT_COLOUR, -1, cv2.LINE_AA)
        for error in errors:
            corners = self.transform.to_canvas(np.reshape(error.box, (2, 2)))
            centre, radius = corners.mean(axis=0).astype(int).tolist(), max(round(np.ptp(corners[:, 0]) / 2), 5)
            cv2.circle(picture, centre, radius, error.colour, 2 if error.is_miss else 1, cv2.LINE_AA)
            cv2.circle(picture, centre, 3, error.colour, -1, cv2.LINE_AA)
        return picture

    def draw_box(
        self, picture: np.ndarray, box: Sequence[float], colour: Sequence[int], text: str = "", thickness: int = 1
    ) -> np.ndarray:
        """Frame a box of the whole image, with a margin, and write a short ASCII text at its corner."""
        corners = self.transform.to_canvas(np.reshape(box, (2, 2))) + np.array([[-4], [3]])
        (left, top), end = np.clip(corners, 0, np.array(picture.shape[1::-1]) - 1).round().astype(int).tolist()
        cv2.rectangle(picture, (left, top), end, colour, thickness)
        if text:
            left, top = min(left, max(picture.shape[1] - 13, 0)), top - 14 if top >= 14 else end[1]
            picture[top : top + 14, left : left + 13] = colour
            cv2.putText(picture, text, (left + 2, top + 11), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (0, 0, 0), 1, cv2.LINE_AA)
        return picture


def _draw_wrong_objects(picture: np.ndarray, objects: Objects, errors: Sequence[ErrorBox], outlines_rest: bool) -> None:
    """Tint the objects that `errors` name."""
    colours = {(*map(round, error.box), error.class_index): error.colour for error in errors}
    for row, key in enumerate(np.column_stack([objects.columns[_BOX], objects.classes]).tolist()):
        if colour := colours.get(tuple(key)):
            draw_mask(picture, objects.patch(row), colour, 1, _ERROR_OPACITY / 1.5)
        elif outlines_rest:
            draw_mask(picture, objects.patch(row), _CORRECT_COLOUR, 1, 0)
