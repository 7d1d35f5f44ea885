"""The table of formats, and reading a dataset's files with them. A new format needs one file and one entry here."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from anysize.errors import InputError
from anysize.formats.annotations import AnnotationFile, FindingLog, parsing
from anysize.formats.base import Format, FormatKind
from anysize.formats.class_masks import ClassMasks
from anysize.formats.coco import Coco
from anysize.formats.corrections import Corrections
from anysize.formats.cvat import Cvat
from anysize.formats.deeplabcut import DeepLabCut
from anysize.formats.geojson import GeoJson
from anysize.formats.gis import GeoPackage, Shapefile
from anysize.formats.id_masks import IdMasks
from anysize.formats.image_finder import split_of_setting
from anysize.formats.image_matching import has_masks
from anysize.formats.imagej import ImageJ
from anysize.formats.index import USE_PREDICTIONS, FileIndex
from anysize.formats.label_studio import LabelStudio
from anysize.formats.labelme import LabelMe
from anysize.formats.landmarks import CellCounter, Dlib, Pts, Tps
from anysize.formats.layer_roles import drop_predicted_layers, mark_land_cover_samples
from anysize.formats.map_rasters import MapRasters
from anysize.formats.mask_layout import NoMasksError, find_mask_layout
from anysize.formats.panoptic import Panoptic
from anysize.formats.pascal_voc import explain_pascal_voc
from anysize.formats.point_tables import PointTable
from anysize.formats.polygon_json import Cityscapes, Darwin, Isat
from anysize.formats.qupath import QuPath
from anysize.formats.regions import add_regions, select_regions
from anysize.formats.rle_table import RleTable
from anysize.formats.rsml import Rsml
from anysize.formats.sleap import Sleap
from anysize.formats.slide_xml import Aperio, Asap
from anysize.formats.supervisely import Supervisely
from anysize.formats.vectors import VectorFile, classify_features, combine_layers, is_region_name
from anysize.formats.via import Via
from anysize.formats.wkt import Wkt
from anysize.formats.yolo import Yolo

FORMATS: tuple[Format, ...] = (
    Panoptic(),
    Coco(),
    LabelMe(),
    Supervisely(),
    LabelStudio(),
    QuPath(),
    GeoJson(),
    Shapefile(),
    GeoPackage(),
    Wkt(),
    Cvat(),
    ImageJ(),
    Via(),
    DeepLabCut(),
    Sleap(),
    RleTable(),
    Yolo(),
    Darwin(),
    Cityscapes(),
    Isat(),
    Aperio(),
    Asap(),
    Rsml(),
    Tps(),
    Pts(),
    Dlib(),
    CellCounter(),
    PointTable(),
    ClassMasks(),
    IdMasks(),
    Corrections(),
)
"""A file that fits several formats is read by the first."""


def format_names() -> set[str]:
    """Return the values that `data.format` may have."""
    return {format.title.lower() for format in FORMATS}


def explain_unread_files(index: FileIndex) -> InputError | None:
    """Return the error for data in which no labels were found, if it has label files of a kind that is not read."""
    return explain_pascal_voc(index)


def read_annotation_files(index: FileIndex) -> list[AnnotationFile]:
    """Read the annotation files of each entry of `data.splits`, or else those of the whole folder."""
    if not index.settings.splits:
        return _read_with_regions(index)
    files = []
    for name, paths in index.settings.splits.items():
        split_index = index.for_split(paths.masks, paths.images)
        for file in _read_with_regions(split_index) if split_index else ():
            for image in file.images:
                image.split = split_of_setting(name)
            files.append(file)
    return files


def _read_with_regions(index: FileIndex) -> list[AnnotationFile]:
    """Read the annotation files, and apply those that outline the labelled region to the others."""
    files = read_files(index, "annotations")
    if index.settings.label_rules == 1 or not any(isinstance(file, VectorFile) for file in files):
        return files
    files = drop_predicted_layers(files, index)
    classify_features(files, index)
    index.compute_once(MapRasters).set_aside_derived({image.path for file in files for image in file.images})
    if index.settings.format is None:
        combine_layers(files)
    regions = select_regions(files, index.root)
    outlines = set(regions)
    labels = [file for file in files if file not in outlines]
    if not regions or not (labels or index.log.failures or has_masks(index)):
        return mark_land_cover_samples(files, index)  # With no other labels, `roi.geojson` is the labels.
    add_regions(labels, regions, index.log)
    return labels


def read_files(index: FileIndex, kind: FormatKind) -> list[AnnotationFile]:
    """Read all that the formats of one kind detect. A single damaged file is logged as a failure, and left out."""
    files = _read_formats(index, (format for format in FORMATS if format.kind == kind))
    if kind == "masks":
        add_regions(files, _read_regions(index), index.log)
    return files


def _read_regions(index: FileIndex) -> list[VectorFile]:
    """Read only the vector files that outline the labelled region."""
    paths = index.files((".geojson", ".shp", ".gpkg"))
    if index.settings.label_rules == 1 or not any(is_region_name(f"{path.parent.name} {path.stem}") for path in paths):
        return []
    files = _read_formats(replace(index, log=FindingLog()), (GeoJson(), Shapefile(), GeoPackage()))
    return select_regions(files, index.root)


def _read_formats(index: FileIndex, formats: Iterable[Format]) -> list[AnnotationFile]:
    from_files, from_folders = list[AnnotationFile](), list[AnnotationFile]()
    for format in formats:
        is_optional = format.is_fallback and index.settings.format != format.title.lower()
        if is_optional and (index.settings.format or _has_labels(from_files + from_folders, index)):
            continue
        for match in format.detect(index) if format.first_label_rules <= index.settings.label_rules else ():
            if is_optional and index.compute_once(_may_have_masks):
                break
            if match.path.is_dir():
                files = format.read(match)
                from_folders += [
                    file for file in files if not file.is_predicted or _drop_unedited_predictions(file, index)
                ]
                continue
            try:
                with parsing(match.path, format.title):
                    files = format.read(match)
            except InputError as error:
                index.log.failures.append(error)
                continue
            for file in files:
                if _drop_unedited_predictions(file, index):
                    if not format.locates_images:
                        index.locate(file.images, file.path)
                    from_files.append(file)
    index.log.failures.sort(key=lambda error: Path(error.path or "").parts)
    return sorted(from_files, key=lambda file: file.path.parts) + from_folders


def _has_labels(files: Iterable[AnnotationFile], index: FileIndex) -> bool:
    """Whether the files that are no predictions have a shape or a point, or for the keypoint task a point."""
    wants_shapes = not (index.task and index.task.keypoints)
    annotations = (entry for file in files if not file.is_predicted for entry in file.annotations)
    return any(entry.points is not None or (wants_shapes and entry.shape is not None) for entry in annotations)


def _may_have_masks(index: FileIndex) -> bool:
    """Whether masks are found. Those that raise a question count too, so that the question is asked."""
    try:
        pairs = find_mask_layout(replace(index, log=FindingLog())).pairs if index.may_use_masks else []
        return any(pair.mask.path not in index.folders.edited for pair in pairs)
    except InputError as error:
        return not isinstance(error, NoMasksError)


def _drop_unedited_predictions(file: AnnotationFile, index: FileIndex) -> bool:
    """Drop the images of a file from `predict` that nobody has corrected. Returns whether the file is still needed."""
    if file.path in index.folders.edited:
        file.is_predicted = True
        file.images = [
            replace(image, origin="corrected") if image.origin == "labelled" else image for image in file.images
        ]
    unedited = sum(image.origin == "predicted" for image in file.images)
    # A wholly unedited file that was given as the data is what the user asked for.
    if not unedited or index.settings.predictions or (file.path == index.given and unedited == len(file.images)):
        return True
    message = f"Images whose predictions nobody has edited are left out: <n>. {USE_PREDICTIONS} uses them."
    index.log.add("note", message, file.path, unedited)
    corrected = [image for image in file.images if image.origin != "predicted"]
    if not corrected:
        index.folders.unedited[file.path] = None
    # The other planes of a corrected stack stay listed, so that nobody is asked whether they are empty.
    stacks = {image.name for image in corrected}
    planes = [image for image in file.images if image.origin == "predicted" and image.name in stacks]
    file.images = corrected + [replace(image, annotations=[], is_unlabelled=True) for image in planes]
    return bool(corrected)
