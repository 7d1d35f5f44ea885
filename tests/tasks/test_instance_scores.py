import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from anysize.geometry import Window
from anysize.methods.settings import InstanceSettings
from anysize.metrics.instance import InstanceScorer
from anysize.structures import Labels
from anysize.tasks import get_task
from anysize.tasks.writer import Outputs
from headlines import assert_subsets_score_as_they_do_alone
from objects import SCHEMA, box, disc, from_masks, full_masks, prediction, record, view, write_prediction

SIZE = (150, 200)


def scores_of(pairs, *, calibrate=False, region=None):
    scorer = InstanceScorer(SCHEMA, InstanceSettings(), calibrate=calibrate)
    for index, (found, truth) in enumerate(pairs):
        predicted = prediction(SIZE, view(SIZE, found.crop), duplicate_cover=1)
        scorer.add(record(f"{index}.png", SIZE, region), predicted, Labels(objects=truth))
    return scorer.result()


def noisy_pair(rng, count):
    """Labels of all sizes, with crowds and a file's inexact areas and boxes; and guesses with tied scores."""
    discs = np.column_stack([rng.uniform(0, SIZE[::-1], (count, 2)), np.exp(rng.uniform(1, 4.3, count))])
    classes = rng.integers(0, 2, count)
    truth = from_masks([disc(SIZE, *row) for row in discs], classes, crowd=rng.random(count) < 0.1)
    given = truth.boxes + rng.uniform(-0.5, 0.5, (count, 4))
    truth = replace(truth, areas=truth.pixel_counts() * 0.9, given_boxes=given)
    picks = rng.integers(0, max(count, 1), 2 * count)
    guesses = discs[picks] + rng.normal(0, 0.1, (len(picks), 3)) * discs[picks, 2:]
    labels = np.where(rng.random(len(picks)) < 0.9, classes[picks], rng.integers(0, 3, len(picks)))
    masks = [disc(SIZE, *row) for row in guesses] + [box(SIZE, 0, 0, 9, 9)]
    return from_masks(masks, [*labels, 0], scores=rng.uniform(0.1, 1, len(masks)).round(2)), truth


