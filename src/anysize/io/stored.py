"""A file's pixels as they are stored. Masks are read so; images are shown."""

from dataclasses import dataclass

import numpy as np

from anysize.io.views import Mapped, Masked, turned
from anysize.structures.raster import Raster


@dataclass(frozen=True, eq=False)
class Stored:
    raster: Raster
    """One-bit pixels are 0 and 255."""
    palette: np.ndarray | None = None
    """(N, 3) uint8 colours, where the raster holds indices."""
    orientation: int = 1
    """As in EXIF."""
    lossy: bool = False
    white_is_zero: bool = False
    mask: Raster | None = None
    """GDAL's mask band: 0 where the image has no data."""

    def in_colour(self) -> Raster:
        """The raster with its palette expanded: to one band if the palette is grey, and otherwise to three."""
        palette, raster = self.palette, self.raster
        if palette is None:
            return raster
        table = np.zeros((max(len(palette), 256), 3), np.uint8)
        table[: len(palette)] = palette
        table = table[:, :1] if (table == table[:, :1]).all() else table
        if raster.nodata is None:
            return Mapped(raster, lambda pixels: table.take(pixels[:, :, 0], axis=0, mode="clip"))
        # The colour of the nodata entry may also be a real one, so gaps become NaN.
        gapped = np.where(np.arange(len(table))[:, None] == raster.nodata, np.float32("nan"), table)
        return Mapped(raster, lambda pixels: gapped.take(pixels[:, :, 0], axis=0, mode="clip"))

    def shown(self) -> Raster:
        """The raster as a viewer shows it: in its colours, and upright."""
        raster = self.in_colour()
        if self.white_is_zero:
            raster = Mapped(raster, np.invert, None if raster.nodata is None else 255 - raster.nodata)
        return turned(raster if self.mask is None else Masked(raster, self.mask), self.orientation)
