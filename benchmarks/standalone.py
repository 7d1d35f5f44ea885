"""Compare exported scripts with `predict`, in an environment that has only NumPy and ONNX Runtime.

    python benchmarks/standalone.py FOLDER MODEL IMAGE [MODEL IMAGE]...

The environment and the exported files go in FOLDER, where later runs reuse them. Each model predicts its image,
two odd parts of it, a blank image, and a mirrored mosaic of at least three by two tiles.
"""

import argparse
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy.optimize import linear_sum_assignment

import anysize
from anysize.interop.onnx.script import count_differences
from anysize.io.open import as_raster

PREDICT = """
import importlib.util, runpy, sys
import numpy as np
assert not any(map(importlib.util.find_spec, ["torch", "anysize", "cv2", "scipy"]))
model = runpy.run_path("model.py")["Model"]()
for name, image in np.load("images.npz").items():
    np.savez(name, **model.predict(image)._asdict())
"""


def make_environment(folder: Path) -> Path:
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "numpy", "onnxruntime"], check=True)
    return python


def make_images(model: anysize.Model, path: Path) -> dict[str, np.ndarray]:
    image = as_raster(path).read()
    height, width = image.shape[:2]
    wanted = np.multiply(model.plan.inference.tile, (1.1, 1.9)) / model.plan.data.scale
    padding = [(0, max(int(side) - length, 0) | 1) for side, length in zip(wanted, (height, width), strict=True)]
    return {
        "whole": image,
        "odd": image[3 : 3 + (height * 2 // 3 | 1), 5 : 5 + (width * 3 // 4 | 1)],
        "strip": image[height // 2 :][:37],
        "blank": np.full_like(image[:201, :333], np.median(image)),
        "mosaic": np.pad(image, [*padding, (0, 0)], "symmetric"),
    }


def count_renumbered(ids: np.ndarray, expected: np.ndarray) -> int:
    """Count the entries that differ under the best pairing of ids. Objects with equal scores may come in any order."""
    table = np.zeros((int(ids.max(initial=0)) + 1, int(expected.max(initial=0)) + 1))
    np.add.at(table, (ids, expected), 1)
    return int(ids.size - table[linear_sum_assignment(-table)].sum())


def describe_agreement(actual: SimpleNamespace, expected: object) -> str:
    unit, differing, total = count_differences(actual, expected)
    text = f"{differing:,} of {total:,} {unit} differ"
    if unit == "objects":
        text += f"; {count_renumbered(actual.ids, expected.ids):,} of {actual.ids.size:,} pixels"
    if unit == "points" and total and not differing:
        distances = np.linalg.norm(actual.points[:, None] - expected.points, axis=2)
        distances[actual.names[:, None] != np.array(expected.names)] = np.inf
        regrouped = count_renumbered(actual.object_ids[distances.argmin(axis=0)], expected.object_ids)
        text += f"; at most {distances.min(axis=0).max():.1e} pixels apart; {regrouped} in another object"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pairs", type=Path, nargs="+")
    arguments = parser.parse_args()
    python = make_environment(arguments.folder.resolve() / "environment")
    for source, image_path in zip(arguments.pairs[::2], arguments.pairs[1::2], strict=True):
        model, folder = anysize.load(source), arguments.folder / "-".join(source.resolve().parts[-2:])
        if not (folder / "model.onnx").exists():
            anysize.export(model, folder / "model.onnx")
        images = make_images(model, image_path)
        np.savez(folder / "images.npz", **images)
        subprocess.run([python, "-I", "-c", PREDICT], cwd=folder, check=True)
        lines = len((folder / "model.py").read_text("utf-8").splitlines())
        print(f"{source}: {model.plan.task}, {model.plan.model.name}, a script of {lines} lines")
        for name, image in images.items():
            expected = model.predict(image, device="cpu", precision="fp32")
            actual = SimpleNamespace(**np.load(folder / f"{name}.npz"))
            print(f"  {name}, {image.shape[0]}x{image.shape[1]}: {describe_agreement(actual, expected)}", flush=True)


if __name__ == "__main__":
    main()
