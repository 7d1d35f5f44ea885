"""Reading masks by the classes of a model that is already trained."""

from collections.abc import Iterator, Sequence
from itertools import chain

from anysize.data.masks.census import Census, take_census
from anysize.data.masks.classes import twin_values
from anysize.data.masks.coding import Coding
from anysize.data.masks.given import given_keys, unknown_values
from anysize.data.masks.layout import Layout
from anysize.data.masks.legend import Legend, find_legend
from anysize.data.masks.pairing import File
from anysize.data.masks.planes import COLOUR, key_of, value_of
from anysize.errors import InputError
from anysize.findings import Finding, some
from anysize.formats.settings import DataSettings
from anysize.structures import IGNORE, Schema


def read_by_schema(
    masks: Sequence[File], schema: Schema, settings: DataSettings, layout: Layout
) -> tuple[Census, Coding, list[Finding]]:
    census = take_census(masks, by_colour=schema.encoding == "colours")
    if _is_renumbered(census, schema, settings):
        census = take_census(masks, by_colour=True)
    meant = census.meant(settings.snap)
    ignore = [*map(key_of, schema.ignore), *(given_keys(settings.ignore, census, is_ignore=True) or ())]
    found = [key for key in meant.keys if key not in ignore]
    twins = twin_values(census, meant.keys)
    if len(schema.classes) == 2 and schema.background == 0 and not ignore and twins and meant.keys == [0, 1, 255]:
        finding = Finding("note", "Some masks mark the object with 1 and others with 255; both are read as the object.")
        return census, Coding({0: 0, 1: 1, 255: 1}, census.by_colour, meant.smeared), [finding]
    unknown: list[list[int]] = []
    try:
        legend = find_legend(census, meant, settings, layout.root, layout.others)
    except InputError:
        # The plan's class file belongs to the training data; the model itself knows its classes.
        legend = Legend()
    by_name = _by_name(legend, schema, settings)
    for keys, voids, note in chain(by_name, _readings(schema, settings, census, meant.keys, found)):
        indices = dict.fromkeys([*ignore, *voids], IGNORE) | {key: index for index, key in enumerate(keys)}
        if settings.ignore is not None:
            indices |= dict.fromkeys(given_keys(settings.ignore, census, is_ignore=True) or (), IGNORE)
        for pair in twins.items():
            indices = {
                key: indices[same] for key, same in (pair, pair[::-1]) if same in indices and 1 not in pair
            } | indices
        missed = [key for key in meant.beside(list(indices)) if key not in indices]
        if not missed and (meant.keys or not meant.smeared):
            findings = [Finding("note", note)] if note else []
            return census, Coding(indices, census.by_colour, meant.smeared), findings + census.stray_findings(indices)
        unknown.append(missed or census.tally.keys[:8].tolist())
    values = some(entry.value for entry in schema.classes)
    remedy = (
        "If it means unlabelled, add it to data.ignore (or, if 0 does, use --set data.reduce_zero_label=true); "
        "otherwise list the masks' value for each of the model's classes in data.classes."
    )
    raise unknown_values(census, min(unknown, key=len), f"is none of the model's classes ({values})", remedy)


def _by_name(legend: Legend, schema: Schema, settings: DataSettings) -> Iterator[tuple[list[int], list[int], str]]:
    """Another export of the same classes may number them otherwise."""
    keys = {label.name.strip().casefold(): key for key, label in legend.labels.items()}
    names = [name.strip().casefold() for name in schema.names]
    if settings.classes is None and len(set(names)) == len(names) and keys.keys() >= set(names):
        own = [keys[name] for name in names]
        same = own == [key_of(entry.value) for entry in schema.classes]
        yield own, legend.voids(), "" if same else "The masks' classes are matched with the model's by name."


def _is_renumbered(census: Census, schema: Schema, settings: DataSettings) -> bool:
    """Whether palette masks show the model's colours or grey values under other indices than the model's."""
    palette, used = census.palette(), census.tally.keys.tolist()
    if palette is None or settings.classes is not None or max(used, default=0) >= len(palette):
        return False
    values = [key_of(entry.value) for entry in schema.classes]
    used = [index for index in used if index not in schema.ignore]
    for known in (_colours(schema), values):
        if known and all(palette[index] in known for index in used):
            return any(values[known.index(palette[index])] != index for index in used)
    return False


def _colours(schema: Schema) -> list[int]:
    keys = [key_of(entry.colour) for entry in schema.classes if entry.colour is not None]
    return keys if len(keys) == len(schema.classes) else []


def _readings(
    schema: Schema, settings: DataSettings, census: Census, meant: list[int], found: list[int]
) -> Iterator[tuple[list[int], list[int], str]]:
    """Ways to read the masks, best first: the key of each class, further keys to ignore, and what to tell the user."""
    values, total = [key_of(entry.value) for entry in schema.classes], len(schema.classes)
    listed = given_keys(settings.classes, census, is_ignore=False)
    if listed is not None:
        voids = given_keys(settings.ignore, census, is_ignore=True) or ()
        values = [key for key in listed if key not in voids]
        if len(values) != total:
            cause = f"data.classes lists {len(values)} values, but the model has {total} classes"
            raise InputError(cause, "List one mask value for each of the model's classes, in their order.")
    if settings.reduce_zero_label and 0 in values:
        yield [key + 1 for key in values], [0], ""
        return
    if listed is not None:
        yield values, [], ""
        return
    numbered = values == list(range(total))
    # Two classes and masks of 0 and 255: there, 255 is the object.
    if total == 2 and meant in ([0, 255], [0, 1]) and meant != values and values[0] == 0 and not settings.ignore:
        yield meant, [], _by_rank(meant, schema)
    if not (census.by_colour and schema.encoding == "palette"):
        yield values, [], ""
    if colours := _colours(schema):
        yield colours, [], "The masks are read by the colours of the model's classes."
    if numbered and 255 in schema.ignore:
        for ranked in (found, meant):
            unrelated = not set(ranked[1:]) & set(values) or ranked == list(range(1, total + 1))
            if len(ranked) == total and unrelated and ranked[-1] < COLOUR:
                yield ranked, [], _by_rank(ranked, schema)
    if total > 1 and max(values) <= max(40, 2 * total) and 255 not in values:
        yield values, [255], "255 is none of the model's classes: it is read as unlabelled, and ignored in scores."


def _by_rank(keys: Sequence[int], schema: Schema) -> str:
    pairs = some(f"{value_of(key)} as {name}" for key, name in zip(keys, schema.names, strict=True))
    return f"The masks' values are not the model's, and are read in order: {pairs}. data.classes sets another order."
