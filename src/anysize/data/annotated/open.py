"""Annotation files and their images as a Dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from anysize.data.annotated.digests import annotation_digests
from anysize.data.annotated.documents import Document, Tally
from anysize.data.annotated.gather import Item, choose_task, gather, serves
from anysize.data.annotated.images import Seen, see
from anysize.data.annotated.readings import READINGS
from anysize.data.annotated.survey import LabelReader
from anysize.data.dataset import Dataset, Record, Survey, name_inside
from anysize.data.masks import remarks
from anysize.data.masks.survey import Entry, class_pixels
from anysize.data.splits import in_order, split_to_score, with_training_split
from anysize.data.statistics import choose_input, conforming, conversions, normalised_on
from anysize.data.unusable import UnusableFiles
from anysize.data.validation_split import buffer_records, choose_validation, measure_region
from anysize.errors import InputError
from anysize.findings import Finding, left_out, some
from anysize.formats.settings import DataSettings
from anysize.geometry import Window
from anysize.structures import InputSpec, Schema

_Splits = dict[str, list[Entry]]


class Annotated:
    """The labels of `given`, a folder or a file, read for one task. It opens them once."""

    def __init__(
        self, given: Path, documents: Sequence[Document], task: str | None, settings: DataSettings, tally: Tally
    ) -> None:
        self._given, self._settings, self._tally = given, settings, tally
        self._root = given if given.is_dir() else given.parent
        self._task = choose_task(documents, task, tally)
        self._items = gather(documents, self._task, tally)
        names = dict.fromkeys(item.split for item in self._items)
        self._on_disk = in_order({name: [item for item in self._items if item.split == name] for name in names})
        for item in self._items:
            if not (settings.images or settings.splits or item.sheet.embedded or item.image.is_relative_to(self._root)):
                tally.add("note", "Images that are taken from outside the folder: <n>.", item.image)
            if not item.sheet.marks and not item.sheet.pending and item.document.path != item.image:
                tally.add("note", "Images without any object are taught as background: <n>.", item.image)
        self._findings: list[Finding] = []
        self._seen: list[Seen] = []
        self._unusable = self._find_unusable(documents)

    def _find_unusable(self, documents: Sequence[Document]) -> UnusableFiles:
        found = {name: [(item.image, item.document.path) for item in items] for name, items in self._on_disk.items()}
        unusable = UnusableFiles(self._given, self._settings, found)
        unusable.add_label_files(self._tally.failures)
        unusable.add_masks_without_image(self._tally.others)
        used = {item.document for item in self._items}
        for document in documents:
            has_labels = any(serves(mark, self._task) for sheet in document.sheets for mark in sheet.marks)
            is_alike = document.format == self._items[0].document.format and not document.predicted
            if document in used or (has_labels and is_alike):
                for sheet in document.sheets:
                    if sheet.image is None and not sheet.pending:
                        unusable.add_missing_image(sheet.split, sheet.name, document.path)
        return unusable

    def for_training(self) -> Dataset:
        self._unusable.require_training_splits()
        items, self._findings = with_training_split(self._on_disk)
        splits, reader, spec = self._survey(items, None, None, self._unusable.require_training_splits)
        self._findings += remarks.on_repeats(splits, self._settings)
        pool = splits["train"]
        splits["train"], splits["val"], notes = choose_validation(
            splits, lambda entries, known: reader.held_out(entries, self._settings, known), partial(self._limit, reader)
        )
        self._findings += notes
        trained, scored = (class_pixels(splits[name]) > 0 for name in ("train", "val"))
        if not trained.any():
            raise InputError("no label of the train split lies on its image", "Check the coordinates.", self._given)
        schema = reader.reading.schema
        for absent, cause in (
            (~trained, "train, so it cannot be learned"),
            (trained & ~scored, "val, so it is not scored"),
        ):
            names = some((schema.names[index] for index in np.flatnonzero(absent)), 20)
            self._tally.add("warning", f"Not in {cause}: {names}.", count=bool(names))
        if self._task != "keypoints":
            used = {solid.mark.category.name for seen in self._seen for solid in seen.solids if solid.mark.shape}
            lists = {id(item.document.categories): item.document.categories for item in self._items}
            unused = some(
                dict.fromkeys(own.name for listed in lists.values() for own in listed if own.name not in used)
            )
            self._tally.add("note", f"Categories without any object are not classes: {unused}.", count=bool(unused))
        spec = normalised_on([entry.look for entry in splits["train"]], spec)
        test, notes = self._unusable.choose_test_records([entry.record for entry in splits.get("test", ())])
        self._findings += notes
        dataset = self._dataset({name: splits[name] for name in ("train", "val")}, reader, spec)
        return replace(dataset, buffer=buffer_records(pool, splits), test=test)

    def for_evaluation(self, schema: Schema, spec: InputSpec, split: str | None, is_training_data: bool) -> Dataset:
        self._unusable.require_split_to_score(split)
        name, items, is_part = split_to_score(self._on_disk, split, is_training_data, self._given)
        on_disk = next(iter(self._on_disk)) if is_part else name
        splits, reader, _ = self._survey({name: items}, schema, spec, partial(self._unusable.require_most_of, on_disk))
        if is_part:
            train, val, notes = reader.held_out(splits[name], self._settings, {})
            splits = {name: val if name == "val" else train}
            self._findings += notes
        return replace(self._dataset(splits, reader, spec), left_out=self._unusable.left_out(on_disk))

    def _limit(self, reader: LabelReader, entry: Entry, region: Window) -> Entry:
        if self._task == "semantic":
            return measure_region(entry, region, reader)
        return reader.entries([replace(entry.record, region=region)])[0]

    def _survey(
        self,
        splits: Mapping[str, list[Item]],
        schema: Schema | None,
        spec: InputSpec | None,
        require_enough: Callable[[], object],
    ) -> tuple[_Splits, LabelReader, InputSpec]:
        """Open the images, leave out the unusable, and settle the classes on the rest."""
        items = [item for own in splits.values() for item in own if not item.sheet.pending]
        results = see(items, self._root, self._task, self._settings.exif, self._tally)
        if looks := {own.record.name: own.look for own in results.values() if isinstance(own, Seen)}:
            spec = spec or choose_input(looks, self._settings.channels)
            results = {item: conforming(own, spec) for item, own in results.items()}
        usable = {item: own for item, own in results.items() if isinstance(own, Seen)}
        errors = [own for own in results.values() if isinstance(own, InputError)]
        for item, error in results.items():
            if isinstance(error, InputError):
                self._unusable.add_pair(item.split, item.image, error)
        require_enough()
        if spec is None or usable.keys().isdisjoint(next(iter(splits.values()))):
            raise errors[0] if errors else InputError("no image of the split is labelled", "Label some.", self._given)
        self._seen = list(usable.values())
        self._findings += left_out(errors) + conversions({own.record.name: own.look for own in self._seen}, spec)
        reader = LabelReader(
            self._seen, READINGS[self._task](self._seen, schema, self._settings, self._given, self._tally)
        )
        entries = dict(zip(usable, reader.entries([own.record for own in self._seen]), strict=True))
        kept = {name: [entries[item] for item in own if item in entries] for name, own in splits.items()}
        return {name: own for name, own in kept.items() if own}, reader, spec

    def _dataset(self, splits: _Splits, reader: LabelReader, spec: InputSpec) -> Dataset:
        files = list(dict.fromkeys(item.document.path for item in self._items))
        example = files[0].relative_to(self._root) if files[0].is_relative_to(self._root) else Path(files[0].name)
        return Dataset(
            root=self._given,
            task=self._task,
            layout=f"{self._items[0].document.format}, {'such as ' * (len(files) > 1)}{example.as_posix()}",
            found={name: len(items) for name, items in self._on_disk.items()},
            splits={name: name_inside([entry.record for entry in entries]) for name, entries in splits.items()},
            schema=reader.reading.schema,
            survey=Survey(spec, {name: class_pixels(own) for name, own in splits.items()}, reader.widths(splits)),
            findings=self._tally.findings(self._root) + self._findings,
            open=partial(reader.open_labelled, spec=spec),
            label_digests=partial(_label_digests, self._seen, reader),
            annotations=reader.annotations,
            objects=sum(map(reader.reading.objects, self._seen)),
        )


def _label_digests(images: Sequence[Seen], reader: LabelReader, records: Sequence[Record]) -> list[str]:
    by_files = {(image.record.image, image.record.labels): image for image in images}
    return annotation_digests([by_files[record.image, record.labels] for record in records], reader.reading)
