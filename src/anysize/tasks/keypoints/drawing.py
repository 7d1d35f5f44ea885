"""Points and skeletons drawn over an image."""

from collections.abc import Iterator

import cv2
import numpy as np

from anysize.methods.peaks import Peaks
from anysize.structures import Schema
from anysize.structures.keypoints import Keypoints

_SHIFT = 4
"""OpenCV takes coordinates with this many bits after the point."""


def draw_labels(picture: np.ndarray, labels: Keypoints, schema: Schema) -> np.ndarray:
    """A copy of a picture (H, W, 3) with labels that are in its coordinates."""
    labels = labels[labels.present & (labels.channels >= 0)]
    objects: dict[int, dict[int, np.ndarray]] = {}
    for owner, name, position in zip(labels.objects.tolist(), labels.names.tolist(), labels.positions, strict=True):
        objects.setdefault(owner, {})[name] = position
    bones = [bone for places in objects.values() for bone in _bones(places, schema)]
    return _draw(picture, labels.positions, schema.colours()[labels.channels], bones)


def draw_peaks(picture: np.ndarray, peaks: Peaks, schema: Schema) -> np.ndarray:
    """As `draw_labels`. Heatmaps do not tell whose a point is, so only names that are found once are joined."""
    assert schema.keypoints is not None
    channels, names = schema.keypoints.channels, schema.keypoints.names
    alone = peaks[np.bincount(peaks.channels)[peaks.channels] == 1]
    found = zip(alone.channels.tolist(), alone.positions, strict=True)
    places = {names.index(channels[channel][0]): at for channel, at in found if len(channels[channel]) == 1}
    return _draw(picture, peaks.positions, schema.colours()[peaks.channels], list(_bones(places, schema)))


def _bones(places: dict[int, np.ndarray], schema: Schema) -> Iterator[list[np.ndarray]]:
    """The ends of each bone of an object, given its positions by name index."""
    assert schema.keypoints is not None
    names = schema.keypoints.names
    for category in schema.keypoints.categories:
        for bone in category.skeleton:
            ends = [names.index(category.keypoints[end]) for end in bone]
            if all(end in places for end in ends):
                yield [places[end] for end in ends]


def _draw(picture: np.ndarray, positions: np.ndarray, colours: np.ndarray, bones: list[list[np.ndarray]]) -> np.ndarray:
    def fixed(position: np.ndarray) -> list[int]:
        return np.round((position - 0.5) * (1 << _SHIFT)).astype(int).tolist()

    drawn = picture.copy()
    radius = min(max(max(picture.shape) / 250, 1), 8)
    width = max(round(radius / 3), 1)
    for start, end in bones:
        cv2.line(drawn, fixed(start), fixed(end), (255, 255, 255), width, cv2.LINE_AA, _SHIFT)
    for position, colour in zip(positions, colours.tolist(), strict=True):
        for grown, paint in ((1.3, (0, 0, 0)), (1, colour)):
            cv2.circle(drawn, fixed(position), round(grown * radius * (1 << _SHIFT)), paint, -1, cv2.LINE_AA, _SHIFT)
    return drawn
