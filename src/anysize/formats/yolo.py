"""YOLO's labels for segmentation and pose: a text file per image, a row per object, and coordinates from 0 to 1."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import (
    MALFORMED,
    Annotation,
    AnnotationFile,
    Category,
    FindingLog,
    ImageAnnotations,
    SplitFileError,
    parse_name,
    parsing,
)
from anysize.formats.base import Format, Match
from anysize.formats.image_finder import find_split, normalise_name, path_parts
from anysize.formats.index import YAML_SUFFIXES, FileIndex, relative_name
from anysize.formats.shapes import Polygons
from anysize.formats.split_files import find_moved_path
from anysize.formats.unnamed_images import find_unnamed_images
from anysize.formats.yolo_export import UNEDITED_KEY, YoloExporter, labels_digest
from anysize.io.text import read_text, read_yaml
from anysize.structures.keypoints import UNLABELLED, VISIBLE
from anysize.structures.schema import MAX_CLASSES

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names")
_USUAL_YAML_STEMS = ("data", "dataset")
_BOX_ROW_LENGTH = 5
"""How many numbers a row needs for a class and a box."""
_MAX_COORDINATE = 2
"""Coordinates may be a little outside the image. Beyond this they are pixels, or not coordinates at all."""
_SAMPLED_FILES = 50

_KeypointShape = tuple[int, int]
"""YOLO's `kpt_shape`: how many keypoints an object has, and how many numbers each of them takes."""


@dataclass
class _Description:
    """What the dataset's YAML file, or its plain list of names, says."""

    path: Path | None = None
    files: set[Path] = field(default_factory=set)
    """The files that this was read from."""
    names: dict[int, str] = field(default_factory=dict)
    keypoint_shape: _KeypointShape | None = None
    keypoint_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By class number or class name."""
    flip_indices: tuple[int, ...] = ()
    splits: dict[str, set[Path | str]] = field(default_factory=dict)
    """Each split's folders, and the last parts of the paths in its list files."""
    missing: dict[str, Path] = field(default_factory=dict)
    """For each split whose list or folder does not exist, where it should be."""
    unedited: set[str] | None = None
    """If `predict` wrote the labels, their digests."""

    def make_category(self, number: int, shape: _KeypointShape | None) -> Category:
        name = self.names.get(number, str(number))
        if shape is None:
            return Category(name, number)
        names = self.keypoint_names.get(str(number)) or self.keypoint_names.get(name)
        names = names or tuple(map(str, range(shape[0])))
        pairs = [(names[index], names[partner]) for index, partner in enumerate(self.flip_indices) if index < partner]
        # Exporters write the identity when they do not know the pairs.
        return Category(name, number, names, flip_pairs=tuple(pairs) or None)

    def split_of(self, image: Path) -> str | None:
        """Return the first of the splits that name the image most exactly."""
        keys: list[Path | str] = [*(_path_key(image.parts[-length:]) for length in (3, 2, 1)), *image.parents]
        return next((name for key in keys for name, members in self.splits.items() if key in members), None)


