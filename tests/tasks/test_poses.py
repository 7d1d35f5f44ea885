"""Keypoints that are grouped into objects: targets, grouping across tiles, and OKS AP."""

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from anysize.data.dataset import Record
from anysize.errors import InputError
from anysize.geometry import Transform, Window
from anysize.inference.predictor import Predictor
from anysize.io.source import ImageRef
from anysize.methods.grouping import Votes, group_votes
from anysize.methods.peaks import Peaks
from anysize.methods.poses import PoseTargets
from anysize.methods.settings import KeypointSettings
from anysize.metrics.oks import compute_oks_ap
from anysize.structures import Labels, Schema
from anysize.structures.keypoints import Keypoints, LabelledObject, PointCategory
from anysize.structures.labels import Sample
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster
from anysize.tiling import sweep
from anysize.training.label_shift import adopt_label_shift, remove_label_shift
from anysize.training.state import RunState
from flies import FLIES, FLY, assert_same_poses, draw, fly, list_poses, pose_model

SIZE = (120, 136)


def crowd():
    """Two that lie head on tail, two that cross, one on a corner, and one with hidden points."""
    poses = np.array([fly(30, 30), fly(59, 31), fly(95, 80, 20), fly(99, 84, 110), fly(22, 104), fly(105, 25, 200)])
    poses[5, :2] = np.nan
    return poses


@pytest.mark.parametrize(
    ("plan", "options", "sigma", "tolerance"),
    [
        ({}, {}, 2, 0.02),
        ({}, {"tile": 32, "stride": 24}, 2, 0.02),
        ({}, {"tile": 48, "tta": True}, 2, 0.3),
        ({"data__scale": 0.5}, {"tile": 32}, 4, 0.2),
        ({"stride": 4, "keypoints__sigma": 3.5}, {"tile": 48}, 3.5, 0.4),
    ],
)
def test_touching_and_partly_hidden_animals_keep_their_points(tmp_path, monkeypatch, plan, options, sigma, tolerance):
    for name, value in (("BLOCK_BYTES", 1), ("MAX_BYTES_PER_VIEW", 0), ("STRIPE_STEP", 16)):
        monkeypatch.setattr(sweep, name, value)
    result = pose_model(tmp_path, **plan).predict(draw(SIZE, crowd(), sigma), **options)
    assert_same_poses(list_poses(result), crowd(), tolerance)
    assert sorted(entry["num_keypoints"] for entry in result.annotations()) == [2, 4, 4, 4, 4, 4]


def test_animals_of_a_few_pixels_are_told_apart(tmp_path):
    poses = [fly(20 + 8 * index, 30 + index, 40 * index, length=5) for index in range(6)]
    model = pose_model(tmp_path, size=5.0, keypoints__sigma=1.0)
    assert_same_poses(list_poses(model.predict(draw((64, 96), poses, 1.0), tile=32)), poses, 0.05)


@pytest.mark.parametrize("degrees", [0, 90, 215])
def test_a_shared_shift_is_taken_off_the_targets_once_validation_has_found_it(degrees):
    state = RunState()
    for state.done, found in ((0.05, [9.0, 9.0]), (0.2, [-2.0, 0.5]), (0.3, [-2.3, 0.4])):
        state.last_calibration = {"keypoints.calibrated_shift": found}
        adopt_label_shift(state)
    transform = Transform.identity(SIZE).resize((60, 68)).flip().rotate(degrees, (34, 30))
    points = make_keypoints([fly(68, 60) + np.array([-2, 0.5])], SIZE)
    labels = Labels(objects=Objects.of_keypoints(points, np.zeros(1, np.int64))).warp(transform)
    moved = remove_label_shift(Sample(None, None, transform, labels), state.label_shift)
    np.testing.assert_allclose(moved.keypoints.positions, transform.to_canvas(fly(68, 60)))


def test_unique_points_are_one_object_however_far_apart(tmp_path):
    schema = Schema.of_keypoints([FLY, PointCategory(id=2, name="single", keypoints=("door", "well"))])
    poses = np.full((4, 6, 2), np.nan)
    poses[:2, :4], poses[2, 4], poses[3, 5] = (fly(30, 30), fly(70, 60)), (3, 4), (130, 110)
    result = pose_model(tmp_path, schema, keypoints__unique_categories=["single"]).predict(draw(SIZE, poses))
    assert_same_poses(list_poses(result), [*poses[:2], np.fmin(poses[2], poses[3])], 0.02)
    assert [entry["category_id"] for entry in result.annotations()] == [1, 1, 2]


