"""Free memory never changes a result, and what is found counts against --memory."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

import anysize

STORED = Path(__file__).parents[1] / "stored/format1"
MB = 10**6


@pytest.fixture
def model(tmp_path):
    """A model whose automatic tile is large."""
    folder = shutil.copytree(STORED / "semantic", tmp_path / "model")
    plan = yaml.safe_load((folder / "plan.yaml").read_text())
    plan["inference"]["tile"], plan["reasons"]["inference.tile"] = [2048, 2048], "large tiles waste less"
    (folder / "plan.yaml").write_text(yaml.safe_dump(plan))
    return anysize.load(folder)


def test_with_little_free_memory_the_tile_is_kept_and_a_smaller_one_is_offered(model, monkeypatch, capsys):
    memory = psutil.virtual_memory()._replace(available=450 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    image = np.zeros((2048, 2048), np.uint8)
    with pytest.raises(anysize.InputError, match="not enough for tiles of 2048x2048") as refusal:
        model.predict(image, device="cpu")
    tile = re.search(r"--tile (\S+)", str(refusal.value))[1]
    assert model.predict(image, device="cpu", tile=tile).labels.shape == image.shape
    assert "To fit the memory" not in capsys.readouterr().err


MEASURED = """
import re, sys, anysize
model, folder = anysize.load(sys.argv[1]), sys.argv[2]
options = {"tile": 512, "device": "cpu", "set": {"keypoints.one_object": False}}
try:
    model.predict_files(f"{folder}/dots.png", f"{folder}/out", memory="1MB", **options)
except anysize.InputError as error:
    least = re.search(r"Give --memory (\\S+)", str(error))[1]
model.predict_files(f"{folder}/dots.png", f"{folder}/out", memory=least, **options)
print(least, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_many_points_are_written_within_the_least_budget(tmp_path):
    rows, columns = np.indices((12, 12)) - 5.5
    dot = (128 + 120 * np.exp(-(rows**2 + columns**2) / 18)).astype(np.uint8)
    Image.fromarray(np.tile(dot, (250, 250))).save(tmp_path / "dots.png")
    command = [sys.executable, "-c", MEASURED, STORED / "keypoints", tmp_path]
    least, peak_kib = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout.split()
    assert (tmp_path / "out/keypoints.csv").read_text().count(",head,") == 250 * 250
    assert int(peak_kib) * 1024 < float(least[:-2]) * {"MB": MB, "GB": 1000 * MB}[least[-2:]]
