"""Categories that are not what they seem: regions to ignore, regions without a class, and objects' numbers."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from anysize.data.class_matching import find_name, normalise_name
from anysize.errors import InputError, suggest
from anysize.findings import some
from anysize.formats.annotations import (
    IGNORED,
    LABELLED_REGION,
    UNNAMED,
    Annotation,
    AnnotationFile,
    Category,
    FindingLog,
)
from anysize.formats.index import FileIndex
from anysize.formats.settings import DataSettings
from anysize.structures import Schema

_REGIONS = dict.fromkeys(("ignore", "ignored", "ignoreregion", "unlabelled", "unlabeled", "dontcare", "void"), IGNORED)
_REGIONS |= dict.fromkeys(("aoi", "areaofinterest", "labelledregion", "labeledregion"), LABELLED_REGION)
_KEEP_CLASSES = '--set "data.ignore=[]"'

_NUMBERED = re.compile(r"(.*[^\W\d_])([\s_#.-]*)(\d{1,6})")
_CLASS_WORDS = re.compile(
    r"(class|category|label|type|kind|grade|stage|level|score|severity|gleason|pattern|group|zone|layer|phase|size"
    r"|vertebra|lumbar|thoracic|cervical|vertebrae|rib|tooth|teeth|molar|incisor|finger|digit|toe|lobe|segment|chr"
    r"|chromosome|cd|[a-z]|th)"
)
"""The words after which a number usually names a class. So does a single letter, as in the vertebra L4."""
_MOST = 0.9


def mark_regions(files: Sequence[AnnotationFile], index: FileIndex, model: Schema | None) -> None:
    """Give IGNORED or LABELLED_REGION to the shapes whose names, or `data.ignore`, say that they are not objects."""
    settings, log = index.settings, index.log
    used = {annotation.category for file in files for annotation in file.annotations} - {IGNORED, LABELLED_REGION}
    names = sorted({category.name for category in used})
    regions: dict[str, Category] = {}
    if settings.label_rules > 1 and not _keeps_all_classes(settings):
        for category in used:
            region = _REGIONS.get(normalise_name(category.name))
            if region and not _is_chosen(category, settings, model):
                regions[category.name] = region
        # A void is also a kind of defect, and it is certainly one if nothing else is labelled.
        if len(regions) == len(names) and model is None:
            regions = {}
    for name, region in sorted(regions.items()):
        effect = "are left out of training and scores" if region is IGNORED else "bound what is trained on and scored"
        message = f"The shapes named '{name}' {effect}; {_KEEP_CLASSES} makes them a class."
        if normalise_name(name) == "void":
            log.add("warning", message)
        else:
            log.add_routine("Ignored", message)
    for name in settings.ignore_names:
        if (found := find_name(name, names)) is not None:
            regions[names[found]] = IGNORED
        elif model is None and find_name(name, [IGNORED.name]) is None:
            raise InputError(f"data.ignore: no label is named '{name}'", suggest(name, names), index.given)
    named = [category for category in used if category is not UNNAMED and category.name not in regions]
    is_open = UNNAMED in used and not (regions or settings.class_key or settings.names or _keeps_all_classes(settings))
    # In VIA the class is typed for each region, which people spare themselves if there is only one.
    is_typed = settings.label_rules > 1 and all(file.format == "VIA" for file in files)
    if is_open and is_typed and len(named) == 1 and not _is_chosen(UNNAMED, settings, model):
        regions[UNNAMED.name] = named[0]
        message = f"Regions without a class are read as '{named[0].name}', the only class."
        log.add("warning", f"{message} To make them a class of their own, add {_KEEP_CLASSES}.")
    for file in files if regions else ():
        for annotation in file.annotations:
            annotation.category = regions.get(annotation.category.name, annotation.category)


def _keeps_all_classes(settings: DataSettings) -> bool:
    # `check --save` writes an empty `ignore` too, beside the list of the classes.
    return settings.ignore == () and not (settings.ignore_names or settings.classes)


def _is_chosen(category: Category, settings: DataSettings, model: Schema | None) -> bool:
    """Whether the user or the model has made a class of the category."""
    if model is not None:
        return any(category.name in (entry.name, *entry.categories) for entry in model.classes)
    if settings.names:
        return category.name in settings.names
    return category.id is not None and category.id in (settings.classes or ())


def ignore_unclassified(
    annotations: Sequence[Annotation], settings: DataSettings, model: Schema | None, root: Path, log: FindingLog
) -> None:
    """Among shapes with a class, one without is an object of an unknown class: neither a class nor background."""
    shapes = [entry for entry in annotations if entry.shape and entry.category not in (IGNORED, LABELLED_REGION)]
    unnamed = [entry for entry in shapes if entry.category is UNNAMED]
    if not 0 < len(unnamed) < len(shapes) or settings.label_rules == 1:
        return
    if _keeps_all_classes(settings) or _is_chosen(UNNAMED, settings, model):
        return
    if 2 * len(unnamed) > len(shapes) and model is None and not settings.names:
        if settings.class_key:
            return  # The user has chosen an attribute that marks a few regions among the plain ones.
        cause = f"{len(unnamed):,} of its {len(shapes):,} regions have no class, and the others have one"
        remedy = (
            f"To make them the class '{UNNAMED.name}', add {_KEEP_CLASSES}. "
            f"To leave them out of training and scores, add --set data.ignore={UNNAMED.name}."
        )
        raise InputError(cause, remedy, root)
    message = f"Regions without a class are left out of training and scores: <n>. {_KEEP_CLASSES} makes them a class."
    log.add("warning", message, count=len(unnamed))
    for entry in unnamed:
        # As a crowd it lies below the objects, since such a region is often drawn around classified ones.
        entry.category, entry.crowd = IGNORED, True


def merge_numbered(
    images: Sequence[Sequence[Annotation]], settings: DataSettings, model: Schema | None, root: Path, log: FindingLog
) -> None:
    """Rename labels such as `cat-1` and `cat-2` to `cat`, if the numbers count objects. Raises if that is in doubt."""
    categories = dict.fromkeys(entry.category for image in images for entry in image)
    names = {category.name for category in categories} - {IGNORED.name, LABELLED_REGION.name}
    numbered = {name: match for name in sorted(names) if (match := _NUMBERED.fullmatch(name))}
    if model is not None:
        known = [name for entry in model.classes for name in (entry.name, *entry.categories)]
        unknown = {name: match[1] for name, match in numbered.items() if find_name(name, known) is None}
        stems = {name: stem for name, stem in unknown.items() if find_name(stem, known) is not None}
    elif settings.numbered == "classes" or settings.label_rules == 1:
        return
    else:
        stems = _find_object_numbers(images, names, numbered, settings, root, log)
    merged: dict[str, Category] = {category.name: category for category in categories if category.name not in stems}
    for category in sorted(categories, key=lambda category: category.id or 0):
        if category.name in stems:
            merged.setdefault(stems[category.name], Category(stems[category.name], category.id))
    for image in images if stems else ():
        for entry in image:
            if entry.category.name in stems:
                entry.category = merged[stems[entry.category.name]]


def _find_object_numbers(
    images: Sequence[Sequence[Annotation]],
    names: set[str],
    numbered: dict[str, re.Match[str]],
    settings: DataSettings,
    root: Path,
    log: FindingLog,
) -> dict[str, str]:
    """Return the name without its number, for each name whose number counts objects."""
    families: dict[str, dict[str, int]] = defaultdict(dict)
    for name, match in numbered.items():
        families[match[1]][name] = int(match[3])
    for stem in names.intersection(families):  # The first object may have no number, as in `cat`, `cat2`.
        families[stem][stem] = min(families[stem].values()) - 1
    families = {stem: members for stem, members in families.items() if len(members) > 1 or settings.numbered}
    if settings.numbered is None:
        # A user who lists more classes than there would be has taken the numbers for classes.
        remaining = len(names.difference(*families.values()) | families.keys())
        listed = [name for name in settings.names or settings.classes or () if name != "background"]
        if len(listed) > remaining or (settings.classes and not settings.names):
            return {}
        by_image = [Counter(entry.category.name for entry in image) for image in images] if families else []
        is_declared = any(entry.category.id is not None for image in images for entry in image)
        meanings = {stem: _infer_numbering(stem, members, by_image, is_declared) for stem, members in families.items()}
        doubtful = [name for stem, members in families.items() if meanings[stem] is None for name in members]
        # `cat-0` beside `dog-0` is numbered in the same way, even if there are too few dogs to show it.
        if doubtful and "objects" not in meanings.values() and not listed:
            cause = f"the numbers in the labels {some(doubtful, 5)} may count the objects of an image, or name classes"
            remedy = (
                "To drop the numbers, add --set data.numbered=objects. "
                "To keep a class for each number, add --set data.numbered=classes."
            )
            raise InputError(cause, remedy, root)
        families = {stem: members for stem, members in families.items() if meanings[stem] != "classes"}
    stems = {name: stem for stem, members in families.items() for name in members}
    if stems:
        # A kind of object of which no image has two still has the first number.
        first = min(min(members.values()) for members in families.values())
        counts = Counter(match[1] for match in numbered.values())
        for name, match in numbered.items():
            if counts[match[1]] == 1 and int(match[3]) == first and not _is_class_word(match[1]):
                stems[name] = match[1]
        classes = some(dict.fromkeys(stems.values()))
        message = f"The numbers in the labels {some(stems, 5)} count objects, so the classes are {classes}."
        if settings.numbered is None:
            log.add("note", f"{message} If each number is a class, add --set data.numbered=classes.")
    return stems


def _is_class_word(stem: str) -> bool:
    return bool(_CLASS_WORDS.fullmatch(re.split(r"[\s_-]|(?<=[a-z])(?=[A-Z])", stem)[-1].casefold()))


def _infer_numbering(
    stem: str, numbers: dict[str, int], images: Sequence[Counter[str]], is_declared: bool
) -> Literal["objects", "classes"] | None:
    """Return what the `numbers` of the names with one stem tell apart, or None if the labels fit either.

    `is_declared` says that the names come from a list of categories, and were not typed for each object.
    """
    present = [sorted(numbers[name] for name in image.elements() if name in numbers) for image in images]
    present = [found for found in present if found]
    has_no_repeat = sum(len(set(found)) == len(found) for found in present) >= _MOST * len(present)
    if _is_class_word(stem) or not has_no_repeat:
        return "classes"
    if len(numbers) >= 8 and sum(map(len, present)) <= len(numbers) / _MOST and len(present) > 1:
        return "objects"  # They are numbered through the whole dataset.
    if all(len(found) == 1 for found in present):
        return "classes"
    first = min(numbers.values())
    counted_up = sum(found == list(range(first, first + len(found))) for found in present)
    if first > 1:
        return "classes"
    # The parts of a body are numbered from 1 too, but most images then show all of them.
    usual_count = Counter(map(len, present)).most_common(1)[0][1]
    has_varying_count = usual_count <= 0.6 * len(present)
    if counted_up >= _MOST * len(present) and (has_varying_count or (first < 1 and not is_declared)):
        return "objects"
    return None
