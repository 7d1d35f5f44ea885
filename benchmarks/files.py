"""Reading and writing alone: CPU seconds, and the rise in resident memory. It needs 1.5 GB of temporary files.

python benchmarks/files.py
"""

import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import psutil
import tifffile

from anysize.geometry import Window
from anysize.io.disk_copy import spill_to_disk
from anysize.io.memory import limit_io_memory
from anysize.io.open import open_raster
from anysize.io.write import raster_writer

ALLOWANCE = 96 << 20
SIZE, STRIPE, TILE = (5000, 20_000), 5120, 512
TIFFS = {
    "tiles.tif": {"compression": "zlib", "tile": (256, 256)},
    "rows.tif": {"compression": "zlib", "rowsperstrip": 1},
    "one-strip.tif": {"compression": "lzw", "predictor": True, "rowsperstrip": SIZE[0]},
}


def texture(height: int, width: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    smooth = cv2.resize(rng.integers(0, 250, (60, 60, 3), np.uint8), (1000, 1000))
    return np.tile(smooth + rng.integers(0, 4, smooth.shape, np.uint8), (height // 1000, width // 1000, 1))


def make(folder: Path) -> None:
    pixels = texture(*SIZE)
    (folder / "large.jpg").write_bytes(imagecodecs.jpeg8_encode(pixels, level=90))
    (folder / "photo.jpg").write_bytes(imagecodecs.jpeg8_encode(texture(4000, 5000), level=90))
    cv2.imwrite(str(folder / "large.png"), pixels, [cv2.IMWRITE_PNG_COMPRESSION, 1])
    for name, options in TIFFS.items():
        tifffile.imwrite(folder / name, pixels, **options)


def sweep(path: Path) -> None:
    raster = open_raster(path)
    for stripe in range(0, SIZE[1], STRIPE):
        for top in range(0, SIZE[0], TILE):
            for left in range(stripe, min(stripe + STRIPE, SIZE[1]), TILE):
                raster.read(Window(top, left, TILE, TILE).intersect(Window.of(SIZE)))


def write_labels(path: Path) -> None:
    size, labels = (10_240, 100_000), texture(1000, 1000)[:, :, 0] >> 6
    with raster_writer(path, size, 1, np.uint8) as write:
        for left in range(0, size[1], 16_384):
            for top in range(0, size[0], 40):
                window = Window(top, left, 40, 16_384).intersect(Window.of(size))
                write(window, np.tile(labels[top % 1000 :][:40], 17)[:, : window.width])


def measure(work: Callable[[Path], None], path: Path) -> None:
    process, stop = psutil.Process(), threading.Event()
    held = [process.memory_info().rss]

    def watch() -> None:
        while not stop.wait(0.01):
            held.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.process_time()
    with limit_io_memory(ALLOWANCE):
        work(path)
    stop.set()
    print(f"{path.name}: {time.process_time() - started:.1f} s, {(max(held) - held[0]) / 1e6:.0f} MB")


def crops(path: Path) -> None:
    corners, on_disk = np.random.default_rng(0).integers(0, 3000, (10, 2)).tolist(), spill_to_disk(open_raster(path))
    for name, opened in (("decoded again", lambda: open_raster(path)), ("from disk", lambda: on_disk)):
        started = time.process_time()
        for corner in corners:
            opened().read(Window(*corner, TILE, TILE))
        print(f"a crop of {path.name}, {name}: {1000 * (time.process_time() - started) / len(corners):.1f} ms")


def main() -> None:
    if len(sys.argv) > 1:
        path = Path(sys.argv[1])
        measure(sweep if path.exists() else write_labels, path)
        return
    with tempfile.TemporaryDirectory() as name:
        make(folder := Path(name))
        # A process for each, so that none reuses the memory of another.
        for file in (*TIFFS, "large.png", "large.jpg", "labels.tif"):
            subprocess.run([sys.executable, __file__, folder / file], check=True)
        crops(folder / "photo.jpg")


if __name__ == "__main__":
    main()
