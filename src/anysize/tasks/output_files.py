"""The files that one image or one stack is written to. A task's writer fills them plane by plane."""

import json
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from anysize.formats.geojson import write_features
from anysize.geometry import Size, Window
from anysize.io.atomic import report_write_errors
from anysize.io.output_record import OUTLINES_ENDING, OVERLAY_ENDING, SCORES_ENDING, STACK_OVERLAY_ENDING, Role
from anysize.io.write import RasterSpec, Write, fits_png, raster_writer, write_jpeg
from anysize.io.write_metadata import make_sidecars, resize_georeference, resize_spacing
from anysize.io.write_stack import StackWriter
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

    @property
    def is_stack(self) -> bool:
        return self.frames * self.slices > 1

    @property
    def raster_endings(self) -> list[str]:
        """The endings that its mask or id raster may get, with the likeliest first."""
        return [".png", ".tif"] if self.is_picture and not self.is_stack else [".tif"]

    @property
    def overlay_ending(self) -> str:
        return STACK_OVERLAY_ENDING if self.is_stack else OVERLAY_ENDING


class OutputFiles(ExitStack):
    """The outputs of one series, whose names are `stem` plus an ending. They are complete after `finish`.

    Planes arrive in order, by time and then by depth. A plane may be written again until `next_plane` is called.
    """

    def __init__(self, stem: Path, series: Series) -> None:
        super().__init__()
        self._stem, self.series = stem, series
        self.object_count = 0
        """The number of objects in the earlier planes. Ids continue from it, so that each is unique in the stack."""
        self._plane = 0
        self._files: dict[Path, Role] = {}
        self._georeferences: dict[Path, Georeference | None] = {}
        self._stacks: dict[Path, StackWriter] = {}
        self._features: IO[str] | None = None

    def next_plane(self) -> None:
        self._plane += 1

    def open_labels(
        self, role: Role, image: Raster, channels: int, dtype: np.dtype, *, tiff: bool = False, **metadata: Any
    ) -> AbstractContextManager[Write]:
        """Open the mask or the id raster of a plane, with its image's size, position and calibration."""
        ending = self.series.raster_endings[0] if not tiff and fits_png(image.size, dtype) else ".tif"
        spec = RasterSpec(image.size, channels, dtype, image.georeference, image.spacing, **metadata)
        return self._open_raster(ending, role, spec)

    def open_scores(self, image: Raster, names: Sequence[str]) -> AbstractContextManager[Write]:
        """Open the scores of a plane, with a float32 band for each name and NaN as nodata."""
        nodata = np.nan if image.may_have_nodata else None
        spec = RasterSpec(image.size, len(names), np.float32, image.georeference, image.spacing, nodata, None, names)
        return self._open_raster(SCORES_ENDING, "view", spec)

    def write_overlay(self, image: Raster, picture: np.ndarray) -> None:
        """Write the (h, w, 3) overlay of a plane, which may be smaller than its image."""
        size: Size = picture.shape[0], picture.shape[1]
        georeference = resize_georeference(image.georeference, image.size, size)
        if not self.series.is_stack:
            write_jpeg(self._add_file(OVERLAY_ENDING, "view", georeference), picture)
            return
        spec = RasterSpec(size, 3, np.uint8, georeference, resize_spacing(image.spacing, image.size, size))
        with self._open_raster(STACK_OVERLAY_ENDING, "view", spec) as write:
            write(Window.of(size), picture)

    def add_features(self, role: Role, image: Raster, features: Iterable[dict[str, Any]]) -> None:
        """Add a plane's features to the GeoJSON file. Do this last, since it cannot be repeated."""
        path = self._add_file(OUTLINES_ENDING, role, image.georeference)
        with report_write_errors(path):
            if self._features is None:
                self._features = self.enter_context(TemporaryFile("w+", encoding="ascii", dir=path.parent))  # noqa: SIM115
            self._features.writelines(f"{json.dumps(feature)}\n" for feature in features)

    def finish(self) -> dict[Path, Role]:
        """Complete the files, and return them with their roles."""
        for stack in self._stacks.values():
            stack.finish()
        for path, georeference in self._georeferences.items():
            if self._features is not None and path.name.endswith(OUTLINES_ENDING):
                self._features.seek(0)
                write_features(path, map(json.loads, self._features), georeference)
            for name, content in make_sidecars(path.name, georeference).items():
                with report_write_errors(path):
                    path.with_name(name).write_bytes(content)
                self._files[path.with_name(name)] = "sidecar"
        return self._files

    def _add_file(self, ending: str, role: Role, georeference: Georeference | None) -> Path:
        path = Path(f"{self._stem}{ending}")
        self._files[path], self._georeferences[path] = role, georeference
        return path

    def _open_raster(self, ending: str, role: Role, spec: RasterSpec) -> AbstractContextManager[Write]:
        path = self._add_file(ending, role, spec.georeference)
        if not self.series.is_stack:
            return raster_writer(path, **spec._asdict())
        if path not in self._stacks:
            self._stacks[path] = StackWriter(path, self.series.frames, self.series.slices, self.series.frame_interval)
            self.callback(self._stacks[path].close)
        return self._stacks[path].open_plane(self._plane, spec)
