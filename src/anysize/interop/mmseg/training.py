"""Reading a config's optimiser and schedule as the `train` section of a plan."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anysize.interop.mmseg.model import build_meta_network, find_auxiliary_heads
from anysize.interop.mmseg.names import to_mmseg_name
from anysize.interop.mmseg.nearest import find_nearest_model
from anysize.interop.section import ConfigSection
from anysize.models.registry import get_family, parse_model_name, uses_attention
from anysize.models.settings import ModelSettings
from anysize.models.weights import abbreviate
from anysize.plan.settings import ParameterRule
from anysize.settings import Share

_DEFAULT_WEIGHT_DECAY = {"AdamW": 0.01, "Adam": 0.0, "SGD": 0.0}
_LAYER_DECAY_CONSTRUCTORS = ("LayerDecayOptimizerConstructor", "LearningRateDecayOptimizerConstructor")
_SCHEDULES = {
    **dict.fromkeys(("PolyLR", "PolyLRRatio", "poly", "Poly"), "poly"),
    **dict.fromkeys(("CosineAnnealingLR", "CosineAnnealing"), "cosine"),
    **dict.fromkeys(("MultiStepLR", "StepLR", "step", "Step"), "step"),
    **dict.fromkeys(("fixed", "Fixed"), "constant"),
}
_HOOKS_WITHOUT_EFFECT = ("EmptyCacheHook", "SyncBuffersHook", "SegVisualizationHook")
_MAX_MILESTONES = 100
_Multipliers = dict[str, tuple[float, float]]
"""The factors on the learning rate and on the weight decay, by parameter name."""


def read_train(config: ConfigSection, model: ModelSettings, *, is_other_model: bool = False) -> dict[str, Any]:
    """Read the keys of `train`. 1.x's `optim_wrapper` replaces 0.x's `optimizer` and `optimizer_config`.

    `is_other_model` says that `model` replaces the config's, for which the optimiser was tuned.
    """
    wrapper = config.section("optim_wrapper")
    optimiser = wrapper.section("optimizer") or config.section("optimizer")
    hook = wrapper or config.section("optimizer_config")
    accumulate = hook.get("accumulative_counts", PositiveInt) or hook.get("cumulative_iters", PositiveInt, 1)
    train: dict[str, Any] = {"accumulate": accumulate}
    settings = _read_optimiser(optimiser) if optimiser.kind in _DEFAULT_WEIGHT_DECAY else {}
    if settings and is_other_model and not _suits(model, config):
        other = "a convolutional network" if uses_attention(model) else "a transformer"
        config.note(f"The config's optimiser was tuned for {other}, so the one that suits {model.name} is used.")
        train["precision"] = _read_precision(config, hook)
    elif settings:
        read_groups = _read_general_groups if is_other_model else _read_parameter_groups
        train |= read_groups(config, wrapper or optimiser, model) | settings
        clipping = hook.section("clip_grad") or hook.section("grad_clip")
        train |= {"clip": clipping.get("max_norm", PositiveFloat), "precision": _read_precision(config, hook)}
        clipping.note_unless(norm_type=2, clip_value=None)
    elif optimiser:
        optimiser.note_ignored(f"the optimiser {optimiser.kind} or its settings. It uses AdamW instead")

    batch = config.section("train_dataloader").get("batch_size", PositiveInt)
    batch = batch or config.section("data").get("samples_per_gpu", PositiveInt)
    if batch:
        train["batch"] = batch
    if config.section("model").section("backbone").get("with_cp", bool):
        train["checkpointing"] = True
    seed = (config.section("randomness") or config).get("seed", NonNegativeInt)
    if seed is not None:
        train["seed"] = seed
    config.section("auto_scale_lr").note_unless(enable=False)
    for custom_hook in config.sections("custom_hooks"):
        if custom_hook.kind == "EarlyStoppingHook":
            train["patience"] = patience = custom_hook.get("patience", PositiveInt, 5)
            config.note(f"The run ends early if {patience} validations are no better than the {patience} before them.")
        elif custom_hook.kind not in _HOOKS_WITHOUT_EFFECT:
            custom_hook.note_ignored(f"{custom_hook.kind} ({custom_hook.key})")
    return train | _read_schedule(config, settings.get("lr"), accumulate)


def _suits(model: ModelSettings, config: ConfigSection) -> bool:
    """Return whether `model` and the config's own are both transformers, or both not."""
    return uses_attention(model) == uses_attention(parse_model_name(find_nearest_model(config)))


