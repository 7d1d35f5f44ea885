"""Finding the image, and the plane of a stack, for a label file that does not name its image."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from anysize.errors import InputError
from anysize.findings import count
from anysize.formats.annotations import Annotation, FindingLog, ImageAnnotations
from anysize.formats.image_finder import ImageFinder, normalise_name
from anysize.formats.index import FileIndex
from anysize.formats.mask_layout import find_mask_layout
from anysize.formats.masks.names import ROLE_WORDS, split_words
from anysize.io.open import IMAGE_SUFFIXES, list_refs
from anysize.io.source import ImageRef

_FILE_WORDS = {"roi", "rois", "roiset", "set", "zip", "geojson", "json", "ome"}
_FILE_WORDS |= {suffix.lstrip(".") for suffix in IMAGE_SUFFIXES}


def list_name_words(name: str) -> tuple[str, ...]:
    """Return the words of a name, without those that only say what kind of file it is."""
    words = (word.lstrip("0") or "0" for word in split_words(normalise_name(name)))
    return tuple(word for word in words if word not in _FILE_WORDS)


class ImageMatcher:
    """Matches label files with images by their names and folders. Get it with `index.compute_once`."""

    def __init__(self, index: FileIndex) -> None:
        self._index = index
        self._planes: dict[Path, list[ImageRef]] = {}
        self.finder: ImageFinder = index.finder if index.finder.images else index.finder.parent_finder
        self.images = [path for path in self.finder.images if not self.finder.is_label_folder(path.parent)]

    @cached_property
    def _by_words(self) -> dict[tuple[str, ...], list[Path]]:
        groups: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in dict.fromkeys([*self.images, *self.finder.band_groups]):
            words = list_name_words(path.stem)
            for key in {words, tuple(word for word in words if word not in ROLE_WORDS)}:
                groups[key].append(path)
        return groups

    @cached_property
    def _by_folder(self) -> dict[Path, list[Path]]:
        groups = defaultdict(list)
        for path in self.images:
            for folder in path.parents:
                groups[folder].append(path)
        return groups

    def find_same_name(self, name: str, file: Path) -> Path | None:
        """Return the image that has this name, with or without its extension, and is nearest to the label file."""
        image = ImageAnnotations(f"{name}.tif", split=self._index.split_of(file))
        if not self.finder.find(image.name):
            image.name = name
        if self.finder.find(image.name):
            self.finder.locate([image], file)
        return image.path

    def find(self, file: Path, names: Sequence[str]) -> Path | None:
        """Return the image whose name is in one of `names`, or the only image in or beside the file's folder."""
        if image := self.find_same_name(names[0], file) or self._find_only(file, names[0], file.parent):
            return image
        for name in names:
            if image := self.find_same_name(name, file) or self._find_in_name(name, file):
                return image
        folder = next((folder for folder in file.parents[:2] if folder in self._by_folder), self.finder.root)
        return self._find_only(file, names[0], folder)

    def _find_only(self, file: Path, name: str, folder: Path) -> Path | None:
        if len(images := self._by_folder.get(folder, [])) != 1:
            return None
        words, of_image = set(list_name_words(name)), set(list_name_words(images[0].stem))
        # `slide2.zip` beside `slide1.tif` has lost its image, and so has `b.zip` beside `a.zip` and `a.tif`.
        numbers = [set(filter(str.isdigit, found)) for found in (words, of_image)]
        if all(numbers) and numbers[0].isdisjoint(numbers[1]):
            return None
        has_labels = file.with_stem(images[0].stem).is_file()
        return None if has_labels and words - {"aoi", "extent"} and not of_image <= words else images[0]

    def _find_in_name(self, name: str, file: Path) -> Path | None:
        """Return the image with the longest name that begins or ends `name`, as `a1` does in `a1_nuclei`."""
        words = list_name_words(name)
        for length in range(len(words), 0, -1):
            for part, rest in ((words[:length], words[length:]), (words[-length:], words[:-length])):
                # Another number beside the name makes it the name of another image, as `a1_2` is.
                if part in self._by_words and not any(word.isdigit() for word in rest[:1]):
                    stems = {path.stem for path in self._by_words[part]}
                    return self.find_same_name(stems.pop(), file) if len(stems) == 1 else None
        return None

    def list_planes(self, image: Path | None, series: int = 0) -> Sequence[ImageRef]:
        """Return the planes of one series of the image, or none if the image is missing."""
        if image is None:
            return []
        if image not in self._planes:
            self._planes[image] = list(list_refs(image, self._index.settings.axes))
        refs = self._planes[image]
        return [ref for ref in refs if ref.series == refs[0].series + series]


def split_output_name(file: Path, ending: str) -> tuple[str, int]:
    """Return the stem and the series of a file that `predict` names with this ending, or else its stem and 0."""
    match = re.fullmatch(rf"(.+?)(?:\.series(\d{{1,9}}))?{re.escape(ending)}", file.name)
    return (match[1], int(match[2] or 0)) if match else (file.stem, 0)


def explain_unmatched(file: Path, tool: str) -> InputError:
    cause = f"{tool} does not record which image was labelled, and no image has this file's name"
    return InputError(cause, "Add its image, or give the file the name of its image.", file)


def has_masks(index: FileIndex) -> bool:
    """Whether the data has mask files that could serve as its labels."""
    if not index.may_use_masks or index.settings.format not in (None, "masks"):
        return False
    try:
        return bool(find_mask_layout(replace(index, log=FindingLog())).pairs)
    except InputError:
        return False


def choose_plane(planes: Sequence[ImageRef], t: int, z: int, file: Path) -> ImageRef | None:
    """Return the plane with this frame and slice, which count from 0, or None if the image is missing."""
    if not planes:
        return None
    frames, slices = (planes[-1].t or 0) + 1, (planes[-1].z or 0) + 1
    if min(frames, slices) == 1 and min(t, z) == 0:
        # Programs disagree on whether the one axis of a plain stack is time or depth.
        t, z = (t + z, 0) if frames > 1 else (0, t + z)
    if not (0 <= t < frames and 0 <= z < slices):
        size = f"{count(frames, 'frame')} of {count(slices, 'slice')}"
        cause = f"it labels frame {t + 1}, slice {z + 1}, but {planes[0].path.name} has {size}"
        raise InputError(cause, "Check that they belong together.", file)
    return planes[t * slices + z]


def label_plane(plane: ImageRef | None, annotations: list[Annotation], file: Path) -> ImageAnnotations:
    """Return the labels of a plane. Those of a missing image are named after their file."""
    if plane is None:
        return ImageAnnotations(file.stem, annotations)
    return ImageAnnotations(plane.path.name, annotations).at(plane)
