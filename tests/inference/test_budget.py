import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import anysize
from anysize.api.model import Model
from anysize.inference import layout, memory
from anysize.inference.footprint import Footprint
from anysize.inference.predictor import Predictor
from anysize.methods.pixels import PixelClasses
from anysize.plan.files import write_model
from anysize.plan.hardware import free_bytes
from anysize.plan.settings import InferenceSettings
from anysize.structures.raster import ArrayRaster
from drawn import noise, random_model

MB = 10**6


@pytest.mark.parametrize(
    ("given", "count"),
    [("2GB", 2e9), ("1.5 gb", 1.5e9), ("1,5GB", 1.5e9), ("1,500MB", 1.5e9), ("2GiB", 2**31), ("2g", 2e9), (2e9, 2e9)],
)
def test_amounts_are_read(given, count):
    assert InferenceSettings(memory=given).memory == count


@pytest.mark.parametrize("given", ["lots", "-1GB", "0", "2XB", "", True, float("inf")])
def test_what_is_no_amount_is_refused(tmp_path, given):
    with pytest.raises(anysize.InputError, match="memory"):
        random_model(tmp_path).predict(noise(8, 8, 3), memory=given)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/memory.max": "9000",
            "sys/fs/cgroup/job/memory.current": "5000",
            "sys/fs/cgroup/job/memory.stat": "anon 2000\ninactive_file 3000",
            "sys/fs/cgroup/job/step/memory.max": "max",
        },
        {
            "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc\n0::/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "2500",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500",
        },
    ],
)
def test_a_container_s_limit_counts(tmp_path, files):
    assert free_bytes(tmp_path) > MB
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_bytes(tmp_path) == 7000


