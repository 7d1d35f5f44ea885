"""Recognising the names of land covers, and the attribute of a vector layer that holds them."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from anysize.formats.annotations import Category, parse_category
from anysize.formats.masks.names import split_words

_LAND_COVER = re.compile(
    r"\b(forest\w*|woods|woodlands?|conifer\w*|deciduous|evergreen|mangroves?|\w*vegetation|vegetated|veg|herbaceous"
    r"|grass\w*|pastures?|meadows?|savann?ah?|shrub\w*|scrub\w*|rangelands?|agri\w*|crops?|croplands?|farmlands?|fallow"
    r"|wheat|maize|corn|rice|paddy|soy\w*|barley|cotton|barren|bare\w*|soil|sand|sediment|desert|wetlands?|marsh\w*"
    r"|urban|built\w*|developed|impervious|settlements?|residential|snow|bosques?|floresta|for[eê]t|wald|urbano|cultivos?)\b"
)
"""Water, buildings and roads are not listed, since they are commonly outlined in full against a background."""
_COUNTABLE = re.compile(
    r"\b(conifer\w*|deciduous|evergreen|mangroves?|shrubs?|grass|crops?|wheat|maize|corn|rice|soy\w*|barley|cotton"
    r"|settlements?|residential|trees?|plants?)\b"
)
_MAX_CLASSES = 64


def are_land_covers(names: Collection[str]) -> bool:
    """Whether at least two of these class names, and a third of them, are kinds of ground such as forest or soil."""
    found = sum(bool(_LAND_COVER.search(" ".join(split_words(name)))) for name in names)
    return found >= 2 and 3 * found >= len(names)


def is_countable(name: str) -> bool:
    """Whether a point of this class may mark one thing, such as a tree or a plant."""
    return bool(_COUNTABLE.search(" ".join(split_words(name))))


def read_land_covers(rows: Sequence[dict[str, Any]], key: str | None) -> tuple[str, list[Category]] | None:
    """Return the attribute that names land covers and each feature's class, if there is such an attribute.

    `key` is the attribute that is known to hold the classes, perhaps as numbers. The names must match it one to one.
    """
    columns = {}
    for field in rows[0] if rows else ():
        values = [row.get(field) for row in rows]
        if all(isinstance(value, str | int | float) for value in values) and len(set(values)) <= _MAX_CLASSES:
            columns[field] = [parse_category(value) for value in values]
    if key is not None:
        if key not in columns:
            return None
        known = columns[key]
        columns = {key: known} | {
            field: column
            for field, column in columns.items()
            if len(set(column)) == len(set(known)) == len(set(zip(column, known, strict=True)))
        }
    named = next(
        (field for field, column in columns.items() if are_land_covers({entry.name for entry in column})), None
    )
    if named is None:
        return None
    names = columns[named]
    # With one feature for each class, any column of numbers would match the names.
    for numbers in columns.values() if key is not None and (key != named or len(set(names)) < len(names)) else ():
        if all(number.id is not None and 0 <= number.id < 1000 for number in numbers):
            return named, [Category(name.name, number.id) for name, number in zip(names, numbers, strict=True)]
    return named, names
