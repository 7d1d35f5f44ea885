"""What each task makes of the labelled images: a schema, annotations, and what the survey counts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anysize.data.annotated.classes import matched, numbered, object_schema, with_background, without_background
from anysize.data.annotated.documents import Category, Mark, Tally
from anysize.data.annotated.images import Seen
from anysize.data.annotated.objects import Painted, instances_of, solids_of
from anysize.data.annotated.points import PointReader, joined, matched_names, point_categories, point_schema
from anysize.data.annotated.shapes import Pixels
from anysize.data.annotated.spans import Spans
from anysize.formats.settings import DataSettings
from anysize.structures import IGNORE, Schema
from anysize.structures.keypoints import Keypoints
from anysize.structures.objects import Objects
from anysize.structures.point_names import names_of
from anysize.structures.raster import Raster

_DOTS_A_SIDE = 200


class Reading(ABC):
    schema: Schema

    @abstractmethod
    def annotations(self, seen: Seen) -> Any:
        """The labels of the whole image, as `Dataset.open` gives them."""

    @abstractmethod
    def painted(self, seen: Seen) -> Raster:
        """Class indices, from which the regions of an image are chosen when it is split."""

    @abstractmethod
    def places(self, seen: Seen) -> np.ndarray:
        """(N, 4) float: the class, row, column and width of each object or point that counts."""

    @abstractmethod
    def objects(self, seen: Seen) -> int: ...


class ObjectReading(Reading):
    def __init__(
        self, images: Sequence[Seen], model: Schema | None, settings: DataSettings, root: Path, tally: Tally
    ) -> None:
        ids = numbered((solid.mark.category for seen in images for solid in seen.solids if solid.mark.shape), tally)
        if model is None:
            self.schema, self._index = object_schema(ids, settings, root)
        else:
            self.schema, self._index = model, matched(ids, model, settings, root, tally)

    def annotations(self, seen: Seen) -> Objects | Raster:
        return instances_of(seen.solids, seen.record.size, self._index, len(self.schema.classes))

    def painted(self, seen: Seen) -> Raster:
        background = IGNORE if self.schema.background is None else self.schema.background
        return Painted(seen.solids, seen.record.size, self._index, background)

    def painting(self, seen: Seen) -> object:
        """All that `painted` depends on."""
        solids = [(own.shape, own.mark.crowd, self._index.get(own.mark.category.name)) for own in seen.solids]
        return solids, self.schema.background

    def places(self, seen: Seen) -> np.ndarray:
        rows = [
            (label, *solid.inner, solid.pixels**0.5)
            for solid in seen.solids
            if (label := self._index.get(solid.mark.category.name, IGNORE)) != IGNORE and not solid.mark.crowd
        ]
        return np.array(rows, np.float64).reshape(-1, 4)

    def objects(self, seen: Seen) -> int:
        return len(self.places(seen))


class MaskReading(ObjectReading):
    """Objects as class masks."""

    def __init__(
        self, images: Sequence[Seen], model: Schema | None, settings: DataSettings, root: Path, tally: Tally
    ) -> None:
        has_stuff = any(solid.mark.is_stuff for seen in images for solid in seen.solids)
        if model is None and not has_stuff:
            settings = without_background(settings, {solid.mark.category for own in images for solid in own.solids})
        super().__init__(images, model, settings, root, tally)
        if has_stuff:
            tally.add("note", "Pixels of no segment are unlabelled, and ignored in loss and scores.")
        elif model is None:
            self.schema, self._index = with_background(self.schema, self._index, tally)

    def annotations(self, seen: Seen) -> Raster:
        return self.painted(seen)


class PointReading(Reading):
    def __init__(
        self, images: Sequence[Seen], model: Schema | None, settings: DataSettings, root: Path, tally: Tally
    ) -> None:
        marks = joined([seen.marks for seen in images], tally)
        categories, pairs = point_categories((mark for own in marks for mark in own), root, tally)
        self.schema = model or point_schema(marks, categories, pairs, settings, tally)
        names = self.schema.keypoints
        assert names is not None
        index = matched_names(names_of(categories), names, root, tally)
        self._read = PointReader(categories, names, index, visible_only=settings.visible_only)
        self._channels = names.channel_of()

    def annotations(self, seen: Seen) -> Keypoints:
        return self._read(seen.marks, seen.record.size)

    def painted(self, seen: Seen) -> Raster:
        size, index = seen.record.size, {str(label): label for label in range(len(self.schema.classes))}
        reach = max(size) // _DOTS_A_SIDE
        steps = np.arange(-reach, reach + 1)
        dots = [
            Mark(
                Category(str(label)),
                Pixels(Spans(x + steps, np.full_like(steps, y - reach), np.full_like(steps, y + reach + 1))),
            )
            for label, y, x in self.places(seen)[:, :3].astype(np.int64)
        ]
        return Painted(solids_of(dots, size, "", Tally()), size, index, IGNORE)

    def places(self, seen: Seen) -> np.ndarray:
        points = self._counted(seen)
        pixels = np.minimum(np.floor(points.positions[:, ::-1]), np.subtract(seen.record.size, 1))
        return np.column_stack(
            [self._channels[points.names], pixels, np.where(points.areas > 0, points.areas**0.5, np.inf)]
        )

    def objects(self, seen: Seen) -> int:
        return len(np.unique(self._counted(seen).objects))

    def _counted(self, seen: Seen) -> Keypoints:
        points = self.annotations(seen)
        return points[points.present & (self._channels[points.names] >= 0)]


READINGS: dict[str, Callable[..., Reading]] = {
    "instance": ObjectReading,
    "semantic": MaskReading,
    "keypoints": PointReading,
}
