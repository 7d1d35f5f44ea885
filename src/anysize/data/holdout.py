"""Making a validation split where the data has none."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from pathlib import PurePosixPath

import numpy as np

from anysize.geometry import Size, Window

FEWEST_TO_HOLD_OUT = 4
"""With fewer different images than this, each is split by region."""

# What exporters, augmenters and tilers add to a source's name.
_COPY_MARKS = re.compile(
    r"(_(jpe?g|png|bmp|tiff?))?\.rf\.\w+$"
    r"|^(copy of |aug(mented)?[-_ ]?\d*[-_ ](?=.*\d))"
    r"|([-_ .]+(copy( ?\(?\d+\)?)?|(aug(mented)?|[hv]?flip(ped)?(_?(h|v|lr|ud))?|mirror(ed)?|rot(ated?)?|tile|patch"
    r"|crop|orig(inal)?)([-_ ]?-?\d+)*|[xy]\d+[-_][xy]\d+))+$"
)


def hold_out(
    fingerprints: Mapping[str, Hashable], classes: Mapping[str, Collection[int]], share: float, known: Mapping[str, str]
) -> set[str]:
    """The names to validate on. The choice follows from names and contents alone, so it is the same everywhere.

    Copies of one source stay together, and no class is left without a training image.
    """
    groups = _groups(fingerprints, by_name=True)
    if len(groups) < 3:
        groups = _groups(fingerprints, by_name=False)
    holds = [{index for name in group for index in classes[name]} for group in groups]
    in_train = Counter(index for indices in holds for index in indices)
    wanted = max(round(share * len(fingerprints)), 1)
    chosen: set[str] = set()
    seen: set[int] = set()
    for group, indices in zip(groups, holds, strict=True):
        if any(known.get(name) == "val" for name in group):
            chosen.update(name for name in group if known.get(name) != "train")
            seen |= indices
            in_train.subtract(indices)
    for group, indices in zip(groups, holds, strict=True):
        if any(name in known for name in group):
            continue
        size = len(chosen) + len(group)
        # Beyond the share, an image is taken only for a class that would otherwise go unscored.
        needed = len(chosen) < wanted or any(in_train[index] > 2 for index in indices - seen)
        fits = size < len(fingerprints) and size <= max(2 * wanted, 0 if chosen else len(fingerprints) // 2)
        if needed and fits and all(in_train[index] > 1 for index in indices):
            chosen.update(group)
            seen |= indices
            in_train.subtract(indices)
    return chosen or set(min((group for group in groups if known.keys().isdisjoint(group)), key=len, default=()))


def _groups(fingerprints: Mapping[str, Hashable], by_name: bool) -> list[list[str]]:
    """Names joined by equal pixels or by a common source, in an order that looks random but is fixed."""
    names = {PurePosixPath(name).with_suffix("").as_posix().casefold() for name in fingerprints}
    leader: dict[str, str] = {}
    first_with: dict[Hashable, str] = {}

    def top(source: str) -> str:
        while leader.setdefault(source, source) != source:
            source = leader[source]
        return source

    sources = {name: _source(name, names) if by_name else name for name in sorted(fingerprints)}
    for name, source in sources.items():
        first, second = sorted((top(source), top(first_with.setdefault(fingerprints[name], source))))
        leader[second] = first
    groups: dict[str, list[str]] = {}
    for name, source in sources.items():
        groups.setdefault(top(source), []).append(name)
    return [groups[key] for key in sorted(groups, key=lambda key: hashlib.sha256(ascii(key).encode()).digest())]


def _source(name: str, names: Collection[str]) -> str:
    path = PurePosixPath(name.casefold())
    source = (path.parent / (_COPY_MARKS.sub("", path.stem) or path.stem)).as_posix()
    # "a (2)" is a copy only beside "a": Windows also numbers unrelated files so.
    original = re.sub(r" ?\(\d+\)$", "", source)
    return original if original in names else source


def split_by_region(overview: np.ndarray, size: Size, share: float) -> tuple[Window, Window]:
    """(train, val) windows of one image: val is the band along a side that leaves both parts the most of each class.

    `overview` is (h, w) class indices, negative where unlabelled, that span the image of size `size`.
    """
    classes = max(int(overview.max()) + 1, 1)
    totals = np.bincount(overview[overview >= 0], minlength=classes)
    best, best_score = (Window.of(size), Window.of(size)), (-1, -1, 0.0, 0.0)
    for part in (share, *(wider for wider in (1.5 * share, 2 * share, 0.5) if share < wider <= 0.5)):
        for axis in (axis for axis in (0, 1) if size[axis] > 1):
            length = min(max(round(part * size[axis]), 1), size[axis] - 1)
            for start in (size[axis] - length, 0):
                ends = (round(edge * overview.shape[axis] / size[axis]) for edge in (start, start + length))
                band = overview.take(np.arange(*ends), axis)
                held = np.bincount(band[band >= 0], minlength=classes)[totals > 0] / totals[totals > 0]
                # A sliver of a class does not count as seeing it.
                trained, scored = int((held <= 0.6).sum()), int((held >= share / 4).sum())
                score = trained, scored, -part, -float(np.abs(held - part).sum())
                if score > best_score:
                    rest = _band(size, axis, 0 if start else length, size[axis] - length)
                    best, best_score = (rest, _band(size, axis, start, length)), score
    return best


def _band(size: Size, axis: int, start: int, length: int) -> Window:
    return Window(start, 0, length, size[1]) if axis == 0 else Window(0, start, size[0], length)
