"""Vector layers that are not complete outlines of objects: a model's output, and samples of land cover."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.findings import some
from anysize.formats.annotations import LABELLED_REGION, UNNAMED, Annotation, AnnotationFile, parse_category
from anysize.formats.index import USE_PREDICTIONS, FileIndex, relative_name
from anysize.formats.land_cover import are_land_covers, is_countable
from anysize.formats.map_rasters import MapRasters
from anysize.formats.masks.class_table import is_background
from anysize.formats.masks.names import split_words
from anysize.formats.shapes import Polygons
from anysize.formats.vectors import VectorFile
from anysize.io.open import open_raster
from anysize.structures.traits import SEMANTIC

_PREDICTED = re.compile(r"\b(preds?|predict\w*|inference|inferred|y ?hat|proposals?)\b")
_REVIEWED = re.compile(r"\b(corrected|edited|reviewed|checked|verified)\b")
_SAMPLES = re.compile(r"\b(training|samples?|signatures?|rois?)\b")
_SPARSE_SHARE, _FULL_SHARE = 0.25, 0.9
"""Land covers that fill less of their images than the first are samples, and more than the second a whole map."""
_COARSE_METRES = 5
"""At this pixel size, polygons of several classes mark kinds of ground more often than objects."""
_AS_BACKGROUND, _SKIP = "--set data.unlabelled=background", "--set data.unlabelled=skip"
_AS_KEYPOINTS = "If the points mark things to be located, add --task keypoints."


def drop_predicted_layers(files: Sequence[AnnotationFile], index: FileIndex) -> list[AnnotationFile]:
    """Leave out the layers that are named as another program's predictions, if there are other labels."""

    def is_prediction(file: AnnotationFile) -> bool:
        if not isinstance(file, VectorFile) or file.path in index.folders.edited:
            return False
        words = " ".join(split_words(f"{relative_name(file.path, index.root)} {file.layer}"))
        return bool(_PREDICTED.search(words)) and not _REVIEWED.search(words)

    dropped = dict.fromkeys(filter(is_prediction, files))
    kept = [file for file in files if file not in dropped]
    if not dropped or index.settings.predictions or not any(file.annotations for file in kept):
        return list(files)
    for file in dropped:
        message = f"Vector files that are named as predictions are not labels: <n>. {USE_PREDICTIONS} reads them."
        index.log.add("note", message, file.path)
    return kept


def mark_land_cover_samples(files: Sequence[AnnotationFile], index: FileIndex) -> list[AnnotationFile]:
    """If the polygons or points are samples of land cover, make the task semantic and other ground unlabelled.

    Returns the files to use. Raises if the polygons may as well be all the objects that there are.
    """
    layers = [file for file in files if isinstance(file, VectorFile) and any(map(_is_area, file.annotations))]
    # A model has classified all the ground, so what lies between its polygons is background.
    if (index.task and index.task.keypoints) or (layers and all(file.is_predicted for file in layers)):
        return list(files)
    if layers and _are_samples(layers, index):
        shapes, remedy = "polygons", f"If it is background, add {_AS_BACKGROUND}."
    elif not layers and (layers := _find_point_samples(files, index)):
        shapes, remedy = "points", _AS_KEYPOINTS
        for image in (image for file in layers for image in file.images):
            image.annotations = list(map(_label_pixel, image.annotations))
    else:
        return list(files)
    if index.task and not index.task.class_masks:
        message = (
            "The polygons seem to be samples of land cover, but the ground between them is learned as background. "
            f"--task semantic leaves it unlabelled; {_AS_BACKGROUND} confirms that it is background."
        )
        index.log.add("warning", message, layers[0].path)
        return list(files)
    message = (
        f"The {shapes} are taken to be samples of land cover, so the task is semantic, and the ground between them is "
        f"unlabelled. {remedy}"
    )
    index.log.add_routine("Task", message, layers[0].path)
    for file in layers:
        for image in file.images:
            areas = list(filter(_is_area, image.annotations))
            for entry in areas:
                entry.is_stuff = True
            image.annotations += [Annotation(LABELLED_REGION, entry.shape) for entry in areas]
            image.is_unlabelled = not areas
    sampled = {image.path for file in layers for image in file.images}
    for raster in index.compute_once(MapRasters).sources:
        if raster.path not in sampled:
            index.claimed.add(raster.path)
            index.log.add_left_out("note", "Rasters on which no sample lies are left out: <n>.", raster.path)
    kept = []
    for candidate in files:
        if isinstance(candidate, VectorFile) and candidate not in layers:
            index.log.add("note", "Layers without polygons are not used beside the samples: <n>.", candidate.path)
        else:
            candidate.task = SEMANTIC
            kept.append(candidate)
    return kept


