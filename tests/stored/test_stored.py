"""What earlier releases stored must open in this one. Never write a format's folder anew: add the next beside it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from safetensors.torch import load_file, save_file

import anysize
from anysize.plan.plan import FORMAT_VERSION

HERE = Path(__file__).parent
every_model = pytest.mark.parametrize(
    ("stored", "file"),
    [(folder, "") for folder in sorted(HERE.glob("format*"))]
    + [(onnx.parents[1], onnx.name) for onnx in sorted(HERE.glob("format*/semantic/model.onnx"))],
    ids=lambda value: Path(value).name or "folder",
)


def test_every_format_version_has_its_models():
    versions = {folder.name.partition("-")[0] for folder in HERE.glob("format*")}
    assert versions == {f"format{n + 1}" for n in range(FORMAT_VERSION)}


@every_model
def test_a_semantic_model_predicts_as_it_did(stored, file):
    expected = np.load(stored / "semantic/expected.npz")
    result = anysize.load(stored / "semantic" / file).predict(stored / "semantic/input.png", scores=True, device="cpu")
    assert np.unique(expected["labels"]).tolist() == [0, 100, 200]
    assert (result.labels == expected["labels"]).mean() > 0.999
    np.testing.assert_allclose(result.scores[:, ::4, ::4], expected["scores"], atol=2e-3)


@every_model
def test_a_keypoint_model_predicts_as_it_did(stored, file, tmp_path):
    anysize.predict(stored / "keypoints" / file, stored / "keypoints/input.png", tmp_path, device="cpu")
    files = tmp_path / "keypoints.csv", stored / "keypoints/expected.csv"
    rows, expected = (list(csv.DictReader(file.read_text().splitlines())) for file in files)
    assert [row["name"] for row in rows] == [row["name"] for row in expected] == ["head", "tail"]
    for key in ("x", "y", "score"):
        assert [float(row[key]) for row in rows] == pytest.approx([float(row[key]) for row in expected], abs=0.03)


@every_model
def test_an_instance_model_predicts_as_it_did(stored, file, tmp_path):
    anysize.predict(stored / "instance" / file, stored / "instance/input.png", tmp_path, device="cpu")
    found = json.loads((tmp_path / "predictions.json").read_text())["annotations"]
    expected = json.loads((stored / "instance/expected.json").read_text())
    assert len(found) == len(expected) >= 3
    for entry in expected:
        overlaps = coco_mask.iou([other["segmentation"] for other in found], [entry["segmentation"]], [0])[:, 0]
        same = found[overlaps.argmax()]
        assert overlaps.max() > 0.99
        assert (same["category_id"], same["score"]) == (entry["category_id"], pytest.approx(entry["score"], abs=5e-3))


@pytest.mark.parametrize("run", sorted(HERE.glob("format*/*/run")), ids=lambda run: "-".join(run.parts[-3:-1]))
def test_an_interrupted_run_goes_on_to_the_weights_that_it_would_have_had(run, tmp_path):
    folder = shutil.copytree(run.parent, tmp_path / "moved")
    before, expected = load_file(folder / "run/last/weights.safetensors"), load_file(folder / "expected.safetensors")
    before = {name: weight.clone() for name, weight in before.items()}
    anysize.train(folder / "run", data=folder / "data", resume=True, device="cpu")
    after = load_file(folder / "run/last/weights.safetensors")
    assert after.keys() == expected.keys()

    def distance(weights):
        return torch.cat([(weights[name] - expected[name]).flatten() for name in expected if "weight" in name]).norm()

    # A lost optimiser state, or other samples, end about as far off as the steps are long.
    assert distance(after) < 0.05 * distance(before)
    if (folder / "held_out.json").exists():
        scored = anysize.evaluate(folder / "run", folder / "data")["per_image"]
        assert sorted(scored) == json.loads((folder / "held_out.json").read_text())


@pytest.mark.parametrize("version", [FORMAT_VERSION + 1, f"'{FORMAT_VERSION + 1}'", FORMAT_VERSION + 0.1, "9.0.1"])
def test_a_newer_format_is_refused_before_its_keys_are(tmp_path, version):
    folder = shutil.copytree(HERE / "format1/semantic", tmp_path / "model")
    text = (folder / "plan.yaml").read_text().replace("format_version: 1", f"format_version: {version}")
    (folder / "plan.yaml").write_text(f"quantum: {{bits: 3}}\n{text}")
    for opening in (anysize.load, lambda folder: anysize.check(folder / "plan.yaml")):
        with pytest.raises(anysize.InputError, match=r"has format version .* Upgrade anysize"):
            opening(folder)


def test_a_newer_checkpoint_is_refused(tmp_path):
    folder = shutil.copytree(HERE / "format1/interrupted/run", tmp_path / "run")
    tensors = load_file(HERE / "format1/interrupted/run/checkpoint.safetensors")
    plan = json.loads(tensors["plan"].numpy().tobytes()) | {"format_version": FORMAT_VERSION + 1, "quantum": 3}
    tensors["plan"] = torch.tensor(list(json.dumps(plan).encode()), dtype=torch.uint8)
    save_file(tensors, folder / "checkpoint.safetensors")
    with pytest.raises(anysize.InputError, match=r"has format version .* Upgrade anysize"):
        anysize.train(folder, resume=True)


def test_an_unknown_key_in_a_model_may_come_from_a_later_release(tmp_path):
    folder = shutil.copytree(HERE / "format1/semantic", tmp_path / "model")
    (folder / "plan.yaml").write_text("quantum: 3\n" + (folder / "plan.yaml").read_text())
    with pytest.raises(anysize.InputError, match=r"'quantum' is not a setting.*upgrade anysize"):
        anysize.load(folder)