def test_a_footprint_tells_constant_linear_and_square_apart(tmp_path):
    def decode(size):
        table = torch.zeros(1 << 18)
        tokens = torch.zeros(size[0] * size[1] // 64, 2)
        wide = tokens.repeat(1, 250)
        table[:4] = (torch.eye(2) @ torch.eye(2) @ torch.eye(2)).flatten()
        return table, wide, tokens @ tokens.T

    footprint = Footprint.measure(random_model(tmp_path).network, decode, aligned=True)
    tokens = 1024 * 2048 // 64
    assert footprint.peak((1024, 2048)) == pytest.approx(4 * (2**18 + 502 * tokens + 2 * tokens**2), rel=1e-5)


@pytest.fixture
def machine(monkeypatch):
    """A process that holds 500 MB, on a machine whose free bytes the test sets."""
    state = {"free": 50_000 * MB}
    monkeypatch.setattr(memory, "resident_bytes", lambda: 500 * MB)
    monkeypatch.setattr(memory, "free_bytes", lambda: state["free"])
    return state


@pytest.fixture
def automatic(tmp_path):
    model = random_model(tmp_path, inference__tile=2048)
    return Model(model.plan.model_copy(update={"automatic": ("inference.tile",)}), model.network, tmp_path)


def tile_of(model, overrides=None, **options):
    image = ArrayRaster(np.broadcast_to(np.uint8(0), (4000, 5000, 3)))
    return model._make_predictor(options, overrides).views(image)[0].grid.tile


def least_of(call):
    with pytest.raises(anysize.InputError, match="not enough") as refusal:
        call()
    return re.search(r"(?:Give --memory|Free) (\S+)", str(refusal.value))[1]


def test_only_an_automatic_tile_shrinks_and_it_says_so(machine, automatic, capsys):
    least = least_of(lambda: tile_of(automatic, memory="100MB"))
    assert tile_of(automatic, memory=least) == (512, 512)
    enough = re.search(r"Give --memory (\S+) .* to keep the model", capsys.readouterr().err)[1]
    assert tile_of(automatic, memory=enough) == tile_of(automatic) == (2048, 2048)
    assert least_of(lambda: tile_of(automatic, tile=2048, memory=least)) == enough
    assert least_of(lambda: tile_of(automatic, {"inference.tile": 2048}, memory=least)) == enough
    whole = least_of(lambda: tile_of(automatic, whole=True, memory=enough))
    assert tile_of(automatic, whole=True, memory=whole) == (4000, 5000)


def test_the_default_is_what_is_free(machine, automatic):
    machine["free"] = 50 * MB
    assert least_of(lambda: tile_of(automatic))
    assert tile_of(automatic, memory="20GB") == (2048, 2048)


@pytest.mark.parametrize("options", [{}, {"tta": True, "set": {"inference.tta_scales": [0.5, 1]}}])
def test_the_least_budget_gives_the_same_result(machine, tmp_path, options):
    model, image = random_model(tmp_path), noise(70, 700, 3)
    least = least_of(lambda: model.predict(image, tile=64, memory=1, **options))
    labels = [model.predict(image, tile=64, memory=limit, **options).labels for limit in (least, None)]
    assert (labels[0] == labels[1]).all()


MEASURED = """
import json, re, sys, anysize
folder, options = sys.argv[1], {"tile": 1024, "scores": True}
model = anysize.load(f"{folder}/model")
try:
    model.predict_files(f"{folder}/image.png", f"{folder}/out", memory="1MB", **options)
except anysize.InputError as error:
    least = re.search(r"Give --memory (\\S+)", str(error))[1]
model.predict_files(f"{folder}/image.png", f"{folder}/out", memory=least, **options)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([least, peak, list(sys.modules)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_process_keeps_to_the_least_budget_and_loads_no_heavy_library(tmp_path):
    model = random_model(tmp_path)
    (tmp_path / "model").mkdir()
    write_model(tmp_path / "model", model.plan, model.network.state_dict())
    Image.new("RGB", (2400, 1100), "olive").save(tmp_path / "image.png")
    output = subprocess.run([sys.executable, "-c", MEASURED, tmp_path], stdout=subprocess.PIPE, check=True).stdout
    least, peak, modules = json.loads(output)
    assert 0.6 < peak / InferenceSettings(memory=least).memory <= 1
    assert not {"torch._dynamo", "tensorboard", "timm", "torchvision", "numba"} & set(modules)


def failing_above(pixels, monkeypatch):
    """Let decoding run out of memory as a GPU does, and note the shapes that got through."""
    shapes, decode = [], PixelClasses.decode

    def limited(method, network, tiles):
        if tiles[:, 0].numel() > pixels:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return shapes.append(tuple(tiles.shape)) or decode(method, network, tiles)

    monkeypatch.setattr(PixelClasses, "decode", limited)
    return shapes


def test_a_batch_that_runs_out_is_halved(machine, tmp_path, monkeypatch):
    model, image = random_model(tmp_path), noise(32, 200, 3)
    expected, shapes = model.predict(image, tile=32).indices, failing_above(3 * 32 * 32, monkeypatch)
    predictor = model._make_predictor({"tile": 32}, None)
    predictor._planner._allow_batches = True
    assert (predictor.predict(ArrayRaster(image)).to_labels().class_indices() == expected).all()
    assert [shape[0] for shape in shapes] == [1, 3, 3, 1]


def test_a_tile_that_runs_out_is_made_smaller_only_under_a_given_ceiling(machine, automatic, monkeypatch):
    shapes, image = failing_above(100 * 1024, monkeypatch), noise(100, 2048, 3)
    assert automatic.predict(image, memory="20GB").labels.shape == (100, 2048)
    assert shapes[-1][2:] == (100, 1024)
    for options in ({}, {"tile": 2048, "memory": "20GB"}):
        with pytest.raises(anysize.InputError, match="not enough memory for a tile") as refusal:
            automatic.predict(image, **options)
    assert automatic.predict(image, tile=re.search(r"--tile (\S+)", str(refusal.value))[1]).labels.shape == (100, 2048)


def test_caches_give_way_before_a_tile_that_nearly_fits_is_refused(machine, automatic):
    machine["free"] = 500 * MB
    needed = InferenceSettings(memory=least_of(lambda: tile_of(automatic))).memory
    machine["free"] = (needed / 1.08 - 500 * MB) / 0.9
    assert tile_of(automatic) == (2048, 2048)


@pytest.mark.parametrize("task", ["keypoints", "instance"])
def test_results_take_the_spare_memory_and_are_then_refused_with_a_ceiling_that_holds_them(
    machine, monkeypatch, capsys, task
):
    folder = Path(__file__).parents[1] / "stored/format1" / task
    model, image = anysize.load(folder), folder / "input.png"
    expected = model.predict(image).scores.tolist()
    least = InferenceSettings(memory=least_of(lambda: model.predict(image, memory=1))).memory
    monkeypatch.setattr(memory, "_MIN_RESULT_BYTES", 0)
    monkeypatch.setattr(memory, "_RESULT_COPIES", 10 * MB)
    enough = least_of(lambda: model.predict(image, memory=least))
    assert "Starting it again" in capsys.readouterr().err
    assert model.predict(image, memory=enough).scores.tolist() == expected


@pytest.mark.parametrize("options", [{}, {"scale": 0.4}, {"scale": 1.5}])
def test_tiles_of_nodata_are_not_run(tmp_path, options, monkeypatch):
    model, pixels = random_model(tmp_path, input__dtype="float32"), np.full((60, 240, 3), np.nan, np.float32)
    pixels[:, 210:], pixels[50, 71] = noise(60, 30, 3), 250
    shapes = failing_above(MB, monkeypatch)
    labels, count = model.predict(pixels, tile=24, **options).indices, len(shapes)
    monkeypatch.setattr(layout.TileReader, "is_blank", lambda *_: False)
    assert (labels == model.predict(pixels, tile=24, **options).indices).all()
    assert ((labels >= 0) == np.isfinite(pixels[:, :, 0])).all()
    assert count <= 0.8 * (len(shapes) - count)
    monkeypatch.undo()
    assert (model.predict(pixels[:40, :100], tile=24, **options).indices == -1).all()


def test_the_next_tile_is_read_on_another_thread(tmp_path):
    model, readers = random_model(tmp_path, inference__tile=32), []

    class Watched(ArrayRaster):
        def read(self, window=None):
            readers.append(threading.current_thread() is threading.main_thread())
            return super().read(window)

    list(Predictor(model.plan, model.network, torch.device("cpu")).predict(Watched(noise(56, 104, 3))).label_blocks())
    assert sorted(readers) == [False] * 6 + [True] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_keeps_to_the_least_budget(tmp_path):
    model, image = random_model(tmp_path), noise(2000, 3000, 3)
    least = least_of(lambda: model.predict(image, device="cuda", memory=1))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    labels = model.predict(image, device="cuda", memory=least).labels
    assert torch.cuda.max_memory_reserved() < InferenceSettings(memory=least).memory - 600 * MB
    assert (labels == model.predict(image, device="cpu").labels).mean() > 0.97


def test_a_ceiling_that_no_image_fits_ends_a_job_at_its_first_file(tmp_path, capsys):
    for name in "abc":
        Image.fromarray(noise(20, 20, 3)).save(tmp_path / f"{name}.png")
    with pytest.raises(anysize.InputError, match=r"a\.png: the memory limit of 100 ?MB is not enough"):
        random_model(tmp_path).predict_files(tmp_path, tmp_path / "out", memory="100MB")
    assert "Skipped" not in capsys.readouterr().err
