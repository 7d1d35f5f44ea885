import json
import math
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from anysize.data.dataset import Record
from anysize.geometry import Window
from anysize.io.source import ImageRef
from anysize.methods.peaks import Peaks
from anysize.methods.settings import KeypointSettings
from anysize.metrics.keypoints import KeypointScorer
from anysize.structures import Labels
from anysize.structures.keypoints import Keypoints, LabelledObject
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster
from anysize.tasks.keypoints import encode_peaks
from dots import schema_of
from headlines import assert_subsets_score_as_they_do_alone

SIZE = (300, 400)
DOT = schema_of("dot")
PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
PERSON = schema_of("nose", *(f"{side}_{part}" for part in PARTS for side in ("left", "right")), one_object=True)


class Given:
    """A prediction of rows (x, y, channel, score)."""

    image = ArrayRaster(np.zeros(SIZE, np.uint8))

    def __init__(self, rows):
        rows = np.array(rows, float).reshape(-1, 4)
        self.found = Peaks.concatenate([Peaks(rows[:, :2], rows[:, 2].astype(int), rows[:, 3])])

    def peaks(self, least, region):
        return self.found.filter_by_score(least)


def scores(schema, images, calibrate=False, **settings):
    scorer = KeypointScorer(schema, KeypointSettings(**settings), calibrate=calibrate)
    for number, (objects, rows) in enumerate(images):
        record = Record(str(number), ImageRef(Path()), Path(), SIZE, Window.of(SIZE))
        truth = Objects.of_keypoints(Keypoints.of(objects, schema.keypoints, SIZE))
        scorer.add(record, Given(rows), Labels(objects=truth))
    return scorer.result()


def dots(*places):
    return [LabelledObject([0], [place], [2]) for place in places]


def test_figures_worked_by_hand():
    # By score: a hit at 1, a false one, a hit at 3. The third point is missed, 50 from the nearest detection.
    rows = [(11, 10, 0, 0.9), (200, 200, 0, 0.8), (50, 13, 0, 0.7)]
    figures = scores(DOT, [(dots((10, 10), (50, 10), (200, 250)), rows)]).as_json()
    assert figures["ap_at"] == pytest.approx({"2": 100 / 3, "4": 100 * (1 + 2 / 3) / 3})
    assert figures["keypoint_ap"] == pytest.approx(100 * 4 / 9)
    assert figures["weighted_ap"] == pytest.approx(100 * (7 / 8 + 2 / 3 * 5 / 8) / 3)
    assert (figures["mean_error"], figures["median_error"], figures["pck"]) == pytest.approx((18, 3, 50))
    assert [figures["per_class"]["dot"][key] for key in ("points", "missed", "false")] == [3, 1, 1]
    json.dumps(figures, allow_nan=False)


def test_a_detection_takes_the_nearest_point_and_not_the_first():
    image = dots((10, 10), (13, 10)), [(12.5, 10, 0, 0.9), (7, 10, 0, 0.8)]
    assert scores(DOT, [image], distances=4).as_json()["keypoint_ap"] == 100


def test_missing_a_point_never_flatters():
    truth = dots((10, 10), (12, 10))
    assert scores(DOT, [(truth, [(10, 10, 0, 0.9)])]).as_json()["mean_error"] == pytest.approx(4)
    assert scores(DOT, [(truth, [])]).as_json()["mean_error"] == pytest.approx(math.hypot(*SIZE))


def test_the_headline_tells_small_errors_apart():
    near, nearer = (scores(DOT, [(dots((10, 10)), [(10 + error, 10, 0, 0.9)])]) for error in (0.3, 0.2))
    assert near.as_json()["keypoint_ap"] == 100
    assert near.primary_metric < nearer.primary_metric


def test_a_detection_of_an_unlabelled_point_is_not_false():
    objects = [*dots((10, 10)), LabelledObject([0], [[0, 0]], [0], (100, 100, 150, 150))]
    figures = scores(DOT, [(objects, [(120, 120, 0, 0.9), (10, 10, 0, 0.8), (300, 9, 0, 0.5)])]).as_json()
    assert (figures["keypoint_ap"], figures["false"]) == (100, 1)


