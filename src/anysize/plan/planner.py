"""Making a plan from the dataset, the hardware and the user's request."""

from pathlib import Path

from anysize.data.dataset import Dataset
from anysize.data.inputs import adopt_input
from anysize.formats.settings import DataSettings
from anysize.io.conversion import FileOptions
from anysize.models.settings import ModelSettings
from anysize.plan.keys import flatten_keys, validate_settings
from anysize.plan.plan import FORMAT_VERSION, Plan
from anysize.plan.request import Request, fit_class_names, fit_recipe
from anysize.plan.rules import TASK_RULES, foundation, general, inputs, precision, sparse, step_size
from anysize.plan.rules.base import ComputeBudget, Draft, Level, TrainingSetup, measure_budget


def make_plan(request: Request, dataset: Dataset) -> Plan:
    """Choose every setting that the request leaves open.

    A stage may read what earlier stages have chosen. If two set one key, their `Level` decides, not their order.
    """
    task = TASK_RULES[dataset.task]
    budget = measure_budget(request.get_train_settings())
    config, notes = fit_recipe(request, dataset, on_gpu=budget.on_gpu)
    draft = Draft(config, request.overrides)

    data = request.get_data_settings()
    dataset = adopt_input(dataset, inputs.choose_input(draft, dataset, FileOptions(data.bands, data.pixel_size)))
    general.choose_scale(draft, dataset, budget, task)
    model = general.choose_model(draft, request, dataset, budget, task)
    if "data.scale" in draft.choices:
        draft.choose(Level.SPECIAL_CASE, task.choose_size_for_model(dataset, model))
    setup = _build_setup(draft, request, dataset, model, budget)
    precision.choose_cpu_precision(draft, setup)
    setup = foundation.choose_backbone_size(draft, setup)
    general.choose_optimiser(draft, setup)
    foundation.choose_optimiser(draft, setup)
    general.choose_jitter(draft, setup)
    task.choose_settings(draft, setup)
    sparse.choose_settings(draft, setup)
    general.choose_crop_and_batch(draft, setup)
    step_size.fit_step_to_gpu(draft, setup)
    general.choose_inference(draft, setup)
    foundation.choose_cache(draft, setup)
    general.choose_duration(draft, setup)
    return _assemble_plan(draft, request, setup, notes)


def _build_setup(
    draft: Draft, request: Request, dataset: Dataset, model: ModelSettings, budget: ComputeBudget
) -> TrainingSetup:
    """Fix the working size, which a foundation model may enlarge, and collect what the later rules read."""
    is_pretrained = bool(model.pretrained or request.get_train_settings().start_from)
    is_foundation = is_pretrained and foundation.is_foundation(model)
    if is_foundation:
        foundation.choose_enlargement(draft, dataset)
    requested = flatten_keys(draft.requested)
    return TrainingSetup(
        dataset,
        draft.validate_section("data", DataSettings),
        model,
        budget,
        requested,
        is_pretrained=is_pretrained,
        is_foundation=is_foundation,
        is_frozen=is_foundation and foundation.should_freeze(budget, requested),
        is_short_run=budget.is_small and "model.name" in draft.choices,
    )


def _assemble_plan(draft: Draft, request: Request, setup: TrainingSetup, notes: list[str]) -> Plan:
    dataset, settings = setup.dataset, draft.settings
    settings |= {
        "format_version": FORMAT_VERSION,
        "history": None,
        "task": dataset.task,
        "labels": fit_class_names(request, dataset.schema),
        "input": dataset.survey.input,
        "data": dict(setup.data) | {"path": str(Path(dataset.root).resolve())},
        "model": draft.apply_to_model(setup.model),
        "automatic": tuple(draft.choices),
        "reasons": {key: choice.reason for key, choice in draft.choices.items()},
        "notes": (*notes, *draft.notes),
    }
    return validate_settings(Plan, settings)
