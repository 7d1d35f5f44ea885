"""Objects on large images: what tiling costs in accuracy, time and memory.

python benchmarks/instances_large.py mosaic MODEL DATA [--split NAME] [--copies N] [inference options]
    Lays a split's images edge to edge, and scores that one image beside the same images alone.
python benchmarks/instances_large.py joining SIDE
    Joins, scores and writes a disc every 64 pixels of a SIDE x SIDE image, with a perfect detector for a network.
"""

import argparse
import json
import math
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from measuring import command, evaluation


def write_coco(folder: Path, images: list[tuple[np.ndarray, list]], categories: list[dict]) -> None:
    """Each image with its objects, as (patch, category id, crowd)."""
    from anysize.formats.coco_rle import encode_rles

    folder.mkdir(parents=True)
    content: dict[str, list] = {"images": [], "categories": categories, "annotations": []}
    for number, (pixels, objects) in enumerate(images, 1):
        Image.fromarray(pixels).save(folder / f"{number}.png", compress_level=1)
        height, width = pixels.shape[:2]
        content["images"].append({"id": number, "file_name": f"{number}.png", "height": height, "width": width})
        for patch, category, crowd in objects:
            entry = {"id": len(content["annotations"]) + 1, "image_id": number, "category_id": category}
            ((_, segmentation),) = encode_rles([patch], (height, width))
            mask = {"segmentation": segmentation, "area": patch.area, "iscrowd": crowd}
            content["annotations"].append(entry | mask)
    (folder / "annotations.json").write_text(json.dumps(content))


def write_mosaic(model: str, data: str, split: str | None, copies: int, scratch: Path) -> None:
    import anysize
    from anysize.data.open import open_for_evaluation

    plan = anysize.load(model).plan
    settings = plan.data.model_copy(update={"path": data})
    dataset = open_for_evaluation(settings, plan.labels, plan.input, split, task=plan.task)
    images = []
    for record in next(iter(dataset.splits.values())):
        image, annotations = dataset.open(record)
        labels = annotations.objects
        categories = plan.labels.raw_values()[labels.classes].tolist()
        images.append(
            (
                image.read().squeeze(),
                list(zip(labels.patches(), categories, labels.crowd.astype(int).tolist(), strict=True)),
            )
        )
    order = np.random.default_rng(0).permutation(len(images) * copies) % len(images)
    columns = math.ceil(math.sqrt(len(order)))
    height, width = np.max([pixels.shape[:2] for pixels, _ in images], axis=0).tolist()
    mosaic = np.zeros((math.ceil(len(order) / columns) * height, columns * width, *images[0][0].shape[2:]), np.uint8)
    placed = []
    for cell, (pixels, objects) in enumerate(images[index] for index in order):
        top, left = cell // columns * height, cell % columns * width
        mosaic[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        placed += [(patch._replace(window=patch.window.shift(top, left)), *rest) for patch, *rest in objects]
    listed = [{"id": entry.value, "name": entry.name} for entry in plan.labels.classes]
    write_coco(scratch / "alone/val", images, listed)
    write_coco(scratch / "mosaic/val", [(mosaic, placed)], listed)
    print(f"{len(order)} images in a mosaic of {mosaic.shape[0]}x{mosaic.shape[1]}, {len(placed)} objects", flush=True)


def compare(arguments: argparse.Namespace, options: list[str], scratch: Path) -> None:
    # In a process of its own: the commands would count this one's memory as theirs.
    job = arguments.model, arguments.data, arguments.split, arguments.copies, scratch
    with multiprocessing.Pool(1) as pool:
        pool.apply(write_mosaic, job)
    alone = evaluation(arguments.model, scratch / "alone", "--whole")
    tiled = evaluation(arguments.model, scratch / "mosaic", *options)
    for name, scores, copies in (("alone", alone, arguments.copies), ("tiled", tiled, 1)):
        print(
            f"{name}: mask AP {scores['mask_ap']:.2f}, box AP {scores['box_ap']:.2f}, {scores['found'] * copies} found"
        )
    measured = command("predict", arguments.model, scratch / "mosaic/val/1.png", "--out", scratch / "out", *options)
    print(f"predict: {measured.seconds:.0f} s, peak {measured.peak_gb:.2f} GB")


def time_joining(side: int, scratch: Path) -> None:
    from anysize.data.dataset import Record
    from anysize.geometry import Window
    from anysize.geometry.tiles import Axis, TileGrid
    from anysize.io.output_record import PredictedPlane
    from anysize.structures import Labels, Schema
    from anysize.structures.masks import CroppedMask
    from anysize.structures.objects import Objects
    from anysize.structures.raster import ArrayRaster
    from anysize.tasks import get_task
    from anysize.tasks.output_files import OutputFiles, Series
    from anysize.tasks.writer import Outputs, SpooledLines
    from anysize.tiling.view import View

    disc = np.hypot(*(np.indices((48, 48)) - 23.5)) < 24
    places = np.indices((side // 64,) * 2).reshape(2, -1).T * 64
    places += np.random.default_rng(0).integers(16, size=places.shape)
    patches = (CroppedMask(Window(top, left, 48, 48), disc) for top, left in places.tolist())
    truth = Objects.of(patches, [0] * len(places), scores=[0.9] * len(places))
    task, schema, size = get_task("instance"), Schema(classes=[{"name": "disc", "value": 1}]), (side, side)
    axis = Axis.cover(side, 768, 660, None)
    view = View(size, False, TileGrid(axis, axis), lambda tiles: [truth.crop(tile) for tile in tiles])
    prediction = task.method.merge(ArrayRaster(np.broadcast_to(np.uint8(0), size)), [view], None, schema)

    started = time.process_time()
    found = prediction.objects()
    joined = time.process_time()
    prediction.objects = lambda region=None: found
    writer = task.writer(schema, Outputs())
    with OutputFiles(scratch / "out", Series()) as files:
        lines = {kind: list(lines) for kind, lines in writer.write(prediction, PredictedPlane(size), files).items()}
        files.finish()
    writer.write_tables([SpooledLines("in.tif", PredictedPlane(size), lambda kind: lines.get(kind, ()))], scratch)
    written = time.process_time()
    scorer = task.scorer(schema, calibrate=False)
    scorer.add(Record("in.tif", scratch, scratch, size, Window.of(size)), prediction, Labels(objects=truth))
    score, scored = scorer.result().primary_metric, time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(f"{len(truth):,} objects, {len(found):,} found, mask AP {score:.2f}, peak {peak:.2f} GB")
    print(f"CPU seconds: join {joined - started:.1f}, write {written - joined:.1f}, score {scored - written:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    mosaic = commands.add_parser("mosaic")
    mosaic.add_argument("model")
    mosaic.add_argument("data")
    mosaic.add_argument("--split")
    mosaic.add_argument("--copies", type=int, default=1)
    commands.add_parser("joining").add_argument("side", type=int)
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.command == "mosaic":
            compare(arguments, options, Path(scratch))
        else:
            time_joining(arguments.side, Path(scratch))


if __name__ == "__main__":
    main()
