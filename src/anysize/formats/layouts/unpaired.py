"""Telling the images of a dataset that have no mask from files that merely lie among them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from anysize.findings import Finding, count, some
from anysize.formats.annotations import FindingLog
from anysize.formats.derived import find_derived, has_derived_word
from anysize.formats.masks.ambiguity import find_selecting_option
from anysize.formats.masks.comparing import sample_evenly
from anysize.formats.masks.names import ImageFile, Pair, list_name_starts, split_words
from anysize.formats.masks.planes import looks_like_mask
from anysize.formats.unnamed_images import says_background
from anysize.io.open import is_array_file

_MAX_FOLDERS_OPENED = 32
_MAP_LAYERS = frozenset({"dsm", "ndsm", "dtm", "dem", "chm", "udm", "qa", "scl"})
"""Height models and quality masks, which are delivered beside map images."""
_PROCESSED_WORDS = frozenset(
    {"filter", "filtered", "blur", "blurred", "smoothed", "denoised", "sharpened", "enhanced", "equalized", "clahe"}
    | {"normalized", "normalised", "processed", "preprocessed", "threshold", "thresholded", "edges", "canny", "sobel"}
    | {"annotated", "marked", "drawn", "poly", "contour", "contours", "outline", "overlaid", "blended", "rendered"}
)
"""These words mark a filtered copy of an image, or one with its labels drawn on it."""


def select_members(images: Sequence[ImageFile], pairs: Sequence[Pair], root: Path, log: FindingLog) -> list[ImageFile]:
    """Return those images without a mask whose paths are like those of the paired ones. The rest are reported."""
    if not images:
        return []
    paired = _PairedImages([pair.image for pair in pairs])
    made_from_others = find_derived([file.path for file in (*paired.files, *images)], root)
    labelled_splits = {pair.image.folders.split or pair.mask.folders.split for pair in pairs}
    members, derived, others = [], [], []
    other_views: list[ImageFile] = []
    layers = []
    usual_layers = _MAP_LAYERS.intersection(split_words(pairs[0].image.name))
    for image in images:
        is_good = paired.is_in_good_folder(image)
        source = made_from_others.get(image.path)
        is_derived = (
            source is not None
            and not is_good
            and (source.parent != image.path.parent or source.stem == image.path.stem)
        )
        if is_derived or has_derived_word(paired.list_new_words(image)):
            derived.append(image.name)
        elif not usual_layers and not _MAP_LAYERS.isdisjoint(split_words(image.name)):
            layers.append(image.name)
        elif is_good or paired.resemble(image):
            members.append(image)
        elif is_array_file(image.path):
            continue
        elif paired.is_other_view(image):
            other_views.append(image)
        elif image.folders.split == "test" and "test" not in labelled_splits:
            members.append(image)
        else:
            others.append(image.name)
    if derived:
        message = (
            f"Left out: {count(len(derived), 'file')} named as made from an image or a mask, such as {derived[0]}."
        )
        log.findings.append(Finding("note", message, tuple(derived)))
    if layers:
        message = (
            f"Left out: {count(len(layers), 'file')} named as heights or quality masks, such as {layers[0]}. To use "
            "them as further bands, end the names of each image's files in _0000, _0001 and so on, in one folder."
        )
        log.findings.append(Finding("note", message, tuple(layers)))
    views = _report_other_masks(other_views, pairs[0], log)
    processed_words = _PROCESSED_WORDS.difference(split_words(pairs[0].image.name))
    if copies := dict.fromkeys(name for name in views if not processed_words.isdisjoint(split_words(name))):
        message = f"Left out: {count(len(copies), 'picture')} named as processed copies, such as {next(iter(copies))}."
        log.findings.append(Finding("note", message, tuple(copies)))
    if views := [name for name in views if name not in copies]:
        message = (
            f"Left out: {count(len(views), 'picture')} with no mask, named after labelled images, such as {views[0]}."
        )
        names = sample_evenly(views, 3)
        examples = [file for file in other_views if file.name in names]
        # A band exists for most images, and does not look like a mask.
        if 2 * len(views) >= len(pairs) and not all(looks_like_mask(file.ref) for file in examples):
            message += (
                " If they are further bands, end the names of each image's files in _0000, _0001 and so on, "
                "in one folder."
            )
        log.findings.append(Finding("warning", message, tuple(views), images_left_out=len(views)))
    if others:
        message = f"Left out: {count(len(others), 'picture')} with no mask, named or stored unlike the labelled images."
        # A few pictures in other folders are usually figures or samples.
        are_strays = 10 * len(others) < len(pairs) and not any(map(paired.shares_folder, others))
        log.findings.append(
            Finding("note" if are_strays else "warning", message, tuple(others), images_left_out=len(others))
        )
    return members


def _report_other_masks(files: Sequence[ImageFile], example: Pair, log: FindingLog) -> list[str]:
    """Note the folders of further masks among files that are named after labelled images. Return the others' names."""
    folders: dict[str, list[ImageFile]] = defaultdict(list)
    for file in files:
        folders[_folder_of(file)].append(file)
    masks = [
        group
        for group in islice(folders.values(), _MAX_FOLDERS_OPENED)
        if len(group) > 1
        and group[0].folders.role != "image"
        and all(looks_like_mask(file.ref) for file in sample_evenly(group, 3))
    ]
    names = dict.fromkeys(file.name for group in masks for file in group)
    if masks:
        message = f"Masks such as {example.mask.name} are read, and not those such as {some(g[0].name for g in masks)}."
        if option := find_selecting_option("masks", masks[0][0], [example.image, example.mask]):
            message += f" To read the first of those instead, use {option}."
        log.findings.append(Finding("note", message, tuple(names)))
    return [file.name for file in files if file.name not in names]


