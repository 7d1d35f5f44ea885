import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import anysize
from anysize.data.history import ImageHistory, image_digest, pack
from anysize.io.open import open_raster
from anysize.io.source import ImageRef
from anysize.metrics.comparison import ComparedModel, ScoreComparison, match_model_classes
from anysize.plan.files import write_model
from anysize.report.comparison import find_best
from anysize.structures import Schema
from dots import blobs, echo_model, schema_of
from drawn import random_model, write_discs
from simulated_scores import OBJECTS, Population
from splitting import command, page_text

GREYS = {0: 30, 100: 120, 200: 220}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("data"), counts=(2, 14))


def nearest_grey(folder, offset=0, values=(0, 100, 200), trained_on=()):
    """A model that gives each pixel the class of the nearest grey. With an `offset` it makes mistakes."""
    model = random_model(folder, values, bands=1)
    greys = (torch.tensor([GREYS[value] for value in values]) + offset - 128) / 64
    model.network.head.stride = 1
    model.network.head.embed = lambda _, images: images.expand(-1, model.network.head.classifier.in_channels, -1, -1)
    with torch.no_grad():
        model.network.head.classifier.weight.zero_()[:, 0, 0, 0] = 20 * greys
        model.network.head.classifier.bias.copy_(-10 * greys**2)
    history = ImageHistory(trained=pack(image_digest(open_raster(ImageRef(path))) for path in trained_on))
    model.plan = model.plan.model_copy(update={"history": history})
    return model


def test_models_are_scored_on_the_images_that_neither_saw_and_the_better_one_is_named(data, tmp_path):
    paths = sorted((data / "images/validation").iterdir())
    good = nearest_grey(tmp_path / "a/<good>", trained_on=paths[:2])
    poor = nearest_grey(tmp_path / "b/poor", offset=40, trained_on=paths[1:3])
    result = anysize.compare(poor, good, data=data, report=tmp_path / "compare.html")
    assert result.images == 11
    assert sorted(result.excluded) == [f"images/validation/{path.name}" for path in paths[:3]]
    truth = np.ravel([Image.open(data / "annotations/validation" / path.name) for path in paths[3:]])
    ious = [
        100 * jaccard_score(truth, np.ravel([model.predict(path).labels for path in paths[3:]]), average=None)
        for model in (poor, good)
    ]
    assert [model["miou"] for model in result.models] == pytest.approx(np.mean(ious, axis=1))
    assert np.array(list(result.per_class.values())) == pytest.approx(np.transpose(ious))
    (pair,) = result.pairs
    assert (result.best, pair["better"], pair["significant"]) == ("<good>", "<good>", True)
    assert pair["interval"][0] < pair["difference"] < pair["interval"][1] < 0
    gaps = [np.ptp(image["scores"]) for image in result.per_image.values()]
    assert gaps == sorted(gaps, reverse=True)
    assert "<good> is better than poor" in str(result)
    assert "<good> is better than poor" in page_text(tmp_path / "compare.html")
    page = (tmp_path / "compare.html").read_text("utf-8")
    assert page.count("<article") == 11
    assert "<good>" not in page and str(tmp_path) not in page
    assert anysize.compare([poor, good], data=data, split="all").images == 13


def test_the_order_of_the_classes_makes_no_difference(data, tmp_path):
    models = nearest_grey(tmp_path / "a/run", 30.3), nearest_grey(tmp_path / "b/run", 30.3, values=(0, 200, 100))
    result = anysize.compare(*models, data=data)
    assert [model["name"] for model in result.models] == ["a/run", "b/run"]
    assert all(first == pytest.approx(second) for first, second in result.per_class.values())
    assert result.best is None and result.pairs[0]["p_value"] == 1


