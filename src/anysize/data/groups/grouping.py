"""Grouping images by source, from their names, their map positions and their pixels. Images are given as indices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from anysize.data.groups import names as naming
from anysize.data.groups.footprints import Footprints, find_footprints
from anysize.data.groups.names import NamedGroup, group_by, natural_key
from anysize.data.groups.stacks import cut_stack, group_planes, is_uniform, pick_representative
from anysize.data.groups.thumbnails import Thumbnails
from anysize.data.statistics import MeasuredImage

Group = list[list[int]]
"""The images of one source as a list of steps, ordered in time or space. A step is never divided between splits: it is
an image with its copies, or one row or column of a mosaic."""

STACK_EVIDENCE = "being frames or slices of one file"

_MIN_SHOTS = 3
_MIN_CERTAIN_SERIES = 16
"""A shorter series of images can look like a video by chance."""


@dataclass(frozen=True)
class Grouping:
    groups: list[Group]
    keys: list[str]
    """For each group, a name that follows from the data alone."""
    evidence: dict[str, int]
    """How many images each kind of evidence has joined to others."""
    group_names: list[str] = field(default_factory=list)
    """The names of the groups that were found from paths, for messages."""
    near_duplicates: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int))
    """(E, 2) pairs of images."""
    footprints: Footprints | None = None


class _DisjointSets:
    """A union-find structure over images, in which each set is represented by its lowest member."""

    def __init__(self, size: int) -> None:
        self._parents = list(range(size))

    def find(self, index: int) -> int:
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def join(self, sets: Iterable[Sequence[int]]) -> int:
        """Join the members of each of `sets`, and return how many images are in those that have several members."""
        joined: set[int] = set()
        for members in sets:
            if len(members) > 1:
                joined.update(members)
                roots = [self.find(index) for index in members]
                lowest = min(roots)
                for root in roots:
                    self._parents[root] = lowest
        return len(joined)

    def list_sets(self) -> list[list[int]]:
        return list(group_by(map(self.find, range(len(self._parents)))).values())


def group_images(images: Sequence[MeasuredImage], rule: str, background: Set[int], share: float = 1.0) -> Grouping:
    """Group images, which are sorted by name, as `data.group` says. `background` is the background class or empty.

    If the images are only about a `share` of the data, that much fewer of them have their near-duplicates among them.
    """
    files = group_planes(images)
    if rule == "none" or len(files) == len(images):
        return _group_files(images, rule, background, share)
    grouping = _group_files([pick_representative(images, planes) for planes in files], rule, background, share)
    return _expand_to_planes(grouping, files, images)


def _expand_to_planes(grouping: Grouping, files: list[list[int]], images: Sequence[MeasuredImage]) -> Grouping:
    """Turn a grouping of files into one of their planes. A stack is one step, unless it is a whole group by itself."""
    steps, sources = _DisjointSets(len(images)), _DisjointSets(len(images))
    # The history of a model knows a plane by its pixels, so equal planes must be in one split.
    equal = group_by(index if is_uniform(image) else image.statistics.fingerprint for index, image in enumerate(images))
    steps.join(equal.values())
    sources.join(equal.values())
    ordered = []
    key_of: dict[int, str] = {}
    pairs = [(files[first][0], files[second][0]) for first, second in grouping.near_duplicates.tolist()]
    for group, key in zip(grouping.groups, grouping.keys, strict=True):
        parts = [[index for file in step for index in files[file]] for step in group]
        if len(parts) == 1:
            parts, close = cut_stack(images, parts[0])
            pairs += close
        members = [index for part in parts for index in part]
        steps.join(parts)
        sources.join([members])
        ordered += members
        key_of |= dict.fromkeys(members, key)
    by_source = group_by(map(sources.find, ordered), ordered).values()
    groups = [list(group_by(map(steps.find, members), members).values()) for members in by_source]
    keys = [min(key_of[index] for index in members) for members in by_source]
    evidence = {STACK_EVIDENCE: sum(len(planes) for planes in files if len(planes) > 1)} | grouping.evidence
    footprints = grouping.footprints.for_planes(files) if grouping.footprints and len(files) > 1 else None
    return Grouping(groups, keys, evidence, grouping.group_names, np.array(pairs, int).reshape(-1, 2), footprints)


def _group_files(images: Sequence[MeasuredImage], rule: str, background: Set[int], share: float) -> Grouping:
    names = [image.record.name for image in images]
    if rule == "image":
        grouping = _group_copies(images, naming.find_originals(names, of_tiles=True))
        return grouping if len(grouping.groups) >= 3 else _group_copies(images, names)
    if rule == "none":
        return _group_copies(images, names)

    originals = naming.find_originals(names)
    copies, sets = _DisjointSets(len(images)), _DisjointSets(len(images))
    # Uniform images are not copies of each other: two videos that both fade to black are still two sources.
    fingerprints = (index if is_uniform(image) else image.statistics.fingerprint for index, image in enumerate(images))
    # If most files seem to be copies of one, the suffix that suggests so is only part of their naming scheme.
    named_as_copies = [members for members in group_by(originals).values() if 2 * len(members) <= len(images)]
    evidence = {
        "equal pixels": copies.join(group_by(fingerprints).values()),
        "names of copies": copies.join(named_as_copies),
    }
    sets.join(copies.list_sets())

    footprints, near_duplicates = None, np.zeros((0, 2), int)
    if rule == "auto":
        thumbnails = Thumbnails(images)
        named, sequences = find_sources(images, originals, thumbnails)
        if _show_different_places(images):
            # Names such as `t0` and `t1` would make all images one sequence, but the map says which belong together.
            named, sequences = ([g for g in groups if len(g.members) < len(images)] for groups in (named, sequences))
        candidates = thumbnails.find_similar_pairs()
        if _show_same_scenes([group for group in named if not group.is_certain], candidates[0], thumbnails, share):
            named = [group for group in named if group.is_certain]
        evidence["folders and names"] = sets.join(group.members for group in named)
        evidence["consecutive images that look alike"] = sets.join(group.members for group in sequences)
        footprints, evidence["map tiles that overlap or touch"] = _join_adjacent_tiles(images, originals, sets)
        near_duplicates = _find_near_duplicates(images, thumbnails, candidates, named, sets, background)
        joining = [pair for pair in near_duplicates.tolist() if sets.find(pair[0]) != sets.find(pair[1])]
        evidence["near-duplicate pixels"] = sets.join(joining)
    else:
        named, sequences = naming.group_by_rule(names, rule), []
        evidence[f"data.group={rule}"] = sets.join(group.members for group in named)

    ordered_by_name = {index for group in (*named, *sequences) for index in group.members}
    neighbours = _list_neighbours(near_duplicates)
    groups, keys = [], []
    for members in sets.list_sets():
        keys.append(min(originals[index] for index in members))
        steps = list(group_by(map(copies.find, members), members).values())
        steps.sort(key=lambda step: natural_key(originals[step[0]]))
        if len(steps) > 1 and footprints and np.isfinite(footprints.centres[members]).all():
            steps = _order_in_space(steps, footprints.centres)
        elif len(steps) > 2 and ordered_by_name.isdisjoint(members):
            depths = _measure_depths_from_end(members[0], neighbours)
            steps.sort(key=lambda step: depths.get(step[0], 0))
        groups.append(steps)
    group_names = sorted((group.label for group in named), key=natural_key)
    return Grouping(groups, keys, evidence, group_names, near_duplicates, footprints)


def find_sources(
    images: Sequence[MeasuredImage], originals: Sequence[str], thumbnails: Thumbnails
) -> tuple[list[NamedGroup], list[NamedGroup]]:
    """Return the groups that the paths name, and the video-like sequences among the other numbered images."""
    classes = [image.record.class_locations.keys() for image in images]
    copies = group_by(originals)

    def drop_copies(members: Iterable[int]) -> list[int]:
        return [copies[path][0] for path in sorted({originals[index] for index in members}, key=natural_key)]

    named = naming.group_by_names(
        originals, classes, lambda groups: thumbnails.look_distinct([drop_copies(members) for members in groups])
    )
    grouped = {index for group in named for index in group.members}
    others = [members[0] for members in copies.values() if members[0] not in grouped]
    sequences = []
    for prefix, series in naming.find_series(originals, others).items():
        if naming.names_a_source(prefix) and len(series) > 1:
            named.append(NamedGroup(prefix, series))
        elif shots := thumbnails.find_shots(series):
            if 1 < len(shots) < _MIN_SHOTS:
                # Two runs of similar images may be two products on one production line, so each must be a sequence.
                shots = [shot for shot in shots if thumbnails.find_shots(shot)]
            sequences += [NamedGroup(originals[shot[0]], shot, len(series) >= _MIN_CERTAIN_SERIES) for shot in shots]
    return named, sequences


def _show_different_places(images: Sequence[MeasuredImage]) -> bool:
    places = [image.statistics.sample.georeference for image in images]
    return all(places) and len({tuple(place.transform) for place in places if place}) > 1


def _group_copies(images: Sequence[MeasuredImage], originals: Sequence[str]) -> Grouping:
    sets = _DisjointSets(len(images))
    evidence = {
        "equal pixels": sets.join(group_by(image.statistics.fingerprint for image in images).values()),
        "names of copies": sets.join(group_by(originals).values()),
    }
    groups = sets.list_sets()
    return Grouping([[members] for members in groups], [min(originals[i] for i in group) for group in groups], evidence)


def _show_same_scenes(named: Sequence[NamedGroup], pairs: np.ndarray, thumbnails: Thumbnails, share: float) -> bool:
    """Return whether groups such as `exposure1` and `exposure2` repeat each other's images, and so are not sources."""
    group_of = {index: number for number, group in enumerate(named) for index in group.members}
    if not group_of:
        return False
    nearest: dict[int, int] = {}
    for first, second in pairs.tolist():
        if first in group_of and second in group_of and group_of[first] != group_of[second]:
            nearest.setdefault(first, second)
            nearest.setdefault(second, first)
    sample = list(group_of)[:: len(group_of) // 200 + 1]
    repeated = sum(index in nearest and thumbnails.are_near_duplicates(index, nearest[index]) for index in sample)
    return 2 * repeated > share * len(sample)


def _join_adjacent_tiles(
    images: Sequence[MeasuredImage], originals: Sequence[str], sets: _DisjointSets
) -> tuple[Footprints, int]:
    """Join the tiles that overlap or touch. Return their footprints, and how many georeferenced tiles were joined."""
    georeferences = [image.statistics.sample.georeference for image in images]
    sizes, grids = [image.record.size for image in images], list(naming.find_grids(originals).values())
    footprints = find_footprints(georeferences, sizes, grids)
    if len(images) > 1 and not footprints.stacks.any():
        # All footprints are equal: a tiling tool gave each tile the georeference of the whole, or all show one place.
        footprints = find_footprints([None] * len(images), sizes, grids)
    stacks, contacts = footprints.stacks, np.concatenate([footprints.overlapping, footprints.touching])
    sets.join([*group_by(stacks.tolist()).values(), *contacts.tolist()])
    is_joined = np.isin(stacks, contacts) | (np.bincount(stacks)[stacks] > 1)
    return footprints, sum(bool(georeferences[index]) for index in np.flatnonzero(is_joined))


def _find_near_duplicates(
    images: Sequence[MeasuredImage],
    thumbnails: Thumbnails,
    candidates: tuple[np.ndarray, np.ndarray],
    named: Sequence[NamedGroup],
    grouped: _DisjointSets,
    background: Set[int],
) -> np.ndarray:
    """Return the (E, 2) candidate pairs that are near-duplicates.

    To bound the work, two images are compared in detail only if the answer could join two groups.
    """
    pairs, relative_distances = candidates
    sets = _DisjointSets(len(images))
    sets.join(grouped.list_sets())
    source_of = {index: number for number, group in enumerate(named) for index in group.members}
    kept = np.zeros(len(pairs), bool)
    between_sources: dict[frozenset[int], list[int]] = defaultdict(list)
    for row, (first, second) in enumerate(pairs.tolist()):
        if sets.find(first) == sets.find(second):
            kept[row] = True
        elif first in source_of and second in source_of:
            between_sources[frozenset((source_of[first], source_of[second]))].append(row)
        elif thumbnails.are_near_duplicates(first, second) and not thumbnails.share_only_background(first, second):
            kept[row] = True
            sets.join([(first, second)])
    # Slices of two patients can be alike by chance, so two named sources are joined only if many of their images are.
    for sources, rows in between_sources.items():
        needed = max(min(len(named[source].members) for source in sources) // 4, 1)
        if len(rows) >= needed:
            duplicates = [row for row in rows if thumbnails.are_near_duplicates(*pairs[row])]
            kept[duplicates] = len(duplicates) >= needed
    # A large set that is linked only by similarity may be separate objects in front of one fixed camera.
    neighbours = _list_neighbours(pairs[kept])
    for members in sets.list_sets():
        if len(members) >= max(len(images) // 5, 12) and len(set(map(grouped.find, members))) > len(members) // 4:
            inside = np.isin(pairs[:, 0], members)
            if all(images[index].record.class_locations.keys() <= background for index in members):
                # Images without objects, such as the good parts on an inspection line, all look alike.
                kept[inside] = False
            elif _share_fixed_background(members, neighbours, thumbnails):
                rows = np.flatnonzero(inside & kept).tolist()
                kept[rows] = [relative_distances[row] < 0.01 and thumbnails.are_same(*pairs[row]) for row in rows]
    return pairs[kept]


def _share_fixed_background(members: list[int], neighbours: dict[int, list[int]], thumbnails: Thumbnails) -> bool:
    """Return whether many images are linked only because an object takes every position on one background, or
    because different objects of one kind look alike.

    The links between the frames of a video form a long chain instead, and copies are all alike.
    """
    depths = _measure_depths_from_end(members[0], neighbours)
    start, end = next(iter(depths)), next(reversed(depths))
    if 3 * depths[end] >= len(members) or thumbnails.are_near_duplicates(start, end):
        return False
    sample = [index for index in members[:: len(members) // 16 + 1] if neighbours[index]]
    look_alike = sum(thumbnails.are_look_alikes(index, neighbours[index][0]) for index in sample)
    is_chain = 6 * depths[end] >= len(members)
    return (not is_chain and thumbnails.has_common_background(start)) or look_alike > 0.8 * len(sample)


def _list_neighbours(pairs: np.ndarray) -> dict[int, list[int]]:
    neighbours = defaultdict(list)
    for first, second in pairs.tolist():
        neighbours[first].append(second)
        neighbours[second].append(first)
    return neighbours


def _measure_depths_from_end(start: int, neighbours: dict[int, list[int]]) -> dict[int, int]:
    """Find the image farthest from `start`, and return each connected image's number of links from it, ascending."""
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
    """Make one step of each row of a tall mosaic, or of each column of a wide one."""
    points = np.rint(centres[[step[0] for step in steps]])
    lines = group_by(points[:, np.ptp(points, axis=0).argmax()].tolist())
    return [[index for step in lines[line] for index in steps[step]] for line in sorted(lines)]
