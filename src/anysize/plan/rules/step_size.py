"""Fitting the batch, its accumulation and the crop to a GPU's memory and speed."""

import math

from anysize.errors import InputError
from anysize.geometry import Size, round_up
from anysize.methods.settings import KeypointSettings
from anysize.models.network import Network, build_meta_network
from anysize.plan.rules.base import Choice, Choices, Draft, Level, TrainingSetup
from anysize.plan.settings import TrainSettings
from anysize.plan.step_cost import StepCost, count_step_cost
from anysize.tasks import get_task

_WANTED_STEPS = 2000
"""With fewer steps than this, smaller ones learn more. With more, a larger batch does."""
_MIN_BATCH, _MAX_BATCH = 2, 16
_MIN_CROP_SIDE = 128
_CROP_FACTOR = 0.75


def fit_step_to_gpu(draft: Draft, setup: TrainingSetup) -> None:
    """Leave a batch that the user or a config gave. If it does not fit, training halves it."""
    if not setup.budget.on_gpu or max(map(draft.get_level, ("train.batch", "train.accumulate"))) >= Level.CONFIG:
        return
    try:
        choices = _choose_step(draft, setup)
    except (RuntimeError, InputError):
        return  # Users' modules and some of timm's models need real values, so they cannot be counted.
    draft.choose(Level.DEVICE, choices, required=True)


def _choose_step(draft: Draft, setup: TrainingSetup) -> Choices:
    train, budget, bands = draft.validate_section("train", TrainSettings), setup.budget, setup.dataset.survey.input
    keypoints = draft.validate_section("keypoints", KeypointSettings) if setup.dataset.schema.keypoints else None
    outputs = get_task(setup.dataset.task, keypoints, setup.head).method.channels(setup.dataset.schema)
    network = build_meta_network(draft.apply_to_model(setup.model), bands.network_channels, outputs)
    if not train.backbone_lr:
        network.backbone.requires_grad_(False)
    network.backbone.set_checkpointing(train.checkpointing)
    crop, choices = draft.augment.crop, Choices()

    def count() -> tuple[StepCost, int]:
        cost = count_step_cost(network, bands.network_channels, crop, budget.device_type)
        return cost, cost.count_fitting_crops(1e9 * budget.gigabytes)

    cost, fitting = count()
    total = train.batch
    if budget.flops is not None and budget.has_large_steps:
        total = min(max(round(budget.flops / cost.crop_flops / _WANTED_STEPS), _MIN_BATCH), _MAX_BATCH)
    memory = f"the {budget.gigabytes:.1f} GB that the GPU has for training"
    if fitting < _MIN_BATCH and not train.checkpointing and "train.checkpointing" not in setup.requested:
        choices["train.checkpointing"] = Choice(True, f"Otherwise not even two crops would fit in {memory}.")
        network.backbone.set_checkpointing(True)
        cost, fitting = count()
    while fitting < _MIN_BATCH and "augment.crop" not in setup.requested and (smaller := _shrink(crop, network)):
        crop = smaller
        choices["augment.crop"] = Choice(crop, f"Two larger crops would not fit in {memory}.")
        cost, fitting = count()

    accumulate = math.ceil(total / max(fitting, 1))
    batch = min(math.ceil(total / accumulate), max(fitting, 1))
    need = (cost.weight_bytes + batch * cost.crop_bytes) / 1e9
    choices["train.batch"] = Choice(batch, f"With {outputs} outputs, this takes up to {need:.1f} of {memory}.")
    if accumulate > 1:
        choices["train.accumulate"] = Choice(accumulate, f"The budget suits steps of {total} crops, which do not fit.")
    return choices


def _shrink(crop: Size, network: Network) -> Size | None:
    multiple = network.spec.multiple
    height, width = (min(round_up(max(int(_CROP_FACTOR * side), _MIN_CROP_SIDE), multiple), side) for side in crop)
    return None if (height, width) == tuple(crop) else (height, width)
