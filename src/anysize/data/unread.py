"""The true cause for data in which no labels were found: it holds videos, archives or files that are not read."""

import re
from collections.abc import Sequence
from pathlib import Path

from anysize.errors import InputError
from anysize.formats.index import TABLE_SUFFIXES, FileIndex
from anysize.io.open import explain_unreadable, is_array_file, is_image
from anysize.io.text import read_head
from anysize.io.video import is_video

_EXPORT_TIFF = "Export the images and their masks as TIFF files, for example with Fiji, Bio-Formats or SimpleITK."
_EXPORT_LABELS = "Export the labels as masks or as a COCO file with the program that made them."
_LABEL_KINDS = (
    ((".slp",), "a SLEAP project", "Export the labelled frames as images, and their points as a COCO keypoints file."),
    ((".ndjson",), "an export from Labelbox or a like tool", _EXPORT_LABELS),
    ((".kml", ".kmz"), "a KML file", "Convert it to GeoJSON or GeoPackage, for example with QGIS or ogr2ogr."),
    ((".qpdata", ".qpproj"), "a QuPath project", "In QuPath, choose File > Export objects as GeoJSON."),
    ((".ilp",), "an ilastik project", "In ilastik, export the labels as TIFF files."),
    ((".psd", ".xcf", ".kra", ".ora"), "a layered drawing", "Export the layer of labels as a PNG mask."),
)
_CONTAINER_KINDS = (
    ((".nii", ".nii.gz"), "a NIfTI volume", _EXPORT_TIFF),
    ((".dcm", ".dicom"), "a DICOM file", _EXPORT_TIFF),
    ((".nrrd", ".mha", ".mhd", ".mrc"), "a volume file", _EXPORT_TIFF),
    ((".czi", ".lif", ".nd2", ".oib", ".oir", ".vsi", ".ims", ".mrxs"), "a microscope maker's file", _EXPORT_TIFF),
    ((".heic", ".heif", ".avif", ".dng", ".cr2", ".nef", ".arw"), "a camera's file", "Export it as JPEG or PNG."),
    ((".h5", ".hdf5", ".nc"), "an HDF5 or NetCDF file", "Save its images and masks as TIFF or .npy files."),
    ((".parquet", ".arrow", ".tfrecord"), "a table of packed records", "Save its images and masks as files."),
    ((".pkl", ".pickle"), "a pickle, which can run code when it is opened", _EXPORT_LABELS),
    ((".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar"), "an archive", "Unpack it, and give the unpacked folder."),
)
_BOX_HEADER = re.compile(rb"(?=.*x_?min)(?=.*y_?min)(?=.*x_?max)(?=.*y_?max)", re.IGNORECASE)
_MAX_FILES_OPENED = 8
_HEAD_BYTES = 1 << 20


def explain_unread_data(files: Sequence[Path]) -> InputError | None:
    """Return the error for the file that most likely holds the data or its labels, if it is of a known kind."""
    others = [path for path in files if not is_image(path)]
    arrays = [path for path in others if is_array_file(path)]
    if error := next(filter(None, map(explain_unreadable, arrays[:_MAX_FILES_OPENED])), None):
        return error
    if error := _find_kind(others, _LABEL_KINDS):
        return error
    for path in [path for path in others if path.suffix.lower() in TABLE_SUFFIXES][:_MAX_FILES_OPENED]:
        if len(read_head(path, _HEAD_BYTES).replace(b"\0", b"").strip().splitlines()) <= 1:
            remedy = "Label some images, and save or export the labels again."
            return InputError("the table has no rows below its header", remedy, path)
    images = len(files) - len(others)
    # One video or archive among many images is not the data.
    if (videos := list(filter(is_video, others))) and len(videos) >= images:
        return explain_unreadable(videos[0])
    if error := _find_kind(others, _CONTAINER_KINDS, min_count=images / 4):
        return error
    if tables := [path for path in others if path.suffix.lower() == ".parquet"]:
        cause = "no image has a mask, and anysize does not read labels from a Parquet table"
        return InputError(cause, "Convert the labels to masks, or to a COCO file.", tables[0])
    return None


def explain_unknown_labels(index: FileIndex) -> InputError | None:
    """Return the error for files that no format has recognised, if they are named after images or name them."""
    stems = {path.stem for path in index.finder.images}
    paths = [path for path in index.files((".xml", ".json", ".txt", *TABLE_SUFFIXES)) if path not in index.claimed]
    found = [
        path for path in paths if not stems.isdisjoint((path.stem, Path(path.stem).stem, path.stem.rpartition("_")[0]))
    ]
    if 2 * len(found) < len(stems):
        found = [
            path for path in paths[:_MAX_FILES_OPENED] if path.suffix.lower() != ".txt" and _names_images(path, stems)
        ]
    if not found:
        return None
    if found[0].suffix.lower() in TABLE_SUFFIXES and _BOX_HEADER.search(read_head(found[0], 4096).partition(b"\n")[0]):
        cause = "this is a boxes-only table: its objects have boxes, but no masks or keypoints"
        return InputError(cause, "Export the labels as a segmentation, with polygons or masks.", found[0])
    kind = found[0].suffix[1:].upper()
    cause = f"it seems to hold labels, but in a kind of {kind} file that anysize does not read"
    return InputError(cause, "Convert the labels to masks, or to a COCO file.", found[0])


def _names_images(path: Path, stems: set[str]) -> bool:
    """Whether the file has the names of several images, and many more numbers."""
    words = re.findall(r"[\w-]+", read_head(path, _HEAD_BYTES).decode(errors="replace"))
    named = {word for word in stems.intersection(words) if not word.isdecimal()}
    return len(named) > 1 and sum(map(str.isdecimal, words)) >= 6 * len(named)


def _find_kind(
    files: Sequence[Path], kinds: Sequence[tuple[tuple[str, ...], str, str]], min_count: float = 0
) -> InputError | None:
    for endings, noun, remedy in kinds:
        found = [path for path in files if path.name.lower().endswith(endings)]
        if found and len(found) >= min_count:
            return InputError(f"anysize does not read this file: it is {noun}", remedy, found[0])
    return None
