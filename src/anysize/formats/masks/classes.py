"""Deciding which mask value is which class, both for training and for scoring a model that is already trained."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from anysize.errors import InputError
from anysize.findings import Finding, count, some
from anysize.formats.masks import conventions
from anysize.formats.masks.class_files import ClassEntry
from anysize.formats.masks.class_table import ClassTable, find_class_table, find_void_keys, is_background
from anysize.formats.masks.names import ImageFile
from anysize.formats.masks.planes import COLOUR, LookupTable, key_of, unpack_colours, value_of
from anysize.formats.masks.values import MaskScan, describe_keys, scan_masks
from anysize.formats.settings import DataSettings
from anysize.structures import IGNORE, ClassInfo, Schema
from anysize.structures.schema import MAX_CLASSES


def decide_classes(
    scan: MaskScan, settings: DataSettings, root: Path, files: Sequence[Path] = ()
) -> tuple[Schema, LookupTable, list[Finding]]:
    """Decide the classes of training masks: by the settings, else by a class file in `files`, else by the values."""
    values = scan.find_class_values(settings.snap)
    table, findings = find_class_table(scan, values, settings, root, files)
    listed = scan.parse_classes(settings.classes)
    if listed is not None and settings.reduce_zero_label and 0 in listed:
        listed = [key + 1 for key in listed]
    if values.antialiased and listed is None and not table:
        scan.check_recoverable(values)

    known = list(table) if listed is None else listed + scan.parse_ignore(settings.ignore)
    found = values.snap_to(known)
    aliases = conventions.choose_aliases(scan, found, known, settings)
    found = [key for key in found if key not in aliases]
    named = dict.fromkeys(table, False) | dict.fromkeys(find_void_keys(table), True)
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
        raise scan.make_value_error(unknown, "data.classes does not list", "Add it to data.classes or to data.ignore.")
    keys, names = _match_names(keys, listed, ignored, settings, scan, root)
    _check_classes(keys, scan, root)

    indices = {key: index for index, key in enumerate(keys)} | dict.fromkeys(ignored, IGNORE)
    for alias, key in aliases.items():
        indices[alias] = indices[key]
        rare, common = describe_keys([alias]), describe_keys([key])
        message = f"Some masks mark the object with {rare} and the others with {common}; both are read as {common}."
        findings.append(Finding("warning", message, tuple(mask.name for mask in scan.find_masks_with([alias]))))
    if scan.by_colour:
        findings.append(Finding("note", "The masks have different palettes, so classes are told apart by colour."))
    schema = _build_schema(keys, names, ignored, scan, table)
    return schema, LookupTable(indices, scan.by_colour, values.antialiased), findings + scan.describe_noise(indices)


def _order_classes(table: ClassTable, found: list[int]) -> list[int]:
    """Sort numbers. Colours keep the order of the class file, with black first if the file does not name it."""
    keys = list(dict.fromkeys([*table, *found]))
    if max(keys, default=0) < COLOUR:
        return sorted(keys)
    return keys if 0 in table else sorted(keys, key=lambda key: key != 0)


def _match_names(
    keys: list[int], listed: list[int] | None, ignored: list[int], settings: DataSettings, scan: MaskScan, root: Path
) -> tuple[list[int], Sequence[str] | None]:
    """Match `data.names` with the keys. The names may also cover ignored values, or numbers that occur in no mask."""
    names = settings.names
    if names is None or len(names) == len(keys):
        return keys, names
    with_ignored = sorted({*keys, *(key for key in ignored if key in scan.histogram.keys)})
    first = 1 if settings.reduce_zero_label else 0
    for candidates in [with_ignored, list(range(first, first + len(names)))] if listed is None else [listed]:
        if len(candidates) == len(names) and set(keys) <= set(candidates):
            kept = {key: name for key, name in zip(candidates, names, strict=True) if key not in ignored}
            return list(kept), list(kept.values())
    cause = f"data.names has {count(len(names), 'name')}, but the classes are {len(keys)}: {describe_keys(keys)}"
    raise InputError(cause, "Give one name for each class, or list the values in data.classes.", root)


def _check_classes(keys: Sequence[int], scan: MaskScan, root: Path) -> None:
    if len(keys) > MAX_CLASSES:
        cause = f"the masks hold {len(keys):,} values, and the limit is {MAX_CLASSES} classes"
        raise InputError(cause, "Check that these are masks of classes, not of single objects.", root)
    if len(keys) < 2:
        found = describe_keys(scan.histogram.keys.tolist()) or "NaN"
        cause = f"the masks hold only {found}, which leaves fewer than two classes to tell apart"
        raise InputError(cause, "Check the masks and data.ignore, or list the classes in data.classes.", root)
    if max(keys) >= COLOUR and (numbers := [key for key in keys if key < 0 or 255 < key < COLOUR]):
        problem = "is no colour, though other masks are in colour"
        raise scan.make_value_error(numbers, problem, "Save all masks in the same way.")


def _build_schema(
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
    return keys.index(0) if 0 in keys and (len(keys) == 2 or conventions.is_mostly_zero(scan, keys)) else None


class _Assignment(NamedTuple):
    """One way to read masks with the classes of a trained model."""

    keys: list[int]
    """The key of each of the model's classes."""
    ignored: Sequence[int] = ()
    note: str = ""


