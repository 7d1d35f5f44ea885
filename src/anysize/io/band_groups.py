"""Recognising by their names the files that are the bands of one image, such as `x_B02.tif` and `x_B03.tif`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from anysize.errors import InputError
from anysize.io.text import parse_json, read_text

_WORDS = (
    *("rgb", "red", "r", "green", "g", "blue", "b", "yellow", "coastal", "rededge", "nir", "swir", "swir1", "swir2"),
    *("vv", "vh", "hh", "hv", "dapi", "hoechst", "gfp", "fitc", "yfp", "cfp", "rfp", "tritc", "mcherry", "cy3", "cy5"),
    *("brightfield", "phase", "dic"),
)
_MODALITIES = ("t1", "t1n", "t1w", "t1c", "t1ce", "t1gd", "t2", "t2w", "t2f", "flair", "adc", "dwi", "ct", "pet")
_BAND_ORDER = {name: number for number, name in enumerate((*_WORDS, *_MODALITIES))}
_START, _END = r"(?<![^\W_])", r"(?![^\W_])"
_WAVELENGTH = rf"{_START}w\d(?:[a-z][^_]*|[0-9a-f]{{8}}-[^_]*|{_END})"
"""MetaMorph's w1, which may be followed by the channel's name or by a code."""
_MARKS = {
    kind: re.compile(pattern, re.IGNORECASE)
    for kind, pattern in {
        "channel": rf"(?<![^\W\d_])(?:channel|ch)[_-]?\d{{1,2}}(?!\d)|{_WAVELENGTH}",
        "word": rf"{_START}(?:{'|'.join(_WORDS)}){_END}",
        "modality": rf"{_START}(?:{'|'.join(_MODALITIES)}){_END}",
        "satellite": rf"{_START}(?:band[_-]?|b)\d{{1,2}}a?(?:_[126]0m)?{_END}",
        "letter c": rf"{_START}c\d{{1,2}}{_END}",
        "number": r"(?<=_)00\d\d$",
        "landsat": r"(?<=_)(?:[1-8]0|6[12])$",
        "date": rf"{_START}(?:pre|post|before|after){_END}",
    }.items()
}
"""The kinds of mark that tell an image's files apart, from the most reliable to the least."""
_ANY_MARK = re.compile(r"(?=[^\W\d_]|00)(?:" + "|".join(mark.pattern for mark in _MARKS.values()) + ")", re.IGNORECASE)
_LANDSAT = re.compile(r"landsat|lsat|(?<![a-z])(?:etm|tm|l[et]?0?[457])(?![a-z])", re.IGNORECASE)
"""Older Landsat products number their bands 10, 20 and so on. Without the sensor's name, those are tiles or frames."""
_DATE_FOLDER = re.compile(r"[a-z]|(?:t|time|date|im|img|imgs|image|images)[_-]?\d+", re.IGNORECASE)
_DATE_PAIRS = (("a", "b"), ("1", "2"), ("0", "1"), ("pre", "post"), ("before", "after"))
"""The marks of the earlier and the later image in change detection."""
_TILE_ROW = re.compile(rf"{_START}(?:r|row)[_-]?\d+{_END}", re.IGNORECASE)
_OTHER_WELL = re.compile(rf"{_START}[ad-p]\d{{1,2}}{_END}", re.IGNORECASE)
_SEQUENCE_WORD = re.compile(r"(?<![a-z])(?:frame|slice|plane|time|page|tile|patch|crop|[tzf])s?_$", re.IGNORECASE)
_MAX_NUMBERED_BANDS = 8


class BandGroup(NamedTuple):
    """The files of one image."""

    path: Path
    """The path that the image would have without the band's mark. No such file need exist."""
    files: tuple[Path, ...]
    """In band order."""
    is_declared: bool
    """Whether nnU-Net's `dataset.json` says so. Otherwise only the names do, and labels for each file overrule them."""
    missing: tuple[str, ...] = ()
    """The marks of the bands that most other images have, and this one lacks."""
    are_dates: bool = False
    """Whether the files show one place before and after a change. Each may then be a colour image."""

    def check_complete(self) -> None:
        """Raise InputError if the image lacks a band."""
        if self.missing:
            cause = f"this image's bands are separate files, and the file of band {', '.join(self.missing)} is missing"
            raise InputError(cause, "Add the missing file, or remove the image's other files.", self.files[0])


class _Template(NamedTuple):
    """A path with the band's mark cut out of its name."""

    folder: Path
    before: str
    after: str
    suffix: str

    def join(self) -> Path:
        stem = self.before.rstrip("_-. ") + self.after if self.before else self.after.lstrip("_-. ")
        return self.folder / ((stem or self.folder.name or "image") + self.suffix)


