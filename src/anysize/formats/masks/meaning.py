"""Deciding whether the values of masks are classes or the ids of objects.

A class is the same thing in every mask: it may form several regions, and it has a typical place, size or colour. An id
forms one region, is counted from 1 in each mask or never recurs, and says nothing about what its region looks like.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.masks.class_table import count_declared_classes
from anysize.formats.masks.colouring import are_map_colours
from anysize.formats.masks.conventions import list_object_ids
from anysize.formats.masks.names import Pair, split_words
from anysize.formats.masks.reading import MaskReading
from anysize.formats.masks.region_statistics import MaskRegions, RegionStatistics, measure_regions
from anysize.formats.masks.screening import find_false_rims, have_class_bands, settle_id_bands
from anysize.formats.masks.similar_values import are_numbered_in_one_band
from anysize.formats.masks.values import scan_masks
from anysize.formats.settings import DataSettings
from anysize.io.scan_cache import scan_in_threads

ValueMeaning = Literal["objects", "classes", "coded"]
"""The choices of `data.ids`."""

CLASS_FACTOR = 1000
"""A coded value, as in Cityscapes and KITTI, is the class times this, plus the object's number."""

_SAMPLED_MASKS, _SAMPLED_STACKS, _FIRST_MASKS = 64, 4, 6
_MAX_LIKELY_CLASSES = 32
_MAX_CLASSES_IN_A_MASK = 48
MANY_CLASSES = 24
"""So many unnamed classes in one mask, each of them one region, are never accepted in silence."""
_OBJECT_WORDS = {"instance", "instances", "inst", "instanceids", "segmentationobject"}
_CLASS_WORDS = {"class", "classes", "semantic", "type", "types"}


class Verdict(NamedTuple):
    meaning: ValueMeaning
    reason: str
    is_sure: bool = True


def contain_objects(pairs: Sequence[Pair], settings: DataSettings, root: Path, files: Sequence[Path]) -> bool:
    """Return whether masks hold object ids, if no task is given. Raise an error if they may as well be classes."""
    if settings.ids:
        return True
    if len(settings.classes or ()) > 1 or len(settings.names or ()) > 1:
        return False
    verdict = MaskSample(pairs, settings, files).infer()
    if not verdict.is_sure:
        cause = f"the masks' values may be objects or classes: {verdict.reason}"
        remedy = (
            "If each value is one object, add --task instance --set data.ids=objects. "
            "If each value is a class, add --task semantic --set data.ids=classes."
        )
        raise InputError(cause, remedy, root)
    return verdict.meaning != "classes"


