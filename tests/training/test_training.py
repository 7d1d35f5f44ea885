import numpy as np
import pytest
import torch
from PIL import Image

import anysize
from anysize.metrics import semantic_scorer as scorer
from anysize.models.network import Network
from anysize.training import run
from drawn import TINY, discs, write_discs


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("discs"))


def train(data, out, set=None, **options):
    return anysize.train(data, out=out, model="unet-plain", set=TINY | (set or {}), **options)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    names = {"data.names": ["ground", "dim", "bright"], "train.lr": 0.01, "train.validate_every": 20}
    return train(data, tmp_path_factory.mktemp("runs") / "run", names, steps=80)


def test_discs_are_learnt_and_the_best_weights_kept(trained, data):
    _, _, state = run.read_checkpoint(trained.folder)
    evaluation = anysize.evaluate(trained.folder, data)
    assert evaluation.miou > 85
    assert evaluation.miou == pytest.approx(max(point.value for point in state.validations))
    assert anysize.evaluate(trained.folder / "last", data).miou == pytest.approx(state.validations[-1].value)
    image, indices = discs((131, 77), seed=5)
    assert (trained.predict(image).labels == 100 * indices).mean() > 0.9


def test_the_report_has_curves_and_scores(trained, data):
    page = (trained.folder / "report.html").read_text("utf-8")
    assert "Training loss" in page and "Validation mIoU" in page and page.count("<polyline") >= 2
    assert f"<b>{trained.evaluate(data).miou:.2f}</b>" in page


def test_validation_is_tiled_and_counts_in_64_bits(data, tmp_path, monkeypatch):
    fields, count, sides = Network.fields, scorer.confusion_matrix, set()
    monkeypatch.setattr(Network, "fields", lambda self, tiles: sides.update(tiles.shape[2:]) or fields(self, tiles))
    monkeypatch.setattr(scorer, "confusion_matrix", lambda *arguments: count(*arguments) << 32)
    model = train(data, tmp_path / "run", {"inference.tile": 32}, steps=1)
    assert 32 in sides and not sides & {45, 46, 58}
    assert model.evaluate(data).scores.confusion().sum() == 3 * 45 * 58 << 32


def test_a_fault_in_validation_stops_the_run_after_one_step(data, tmp_path, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Network, "fields", too_large)
    with pytest.raises(anysize.InputError, match="--tile 512x512"):
        train(data, tmp_path / "run", steps=10**9)
    assert not (tmp_path / "run").exists()


def test_steps_that_are_not_finite_are_skipped_and_stop_the_run_if_they_persist(data, tmp_path, monkeypatch):
    losses, calls = Network.losses, []

    def poisoned(self, images, *labels):
        calls.append(1)
        return losses(self, images * (float("nan") if len(calls) == 2 or len(calls) > 4 else 1), *labels)

    monkeypatch.setattr(Network, "losses", poisoned)
    model = train(data, tmp_path / "once", steps=4)
    assert run.read_checkpoint(tmp_path / "once")[2].skipped_steps == 1
    assert all(tensor.isfinite().all() for tensor in model.network.state_dict().values())
    with pytest.raises(anysize.InputError, match="not finite"):
        train(data, tmp_path / "always", steps=100)


def test_an_epoch_covers_the_training_pixels(data, tmp_path):
    train(data, tmp_path / "run", epochs=2)
    assert run.read_checkpoint(tmp_path / "run")[2].step == 2 * 8 * round(45 * 58 / 32**2) // 4


def test_fine_tuning_on_other_classes_and_bands(trained, tmp_path):
    data = write_discs(tmp_path / "data", values=(0, 0, 255), ending=".png")
    for path in (data / "images").rglob("*.png"):
        Image.fromarray(np.dstack([Image.open(path)] * 3) // np.array([1, 1, 2], np.uint8)).save(path)
    frozen = {"data.names": ["ground", "bright"], "train.lr": 1e-9}
    tuned = anysize.train(data, out=tmp_path / "run", start_from=trained.folder, steps=1, set=frozen)
    assert (tuned.plan.input.channels, tuned.plan.labels.names) == (3, ["ground", "bright"])
    old, new = trained.network.state_dict(), tuned.network.state_dict()
    torch.testing.assert_close(new["head.classifier.weight"], old["head.classifier.weight"][[0, 2]])
    stem = "backbone.stages.0.0.conv.weight"
    torch.testing.assert_close(new[stem].sum(1, keepdim=True), old[stem])
    with pytest.raises(anysize.InputError, match="does not fit"):
        anysize.train(data, out=tmp_path / "other", start_from=trained.folder, model="unet-plain", steps=1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_discs_are_learnt_on_a_gpu(data, tmp_path, precision):
    model = train(data, tmp_path / "run", {"train.lr": 0.01, "train.precision": precision}, steps=120, device="cuda")
    assert model.evaluate(data).miou > 85


def test_a_rare_thin_class_is_found_within_a_few_steps(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(6):
        lines = np.broadcast_to(rng.random(64) < 0.06, (64, 64))
        for kind, pixels in (("images", 120 - 60 * lines + rng.normal(0, 10, lines.shape)), ("masks", 255 * lines)):
            (tmp_path / "data" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "data" / kind / f"{index}.png")
    model = train(tmp_path / "data", tmp_path / "run", {"model.head.width": 16}, steps=40)
    assert model.evaluate(tmp_path / "data").per_class["object"]["dice"] > 80


def test_settled_norms_keep_their_statistics_while_the_weights_learn(data, tmp_path):
    changes = {"train.settle_norms": 0.01, "train.schedule": "constant"}
    early, late = (train(data, tmp_path / f"{steps}", steps=steps, set=changes) for steps in (1, 4))
    before, after = (anysize.load(model.folder / "last").network.state_dict() for model in (early, late))
    moved = {name.rpartition(".")[2] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"weight", "bias"}
