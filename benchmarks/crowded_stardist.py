"""StarDist's side of crowded.py, which runs this in StarDist's own environment.

    python benchmarks/crowded_stardist.py FIT IMAGES MINUTES OUT.npz

It trains from scratch with 32 rays, grid 2, four crops of 128 pixels, flips and gain, and Adam at 1e-3 with a linear
decay. The minutes are for its steps alone, and choosing its thresholds on 20 held-out images comes on top.
"""

import sys
import time
from pathlib import Path

import numpy as np
from csbdeep.utils import normalize
from PIL import Image
from stardist import fill_label_holes
from stardist.models import Config2D, StarDist2D
from tensorflow import keras

RATE, HELD_OUT = 1e-3, 20


class Budget(keras.callbacks.Callback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.started = seconds, 0.0

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        self.started = self.started or time.monotonic()
        left = 1 - (time.monotonic() - self.started) / self.seconds
        self.model.optimizer.learning_rate.assign(RATE * min(max(2 * left, 0), 1))
        if left <= 0:
            print(f"StarDist took {batch + 1} steps.", flush=True)
            self.model.stop_training = True


def read_grey(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("F"))


def augment(image: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    for axis in (0, 1):
        if np.random.rand() < 0.5:
            image, ids = np.flip(image, axis), np.flip(ids, axis)
    if np.random.rand() < 0.5:
        image, ids = image.swapaxes(0, 1), ids.swapaxes(0, 1)
    return image * np.random.uniform(0.6, 2) + np.random.uniform(-0.2, 0.2), ids


def main(fit: str, folder: str, minutes: str, out: str) -> None:
    keras.utils.set_random_seed(0)
    paths = sorted(Path(fit, "images").iterdir())
    images = [normalize(read_grey(path), 1, 99.8) for path in paths]
    ids = [fill_label_holes(np.asarray(Image.open(Path(fit, "masks", path.name))).astype(np.int32)) for path in paths]
    config = Config2D(n_rays=32, grid=(2, 2), train_patch_size=(128, 128), train_batch_size=4, train_learning_rate=RATE)
    config.train_reduce_lr = None
    model = StarDist2D(config, basedir=None)
    model.prepare_for_training()
    model.callbacks.append(Budget(60 * float(minutes)))
    held_out = images[:HELD_OUT], ids[:HELD_OUT]
    model.train(images[HELD_OUT:], ids[HELD_OUT:], held_out, augmenter=augment, epochs=1, steps_per_epoch=100_000)
    model.optimize_thresholds(*held_out, save_to_json=False)

    tests = {path.name: read_grey(path) for path in sorted(Path(folder).iterdir())}
    for image in {image.shape: image for image in tests.values()}.values():
        model.predict_instances(normalize(image, 1, 99.8))  # TensorFlow may trace a graph for each size.
    started = time.perf_counter()
    found = {name: model.predict_instances(normalize(image, 1, 99.8))[0] for name, image in tests.items()}
    np.savez_compressed(out, seconds=time.perf_counter() - started, **found)


if __name__ == "__main__":
    main(*sys.argv[1:])
