"""Mask2Former Swin-T with 150 classes beside its peers: the same random weights, image and windows.

    python benchmarks/mask2former_speed.py [WORK...] [--mmseg PYTHON] [--keep FOLDER]
    python benchmarks/mask2former_speed.py --device cuda [--precision bf16]

    tile     predict 512x512 whole            whole  predict 1824x2736 whole
    windows  predict 1024x1536, 512 / 426     train  an AdamW step on 2 x 512x512, with 8 masks each

PYTHON is the interpreter of an environment with mmsegmentation. Without it, transformers is the peer throughout. Each
contestant is a process of its own. Linux or macOS. Make that environment as follows, and then raise `MMCV_MAX` in its
mmseg/__init__.py and `mmcv_maximum_version` in its mmdet/__init__.py to 2.3.0.

    micromamba create -y -p DIR -c conda-forge 'mmcv=2.2.0=cpu_py311*_10' 'pytorch=2.10.*=cpu*' torchvision pip
    DIR/bin/python -m pip install mmsegmentation==1.2.2 mmdet==3.3.0 opencv-python-headless ftfy regex
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from mask2former_contestants import WORKS

CONTESTANTS = Path(__file__).with_name("mask2former_contestants.py")


def peers(work: str, with_mmseg: bool) -> list[str]:
    if not with_mmseg or work == "train":
        return ["transformers"]
    return ["mmseg", "transformers"] if work == "tile" else ["mmseg"]


def race(work: str, folder: Path, options: argparse.Namespace) -> None:
    for name in ("anysize", *peers(work, options.mmseg is not None)):
        python = options.mmseg if name == "mmseg" else sys.executable
        arguments = name, folder, work, options.device, options.precision, options.shrink
        subprocess.run([python, CONTESTANTS, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
        figures = json.loads((folder / "figures.json").read_text("utf-8"))
        labels = None if work == "train" else np.load(folder / "labels.npy")
        line = f"{work:9}{name:14}{figures['torch']:8}{figures['seconds']:9.3f}{figures['peak_gb']:9.2f}"
        if name == "anysize":
            ours, our_labels = figures, labels
            if labels is not None:
                counts = np.bincount(labels.ravel())
                line += f"    {np.count_nonzero(counts)} classes, the largest on {counts.max() / labels.size:.0%}"
        else:
            line += f"{figures['seconds'] / ours['seconds']:9.2f}{figures['peak_gb'] / ours['peak_gb']:10.2f}"
            line += "" if labels is None else f"{100 * (labels == our_labels).mean():9.3f}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", help=f"any of {', '.join(WORKS)}; by default all")
    parser.add_argument("--mmseg", metavar="PYTHON")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--precision", default="fp32", choices=["fp32", "bf16", "fp16", "int16"], help="mmsegmentation keeps fp32"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the weights here between runs")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this, for a quick check")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"not known: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        if not (folder / "mmseg.pth").exists():
            subprocess.run([sys.executable, CONTESTANTS.with_name("mask2former_weights.py"), folder], check=True)
        print(f"{'work':9}{'':14}{'torch':8}{'seconds':>9}{'peak GB':>9}{'x time':>9}{'x memory':>10}{'equal %':>9}")
        for work in options.works or WORKS:
            race(work, folder, options)


if __name__ == "__main__":
    main()
