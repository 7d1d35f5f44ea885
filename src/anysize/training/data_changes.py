"""Recording a run's data, and finding what has changed in it when the run is resumed."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from anysize.data.dataset import Dataset
from anysize.data.history import ImageHistory
from anysize.data.open import open_dataset
from anysize.data.validation_split import keeping_sides
from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.geometry import Window
from anysize.plan.plan import Plan
from anysize.training import format1
from anysize.training.state import DataImage, RunState

_Changes = dict[str, set[str]]
"""File names, by what has happened to them."""


def record_data(state: RunState, plan: Plan, images: list[DataImage]) -> Plan:
    """Keep the images in `state`, and return the plan with them in its history."""
    state.images, state.format1_checksums = images, {}
    history = (plan.history or ImageHistory()).add(image.use for image in images)
    return plan.model_copy(update={"history": history})


def reopen_data(state: RunState, plan: Plan, folder: Path) -> tuple[Plan, Dataset, list[Finding]]:
    """Open and record the data of the run in `folder`. The findings tell what has changed; other data is refused.

    After a change the earlier scores are set aside, since they say nothing of the data as it is now.
    """
    if state.images:
        sides = {image.name: image.split for image in state.images if image.region is None and image.split != "buffer"}
        with keeping_sides(plan.history, sides):
            dataset = open_dataset(plan.data, task=plan.task)
        images = DataImage.list_of(dataset)
        changes = _compare(state.images, images, dataset, folder)
    else:
        plan, dataset, changes = _reopen_format1(state, plan, folder)
        images = DataImage.list_of(dataset)
    _require_same_classes_and_bands(plan, dataset)
    findings = [
        Finding("warning", f"Since the run was saved, {change}: {count(len(names), 'file')}.", tuple(sorted(names)))
        for change, names in changes.items()
        if names
    ]
    if findings:
        if state.validations:
            message = f"The data changed at step {state.step}, so the best weights are chosen among those from then on."
            findings.append(Finding("note", message))
        state.earlier_validations += state.validations
        state.validations, state.validation_part = [], None
    elif state.validation_part is not None:
        state.validation_part = _rename_part(state.validation_part, state.images, images)
    return record_data(state, plan, images), dataset, findings


def _rename_part(part: dict[str, Window], before: Sequence[DataImage], now: Sequence[DataImage]) -> dict[str, Window]:
    """The part of the validation split that is scored, under the names that its images have now."""
    new_names = {image.pixels: image.name for image in now}
    unchanged = {(image.name, image.pixels) for image in now}
    renamed = {image.name: new_names[image.pixels] for image in before if (image.name, image.pixels) not in unchanged}
    return {renamed.get(name, name): region for name, region in part.items()}


def _compare(before: Sequence[DataImage], now: Sequence[DataImage], dataset: Dataset, folder: Path) -> _Changes:
    """An image is the same one if it has the same pixels, whatever its name, or else the same name and labels."""
    gone, new = _unmatched(before, now), _unmatched(now, before)
    by_pixels = {image.pixels: image for image in gone}
    by_name = {(image.name, image.labels): image for image in gone}
    relabelled, edited, moved, added, matched = set(), set(), set(), set(), set()
    for image in new:
        earlier = by_pixels.get(image.pixels) or by_name.get((image.name, image.labels))
        if earlier is None:
            added.add(image.name)
            continue
        matched.add(earlier.name)
        if earlier.pixels != image.pixels:
            edited.add(image.name)
        elif earlier.labels != image.labels:
            relabelled.add(image.name)
        else:
            moved.add(image.name)
    count_before, count_now = (len({image.name for image in images}) for images in (before, now))
    _require_same_data(count_now - len(added), min(count_before, count_now), dataset, folder)
    return {
        "images were added": added,
        "images were removed": {image.name for image in gone} - matched,
        "images were edited": edited,
        "the labels of images have changed": relabelled,
        "images have moved to another split": moved,
    }


def _unmatched(images: Sequence[DataImage], others: Sequence[DataImage]) -> list[DataImage]:
    """The images that have no equal among the others, names apart."""
    remaining = Counter(image[1:] for image in others)
    unmatched = []
    for image in images:
        remaining[image[1:]] -= 1
        if remaining[image[1:]] < 0:
            unmatched.append(image)
    return unmatched


def _require_same_data(shared: int, smaller_count: int, dataset: Dataset, folder: Path) -> None:
    """Data may grow or shrink by any amount, but most of the smaller of the two sets must be in the larger."""
    if 2 * shared < smaller_count:
        cause = (
            f"is not the data that {folder} was trained on: {'few' if shared else 'none'} of the images are the same"
        )
        remedy = (
            f"To fine-tune that model on it, replace --resume by --from {shlex.quote(str(folder))} and choose another "
            "--out. To resume, name the run's data with --data FOLDER."
        )
        raise InputError(cause, remedy, dataset.root)


def _reopen_format1(state: RunState, plan: Plan, folder: Path) -> tuple[Plan, Dataset, _Changes]:
    """Unchanged data is split again as it was. Otherwise, the sides that the checkpoint tells are kept."""
    dataset = open_dataset(plan.data, task=plan.task)
    before, now = state.format1_checksums, format1.current_checksums(dataset)
    if not before or before == now:
        return plan.model_copy(update={"history": None}), dataset, {}
    if set(before.values()).isdisjoint(now.values()):
        _require_same_data(0, 1, dataset, folder)
    if plan.history is None and "val" not in dataset.found and len(now) > len(before):
        plan = plan.model_copy(update={"history": format1.history_of_all(before)})
    with keeping_sides(plan.history):
        dataset = open_dataset(plan.data, task=plan.task)
    if plan.history is not None and Counter(before.values()) == Counter(now.values()):
        return plan, dataset, {}
    changes = {
        "files were added": now.keys() - before.keys(),
        "files were removed": before.keys() - now.keys(),
        "files have changed": {name for name in before.keys() & now.keys() if before[name] != now[name]},
    }
    return plan, dataset, changes


def _require_same_classes_and_bands(plan: Plan, dataset: Dataset) -> None:
    found, spec = dataset.schema, dataset.survey.input
    remedy = "Restore the data, or start a new run from these weights with --from."
    if found.raw_values().tolist() != plan.labels.raw_values().tolist():
        cause = (
            f"has the mask values {found.raw_values().tolist()}, and the run had {plan.labels.raw_values().tolist()}"
        )
        raise InputError(cause, remedy, dataset.root)
    if (spec.channels, spec.dtype) != (plan.input.channels, plan.input.dtype):
        cause = (
            f"has {spec.channels} bands of {spec.dtype}, and the run had {plan.input.channels} of {plan.input.dtype}"
        )
        raise InputError(cause, remedy, dataset.root)
    if found.names != plan.labels.names and sorted(found.names) == sorted(plan.labels.names):
        raise InputError(f"has the classes {found.names}, and the run had {plan.labels.names}", remedy, dataset.root)
