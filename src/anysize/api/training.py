"""`anysize train`: starting or resuming a run, training it on all ranks, and writing its report."""

import os
import time
from collections import ChainMap
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from anysize.api.arguments import PathLike, as_path, inherit_architecture, is_recipe, make_recipe, merge_flags
from anysize.api.arrays import ARRAYS_FOLDER, Arrays, collect_arrays
from anysize.api.checking import read_and_plan
from anysize.api.folds import CrossValidator, FoldSchedule, check_fold_count, keep_folder_free, read_schedule
from anysize.api.loading import locate_model
from anysize.api.model import Model, load
from anysize.api.probing import add_module_to_request, wrap
from anysize.api.runs import PreparedRun, end_runs, train_on_other_rank, train_run
from anysize.data.dataset import Dataset
from anysize.distributed.launch import join_job
from anysize.distributed.ranks import RankInfo, find_rank, is_launched
from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.models.custom import Wrapped, use_module
from anysize.plan.files import PLAN_FILE, build_plan_network, read_yaml
from anysize.plan.keys import Overrides, merge_settings
from anysize.plan.plan import Plan
from anysize.plan.request import Request
from anysize.plan.shareable import remove_local_paths
from anysize.progress import say
from anysize.report.diagnosis import diagnose_run, missed_class_findings
from anysize.report.html import write_run_report
from anysize.report.text import format_findings, format_run
from anysize.training import resuming, run
from anysize.training.device_check import find_fallback
from anysize.training.signals import deliver_postponed_signal
from anysize.training.state import RunState
from anysize.training.transfer import initialise_network


@dataclass(frozen=True)
class _Arguments:
    """The arguments of `train` that say what is trained. `overrides` includes the flags, as keys of the plan."""

    source: Path
    data: PathLike | None
    model: str | None
    start_from: PathLike | None
    pretrained: bool
    overrides: dict[str, Any]
    folds: int | None


def train(
    source: PathLike | Arrays,
    labels: Arrays | None = None,
    *,
    validation: tuple[Arrays, Arrays] | None = None,
    data: PathLike | None = None,
    task: str | None = None,
    model: str | nn.Module | None = None,
    out: PathLike | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    start_from: PathLike | None = None,
    pretrained: bool = True,
    adversarial: bool = False,
    resume: bool = False,
    seed: int | None = None,
    device: str | None = None,
    devices: int | None = None,
    nodes: int | None = None,
    folds: int | None = None,
    axes: str | None = None,
    bands: str | Sequence[str | int] | None = None,
    pixel_size: str | None = None,
    set: Overrides = None,
    started: float | None = None,
) -> Model:
    """Train a model, and return it with its best weights.

    Args:
        source: A data folder, a plan file, or a config of mmsegmentation or maskrcnn-benchmark.
            Or a list of images, as NumPy arrays or PIL images. They are copied to the run's folder while it trains.
        labels: For a list of images, the mask of classes or of object ids of each, or its keypoints.
        validation: For a list of images, the (images, labels) to validate on. By default, a part is held out.
        data: The data folder, in place of the one that a plan or a config names.
        task: `semantic`, `instance` or `keypoints`, if the labels support more than one.
        model: `HEAD` or `HEAD-BACKBONE`, as `models` lists them. By default it is chosen from the data.
            Or a module of your own, which is trained in place.
        out: The run's folder. By default, a new one under `runs`.
        minutes: The budget, or else `steps` or `epochs`. Minutes bound the whole call, validation included.
        start_from: A model folder to fine-tune (`--from`). Its classes and channels may differ from the data's.
        pretrained: False starts the backbone from random weights, and downloads nothing.
        adversarial: Train Mask R-CNN against a mask and a box discriminator.
        resume: Continue the run in `out`, or start it if there is none.
        devices: How many processes train together on each machine, with one GPU each if there are GPUs.
        nodes: How many machines train together. Under torchrun or SLURM, both counts are found, and every process
            makes this call and gets the model.
        folds: Also cross-validate with this many folds of whole sources. The model and those of the folds share the
            budget equally. The scores are in the run's report and in its `cross_validation.json`.
        axes: The axes of the arrays, such as `ZYX`, or of the image files in place of those that they declare.
        bands: The bands to train on, by name or by number, counting from 1.
        pixel_size: The size of a pixel, such as `0.65um` or `0.5m`, in place of the one that the files declare.
        set: Any keys of the plan, as `{"data.ignore": 11}` or `["data.ignore=11"]`.
        started: The `time.monotonic()` from which `minutes` are counted, if that is before this call.
    """
    started = started or time.monotonic()
    check_fold_count(folds)
    flags = {"minutes": minutes, "steps": steps, "epochs": epochs, "seed": seed, "device": device}
    flags |= {"devices": devices, "nodes": nodes, "adversarial": adversarial or None}
    arrays = collect_arrays(source, labels, validation, axes, task)
    data_flags = {
        "task": task,
        "data.axes": None if arrays else axes,
        "data.bands": bands,
        "data.pixel_size": pixel_size,
    }
    overrides = merge_flags(data_flags | {f"train.{key}": value for key, value in flags.items()}, set)
    module = None
    if isinstance(model, nn.Module):
        module, model = wrap(model), None
    path = as_path(source) if isinstance(source, str | os.PathLike) else Path("arrays")
    if arrays and data is not None:
        raise InputError("arrays are given, and `data` names other data", "Pass only one of them.")
    arguments = _Arguments(path, data, model, start_from, pretrained, overrides, folds)
    if resume and out is None and not arrays and (path / run.CHECKPOINT_FILE).exists():
        out = path
    name = path.stem if arrays or is_recipe(path) else path.resolve().name
    out_folder = None if out is None else as_path(out)
    resumed = (out_folder or run.default_folder(name, resume=True)) if resume else None
    devices, nodes = _initial_process_counts(arguments, resumed)
    job = join_job(devices, nodes, _run_other_rank, (arguments, out_folder, resume))
    with use_module(module, wrap), deliver_postponed_signal(), job as world:
        if not world.is_main:
            return _run_other_rank(world)
        if world.size > 1 or is_launched():
            counts = {"train": {"devices": world.info.devices, "nodes": world.info.nodes}}
            arguments = replace(arguments, overrides=merge_settings(overrides, counts))
        with run.lock_run_folder(out_folder, name, resume=resume) as folder, ExitStack() as stack:
            if arrays:
                arguments = replace(arguments, source=stack.enter_context(arrays.write(folder)))
            if (folder / run.CHECKPOINT_FILE).exists():
                schedule = read_schedule(folder, folds, arguments.overrides)
                prepared = _prepare_resumed_run(arguments, folder, schedule)
            else:
                stack.enter_context(keep_folder_free(folder))
                prepared, schedule = _prepare_run(arguments, module)
            if prepared is None:
                end_runs(world)
                trained = load(folder)
            else:
                validator = None if schedule is None else CrossValidator(schedule, prepared, folder, started)
                trained = _train_and_report(world, prepared, folder, started, validator)
        if world.size > 1:
            weights = {key: tensor.cpu() for key, tensor in trained.network.state_dict().items()}
            world.broadcast((trained.plan, weights, folder))
        return trained


