"""Scribbles, and images in which only some objects are outlined."""

import cv2
import numpy as np
import pytest

import anysize
from annotating import opened, records_of, said
from anysize.data.augment import AugmentSettings
from anysize.data.coverage import find_coverage_doubt
from anysize.data.open import open_dataset, open_for_evaluation
from anysize.data.sampling import Sampler
from anysize.formats.settings import DataSettings
from anysize.geometry import Window
from anysize.methods.settings import InstanceSettings
from anysize.metrics.instance import InstanceScorer
from anysize.structures import IGNORE
from drawn import TINY
from fixtures_data import save
from labelling import write_labelme
from objects import box, from_masks, full_masks, prediction, view
from tissue import (
    DISCS,
    FORMS,
    IS_DISC,
    IS_OUTLINED,
    OUTLINED,
    RINGS,
    SIZE,
    STROKES,
    outlines,
    write_labels,
    write_tissue,
)


def read_background(dataset, name="images/a.png"):
    labels = dataset.open(records_of(dataset)[name])[1]
    if labels.semantic is not None:
        return labels.class_indices() == dataset.schema.background
    return labels.labelled_mask() & ~full_masks(labels.objects, SIZE).any(axis=0)


@pytest.mark.parametrize("task", ["instance", "semantic"])
@pytest.mark.parametrize("form", FORMS)
def test_the_background_is_found_and_leaves_out_the_unlabelled_objects(tmp_path, form, task):
    dataset = opened(write_labels(tmp_path, form, outlines()), task, coverage="partial")
    background = read_background(dataset)
    assert background[~IS_DISC].mean() > 0.8
    assert background[IS_DISC & ~IS_OUTLINED].mean() < 0.01
    assert background[DISCS[8]].mean() < 0.03
    rims = cv2.dilate(IS_OUTLINED.astype(np.uint8), np.ones((5, 5))).astype(bool) & ~IS_DISC
    assert background[rims].mean() > 0.75
    assert said(dataset, "count as background")


def test_any_window_has_the_labels_of_the_whole_image(tmp_path):
    dataset = opened(write_labels(tmp_path, "ids", outlines()), "instance", coverage="partial")
    region = dataset.open(dataset.splits["train"][0])[1].labelled
    for window in (Window(3, 101, 70, 45), Window(127, 0, 1, 160), Window(5, 5, 0, 0)):
        assert np.array_equal(region.read(window), region.read()[window.slices])


@pytest.mark.parametrize("task", ["instance", "semantic"])
def test_a_shape_named_background_overrules_the_looks_and_is_no_class_of_objects(tmp_path, task):
    shapes = [*outlines(), ("background", RINGS[3].tolist())]
    dataset = opened(write_labels(tmp_path, "labelme", shapes), task, coverage="partial")
    assert dataset.schema.names == (["background", "cell"] if task == "semantic" else ["cell"])
    assert read_background(dataset)[DISCS[3]].mean() > 0.85


def test_images_without_marks_are_left_out_unless_their_folder_says_that_they_are_empty(tmp_path):
    write_labels(tmp_path, "labelme", outlines())
    write_labelme(write_tissue(tmp_path / "images/c.png", 5), [])
    for number in range(4):
        write_tissue(tmp_path / f"images/new{number}.png", 6 + number)
    write_tissue(tmp_path / "images/good/e.png", 4)
    dataset = opened(tmp_path, "semantic", coverage="partial")
    assert sorted(records_of(dataset)) == ["images/a.png", "images/b.png", "images/good/e.png"]
    assert read_background(dataset, "images/good/e.png").all()


@pytest.mark.parametrize("form", ["classes", "qupath", "labelme"])
def test_scribbles_label_only_their_own_pixels(tmp_path, form):
    width = {} if form == "classes" else {"line_width": 3}
    dataset = opened(write_labels(tmp_path, form, STROKES, "linestrip"), "semantic", coverage="scribbles", **width)
    indices = dataset.open(records_of(dataset)["images/a.png"])[1].class_indices()
    assert len(dataset.schema.classes) == 2
    assert {indices[19, 20], indices[34, 40]} == {0, 1}
    assert (indices == IGNORE).mean() > 0.95


def test_scribbles_of_one_class_are_refused(tmp_path):
    with pytest.raises(anysize.InputError, match="strokes of the class `background`"):
        opened(write_labels(tmp_path, "labelme", STROKES[:5], "linestrip"), "semantic", coverage="scribbles")