def _read_optimiser(optimiser: ConfigSection) -> dict[str, Any]:
    train = {
        "optimizer": optimiser.kind.lower(),
        "weight_decay": optimiser.get("weight_decay", NonNegativeFloat, _DEFAULT_WEIGHT_DECAY[optimiser.kind]),
        **optimiser.pick("betas"),
    }
    if optimiser.kind == "SGD":
        train["momentum"] = optimiser.get("momentum", float, 0.0)
    if lr := optimiser.get("lr", NonNegativeFloat, 1e-3):
        train["lr"] = lr
    else:
        optimiser.note_ignored("the learning rate of 0")
    optimiser.note_unless(eps=1e-8, nesterov=False, dampening=0, amsgrad=False)
    optimiser.note_unread("constructor", "paramwise_cfg", "foreach", "fused")
    return train


def _read_precision(config: ConfigSection, hook: ConfigSection) -> str:
    if hook.get("dtype", str) == "bfloat16":
        return "bf16"
    return "fp16" if "Amp" in hook.kind or "Fp16" in hook.kind or "fp16" in config else "fp32"


def _read_parameter_groups(config: ConfigSection, optimiser: ConfigSection, model: ModelSettings) -> dict[str, Any]:
    """Read `paramwise_cfg`, which gives some parameters a different learning rate or weight decay."""
    paramwise = optimiser.section("paramwise_cfg")
    constructor = optimiser.get("constructor", str, "Default")
    train: dict[str, Any] = {"backbone_lr": 1.0, "layer_decay": 1.0, "rules": ()}
    if constructor in _LAYER_DECAY_CONSTRUCTORS:
        key = "layer_decay_rate" if "layer_decay_rate" in paramwise else "decay_rate"
        rate = paramwise.get_required(key, Annotated[float, Field(gt=0, le=1)])
        train |= {"decay_norms": False, "decay_biases": False}
        if model.backbone["kind"] == "convnext":
            train["rules"] = _to_rules(_compute_convnext_decay(paramwise, rate, _map_parameter_names(config, model)))
        else:
            train["layer_decay"] = rate
        return train

    if not constructor.startswith("Default"):
        optimiser.note_ignored(f"the optimiser constructor {constructor}")
    for option, key in (("decay_norms", "norm_decay_mult"), ("decay_biases", "bias_decay_mult")):
        train[option] = bool(paramwise.get(key, NonNegativeFloat, 1.0))
        paramwise.note_unless(**{key: float(train[option])})  # Only the factors 0 and 1 are supported.
    if custom_keys := paramwise.section("custom_keys"):
        train["backbone_lr"] = custom_keys.section("backbone").get("lr_mult", NonNegativeFloat, 1.0) or 1.0
        multipliers = _apply_custom_keys(custom_keys, _map_parameter_names(config, model))
        for name, (lr, decay) in multipliers.items():
            if name.startswith("backbone."):  # Training multiplies these by backbone_lr as well.
                multipliers[name] = lr / train["backbone_lr"], decay
        train["rules"] = _to_rules(multipliers)
    paramwise.note_unread("bypass_duplicate")
    return train


def _read_general_groups(config: ConfigSection, optimiser: ConfigSection, model: ModelSettings) -> dict[str, Any]:
    """Read as much of `paramwise_cfg` as holds for any model: the rates of the backbone and the head, and no decay."""
    paramwise = optimiser.section("paramwise_cfg")
    keys = paramwise.section("custom_keys")

    def read_factor(key: str, name: str) -> float:
        return float(keys.section(key).get(name, NonNegativeFloat, 1.0))

    head_lr = read_factor("decode_head" if "decode_head" in keys else "head", "lr_mult")
    norm_decay = paramwise.get("norm_decay_mult", NonNegativeFloat, 1.0) * read_factor("norm", "decay_mult")
    train = {
        "backbone_lr": read_factor("backbone", "lr_mult"),
        "layer_decay": 1.0,
        "rules": () if head_lr == 1 else (ParameterRule(match="head.", lr=head_lr),),
        "decay_norms": bool(norm_decay),
        "decay_biases": bool(paramwise.get("bias_decay_mult", NonNegativeFloat, 1.0)),
    }
    if optimiser.get("constructor", str) in _LAYER_DECAY_CONSTRUCTORS and get_family(model.backbone) == "vit":
        rate = Annotated[float, Field(gt=0, le=1)]
        decay = paramwise.get("layer_decay_rate", rate) or paramwise.get("decay_rate", rate, 1.0)
        train |= {"layer_decay": decay, "decay_norms": False, "decay_biases": False}
        paramwise.skip("num_layers", "decay_type")
    if unread := [*keys.unread_keys(), *(key for key in paramwise.unread_keys() if key != "bypass_duplicate")]:
        names = abbreviate([str(key) for key in unread])
        config.note_ignored(f"the parts of paramwise_cfg that concern the replaced model: {names}")
    return train


