"""A folder of images and masks as a Dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from anysize.data.dataset import Dataset, Record, Survey, name_inside
from anysize.data.digests import cached_digests, raster_digest
from anysize.data.masks import remarks
from anysize.data.masks.census import Census, take_census
from anysize.data.masks.classes import decide_classes
from anysize.data.masks.coding import ClassIndices, Coding
from anysize.data.masks.known import read_by_schema
from anysize.data.masks.layout import Layout
from anysize.data.masks.pairing import File, Pair
from anysize.data.masks.planes import open_plane
from anysize.data.masks.reader import Reader
from anysize.data.masks.survey import Entry, class_pixels, class_widths, held_out, survey
from anysize.data.splits import split_to_score, with_training_split
from anysize.data.statistics import choose_input, conforming, conversions, normalised_on
from anysize.data.unusable import UnusableFiles
from anysize.data.validation_split import buffer_records, choose_validation, measure_region
from anysize.errors import InputError
from anysize.findings import Finding, left_out, none_readable
from anysize.formats.settings import DataSettings
from anysize.structures import InputSpec, Labels, Schema
from anysize.structures.raster import Raster

_Splits = dict[str, list[Entry]]
_Results = dict[Pair, Entry | InputError]


def open_masks(layout: Layout, settings: DataSettings) -> Dataset:
    """Open data for training: classes and normalisation come from it, and `val` is held out if need be."""
    unusable = _unusable_files(layout, settings)
    unusable.require_training_splits()
    pairs, findings = with_training_split(layout.splits)
    census = take_census(_masks(pairs))
    schema, coding, decided = decide_classes(census, settings, layout.root, layout.others)
    reader = Reader(coding, settings.exif)
    results, spec = _survey(pairs, census, reader, schema, settings.channels)
    _note_errors(results, layout, unusable)
    unusable.require_training_splits()
    splits, surveyed = _usable(pairs, results, reader, spec)
    findings += decided + surveyed + remarks.on_repeats(splits, settings)
    pool = splits["train"]
    splits["train"], splits["val"], notes = choose_validation(
        splits,
        lambda entries, known: held_out(entries, reader, settings, known),
        partial(measure_region, reader=reader),
    )
    findings += notes
    for name in ("train", "val"):
        if not class_pixels(splits[name]).any():
            raise InputError(f"no pixel of the {name} split is labelled", "Check data.ignore and nodata.", layout.root)
    findings += remarks.on_classes(splits, schema)
    spec = normalised_on([entry.look for entry in splits["train"]], spec)
    test, notes = unusable.choose_test_records([entry.record for entry in splits.get("test", ())])
    findings += notes
    dataset = _dataset(layout, {name: splits[name] for name in ("train", "val")}, schema, spec, reader, findings)
    return replace(dataset, buffer=buffer_records(pool, splits), test=test)


def open_masks_for_evaluation(
    layout: Layout, settings: DataSettings, schema: Schema, spec: InputSpec, split: str | None, is_training_data: bool
) -> Dataset:
    """Open one split, with labels read by a model's schema and images conformed to its input."""
    unusable = _unusable_files(layout, settings)
    unusable.require_split_to_score(split)
    name, pairs, is_part = split_to_score(layout.splits, split, is_training_data, layout.root)
    chosen = {name: list(dict.fromkeys(pairs))}
    census, coding, findings = read_by_schema(_masks(chosen), schema, settings, layout.root, layout.others)
    reader = Reader(coding, settings.exif)
    results, _ = _survey(chosen, census, reader, schema, spec)
    _note_errors(results, layout, unusable)
    skipped = unusable.require_most_of(next(iter(layout.splits)) if is_part else name)
    splits, surveyed = _usable(chosen, results, reader, spec)
    if is_part:
        train, val, notes = held_out(splits[name], reader, settings, {})
        splits, surveyed = {name: val if name == "val" else train}, surveyed + notes
    return replace(_dataset(layout, splits, schema, spec, reader, findings + surveyed), left_out=skipped)