def group_band_files(paths: Iterable[Path], bands: int | None = None) -> list[BandGroup]:
    """Find the images whose bands are separate files. A path that is in no group is an image of its own.

    `bands` is the band count of the model that will read them. A grey or RGB model can read each file alone, so for it
    only groups of its band count are made. No image is opened.
    """
    everything, groups = list(paths), []
    remaining = [path for path in everything if _may_have_mark(path)]
    for kind in _MARKS:
        found = [group for group in _group_by_mark(remaining, everything, kind, bands) if _suits(group, bands)]
        used = {file for group in found for file in group.files}
        remaining = [path for path in remaining if path not in used] if used else remaining
        groups += found
    return sorted(groups, key=lambda group: group.files[0].parts)


def _may_have_mark(path: Path) -> bool:
    """A quick test that most names fail, so that a large dataset without band files is not slowed down."""
    folder, _, name = str(path).rpartition(os.sep)
    stem = name.rpartition(".")[0].removesuffix(".ome")
    if stem[-3:-2] == "_" and _LANDSAT.search(stem):
        return True
    return _ANY_MARK.search(stem) is not None or _is_marked_folder(folder)


@lru_cache(256)
def _is_marked_folder(folder: str) -> bool:
    return bool(_ANY_MARK.search(Path(folder).name) or _DATE_FOLDER.fullmatch(Path(folder).name))


def _suits(group: BandGroup, bands: int | None) -> bool:
    return group.is_declared or bands not in (1, 3) or len(group.files) + len(group.missing) == bands


def _cut_mark(path: Path, kind: str) -> tuple[_Template, str] | None:
    """Cut the mark out of a file's name, its folder's name, or both, as in train_red/red_1.tif."""
    stem, folder = path.stem.removesuffix(".ome"), path.parent
    suffix, matches = path.name[len(stem) :], list(_MARKS[kind].finditer(stem))
    if kind == "landsat" and not _LANDSAT.search(stem):
        return None
    plain_folder, folder_mark = _cut_folder_mark(folder, kind)
    if not matches:
        return None if folder_mark is None else (_Template(plain_folder, stem, "", suffix), folder_mark)
    match = matches[-1]
    if folder_mark is not None and folder_mark.lower() == match[0].lower():
        folder = plain_folder
    # A microscope may follow w1 with a code that differs for each file.
    mark = match[0][:2] if re.fullmatch(r"w\d[0-9a-f]{8}-.*", match[0], re.IGNORECASE) else match[0]
    return _Template(folder, stem[: match.start()], stem[match.end() :], suffix), mark


@lru_cache(256)
def _cut_folder_mark(folder: Path, kind: str) -> tuple[Path, str | None]:
    # Folders named c1 or video_0001 are more often classes and sequences.
    match = None if kind in ("letter c", "number", "landsat") else _MARKS[kind].search(folder.name)
    if kind == "date":
        match = _DATE_FOLDER.fullmatch(folder.name) or match
    if match is None:
        return folder, None
    return folder.parent / (folder.name[: match.start()] + folder.name[match.end() :]).strip("_-. "), match[0]


