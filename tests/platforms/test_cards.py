"""Which device, precision and plan each kind of card gets. The cards are only described, and nothing runs on them."""

import json
import sys

import pytest
import torch
from typer.testing import CliRunner

import anysize
from anysize.api import doctor
from anysize.cli import app
from anysize.models.heads.context import _AdaptiveAveragePool
from anysize.plan import hardware, installation
from anysize.plan.rules import base
from drawn import write_discs
from emulated_gpu import Card, report_card


@pytest.fixture
def install(monkeypatch):
    def install(card, gflops=25_000):
        for owner, name, value in report_card(card):
            monkeypatch.setattr(owner, name, value)
        monkeypatch.setattr(base, "measure_speed", lambda *_: gflops)

    yield install
    hardware._warn_of_unused_gpu.cache_clear()


def without_gpu(monkeypatch, build, card):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(installation, "_query_driver", lambda: card)
    hardware._warn_of_unused_gpu.cache_clear()


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA GeForce RTX 4060 Laptop GPU", (8, 9), "bf16"),
        ("NVIDIA GeForce RTX 2060", (7, 5), "fp16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("NVIDIA GeForce GTX 1660 Ti", (7, 5), "fp32"),
        ("Quadro T1000", (7, 5), "fp32"),
    ],
)
def test_half_precision_needs_tensor_cores(install, name, capability, precision):
    install(Card(name, 6, capability))
    device = hardware.pick_device()
    assert (device.type, hardware.pick_precision("auto", device)) == ("cuda", precision)


def test_a_card_that_the_build_has_no_kernels_for_is_left_unused_with_the_remedy(install, capsys):
    hardware._warn_of_unused_gpu.cache_clear()
    install(Card("NVIDIA GeForce GTX 1080", 8, (6, 1)))
    assert hardware.pick_device().type == "cpu"
    assert "GTX 1080" in (printed := capsys.readouterr().err) and "/cu126" in printed
    with pytest.raises(anysize.InputError, match="cu126"):
        hardware.pick_device("cuda")


@pytest.mark.parametrize(
    ("build", "card", "words"),
    [
        (None, ("RTX 3060", 8.6, 581), ["no CUDA", "/cu130"]),
        (None, ("RTX 3060", 8.6, 550), ["no CUDA", "/cu126"]),
        (None, ("RTX 5070", 12.0, 572), ["update the NVIDIA driver", "/cu130"]),
        ("13.0", ("RTX 3060", 8.6, 535), ["driver 535", "/cu126"]),
    ],
)
def test_the_owner_of_an_unused_card_is_told_how_to_use_it(monkeypatch, capsys, build, card, words):
    without_gpu(monkeypatch, build, card)
    assert hardware.pick_device().type == "cpu"
    printed = " ".join(capsys.readouterr().err.split())
    assert all(word in printed for word in words)


def test_a_machine_without_a_card_gets_no_warning(monkeypatch, capsys):
    without_gpu(monkeypatch, None, None)
    assert hardware.pick_device().type == "cpu" and not capsys.readouterr().err


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("discs"), size=(520, 520), counts=(2, 1))


@pytest.mark.slow
def test_more_time_and_more_memory_buy_a_stronger_model(install, data):
    def plan(gigabytes, gflops, minutes):
        install(Card(gigabytes=gigabytes), gflops)
        return anysize.check(data, set={"train.minutes": minutes, "data.scale": 1}).plan

    slow, short, hour, small = plan(4, 2800, 10), plan(12, 25_000, 10), plan(12, 25_000, 60), plan(4, 25_000, 60)
    assert slow.train.cache is not None and short.train.cache is None
    assert (short.model.name, hour.model.name) == ("linear-dinov2-s-detail", "mask2former-dinov2-b")
    assert small.model.name == short.model.name and small.train.accumulate > 1


def test_many_classes_get_a_smaller_batch(install, tmp_path):
    install(Card(gigabytes=8))
    batches = []
    for count in (3, 150):
        folder = write_discs(tmp_path / str(count), size=(520, 520), counts=(2, 1), values=(0, 1, 2))
        settings = {"data.classes": list(range(count)), "train.steps": 100, "data.scale": 1}
        train = anysize.check(folder, model="unet-resnet18", set=settings).plan.train
        batches.append(train.batch)
        assert train.batch * train.accumulate >= 8
    assert batches[0] == 8 > batches[1]


@pytest.mark.parametrize("cells", [1, 2, 3, 6])
@pytest.mark.parametrize("size", [(1, 2), (5, 7), (12, 18), (16, 23)])
def test_pooling_by_matrix_products_equals_pytorchs(cells, size):
    maps = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(_AdaptiveAveragePool(cells)(maps), torch.nn.AdaptiveAvgPool2d(cells)(maps))


def test_doctor_passes_here_and_names_no_folder_when_a_kernel_fails(monkeypatch):
    def fail(*_, **__):
        raise OSError(r"cannot write C:\Users\Ann Lee\cache\a.nbi or '/home/ann/my env/lib/b.so'")

    monkeypatch.setattr(doctor, "_KERNELS", doctor._KERNELS[:1])
    monkeypatch.setattr(doctor._KERNELS[0], "load", fail)
    monkeypatch.setattr(doctor._KERNELS[0], "_checked", dict.fromkeys((torch.device("cpu"), grad) for grad in (0, 1)))
    result = json.loads(CliRunner().invoke(app, ["doctor", "--device", "cpu", "--json"]).stdout)
    assert (result["ok"], result["device"]) == (False, "cpu")
    *passed, kernel = result["checks"]
    assert all(check["ok"] for check in passed) and len(passed) > 8
    assert not kernel["ok"] and kernel["message"].endswith("cannot write a.nbi or 'b.so'.")
