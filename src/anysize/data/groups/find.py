"""Joining the evidence of names, footprints and pixels into groups. Images are given and returned as indices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from anysize.data.groups import names as naming
from anysize.data.groups.footprints import Footprints, find_footprints
from anysize.data.groups.names import NamedGroup, group_by, natural_key
from anysize.data.groups.pixels import Thumbnails
from anysize.data.statistics import Surveyed

Group = list[list[int]]
"""The images of one source in their order in time or space, as steps that are never divided."""

_FEWEST_SHOTS = 3
_LONG_SERIES = 16
"""Fewer images can look like a sequence by chance."""


@dataclass(frozen=True)
class Grouping:
    groups: list[Group]
    keys: list[str]
    """For each group, a name that follows from the data alone."""
    evidence: dict[str, int]
    """How many images each kind of evidence joins to others."""
    examples: list[str] = field(default_factory=list)
    """The labels of the named groups."""
    near: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int))
    """(E, 2) pairs of near-duplicates."""
    footprints: Footprints | None = None


class _Sets:
    """Disjoint sets of images, each known by its lowest member."""

    def __init__(self, size: int) -> None:
        self._parents = list(range(size))

    def find(self, index: int) -> int:
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def join(self, sets: Iterable[Sequence[int]]) -> int:
        """Join the members of each of `sets`, and count the images that had company in them."""
        joined: set[int] = set()
        for members in sets:
            if len(members) > 1:
                joined.update(members)
                roots = [self.find(index) for index in members]
                lowest = min(roots)
                for root in roots:
                    self._parents[root] = lowest
        return len(joined)

    def members(self) -> list[list[int]]:
        return list(group_by(map(self.find, range(len(self._parents)))).values())


def group_images(images: Sequence[Surveyed], rule: str, background: Set[int]) -> Grouping:
    """Group images, which are sorted by name, as `data.group` says. `background` holds that class, if there is one."""
    names = [image.record.name for image in images]
    if rule == "image":
        grouping = _group_copies(images, naming.find_originals(names, of_tiles=True))
        return grouping if len(grouping.groups) >= 3 else _group_copies(images, names)
    if rule == "none":
        return _group_copies(images, names)
    originals = naming.find_originals(names)
    copies, sets = _Sets(len(images)), _Sets(len(images))
    # Two videos that both fade to black are still two sources.
    fingerprints = (index if _is_flat(image) else image.look.fingerprint for index, image in enumerate(images))
    same = list(group_by(fingerprints).values())
    # Where most names seem to be copies of one, the mark is only a part of how the files are named.
    marked = [members for members in group_by(originals).values() if 2 * len(members) <= len(images)]
    evidence = {"equal pixels": copies.join(same), "names of copies": copies.join(marked)}
    sets.join(copies.members())
    footprints, near = None, np.zeros((0, 2), int)
    if rule == "auto":
        thumbnails = Thumbnails([image.look.thumbnail for image in images], [image.record for image in images])
        grids = naming.find_grids(originals)
        named, sequences = find_sources(images, originals, thumbnails)
        candidates = thumbnails.candidates()
        if _are_settings([group for group in named if not group.is_certain], candidates[0], thumbnails):
            named = [group for group in named if group.is_certain]
        places, sizes = [image.look.sample.georeference for image in images], [image.record.size for image in images]
        footprints = find_footprints(places, sizes, list(grids.values()))
        if len(images) > 1 and not footprints.stacks.any():
            # A tiler gave every tile the georeference of the whole, or all are dates of one place.
            footprints = find_footprints([None] * len(images), sizes, list(grids.values()))
        evidence["folders and names"] = sets.join(group.members for group in named)
        evidence["consecutive images that look alike"] = sets.join(group.members for group in sequences)
        contacts = np.concatenate([footprints.overlapping, footprints.touching])
        stacks = group_by(footprints.stacks.tolist()).values()
        sets.join([*stacks, *contacts.tolist()])
        in_contact = np.isin(footprints.stacks, contacts) | (np.bincount(footprints.stacks)[footprints.stacks] > 1)
        evidence["map tiles that overlap or touch"] = sum(bool(places[index]) for index in np.flatnonzero(in_contact))
        near = _find_near_duplicates(images, thumbnails, candidates, named, sets, background)
        joining = [pair for pair in near.tolist() if sets.find(pair[0]) != sets.find(pair[1])]
        evidence["near-duplicate pixels"] = sets.join(joining)
    else:
        named, sequences = naming.group_by_rule(names, rule), []
        evidence[f"data.group={rule}"] = sets.join(group.members for group in named)
    in_name_order = {index for group in (*named, *sequences) for index in group.members}
    neighbours = _list_neighbours(near)
    groups, keys = [], []
    for members in sets.members():
        keys.append(min(originals[index] for index in members))
        steps = list(group_by(map(copies.find, members), members).values())
        steps.sort(key=lambda step: natural_key(originals[step[0]]))
        if len(steps) > 1 and footprints and np.isfinite(footprints.centres[members]).all():
            steps = _order_in_space(steps, footprints.centres)
        elif len(steps) > 2 and in_name_order.isdisjoint(members):
            depths = _walk_from_end(members[0], neighbours)
            steps.sort(key=lambda step: depths.get(step[0], 0))
        groups.append(steps)
    examples = sorted((group.label for group in named), key=natural_key)
    return Grouping(groups, keys, evidence, examples, near, footprints)


def find_sources(
    images: Sequence[Surveyed], originals: Sequence[str], thumbnails: Thumbnails
) -> tuple[list[NamedGroup], list[NamedGroup]]:
    """The groups that the paths name, and the sequences among the other numbered images."""
    classes = [image.record.class_locations.keys() for image in images]
    copies = group_by(originals)

    def without_copies(members: Iterable[int]) -> list[int]:
        return [copies[path][0] for path in sorted({originals[index] for index in members}, key=natural_key)]

    named = naming.group_by_names(
        originals,
        lambda groups: naming.are_classes(groups, classes),
        lambda groups: thumbnails.look_distinct([without_copies(members) for members in groups]),
    )
    taken = {index for group in named for index in group.members}
    others = [members[0] for members in copies.values() if members[0] not in taken]
    sequences = []
    for prefix, series in naming.find_series(originals, others).items():
        if naming.names_a_source(prefix) and len(series) > 1:
            named.append(NamedGroup(prefix, series))
        elif shots := thumbnails.find_shots(series):
            if 1 < len(shots) < _FEWEST_SHOTS:
                # Two runs of like images may be two products on one line, unless each is a sequence in itself.
                shots = [shot for shot in shots if thumbnails.find_shots(shot)]
            sequences += [NamedGroup(originals[shot[0]], shot, len(series) >= _LONG_SERIES) for shot in shots]
    return named, sequences


def _are_settings(named: Sequence[NamedGroup], pairs: np.ndarray, thumbnails: Thumbnails) -> bool:
    """Whether prefixes such as `exposure1` and `exposure2` hold the same scenes, and so are no sources."""
    group_of = {index: number for number, group in enumerate(named) for index in group.members}
    nearest: dict[int, int] = {}
    for first, second in pairs.tolist() if named else ():
        if first in group_of and second in group_of and group_of[first] != group_of[second]:
            nearest.setdefault(first, second)
            nearest.setdefault(second, first)
    sample = list(group_of)[:: len(group_of) // 200 + 1]
    repeated = sum(index in nearest and thumbnails.are_near_duplicates(index, nearest[index]) for index in sample)
    return 2 * repeated > len(sample)


def _is_flat(image: Surveyed) -> bool:
    return image.look.thumbnail is not None and not image.look.thumbnail.any()


def _group_copies(images: Sequence[Surveyed], originals: Sequence[str]) -> Grouping:
    sets = _Sets(len(images))
    evidence = {
        "equal pixels": sets.join(group_by(image.look.fingerprint for image in images).values()),
        "names of copies": sets.join(group_by(originals).values()),
    }
    groups = sets.members()
    return Grouping([[members] for members in groups], [min(originals[i] for i in group) for group in groups], evidence)


def _find_near_duplicates(
    images: Sequence[Surveyed],
    thumbnails: Thumbnails,
    candidates: tuple[np.ndarray, np.ndarray],
    named: Sequence[NamedGroup],
    grouped: _Sets,
    background: Set[int],
) -> np.ndarray:
    """(E, 2) pairs. Details are compared only where the answer would join two groups, which bounds the work."""
    pairs, shares = candidates
    sets = _Sets(len(images))
    sets.join(grouped.members())
    source_of = {index: number for number, group in enumerate(named) for index in group.members}
    kept = np.zeros(len(pairs), bool)
    across: dict[tuple[int, int], list[int]] = defaultdict(list)
    for row, (first, second) in enumerate(pairs.tolist()):
        if sets.find(first) == sets.find(second):
            kept[row] = True
        elif first in source_of and second in source_of:
            low, high = sorted((source_of[first], source_of[second]))
            across[low, high].append(row)
        elif thumbnails.are_near_duplicates(first, second) and not thumbnails.share_only_background(first, second):
            kept[row] = True
            sets.join([(first, second)])
    # Slices of two patients can be alike by chance. Two named sources are one only if many of their images are.
    for sources, rows in across.items():
        fewest = max(min(len(named[source].members) for source in sources) // 4, 1)
        if len(rows) >= fewest:
            same = [row for row in rows if thumbnails.are_near_duplicates(*pairs[row])]
            kept[same] = len(same) >= fewest
    neighbours = _list_neighbours(pairs[kept])
    for members in sets.members():
        if len(members) >= max(len(images) // 5, 12) and len({grouped.find(i) for i in members}) > len(members) // 4:
            inside = np.isin(pairs[:, 0], members)
            if all(images[index].record.class_locations.keys() <= background for index in members):
                # These are the good parts of an inspection line.
                kept[inside] = False
            elif _is_layout(members, neighbours, thumbnails):
                rows = np.flatnonzero(inside & kept).tolist()
                kept[rows] = [shares[row] < 0.01 and thumbnails.are_same(*pairs[row]) for row in rows]
    return pairs[kept]


def _is_layout(members: list[int], neighbours: dict[int, list[int]], thumbnails: Thumbnails) -> bool:
    """Whether many images are linked only because an object takes every position on one background.

    The frames of a video form a chain instead, and copies are all alike.
    """
    depths = _walk_from_end(members[0], neighbours)
    start, *_, end = [*depths, *depths]
    is_chain = 6 * depths[end] >= len(members)
    return not is_chain and thumbnails.has_common_background(start) and not thumbnails.are_near_duplicates(start, end)


def _list_neighbours(pairs: np.ndarray) -> dict[int, list[int]]:
    neighbours = defaultdict(list)
    for first, second in pairs.tolist():
        neighbours[first].append(second)
        neighbours[second].append(first)
    return neighbours


def _walk_from_end(start: int, neighbours: dict[int, list[int]]) -> dict[int, int]:
    """How many links each connected image is from the one that is farthest from `start`, in ascending order."""
    for _ in range(2):
        depths, queue = {start: 0}, [start]
        for index in queue:
            for neighbour in neighbours[index]:
                if neighbour not in depths:
                    depths[neighbour] = depths[index] + 1
                    queue.append(neighbour)
        start = queue[-1]
    return depths


def _order_in_space(steps: Group, centres: np.ndarray) -> Group:
    """The rows or the columns of a mosaic, whichever cross its longer side."""
    points = np.rint(centres[[step[0] for step in steps]])
    lines = group_by(points[:, np.ptp(points, axis=0).argmax()].tolist())
    return [[index for step in lines[line] for index in steps[step]] for line in sorted(lines)]
