"""Finding the points that lie close together."""

import numpy as np

from anysize.structures.boxes import find_overlaps


def find_close_pairs(points: np.ndarray, others: np.ndarray, radii: float | np.ndarray) -> list[np.ndarray]:
    """Return the indices into `points` and into `others` of the pairs within a point's radius, and their distances."""
    radii = np.broadcast_to(radii, len(points))
    boxes = np.hstack([points - radii[:, None], points + radii[:, None]])
    first, second = find_overlaps(boxes, np.hstack([others - 0.5, others + 0.5]))
    distances = np.linalg.norm(points[first] - others[second], axis=1)
    return [column[distances <= radii[first]] for column in (first, second, distances)]