def read_by_schema(
    masks: Sequence[ImageFile], schema: Schema, settings: DataSettings, root: Path, files: Sequence[Path]
) -> tuple[MaskScan, LookupTable, list[Finding]]:
    """Scan masks, and map their values to the classes of a trained model by the first assignment that covers all."""
    scan = scan_masks(masks, by_colour=schema.encoding == "colours")
    if settings.classes is None and _is_palette_reordered(scan, schema):
        scan = scan_masks(masks, by_colour=True)
    values = scan.find_class_values(settings.snap)
    given_ignored = scan.parse_ignore(settings.ignore)
    ignored = [*map(key_of, schema.ignore), *given_ignored]
    aliases = conventions.find_aliases(scan, values.keys)
    if len(schema.classes) == 2 and schema.background == 0 and not ignored and aliases and values.keys == [0, 1, 255]:
        finding = Finding("note", "Some masks mark the object with 1 and others with 255; both are read as the object.")
        return scan, LookupTable({0: 0, 1: 1, 255: 1}, scan.by_colour, values.antialiased), [finding]
    # For a model with more classes, 1 is a class number and has no alias.
    aliases = {alias: key for alias, key in aliases.items() if 1 not in (alias, key)}
    try:
        table, _ = find_class_table(scan, values, settings, root, files)
    except InputError:
        # The class file in the model's plan belongs to the training data, and is not needed here.
        table = {}

    by_name = _assign_by_name(table, schema) if settings.classes is None else []
    failures: list[list[int]] = []
    for assignment in chain(by_name, _assign_by_value(schema, settings, scan, values.keys, ignored)):
        indices = dict.fromkeys([*ignored, *assignment.ignored], IGNORE)
        indices |= {key: index for index, key in enumerate(assignment.keys)}
        indices |= dict.fromkeys(given_ignored, IGNORE)
        for alias, key in aliases.items():
            indices |= {new: indices[old] for new, old in conventions.redirect_aliases({alias: key}, indices).items()}
        unknown = [key for key in values.snap_to(list(indices)) if key not in indices]
        if not unknown and (values.keys or not values.antialiased):
            findings = [Finding("note", assignment.note)] if assignment.note else []
            return (
                scan,
                LookupTable(indices, scan.by_colour, values.antialiased),
                findings + scan.describe_noise(indices),
            )
        failures.append(unknown or scan.histogram.keys[:8].tolist())
    problem = f"is none of the model's classes ({some(entry.value for entry in schema.classes)})"
    remedy = (
        "If it means unlabelled, add it to data.ignore (or, if 0 does, use --set data.reduce_zero_label=true). "
        "Otherwise, list the masks' value for each of the model's classes in data.classes."
    )
    raise scan.make_value_error(min(failures, key=len), problem, remedy)


