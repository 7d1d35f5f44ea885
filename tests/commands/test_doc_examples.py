"""Runs the `anysize` commands and the Python examples of every page, in order, on drawn stand-ins for their files.

A tutorial's network is made tiny and trained until it gives the right answer. On the other pages, a training is planned
exactly as it is written, and a tiny model stands in for its result. Nothing is downloaded.
"""

import functools
import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pandas as pd
import pyogrio
import pytest
import torch
import transformers
from PIL import Image

import anysize
import tutorial_data
from anysize.api import training
from anysize.cli import main
from anysize.io.checkpoint import read_checkpoint
from dots import write_dots
from drawn import TINY, discs, write_discs
from maskrcnn_kit import CONFIG, write_boxes
from maskrcnn_kit import TINY as TINY_MASKRCNN
from transformers_kit import SWIN, random_peer
from videos import write_video

ROOT = Path(__file__).parents[2]
BLOCKS = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if page.parent.name != "tutorials" and BLOCKS.search(page.read_text("utf-8"))
]
PICTURES = "scan.tif one.jpg photo.jpg frame.png scans/a.tif more/b.tif photos/c.jpg frames/d.png"


def write_mouse(folder):
    write_dots(folder, [(70 + 3 * step, 101 - step) for step in range(5)])
    labels = json.loads((folder / "labels.json").read_text())
    labels["categories"][0]["keypoints"] = ["left_ear", "right_ear", "snout"]
    for entry in labels["annotations"]:
        entry["keypoints"] += [12, 15, 2]
    (folder / "labels.json").write_text(json.dumps(labels))
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Give a run of one step for a task. The pages share it."""

    @functools.cache
    def train(task):
        folder = tmp_path_factory.mktemp("trained")
        head, tiny = ("maskrcnn", TINY_MASKRCNN) if task == "instance" else ("unet", TINY)
        data = WRITERS[task](folder / "data")
        return training.train(data, model=f"{head}-plain", set=tiny, steps=1, out=folder / "run").folder

    return train


def plan_and_copy(trained, source, labels=None, *, out=None, start_from=None, **options):
    """Stand in for `train`: make the plan, and put a tiny run of its task where the model would be."""
    if start_from is not None:
        return training.train(source, out=out, start_from=start_from, steps=1, set={"augment.crop": 32})
    plan = anysize.check(source, labels, **{key: options.get(key) for key in ("data", "task", "model", "set")}).plan
    out = out or Path("runs", "arrays" if labels else Path(source).stem)
    return anysize.load(shutil.copytree(trained(plan.task), out, dirs_exist_ok=True))


WRITERS = {"semantic": write_discs, "instance": write_boxes, "keypoints": write_mouse}


@pytest.fixture(autouse=True)
def _in_empty_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))


def lay_out(text, page, folder, trained, monkeypatch):
    """Make the files that the page's examples take for granted."""
    task = {"keypoints": "keypoints", "stacks-and-video": "instance"}.get(page.stem, "semantic")
    for name in ("data", "my-data", "new-data"):
        WRITERS[task](folder / name)
    write_boxes(folder / "my-coco-data")
    for name in PICTURES.split():
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(discs((70, 90), 0)[0]).save(folder / name)
    write_video(folder / "clip.mp4", [discs((70, 90), seed)[0] for seed in range(3)])
    (folder / "config.yaml").write_text(CONFIG)
    if "CHECKPOINT.pth" in text:
        shutil.copyfile(ROOT / "tests/interop/mmseg_cases/old_mae/checkpoint.pth", folder / "CHECKPOINT.pth")
        (folder / "CONFIG.py").write_text(read_checkpoint(folder / "CHECKPOINT.pth")["meta"]["config"])
    if "hf:facebook" in text:
        saved = folder / "my-run/checkpoint-5000"
        random_peer(SWIN).save_pretrained(saved)
        transformers.Mask2FormerImageProcessor(size={"height": 96, "width": 96}).save_pretrained(saved)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: str(saved / name))
    if "runs/data" in text and "anysize train data/" not in text:
        shutil.copytree(trained(task), folder / "runs/data")