def as_coco(truths):
    coco = COCO()
    images = [{"id": index + 1, "height": SIZE[0], "width": SIZE[1]} for index in range(len(truths))]
    coco.dataset = {
        "images": images,
        "categories": [{"id": entry.value} for entry in SCHEMA.classes],
        "annotations": [],
    }
    for image, truth in zip(images, truths, strict=True):
        for index, mask in enumerate(full_masks(truth, SIZE)):
            left, top, right, bottom = truth.given_boxes[index]
            annotation = {
                "id": len(coco.dataset["annotations"]) + 1,
                "image_id": image["id"],
                "category_id": SCHEMA.classes[truth.classes[index]].value,
                "segmentation": coco_masks.encode(np.asfortranarray(mask, np.uint8)),
                "bbox": [left, top, right - left, bottom - top],
                "area": truth.areas[index],
                "iscrowd": int(truth.crowd[index]),
            }
            coco.dataset["annotations"].append(annotation)
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(2))
def test_every_ap_equals_pycocotools_on_the_written_predictions(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pairs = [noisy_pair(rng, count) for count in (12, 0, 260, 30)]
    writer, parts = get_task("instance").writer(SCHEMA, Outputs()), []
    for index, (found, _) in enumerate(pairs):
        lazy = prediction(SIZE, view(SIZE, found.crop), duplicate_cover=1)
        parts.append(write_prediction(writer, lazy, f"{index}.png", tmp_path / "a")[1])
    path = writer.write_tables(parts, tmp_path)[0]
    ours, truth = scores_of(pairs).as_json(), as_coco([truth for _, truth in pairs])
    written = json.loads(path.read_text())["annotations"]
    assert sum(entry["image_id"] == 3 and entry["category_id"] == 0 for entry in written) > 100

    for kind, theirs, found in (("mask", "segm", COCO(str(path))), ("box", "bbox", truth.loadRes(written))):
        oracle = COCOeval(truth, found, theirs)
        oracle.params.maxDets = [10**6]
        oracle.evaluate()
        oracle.accumulate()
        precision = 100 * np.ma.masked_less(oracle.eval["precision"][..., 0], 0)
        parts = {"": precision[..., 0], "50": precision[0, ..., 0], "75": precision[5, ..., 0]}
        parts |= {"_small": precision[..., 1], "_medium": precision[..., 2], "_large": precision[..., 3]}
        for ending, part in parts.items():
            assert ours[f"{kind}_ap{ending}"] == pytest.approx(part.mean(), abs=1e-9)
        assert ours["per_class"]["bolt"][f"{kind}_ap"] == pytest.approx(precision[:, :, 2, 0].mean(), abs=1e-9)
        assert 5 < ours[f"{kind}_ap"] < 80
    assert ours["per_class"]["washer"]["mask_ap"] is None
    assert ours["images"] == 4


def test_validation_chooses_a_threshold_between_right_and_wrong():
    masks = [box(SIZE, 10, left, 20, 20) for left in range(0, 180, 30)]
    pair = from_masks(masks, scores=[0.99, 0.95, 0.91, 0.72, 0.7, 0.6]), from_masks(masks[:3])
    chosen, fixed = scores_of([pair], calibrate=True), scores_of([pair]).as_json()
    assert chosen.calibration() == {"instance.score_threshold": 0.85}
    assert [chosen.as_json()[key] for key in ("found", "objects", "precision", "recall")] == [3, 3, 100, 100]
    assert (fixed["score_threshold"], fixed["found"], fixed["precision"], fixed["mask_ap"]) == (0.5, 6, 50, 100)


def test_only_the_region_is_scored():
    inside, outside = box(SIZE, 10, 90, 20, 40), box(SIZE, 60, 10, 20, 20)
    pair = from_masks([inside, box(SIZE, 0, 0, 9, 9)], scores=[0.8, 0.9]), from_masks([inside, outside])
    assert scores_of([pair], region=Window(0, 100, 150, 100)).primary_metric == 100
    assert scores_of([pair]).primary_metric < 50


def test_nothing_found_and_nothing_labelled_still_give_a_report():
    nothing, one = from_masks([], scores=[]), from_masks([box(SIZE, 0, 0, 9, 9)])
    empty, missed = scores_of([(nothing, nothing)], calibrate=True), scores_of([(nothing, one)], calibrate=True)
    assert (empty.primary_metric, empty.as_json()["mask_ap"], empty.summary()[0]) == (0, None, ("Mask AP", "-"))
    assert missed.table()[1] == ["nut", "0", "0.00", "0.00", "0.00", "0.00", "1", "0"]
    assert missed.calibration() == {"instance.score_threshold": 0.5}
    json.dumps(missed.as_json(), allow_nan=False)


def squares(*corners, side=10, **columns):
    return from_masks([box(SIZE, top, left, side, side) for top, left in corners], **columns)


def test_objects_worked_by_hand():
    # The first square is found 3 px to the side, the second only below the threshold, and the large one not at all.
    truth = from_masks([box(SIZE, 10, 10, 10, 10), box(SIZE, 10, 50, 10, 10), box(SIZE, 60, 60, 40, 40)])
    pairs = [
        (squares((10, 13), (10, 50), scores=[0.9, 0.3]), truth),
        (squares((30, 40), scores=[0.8]), squares()),
        (squares((30, 40), scores=[0.2]), squares()),
    ]
    scores = scores_of(pairs)
    images, objects = (scores.as_json()[key] for key in ("image_level", "object_level"))
    assert (images["recall"], images["precision"], images["false_alarm_rate"]) == (100, 50, 50)
    assert [size["positives"] for size in images["by_size"].values()] == [0, 1, 0]
    assert (objects["labelled"], objects["missed"], objects["false_alarms"]) == (3, 2, 1)
    assert [size["recall"] for size in objects["by_size"].values()] == [50, 0, None]
    assert (objects["count_error"], objects["count_bias"]) == pytest.approx((1, -1 / 3))
    assert (objects["area_error"], objects["area_bias"]) == pytest.approx((100, -100 * 1600 / 1800))
    # Of 36 boundary pixels, the outer side's 10 are 3 px from the other outline, and so are 4 of the inner side's.
    assert objects["boundary_f1"] == pytest.approx(100 * 22 / 36)
    assert [tuple(mistake) for outcome in scores.outcomes.values() for mistake in outcome.mistakes] == [
        ("miss", (60, 60, 100, 100), 0, None, 1600),
        ("miss", (50, 10, 60, 20), 0, 0.3, 100),
        ("false_alarm", (40, 30, 50, 40), 0, 0.8, 100),
    ]
    curves = scores.curves()
    at = curves["thresholds"].index(0.25)
    assert (curves["objects"]["recall"][at], curves["images"]["false_alarm_rate"][at]) == pytest.approx((200 / 3, 50))


def test_a_target_recall_of_objects():
    scorer = InstanceScorer(SCHEMA, InstanceSettings(), calibrate=False, target_recall=0.75)
    for index, peak in enumerate([0.915, 0.625, 0.435, 0.125, 0.5, 0.2]):
        found, truth = squares((10, 10), scores=[peak]), squares((10, 10)) if index < 4 else squares()
        scorer.add(record(str(index), SIZE), prediction(SIZE, view(SIZE, found.crop)), Labels(objects=truth))
    found = scorer.result().as_json()
    assert (found["threshold"], found["score_threshold"], found["threshold_chosen_here"]) == (0.43, 0.43, True)
    assert (found["image_level"]["recall"], found["image_level"]["false_alarm_rate"]) == (75, 50)


def test_intervals_come_from_subsets_of_the_images():
    rng = np.random.default_rng(0)
    assert_subsets_score_as_they_do_alone(scores_of, [noisy_pair(rng, 4) for _ in range(5)])
