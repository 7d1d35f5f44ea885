"""Opening an image with its labels, the one on top of the other."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from anysize.data.dataset import Record
from anysize.data.masks.coding import ClassIndices, Coding
from anysize.data.masks.planes import open_plane
from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.io.allowance import within_allowance
from anysize.io.cache import ByteCache
from anysize.io.conform import conform
from anysize.io.disk_copy import parked
from anysize.io.open import open_stored
from anysize.io.stored import Stored
from anysize.io.views import Stretched, held, turned
from anysize.structures import InputSpec
from anysize.structures.raster import Raster

_MAX_CACHE_BYTES = 1 << 33
_SHARE_OF_FREE_MEMORY = 0.2


@dataclass(frozen=True)
class Opened:
    image: Raster
    """Upright, with the bands and depth of its file."""
    labels: Raster
    stretched: bool
    view: str | None
    """For an image with an EXIF rotation: `upright` or `stored` as the mask's size tells, or else `either`."""
    stamps: dict[Path, tuple[int, int] | None] = field(default_factory=dict)
    """The size and the time of change of each file that is still read by window."""


class Reader:
    """Keeps what it has decoded, within a share of the free memory."""

    def __init__(self, coding: Coding, exif: str) -> None:
        self.coding = coding
        self.exif = exif
        """The view that labels were drawn on, where their size does not tell."""
        share = int(_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available)
        self._budget = budget = within_allowance(min(share, _MAX_CACHE_BYTES))
        self._opened: ByteCache[Opened] = ByteCache(
            budget, lambda opened: opened.image.held_bytes + opened.labels.held_bytes + 4096
        )
        self._conformed: ByteCache[Raster] = ByteCache(budget // 4, lambda image: image.held_bytes + 4096)

    def open(self, record: Record, spec: InputSpec) -> tuple[Raster, Raster]:
        opened = self.opened(record.image, record.labels)
        if any(_stamp(path) != stamp for path, stamp in opened.stamps.items()):
            # Reading a replaced file at the old one's offsets would give wrong pixels, and no error.
            self._opened.drop(self._key(record.image, record.labels))
            self._conformed.drop(record.image)
            opened = self.opened(record.image, record.labels)
        image = opened.image
        if image.size != record.size:
            cause = f"the image is now {describe(image.size)}, and was {describe(record.size)} when the data was opened"
            raise InputError(cause, "Do not replace images while they are in use.", record.image)
        if (image.channels, image.dtype) != (spec.channels, spec.dtype):
            image = self._conformed.get(record.image, lambda: conform(opened.image, spec, record.image))
        return image, opened.labels

    def opened(self, image: Path, mask: Path) -> Opened:
        return self._opened.get(self._key(image, mask), lambda: self._kept(self._open_and_stamp(image, mask)))

    def _key(self, image: Path, mask: Path) -> tuple[Path, Path, bool]:
        return image, mask, self.exif == "stored"

    def _open_and_stamp(self, image: Path, mask: Path) -> Opened:
        opened = self._open(image, mask)
        rasters = {mask: opened.labels, image: opened.image}
        stamps = {path: _stamp(path) for path, raster in rasters.items() if raster.held_bytes < raster.nbytes}
        return replace(opened, stamps=stamps)

    def _kept(self, opened: Opened) -> Opened:
        """What no longer fits in memory goes to disk, where a crop costs far less than decoding again."""
        needed = self._opened.held_bytes + opened.image.held_bytes + opened.labels.held_bytes
        if needed <= 0.9 * self._budget:
            return opened
        return replace(opened, image=parked(opened.image), labels=parked(opened.labels))

    def _open(self, image_path: Path, mask_path: Path) -> Opened:
        stored = open_stored(image_path)
        return self.laid_over(held(stored.shown()), stored, image_path, mask_path)

    def laid_over(self, image: Raster, stored: Stored, image_path: Path, mask_path: Path) -> Opened:
        """An image that is already open, with its labels. Nothing is kept."""
        plane = open_plane(mask_path, self.coding.by_colour)
        labels = held(ClassIndices(plane.keys, self.coding))
        view = None
        if 1 < stored.orientation <= 8 and not plane.is_turned:
            upright, as_stored = same_shape(labels.size, image.size), same_shape(labels.size, stored.raster.size)
            view = "either" if upright == as_stored else "upright" if upright else "stored"
            if (self.exif if view == "either" else view) == "stored":
                labels = held(turned(labels, stored.orientation))
        if labels.size == image.size:
            return Opened(image, labels, False, view)
        if not same_shape(labels.size, image.size):
            cause = f"the mask is {describe(labels.size)}, but its image {image_path} is {describe(image.size)}"
            raise InputError(
                cause, "Export the mask at the image's size, or check that they belong together.", mask_path
            )
        return Opened(image, held(Stretched(labels, image.size)), True, view)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def same_shape(first: Size, second: Size) -> bool:
    """Whether one size is the other times a factor, give or take the rounding of the smaller."""
    small, large = sorted((first, second), key=max)
    factor = max(small) / max(large)
    return all(abs(side * factor - own) < 1 for side, own in zip(large, small, strict=True))
