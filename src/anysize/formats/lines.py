"""Lines that people draw: outlines that are meant as polygons, and open lines that become strokes."""

import math
from pathlib import Path

import numpy as np

from anysize.formats.annotations import FindingLog
from anysize.formats.settings import DataSettings

DEFAULT_LINE_WIDTH = 10


def is_closed(points: np.ndarray, max_gap: float) -> bool:
    """Whether the ends of the line through (N, 2) points are at most the share `max_gap` of its length apart."""
    length = np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
    return len(points) > 3 and math.dist(points[0], points[-1]) <= max_gap * length


def log_line(settings: DataSettings, log: FindingLog, path: Path) -> None:
    if settings.line_width is None:
        remedy = f"For half that width, add --set data.line_width={DEFAULT_LINE_WIDTH / 2:g}."
        log.add("note", f"Lines that are drawn as strokes {DEFAULT_LINE_WIDTH} pixels wide: <n>. {remedy}", path)
