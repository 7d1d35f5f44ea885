"""Matching the classes of a class file, or of a well-known dataset, with the values in the masks."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding, count, relative_error
from anysize.formats.masks.class_files import ClassEntry, find_class_files, is_named_as_class_file, read_class_file
from anysize.formats.masks.conventions import SPECIAL_KEYS, UNLABELLED, drop_unlabelled, is_binary, is_mostly_zero
from anysize.formats.masks.declared import are_classes_of_objects, read_declared_classes
from anysize.formats.masks.names import split_words
from anysize.formats.masks.noise import JPEG_NOISE, ClassValues, distance_to_nearest
from anysize.formats.masks.planes import COLOUR, key_of
from anysize.formats.masks.values import MaskScan, describe_keys, format_keys
from anysize.formats.settings import DataSettings

ClassTable = dict[int, ClassEntry]
"""The named classes by their keys, in class order."""

_MASKS_ASKED_FOR_NAMES = 16
_VOID_NAMES = {"void", "ignore", "ignored", "unlabeled", "unlabelled", "unannotated", "unknown", "nodata", "dontcare"}
_BACKGROUND_NAMES = {"background", "bg", "backdrop", "nothing", "none"}
_CITYSCAPES_CLASSES = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"},
    **{20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car"},
    **{27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"},
}
"""The 19 of its 34 ids that the benchmark scores. `labelTrainIds` masks number them from 0."""
_LOVEDA_CLASSES = ("void", "background", "building", "road", "water", "barren", "forest", "agriculture")
_VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


def is_background(name: str) -> bool:
    return "".join(split_words(name)) in _BACKGROUND_NAMES


def find_void_keys(table: ClassTable) -> list[int]:
    """Return the keys of the classes whose names mean unlabelled."""
    keys = [key for key, entry in table.items() if "".join(split_words(entry.name)) in _VOID_NAMES]
    # If there is only one other class, an "unlabelled" 0 is the background.
    return keys if len(table) - len(keys) > 1 else [key for key in keys if key != 0]


def count_declared_classes(scan: MaskScan, settings: DataSettings, files: Sequence[Path]) -> int:
    """Return the most classes, apart from the background, that the masks or any class file among `files` name."""
    if (settings.class_file or "").casefold() == "none":
        return 0
    declared = read_declared_classes(next(iter(scan.masks)).path)
    lists = [] if are_classes_of_objects(declared) else [declared]
    for path in (
        find_class_files(files)
        if settings.class_file is None
        else [Path(settings.path or ".").expanduser() / settings.class_file]
    ):
        with suppress(InputError):
            lists.append(read_class_file(path))
    return max((sum(not is_background(entry.name) for entry in entries) for entries in lists), default=0)


def _read_table_of_masks(scan: MaskScan, values: ClassValues) -> ClassTable:
    """Return the classes that the masks declare, if they name some of their values and agree on the names."""
    if all(scan.band_names) and scan.band_names:
        return dict(enumerate(map(ClassEntry, map(str, scan.band_names)), scan.reading.first_band))
    table: ClassTable = {}
    # A file may name only the classes that it holds.
    paths = [mask.path for mask in islice(scan.masks, _MASKS_ASKED_FOR_NAMES)]
    if not any(map(read_declared_classes, dict.fromkeys(paths))):
        return {}
    for path in dict.fromkeys(mask.path for mask in scan.masks):
        for entry in read_declared_classes(path):
            if entry.number is not None and table.setdefault(entry.number, entry).name != entry.name:
                other = table[entry.number].name
                cause = f"it names the value {entry.number} '{entry.name}', and another mask names it '{other}'"
                raise InputError(cause, "Give all masks the same values, or use --set data.class_file=none.", path)
    return {} if table.keys().isdisjoint(values.keys) else dict(sorted(table.items()))


def find_class_table(
    scan: MaskScan, values: ClassValues, settings: DataSettings, root: Path, files: Sequence[Path]
) -> tuple[ClassTable, list[Finding]]:
    """Name the classes from the first class file among `files` that fits, the masks' metadata, or a known dataset."""
    given = settings.class_file
    if given is not None and given.casefold() == "none":
        return {}, []
    source, entries, table, failures = "", [], {}, []
    for path in find_class_files(files) if given is None else [root / Path(given).expanduser()]:
        try:
            in_file = read_class_file(path)
            if in_file or given or is_named_as_class_file(path):
                table = _match_entries(in_file, scan, values, settings.reduce_zero_label, path)
                source, entries = path.name, in_file
                break
        except InputError as error:
            if given:
                raise
            failures.append(
                Finding("warning", f"Class names are not taken from {relative_error(error, root)}", (str(path),))
            )
    if not table and settings.label_rules > 1:
        source, table = "the masks' metadata", _read_table_of_masks(scan, values)
    dataset, names = _recognise_dataset(next(iter(scan.masks)).path, entries)
    if dataset == "LoveDA" and (settings.label_rules == 1 or is_mostly_zero(scan)):
        names = {}
    if names and set(values.keys) - {UNLABELLED} <= names.keys():
        source, table = f"{dataset}'s conventions", names
    if not table:
        return {}, failures
    findings = [
        Finding(
            "note",
            f"The class names come from {source}. To do without, use --set data.class_file=none.",
            topic="Class names",
        )
    ]
    if unnamed := [key for key in values.snap_to(list(table)) if key not in table and key not in SPECIAL_KEYS]:
        usual = [key for key in values.keys if key == UNLABELLED and key not in table]
        message = (
            f"The masks also hold the value {describe_keys(unnamed)}, which has no name in {source}. "
            f"If it means unlabelled, add {format_keys('ignore', [*find_void_keys(table), *usual, *unnamed])}."
        )
        findings.append(Finding("warning", message, tuple(mask.name for mask in scan.find_masks_with(unnamed))))
    return table, findings


