"""Predicted keypoints as DeepLabCut's table and as SLEAP's file.

A video or a time stack gets a file of its own, and all still images share one.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.formats.coco import POSITION_DECIMALS, SCORE_DECIMALS
from anysize.formats.export import Destination, EncodedPlane, Exporter, ImageResult, SeriesShape
from anysize.io.atomic import atomic
from anysize.io.tables import write_csv
from anysize.structures import Schema
from anysize.structures.traits import KEYPOINTS, TaskTraits

NO_ANIMAL = "single"
"""The individual under which DeepLabCut lists the points that belong to no animal."""
_ROWS_AT_ONCE = 4096
_PREDICTED_INSTANCE = 1


def import_sleap_io(path: Path | None = None) -> Any:
    try:
        import sleap_io
    except ImportError as error:
        raise InputError("SLEAP's files need sleap-io", "Install it: pip install 'anysize[sleap]'", path) from error
    return sleap_io


class _Pose(NamedTuple):
    category: str
    track: int | None
    score: float
    points: list[tuple[int, float, float, float]]
    """The index of each point's name, its x and y with pixel centres at whole numbers, and its score."""


def _read_poses(plane: EncodedPlane) -> list[_Pose]:
    return [_Pose(*entry) for entry in plane.entries()]


class _PoseExporter(Exporter):
    tasks = (KEYPOINTS,)
    ending: ClassVar[str]

    def __init__(self, schema: Schema, task: TaskTraits) -> None:
        super().__init__(schema, task)
        assert schema.keypoints is not None
        self._names = schema.keypoints

    def explain_refusal(self, series: SeriesShape) -> str | None:
        if series.is_stack and (series.slices > 1 or series.frames == 1):
            return "it describes images and videos, and not z-stacks"
        return None

    def endings(self, series: SeriesShape) -> list[str]:
        return [self.ending] if series.is_stack else []

    def encode(self, result: ImageResult) -> Iterable[Any]:
        objects, names = result.labels.objects, self._names.names
        assert objects is not None and objects.scores is not None and objects.keypoints is not None
        points = objects.keypoints
        assert points.scores is not None
        positions, scores = (points.positions - 0.5).round(POSITION_DECIMALS), points.scores.round(SCORE_DECIMALS)
        by_object: dict[int, dict[int, tuple[float, ...]]] = defaultdict(dict)
        for number, channel, position, score in zip(points.objects, points.channels, positions, scores, strict=True):
            # The points of merged names take those names in turn.
            slots = map(names.index, self._names.channels[channel])
            by_object[number][next(slot for slot in slots if slot not in by_object[number])] = (*position, score)
        for number, slots_filled in sorted(by_object.items()):
            track = None if objects.track_ids is None else int(objects.track_ids[number]) or None
            category = self._names.categories[objects.classes[number]].name
            yield category, track, objects.scores[number], [(slot, *row) for slot, row in slots_filled.items()]

    def write_series(self, planes: Sequence[EncodedPlane], destination: Destination) -> None:
        self._write(destination.path(self.ending), planes, destination)

    def write_tables(self, planes: Sequence[EncodedPlane], folder: Path) -> None:
        by_input = defaultdict(list)
        for plane in planes:
            by_input[plane.name].append(plane)
        if stills := [parts[0] for parts in by_input.values() if len(parts) == 1]:
            self._write(folder / self.tables[0], sorted(stills, key=lambda still: still.plane.t or 0), None)

    @abstractmethod
    def _write(self, path: Path, planes: Sequence[EncodedPlane], video: Destination | None) -> None:
        """Write the frames of `video`, or still images if it is None."""


def _name_individuals(poses: Sequence[_Pose]) -> list[str]:
    """An object without a track becomes the first individual that has none of its points yet."""
    individuals, taken = [], defaultdict[str, set[int]](set)
    for pose in poses:
        slots = {point[0] for point in pose.points}
        numbered = (f"individual{number}" for number in count(pose.track or 1))
        candidates = chain([NO_ANIMAL] if pose.category == NO_ANIMAL else [], numbered)
        individuals.append(next(name for name in candidates if taken[name].isdisjoint(slots)))
        taken[individuals[-1]] |= slots
    return individuals


class DeepLabCutExporter(_PoseExporter):
    name = "dlc"
    ending = ".dlc.csv"
    tables = ("dlc.csv",)

    def _write(self, path: Path, planes: Sequence[EncodedPlane], video: Destination | None) -> None:
        used = {name for plane in planes for name in _name_individuals(_read_poses(plane))} or {"individual1"}
        individuals = sorted(used, key=lambda name: (name == NO_ANIMAL, len(name), name))
        columns = [
            (who, part, axis) for who in individuals for part in self._names.names for axis in ("x", "y", "likelihood")
        ]
        header = [
            [title, *cells]
            for title, cells in zip(("individuals", "bodyparts", "coords"), zip(*columns, strict=True), strict=True)
        ]
        if self._names.one_object and len(individuals) == 1:
            del header[0]
        rows = chain(header, self._list_rows(planes, individuals, video))
        write_csv(path, ["scorer", *["anysize"] * len(columns)], rows)

    def _list_rows(
        self, planes: Sequence[EncodedPlane], individuals: list[str], video: Destination | None
    ) -> Iterator[list[Any]]:
        """Programs take a row's position for its frame, so a frame that could not be read has an empty row."""
        width = 3 * len(self._names.names)
        starts = {name: number * width for number, name in enumerate(individuals)}
        by_index = {plane.name if plane.plane.t is None else plane.plane.t: plane for plane in planes}
        indices: Iterable[Any] = by_index
        if video is not None:
            indices = range(video.series.frames)
        elif all(isinstance(index, int) for index in by_index) and len(by_index) == len(planes):
            indices = range(int(max(by_index)) + 1)
        else:
            indices = by_index = {plane.name: plane for plane in planes}
        for index in indices:
            cells: list[Any] = [""] * (width * len(individuals))
            poses = _read_poses(by_index[index]) if index in by_index else []
            for individual, pose in zip(_name_individuals(poses), poses, strict=True):
                for slot, *values in pose.points:
                    first = starts[individual] + 3 * slot
                    cells[first : first + 3] = values
            yield [index, *cells]


