"""`anysize train`."""

import time
from collections import ChainMap
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anysize.api.checking import understand
from anysize.api.loading import model_folder
from anysize.api.model import Model, load
from anysize.api.probing import add_module_to_request, wrap
from anysize.api.sources import PathLike, as_path, flags_and_overrides, is_recipe, read_source, starting_from
from anysize.cluster.group import Group
from anysize.cluster.joining import joined
from anysize.cluster.seats import find_seat, is_launched
from anysize.data.dataset import Dataset
from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.models.custom import use_module
from anysize.models.network import Network
from anysize.plan.files import PLAN_FILE, network_for, read_yaml
from anysize.plan.keys import Overrides, merged
from anysize.plan.plan import Plan
from anysize.plan.planner import Request
from anysize.plan.shareable import LOCAL, shareable
from anysize.progress import say
from anysize.report.diagnosis import diagnose_run, missed_class_findings
from anysize.report.page import write_run_report
from anysize.report.text import finding_lines, run_text
from anysize.training import data_changes, resuming, run
from anysize.training.launch import leading
from anysize.training.loop import Trainer
from anysize.training.signals import delivered_signals
from anysize.training.state import DataImage, RunState
from anysize.training.transfer import transfer_weights


def train(
    source: PathLike,
    *,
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
    set: Overrides = None,
    started: float | None = None,
) -> Model:
    """Train a model, and return it with its best weights.

    Args:
        source: A data folder, a plan file, or a config of mmsegmentation or maskrcnn-benchmark.
        data: The data folder, in place of the one that a plan or a config names.
        task: Settles data that could serve several tasks.
        model: `HEAD` or `HEAD-BACKBONE`, as `models` lists them. By default it is chosen from the data.
            Or a module of your own, which is trained in place.
        out: The run's folder. By default, a new one under `runs`.
        minutes: The budget, or else `steps` or `epochs`. Minutes bound the whole call, validation included.
        start_from: A model folder to fine-tune (`--from`). Its classes and bands may differ from the data's.
        pretrained: False starts the backbone from random weights, and downloads nothing.
        adversarial: Train Mask R-CNN against a mask and a box discriminator.
        resume: Continue the run in `out`, or start it if there is none.
        devices: How many processes train together on each machine, each on a GPU of its own if there are GPUs.
        nodes: How many machines train together. Under torchrun or SLURM, both counts are found, and every process
            makes this call and gets the model.
        set: Any keys of the plan, as `{"data.ignore": 11}` or `["data.ignore=11"]`.
        started: The `time.monotonic()` from which `minutes` are counted, if that is before this call.
    """
    started = started or time.monotonic()
    flags = {"minutes": minutes, "steps": steps, "epochs": epochs, "seed": seed, "device": device}
    flags |= {"devices": devices, "nodes": nodes, "adversarial": adversarial or None}
    overrides = flags_and_overrides({"task": task} | {f"train.{key}": value for key, value in flags.items()}, set)
    module, model = (wrap(model), None) if isinstance(model, nn.Module) else (None, model)
    path = as_path(source)
    if resume and out is None and (path / run.CHECKPOINT_FILE).exists():
        out = path
    name = path.stem if is_recipe(path) else path.resolve().name
    place = None if out is None else as_path(out)
    purpose = path, place, data, model, start_from, pretrained, resume, overrides
    stored = (place or run.default_folder(name, resume=True)) if resume else None
    with use_module(module, wrap), delivered_signals(), joined(*_counts(overrides, path, stored), purpose) as group:
        if group.rank:
            return _model_of(*group.follow())
        if group.size > 1 or is_launched():
            overrides = merged(overrides, {"train": {"devices": group.seat.devices, "nodes": group.seat.nodes}})
        with run.claimed_run(place, name, resume=resume) as folder:
            if (folder / run.CHECKPOINT_FILE).exists():
                if (moved := data or _named_data(path, folder, overrides)) is not None:
                    overrides = merged(overrides, {"data": {"path": str(as_path(moved).resolve())}})
                trained = _resume(Request(overrides=overrides, model=model), group, folder, started)
            else:
                recipe = read_source(source, data, overrides)
                if start_from is not None:
                    start_from = model_folder(start_from)
                    recipe = starting_from(recipe, start_from)
                    overrides = merged(overrides, {"train": {"start_from": str(start_from.resolve())}})
                request = add_module_to_request(Request(recipe, overrides, model, pretrained), module)
                trained = _start(request, group, folder, started)
        group.finish((trained.plan, trained.network.state_dict(), folder))
        return trained


def _counts(overrides: dict[str, Any], source: Path, stored: Path | None) -> tuple[int | None, int | None]:
    """The devices and nodes that must meet before anything else, since only the first of them may touch the run.

    Processes of this machine alone are started later, once the data has proved usable.
    """
    sections = [overrides.get("train")]
    if not is_launched():
        if stored is not None and (stored / run.CHECKPOINT_FILE).exists():
            sections.append(dict(run.read_checkpoint(stored)[1].train))
        elif is_recipe(source) and source.suffix.lower() != ".py":
            with suppress(InputError):  # it may be another project's config; reading it properly will tell
                sections.append(read_yaml(source).get("train"))
    asked = ChainMap(*(section for section in sections if isinstance(section, dict)))
    counts = asked.get("devices"), asked.get("nodes")
    return counts if is_launched() or find_seat(*counts).address else (1, 1)


