"""Suspect labels, on drawn labels with a prediction that is a little off everywhere, as a model's is."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from anysize.geometry import Window
from anysize.methods.peaks import Peaks
from anysize.metrics.label_checks import check_objects, check_points
from anysize.metrics.mask_checks import check_mask
from anysize.metrics.outcomes import ScoredImage
from anysize.metrics.suspects import SuspectCollector, describe_suspects
from anysize.structures import IGNORE, Schema
from anysize.structures.keypoints import UNLABELLED, VISIBLE, Keypoints, LabelledObject
from anysize.structures.raster import ArrayRaster
from dots import schema_of
from objects import SCHEMA, box, disc, from_masks, record

SIZE, CORNER = (110, 150), np.array([300, 200])
"""Each image is a region of a larger one, with its corner at this (x, y)."""
REGION = Window(200, 300, *SIZE)
POINTS = schema_of("nut", "bolt", "washer")
PIXELS = Schema(classes=[{"name": name, "value": k} for k, name in enumerate([*SCHEMA.names, "ground"])], background=3)


def draw_rows(rng):
    """Return (x, y, class) for six objects."""
    centres = np.array([(x, y) for y in (30, 80) for x in (30, 75, 120)]) + rng.integers(-4, 5, (6, 2))
    return np.column_stack([centres, [0, 1, 2, 2, 0, 1]]).astype(float)


def to_objects(rows, is_predicted):
    scores = np.full(len(rows), 0.9) if is_predicted else None
    return from_masks([disc(SIZE, x, y, 13) for x, y, _ in rows], rows[:, 2], scores=scores)


def to_mask(rows, is_predicted):
    indices = np.full((REGION.bottom, REGION.right), 3, np.int16)
    for x, y, index in rows:
        indices[REGION.slices][disc(SIZE, x, y, 13)] = index
    return ArrayRaster(indices)


def to_points(rows, is_predicted):
    if is_predicted:
        return Peaks.concatenate([Peaks(rows[:, :2], rows[:, 2].astype(int), np.full(len(rows), 0.9))])
    return Keypoints.of(
        [LabelledObject(rows[:, 2].astype(int), rows[:, :2], [VISIBLE] * len(rows))], POINTS.keypoints, SIZE
    )


TASKS = {"objects": (SCHEMA, to_objects), "pixels": (PIXELS, to_mask), "points": (POINTS, to_points)}


def rank(task, pairs, ranks=1, trained_on=()):
    """`pairs` has the labelled and the predicted rows of each image, by name."""
    schema, convert = TASKS[task]
    collectors = [SuspectCollector(schema) for _ in range(ranks)]
    for index, (name, (truth, predicted)) in enumerate(pairs.items()):
        both = convert(truth, False), convert(predicted, True)
        collectors[index % ranks].add(ScoredImage(name, record(name, SIZE, REGION), None, None, None, *both, 0.5, 8.0))
    for other in collectors[1:]:
        collectors[0].merge(other)
    return collectors[0].finish(SimpleNamespace(per_image=pairs, trained_on=trained_on))


def clean_pairs(count, seed=0):
    rng = np.random.default_rng(seed)
    truths = [draw_rows(rng) for _ in range(count)]
    return {f"{k}.png": (rows, rows + rng.normal(0, 0.7, rows.shape) * (1, 1, 0)) for k, rows in enumerate(truths)}


def contains(box, point):
    return (np.array(box[:2]) <= point + CORNER).all() and (point + CORNER <= box[2:]).all()


@pytest.mark.parametrize("task", TASKS)
def test_each_kind_of_fault_is_ranked_first_with_its_kind_and_place(task):
    pairs = clean_pairs(20)
    pairs["3.png"] = pairs["3.png"][0][1:], pairs["3.png"][1]
    pairs["8.png"][0][:, :2] += (7, -5)
    pairs["15.png"][0][2, 2] = 1
    suspects = rank(task, pairs, trained_on={"8.png"})
    missing, shifted, renamed = (next(s for s in suspects[:3] if s["image"] == f"{k}.png") for k in (3, 8, 15))
    assert (missing["kind"], missing["predicted_as"], missing["trained_on"]) == ("missing", "nut", False)
    assert contains(missing["box"], pairs["3.png"][1][0, :2])
    assert (shifted["kind"], shifted["trained_on"]) == ("shifted", True)
    assert shifted["offset"] == pytest.approx([7, -5], abs=1.01)
    assert "px right and" in shifted["message"] and "px up" in shifted["message"]
    assert (renamed["kind"], renamed["labelled_as"], renamed["predicted_as"]) == ("wrong_class", "bolt", "washer")
    assert contains(renamed["box"], pairs["15.png"][0][2, :2])
    assert suspects[2]["score"] > 55 and all(suspect["score"] < 35 for suspect in suspects[3:])
    assert describe_suspects(suspects).partition(" may be wrong: ")[2].startswith("8.png (shifted label)")
    assert json.loads(json.dumps(suspects)) == rank(task, pairs, ranks=3, trained_on={"8.png"})


@pytest.mark.parametrize("task", ["objects", "points"])
def test_one_shifted_label_among_right_ones_is_found(task):
    pairs = clean_pairs(8)
    pairs["5.png"][0][4, :2] += (-9, 6)
    first = rank(task, pairs)[0]
    assert (first["image"], first["kind"], first["labelled_as"]) == ("5.png", "shifted", "nut")
    assert first["offset"] == pytest.approx([-9, 6], abs=2) and contains(first["box"], pairs["5.png"][0][4, :2])


@pytest.mark.parametrize("task", TASKS)
def test_a_confusion_that_the_model_makes_everywhere_ranks_below_a_rare_one(task):
    pairs = clean_pairs(10)
    for _, predicted in pairs.values():
        predicted[0, 2] = 1
    pairs["6.png"][1][0, 2] = 0
    pairs["6.png"][0][2, 2] = 0
    first, second, *_ = rank(task, pairs)
    assert (first["image"], first["labelled_as"], first["predicted_as"]) == ("6.png", "nut", "washer")
    assert second["score"] < 50 < first["score"]


@pytest.mark.parametrize("task", TASKS)
def test_empty_labels_and_predictions(task):
    rows, nothing = draw_rows(np.random.default_rng(0)), np.zeros((0, 3))
    suspects = rank(
        task,
        {"none": (nothing, nothing), "same": (rows, rows), "unlabelled": (nothing, rows), "unfound": (rows, nothing)},
    )
    assert (suspects[0]["image"], suspects[0]["kind"]) == ("unlabelled", "missing")
    assert all((s["image"], s["kind"]) == ("unfound", "extra") and s["score"] < 60 for s in suspects[1:] if s["score"])
    assert describe_suspects(suspects[1:]) is None


def test_what_is_left_unlabelled_on_purpose_is_not_missing():
    rows = draw_rows(np.random.default_rng(0))
    crowd = from_masks([box(SIZE, 0, 0, *SIZE)], crowd=[True])
    assert check_objects(crowd, to_objects(rows, True)) == []
    predicted = to_mask(rows, True)
    scribble = np.full(predicted.size, IGNORE, np.int16)
    scribble[255] = predicted.read()[255, :, 0]
    assert check_mask(ArrayRaster(scribble), predicted, REGION, 3) == []


def test_a_hidden_point_counts_less_than_a_forgotten_animal():
    hidden = Keypoints.of(
        [LabelledObject([0, 1], np.array([[30, 30], [0, 0]]), [VISIBLE, UNLABELLED])], POINTS.keypoints, SIZE
    )
    peaks = to_points(np.array([[30, 30, 0], [60, 30, 1.0]]), True)
    (weak,), (strong,) = (check_points(labels, peaks, 8) for labels in (hidden, hidden[:1]))
    assert weak.kind == strong.kind == "missing" and weak.strength == pytest.approx(strong.strength / 2)


def test_a_small_missing_label_is_found_in_a_later_block_of_a_large_mask():
    truth = np.zeros((1500, 2200), np.int8)
    truth[100:400, 100:400] = 1
    predicted = np.roll(truth, 1, axis=1)
    predicted[1400:1412, 2100:2110] = 1
    evidence = check_mask(ArrayRaster(truth), ArrayRaster(predicted), Window.of(truth.shape), 0)
    assert [(found.kind, found.box) for found in evidence] == [("missing", (2100, 1400, 2110, 1412))]


@pytest.mark.parametrize("seed", range(20))
def test_any_masks_give_evidence_inside_the_region(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = (
        rng.integers(-1, 3, (2, 8, 8), np.int8).repeat(rng.integers(1, 6), 1).repeat(rng.integers(1, 6), 2)
    )
    region = Window(2, 3, *rng.integers(1, np.subtract(truth.shape, (1, 2))).tolist())
    for found in check_mask(ArrayRaster(truth), ArrayRaster(predicted), region, (None, 0)[seed % 2]):
        left, top, right, bottom = found.box
        assert region.left <= left < right <= region.right and region.top <= top < bottom <= region.bottom
        assert 0 < found.strength < np.inf
