"""Reading band files as one image, unless the labels show that each file is an image of its own."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.formats.annotations import AnnotationFile, FindingLog
from anysize.formats.index import FileIndex, relative_name
from anysize.formats.masks.candidates import AmbiguityError
from anysize.formats.masks.names import MASK_WORDS, ImageFile, Pair, parse_folders, split_words
from anysize.formats.masks.pairing import find_pairs, path_contains
from anysize.formats.masks.planes import looks_like_mask
from anysize.io.band_groups import BandGroup, group_band_files, name_bands
from anysize.io.open import open_raster
from anysize.io.source import ImageRef
from anysize.structures.raster import sample_pixels


def _keep_true_groups(groups: Collection[BandGroup], labelled: Collection[Path], total: int) -> list[BandGroup]:
    """Return the declared groups, and those of the others that nothing contradicts.

    They must hold most of the `total` images, must not be colour photographs, and in their folder most labelled groups
    must have labels for only one of their files.
    """
    votes: Counter[Path] = Counter()
    for group in groups:
        if number := sum(file in labelled for file in group.files):
            votes[group.path.parent] += 1 if number > 1 else -1
    named = [group for group in groups if not group.is_declared and votes[group.path.parent] <= 0]
    dated = [group for group in named if group.are_dates]
    if dated and not _are_two_pictures(next((group for group in dated if not group.missing), dated[0])):
        dated = []
    named = [group for group in named if not group.are_dates]
    files = [file for group in named for file in group.files]
    covered = sum(file in labelled for file in files) if labelled else len(files)
    if named and (2 * covered < (len(labelled) or total) or sum(map(_is_in_colour, named[0].files[:4])) > 1):
        named = []
    return [group for group in groups if group.is_declared] + named + dated


def _are_two_pictures(group: BandGroup) -> bool:
    """Whether the files are alike in size and bands. Folders named A and B may also hold images and their masks."""
    try:
        rasters = [open_raster(path) for path in group.files]
        are_alike = len({(raster.size, raster.channels) for raster in rasters}) == 1
        return are_alike and not any(map(looks_like_mask, group.files))
    except InputError:
        return False


def _is_in_colour(path: Path) -> bool:
    """Return whether an image has three bands that are not one tinted band, as a microscope's exports are."""
    try:
        raster = open_raster(path)
        if raster.channels - raster.has_alpha != 3:
            return False
        pixels = np.nan_to_num(sample_pixels(raster, 1 << 12)[:, 0, :3].astype(np.float64))
    except InputError:
        return False
    spreads = np.linalg.svd(pixels - pixels.mean(axis=0), compute_uv=False)
    return bool(len(spreads) > 1 and spreads[1] > 0.1 * spreads[0])


def _is_complete(group: BandGroup, log: FindingLog) -> bool:
    try:
        group.check_complete()
    except InputError as error:
        log.failures.append(error)
        return False
    return True


def _report(groups: Sequence[BandGroup], root: Path, log: FindingLog) -> None:
    if groups := [group for group in groups if len(group.files) > 1 and not group.is_declared]:
        names = tuple(relative_name(file, root) for file in groups[0].files)
        message = f"Files such as {names[0]} and {names[1]} are read as the bands of one image."
        if groups[0].are_dates:
            message += " They are taken to show one place before and after a change."
        log.findings.append(Finding("note", message, names))


def attach_band_files(index: FileIndex, files: Sequence[AnnotationFile]) -> None:
    """Give each annotated image all of its band files, whichever of them its annotation file names."""
    finder = index.finder
    if not finder.band_groups:
        return
    labelled = {image.path for file in files for image in file.images if image.path and not image.missing_as}
    groups = _keep_true_groups(dict.fromkeys(finder.band_groups.values()), labelled, len(labelled))
    finder.band_groups = {file: group for group in groups for file in group.files}
    named = [group for group in groups if not labelled.isdisjoint(group.files)]
    incomplete = {file for group in named if not _is_complete(group, index.log) for file in group.files}
    taken = {file for group in named for file in group.files}
    for file in files:
        file.images = [
            image
            for image in file.images
            if image.path not in incomplete and not (image.missing_as and image.path in taken)
        ]
        for image in file.images:
            finder.add_bands(image)
    _report(named, index.root, index.log)


