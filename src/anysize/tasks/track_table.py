"""`track_doubts.csv`: the moments at which a track's identity should be checked."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from anysize.analysis.linking import Doubt, Tracker
from anysize.tasks.writer import SpooledLines, write_csv

DOUBTS_FILE = "track_doubts.csv"
DOUBT_COLUMNS = ("frame", "last_frame", *Doubt._fields)


def doubt_lines(tracker: Tracker | None) -> list[str]:
    """Return the lines of the kind "doubts" for the frame that was linked last."""
    return [] if tracker is None else list(map(json.dumps, tracker.doubts))


def join_doubts(frames: Iterator[tuple[str, int, Sequence[Doubt]]]) -> Iterator[list[Any]]:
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
    def list_rows() -> Iterator[list[Any]]:
        for (_, series), parts in groupby(planes, lambda part: (part.name, part.plane.series)):
            # A volume's doubts come with its first slice.
            frames = (
                (part.name, part.plane.t or 0, [Doubt(*entry) for entry in part.read("doubts")])
                for part in parts
                if not part.plane.z
            )
            yield from ([*row, series] for row in join_doubts(frames))

    has_series = any(part.plane.series is not None for part in planes)
    columns = ["image", *DOUBT_COLUMNS, *(["series"] if has_series else [])]
    return [write_csv(folder / DOUBTS_FILE, columns, (row[: len(columns)] for row in list_rows()))]