def _recognise_dataset(mask: Path, entries: Sequence[ClassEntry]) -> tuple[str, ClassTable]:
    """Return the name and the classes of the well-known dataset that a mask's file name belongs to, if any.

    Pascal VOC's folders and palette are no evidence, since annotation tools use them for other classes.
    """
    if match := re.fullmatch(r"ADE_(?:train|val)_\d{8}(_seg)?", mask.stem):
        if match[1]:
            cause = "this is the full ADE20K release, whose colours mix classes with objects"
            raise InputError(cause, "Use the masks of ADEChallengeData2016, or --set data.class_file=none.", mask)
        # objectInfo150.txt gives each class a list of synonyms.
        # Equal names would merge, so a class keeps its whole list if another starts with the same word.
        firsts = Counter(re.split("[,;]", entry.name)[0] for entry in entries)
        table = {}
        for entry in entries:
            if entry.number:
                first = re.split("[,;]", entry.name)[0]
                table[entry.number] = entry._replace(name=first) if firsts[first] == 1 else entry
        table = table or {number: ClassEntry(f"class {number}") for number in range(1, 151)}
        return "ADE20K", {0: ClassEntry("void"), **table}
    if entries:
        return "", {}
    if re.fullmatch(r"[a-z-]+_\d{6}_\d{6}_gt(Fine|Coarse)_labelTrainIds", mask.stem):
        return "Cityscapes", dict(enumerate(map(ClassEntry, _CITYSCAPES_CLASSES.values())))
    if re.fullmatch(r"[a-z-]+_\d{6}_\d{6}_gt(Fine|Coarse)_labelIds", mask.stem):
        return "Cityscapes", {number: ClassEntry(_CITYSCAPES_CLASSES.get(number, "void")) for number in range(34)}
    if mask.parent.name.startswith("SegmentationClass") and re.fullmatch(r"20\d\d_\d{6}", mask.stem):
        return "Pascal VOC", dict(enumerate(map(ClassEntry, _VOC_CLASSES))) | {UNLABELLED: ClassEntry("void")}
    if mask.parent.name == "masks_png" and mask.parent.parent.name in ("Rural", "Urban") and mask.stem.isdecimal():
        return "LoveDA", dict(enumerate(map(ClassEntry, _LOVEDA_CLASSES)))
    return "", {}