def is_in_good_folder(image: ImageFile) -> bool:
    return any(map(says_background, image.name.split("/")[:-1]))


class _PairedImages:
    """What the paths of the images that have masks have in common."""

    def __init__(self, files: Sequence[ImageFile]) -> None:
        self.files = files
        self._folders = {_folder_of(file) for file in files}
        self._is_one_folder = len(self._folders) == 1
        self._suffixes = {file.path.suffix.lower() for file in files}
        self._depths = {file.name.count("/") for file in files}
        self._words = {word for file in files for word in split_words(file.path.stem)}
        # Where stems are unique, a namesake in any folder is the same scene. Otherwise it must be in the same folder.
        self._has_unique_stems = len({file.stem for file in files}) == len(files)
        self._all_stems = {file.stem for file in files}
        self._stems = {(self._scope(file), file.stem) for file in files}
        self._numbers = {(self._scope(file), *re.findall(r"\d+", file.stem)) for file in files}
        self._are_numbered = all(re.search(r"\d", file.stem) for file in files)

    def _scope(self, file: ImageFile) -> tuple[str | None, str]:
        return file.folders.split, "" if self._has_unique_stems else _folder_of(file)

    def list_new_words(self, image: ImageFile) -> str:
        return " ".join(word for word in split_words(image.path.stem) if word.isalpha() and word not in self._words)

    def shares_folder(self, name: str) -> bool:
        return name.rpartition("/")[0] in self._folders

    def is_in_good_folder(self, image: ImageFile) -> bool:
        return _folder_of(image) not in self._folders and is_in_good_folder(image)

    def is_other_view(self, image: ImageFile) -> bool:
        """Whether an image is named after one of these, as `a_depth` or `a_2` after `a`, or `depth_1` after `rgb_1`."""
        scope, new_words = self._scope(image), self.list_new_words(image)
        if _is_sibling(_folder_of(image), self._folders) and image.stem in self._all_stems:
            return False
        if self._is_one_folder and image.folders.split is None and image.stem in self._all_stems:
            return True
        if any((scope, start) in self._stems for start in list_name_starts(image.stem)):
            return True
        numbers = re.findall(r"\d+", image.stem)
        return bool(new_words and numbers) and not says_background(new_words) and (scope, *numbers) in self._numbers

    def resemble(self, image: ImageFile) -> bool:
        """Whether an image is stored and named like these, and is not another view of one of them."""
        is_stored_alike = image.path.suffix.lower() in self._suffixes and image.name.count("/") in self._depths
        is_named_alike = not self._are_numbered or re.search(r"\d", image.stem) is not None
        return is_stored_alike and is_named_alike and not self.is_other_view(image)


def _is_sibling(folder: str, labelled: set[str]) -> bool:
    """Whether a folder is another source's, as `stack2/raw` is beside `stack1/raw`."""
    source, _, name = folder.rpartition("/")
    pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", source))) + "/" + re.escape(name))
    return folder not in labelled and any(map(pattern.fullmatch, islice(labelled, _MAX_FOLDERS_OPENED)))


def _folder_of(file: ImageFile) -> str:
    return file.name.rpartition("/")[0]
