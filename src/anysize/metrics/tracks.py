"""Scores of tracks: identity switches, IDF1, and the Cell Tracking Challenge's TRA.

A *node* is an object in one frame, as (frame, track id). A predicted mask matches each labelled one that it covers by
more than half, which is the challenge's rule and also serves labels that only mark each cell.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anysize.analysis.linking import FRAMES_AHEAD, PARENT_TRACK, WEAK_SHARE, Tracker, Volume
from anysize.analysis.linking.detections import list_detections
from anysize.formats.layouts.cell_tracking import locate_frame, read_lineage, read_markers
from anysize.io.source import ImageRef
from anysize.metrics.sequences import Extents, KeptPlane, get_ids, keeps_ids, list_runs, sum_overlaps
from anysize.ops.assignment import assign
from anysize.structures.boxes import find_overlaps
from anysize.structures.objects import Objects

Node = tuple[int, int]
Edges = dict[tuple[Node, Node], bool]
"""The links between nodes, and whether each is one of a division."""

TRACK_LABELS = {"idf1": "IDF1", "id_switches": "Identity switches", "tra": "TRA"}
TRACK_DEFINITION = (
    "Tracks are those that predict --track gives on each run of consecutive frames. IDF1 is the share of objects that "
    "have the right identity, and TRA is the Cell Tracking Challenge's measure."
)
_MIN_FRAMES = 3
_SPLIT, _ADD_NODE, _DELETE_NODE, _DELETE_EDGE, _ADD_EDGE, _CHANGE_EDGE = 10, 20, 2, 2, 3, 2
"""Twice the challenge's cost of each correction that turns the predicted graph into the labelled one."""


class FrameMatches(NamedTuple):
    """The track ids of one frame."""

    predicted: Sequence[int]
    labelled: Sequence[int]
    pairs: Sequence[tuple[int, int, float]]
    """A predicted id, a labelled id that it matches, and how well, as a positive number."""


def count_errors(
    frames: Sequence[FrameMatches], parents: Mapping[int, int], true_parents: Mapping[int, int]
) -> Counter[str]:
    """Return the sums from which the scores of one sequence follow. The mappings give a track's mother."""
    counts, together, last_match = Counter[Any](), Counter[tuple[int, int]](), dict[int, int]()
    truth_of: dict[Node, Node] = {}
    for frame, (predicted, labelled, pairs) in enumerate(frames):
        counts.update(frames=1, predicted=len(predicted), labelled=len(labelled))
        together.update(pair[:2] for pair in pairs)
        for track, true_track in _choose_pairs({pair[:2]: pair[2] for pair in pairs}):
            counts["id_switches"] += last_match.get(true_track, track) != track
            last_match[true_track] = track
        matches = Counter(track for track, _, _ in pairs)
        found = len({true_track for _, true_track, _ in pairs})
        counts["cost"] += _SPLIT * (len(pairs) - len(matches)) + _ADD_NODE * (len(labelled) - found)
        counts["cost"] += _DELETE_NODE * (len(predicted) - len(matches))
        truth_of |= {(frame, track): (frame, true_track) for track, true_track, _ in pairs if matches[track] == 1}
    counts["identified"] = sum(together[pair] for pair in _choose_pairs(together))

    edges = _list_edges([frame.predicted for frame in frames], parents)
    true_edges = _list_edges([frame.labelled for frame in frames], true_parents)
    matched = {(truth_of[a], truth_of[b]): kind for (a, b), kind in edges.items() if a in truth_of and b in truth_of}
    counts["cost"] += _DELETE_EDGE * len(matched.keys() - true_edges) + _ADD_EDGE * len(true_edges.keys() - matched)
    counts["cost"] += _CHANGE_EDGE * sum(true_edges.get(edge, kind) != kind for edge, kind in matched.items())
    counts["cost_of_nothing"] = _ADD_NODE * counts["labelled"] + _ADD_EDGE * len(true_edges)
    mothers = {edge[0] for edge, kind in true_edges.items() if kind}
    missed = {edge[0] for edge, kind in true_edges.items() if kind and not matched.get(edge)}
    counts.update(divisions=len(mothers), divisions_correct=len(mothers - missed))
    counts["divisions_found"] = len({edge[0] for edge, kind in edges.items() if kind})
    return counts


def _choose_pairs(gains: Mapping[tuple[int, int], float]) -> list[tuple[int, int]]:
    pairs = list(gains)
    rows, columns = np.reshape(pairs, (-1, 2)).T
    return [pairs[index] for index in assign(rows, columns, np.array(list(gains.values()), np.float64))]


def _list_edges(frames: Sequence[Sequence[int]], parents: Mapping[int, int]) -> Edges:
    latest: dict[int, Node] = {}
    edges = []
    for frame, tracks in enumerate(frames):
        sources = ((latest.get(track) or latest.get(parents.get(track, -1)), track) for track in tracks)
        edges += [(source, (frame, track)) for source, track in sources if source]
        latest |= {track: (frame, track) for track in tracks}
    leaving = Counter(source for source, _ in edges)
    return {edge: leaving[edge[0]] > 1 for edge in edges}


def summarise(counts: Counter[str]) -> dict[str, Any]:
    """Return the metrics by JSON key."""
    return {
        "idf1": 200 * counts["identified"] / (counts["predicted"] + counts["labelled"]),
        "id_switches": counts["id_switches"],
        "tra": 100 * max(1 - counts["cost"] / counts["cost_of_nothing"], 0),
        "tracked_frames": counts["frames"],
        **{key: counts[key] for key in ("divisions", "divisions_found", "divisions_correct")},
    }


def is_frame(ref: ImageRef) -> bool:
    return ref.t is not None or locate_frame(ref.path) is not None


