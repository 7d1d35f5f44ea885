"""From the survey, the hardware and what was asked for to a plan, with a reason for each automatic choice."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from anysize.data.augment_settings import AugmentSettings
from anysize.data.dataset import Dataset
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.geometry import Size
from anysize.models.catalogue import family_of
from anysize.models.settings import ModelSettings
from anysize.plan import foundation, recipes
from anysize.plan.draft import Draft
from anysize.plan.inference_settings import InferenceSettings
from anysize.plan.keys import BUDGETS, dotted, merged, validated
from anysize.plan.means import DEFAULT_MINUTES, measure_means
from anysize.plan.mending import mended_schema, mended_settings
from anysize.plan.model_choice import choose_model, feature_spec, resolved_model
from anysize.plan.plan import FORMAT_VERSION, Plan
from anysize.plan.request import Request
from anysize.plan.rules.base import Choice, ComputeBudget, Context
from anysize.plan.rules.tasks import TASK_RULES
from anysize.plan.train_settings import TrainSettings

_HURRIED_MINUTES = 5
_PATIENCE = 5
_FREEZING = ("cache", "backbone_lr", "optimizer", "lr", "betas", "weight_decay", "layer_decay", "rules", "clip")


def _choose_cache(draft: Draft, model: ModelSettings, sizes: list[Size], crop: Size, means: ComputeBudget) -> None:
    if draft.asked.get("train", {}).get("cache", {}) is None:
        return
    inference = draft.settings.get("inference") or {}
    tile = validated(InferenceSettings, inference, "inference").tile if "tile" in inference else None
    view = foundation.choose_view(sizes, crop, tile)
    draft.choose({"train.cache.size": view, "inference.tile": view})
    train = validated(TrainSettings, draft.settings["train"], "train")
    draft.choose({"train.cache.views": foundation.choose_view_count(model, train, crop, sizes, means)})
    if (views := draft.settings["train"]["cache"]["views"]) < len(sizes):
        remedy = "For more, raise the budget or train.cache.views."
        draft.notes.append(f"Training sees at most {views} of the {len(sizes)} images. {remedy}")


def _working_sizes(draft: Draft, dataset: Dataset) -> tuple[DataSettings, list[Size]]:
    data = validated(DataSettings, draft.settings.get("data", {}), "data")
    return data, [data.working_size(record.size) for record in dataset.splits["train"]]


def _choose_sizes(draft: Draft, model: ModelSettings, dataset: Dataset, means: ComputeBudget, *, frozen: bool) -> None:
    """The crop, the batch, the cache and the tiles, where the task has not chosen them."""
    head, sizes = model.head["kind"], _working_sizes(draft, dataset)[1]
    hurried = not means.on_gpu and means.minutes is not None and means.minutes < _HURRIED_MINUTES
    situation = {"on_gpu": means.on_gpu, "hurried": hurried, "frozen": frozen}
    draft.choose({"augment.crop": recipes.choose_crop(sizes, feature_spec(model, dataset), **situation)})
    crop = validated(AugmentSettings, draft.settings["augment"], "augment").crop
    draft.choose({"train.batch": recipes.choose_batch(crop, head, **situation)})
    if frozen and draft.settings["train"].get("backbone_lr") == 0:
        _choose_cache(draft, model, sizes, crop, means)
    if not {"tile", "stride"} & set(draft.asked.get("inference") or {}):
        draft.choose(recipes.choose_large_tiles(crop, head, model.backbone["kind"]))
    draft.choose({"inference.tile": recipes.choose_tile(crop, head, family_of(model.backbone))})


def _refitted(train: dict[str, Any], request: Request) -> dict[str, Any]:
    """A frozen plan's `train` section, without what suited only its own weights and budget."""
    if request.model is not None or not (request.pretrained or train.get("start_from")):
        return {key: value for key, value in train.items() if key not in _FREEZING}
    asked, reasons = request.overrides.get("train") or {}, request.recipe.settings.get("reasons") or {}
    if "train.cache.views" in reasons and any(asked.get(key, train.get(key)) != train.get(key) for key in BUDGETS):
        return train | {"cache": {key: value for key, value in train["cache"].items() if key != "views"}}
    return train


