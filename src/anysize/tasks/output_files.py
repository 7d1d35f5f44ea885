"""The files that one image or one stack is written to. A task's writer fills them plane by plane."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from anysize.geometry import Size, Window
from anysize.io.atomic import report_write_errors
from anysize.io.output_record import (
    OVERLAY_ENDING,
    SCORES_ENDING,
    STACK_OVERLAY_ENDING,
    VIDEO_OVERLAY_ENDING,
    Role,
)
from anysize.io.spools import Spools
from anysize.io.video import VideoSource
from anysize.io.write import RasterSpec, Write, fits_png, raster_writer, write_jpeg
from anysize.io.write_metadata import make_sidecars, resize_georeference, resize_spacing
from anysize.io.write_stack import StackWriter
from anysize.io.write_video import VideoWriter
from anysize.structures.raster import Georeference, Quantity, Raster


class Series(NamedTuple):
    """One image or stack of an input: what is known about it before it is predicted."""

    frames: int = 1
    slices: int = 1
    is_picture: bool = False
    """Whether it is stored in a format such as PNG or JPEG. Its mask is then a PNG, and otherwise a TIFF."""
    georeference: Georeference | None = None
    frame_interval: Quantity | None = None
    """A file may declare this without a pixel size."""
    video: Path | None = None
    """The file, if it is a video."""
    position: int | None = None
    sequence_length: int = 0
    """If the input is one frame of a sequence of files, its position there and the number of files."""

    @property
    def is_video(self) -> bool:
        return self.video is not None

    @property
    def is_in_sequence(self) -> bool:
        return self.position is not None

    @property
    def is_last(self) -> bool:
        """Whether no further file of a sequence follows."""
        return self.position is None or self.position == self.sequence_length - 1

    @property
    def is_stack(self) -> bool:
        return self.frames * self.slices > 1

    @property
    def raster_endings(self) -> list[str]:
        """The endings that its mask or id raster may get, with the likeliest first."""
        return [".png", ".tif"] if self.is_picture and not self.is_stack else [".tif"]

    @property
    def overlay_ending(self) -> str:
        if self.is_video:
            return VIDEO_OVERLAY_ENDING
        return STACK_OVERLAY_ENDING if self.is_stack else OVERLAY_ENDING


class Stateful(Protocol):
    """An object that a resumed job restores. Its state has JSON values and NumPy arrays, nested in any way."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


S = TypeVar("S", bound=Stateful)


