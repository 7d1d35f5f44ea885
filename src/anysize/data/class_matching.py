"""Turning the categories and keypoint names of annotation files into a schema, or matching them with a model's."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from pathlib import Path

from anysize.errors import InputError
from anysize.findings import some
from anysize.formats.annotations import IGNORED, UNNAMED, Annotation, Category, FindingLog
from anysize.formats.masks.class_table import is_background
from anysize.formats.settings import DataSettings
from anysize.structures import IGNORE, ClassInfo, Schema
from anysize.structures.keypoints import Pair, PointCategory, PointNames, names_each_once, names_of, parse_groups
from anysize.structures.schema import MAX_CLASSES

ClassOf = dict[str, int]
"""The class index, or IGNORE, of each category name. A category that is left out has no entry."""


def number_categories(used: Iterable[Category], log: FindingLog) -> dict[str, int]:
    """Return each name's id, by ascending id. It is the first id that the name is used with, or else a free one."""
    stated: dict[str, list[int | None]] = {}
    for category in dict.fromkeys(used):
        stated.setdefault(category.name, []).append(category.id)
    stated.pop(IGNORED.name, None)
    names: dict[int, str] = {}
    for name, numbers in stated.items():
        if numbers[0] is not None:
            names.setdefault(numbers[0], name)
    free = (number for number in count(1) if number not in names)
    for name in sorted(stated.keys() - names.values()):
        names[next(free)] = name
    ids = {names[number]: number for number in sorted(names)}
    if changed := [name for name, numbers in stated.items() if set(numbers) - {None, ids[name]}]:
        written = some(f"{name} as {ids[name]}" for name in changed)
        log.add("note", f"Category ids disagree, so categories are matched by name. Predictions write {written}.")
    spellings = Counter(map(normalise_name, ids))
    if alike := some(name for name in ids if spellings[normalise_name(name)] > 1):
        log.add("warning", f"Names that differ only in letter case or separators are kept as two classes: {alike}.")
    return ids


def make_object_schema(ids: dict[str, int], settings: DataSettings, root: Path) -> tuple[Schema, ClassOf]:
    """Make a class of each category that `data.classes` selects and `data.ignore` does not exclude."""
    if not ids:
        raise InputError("no object is usable", "Check that the labels lie on their images.", root)
    names = {number: name for name, number in ids.items()}
    ignored = [number for number in names if number in (settings.ignore or ())]
    chosen = settings.classes or [number for number in names if number not in ignored]
    if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= names.keys() - ignored:
        known = some((f"{number} ({name})" for number, name in names.items()), 100)
        cause = "data.classes and data.ignore must leave some category ids, each once"
        raise InputError(cause, f"The data has: {known}.", root)
    if len(chosen) >= MAX_CLASSES:
        cause = f"the data has {len(chosen):,} categories, and the limit is {MAX_CLASSES - 1:,}"
        raise InputError(cause, "Choose some with --set data.classes=ID,ID.", root)
    kept = [names[number] for number in chosen if isinstance(number, int)]
    if settings.names is not None and len(settings.names) != len(kept):
        cause = f"data.names has {len(settings.names)} names for {len(kept)} categories"
        raise InputError(cause, f"Give one for each of {some(kept, 100)}, and none for the background.", root)
    # Categories that are given the same name become one class, which has the id of the first.
    groups: dict[tuple[str, str], list[str]] = {}
    for name, new in zip(kept, settings.names or kept, strict=True):
        groups.setdefault((new, name if settings.label_rules == 1 else ""), []).append(name)
    classes = [
        ClassInfo(name=new, value=ids[group[0]], categories=() if group == [new] else tuple(group))
        for (new, _), group in groups.items()
    ]
    class_of = {name: index for index, group in enumerate(groups.values()) for name in group}
    class_of |= {names[number]: IGNORE for number in ignored}
    return Schema(classes=tuple(classes)), class_of | {IGNORED.name: IGNORE}


def add_background(schema: Schema, class_of: ClassOf, log: FindingLog) -> tuple[Schema, ClassOf]:
    """Put a background class of the value 0 first, as masks need."""
    values = [entry.value for entry in schema.classes if isinstance(entry.value, int)]
    shift = max(1 - min(values), 0)
    if shift:
        log.add_routine(
            "Class names", f"Predicted masks hold 0 for the background, and each category's id plus {shift}."
        )
    classes = [
        entry.model_copy(update={"value": value + shift}) for entry, value in zip(schema.classes, values, strict=True)
    ]
    moved = {name: index if index == IGNORE else index + 1 for name, index in class_of.items()}
    return Schema(classes=(ClassInfo(name="background", value=0), *classes), background=0), moved


def remove_background(settings: DataSettings, used: Collection[Category]) -> DataSettings:
    """Undo `add_background` in settings that list the masks' classes, as those from `check --save` do."""
    names, values = settings.names, settings.classes
    if not names or not is_background(names[0]) or any(category.name == names[0] for category in used):
        return settings
    shift = max(1 - min((category.id for category in used if category.id is not None), default=1), 0)
    if values:
        values = tuple(value - shift if isinstance(value, int) else value for value in values[1:])
    return settings.model_copy(update={"classes": values, "names": names[1:]})


