"""What the user asks the planner for, and how a plan file or a config is adapted to data that it was not made for."""

from dataclasses import dataclass, field
from typing import Any

import torch

from anysize.data.augment import AugmentSettings
from anysize.data.dataset import Dataset
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.models.registry import HEADS, parse_model_name
from anysize.models.settings import LossSettings, find_misfit_lists
from anysize.ops.precision import has_native_half
from anysize.plan.files import get_automatic_keys
from anysize.plan.hardware import pick_device
from anysize.plan.keys import BUDGETS, check_keys, merge_settings, validate_settings
from anysize.plan.plan import Plan
from anysize.plan.settings import TrainSettings
from anysize.structures import Schema
from anysize.tasks import get_task

_DERIVED_KEYS = ("labels", "automatic", "reasons", "notes", "format_version")
_FROZEN_BACKBONE_KEYS = (
    "cache",
    "backbone_lr",
    "optimizer",
    "lr",
    "betas",
    "weight_decay",
    "layer_decay",
    "rules",
    "clip",
)


@dataclass(frozen=True)
class Recipe:
    """Part of a plan, read from a plan file or another project's config. The planner completes it from the data."""

    settings: dict[str, Any] = field(default_factory=dict)
    """Any of a plan's keys, nested as in plan.yaml. A `model` that names a backbone and a head is taken as it is."""
    notes: tuple[str, ...] = ()
    """Sentences that say what was changed or left out when the source was read."""
    class_names: tuple[str, ...] = ()
    class_count: int | None = None
    """The classes that the source was written for. They are used only if the data has as many."""
    weight_notes: tuple[str, ...] = ()
    """Sentences about the source's starting weights, which are shown only if the run starts from those."""


@dataclass(frozen=True)
class Request:
    """What the user asked for. `overrides` are nested settings from flags and `--set`, and win over the recipe."""

    recipe: Recipe = field(default_factory=Recipe)
    overrides: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    pretrained: bool = True

    def __post_init__(self) -> None:
        """Find the mistakes that need no data now, because reading the dataset may take a while."""
        check_keys(Plan, self.overrides)
        if derived := [key for key in _DERIVED_KEYS if key in self.overrides]:
            remedy = "Classes are set with data.classes, data.names and data.ignore."
            raise InputError(f"'{derived[0]}' is derived and cannot be set", remedy)
        if "name" in self.overrides.get("model", {}):
            raise InputError("model.name is only a label", "Choose a model with --model NAME.")
        if self.model is not None:
            parse_model_name(self.model)
        if self.task is not None:
            get_task(self.task)
        pick_device(self.get_train_settings().device)

    @property
    def task(self) -> str | None:
        task = self.overrides.get("task") or self.recipe.settings.get("task")
        return None if task is None else str(task)

    def _merge_section(self, name: str) -> dict[str, Any]:
        return merge_settings(self.recipe.settings.get(name) or {}, self.overrides.get(name) or {})

    def get_data_settings(self) -> DataSettings:
        return validate_settings(DataSettings, self._merge_section("data"), "data")

    def get_train_settings(self) -> TrainSettings:
        return validate_settings(TrainSettings, self._merge_section("train"), "train")


def fit_class_names(request: Request, schema: Schema) -> Schema:
    """Return the data's classes under the recipe's names, if it has one for each and the user has given none."""
    names = request.recipe.class_names
    if len(names) != len(schema.classes) or request.get_data_settings().names:
        return schema
    renamed = tuple(entry.model_copy(update={"name": name}) for entry, name in zip(schema.classes, names, strict=True))
    return schema.model_copy(update={"classes": renamed})


