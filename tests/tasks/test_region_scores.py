"""Image-level and region-level scores of semantic masks, and the choice of their operating point."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.measure import regionprops
from sklearn import metrics

from anysize.io import disk_copy
from anysize.methods.pixels import SemanticPrediction
from anysize.methods.settings import SemanticSettings
from anysize.metrics import regions as region_metrics
from anysize.metrics.semantic_scorer import SemanticScorer
from anysize.metrics.thresholds import COARSE_THRESHOLDS
from anysize.ops.fields import StoredField
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.raster import ArrayRaster
from anysize.tiling import regions
from headlines import assert_subsets_score_as_they_do_alone
from objects import box, record, view

SIZE = (70, 90)
EIGHT = np.ones((3, 3))


def make_schema(count, background=0):
    return Schema(classes=[{"name": f"c{value}", "value": value} for value in range(count)], background=background)


def predict(probabilities, schema, settings):
    logits, size = torch.from_numpy(np.log(probabilities).astype(np.float32)), probabilities.shape[1:]
    views = [view(size, lambda window: StoredField(logits[:, *window.slices]))]
    head = SimpleNamespace(align_corners=False, gives_logits=True)
    return SemanticPrediction(ArrayRaster(np.zeros(size, np.uint8)), views, head, schema, settings)


def score(images, schema, *, calibrate=False, target_recall=None, **settings):
    """Score pairs of probabilities (K, H, W) and labels (H, W), in the steps that `score_records` takes."""
    settings = SemanticSettings(**settings, **({"target_recall": target_recall} if calibrate else {}))
    scorer = SemanticScorer(schema, settings, calibrate=calibrate, target_recall=target_recall)
    named = {str(index): image for index, image in enumerate(images)}
    for name, (probabilities, truth) in named.items():
        scorer.add(record(name, truth.shape), predict(probabilities, schema, settings), Labels.of_indices(truth))
    sources = {name: (int(name), 0) for name in named}
    for name, restore in scorer.choose_for_deferred(lambda value: [value], sources).items():
        truth = named[name][1]
        restored = restore(ArrayRaster(np.zeros(truth.shape, np.uint8)))
        scorer.add(record(name, truth.shape), restored, Labels.of_indices(truth), name)
    return scorer.result()


def blobs(rng, classes, *, with_ignored=False):
    """Regions of many sizes, and a prediction that shifts, misses and invents some. Some images are nearly empty."""
    fields = ndimage.gaussian_filter(rng.normal(size=(2, classes, *SIZE)), (0, 0, *[rng.choice([2, 4, 12])] * 2))
    fields /= fields.std()
    fields[0, 0] += rng.choice([0, 2, 5])
    truth, weights = fields[0].argmax(0), np.exp(2 * fields[0] + 1.5 * fields[1])
    if with_ignored:
        truth[box(SIZE, *rng.integers(0, 40, 2), 25, 30)] = IGNORE
    return weights / weights.sum(0), truth


def list_regions(mask, other, is_known):
    """Return (area, is matched, boundary pixels, matched boundary pixels, box) of each region that counts."""

    def outline(pixels):
        return pixels & is_known & ndimage.binary_dilation(~pixels & is_known)

    is_near = ndimage.distance_transform_edt(~outline(other)) <= 2 if outline(other).any() else np.zeros_like(mask)
    rows, boundary = [], outline(mask)
    for region in regionprops(ndimage.label(mask, EIGHT)[0]):
        pixels = tuple(region.coords.T)
        area, shared = is_known[pixels].sum(), other[pixels].sum()
        is_matched = shared > 0 and 10 * shared >= area
        if is_matched or 2 * area > region.area:
            edges = (boundary[pixels].sum(), (boundary & is_near)[pixels].sum()) if is_matched else (0, 0)
            rows.append((area, is_matched, *edges, *np.take(region.bbox, [1, 0, 3, 2])))
    return np.array(rows, int).reshape(-1, 8)


@pytest.mark.parametrize(
    ("background", "settings"), [(0, {}), (0, {"threshold": 0.37, "min_area": 9}), (None, {"min_area": 5})]
)
def test_regions_agree_with_scipy_across_blocks(monkeypatch, background, settings):
    monkeypatch.setattr(regions, "_BLOCK_SIDE", 32)
    rng, schema = np.random.default_rng(1), make_schema(3, background)
    images = [blobs(rng, 3, with_ignored=index % 2) for index in range(8)]
    masks = [predict(each, schema, SemanticSettings(**settings)).to_labels().class_indices() for each, _ in images]
    scores = score(images, schema, **settings)
    expected_boxes = [set() for _ in images]
    for index in range(background is not None, 3):
        sides = [
            [
                list_regions(one == index, other == index, truth != IGNORE)
                for one, other in ((truth, mask), (mask, truth))
            ]
            for mask, (_, truth) in zip(masks, images, strict=True)
        ]
        found = scores.as_json()["per_class"][f"c{index}"]
        ranges = {"small": (0, 1024), "medium": (1024, 9216)}
        for got, (low, high) in [(found["object_level"], (0, np.inf))] + [
            (found["object_level"]["by_size"][name], limits) for name, limits in ranges.items()
        ]:
            kept = [[rows[(rows[:, 0] >= low) & (rows[:, 0] < high)] for rows in image] for image in sides]
            labelled, predicted = (np.concatenate(side) for side in zip(*kept, strict=True))
            assert (got["labelled"], got["predicted"]) == (len(labelled), len(predicted))
            assert (got["missed"], got["false_alarms"]) == (sum(1 - labelled[:, 1]), sum(1 - predicted[:, 1]))
            assert got["count_error"] == pytest.approx(np.mean([abs(len(a) - len(b)) for a, b in kept]))
            if labelled[:, 2].sum() and predicted[:, 2].sum():
                errors = [abs(a[:, 0].sum() - b[:, 0].sum()) for a, b in kept]
                assert got["area_error"] == pytest.approx(100 * sum(errors) / labelled[:, 0].sum())
                recall, precision = (rows[:, 3].sum() / rows[:, 2].sum() for rows in (labelled, predicted))
                assert got["boundary_f1"] == pytest.approx(200 * recall * precision / (recall + precision))
        assert found["object_level"]["missed"] and found["object_level"]["false_alarms"]
        is_positive, is_flagged = ([len(image[side]) > 0 for image in sides] for side in (0, 1))
        assert found["image_level"]["recall"] == pytest.approx(100 * metrics.recall_score(is_positive, is_flagged))
        assert found["image_level"]["precision"] == pytest.approx(
            100 * metrics.precision_score(is_positive, is_flagged)
        )
        for boxes, image in zip(expected_boxes, sides, strict=True):
            for kind, rows in zip(("miss", "false_alarm"), image, strict=True):
                boxes |= {(kind, tuple(row[4:]), index, row[0]) for row in rows.tolist() if not row[1]}
    for outcome, boxes in zip(scores.outcomes.values(), expected_boxes, strict=True):
        listed = {(mistake.kind, mistake.box, mistake.class_index, mistake.area) for mistake in outcome.mistakes}
        assert listed <= boxes
        assert len(listed) == min(outcome.missed, 20) + min(outcome.false_alarms, 20)


def test_each_point_of_the_curves_is_what_that_threshold_scores():
    rng, schema = np.random.default_rng(2), make_schema(2)
    images = [blobs(rng, 2, with_ignored=index % 2) for index in range(8)]
    curves = score(images, schema, min_area=6).curves()
    for index in (0, 4, 9, 13):
        found = score(images, schema, min_area=6, threshold=COARSE_THRESHOLDS[index]).as_json()
        levels = {"images": found["image_level"], "objects": found["object_level"], "pixels": found["per_class"]["c1"]}
        for name, level in levels.items():
            for key, rates in curves[name].items():
                assert rates[index] == pytest.approx(level[key])


def part(*spots, defect=None):
    """A part whose foreground probability is that of each spot (top, side, probability) in it."""
    foreground = np.full(SIZE, 0.01)
    for top, side, probability in spots:
        foreground[box(SIZE, top, 10, side, side)] = probability
    truth = np.zeros(SIZE, int) if defect is None else box(SIZE, 5, 10, defect, defect).astype(int)
    return np.stack([1 - foreground, foreground]), truth


def test_validation_chooses_a_point_that_flags_defects_and_passes_good_parts(monkeypatch):
    # Good parts have confident specks, which only an area removes, and faint stains, which only a threshold does.
    monkeypatch.setattr(region_metrics, "_COUNTING_BLOCK_SIDE", 48)
    schema = make_schema(2)
    images = [part((5, 10, 0.97), defect=10)] * 5 + [part((30, 2, 0.999), (40, 12, 0.65))] * 10
    assert score(images, schema).as_json()["image_level"]["false_alarm_rate"] == 100
    scores = score(images, schema, calibrate=True, calibrated_threshold=0.01, calibrated_min_area=999)
    chosen = {key.removeprefix("semantic."): value for key, value in scores.calibration().items()}
    assert 0.7 < chosen["calibrated_threshold"] < 0.95 and 4 < chosen["calibrated_min_area"] <= 50
    found = scores.as_json()
    assert (found["image_level"]["recall"], found["image_level"]["false_alarm_rate"], found["miou"]) == (100, 0, 100)
    assert "chosen on these same images" in found["remarks"][0]
    later = score(images, schema, **chosen).as_json()
    assert not later["threshold_chosen_here"]
    assert all(later[key] == found[key] for key in ("per_class", "curves", "per_image", "threshold", "min_area"))


def test_a_strict_threshold_drops_regions_without_shrinking_the_others():
    defective, stained = part((5, 20, 0.6), (5, 10, 0.9999), defect=20), part((30, 20, 0.85))
    scores = score([defective] * 6 + [stained] * 6, make_schema(2), calibrate=True)
    assert 0.95 <= scores.threshold <= 0.999 and scores.calibration()["semantic.outline_threshold"] == 0.5
    assert (scores.primary_metric, scores.as_json()["image_level"]["false_alarm_rate"]) == (100, 0)


@pytest.mark.parametrize("min_area", [None, 7])
@pytest.mark.parametrize("with_scores", [False, True])
def test_hysteresis_agrees_with_scipy_across_blocks(monkeypatch, min_area, with_scores):
    monkeypatch.setattr(regions, "_BLOCK_SIDE", 32)
    rng, schema, dropped = np.random.default_rng(3), make_schema(2), 0
    settings = {"threshold": 0.95, "outline_threshold": 0.5, "min_area": min_area}
    for _ in range(6):
        probabilities, _ = blobs(rng, 2)
        labels, count = ndimage.label(probabilities[1] >= 0.5, EIGHT)
        is_kept = np.bincount(labels[probabilities[1] >= 0.95], minlength=count + 1) >= (min_area or 1)
        expected, dropped = is_kept[labels].astype(int), dropped + count - is_kept.sum()
        prediction = predict(probabilities, schema, SemanticSettings(**settings))
        for window, indices in prediction.label_blocks(on_scores=(lambda block: None) if with_scores else None):
            np.testing.assert_array_equal(indices, expected[window.slices])
        assert score([(probabilities, expected)], schema, **settings).primary_metric == 100
    assert dropped > 10


def test_validation_keeps_the_defaults_where_nothing_is_gained_and_what_the_user_set():
    schema, images = make_schema(2), [part((5, 10, 0.97), defect=10), part()] * 4
    scores = score(images, schema, calibrate=True)
    assert (scores.threshold, scores.min_area, scores.outline_threshold) == (0.5, None, None)
    images = [part((5, 10, 0.97), (30, 2, 0.9), defect=10)] * 3
    scores = score(images, schema, calibrate=True, threshold=0.33)
    assert (scores.threshold, scores.min_area, scores.primary_metric) == (0.33, 8, 100)
    scores = score(images, schema, calibrate=True, min_area=0)
    assert (scores.threshold, scores.min_area, scores.primary_metric) == (0.95, None, 100)
    assert score(images, make_schema(2, None), calibrate=True).calibration() == {}


@pytest.mark.parametrize("calibrate", [False, True])
def test_a_target_recall_gives_the_highest_threshold_and_a_cross_fitted_estimate(calibrate):
    peaks = [0.335, 0.455, 0.615, 0.725, 0.885]
    images = [part((5, 10, peak), defect=10) for peak in peaks] + [part((5, 10, 0.4))] * 5
    scores = score(images, make_schema(2), calibrate=calibrate, target_recall=0.8)
    level = scores.as_json()["image_level"]
    assert (scores.threshold, level["recall"], level["false_alarm_rate"]) == (0.45, 80, 0)
    # Each defect is judged by the lowest of the other four. That misses the faintest, and mostly flags good parts.
    assert (level["cross_fitted"]["found"], level["cross_fitted"]["false_alarms"]) == (4, 4)


def test_a_target_recall_counts_regions_if_every_image_has_one_and_says_when_it_is_out_of_reach():
    probabilities, truth = part((5, 10, 0.955), (30, 10, 0.255), defect=10)
    images = [(probabilities, truth | box(SIZE, 30, 10, 10, 10))] * 2
    assert score(images, make_schema(2), target_recall=0.9).threshold == 0.25
    remarks = score(images, make_schema(2), target_recall=0.9, min_area=10**4).remarks()
    assert any("No threshold reaches the target recall of 0.9" in remark for remark in remarks)


def test_intervals_come_from_subsets_of_the_images():
    rng = np.random.default_rng(0)
    assert_subsets_score_as_they_do_alone(
        lambda images: score(images, make_schema(3)), [blobs(rng, 3) for _ in range(5)]
    )


class Repeated(ArrayRaster):
    """A square raster that repeats a tile, and takes no memory."""

    def __init__(self, tile, side):
        super().__init__(tile)
        self.tile, self.size = tile, (side, side)

    def read(self, window):
        rows, columns = (np.arange(span.start, span.stop) % 128 for span in window.slices)
        return self.tile[rows][:, columns, None]


def test_memory_does_not_grow_with_the_image(monkeypatch):
    monkeypatch.setattr(disk_copy, "buffer_bytes", lambda: 1 << 16)
    monkeypatch.setattr(region_metrics, "_COUNTING_BLOCK_SIDE", 256)
    monkeypatch.setattr(regions, "_BLOCK_SIDE", 256)
    schema, settings, peaks = make_schema(2), SemanticSettings(), []
    spots = (box((128, 128), 5, 5, 10, 10) | box((128, 128), 120, 90, 2, 2)).astype(np.int16)
    logits = torch.from_numpy(np.tile(np.stack([1 - spots, spots]), (1, 2, 2)).astype(np.float32) * 4)
    head, truth = SimpleNamespace(align_corners=False, gives_logits=True), box((128, 128), 5, 5, 10, 10)
    for side in (512, 1024):
        image, labels = Repeated(spots.astype(np.uint8), side), Labels(Repeated(truth.astype(np.int16), side))
        views = [view(image.size, lambda window: StoredField(logits), (256, 256))]
        scorer, whole = SemanticScorer(schema, settings, calibrate=True), record("a", image.size)
        tracemalloc.start()
        scorer.add(whole, SemanticPrediction(image, views, head, schema, settings), labels)
        restore = scorer.choose_for_deferred(lambda value: [value], {"a": (0, 0)})["a"]
        scorer.add(whole, restore(image), labels, "a")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        outcome = scorer.result().outcomes["a"]
        assert (outcome.labelled, outcome.missed, outcome.false_alarms) == ((side // 128) ** 2, 0, 0)
    assert peaks[1] < peaks[0] + (1024**2 - 512**2) / 2


def test_the_minimum_area_stays_far_below_the_labelled_regions():
    images = [part((5, 10, 0.97), (30, 6, 0.97), defect=10)] * 4
    assert score(images, make_schema(2), calibrate=True).min_area is None
