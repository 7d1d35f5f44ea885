"""Decoding every pair once, to name what is unusable and to measure the rest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anysize.data.dataset import Record
from anysize.data.groups.find import group_images
from anysize.data.groups.findings import describe_holdout
from anysize.data.holdout import FEWEST_TO_HOLD_OUT, hold_out, hold_out_images, split_by_region
from anysize.data.masks.foreseen import Foreseen
from anysize.data.masks.measure import Measure, measure, overview
from anysize.data.masks.pairing import File, Pair
from anysize.data.masks.reader import Reader
from anysize.data.statistics import Look, read_through, sample_size
from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.formats.settings import DataSettings
from anysize.geometry import Window
from anysize.io.open import open_stored
from anysize.io.scan_cache import Facts, visit_once
from anysize.io.views import held


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    record: Record
    look: Look
    measure: Measure
    stretched: bool
    view: str | None


def survey(
    pairs: Sequence[Pair], reader: Reader, classes: int, foreseen: Mapping[File, Foreseen] | None = None
) -> dict[Pair, Entry | InputError]:
    def work(pair: Pair) -> Facts:
        stored, known = open_stored(pair.image.path), foreseen and foreseen.get(pair.mask)
        image, found, stretched, view = held(stored.shown()), None, False, None
        if known and known.size == image.size and stored.orientation <= 1 and not image.may_have_gaps:
            found = known.by_class(reader.coding, classes)
        if found is None:
            opened = reader.laid_over(image, stored, pair.image.path, pair.mask.path)
            found = measure(image, opened.labels, Window.of(image.size), classes, pair.image.name)
            stretched, view = opened.stretched, opened.view
        else:
            read_through(image)
        return {"file": (image.size, stretched, view)} | found.facts() | Look.at(image, len(pairs)).facts()

    def surveyed(chosen: Sequence[Pair]) -> dict[Pair, Entry | InputError]:
        # The first name tells from which folder the names, and so the class_locations' seeds, are counted.
        depth = len(pairs[0].image.path.absolute().parts) - pairs[0].image.name.count("/")
        context = repr((reader.coding.meaning, classes, reader.exif == "stored", sample_size(len(pairs)), depth))
        results = visit_once(chosen, lambda pair: [pair.image.path, pair.mask.path], work, context, "Reading images")
        return {pair: own if isinstance(own, InputError) else _entry(pair, own) for pair, own in results}

    entries = surveyed(pairs)
    views = {pair: entry.view for pair, entry in entries.items() if isinstance(entry, Entry)}
    votes = Counter(views.values())
    # Where a mask's size does not tell, it was drawn as the others were.
    if reader.exif == "auto" and votes["either"] and votes["stored"] > votes["upright"]:
        reader.exif = "stored"
        entries |= surveyed([pair for pair, view in views.items() if view == "either"])
    return entries


def _entry(pair: Pair, facts: Facts) -> Entry:
    (height, width), stretched, view = facts["file"]
    found, size = Measure.of(facts), (height, width)
    record = Record(pair.image.name, pair.image.path, pair.mask.path, size, Window.of(size), found.class_locations)
    return Entry(record, Look.of(facts), found, stretched, view)


def held_out(
    entries: Sequence[Entry], reader: Reader, settings: DataSettings, known: Mapping[str, str], by_pixel: bool = True
) -> tuple[list[Entry], list[Entry], list[Finding]]:
    """Split training data into (train, val): by group, or by region where there are very few images.

    `known` maps the names of images that a run has used already to their split, `train` or `val`; they keep it.
    `by_pixel` says that the classes are of pixels, so that the first is the background.
    """
    images = sorted(entries, key=lambda entry: entry.record.name)
    names, classes = [entry.record.name for entry in images], [entry.record.class_locations.keys() for entry in images]
    sides = {index: known[name] for index, name in enumerate(names) if name in known}
    background = {0} if by_pixel else set()
    grouping = group_images(images, settings.group, background)
    has_given_groups = settings.group not in ("auto", "image", "none") and len(grouping.groups) > 1
    if len({entry.look.fingerprint for entry in images}) < FEWEST_TO_HOLD_OUT and not sides and not has_given_groups:
        return _split_by_region(entries, reader, settings.val_share)
    if settings.group == "image":
        holdout = hold_out_images(grouping, classes, settings.val_share, sides)
    else:
        holdout = hold_out(grouping, classes, background, settings.val_share, sides)
    chosen, unused = ({images[index] for index in side} for side in (holdout.val, holdout.left_out))
    train = [entry for entry in entries if entry not in chosen and entry not in unused]
    val = [entry for entry in entries if entry in chosen]
    return train, val, describe_holdout(names, grouping, holdout, settings.group)


def _split_by_region(
    entries: Sequence[Entry], reader: Reader, share: float
) -> tuple[list[Entry], list[Entry], list[Finding]]:
    train: list[Entry] = []
    val: list[Entry] = []
    for entry in entries:
        record = entry.record
        opened = reader.opened(record.image, record.labels)
        regions = split_by_region(overview(opened.image, opened.labels), record.size, share)
        for side, region in zip((train, val), regions, strict=True):
            found = measure(opened.image, opened.labels, region, len(entry.measure.pixels), record.name)
            side.append(
                replace(
                    entry, record=replace(record, region=region, class_locations=found.class_locations), measure=found
                )
            )
    part = sum(entry.record.region.area for entry in val) / sum(entry.record.region.area for entry in entries)
    message = f"There is no validation split, and only {count(len(entries), 'image')}: a band of each, {part:.0%}"
    return train, val, [Finding("note", f"{message} of the area, is held out (data.val_share).")]


def class_pixels(entries: Sequence[Entry]) -> np.ndarray:
    return np.array([entry.measure.pixels for entry in entries], np.int64).sum(axis=0)


def class_widths(splits: Mapping[str, Sequence[Entry]]) -> np.ndarray:
    entries = [entry for own in splits.values() for entry in own]
    # Counted along rows and columns, an outline of any direction comes out 4 / pi too long on average.
    outline = np.sum([entry.measure.outline for entry in entries], axis=0) * np.pi / 4
    return np.divide(2 * class_pixels(entries), outline, out=np.full(len(outline), np.inf), where=outline > 0)
