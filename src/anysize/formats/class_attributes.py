"""Finding the classes of shapes that have no attribute with a usual name, such as `class` or `label`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anysize.errors import InputError
from anysize.findings import format_option, some
from anysize.formats.annotations import Annotation, Category, FindingLog, parse_category
from anysize.formats.masks.names import split_words

NO_ATTRIBUTE = "none"
"""The value of `data.class_key` that says that no attribute holds the classes."""

_CLASS_NAME = re.compile(
    r"class|cla?se\b|klass|klasa|categ|catég|kategor|label|etiquet|species|esp[eéè]c|land ?(cover|use)"
    r"|\b(cls|lulc|lc)\b|класс|类别|類別|分类|クラス"
)
_BOOKKEEPING_NAME = re.compile(
    r"\b(date\w*|time\w*|year|created|updated|version|changeset|user|uid|author|annotator|source|score|confidence"
    r"|partial\w*|truncated|occluded|difficult|image|img|tile|file\w*|path|area|length|colou?r|stroke|fill)\b"
)
_MAX_CLASSES = 64
_ONE_CLASS = format_option("data.class_key", NO_ATTRIBUTE)


def classify_by_attributes(shapes: Sequence[tuple[Annotation, dict[str, Any]]], path: Path, log: FindingLog) -> None:
    """Give shapes, which come with their attributes, the classes of an attribute whose name speaks of classes.

    Raises if several such attributes disagree. Any other attribute that divides the shapes into groups is warned of.
    """
    columns = _find_grouping_columns([row for _, row in shapes])
    named = [field for field in columns if _CLASS_NAME.search(" ".join(split_words(field)))]
    options = some((format_option("data.class_key", field) for field in dict.fromkeys([*named, *columns])), 8)
    if not named:
        if columns:
            field, column = next(iter(columns.items()))
            message = (
                f"All shapes are read as one class, but the attribute '{field}' divides them into "
                f"{some(sorted({category.name for category in column}))}. To take the classes from an attribute, add "
                f"one of: {options}. If there is one class, add {_ONE_CLASS}."
            )
            log.add("warning", message, path)
        return
    alike = [field for field, column in columns.items() if _are_same_groups(column, columns[named[0]])]
    if not set(named) <= set(alike):
        cause = f"the attributes {some(named)} could each give the classes, and they divide the shapes differently"
        raise InputError(cause, f"Add one of: {options}. For a single class, add {_ONE_CLASS}.", path)
    # Names say more than numbers for the same groups.
    worded = [field for field in (*named, *alike) if field in alike and all(c.id is None for c in columns[field])]
    chosen = (worded or named)[0]
    for (annotation, _), category in zip(shapes, columns[chosen], strict=True):
        annotation.category = category
    message = f"Classes are read from the attribute '{chosen}'. To choose, add one of: {options}; or {_ONE_CLASS}."
    log.add("note", message, path)


def _find_grouping_columns(rows: Sequence[dict[str, Any]]) -> dict[str, list[Category]]:
    """Return each row's value for the attributes that most rows have, and that have a few repeated values."""
    values: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for field, value in row.items():
            if _is_name_or_integer(value):
                values[field].append(value)
    columns = {}
    for field, found in values.items():
        words = " ".join(split_words(field))
        if _BOOKKEEPING_NAME.search(words) or 2 * len(found) <= len(rows):
            continue
        # One shape that lies on several images must not make its number look repeated.
        features = len({id(row) for row in rows if field in row})
        limit = _MAX_CLASSES if _CLASS_NAME.search(words) else min(_MAX_CLASSES, features // 2)
        if 1 < len(set(found)) <= limit:
            columns[field] = [parse_category(row[field] if _is_name_or_integer(row.get(field)) else "") for row in rows]
    return columns


def _is_name_or_integer(value: Any) -> bool:
    return value.is_integer() if isinstance(value, float) else isinstance(value, str | int) and value != ""


def _are_same_groups(first: Sequence[Category], second: Sequence[Category]) -> bool:
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))
