"""Peak memory and time of `anysize predict` on large images, with random weights. Linux or macOS.

python benchmarks/memory.py [CASE]...

giga, tenth, strip  GeoTIFFs of 32768x32768, 10362x10362 and 600x200000; a very light FPN; --memory 1.5GB
swin, swin-strip    3648x5472, or 1280 rows of it; mask2former-swin-b with 150 classes
help                `anysize --help`, the best of ten
"""

import multiprocessing
import sys
import tempfile
import zlib
from itertools import product
from pathlib import Path

from measuring import command

SIZES = {"giga": (32768, 32768), "tenth": (10362, 10362), "strip": (600, 200_000)}
SIZES |= {"swin": (3648, 5472), "swin-strip": (1280, 5472)}
MAPS = ("giga", "tenth", "strip")
# The pixel scale, the tie point, and the keys that say UTM zone 33N.
GEOTIFF = [(33550, "d", 3, (0.5, 0.5, 0)), (33922, "d", 6, (0, 0, 0, 500_000, 5_000_000, 0))]
GEOTIFF += [(34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633))]


def prepare(case: str, folder: Path) -> None:
    """Write `model` and `image.tif`, whose 256-pixel tiles repeat those of one drawn photograph."""
    import tifffile

    from anysize.models.settings import ModelSettings
    from untrained import photo, write_untrained

    if case in MAPS:
        light = {"backbone": {"kind": "plain", "widths": (8, 16)}, "head": {"kind": "fpn", "width": 8}}
        write_untrained(folder / "model", ModelSettings(name="light", **light), 4, tile=1024, overlap=128)
    else:
        write_untrained(folder / "model", "mask2former-swin-b", 150)
    cells = (photo((1024, 1024)) & 0xF0).reshape(4, 256, 4, 256, 3)
    packed = {
        (row, column): zlib.compress(cells[row, :, column].tobytes()) for row, column in product(range(4), repeat=2)
    }
    places = product(*(range(-(-side // 256)) for side in SIZES[case]))
    tiles = (packed[row % 4, column % 4] for row, column in places)
    layout = {"shape": (*SIZES[case], 3), "dtype": "uint8", "tile": (256, 256), "compression": "zlib"}
    tifffile.imwrite(folder / "image.tif", tiles, bigtiff=True, photometric="rgb", extratags=GEOTIFF, **layout)


def check(case: str, folder: Path) -> None:
    import rasterio

    with rasterio.open(folder / "out/image.tif") as mask, rasterio.open(folder / "image.tif") as image:
        assert (mask.shape, mask.crs, mask.transform) == (SIZES[case], image.crs, image.transform)


def measure(case: str) -> str:
    if case == "help":
        return f"{min(command('--help').seconds for _ in range(10)):.2f} s"
    with tempfile.TemporaryDirectory() as name:
        folder, budget = Path(name), ("--memory", "1.5GB") if case in MAPS else ()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(prepare, (case, folder))
            measured = command("predict", folder / "model", folder / "image.tif", "--out", folder / "out", *budget)
            pool.apply(check, (case, folder))
    return f"{measured.seconds:.1f} s, peak {measured.peak_gb:.2f} GB"


if __name__ == "__main__":
    for case in sys.argv[1:] or (*SIZES, "help"):
        print(f"{case}: {measure(case)}", flush=True)
