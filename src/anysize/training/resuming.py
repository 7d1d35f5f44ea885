"""Resuming a run: which settings may change, what has changed in its data, and how much budget is left."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anysize.data.dataset import Dataset
from anysize.data.groups.leaks import LeakWarning
from anysize.data.history import ImageHistory
from anysize.data.inputs import adopt_input
from anysize.data.open import open_dataset
from anysize.data.sampling import Sampler
from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.geometry import Window
from anysize.models.registry import parse_model_name
from anysize.plan.keys import BUDGETS, flatten_keys, merge_settings, validate_settings
from anysize.plan.plan import Plan
from anysize.plan.request import Request
from anysize.plan.rules.base import measure_budget
from anysize.plan.rules.foundation import choose_view_count, is_foundation
from anysize.training import format1
from anysize.training.state import DataImage, RunState, budget_steps, list_images

_Changes = dict[str, set[str]]
"""File names, by a description of what has happened to them."""


_CHANGEABLE_KEYS = (
    *(f"train.{name}" for name in BUDGETS),
    "data.path",
    "data.skip_unusable",
    "data.unlabelled",
    "train.start_from",
    "train.device",
    "train.devices",
    "train.nodes",
    "train.accumulate",
    "train.precision",
    "train.patience",
    "train.cache.views",
    "train.checkpointing",
    "train.validate_every",
    "train.checkpoint_every",
)


def make_resumed_plan(stored: Plan, request: Request) -> Plan:
    """Return the stored plan with the requested changes. Those that would make it another run are refused."""
    remedy = "Leave that option out, or start a new run from these weights with --from."
    if request.model is not None and parse_model_name(request.model).name != stored.model.name:
        raise InputError(f"the run trains {stored.model.name}, and cannot resume as {request.model}", remedy)
    plan = validate_settings(Plan, merge_settings(stored.model_dump(), request.overrides))
    if _budget(plan) != _budget(stored) and "train.patience" not in flatten_keys(request.overrides):
        # Otherwise a run that ended on a plateau could never be trained further.
        plan = plan.model_copy(update={"train": plan.train.model_copy(update={"patience": None})})
    before, after = flatten_keys(stored.model_dump(mode="json")), flatten_keys(plan.model_dump(mode="json"))
    for key in sorted(before.keys() | after.keys()):
        if key not in _CHANGEABLE_KEYS and not _is_same_value(before.get(key), after.get(key)):
            raise InputError(f"the run has {key} = {before.get(key)}, and cannot resume with {after.get(key)}", remedy)
    stored_batches, batches = (train.accumulate * train.processes for train in (stored.train, plan.train))
    if stored_batches != batches:
        cause = (
            f"a step of the run has {stored_batches} batches (train.accumulate x devices x nodes), "
            f"and cannot resume with {batches}"
        )
        raise InputError(cause, "Keep that product with --devices, --nodes and --set train.accumulate=N.")
    return plan


def _budget(plan: Plan) -> tuple[float | None, ...]:
    return plan.train.minutes, plan.train.steps, plan.train.epochs


def with_views_for_budget(plan: Plan, stored: Plan, dataset: Dataset) -> Plan:
    """Return the plan with more cached views for a larger budget, unless the user set their number."""
    cache = plan.train.cache
    is_automatic = plan.is_automatic("train.cache.views") and is_foundation(plan.model)
    if cache is None or not is_automatic or cache != stored.train.cache or _budget(plan) == _budget(stored):
        return plan
    sizes = [plan.data.working_size(record.rescaled_size) for record in dataset.splits["train"]]
    choice = choose_view_count(plan.model, plan.train, plan.augment.crop, sizes, measure_budget(plan.train))
    if choice.value <= cache.views:
        return plan
    train = plan.train.model_copy(update={"cache": cache.model_copy(update={"views": choice.value})})
    return plan.model_copy(update={"train": train, "reasons": plan.reasons | {"train.cache.views": choice.reason}})


def _is_same_value(stored: Any, requested: Any) -> bool:
    # The options of a model's parts are not validated yet, and YAML reads 1e-3 as text.
    try:
        return bool(stored == requested or float(stored) == float(requested))
    except (TypeError, ValueError):
        return False


def apply_new_budget(state: RunState, stored: Plan, plan: Plan) -> None:
    """If the budget has changed, recompute the run's progress against the new one."""
    if _budget(stored) != _budget(plan):
        state.finished = False
        _recompute_progress(state, plan)


def _recompute_progress(state: RunState, plan: Plan) -> None:
    # For a budget in steps, the trainer derives the progress from the step.
    minutes = plan.train.minutes
    state.done = min(state.seconds / (60 * minutes + state.budget_from_seconds), 1) if minutes else 0
    state.validated_at = min(state.validated_at, state.done)


def renew_spent_budget(state: RunState, plan: Plan, dataset: Dataset) -> str | None:
    """Give a run whose data has changed its budget again if none is left, and return a sentence that says so."""
    train = plan.train
    steps = budget_steps(plan, Sampler(dataset, plan.data, plan.augment, plan.input, train.seed).epoch_length)
    if state.done < 1 and not (steps and state.step >= state.budget_from_step + steps):
        return None
    state.finished, state.budget_from_step, state.budget_from_seconds = False, state.step, state.seconds
    _recompute_progress(state, plan)
    amount = f"{steps:,} more steps" if steps else f"up to {train.minutes:g} more minutes"
    return f"The run had spent its budget, so it gets the same again for the changed data: {amount}."


