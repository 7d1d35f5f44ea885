"""Reading masks for semantic segmentation, whether their values are classes or the ids of objects."""

from collections.abc import Sequence
from pathlib import Path

from anysize.findings import Finding
from anysize.formats.masks import conventions
from anysize.formats.masks.classes import (
    MaskClasses,
    build_schema,
    check_classes,
    decide_classes,
    ignore_named_classes,
    match_names,
)
from anysize.formats.masks.meaning import CLASS_FACTOR, MANY_CLASSES, MaskSample, ValueMeaning
from anysize.formats.masks.model_classes import list_value_keys, read_by_schema
from anysize.formats.masks.names import Pair
from anysize.formats.masks.reading import MaskTable
from anysize.formats.masks.screening import describe_false_rims
from anysize.formats.masks.values import describe_keys, scan_masks
from anysize.formats.settings import DataSettings
from anysize.structures import IGNORE, Schema


def read_classes(
    pairs: Sequence[Pair], settings: DataSettings, root: Path, files: Sequence[Path], model: Schema | None
) -> MaskClasses:
    """Scan masks for semantic segmentation, with the classes of a trained `model` if there is one."""
    masks = list(dict.fromkeys(pair.mask for pair in pairs))
    meaning, findings = _choose_meaning(pairs, settings, files, model)
    if meaning != "classes":
        found = _read_ids_as_classes(pairs, meaning, settings, root, model)
    elif model is None:
        found = decide_classes(masks, settings, root, files)
        if len(found.schema.classes) >= MANY_CLASSES and all(finding.level == "note" for finding in findings):
            findings = _question_many_classes(pairs, settings, files, found.schema) or findings
    else:
        found = read_by_schema(masks, model, settings, root, files)
    return found._replace(findings=findings + found.findings)


def _question_many_classes(
    pairs: Sequence[Pair], settings: DataSettings, files: Sequence[Path], schema: Schema
) -> list[Finding]:
    """Warn if dozens of classes that nothing names or confirms each form one region, as objects do."""
    is_confirmed = settings.ids or settings.classes or settings.names or settings.class_file
    are_unnamed = 2 * sum(name.startswith("class ") for name in schema.names) > len(schema.names)
    if is_confirmed or not are_unnamed or not MaskSample(pairs, settings, files).may_be_many_objects:
        return []
    message = (
        f"The masks' {len(schema.classes):,} values are read as classes, but most form one region in a mask. If each "
        "value is one object, add --task instance --set data.ids=objects. If each is a class, "
        "--task semantic --set data.ids=classes confirms it."
    )
    return [Finding("warning", message)]


def _choose_meaning(
    pairs: Sequence[Pair], settings: DataSettings, files: Sequence[Path], model: Schema | None
) -> tuple[ValueMeaning, list[Finding]]:
    total = len(model.classes if model else max(settings.classes or (), settings.names or (), key=len))
    is_merged = any(entry.aliases for entry in model.classes) if model else False
    if settings.label_rules == 1 or (settings.ids is None and (total > 2 or is_merged or settings.class_file)):
        return "classes", []
    if settings.ids == "classes":
        return "classes", []
    sample = MaskSample(pairs, settings, files)
    if sample.has_class_band:
        return "classes", []
    if settings.ids is not None:
        return settings.ids, []
    meaning, reason, is_sure = sample.infer()
    if meaning == "classes" and sample.are_map_colours:
        message = (
            f"The mask values {describe_keys(sample.values)} seem only to keep neighbouring objects apart, so they are "
            "read as one class. If each value is a class, add --task semantic --set data.ids=classes."
        )
        return "objects", [Finding("warning", message)]
    # A model of two classes settles a doubt, since it has no class for each value.
    if meaning != "objects" or not (is_sure or total == 2):
        return "classes", [] if total else sample.describe_possible_objects()
    message = (
        f"Each mask value is one object, because {reason}. All objects are read as one class; "
        "--set data.ids=classes makes each value a class."
    )
    return meaning, [Finding("note", message)]


def _read_ids_as_classes(
    pairs: Sequence[Pair], meaning: ValueMeaning, settings: DataSettings, root: Path, model: Schema | None
) -> MaskClasses:
    """Read object ids as one class beside the background, or coded values as their classes."""
    reading = MaskSample(pairs, settings).scan.reading
    scan = scan_masks(list(dict.fromkeys(pair.mask for pair in pairs)), reading)
    found = scan.histogram.keys.tolist()
    is_guessed = settings.ignore is None
    ignored = (
        conventions.guess_ignored_ids(set(found), scan.nodata, 1 in found)
        if is_guessed
        else set(scan.parse_ignore(settings.ignore))
    )
    if settings.reduce_zero_label:
        ignored.add(0)
    values = {key: (key // CLASS_FACTOR or key) if meaning == "coded" else min(key, 1) for key in found}
    values = {
        key: value
        for key, value in values.items()
        if ignored.isdisjoint((key, value) if meaning == "coded" else (key,))
    }
    if model is None:
        keys = scan.parse_classes(settings.classes) or sorted(set(values.values()))
        keys, names = match_names(keys, None, [], settings, scan, root)
        check_classes(keys, scan, root)
        schema = build_schema(keys, names, sorted(ignored.difference(keys)), scan, {})
    else:
        schema, keys = model, list_value_keys(model)
        if meaning == "objects" and len(keys) == 2:
            keys = [1, 0] if model.background == 1 else [0, 1]
    if unknown := [key for key, value in values.items() if value not in keys]:
        problem = f"is an object of none of the classes {describe_keys(keys)}"
        raise scan.make_value_error(unknown, problem, "If each value is a class, use --set data.ids=classes.")
    indices = dict.fromkeys(found, IGNORE) | {key: keys.index(value) for key, value in values.items()}
    findings = [describe_false_rims()] if reading.rim_radius else []
    return ignore_named_classes(
        MaskClasses(schema, MaskTable(indices, False, scan.reading), scan, findings), settings, root, model
    )