def _map_parameter_names(config: ConfigSection, model: ModelSettings) -> dict[str, str]:
    """Map the name of each parameter of the network to its name in mmsegmentation."""
    prefixes = list(find_auxiliary_heads(config))
    network = build_meta_network(config, model, class_count=2)
    return {name: to_mmseg_name(name, model, prefixes) for name, _ in network.named_parameters()}


def _apply_custom_keys(custom_keys: ConfigSection, mmseg_names: dict[str, str]) -> _Multipliers:
    """Give each parameter the factors of the longest key that occurs in its mmsegmentation name."""
    by_key = {}
    for key in sorted(custom_keys.values, key=lambda key: (-len(str(key)), str(key))):
        entry = custom_keys.section(key)
        by_key[str(key)] = entry.get("lr_mult", NonNegativeFloat, 1.0), entry.get("decay_mult", NonNegativeFloat, 1.0)
    return {
        name: next((factors for key, factors in by_key.items() if key in mmseg_name), (1.0, 1.0))
        for name, mmseg_name in mmseg_names.items()
    }


def _compute_convnext_decay(paramwise: ConfigSection, rate: float, mmseg_names: dict[str, str]) -> _Multipliers:
    """Compute layer decay for ConvNeXt, where a "layer" is a stage, or three blocks of the third stage."""
    layers = paramwise.get_required("num_layers", PositiveInt)
    by_stage = paramwise.get("decay_type", str) == "stage_wise"

    def find_layer(name: str) -> int:
        if match := re.match(r"backbone\.downsample_layers\.(\d)", name):
            return 0 if by_stage else (0, 2, 3, layers)[min(int(match[1]), 3)]
        if match := re.match(r"backbone\.stages\.(\d)\.(\d+)", name):
            stage, block = int(match[1]), int(match[2])
            return stage + 1 if by_stage else (1, 2, 3 + block // 3, layers)[min(stage, 3)]
        return layers + 1

    exponents = {name: max(layers + 1 - find_layer(mmseg_name), 0) for name, mmseg_name in mmseg_names.items()}
    return {name: (round(rate**exponent, 12), 1.0) for name, exponent in exponents.items()}


def _to_rules(multipliers: _Multipliers) -> tuple[ParameterRule, ...]:
    """Compress the factors into a few rules. Each rule's substring occurs only in names that have the same factors."""
    other_names = {
        factors: "\n".join(name for name in multipliers if multipliers[name] != factors)
        for factors in set(multipliers.values())
    }
    rules: _Multipliers = {}
    for name, factors in multipliers.items():
        if factors != (1.0, 1.0) and not any(substring in name for substring in rules):
            substring = next((part for part in _list_substrings(name) if part not in other_names[factors]), name)
            rules[substring] = factors
    return tuple(ParameterRule(match=substring, lr=lr, decay=decay) for substring, (lr, decay) in rules.items())


def _list_substrings(name: str) -> list[str]:
    """List the runs of consecutive words in a dotted name that do not start with a number, shortest first."""
    words = name.split(".")
    runs = [words[start : start + count] for count in range(1, len(words)) for start in range(len(words) - count + 1)]
    # A dot after a final number keeps `layers.1` from matching `layers.10`.
    return [".".join(run) + ("." if run[-1].isdecimal() else "") for run in runs if not run[0].isdecimal()]


@dataclass(frozen=True)
class _RunLength:
    count: int | None
    in_epochs: bool

    def to_fraction(self, amount: float, in_epochs: bool) -> float | None:
        """Return `amount` as a fraction of the run, or None if one is in epochs and the other in iterations."""
        return min(amount / self.count, 1.0) if self.count and in_epochs == self.in_epochs else None


def _read_schedule(config: ConfigSection, lr: float | None, accumulate: int) -> dict[str, Any]:
    """Read the run's length and the learning-rate schedule. One step is `accumulate` of the config's iterations."""
    loop = config.section("runner") or config.section("train_cfg")
    iterations = loop.get("max_iters", PositiveInt) or config.get("total_iters", PositiveInt)
    epochs = loop.get("max_epochs", PositiveInt) or config.get("total_epochs", PositiveInt)
    if iterations and epochs and ("Epoch" in loop.kind or loop.get("by_epoch", bool)):
        iterations = None
    length = _RunLength(iterations or epochs, in_epochs=not iterations)
    train: dict[str, Any] = {}
    interval = loop.get("val_interval", PositiveInt) or config.section("evaluation").get("interval", PositiveInt)
    if iterations:
        train["steps"] = max(iterations // accumulate, 1)
        if interval:
            train["validate_every"] = max(interval // accumulate, 1)
    elif epochs:
        train["epochs"] = epochs
        config.note("An epoch here has enough crops to cover the training images once, rather than one crop of each.")
        if interval and interval > 1:
            config.note_ignored(f"the validation interval of {interval} epochs")

    schedulers = config.sections("param_scheduler") or config.sections("lr_config")
    if schedulers or "optimizer" in config or "optim_wrapper" in config:
        train |= {"schedule": "constant", "warmup": 0.0}
    for scheduler in schedulers:
        train |= _read_scheduler(scheduler, length, lr)
        if "warmup" in scheduler:  # 0.x gives the warm-up as options of the scheduler.
            amount = scheduler.get("warmup_iters", NonNegativeInt, 0)
            fraction = length.to_fraction(amount, scheduler.get("warmup_by_epoch", bool, False))
            train |= _make_warmup(scheduler, fraction, scheduler.get("warmup_ratio", Share, 0.1))
    return train


def _read_scheduler(scheduler: ConfigSection, length: _RunLength, lr: float | None) -> dict[str, Any]:
    name = scheduler.kind or scheduler.get("policy", str, "")
    in_epochs = scheduler.get("by_epoch", bool, True)
    if name == "LinearLR":
        start_factor, end_factor = scheduler.get("start_factor", Share, 1 / 3), scheduler.get("end_factor", Share, 1.0)
        if start_factor >= end_factor:
            return {"schedule": "poly", "power": 1.0, "final_lr": end_factor}
        fraction = length.to_fraction(scheduler.get("end", NonNegativeInt, 0), in_epochs)
        return _make_warmup(scheduler, fraction, start_factor)
    if name not in _SCHEDULES:
        scheduler.note_ignored(f"the schedule {name} ({scheduler.key})")
        return {}
    if _SCHEDULES[name] == "step":
        return _read_milestones(scheduler, length, in_epochs)
    min_lr = scheduler.get("eta_min", NonNegativeFloat) or scheduler.get("min_lr", NonNegativeFloat, 0.0)
    min_ratio = scheduler.get("eta_min_ratio", Share) or scheduler.get("min_lr_ratio", Share)
    end = scheduler.get("end", PositiveInt)
    if end and length.count and end != length.count:
        scheduler.note(f"{scheduler.key} ends at {end}, but is scaled to the run's length of {length.count}.")
    final_lr = min_ratio or (min(min_lr / lr, 1.0) if lr else 0.0)
    return {"schedule": _SCHEDULES[name], "power": scheduler.get("power", PositiveFloat, 1.0), "final_lr": final_lr}


def _make_warmup(scheduler: ConfigSection, fraction: float | None, start_factor: float) -> dict[str, float]:
    if fraction is None:
        scheduler.note("The warm-up is not counted in the same units as the run, so it covers the first 3% of the run.")
        fraction = 0.03
    return {"warmup": fraction, "warmup_start": start_factor}


def _read_milestones(scheduler: ConfigSection, length: _RunLength, in_epochs: bool) -> dict[str, Any]:
    key = next((key for key in ("milestones", "step_size") if key in scheduler), "step")
    milestones = scheduler.get_required(key, list[PositiveInt] | PositiveInt)
    if isinstance(milestones, int):  # One number is the interval between milestones.
        milestones = range(milestones, length.count or 0, milestones)[:_MAX_MILESTONES]
    fractions = tuple(length.to_fraction(milestone, in_epochs) for milestone in milestones)
    if None in fractions:
        scheduler.note_ignored(f"{scheduler.full_key(key)}, which is not counted in the same units as the run")
        return {}
    return {"schedule": "step", "milestones": fractions, "gamma": scheduler.get("gamma", Share, 0.1)}
