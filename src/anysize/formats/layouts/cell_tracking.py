"""The layout of the Cell Tracking Challenge.

The frame `01/t000.tif` has a computed mask of the cells in `01_ST/SEG/man_seg000.tif` (silver truth). A few frames have
one that people drew in `01_GT/SEG` (gold truth), often of only some cells, or of one slice: `man_seg_000_012.tif`.
`01_GT/TRA` has a small marker in each cell. Results and erroneous masks lie in `01_RES` and `01_ERR_SEG`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.formats.annotations import FindingLog, parsing
from anysize.formats.masks.names import ImageFile, Pair
from anysize.formats.masks.pairing import path_contains
from anysize.formats.rle import RLE, difference, encode_values, union
from anysize.formats.settings import DataSettings
from anysize.geometry import Size, Window
from anysize.io.open import list_refs, open_stored
from anysize.io.source import ImageRef
from anysize.io.text import read_text
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects

_FRAME = re.compile(r"(?P<sequence>.+)/t(?P<frame>\d+)\.\w+", re.IGNORECASE)
_LABELS = re.compile(
    r"(?P<sequence>.+)_(?P<kind>GT/SEG|ST/SEG|GT/TRA)/man_(seg|track)_?(?P<frame>\d+)(_(?P<slice>\d+))?\.\w+",
    re.IGNORECASE,
)
_MIN_COMPLETE = 4
"""Partly labelled frames are left out if at least this many are complete."""
_MAX_UNLABELLED_SHARE = 0.1
"""Complete masks also lack a few marked cells, at the border of the frame."""
_MISSING_CELL_RADII = 1.5
"""How far a cell that has only a marker may reach from it, in radii of the frame's typical cell."""
_Frame = tuple[str, int]