def score_tracks(planes: Iterable[KeptPlane], threshold: float) -> dict[str, Any]:
    """Track each run of consecutive frames whose labels have tracks, and return the metrics, if there is such a run.

    `threshold` is the score at which a mask or a volume counts.
    """
    counts = Counter[str]()
    for frames in _list_sequences(planes):
        first = frames[0][0]
        if first.ref.t is None:
            truths = [[read_markers(plane.ref).crop(plane.region) for plane in slices] for slices in frames]
            lineage: dict[int, int] | None = read_lineage(first.ref.path)
        else:
            truths, lineage = [[plane.truth for plane in slices] for slices in frames], None
            if not _has_tracks(truths):
                continue
        matches, parents = _track_and_match(frames, truths, threshold)
        # Labels without a lineage cannot show that a division is wrong.
        counts.update(count_errors(matches, {} if lineage is None else parents, lineage or {}))
    return summarise(counts) if counts["labelled"] else {}


def _list_sequences(planes: Iterable[KeptPlane]) -> Iterator[list[list[KeptPlane]]]:
    """Yield runs of consecutive time points, each of which is a run of slices or a single plane."""
    slices = (
        ((plane.ref._replace(z=None), plane.region), plane.ref.z or 0, plane) for plane in planes if is_frame(plane.ref)
    )
    frames = []
    for run in list_runs(slices):
        ref = run[0].ref
        sequence, frame = (ref.path, ref.t) if ref.t is not None else locate_frame(ref.path) or (None, 0)
        frames.append(((sequence, ref.series, run[0].region, ref.z, len(run)), frame, run))
    return (run for run in list_runs(frames) if len(run) >= _MIN_FRAMES)


def _has_tracks(truths: Sequence[Sequence[Objects]]) -> bool:
    if truths[0][0].masks is None:
        return any(truth.track_ids is not None for slices in truths for truth in slices)
    fullest = max(range(len(truths[0])), key=lambda z: sum(len(slices[z]) for slices in truths))
    return keeps_ids([slices[fullest] for slices in truths])


def _track_and_match(
    frames: Sequence[Sequence[KeptPlane]], truths: Sequence[Sequence[Objects]], threshold: float
) -> tuple[list[FrameMatches], dict[int, int]]:
    """Return the matches of each frame, and the mother of each predicted track that has one."""
    volumes = [
        Volume([plane.predicted for plane in slices])
        if slices[0].ref.z is not None and slices[0].predicted.masks is not None
        else None
        for slices in frames
    ]
    found = [
        slices[0].predicted
        if volume is None
        else volume.project(volume.find_counted(WEAK_SHARE * threshold, slices[0].min_voxels))
        for slices, volume in zip(frames, volumes, strict=True)
    ]
    tracker, matches, parents = Tracker(), [], dict[int, int]()
    for index, (slices, volume, truth) in enumerate(zip(frames, volumes, truths, strict=True)):
        tracked = tracker.link(found[index], index, found[index + 1 : index + 1 + FRAMES_AHEAD], threshold)
        tracks = get_ids(tracked).tolist()
        parents |= {
            track: parent
            for track, parent in zip(tracks, tracked.columns[PARENT_TRACK].tolist(), strict=True)
            if parent
        }
        if tracked.masks is None:
            matches.append(_match_points(tracked, truth[0], slices[0].radius))
        else:
            masks = [tracked] if volume is None else [volume.read_slice(z, tracked) for z in range(len(slices))]
            matches.append(_match_masks(tracks, masks, truth))
    return matches, parents


def _match_masks(tracks: list[int], predicted: Sequence[Objects], truth: Sequence[Objects]) -> FrameMatches:
    labelled = Extents.of(truth)
    first, second, shared = sum_overlaps(zip(predicted, truth, strict=True))
    columns = np.searchsorted(labelled.ids, second)
    is_target = ~labelled.crowd & (labelled.ids >= 0)
    covers = (2 * shared > labelled.voxels[columns]) & is_target[columns]
    # An object that is mostly in an ignored region is neither right nor wrong.
    sizes = Extents.of(predicted)
    is_ignored = ~is_target[columns] & (2 * shared > sizes.voxels[np.searchsorted(sizes.ids, first)])
    ignored = set(first[is_ignored].tolist()) - set(first[covers].tolist())
    pairs = zip(first[covers].tolist(), second[covers].tolist(), shared[covers].tolist(), strict=True)
    return FrameMatches(
        [track for track in tracks if track not in ignored], labelled.ids[is_target].tolist(), list(pairs)
    )


def _match_points(predicted: Objects, truth: Objects, radius: float) -> FrameMatches:
    """Pair objects one to one if their points are on average within half the labelled one's size, or `radius`."""
    assert truth.keypoints is not None
    truth = truth[np.unique(truth.keypoints.objects[truth.keypoints.present])]
    found, labelled, true_ids = list_detections(predicted), list_detections(truth), get_ids(truth)
    reaches = np.array([max(entry.size / 2, radius) for entry in labelled])
    gains = {}
    for column, row in zip(
        *find_overlaps(truth.boxes + np.outer(reaches, [-1, -1, 1, 1]), predicted.boxes), strict=True
    ):
        if (distance := labelled[column].measure_distance(found[row], np.zeros(2))) < reaches[column]:
            gains[row, column] = 1 - distance / reaches[column]
    tracks, chosen = get_ids(predicted).tolist(), _choose_pairs(gains)
    # An animal that is labelled without a track cannot be scored.
    ignored = {tracks[row] for row, column in chosen if true_ids[column] < 0}
    pairs = [
        (tracks[row], int(true_ids[column]), gains[row, column]) for row, column in chosen if true_ids[column] >= 0
    ]
    return FrameMatches([track for track in tracks if track not in ignored], true_ids[true_ids >= 0].tolist(), pairs)