def join_band_files(files: Sequence[ImageFile], index: FileIndex, log: FindingLog) -> list[ImageFile]:
    """Replace the band files of each image by one file, whose `path` lacks the band's mark, so that it pairs by name.

    `restore_path` gives it the path of a real file again.
    """
    settings = index.settings
    by_path = {file.path: file for file in files}
    if settings.label_rules == 1 or not (groups := group_band_files(by_path)):
        return list(files)
    masks = _find_named_masks(files, settings.masks)
    labelled: set[Path] = set()
    if not all(group.is_declared for group in groups):
        try:
            pairs = find_pairs(files, settings)[0]
        except AmbiguityError:
            pairs = []
        labelled = {pair.image.path for pair in pairs}
        # Without names that say so, a sparse band may be mistaken for the mask of another band.
        paired_masks = {mask.path for pair in pairs for mask in _list_masks(pair)}
        masks |= {path for group in groups if paired_masks.issuperset(group.files) for path in group.files}
    # If the masks are marked like the images, each file has its own.
    mask_marks = {tuple(name_bands(group.files)) for group in groups if masks.issuperset(group.files)}
    groups = [
        group
        for group in groups
        if group.is_declared
        or (masks.isdisjoint(group.files) and not (mask_marks and tuple(name_bands(group.files)) in mask_marks))
    ]
    groups = _keep_true_groups(groups, labelled, len(files) - len(masks))
    chosen = {path for group in groups for path in group.files if path_contains(by_path[path], settings.images)}
    cut = [path for group in groups if not chosen.isdisjoint(group.files) for path in group.files if path not in chosen]
    if cut:
        message = (
            f"data.images leaves out {count(len(cut), 'file')} named as further bands of the images, such as "
            f"{by_path[cut[0]].name}. Without it, all bands are read as one image."
        )
        log.findings.append(Finding("warning", message, tuple(by_path[path].name for path in cut)))
    groups = [group for group in groups if chosen.issuperset(group.files)]
    for group in groups:
        first, *_ = [by_path.pop(path) for path in group.files]
        if _is_complete(group, index.log):
            by_path[first.path] = _join(first, group)
    _report(groups, index.root, log)
    return sorted(by_path.values(), key=lambda file: file.ref.path.parts)


def _find_named_masks(files: Sequence[ImageFile], text: str | None) -> set[Path]:
    """Return the files that `data.masks`, their folders or their stems name as masks. A sign on all files is none."""
    if text is not None:
        return {file.path for file in files if path_contains(file, text)}
    by_folder = {file.path for file in files if file.folders.role == "mask"}
    by_stem = {file.path for file in files if not MASK_WORDS.isdisjoint(split_words(file.path.stem))}
    return {path for found in (by_folder, by_stem) if len(found) < len(files) for path in found}


def _list_masks(pair: Pair) -> Iterable[ImageFile]:
    yield pair.mask
    yield from (file for file, _ in pair.parts)
    yield from (file for _, rejected in pair.rejected for file in rejected)


def _join(first: ImageFile, group: BandGroup) -> ImageFile:
    folders = first.folders
    if group.path.parent != first.path.parent:
        # The band's mark is also cut from the folder's name.
        start = len(first.path.parts) - first.name.count("/") - 1
        folders = folders._replace(rest=parse_folders(group.path.parts[start:-1]).rest)
    ref = ImageRef(first.path, band_files=group.files if len(group.files) > 1 else ())
    return ImageFile(group.path, first.name, folders, ref)


def restore_path(image: ImageFile) -> ImageFile:
    return image if image.path == image.ref.path else replace(image, path=image.ref.path)