def fit_recipe(request: Request, dataset: Dataset, *, on_gpu: bool) -> tuple[dict[str, Any], list[str]]:
    """Return the recipe's settings without those that do not fit the data, device or model, and notes for the user."""
    recipe, count, images = request.recipe, len(dataset.schema.classes), dataset.survey.input
    settings = {key: value for key, value in recipe.settings.items() if key not in _DERIVED_KEYS}
    notes = list(recipe.notes)

    expected = recipe.class_count or len(recipe.class_names)
    if expected and expected != count:
        notes.append(f"The config is for {expected} classes and the data has {count}, so the model gets {count}.")

    if _keeps_starting_weights(request):
        notes += recipe.weight_notes
    if settings.get("model"):
        loss = _fit_loss(settings["model"].get("loss") or {}, request, count, notes)
        if request.model is not None:
            settings["model"] = {"loss": loss}
        elif "loss" in settings["model"]:
            settings["model"] = settings["model"] | {"loss": loss}

    if (normalisation := settings.get("input")) and normalisation.keys() & {"mean", "std", "dtype"}:
        mean, dtype = normalisation.get("mean", images.mean), normalisation.get("dtype", "uint8")
        bands = len(mean) if isinstance(mean, list | tuple) else 1
        if (bands, dtype) != (images.channels, images.dtype):
            settings["input"] = {"filters": normalisation.get("filters", ())}
            notes.append(
                f"The normalisation was for {bands} bands of {dtype}, and the images have {images.channels} of "
                f"{images.dtype}, so the mean and standard deviation of the data are used."
            )
    if images.dtype != "uint8" and _drop_filters(settings):
        notes.append(f"Gamma and CLAHE need 8-bit images, and these are {images.dtype}, so they are not used.")

    precision = settings.get("train", {}).get("precision")
    was_faster = "train.precision" in get_automatic_keys(recipe.settings) and has_native_half(torch.bfloat16)
    if not on_gpu and precision in ("fp16", "bf16") and not was_faster:
        settings["train"] = settings["train"] | {"precision": "auto"}
        remedy = f"To use it anyway, add --set train.precision={precision}."
        notes.append(f"{precision} is no faster on most CPUs, so fp32 is used. {remedy}")
    if settings.get("train", {}).get("cache"):
        settings["train"] = _fit_cached_training(settings["train"], request)
    return settings, notes


def _keeps_starting_weights(request: Request) -> bool:
    is_replaced = request.model is not None or "pretrained" in (request.overrides.get("model") or {})
    is_own_module = (request.recipe.settings.get("model") or {}).get("head", {}).get("kind") == "own"
    return request.pretrained and not (is_replaced or is_own_module or request.get_train_settings().start_from)


def _fit_loss(loss: dict[str, Any], request: Request, classes: int, notes: list[str]) -> dict[str, Any]:
    """Return a recipe's `model.loss` without what does not fit the classes or `--model`, and add to `notes`."""
    for key, length in find_misfit_lists(loss, classes).items():
        loss = {name: value for name, value in loss.items() if name != key}
        what = "class weights" if key == "class_weights" else f"entries of model.loss.{key}"
        notes.append(f"The {length} {what} do not fit the data's {classes} classes, so they are not used.")
    if request.model is not None and HEADS[parse_model_name(request.model).head["kind"]].uses_queries:
        settings = validate_settings(LossSettings, loss, "model.loss")
        if settings.dice or not settings.is_plain:
            notes.append(f"{request.model} has losses of its own, so only the class weights of the loss are kept.")
            return {"class_weights": settings.class_weights}
    return loss


def _drop_filters(settings: dict[str, Any]) -> bool:
    """Remove gamma and CLAHE from a recipe's settings, and return whether it had any."""
    has_filters = bool((settings.get("input") or {}).get("filters"))
    if has_filters:
        settings["input"] = settings["input"] | {"filters": ()}
    augment = validate_settings(AugmentSettings, settings.get("augment") or {}, "augment")
    if augment.needs_bytes:
        extra = [change.model_dump(exclude={"gamma", "clahe", "clahe_grid"}) for change in augment.extra]
        settings["augment"] = settings["augment"] | {"filters": None, "extra": extra}
    return has_filters or augment.needs_bytes


def _fit_cached_training(train: dict[str, Any], request: Request) -> dict[str, Any]:
    """Drop the `train` keys of a plan with a feature cache that were chosen for other weights or another budget."""
    if request.model is not None or not (request.pretrained or train.get("start_from")):
        return {key: value for key, value in train.items() if key not in _FROZEN_BACKBONE_KEYS}
    overrides = request.overrides.get("train") or {}
    has_new_budget = any(key in overrides and overrides[key] != train.get(key) for key in BUDGETS)
    if has_new_budget and "train.cache.views" in get_automatic_keys(request.recipe.settings):
        return train | {"cache": {key: value for key, value in train["cache"].items() if key != "views"}}
    return train
