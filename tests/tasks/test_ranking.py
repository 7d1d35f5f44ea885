"""The ranking of predicted images by how much correcting them would help."""

import numpy as np
import pytest
from PIL import Image

import anysize
from anysize.analysis.ranking import describe_image, estimate_object_errors, rank_images
from anysize.structures.raster import ArrayRaster
from anysize.tasks import get_task
from anysize.tasks.writer import Outputs
from objects import SCHEMA, box, from_masks, prediction, view, write_prediction
from predicting import STORED, read_rows, save


def test_near_copies_do_not_fill_the_top():
    rng = np.random.default_rng(0)
    scenes = [np.kron(rng.uniform(0, 200, (6, 6)), np.ones((20, 30))) for _ in range(3)]
    images = [scenes[0] * gain + rng.normal(0, 5, scenes[0].shape) for gain in (1, 0.5, 1.2)] + scenes[1:]
    descriptions = [describe_image(ArrayRaster(image)) for image in images]
    ranks = rank_images(np.array([0.48, 0.5, 0.49, 0.2, 0.3, 0.25]), [*descriptions, None])
    assert ranks[[1, 4, 5, 3]].tolist() == [1, 2, 3, 4]


def test_every_image_of_many_gets_its_own_rank():
    uncertainties = np.random.default_rng(0).permutation(500) / 500
    assert np.array_equal(rank_images(uncertainties, [None] * 500), 500 - np.rint(500 * uncertainties))
    assert len(rank_images(np.zeros(0), [])) == 0


def test_doubtful_objects_count_more_than_sure_ones_and_than_unlikely_candidates():
    errors = [estimate_object_errors(np.array(scores)) for scores in ([], [1, 1], [1, 1, 0.05], [1, 1, 0.5])]
    assert errors[0] == errors[1] < errors[2] < errors[3]


def test_images_with_doubtful_objects_come_first(tmp_path):
    writer, parts, rng = get_task("instance").writer(SCHEMA, Outputs()), [], np.random.default_rng(0)
    masks = [box((40, 60), 5, left, 9, 9) for left in (5, 25, 45)]
    for name, scores in {"sure": [0.99, 0.98, 0.97], "poor": [0.6, 0.45, 0.3], "fair": [0.99, 0.9, 0.6]}.items():
        image, found = ArrayRaster(rng.integers(0, 256, (40, 60), np.uint8)), from_masks(masks, scores=scores)
        predicted = prediction(image, view(image.size, found.crop))
        parts.append(write_prediction(writer, predicted, f"{name}.png", tmp_path / name)[1])
    writer.write_tables(parts, tmp_path)
    assert [row["rank"] for row in read_rows(tmp_path / "summary.csv")] == ["3", "1", "2"]


def test_the_images_that_the_model_gets_wrong_come_first(tmp_path):
    model = anysize.load(STORED / "semantic")
    clean = np.asarray(Image.open(STORED / "semantic/input.png"))
    rng, errors = np.random.default_rng(0), {}
    views = [clean, clean[::-1], clean[:, ::-1], clean[::-1, ::-1]]
    for number, pixels in enumerate(views):
        noisy = (pixels + rng.normal(0, 45 * (number % 2), pixels.shape)).clip(0, 255).astype(np.uint8)
        path = save(tmp_path / "in" / f"{number}.png", noisy)
        found, truth = (model.predict(image) for image in (path, np.ascontiguousarray(pixels)))
        errors[path.name] = (found.labels != truth.labels).mean()
    anysize.predict(model, tmp_path / "in", tmp_path / "out")
    rows = sorted(read_rows(tmp_path / "out/summary.csv"), key=lambda row: int(row["rank"]))
    assert [errors[row["image"]] > 0 for row in rows] == [True, True, False, False]


def test_the_uncertainty_is_the_expected_share_of_wrong_pixels_with_any_options(tmp_path):
    model, path = anysize.load(STORED / "semantic"), STORED / "semantic/input.png"
    expected = 1 - model.predict(path, scores=True).probabilities.max(axis=0).mean()
    found = []
    for name, options in {"plain": {}, "scores": {"scores": True}}.items():
        anysize.predict(model, path, tmp_path / name, **options)
        found.append(float(read_rows(tmp_path / name / "summary.csv")[0]["uncertainty"]))
    assert found[0] == found[1] == pytest.approx(expected, rel=0.1)
