import io
import urllib.request

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from anysize.errors import InputError
from anysize.models.pretrained import adapt_stem, fetch_weights
from backbone_kit import assert_same, noise

WEIGHTS = {"conv.weight": noise(2, 3), "model": noise(2)}
REMEDY = r"--no-pretrained.*--set model\.pretrained=FILE"


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """A stand-in for the hub: (repository, file name) to a local path, or to an error."""
    files = {}

    def find(repository, name, revision=None):
        found = files.get((repository, name), EntryNotFoundError(name))
        if isinstance(found, Exception):
            raise found
        return str(found)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *key: files.get(("cached", *key)))
    monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda *key: key)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda key, timeout: find(*key))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", find)
    return files


@pytest.fixture
def file(tmp_path):
    save_file(WEIGHTS, tmp_path / "gewichte ü.safetensors")
    return tmp_path / "gewichte ü.safetensors"


@given(st.integers(1, 8), st.integers(1, 8))
def test_an_adapted_stem_answers_alike_to_grey(trained, bands):
    weight = noise(4, trained, 3, 3)
    adapted = adapt_stem(weight, bands)
    assert adapted.shape == (4, bands, 3, 3)
    assert_same(adapted.sum(dim=1), weight.sum(dim=1))


def test_extra_bands_share_the_weights_of_the_colours_in_turn():
    weight = torch.tensor([2.0, 4.0, 6.0]).view(1, 3, 1, 1)
    assert adapt_stem(weight, 5).flatten().tolist() == [1, 2, 6, 1, 2]


@pytest.mark.parametrize(
    "content",
    [
        WEIGHTS,
        {"state_dict": WEIGHTS, "meta": {"epoch": 3}},
        {"model": {"module": WEIGHTS}, "optimizer": {"state": {}}},
        {f"module.{name}": value for name, value in WEIGHTS.items()},
    ],
)
def test_checkpoints_are_unwrapped(content, tmp_path):
    torch.save(content, tmp_path / "last.PTH")
    assert_same(fetch_weights(str(tmp_path)), WEIGHTS)


def test_a_path_may_start_at_home(file, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(file.parent))
    assert_same(fetch_weights(f"~/{file.name}"), WEIGHTS)


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "ran",)

    torch.save({"state_dict": WEIGHTS, "hook": MakesAFolder()}, tmp_path / "weights.pth")
    assert_same(fetch_weights(str(tmp_path / "weights.pth")), WEIGHTS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("owner/name", ("owner/name", "model.safetensors")),
        ("hf:owner/name", ("owner/name", "pytorch_model.bin")),
        ("timm/resnet18", ("timm/resnet18.a1_in1k", "model.safetensors")),
        ("owner/name", ("cached", "owner/name", "model.safetensors")),
    ],
)
def test_hub_repositories_are_found(source, key, hub, file):
    hub[key] = str(file)
    assert_same(fetch_weights(source), WEIGHTS)


def test_an_unreachable_hub_is_explained(hub):
    hub["owner/name", "model.safetensors"] = ConnectionError("Name or service not known")
    with pytest.raises(InputError, match=f"owner/name: .*Name or service not known.*{REMEDY}"):
        fetch_weights("owner/name")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pretrain/swin.pth", "no such file"),
        ("owner/empty", "has no model.safetensors"),
        ("cut.safetensors", "damaged or cut short"),
        ("meta.pth", "no named weights"),
        (".", "several files"),
    ],
)
def test_missing_weights_are_explained(source, message, file, monkeypatch):
    monkeypatch.chdir(file.parent)
    file.with_name("cut.safetensors").write_bytes(file.read_bytes()[:-5])
    torch.save({"epoch": 3}, "meta.pth")
    with pytest.raises(InputError, match=f"{message}.*{REMEDY}"):
        fetch_weights(source)


def test_an_address_is_downloaded_once_and_only_kept_whole(file, monkeypatch):
    whole, cut = io.BytesIO(file.read_bytes()), io.BytesIO(file.read_bytes()[:-5])
    whole.length, cut.length = 0, 5
    responses = [whole, cut]
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_, **__: responses.pop())
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(file.parent))
    with pytest.raises(InputError, match=f"closed early.*{REMEDY}"):
        fetch_weights("https://example.invalid/weights")
    for _ in range(2):
        assert_same(fetch_weights("https://example.invalid/weights"), WEIGHTS)


def test_a_non_commercial_licence_is_mentioned(hub, file, capsys):
    hub["nvidia/mit-b0", "model.safetensors"] = hub["timm/resnet18.a1_in1k", "model.safetensors"] = file
    fetch_weights("timm/resnet18.a1_in1k")
    assert "commercial" not in capsys.readouterr().err
    fetch_weights("hf:nvidia/mit-b0")
    assert "forbids commercial use" in capsys.readouterr().err
