"""Tiny trained models and drawn images, for tests that use only the public interface."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

STORED = Path(__file__).parent / "stored" / "format1"
MEASURED = ("objects.csv", "summary.csv")


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_input(task, path, seed=0):
    """An image in which the stored model of a task finds something. Each seed gives other pixels."""
    pixels = np.roll(np.asarray(Image.open(STORED / task / "input.png")), seed % 3, axis=1)
    noise = np.random.default_rng(seed).integers(0, 3, pixels.shape)
    return save(path, (pixels + noise).clip(0, 255).astype(np.uint8))


def other_model(task, folder):
    """The stored model with other weights."""
    folder.mkdir(parents=True)
    shutil.copy(STORED / task / "plan.yaml", folder)
    weights = load_file(STORED / task / "weights.safetensors")
    changed = {name: value * np.float32(1.1) if name.endswith("weight") else value for name, value in weights.items()}
    save_file(changed, folder / "weights.safetensors")
    return folder


def contents(folder):
    """The bytes of each file that a file browser shows."""
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    return {name: (folder / name).read_bytes() for name in names if "/." not in f"/{name}"}


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def paint(path, value, corner=0):
    """Correct a mask as an image editor would: paint a square, and save the file anew."""
    pixels = np.array(Image.open(path))
    pixels[corner : corner + 6, corner : corner + 6] = value
    return save(path, pixels).read_bytes()
