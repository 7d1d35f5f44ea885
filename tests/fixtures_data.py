"""Small datasets of images and masks, written in any layout."""

import zlib

import cv2
import numpy as np
import tifffile
from PIL import Image

from anysize.data.open import open_dataset
from anysize.formats.settings import DataSettings

SIZE = (60, 80)


def truth(name, classes=3, size=SIZE):
    """Class indices that follow from the name: a disc for each class but 0."""
    random = np.random.default_rng(zlib.crc32(str(name).encode()))
    labels = np.zeros(size, np.uint8)
    for index in range(1, classes):
        centre = size[1] * index // classes + int(random.integers(-3, 4)), int(random.integers(15, size[0] - 15))
        cv2.circle(labels, centre, min(size[1] // classes // 2 - 2, size[0] // 5), index, -1)
    return labels


def picture(name, size=SIZE, bands=3):
    return np.random.default_rng(zlib.crc32(str(name).encode())).integers(0, 256, (*size, bands), np.uint8)


def indexed(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(pixels, np.ndarray) and path.suffix == ".tif":
        tifffile.imwrite(path, pixels, **options)
    else:
        (Image.fromarray(pixels.squeeze()) if isinstance(pixels, np.ndarray) else pixels).save(path, **options)


def write_set(root, mask=truth, image=picture, suffix="png", image_suffix="png", count=5, **options):
    """images/N and masks/N, each made by a function of N."""
    for number in range(count):
        save(root / "images" / f"{number}.{image_suffix}", image(number))
        save(root / "masks" / f"{number}.{suffix}", mask(number), **options)
    return root


def opened(root, **settings):
    return open_dataset(DataSettings(path=str(root), **settings))


def labels_of(dataset):
    """(N, H, W) class indices of a set from `write_set`."""
    records = {record.name: record for records in dataset.splits.values() for record in records}
    return np.stack([dataset.open(records[name])[1].semantic.read()[:, :, 0] for name in sorted(records)])


def truths(count=5, **options):
    return np.stack([truth(number, **options) for number in range(count)]).astype(int)


def values_of(dataset):
    return [entry.value for entry in dataset.schema.classes]


def finding(dataset, text):
    """The one finding that holds the text."""
    (found,) = (finding for finding in dataset.findings if text in finding.message)
    return found
