"""The columns of tracks, and `track_doubts.csv`: the moments at which a track's identity should be checked."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from anysize.analysis.linking import PARENT_TRACK, Doubt, Tracker
from anysize.structures.objects import Objects
from anysize.tasks.writer import SpooledLines, write_csv

DOUBTS_FILE = "track_doubts.csv"
DOUBT_COLUMNS = ("frame", "last_frame", *Doubt._fields)


def list_track_columns(objects: Objects) -> dict[str, np.ndarray]:
    """Return the columns `track` and `parent_track` of `objects.csv`, if the objects were tracked."""
    if objects.track_ids is None or (parents := objects.columns.get(PARENT_TRACK)) is None:
        return {}
    return {"track": objects.track_ids, PARENT_TRACK: np.array([parent or None for parent in parents.tolist()], object)}


def doubt_lines(tracker: Tracker | None) -> list[str]:
    """Return the lines of the kind "doubts" for the frame that was linked last."""
    return [] if tracker is None else list(map(json.dumps, tracker.doubts))


def join_doubts(frames: Iterable[tuple[str, int, Iterable[Doubt]]]) -> Iterator[list[Any]]:
    """Turn the (image, frame, doubts) of consecutive frames into rows. A doubt that lasts several frames is one row."""
    lasting: dict[tuple[Any, ...], list[Any]] = {}
    for image, frame, doubts in frames:
        earlier, lasting = lasting, {}
        for track, other_track, reason, x, y in doubts:
            key = track, other_track, reason
            if key not in lasting:
                row = earlier.pop(key, None) or [image, frame, frame, track or None, other_track or None, reason, x, y]
                lasting[key] = [*row[:2], frame, *row[3:]]
        yield from earlier.values()
    yield from lasting.values()


def write_doubts(planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
    """Write the table. A volume's doubts come with its first slice."""
    sequence, last_frame = 0, -1

    def find_sequence(part: SpooledLines) -> tuple[int, int | None]:
        # The frames of a folder have different names, so only their numbers show where the next sequence starts.
        nonlocal sequence, last_frame
        sequence, last_frame = sequence + ((part.plane.t or 0) <= last_frame), part.plane.t or 0
        return sequence, part.plane.series

    def list_rows() -> Iterator[list[Any]]:
        for (_, series), parts in groupby((part for part in planes if not part.plane.z), find_sequence):
            frames = ((part.name, part.plane.t or 0, map(Doubt._make, part.read("doubts"))) for part in parts)
            yield from ([*row, series] for row in join_doubts(frames))

    has_series = any(part.plane.series is not None for part in planes)
    columns = ["image", *DOUBT_COLUMNS, *(["series"] if has_series else [])]
    return [write_csv(folder / DOUBTS_FILE, columns, (row[: len(columns)] for row in list_rows()))]
