"""Deciding what the values of a dataset's masks mean."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anysize.data.masks.census import Census
from anysize.data.masks.class_files import Label
from anysize.data.masks.coding import Coding
from anysize.data.masks.given import given_keys, unknown_values
from anysize.data.masks.legend import Legend, find_legend, is_background
from anysize.data.masks.planes import COLOUR, distance, levels, value_of
from anysize.data.masks.voids import decide_voids
from anysize.errors import InputError
from anysize.findings import Finding, count, some
from anysize.formats.settings import DataSettings
from anysize.structures import IGNORE, ClassInfo, Schema
from anysize.structures.schema import MAX_CLASSES


def decide_classes(
    census: Census, settings: DataSettings, root: Path, files: Sequence[Path] = ()
) -> tuple[Schema, Coding, list[Finding]]:
    """Settings come first, then a class file among `files`, then what the values themselves suggest."""
    meant = census.meant(settings.snap)
    legend = find_legend(census, meant, settings, root, files)
    listed = given_keys(settings.classes, census, is_ignore=False)
    if listed is not None and settings.reduce_zero_label and 0 in listed:
        listed = [key + 1 for key in listed]
    if meant.smeared and listed is None and not legend.labels:
        census.check_recoverable(meant)
    # Of smeared masks, the listed or named values are truer than those found.
    known = list(legend.labels) if listed is None else [*listed, *(given_keys(settings.ignore, census, True) or ())]
    found = meant.beside(known)
    twin = _twins_beside(known, census, found, settings)
    found = [key for key in found if key not in twin]
    ignore, findings = decide_voids(census, found, listed, legend, settings)
    keys = listed if listed is not None else found
    if listed is None and (settings.names is None or meant.smeared):
        keys = list(dict.fromkeys([*legend.labels, *found]))
        keys = (
            sorted(keys, key=lambda key: key != 0 or 0 in legend.labels)
            if max(keys, default=0) >= COLOUR
            else sorted(keys)
        )
    keys = [key for key in keys if key not in ignore]
    if unknown := [key for key in found if key not in keys and key not in ignore]:
        raise unknown_values(census, unknown, "data.classes does not list", "Add it to data.classes or to data.ignore.")
    keys, names = _named(keys, listed, ignore, settings, census, root)
    _check_count(keys, census, root)
    schema = _schema(keys, names, ignore, census, legend)
    indices = {key: index for index, key in enumerate(keys)} | dict.fromkeys(ignore, IGNORE)
    for key, same in twin.items():
        indices[key] = indices[same]
        rare, usual = some([value_of(key)]), some([value_of(same)])
        message = f"Some masks mark the object with {rare} and the others with {usual}; both are read as {usual}."
        findings.append(Finding("warning", message, tuple(file.name for file in census.holders([key]))))
    if census.by_colour:
        findings.append(Finding("note", "The masks' palettes differ, so colours are read in place of indices."))
    return (
        schema,
        Coding(indices, census.by_colour, meant.smeared),
        legend.findings + findings + census.stray_findings(indices),
    )


def twin_values(census: Census, found: Sequence[int]) -> dict[int, int]:
    """Values that other tools wrote for one class, each with the commoner spelling. Twins never share a mask.

    Binary masks of 0/1 beside 0/255 are not class numbers with an ignored 255; and among values that lie far apart,
    254 beside 255 is not a class of its own.
    """
    binary = len(found) == 3 and found[0] == 0 and set(found[1:]) <= {1, 255, 65535}
    if binary:
        pairs = [(found[1], found[2])]
    elif 2 < len(found) <= 64 and max(found) >= 128:
        away = distance(np.array(found)[:, None], np.array(found)[None])
        near = np.argwhere(np.triu(away <= 3, 1))
        spread = not ((away > 3) & (away < 24)).any() and 2 * len(near) <= len(found)
        pairs = [(found[first], found[second]) for first, second in near if spread]
        # Other neighbouring numbers may well be two classes.
        pairs = [(first, second) for first, second in pairs if second in (128, 255) or first >= COLOUR]
    else:
        pairs = []
    twins: dict[int, int] = {}
    for first, second in pairs:
        ours, theirs = set(census.holders([first])), set(census.holders([second]))
        if not ours & theirs and (not binary or theirs & set(census.holders([0]))):
            twins |= {first: second} if len(theirs) >= len(ours) else {second: first}
    return {key: same for key, same in twins.items() if same not in twins}


def _twins_beside(known: list[int], census: Census, found: list[int], settings: DataSettings) -> dict[int, int]:
    """Where classes are listed or named, a twin joins the spelling that is; but 255 beside 1 is then unlabelled."""
    twins = {} if settings.ignore or settings.reduce_zero_label else twin_values(census, found)
    if not known:
        return twins
    both_ways = [*twins.items(), *((same, key) for key, same in twins.items())]
    joined = {key: same for key, same in both_ways if same in known and key not in known}
    return {} if joined == {255: 1} and settings.ignore is None else joined


def _named(
    keys: list[int], listed: list[int] | None, ignore: list[int], settings: DataSettings, census: Census, root: Path
) -> tuple[list[int], Sequence[str] | None]:
    """Match data.names with the values. Names may cover ignored values, and numbers that no mask holds."""
    names = settings.names
    if names is None or len(names) == len(keys):
        return keys, names
    every = sorted({*keys, *(key for key in ignore if key in census.tally.keys)})
    numbers = list(range(settings.reduce_zero_label, len(names) + settings.reduce_zero_label))
    for values in (every, numbers) if listed is None else (listed,):
        if len(values) == len(names) and set(keys) <= set(values):
            kept = {key: name for key, name in zip(values, names, strict=True) if key not in ignore}
            return list(kept), list(kept.values())
    cause = f"data.names has {count(len(names), 'name')}, but the classes are {len(keys)}: {some(map(value_of, keys))}"
    raise InputError(cause, "Give one name for each, or list the values in data.classes.", root)


def _check_count(keys: Sequence[int], census: Census, root: Path) -> None:
    if len(keys) > MAX_CLASSES:
        cause = f"the masks hold {len(keys):,} values, and the limit is {MAX_CLASSES} classes"
        raise InputError(cause, "Check that these are masks of classes, not of single objects.", root)
    if len(keys) < 2:
        held = some(map(value_of, census.tally.keys.tolist())) or "NaN"
        cause = f"the masks hold only {held}, which leaves fewer than two classes to tell apart"
        raise InputError(cause, "Check the masks and data.ignore, or list the classes in data.classes.", root)


def _schema(keys: list[int], names: Sequence[str] | None, ignore: list[int], census: Census, legend: Legend) -> Schema:
    in_colour = max(keys) >= COLOUR
    if in_colour and any(not 0 <= key <= 255 for key in keys if key < COLOUR):
        odd = [key for key in keys if key < COLOUR and not 0 <= key <= 255]
        raise unknown_values(census, odd, "is no colour, though other masks are in colour", "Save all masks alike.")
    palette = None if in_colour else census.palette()
    colours: list[Any] = [None] * len(keys)
    if palette is not None and min(keys) >= 0 and max(keys) < len(palette):
        # A palette that only repeats the indices as greys is of no use for drawing.
        useful = len(set(palette[keys].tolist())) == len(keys) and levels(palette[keys]).max() >= 64
        colours = [value_of(int(palette[key]), as_colour=True) if useful else None for key in keys]
    labels = [legend.labels.get(key, Label("")) for key in keys]
    background = _background(keys, names or [label.name for label in labels], census)
    values = [value_of(key, in_colour) for key in keys]
    default = [f"class {some([value])}" for value in values]
    if background is not None:
        default = ["object"] * 2 if len(keys) == 2 else default
        default[background] = "background"
    names = names or [label.name or name for label, name in zip(labels, default, strict=True)]
    drawn = [None if in_colour else colour or label.colour for label, colour in zip(labels, colours, strict=True)]
    entries = zip(names, values, drawn, strict=True)
    return Schema(
        classes=tuple(ClassInfo(name=name, value=value, colour=colour) for name, value, colour in entries),
        ignore=tuple(value_of(key, in_colour and 0 <= key <= 255) for key in ignore),
        encoding="colours" if in_colour else "palette" if any(colours) else "values",
        background=background,
    )


def _background(keys: list[int], names: Sequence[str], census: Census) -> int | None:
    for index, name in enumerate(names):
        if is_background(name):
            return index
    if 0 not in keys:
        return None
    pixels, held = census.tally.pixels, census.tally.keys
    dominates = pixels[held == 0].sum() > pixels[[key in keys for key in held.tolist()]].sum() / 2
    return keys.index(0) if len(keys) == 2 or dominates else None