def _is_area(annotation: Annotation) -> bool:
    return isinstance(annotation.shape, Polygons) and not annotation.is_line


def _find_point_samples(files: Sequence[AnnotationFile], index: FileIndex) -> list[VectorFile]:
    """Return the layers if all labels are map points that sample land cover. Raises if they may be keypoints too."""
    layers = [file for file in files if isinstance(file, VectorFile) and file.annotations]
    if len(layers) < sum(bool(file.annotations) for file in files) or (index.task and not index.task.class_masks):
        return []
    points = [entry for file in layers for entry in file.annotations]
    if not all(entry.is_ungrouped for entry in points) or index.settings.unlabelled == "background":
        return []
    names = sorted({entry.point_names[0] for entry in points})
    if len(names) < 2:
        return []
    raster = open_raster(next(image.ref for file in layers for image in file.images if image.annotations))
    if raster.georeference is None:
        return []
    if index.task or are_land_covers([name for name in names if not is_countable(name)]):
        return layers
    is_coarse = raster.spacing is not None and (raster.spacing.x.convert("metre") or 0) >= _COARSE_METRES
    says_samples = all(_SAMPLES.search(" ".join(split_words(file.layer))) for file in layers)
    if not (are_land_covers(names) or is_coarse or says_samples):
        return []
    cause = f"its points of the classes {some(names)} may be samples of land cover, or things to be located"
    raise InputError(cause, f"If they are samples, add --task semantic. {_AS_KEYPOINTS}", layers[0].path)


def _label_pixel(point: Annotation) -> Annotation:
    """Return the pixel under a keypoint as an area, whose class is the keypoint's name."""
    assert point.points is not None
    left, top = np.floor(point.points[0, :2] + 0.5)
    pixel = Polygons(Polygons.rectangle(left, top, left + 1, top + 1).parts, by_centre=True)
    return Annotation(parse_category(point.point_names[0]), pixel)


def _are_samples(layers: Sequence[VectorFile], index: FileIndex) -> bool:
    categories = {entry.category for file in layers for entry in file.annotations if _is_area(entry)}
    names = sorted({category.name for category in categories - {UNNAMED}})
    if index.settings.unlabelled == "background" or len(names) < 2 or LABELLED_REGION in categories:
        return False
    raster = open_raster(next(image.ref for file in layers for image in file.images if image.annotations))
    if raster.georeference is None:
        return False
    is_named = are_land_covers(names)
    is_coarse = raster.spacing is not None and (raster.spacing.x.convert("metre") or 0) >= _COARSE_METRES
    are_numbers = all(category.id is not None for category in categories)
    says_samples = all(_SAMPLES.search(" ".join(split_words(file.layer))) for file in layers)
    if not (is_named or (is_coarse and len(names) > 2) or (are_numbers and says_samples)):
        return False
    share = _measure_share(layers)
    # Nobody draws polygons of the background unless the ground between polygons is something else.
    is_sure = any(map(is_background, names)) or (is_named and not _SPARSE_SHARE < share < _FULL_SHARE)
    if is_sure or index.settings.unlabelled == "skip" or (index.task and not index.task.class_masks):
        return is_sure or index.settings.unlabelled == "skip"
    if share >= _FULL_SHARE:
        return False
    cause = (
        f"its polygons of the classes {some(names)} cover {share:.1%} of their images, and nothing says whether the "
        "rest is background or was not labelled"
    )
    remedy = f"If they are training samples, add {_SKIP}. If they outline everything of these classes, add"
    raise InputError(cause, f"{remedy} {_AS_BACKGROUND}.", layers[0].path)


def _measure_share(layers: Sequence[VectorFile]) -> float:
    """Return the share of their images that the polygons cover. Of copies in several formats, one counts."""
    import shapely

    areas: dict[str, float] = defaultdict(float)
    sizes: dict[Path | None, tuple[int, int]] = {}
    for file in layers:
        for image in file.images:
            if image.path not in sizes:
                sizes[image.path] = open_raster(image.ref).size
            bounds = shapely.box(0, 0, *sizes[image.path][::-1])
            shapes = (entry.shape for entry in image.annotations if isinstance(entry.shape, Polygons))
            polygons = [shapely.Polygon(part[0], part[1:]) for shape in shapes for part in shape.parts]
            inside = shapely.intersection(shapely.make_valid(np.array(polygons, object)), bounds)
            areas[file.format] += float(shapely.area(inside).sum())
    return max(areas.values()) / sum(height * width for height, width in sizes.values())
