"""Accuracy of named semantic models in short runs. ten_minutes.py measures the default ones.

    python benchmarks/semantic.py DATA [NAME...] [--out DIR]

DATA holds camvid (see docs/explanation/benchmarks.md); `discs` is
drawn here. Each run, with its report, is kept under --out.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from measuring import command, evaluation


def settings(*assignments: str) -> tuple[str, ...]:
    return tuple(word for assignment in assignments for word in ("--set", assignment))


CAMVID = settings("data.ignore=11")
HALF_SIZE = (*CAMVID, "--steps", "300", *settings("data.scale=0.5", "augment.crop=192", "train.validate_every=100"))
NARROW_HEAD = settings(
    "train.lr=2e-3",
    "train.backbone_lr=0.1",
    "model.head={queries: 24, width: 64, groups: 16, encoder_layers: 2, encoder_heads: 4, encoder_ffn: 256, "
    "decoder_layers: 3, decoder_heads: 4, decoder_ffn: 256}",
)
# name: (folder, options of train)
CASES: dict[str, tuple[str, tuple[str, ...]]] = {
    "discs": ("discs", ("--model", "unet-resnet18", "--no-pretrained", "--minutes", "2")),
    "camvid-upernet": ("camvid", (*HALF_SIZE, "--model", "upernet-resnet18")),
    "camvid-mask2former": ("camvid", (*HALF_SIZE, "--model", "mask2former-resnet18", *NARROW_HEAD)),
}


def draw_discs(folder: Path) -> None:
    """Grey BMPs of bright and dim discs, with masks of 0, 100 and 200."""
    rng = np.random.default_rng(0)
    for split, count in (("training", 40), ("validation", 10)):
        for index in range(count):
            size = rng.integers(200, 400, 2)
            rows, columns = np.indices(size)
            labels = np.zeros(size, np.uint8)
            for _ in range(6):
                row, column = rng.uniform(0, size)
                labels[np.hypot(rows - row, columns - column) < rng.uniform(10, 40)] = rng.integers(1, 3)
            image = (np.array([50, 120, 200])[labels] + rng.normal(0, 20, size)).clip(0, 255).astype(np.uint8)
            for kind, pixels in (("images", image), ("annotations", labels * 100)):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / kind / split / f"{index}.bmp")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_intermixed_args()
    for name in options.names or CASES:
        folder, arguments = CASES[name]
        data, run = options.data / folder, options.out / name
        if name == "discs":
            draw_discs(data := options.out / "discs-data")
        trained = command("train", data, "--out", run, *arguments)
        scores = evaluation(run, data)
        dice = ", ".join(f"{label} {entry['dice'] or 0:.1f}" for label, entry in scores["per_class"].items())
        print(f"{name}: {trained.seconds:.0f} s, {trained.peak_gb:.2f} GB, mIoU {scores['miou']:.1f}; Dice: {dice}")


if __name__ == "__main__":
    main()