def find_cell_tracking_pairs(
    files: Sequence[ImageFile], settings: DataSettings, log: FindingLog
) -> tuple[list[Pair], list[ImageFile]] | None:
    """Pair the frames with their silver masks, or where a sequence has none with the gold ones.

    Returns the pairs and the masks that have no frame, or None for any other layout. Frames without a mask are
    unlabelled, and never background.
    """
    labels: dict[str, dict[_Frame, list[tuple[ImageFile, str | None]]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        if "/man_" in file.name and (match := _LABELS.fullmatch(file.name)):
            kind = match["kind"].upper()
            if kind == "GT/TRA" or path_contains(file, settings.masks):
                labels[kind][match["sequence"], int(match["frame"])].append((file, match["slice"]))
    matches = ((_FRAME.fullmatch(file.name), file) for file in files if labels and path_contains(file, settings.images))
    frames = {(match["sequence"], int(match["frame"])): file for match, file in matches if match}
    silver, gold, markers = labels["ST/SEG"], labels["GT/SEG"], labels["GT/TRA"]
    if frames.keys().isdisjoint({*silver, *gold}):
        if settings.masks is None and not frames.keys().isdisjoint(markers):
            cause = "the files in TRA mark each cell for tracking, but do not outline it, and there is no SEG folder"
            folder = next(iter(markers.values()))[0][0].path.parent
            raise InputError(cause, "Add the masks in NN_ST/SEG or NN_GT/SEG.", folder)
        return None
    with_silver = {sequence for sequence, _ in silver}
    unused_gold = [mask.name for frame, masks in gold.items() for mask, _ in masks if frame[0] in with_silver]
    if unused_gold:
        message = (
            "The masks in ST/SEG are read, because they outline nearly all cells. Those in GT/SEG are more exact, but "
            "cover few frames and often only some cells; --set data.masks=_GT/SEG reads them."
        )
        log.findings.append(Finding("note", message, tuple(unused_gold)))
    pairs, partial, lone_masks = [], [], []
    chosen = {frame: masks for frame, masks in gold.items() if frame[0] not in with_silver} | silver
    for frame, masks in chosen.items():
        for mask, z in masks:
            if frame not in frames:
                lone_masks.append(mask)
                continue
            pairs.append(_make_pair(frames[frame], mask, z, settings.axes))
            if frame not in silver and frame in markers and _lacks_cells(pairs[-1], markers[frame][0][0]):
                partial.append(pairs[-1])
    return sorted(_drop_partial(pairs, partial, log), key=lambda pair: pair.image.name), lone_masks


def locate_frame(image: Path) -> tuple[Path, int] | None:
    """If an image is a frame that has tracking markers, return their folder and the frame's number."""
    match = _FRAME.fullmatch(image.as_posix())
    if match is None or not _get_marker_file(image).is_file():
        return None
    return _get_marker_file(image).parent, int(match["frame"])


def _get_marker_file(image: Path) -> Path:
    return image.parent.parent / f"{image.parent.name}_GT" / "TRA" / f"man_track{image.name[1:]}"


def read_markers(frame: ImageRef) -> Objects:
    """Return the markers of a frame for which `locate_frame` finds some, with their track ids."""
    path = _get_marker_file(frame.path)
    plane = open_stored(ImageRef(path) if frame.z is None else ImageRef(path, z=frame.z, axes="ZYX"))
    regions = encode_values(plane.raster, 0)
    masks = (CroppedMask(rle.window, rle.decode(rle.window)) for rle in regions.values())
    return replace(Objects.of(masks, np.zeros(len(regions))), track_ids=np.array(list(regions), np.int64))


def list_marker_files(frame: ImageRef) -> list[Path]:
    return [_get_marker_file(frame.path)] if frame.z is None and locate_frame(frame.path) else []


def find_missing_cells(frame: ImageRef, outlined: Sequence[RLE], size: Size) -> RLE | None:
    """Return the background of a flat frame that may show cells without a mask, which a model would learn to miss.

    Even silver masks lack some marked cells. And the challenge labels no cell that lies only in a border of the frame,
    whose width no file states. It is taken to end at the outermost marker, or after a cell's radius.
    """
    if not outlined or not list_marker_files(frame):
        return None
    border = float(np.median([cell.area for cell in outlined]) / np.pi) ** 0.5
    cells, discs, radius = union(list(outlined)), [], _MISSING_CELL_RADII * border
    for marker in read_markers(frame).patches():
        box = marker.window
        border = min(border, box.top, box.left, size[0] - box.bottom, size[1] - box.right)
        if not (cells.decode(marker.window) & marker.mask).any():
            x, y = marker.centre()
            window = Window.between(*(round(edge) for edge in (y - radius, x - radius, y + radius, x + radius)))
            window = window.intersect(Window.of(size))
            rows, columns = np.indices(window.size) + 0.5
            is_inside = np.hypot(columns + window.left - x, rows + window.top - y) < radius
            discs.append(RLE.from_mask(is_inside, window.top, window.left))
    is_border = np.ones(size, bool)
    is_border[Window.of(size).grow(-int(border)).slices] = False
    missing = difference(union([RLE.from_mask(is_border), *discs]), cells)
    return missing if missing.area else None


def read_lineage(image: Path) -> dict[int, int] | None:
    """Return the parent of each track in a frame's sequence that has one, or None if there is no `man_track.txt`."""
    path = _get_marker_file(image).with_name("man_track.txt")
    if not path.is_file():
        return None
    with parsing(path, "Cell Tracking Challenge"):
        rows = [list(map(int, line.split())) for line in read_text(path).splitlines() if line.strip()]
        return {track: parent for track, _, _, parent in rows if parent}


def _make_pair(image: ImageFile, mask: ImageFile, z: str | None, axes: str | None) -> Pair:
    """A file is one time point, so its pages are slices, although it does not declare that."""
    planes: Sequence[ImageRef] = []
    with suppress(InputError):
        planes = list_refs(image.path, axes or "ZYX")
    if len(planes) <= 1:
        return Pair(image, mask)
    ref = planes[0]._replace(z=None if z is None else int(z))
    return Pair(replace(image, ref=ref), mask)


def _lacks_cells(pair: Pair, markers: ImageFile) -> bool:
    """Return whether many of the cells that have a tracking marker are missing from the mask."""
    marked, outlined = set(), set()
    with suppress(InputError):
        planes = [ref for ref in list_refs(markers.path, "ZYX") if pair.image.ref.z in (None, ref.z)]
        for marker_plane, mask_plane in zip(planes, list_refs(pair.mask.path, "ZYX"), strict=False):
            ids, mask = (open_stored(plane).raster.read() for plane in (marker_plane, mask_plane))
            if ids.shape == mask.shape:
                marked.update(np.unique(ids[ids > 0]).tolist())
                outlined.update(np.unique(ids[(ids > 0) & (mask > 0)]).tolist())
    return len(marked - outlined) > _MAX_UNLABELLED_SHARE * len(marked)


def _drop_partial(pairs: Sequence[Pair], partial: Sequence[Pair], log: FindingLog) -> Sequence[Pair]:
    if not partial:
        return pairs
    complete = [pair for pair in pairs if pair not in partial]
    message = f"The markers in TRA show that cells are missing from {count(len(partial), 'mask')}"
    left_out = 0
    if len(complete) >= _MIN_COMPLETE:
        message, pairs, left_out = f"{message}, which are left out.", complete, len(partial)
    else:
        message += ". These cells count as background; add the complete masks of NN_ST/SEG if there are any."
    log.findings.append(
        Finding("warning", message, tuple(pair.mask.name for pair in partial), images_left_out=left_out)
    )
    return pairs
