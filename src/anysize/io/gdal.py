"""Images whose pixels GDAL decodes: JPEG 2000, and the base of VRT files."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.axes import Axes, Plane
from anysize.io.georeference import add_world_file, open_dataset, read_metadata
from anysize.io.memory import ByteCache, cache_bytes
from anysize.io.sidecars import find_sidecars
from anysize.io.source import PlaneRaster, Source, StoredImage, lazy_property, report_read_errors

_MAX_OPEN_DATASETS = 16
_open_datasets: ByteCache[tuple[Any, threading.Lock]] = ByteCache(_MAX_OPEN_DATASETS, lambda _: 1)


class _GdalArray:
    """A (bands, H, W) dataset that is read with NumPy's slices, by one thread at a time."""

    def __init__(self, name: str | Path, driver: str, options: dict[str, str]) -> None:
        self._name, self._driver, self._options, self._key = name, driver, options, object()
        with self.open() as dataset:
            self.shape = dataset.count, dataset.height, dataset.width
            self.dtype = np.result_type(*dataset.dtypes)

    @contextmanager
    def open(self) -> Iterator[Any]:
        import rasterio

        # GDAL's block cache would otherwise grow to 5% of the machine's memory.
        with rasterio.Env(GDAL_CACHEMAX=cache_bytes(), **self._options):
            dataset, lock = _open_datasets.get(
                (os.getpid(), self._key), lambda: (open_dataset(self._name, self._driver), threading.Lock())
            )
            with lock:
                yield dataset

    def __getitem__(self, index: tuple[Any, slice, slice]) -> np.ndarray:
        bands = np.arange(1, self.shape[0] + 1)[index[0]]
        window = Window.between(index[1].start, index[2].start, index[1].stop, index[2].stop)
        if not window.area:
            return np.empty((*bands.shape, *window.size), self.dtype)
        with self.open() as dataset:
            return self._read(dataset, bands.ravel().tolist(), window).reshape(*bands.shape, *window.size)

    def _read(self, dataset: Any, bands: list[int], window: Window) -> np.ndarray:
        ranges = (window.top, window.bottom), (window.left, window.right)
        if len(set(dataset.dtypes)) == 1:
            return dataset.read(bands, window=ranges)
        return np.stack([dataset.read(band, window=ranges) for band in bands])


class _GdalMask(_GdalArray):
    """The mask band of a dataset, which is 0 where there is no data."""

    def _read(self, dataset: Any, bands: list[int], window: Window) -> np.ndarray:
        return dataset.read_masks(bands, window=((window.top, window.bottom), (window.left, window.right)))


class GdalSource(Source):
    """A file that one of GDAL's drivers reads by window."""

    driver: ClassVar[str]
    options: ClassVar[dict[str, str]] = {}
    """GDAL's configuration while the file is opened and read."""

    def _get_dataset_name(self) -> str | Path:
        return self.path

    @lazy_property
    def _array(self) -> _GdalArray:
        array = _GdalArray(self._get_dataset_name(), self.driver, self.options)
        if array.dtype.kind not in "uif":
            raise InputError("its samples are not real numbers", "Save it with integer or float bands.", self.path)
        return array

    def list_files(self) -> list[Path]:
        return [self.path, *find_sidecars(self.path).list_files()]

    def _read_axes(self) -> list[Axes]:
        return [Axes("CYX", self._array.shape)]

    def _read(self, array: int, plane: Plane) -> StoredImage:
        from rasterio.enums import ColorInterp, MaskFlags

        axes = self.arrays[array]
        raster = PlaneRaster(self._array, axes, axes.select(plane), self.path)
        with report_read_errors(self.path), self._array.open() as dataset:
            metadata, colours = read_metadata(dataset), dataset.colorinterp
            has_palette = raster.channels == 1 and colours[0] == ColorInterp.palette
            palette = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3] if has_palette else None
            has_mask = list(dataset.mask_flag_enums[0]) == [MaskFlags.per_dataset]
        add_world_file(metadata, find_sidecars(self.path)).apply_to(raster)
        raster.has_alpha = raster.channels in (2, 4) and colours[-1] == ColorInterp.alpha
        mask = None
        if has_mask:
            mask_array = _GdalMask(self._get_dataset_name(), self.driver, self.options)
            mask = PlaneRaster(mask_array, Axes("TYX", mask_array.shape), (0, slice(None), slice(None)), self.path)
        is_colour = raster.channels >= 3 and colours[0] == ColorInterp.red
        return StoredImage(raster, palette, mask=mask, is_colour=is_colour)


class Jpeg2000Source(GdalSource):
    """A JPEG 2000 file, such as a band of a Sentinel-2 scene."""

    suffixes = frozenset({".jp2"})
    format_names = ("JPEG 2000",)
    driver = "JP2OpenJPEG"

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        return head.startswith((b"\0\0\0\x0cjP  \r\n", b"\xff\x4f\xff\x51"))
