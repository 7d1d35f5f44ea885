"""Results in the Cell Tracking Challenge's format: `mask000.tif` for each frame, and `res_track.txt`.

A line of that file is a label, its first and last frame, and its parent's label or 0. A label must be in every frame
between the two, so a track continues after a gap with a new label, whose parent is the one before the gap.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import tifffile

from anysize.formats.export import EncodedPlane, Exporter, ImageResult
from anysize.formats.id_masks import choose_id_dtype
from anysize.formats.rle import RLE
from anysize.io.atomic import atomic_file, write_text
from anysize.structures.traits import INSTANCE

_FOLDER = "ctc"
_MIN_DIGITS = 3


class CtcExporter(Exporter):
    name = "ctc"
    tasks = (INSTANCE,)
    tables = (f"{_FOLDER}/",)
    needs_tracks = True

    def encode(self, result: ImageResult) -> Iterator[Any]:
        objects = result.labels.objects
        assert objects is not None and objects.track_ids is not None
        tracks, parents = objects.track_ids.tolist(), objects.columns["parent_track"].tolist()
        for track, parent, (window, mask) in zip(tracks, parents, objects.patches(), strict=True):
            yield track, parent, RLE.from_mask(mask, window.top, window.left).to_counts(result.image.size[0]).tolist()

    def write_tables(self, planes: Sequence[EncodedPlane], folder: Path) -> None:
        """Write a folder for each stack or video, and for each folder of frames, named after it with `_RES`."""
        sequences = defaultdict(list)
        for name, group in groupby(planes, lambda plane: PurePosixPath(plane.name)):
            parts = list(group)
            is_frame = len({(part.plane.t, part.plane.series) for part in parts}) == 1
            for part in parts:
                series = "" if part.plane.series is None else f".series{part.plane.series}"
                sequences[name.parent if is_frame else name, is_frame, series].append(part)
        taken = set()
        for (path, is_folder, series), parts in sequences.items():
            stem = path.as_posix() if is_folder or path.with_suffix("") in taken else path.with_suffix("").as_posix()
            taken.add(PurePosixPath(stem))
            _write_sequence(parts, folder / _FOLDER / ("RES" if stem == "." else f"{stem}{series}_RES"))


def _write_sequence(planes: Sequence[EncodedPlane], folder: Path) -> None:
    frames = defaultdict(list)
    for part in sorted(planes, key=lambda part: (part.plane.t or 0, part.plane.z or 0)):
        frames[part.plane.t or 0].append(part)
    spans = _list_spans(frames)
    dtype, digits = choose_id_dtype(max(spans, default=0)), max(len(str(max(frames))), _MIN_DIGITS)
    starting: dict[int, dict[int, int]] = defaultdict(dict)
    for label, (track, first, _, _) in spans.items():
        starting[first][track] = label
    label_of: dict[int, int] = {}
    example = frames[max(frames)]
    size = example[0].plane.size

    def paint(part: EncodedPlane | None) -> np.ndarray:
        ids = np.zeros(part.plane.size if part else size, dtype)
        for track, _, counts in part.entries() if part else ():
            rle = RLE.from_counts(np.array(counts), len(ids))
            ids[rle.window.slices][rle.decode(rle.window)] = label_of[track]
        return ids

    folder.mkdir(parents=True, exist_ok=True)
    # A damaged frame gets an empty mask, since readers number the files in their order.
    for frame in range(max(frames) + 1):
        label_of |= starting.get(frame, {})
        pages = map(paint, frames[frame]) if frame in frames else (paint(None) for _ in example)
        with atomic_file(folder / f"mask{frame:0{digits}}.tif") as file, tifffile.TiffWriter(file) as tiff:
            for page in pages:
                tiff.write(page, compression="zlib", photometric="minisblack", metadata=None)
    lines = (f"{label} {first} {last} {parent}\n" for label, (_, first, last, parent) in sorted(spans.items()))
    write_text(folder / "res_track.txt", "".join(lines))


def _list_spans(frames: dict[int, list[EncodedPlane]]) -> dict[int, list[int]]:
    """Return each label's track, first frame, last frame and parent label. A track's first label is its id."""
    highest = max((entry[0] for parts in frames.values() for part in parts for entry in part.entries()), default=0)
    spans, label_of = dict[int, list[int]](), dict[int, int]()
    for frame, parts in frames.items():
        for track, parent in {entry[0]: entry[1] for part in parts for entry in part.entries()}.items():
            if (label := label_of.get(track)) is None:
                label_of[track], spans[track] = track, [track, frame, frame, label_of.get(parent, 0)]
            elif spans[label][2] == frame - 1:
                spans[label][2] = frame
            else:
                highest += 1
                label_of[track], spans[highest] = highest, [track, frame, frame, label]
    return spans
