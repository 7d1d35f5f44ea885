"""Labelled images as the entries that splits are made of, and the reader that serves them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anysize.data.annotated.images import Seen
from anysize.data.annotated.readings import MaskReading, Reading
from anysize.data.dataset import Record
from anysize.data.masks.coding import Coding
from anysize.data.masks.measure import Measure, measure
from anysize.data.masks.reader import Opened, Reader
from anysize.data.masks.survey import Entry, class_widths, held_out
from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.settings import DataSettings
from anysize.io.cache import ByteCache
from anysize.io.open import open_raster
from anysize.io.scan_cache import Facts, content_of, visit_once
from anysize.io.views import held
from anysize.structures import InputSpec, Labels
from anysize.structures.keypoints import Keypoints
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster

_KEPT_ANNOTATIONS = 4096


class LabelReader(Reader):
    """A reader of masks whose masks are painted from annotations."""

    def __init__(self, images: Sequence[Seen], reading: Reading) -> None:
        # What is painted is already class indices, and upright.
        super().__init__(Coding({0: 0}, False, False), "upright")
        self.reading = reading
        self._by_pixel = isinstance(reading, MaskReading)
        self._seen = {(seen.record.image, seen.record.labels): seen for seen in images}
        self._annotations = ByteCache[Any](_KEPT_ANNOTATIONS, lambda _: 1)

    def _open(self, image_path: Path, mask_path: Path) -> Opened:
        painted = self.reading.painted(self._seen[image_path, mask_path])
        return Opened(open_raster(image_path), held(painted) if self._by_pixel else painted, False, None)

    def annotations(self, record: Record) -> Any:
        seen = self._seen[record.image, record.labels]
        return self._annotations.get(seen, lambda: self.reading.annotations(seen))

    def open_labelled(self, record: Record, spec: InputSpec) -> tuple[Raster, Labels]:
        image, painted = self.open(record, spec)
        if self._by_pixel:
            return image, Labels(semantic=painted)
        found = self.annotations(record)
        return image, Labels(objects=Objects.of_keypoints(found) if isinstance(found, Keypoints) else found)

    def entries(self, records: Sequence[Record]) -> list[Entry]:
        """The records with what their regions hold. For objects and points, a measure's pixels are their counts."""
        found = self._painted_measures(records) if self._by_pixel else map(self._counts, records)
        return [
            Entry(
                replace(record, class_locations=own.class_locations),
                self._seen[record.image, record.labels].look,
                own,
                False,
                None,
            )
            for record, own in zip(records, found, strict=True)
        ]

    def _counts(self, record: Record) -> Measure:
        classes, places = len(self.reading.schema.classes), self._places(record)[:, :3].astype(np.int64)
        class_locations = {label: places[places[:, 0] == label, 1:] for label in np.unique(places[:, 0]).tolist()}
        return Measure(np.bincount(places[:, 0], minlength=classes), np.zeros(classes), class_locations, 0)

    def _painted_measures(self, records: Sequence[Record]) -> Iterator[Measure]:
        reading, classes = self.reading, len(self.reading.schema.classes)
        assert isinstance(reading, MaskReading)

        def sources(record: Record) -> list[Path | bytes]:
            return [record.image, content_of((record.name, reading.painting(self._seen[record.image, record.labels])))]

        def work(record: Record) -> Facts:
            seen = self._seen[record.image, record.labels]
            image = open_raster(record.image) if seen.look.sample.may_have_gaps else None
            return measure(image, reading.painted(seen), record.region, classes, record.name).facts()

        for _, facts in visit_once(records, sources, work, str(classes), "Painting labels"):
            if isinstance(facts, InputError):
                raise facts
            yield Measure.of(facts)

    def held_out(
        self, entries: Sequence[Entry], settings: DataSettings, known: Mapping[str, str]
    ) -> tuple[list[Entry], list[Entry], list[Finding]]:
        train, val, findings = held_out(entries, self, settings, known, self._by_pixel)
        if len(train) == len(val) == len(entries) and not self._by_pixel:
            # Regions come back measured in pixels.
            train, val = (self.entries([entry.record for entry in side]) for side in (train, val))
        return train, val, findings

    def widths(self, splits: Mapping[str, Sequence[Entry]]) -> np.ndarray:
        if self._by_pixel:
            return class_widths(splits)
        places = np.concatenate([self._places(entry.record) for own in splits.values() for entry in own])
        widths = (places[places[:, 0] == label, 3] for label in range(len(self.reading.schema.classes)))
        return np.array([np.median(own) if len(own) else np.inf for own in widths])

    def _places(self, record: Record) -> np.ndarray:
        places, region = self.reading.places(self._seen[record.image, record.labels]), record.region
        return places[((places[:, 1:3] >= region[:2]) & (places[:, 1:3] < (region.bottom, region.right))).all(axis=1)]
