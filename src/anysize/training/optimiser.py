"""The optimiser step: parameter groups, the learning-rate schedule, mixed precision and DistributedDataParallel."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from anysize.distributed.world import World
from anysize.models.network import Network
from anysize.ops.memory import keep_freed_memory
from anysize.ops.precision import DTYPES
from anysize.plan.hardware import pick_precision
from anysize.plan.settings import TrainSettings
from anysize.training.muon import Muon, is_hidden_matrix

LossFunction = Callable[[], dict[str, Tensor]]
"""Computes the named scalar losses of one batch. The names are the same on every batch and rank."""

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (*_BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm, nn.LayerNorm)
_EMBEDDING_NAMES = ("pos_embed", "position_bias", "cls_token")


def rate_factor(settings: TrainSettings, done: float) -> float:
    """Return the multiplier on every learning rate at progress `done`, from 0 to 1."""
    if done < settings.warmup:
        return settings.warmup_start + (1 - settings.warmup_start) * done / settings.warmup
    if settings.schedule == "constant":
        return 1.0
    if settings.schedule == "step":
        return settings.gamma ** sum(done >= milestone for milestone in settings.milestones)
    progress = min((done - settings.warmup) / max(1 - settings.warmup, 1e-9), 1)
    decay = (1 - progress) ** settings.power if settings.schedule == "poly" else (1 + math.cos(math.pi * progress)) / 2
    return settings.final_lr + (1 - settings.final_lr) * decay


def build_optimiser(network: nn.Module, settings: TrainSettings, *, fused: bool) -> torch.optim.Optimizer:
    """Build the optimiser, and freeze the parameters whose rate is 0. The schedule scales each group's `initial_lr`."""
    by_rates: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    for name, (lr, decay) in _parameter_multipliers(network, settings).items():
        parameter = network.get_parameter(name)
        if lr == 0:
            parameter.requires_grad_(False)
        if parameter.requires_grad:
            layer = network.get_submodule(name.rpartition(".")[0])
            is_orthogonal = settings.optimizer == "muon" and is_hidden_matrix(name, layer, parameter)
            by_rates.setdefault((settings.lr * lr, settings.weight_decay * decay, is_orthogonal), []).append(parameter)
    groups = [
        {"params": parameters, "lr": lr, "initial_lr": lr, "weight_decay": decay, "is_orthogonal": is_orthogonal}
        for (lr, decay, is_orthogonal), parameters in by_rates.items()
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, momentum=settings.momentum)
    optimiser_class = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "muon": Muon}[settings.optimizer]
    # `fused=False` would also turn off the `foreach` implementation.
    return optimiser_class(groups, lr=settings.lr, betas=settings.betas, fused=fused or None)


def _parameter_multipliers(network: nn.Module, settings: TrainSettings) -> dict[str, tuple[float, float]]:
    """Return the multipliers of each parameter's learning rate and weight decay, by its name."""
    depths = network.backbone.layer_depths() if isinstance(network, Network) else {}
    multipliers = {}
    for name, parameter in network.named_parameters():
        layer = network.get_submodule(name.rpartition(".")[0])
        lr = 1.0
        if name.startswith("backbone."):
            lr = settings.backbone_lr * settings.layer_decay ** depths[name.removeprefix("backbone.")]
        if isinstance(layer, _NORMS):
            decay = float(settings.decay_norms)
        elif parameter.ndim <= 1 or isinstance(layer, nn.Embedding) or any(part in name for part in _EMBEDDING_NAMES):
            decay = float(settings.decay_biases)
        else:
            decay = 1.0
        if rules := [rule for rule in settings.rules if rule.match in name]:
            rule = max(rules, key=lambda rule: len(rule.match))
            lr, decay = lr * rule.lr, decay * rule.decay
        multipliers[name] = lr, decay
    return multipliers