def _unusable_files(layout: Layout, settings: DataSettings) -> UnusableFiles:
    found = {name: [(pair.image.path, pair.mask.path) for pair in pairs] for name, pairs in layout.splits.items()}
    unusable = UnusableFiles(layout.root, settings, found)
    unusable.add_masks_without_image(layout.findings)
    return unusable


def _note_errors(results: _Results, layout: Layout, unusable: UnusableFiles) -> None:
    for split, pairs in layout.splits.items():
        for pair in pairs:
            if isinstance(error := results.get(pair), InputError):
                unusable.add_pair(split, pair.image.path, error)


def _open_record(reader: Reader, spec: InputSpec, record: Record) -> tuple[Raster, Labels]:
    image, indices = reader.open(record, spec)
    return image, Labels(semantic=indices)


def _masks(splits: Mapping[str, Sequence[Pair]]) -> list[File]:
    return list(dict.fromkeys(pair.mask for pairs in splits.values() for pair in pairs))


def _survey(
    splits: Mapping[str, Sequence[Pair]], census: Census, reader: Reader, schema: Schema, wanted: InputSpec | int | None
) -> tuple[_Results, InputSpec]:
    """Each pair's entry, or why it is unusable. `wanted` is a spec, or a band count, or left to the images."""
    pairs = list(dict.fromkeys(pair for chosen in splits.values() for pair in chosen))
    results = survey([pair for pair in pairs if pair.mask in census.held], reader, len(schema.classes), census.foreseen)
    census.foreseen.clear()
    looks = {entry.record.name: entry.look for entry in results.values() if isinstance(entry, Entry)}
    if not looks:
        raise none_readable([error for error in results.values() if isinstance(error, InputError)], "images")
    spec = wanted if isinstance(wanted, InputSpec) else choose_input(looks, wanted)
    mask_errors = {Path(error.path or ""): error for error in census.errors}
    unread: _Results = {
        pair: mask_errors.get(pair.mask.path, census.errors[0]) for pair in pairs if pair.mask not in census.held
    }
    return unread | {pair: conforming(entry, spec) for pair, entry in results.items()}, spec


def _usable(
    splits: Mapping[str, Sequence[Pair]], results: _Results, reader: Reader, spec: InputSpec
) -> tuple[_Splits, list[Finding]]:
    entries = {pair: entry for pair, entry in results.items() if isinstance(entry, Entry)}
    errors = list(dict.fromkeys(error for error in results.values() if isinstance(error, InputError)))
    usable = {name: [entries[pair] for pair in own if pair in entries] for name, own in splits.items()}
    findings = left_out(errors) + conversions({entry.record.name: entry.look for entry in entries.values()}, spec)
    findings += remarks.on_files(list(entries.values()), reader.exif)
    return {name: own for name, own in usable.items() if own}, findings


def _dataset(
    layout: Layout, splits: _Splits, schema: Schema, spec: InputSpec, reader: Reader, findings: list[Finding]
) -> Dataset:
    return Dataset(
        root=layout.root,
        task="semantic",
        layout=layout.describe(),
        found={name: len(pairs) for name, pairs in layout.splits.items()},
        splits={name: name_inside([entry.record for entry in entries]) for name, entries in splits.items()},
        schema=schema,
        survey=Survey(spec, {name: class_pixels(own) for name, own in splits.items()}, class_widths(splits)),
        findings=layout.findings + findings,
        open=partial(_open_record, reader, spec),
        label_digests=partial(_mask_digests, coding=reader.coding),
    )


def _mask_digests(records: Sequence[Record], coding: Coding) -> list[str]:
    def digest(record: Record) -> str:
        return raster_digest(ClassIndices(open_plane(record.labels, coding.by_colour).keys, coding))

    return cached_digests(records, lambda record: [record.labels], digest, coding.meaning, "Identifying labels")