class SleapExporter(_PoseExporter):
    name = "sleap"
    ending = ".slp"
    tables = ("predictions.slp",)

    def __init__(self, schema: Schema, task: TaskTraits) -> None:
        super().__init__(schema, task)
        self._sleap_io = import_sleap_io()

    def _write(self, path: Path, planes: Sequence[EncodedPlane], video: Destination | None) -> None:
        """sleap-io writes the description. The instances are streamed, since it would hold them all in memory."""
        import h5py

        sio, names = self._sleap_io, self._names
        edges = {
            (entry.keypoints[a], entry.keypoints[b]): None for entry in names.categories for a, b in entry.skeleton
        }
        skeleton = sio.Skeleton(names.names, edges=list(edges), symmetries=list(names.flip_pairs), name="Skeleton-0")
        filenames, places = _list_videos(planes, video)
        tracks = sorted({pose.track for plane in planes for pose in _read_poses(plane) if pose.track is not None})
        labels = sio.Labels(
            videos=[sio.Video(name, open_backend=False, backend_metadata=_describe_video(name)) for name in filenames],
            skeletons=[skeleton],
            tracks=[sio.Track(f"track_{track}") for track in tracks],
        )
        track_rows = {track: row for row, track in enumerate(tracks)}

        def list_frames() -> Iterator[dict[str, Any]]:
            first = 0
            for number, (plane, (source, frame)) in enumerate(zip(planes, places, strict=True)):
                end = first + len(_read_poses(plane))
                yield {
                    "frame_id": number,
                    "video": source,
                    "frame_idx": frame,
                    "instance_id_start": first,
                    "instance_id_end": end,
                }
                first = end

        def list_instances() -> Iterator[dict[str, Any]]:
            poses = ((number, pose) for number, plane in enumerate(planes) for pose in _read_poses(plane))
            points = len(names.names)
            for row, (number, pose) in enumerate(poses):
                yield {
                    "instance_id": row,
                    "instance_type": _PREDICTED_INSTANCE,
                    "frame_id": number,
                    "track": -1 if pose.track is None else track_rows[pose.track],
                    "from_predicted": -1,
                    "score": pose.score,
                    "point_id_start": row * points,
                    "point_id_end": (row + 1) * points,
                }

        def list_points() -> Iterator[dict[str, Any]]:
            for pose in (pose for plane in planes for pose in _read_poses(plane)):
                found = {slot: {"x": x, "y": y, "score": score, "visible": True} for slot, x, y, score in pose.points}
                yield from (found.get(slot, {"x": np.nan, "y": np.nan}) for slot in range(len(names.names)))

        with atomic(path, suffix="") as temporary:
            sio.save_slp(labels, str(temporary), verbose=False)
            with h5py.File(temporary, "a") as file:
                _replace_table(file, "frames", list_frames())
                _replace_table(file, "instances", list_instances())
                _replace_table(file, "pred_points", list_points())


def _list_videos(planes: Sequence[EncodedPlane], video: Destination | None) -> tuple[list[Any], list[tuple[int, int]]]:
    """Return the file names of SLEAP's videos, and each plane's video and frame. Images of one size are one video."""
    if video is not None:
        return [video.input_path], [(0, plane.plane.t or 0) for plane in planes]
    by_size: dict[Any, tuple[int, list[str]]] = {}
    places = []
    for plane in planes:
        number, files = by_size.setdefault(tuple(plane.plane.size), (len(by_size), []))
        places.append((number, len(files)))
        files.append(plane.name)
    return [files for _, files in by_size.values()], places


def _describe_video(filename: str | list[str]) -> dict[str, Any]:
    if isinstance(filename, list):
        return {"filename": filename[0], "filenames": filename}
    return {"filename": filename, "bgr": True, "dataset": "", "input_format": ""}


def _replace_table(file: Any, name: str, rows: Iterator[dict[str, Any]]) -> None:
    """Replace an empty HDF5 table by one with these rows. A column that a row lacks is 0."""
    dtype = file[name].dtype
    del file[name]
    table = file.create_dataset(name, (0,), dtype, maxshape=(None,))
    while batch := [tuple(row.get(column, 0) for column in dtype.names) for row in islice(rows, _ROWS_AT_ONCE)]:
        table.resize(len(table) + len(batch), axis=0)
        table[-len(batch) :] = np.array(batch, dtype)