def run_examples(page, monkeypatch, budget=None):
    """Run a page's blocks, and return the names that its Python defines. `budget` replaces `--minutes N`."""
    torch.manual_seed(0)
    names = {}
    for language, code in BLOCKS.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            Path("plan.yaml").write_text(code)
            assert anysize.check("plan.yaml", data="data").plan.task == "semantic"
        else:
            for line in re.findall(r"^anysize .*", code, re.MULTILINE):
                command = re.sub(r"--minutes \d+", budget, line) if budget else line
                monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
                with pytest.raises(SystemExit) as ended:
                    main()
                assert ended.value.code == 0, line
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, trained, monkeypatch):
    monkeypatch.setattr(anysize, "train", functools.partial(plan_and_copy, trained))
    for name in (
        "doctor",
        "export",
    ):  # These are slow and have tests of their own, so only their arguments are checked.
        monkeypatch.setattr(anysize, name, create_autospec(getattr(anysize, name)))
    # Other tests have long filled this process beyond an example's --memory.
    monkeypatch.setattr("anysize.inference.memory.resident_bytes", lambda: 500 << 20)
    lay_out("".join(code for _, code in BLOCKS.findall(page.read_text("utf-8"))), page, tmp_path, trained, monkeypatch)
    run_examples(page, monkeypatch)


def follow_tutorial(name, monkeypatch, steps, head="unet", widths="[8,16]", width=8, crop=32):
    settings = [f"model.backbone.widths={widths}", f"model.head.width={width}", f"augment.crop={crop}", "train.batch=8"]
    settings += ["train.lr=0.015", f"train.validate_every={steps}", "train.precision=fp32"]
    budget = f"--steps {steps} --model {head}-plain --set " + " --set ".join(settings)
    return run_examples(ROOT / f"docs/tutorials/{name}.md", monkeypatch, budget)


def test_the_first_tutorial_measures_the_vessels(tmp_path, monkeypatch):
    shares = tutorial_data.write_fundus(tmp_path / "fundus")
    summary = follow_tutorial("first-model", monkeypatch, steps=40)["summary"]
    assert list(summary.area_share_vessel) == pytest.approx([shares["val0.png"], shares["val1.png"]], rel=0.1)


def test_the_cell_tutorial_counts_and_measures(tmp_path, monkeypatch):
    counts = tutorial_data.write_nuclei(tmp_path / "nuclei")
    names = follow_tutorial("cells", monkeypatch, steps=80)
    assert names["counts"].to_dict() == pytest.approx(counts, abs=1)
    pixels = sum(np.count_nonzero(Image.open(path)) for path in tmp_path.glob("nuclei/masks/*"))
    assert names["nuclei"].calibrated_area.sum() == pytest.approx(pixels * 0.65**2, rel=0.1)
    assert names["whole"].mean_1.median() == pytest.approx(170, abs=10)


@pytest.mark.slow
def test_the_animal_tutorial_gives_the_distance_in_each_frame(tmp_path, monkeypatch):
    thoraxes = tutorial_data.write_flies(tmp_path / "flies")[:, :, list(tutorial_data.FLY).index("thorax")]
    names = follow_tutorial("animals", monkeypatch, steps=250, head="fpn", widths="[8,16,32]", width=24, crop=40)
    truth = np.linalg.norm(thoraxes[:, 0] - thoraxes[:, 1], axis=-1)
    errors = (names["distance"] - pd.Series(truth)).abs()
    assert errors.count() > 0.9 * len(truth) and errors.median() < 1.5


def test_the_building_tutorial_gives_square_metres(tmp_path, monkeypatch):
    area = tutorial_data.write_buildings(tmp_path / "buildings")
    buildings = follow_tutorial("buildings", monkeypatch, steps=80)["buildings"]
    assert buildings.calibrated_area.sum() == pytest.approx(area, rel=0.25)
    (areas,) = pyogrio.raw.read(tmp_path / "map/tile.gpkg", columns=["area_m2"])[-1]
    assert areas.sum() == pytest.approx(buildings.calibrated_area.sum(), rel=0.01)


def test_the_inspection_tutorial_rejects_the_cracked_parts(tmp_path, monkeypatch, capsys):
    cracked = tutorial_data.write_tiles(tmp_path / "tiles")
    new = tutorial_data.write_tiles(tmp_path / "new-parts", counts=(0, 6), seed=1)
    follow_tutorial("inspection", monkeypatch, steps=100)
    summary = pd.read_csv("checked/summary.csv")
    assert set(summary.image[summary["count"] > 0]) == cracked
    chosen, final = capsys.readouterr().out.split("Split: ")[1:]
    assert "With a cross-validated threshold" in chosen and "threshold was chosen" not in final
    model = anysize.load("models/tiles")
    caught = [model.predict(f"new-parts/images/val/{name}").labels.any() for name in new]
    assert float(re.search(r"Image recall +([\d.]+)", final)[1]) == 100 * np.mean(caught)
    assert re.search(r"Image false-alarm rate +0.00", final)
