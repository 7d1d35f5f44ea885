"""Rules for all tasks: which model is trained, and the default optimiser, augmentation, crop, tiles and budget."""

import math

import numpy as np

from anysize.data.dataset import Dataset
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.geometry import Size, round_up
from anysize.io import hub
from anysize.io.conversion import FileOptions
from anysize.models.network import build_meta_network, build_network, fill_defaults
from anysize.models.parts import FeatureSpec
from anysize.models.registry import BACKBONES, HEADS, list_heads, parse_model_name
from anysize.models.settings import ModelSettings
from anysize.plan.keys import BUDGETS, merge_settings, validate_settings
from anysize.plan.request import Request
from anysize.plan.rules.base import Choice, Choices, ComputeBudget, Draft, Level, TaskRules, TrainingSetup
from anysize.plan.rules.inputs import find_colour_obstacle
from anysize.tasks import get_task

UNMEASURED = "This follows the literature and was never measured with anysize."
SLOWER_BACKBONE = "Pretrained weights need smaller updates than the new head."
CLIP_SPIKES = Choice(1.0, "Clipping protects against gradient spikes.")
SHORT_RUN_BETAS = Choice((0.9, 0.99), "In a short run, Adam should forget old gradients sooner.")
_MIN_TRANSFORMER_SIDE = 160
_MAX_BATCH = 16
_PREFERRED_WEIGHTS = {"timm/resnet18.a1_in1k": "timm/resnet18.tv_in1k"}
"""A default model takes these in place of its backbone's usual weights, if they can be downloaded."""


def get_median_short_side(dataset: Dataset) -> float:
    """Return the median short side of the training images, at the model's pixel size."""
    return float(np.median([min(record.rescaled_size) for record in dataset.splits["train"]]))


def find_foundation_obstacle(dataset: Dataset, scale: float) -> str | None:
    """Return a clause that says why a foundation model does not suit the images, or None if it does."""
    channels, side = dataset.survey.input.network_channels, scale * get_median_short_side(dataset)
    if channels not in (1, 3):
        return f"Foundation models were not trained on images with {channels} bands"
    if side < _MIN_TRANSFORMER_SIDE:
        return f"Images of {side:.0f} pixels are too small for a vision transformer"
    return None


def choose_scale(draft: Draft, dataset: Dataset, budget: ComputeBudget, task: TaskRules) -> None:
    """Choose `data.scale`, unless a resize rule or a config's augmentation already assumes a size."""
    if draft.get_level("data.resize") is Level.UNSET and "augment." not in draft.complete_sections:
        draft.choose(Level.TASK, {"data.scale": task.choose_scale(dataset, budget)})


def choose_model(
    draft: Draft, request: Request, dataset: Dataset, budget: ComputeBudget, task: TaskRules
) -> ModelSettings:
    """Return the requested model or else the default one, with the user's options and all defaults filled in."""
    options = draft.requested.get("model") or {}
    parts = [options.get("head"), options.get("backbone")]
    if request.model is None and all(isinstance(part, dict) and "kind" in part for part in parts):
        preset = {"name": f"{options['head']['kind']}-{options['backbone']['kind']}"}
    else:
        name = request.model or options.get("name") or _choose_default_model(draft, request, dataset, budget, task)
        preset = parse_model_name(str(name)).model_dump()
    model = fill_defaults(validate_settings(ModelSettings, merge_settings(preset, options), "model"))
    if model.head["kind"] not in (heads := list_heads(dataset.task)):
        cause = f"the head '{model.head['kind']}' does not support the task '{dataset.task}'"
        raise InputError(cause, f"Choose from {', '.join(heads)}, or give another --task.")
    if not request.pretrained or request.get_train_settings().start_from:
        return model.model_copy(update={"pretrained": None})
    return model