def _match_entries(
    entries: Sequence[ClassEntry], scan: MaskScan, values: ClassValues, starts_at_one: bool, path: Path
) -> ClassTable:
    """Return the assignment of keys that names the most mask values: over half of them, not counting 0 and 255."""
    if not entries:
        raise InputError("it names no classes", "Write one name a line, or a name with each value or colour.", path)
    found = np.array(values.keys, np.int64)
    needs_name = np.isin(found, SPECIAL_KEYS if len(found) > 2 else 0, invert=True)
    best: ClassTable = {}
    best_score = (0, 0)
    for keys in _propose_keys(entries, scan, values.keys, starts_at_one):
        table: ClassTable = {}
        for key, entry in zip(keys, entries, strict=True):
            if key is not None:
                table.setdefault(key, entry)
        is_named = distance_to_nearest(found, list(table)) <= (JPEG_NOISE / 2 if values.antialiased else 0)
        score = int(is_named[needs_name].sum()), int(is_named.sum())
        if score > best_score and (2 * score[0] > needs_name.sum() or is_named.all()):
            best, best_score = table, score
    if not best:
        names = count(len(entries), "name")
        cause = f"its {names} cannot be matched with the masks' values ({describe_keys(values.keys)})"
        raise InputError(
            cause, "Write each class's value or colour beside its name, or add --set data.class_file=none.", path
        )
    return best if max(best) >= COLOUR else dict(sorted(best.items()))


def _propose_keys(
    entries: Sequence[ClassEntry], scan: MaskScan, found: list[int], starts_at_one: bool
) -> Iterator[Sequence[int | None]]:
    """Yield a key for each entry, for each interpretation of the file: by colour, by number or by position."""
    in_colour = max(found, default=0) >= COLOUR
    colours = [entry.colour for entry in entries]
    colour_keys = [key_of(colour) if colour else None for colour in colours]
    if any(colours) and scan.palette is not None:
        # A palette may repeat a colour, such as the black that pads it. An index in use wins, and then the lowest.
        order = sorted(range(len(scan.palette)), key=lambda index: (index in found, -index))
        index_of: dict[int | None, int] = {int(scan.palette[index]): index for index in order}
        yield [index_of.get(key) for key in colour_keys]
    elif any(colours):
        if in_colour or set(found) <= {0, *colour_keys}:
            yield colour_keys
        if in_colour:
            # OpenCV writes blue, green, red.
            yield [key_of(colour[::-1]) if colour else None for colour in colours]
    if in_colour:
        return
    numbers = [entry.number for entry in entries]
    # A list of object classes that counts from 0, as YOLO's does, leaves out the background of the masks.
    omits_background = numbers == list(range(len(entries))) and len(entries) in found
    omits_background &= not is_background(entries[0].name)
    if None not in numbers and len(set(numbers)) == len(numbers) and not omits_background:
        yield numbers
        if is_binary(found) and set(numbers) <= {0, 1}:
            yield [found[-1] if number else 0 for number in numbers]
    elif keys := _number_by_position(entries, scan, found, starts_at_one):
        yield keys


def _number_by_position(
    entries: Sequence[ClassEntry], scan: MaskScan, found: list[int], starts_at_one: bool
) -> Sequence[int] | None:
    total, ids = len(entries), drop_unlabelled(found)
    highest = max(ids, default=0)
    from_zero, from_one = range(total), range(1, total + 1)
    names_background = is_background(entries[0].name)
    omits_background = not names_background and is_mostly_zero(scan)
    # LabelMe's list starts with this name.
    if entries[0].name == "__ignore__":
        return [UNLABELLED, *range(total - 1)]
    if starts_at_one:
        return from_one
    if total in (len(found), len(ids)):
        return found if len(found) == total else ids
    if highest < total or (names_background and highest == total):
        # If the last class has no pixels, a list without the background looks the same as a list with it.
        return None if omits_background and 0 in found else from_zero
    if highest == total and (omits_background or 0 not in found):
        return from_one
    if omits_background and len(ids) == total + 1:
        return [key for key in ids if key != 0]
    return None