def test_an_image_without_animals_has_no_objects(tmp_path):
    result = pose_model(tmp_path).predict(draw((32, 32), np.full((1, 4, 2), np.nan)))
    assert (len(result), result.annotations(), len(result.objects)) == (0, [], 0)


def test_grouping_cannot_be_switched_after_training(tmp_path):
    with pytest.raises(InputError, match="cannot be changed after training"):
        pose_model(tmp_path).predict(draw(SIZE, crowd()), set={"keypoints.grouped": False})


@pytest.mark.parametrize("seed", range(5))
def test_noisy_votes_and_false_peaks_do_not_mix_neighbours(seed):
    rng = np.random.default_rng(seed)
    owners, channels = np.indices((100, 12)).reshape(2, -1)[:, rng.random(1200) < 0.85]
    centres = 40.0 * np.column_stack(np.divmod(owners, 10)) + rng.normal(0, 4, (len(owners), 2))
    false = rng.choice(len(owners), 100)
    scores = np.append(rng.uniform(0.4, 1, len(owners)), rng.uniform(0.03, 0.15, 100))
    centres = np.concatenate([centres, centres[false] + rng.normal(0, 8, (100, 2))])
    votes = Votes(centres, np.full(len(scores), 100.0), np.append(channels, channels[false]), scores)
    found = group_votes(votes)[: len(owners)]
    assert len(set(found)) == len(set(zip(found, owners, strict=True))) == 100


@pytest.mark.parametrize(("distance", "points", "count"), [(60, 2, 1), (60, 6, 2), (150, 2, 2)])
def test_a_few_points_beside_a_whole_animal_are_no_second_one(distance, points, count):
    centres = np.repeat([[0.0, 0], [distance, 0]], (12, points), axis=0)
    channels = np.append(np.arange(12), np.arange(points))
    found = group_votes(Votes(centres, np.full(len(centres), 100.0), channels, np.full(len(centres), 0.7)))
    assert len(set(found[:12])) == 1 and len(set(found) - {-1}) == count


def test_two_halves_of_an_animal_that_vote_apart_are_one():
    centres = np.repeat([[0.0, 0], [40, 0]], (7, 5), axis=0)
    assert set(group_votes(Votes(centres, np.full(12, 100.0), np.arange(12), np.full(12, 0.7)))) == {0}


def make_keypoints(poses, size=SIZE):
    objects = [LabelledObject(range(4), pose, [2] * 4) for pose in poses]
    return Keypoints.of(objects, FLIES.keypoints, size)


def test_offsets_lead_to_the_centre_of_an_animal_that_a_mirrored_crop_cuts():
    points = make_keypoints([fly(5, 40), fly(60, 60, 90)]).warp(Transform.identity(SIZE).flip())
    labels = Labels(objects=Objects.of_keypoints(points), labelled=ArrayRaster(np.ones(SIZE, bool)))
    targets = PoseTargets.of(labels, KeypointSettings())
    votes = (targets.positions + targets.offsets).numpy()
    np.testing.assert_allclose(votes, [(136 - 2, 40)] + [(136 - 60, 57)] * 4, atol=1e-4)
    # Planes that hold the right offset around each point have no error.
    planes = torch.zeros(2, 4, 30, 34)
    for (x, _), channel, offset in zip(targets.positions, targets.channels, targets.offsets, strict=True):
        planes[:, channel, :, max(int(x / 4) - 5, 0) : int(x / 4) + 6] = offset[:, None, None]
    assert targets.sum_errors(planes.flatten(0, 1), 4, 8.0) == 0
    assert targets.sum_errors(planes.flip(0).flatten(0, 1), 4, 8.0) > 1


