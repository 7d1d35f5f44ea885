"""Telling the user what was held out, and where their own splits share a source."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from anysize.data.groups.find import Grouping, find_sources
from anysize.data.groups.footprints import find_footprints
from anysize.data.groups.names import (
    NamedGroup,
    find_originals,
    group_by,
    group_by_rule,
    names_a_source,
    natural_key,
    strip_suffix,
)
from anysize.data.groups.pixels import Thumbnails
from anysize.data.holdout import Holdout
from anysize.data.masks.naming import place_of
from anysize.data.statistics import Surveyed
from anysize.findings import Finding, count, some

_OVERRIDE = (
    "To group them otherwise, add --set data.group=folder or --set data.group=none, or set data.group to a regular "
    "expression that finds the source in an image's path."
)


def describe_holdout(names: Sequence[str], grouping: Grouping, holdout: Holdout, rule: str) -> list[Finding]:
    def files(members: Iterable[int]) -> tuple[str, ...]:
        return tuple(sorted(names[index] for index in members))

    message = f"There is no validation split: {len(holdout.val)} of {len(names)} images are held out (data.val_share)."
    findings = [Finding("note", message, files(holdout.val))]
    groups = [{index for step in group for index in step} for group in grouping.groups]
    divided = [group for group in groups if group & holdout.val and group - holdout.val - holdout.left_out]
    if evidence := [f"{kind} ({count(number, 'image')})" for kind, number in grouping.evidence.items() if number]:
        message = f"The images form {count(len(groups), 'group')}. Grouped by: {'; '.join(evidence)}."
        if grouping.examples:
            message += f" Named groups: {some(grouping.examples, 4)}."
        if not divided:
            message += " No group is in both training and validation."
        findings.append(Finding("note", f"{message} {_OVERRIDE}" if rule == "auto" else message))
    folders = group_by(name.rpartition("/")[0] for name in names).values()
    mixed = sum(0 < len(holdout.val.intersection(members)) < len(members) for members in folders)
    if rule == "auto" and not grouping.examples and len(folders) > 1 and mixed:
        message = f"Both training and validation take images from {count(mixed, 'folder')}."
        remedy = "If each folder is one video, scene or patient, add --set data.group=folder."
        findings.append(Finding("note", f"{message} {remedy}"))
    if divided:
        message = (
            "No whole group can be spared for validation, so it takes contiguous blocks of "
            f"{count(len(divided), 'group')}. Scores on a new video, scene or patient may be lower."
        )
        findings.append(Finding("note", message))
    if holdout.left_out:
        message = "Not used, because they overlap or nearly repeat images on the other side of the validation split"
        findings.append(
            Finding("note", f"{message}: {count(len(holdout.left_out), 'image')}.", files(holdout.left_out))
        )
    if grouping.footprints:
        is_train = ~np.isin(np.arange(len(names)), [*holdout.val, *holdout.left_out])
        if leaking := holdout.val.intersection(np.flatnonzero(grouping.footprints.find_overlapping(is_train)).tolist()):
            message = (
                f"Validation tiles overlap training tiles, which flatters the scores: {count(len(leaking), 'tile')}."
            )
            findings.append(Finding("warning", f"{message} Label tiles of another area.", files(leaking)))
    if rule not in ("auto", "image", "none"):
        matched = {index for group in group_by_rule(names, rule) for index in group.members}
        if unmatched := set(range(len(names))) - matched:
            message = (
                f"data.group={rule} does not match {count(len(unmatched), 'image')}, so each is a group of its own."
            )
            findings.append(Finding("warning", message, files(unmatched)))
    return findings


def find_leaks(splits: Mapping[str, Sequence[Surveyed]], rule: str) -> list[Finding]:
    """Warnings of images that are in two splits, and of sources that `train` shares with another split."""
    findings = _find_repeats(splits)
    if len(splits) < 2 or "train" not in splits or rule in ("image", "none"):
        return findings
    placed = sorted(((image, split) for split in splits for image in splits[split]), key=lambda at: at[0].record.name)
    images, split_of = [image for image, _ in placed], np.array([split for _, split in placed])
    names = [image.record.name for image in images]
    is_train = split_of == "train"

    def warn(message: str, split: str, members: Iterable[int], detail: str = "") -> None:
        # The scored images come first, since only the first few files are printed.
        ordered = sorted(set(members), key=lambda index: (is_train[index], index))
        if scored := sum(not is_train[index] for index in ordered):
            text = f"{message}, which flatters the scores: {count(scored, f'{split} image')}{detail}."
            findings.append(Finding("warning", text, tuple(names[index] for index in ordered)))

    pairs, footprints = np.zeros((0, 2), int), None
    if rule == "auto":
        thumbnails = Thumbnails([image.look.thumbnail for image in images], [image.record for image in images])
        sources = _find_shared_sources(images, is_train, thumbnails)
        pairs = _find_leaking_pairs(images, is_train, thumbnails)
        places = [image.look.sample.georeference for image in images]
        footprints = find_footprints(places, [image.record.size for image in images])
    else:
        sources = group_by_rule(names, rule)
    for split in (name for name in splits if name != "train"):
        is_scored = split_of == split
        shared = [group for group in sources if is_train[group.members].any() and is_scored[group.members].any()]
        members = [index for group in shared for index in group.members if is_train[index] or is_scored[index]]
        labels = some(sorted((group.label for group in shared), key=natural_key), 4)
        warn(f"The same source is in both train and {split}", split, members, f", from {labels}")
        warn(f"Near-duplicates are in both train and {split}", split, pairs[is_scored[pairs].any(axis=1)].ravel())
        if footprints:
            overlap = is_scored & footprints.find_overlapping(is_train) | is_train & footprints.find_overlapping(
                is_scored
            )
            warn(f"Map tiles of train and {split} overlap", split, np.flatnonzero(overlap))
    return findings


def _find_repeats(splits: Mapping[str, Sequence[Surveyed]]) -> list[Finding]:
    names_by_split: dict[bytes, dict[str, str]] = defaultdict(dict)
    for split, images in splits.items():
        for image in images:
            names_by_split[image.look.fingerprint].setdefault(split, image.record.name)
    repeats: dict[str, list[dict[str, str]]] = defaultdict(list)
    for names in names_by_split.values():
        if len(names) > 1:
            repeats[" and ".join(names)].append(names)
    return [
        Finding(
            "warning",
            f"The same image is in both {both}, which flatters the scores: {count(len(found), 'duplicate')}.",
            tuple(dict.fromkeys(name for names in found for name in names.values())),
        )
        for both, found in repeats.items()
    ]


def _find_leaking_pairs(images: Sequence[Surveyed], is_train: np.ndarray, thumbnails: Thumbnails) -> np.ndarray:
    """(E, 2) each image outside `train` that has a near-duplicate in it, and the nearest such."""
    pairs, _ = thumbnails.candidates()
    nearest: dict[int, int] = {}
    for first, second in pairs[is_train[pairs].sum(axis=1) == 1].tolist():
        scored, trained = (second, first) if is_train[first] else (first, second)
        if scored in nearest or images[first].look.fingerprint == images[second].look.fingerprint:
            continue
        if not thumbnails.are_near_duplicates(first, second, area=0.75):
            continue
        # On a background that most images share, two objects may lie close by chance, and good parts are all alike.
        is_copy = thumbnails.are_same(first, second) and len(images[scored].record.class_locations) > 1
        if is_copy or not thumbnails.has_common_background(scored):
            nearest[scored] = trained
    return np.array(list(nearest.items()), int).reshape(-1, 2)


def _find_shared_sources(images: Sequence[Surveyed], is_train: np.ndarray, thumbnails: Thumbnails) -> list[NamedGroup]:
    """The sources and the sets of copies whose names in `train` and elsewhere mean the same thing."""
    names = [_without_split(image.record.name) for image in images]
    originals = find_originals(names)
    copies = group_by(originals)
    stems = [re.sub(r"\.rf\.\w+$", "", strip_suffix(name)) for name in names]
    named, sequences = find_sources(images, originals, thumbnails)
    groups = [group for group in (*named, *sequences) if group.is_certain]
    grouped = {originals[index] for group in groups for index in group.members}
    groups += [NamedGroup(path, members) for path, members in copies.items() if path not in grouped]
    shared = []
    for group in groups:
        paths = sorted({originals[index] for index in group.members}, key=natural_key)
        members = [index for path in paths for index in copies[path]]
        trained, scored = ([index for index in members if is_train[index] == side] for side in (True, False))
        if not trained or not scored:
            continue
        one, other = ({stems[index] for index in side} for side in (trained, scored))
        # A source has one frame 1. If both splits have one, each numbers its own files.
        restarts = 2 * len(one & other) >= min(len(one), len(other))
        if restarts:
            # Roboflow gives the copies of one upload the same name, and also two uploads that were named alike.
            exports = (copies[originals[index]] for index in scored[:8] if ".rf." in names[index])
            pairs = ((a, b) for same in exports for a in same[:8] for b in same[-8:] if is_train[a] != is_train[b])
            is_shared = any(
                thumbnails.are_turned_copies(*pair) and not thumbnails.has_common_background(pair[0]) for pair in pairs
            )
        elif len(members) == len(images) and not names_a_source(group.label):
            # That all images are called frames or tiles does not say that they have one source.
            is_shared = bool(thumbnails.find_shots(members)) and not thumbnails.look_unrelated(trained, scored)
        else:
            is_shared = len(paths) == 1 or not thumbnails.look_unrelated(trained, scored)
        if is_shared:
            shared.append(NamedGroup(group.label, members))
    return shared


def _without_split(name: str) -> str:
    """A path without its folders down to the one that names the split, and without those named like `images`."""
    *folders, file = name.split("/")
    places = [place_of((folder,)) for folder in folders]
    start = max((number + 1 for number, place in enumerate(places) if place.split), default=0)
    kept = [
        folder for folder, place in zip(folders[start:], places[start:], strict=True) if place.rest or not place.role
    ]
    return "/".join([*kept, file])
