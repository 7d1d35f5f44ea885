"""OME-Zarr stores (versions 0.1 to 0.5): a folder that is one image, with its label images below `labels/`."""

import json
import math
import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from anysize.errors import InputError
from anysize.io.axes import Axes, Plane, guess_axes
from anysize.io.source import PlaneRaster, Source, StoredImage, is_slide_photograph, lazy_property, report_read_errors
from anysize.io.text import parse_json, read_text
from anysize.structures.raster import Quantity, Spacing

_METADATA_FILES = ("zarr.json", ".zattrs", ".zarray", ".zgroup")
_TYPE_LETTERS = {"time": "T", "channel": "C"}


@dataclass(frozen=True, eq=False)
class _ZarrImage:
    levels: list[Path]
    """The folder of each array of the pyramid, beginning with the one that is read."""
    axes: Axes
    steps: dict[str, Quantity]
    """The calibrated step along each axis that has one, by its letter."""
    band_names: tuple[str | None, ...] = ()


class OmeZarrSource(Source):
    """An OME-Zarr image or label image, a plate whose fields are series, or a plain Zarr array."""

    suffixes = frozenset({".zarr"})
    format_names = ("OME-Zarr",)

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        return not head and _find_metadata_file(path) is not None

    @lazy_property
    def _images(self) -> list[_ZarrImage]:
        return _parse_store(self.path.absolute(), _read_version(self.path))

    def list_files(self) -> list[Path]:
        """List the metadata and the chunks at the resolution that is read. Labels are images of their own."""
        with report_read_errors(self.path):
            folders = [image.levels[0] for image in self._images]
        found = {Path(root, name) for folder in folders for root, _, names in os.walk(folder) for name in names}
        files = {self.path / file.relative_to(self.path.absolute()) for file in found}
        return sorted(files | {self.path / name for name in _METADATA_FILES if (self.path / name).is_file()})

    @property
    def frame_interval(self) -> Quantity | None:
        with report_read_errors(self.path):
            return self._images[0].steps.get("T")

    def _read_axes(self) -> list[Axes]:
        return [image.axes for image in self._images]

    def _read(self, array: int, plane: Plane) -> StoredImage:
        image, axes = self._images[array], self.arrays[array]
        raster, *levels = (
            _ZarrPlane(level, Axes(axes.letters, level.shape), axes.select(plane), self.path)
            for level in map(_open_array, image.levels)
            # A level with fewer slices has no counterpart of this plane.
            if all(Axes(axes.letters, level.shape).count(letter) == axes.count(letter) for letter in "PTZC")
        )
        raster.levels, steps = levels, image.steps
        if "X" in steps and "Y" in steps:
            raster.spacing = Spacing(steps["X"], steps["Y"], steps.get("Z"), steps.get("T"))
        raster.band_names = image.band_names if len(image.band_names) == raster.channels else ()
        return StoredImage(raster)


class _ZarrPlane(PlaneRaster):
    @property
    def decode_bytes(self) -> int:
        """A chunk is in memory twice: compressed and decoded."""
        return 2 * math.prod(self._array.chunks) * self.dtype.itemsize


def list_label_images(store: Path) -> list[Path]:
    """List the label images of an OME-Zarr image. Each is a folder that opens like any other mask file."""
    with report_read_errors(store):
        groups = _find_image_groups(store)
        if len(groups) != 1 or not (folder := groups[0] / "labels").is_dir():
            return []
        return [path for path in sorted(folder.iterdir()) if "multiscales" in read_attributes(path)]


def read_attributes(group: Path) -> dict[str, Any]:
    """Return the OME attributes of a Zarr group of either version, or nothing if the folder has none."""
    if (group / "zarr.json").is_file():
        attributes = _read_json(group / "zarr.json").get("attributes", {})
    else:
        attributes = _read_json(group / ".zattrs") if (group / ".zattrs").is_file() else {}
    return attributes.get("ome", attributes)


def _read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def _find_metadata_file(folder: Path) -> Path | None:
    return next((folder / name for name in _METADATA_FILES if (folder / name).is_file()), None)