def _named_data(source: Path, folder: Path, overrides: dict[str, Any]) -> Path | None:
    """The data that `source` stands for, when the run in `folder` is resumed. None leaves it to the run."""
    if not is_recipe(source):
        return None if source.resolve() == folder.resolve() else source
    if "path" in overrides.get("data", {}) or source.resolve() == (folder / PLAN_FILE).resolve():
        return None
    try:
        named = as_path(read_source(source, None, overrides).settings["data"]["path"])
    except InputError:  # It names no data, or data that has moved since.
        return None
    return named if named.exists() else None


def _model_of(plan: Plan, weights: dict[str, Tensor], folder: Path) -> Model:
    network = network_for(plan)
    network.load_state_dict(weights)
    return Model(plan, network, folder)


def _start(request: Request, group: Group, folder: Path, started: float) -> Model:
    checked, state = understand(request), RunState()
    say(f"{checked}\n")
    network = _first_weights(checked.plan)
    plan = data_changes.record_data(state, checked.plan, DataImage.list_of(checked.dataset))
    return _run(plan, checked.dataset, network, group, folder, state, started)


def _first_weights(plan: Plan) -> Network:
    if plan.train.start_from == LOCAL:
        cause = "the plan was fine-tuned from a model on another machine, and does not say where that model lies"
        raise InputError(cause, "Name it with --from MODEL, or do without it with --set train.start_from=none.")
    if plan.model.pretrained == LOCAL:
        cause = "the plan started from a file of pretrained weights, and does not say where that file lies"
        raise InputError(cause, "Name it with --set model.pretrained=FILE, or do without it with --no-pretrained.")
    torch.manual_seed(plan.train.seed)
    network = network_for(plan)
    if plan.train.start_from is not None:
        say(transfer_weights(network, plan, as_path(plan.train.start_from)))
    elif plan.model.pretrained is not None:
        network.backbone.load_pretrained(plan.model.pretrained)
    return network


def _resume(request: Request, group: Group, folder: Path, started: float) -> Model:
    tensors, stored, state = run.read_checkpoint(folder)
    plan = resuming.resumed_plan(stored, request)
    resuming.apply_new_budget(state, stored, plan)
    is_complete = state.finished and (folder / run.REPORT_FILE).exists()
    further = "To train it further, give a larger --minutes, --steps or --epochs."
    if plan.data.path == stored.data.path and not as_path(plan.data.path or ".").exists():
        remedy = "If it has moved, add --data FOLDER."
        if not is_complete:
            raise InputError("the run's data is no longer there", remedy, plan.data.path)
        say(f"{folder} is finished, and its data is no longer at {plan.data.path}. {remedy} {further}")
        return load(folder)
    plan, dataset, changes = data_changes.reopen_data(state, plan, folder)
    if is_complete and not changes:
        say(f"{folder} is finished. {further}")
        return load(folder)
    for line in finding_lines(changes):
        say(line)
    if changes and (renewal := resuming.renew_spent_budget(state, plan, dataset)):
        say(renewal)
    say(f"Resuming {folder} at step {state.step}.")
    dataset.findings.extend(changes)
    plan = resuming.with_views_for_budget(plan, stored, dataset)
    return _run(plan, dataset, network_for(plan), group, folder, state, started, tensors)


def _run(
    plan: Plan,
    dataset: Dataset,
    network: Network,
    group: Group,
    folder: Path,
    state: RunState,
    started: float,
    saved: dict[str, Tensor] | None = None,
) -> Model:
    dataset = _without_known_test_images(dataset, plan)
    with leading(plan, folder if saved else None, group, folder) as team:
        trainer = Trainer(plan, dataset, network, team, folder, state, started)
        if saved:
            trainer.update.restore(saved)
            saved.clear()
        scores = trainer.train()
    missed = missed_class_findings(scores.validation, "validation")
    if scores.test is not None:
        missed += missed_class_findings(scores.test, "test")
    failure = diagnose_run(scores, trainer.plan, dataset, state)
    shared, findings = shareable(trainer.plan, missed + trainer.findings + dataset.findings, dataset.root)
    write_run_report(folder / run.REPORT_FILE, folder.resolve().name, shared, scores, findings, state, failure)
    say(f"\n{run_text(scores, plan.bound_task().score_name, state, missed)}")
    say(f"\nModel: {folder}\nReport: {folder / run.REPORT_FILE}")
    if failure is not None:
        say(f"\n{failure}")
    return Model(trainer.plan, network, folder)


def _without_known_test_images(dataset: Dataset, plan: Plan) -> Dataset:
    """A test score is independent only on images that neither trained nor chose these or the starting weights."""
    if plan.history is None:
        return dataset
    uses = list(zip(dataset.test, plan.history.look_up(dataset.test), strict=True))
    known = tuple(record.name for record, use in uses if use.is_known)
    if not known:
        return dataset
    message = f"The test split has {count(len(known), 'image')} that training or validation used. They are not scored."
    findings = [Finding("warning", message, known)]
    say("\n".join(finding_lines(findings)))
    unseen = [record for record, use in uses if not use.is_known]
    return replace(dataset, test=unseen, findings=dataset.findings + findings)
