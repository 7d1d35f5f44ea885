"""A view is one pass over an image, at one scale and perhaps flipped. Test-time augmentation runs several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from anysize.geometry import Size, Transform, Window
from anysize.geometry.tiles import TileGrid
from anysize.models.parts import ObjectLimit
from anysize.progress import say


@dataclass(frozen=True)
class ViewGrid:
    """The geometry of a view. The image is resized to `size`, perhaps mirrored, padded right and below, and tiled."""

    size: Size
    mirrored: bool
    grid: TileGrid
    batch: int = field(default=1, kw_only=True)
    """How many tiles are run in parallel. If it is above one, methods ask for whole rows of tiles."""

    def transform_to(self, size: Size) -> Transform:
        """Return the transform from the grid's coordinates to those of the unflipped image at `size`."""
        identity = Transform.identity(self.size)
        return (identity.flip() if self.mirrored else identity).resize(size)


@dataclass(frozen=True)
class View(ViewGrid):
    """A view with the callbacks through which `Method.merge` uses the predictor. Windows are those of the grid."""

    run: Callable[[Sequence[Window]], list[Any]]
    """Runs the network on tiles, and returns what `Method.decode` gives for each."""
    is_blank: Callable[[Window], bool] = lambda window: False
    """Returns whether a tile shows only nodata, so that it need not be run."""
    prefetch: Callable[[Sequence[Window]], None] = lambda windows: None
    """Queues the tiles that will be run next, in order, so that their pixels are read in advance."""
    max_bytes: int | None = None
    """The memory that merging may use for all views of the image together, or None for no limit."""
    check_results: Callable[[int, float], None] = lambda result_bytes, fraction_done: None
    """Raises an error if the points or objects found so far in the image do not fit in memory."""
    object_limit: Callable[[Size], ObjectLimit | None] = lambda size: None
    """Returns the network's limit on the number of objects in a tile of this size."""
    rerun: Callable[[Window, int], Any] = lambda window, factor: None
    """Runs one window of any size, with the network's limits on objects multiplied by a factor."""
    warn: Callable[[str], None] = say
    """Prints a warning. The predictor prints each one once, however many images it applies to."""
    area_scale: float = 1.0
    """How many pixels of the model's pixel size one pixel of the image covers."""
