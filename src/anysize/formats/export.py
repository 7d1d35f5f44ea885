"""The contract for writing predictions in another program's format, which `--format` asks for.

An exporter works in two stages, so that nothing larger than one entry has to be in memory. It encodes each plane as
entries of JSON, which are spooled to disk. From those it writes the files of each image, stack or video, and at the end
of a job the tables that all inputs in the output folder share.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from anysize.geometry import Window
from anysize.io.output_record import PredictedPlane
from anysize.structures import Labels, Schema
from anysize.structures.raster import Georeference, Raster
from anysize.structures.traits import INSTANCE, KEYPOINTS, SEMANTIC, TaskTraits


class LabelBlock(Protocol):
    """The N parts of regions in one window. `labels` (h, w) is 1 + the index of the part at each pixel, or 0."""

    @property
    def window(self) -> Window: ...
    @property
    def labels(self) -> np.ndarray: ...
    @property
    def classes(self) -> np.ndarray: ...
    @property
    def ids(self) -> np.ndarray:
        """(N,) the number of each part's region, from 1."""

    @property
    def is_last(self) -> np.ndarray:
        """(N,) bool, true if no later block has a part of the region."""


class ImageResult(NamedTuple):
    """The prediction for one plane. Its objects are those that count, and no two of their masks share a pixel."""

    image: Raster
    labels: Labels
    plane: PredictedPlane
    ids: np.ndarray | None = None
    """(N,) the number of each object in the other outputs. By default they count from 1."""
    rows: Callable[[], Iterable[dict[str, Any]]] | None = None
    """Gives the measurements of each object, in their order, or of each region."""
    regions: Callable[[], Iterable[LabelBlock]] | None = None
    """Gives the connected regions of `labels.semantic`."""


class EncodedPlane(NamedTuple):
    """One plane, as it is read back from the spool."""

    name: str
    """The name of its input."""
    plane: PredictedPlane
    entries: Callable[[], Iterator[Any]]
    """Gives what `Exporter.encode` yielded. It may be called several times."""


class SeriesShape(Protocol):
    """What is known of an image, a stack or a video before it is predicted."""

    @property
    def frames(self) -> int: ...
    @property
    def slices(self) -> int: ...
    @property
    def is_stack(self) -> bool: ...
    @property
    def georeference(self) -> Georeference | None: ...


class Destination(NamedTuple):
    """Where the files of one image, stack or video go."""

    stem: Path
    """The files are staged under another name than they get in the end, so their content must not mention it."""
    series: SeriesShape
    input_path: str
    """The path of the input, relative to the folder in which the files end up."""

    def path(self, ending: str) -> Path:
        return Path(f"{self.stem}{ending}")


class Exporter(ABC):
    """Writes one format. It keeps no state, so that inputs can be skipped or divided among ranks."""

    name: ClassVar[str]
    """The value of `--format`."""
    tasks: ClassVar[tuple[TaskTraits, ...]] = SEMANTIC, INSTANCE, KEYPOINTS
    tables: ClassVar[tuple[str, ...]] = ()
    """The names of the files that all inputs share. One that ends in a slash is a folder of such files."""
    needs_tracks: ClassVar[bool] = False

    def __init__(self, schema: Schema, task: TaskTraits) -> None:
        self.schema, self.task = schema, task

    def explain_refusal(self, series: SeriesShape) -> str | None:
        """Return why the format cannot describe this input, if it cannot. The job then predicts nothing."""
        return None

    def endings(self, series: SeriesShape) -> list[str]:
        """Return what follows the stem in the name of each file of a series. It may have a folder, as `_RES/a.txt`."""
        return []

    @abstractmethod
    def encode(self, result: ImageResult) -> Iterable[Any]:
        """Yield the entries of one plane, such as one for each object. Each must be convertible to JSON."""

    def write_series(self, planes: Sequence[EncodedPlane], destination: Destination) -> None:  # noqa: B027
        """Write the files that `endings` names, or some of them. The planes are in order, by time and then by depth."""

    def write_tables(self, planes: Sequence[EncodedPlane], folder: Path) -> None:  # noqa: B027
        """Write the files that `tables` names, or some of them, for all planes in the output folder."""


class StillImageExporter(Exporter):
    """Writes a format that cannot say which plane of a file is labelled."""

    def explain_refusal(self, series: SeriesShape) -> str | None:
        return "it describes single images, and not the planes of a stack or a video" if series.is_stack else None