def test_a_name_without_labels_has_no_score_and_does_not_count():
    result = scores(schema_of("a", "b"), [(dots((10, 10)), [(10, 10, 0, 0.8), (50, 50, 1, 0.8)]), ([], [])])
    assert result.as_json()["keypoint_ap"] == 100
    assert result.table()[2] == ["b", "-", "-", "-", "-", "0", "0", "1"]


def test_validation_puts_the_threshold_between_the_false_and_the_true():
    images = [(dots((10, 10), (50, 50)), [(10, 10, 0, 0.9), (50, 50, 0, 0.7), (99, 99, 0, 0.5)])]
    result = scores(DOT, images, calibrate=True)
    assert 0.55 < result.calibration()["keypoints.calibrated_threshold"] < 0.65
    assert result.as_json()["false"] == 0
    assert not scores(DOT, images, calibrate=True, threshold=0.3).calibration()


@pytest.mark.parametrize("seed", range(3))
def test_oks_ap_agrees_with_pycocotools(seed):
    rng = np.random.default_rng(seed)
    images, truths, detections = [], [], []
    for number in range(40):
        places, flags, area = rng.uniform(100, 250, (17, 2)), rng.choice(3, 17), rng.uniform(2000, 9000)
        guesses = places + rng.normal(0, rng.uniform(1, 12), (17, 2))
        rows = [(*guess, k, rng.uniform(0.17, 1)) for k, guess in enumerate(guesses)] if number % 9 else []
        images.append(([LabelledObject(range(17), places, flags, area=area)] if number % 7 else [], rows))
        if number % 7:
            triples = np.column_stack([places - 0.5, flags]).ravel().tolist()
            truth = {"id": number, "image_id": number, "category_id": 7, "keypoints": triples, "area": area}
            truths.append(truth | {"num_keypoints": int((flags > 0).sum()), "iscrowd": 0, "bbox": [0, 0, 9, 9]})
        written = encode_peaks(Given(rows).peaks(0.2, None), PERSON.keypoints, one_object=True)
        detections += [annotation | {"image_id": number} for annotation in written]
    labels = COCO()
    labels.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(40)],
        "categories": [{"id": 7}],
        "annotations": truths,
    }
    labels.createIndex()
    oracle = COCOeval(labels, labels.loadRes(detections), "keypoints")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert 0.05 < oracle.stats[0] < 0.9
    assert scores(PERSON, images).as_json()["oks_ap"] == pytest.approx(100 * oracle.stats[0])


def test_points_worked_by_hand():
    images = [(dots((10, 10), (50, 10)), [(11, 10, 0, 0.9)]), ([], [(20, 30, 0, 0.615)]), ([], [])]
    found = scores(DOT, images)
    assert found.as_json()["image_level"]["false_alarm_rate"] == 50
    assert found.as_json()["object_level"]["count_error"] == pytest.approx(2 / 3)
    assert [tuple(mistake) for outcome in found.outcomes.values() for mistake in outcome.mistakes] == [
        ("miss", (42, 2, 58, 18), 0, None, None),
        ("false_alarm", (12, 22, 28, 38), 0, 0.615, None),
    ]
    chosen = scores(DOT, images, calibrate=True, target_recall=1)
    assert chosen.calibration() == {"keypoints.calibrated_threshold": 0.9}


def random_points(rng):
    places = rng.uniform(10, 90, (rng.integers(1, 5), 2))
    return dots(*places), [(*place + rng.normal(0, 3, 2), 0, rng.uniform(0.1, 1)) for place in places]


def test_intervals_come_from_subsets_of_the_images():
    rng = np.random.default_rng(0)
    assert_subsets_score_as_they_do_alone(lambda images: scores(DOT, images), [random_points(rng) for _ in range(5)])
