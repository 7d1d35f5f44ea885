"""Finding the images that an annotation file names, even if they were moved, and their splits."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from anysize.errors import InputError
from anysize.findings import format_option
from anysize.formats.annotations import ImageAnnotations
from anysize.formats.derived import find_derived, find_figures
from anysize.formats.masks.names import DERIVED_WORDS, MASK_WORDS, canonical_split, parse_folders, split_words
from anysize.io.band_groups import BandGroup, group_band_files
from anysize.io.earlier_outputs import find_earlier_outputs
from anysize.io.open import is_array_file, is_image, list_files
from anysize.io.video import is_video

T = TypeVar("T")

_MAX_CHOICES = 6
_MAX_FILES_IN_PARENT = 400_000
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "rgb", "color", "colour", "frames", "photos"}
_LABEL_WORDS = MASK_WORDS | {"json", "jsons", "geojson", "overlay", "overlays", "visualization"}


def has_label_word(name: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(split_words(name))


def _has_image_word(name: str) -> bool:
    return not _IMAGE_WORDS.isdisjoint(split_words(name))


def find_split(folders: Sequence[str]) -> str | None:
    """Return the split named in these path components."""
    # A DeepLabCut video that is called `test_3` is not a split.
    videos = {index + 1 for index, name in enumerate(folders) if name == "labeled-data"}
    splits = ("train", "val", "test")
    names = tuple(name for index, name in enumerate(folders) if index not in videos or canonical_split(name) in splits)
    return parse_folders(names).split


def find_project_folders(files: Sequence[Path], root: Path) -> set[tuple[str, ...]]:
    """Find the folders that hold a whole dataset although they are named like a split, as their parts below `root`.

    Such a folder holds nearly all images, and has other words in its name or other splits inside it.
    """
    depth = len(root.parts)
    folders = {path.parts[depth:-1] for path in files}
    images = Counter(path.parts[depth:-1] for path in files if is_image(path))
    counts: Counter[tuple[str, ...]] = Counter()
    for folder, number in images.items():
        counts.update({folder[:end]: number for end in range(1, len(folder) + 1)})
    total, projects = images.total(), set()
    for prefix, number in counts.items():
        split = find_split(prefix[-1:])
        if split in ("val", "test") and total - number <= max(2, total / 10) and 2 * number > total:
            inside = {folder for folder in folders if folder[: len(prefix)] == prefix}
            inner_splits = {find_split(folder[len(prefix) :]) for folder in inside} - {None, split}
            outer_splits = set(map(find_split, folders - inside)) - {None, split}
            if not outer_splits and (inner_splits or list_other_words(prefix[-1])):
                projects.add(prefix)
    return projects


def list_other_words(name: str) -> set[str]:
    """Return the words of a name that are not numbers, and name neither a split nor images or labels."""
    return set(filter(str.isalpha, " ".join(parse_folders((name,)).rest).split()))


def split_of_setting(name: str) -> str:
    """Return the split of an entry of `data.splits`. `train+2` adds more images to `train`."""
    return canonical_split(name.partition("+")[0])


def sort_splits(splits: dict[str, T]) -> dict[str, T]:
    order = {"train": 0, "val": 1, "test": 2}
    return dict(sorted(splits.items(), key=lambda item: order.get(item[0], 3)))


def normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("\u00a0", " ")


def path_parts(name: str) -> list[str]:
    """Return the parts of a path that was written on any operating system."""
    return [part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".")] or [""]


def rate_folder(name: str, file: Path, folder: Path) -> tuple[int, int]:
    """Rate a folder as the location of the image that the annotation `file` calls `name`. Higher is better.

    Returns the number of trailing folders that it shares with `name`, and of leading ones that it shares with `file`.
    """
    stated_folders = path_parts(name)[:-1]
    trailing = _count_common(map(normalise_name, stated_folders[::-1]), map(normalise_name, folder.parts[::-1]))
    return trailing, _count_common(file.parts, folder.parts)


def _join_words(name: str) -> str:
    # The outer spaces make a substring test match whole words only.
    return f" {' '.join(split_words(name))} "


def _count_common(first: Iterable[str], second: Iterable[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


class _Images:
    """Image paths that are grouped by a key only once, so that looking up one of many namesakes takes constant time."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self._groups: dict[Hashable, dict[Any, _Images]] = {}

    def group_by(self, key: Callable[..., Hashable], *arguments: Hashable) -> "dict[Any, _Images]":
        """Return the paths by the value of `key(path, *arguments)`."""
        if (key, arguments) not in self._groups:
            groups = self._groups[key, arguments] = defaultdict(_Images)
            for path in self.paths:
                groups[key(path, *arguments)].paths.append(path)
        return self._groups[key, arguments]


