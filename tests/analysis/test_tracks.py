"""Following masks and keypoints through time."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from anysize.analysis.linking import FRAMES_AHEAD, Tracker
from anysize.geometry import Window
from anysize.io.source import ImageRef
from anysize.metrics.sequences import KeptPlane
from anysize.metrics.tracks import score_tracks
from anysize.structures.keypoints import Keypoints, LabelledObject, PointNames
from anysize.structures.objects import Objects
from anysize.tasks.track_table import join_doubts
from moving import draw_balls, draw_division, to_objects

NAMES = PointNames(categories=[{"id": 1, "name": "fly", "keypoints": ["a", "b", "c"]}], channels=[["a"], ["b"], ["c"]])
BODY = np.array([[5.0, 0], [0, 1], [-5, 0]])


def place(x, y):
    return BODY + np.array([x, y])


def to_animals(poses):
    """A frame of {true id: (3, 2) points}, in an order that says nothing."""
    ids = sorted(poses, key=lambda key: np.nansum(poses[key]) * 1000 % 7)
    animals = [LabelledObject([0, 1, 2], poses[key] + 1e5, [2, 2, 2]) for key in ids]
    return replace(Objects.of_keypoints(Keypoints.of(animals, NAMES, (10**6, 10**6))), track_ids=np.array(ids, int))


def follow(frames, animals=None):
    """Return the set of (true id, track, parent), and the (frame, doubt) pairs."""
    tracker, found, doubts = Tracker(animals), set(), []
    for t, objects in enumerate(frames):
        objects = replace(objects, columns={"true": objects.track_ids})
        linked = tracker.link(objects, t, frames[t + 1 : t + 1 + FRAMES_AHEAD])
        found |= set(zip(linked.columns["true"], linked.track_ids, linked.columns["parent_track"], strict=True))
        doubts += [(t, doubt) for doubt in tracker.doubts]
    return found, doubts


@pytest.mark.parametrize("scale", [0.5, 1, 100])
def test_animals_that_cross_keep_their_identities_at_any_scale(scale):
    frames = [to_animals({1: scale * (place(4 * t, 0)), 2: scale * (place(62 - 4 * t, 0.5))}) for t in range(16)]
    assert len(follow(frames)[0]) == 2


def test_the_pose_tells_apart_animals_that_meet_and_turn_back():
    frames = [to_animals({1: BODY - (abs(t - 5), 0), 2: -place(-abs(t - 5), 0)}) for t in range(11)]
    assert len(follow(frames)[0]) == 2


@pytest.mark.parametrize("seed", range(3))
def test_small_fast_objects_are_followed_by_their_observed_motion(seed):
    rng = np.random.default_rng(seed)
    places = 900.0 * np.indices((3, 3)).reshape(2, -1).T + rng.normal(0, 30, (12, 9, 2)).cumsum(axis=0)
    frames = [to_animals({key: BODY + centre for key, centre in enumerate(frame)}) for frame in places]
    assert len(follow(frames)[0]) == 9


def test_hidden_points_and_short_gaps_do_not_break_a_track():
    poses = [{1: place(3 * t, 0), 2: place(3 * t, 30)} for t in range(14)]
    poses[2][1][:2], poses[3][1][1:] = np.nan, np.nan
    for t in (7, 8, 9):
        del poses[t][2]
    found, doubts = follow(list(map(to_animals, poses)))
    assert len(found) == 2
    assert [(t, doubt.reason) for t, doubt in doubts] == [(10, "found again")]


def test_an_animal_that_is_found_as_two_parts_keeps_its_track():
    poses = [{1: place(t, 0)} for t in range(8)]
    poses[4] = {1: place(4, 1), 2: place(4, 0)}
    poses[4][1][0], poses[4][2][1:] = np.nan, np.nan
    assert follow(list(map(to_animals, poses)))[0] == {(1, 1, 0), (2, 2, 0)}


def test_stray_points_in_consecutive_frames_do_not_take_an_animals_track():
    poses = [{1: place(t, 0)} for t in range(8)]
    for t, y in ((4, 4), (5, -8)):
        poses[t][t] = place(t, y)
        poses[t][t][1:] = np.nan
    assert {track for true, track, _ in follow(list(map(to_animals, poses)))[0] if true == 1} == {1}


def test_lone_points_continue_only_points_of_their_name():
    def lone(name, x):
        return np.where(np.arange(3)[:, None] == name, [x, 0.0], np.nan)

    assert len(follow([to_animals({1: lone(0, t % 2), 2: lone(1, 1 - t % 2)}) for t in range(6)])[0]) == 2


def test_a_known_number_of_animals_bridges_any_gap_and_drops_surplus_objects():
    poses = [{1: place(t, 0)} | ({2: place(30 * t, 50)} if t in (0, 20, 21) else {}) for t in range(22)]
    poses[21][3] = place(0, 300)
    frames = list(map(to_animals, poses))
    assert len(follow(frames)[0]) > 3
    found, doubts = follow(frames, animals=2)
    assert {true for true, _, _ in found} == {track for _, track, _ in found} == {1, 2} and len(found) == 2
    assert {(20, "far from where it was"), (21, "surplus object left out")} <= {(t, d.reason) for t, d in doubts}


def test_an_object_that_appears_far_from_one_that_left_is_new():
    frames = [to_animals({1 if t < 5 else 2: place(t, 0 if t < 5 else 500)}) for t in range(8)]
    assert follow(frames) == ({(1, 1, 0), (2, 2, 0)}, [])


def test_identities_that_could_be_exchanged_are_in_doubt():
    poses = [{1: place(0, 3), 2: BODY - (0, 3)}] * 3 + [{1: place(3, 0.1), 2: BODY - (3, 0.1)}]
    ((t, doubt),) = follow(list(map(to_animals, poses)))[1]
    assert (t, doubt.reason, {doubt.track, doubt.other_track}) == (3, "close to another", {1, 2})


def test_the_tracks_of_keypoints_are_scored_on_runs_of_consecutive_frames():
    planes = []
    for t in (*range(8), 20):
        found = to_animals({0: place(t, 1), 1: place(t, 31)})
        truth = to_animals({int(t >= 6): place(t, 0), int(t < 6): place(t, 30)})
        planes.append(KeptPlane(ImageRef(Path("a.mp4"), t=t), Window.of((9, 9)), found, truth))
    scores = score_tracks(planes, 0)
    assert (scores["tracked_frames"], scores["id_switches"], scores["idf1"]) == (8, 2, 75)


def test_a_division_gives_two_new_tracks_with_a_parent():
    found, doubts = follow(list(map(to_objects, draw_division())))
    assert {(true, parent) for true, _, parent in found} == {(1, 0), (2, 0), (3, 1), (4, 1)}
    assert len({track for _, track, _ in found}) == len(found) == 4 and not doubts


def test_a_mask_that_is_split_in_one_frame_has_not_divided():
    movie = np.array([draw_balls((30, 30), [(15, 15, 9)])] * 6)
    movie[3, :, 16:] *= 2
    assert follow(list(map(to_objects, movie)))[0] == {(1, 1, 0), (2, 2, 0)}


def test_two_masks_that_merge_for_a_while_have_not_divided_when_they_part():
    movie = np.array([draw_balls((20, 34), [(10, 9, 7), (10, 23, 7.5)])] * 24)
    movie[10:19] = 2 * (movie[10:19] > 0)
    found, doubts = follow(list(map(to_objects, movie)))
    assert found == {(1, 1, 0), (2, 2, 0)}
    frames = (("a", t, [doubt for frame, doubt in doubts if frame == t]) for t in range(24))
    assert [row[1:6] for row in join_doubts(frames)] == [
        [10, 18, 1, 2, "merged with another"],
        [19, 19, 1, None, "found again"],
    ]


def test_a_saved_state_and_a_repeated_frame_change_nothing():
    movie = draw_division(14)
    movie[2][movie[2] == 2] = 0
    steady, restored = Tracker(), Tracker()
    for t, objects in enumerate(map(to_objects, movie)):
        saved, restored = json.dumps(restored.state_dict()), Tracker()
        restored.load_state_dict(json.loads(saved))
        restored.link(objects[:1], t)
        assert np.array_equal(restored.link(objects, t).track_ids, steady.link(objects, t).track_ids)
        assert restored.state_dict() == steady.state_dict() and restored.doubts == steady.doubts


def test_the_state_does_not_grow_with_the_length():
    tracker = Tracker()
    for t in range(60):
        tracker.link(to_animals({0: BODY, t + 1: place(500 * (t + 1), 0)}) if t > 3 else to_animals({0: BODY}))
    assert tracker.state_dict()["last_id"] > 50 and len(tracker.state_dict()["tracks"]) < 9