def _initial_process_counts(arguments: _Arguments, resumed: Path | None) -> tuple[int | None, int | None]:
    """Return the devices and nodes to connect with before the data is read.

    Processes that are already running must connect first, because only rank 0 may write the run's folder.
    If anysize starts all processes itself, the result is (1, 1), and they are started once the data has been checked.
    """
    sections = [arguments.overrides.get("train")]
    if not is_launched():
        if resumed is not None and (resumed / run.CHECKPOINT_FILE).exists():
            sections.append(dict(run.read_checkpoint(resumed)[1].train))
        elif is_recipe(arguments.source) and arguments.source.suffix.lower() != ".py":
            with suppress(InputError):  # It may be another project's config, which is read and checked later.
                sections.append(read_yaml(arguments.source).get("train"))
    requested = ChainMap(*(section for section in sections if isinstance(section, dict)))
    counts = requested.get("devices"), requested.get("nodes")
    return counts if is_launched() or find_rank(*counts).address else (1, 1)


def _prepare_run(arguments: _Arguments, module: Wrapped | None) -> tuple[PreparedRun, FoldSchedule | None]:
    """Read the data, make the plan and build the network of a new run."""
    overrides = arguments.overrides
    recipe = make_recipe(arguments.source, arguments.data, overrides, arguments.model)
    if arguments.start_from is not None:
        start_from = locate_model(arguments.start_from)
        recipe = inherit_architecture(recipe, start_from)
        overrides = merge_settings(overrides, {"train": {"start_from": str(start_from.resolve())}})
    request = add_module_to_request(Request(recipe, overrides, arguments.model, arguments.pretrained), module)
    schedule = None if arguments.folds is None else FoldSchedule.divide(arguments.folds, request.get_train_settings())
    if schedule is not None:
        request = replace(request, overrides=merge_settings(request.overrides, {"train": schedule.share}))
    checked = read_and_plan(request)
    if fallback := find_fallback(checked.plan):
        checked = read_and_plan(replace(request, overrides=merge_settings(request.overrides, fallback)))
    say(f"{checked}\n")
    network, state = initialise_network(checked.plan), RunState()
    plan = resuming.record_data(state, checked.plan, checked.dataset)
    return PreparedRun(plan, checked.dataset, network, state), schedule and schedule.start_from(checked.plan)


