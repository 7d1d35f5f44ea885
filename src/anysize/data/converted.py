"""Preferring a labelling tool's files to a COCO or YOLO conversion of them that is out of date."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from anysize.data.annotation_geometry import scale_annotation
from anysize.formats.annotations import IGNORED, LABELLED_REGION, AnnotationFile, FindingLog, ImageAnnotations
from anysize.geometry import Size

_CONVERTED_FORMATS = ("COCO", "YOLO")
_PIXEL_TOLERANCE, _AREA_TOLERANCE = 1.01, 0.03
"""Converters round coordinates."""


def update_from_sources(files: Sequence[AnnotationFile], log: FindingLog) -> list[AnnotationFile] | None:
    """If some files are an outdated or a repeated conversion of others, return the sources and its other images.

    The sources take the conversion's splits and category ids. The result is None if there is no such conversion.
    """
    sources = [file for file in files if file.format not in (*_CONVERTED_FORMATS, "Panoptic")]
    converted = [file for file in files if file.format in _CONVERTED_FORMATS]
    if not sources or not converted:
        return None
    sources, converted = _keep_commonest_format(sources), _keep_commonest_format(converted)
    categories = {entry.category.name: entry.category for file in converted for entry in file.annotations}
    pairs = _pair_images(sources, converted)
    source_names = {entry.category.name for file in sources for entry in file.annotations}
    others = [
        replace(file, images=[image for image in file.images if image not in pairs and image.annotations])
        for file in converted
    ]
    others = [file for file in others if file.images]
    # A conversion may have lost the names. Its other images cannot then be used beside the sources.
    has_same_classes = not source_names.isdisjoint(categories) or (not others and all(map(str.isdigit, categories)))
    if not has_same_classes:
        return None
    changed = [pair for pair in pairs.items() if not _have_same_labels(*pair)]
    is_in_two_splits = len(set(pairs.values())) < len({(source, copy.split) for copy, source in pairs.items()})
    if not changed and (is_in_two_splits or len(set(pairs.values())) == len(pairs)):
        return None
    for copy, source in pairs.items():
        source.split = copy.split or source.split
    for entry in (entry for file in sources for entry in file.annotations):
        if entry.category.id is None and entry.category.name in categories.keys() - {IGNORED.name}:
            entry.category = replace(entry.category, id=categories[entry.category.name].id)
    source_format, converted_format = sources[0].format, converted[0].format
    message = (
        f"The {converted_format} labels differ from the {source_format} labels on <n> images. They seem to be an older "
        f"conversion, so the {source_format} labels are read; --set data.format={converted_format.lower()} reads the "
        "others."
    )
    if not changed:
        log.add("note", f"The {source_format} labels are read, and not their conversions to {converted_format}.")
    for _, source in changed:
        log.add("warning", message, source.path)
    return sources + others


def _keep_commonest_format(files: list[AnnotationFile]) -> list[AnnotationFile]:
    counts = Counter(file.format for file in files for image in file.images if image.annotations)
    chosen = max(counts, key=counts.__getitem__, default=files[0].format)
    return [file for file in files if file.format == chosen]


def _pair_images(
    sources: Sequence[AnnotationFile], converted: Sequence[AnnotationFile]
) -> dict[ImageAnnotations, ImageAnnotations]:
    """Return the source of each converted image. Converters often copy an image, and then only its stem remains."""
    labelled = [image for file in sources for image in file.images if image.path and not image.missing_as]
    stems = Counter(image.ref.path.stem for image in labelled)
    known: dict[Hashable, ImageAnnotations] = {image.ref: image for image in labelled}
    known |= {image.ref.path.stem: image for image in labelled if stems[image.ref.path.stem] == 1}
    copies = [image for file in converted for image in file.images if image.path]
    copy_stems = Counter(path.stem for path in {copy.ref.path for copy in copies})
    pairs = {}
    for copy in copies:
        by_stem = known.get(copy.ref.path.stem) if copy_stems[copy.ref.path.stem] == 1 else None
        if source := known.get(copy.ref, by_stem):
            pairs[copy] = source
    return pairs


def _have_same_labels(copy: ImageAnnotations, source: ImageAnnotations) -> bool:
    if (size := source.size or copy.size) is None:
        return False
    first, second = _measure(copy, size), _measure(source, size)
    if [(name, len(values)) for name, _, values in first] != [(name, len(values)) for name, _, values in second]:
        return False
    return all(
        abs(area - other_area) <= _AREA_TOLERANCE * area and np.allclose(values, others, 0, _PIXEL_TOLERANCE)
        for (_, area, values), (_, other_area, others) in zip(first, second, strict=True)
    )


def _measure(image: ImageAnnotations, size: Size) -> list[tuple[str, int, list[float]]]:
    """Return each object's class, area, and the coordinates of its bounding box and its points, in a fixed order."""
    rows = []
    for entry in image.annotations:
        if entry.category in (IGNORED, LABELLED_REGION):
            continue
        scaled = scale_annotation(entry, np.array(size[::-1], np.float64)) if image.is_normalised else entry
        area, values = 0, list[float]()
        if scaled.shape is not None:
            rle = scaled.shape.to_rle(size)
            area, values = rle.area, [*rle.window]
        if scaled.points is not None:
            values += scaled.points[scaled.points[:, 2] > 0, :2].ravel().tolist()
        rows.append((entry.category.name, area, values))
    return sorted(rows, key=lambda row: (row[0], row[2]))
