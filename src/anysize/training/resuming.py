"""The settings and the budget with which a run goes on."""

import math
from typing import Any

from anysize.data.dataset import Dataset
from anysize.data.sampling import Sampler
from anysize.errors import InputError
from anysize.models.catalogue import named_model
from anysize.plan.foundation import choose_view_count, is_foundation
from anysize.plan.keys import BUDGETS, dotted, merged, validated
from anysize.plan.means import measure_means
from anysize.plan.plan import Plan
from anysize.plan.planner import Request
from anysize.training.state import RunState

_BUDGET = tuple(f"train.{name}" for name in BUDGETS)
_MAY_CHANGE = (
    *_BUDGET,
    "data.path",
    "data.skip_unusable",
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


def resumed_plan(stored: Plan, request: Request) -> Plan:
    """The run's own plan, with a new budget or place if one is asked for. Any other change is refused."""
    remedy = "Leave that option out, or start a new run from these weights with --from."
    if request.model is not None and named_model(request.model).name != stored.model.name:
        raise InputError(f"the run trains {stored.model.name}, and cannot resume as {request.model}", remedy)
    plan = validated(Plan, merged(stored.model_dump(), request.overrides))
    if _budget(plan) != _budget(stored) and "train.patience" not in dotted(request.overrides):
        # Else a run that stalled could never be trained further.
        plan = plan.model_copy(update={"train": plan.train.model_copy(update={"patience": None})})
    before, after = dotted(stored.model_dump(mode="json")), dotted(plan.model_dump(mode="json"))
    for key in sorted(before.keys() | after.keys()):
        if key not in _MAY_CHANGE and not _same(before.get(key), after.get(key)):
            raise InputError(f"the run has {key} = {before.get(key)}, and cannot resume with {after.get(key)}", remedy)
    then, now = (train.accumulate * train.processes for train in (stored.train, plan.train))
    if then != now:
        cause = (
            f"a step of the run has {then} batches (train.accumulate x devices x nodes), and cannot resume with {now}"
        )
        raise InputError(cause, "Keep that product with --devices, --nodes and --set train.accumulate=N.")
    return plan


def _budget(plan: Plan) -> tuple[float | None, ...]:
    return plan.train.minutes, plan.train.steps, plan.train.epochs


def with_views_for_budget(plan: Plan, stored: Plan, dataset: Dataset) -> Plan:
    """A larger budget gets more cached views, if their number was chosen. Else it would train long on a few images."""
    cache, chosen = plan.train.cache, plan.is_automatic("train.cache.views") and is_foundation(plan.model)
    if cache is None or not chosen or cache != stored.train.cache or _budget(plan) == _budget(stored):
        return plan
    sizes = [plan.data.working_size(record.size) for record in dataset.splits["train"]]
    choice = choose_view_count(plan.model, plan.train, plan.augment.crop, sizes, measure_means(plan.train))
    if choice.value <= cache.views:
        return plan
    train = plan.train.model_copy(update={"cache": cache.model_copy(update={"views": choice.value})})
    return plan.model_copy(update={"train": train, "reasons": plan.reasons | {"train.cache.views": choice.reason}})


def _same(stored: Any, asked: Any) -> bool:
    # Options of a model's parts are not typed here, and YAML reads 1e-3 as text.
    try:
        return bool(stored == asked or float(stored) == float(asked))
    except (TypeError, ValueError):
        return False


def apply_new_budget(state: RunState, stored: Plan, plan: Plan) -> None:
    """Put the run at its place in a changed budget. A budget in steps finds its own place."""
    if _budget(stored) != _budget(plan):
        state.finished = False
        _find_place(state, plan)


def _find_place(state: RunState, plan: Plan) -> None:
    minutes = plan.train.minutes
    state.done = min(state.seconds / (60 * minutes + state.budget_from_seconds), 1) if minutes else 0
    state.validated_at = min(state.validated_at, state.done)


def renew_spent_budget(state: RunState, plan: Plan, dataset: Dataset) -> str | None:
    """Give a run whose data has changed its budget again if none is left, and return a sentence that says so."""
    train, steps = plan.train, plan.train.steps
    if train.epochs:
        crops = Sampler(dataset, plan.data, plan.augment, plan.input, train.seed)
        steps = math.ceil(train.epochs * crops.epoch_length / (train.batch * train.accumulate * train.processes))
    if state.done < 1 and not (steps and state.step >= state.budget_from_step + steps):
        return None
    state.finished, state.budget_from_step, state.budget_from_seconds = False, state.step, state.seconds
    _find_place(state, plan)
    amount = f"{steps:,} more steps" if steps else f"up to {train.minutes:g} more minutes"
    return f"The run had spent its budget, so it gets the same again for the changed data: {amount}."
