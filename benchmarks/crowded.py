"""Counting nuclei after training with no option but the budget, beside StarDist with the same cores and minutes.

    python benchmarks/crowded.py NUCLEI [--minutes 10] [--stardist PYTHON] [--only anysize|peer] [--out DIR]

NUCLEI has `images` and `masks` (id masks). In sorted order, every fifth image is a test image, which neither program
sees before it is scored. PYTHON is the interpreter of an environment that has StarDist and TensorFlow.
"""

import argparse
import shutil
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from measuring import command

IOUS = np.arange(0.5, 0.96, 0.05)


def list_names(source: Path) -> tuple[list[str], list[str]]:
    """Return the file names of the training images and of the test images."""
    names = sorted(path.name for path in (source / "images").iterdir())
    return [name for index, name in enumerate(names) if index % 5], names[::5]


def copy_pairs(source: Path, names: Iterable[str], folder: Path) -> Path:
    for name in names:
        for kind in ("images", "masks"):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / kind / name, folder / kind / name)
    return folder


def count_matches(truth: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return the matches at each of `IOUS`, and the numbers of true and of found objects, for arrays of ids."""
    rows, columns = (np.unique(np.append(0, ids), return_inverse=True)[1][1:] for ids in (truth, found))
    shared = np.zeros((rows.max() + 1, columns.max() + 1))
    np.add.at(shared, (rows, columns), 1)
    ious = (shared / np.maximum(shared.sum(1, keepdims=True) + shared.sum(0) - shared, 1))[1:, 1:]
    # Objects do not overlap, so above an IoU of a half each has at most one partner.
    return np.array([(ious > iou).sum() for iou in IOUS]), *ious.shape


def describe_scores(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> str:
    """Score (true ids, found ids) of each image."""
    matches, true, found = map(np.array, zip(*(count_matches(*pair) for pair in pairs), strict=True))
    unions = (true + found)[:, None] - matches
    scores = np.where(unions > 0, matches / np.maximum(unions, 1), 1)
    return (
        f"TP/(TP+FP+FN) {scores[:, 0].mean():.3f} at IoU 0.5 (pooled {matches[:, 0].sum() / unions[:, 0].sum():.3f}), "
        f"{scores.mean():.3f} over 0.5:0.95; {found.sum()} found of {true.sum()}; count error in an image "
        f"{np.mean(abs(found - true) / np.maximum(true, 1)):.1%} (pooled {abs(found - true).sum() / true.sum():.1%})"
    )


def predict_with_anysize(model: Path, images: list[Path]) -> tuple[list[np.ndarray], float]:
    """Return the ids of each image, and the seconds from the first decoded image to the last ids."""
    import anysize

    loaded, arrays = anysize.load(model), [np.asarray(Image.open(path)) for path in images]
    loaded.predict(arrays[0])
    started = time.perf_counter()
    return [result.ids for result in loaded.predict(arrays)], time.perf_counter() - started


def run_stardist(python: Path, fit: Path, test: Path, minutes: float, out: Path) -> tuple[list[np.ndarray], float]:
    script = Path(__file__).with_name("crowded_stardist.py")
    subprocess.run([python, script, fit, test / "images", str(minutes), out], check=True)
    saved = np.load(out)
    return [saved[path.name] for path in sorted((test / "images").iterdir())], float(saved["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--stardist", type=Path)
    parser.add_argument("--only", choices=("anysize", "peer"))
    parser.add_argument("--out", type=Path, default=Path("runs/crowded"))
    options = parser.parse_args()
    fit, test = (
        copy_pairs(options.data, names, options.out / part)
        for names, part in zip(list_names(options.data), ("fit", "test"), strict=True)
    )
    images = sorted((test / "images").iterdir())
    truths = [np.asarray(Image.open(test / "masks" / path.name)) for path in images]

    def report(name: str, found: list[np.ndarray], seconds: float) -> None:
        speed = seconds / sum(truth.size for truth in truths) * 1e6
        print(f"{name}: {describe_scores(zip(truths, found, strict=True))}; {speed:.2f} s a megapixel", flush=True)

    if options.only != "anysize" and options.stardist:
        report("StarDist", *run_stardist(options.stardist, fit, test, options.minutes, options.out / "stardist.npz"))
    if options.only != "peer":
        trained = command("train", fit, "--minutes", options.minutes, "--out", options.out / "run")
        report(f"anysize ({trained.seconds:.0f} s)", *predict_with_anysize(options.out / "run", images))


if __name__ == "__main__":
    main()
