"""The one rule that puts the images of any label format into splits.

A YAML or JSON file that declares the splits comes first. Next are the paths of the images and their labels, unless
lists or a table name a split that the paths lack. If all images are still in one split, their names decide.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.formats.annotations import AnnotationFile, FindingLog
from anysize.formats.image_finder import find_split, list_other_words, path_parts
from anysize.formats.index import FileIndex, relative_name
from anysize.formats.layouts.split_folders import read_sibling_folders
from anysize.formats.masks.names import SPLITS, canonical_split, follows_first_rules, split_words
from anysize.formats.split_files import (
    Declaration,
    ExampleLookup,
    SplitExample,
    find_split_lists,
    read_split_mappings,
    read_split_tables,
)

_FORMAT_WORDS = frozenset(
    {"coco", "lvis", "v", "instance", "instances", "person", "keypoints", "stuff", "panoptic", "via", "region"}
)
"""Beside these words, as in `instances_val2017.json`, a split's name is not a part of a project's name."""
_Declarations = dict[str, Declaration]
_Splits = list[tuple[str | None, ...]]
"""For each example, the splits that it is in. It is in none if it is left out, and in None if nothing names one."""


def assign_splits(
    index: FileIndex, examples: Sequence[SplitExample], log: FindingLog, *, read_yaml: bool = True
) -> _Splits:
    """Return the splits of each example. Raises if the list of the training or validation images is unreadable."""
    if index.settings.label_rules > 1:
        examples = read_sibling_folders(examples, index.root)
    return _SplitChooser(index, examples, log).choose(read_yaml and index.settings.label_rules > 1)


def assign_annotation_splits(index: FileIndex, files: Sequence[AnnotationFile]) -> None:
    """Set the splits of the images in annotation files, and remove the images that are in none."""
    if index.settings.splits or index.settings.label_rules == 1:
        return
    _prefer_image_folders(index, files)
    examples = [
        SplitExample(image.path or index.root.joinpath(*path_parts(image.name)), file.path, image.split)
        for file in files
        for image in file.images
    ]
    # YOLO's reader applies its own YAML file.
    is_split_yolo = any(file.format == "YOLO" for file in files) and len({example.split for example in examples}) > 1
    splits = iter(assign_splits(index, examples, index.log, read_yaml=not is_split_yolo))
    for file in files:
        file.images = [
            image if split == image.split else replace(image, split=split)
            for image in file.images
            for split in next(splits)
        ]


def _prefer_image_folders(index: FileIndex, files: Sequence[AnnotationFile]) -> None:
    """If the annotation files put all images in one split, check whether their names really mean that."""
    images = [image for file in files for image in file.images]
    splits = {image.split for file in files if not file.is_predicted for image in file.images}
    # A file that could not be read may have been that of another split.
    if len(splits) != 1 or None in splits or index.log.failures:
        return
    is_project_name = all(
        find_split([file.path.stem]) in splits
        and list_other_words(file.path.stem) - _FORMAT_WORDS
        and index.split_of(file.path) is None
        for file in files
        if not file.is_predicted
    )
    by_folder = [index.split_of_image(image.path) if image.path else None for image in images]
    if is_project_name or (splits == {"train"} and len({split or "train" for split in by_folder}) > 1):
        for image, split in zip(images, by_folder, strict=True):
            image.split = split


class _SplitChooser:
    def __init__(self, index: FileIndex, examples: Sequence[SplitExample], log: FindingLog) -> None:
        self._root, self._examples, self._log = index.root, examples, log
        labels = {example.labels for example in examples}
        found = index.files((".yaml", ".yml", ".json", ".txt", ".lst", ".list", ".csv", ".tsv"))
        self._files = [path for path in found if path not in labels and path not in index.claimed]
        self._by_path = {example.split or "train" for example in examples if example.labels}

    @cached_property
    def _lookup(self) -> ExampleLookup:
        return ExampleLookup(self._examples)

    def choose(self, read_yaml: bool) -> _Splits:
        if read_yaml and (declared := self._read_mapping()):
            return self._apply(declared)
        if follows_first_rules():
            declared = self._read_lists() if len(self._by_path) == 1 else {}
        else:
            declared = self._read_lists() or self._read_table()
        if len(self._by_path) == 1 or declared.keys() - self._by_path:
            if declared:
                return self._apply(declared)
        else:
            self._report_disagreement(declared)
        if not any(example.split for example in self._examples) and (named := self._read_names()):
            self._log.findings.append(Finding("note", "The splits are read from the images' names.", topic="Splits"))
            return named
        return [(example.split,) for example in self._examples]

    def _declare(self, file: Path, entries: dict[str, list[str]]) -> _Declarations:
        declared = {split: self._lookup.declare(file, lines, split) for split, lines in entries.items()}
        return {split: found for split, found in declared.items() if self._has_labels(found)}

    def _has_labels(self, found: Declaration) -> bool:
        return any(self._examples[position].labels for position in found.members)

    def _read_mapping(self) -> _Declarations:
        for file, entries in read_split_mappings(self._files):
            declared = self._declare(file, entries)
            held_out = {position for split in declared.keys() - {"train"} for position in declared[split].members}
            if not 0 < len(held_out) < len(self._examples):
                continue
            if "train" in declared:
                # The folder of the training images may contain the folders of the others.
                members = [position for position in declared["train"].members if position not in held_out]
                declared["train"] = declared["train"]._replace(members=members)
            return {split: found for split, found in declared.items() if found.members}
        return {}

    def _read_lists(self) -> _Declarations:
        declared = {}
        for split, path in find_split_lists(self._files).items():
            try:
                found = self._lookup.read_list(path, split)
            except InputError as error:
                if len(self._by_path) == 1:
                    skip_test_split(self._log, split, error)
                continue
            if self._has_labels(found):
                declared[split] = found
            elif len(self._by_path) == 1:
                self._log.findings += found.report()
        if self._log.lost_test_split is not None and "train" not in declared:
            message = "The list of the test images cannot be read, so they may be among the training images."
            self._log.findings.append(Finding("warning", message))
        return declared

    def _read_table(self) -> _Declarations:
        def rate(declared: _Declarations) -> tuple[int, int]:
            # The column of names finds the most examples, each in one split.
            members = [position for found in declared.values() for position in found.members]
            return 2 * len(set(members)) - len(members), -sum(len(found.unmatched) for found in declared.values())

        for file, columns in read_split_tables(self._files):
            # Row numbers may equal the images' names by chance, so later columns win ties.
            best = max((self._declare(file, column) for column in reversed(columns)), key=rate, default={})
            if len(best) > 1 and 2 * rate(best)[0] > sum(example.labels is not None for example in self._examples):
                return best
        return {}

    def _read_names(self) -> _Splits:
        """Read splits from names such as `train_1.png`, if every image is named so and some are for training."""
        named: _Splits = []
        for example in self._examples:
            splits = SPLITS.keys() & map(canonical_split, split_words(example.image.stem))
            if len(splits) != 1 and example.labels:
                return []
            named.append(tuple(splits) if len(splits) == 1 else ())
        labelled = {splits for splits, example in zip(named, self._examples, strict=True) if example.labels}
        return named if {("train",)} < labelled else []

    def _apply(self, declared: _Declarations) -> _Splits:
        splits: _Splits = [() for _ in self._examples]
        for split, found in declared.items():
            images = {self._examples[position].image for position in found.members}
            message = f"The {split} split is the {count(len(images), 'image')} in {self._name(found.file)}."
            self._log.findings += [*found.report(), Finding("note", message, topic="Splits")]
            for position in found.members:
                splits[position] += (split,)
        unlisted: dict[str, None] = {}
        for position, example in enumerate(self._examples):
            split = (example.split or "train") if len(self._by_path) > 1 else "train"
            if not splits[position] and split not in declared:
                splits[position] = (split,)
            elif not splits[position] and example.labels:
                unlisted[self._name(example.image)] = None
        if unlisted:
            message = f"Left out: {count(len(unlisted), 'image')} that no list names."
            self._log.findings.append(Finding("warning", message, tuple(unlisted), images_left_out=len(unlisted)))
        return splits

    def _report_disagreement(self, declared: _Declarations) -> None:
        for split, found in declared.items():
            listed = (self._examples[position] for position in found.members)
            if names := tuple(self._name(entry.image) for entry in listed if (entry.split or "train") != split):
                message = (
                    f"{self._name(found.file)} puts {count(len(names), 'image')} in the {split} split, but their "
                    "paths name another split. The paths are followed."
                )
                self._log.findings.append(Finding("warning", message, names))

    def _name(self, path: Path) -> str:
        return relative_name(path, self._root)


def skip_test_split(log: FindingLog, split: str, error: InputError) -> None:
    """Raise the error, unless it concerns the test split, which training can do without."""
    if split != "test":
        raise error
    log.lost_test_split = error
