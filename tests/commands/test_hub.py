"""Models from `hf:REPO`, with the hub's client replaced or kept to a prepared cache."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError

import anysize
from drawn import write_discs

MODEL = Path(__file__).parents[1] / "stored/format1/semantic"
COMMIT = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The cached files of me/discs, on the branches main and v2."""
    repository = tmp_path / "cache/models--me--discs"
    (repository / "refs").mkdir(parents=True)
    for branch in ("main", "v2"):
        (repository / "refs" / branch).write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return shutil.copytree(MODEL, repository / "snapshots" / COMMIT)


@pytest.fixture
def asked(snapshot, monkeypatch):
    """What is asked of a hub that has the files of `snapshot`."""
    calls = []

    def download(repository, name, revision):
        calls.append((repository, name, revision))
        if not (snapshot / name).exists():
            raise EntryNotFoundError("404")
        return str(snapshot / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return calls


@pytest.mark.parametrize("source", ["hf:me/discs", "hf:me/discs@v2", Path(f"hf:me/discs@{COMMIT}")])
def test_a_cached_model_opens_offline(snapshot, source):
    model, image = anysize.load(source), MODEL / "input.png"
    assert model.folder == snapshot
    assert (model.predict(image).labels == anysize.load(MODEL).predict(image).labels).all()


def test_only_the_plan_and_the_weights_of_its_commit_are_fetched(asked):
    anysize.load("hf:me/discs@v2")
    assert asked == [("me/discs", "plan.yaml", "v2"), ("me/discs", "weights.safetensors", COMMIT)]


def test_a_newer_format_is_refused_before_its_weights_are_fetched(snapshot, asked):
    (snapshot / "plan.yaml").write_text("format_version: 99")
    with pytest.raises(anysize.InputError, match=r"hf:me/discs.*format version 99"):
        anysize.load("hf:me/discs")
    assert len(asked) == 1


@pytest.mark.parametrize(("name", "remedy"), [("plan.yaml", "anysize import"), ("weights.safetensors", "Upload")])
def test_a_missing_file_is_named(snapshot, asked, name, remedy):
    (snapshot / name).unlink()
    with pytest.raises(anysize.InputError, match=f"hf:me/discs: has no {name}.*{remedy}"):
        anysize.load("hf:me/discs")


@pytest.mark.parametrize("source", ["hf:me/other", "hf:me/discs@v3", "hf:", "hf:../../discs"])
def test_a_repository_that_cannot_be_had_is_named(snapshot, source):
    with pytest.raises(anysize.InputError, match="cannot be downloaded") as raised:
        anysize.load(source)
    assert raised.value.path == source


def test_training_starts_from_a_repository(snapshot, tmp_path):
    data = write_discs(tmp_path / "data", counts=(2, 1))
    model = anysize.train(data, start_from="hf:me/discs", steps=1, out=tmp_path / "run", set={"train.lr": 1e-9})
    assert model.evaluate(data).miou > 70
