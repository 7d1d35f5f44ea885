"""The inputs that an earlier release misread give the results that the script which draws them states."""

import json
import re
import subprocess
import sys

import pytest
import tifffile

import anysize
from labelling import STORED


def test_the_drawn_inputs_are_read_as_stated(shared, tmp_path):
    subprocess.run([sys.executable, shared / "faults" / "make_inputs.py", tmp_path], check=True)

    def check(name):
        return anysize.check(tmp_path / name, pretrained=False)

    def list_values(result):
        return [entry["value"] for entry in result["classes"]]

    channels = check("channel_files")
    assert (channels["splits"], channels["channels"]) == ({"train": 8}, 2)
    assert list_values(check("class_planes")) == [0, 1, 2, 3]
    numbered = check("numbered_labels")
    assert ([entry["name"] for entry in numbered["classes"]], numbered["objects"]) == (["cat"], 24)
    figure = check("figure_among_pairs")
    assert (list_values(figure), figure["splits"]) == ([0, 255], {"train": 8})
    assert "overview" in json.dumps(figure["findings"])
    with pytest.raises(anysize.InputError) as refusal:
        check("wrong_kpt_shape")
    assert "kpt_shape" in str(refusal.value) and re.search(r"\b4\b", refusal.value.cause + refusal.value.remedy)

    dataset = check("shifted_mask").dataset
    for record in dataset.splits["train"]:
        image, labels = dataset.open(record)
        pixels, classes = image.read().mean(axis=2), labels.semantic.read()[:, :, 0]
        assert pixels[classes == 1].min() > 120 > pixels[classes == 0].max()

    assert check("time_lapse/data")["splits"] == {"train": 8}
    anysize.load(STORED / "semantic").predict_files(tmp_path / "time_lapse" / "new", out=tmp_path / "out", device="cpu")
    for frames in (3, 6):
        assert tifffile.imread(tmp_path / "out" / f"movie{frames}.tif").shape == (frames, 64, 64)