def _choose_default_model(
    draft: Draft, request: Request, dataset: Dataset, budget: ComputeBudget, task: TaskRules
) -> str:
    """Return the name of the best model whose weights can be downloaded, or else of a small one from scratch."""
    size = dataset.splits["train"][0].rescaled_size
    scale = draft.validate_section("data", DataSettings).working_size(size)[0] / size[0]
    # Users who give options of a part, or a weights file, expect the convolutional default.
    has_options = any(draft.get_level(f"model.{key}") >= Level.CONFIG for key in ("backbone", "head", "pretrained"))
    allow_large = not has_options and (budget.is_medium_or_large or not draft.requested["train"].get("backbone_lr"))

    choice = Choice(task.model_from_scratch, "From random weights, a small network learns the most in a given time.")
    missing: list[str] = []
    attempts = (allow_large, False) if request.pretrained else ()
    for large in attempts:
        candidate = task.choose_model(draft, dataset, scale, budget, large)
        weights = parse_model_name(candidate.value).pretrained
        if weights in missing:
            continue
        is_given = draft.get_level("model.pretrained") >= Level.CONFIG
        if (
            weights is None
            or is_given
            or _choose_preferred_weights(draft, request, weights)
            or hub.is_reachable(weights)
        ):
            choice = candidate
            break
        missing.append(weights)
    model = parse_model_name(choice.value)
    if missing:
        fallback = model.name if model.pretrained else f"{model.name}, from random weights,"
        draft.notes.append(f"{' and '.join(missing)} cannot be downloaded, so {fallback} is used. It will learn less.")
    draft.choose(Level.TASK, {"model.name": Choice(model.name, choice.reason)})
    return model.name


def _choose_preferred_weights(draft: Draft, request: Request, usual: str) -> bool:
    """Return whether other weights replace the `usual` ones."""
    preferred = _PREFERRED_WEIGHTS.get(usual)
    if preferred is None or request.get_train_settings().start_from or not hub.is_reachable(preferred):
        return False
    draft.choose(
        Level.MODEL, {"model.pretrained": Choice(preferred, "These weights adapt to new data in fewer steps.")}
    )
    return True


def choose_optimiser(draft: Draft, setup: TrainingSetup) -> None:
    """Choose the optimiser's settings from the traits of the head and the backbone."""
    if setup.family != "conv" and not setup.is_pretrained:
        choices = {"train.lr": Choice(5e-4, "From random weights, this backbone is unstable at a higher rate.")}
    else:
        rate = 1e-3 if setup.is_pretrained else 2e-3
        choices = {"train.lr": Choice(rate, "This is a usual AdamW rate for a new convolutional head.")}
    uses_queries = HEADS[setup.head].uses_queries
    if setup.family != "conv" or uses_queries:
        choices["train.weight_decay"] = Choice(0.05, "Models of this kind were published with this weight decay.")
        choices["train.clip"] = CLIP_SPIKES
    if uses_queries:
        published = "Mask2Former was published with this value."
        choices["train.lr"] = Choice(1e-4, published)
        if not setup.budget.has_large_steps:
            choices["train.lr"] = Choice(4e-4, "The budget allows few steps, so the rate is above the published one.")
        choices["train.warmup"] = Choice(0.1, "The attention layers of the head need a long warm-up.")
        choices["train.clip"] = Choice(0.01, published)
    if setup.is_short_run or (setup.is_frozen and not uses_queries):
        choices["train.optimizer"] = Choice("muon", "In a short run, Muon learns more than AdamW.")
    if setup.is_pretrained:
        choices["train.backbone_lr"] = Choice(0.5 if setup.family == "conv" else 0.1, SLOWER_BACKBONE)
    if setup.is_pretrained and setup.family == "vit" and not setup.is_frozen:
        choices["train.layer_decay"] = Choice(0.9, "The early layers of a vision transformer should change the least.")
    draft.choose(Level.GENERAL, choices)


def choose_jitter(draft: Draft, setup: TrainingSetup) -> None:
    mild = "The jitter is mild, because classes may differ in brightness or colour."
    choices = {
        "augment.scale_range": Choice((0.8, 1.25), "The range is narrow, because classes may differ in size."),
        "augment.brightness": Choice(0.2, mild),
        "augment.contrast": Choice((0.85, 1.15), mild),
    }
    if setup.dataset.survey.input.channels == 3:
        if obstacle := find_colour_obstacle(setup.dataset, FileOptions(setup.data.bands, setup.data.pixel_size)):
            choices["augment.hue"] = Choice(0.0, f"{obstacle}, so hue and saturation are not jittered.")
        else:
            choices |= {"augment.saturation": Choice((0.8, 1.2), mild), "augment.hue": Choice(5.0, mild)}
    draft.choose(Level.GENERAL, choices)


