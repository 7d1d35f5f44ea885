"""Runs the `anysize` commands and the Python examples of every page, in order, on drawn stand-ins for their files.

A training is planned exactly as it is written, and then run for a step with a tiny network and no download.
"""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import anysize
from anysize.api import training
from anysize.api.demo import demo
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
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if BLOCKS.search(page.read_text("utf-8"))
]
PICTURES = "scan.tif one.jpg photo.jpg frame.png scans/a.tif more/b.tif photos/c.jpg frames/d.png"


def write_mouse(folder):
    write_dots(folder, [(70 + 3 * step, 101 - step) for step in range(5)])
    labels = json.loads((folder / "labels.json").read_text())
    labels["categories"][0]["keypoints"] = ["left_ear", "right_ear", "snout"]
    for entry in labels["annotations"]:
        entry["keypoints"] += [12, 15, 2]
    (folder / "labels.json").write_text(json.dumps(labels))


def quick_train(
    source, labels=None, *, data=None, task=None, model=None, set=None, out=None, start_from=None, **options
):
    planned = anysize.check(source, labels, data=data, task=task, model=model, set=set).plan
    head, tiny = ("maskrcnn", TINY_MASKRCNN) if planned.task == "instance" else ("unet", TINY)
    small = {"model": f"{head}-plain", "set": tiny} if start_from is None else {"set": {"augment.crop": 32}}
    kept = {"out": out, "start_from": start_from, "adversarial": options.get("adversarial", False)}
    return training.train(data or source, labels, pretrained=False, steps=1, **small, **kept)


def lay_out(text, page, folder, monkeypatch):
    """Make the files that the page's examples take for granted."""
    writers = {"keypoints": write_mouse} | dict.fromkeys(("instances", "maskrcnn", "tracking"), write_boxes)
    writer = writers.get(page.stem, write_discs)
    for name in ("data", "my-data", "new-data", "my-coco-data"):
        writer(folder / name)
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
        quick_train("data")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(anysize, "train", quick_train)
    monkeypatch.setattr(anysize, "demo", lambda out, minutes: demo(out, minutes=0.02, size=(200, 300)))
    # Other tests have long filled this process beyond an example's --memory.
    monkeypatch.setattr("anysize.inference.memory.resident_bytes", lambda: 500 << 20)
    blocks = BLOCKS.findall(page.read_text("utf-8"))
    lay_out("".join(code for _, code in blocks), page, tmp_path, monkeypatch)
    torch.manual_seed(0)
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            (tmp_path / "plan.yaml").write_text(code)
            assert anysize.check("plan.yaml", data="data").plan.task == "semantic"
        for line in code.splitlines() * (language == "sh"):
            if line.startswith("anysize "):
                monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
                with pytest.raises(SystemExit) as ended:
                    main()
                assert ended.value.code == 0, line