def make_plan(request: Request, dataset: Dataset) -> Plan:
    task = TASK_RULES[dataset.task]
    train = request.train_settings()
    means = measure_means(train)
    on_gpu = means.on_gpu
    settings, notes = mended_settings(request.recipe, dataset, on_gpu=on_gpu)
    if request.model is not None and "model" in settings:
        settings["model"] = {"loss": settings["model"].get("loss") or {}}
    if settings.get("train", {}).get("cache"):
        settings["train"] = _refitted(settings["train"], request)
    draft = Draft(merged(settings, request.overrides))
    schema, schema_notes = mended_schema(request.recipe, dataset, named_by_user=bool(request.data_settings().names))

    if "resize" not in draft.asked.get("data", {}) and "augment" not in settings:
        draft.choose({"data.scale": task.choose_scale(dataset, means)})
    data, sizes = _working_sizes(draft, dataset)
    named = choose_model(draft, request, dataset, sizes[0][0] / dataset.splits["train"][0].size[0], means)
    model = resolved_model(named, draft, request)
    head, family = model.head["kind"], family_of(model.backbone)
    if head not in task.heads:
        cause = f"the head '{head}' does not serve the task '{dataset.task}'"
        raise InputError(cause, f"Choose from {', '.join(task.heads)}, or give another --task.")
    pretrained = bool(model.pretrained or train.start_from)

    # A recipe's section is followed as it stands: what it does not mention, it does not want.
    followed = ("augment.",) * ("augment" in settings) + ("model.loss.",) * ("loss" in settings.get("model", {}))
    followed += ("train.",) * ("optimizer" in settings.get("train", {}))
    choices = recipes.choose_optimiser(head, family, pretrained=pretrained, on_gpu=on_gpu)
    detailed = foundation.is_foundation(model) and pretrained
    frozen = detailed and foundation.stays_frozen(means, dotted(draft.asked))
    if detailed:
        choices |= foundation.choose_optimiser(frozen=frozen)
    if (
        detailed
        and "data.scale" in draft.reasons
        and data.scale == 1
        and (larger := foundation.choose_enlargement(dataset))
    ):
        draft.revise("data.scale", larger)
        data = _working_sizes(draft, dataset)[0]
    if frozen:
        del choices["train.layer_decay"]
    choices |= recipes.choose_augmentation(dataset.survey.input.channels)
    context = Context(head, model.backbone["kind"], family, pretrained, on_gpu, data, dotted(draft.asked))
    scant = means.scant and "model.name" in draft.reasons
    choices |= task.choose_settings(dataset, replace(context, detailed=detailed, frozen=frozen, scant=scant))
    draft.choose(
        {key: choice for key, choice in choices.items() if not key.startswith(followed) or key == "augment.crop"}
    )
    model = resolved_model(named, draft, request)
    _choose_sizes(draft, model, dataset, means, frozen=frozen)
    if not draft.settings["augment"].get("flip", True):
        draft.choose({"inference.tta_flip": Choice(False, "the model never sees a mirrored image")})

    if unbudgeted := train.minutes is None and train.steps is None and train.epochs is None:
        draft.choose({"train.patience": Choice(_PATIENCE, "the run ends early if validation stalls")})
    whole = draft.settings
    if unbudgeted:
        whole["train"]["minutes"] = DEFAULT_MINUTES
        draft.reasons["train.minutes"] = "no --minutes, --steps or --epochs was given: expect this long at most"
    whole |= {
        "format_version": FORMAT_VERSION,
        "history": None,
        "task": dataset.task,
        "labels": schema,
        "input": merged(dataset.survey.input.model_dump(), whole.get("input") or {}),
        "data": dict(data) | {"path": str(Path(dataset.root).resolve())},
        "model": model,
        "automatic": tuple(draft.reasons),
        "reasons": draft.reasons,
        "notes": (*request.recipe.notes, *schema_notes, *notes, *draft.notes),
    }
    plan = validated(Plan, whole)
    if plan.input.channels != dataset.survey.input.channels:
        cause = (
            f"input.mean has {plan.input.channels} entries, and the images have {dataset.survey.input.channels} bands"
        )
        raise InputError(cause, "Give one for each band.")
    return plan
