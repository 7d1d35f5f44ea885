"""Seeded masks of classes and of objects, with images that show them."""

import cv2
import numpy as np
import tifffile
from PIL import Image


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, pixels)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, pixels, **options)
    else:
        (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(path, **options)


def photograph(labels, random, colours=None):
    """Each value has its row of `colours`. Without them, all values but 0 are equally bright."""
    clean = np.where(labels > 0, 180, 50) if colours is None else colours[labels]
    return (clean + random.normal(0, 10, clean.shape)).clip(0, 255).astype(np.uint8)


def write_pairs(root, images, masks, suffix="png", **options):
    for number, (image, mask) in enumerate(zip(images, masks, strict=True)):
        save(root / "images" / f"{number}.png", image)
        save(root / "masks" / f"{number}.{suffix}", mask, **options)
    return root


def scatter(random, values, side=96, radii=(5, 9), dtype=np.uint8):
    """An ellipse for each of `values`, at random places. None overlaps another."""
    cell = 2 * radii[1] + 2
    across = side // cell
    labels = np.zeros((side, side), np.int32)
    for value, place in zip(values, random.permutation(across**2)[: len(values)].tolist(), strict=True):
        axes = random.integers(radii[0], radii[1] + 1, 2)
        free = radii[1] - axes.max()
        centre = np.array(divmod(place, across)) * cell + cell // 2 + random.integers(-free, free + 1, 2)
        cv2.ellipse(labels, centre.tolist(), axes.tolist(), int(random.integers(180)), 0, 360, int(value), -1)
    return labels.astype(dtype)


def scene(random, classes=3, side=96, radii=(6, 11)):
    """Two regions of each class but 0."""
    return scatter(random, [*range(1, classes)] * 2, side, radii)


def mosaic(random, values, side=96):
    """Regions of `values` that fill the image."""
    centres = random.uniform(0, side, (len(values), 2, 1, 1))
    return np.asarray(values)[np.square(np.indices((side, side)) - centres).sum(axis=1).argmin(axis=0)]


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def enlarge(labels, factor, method=cv2.INTER_LINEAR):
    return cv2.resize(labels, None, fx=factor, fy=factor, interpolation=method)
