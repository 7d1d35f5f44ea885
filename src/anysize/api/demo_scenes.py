"""Synthetic aerial images of countryside, with exact labels, at any size. Points are (x, y) in pixels."""

from collections.abc import Sequence

import cv2
import numpy as np

from anysize.geometry import Size

NAMES = ("field", "water", "road", "tree", "roof")
PALETTE = ((0, 0, 0), (30, 140, 255), (255, 225, 40), (40, 230, 90), (255, 50, 140))
_WATER, _ROAD, _TREE, _ROOF = 1, 2, 3, 4
_FIELD_COLOURS = ((150, 160, 90), (186, 170, 112), (112, 140, 76), (140, 118, 88), (168, 176, 120), (96, 128, 82))
_ROOF_COLOURS = ((172, 82, 62), (120, 118, 124), (200, 196, 186), (140, 96, 70), (84, 104, 134))
_DENSITY_AREA = 512 * 512
_STEP_LENGTH = 12
"""The distance in pixels between the points of a road or a river."""


class _Scene:
    def __init__(self, size: Size, rng: np.random.Generator) -> None:
        self.size, self.rng = size, rng
        self.image = np.full((*size, 3), _FIELD_COLOURS[0], np.uint8)
        self.labels = np.zeros(size, np.uint8)

    def sample_points(self, density: float) -> np.ndarray:
        """Return random points (N, 2), `density` for each 512x512 pixels on average."""
        count = self.rng.poisson(density * self.labels.size / _DENSITY_AREA)
        return self.rng.uniform((0, 0), self.size[::-1], (count, 2))

    def jitter_colour(self, colour: Sequence[int], spread: float = 9) -> list[float]:
        return (np.array(colour) + self.rng.normal(0, spread) + self.rng.normal(0, spread / 3, 3)).tolist()

    def fill(self, outline: np.ndarray, colour: Sequence[float], label: int | None) -> None:
        corners = [outline.round().astype(np.int32)]
        cv2.fillPoly(self.image, corners, colour, cv2.LINE_AA)
        if label is not None:
            cv2.fillPoly(self.labels, corners, (label,))

    def sample_blob(self, centre: np.ndarray, radius: float, waves: range, roughness: float) -> np.ndarray:
        """Return the outline of a circle whose radius is perturbed by a sine of each frequency in `waves`."""
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        ripple = sum(np.sin(wave * angles + self.rng.uniform(0, 7)) * self.rng.uniform(0, roughness) for wave in waves)
        return centre + (radius * (1 + ripple) * np.array([np.cos(angles), np.sin(angles)])).T

    def sample_path(self, centre: np.ndarray, length: float, bend: float) -> np.ndarray:
        """Return a smooth random walk through `centre`. `bend` is the standard deviation of each turn, in radians."""
        turns = np.cumsum(self.rng.normal(0, bend, int(length / _STEP_LENGTH)))
        heading = self.rng.uniform(0, 7) + np.convolve(turns, np.ones(7) / 7, "same")
        points = np.cumsum(_STEP_LENGTH * np.array([np.cos(heading), np.sin(heading)]).T, axis=0)
        return points - points[len(points) // 2] + centre

    def stroke(self, path: np.ndarray, width: int, colour: Sequence[float], label: int) -> None:
        points = [path.round().astype(np.int32)]
        cv2.polylines(self.image, points, False, colour, width, cv2.LINE_AA)
        cv2.polylines(self.labels, points, False, (label,), width)

    def is_field(self, point: np.ndarray) -> bool:
        x, y = point.astype(int)
        return 0 <= y < self.size[0] and 0 <= x < self.size[1] and not self.labels[y, x]


def _box_corners(centre: np.ndarray, half_size: np.ndarray, angle: float) -> np.ndarray:
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return centre + (np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * half_size) @ rotation


def _draw_houses(scene: _Scene, road: np.ndarray) -> None:
    rng = scene.rng
    for index in range(0, len(road) - 1, 5):
        along = (road[index + 1] - road[index]) / _STEP_LENGTH
        centre = road[index] + rng.choice((-1, 1)) * rng.uniform(30, 42) * np.array([-along[1], along[0]])
        corners = _box_corners(centre, rng.uniform((13, 9), (24, 15)), np.arctan2(along[1], along[0]))
        if rng.random() < 0.55 and all(map(scene.is_field, (centre, *corners))):
            colour = scene.jitter_colour(_ROOF_COLOURS[rng.integers(len(_ROOF_COLOURS))])
            scene.fill(corners + 4, (58, 64, 50), None)  # The shadow.
            scene.fill(corners, colour, _ROOF)
            slope = np.array([corners[0], corners[1], corners[1:3].mean(axis=0), corners[[0, 3]].mean(axis=0)])
            scene.fill(slope, [0.8 * channel for channel in colour], None)


def draw_scene(size: Size, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an image (H, W, 3) uint8 and its labels (H, W) uint8, which index NAMES."""
    rng = np.random.default_rng(seed)
    scene = _Scene(size, rng)
    for centre in scene.sample_points(14):
        field = _box_corners(centre, rng.uniform(50, 170, 2), rng.choice((0.2, 0.9)))
        scene.fill(field, scene.jitter_colour(_FIELD_COLOURS[rng.integers(len(_FIELD_COLOURS))]), None)
    for centre in scene.sample_points(0.5):
        lake = scene.sample_blob(centre, rng.uniform(30, 110), range(2, 6), 0.17)
        scene.fill(lake, scene.jitter_colour((58, 92, 112)), _WATER)
    for centre in scene.sample_points(0.15):
        river = scene.sample_path(centre, 1500, 0.2)
        scene.stroke(river, int(rng.integers(12, 28)), scene.jitter_colour((62, 96, 112)), _WATER)
    roads = [scene.sample_path(centre, 1100, 0.06) for centre in scene.sample_points(0.8)]
    for road in roads:
        scene.stroke(road, int(rng.integers(7, 15)), scene.jitter_colour((136, 132, 126), 14), _ROAD)
    for road in roads:
        _draw_houses(scene, road)
    for grove in scene.sample_points(4):
        for centre in filter(scene.is_field, grove + rng.normal(0, 36, (rng.integers(2, 16), 2))):
            crown = scene.sample_blob(centre, rng.uniform(7, 16), range(5, 9), 0.07)
            colour = scene.jitter_colour((56, 96, 52))
            scene.fill(crown, colour, _TREE)
            scene.fill(centre - 2 + (crown - centre) * 0.5, [1.2 * channel for channel in colour], None)
    for top in range(0, size[0], 256):  # Noise is added in strips, to limit memory.
        strip = scene.image[top : top + 256]
        strip[:] = np.clip(strip + 6 * rng.standard_normal((*strip.shape[:2], 1), np.float32), 0, 255)
    return scene.image, scene.labels
