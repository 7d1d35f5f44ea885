"""Deciding which mask value is which class, both for training and for scoring a model that is already trained."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding, count, some
from anysize.formats.masks import conventions
from anysize.formats.masks.class_files import ClassEntry
from anysize.formats.masks.class_table import ClassTable, find_class_table, find_void_keys, is_background
from anysize.formats.masks.names import ImageFile
from anysize.formats.masks.planes import COLOUR, key_of, unpack_colours, value_of
from anysize.formats.masks.reading import MaskTable
from anysize.formats.masks.screening import screen_masks
from anysize.formats.masks.similar_values import check_distinct
from anysize.formats.masks.values import MaskScan, describe_keys, format_keys
from anysize.formats.settings import DataSettings
from anysize.structures import IGNORE, ClassInfo, Schema
from anysize.structures.schema import MAX_CLASSES


class MaskClasses(NamedTuple):
    """The classes of a dataset's masks, and how to read each mask as class indices."""

    schema: Schema
    table: MaskTable
    scan: MaskScan
    findings: list[Finding]


def list_declared_keys(scan: MaskScan, settings: DataSettings, root: Path, files: Sequence[Path]) -> set[int]:
    """Return the keys that a setting or a class file gives a meaning."""
    declared = {*(scan.parse_classes(settings.classes) or ()), *scan.parse_ignore(settings.ignore)}
    with suppress(InputError):
        declared.update(find_class_table(scan, scan.find_class_values(settings), settings, root, files)[0])
    return declared


def decide_classes(
    masks: Sequence[ImageFile], settings: DataSettings, root: Path, files: Sequence[Path], min_classes: int = 2
) -> MaskClasses:
    """Decide the classes of training masks: by the settings, else by a class file in `files`, else by the values."""
    scan = screen_masks(masks, settings, lambda scan: list_declared_keys(scan, settings, root, files))
    values = scan.find_class_values(settings)
    table, findings = find_class_table(scan, values, settings, root, files)
    listed = scan.parse_classes(settings.classes)
    if listed is not None and settings.reduce_zero_label and 0 in listed:
        listed = [key + 1 for key in listed]
    if values.antialiased and listed is None and not table:
        scan.check_recoverable(values)
    if settings.label_rules > 1 and settings.snap and listed is None and not table:
        scan.check_explained(values, asks_about_lines=min_classes > 1 and not (settings.ids or settings.names))

    known = list(table) if listed is None else listed + scan.parse_ignore(settings.ignore)
    found = values.snap_to(known)
    aliases = conventions.choose_aliases(scan, found, known, settings)
    found = [key for key in found if key not in aliases]
    named = dict.fromkeys(table, False) | dict.fromkeys(find_void_keys(table), True)
    if settings.label_rules > 1 and settings.ignore is None and listed is None and settings.names is None:
        _check_void(table, scan)
    ignored, notes = conventions.choose_ignored_keys(scan, found, listed, named, settings)
    findings += notes

    if listed is not None:
        keys = listed
    elif settings.names is not None and not values.antialiased:
        keys = found
    else:
        keys = _order_classes(table, found)
    keys = [key for key in keys if key not in ignored]
    if unknown := [key for key in found if key not in keys and key not in ignored]:
        raise scan.make_value_error(
            unknown,
            "data.classes does not list",
            f"If it is a class, use {format_keys('classes', keys + unknown)}. "
            f"If it means unlabelled, add {format_keys('ignore', ignored + unknown)}.",
        )
    is_declared = listed or table or settings.names or settings.ids == "classes"
    if settings.label_rules > 1 and settings.snap and min_classes > 1 and not is_declared:
        check_distinct(keys, scan, may_be_shaded=values.antialiased and not scan.lossy)
    keys, names = match_names(keys, listed, ignored, settings, scan, root)
    check_classes(keys, scan, root, min_classes)
    schema = build_schema(keys, names, ignored, scan, table)
    if settings.label_rules > 1:
        schema = _merge_equal_names(schema, root, min_classes)

    indices = index_keys(schema) | dict.fromkeys(ignored, IGNORE)
    for alias, key in aliases.items():
        indices[alias] = indices[key]
        rare, common = describe_keys([alias]), describe_keys([key])
        message = f"The masks mark one class with both {rare} and {common}; both are read as {common}."
        message += f" If they are two classes, add {format_keys('classes', sorted({*keys, alias}))}."
        findings.append(Finding("warning", message, tuple(mask.name for mask in scan.find_masks_with([alias]))))
    if scan.reading.by_colour:
        findings.append(Finding("note", "The masks have different palettes, so classes are told apart by colour."))
    if rare_keys := [key for key in keys if key in scan.rare_keys]:
        files_with_rare = tuple(mask.name for mask in scan.find_masks_with(rare_keys))
        where = f"{len(files_with_rare):,} of the {len(scan.masks):,} masks"
        message = f"The value {describe_keys(rare_keys)} is read as a class, though it occurs in only {where}."
        findings.append(Finding("note", message, files_with_rare))
    findings = scan.findings + findings + scan.describe_noise(indices, keys)
    found_classes = MaskClasses(schema, MaskTable(indices, values.antialiased, scan.reading), scan, findings)
    return ignore_named_classes(found_classes, settings, root, None, min_classes)