def test_classes_are_matched_by_name_and_numbered_ones_by_their_labels():
    def model(names, values, labelled):
        classes = [{"name": name, "value": value} for name, value in zip(names, values, strict=True)]
        return ComparedModel("", Schema(classes=classes), None, labelled)

    named = model(["sky", "Road_sign", "cat"], [0, 1, 2], [50, 30, 3])
    assert match_model_classes([named, model(["road sign", "dog", "sky"], [0, 1, 2], [30, 3, 50])]) == {
        "sky": [0, 2],
        "Road_sign": [1, 0],
    }
    numbered = model(["class 0", "class 1", "class 2"], [0, 1, 2], [3, 30, 50])
    assert match_model_classes([numbered, named]) == {"cat": [0, 2], "Road_sign": [1, 1], "sky": [2, 0]}


def test_of_three_models_of_objects_only_a_real_difference_is_reported():
    scores = Population("instance", 12, 3, [0, 3, 0]).sample(np.random.default_rng(0), 10)
    models = [ComparedModel(name, OBJECTS, each, []) for name, each in zip("abc", scores, strict=True)]
    comparison = ScoreComparison(models, {"nut": [0, 0, 0], "bolt": [1, 1, 1]})
    assert [pair.differences["mask_ap"].is_significant for pair in comparison.pairs] == [True, False, True]
    assert find_best(comparison) == "b"
    alone = ScoreComparison(models[:2], {"nut": [0, 0], "bolt": [1, 1]}).pairs[0].differences["mask_ap"]
    assert comparison.pairs[0].differences["mask_ap"].p_value == pytest.approx(3 * alone.p_value)


def test_keypoints_are_scored_at_the_same_distances(tmp_path):
    images, annotations = [], []
    for number in range(4):
        Image.fromarray(blobs((40, 50), [[(10 + 5 * number, 20)]])[:, :, 0]).save(tmp_path / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
        annotations.append({"id": number, "image_id": number, "category_id": 7, "keypoints": [13 + 5 * number, 20, 2]})
    categories = [{"id": 7, "name": "thing", "keypoints": ["dot"]}]
    (tmp_path / "a.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    strict = echo_model(tmp_path / "strict", schema_of("dot"), keypoints__match_radius=6)
    lenient = echo_model(tmp_path / "lenient", schema_of("dot"), keypoints__match_radius=30)
    result = anysize.compare(strict, lenient, data=tmp_path, report=tmp_path / "compare.html")
    assert [model["weighted_ap"] for model in result.models] == pytest.approx([50, 50], abs=0.5)
    assert any("no record of the training images" in finding["message"] for finding in result["findings"])


def test_the_command_prints_json_and_refuses_what_cannot_be_compared(data, tmp_path, capsys):
    model = random_model(tmp_path / "run", bands=1)
    write_model(model.folder, model.plan, model.network.state_dict())
    code, out, _ = command(capsys, "compare", model.folder, model.folder, "--data", data, "--json")
    assert code == 0
    assert json.loads(out)["verdicts"] == ["run and run (2) have the same mIoU on every image."]
    code, _, error = command(capsys, "compare", model.folder, "--data", data)
    assert code == 2 and "1 model" in error
    with pytest.raises(anysize.InputError, match="models of one task"):
        anysize.compare(model, echo_model(tmp_path / "points", schema_of("dot")), data=data)
    paths = sorted((data / "images/validation").iterdir())
    halves = [nearest_grey(tmp_path / str(half), trained_on=paths[half::2]) for half in (0, 1)]
    with pytest.raises(anysize.InputError, match="none of the models has seen"):
        anysize.compare(*halves, data=data)


def test_an_exported_model_scores_as_its_folder_does(data):
    pytest.importorskip("onnxruntime")
    folder = Path(__file__).parents[1] / "stored/format2/semantic"
    result = anysize.compare(folder, folder / "model.onnx", data=data)
    assert [model["name"] for model in result.models] == ["semantic", "model.onnx"]
    assert result.models[0]["miou"] == pytest.approx(result.models[1]["miou"], abs=0.1)
    assert result.models[0]["miou"] > 0
