"""Reading masks with the classes of a trained model."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from anysize.errors import InputError
from anysize.findings import Finding, some
from anysize.formats.masks import conventions
from anysize.formats.masks.class_table import ClassTable, find_class_table, find_void_keys
from anysize.formats.masks.classes import MaskClasses, ignore_named_classes, index_keys, list_declared_keys
from anysize.formats.masks.names import ImageFile
from anysize.formats.masks.planes import COLOUR, key_of, value_of
from anysize.formats.masks.reading import MaskTable
from anysize.formats.masks.screening import screen_masks
from anysize.formats.masks.values import MaskScan, format_keys
from anysize.formats.settings import DataSettings
from anysize.structures import IGNORE, Schema


class _Assignment(NamedTuple):
    """One way to read masks with the classes of a trained model."""

    keys: list[int]
    """The key of each of the model's classes."""
    ignored: Sequence[int] = ()
    note: str = ""


def read_by_schema(
    masks: Sequence[ImageFile], schema: Schema, settings: DataSettings, root: Path, files: Sequence[Path]
) -> MaskClasses:
    """Scan masks, and map their values to the classes of a trained model by the first assignment that covers all."""
    known = [*index_keys(schema), *map(key_of, schema.ignore)]

    def screen(by_colour: bool) -> MaskScan:
        return screen_masks(
            masks, settings, lambda scan: list_declared_keys(scan, settings, root, files), known, by_colour=by_colour
        )

    scan = screen(schema.encoding == "colours")
    if settings.classes is None and _is_palette_reordered(scan, schema):
        scan = screen(by_colour=True)
    values = scan.find_class_values(settings)

    def make_result(indices: dict[int, int], findings: list[Finding]) -> MaskClasses:
        table = MaskTable(indices, values.antialiased, scan.reading)
        return ignore_named_classes(MaskClasses(schema, table, scan, scan.findings + findings), settings, root, schema)

    given_ignored = scan.parse_ignore(settings.ignore)
    ignored = [*map(key_of, schema.ignore), *given_ignored]
    aliases = conventions.find_aliases(scan, values.keys)
    if len(schema.classes) == 2 and schema.background == 0 and not ignored and aliases and values.keys == [0, 1, 255]:
        finding = Finding("note", "Some masks mark the object with 1 and others with 255; both are read as the object.")
        return make_result({0: 0, 1: 1, 255: 1}, [finding])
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
        if assignment.keys == list_value_keys(schema):
            indices |= index_keys(schema)
        indices |= {key: index for index, key in enumerate(assignment.keys)}
        indices |= dict.fromkeys(given_ignored, IGNORE)
        for alias, key in aliases.items():
            indices |= {new: indices[old] for new, old in conventions.redirect_aliases({alias: key}, indices).items()}
        unknown = [key for key in values.snap_to(list(indices)) if key not in indices]
        if not unknown and (values.keys or not values.antialiased):
            findings = [Finding("note", assignment.note)] if assignment.note else []
            return make_result(indices, findings + scan.describe_noise(indices))
        failures.append(unknown or scan.histogram.keys[:8].tolist())
    problem = f"is none of the model's classes ({some(entry.value for entry in schema.classes)})"
    unknown = min(failures, key=len)
    remedy = (
        f"If it means unlabelled, add {format_keys('ignore', [*given_ignored, *unknown])} "
        "(or, if 0 does, use --set data.reduce_zero_label=true). "
        f"Otherwise, set data.classes to the masks' values for {some(schema.names)}, in that order."
    )
    if len(schema.classes) == 2:
        remedy += " If each value is one object, use --set data.ids=objects."
    raise scan.make_value_error(unknown, problem, remedy)


def list_value_keys(schema: Schema) -> list[int]:
    return [key_of(entry.value) for entry in schema.classes]


def _list_colour_keys(schema: Schema) -> list[int]:
    keys = [key_of(entry.colour) for entry in schema.classes if entry.colour is not None]
    return keys if len(keys) == len(schema.classes) else []


def _is_palette_reordered(scan: MaskScan, schema: Schema) -> bool:
    """Return whether palette masks have the model's colours or grey values, but at other indices than the model's."""
    palette, used = scan.palette, scan.histogram.keys.tolist()
    if palette is None or max(used, default=0) >= len(palette):
        return False
    values = list_value_keys(schema)
    used = [index for index in used if index not in schema.ignore]
    for known in (_list_colour_keys(schema), values):
        if known and all(palette[index] in known for index in used):
            return any(values[known.index(palette[index])] != index for index in used)
    return False


def _assign_by_name(table: ClassTable, schema: Schema) -> list[_Assignment]:
    """Use a class file that names all the model's classes, since another export may number them differently."""
    key_by_name = {entry.name.strip().casefold(): key for key, entry in reversed(table.items())}
    names = [name.strip().casefold() for name in schema.names]
    if len(set(names)) < len(names) or not key_by_name.keys() >= set(names):
        return []
    keys = [key_by_name[name] for name in names]
    note = "" if keys == list_value_keys(schema) else "The masks' classes are matched with the model's by name."
    return [_Assignment(keys, find_void_keys(table), note)]


def _assign_by_value(
    schema: Schema, settings: DataSettings, scan: MaskScan, found: list[int], ignored: list[int]
) -> Iterator[_Assignment]:
    """Yield assignments, the best first. `found` are the keys in the masks, including the `ignored` ones."""
    keys, total = list_value_keys(schema), len(schema.classes)
    listed = scan.parse_classes(settings.classes)
    if listed is not None:
        given_ignored = scan.parse_ignore(settings.ignore)
        # Values that were merged with another, or ignored by name, are listed too.
        merged = index_keys(schema).keys() - keys | set(map(key_of, schema.ignore if settings.ignore_names else ()))
        keys = [key for key in listed if key not in given_ignored and key not in merged]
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
    if not (scan.reading.by_colour and schema.encoding == "palette"):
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
        f"For another order, rearrange the values in {format_keys('classes', keys)}."
    )
    return _Assignment(keys, note=note)
