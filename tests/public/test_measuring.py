"""Tables of measurements, `--threshold`, `--min-area`, and results in notebooks."""

import io

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from skimage.measure import label, regionprops_table

import anysize
from predicting import STORED, read_rows


@pytest.fixture(scope="module")
def models():
    return {task: anysize.load(STORED / task) for task in ("semantic", "instance", "keypoints")}


def read_input(task):
    return np.asarray(Image.open(STORED / task / "input.png"))


@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_tables_have_all_bands_in_the_values_of_the_file(models, task, tmp_path):
    seen = np.atleast_3d(read_input(task)).astype(np.uint16) * 257
    pixels = np.dstack([np.random.default_rng(0).integers(0, 4096, seen.shape[:2], np.uint16), seen])
    tifffile.imwrite(tmp_path / "a.tif", pixels.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
    options = {"bands": list(range(2, pixels.shape[2] + 1)), "pixel_size": "0.5um"}
    anysize.predict(models[task], tmp_path / "a.tif", tmp_path / "out", **options)
    result = models[task].predict(tmp_path / "a.tif", **options)
    ids = result.ids if task == "instance" else label(result.indices, background=result.schema.background)
    expected = regionprops_table(ids, pixels, ("area", "perimeter", "intensity_mean"), spacing=(0.5, 0.5))
    written, table = pd.read_csv(tmp_path / "out" / "objects.csv"), result.table()
    assert len(table) and set(table["unit"]) == {"um"}
    assert ",".join(written.columns[:13]) == "image,id,class,score,area,x,y,left,top,width,height,map_x,map_y"
    pd.testing.assert_frame_equal(written[table.columns].astype({"class": str}), table, check_dtype=False)
    names = {"calibrated_area": "area", "perimeter": "perimeter", "mean_1": "intensity_mean-0"}
    for ours, theirs in (names | {"mean_2": "intensity_mean-1"}).items():
        assert table[ours].to_numpy() == pytest.approx(expected[theirs])
    (summary,) = read_rows(tmp_path / "out" / "summary.csv")
    assert 0 <= float(summary.pop("uncertainty")) < 1
    assert summary == {"image": "a.tif", "rank": "1"} | {name: str(value) for name, value in result.summary().items()}
    assert (int(summary["count"]), float(summary["area_share"])) == (ids.max(), pytest.approx((ids > 0).mean()))


@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_min_area_takes_pixels_or_units(models, task, tmp_path):
    model, path = models[task], STORED / task / "input.png"
    areas = model.predict(path).table()["area"]
    for options in ({"min_area": areas.max()}, {"min_area": f"{areas.max() * 0.01:.2f}um2", "pixel_size": "0.1um"}):
        kept = model.predict(path, scores=True, **options).table()["area"]
        assert len(kept) and kept.min() >= areas.max()
    anysize.predict(model, path, tmp_path, min_area=10**6)
    assert read_rows(tmp_path / "objects.csv") == []
    assert "mean_1" in (tmp_path / "objects.csv").read_text()
    assert read_rows(tmp_path / "summary.csv")[0]["count"] == "0"


def test_a_semantic_threshold_is_on_the_probability_of_the_foreground(models):
    model, pixels = models["semantic"], read_input("semantic")
    usual = model.predict(pixels, scores=True)
    foreground = 1 - usual.probabilities[usual.schema.background]
    for threshold in np.quantile(foreground, (0.2, 0.95)):
        found = model.predict(pixels, threshold=threshold).indices != usual.schema.background
        is_clear = abs(foreground - threshold) > 1e-6
        assert np.array_equal(found[is_clear], (foreground >= threshold)[is_clear])


@pytest.mark.parametrize("task", ["instance", "keypoints"])
def test_a_threshold_keeps_the_scores_that_reach_it(models, task):
    scores = models[task].predict(read_input(task), threshold=0.05).scores
    threshold = (scores.min() + scores.max()) / 2
    assert 0 < len(kept := models[task].predict(read_input(task), threshold=threshold).scores) < len(scores)
    assert kept.min() >= threshold


def test_evaluate_applies_both_options(models):
    model, pixels = models["semantic"], read_input("semantic")
    labels = [model.predict(pixels).labels]
    assert model.evaluate([pixels], labels).miou == 100
    for options in ({"min_area": 10**6}, {"threshold": 0}):
        assert model.evaluate([pixels], labels, **options).miou < 60


def test_evaluate_misses_the_objects_under_min_area(models):
    model, pixels = models["instance"], read_input("instance")
    labels = [model.predict(pixels).ids]
    assert model.evaluate([pixels], labels).found > 0
    assert model.evaluate([pixels], labels, min_area=10**6).found == 0


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("keypoints", {"min_area": 5}, "keypoints, which have no area"),
        ("instance", {"min_area": "5um"}, "an area such as 20um2"),
        ("instance", {"min_area": -1}, "an area such as 20um2"),
        ("instance", {"min_area": "5um2"}, "Add --pixel-size"),
        ("semantic", {"min_area": "5um3", "pixel_size": "1um"}, "is a volume"),
        ("semantic", {"threshold": 50}, "from 0 to 1"),
    ],
)
def test_options_without_a_meaning_are_refused(models, task, options, message):
    with pytest.raises(anysize.InputError, match=message):
        models[task].predict(read_input(task), **options)


@pytest.mark.parametrize(
    ("task", "wrong", "right"),
    [("semantic", "masks", "labels"), ("instance", "labels", "ids"), ("keypoints", "centres", "points")],
)
def test_a_result_shows_itself_and_names_the_right_attribute(models, task, wrong, right):
    result = models[task].predict(read_input(task))
    assert np.array_equal(Image.open(io.BytesIO(result._repr_png_())), result.overlay())
    assert max(result.overlay(20).shape) == 20
    with pytest.raises(AttributeError, match=rf"'{wrong}' belongs to .* Use \.{right}\."):
        getattr(result, wrong)
    with pytest.raises(AttributeError, match="has no attribute 'colour'"):
        _ = result.colour
