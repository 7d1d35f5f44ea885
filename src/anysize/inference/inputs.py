"""One input of a prediction: the images in its source, and how they are opened for a model."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from anysize.errors import InputError
from anysize.inference.predictor import Predictor
from anysize.io.band_groups import BandGroup, group_band_files
from anysize.io.open import is_tiff, list_refs, open_source
from anysize.io.output_record import files_digest
from anysize.io.pictures import PictureSource
from anysize.io.slices import ZStack
from anysize.io.source import ImageRef
from anysize.io.video import DamagedFrameError, VideoSource
from anysize.io.views import load_if_small
from anysize.plan.plan import Plan
from anysize.structures.raster import Raster
from anysize.tasks.output_files import Series

T = TypeVar("T")

_SAMPLED_PLANES = 5


@dataclass(frozen=True)
class Input:
    """A still image, a stack, a video, a file with several positions, or the files of one image's bands."""

    path: Path
    files: Sequence[Path]
    """All the files that it is read from."""
    refs: Sequence[ImageRef]
    series: Sequence[Series]
    error: InputError | None = None
    """Why it cannot be read. It then has no `refs`."""
    sequence: str | None = None
    """If it is one frame of a sequence of files, the name of the first."""

    @classmethod
    def inspect(cls, path: Path, plan: Plan, group: BandGroup | None = None) -> "Input":
        """Read the header of the file `path`, or of the `group` that starts with it.

        An error is kept, so that it is reported when the input's turn comes.
        """
        band_files = () if group is None else group.files
        try:
            if group is not None:
                group.check_complete()
            refs = list_planes(path, band_files, plan)
            source = open_source(path, refs[0].axes, band_files)
            files = source.list_files()
            if isinstance(source, VideoSource):
                return cls(path, files, refs, [Series(len(refs), frame_interval=source.frame_interval, video=path)])
            is_picture = isinstance(open_source(path) if band_files else source, PictureSource)
            # Only other files can put a picture on the map, so most pictures need not be decoded here.
            georeference = None if is_picture and len(files) == max(len(band_files), 1) else source.georeference
            interval = None if refs[-1].t is None else source.frame_interval
        except InputError as error:
            return cls(path, band_files or [path], [], [Series(is_picture=not is_tiff(path))], error)
        series = [Series(*count_planes(planes), is_picture, georeference, interval) for planes in group_by_series(refs)]
        return cls(path, files, refs, series)

    @cached_property
    def digest(self) -> str:
        return files_digest(self.files)

    def name_series(self, index: int) -> str:
        """Return the text that follows the stem in the names of a series' outputs."""
        count = len(self.series)
        return f".series{index:0{len(str(count - 1))}}" if count > 1 else ""


def find_band_groups(paths: Iterable[Path], plan: Plan) -> list[BandGroup]:
    """Find the files that are the bands of one image. Files that the model can read one by one stay apart."""
    spec = plan.input
    picks_bands = plan.data.bands or (spec.channels > 1 and any(spec.band_names))
    groups = group_band_files(paths, None if picks_bands else spec.file_bands or spec.channels)

    def is_whole_image(path: Path) -> bool:
        try:
            count = len(open_source(path, plan.data.axes).bands)
        except InputError:
            return False
        return count > 1 and (count in (spec.channels, spec.file_bands) or spec.channels in (1, 3))

    return [group for group in groups if group.is_declared or not is_whole_image(group.files[0])]


def list_planes(path: Path, band_files: Sequence[Path], plan: Plan) -> Sequence[ImageRef]:
    """List the images of an input in order. Raise an InputError that names the choices if its pages are in doubt."""
    # A grey or RGB model takes both kinds of image, so only another band count shows that pages are bands.
    bands = None if plan.input.channels in (1, 3) else plan.input.file_bands or plan.input.channels
    return list_refs(path, plan.data.axes, band_files, bands=bands)


def group_by_series(refs: Sequence[ImageRef]) -> list[Sequence[ImageRef]]:
    if refs and refs[0].series == refs[-1].series:
        return [refs]
    return [list(planes) for _, planes in groupby(refs, lambda ref: ref.series)]


def count_planes(refs: Sequence[ImageRef]) -> tuple[int, int]:
    """Return the numbers of time points and of slices in one series."""
    return (refs[-1].t or 0) + 1, (refs[-1].z or 0) + 1


def sample_planes(planes: Sequence[T]) -> list[T]:
    """Return a few evenly spread planes, from which the units of a whole stack are decided."""
    count = min(len(planes), _SAMPLED_PLANES)
    return [planes[(2 * index + 1) * len(planes) // (2 * count)] for index in range(count)]


class PlaneReader:
    """Opens the planes of one source with the model's bands and units."""

    def __init__(self, refs: Sequence[ImageRef], predictor: Predictor) -> None:
        first = refs[0]
        self._source, self._predictor = open_source(first.path, first.axes, first.band_files), predictor
        self._series = {planes[0].series: planes for planes in group_by_series(refs)}
        self._preparers: dict[int, Callable[[Raster], Raster]] = {}
        self._stacks: dict[ImageRef, ZStack] = {}

    def open(self, ref: ImageRef) -> Raster:
        spec, first = self._predictor.plan.input, ref._replace(z=0)
        if ref.z is None or not spec.context:
            return self._open_plane(ref)
        if first not in self._stacks:
            depth = count_planes(self._series[ref.series])[1]
            self._stacks = {first: ZStack(lambda z: self._open_plane(ref._replace(z=z)), depth, spec, spec.slices)}
        return self._stacks[first].open(ref.z)

    def _open_plane(self, ref: ImageRef) -> Raster:
        planes = self._series[ref.series]
        if len(planes) == 1:
            return self._predictor.prepare(self._source.open(ref), ref.path)
        if (prepare := self._preparers.get(ref.series)) is None:
            prepare = self._predictor.make_preparer(self._open_sample(planes), ref.path)
            self._preparers = {ref.series: prepare}
        image = prepare(self._source.open(ref))
        # A frame is converted once, and on the thread that decodes it.
        return load_if_small(image) if isinstance(self._source, VideoSource) else image

    def _open_sample(self, planes: Sequence[ImageRef]) -> list[Raster]:
        if not isinstance(self._source, VideoSource):
            return [self._source.open_stored(plane).render() for plane in sample_planes(planes)]
        # Keyframes need no other frames to be decoded. Further ones are tried only if the first few are damaged.
        keyframes, sample = self._source.index.first_frames.tolist(), list[Raster]()
        for number, frame in enumerate([*sample_planes(keyframes), *keyframes]):
            if sample and number >= min(len(keyframes), _SAMPLED_PLANES):
                return sample
            with suppress(DamagedFrameError):
                sample.append(self._source.open(planes[min(frame, len(planes) - 1)]))
        if not sample:
            raise InputError("all frames are damaged", "Copy or export the video again.", self._source.path)
        return sample