def _prepare_resumed_run(arguments: _Arguments, folder: Path, schedule: FoldSchedule | None) -> PreparedRun | None:
    """Read the checkpoint and the data of the run in `folder`. Return None if it has nothing left to do."""
    overrides = merge_settings(arguments.overrides, {"train": schedule.share} if schedule else {})
    data = arguments.data or _find_data_argument(arguments, folder)
    if data is not None:
        overrides = merge_settings(overrides, {"data": {"path": str(as_path(data).resolve())}})
    checkpoint, stored, state = run.read_checkpoint(folder)
    plan = resuming.make_resumed_plan(stored, Request(overrides=overrides, model=arguments.model))
    resuming.apply_new_budget(state, stored, plan)
    is_complete = state.finished and (folder / run.REPORT_FILE).exists() and (not schedule or schedule.is_finished)
    hint = "To train it further, give a larger --minutes, --steps or --epochs."
    if plan.data.path == stored.data.path and not as_path(plan.data.path or ".").exists():
        remedy = "If it has moved, add --data FOLDER."
        if Path(plan.data.path or ".").name == ARRAYS_FOLDER:
            remedy = "It was trained on arrays: pass them to anysize.train again, with this `out` and resume=True."
        if not is_complete:
            raise InputError("the run's data is no longer there", remedy, plan.data.path)
        say(f"{folder} is finished, and its data is no longer at {plan.data.path}. {remedy} {hint}")
        return None
    plan, dataset, changes = resuming.reopen_data(state, plan, folder)
    if is_complete and not changes:
        say(f"{folder} is finished. {hint}")
        return None
    for line in format_findings(changes):
        say(line)
    if changes and (renewal := resuming.renew_spent_budget(state, plan, dataset)):
        say(renewal)
    if fallback := find_fallback(plan):
        plan = Plan.model_validate(merge_settings(plan.model_dump(), fallback))
    say(f"Resuming {folder} at step {state.step}.")
    dataset.findings.extend(changes)
    plan = resuming.with_views_for_budget(plan, stored, dataset)
    return PreparedRun(plan, dataset, build_plan_network(plan), state, checkpoint)


def _find_data_argument(arguments: _Arguments, folder: Path) -> Path | None:
    """Return the data that the first argument names when the run in `folder` is resumed. None keeps the run's data."""
    source = arguments.source
    if not is_recipe(source):
        return None if source.resolve() == folder.resolve() else source
    if "path" in arguments.overrides.get("data", {}) or source.resolve() == (folder / PLAN_FILE).resolve():
        return None
    try:
        named = as_path(make_recipe(source, None, arguments.overrides, arguments.model).settings["data"]["path"])
    except InputError:  # It names no data, or data that has moved since.
        return None
    return named if named.exists() else None


def _train_and_report(
    world: World, prepared: PreparedRun, folder: Path, started: float, validator: CrossValidator | None
) -> Model:
    """Train as rank 0, while the other ranks run `train_on_other_rank`, and write the report."""
    plan, network, state = prepared.plan, prepared.network, prepared.state
    if world.size < plan.train.processes:
        RankInfo(devices=plan.train.devices).pick_device(plan.train.device)  # Refuse too few GPUs before starting.
        with join_job(plan.train.devices, plan.train.nodes, train_on_other_rank) as local_world:
            return _train_and_report(local_world, prepared, folder, started, validator)
    dataset = _drop_known_test_images(prepared.dataset, plan)
    if world.size > 1:
        machines = f" on {plan.train.nodes} machines" if plan.train.nodes > 1 else ""
        say(f"Training in {world.size} processes{machines}.")
    prepared = replace(prepared, dataset=dataset)
    if validator is None:
        (plan, scores, found), folds = train_run(world, prepared, folder, started), None
    else:
        (plan, scores, found), folds = validator.train(world, prepared)
    end_runs(world)

    missed = missed_class_findings(scores.validation, "validation")
    if scores.test is not None:
        missed += missed_class_findings(scores.test, "test")
    failure = diagnose_run(scores, plan, dataset, state)
    findings = missed + found + (folds.findings if folds else []) + dataset.findings
    shared_plan, findings = remove_local_paths(plan, findings, dataset.root)
    write_run_report(
        folder / run.REPORT_FILE,
        folder.resolve().name,
        shared_plan,
        scores,
        findings,
        state,
        failure,
        cross_validation=folds,
    )
    say(f"\n{format_run(scores, plan.get_task().score_name, state, missed)}")
    if folds is not None:
        say(f"\n{folds}")
    say(f"\nModel: {folder}\nReport: {folder / run.REPORT_FILE}")
    if failure is not None:
        say(f"\n{failure}")
    return Model(plan, network, folder)


def _run_other_rank(world: World) -> Model:
    """Take part in `train` on a rank other than 0, and return the same model as rank 0 does."""
    train_on_other_rank(world)
    plan, weights, folder = world.broadcast()
    network = build_plan_network(plan)
    network.load_state_dict(weights)
    return Model(plan, network, folder)


def _drop_known_test_images(dataset: Dataset, plan: Plan) -> Dataset:
    """Leave out the test images that this run, or the model that it started from, trained or validated on."""
    if plan.history is None:
        return dataset
    uses = list(zip(dataset.test, plan.history.look_up(dataset.test), strict=True))
    known = tuple(record.name for record, use in uses if use.is_known)
    if not known:
        return dataset
    message = f"The test split has {count(len(known), 'image')} that training or validation used. They are not scored."
    findings = [Finding("warning", message, known)]
    say("\n".join(format_findings(findings)))
    unseen = [record for record, use in uses if not use.is_known]
    return replace(dataset, test=unseen, findings=dataset.findings + findings)