def _group_by_mark(paths: list[Path], neighbours: list[Path], kind: str, bands: int | None) -> list[BandGroup]:
    by_template: dict[_Template, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        if (cut := _cut_mark(path, kind)) is not None:
            by_template[cut[0]][cut[1]] = path
    if kind in ("satellite", "letter c") and any(len(files) > 1 for files in by_template.values()):
        by_template = _drop_wells_and_tiles(by_template, neighbours)
    if kind == "landsat" and by_template:
        counted = {(path.parent, path.stem[:-2]) for path in neighbours if re.search(r"_[1-5][1-9]$", path.stem)}
        by_template = {key: files for key, files in by_template.items() if (key.folder, key.before) not in counted}
    by_folder: dict[Path, dict[_Template, dict[str, Path]]] = defaultdict(dict)
    for template, files in by_template.items():
        by_folder[template.folder][template] = files
    # Where each scene has a folder of its own, the other folders tell which bands are usual.
    usual_overall = _find_usual_marks(by_template, kind, bands) if by_template else frozenset()
    groups = []
    for folder, images in by_folder.items():
        declared = frozenset(_read_channel_names(folder) if kind == "number" else ())
        if declared and all(files.keys() == {"0000"} for files in images.values()):
            # nnU-Net declares red, green and blue as three channels, but keeps them in one file.
            declared = frozenset({"0000"})
        usual = declared or (_find_usual_marks(images, kind, bands) if len(images) > 1 else usual_overall)
        for template, files in images.items():
            if usual & files.keys():
                order = _order_date if kind == "date" else _order_mark
                ordered = tuple(files[mark] for mark in sorted(files, key=order))
                missing = tuple(sorted(usual - files.keys(), key=order))
                groups.append(BandGroup(template.join(), ordered, bool(declared), missing, kind == "date"))
    return groups


def _drop_wells_and_tiles(
    by_template: dict[_Template, dict[str, Path]], paths: list[Path]
) -> dict[_Template, dict[str, Path]]:
    """B02 is a well of a plate if A02 or D05 stands in its place in another name, and c2 beside r1 is a column."""
    wells = {
        (path.parent, path.stem[: match.start()], path.stem[match.end() :])
        for path in paths
        for match in _OTHER_WELL.finditer(path.stem)
    }
    plates = {folder.parent for folder in {path.parent for path in paths} if _OTHER_WELL.fullmatch(folder.name)}
    return {
        template: files
        for template, files in by_template.items()
        if template[:3] not in wells
        and not (template.folder in plates and len({file.parent for file in files.values()}) > 1)
        and not _TILE_ROW.search(f"{template.before} {template.after}")
    }


def _find_usual_marks(images: dict[_Template, dict[str, Path]], kind: str, bands: int | None) -> frozenset[str]:
    """Return the marks that most images have, or none if the marks are not bands."""
    marks, count = Counter(frozenset(files) for files in images.values()).most_common(1)[0]
    if len(marks) < 2 or 2 * count < len(images):
        return frozenset()
    if kind == "date":
        ends = tuple(re.sub(r"\D+(?=\d)", "", mark.lower()) for mark in sorted(marks, key=_order_date))
        has_more = any(files.keys() - marks for files in images.values())
        return marks if ends in _DATE_PAIRS and not has_more else frozenset()
    letters = {mark.lower() for mark in marks if len(mark) == 1}
    are_time_points = {mark.lower() for mark in marks} == {"t1", "t2"}
    if are_time_points or (letters and letters != set("rgb")):
        return frozenset()
    if kind == "number":
        # Frames are numbered in the same way, but go on for longer, or differ in number between sequences.
        is_counted = marks == {f"{number:04}" for number in range(len(marks))} and len(marks) <= _MAX_NUMBERED_BANDS
        is_confirmed = count > 1 or len(marks) == bands != 3
        is_sequence = any(
            _SEQUENCE_WORD.search(template.before) or files.keys() - marks for template, files in images.items()
        )
        if is_sequence or not (is_counted and is_confirmed):
            return frozenset()
    return marks


def _order_date(mark: str) -> tuple[int, str]:
    return int(mark.lower() in ("post", "after")), mark.lower()


def _order_mark(mark: str) -> tuple[int, str]:
    if mark.lower() in _BAND_ORDER:
        return _BAND_ORDER[mark.lower()], mark
    return int(re.findall(r"\d+", mark)[0]), mark


def _read_channel_names(folder: Path) -> dict[str, str]:
    """Return the name of each band by its mark, such as 0000, if the folder belongs to an nnU-Net dataset."""
    file = folder.absolute().parent / "dataset.json"
    if not (folder.absolute().name.startswith("images") and file.is_file()):
        return {}
    return _parse_channel_names(file, file.stat().st_mtime_ns)


@lru_cache(8)
def _parse_channel_names(file: Path, modified: int) -> dict[str, str]:
    content = parse_json(read_text(file), file)
    names = content.get("channel_names", content.get("modality")) if isinstance(content, dict) else None
    if not isinstance(names, dict) or not all(key.isdecimal() for key in names):
        return {}
    return {f"{int(key):04}": str(name) for key, name in names.items()}


def name_bands(files: Sequence[Path]) -> list[str | None]:
    """Name the band in each of an image's files by its mark, or as nnU-Net's `dataset.json` does."""
    for kind in _MARKS:
        marks = [cut[1] for file in files if (cut := _cut_mark(file, kind)) is not None]
        if len(set(marks)) == len(files):
            if kind == "number":
                names = [_read_channel_names(files[0].parent).get(mark) for mark in marks]
                return names if len(set(names)) == len(files) > 1 else [None] * len(files)
            if kind == "date":
                return ["before", "after"] if len(files) == 2 else [None] * len(files)
            short = [re.sub(r"_\d0m$", "", mark) for mark in marks]
            return list(short if len(set(short)) == len(files) else marks)
    return [None] * len(files)