def _check_void(table: ClassTable, scan: MaskScan) -> None:
    """Raise if `void` may be the background. People copy that name from CamVid for all that a few classes leave."""
    share = scan.histogram.pixels[scan.histogram.keys == 0].sum() / scan.histogram.pixels.sum()
    # What labellers leave undecided is a few percent of a scene, and many classes leave no background.
    if 0 in find_void_keys(table) and table[0].name.casefold() == "void" and len(table) < 8 and share > 0.2:
        cause = f"the class named void covers {share:.0%} of the masks, as a background would"
        remedy = (
            'If it is the background, add --set "data.ignore=[]". '
            "If only the marked areas are labelled, add --set data.ignore=0."
        )
        raise InputError(cause, remedy, scan.find_masks_with([0])[0].path)


def index_keys(schema: Schema) -> dict[int, int]:
    return {
        key_of(value): index for index, entry in enumerate(schema.classes) for value in (entry.value, *entry.aliases)
    }


def _replace_classes(schema: Schema, classes: Sequence[ClassInfo], root: Path, min_classes: int) -> Schema:
    """Return the schema with fewer classes, which keep their names."""
    names = [entry.name for entry in classes]
    if len(names) < min_classes:
        cause = f"data.names and data.ignore leave too few classes to tell apart: {some(names) or 'none'}"
        raise InputError(cause, f"Keep at least {min_classes} different names, counting the background.", root)
    background = None if schema.background is None else schema.names[schema.background]
    return schema.model_copy(
        update={"classes": tuple(classes), "background": names.index(background) if background in names else None}
    )


def _merge_equal_names(schema: Schema, root: Path, min_classes: int) -> Schema:
    """Make one class of those that have the same name. Outputs use the value of the first."""
    merged: dict[str, ClassInfo] = {}
    for entry in schema.classes:
        first = merged.setdefault(entry.name, entry)
        if first is not entry:
            merged[entry.name] = first.model_copy(update={"aliases": (*first.aliases, entry.value)})
    return _replace_classes(schema, list(merged.values()), root, min_classes)


def ignore_named_classes(
    found: MaskClasses, settings: DataSettings, root: Path, model: Schema | None, min_classes: int = 2
) -> MaskClasses:
    """Ignore the classes that `data.ignore` gives by name. A trained model keeps them, and may never have had them."""
    schema, table = found.schema, found.table
    names = {name.casefold() for name in settings.ignore_names}
    if not names:
        return found
    is_ignored = [name.casefold() in names for name in schema.names]
    indices = [IGNORE if ignored else index for index, ignored in enumerate(is_ignored)]
    if model is None:
        if unknown := names - {name.casefold() for name in schema.names}:
            cause = f"data.ignore lists the name {some(sorted(unknown))}, which no class has"
            raise InputError(cause, f"Give mask values, or some of these names: {some(schema.names, 100)}.", root)
        kept = [index for index in indices if index != IGNORE]
        values = [value for entry in compress(schema.classes, is_ignored) for value in (entry.value, *entry.aliases)]
        schema = _replace_classes(schema, [schema.classes[index] for index in kept], root, min_classes)
        schema = schema.model_copy(update={"ignore": (*schema.ignore, *values)})
        indices = [IGNORE if index == IGNORE else kept.index(index) for index in indices]
    # IGNORE is -1, so it picks the last of these.
    by_key = dict(zip(table.keys.tolist(), np.array([*indices, IGNORE])[table.indices].tolist(), strict=True))
    return found._replace(schema=schema, table=MaskTable(by_key, table.antialiased, table.reading))


