"""What the predictor hands to a task's merger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anysize.geometry import Size, Transform, Window
from anysize.geometry.tiles import TileGrid
from anysize.models.parts import ObjectLimit
from anysize.progress import say


@dataclass(frozen=True)
class View:
    """One pass over an image: resized to `size`, perhaps mirrored, padded right and below to the grid, and tiled."""

    size: Size
    mirrored: bool
    grid: TileGrid
    run: Callable[[Sequence[Window]], list[Any]]
    """`Task.decode` for windows of the grid."""
    at_once: int = 1
    """How many windows `run` works on side by side. Above one, mergers ask for whole rows of tiles."""
    is_blank: Callable[[Window], bool] = lambda window: False
    """Whether a window of the grid shows only nodata, so that it need not be run."""
    expect: Callable[[Sequence[Window]], None] = lambda windows: None
    """Told the windows that will be run next, in order, so that they can be read ahead."""
    room: int | None = None
    """The bytes that the merger may hold for all of the image's views together. None: no limit."""
    count_results: Callable[[int, float], None] = lambda held, done: None
    """Told the bytes of the image's points or objects so far, and the share of the image that is done. It raises if
    they do not fit the memory."""
    object_limit: Callable[[Size], ObjectLimit | None] = lambda size: None
    """The network's, for a window of this size."""
    rerun: Callable[[Window, int], Any] = lambda window, factor: None
    """`Task.decode` for one window of any size, with the network's limits on objects multiplied by a factor."""
    warn: Callable[[str], None] = say
    """The predictor's prints each message once, however many images it applies to."""

    def frame_to(self, size: Size) -> Transform:
        """From the grid's coordinates to those of the upright image at `size`."""
        working = Transform.identity(self.size)
        return (working.flip() if self.mirrored else working).resize(size)
