"""Makes the manual's pictures from real predictions.

    python docs/scripts/pictures.py DATA CELLPROFILER_WHEEL SCRATCH [NAME...]

DATA holds `fundus` and `nuclei` (see docs/explanation/benchmarks.md), which are trained on and never shown. The wheel
is what `pip download --no-deps cellprofiler==4.2.8.1` gives. A model that SCRATCH holds already is used again.
"""

import argparse
import io
import sys
import zipfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import skimage.data
from PIL import Image, ImageDraw, ImageFont

import anysize

DOCS = Path(__file__).resolve().parents[1]
sys.path.append(str(DOCS.parent / "tests"))

import tutorial_data  # noqa: E402
from videos import read_video  # noqa: E402

SIDE = 300
NUCLEI = "cellprofiler/data/examples/ExampleFly/images/01_POS076_D.TIF"
SMALL = {"model.backbone.widths": [12, 24, 48], "model.head.width": 32, "augment.crop": 56, "train.batch": 8}
SMALL |= {"train.lr": 0.01, "train.validate_every": 500}
"""Drawn data needs only a small network."""


def train(data: Any, run: Path, steps: int, **options: Any) -> anysize.Model:
    is_trained = (run / "report.html").exists()
    return anysize.load(run) if is_trained else anysize.train(data, out=run, steps=steps, **options)


def save_row(name: str, panels: dict[str, np.ndarray]) -> None:
    """Write square panels side by side, each above its caption."""
    row = Image.new("RGB", ((SIDE + 6) * len(panels) - 6, SIDE + 26), "white")
    for number, (caption, pixels) in enumerate(panels.items()):
        left = number * (SIDE + 6)
        row.paste(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.LANCZOS), (left, 0))
        ImageDraw.Draw(row).text((left + SIDE / 2, SIDE + 13), caption, "black", ImageFont.load_default(15), "mm")
    row.save(DOCS / "pictures" / f"{name}.jpg", quality=82, optimize=True)


def draw_vessels(options: argparse.Namespace) -> np.ndarray:
    model = train(options.data / "fundus", options.scratch / "vessels", 500, set={"train.validate_every": 500})
    pixels = skimage.data.retina()
    overlay = model.predict(pixels, scale=1.0).overlay()
    piece = np.s_[350:950, 100:700]
    save_row("first-model", {"A new image": pixels, "Its overlay": overlay, "A piece, enlarged": overlay[piece]})
    return overlay[piece]


def draw_cells(options: argparse.Namespace) -> np.ndarray:
    model = train(options.data / "nuclei", options.scratch / "nuclei", 500, set={"train.validate_every": 500})
    with zipfile.ZipFile(options.wheel) as wheel:
        pixels = np.asarray(Image.open(io.BytesIO(wheel.read(NUCLEI))))[100:400, 550:850]
    result = model.predict(pixels)
    save_row("cells", {"A new image": pixels, f"Its overlay: {len(result.table())} nuclei": result.overlay()})
    return result.overlay()


def draw_galaxies(options: argparse.Namespace) -> np.ndarray:
    """The model learns from drawn smudges, of which only the bright ones are labelled."""
    rng, images, points = np.random.default_rng(0), [], []
    y, x = np.indices((160, 160))
    for _ in range(40):
        sky, centres = rng.normal(14, 4, (160, 160, 3)), rng.uniform(0, 159, (60, 2))
        for number, (left, top) in enumerate(centres):
            radius, peak = (rng.uniform(2, 4), rng.uniform(130, 300)) if number < 6 else (1.1, rng.uniform(15, 110))
            turned = (x - left + 1j * (y - top)) * np.exp(1j * rng.uniform(0, 7))
            distance = np.hypot(turned.real / rng.uniform(1, 2.2), turned.imag) / radius
            sky += peak * np.exp(-(distance ** rng.uniform(1.2, 2)) / 2)[:, :, None] * rng.uniform(0.65, 1, 3)
        images.append(sky.clip(0, 255).astype(np.uint8))
        points.append(centres[:6, None])
    model = train(images, options.scratch / "galaxies", 150, labels=points, task="keypoints")
    pixels = skimage.data.hubble_deep_field()[420:720, 380:680].copy()
    for point in model.predict(pixels).points:  # The overlay's own dots would vanish among the stars.
        cv2.circle(pixels, point.round().astype(int).tolist(), 8, (80, 255, 120), 1, cv2.LINE_AA)
    return pixels


def draw_animals(options: argparse.Namespace) -> None:
    data, out = options.scratch / "flies", options.scratch / "tracks"
    if not data.exists():
        tutorial_data.write_flies(data, side=150, length=36, frames=120, labelled_every=3)
    model = train(data, options.scratch / "animals", 500, model="fpn-plain", set=SMALL)
    anysize.predict(model, next(data.glob("*.mp4")), out, track=True, animals=2, overlay=True)
    frames = read_video(next(out.glob("*.overlay.mp4")))[0]
    paths, points = np.full((4 * SIDE, 4 * SIDE, 3), 245, np.uint8), pd.read_csv(out / "keypoints.csv")
    for _, track in points[points.name == "thorax"].groupby("track"):
        line = track[["x", "y"]].to_numpy() * len(paths) / len(frames[0])
        cv2.polylines(paths, [line.round().astype(np.int32)], False, (40, 40, 40), 6)
    save_row("animals", {"Frame 10": frames[10], "Frame 70": frames[70], "Each thorax in keypoints.csv": paths})


def draw_buildings(options: argparse.Namespace) -> None:
    data, new = options.scratch / "buildings", options.scratch / "new-buildings"
    if not data.exists():
        tutorial_data.write_buildings(data, side=1536)
        tutorial_data.write_buildings(new, side=400, seed=56)
    model = train(data, options.scratch / "roofs", 900, task="semantic", model="fpn-plain", set=SMALL)
    result = model.predict(new / "images/tile.tif", min_area="10m2")
    total = f"{len(result.table())} buildings, {result.table().calibrated_area.sum():,.0f} square metres"
    save_row("buildings", {"A new image": np.asarray(Image.open(new / "images/tile.tif")), total: result.overlay()})


def draw_inspection(options: argparse.Namespace) -> None:
    data, new = options.scratch / "tiles", options.scratch / "new-parts"
    if not data.exists():
        tutorial_data.write_tiles(data, side=100)
        tutorial_data.write_tiles(new, side=100, counts=(0, 4), seed=1)
    settings = {"data.unlabelled": "background", "model.head.width": 8, "augment.crop": 32}
    model = train(data, options.scratch / "cracks", 200, model="unet-plain", set=SMALL | settings)
    results = {number: model.predict(new / f"images/val/val{number:02}.png") for number in (0, 1, 3)}
    panels = {f"Part {number}: count {len(result.table())}": result.overlay() for number, result in results.items()}
    save_row("inspection", panels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "wheel", "scratch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*", default=["tasks", "animals", "buildings", "inspection"])
    options = parser.parse_args()
    if "tasks" in options.names:
        panels = {"Semantic masks": draw_vessels, "Instance masks": draw_cells, "Keypoints": draw_galaxies}
        save_row("tasks", {caption: draw(options) for caption, draw in panels.items()})
    for name, draw in {"animals": draw_animals, "buildings": draw_buildings, "inspection": draw_inspection}.items():
        if name in options.names:
            draw(options)


if __name__ == "__main__":
    main()
