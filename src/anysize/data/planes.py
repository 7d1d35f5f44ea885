"""Finding the plane of a stack that each entry of an annotation file labels."""

from collections import defaultdict
from collections.abc import Sequence

from anysize.data.dataset import describe_plane
from anysize.errors import InputError
from anysize.findings import count
from anysize.formats.annotations import AnnotationFile, ImageAnnotations
from anysize.formats.class_masks import ClassMasks
from anysize.formats.index import FileIndex
from anysize.formats.label_stacks import (
    StackWithOneLabelError,
    describe_axes,
    find_possible_stacks,
    raise_or_leave_out,
    read_axes,
)
from anysize.formats.sleap import Sleap
from anysize.io.axes import UndeclaredAxesError
from anysize.io.open import list_refs
from anysize.io.scan_cache import ScanResult, scan_with_cache, to_key_bytes
from anysize.io.source import ImageRef
from anysize.io.video import is_video

_Entry = tuple[AnnotationFile, ImageAnnotations]


def locate_planes(files: Sequence[AnnotationFile], index: FileIndex) -> list[AnnotationFile]:
    """Make each entry's `ref` one that its image file has, and drop the entries of files that do not fit.

    Return an entry without labels for each plane of a labelled stack that no entry names. Masks are paired elsewhere.
    """
    by_image: dict[ImageRef, list[_Entry]] = defaultdict(list)
    for file in files:
        for labels in file.images if file.format != ClassMasks.title else ():
            if labels.path is not None:
                by_image[labels.ref._replace(series=0, t=None, z=None)].append((file, labels))
    named = {image: "".join(sorted(_find_named_axes(entries))) for image, entries in by_image.items()}
    numbered = (image for image, entries in by_image.items() if named[image] or entries[0][1].t is not None)
    candidates = dict.fromkeys([*find_possible_stacks(list(by_image)), *numbered])
    axes = index.settings.axes

    def scan(image: ImageRef) -> ScanResult:
        return {"planes": [(ref.series, ref.t, ref.z, ref.axes) for ref in _list_planes(image, axes, named[image])]}

    errors, unnamed, dropped = [], [], set[ImageAnnotations]()
    for image, result in scan_with_cache(
        list(candidates), lambda image: [image, to_key_bytes(named[image])], scan, str(axes), "Reading axes"
    ):
        entries = by_image[image]
        try:
            if isinstance(result, InputError):
                raise result
            planes = [image._replace(series=row[0], t=row[1], z=row[2], axes=row[3]) for row in result["planes"]]
            labelled = _assign_planes(entries, planes)
        except InputError as error:
            if isinstance(error, StackWithOneLabelError) and index.settings.label_rules == 1:
                planes, labelled = [], {labels: error.format1_image for _, labels in entries}
            else:
                errors.append(error)
                labelled = {}
        dropped.update(labels for _, labels in entries if labels not in labelled)
        for labels, plane in labelled.items():
            labels.at(plane)
        # People label a few frames of a video, so the others are not worth a question or a record.
        if (used := set(labelled.values())) and not is_video(image.path) and entries[0][0].format != Sleap.title:
            file, first = entries[0]
            for plane in planes:
                if plane not in used:
                    labels = ImageAnnotations(first.name, split=first.split, missing_as="skip").at(plane)
                    unnamed.append(AnnotationFile(plane.path, file.format, [labels]))
    raise_or_leave_out(errors, len(by_image), index)
    for file in files if dropped else ():
        file.images = [labels for labels in file.images if labels not in dropped]
    return unnamed


def _find_named_axes(entries: Sequence[_Entry]) -> set[str]:
    """Return the axes along which some entry names a plane other than the first."""
    indices = (zip("PTZ", (labels.series, labels.t, labels.z), strict=True) for _, labels in entries)
    return {letter for row in indices for letter, number in row if number}


def _list_planes(image: ImageRef, axes: str | None, named: str) -> Sequence[ImageRef]:
    """Undeclared pages are planes if the labels name planes, and otherwise bands."""
    try:
        read_axes(image)
    except InputError:
        return [image]  # A damaged file is reported when it is decoded.
    try:
        return list_refs(image.path, axes or image.axes, image.band_files)
    except UndeclaredAxesError as error:
        if not named:
            return [image]
        if len(error.shape) == 3 and len(error.choices) == 3 and named in ("T", "Z"):
            return list_refs(image.path, f"{named}YX", image.band_files)
        raise


def _assign_planes(entries: Sequence[_Entry], planes: Sequence[ImageRef]) -> dict[ImageAnnotations, ImageRef]:
    """An entry that only lists a stack, with no plane and no annotation, gets no plane."""
    by_index = {(plane.series, plane.t or 0, plane.z or 0): plane for plane in planes}
    has_times, has_slices = any(plane.t for plane in planes), any(plane.z for plane in planes)
    is_one_frame = not has_times and len({labels.t for file, labels in entries if file.is_predicted}) == 1
    assigned = {}
    for file, labels in entries:
        t, z = labels.t, labels.z
        if file.is_predicted and is_one_frame and (z is not None or not has_slices):
            t = None  # With --track, it is the position of the file in its folder.
        if has_times != has_slices and not (t and z) and (t, z) != (None, None):
            # Tools call the planes of a plain stack slices or frames, whatever the file calls them.
            t, z = (t or z or 0, None) if has_times else (None, t or z or 0)
        if (has_times and t is None) or (has_slices and z is None):
            if not labels.annotations:
                continue
            problem = f"{file.path} does not say which plane its labels are on"
            remedy = "Export the labels with their planes, or save the labelled plane as a file of its own."
            raise StackWithOneLabelError(planes[0], read_axes(planes[0])[0], problem, remedy)
        if (plane := by_index.get((labels.series, t or 0, z or 0))) is None:
            content = describe_axes(read_axes(planes[0])[0]) if len(planes) > 1 else "one plane"
            cause = f"it has {content}, but {file.path} labels the plane {describe_plane(labels.ref)}, counting from 0"
            remedy = "Check that they belong together. If the file's bands are really planes, pass --axes ZYX."
            raise InputError(cause, remedy, planes[0].path)
        assigned[labels] = plane
    return assigned


def describe_stacks(images: Sequence[ImageRef]) -> str:
    """Return the end of a dataset's layout, which says how its stacks are read. It is empty if there are none."""
    stacks = {image.path: image for image in images if describe_plane(image)}
    if not stacks:
        return ""
    planes = len({image for image in images if image.path in stacks})
    example = next(iter(stacks.values()))
    arrays = read_axes(example)
    letters = arrays[0].squeeze().letters.replace("S", "C").replace("P", "")
    content = describe_axes(arrays[0])
    if len(arrays) > 1:
        content = f"{len(arrays)} positions" + (f" of {content}" if arrays[0].count("PTZ") > 1 else "")
    reading = f"{example.path.name} is read as {letters}, with {content}"
    return f"; {count(planes, 'plane')} of {count(len(stacks), 'stack')} are used as images ({reading})"