def _list_value_keys(schema: Schema) -> list[int]:
    return [key_of(entry.value) for entry in schema.classes]


def _list_colour_keys(schema: Schema) -> list[int]:
    keys = [key_of(entry.colour) for entry in schema.classes if entry.colour is not None]
    return keys if len(keys) == len(schema.classes) else []


def _is_palette_reordered(scan: MaskScan, schema: Schema) -> bool:
    """Return whether palette masks have the model's colours or grey values, but at other indices than the model's."""
    palette, used = scan.palette, scan.histogram.keys.tolist()
    if palette is None or max(used, default=0) >= len(palette):
        return False
    values = _list_value_keys(schema)
    used = [index for index in used if index not in schema.ignore]
    for known in (_list_colour_keys(schema), values):
        if known and all(palette[index] in known for index in used):
            return any(values[known.index(palette[index])] != index for index in used)
    return False


def _assign_by_name(table: ClassTable, schema: Schema) -> list[_Assignment]:
    """Use a class file that names all the model's classes, since another export may number them differently."""
    key_by_name = {entry.name.strip().casefold(): key for key, entry in table.items()}
    names = [name.strip().casefold() for name in schema.names]
    if len(set(names)) < len(names) or not key_by_name.keys() >= set(names):
        return []
    keys = [key_by_name[name] for name in names]
    note = "" if keys == _list_value_keys(schema) else "The masks' classes are matched with the model's by name."
    return [_Assignment(keys, find_void_keys(table), note)]


def _assign_by_value(
    schema: Schema, settings: DataSettings, scan: MaskScan, found: list[int], ignored: list[int]
) -> Iterator[_Assignment]:
    """Yield assignments, the best first. `found` are the keys in the masks, including the `ignored` ones."""
    keys, total = _list_value_keys(schema), len(schema.classes)
    listed = scan.parse_classes(settings.classes)
    if listed is not None:
        given_ignored = scan.parse_ignore(settings.ignore)
        keys = [key for key in listed if key not in given_ignored]
        if len(keys) != total:
            cause = f"data.classes lists {len(keys)} values, but the model has {total} classes"
            raise InputError(cause, "List one mask value for each of the model's classes, in their order.")
    if settings.reduce_zero_label and 0 in keys:
        yield _Assignment([key + 1 for key in keys], [0])
        return
    if listed is not None:
        yield _Assignment(keys)
        return
    if total == 2 and conventions.is_binary(found) and found != keys and keys[0] == 0 and not settings.ignore:
        yield _assign_in_order(found, schema)
    if not (scan.by_colour and schema.encoding == "palette"):
        yield _Assignment(keys)
    if colours := _list_colour_keys(schema):
        yield _Assignment(colours, note="The masks are read by the colours of the model's classes.")
    # An imported model only numbers its classes, so masks with as many other values are read in ascending order.
    if keys == list(range(total)) and conventions.UNLABELLED in schema.ignore:
        for candidates in ([key for key in found if key not in ignored], found):
            are_other_values = set(candidates[1:]).isdisjoint(keys) or candidates == list(range(1, total + 1))
            if len(candidates) == total and are_other_values and candidates[-1] < COLOUR:
                yield _assign_in_order(candidates, schema)
    if conventions.may_ignore_255(keys):
        note = "The mask value 255 is none of the model's classes, so it counts as unlabelled and is ignored in scores."
        yield _Assignment(keys, [conventions.UNLABELLED], note)


def _assign_in_order(keys: list[int], schema: Schema) -> _Assignment:
    pairs = some(f"{value_of(key)} as {name}" for key, name in zip(keys, schema.names, strict=True))
    note = (
        f"The masks hold other values than the model's, so they are read in order: {pairs}. "
        "For another order, list the values in data.classes."
    )
    return _Assignment(keys, note=note)
