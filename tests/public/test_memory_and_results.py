"""Free memory never changes a result, and what is found counts against --memory."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

STORED = Path(__file__).parents[1] / "stored/format1"
MB = 10**6


WITH_LITTLE_FREE = """
import psutil, sys
memory = psutil.virtual_memory()._replace(available=450_000_000)
psutil.virtual_memory = lambda: memory
from anysize.cli import main
main()
"""


@pytest.mark.slow
def test_with_little_free_memory_the_tile_is_kept_and_a_smaller_one_is_offered(tmp_path):
    model = shutil.copytree(STORED / "semantic", tmp_path / "model")
    plan = yaml.safe_load((model / "plan.yaml").read_text())
    plan["inference"]["tile"], plan["reasons"]["inference.tile"] = [2048, 2048], "large tiles waste less"
    (model / "plan.yaml").write_text(yaml.safe_dump(plan))
    Image.new("L", (2048, 2048)).save(tmp_path / "a.png")

    def predict(*options):
        arguments = ["predict", model, tmp_path / "a.png", "--out", tmp_path / "out", "--device", "cpu", *options]
        return subprocess.run([sys.executable, "-c", WITH_LITTLE_FREE, *arguments], capture_output=True, text=True)

    refused = predict()
    assert refused.returncode == 2 and "not enough for tiles of 2048x2048" in refused.stderr
    done = predict("--tile", re.search(r"--tile (\S+)", refused.stderr)[1])
    assert done.returncode == 0 and "To fit the memory" not in done.stderr
    assert Image.open(tmp_path / "out/a.png").size == (2048, 2048)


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


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_many_points_are_written_within_the_least_budget(tmp_path):
    rows, columns = np.indices((12, 12)) - 5.5
    dot = (128 + 120 * np.exp(-(rows**2 + columns**2) / 18)).astype(np.uint8)
    Image.fromarray(np.tile(dot, (250, 250))).save(tmp_path / "dots.png")
    command = [sys.executable, "-c", MEASURED, STORED / "keypoints", tmp_path]
    least, peak_kib = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout.split()
    assert (tmp_path / "out/keypoints.csv").read_text().count(",head,") == 250 * 250
    assert int(peak_kib) * 1024 < float(least[:-2]) * {"MB": MB, "GB": 1000 * MB}[least[-2:]]