class Yolo(Format):
    title = "YOLO"
    exporter = YoloExporter
    locates_images = True

    def detect(self, index: FileIndex) -> Iterator[Match]:
        texts = index.files([".txt"])
        if not texts:
            return
        files = index.files([*YAML_SUFFIXES, ".txt", ".names"]) if index.given.is_dir() else [index.given]
        for output in _find_outputs(files, index.log):
            assert output.path is not None
            below = [path for path in texts if path.is_relative_to(output.path.parent)]
            files, texts = [path for path in files if path != output.path], sorted(set(texts) - set(below))
            if below := [path for path in below if index.finder.find(f"{path.stem}.*")]:
                yield Match(index, index.root, (below, output))
        description = _find_description(files, index.log)
        texts = [
            path
            for path in texts
            if (
                index.finder.find(f"{path.stem}.*")
                or "labels" in map(str.lower, path.parts[len(index.root.parts) :][-3:])
            )
            and path not in description.files
            and path.name.lower() not in _NAME_LISTS
        ]
        folders = {path.parent for path in texts}
        predicted = {folder for folder in folders if "predict" in relative_name(folder, index.root).lower()}
        if predicted and index.settings.label_rules > 1 and not index.settings.predictions:
            # Ultralytics writes its predictions to runs/segment/predict/labels.
            texts = [path for path in texts if path.parent not in predicted] or texts
        if not texts and not description.missing:
            return
        if description.names or any(map(_has_rows, texts[:: len(texts) // _SAMPLED_FILES + 1])):
            yield Match(index, index.root, (texts, description))

    def read(self, match: Match) -> list[AnnotationFile]:
        index, log = match.index, match.index.log
        texts, description = match.content
        tables = {}
        for path in texts:
            try:
                tables[path] = _read_rows(path)
            except InputError as error:
                splits = {description.split_of(image) for image in index.finder.find(f"{path.stem}.*")}
                split = splits.pop() if len(splits) == 1 else None
                log.failures.append(SplitFileError(error.cause, error.remedy, error.path, split) if split else error)
        shape = description.keypoint_shape or _infer_keypoint_shape(
            _list_usual_rows(tables, index), index.settings.label_rules
        )
        if description.keypoint_shape:
            _check_keypoint_shape(description, [row for rows in tables.values() for row in rows])
        elif shape:
            message = f"The rows are read as a box and {shape[0]} keypoints; kpt_shape in a data.yaml overrides that."
            log.add("note", message)
        categories = {number: description.make_category(number, shape) for number in description.names}
        declared = tuple(categories.values())
        files = []
        for path, rows in tables.items():
            folders = path.parts[len(index.root.parts) : -1]
            name = "/".join([*("images" if part.lower() == "labels" else part for part in folders), f"{path.stem}.*"])
            image = ImageAnnotations(name, split=index.split_of(path), is_normalised=True)
            for row in rows:
                with log.skip_malformed(path):
                    if (number := int(row[0])) not in categories:
                        categories[number] = description.make_category(number, shape)
                        if declared:
                            log.add("warning", "Class numbers without a name: <n>.", path)
                    # The box comes first, so that the object of a broken row does not become background.
                    image.annotations.append(annotation := Annotation(categories[number], box=_read_box(row, shape)))
                    _read_coordinates(row, annotation, shape)
            # A file whose rows are all broken does not say that its image is empty.
            image.is_unlabelled = bool(rows) and not image.annotations and index.settings.label_rules > 1
            index.finder.locate([image], path)
            files.append(AnnotationFile(path, self.title, [image], declared))
        if description.unedited is not None:
            for file in files:
                is_unedited = labels_digest(file.path.name, read_text(file.path).splitlines()) in description.unedited
                file.is_predicted, file.images[0].origin = True, "predicted" if is_unedited else "corrected"
            return files
        labelled = [file.images[0] for file in files]
        folders_with_labels = {image.path.parent for image in labelled if image.path}
        predicted = {path.stem for path in index.folders.unedited if path.suffix == ".txt"}
        for path, split in find_unnamed_images(labelled, labelled, index).items():
            image = ImageAnnotations(path.name, path=path, split=split)
            is_empty = path.parent in folders_with_labels and predicted.isdisjoint((path.stem, path.name))
            image.missing_as = "background" if is_empty else "skip"
            index.finder.add_bands(image)
            files.append(AnnotationFile(path, self.title, [image]))
        files = _assign_splits(files, description, log)
        present = {file.images[0].split or "train" for file in files}
        for split, path in description.missing.items():
            if split not in present:
                cause = "the YAML file names it, and it does not exist"
                log.failures.append(SplitFileError(cause, "Restore it, or correct the YAML file.", path, split))
        return files


def _has_rows(path: Path) -> bool:
    with suppress(InputError):
        return any(len(row) >= _BOX_ROW_LENGTH for row in _read_rows(path))
    return False


def _read_rows(path: Path) -> list[np.ndarray]:
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.partition("#")[0].replace('"', "").strip(" \t;,\x1a")
        if not line:
            continue
        has_decimal_commas = "." not in line and re.search(r"[\s;]", line) and not re.search(r",\s", line)
        try:
            row = np.array(re.split(r"[\s;,]+", line.replace(",", ".") if has_decimal_commas else line), np.float64)
            if not (0 <= row[0] < 1 << 31 and row[0].is_integer()):
                raise ValueError("the first number is not a class")
        except ValueError as error:
            cause = f"line {number} is not a class number followed by coordinates"
            raise InputError(cause, "Fix the line, or export the labels again.", path) from error
        rows.append(row)
    return rows


def _list_usual_rows(tables: dict[Path, list[np.ndarray]], index: FileIndex) -> list[np.ndarray]:
    """Return the rows without mere boxes, and without the few that differ if nearly all have one length."""
    rows = [row for rows in tables.values() for row in rows]
    lengths = Counter(len(row) for row in rows if len(row) > _BOX_ROW_LENGTH)
    if not lengths or index.settings.label_rules == 1:
        return rows
    ((length, frequency),) = lengths.most_common(1)
    return [row for row in rows if len(row) == length] if frequency >= 0.8 * lengths.total() else rows


def _infer_keypoint_shape(rows: Sequence[np.ndarray], label_rules: int) -> _KeypointShape | None:
    """Distinguish keypoints from polygons: keypoints have visibility flags, or are inside the box."""
    if len({len(row) for row in rows}) != 1 or len(rows[0]) <= _BOX_ROW_LENGTH:
        return None
    table, numbers = np.array(rows), len(rows[0]) - _BOX_ROW_LENGTH
    if numbers % 3 == 0 and np.isin(table[:, _BOX_ROW_LENGTH + 2 :: 3], (0, 1, 2)).all():
        return numbers // 3, 3
    if numbers % 2 or (numbers <= 4 and label_rules == 1) or len(rows) <= 3:
        return None
    points, centres, sides = (
        table[:, _BOX_ROW_LENGTH:].reshape(len(rows), -1, 2),
        table[:, None, 1:3],
        table[:, None, 3:_BOX_ROW_LENGTH],
    )
    # The box is enlarged by 10%, and (0, 0) marks an unlabelled point.
    is_inside = (np.abs(points - centres) <= 0.55 * sides).all(axis=2) | ~points.any(axis=2)
    # A polygon's second corner is near its first, and read as a size it gives a box far too large for the rest.
    fills_box = np.ptp(points, axis=1).max(axis=1) >= 0.5 * sides[:, 0].max(axis=1)
    size_differs = np.abs(centres - sides).max(axis=(1, 2)) > 0.1
    if numbers <= 4:
        # Three or four corners are a polygon or an oriented box, unless every box that they would give is plausible.
        if (np.abs(centres - 0.5) + sides / 2 > 0.51).any() or not is_inside.all():
            return None
        fills_box |= numbers == 2
    are_keypoints = is_inside.mean() >= 0.95 and (fills_box & size_differs).mean() >= 0.5
    return (numbers // 2, 2) if are_keypoints else None


def _check_keypoint_shape(description: _Description, rows: Sequence[np.ndarray]) -> None:
    """Raise if most rows do not have the keypoints that `kpt_shape` states."""
    assert description.keypoint_shape is not None
    count, numbers = description.keypoint_shape
    lengths = Counter(len(row) - _BOX_ROW_LENGTH for row in rows if len(row) > _BOX_ROW_LENGTH)
    if not lengths:
        return
    ((length, frequency),) = lengths.most_common(1)
    table = np.array([row[_BOX_ROW_LENGTH:] for row in rows if len(row) == _BOX_ROW_LENGTH + length])
    has_flags = length % 3 == 0 and np.isin(table[:, 2::3], (0, 1, 2)).all() and table[:, 2::3].any()
    if 2 * lengths[count * numbers] >= lengths.total() and not (has_flags and numbers == 2):
        return
    stated = f"kpt_shape is [{count}, {numbers}]"
    found = 3 if has_flags or length % 2 else 2
    if length % found or 2 * frequency <= lengths.total():
        cause = f"{stated}, but the label rows do not have {count * numbers} numbers after the box"
        raise InputError(cause, "If they are polygons, remove kpt_shape.", description.path)
    cause = f"{stated}, but the label rows have {length // found} keypoints of {found} numbers each"
    raise InputError(cause, f"Change it to kpt_shape: [{length // found}, {found}].", description.path)


def _read_box(row: np.ndarray, shape: _KeypointShape | None) -> np.ndarray:
    """Return the box that a row states, or else the one around its polygon's usable corners."""
    if shape is None and len(row) > _BOX_ROW_LENGTH + 1:
        corners = row[1 : len(row) - 1 + len(row) % 2].reshape(-1, 2)
        corners = corners[(np.abs(corners) <= _MAX_COORDINATE).all(axis=1)]
        return np.array([corners.min(axis=0), corners.max(axis=0)])
    centre, sides = _require_normalised(row[1:_BOX_ROW_LENGTH]).reshape(2, 2)
    return np.array([centre - sides / 2, centre + sides / 2])


def _read_coordinates(row: np.ndarray, annotation: Annotation, shape: _KeypointShape | None) -> None:
    """Give the annotation the row's polygon or keypoints, if it has any."""
    _require_normalised(row[1:])
    if shape is None and len(row) > _BOX_ROW_LENGTH + 1:
        annotation.shape, annotation.box = Polygons.from_rings([row[1:].reshape(-1, 2)]), None
    elif shape is not None and len(row) > _BOX_ROW_LENGTH:
        points = row[_BOX_ROW_LENGTH:].reshape(shape)
        if shape[1] == 2:
            is_labelled = (points >= 0).all(axis=1) & points.any(axis=1)
            points = np.column_stack([points, np.where(is_labelled, VISIBLE, UNLABELLED)])
        annotation.point_names, annotation.points = annotation.category.keypoints, points


def _require_normalised(values: np.ndarray) -> np.ndarray:
    if not (np.abs(values) <= _MAX_COORDINATE).all():
        raise ValueError("coordinates must run from 0 to 1")
    return values


def _assign_splits(files: list[AnnotationFile], description: _Description, log: FindingLog) -> list[AnnotationFile]:
    """Give each image the split that the YAML file states, and return the files of the images that have one."""
    images = [file.images[0] for file in files]
    splits = [description.split_of(image.path) if image.path else None for image in images]
    if not any(splits):
        return files
    kept = []
    for file, image, split in zip(files, images, splits, strict=True):
        if split or not image.path or (image.split and image.split not in description.splits):
            image.split = split or image.split
            kept.append(file)
        else:
            log.add_left_out("note", "Images that the YAML file puts in no split are left out: <n>.", image.path)
    return kept


def _find_outputs(files: Sequence[Path], log: FindingLog) -> Iterator[_Description]:
    """Yield the descriptions that `predict` wrote, the deepest first. Each applies to the labels below it."""
    for path in sorted(files, key=lambda path: -len(path.parts)):
        if path.match("data*.yaml") and f"{UNEDITED_KEY}:" in read_text(path):
            content = read_yaml(path)
            with parsing(path, "YOLO dataset"):
                description = _read_description(path, content, log)
                description.unedited = set(str(content[UNEDITED_KEY]).split())
            yield description


def _find_description(files: Sequence[Path], log: FindingLog) -> _Description:
    """Read the first YAML file that is YOLO's, preferring the usual names, or else a list of class names."""
    yamls = [path for path in files if path.suffix.lower() in YAML_SUFFIXES]
    for path in sorted(yamls, key=lambda path: (len(path.parts), path.stem.lower() not in _USUAL_YAML_STEMS)):
        try:
            content = read_yaml(path)
        except InputError:
            if path.stem.lower() in _USUAL_YAML_STEMS:
                raise
            continue
        has_classes = isinstance(content, dict) and content.keys() & {"names", "nc"}
        if has_classes and not isinstance(content.get("train"), dict):
            with parsing(path, "YOLO dataset"):
                return _read_description(path, content, log)
    for path in files:
        if path.name.lower() in _NAME_LISTS:
            return _Description(
                path, {path}, dict(enumerate(filter(None, map(str.strip, read_text(path).splitlines()))))
            )
    return _Description()


def _read_description(path: Path, content: dict[str, Any], log: FindingLog) -> _Description:
    names = content.get("names") or range(min(int(content["nc"]), MAX_CLASSES))
    names = [names] if isinstance(names, str) else names
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    description = _Description(path, {path}, {int(number): parse_name(name) for number, name in numbered})
    if content.get("kpt_shape"):
        count, numbers = description.keypoint_shape = int(content["kpt_shape"][0]), int(content["kpt_shape"][1])
        for key, point_names in (content.get("kpt_names") or {}).items():
            description.keypoint_names[parse_name(key)] = tuple(map(parse_name, point_names))
        name_counts = set(map(len, description.keypoint_names.values()))
        if not 0 < count <= MAX_CLASSES or numbers not in (2, 3) or name_counts - {count}:
            raise ValueError("kpt_shape must be [count, 2] or [count, 3], and kpt_names must name that many")
        with suppress(*MALFORMED):
            partners = tuple(map(int, content["flip_idx"]))
            if min(partners) >= 0 and [partners[partner] for partner in partners] == list(range(count)):
                description.flip_indices = partners
        if content.get("flip_idx") and not description.flip_indices:
            log.add("warning", "flip_idx does not pair the keypoints, and is not used.", path)
    base = parse_name(content.get("path") or "")
    for key in ("train", "val", "valid", "validation", "test"):
        split, entries = find_split([key]) or key, content.get(key) or []
        for stated in map(parse_name, entries if isinstance(entries, list) else [entries]):
            if (found := find_moved_path(path.parent, f"{base}/{stated}")) is not None:
                description.files.add(found)
                members = description.splits.setdefault(split, set())
                if found.is_dir():
                    members.add(found)
                else:
                    members.update(_path_key(path_parts(line)[-3:]) for line in read_text(found).splitlines())
            elif key == "train" or stated.lower().endswith(".txt"):
                # Roboflow names a validation folder even in an export that has none, so that one is not missed.
                description.missing[split] = path.parent.joinpath(*(p for p in path_parts(stated) if p != ".."))
    return description


def _path_key(parts: Sequence[str]) -> str:
    return normalise_name("/".join(parts))