def _order_classes(table: ClassTable, found: list[int]) -> list[int]:
    """Sort numbers. Colours keep the order of the class file, with black first if the file does not name it."""
    keys = list(dict.fromkeys([*table, *found]))
    if max(keys, default=0) < COLOUR:
        return sorted(keys)
    return keys if 0 in table else sorted(keys, key=lambda key: key != 0)


def match_names(
    keys: list[int], listed: list[int] | None, ignored: list[int], settings: DataSettings, scan: MaskScan, root: Path
) -> tuple[list[int], Sequence[str] | None]:
    """Match `data.names` with the keys. The names may also cover ignored values, or numbers that occur in no mask."""
    names = settings.names
    if names is None or len(names) == len(keys):
        return keys, names
    # If all values get one name, the background can only have been left out.
    if len(set(names)) == 1 and len(names) == len(keys) - 1 and keys[0] == 0 and not is_background(names[0]):
        return keys, ["background", *names]
    with_ignored = sorted({*keys, *(key for key in ignored if key in scan.histogram.keys)})
    first = 1 if settings.reduce_zero_label else 0
    for candidates in [with_ignored, list(range(first, first + len(names)))] if listed is None else [listed]:
        if len(candidates) == len(names) and set(keys) <= set(candidates):
            kept = {key: name for key, name in zip(candidates, names, strict=True) if key not in ignored}
            return list(kept), list(kept.values())
    cause = f"data.names has {count(len(names), 'name')}, but the classes are {len(keys)}: {describe_keys(keys)}"
    raise InputError(cause, f"Give {len(keys)} names, in the order of those values.", root)


def check_classes(keys: Sequence[int], scan: MaskScan, root: Path, min_classes: int = 2) -> None:
    if len(keys) > MAX_CLASSES:
        cause = f"the masks hold {len(keys):,} values, and the limit is {MAX_CLASSES} classes"
        raise InputError(cause, "Check that these are masks of classes, not of single objects.", root)
    if len(keys) < min_classes:
        found = describe_keys(scan.histogram.keys.tolist()) or "NaN"
        cause = f"the masks hold only {found}, which leaves fewer than two classes to tell apart"
        raise InputError(cause, "Check that the masks mark something, and that data.ignore leaves two values.", root)
    if max(keys) >= COLOUR and (numbers := [key for key in keys if key < 0 or 255 < key < COLOUR]):
        problem = "is no colour, though other masks are in colour"
        raise scan.make_value_error(numbers, problem, "Save all masks in the same way.")


def build_schema(
    keys: list[int], names: Sequence[str] | None, ignored: list[int], scan: MaskScan, table: ClassTable
) -> Schema:
    in_colour = max(keys) >= COLOUR
    entries = [table.get(key, ClassEntry("")) for key in keys]
    palette_colours = [] if in_colour else _read_palette_colours(keys, scan)
    colours = palette_colours or [None if in_colour else entry.colour for entry in entries]
    background = _find_background(keys, names or [entry.name for entry in entries], scan)
    classes = []
    for index, key in enumerate(keys):
        value = value_of(key, in_colour)
        if index == background:
            default_name = "background"
        elif background is not None and len(keys) == 2:
            default_name = "object"
        else:
            default_name = f"class {some([value])}"
        name = names[index] if names else entries[index].name or default_name
        classes.append(ClassInfo(name=name, value=value, colour=colours[index]))
    return Schema(
        classes=tuple(classes),
        ignore=tuple(value_of(key, in_colour and 0 <= key <= 255) for key in ignored),
        encoding="colours" if in_colour else "palette" if palette_colours else "values",
        background=background,
    )


def _read_palette_colours(keys: list[int], scan: MaskScan) -> list[Any]:
    """Return the palette's colour for each key, or nothing if those colours are of no use for drawing."""
    if 2 * sum(bool(values.palette) for values in scan.masks.values()) < len(scan.masks):
        return []
    if scan.palette is None or min(keys) < 0 or max(keys) >= len(scan.palette):
        return []
    colours = scan.palette[keys]
    # Many palettes only repeat the indices as dark greys.
    if len(set(colours.tolist())) < len(keys) or unpack_colours(colours).max() < 64:
        return []
    return [value_of(colour, as_colour=True) for colour in colours.tolist()]


def _find_background(keys: list[int], names: Sequence[str], scan: MaskScan) -> int | None:
    for index, name in enumerate(names):
        if is_background(name):
            return index
    is_zero = len(keys) == 2 or scan.reading.over_picture or conventions.is_mostly_zero(scan, keys)
    return keys.index(0) if 0 in keys and is_zero else None
