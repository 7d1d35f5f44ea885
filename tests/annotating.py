"""Writing small labelled datasets in each annotation format, and reading them back."""

import csv
import json
import zlib

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from anysize.data.open import open_dataset
from anysize.formats.settings import DataSettings

SIZE = (40, 60)


def write_image(path, size=SIZE, **options):
    """Noise that depends on the path's end, so that no two images are copies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))
    Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(path, **options)
    return path


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return path


def write_rows(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def square(left, top, side=10):
    return [left, top, left + side, top, left + side, top + side, left, top + side]


def block(left, top, width=10, height=None, size=SIZE):
    mask = np.zeros(size, bool)
    mask[top : top + (height or width), left : left + width] = True
    return mask


def reference_mask(polygons, size=SIZE):
    return coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, *size))).astype(bool)


def packed_runs(mask):
    runs = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return {"size": runs["size"], "counts": runs["counts"].decode()}


def listed_runs(mask):
    changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def coco_content(images, categories=None, size=SIZE):
    """`images` maps a file name to its annotations, which need only the keys that differ from the usual."""
    annotations = [
        {"image_id": number, "category_id": 1} | entry for number, own in enumerate(images.values()) for entry in own
    ]
    return {
        "images": [
            {"id": number, "file_name": name, "height": size[0], "width": size[1]} for number, name in enumerate(images)
        ],
        "annotations": [{"id": number} | entry for number, entry in enumerate(annotations)],
        "categories": categories or [{"id": 1, "name": "nut"}],
    }


def write_coco(folder, annotations, categories=None, name="labels.json", count=3):
    """`count` images, which all have the same annotations."""
    names = [write_image(folder / f"{number}.png").name for number in range(count)]
    return write_json(folder / name, coco_content(dict.fromkeys(names, annotations), categories))


def opened(path, task=None, **settings):
    return open_dataset(DataSettings(path=str(path), **settings), task=task)


def records_of(dataset):
    return {record.name: record for records in dataset.splits.values() for record in records}


def labels_of(dataset, name=None):
    records = records_of(dataset)
    return dataset.annotations(records[name or min(records)])


def whole_masks(instances, size=SIZE):
    masks = np.zeros((len(instances), *size), bool)
    for mask, patch in zip(masks, instances.patches(), strict=True):
        mask[patch.window.slices] = patch.mask
    return masks


def named_points(dataset, name=None):
    """(name, x, y) of each point that is present, in the file's own coordinates."""
    points = labels_of(dataset, name)
    points, names = points[points.present], dataset.schema.keypoints.names
    return [
        (names[own], *(position - 0.5).round(3).tolist())
        for own, position in zip(points.names, points.positions, strict=True)
    ]


def said(dataset, words):
    """The finding that holds these words."""
    (finding,) = (finding for finding in dataset.findings if words in finding.message)
    return finding
