"""Which model a plan gets."""

from dataclasses import replace
from typing import Any

import torch

from anysize.data.dataset import Dataset
from anysize.errors import InputError
from anysize.io.hub import is_reachable
from anysize.models.build import build_network, with_defaults
from anysize.models.catalogue import named_model
from anysize.models.parts import FeatureSpec
from anysize.models.settings import ModelSettings
from anysize.plan.draft import Draft
from anysize.plan.keys import dotted, merged, validated
from anysize.plan.request import Request
from anysize.plan.rules.base import ComputeBudget
from anysize.plan.rules.tasks import TASK_RULES


def _default_model(draft: Draft, request: Request, dataset: Dataset, scale: float, means: ComputeBudget) -> str:
    """The best model whose weights can be had."""
    asked = dotted(draft.asked)
    # Options of a part, and a file of weights, are given with the convolutional default in mind.
    tailored = any(key.startswith(("model.backbone", "model.head", "model.pretrained")) for key in asked)
    large = not tailored and (means.ample or not asked.get("train.backbone_lr"))
    missing: list[str] = []
    for allowed, pretrained in ((large, request.pretrained), (False, request.pretrained), (False, False)):
        choice = TASK_RULES[dataset.task].choose_model(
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


def choose_model(
    draft: Draft, request: Request, dataset: Dataset, scale: float, means: ComputeBudget
) -> dict[str, Any]:
    """The parts that the model's name stands for, before any option is laid over them."""
    asked = draft.asked.get("model") or {}
    parts = [asked.get(part) for part in ("backbone", "head")]
    if request.model is None and all(isinstance(part, dict) and "kind" in part for part in parts):
        return {"name": f"{asked['head']['kind']}-{asked['backbone']['kind']}"}
    name = request.model or asked.get("name") or _default_model(draft, request, dataset, scale, means)
    return named_model(str(name)).model_dump()


def resolved_model(named: dict[str, Any], draft: Draft, request: Request) -> ModelSettings:
    model = validated(ModelSettings, merged(named, draft.settings.get("model") or {}), "model")
    if not request.pretrained or request.train_settings().start_from:
        model = model.model_copy(update={"pretrained": None})
    return with_defaults(model)


def feature_spec(model: ModelSettings, dataset: Dataset) -> FeatureSpec:
    """Building the network also finds options that do not go together. On the meta device, it costs no memory."""
    sizes = dataset.survey.input.channels, len(dataset.schema.classes)
    try:
        with torch.device("meta"):
            return build_network(model, *sizes).spec
    except (RuntimeError, InputError):
        # Some of timm's models need real values while they are built.
        return build_network(model, *sizes).spec
