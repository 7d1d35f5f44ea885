"""Images as people look at them: 8-bit RGB, of a bounded size."""

import math
from pathlib import Path

import numpy as np

from anysize.data.warp import warp_image
from anysize.geometry import Size, Transform, Window
from anysize.geometry.resize import scaled
from anysize.io.allowance import overlay_bytes
from anysize.io.output_record import OVERLAY_ENDING
from anysize.io.write import write_jpeg
from anysize.structures.raster import Raster, blocks

OVERLAY_SIDE = 8192
_OVERLAY_BYTES_A_PIXEL = 6
"""The picture, the labels and the JPEG."""
_BLOCK_SIDE = 512
_SAMPLE_SIDE = 512


def fitted(size: Size, longest: int) -> Size:
    """`size`, shrunk if need be so that no side is above `longest`."""
    return scaled(size, min(longest / max(size), 1))


def overlay_size(size: Size) -> Size:
    """Of the overlay of an image of `size`: within OVERLAY_SIDE, and within the memory allowed for it."""
    share = overlay_bytes() / (_OVERLAY_BYTES_A_PIXEL * size[0] * size[1])
    return fitted(size, min(OVERLAY_SIDE, max(int(max(size) * share**0.5), 1)))


def picture(image: Raster, region: Window, size: Size) -> np.ndarray:
    """`region` of an image as (*size, 3) uint8: its first three bands, stretched if it is not 8-bit; gaps are black."""
    full = image.size
    image = image.coarser((math.ceil(full[0] * size[0] / region.height), math.ceil(full[1] * size[1] / region.width)))
    cropped = Transform.identity(image.size).resize(full).crop(region)
    bands = [0, 1, 2] if image.channels >= 3 else [0, 0, 0]
    low, high = np.zeros(3), np.full(3, 255)
    if image.dtype != np.uint8:
        pixels, valid = warp_image(image, cropped.resize(fitted(size, _SAMPLE_SIDE)))
        if valid.any():
            low, high = np.percentile(pixels[valid][:, bands], (1, 99), axis=0)
    gain = (255 / np.where(high > low, high - low, 1)).astype(np.float32)
    result = np.empty((*size, 3), np.uint8)
    for block in blocks(Window.of(size), _BLOCK_SIDE):
        pixels, valid = warp_image(image, cropped.resize(size).crop(block))
        stretched = (pixels[:, :, bands] - low.astype(np.float32)) * gain + 0.5
        result[block.slices] = np.clip(stretched, 0, 255) * valid[:, :, None]
    return result


def write_overlay(stem: Path, pixels: np.ndarray) -> Path:
    """Write (H, W, 3) uint8 pixels, of the `overlay_size`."""
    path = Path(f"{stem}{OVERLAY_ENDING}")
    write_jpeg(path, pixels)
    return path
