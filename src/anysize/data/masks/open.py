"""A folder of images and masks as a Dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from anysize.data.dataset import Dataset, Finding, Record, Survey, name_inside
from anysize.data.digests import cached_digests, raster_digest
from anysize.data.findings import left_out
from anysize.data.masks import remarks
from anysize.data.masks.census import Census, take_census
from anysize.data.masks.classes import decide_classes
from anysize.data.masks.coding import Coding, Labels
from anysize.data.masks.known import read_by_schema
from anysize.data.masks.layout import Layout
from anysize.data.masks.pairing import File, Pair
from anysize.data.masks.planes import open_plane
from anysize.data.masks.reader import Reader
from anysize.data.masks.survey import Entry, class_pixels, class_widths, held_out, survey
from anysize.data.settings import DataSettings
from anysize.data.splits import split_to_score, with_training_split
from anysize.data.statistics import choose_input, conforming, conversions, normalised_on
from anysize.data.validation_split import buffer_records, choose_validation, measure_region
from anysize.errors import InputError
from anysize.structures import InputSpec, Schema

_Splits = dict[str, list[Entry]]


def open_masks(layout: Layout, settings: DataSettings) -> Dataset:
    """Open data for training: classes and normalisation come from it, and `val` is held out if need be."""
    pairs, findings = with_training_split(layout.splits)
    census = take_census(_masks(pairs))
    schema, coding, decided = decide_classes(census, settings, layout.root, layout.others)
    reader = Reader(coding, settings.exif)
    splits, spec, surveyed = _usable(pairs, census, reader, schema, settings.channels)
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
    dataset = _dataset(layout, {name: splits[name] for name in ("train", "val")}, schema, spec, reader, findings)
    return replace(dataset, buffer=buffer_records(pool, splits))


def open_masks_for_evaluation(
    layout: Layout, settings: DataSettings, schema: Schema, spec: InputSpec, split: str | None, is_training_data: bool
) -> Dataset:
    """Open one split, with labels read by a model's schema and images conformed to its input."""
    name, pairs, is_part = split_to_score(layout.splits, split, is_training_data, layout.root)
    chosen = {name: list(dict.fromkeys(pairs))}
    census, coding, findings = read_by_schema(_masks(chosen), schema, settings, layout)
    reader = Reader(coding, settings.exif)
    splits, _, surveyed = _usable(chosen, census, reader, schema, spec)
    if is_part:
        train, val, notes = held_out(splits[name], reader, settings, {})
        splits, surveyed = {name: val if name == "val" else train}, surveyed + notes
    return _dataset(layout, splits, schema, spec, reader, findings + surveyed)


def _masks(splits: Mapping[str, Sequence[Pair]]) -> list[File]:
    return list(dict.fromkeys(pair.mask for pairs in splits.values() for pair in pairs))


def _usable(
    splits: Mapping[str, Sequence[Pair]], census: Census, reader: Reader, schema: Schema, wanted: InputSpec | int | None
) -> tuple[_Splits, InputSpec, list[Finding]]:
    """Survey the pairs, and leave out the unusable. `wanted` is a spec, or a band count, or left to the images."""
    pairs = list(dict.fromkeys(pair for own in splits.values() for pair in own if pair.mask in census.held))
    results = survey(pairs, reader, len(schema.classes), census.foreseen)
    census.foreseen.clear()
    looks = {entry.record.name: entry.look for entry in results.values() if isinstance(entry, Entry)}
    if not looks:
        raise next(error for error in results.values() if isinstance(error, InputError))
    spec = wanted if isinstance(wanted, InputSpec) else choose_input(looks, wanted)
    results = {pair: conforming(entry, spec) for pair, entry in results.items()}
    entries = {pair: entry for pair, entry in results.items() if isinstance(entry, Entry)}
    errors = [*census.errors, *(error for error in results.values() if isinstance(error, InputError))]
    usable = {name: [entries[pair] for pair in own if pair in entries] for name, own in splits.items()}
    if not next(iter(usable.values())):
        raise errors[0]
    findings = left_out(errors) + conversions({entry.record.name: entry.look for entry in entries.values()}, spec)
    findings += remarks.on_files(list(entries.values()), reader.exif)
    return {name: own for name, own in usable.items() if own}, spec, findings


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
        open=partial(reader.open, spec=spec),
        label_digests=partial(_mask_digests, coding=reader.coding),
    )


def _mask_digests(records: Sequence[Record], coding: Coding) -> list[str]:
    def digest(record: Record) -> str:
        return raster_digest(Labels(open_plane(record.labels, coding.by_colour).keys, coding))

    return cached_digests(records, lambda record: [record.labels], digest, coding.meaning, "Identifying labels")