def _group_by_name(named: Iterable[tuple[str, Path]]) -> dict[str, _Images]:
    groups: dict[str, _Images] = defaultdict(_Images)
    for name, path in named:
        groups[normalise_name(name)].paths.append(path)
    return groups


def _last_folders(path: Path, number: int) -> tuple[str, ...]:
    return tuple(map(normalise_name, path.parts[-number - 1 : -1]))


def _list_folders(path: Path, limit: int | None = None) -> tuple[str, ...]:
    return path.parts[:-1][:limit]


def _rate_splits(first: str | None, second: str | None) -> int:
    if first is None or second is None:
        return 0
    return 1 if first == second else -1


class _FolderRating(NamedTuple):
    """How well a folder fits an image of an annotation file. Higher is better, and earlier fields matter more."""

    folders_shared_with_name: int
    is_image_folder: bool
    split_agreement: int
    folders_shared_with_file: int
    is_named_like_file_folder: bool
    """As `images/case1` is for a file in `labels/case1`."""
    is_in_file_name: bool
    contains_file: bool


class ImageFinder:
    """Looks up the images among `files`, which are below `root`, by name."""

    def __init__(
        self,
        root: Path,
        files: Iterable[Path],
        *,
        group_bands: bool = True,
        is_data_folder: bool = False,
        accepts: Callable[[Path], bool] = is_image,
    ) -> None:
        self.root, self._accepts = root, accepts
        self._is_data_folder = is_data_folder
        self._group_bands = group_bands
        self._files = list(files)
        self._is_label_folder: dict[Path, bool] = {}

    @cached_property
    def _all_images(self) -> list[Path]:
        """Arrays beside pictures are features or masks, so they count only where an annotation file names them."""
        return [path for path in self._images_and_arrays if not is_array_file(path)] or self._images_and_arrays

    @cached_property
    def _images_and_arrays(self) -> list[Path]:
        return sorted(filter(self._accepts, self._files), key=lambda path: path.parts)

    @cached_property
    def video_finder(self) -> "ImageFinder":
        """A finder for the videos among the same files."""
        return ImageFinder(
            self.root, self._files, group_bands=False, is_data_folder=self._is_data_folder, accepts=is_video
        )

    @cached_property
    def _derived(self) -> dict[Path, Path]:
        return find_derived(self._all_images, self.root)

    @cached_property
    def band_groups(self) -> dict[Path, BandGroup]:
        """The group of each file that is named as a band of an image."""
        candidates = (path for path in self._all_images if not self.is_label_folder(path.parent))
        groups = group_band_files(candidates) if self._group_bands else []
        return {file: group for group in groups for file in group.files}

    @cached_property
    def _sources(self) -> list[Path]:
        figures = find_figures(self._all_images)
        return [path for path in self._all_images if path not in self._derived and path not in figures]

    @property
    def images(self) -> list[Path]:
        """The images, without figures and derived files such as predictions. Of band files, the first is listed."""
        groups = self.band_groups
        return [path for path in self._sources if path not in groups or path == groups[path].files[0]]

    @cached_property
    def _by_name(self) -> dict[str, _Images]:
        return _group_by_name((path.name, path) for path in self._images_and_arrays)

    @cached_property
    def _by_stem(self) -> dict[str, _Images]:
        stems = [(path.stem, path) for path in self._all_images if not self.is_label_folder(path.parent)]
        # An annotation file may name an image without the mark of a band.
        stems += [(group.path.stem, path) for path, group in self.band_groups.items() if path == group.files[0]]
        return _group_by_name(stems)

    @cached_property
    def parent_finder(self) -> "ImageFinder":
        """A finder for the parent folder. It is empty unless `root` is named as a label folder and has no images."""
        files: list[Path] = []
        if has_label_word(self.root.name) and not self._by_stem:
            with suppress(InputError):
                files.extend(islice(list_files(self.root.parent), _MAX_FILES_IN_PARENT))
        outputs = find_earlier_outputs(files)
        return ImageFinder(
            self.root.parent,
            (path for path in files if path not in outputs),
            group_bands=self._group_bands,
            accepts=self._accepts,
        )

    def is_label_folder(self, folder: Path) -> bool:
        """Whether the folder contains masks or overlays. The innermost name with an image or label word decides."""
        if folder not in self._is_label_folder:
            names = folder.parts[len(self.root.parts) :][::-1]
            deciding = (name for name in names if has_label_word(name) or _has_image_word(name))
            self._is_label_folder[folder] = has_label_word(next(deciding, ""))
        return self._is_label_folder[folder]

    def find(self, name: str) -> list[Path]:
        """Return the images that have this name, or else those that have it with another extension."""
        return self._find(name).paths

    def _find(self, name: str) -> _Images:
        for key in map(normalise_name, (name, unquote(name))):
            if key in self._by_name:
                return self._by_name[key]
            for stem in (key, key.rpartition(".")[0]):
                if stem in self._by_stem:
                    return self._by_stem[stem]
        return _Images()

    def has_image_beside(self, file: Path) -> bool:
        """Whether an image in the file's folder has the file's stem."""
        return file.parts[:-1] in self._find(f"{file.stem}.*").group_by(_list_folders)

    def add_bands(self, image: ImageAnnotations) -> None:
        """Set the `band_files` of an image whose path is known."""
        if image.path is not None and (group := self.band_groups.get(image.path)) and len(group.files) > 1:
            image.path, image.band_files = group.files[0], group.files
        else:
            image.band_files = ()

    def locate(self, images: Iterable[ImageAnnotations], file: Path) -> None:
        """Set the `path` of each image of an annotation file, if it can be found."""
        by_stated_folder = defaultdict(list)
        for image in images:
            if image.path is None:
                by_stated_folder[tuple(path_parts(image.name)[:-1])].append(image)
        for group in by_stated_folder.values():
            self._locate_together(group, file)
            for image in group:
                image.path = image.path or self._find_at_stated_path(image.name, file)
            if not any(image.path for image in group):
                self.parent_finder._locate_together(group, file)

    def _find_at_stated_path(self, name: str, file: Path) -> Path | None:
        stated = name.replace("\\", "/")
        if stated.startswith("//"):
            return None  # On Windows, merely testing a network path connects to its host.
        paths = (os.path.normpath(base / stated) for base in (file.parent, self.root))
        return next(map(Path, filter(os.path.isfile, paths)), None)

    def _locate_together(self, images: Sequence[ImageAnnotations], file: Path) -> None:
        """Locate images that state the same folder together, so that a missing one is not taken from elsewhere."""
        names = [path_parts(image.name)[-1] for image in images]
        namesakes = [self._find(name) for name in names]
        candidates = [self._shortlist(found, images[0], file) for found in namesakes]
        folder_sets = [{path.parent for path in paths} for paths in candidates]
        image_counts = Counter(folder for folders in folder_sets for folder in folders)
        ratings = {folder: self._rate(images[0], file, folder) for folder in image_counts}
        sort_keys = {
            folder: (ratings[folder], count, _has_image_word(folder.name)) for folder, count in image_counts.items()
        }
        # If a name occurs in several folders, only the folders with the best rating are accepted.
        is_ambiguous = any(len(found.paths) > 1 and len(found.group_by(_list_folders)) > 1 for found in namesakes)
        best_rating = max(ratings.values(), default=None)
        for image, name, paths in zip(images, names, candidates, strict=True):
            ranked = paths
            if len(paths) > 1:
                keys = {path: (sort_keys[path.parent], path.name == name, path not in self._derived) for path in paths}
                ranked = sorted(paths, key=keys.__getitem__, reverse=True)
            if not ranked or (is_ambiguous and ratings[ranked[0].parent] != best_rating):
                continue
            best = ranked[0]
            for other in ranked:
                is_tied = other.parent != best.parent and sort_keys[other.parent] == sort_keys[best.parent]
                if is_tied and not other.samefile(best):
                    cause = f"its image '{image.name}' could be {best} or {other}"
                    tied = [path.parent for path in ranked if sort_keys[path.parent] == sort_keys[best.parent]]
                    options = " or ".join(map(self._format_folder_option, dict.fromkeys(tied[:_MAX_CHOICES])))
                    raise InputError(cause, f"Choose the folder of the images: add {options}.", file)
            image.path = best

    def _format_folder_option(self, folder: Path) -> str:
        """A folder below the data folder is given relative to it, and with the other splits beside it."""
        if self._is_data_folder and canonical_split(folder.name) in ("train", "val", "test"):
            folder = folder if folder.parent == self.root else folder.parent
        return format_option(
            "data.images", (folder.relative_to(self.root) if self._is_data_folder else folder).as_posix()
        )

    def _shortlist(self, namesakes: _Images, image: ImageAnnotations, file: Path) -> list[Path]:
        """Return the namesakes that are best by the first five fields of `_FolderRating`, without rating each one."""
        if len(namesakes.paths) <= 1:
            return namesakes.paths
        stated = tuple(map(normalise_name, path_parts(image.name)[:-1]))
        for number in range(1, len(stated) + 1):
            if (closer := namesakes.group_by(_last_folders, number).get(stated[-number:])) is None:
                break
            namesakes = closer
        kinds = namesakes.group_by(self._classify)
        scores = {kind: (kind[0], _rate_splits(image.split, kind[1])) for kind in kinds}
        paths = []
        for kind in (kind for kind, score in scores.items() if score == max(scores.values())):
            group = kinds[kind]
            for number in range(len(self.root.parts) + 1, len(file.parts)):
                if (closer := group.group_by(_list_folders, number).get(file.parts[:number])) is None:
                    break
                group = closer
            if names := self._name_folders(file):
                group = group.group_by(self._name_folders).get(names, group)
            paths += group.paths
        return paths

    def _classify(self, path: Path) -> tuple[bool, str | None]:
        """Return whether a file's folder is one for images, and its split."""
        inner = path.parts[len(self.root.parts) : -1]
        is_derived = not DERIVED_WORDS.isdisjoint(split_words(" ".join(inner[-1:])))
        return not (is_derived or self.is_label_folder(path.parent)), find_split(inner)

    def _name_folders(self, path: Path) -> tuple[str, ...]:
        """Return the names of a file's folders, such as that of a case, without the words for splits and roles."""
        names = parse_folders(path.parts[len(self.root.parts) : -1]).rest
        return tuple(name for name in names if name not in _LABEL_WORDS)

    def _rate(self, image: ImageAnnotations, file: Path, folder: Path) -> _FolderRating:
        inner, path = folder.parts[len(self.root.parts) :], folder / file.name
        with_name, with_file = rate_folder(image.name, file, folder)
        is_image_folder, split = self._classify(path)
        return _FolderRating(
            with_name,
            is_image_folder,
            _rate_splits(image.split, split),
            with_file,
            bool(self._name_folders(file)) and self._name_folders(path) == self._name_folders(file),
            bool(inner) and _join_words(inner[-1]) in _join_words(file.stem),
            folder == file.parent,
        )