def _read_version(folder: Path) -> tuple[int, ...]:
    """Return what changes when a group or an array is written again."""
    stat = (_find_metadata_file(folder) or folder).stat()
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _find_image_groups(group: Path, depth: int = 0) -> list[Path]:
    attributes = read_attributes(group)
    if "multiscales" in attributes or depth > 2:
        return [group]
    if "plate" in attributes or "well" in attributes:
        members = attributes["plate"]["wells"] if "plate" in attributes else attributes["well"]["images"]
        children = [group / member["path"] for member in members]
    else:
        # bioformats2raw numbers the series of a file.
        numbered = (path for path in group.iterdir() if path.name.isdecimal() and read_attributes(path))
        children = sorted(numbered, key=lambda path: int(path.name))
    found = [image for child in children for image in _find_image_groups(child, depth + 1)]
    return [image for image in found if not is_slide_photograph(_read_name(image))]


def _read_name(group: Path) -> str:
    return str(read_attributes(group)["multiscales"][0].get("name") or "")


@lru_cache(64)
def _parse_store(store: Path, version: tuple[int, ...]) -> list[_ZarrImage]:
    is_array = (store / ".zarray").is_file()
    if is_array or ((store / "zarr.json").is_file() and _read_json(store / "zarr.json").get("node_type") == "array"):
        return [_ZarrImage([store], guess_axes(_open_array(store).shape), {})]
    if not (groups := _find_image_groups(store)):
        cause = "this Zarr group is not an OME-Zarr image, because it has no `multiscales` attribute"
        raise InputError(cause, "Give the folder of one array in it, or save it as OME-Zarr.", store)
    return [_parse_image(group) for group in groups]


def _parse_image(group: Path) -> _ZarrImage:
    attributes = read_attributes(group)
    multiscale = attributes["multiscales"][0]
    declared = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
    letters = "".join(map(_find_letter, declared))
    datasets = [dataset for dataset in multiscale["datasets"] if _find_metadata_file(group / dataset["path"])]
    shapes = [Axes(letters, _open_array(group / dataset["path"]).shape) for dataset in datasets]
    first = _find_level_of_labelled_image(group, shapes)
    if first is None and datasets[:1] != multiscale["datasets"][:1]:
        cause = f"its array at full resolution, {multiscale['datasets'][0]['path']}, is missing"
        raise InputError(cause, "Copy the whole folder again, with its hidden files.", group)
    first = first or 0
    scales = zip(_read_scale(datasets[first], len(letters)), _read_scale(multiscale, len(letters)), strict=True)
    steps = {
        letter: Quantity(level_scale * image_scale, axis["unit"])
        for letter, axis, (level_scale, image_scale) in zip(letters, declared, scales, strict=True)
        if axis.get("unit") and level_scale * image_scale > 0
    }
    names = tuple(channel.get("label") or None for channel in (attributes.get("omero") or {}).get("channels", []))
    return _ZarrImage([group / dataset["path"] for dataset in datasets[first:]], shapes[first], steps, names)


def _find_letter(axis: dict[str, Any]) -> str:
    name = axis["name"].upper()
    return name if name in tuple("TZCYX") else _TYPE_LETTERS.get(axis.get("type", ""), "Q")


def _find_level_of_labelled_image(group: Path, shapes: list[Axes]) -> int | None:
    """For a label image, find the level that has the size of its image, whose finer levels may have been removed."""
    if group.parent.name != "labels" or "multiscales" not in read_attributes(group.parent.parent):
        return None
    image = _parse_image(group.parent.parent).axes
    matches = (all(shape.count(letter) == image.count(letter) for letter in "YX") for shape in shapes)
    return next((level for level, is_match in enumerate(matches) if is_match), None)


def _read_scale(item: dict[str, Any], count: int) -> list[float]:
    return next((step["scale"] for step in item.get("coordinateTransformations") or [] if "scale" in step), [1] * count)


def _open_array(folder: Path) -> Any:
    return _open_array_version(folder, _read_version(folder), os.getpid())


@lru_cache(64)
def _open_array_version(folder: Path, version: tuple[int, ...], process: int) -> Any:
    import zarr

    for name in ("zarr.json", ".zarray"):
        metadata = _read_json(folder / name) if (folder / name).is_file() else {}
        if "pickle" in json.dumps([metadata.get(key) for key in ("codecs", "compressor", "filters")]).lower():
            cause = "its chunks are pickled, and loading a pickle can run any code"
            raise InputError(cause, "Save it again with an ordinary compressor.", folder)
    array = zarr.open_array(zarr.storage.LocalStore(folder, read_only=True), mode="r")
    if array.dtype.kind not in "buif" or array.ndim < 2:
        raise InputError("the array is not an image of real numbers", "Save it with integer or float bands.", folder)
    return array
