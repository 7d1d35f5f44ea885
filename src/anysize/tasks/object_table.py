"""The rows of `objects.csv` and `summary.csv`, for the objects of a plane or a volume, or for a mask's regions."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from anysize.analysis.measurements import INTENSITIES, Columns, Measurer, describe_areas, describe_volumes, name_bands
from anysize.analysis.sums import Sums
from anysize.geometry import Window
from anysize.io.calibration import Calibration
from anysize.io.disk_copy import ScratchRaster
from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.tasks.ranking import RANKING_COLUMNS, rank_summary_rows
from anysize.tasks.writer import Lines, SpooledLines, list_plane_columns, write_csv
from anysize.tiling.regions import Regions, find_background

if TYPE_CHECKING:
    from pandas import DataFrame

OBJECT_TABLES = OBJECTS_FILE, SUMMARY_FILE = "objects.csv", "summary.csv"
_POSITION = ("area", "x", "y", "left", "top", "width", "height")
_FIRST_COLUMNS = ("id", "class", "score", *_POSITION, "map_x", "map_y")
_AXES = ("axis_major_length", "axis_minor_length")
_AREA_SHAPE = ("calibrated_area", "perimeter", *_AXES, "feret_diameter_max", "solidity", "touches_border")
_VOLUME_SHAPE = ("calibrated_volume", *_AXES, "axis_middle_length", "touches_border", "z", "first_z", "depth")
_WHOLE_NUMBERS = ("area", "left", "top", "width", "height", "first_z", "depth")
_DIGITS = 8
_VALUES_AT_ONCE = 1 << 17


class ObjectTable:
    """The measurements of one image's `count` objects. A long table is kept on disk."""

    def __init__(self, image: Raster, schema: Schema, count: int, *, is_volume: bool = False) -> None:
        self._georeference, self._schema, self._is_volume = image.georeference, schema, is_volume
        self.calibration = Calibration.of(image).for_volumes() if is_volume else Calibration.of(image)
        self.bands = name_bands(image)
        intensities = [f"{name}_{band}" for band in self.bands for name in INTENSITIES]
        self._names = ["class", *_POSITION, *(_VOLUME_SHAPE if is_volume else _AREA_SHAPE), *intensities]
        self._values = ScratchRaster((count, len(self._names)), np.float64)
        self._by_class = np.zeros((3, len(schema.classes)))
        self.given: Columns = {}
        """The columns that are not measured, such as `id` and `score`. The ids count from 1 if they are not given."""
        self.valid_area = 0, 0.0
        """How much of the image has data, in pixels and calibrated."""

    def __len__(self) -> int:
        return self._values.size[0]

    def add(self, rows: np.ndarray, columns: Columns) -> None:
        """Store the measurements of the objects in `rows`."""
        self._values.write_rows(rows, np.stack([columns[name] for name in self._names], axis=1))
        for totals, name in zip(self._by_class, (None, "area", self._size_name), strict=True):
            totals += np.bincount(columns["class"], columns[name] if name else None, len(totals))

    @property
    def _size_name(self) -> str:
        return "calibrated_volume" if self._is_volume else "calibrated_area"

    def _read(self, start: int, stop: int) -> Columns:
        values = self._values.read(Window(start, 0, stop - start, len(self._names)))[:, :, 0]
        columns = dict(zip(self._names, values.T, strict=True))
        first = {"id": np.arange(start, stop) + 1, "score": np.full(len(values), np.nan)}
        first["class"] = np.array(self._schema.names, object)[columns.pop("class").astype(np.intp)]
        if self._georeference is not None:
            places = self._georeference.to_map(np.stack([columns["x"], columns["y"]], axis=1) + 0.5)
            first["map_x"], first["map_y"] = places.T
        for name, column in columns.items():
            if name in _WHOLE_NUMBERS:
                columns[name] = column.astype(np.int64)
            elif name == "touches_border":
                columns[name] = column.astype(bool)
            elif not name.startswith(("min_", "max_")):
                columns[name] = column.round(2) if name in ("x", "y", "z") else _round(column)
        given = {name: column[start:stop] for name, column in self.given.items()}
        columns = first | given | {"unit": np.full(len(values), self.calibration.unit, object)} | columns
        return {name: columns[name] for name in _FIRST_COLUMNS if name in columns} | columns

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield each object's row, with None for a missing value. The centre of the top left pixel is (0, 0)."""
        step = max(_VALUES_AT_ONCE // len(self._names), 1)
        for start in range(0, len(self), step):
            columns = self._read(start, min(start + step, len(self)))
            for values in zip(*map(_to_list, columns.values()), strict=True):
                yield dict(zip(columns, values, strict=True))

    def to_frame(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame(self._read(0, len(self)))

    def summarise(self) -> dict[str, Any]:
        """Return the image's row of `summary.csv`: totals for all classes but the background, and then for each."""
        pixels, calibrated = self.valid_area
        row: dict[str, Any] = {"unit": self.calibration.unit, "image_area": pixels}
        row[f"image_{self._size_name}"] = float(_round(np.array(calibrated)))
        names, background = np.array(self._schema.names, object), find_background(self._schema)
        groups = {f"_{name}": names == name for index, name in enumerate(names) if index != background}
        for ending, chosen in ({"": np.ones(len(names), bool)} | groups).items():
            count, area, size = self._by_class[:, chosen].sum(axis=1)
            size, share = _round(np.array([size, size / calibrated if calibrated else 0])).tolist()
            values = {"count": int(count), "area": int(area), self._size_name: size, "area_share": share}
            row |= {name + ending: value for name, value in values.items()}
        return row

    def lines(self) -> Lines:
        """Return what `write_object_tables` reads. The columns are listed so that an image without objects has them."""
        columns, summary = json.dumps(list(self._read(0, 0))), json.dumps(self.summarise())
        return {"columns": [columns], "summary": [summary], "rows": map(json.dumps, self.rows())}


def _round(values: np.ndarray) -> np.ndarray:
    """Round to `_DIGITS` significant digits, but keep all before the decimal point."""
    magnitudes = np.log10(np.abs(values), where=np.abs(values) > 0, out=np.zeros_like(values))
    factors = 10 ** (_DIGITS - 1 - np.floor(magnitudes)).clip(0, 22)
    return np.round(values * factors) / factors


def _to_list(column: np.ndarray) -> list[Any]:
    if column.dtype.kind == "f" and (is_missing := ~np.isfinite(column)).any():
        column = column.astype(object)
        column[is_missing] = None
    return column.tolist()


def _list_given(objects: Objects, ids: np.ndarray, extra: Columns | None) -> Columns:
    scores = {} if objects.scores is None else {"score": objects.scores.astype(np.float64).round(4)}
    return {"id": ids} | scores | (extra or {})


def measure_plane(
    objects: Objects, ids: np.ndarray, image: Raster, schema: Schema, extra: Columns | None = None
) -> ObjectTable:
    """Measure objects that do not overlap. `ids` and the `extra` columns are (N,). The rows keep the objects' order."""
    table = ObjectTable(image, schema, len(objects))
    measurer = Measurer(image, table.calibration)
    for sums in measurer.sum_objects(objects):
        table.add(sums.keys, describe_areas(sums, table.calibration, table.bands))
    table.given, table.valid_area = _list_given(objects, ids, extra), measurer.valid_area
    return table


def measure_regions(regions: Regions, image: Raster, schema: Schema) -> ObjectTable:
    """Measure the connected regions of a semantic prediction. The rows are in the order of their ids."""
    table = ObjectTable(image, schema, regions.count)
    measurer = Measurer(image, table.calibration)
    for sums in measurer.sum_regions(regions):
        table.add(sums.keys, describe_areas(sums, table.calibration, table.bands))
    table.valid_area = measurer.valid_area
    return table


class VolumeTable:
    """Collects the slices of one volume, in which an object has the same id, class and score in every slice."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._slices: dict[int, tuple[list[Sums], Columns, tuple[int, float]]] = {}

    def add(self, objects: Objects, ids: np.ndarray, image: Raster, z: int, extra: Columns | None = None) -> None:
        """Add a slice, even if it has no objects. They must not overlap. Adding it again replaces it."""
        measurer = Measurer(image, Calibration.of(image).for_volumes(), z)
        parts = [
            replace(sums, keys=ids[sums.keys], outline=np.empty((0, 3), np.int64))
            for sums in measurer.sum_objects(objects)
        ]
        self._slices[z], self._image = (parts, _list_given(objects, ids, extra), measurer.valid_area), image

    def finish(self) -> ObjectTable:
        """Return a row for each object, by ascending id."""
        parts, given, valid_areas = zip(*self._slices.values(), strict=True)
        columns = {name: np.concatenate([columns[name] for columns in given]) for name in given[0]}
        firsts = np.unique(columns["id"], return_index=True)[1]
        table = ObjectTable(self._image, self._schema, len(firsts), is_volume=True)
        if len(firsts):
            sums, slices = Sums.merge(list(chain(*parts))), range(min(self._slices), max(self._slices) + 1)
            table.add(np.arange(len(sums)), describe_volumes(sums, table.calibration, table.bands, slices))
        pixels, calibrated = zip(*valid_areas, strict=True)
        table.given = {name: column[firsts] for name, column in columns.items()}
        table.valid_area = sum(pixels), sum(calibrated) * (table.calibration.step or 1)
        return table


def write_object_tables(planes: Sequence[SpooledLines], folder: Path) -> list[Path]:
    """Write both tables. They have each column that any input has."""
    return [_write_objects(planes, folder / OBJECTS_FILE), _write_summary(planes, folder / SUMMARY_FILE)]


def _write_objects(planes: Sequence[SpooledLines], path: Path) -> Path:
    listed = (names for part in planes for names in chain(part.read("columns"), islice(part.read("rows"), 1)))
    columns = _join_names([_FIRST_COLUMNS, list_plane_columns(planes)], listed)

    def list_rows() -> Iterator[list[Any]]:
        for part in planes:
            position = part.plane.columns
            yield from ([part.name, *map((position | row).get, columns)] for row in part.read("rows"))

    return write_csv(path, ["image", *columns], list_rows())


def _write_summary(planes: Sequence[SpooledLines], path: Path) -> Path:
    def list_rows() -> Iterator[dict[str, Any]]:
        for part in planes:
            for row in part.read("summary"):
                # A volume's row is stored with its last slice.
                position = part.plane.columns | ({"z": None} if "calibrated_volume" in row else {})
                yield {"image": part.name} | position | row

    columns = _join_names([["image"], list_plane_columns(planes)], list_rows())
    pairs = zip(list_rows(), rank_summary_rows(planes), strict=True)
    return write_csv(path, [*columns, *RANKING_COLUMNS], ([*map(row.get, columns), *rank] for row, rank in pairs))


def _join_names(*groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for names in group for name in names))