def record_data(state: RunState, plan: Plan, dataset: Dataset, images: list[DataImage] | None = None) -> Plan:
    """Store the dataset's `images` in `state`, and return the plan with them added to its history."""
    images = images or list_images(dataset)
    state.images, state.format1_checksums = images, {}
    leaks = [finding.related_to_training for finding in dataset.findings if isinstance(finding, LeakWarning)]
    scored = [*dataset.splits["val"], *dataset.test]
    related = [record for record in scored if any(record.name in names for names in leaks)]
    history = (plan.history or ImageHistory()).add((image.use for image in images), related)
    return plan.model_copy(update={"history": history})


def reopen_data(state: RunState, plan: Plan, folder: Path) -> tuple[Plan, Dataset, list[Finding]]:
    """Open and record the data of the run in `folder`. The findings name what has changed. Other data is refused.

    After a change the earlier scores are set aside, since they are not comparable with scores on the current data.
    """
    if state.images:
        splits = {image.name: image.split for image in state.images if image.region is None and image.split != "buffer"}
        dataset = open_dataset(plan.data, task=plan.task, history=plan.history, split_by_name=splits)
        images = list_images(dataset)
        changes = _compare_images(state.images, images, dataset, folder)
    else:
        plan, dataset, changes = _reopen_format1(state, plan, folder)
        images = list_images(dataset)
    _require_same_classes_and_channels(plan, dataset)
    dataset = adopt_input(dataset, plan.input)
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
    return record_data(state, plan, dataset, images), dataset, findings


def _rename_part(part: dict[str, Window], before: Sequence[DataImage], now: Sequence[DataImage]) -> dict[str, Window]:
    """Return the part of the validation split that is scored, under the names that its images have now."""
    new_names = {image.pixels: image.name for image in now}
    unchanged = {(image.name, image.pixels) for image in now}
    renamed = {image.name: new_names[image.pixels] for image in before if (image.name, image.pixels) not in unchanged}
    return {renamed.get(name, name): region for name, region in part.items()}


def _compare_images(before: Sequence[DataImage], now: Sequence[DataImage], dataset: Dataset, folder: Path) -> _Changes:
    """Name the changed images. Two images are the same one if they have equal pixels, or else equal name and labels."""
    removed, new = _find_unmatched(before, now), _find_unmatched(now, before)
    by_pixels = {image.pixels: image for image in removed}
    by_name = {(image.name, image.labels): image for image in removed}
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
        "images were removed": {image.name for image in removed} - matched,
        "images were edited": edited,
        "the labels of images have changed": relabelled,
        "images have moved to another split": moved,
    }


def _find_unmatched(images: Sequence[DataImage], others: Sequence[DataImage]) -> list[DataImage]:
    """Return the images that have no equal among the others. Their names are not compared."""
    remaining = Counter(image._replace(name="") for image in others)
    unmatched = []
    for image in images:
        key = image._replace(name="")
        remaining[key] -= 1
        if remaining[key] < 0:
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
    """Open the data of a format 1 run. If it has changed, the images stay in the splits that the checkpoint shows."""
    dataset = open_dataset(plan.data, task=plan.task)
    before, now = state.format1_checksums, format1.current_checksums(dataset)
    if not before or before == now:
        return plan.model_copy(update={"history": None}), dataset, {}
    if set(before.values()).isdisjoint(now.values()):
        _require_same_data(0, len(before), dataset, folder)
    if plan.history is None and "val" not in dataset.found and len(now) > len(before):
        plan = plan.model_copy(update={"history": format1.history_of_all(before)})
    dataset = open_dataset(plan.data, task=plan.task, history=plan.history)
    if plan.history is not None and Counter(before.values()) == Counter(now.values()):
        return plan, dataset, {}
    changes = {
        "files were added": now.keys() - before.keys(),
        "files were removed": before.keys() - now.keys(),
        "files have changed": {name for name in before.keys() & now.keys() if before[name] != now[name]},
    }
    return plan, dataset, changes


def _require_same_classes_and_channels(plan: Plan, dataset: Dataset) -> None:
    found, spec = dataset.schema, dataset.survey.input
    remedy = "Restore the data, or start a new run from these weights with --from."
    values, stored_values = found.raw_values().tolist(), plan.labels.raw_values().tolist()
    if values != stored_values:
        raise InputError(f"has the mask values {values}, and the run had {stored_values}", remedy, dataset.root)
    kinds = {(spec.channels, spec.dtype)}
    if not plan.input.levels:
        # Format 1 ignored the bands' scale, and one colour image made a grey dataset RGB.
        stored_types = {image.sample.dtype.name for image in dataset.survey.examples}
        kinds |= {(bands, dtype) for bands in (spec.channels, 3 if spec.channels == 1 else 0) for dtype in stored_types}
    if (plan.input.channels, plan.input.dtype) not in kinds:
        cause = (
            f"has {spec.channels} bands of {spec.dtype}, and the run had {plan.input.channels} of {plan.input.dtype}"
        )
        raise InputError(cause, remedy, dataset.root)
    if found.names != plan.labels.names and sorted(found.names) == sorted(plan.labels.names):
        raise InputError(f"has the classes {found.names}, and the run had {plan.labels.names}", remedy, dataset.root)