class _LossModule(nn.Module):
    """Puts the computation of a module's losses inside `forward`, where DistributedDataParallel needs it."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module = module
        # A batch with no object may give constant losses. This parameter, which is never updated, is part of every
        # loss. So the backward pass always runs, and this rank takes part in averaging the gradients.
        self.zero = nn.Parameter(torch.zeros((), device=device))
        # `find_unused_parameters` is needed for some batches, and it warns unless at least one parameter is unused.
        self.unused = nn.Parameter(torch.zeros((), device=device))

    def forward(self, compute_losses: LossFunction) -> dict[str, Tensor]:
        return {name: loss.float() + self.zero for name, loss in compute_losses().items()}


class ModuleOptimiser:
    """Takes optimiser steps on a module that is on `device`, with gradients averaged over the ranks of `world`."""

    def __init__(self, module: nn.Module, settings: TrainSettings, device: torch.device, world: World) -> None:
        self._module, self._clip, self._device, self._world = module, settings.clip, device, world
        self.freezes_norm_statistics = False
        """Whether BatchNorm layers use their running statistics in training, and leave them unchanged."""
        self.has_stepped = False
        """This is set just before the weights change. The caller clears it once it has recorded the step."""
        if device.type == "cpu":
            keep_freed_memory()
        self.dtype = DTYPES[pick_precision(settings.precision, device)]
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self._optimiser = build_optimiser(module, settings, fused=device.type != "mps")
        self._model: nn.Module = _LossModule(module, device)
        if world.size > 1:
            # This copies rank 0's weights to all ranks now, and its buffers at the start of each step.
            group = world.tensor_group(device)
            self._model = DistributedDataParallel(self._model, process_group=group, find_unused_parameters=True)

    def step(self, batches: Sequence[LossFunction], lr_factor: float) -> dict[str, float] | None:
        """Take one step on the mean gradient of all ranks' batches, and return the mean losses.

        If the losses or the gradients are not finite, nothing changes on any rank, and the result is None.
        """
        self._module.train()
        if self.freezes_norm_statistics:
            for layer in self._module.modules():
                if isinstance(layer, _BATCH_NORMS):
                    layer.eval()
        for group in self._optimiser.param_groups:
            group["lr"] = group["initial_lr"] * lr_factor
        # A forward pass that overflows also corrupts BatchNorm's running statistics.
        statistics = [
            (buffer, buffer.clone())
            for name, buffer in self._module.named_buffers()
            if "running_" in name or name.endswith("num_batches_tracked")
        ]
        is_finite = False
        try:
            totals = self._compute_gradients(batches)
            parameters = [parameter for parameter in self._module.parameters() if parameter.grad is not None]
            losses, norm_is_finite, norm = self._read_results(totals, parameters)
            if norm_is_finite and all(map(math.isfinite, losses.values())):
                self._apply_gradients(parameters, norm)
                is_finite = True
        finally:
            # They are restored after an exception too, so that the previous step's state can be saved.
            if not is_finite:
                for buffer, before in statistics:
                    buffer.copy_(before)
            self._model.zero_grad()
        return losses if is_finite else None

    def _compute_gradients(self, batches: Sequence[LossFunction]) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for number, compute_losses in enumerate(batches, 1):
            # Accumulated gradients are averaged over the ranks only once, after the last batch.
            skips_sync = isinstance(self._model, DistributedDataParallel) and number < len(batches)
            with self._model.no_sync() if skips_sync else nullcontext():  # type: ignore[operator]
                with nullcontext() if self.dtype == torch.float32 else torch.autocast(self._device.type, self.dtype):
                    losses = self._model(compute_losses)
                self._scaler.scale(torch.stack(list(losses.values())).sum() / len(batches)).backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach() / len(batches)
        return totals

    def _read_results(
        self, totals: dict[str, Tensor], parameters: list[nn.Parameter]
    ) -> tuple[dict[str, float], bool, Tensor]:
        """Return the ranks' mean losses, whether the gradients allow a step, and their norm, with one host sync."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients) if gradients else torch.zeros((), device=self._device)
        *values, norm_value = torch.stack([*totals.values(), norm]).tolist()
        by_rank = self._world.all_gather(dict(zip(totals, values, strict=True)), in_step=True)
        losses = {name: sum(rank[name] for rank in by_rank) / len(by_rank) for name in totals}
        # With fp16 the scaler must see an overflow. It then skips the step itself, and lowers its scale.
        return losses, math.isfinite(norm_value) or self._scaler.is_enabled(), norm

    def _apply_gradients(self, parameters: list[nn.Parameter], norm: Tensor) -> None:
        """Clip the gradients, whose `norm` includes the fp16 scale, and update the weights."""
        if not parameters:
            return
        if self._clip is not None:
            self._scaler.unscale_(self._optimiser)
            nn.utils.clip_grads_with_norm_(parameters, self._clip, norm / self._scaler.scale(torch.ones_like(norm)))
        self.has_stepped = True
        self._scaler.step(self._optimiser)
        self._scaler.update()

    def state_dict(self) -> dict[str, Tensor]:
        """Return all that the next step depends on: the weights, the optimiser's state and the fp16 scale."""
        tensors = {f"network/{name}": tensor for name, tensor in self._module.state_dict().items()}
        for name, parameter in self._module.named_parameters():
            for key, value in self._optimiser.state.get(parameter, {}).items():
                if value is not None:
                    tensors[f"optimiser/{name}/{key}"] = value
        return tensors | {f"scaler/{key}": torch.tensor(value) for key, value in self._scaler.state_dict().items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self._module.load_state_dict(select_prefix(tensors, "network/"))
        for path, value in select_prefix(tensors, "optimiser/").items():
            name, _, key = path.rpartition("/")
            parameter = self._module.get_parameter(name)
            if key == "step":
                restored = value.to(parameter.device if self._optimiser.defaults["fused"] else "cpu", copy=True)
            else:
                # Fused optimisers need each moment to have the same memory layout as its parameter.
                restored = torch.empty_like(parameter).copy_(value)
            self._optimiser.state[parameter][key] = restored
        if scaler := select_prefix(tensors, "scaler/"):
            self._scaler.load_state_dict({key: value.item() for key, value in scaler.items()})


def select_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