class MaskSample:
    """Some masks of a dataset, read as ids. `files` are the dataset's other files, which may name its classes."""

    def __init__(self, pairs: Sequence[Pair], settings: DataSettings, files: Sequence[Path] = ()) -> None:
        self._settings, self._files = settings, files
        stacks: dict[tuple[Path, int], list[Pair]] = {}
        for pair in pairs:
            stacks.setdefault((pair.mask.path, pair.mask.ref.series), []).append(pair)
        limit = max(_SAMPLED_MASKS * len(stacks) // len(pairs), _SAMPLED_STACKS)
        chosen = list(stacks.values())[:: len(stacks) // limit + 1]
        self._stacks = [planes[:: len(planes) * len(chosen) // (_SAMPLED_MASKS + 1) + 1] for planes in chosen]
        masks = [pair.mask for planes in self._stacks for pair in planes]
        self.scan = settle_id_bands(scan_masks(masks, MaskReading(ids=True)))
        if settings.snap and settings.label_rules > 1 and (radius := find_false_rims(self.scan, are_ids=True)):
            self.scan = scan_masks(masks, MaskReading(ids=True, rim_radius=radius))
        self._ignored = set(self.scan.parse_ignore(settings.ignore))

    @property
    def has_class_band(self) -> bool:
        """Whether the files hold the classes of their objects too."""
        return any(values.bands in ("ids and classes", "id bands") for values in self.scan.masks.values())

    @cached_property
    def _ids(self) -> list[list[int]]:
        """The ascending values of each file that has any. The ids of a stack run through all its planes."""
        files = []
        for planes in self._stacks:
            found = [self.scan.masks[pair.mask].keys.tolist() for pair in planes if pair.mask in self.scan.masks]
            keys = {key for keys in found for key in keys if key > 0} - self._ignored
            if ids := list_object_ids(keys) or sorted(keys):
                files.append(ids)
        return files

    @cached_property
    def values(self) -> list[int]:
        """All values of the sample, without the background and what is ignored."""
        return sorted({value for ids in self._ids for value in ids})

    @cached_property
    def _statistics(self) -> RegionStatistics:
        def measure(pairs: Sequence[Pair]) -> dict[Pair, MaskRegions]:
            results = scan_in_threads(pairs, lambda pair: measure_regions(pair, self.scan.reading), "Looking at masks")
            return {pair: found for pair, found in results if not isinstance(found, InputError)}

        pairs = [pair for planes in self._stacks for pair in planes]
        measured = measure(pairs[:: len(pairs) // _FIRST_MASKS + 1])
        # Most masks of classes show what they are at once.
        first = RegionStatistics([list(measured.values())])
        if first.scattered_share < 0.6 or sum(len(mask.values) for mask in first.masks) < 20:
            measured |= measure([pair for pair in pairs if pair not in measured])
        return RegionStatistics([[measured[pair] for pair in planes if pair in measured] for planes in self._stacks])

    @cached_property
    def _are_consecutive(self) -> bool:
        """Whether nearly every mask uses the first n of all the values that occur, for some n."""
        # Of a mask with hundreds of values, the scan keeps only the commonest.
        skips_none = [ids == self.values[: len(ids)] or len(ids) > 500 for ids in self._ids]
        return bool(skips_none) and bool(np.mean(skips_none) >= 0.9)

    @cached_property
    def _are_coded(self) -> bool:
        present = set(self.values)
        coded = [value for value in present if value >= CLASS_FACTOR]
        are_consecutive = all(value % CLASS_FACTOR <= 1 or value - 1 in present for value in coded)
        # Consecutive plain ids that exceed 1000 include 256 to 999, which coded masks never use.
        has_hundreds = any(256 <= value < CLASS_FACTOR for value in present)
        return bool(coded) and are_consecutive and max(present) < 256 * CLASS_FACTOR and not has_hundreds

    @property
    def are_map_colours(self) -> bool:
        """Whether the values recur only to keep neighbouring objects of one kind apart."""
        if self.scan.lossy or len(self.values) < 3 or self._are_known_classes:
            return False
        statistics = self._statistics
        if not statistics.masks or statistics.scattered_share < 0.5 or statistics.have_typical_colours:
            return False
        pairs = [planes[0] for planes in self._stacks]
        return statistics.stand_out_alike and are_map_colours(pairs, self.values, self.scan.reading)

    def describe_possible_objects(self) -> list[Finding]:
        """For values that are read as classes, say so if they could as well number a few objects of one kind."""
        are_numbered = len(self.values) > 1 and self.values[-1] == len(self.values) and self._are_consecutive
        if not are_numbered or self.scan.lossy or self._are_known_classes:
            return []
        statistics = self._statistics
        if statistics.scattered_share >= 0.25 or statistics.have_typical_colours or statistics.have_typical_sizes:
            return []
        if not statistics.masks or not statistics.stand_out_alike:
            return []
        message = (
            f"The mask values 1 to {len(self.values)} are read as classes, but each forms one region, and they look "
            "alike. If each value is one object, add --task instance --set data.ids=objects. If each is a class, "
            "--task semantic --set data.ids=classes confirms it."
        )
        return [Finding("note" if statistics.have_fixed_places else "warning", message)]

    def infer_for_instances(self) -> Verdict:
        """Return what the values mean if the task is known to be instance segmentation."""
        if self._settings.label_rules > 1:
            verdict = self.infer()
            if verdict.meaning != "classes" or self._are_known_classes:
                return verdict
        distinct = len(self.values)
        if distinct <= 1:
            return Verdict("classes", "they contain one value")
        if self._are_coded:
            return Verdict("coded", f"the values are consecutive from multiples of {CLASS_FACTOR}")
        if (scattered := self._statistics.scattered_share) >= 0.5:
            return Verdict("classes", f"{scattered:.0%} of the values of a mask form several separate regions")
        if self._are_consecutive:
            return Verdict("objects", "the values of each mask are consecutive, and most form one connected region")
        if distinct > min(_MAX_LIKELY_CLASSES, max(sum(map(len, self._ids)) / 2, 3)):
            return Verdict("objects", f"there are {distinct:,} values, and most form one connected region")
        return Verdict("classes", f"the same {distinct} values recur, and a mask may contain any of them")

    @cached_property
    def _are_known_classes(self) -> bool:
        """Whether the files say that the values are classes, by their bands or by naming them."""
        masks = self.scan.masks.values()
        if any(values.has_class_bands for values in masks) or have_class_bands(self.scan):
            return len({values.storage.bands for values in masks}) == 1
        declared = count_declared_classes(self.scan, self._settings, self._files)
        return declared > 1 and 2 * declared >= len(self.values)

    def infer(self) -> Verdict:
        """Return what the values mean if nothing is known about the task."""
        if self.has_class_band:
            return Verdict("objects", "the files hold a map of objects beside one of classes")
        if len(self.values) <= 1:
            return Verdict("classes", "they contain one value")
        if self._are_known_classes:
            return Verdict("classes", "the files declare them as classes")
        if any(values.has_class_bands for values in self.scan.masks.values()):
            return Verdict("objects", "the masks have different numbers of binary bands")
        verdict = None
        if 2 * sum(values.lossy for values in self.scan.masks.values()) < len(self.scan.masks):
            verdict = self._infer_from_numbering()
        return verdict or Verdict("classes", f"the same {len(self.values):,} values recur")

    def _infer_from_numbering(self) -> Verdict | None:
        """Return None if the values are classes."""
        counts, distinct = sorted(map(len, self._ids)), self.values
        words = {word for mask in self.scan.masks for word in split_words(mask.name)}
        is_named_so = bool(words & _OBJECT_WORDS) and not words & _CLASS_WORDS
        if len(distinct) == 2 and not is_named_so and not self._are_coded:
            return None
        statistics = self._statistics
        if statistics.scattered_share >= 0.5 or statistics.are_mostly_specks:
            return None
        if self._are_coded:
            has_numbers = any(value > CLASS_FACTOR and value % CLASS_FACTOR for value in distinct)
            reason = f"the values are consecutive from multiples of {CLASS_FACTOR}"
            return Verdict("coded", reason) if has_numbers and not statistics.have_typical_colours else None
        if are_numbered_in_one_band(distinct):
            reason = "one band of a colour counts up, and most values form one connected region"
            return Verdict("objects", reason, not statistics.have_typical_colours)
        if is_named_so and self._are_consecutive:
            return Verdict("objects", "the masks are named so, and most values form one connected region")
        if self._are_consecutive and len(set(counts)) > 3:
            reason = "the values of each mask are consecutive, and most form one connected region"
            return Verdict(
                "objects",
                reason,
                counts[-1] > _MAX_LIKELY_CLASSES or not statistics.have_typical_colours or self._is_wide,
            )
        never_recur = len(distinct) > _MAX_LIKELY_CLASSES and sum(counts) < 1.1 * len(distinct) and len(counts) > 1
        run_on = all(ids[-1] - ids[0] < len(ids) for ids in self._ids) and counts[-1] > 2
        are_random = distinct[-1] > 255 and (statistics.have_similar_sizes or len(distinct) > 255)
        if never_recur and (run_on or are_random):
            return Verdict("objects", "hardly any value recurs in another mask, and most form one connected region")
        verdict = self._infer_from_regions(counts) if statistics.scattered_share < 0.25 else None
        if verdict is None and self.may_be_many_objects and self._has_background:
            # Objects keep their ids, sizes and places from one section or frame to the next, as classes do.
            return Verdict("objects", f"a mask holds up to {counts[-1]:,} values, and most form one region", False)
        return verdict

    @cached_property
    def may_be_many_objects(self) -> bool:
        """Whether a mask holds dozens of unnamed values, most of which form one region."""
        has_many = max(map(len, self._ids), default=0) >= MANY_CLASSES
        return has_many and not self._are_known_classes and self._statistics.scattered_share < 0.5

    @cached_property
    def _has_background(self) -> bool:
        histogram = self.scan.histogram
        return bool(histogram.pixels[histogram.keys == 0].sum() >= 0.1 * histogram.pixels.sum())

    @cached_property
    def _is_wide(self) -> bool:
        """Whether the masks have the types in which programs save ids. Classes nearly always fit in 8 bits."""
        return 2 * sum(values.storage.dtype in ("uint16", "uint32") for values in self.scan.masks.values()) > len(
            self.scan.masks
        )

    def _infer_from_regions(self, counts: list[int]) -> Verdict | None:
        """Judge values that each form one region. `counts` are the ascending numbers of values in the masks."""
        statistics, most, is_wide = self._statistics, counts[-1], self._is_wide
        has_background = self._has_background
        is_fixed, has_colours = statistics.have_fixed_places, statistics.have_typical_colours
        reason = f"a mask holds up to {most:,} values, and nearly each forms one connected region"
        may_be_layers = (is_fixed or has_colours) and (most <= _MAX_CLASSES_IN_A_MASK or not has_background)
        if statistics.are_in_scan_order and not may_be_layers:
            return Verdict("objects", "each value forms one region, and they are numbered in the order of the rows")
        if most > _MAX_CLASSES_IN_A_MASK and (self.values[-1] > 255 or is_wide):
            recurs = sum(counts) > 1.5 * len(self.values)
            return (
                None if has_colours and recurs and not is_fixed and not has_background else Verdict("objects", reason)
            )
        if has_colours or statistics.have_typical_sizes:
            # Objects that are tracked through a film keep their ids too.
            may_be_tracked = is_wide and most > 5 and not statistics.have_typical_sizes and is_fixed
            are_many = self._are_consecutive and most > _MAX_LIKELY_CLASSES and is_fixed
            return Verdict("objects", reason, False) if has_background and (may_be_tracked or are_many) else None
        reason = f"{reason} that looks like the others"
        if is_wide and most >= 5 and has_background and statistics.have_similar_sizes:
            return Verdict("objects", reason)
        ranks = {value: rank for rank, value in enumerate(self.values, 1)}
        are_dense = most >= 12 and np.median([len(ids) / ranks[ids[-1]] for ids in self._ids]) >= 0.75
        if not self._are_consecutive:
            is_likely = are_dense or (most > _MAX_CLASSES_IN_A_MASK and statistics.stand_out_alike)
            return (
                Verdict("objects", reason, most > _MAX_LIKELY_CLASSES and are_dense)
                if is_likely and has_background
                else None
            )
        if is_fixed:
            is_likely = most > _MAX_LIKELY_CLASSES or (most >= 8 and statistics.stand_out_alike)
            return Verdict("objects", reason, most > _MAX_LIKELY_CLASSES) if is_likely and has_background else None
        if most >= 8 or (most >= 5 and statistics.stand_out_alike):
            return Verdict("objects", reason, has_background or most > _MAX_LIKELY_CLASSES)
        return Verdict("objects", reason, False) if counts[0] < most and statistics.stand_out_alike else None
