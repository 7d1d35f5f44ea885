"""U-Net ResNet-18 with 19 classes on 3648x5472: anysize beside MONAI's sliding window over the same network.

    [DEVICE=cuda] python benchmarks/unet_monai.py [FOLDER [STEP]...]

Each step is a process of its own: prepare, anysize, monai, whole (one plain pass; it needs 12 GB) and compare.
The further step bf16 is anysize in that precision.
Seconds run from pixels in memory to labels in memory, and the peak is the whole process's. Linux or macOS.
On a GPU, the second pass is timed, MONAI takes eight windows at a time, and the GPU's peak is printed too.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from measuring import python

SIZE, CLASSES = (3648, 5472), 19
DEVICE = os.environ.get("DEVICE", "cpu")


def predict(step: str, folder: Path) -> None:
    import torch

    import anysize
    from anysize.ops.tuning import plain

    model, pixels = anysize.load(folder / "model"), np.load(folder / "image.npy")

    def logits(images: torch.Tensor) -> Any:
        return model.network.head(model.network.features(images), images)

    def label() -> np.ndarray:
        if step in ("anysize", "bf16"):
            return model.predict(pixels, device=DEVICE, precision="bf16" if step == "bf16" else "fp32").labels
        model.network.to(DEVICE)
        images = torch.from_numpy(pixels).to(DEVICE).permute(2, 0, 1)[None].float().sub_(128).div_(56)
        with torch.no_grad(), plain():
            if step == "whole":
                scores = logits(images)
            else:
                scores = sliding_window_inference(images, 512, 8 if on_gpu else 1, logits, 0.25, "gaussian")
        return scores[0].argmax(0).byte().cpu().numpy()

    if step == "monai":
        from monai.inferers import sliding_window_inference
    if on_gpu := DEVICE != "cpu":
        label()
    started = time.perf_counter()
    labels = label()
    peak = f", {torch.cuda.max_memory_allocated() / 1e9:.2f} GB on the GPU" if on_gpu else ""
    print(f"{time.perf_counter() - started:.3g} s{peak}")
    np.save(folder / f"{step}.npy", labels)


def run(step: str, folder: Path) -> None:
    if step == "prepare":
        from untrained import photo, write_untrained

        write_untrained(folder / "model", "unet-resnet18", CLASSES, tile=1024, overlap=256)
        np.save(folder / "image.npy", photo(SIZE))
    elif step == "compare":
        whole = np.load(folder / "whole.npy")
        shares = np.bincount(whole.ravel()) / whole.size
        print(f"{np.count_nonzero(shares > 0.01)} classes above 1%, the largest {shares.max():.0%}")
        for name in ("anysize", "monai"):
            print(f"{name} equals the whole pass on {(np.load(folder / f'{name}.npy') == whole).mean():.2%}")
    else:
        predict(step, folder)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = sys.argv[1] if sys.argv[1:] else scratch
        for step in sys.argv[2:] or ("prepare", "anysize", "monai", "whole", "compare"):
            measured = python(__file__, "--step", step, folder)
            cost = f"process: {measured.seconds:.0f} s, peak {measured.peak_gb:.2f} GB"
            print(f"{step}: {measured.output.strip()} ({cost})", flush=True)


if __name__ == "__main__":
    run(sys.argv[2], Path(sys.argv[3])) if sys.argv[1:2] == ["--step"] else main()