class SeriesState:
    """What lasts from plane to plane of a stack or a video, and from file to file of a sequence."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._saved = dict(saved or {})
        self._kept: dict[str, Any] = {}

    def keep(self, name: str, make: Callable[[], S]) -> S:
        if name not in self._kept:
            self._kept[name] = make()
            if name in self._saved:
                self._kept[name].load_state_dict(self._saved.pop(name))
        return self._kept[name]

    def state_dict(self) -> dict[str, Any]:
        return self._saved | {name: kept.state_dict() for name, kept in self._kept.items()}


class _Count:
    value = 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"]


class OutputFiles(Spools):
    """The outputs of one series, whose names are `stem` plus an ending. They are complete after `finish`.

    Planes arrive in order, by time and then by depth. A plane may be written again until `next_plane` is called.
    `name` is the input's name in the tables, and `input_path` its path from the folder in which the outputs end up.
    """

    def __init__(
        self, stem: Path, series: Series, state: SeriesState | None = None, name: str = "", input_path: str = ""
    ) -> None:
        super().__init__(stem)
        self.stem, self.series, self.name, self.input_path = stem, series, name, input_path
        self._state = state or SeriesState()
        self._plane = 0
        self._files: dict[Path, Role] = {}
        self._georeferences: dict[Path, Georeference | None] = {}
        self._stacks: dict[Path, StackWriter] = {}
        self._video: VideoWriter | None = None
        self._picture: np.ndarray | None = None

    @property
    def object_count(self) -> int:
        """The number of objects in the earlier planes. Ids continue from it, so that each is unique in the stack."""
        return self.keep("objects", _Count).value

    @object_count.setter
    def object_count(self, count: int) -> None:
        self.keep("objects", _Count).value = count

    def keep(self, name: str, make: Callable[[], S]) -> S:
        """Return the one object of this name for the series or its sequence. A resumed job gets it back as it was."""
        return self._state.keep(name, make)

    def spool(self, name: str) -> IO[bytes]:
        """Return a file to append to and to read back. A resumed job gets it back as it was."""
        return self.open(name)

    def next_plane(self, count: int = 1) -> None:
        """Move on by `count` planes. Those that were not written stay empty."""
        if self._video is not None and self._picture is not None:
            self._video.write(self._plane, self._picture)
        self._plane, self._picture = self._plane + count, None

    def open_labels(
        self, role: Role, image: Raster, channels: int, dtype: np.dtype, *, tiff: bool = False, **metadata: Any
    ) -> AbstractContextManager[Write]:
        """Open the mask or the id raster of a plane, with its image's size, position and calibration."""
        ending = self.series.raster_endings[0] if not tiff and fits_png(image.size, dtype) else ".tif"
        spec = RasterSpec(image.size, channels, dtype, image.georeference, image.spacing, **metadata)
        # ImageJ cannot read tiles, so ids are stored as a stack is, unless they are for a GIS.
        return self._open_raster(ending, role, spec, in_strips=role == "ids" and ending == ".tif" and not tiff)

    def open_scores(self, image: Raster, names: Sequence[str]) -> AbstractContextManager[Write]:
        """Open the scores of a plane, with a float32 band for each name and NaN as nodata."""
        nodata = np.nan if image.may_have_nodata else None
        spec = RasterSpec(image.size, len(names), np.float32, image.georeference, image.spacing, nodata, None, names)
        return self._open_raster(SCORES_ENDING, "view", spec)

    def write_overlay(self, image: Raster, picture: np.ndarray) -> None:
        """Write the (h, w, 3) overlay of a plane, which may be smaller than its image."""
        if self.series.video is not None:
            if self._video is None:
                path, index = self.add_file(VIDEO_OVERLAY_ENDING, "view"), VideoSource(self.series.video).index
                self._video = self.keep("overlay", lambda: VideoWriter(path, index, self.spool("overlay")))
                self.callback(self._video.close)
            self._picture = picture
            return
        size: Size = picture.shape[0], picture.shape[1]
        georeference = resize_georeference(image.georeference, image.size, size)
        if not self.series.is_stack:
            write_jpeg(self._add_file(OVERLAY_ENDING, "view", georeference), picture)
            return
        spec = RasterSpec(size, 3, np.uint8, georeference, resize_spacing(image.spacing, image.size, size))
        with self._open_raster(STACK_OVERLAY_ENDING, "view", spec) as write:
            write(Window.of(size), picture)

    def finish(self) -> dict[Path, Role]:
        """Complete the files, and return them with their roles."""
        self.next_plane()
        if self._video is not None:
            self._video.finish()
        for stack in self._stacks.values():
            stack.finish()
        for path, georeference in self._georeferences.items():
            for name, content in make_sidecars(path.name, georeference).items():
                with report_write_errors(path):
                    path.with_name(name).write_bytes(content)
                self._files[path.with_name(name)] = "sidecar"
        return self._files

    def add_file(self, ending: str, role: Role) -> Path:
        """Return the path of a further output, which the caller writes."""
        path = Path(f"{self.stem}{ending}")
        self._files[path] = role
        return path

    def _add_file(self, ending: str, role: Role, georeference: Georeference | None) -> Path:
        path = self.add_file(ending, role)
        self._georeferences[path] = georeference
        return path

    def _open_raster(
        self, ending: str, role: Role, spec: RasterSpec, *, in_strips: bool = False
    ) -> AbstractContextManager[Write]:
        path = self._add_file(ending, role, spec.georeference)
        if not (self.series.is_stack or in_strips):
            return raster_writer(path, **spec._asdict())
        if path not in self._stacks:
            self._stacks[path] = StackWriter(
                path, self, self.series.frames, self.series.slices, self.series.frame_interval
            )
        return self._stacks[path].open_plane(self._plane, spec)