@pytest.mark.parametrize("seed", range(4))
def test_oks_ap_equals_that_of_pycocotools(seed):
    rng, sigmas = np.random.default_rng(seed), np.array([0.03, 0.05, 0.1, 0.2])
    images, truths, detections = [], [], []
    for image in range(12):
        poses = [fly(*rng.uniform(200, 240, 2), *rng.uniform(20, 60, 2)) for _ in range(rng.integers(0, 5))]
        for pose in poses:
            pose[rng.integers(4, 12) % 8 :][:1] = np.nan
            rows = np.nan_to_num(np.column_stack([pose, 2 * np.isfinite(pose[:, 0])]))
            sides = np.nanmax(pose, axis=0) - np.nanmin(pose, axis=0)
            entry = {"keypoints": rows.ravel().tolist(), "area": sides.prod(), "bbox": [0, 0, 1, 1], "iscrowd": 0}
            truths.append(entry | {"id": len(truths) + 1, "image_id": image, "category_id": 1, "num_keypoints": 3})
        guesses = [pose + rng.normal(0, rng.uniform(0.3, 4), (4, 2)) for pose in poses for _ in range(rng.integers(3))]
        guesses = np.reshape([*guesses, fly(220, 220)], (-1, 4, 2))
        objects, channels = np.nonzero(np.isfinite(guesses[..., 0]))
        scores = rng.random(len(guesses))
        peaks = Peaks(guesses[objects, channels], channels, scores[objects], objects=objects)
        images.append((make_keypoints(poses, (400, 400)), peaks))
        for guess, score in zip(guesses, scores, strict=True):
            keypoints = np.nan_to_num(np.column_stack([guess, np.ones(4)])).ravel().tolist()
            detections.append({"image_id": image, "category_id": 1, "keypoints": keypoints, "score": score})
    coco = COCO()
    coco.dataset = {"images": [{"id": n} for n in range(12)], "annotations": truths, "categories": [{"id": 1}]}
    coco.dataset["info"] = {}
    coco.createIndex()
    oracle = COCOeval(coco, coco.loadRes(detections), "keypoints")
    oracle.params.kpt_oks_sigmas = sigmas
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert 0.02 < oracle.stats[0] < 0.9
    assert compute_oks_ap(images, [range(4)], sigmas, 1.0) == pytest.approx(100 * oracle.stats[0])


@pytest.mark.parametrize(("shift", "noise"), [((-1.0, 0.75), 0.2), ((0.0, 0.0), 1.0)])
def test_validation_finds_a_shift_that_all_labels_share(tmp_path, shift, noise):
    model, rng, size = pose_model(tmp_path), np.random.default_rng(0), (48, 64)
    predictor = Predictor(model.plan, model.network, torch.device("cpu"))
    scorer = model.plan.get_task().scorer(FLIES, calibrate=True)
    for number in range(6):
        pose = fly(30, 24, 60 * number)
        labels = make_keypoints([pose + 0.5 + shift + rng.normal(0, noise, (4, 2))], size)
        record = Record(str(number), ImageRef(tmp_path), tmp_path, size, Window.of(size))
        prediction = predictor.predict(ArrayRaster(draw(size, [pose])))
        scorer.add(record, prediction, Labels(objects=Objects.of_keypoints(labels)))
    scores = scorer.result()
    np.testing.assert_allclose(scores.calibration()["keypoints.calibrated_shift"], shift, atol=0.15)
    assert scores.as_json()["median_error"] < 2 * noise
    assert_same_poses(list_poses(model.predict(draw(size, [pose]), set=scores.calibration())), [pose + shift], 0.15)


def test_a_prediction_on_an_animal_without_labelled_points_is_not_false():
    unlabelled = LabelledObject(range(4), np.zeros((4, 2)), [0] * 4, box=(60, 60, 110, 110))
    labels = Keypoints.of([LabelledObject(range(4), fly(30, 30), [2] * 4), unlabelled], FLIES.keypoints, SIZE)

    def score(other):
        objects, channels = np.indices((2, 4)).reshape(2, -1)
        peaks = Peaks(np.concatenate([fly(30, 30), other]), channels, 0.5 + objects / 4, objects=objects)
        return compute_oks_ap([(labels, peaks)], [range(4)], np.full(4, 0.1), 1.0)

    assert (score(fly(85, 85)), score(fly(85, 20))) == (100, 50)
