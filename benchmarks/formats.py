"""Time each format of --format on a drawn map, and measure the memory that writing it adds.

    python benchmarks/formats.py --side 16384

The map has fields of two classes inside one network of roads, which is a single region across the whole image. No
network runs. Each format is written in a process of its own.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio

from anysize.formats.export import ImageResult
from anysize.geometry import Window
from anysize.io.output_record import PredictedPlane
from anysize.structures import Labels, Schema
from anysize.structures.raster import ArrayRaster, Georeference
from anysize.structures.traits import SEMANTIC
from anysize.tasks import get_task
from anysize.tasks.exports import list_formats
from anysize.tasks.object_table import measure_regions
from anysize.tasks.output_files import OutputFiles, Series
from anysize.tasks.writer import Outputs, SpooledLines
from anysize.tiling.regions import Regions, list_blocks, make_class_raster

SCHEMA = Schema(classes=[{"name": name, "value": value} for value, name in enumerate(["road", "wheat", "maize"])])


def draw(window: Window) -> np.ndarray:
    y, x = np.ogrid[window.slices]
    height = np.sin(x / 17 + np.sin(y / 61)) * np.sin(y / 23 + np.sin(x / 47))
    return np.where(np.abs(height) < 0.15, 0, 1 + (height > 0))


def measure(format: str, side: int) -> dict[str, object]:
    size = side, side
    georeference = Georeference(rasterio.CRS.from_epsg(32633).to_wkt(), (0.5, 0, 500_000, 0, -0.5, 5_000_000))
    image, classes = ArrayRaster(np.broadcast_to(np.uint8(1), size), georeference), make_class_raster(size, SCHEMA)
    for window in list_blocks(Window.of(size)):
        classes.write(window, draw(window))
    regions, plane = Regions(classes, None), PredictedPlane(size)
    table = measure_regions(regions, image, SCHEMA)
    result = ImageResult(image, Labels(semantic=classes), plane, rows=table.rows, regions=regions.blocks)
    writer = get_task(SEMANTIC.name).writer(SCHEMA, Outputs(formats=(format,)))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with OutputFiles(folder / "map", Series(georeference=georeference)) as files:
            with (folder / "lines").open("w") as file:
                file.writelines(f"{line}\n" for line in writer.export(result, files).get(format, ()))
            writer.finish(files)
            written = list(files.finish())
        written += writer.export_tables([SpooledLines("map.tif", plane, lambda _: (folder / "lines").open())], folder)
        return {
            "format": format,
            "regions": regions.count,
            "cpu_seconds": round(time.process_time() - start, 1),
            "added_peak_mb": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10,
            "file_mb": round(sum(path.stat().st_size for path in written) / 1e6, 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=16384)
    parser.add_argument("--format", nargs="+", default=list_formats(SEMANTIC))
    arguments = parser.parse_args()
    if len(arguments.format) == 1:
        print(json.dumps(measure(arguments.format[0], arguments.side)))
        return
    for format in arguments.format:
        subprocess.run([sys.executable, __file__, "--side", str(arguments.side), "--format", format], check=True)


if __name__ == "__main__":
    main()
