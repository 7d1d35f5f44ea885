"""Counting and measuring a mosaic of many nuclei within a memory limit.

    python benchmarks/million_nuclei.py MODEL NUCLEI [--nuclei 1000000] [--memory 2GB] [--compared 20000] [--out DIR]

NUCLEI has 8-bit `images` and id `masks`. The fields are the most crowded squares of its images, in all eight
orientations. The mosaic's count is compared with the sum of the counts of its fields, each predicted alone.

So that only the tiling differs, a field has the same pixels alone as in the mosaic. It has a dark frame,
since nuclei that its edges cut would otherwise join their neighbours. All fields are stretched to the same
levels, since a model may normalise each image by its own.

Areas are compared with the id raster for all objects, and all measurements with scikit-image's `regionprops` on the
whole raster for `--compared` random objects, as it takes milliseconds for each. Other options go to `predict`.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from PIL import Image
from scipy import ndimage
from skimage.measure import regionprops

from measuring import command

CELL, FRAME = 128, 6
SIDE = CELL - 2 * FRAME
SQUARES = 16
LEVELS = 4, 180
PIXEL_SIZE = 0.65
COMPARED = {
    "area": "num_pixels",
    "calibrated_area": "area",
    **{
        name: name for name in ("perimeter", "axis_major_length", "axis_minor_length", "feret_diameter_max", "solidity")
    },
    **{f"{name}_1": f"intensity_{name}" for name in ("mean", "std", "min", "max")},
}


def make_fields(source: Path) -> list[np.ndarray]:
    """Return the framed fields, (CELL, CELL) uint8 each. An image gives at most one square."""
    squares = []
    for path in sorted((source / "masks").iterdir()):
        ids = np.asarray(Image.open(path)).astype(np.int32)
        boxes = [box for box in ndimage.find_objects(ids) if box]
        centres = np.array([[(side.start + side.stop) / 2 for side in box] for box in boxes]).reshape(-1, 2)
        corners = np.stack(np.meshgrid(*(range(0, side - SIDE + 1, 10) for side in ids.shape)), -1).reshape(-1, 1, 2)
        counts = ((centres >= corners) & (centres < corners + SIDE)).all(axis=2).sum(axis=1)
        squares.append((int(counts.max()), path.name, *corners[counts.argmax(), 0].tolist()))
    fields = []
    for _, name, top, left in sorted(squares, reverse=True)[:SQUARES]:
        square = np.s_[top : top + SIDE, left : left + SIDE]
        pixels = np.asarray(Image.open(source / "images" / name))[square]
        low = np.percentile(pixels, 2)
        framed = np.pad(pixels.clip(low), FRAME, constant_values=low)
        high = np.percentile(framed, 99)
        framed[0, 0] = -np.inf  # A frame at the very lowest value would be taken for clipped pixels, not background.
        framed = (LEVELS[0] + (framed - low) * np.ptp(LEVELS) / (high - low)).round().clip(0, 255).astype(np.uint8)
        fields += [np.rot90(side, turns) for side in (framed, framed.T) for turns in range(4)]
    return fields


def write_mosaic(path: Path, fields: list[np.ndarray], counts: np.ndarray, nuclei: int) -> np.ndarray:
    """Write a mosaic of at least this many nuclei, given each field's count. Return each cell's field index."""
    side = math.ceil(math.sqrt(nuclei / counts.mean()))
    while counts[layout := np.random.default_rng(0).integers(len(fields), size=(side, side))].sum() < nuclei:
        side += 1
    tifffile.imwrite(
        path,
        (fields[index] for index in layout.flat),
        shape=(side * CELL, side * CELL),
        dtype=np.uint8,
        tile=(CELL, CELL),
        compression="zlib",
    )
    return layout


def compare_measurements(mosaic: Path, out: Path, compared: int) -> bool:
    table = pd.read_csv(out / "objects.csv", index_col="id")
    ids, pixels = tifffile.imread(out / mosaic.name, out="memmap"), tifffile.imread(mosaic, out="memmap")
    strips = np.array_split(ids, max(ids.size >> 24, 1))
    areas = sum(np.bincount(strip.ravel(), minlength=len(table) + 1) for strip in strips)
    wrong = np.count_nonzero(areas[table.index] != table["area"])
    regions = regionprops(ids, pixels, spacing=(PIXEL_SIZE, PIXEL_SIZE), cache=True)
    errors = dict.fromkeys(COMPARED, 0.0)
    chosen = np.random.default_rng(0).permutation(len(regions))[:compared]
    for index in chosen:
        region, regions[index] = regions[index], None
        row = table.loc[region.label]
        for ours, theirs in COMPARED.items():
            errors[ours] = max(errors[ours], abs(row[ours] - region[theirs]) / max(abs(region[theirs]), 1))
    worst = max(errors, key=errors.__getitem__)
    print(f"{wrong} of {len(table):,} areas differ from the id raster's, which has {len(regions):,} objects")
    print(f"{len(chosen):,} objects against regionprops: the largest relative error is {errors[worst]:.1e}, in {worst}")
    return not wrong and len(regions) == len(table) and errors[worst] < 1e-5


def run(arguments: argparse.Namespace, options: list[str], folder: Path) -> bool:
    # A child process starts with its parent's peak memory, so the fields are made in another.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        fields = pool.apply(make_fields, (arguments.data,))
    mosaic = folder / "mosaic.tif"
    options = ["--pixel-size", f"{PIXEL_SIZE}um", *options]
    (stack := folder / "fields").mkdir(parents=True)
    for index, field in enumerate(fields):
        tifffile.imwrite(stack / f"{index:03}.tif", field)
    command("predict", arguments.model, stack, "--out", folder / "alone", *options)
    counts = pd.read_csv(folder / "alone/summary.csv").sort_values("image")["count"].to_numpy()
    layout = write_mosaic(mosaic, fields, counts, arguments.nuclei)
    expected, side, out = int(counts[layout].sum()), len(layout) * CELL, folder / "out"
    print(f"{layout.size:,} fields in a mosaic of {side:,}x{side:,} pixels", flush=True)
    done = command("predict", arguments.model, mosaic, "--out", out, "--ids", "--memory", arguments.memory, *options)
    found = int(pd.read_csv(out / "summary.csv")["count"].item())
    print(f"{found:,} nuclei, and {expected:,} in the fields alone: {found / expected - 1:+.2%}")
    print(f"{done.seconds:.0f} s, and a peak of {done.peak_gb:.2f} GB under --memory {arguments.memory}")
    print(", ".join(f"{path.name} {path.stat().st_size / 1e6:.0f} MB" for path in sorted(out.glob("[!.]*"))))
    is_right = compare_measurements(mosaic, out, arguments.compared)
    return is_right and abs(found / expected - 1) <= 0.005


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--nuclei", type=int, default=1_000_000)
    parser.add_argument("--memory", default="2GB")
    parser.add_argument("--compared", type=int, default=20_000)
    parser.add_argument("--out", type=Path, help="A new folder in which to keep the mosaic and its outputs.")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not run(arguments, options, arguments.out or Path(scratch)):
            sys.exit("The count or a measurement is wrong.")


if __name__ == "__main__":
    main()
