"""From the survey, the hardware and what was asked for to a plan, with a reason for each automatic choice."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from anysize.data.augment_settings import AugmentSettings
from anysize.data.dataset import Dataset
from anysize.data.settings import DataSettings
from anysize.errors import InputError
from anysize.geometry import Size
from anysize.models.build import build_network, with_defaults
from anysize.models.catalogue import family_of, named_model
from anysize.models.parts import FeatureSpec
from anysize.models.pretrained import is_reachable
from anysize.models.settings import ModelSettings
from anysize.plan import foundation, recipes
from anysize.plan.draft import Draft
from anysize.plan.hardware import pick_device
from anysize.plan.inference_settings import InferenceSettings
from anysize.plan.keys import check_keys, dotted, merged, validated
from anysize.plan.means import DEFAULT_MINUTES, measure_means
from anysize.plan.mending import mended_schema, mended_settings
from anysize.plan.plan import Plan
from anysize.plan.recipe import Recipe
from anysize.plan.train_settings import TrainSettings
from anysize.tasks import task_named
from anysize.tasks.base import Choice, Context, Means

_HURRIED_MINUTES = 5
_PATIENCE = 5


@dataclass(frozen=True)
class Request:
    """What the user asked for. `overrides` (nested, from flags and `--set`) win over the recipe."""

    recipe: Recipe = field(default_factory=Recipe)
    overrides: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    pretrained: bool = True

    def __post_init__(self) -> None:
        check_keys(Plan, self.overrides)
        for key in self.overrides.keys() & {"labels", "reasons", "notes", "format_version"}:
            remedy = "Classes are set with data.classes, data.names and data.ignore."
            raise InputError(f"'{key}' is derived and cannot be set", remedy)
        if "name" in self.overrides.get("model", {}):
            raise InputError("model.name is only a label", "Choose a model with --model NAME.")
        # Mistakes that need no data are found before the survey, which may take a while.
        if self.model is not None:
            named_model(self.model)
        if self.task is not None:
            task_named(self.task)
        pick_device(self.train_settings().device)

    @property
    def task(self) -> str | None:
        task = self.overrides.get("task") or self.recipe.settings.get("task")
        return None if task is None else str(task)

    def _section(self, name: str) -> dict[str, Any]:
        return merged(self.recipe.settings.get(name) or {}, self.overrides.get(name) or {})

    def data_settings(self) -> DataSettings:
        return validated(DataSettings, self._section("data"), "data")

    def train_settings(self) -> TrainSettings:
        return validated(TrainSettings, self._section("train"), "train")


def _default_model(draft: Draft, request: Request, dataset: Dataset, scale: float, means: Means) -> str:
    """The best model whose weights can be had."""
    asked = dotted(draft.asked)
    # Options of a part, and a file of weights, are given with the convolutional default in mind.
    tailored = any(key.startswith(("model.backbone", "model.head", "model.pretrained")) for key in asked)
    large = not tailored and (means.ample or not asked.get("train.backbone_lr"))
    missing: list[str] = []
    for allowed, pretrained in ((large, request.pretrained), (False, request.pretrained), (False, False)):
        choice = task_named(dataset.task).choose_model(
            dataset, scale, pretrained=pretrained, means=replace(means, foundation=allowed)
        )
        weights = named_model(choice.value).pretrained
        if weights is None or "model.pretrained" in asked or (weights not in missing and is_reachable(weights)):
            break
        missing += [weights] * (weights not in missing)
    if missing:
        instead = named_model(choice.value).name + ("" if weights else ", from random weights,")
        draft.notes.append(f"{' and '.join(missing)} cannot be downloaded, so {instead} is used. It will learn less.")
    draft.reasons["model.name"] = choice.reason
    return str(choice.value)


def _choose_model(draft: Draft, request: Request, dataset: Dataset, scale: float, means: Means) -> dict[str, Any]:
    """The parts that the model's name stands for, before any option is laid over them."""
    asked = draft.asked.get("model") or {}
    parts = [asked.get(part) for part in ("backbone", "head")]
    if request.model is None and all(isinstance(part, dict) and "kind" in part for part in parts):
        return {"name": f"{asked['head']['kind']}-{asked['backbone']['kind']}"}
    name = request.model or asked.get("name") or _default_model(draft, request, dataset, scale, means)
    return named_model(str(name)).model_dump()


def _model(named: dict[str, Any], draft: Draft, request: Request) -> ModelSettings:
    model = validated(ModelSettings, merged(named, draft.settings.get("model") or {}), "model")
    if not request.pretrained or request.train_settings().start_from:
        model = model.model_copy(update={"pretrained": None})
    return with_defaults(model)


