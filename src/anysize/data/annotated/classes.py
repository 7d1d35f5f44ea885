"""From the categories of many files, which agree in name but not always in id, to a model's classes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from pathlib import Path

from anysize.data.annotated.documents import IGNORED, UNNAMED, Category, Tally
from anysize.data.masks.legend import is_background
from anysize.errors import InputError
from anysize.findings import some
from anysize.formats.settings import DataSettings
from anysize.structures import IGNORE, ClassInfo, Schema
from anysize.structures.schema import MAX_CLASSES


def numbered(used: Iterable[Category], tally: Tally) -> dict[str, int]:
    """Each name's id, ascending: the first that it is used with, or else a free one."""
    stated: dict[str, list[int | None]] = {}
    for category in dict.fromkeys(used):
        stated.setdefault(category.name, []).append(category.id)
    stated.pop(IGNORED.name, None)
    names: dict[int, str] = {}
    for name, own in stated.items():
        if own[0] is not None:
            names.setdefault(own[0], name)
    free = (number for number in count(1) if number not in names)
    for name in sorted(stated.keys() - names.values()):
        names[next(free)] = name
    ids = {names[number]: number for number in sorted(names)}
    if changed := [name for name, own in stated.items() if {*own} - {None, ids[name]}]:
        written = some(f"{name} as {ids[name]}" for name in changed)
        tally.add("note", f"Category ids disagree, so categories are matched by name. Predictions write {written}.")
    spellings = Counter(map(_plain, ids))
    if alike := some(name for name in ids if spellings[_plain(name)] > 1):
        tally.add("warning", f"Names that differ only in letter case or separators are kept as two classes: {alike}.")
    return ids


def object_schema(ids: dict[str, int], settings: DataSettings, root: Path) -> tuple[Schema, dict[str, int]]:
    """The classes, and each category's index into them or IGNORE. A category that is left out has neither."""
    names = {number: name for name, number in ids.items()}
    ignored = [number for number in names if number in (settings.ignore or ())]
    chosen = settings.classes or [number for number in names if number not in ignored]
    if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= names.keys() - ignored:
        cause = "data.classes and data.ignore must leave some category ids, each once" if ids else "no object is usable"
        known = some((f"{number} ({name})" for number, name in names.items()), 100)
        raise InputError(
            cause, f"The data has: {known}." if ids else "Check that the labels lie on their images.", root
        )
    if len(chosen) >= MAX_CLASSES:
        cause = f"the data has {len(chosen):,} categories, and the limit is {MAX_CLASSES - 1:,}"
        raise InputError(cause, "Choose some with --set data.classes=ID,ID.", root)
    own = [names[number] for number in chosen if isinstance(number, int)]
    if settings.names is not None and len(settings.names) != len(own):
        cause = f"data.names has {len(settings.names)} names for {len(own)} categories"
        raise InputError(cause, f"Give one for each of {some(own, 100)}, and none for the background.", root)
    classes = tuple(
        ClassInfo(name=shown, value=ids[name]) for name, shown in zip(own, settings.names or own, strict=True)
    )
    index = {name: place for place, name in enumerate(own)} | {names[number]: IGNORE for number in ignored}
    return Schema(classes=classes), index | {IGNORED.name: IGNORE}


def with_background(schema: Schema, index: dict[str, int], tally: Tally) -> tuple[Schema, dict[str, int]]:
    """For masks, in which the background is 0."""
    values = [entry.value for entry in schema.classes if isinstance(entry.value, int)]
    shift = max(1 - min(values), 0)
    if shift:
        tally.add("note", f"Predicted masks hold 0 for the background, and each category's id plus {shift}.")
    classes = [ClassInfo(name=name, value=value + shift) for name, value in zip(schema.names, values, strict=True)]
    moved = {name: place if place == IGNORE else place + 1 for name, place in index.items()}
    return Schema(classes=(ClassInfo(name="background", value=0), *classes), background=0), moved


def without_background(settings: DataSettings, used: Collection[Category]) -> DataSettings:
    """Settings that list the values of the painted masks, as `check --save` does, in terms of the categories."""
    names, values = settings.names, settings.classes
    if not names or not is_background(names[0]) or any(category.name == names[0] for category in used):
        return settings
    shift = max(1 - min((category.id for category in used if category.id is not None), default=1), 0)
    ids = values and tuple(value - shift if isinstance(value, int) else value for value in values[1:])
    return settings.model_copy(update={"classes": ids, "names": names[1:]})


def matched(ids: dict[str, int], schema: Schema, settings: DataSettings, root: Path, tally: Tally) -> dict[str, int]:
    """Each category's index into a model's classes, by name; by id only where one side's names say nothing."""
    places = [place for place in range(len(schema.classes)) if place != schema.background]
    known = [schema.names[place] for place in places]
    index = {name: places[found] for name in ids if (found := place_of(name, known)) is not None}
    if len(index) < len(ids) and (settings.names or all(map(_is_nameless, ids)) or all(map(_is_nameless, known))):
        values = {schema.classes[place].value: place for place in places if place not in index.values()}
        guessed = {name: values[number] for name, number in ids.items() if name not in index and number in values}
        guessed = dict.fromkeys(ids, places[0]) if len(ids) == len(places) == 1 else guessed
        pairs = some(f"{name} as {schema.names[place]}" for name, place in guessed.items())
        tally.add(
            "warning", f"Categories without a namesake in the model are matched by id: {pairs}.", count=bool(guessed)
        )
        index |= guessed
    if ids and not index:
        cause = f"none of its categories ({some(ids)}) is a class of the model ({some(known)})"
        raise InputError(cause, "Rename them in the labels, or match them by id with --set data.names=A,B.", root)
    ignored = {name: IGNORE for name, number in ids.items() if number in (settings.ignore or ()) and name not in index}
    if unknown := [name for name in ids if name not in index and name not in ignored]:
        tally.add("warning", f"The model has no class for these categories, which are left out: {some(unknown)}.")
    return index | ignored | {IGNORED.name: IGNORE}


def place_of(name: str, known: Sequence[str]) -> int | None:
    """Where a name is among others: as it is, or else apart from letter case and separators."""
    if name in known:
        return known.index(name)
    return next((place for place, own in enumerate(known) if _plain(own) == _plain(name)), None)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _is_nameless(name: str) -> bool:
    return name in (UNNAMED.name, "foreground") or bool(re.fullmatch(r"(class[ _]?)?-?\d+", name))
