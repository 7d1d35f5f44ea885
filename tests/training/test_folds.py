import json
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import jaccard_score

import anysize
from anysize.data.open import open_dataset
from anysize.formats.settings import DataSettings
from anysize.training import run
from anysize.training.loop import Trainer
from dots import write_dots
from drawn import TINY, discs
from maskrcnn_kit import write_boxes
from runs import KINDS, assert_same_run
from splitting import page_text

BY_PATIENT = {"data.group": "(patient[0-9]+)"}


def write_patients(folder, sizes=(3, 1, 2, 2, 1, 3), first=0):
    for patient, size in enumerate(sizes, first):
        for number in range(size):
            for kind, pixels in zip(("images", "masks"), discs((40, 48), 100 * patient + number), strict=True):
                (folder / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / kind / f"patient{patient}_{number}.png")
    return folder


def train(data, out, **options):
    options = {"steps": 8, "folds": 3, "model": "unet-plain", "set": TINY | BY_PATIENT} | options
    return anysize.train(data, out=out, pretrained=False, **options)


def read_result(folder):
    return json.loads((folder / "cross_validation.json").read_text())


def list_patients(names):
    return {name.split("_")[0] for name in names}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("unbroken") / "run").folder


def test_each_image_is_scored_once_by_a_model_that_never_saw_its_patient(data, unbroken):
    result, truth, predicted = read_result(unbroken), [], []
    names = sorted(name for fold in result["folds"] for name in fold["images"])
    assert names == sorted(f"images/{path.name}" for path in (data / "images").iterdir())
    for fold in result["folds"]:
        state = run.read_checkpoint(unbroken / fold["model"])[2]
        assert state.step == 2
        assert {image.split for image in state.images} == {"train", "val"}
        assert list_patients(image.name for image in state.images).isdisjoint(list_patients(fold["images"]))
        model = anysize.load(unbroken / fold["model"])
        predicted += [model.predict(data / name).labels for name in fold["images"]]
        truth += [Image.open(data / name.replace("images", "masks")) for name in fold["images"]]
    assert result["miou"] == pytest.approx(100 * jaccard_score(np.ravel(truth), np.ravel(predicted), average="macro"))
    assert result["intervals"]["miou"][0] < result["miou"] < result["intervals"]["miou"][1]
    assert result["sources"] == 6
    assert result["spread"]["std"] == pytest.approx(np.std([fold["miou"] for fold in result["folds"]], ddof=1))
    assert f"Cross-validated mIoU {result['miou']:.2f}" in page_text(unbroken / "report.html")


def test_the_run_is_the_model_that_its_share_of_the_budget_gives_without_folds(data, unbroken, tmp_path):
    assert_same_run(unbroken, train(data, tmp_path / "plain", steps=2, folds=None).folder)


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_result_and_then_takes_more_steps_and_images(unbroken, tmp_path, monkeypatch):
    data, out, take_step, steps = write_patients(tmp_path / "data"), tmp_path / "run", Trainer._take_step, []

    def count_step(trainer):
        steps.append(trainer._folder.name)
        if len(steps) == 5:
            signal.raise_signal(signal.SIGINT)
        return take_step(trainer)

    monkeypatch.setattr(Trainer, "_take_step", count_step)
    with pytest.raises(KeyboardInterrupt):
        train(data, out)
    assert anysize.load(out).predict(data / "images/patient0_0.png").labels.shape == (40, 48)
    with pytest.raises(anysize.InputError, match="has 3 folds"):
        train(data, out, folds=2, resume=True)
    anysize.train(out, resume=True)
    assert steps == [name for name in ("run", "fold-1", "fold-2", "fold-3") for _ in range(2)]
    assert read_result(out) == read_result(unbroken)
    train(data, out, resume=True)
    assert len(steps) == 8
    anysize.train(out, resume=True, steps=12)
    assert steps[8:] == ["run", "fold-1", "fold-2", "fold-3"]

    write_patients(data, sizes=[4], first=6)
    anysize.train(out, resume=True)
    for fold in read_result(out)["folds"]:
        history = anysize.load(out / fold["model"]).plan.history
        records = [record for part in open_dataset(DataSettings(path=str(data))).splits.values() for record in part]
        assert not any(use.is_known for use in history.look_up([r for r in records if r.name in fold["images"]]))
    assert read_result(out)["images"] == 16


def test_what_the_starting_weights_were_trained_on_is_in_no_fold(unbroken, tmp_path):
    data = write_patients(write_patients(tmp_path / "data"), sizes=[1, 1], first=6)
    result = read_result(train(data, tmp_path / "run", start_from=unbroken, model=None, folds=2, steps=3).folder)
    trained = [image.name for image in run.read_checkpoint(unbroken)[2].images if image.split == "train"]
    assert {"images/patient6", "images/patient7"} <= list_patients(result["per_image"])
    assert list_patients(result["per_image"]).isdisjoint(list_patients(trained))


def test_a_users_module_starts_each_fold_afresh_and_ends_with_the_weights_of_the_run(data, tmp_path, monkeypatch):
    module, take_step, starts = torch.nn.Conv2d(1, 3, 3, padding=1), Trainer._take_step, []
    monkeypatch.setattr(Trainer, "_take_step", lambda self: starts.append(module.bias.tolist()) or take_step(self))
    model = train(data, tmp_path / "run", model=module, folds=2, steps=3, set=BY_PATIENT | {"augment.crop": 32})
    assert starts == [starts[0]] * 3
    assert module.bias.tolist() != starts[0]
    torch.testing.assert_close(model.network.state_dict(), load_file(model.folder / "weights.safetensors"))


@pytest.mark.parametrize(("kind", "metric"), [("keypoints", "weighted_ap"), ("adversarial", "mask_ap")])
def test_points_and_objects_are_cross_validated_too(kind, metric, tmp_path):
    data, (model, settings) = tmp_path / "data", KINDS[kind]
    write_dots(data, [(70, 80)] * 8) if kind == "keypoints" else write_boxes(data, images=7)
    settings = settings | {"data.group": "none", "train.adversarial": False}
    result = read_result(train(data, tmp_path / "run", model=model, set=settings, folds=2, steps=3).folder)
    assert (result["images"], result["spread"]["metric"]) == (8, metric)
    assert [len(fold["images"]) for fold in result["folds"]] == [4, 4]


def test_one_video_is_cut_into_consecutive_folds_with_a_warning(tmp_path):
    data = write_patients(tmp_path, sizes=[12])
    dataset = open_dataset(DataSettings(path=str(data), group="(patient[0-9]+)"))
    folds, findings = dataset.groups.make_folds(3, ())
    numbers = [sorted(int(record.image.stem.split("_")[1]) for record in fold.test) for fold in folds]
    assert sorted(numbers) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert findings[0].level == "warning" and "one source" in findings[0].message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "from 2 to 100"),
        ({"folds": 7}, "the data has 6.*--folds 6"),
        ({"steps": 3}, "at least --steps 4"),
        ({"steps": None, "minutes": 0.1}, "at least --minutes 0.34"),
    ],
)
def test_folds_that_cannot_work_are_refused_before_training(data, tmp_path, options, message):
    with pytest.raises(anysize.InputError, match="(?s)" + message):
        train(data, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