def choose_crop_and_batch(draft: Draft, setup: TrainingSetup) -> None:
    """Choose the sizes of a training step. They depend on the model's stride, which the task's rules may change."""
    if setup.budget.has_large_steps:
        side, batch, reason = 512, 8, "The GPU has time for large crops, which show more context."
    elif setup.is_frozen:
        side, batch, reason = 192, 8, "The frozen features already include the context, so small crops are enough."
    elif setup.budget.minutes is not None and setup.budget.minutes < 5:
        side, batch, reason = 160, 4, "In a few minutes, many small steps learn more than a few large ones."
    else:
        side, batch, reason = 256, 4, "Small crops allow more steps in this budget."
    # A head with global context costs more per pixel, so it gets half as many.
    pixels_per_step = side * side * batch / (1 if HEADS[setup.head].is_local else 2)

    spec = _build_feature_spec(draft.apply_to_model(setup.model), setup.dataset)
    side = max(round(side / spec.multiple), 1) * spec.multiple
    largest = np.max(setup.working_sizes, axis=0).tolist()
    crop = tuple(min(side, round_up(max(length, spec.minimum), spec.multiple)) for length in largest)
    if crop != (side, side):
        reason = "The crop is limited by the size of the largest image."
    draft.choose(Level.GENERAL, {"augment.crop": Choice(crop, reason)})

    if draft.augment.hard_negatives:
        reason = "Prediction pads images. A model that never saw padding can take a dark edge beside it for a defect."
        draft.choose(Level.GENERAL, {"augment.pad_multiple": Choice(spec.multiple, reason)})

    crop_pixels = math.prod(draft.augment.crop)
    batch = min(max(round(pixels_per_step / crop_pixels), 2), _MAX_BATCH)
    reason = f"A step then has about {batch * crop_pixels / 1e6:.2f} megapixels, which suits the budget."
    draft.choose(Level.GENERAL, {"train.batch": Choice(batch, reason)}, required=True)


def _build_feature_spec(model: ModelSettings, dataset: Dataset) -> FeatureSpec:
    """Build the network, which also detects incompatible options. The meta device needs no memory."""
    channels = (
        dataset.survey.input.network_channels,
        get_task(dataset.task, head=model.head["kind"]).method.channels(dataset.schema),
    )
    try:
        return build_meta_network(model, *channels).spec
    except (RuntimeError, InputError):
        # Some of timm's models need real values while they are built.
        return build_network(model, *channels).spec


def choose_inference(draft: Draft, setup: TrainingSetup) -> None:
    """Choose the tiles and the test-time flip to suit the training crops."""
    augment = draft.augment
    choices = _choose_tiles(setup, augment.crop)
    if not augment.flip:
        choices["inference.tta_flip"] = Choice(False, "The model is never trained on a mirrored image.")
    draft.choose(Level.GENERAL, choices)


def _choose_tiles(setup: TrainingSetup, crop: Size) -> Choices:
    if not HEADS[setup.head].is_local or setup.family in ("swin", "vit"):
        reason = "This model uses global context, so it predicts at the size that it was trained on."
        return {"inference.tile": Choice(crop, reason)}
    reason = "A convolutional network accepts any size, and larger tiles spend less time on overlaps."
    overlap = BACKBONES[setup.model.backbone["kind"]].tile_overlap
    if overlap is None or setup.requests_tiling:
        return {"inference.tile": Choice(tuple(max(side, 512) for side in crop), reason)}
    return {
        "inference.tile": Choice(tuple(max(side, 1024) for side in crop), reason),
        "inference.overlap": Choice(overlap, "With this overlap, tiles agree with one pass over the whole image."),
    }


def choose_duration(draft: Draft, setup: TrainingSetup) -> None:
    """Limit a run that was given no budget."""
    if all(draft.get_level(f"train.{name}") is Level.UNSET for name in BUDGETS):
        choices = {
            "train.minutes": Choice(setup.budget.minutes, "Without --minutes, --steps or --epochs, this is the limit."),
            "train.patience": Choice(5, "The run ends early if the validation score stops improving."),
        }
        draft.choose(Level.GENERAL, choices, required=True)
