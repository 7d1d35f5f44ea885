"""Joining the masks of slices into 3D objects."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from anysize.analysis.linking import Volume
from anysize.analysis.linking.volumes import separate
from anysize.formats.id_masks import paint_ids
from anysize.geometry import Window
from anysize.ops.assignment import assign
from moving import draw_balls, is_same_partition, to_objects
from objects import box, from_masks


def link(ids):
    """Link slices whose own ids are not used."""
    volume = Volume([to_objects(plane) for plane in ids])
    chosen = volume.list_objects(np.arange(len(volume)))
    return np.array(
        [paint_ids(volume.read_slice(z, chosen), Window.of(ids.shape[1:]), np.int64) for z in range(len(ids))]
    )


def find_worst_iou(truth, found):
    assert found.max() == truth.max()
    pairs = ((truth == value, found == np.bincount(found[truth == value]).argmax()) for value in np.unique(truth)[1:])
    return min((first & second).sum() / (first | second).sum() for first, second in pairs)


@pytest.mark.parametrize("seed", range(5))
def test_assignment_has_the_highest_total_gain(seed):
    rng = np.random.default_rng(seed)
    gains = rng.random((9, 7)) * (rng.random((9, 7)) < 0.3)
    rows, columns = np.nonzero(gains)
    chosen = assign(rows, columns, gains[rows, columns])
    assert len(set(rows[chosen])) == len(set(columns[chosen])) == len(chosen)
    assert gains[rows, columns][chosen].sum() == pytest.approx(gains[linear_sum_assignment(gains, maximize=True)].sum())


@pytest.mark.parametrize("step", [1, 2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_balls_that_touch_in_any_direction_stay_apart(seed, step):
    rng, balls = np.random.default_rng(seed), [(20, 20, 20, 7)]
    while len(balls) < 7:
        direction = rng.normal(size=3)
        centre = balls[rng.integers(len(balls))][:3] + 13.5 * direction / np.linalg.norm(direction)
        if centre.min() > 6 and centre.max() < 40 and all(np.linalg.norm(centre - ball[:3]) > 13.4 for ball in balls):
            balls.append((*centre, 7))
    truth = draw_balls((47, 47, 47), balls)[::step]
    assert find_worst_iou(truth, link(truth)) > 0.85


@pytest.mark.parametrize("gap", [-2, 0, 1])
def test_balls_above_one_another_stay_apart(gap):
    truth = draw_balls((44, 20, 20), [(7 + (13 + gap) * index, 10, 10, 6.6) for index in range(3)])
    assert find_worst_iou(truth, link(truth)) > 0.9


@pytest.mark.parametrize("fault", ["split", "missed", "shrunk", "merged"])
@pytest.mark.parametrize("z", [5, 8, 10])
def test_a_fault_in_one_slice_leaves_the_objects_whole(fault, z):
    truth = draw_balls((17, 20, 34), [(8, 10, 10, 7.5), (8, 10, 23, 7.5)])
    spoilt = truth.copy()
    if fault == "merged":
        spoilt[z] = spoilt[z] > 0
    else:
        columns = {"split": 10, "missed": 0, "shrunk": 8}[fault]
        spoilt[z, :, columns:][truth[z, :, columns:] == 1] = 3 if fault == "split" else 0
    found = link(spoilt)
    assert is_same_partition(truth, found) if fault == "split" else find_worst_iou(truth, found) > 0.9


def test_objects_without_a_waist_are_cut_where_their_centre_steps_sideways():
    centres = [8] * 7 + [9.5, 11, 12.5] + [14] * 7
    found = link(np.array([draw_balls((18, 24), [(9, x, 7)]) for x in centres]))
    assert found.max(axis=(1, 2))[[0, 7, 9, 16]].tolist() == [1, 1, 2, 2]


def test_a_slanted_tube_is_one_object():
    truth = np.array([draw_balls((16, 70), [(8, 6 + 3 * z, 5)]) for z in range(18)])
    assert is_same_partition(truth, link(truth))


def test_specks_go_unless_they_are_at_an_end_or_all_objects_are_flat():
    truth = draw_balls((15, 30, 30), [(7, 10, 10, 6)])
    truth[0, 24:28, 24:28] = 2
    spoilt = truth.copy()
    spoilt[6, 24:28, 24:28] = 3
    assert is_same_partition(truth, link(spoilt))
    spoilt[truth == 1] = 0
    assert is_same_partition(spoilt, link(spoilt))


def test_a_volume_may_be_empty():
    assert not link(np.zeros((3, 4, 4), int)).any()


def test_an_object_has_the_mean_score_and_the_main_class_of_its_voxels():
    sides, classes, scores = (4, 6, 4), (0, 1, 0), (0.2, 0.9, 0.3)
    slices = [
        from_masks([box((9, 9), 1, 1, n, n)], [c], scores=[s]) for n, c, s in zip(sides, classes, scores, strict=True)
    ]
    volume = Volume(slices)
    assert volume.scores == pytest.approx([np.average(scores, weights=np.square(sides))])
    assert (volume.classes.tolist(), volume.voxels.tolist()) == ([1], [68])


def test_shared_pixels_go_to_the_earlier_mask_and_weak_duplicates_are_dropped():
    masks = [box((9, 20), 0, left, 8, 8) for left in (0, 1, 6)]
    assert separate(from_masks(masks), np.ones(3, bool)).windows.tolist() == [[0, 0, 8, 8], [0, 8, 8, 6]]
