"""Tracking the unusable images of each split, and raising if a split is missing or mostly unusable."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from anysize.data.dataset import Record, describe_plane, hide_outside_paths
from anysize.data.lost_files import LostSplitError
from anysize.errors import InputError
from anysize.findings import Finding, LeftOut, count, explain, relative_error
from anysize.formats.annotations import SplitFileError
from anysize.formats.image_finder import find_split, path_parts, split_of_setting
from anysize.formats.index import FileIndex
from anysize.formats.masks.names import ImageFile, Pair, canonical_split, parse_folders
from anysize.formats.settings import DataSettings
from anysize.formats.split_files import find_split_lists, read_split_list
from anysize.io.open import is_image
from anysize.io.source import ImageRef
from anysize.io.text import read_head

_SKIP_UNUSABLE = "--set data.skip_unusable=true"
_RESTORE_IMAGES = "Put the images in the data folder."


def require_most_usable(
    split: str, left_out: Sequence[LeftOut], usable: int, settings: DataSettings, root: Path, remedy: str = ""
) -> None:
    """Raise if more images of a split, or of `all`, are left out than are usable."""
    if len(left_out) <= usable or (usable and settings.skip_unusable):
        return
    where = "the data" if split == "all" else f"the {split} split"
    cause = (
        f"{len(left_out):,} of the {count(usable + len(left_out), 'image')} of {where} cannot be used, "
        f"such as {left_out[0].file}: {left_out[0].reason}"
    )
    other = f" To go on with the other {usable:,}, add {_SKIP_UNUSABLE}." if usable else ""
    remedy = remedy if "--set" in remedy else "Restore these files, or export them again."
    raise LostSplitError(cause, remedy + other, root)


class UnusableFiles:
    """Collects what is missing or unreadable in the data, by the split on disk that it belongs to.

    `found` has, for each split, the image and the label file of every pair that was found, readable or not.
    """

    def __init__(self, index: FileIndex, found: Mapping[str, Sequence[tuple[ImageRef, Path]]]) -> None:
        self._index, self._settings, self._root, self._found = index, index.settings, index.root, found
        self._left_out: dict[str, dict[str, LeftOut]] = defaultdict(dict)
        self._failed_pairs: dict[str, set[str]] = defaultdict(set)
        self._causes: dict[str, InputError] = {}
        """For each split, the first reason why it might be absent altogether."""
        if index.log.lost_test_split is not None:
            self._causes["test"] = index.log.lost_test_split
        self._add_label_files(index.log.failures)
        masks = index.log.masks_without_image
        for mask, split in zip(masks, self._splits_of_masks(masks), strict=True):
            self._add(split, self._name(mask), InputError("its image is not found", _RESTORE_IMAGES, mask))

    def add_pair(self, split: str, image: ImageRef, error: InputError) -> None:
        """Add a pair of `found` that cannot be read."""
        name = self._name(image.path) + describe_plane(image)
        self._failed_pairs[split].add(name)
        self._add(split, name, error)

    def add_missing_image(self, split: str | None, name: str, labels: Path) -> None:
        """Add a missing image that the annotation file `labels` names. `split` is the one that the file states."""
        name = name.removesuffix(".*")
        if split is None and len(self._found) > 1:
            split = find_split(path_parts(name)[:-1])
        split, cause = split or "train", f"the image '{name}' that it names is not found"
        self._add(split, name, InputError(cause, _RESTORE_IMAGES, labels))

    def _add_label_files(self, errors: Iterable[InputError]) -> None:
        """Add label files that could not be read, so that their images are not in `found`."""
        errors = [error for error in errors if error.path is not None]
        paths = [Path(error.path or "") for error in errors]
        if not errors:
            return
        suffixes = {labels.suffix.lower() for _, labels in self._pairs}
        for error, path, split in zip(errors, paths, self._splits_of_masks(paths), strict=True):
            same_stem = self._unlabelled_by_stem.get(path.stem, [])
            if isinstance(error, SplitFileError):
                split = error.split
            elif not (same_stem or is_image(path) or self._has_file_per_image):
                split = self._split_of(path, by_name=True) or "train"
                for image in self._images_of(path, split):
                    self._add(split, self._name(image), error)
                self._causes[split] = error
                continue
            elif path.suffix.lower() not in suffixes and not is_image(path):
                continue  # It is not one of the labels that are read.
            self._causes.setdefault(split, error)
            if same_stem or path.exists():
                images = [image for image in same_stem if self._split_of(image) in (split, None)]
                self._add(split, self._name(images[0] if images else path), error)

    def left_out(self, split: str) -> list[LeftOut]:
        """Return what is left out of one split, or of `all`."""
        splits = self._left_out if split == "all" else [split]
        return list({name: entry for part in splits for name, entry in self._left_out[part].items()}.values())

    def require_most_of(self, split: str) -> list[LeftOut]:
        """Return what is left out of one split, or of `all`. Raise if that is more than half of it."""
        splits = list(self._found) if split == "all" else [split]
        usable = sum(len(self._found[part]) - len(self._failed_pairs[part]) for part in splits)
        remedy = self._causes[split].remedy if split in self._causes else ""
        require_most_usable(split, self.left_out(split), usable, self._settings, self._index.given, remedy)
        return self.left_out(split)

    def require_training_splits(self) -> None:
        """Raise if `train` or `val` is lost, or if most of one is unusable as far as is known by now."""
        self._require_present("train", "To train on another split, give only its folder or annotation file as DATA.")
        self.require_most_of(next(iter(self._found)))
        if not self._settings.skip_unusable:
            self._require_present("val", f"To validate on a part of the training images, add {_SKIP_UNUSABLE}.")
            if "val" in self._found:
                self.require_most_of("val")

    def require_split_to_score(self, asked: str | None) -> None:
        """Raise if the split that `evaluate` is asked for is lost. By default that is `val`."""
        name = canonical_split(asked or "val")
        other = f"Or give --split one of the splits that are left: {', '.join(self._found)}."
        needed = [name]
        if name.casefold() == "all":
            needed = [] if self._settings.skip_unusable else ["train", "val"]
        # By default, data without a validation split is scored on its test split.
        if self._index.log.lost_test_split is not None and asked is None and "val" not in self._found:
            needed.append("test")
        for split in needed:
            self._require_present(split, other)

    def choose_test_records(self, usable: Sequence[Record]) -> tuple[list[Record], list[Finding]]:
        """Return the test images to score after training. A lost test split gives none, and must not stop the run."""
        if "test" in self._found:
            try:
                self.require_most_of("test")
                return hide_outside_paths(usable), []
            except LostSplitError as error:
                reason = error.cause
        elif "test" in self._causes:
            cause = relative_error(self._causes["test"], self._root)
            reason = f"{cause.path}: {cause.cause}"
        else:
            return [], []
        return [], [Finding("warning", f"The test split is not scored after training: {reason}.")]

    def _require_present(self, split: str, alternative: str) -> None:
        """Raise if a split is absent although the data shows that it should have one."""
        if split not in self._found and (error := self._causes.get(split) or self._find_evidence_of(split)):
            raise LostSplitError(
                f"the {split} split is lost: {error.cause}", f"{error.remedy} {alternative}", error.path
            )

    def _add(self, split: str, name: str, error: InputError) -> None:
        self._left_out[split].setdefault(name, explain(name, relative_error(error, self._root)))
        self._causes.setdefault(split, error)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix() if path.is_relative_to(self._root) else path.name

    def _folders(self, path: Path) -> tuple[str, ...]:
        return path.relative_to(self._root).parts[:-1] if path.is_relative_to(self._root) else ()

    @cached_property
    def _stated_paths(self) -> list[tuple[str, Path]]:
        """Each split of `data.splits` with the path of its labels, and again with that of its images."""
        return [
            (split_of_setting(name), self._index.resolve(text))
            for name, paths in self._settings.splits.items()
            for text in (paths.masks, paths.images)
        ]

    def _split_of(self, path: Path, *, by_name: bool = False) -> str | None:
        stated = {split for split, folder in self._stated_paths if path.is_relative_to(folder)}
        if len(stated) == 1:
            return stated.pop()
        if path.is_relative_to(self._root):
            return self._index.split_of(path, by_name=by_name)
        return find_split([path.stem]) if by_name else None

    @cached_property
    def _used_splits(self) -> set[str | None]:
        """The splits in which the used files lie. Unless `data.splits` names a file, its folder decides."""
        paths = self._used if self._stated_paths else {path.parts[:-1]: path for path in self._used}.values()
        return set(map(self._split_of, paths))

    def _splits_of_masks(self, masks: Sequence[Path]) -> list[str]:
        """Return the split of each label file of a single image: from a list that names it, or from its folders."""
        splits = {mask: self._split_of(mask) or "train" for mask in masks}
        files = [ImageFile(mask, self._name(mask), parse_folders(())) for mask in masks if is_image(mask)]
        for split, path in self._lists.items() if files else ():
            with suppress(InputError):
                splits |= {
                    pair.mask.path: split for pair in read_split_list(path, [Pair(file, file) for file in files])[0]
                }
        return [splits[mask] for mask in masks]

    @cached_property
    def _files(self) -> list[Path]:
        """All files of the data, unless the user has chosen some of them."""
        if not self._index.is_whole_folder or self._settings.splits:
            return []
        return self._index.folders.all_files(self._root)

    @cached_property
    def _used(self) -> set[Path]:
        bands = {path for pairs in self._found.values() for image, _ in pairs for path in image.band_files}
        return {path for pair in self._pairs for path in pair} | bands

    @cached_property
    def _lists(self) -> dict[str, Path]:
        """The list files of masks' splits, if the splits do not come from folders."""
        has_masks = all(is_image(path) for path in self._used)
        is_in_one_place = len(self._used_splits) == 1
        return (
            find_split_lists(path for path in self._files if not is_image(path))
            if has_masks and is_in_one_place
            else {}
        )

    @cached_property
    def _unused_images(self) -> list[Path]:
        return [path for path in self._files if is_image(path) and path not in self._used]

    @cached_property
    def _unlabelled_by_stem(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for path in self._unused_images:
            if parse_folders(self._folders(path)).role != "mask":
                images[path.stem].append(path)
        return images

    @cached_property
    def _unused_by_split(self) -> dict[str | None, list[Path]]:
        """The unused images in folders whose names match those of the used images except for the split."""
        names = {parse_folders(self._folders(path)).rest for path in self._used}
        images = defaultdict(list)
        for path in self._unused_images:
            # A folder below that of the split, such as that of a city, may be named differently in each split.
            is_in_split_folder = any(canonical_split(folder) in ("train", "val") for folder in self._folders(path))
            if parse_folders(self._folders(path)).rest in names or (
                is_in_split_folder and self._found.keys() != {"test"}
            ):
                images[self._split_of(path)].append(path)
        return images

    @cached_property
    def _pairs(self) -> list[tuple[Path, Path]]:
        return list(dict.fromkeys((image.path, labels) for pairs in self._found.values() for image, labels in pairs))

    @cached_property
    def _has_file_per_image(self) -> bool:
        return len({labels for _, labels in self._pairs}) == len(self._pairs) > 1

    def _images_of(self, labels: Path, split: str) -> list[Path]:
        """Return the unlabelled images that an unreadable annotation file was probably for."""
        beside = [image for image in self._unused_images if image.parent == labels.parent]
        elsewhere = self._unused_by_split[split] or self._unused_by_split[None]
        return beside or [image for image in elsewhere if parse_folders(self._folders(image)).role != "mask"]

    def _names_tiles(self, path: Path) -> bool:
        """Whether a list names tiles that a script is yet to cut from the images, as `a_17` is from `a`."""
        stems = {file.stem for file in self._used}
        lines = read_head(path, 4096).decode(errors="replace").split()[:8]
        sources = {re.sub(r"_\d+(\.\w+)?$", "", line) for line in lines}
        return bool(lines) and stems.isdisjoint(lines) and sources <= stems

    def _find_evidence_of(self, split: str) -> InputError | None:
        """Return what shows that the data was meant to have a split of which no pair was found."""
        stated = [path for name, path in self._stated_paths if name == split]
        # A config's folders that do not exist at all are not used, and the layout is then detected automatically.
        if stated and any(path.exists() for _, path in self._stated_paths):
            missing = [path for path in stated if not path.exists()]
            cause = "there is no such folder or file" if missing else "it holds no usable labels"
            return InputError(cause, f"Restore it, or correct data.splits.{split}.", (missing or stated)[0])
        if split in self._lists and any(name in self._found for name in self._lists):
            if self._names_tiles(self._lists[split]):
                return None
            return InputError("it names no image that has a mask", "Restore the list.", self._lists[split])
        if not any(self._used_splits) or self._settings.images or split in self._used_splits:
            return None
        if not (unused := self._unused_by_split[split]):
            return None
        if parse_folders(self._folders(unused[0])).role == "mask":
            return InputError("its masks have no images", "Restore the folder of their images.", unused[0].parent)
        is_beside = self._has_file_per_image and all(image.parent == labels.parent for image, labels in self._pairs)
        if split != "train" and is_beside:
            return None  # No folder or shared file is missing, so these images were merely never labelled.
        return InputError("no labels are found for its images", "Restore their label folder or file.", unused[0].parent)