@pytest.mark.parametrize("form", ["ids", "imagej", "qupath", "labelme"])
def test_strokes_in_objects_grow_to_their_outlines(tmp_path, form):
    strokes = STROKES[:5] if form == "imagej" else STROKES
    dataset = opened(write_labels(tmp_path, form, strokes, "linestrip"), "instance", coverage="scribbles")
    masks = full_masks(dataset.annotations(records_of(dataset)["images/a.png"]), SIZE)
    assert len(masks) == len(OUTLINED)
    for mask, disc in zip(masks, DISCS[list(OUTLINED)], strict=True):
        assert (mask & disc).sum() / (mask | disc).sum() > 0.6
    assert read_background(dataset)[~IS_DISC].mean() > 0.7


def test_an_outline_beside_strokes_stays_as_it_is(tmp_path):
    for number, name in enumerate("ab"):
        square = [[100, 100], [130, 100], [130, 120], [100, 120]]
        write_labelme(write_tissue(tmp_path / f"{name}.png", number), [(*STROKES[0], "linestrip"), ("cell", square)])
    dataset = opened(tmp_path, "instance", coverage="scribbles", bands="1,2")
    assert dataset.annotations(dataset.splits["train"][0]).pixel_counts().max() == 30 * 20


@pytest.mark.parametrize("name", ["buildings", "coco", "labelme", "nuts", "potholes", "tiles"])
def test_fully_labelled_public_data_is_not_asked_about(shared, name):
    settings = DataSettings(path=str(shared / "data" / name), unlabelled="skip")
    assert find_coverage_doubt(open_dataset(settings, task="instance"), settings) is None


def test_crops_of_a_large_image_contain_its_strokes(tmp_path):
    mask = np.zeros((1500, 1500), np.uint8)
    for top in range(1300, 1480, 20):
        mask[top : top + 3, 1300:1340], mask[top : top + 3, 1400:1440] = 1, 2
    save(tmp_path / "images/a.png", mask * 50 + 20)
    save(tmp_path / "masks/a.png", mask)
    dataset = opened(tmp_path, "semantic", coverage="scribbles")
    sampler = Sampler(dataset, DataSettings(), AugmentSettings(crop=64), dataset.survey.input, 0)
    assert all((sampler.sample(number).labels.class_indices() != IGNORE).any() for number in range(30))


def test_scores_ignore_unlabelled_objects_and_count_every_other_mistake(tmp_path):
    trained = opened(write_labels(tmp_path, "ids", outlines()), "instance", coverage="partial")
    settings = DataSettings(path=str(tmp_path), coverage="partial")
    dataset = open_for_evaluation(settings, trained.schema, trained.survey.input, "all", task="instance")
    record = dataset.splits["all"][0]

    def score(masks):
        found = from_masks(masks, scores=np.full(len(masks), 0.9))
        scorer = InstanceScorer(dataset.schema, InstanceSettings(), calibrate=False)
        scorer.add(record, prediction(SIZE, view(SIZE, found.crop), schema=dataset.schema), dataset.open(record)[1])
        scores = scorer.result().as_json()
        return scores["precision"], scores["recall"]

    assert score(DISCS) == (100, 100)
    assert score([*DISCS, box(SIZE, 60, 2, 8, 8)]) == pytest.approx((100 * 5 / 6, 100))
    assert score([np.ones(SIZE, bool)]) == (0, 0)
    assert score([*DISCS[:7], DISCS[7] | DISCS[8] | DISCS[9], *DISCS[10:]])[1] == 80


def test_a_run_on_partial_labels_keeps_its_threshold_and_is_evaluated_as_it_was_validated(tmp_path):
    data = write_labels(tmp_path / "data", "ids", outlines())
    settings = TINY | {"task": "instance", "data.coverage": "partial", "instance.score_threshold": 0.123}
    model = anysize.train(data, model="unet-plain", steps=2, out=tmp_path / "run", set=settings, pretrained=False)
    assert model.plan.instance.score_threshold == 0.123
    assert said(anysize.evaluate(model, data), "count as background")
    other = write_labels(tmp_path / "other", "ids", outlines(OUTLINED[1:]), images=1)
    write_tissue(other / "images/a.png", 9)
    assert said(anysize.evaluate(model, other), "only some objects seem to be labelled")


@pytest.mark.parametrize("form", ["classes", "labelme"])
def test_saved_settings_read_scribbles_in_the_same_way(tmp_path, form):
    data = write_labels(tmp_path / "data", form, STROKES, "linestrip")
    options = {"pretrained": False, "task": "semantic"}
    first = anysize.check(data, set={"data.coverage": "scribbles"}, save=tmp_path / "saved.yaml", **options)
    assert anysize.check(tmp_path / "saved.yaml", **options).plan.labels == first.plan.labels
