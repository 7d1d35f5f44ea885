"""How the masks of one dataset are opened, with the corrections that all of them or single ones need."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from anysize.formats.masks.planes import COLOUR, NAN_KEY, ClassIndices, LookupTable, MaskPlane, open_plane
from anysize.formats.masks.rims import WithoutRims
from anysize.io.source import ImageRef
from anysize.io.views import MappedRaster, load_if_small


class ValueCorrection(NamedTuple):
    """Turns the keys of one mask into those that the other masks use. A key that it does not list is noise."""

    keys: dict[int, int]
    antialiased: bool = False


@dataclass(frozen=True)
class MaskReading:
    """`by_colour`, `ids`, `class_bands`, `first_band` and `id_bands` are the arguments of `open_plane`."""

    by_colour: bool = False
    ids: bool = False
    class_bands: bool = False
    first_band: int = 1
    id_bands: bool = False
    over_picture: bool = False
    """The classes are painted in colour over a grey picture, so every grey is read as 0."""
    rim_radius: int = 0
    """The radius for `remove_rims`, or 0 if the masks have no false rims."""
    corrections: Mapping[ImageRef, ValueCorrection] = field(default_factory=dict, repr=False)

    def open(self, mask: ImageRef) -> MaskPlane:
        plane = open_plane(
            mask,
            self.by_colour,
            ids=self.ids,
            class_bands=self.class_bands,
            first_band=self.first_band,
            id_bands=self.id_bands,
        )
        if self.over_picture:
            plane = replace(
                plane, keys=MappedRaster(plane.keys, lambda keys: np.where(keys.astype(np.int64) < COLOUR, 0, keys))
            )
        if correction := self.corrections.get(mask):
            table = LookupTable({key: slot for slot, key in enumerate(correction.keys)}, correction.antialiased)
            # IGNORE is -1, so it picks the last of these.
            targets = np.array([*correction.keys.values(), NAN_KEY], np.int64)
            keys = load_if_small(MappedRaster(ClassIndices(plane.keys, table), targets.take))
            plane = replace(plane, keys=keys, palette=None, lossy=False)
        if self.rim_radius:
            plane = replace(plane, keys=load_if_small(WithoutRims(plane.keys, self.rim_radius, self.ids)))
        return plane


class MaskTable(LookupTable):
    """A lookup table, with the way of opening masks that gives its keys."""

    def __init__(self, indices: Mapping[int, int], antialiased: bool, reading: MaskReading) -> None:
        super().__init__(indices, antialiased)
        self.reading = reading

    @property
    def cache_key(self) -> str:
        """A cache key that is equal for tables that decode masks in the same way."""
        corrections = dict(self.reading.corrections)
        return repr((self.keys.tolist(), self.indices.tolist(), self.antialiased, self.reading, corrections))

    def open_plane(self, mask: ImageRef) -> MaskPlane:
        return self.reading.open(mask)
