"""Warning of leaks between the user's splits: equal images, near-duplicates, shared sources and overlapping tiles."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from anysize.data.dataset import describe_plane
from anysize.data.groups import names as naming
from anysize.data.groups.footprints import find_footprints
from anysize.data.groups.grouping import find_sources
from anysize.data.groups.names import NamedGroup, group_by, natural_key
from anysize.data.groups.stacks import group_planes, is_uniform, pick_representative
from anysize.data.groups.thumbnails import Thumbnails
from anysize.data.statistics import MeasuredImage
from anysize.findings import Finding, count, some
from anysize.formats.masks.names import parse_folders


class _Leak(NamedTuple):
    """Something that two splits share. The scores of the second one are flattered."""

    splits: tuple[str, str]
    shared: str
    scored: Sequence[str]
    others: Sequence[str]


@dataclass(frozen=True)
class LeakWarning(Finding):
    related_to_training: frozenset[str] = frozenset()
    """The names of the scored images that are related to training images."""


def find_leaks(splits: Mapping[str, Sequence[MeasuredImage]], rule: str) -> list[Finding]:
    """Return one warning for each two splits that share something. `rule` is `data.group`."""
    leaks = list(_find_equal_images(splits))
    if len(splits) > 1 and "train" in splits and rule not in ("image", "none"):
        leaks += [*_find_divided_stacks(splits), *_find_related_images(splits, rule)]
    findings: list[Finding] = []
    for first, second in dict.fromkeys(leak.splits for leak in leaks if leak.scored):
        found = [leak for leak in leaks if leak.splits == (first, second) and leak.scored]
        scored = dict.fromkeys(name for leak in found for name in leak.scored)
        others = dict.fromkeys(name for leak in found for name in leak.others)
        details = "; ".join(f"{leak.shared}: {len(leak.scored):,}" for leak in found)
        message = (
            f"The {first} and {second} splits hold related images, which flatters the scores of "
            f"{count(len(scored), f'{second} image')} ({details}). For fair scores, keep related images in one split."
        )
        # The scored images come first, since only the first few files are printed.
        related = frozenset(scored if first == "train" else ())
        findings.append(LeakWarning("warning", message, tuple(scored | others), related))
    return findings


def _find_related_images(splits: Mapping[str, Sequence[MeasuredImage]], rule: str) -> Iterator[_Leak]:
    files = (
        (pick_representative(part, planes), name) for name, part in splits.items() for planes in group_planes(part)
    )
    items = sorted(files, key=lambda item: item[0].record.name)
    images, split_of = [image for image, _ in items], np.array([split for _, split in items])
    names = [image.record.name for image in images]
    is_train = split_of == "train"

    pairs, footprints = np.zeros((0, 2), int), None
    if rule == "auto":
        thumbnails = Thumbnails(images)
        sources = _find_shared_sources(images, is_train, thumbnails)
        pairs = _find_leaking_pairs(images, is_train, thumbnails)
        georeferences = [image.statistics.sample.georeference for image in images]
        footprints = find_footprints(georeferences, [image.record.size for image in images])
    else:
        sources = naming.group_by_rule(names, rule)

    for split in (name for name in splits if name != "train"):
        is_scored = split_of == split
        shared = [group for group in sources if is_train[group.members].any() and is_scored[group.members].any()]
        labels = some(sorted((group.label for group in shared), key=natural_key), 4)
        leaks = {
            "near-duplicates": pairs[is_scored[pairs].any(axis=1)].ravel().tolist(),
            f"the same source, named {labels}": [index for group in shared for index in group.members],
        }
        if footprints:
            overlaps = is_scored & footprints.find_overlapping(is_train)
            overlaps |= is_train & footprints.find_overlapping(is_scored)
            leaks["map tiles that overlap"] = np.flatnonzero(overlaps).tolist()
        for problem, members in leaks.items():
            scored = [names[index] for index in sorted(set(members)) if is_scored[index]]
            trained = [names[index] for index in sorted(set(members)) if is_train[index]]
            yield _Leak(("train", split), problem, scored, trained)


def _find_equal_images(splits: Mapping[str, Sequence[MeasuredImage]]) -> Iterator[_Leak]:
    # Stacks are often padded with blank planes.
    names = {
        split: {
            image.statistics.fingerprint: image.record.name
            for image in images
            if not (describe_plane(image.record.ref) and is_uniform(image))
        }
        for split, images in splits.items()
    }
    for first, second in combinations(names, 2):
        shared = [fingerprint for fingerprint in names[second] if fingerprint in names[first]]
        scored, others = ([names[split][fingerprint] for fingerprint in shared] for split in (second, first))
        yield _Leak((first, second), "the same image", scored, others)


def _find_divided_stacks(splits: Mapping[str, Sequence[MeasuredImage]]) -> Iterator[_Leak]:
    trained = {image.record.file_name for image in splits["train"] if describe_plane(image.record.ref)}
    for split, images in splits.items():
        if split != "train" and trained:
            scored = [image.record.name for image in images if image.record.file_name in trained]
            yield _Leak(("train", split), "planes of the same stack", scored, ())


def _find_leaking_pairs(images: Sequence[MeasuredImage], is_train: np.ndarray, thumbnails: Thumbnails) -> np.ndarray:
    """Return (E, 2) pairs of an image outside `train` and its closest near-duplicate in `train`."""
    pairs, _ = thumbnails.find_similar_pairs()
    nearest: dict[int, int] = {}
    for first, second in pairs[is_train[pairs].sum(axis=1) == 1].tolist():
        scored, trained = (second, first) if is_train[first] else (first, second)
        if scored in nearest or images[first].statistics.fingerprint == images[second].statistics.fingerprint:
            continue
        if not thumbnails.are_near_duplicates(first, second, min_area=0.75):
            continue
        # If most images share a background, they can be similar by chance, so only a copy with objects counts.
        is_copy = thumbnails.are_same(first, second) and len(images[scored].record.class_locations) > 1
        if is_copy or not (thumbnails.has_common_background(scored) or thumbnails.are_look_alikes(scored, trained)):
            nearest[scored] = trained
    return np.array(list(nearest.items()), int).reshape(-1, 2)


def _find_shared_sources(
    images: Sequence[MeasuredImage], is_train: np.ndarray, thumbnails: Thumbnails
) -> list[NamedGroup]:
    """Find the sources and the sets of copies that are both in `train` and elsewhere, and not merely named alike."""
    names = [_strip_split_folders(image.record.name) for image in images]
    originals = naming.find_originals(names)
    copies = group_by(originals)
    stems = [re.sub(r"\.rf\.\w+$", "", naming.strip_suffix(name)) for name in names]
    named, sequences = find_sources(images, originals, thumbnails)
    groups = [group for group in (*named, *sequences) if group.is_certain]
    grouped = {originals[index] for group in groups for index in group.members}
    groups += [NamedGroup(path, members) for path, members in copies.items() if path not in grouped]
    shared = []
    for group in groups:
        paths = sorted({originals[index] for index in group.members}, key=natural_key)
        members = [index for path in paths for index in copies[path]]
        trained, scored = [i for i in members if is_train[i]], [i for i in members if not is_train[i]]
        if not trained or not scored:
            continue
        trained_stems, scored_stems = {stems[index] for index in trained}, {stems[index] for index in scored}
        # One source has only one frame 1. If both splits have the same names, each has its own numbering.
        if 2 * len(trained_stems & scored_stems) >= min(len(trained_stems), len(scored_stems)):
            # Roboflow, however, gives the augmented copies of one upload the same name, so their pixels decide.
            exports = (copies[originals[index]] for index in scored[:8] if ".rf." in names[index])
            pairs = ((a, b) for same in exports for a in same[:8] for b in same[-8:] if is_train[a] != is_train[b])
            is_shared = any(
                thumbnails.are_rotated_copies(a, b) and not thumbnails.has_common_background(a) for a, b in pairs
            )
        elif len(members) == len(images) and not naming.names_a_source(group.label):
            # Images that are all called frames or tiles need not come from one source.
            is_shared = bool(thumbnails.find_shots(members)) and not thumbnails.look_unrelated(trained, scored)
        else:
            is_shared = len(paths) == 1 or not thumbnails.look_unrelated(trained, scored)
        if is_shared:
            shared.append(NamedGroup(group.label, members))
    return shared


def _strip_split_folders(name: str) -> str:
    """Remove from a path the folder that names the split, all folders above it, and folders such as `images`."""
    *folders, file = name.split("/")
    kept: list[str] = []
    for folder in folders:
        info = parse_folders((folder,))
        if info.split:
            kept.clear()
        elif info.rest or not info.role:
            kept.append(folder)
    return "/".join([*kept, file])