def _feature_spec(model: ModelSettings, dataset: Dataset) -> FeatureSpec:
    """Building the network also finds options that do not go together. On the meta device, it costs no memory."""
    sizes = dataset.survey.input.channels, len(dataset.schema.classes)
    try:
        with torch.device("meta"):
            return build_network(model, *sizes).spec
    except (RuntimeError, InputError):
        # Some of timm's models need real values while they are built.
        return build_network(model, *sizes).spec


def _choose_cache(draft: Draft, model: ModelSettings, sizes: list[Size], crop: Size, means: Means) -> None:
    if draft.asked.get("train", {}).get("cache", {}) is None:
        return
    inference = draft.settings.get("inference") or {}
    tile = validated(InferenceSettings, inference, "inference").tile if "tile" in inference else None
    view = foundation.choose_view(sizes, crop, tile)
    draft.choose({"train.cache.size": view, "inference.tile": view})
    train = validated(TrainSettings, draft.settings["train"], "train")
    assert train.cache is not None
    step_pixels = train.batch * train.accumulate * train.processes * math.prod(crop)
    pixels = (train.steps or 0) * step_pixels or (train.epochs or math.inf) * sum(map(math.prod, sizes))
    draft.choose({"train.cache.views": foundation.choose_view_count(model, train.cache.size, means, pixels)})


def make_plan(request: Request, dataset: Dataset) -> Plan:
    task = task_named(dataset.task)
    train = request.train_settings()
    means = measure_means(train)
    on_gpu = means.on_gpu
    settings, notes = mended_settings(request.recipe, dataset, on_gpu=on_gpu)
    if request.model is not None and "model" in settings:
        settings["model"] = {"loss": settings["model"].get("loss") or {}}
    draft = Draft(merged(settings, request.overrides))
    schema, schema_notes = mended_schema(request.recipe, dataset, named_by_user=bool(request.data_settings().names))

    if "resize" not in draft.asked.get("data", {}) and "augment" not in settings:
        draft.choose({"data.scale": task.choose_scale(dataset)})
    data = validated(DataSettings, draft.settings.get("data", {}), "data")
    sizes = [data.working_size(record.size) for record in dataset.splits["train"]]
    named = _choose_model(draft, request, dataset, sizes[0][0] / dataset.splits["train"][0].size[0], means)
    model = _model(named, draft, request)
    head, family = model.head["kind"], family_of(model.backbone)
    if head not in task.heads:
        cause = f"the head '{head}' does not serve the task '{task.name}'"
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
    if frozen:
        del choices["train.layer_decay"]
    choices |= recipes.choose_augmentation(dataset.survey.input.channels)
    choices |= task.choose_settings(
        dataset,
        Context(head, model.backbone["kind"], family, pretrained, on_gpu, data, dotted(draft.asked), detailed, frozen),
    )
    draft.choose(
        {key: choice for key, choice in choices.items() if not key.startswith(followed) or key == "augment.crop"}
    )
    model = _model(named, draft, request)
    hurried = not on_gpu and train.minutes is not None and train.minutes < _HURRIED_MINUTES
    spec = _feature_spec(model, dataset)
    draft.choose({"augment.crop": recipes.choose_crop(sizes, spec, on_gpu=on_gpu, hurried=hurried, frozen=frozen)})
    crop = validated(AugmentSettings, draft.settings["augment"], "augment").crop
    draft.choose({"train.batch": recipes.choose_batch(crop, head, on_gpu=on_gpu, hurried=hurried, frozen=frozen)})
    if frozen and draft.settings["train"].get("backbone_lr") == 0:
        _choose_cache(draft, model, sizes, crop, means)
    if not {"tile", "stride"} & set(draft.asked.get("inference") or {}):
        draft.choose(recipes.choose_large_tiles(crop, head, model.backbone["kind"]))
    draft.choose({"inference.tile": recipes.choose_tile(crop, head, family)})

    if not draft.settings["augment"].get("flip", True):
        draft.choose({"inference.tta_flip": Choice(False, "the model never sees a mirrored image")})

    if unbudgeted := train.minutes is None and train.steps is None and train.epochs is None:
        draft.choose({"train.patience": Choice(_PATIENCE, "the run ends early if validation stalls")})
    whole = draft.settings
    if unbudgeted:
        whole["train"]["minutes"] = DEFAULT_MINUTES
        draft.reasons["train.minutes"] = "no --minutes, --steps or --epochs was given: expect this long at most"
    whole |= {
        "task": dataset.task,
        "labels": schema,
        "input": merged(dataset.survey.input.model_dump(), whole.get("input") or {}),
        "data": dict(data) | {"path": str(Path(dataset.root).resolve())},
        "model": model,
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