def match_classes(ids: dict[str, int], model: Schema, settings: DataSettings, root: Path, log: FindingLog) -> ClassOf:
    """Match the categories with a model's classes by name. Ids are a fallback for generic or renamed classes."""
    indices = [index for index in range(len(model.classes)) if index != model.background]
    known = [model.names[index] for index in indices]
    class_of = {name: indices[found] for name in ids if (found := find_name(name, known)) is not None}
    class_of |= {name: index for index in indices for name in model.classes[index].categories if name in ids}
    if len(class_of) < len(ids) and (
        settings.names or all(map(is_generic_name, ids)) or all(map(is_generic_name, known))
    ):
        free = {model.classes[index].value: index for index in indices if index not in class_of.values()}
        guessed = {name: free[number] for name, number in ids.items() if name not in class_of and number in free}
        if len(ids) == len(indices) == 1:
            guessed = dict.fromkeys(ids, indices[0])
        if pairs := some(f"{name} as {model.names[index]}" for name, index in guessed.items()):
            log.add("warning", f"Categories whose names the model does not have are matched by id: {pairs}.")
        class_of |= guessed
    if ids and not class_of:
        cause = f"none of its categories ({some(ids)}) is a class of the model ({some(known)})"
        raise InputError(cause, "Rename them in the labels, or match them by id with --set data.names=A,B.", root)
    ignored = {name: IGNORE for name, number in ids.items() if number in (settings.ignore or ())}
    if unknown := [name for name in ids if name not in class_of and name not in ignored]:
        log.add("warning", f"The model has no class for these categories, which are left out: {some(unknown)}.")
    return ignored | class_of | {IGNORED.name: IGNORE}


def find_name(name: str, known: Sequence[str]) -> int | None:
    """Return the index of a name among others: an exact match, or else one that ignores case and separators."""
    if name in known:
        return known.index(name)
    return next((index for index, other in enumerate(known) if normalise_name(other) == normalise_name(name)), None)


def normalise_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def is_generic_name(name: str) -> bool:
    return name in (UNNAMED.name, "foreground") or bool(re.fullmatch(r"(class[ _]?)?-?\d+", name))


def collect_point_categories(
    annotations: Iterable[Annotation], root: Path, log: FindingLog
) -> tuple[list[PointCategory], list[Pair] | None]:
    """Return the categories that have keypoints, and the flip pairs if the files give valid ones."""
    used = dict.fromkeys((entry.category, entry.point_names) for entry in annotations if entry.points is not None)
    if not used:
        raise InputError("no image that is used has keypoints", "Check the labels, or choose another split.", root)
    edges: dict[str, dict[Pair, None]] = {}
    names: dict[str, dict[str, None]] = {}
    for category, point_names in used:
        edges.setdefault(category.name, {}).update(dict.fromkeys(category.skeleton))
        names.setdefault(category.name, {}).update(dict.fromkeys(point_names))
    categories = []
    for name, number in number_categories((category for category, _ in used), log).items():
        order = list(names[name])
        skeleton = [(order.index(start), order.index(end)) for start, end in edges[name] if {start, end} <= set(order)]
        categories.append(PointCategory(id=number, name=name, keypoints=tuple(order), skeleton=tuple(skeleton)))
    pairs = list(dict.fromkeys(pair for category, _ in used for pair in category.flip_pairs or ()))
    return categories, pairs if pairs and names_each_once(pairs, names_of(categories)) else None


def make_point_schema(
    categories: Sequence[PointCategory],
    pairs: list[Pair] | None,
    one_object: bool,
    settings: DataSettings,
    log: FindingLog,
) -> Schema:
    """`pairs` are the files' flip pairs. `one_object` says that no image contains more than one object."""
    if settings.flip_pairs == "":
        pairs = []
    elif settings.flip_pairs is not None:
        groups = parse_groups(settings.flip_pairs, names_of(categories), "data.flip_pairs")
        if any(len(group) != 2 for group in groups):
            raise InputError("data.flip_pairs must name keypoints in twos", "Write it as left_ear=right_ear:a=b.")
        pairs = [(group[0], group[1]) for group in groups]
    schema = Schema.of_keypoints(categories, settings.keypoints, pairs, one_object=one_object)
    if schema.keypoints and (unpaired := schema.keypoints.unpaired_sides()):
        cause = f"These left/right keypoints have no partner, so images are not flipped: {some(unpaired)}."
        log.add("note", f"{cause} --set data.flip_pairs=a=b:c=d pairs them.")
    return schema


def match_point_names(names: Sequence[str], model: PointNames, root: Path, log: FindingLog) -> dict[str, int]:
    """Return the index among the model's keypoints of each of the data's."""
    known = model.names
    index_of = {name: index for name in names if (index := find_name(name, known)) is not None}
    are_numbered = any(all(name.isdecimal() for name in group) for group in (names, known))
    if are_numbered and len(names) == len(known) and set(names) != set(known):
        log.add("warning", "The keypoints of the data or of the model have no names, and are matched in order.")
        return {name: index for index, name in enumerate(names)}
    if not index_of:
        cause = f"none of its keypoints ({some(names)}) is one of the model's ({some(known)})"
        raise InputError(cause, "Rename them in the labels.", root)
    if unknown := [name for name in names if name not in index_of]:
        log.add("warning", f"The model does not know these keypoints, which are left out: {some(unknown)}.")
    if absent := [name for index, name in enumerate(known) if index not in index_of.values()]:
        log.add("warning", f"The data does not label these keypoints of the model: {some(absent)}.")
    return index_of
