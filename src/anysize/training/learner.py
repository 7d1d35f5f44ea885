"""A module with its optimiser: precision, gradients across processes, bad steps, and the state to resume from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins import MixedPrecision
from lightning_fabric.strategies import SingleDeviceStrategy
from torch import Tensor, nn

from anysize.ops.memory import keep_freed_memory
from anysize.plan.hardware import pick_precision
from anysize.plan.train_settings import TrainSettings
from anysize.training.optimiser import build_optimiser
from anysize.training.team import Team

Objective = Callable[[], dict[str, Tensor]]
"""Computes one batch's losses, under the same names on every batch and process."""


class _Runner(nn.Module):
    """Fabric applies precision around `forward` alone. Tensors given to it would be rounded, coordinates included."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, objective: Objective) -> dict[str, Tensor]:
        return objective()


class Learner:
    """`module` is on the team's device. Each learner has its own fp16 scale, so several can take turns."""

    def __init__(self, module: nn.Module, settings: TrainSettings, team: Team) -> None:
        self._module, self._settings, self._team = module, settings, team
        self.norms_are_settled = False
        self.has_updated = False
        """Whether the latest step came as far as changing the weights."""
        device = team.device
        if device.type == "cpu":
            keep_freed_memory()
        precision = pick_precision(settings.precision, device)
        self._scaler = torch.amp.GradScaler(device.type) if precision == "fp16" else None
        plugins: Any = []
        if precision != "fp32":
            plugins = [MixedPrecision("16-mixed" if self._scaler else "bf16-mixed", device.type, self._scaler)]
        self.fabric = Fabric(accelerator=device.type, strategy=SingleDeviceStrategy(device), plugins=plugins)
        # A fused optimiser unscales fp16 gradients itself, which leaves no place to clip them.
        self._optimiser = build_optimiser(module, settings, fused=self._scaler is None and device.type != "mps")
        self._run, self._stepper = self.fabric.setup(_Runner(module), self._optimiser)

    def step(self, objectives: Sequence[Objective], rate_factor: float) -> dict[str, float] | None:
        """Take one step on the objectives' mean gradient and return the losses, or None if they were not finite."""
        self.has_updated = False
        self._module.train()
        for layer in self._module.modules() if self.norms_are_settled else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        for group in self._optimiser.param_groups:
            group["lr"] = group["initial_lr"] * rate_factor
        # A forward pass that overflows also poisons BatchNorm's running statistics.
        statistics = [
            buffer
            for name, buffer in self._module.named_buffers()
            if "running_" in name or name.endswith("num_batches_tracked")
        ]
        kept = [buffer.clone() for buffer in statistics]
        finite = False
        try:
            totals = self._compute_gradients(objectives)
            finite = bool(torch.stack(list(totals.values())).isfinite().all()) and self._follow_gradients()
        finally:
            # After an exception too, so that the state of the previous step can be saved.
            if not finite:
                for buffer, before in zip(statistics, kept, strict=True):
                    buffer.copy_(before)
        self._stepper.zero_grad()
        return {name: float(total) for name, total in totals.items()} if finite else None

    def _compute_gradients(self, objectives: Sequence[Objective]) -> dict[str, Tensor]:
        """Return the losses. They and the gradients are means over the objectives and the processes."""
        totals: dict[str, Tensor] = {}
        for objective in objectives:
            with self._team.one_pass():
                losses = self._run(objective)
                self._team.turn_back()
                # A batch with nothing to teach gives constants, which must pass through the scaler like any loss.
                self.fabric.backward((torch.stack(list(losses.values())).sum() / len(objectives)).requires_grad_())
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach() / len(objectives)
        self._team.average_gradients(self._module)
        self._team.average([totals[name] for name in sorted(totals)])
        return totals

    def _follow_gradients(self) -> bool:
        """Clip the gradients and step on them, if there are any. False if they were not finite."""
        parameters = [parameter for parameter in self._module.parameters() if parameter.grad is not None]
        if not parameters:
            return True
        if self._scaler is not None:
            self._scaler.unscale_(self._optimiser)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        # The scaler must see an overflow, to skip that step and lower its scale.
        if self._scaler is None and not norm.isfinite():
            return False
        if self._settings.clip is not None:
            nn.utils.clip_grads_with_norm_(parameters, self._settings.clip, norm)
        self.has_updated = True
        self._stepper.step()
        return True

    def state(self) -> dict[str, Tensor]:
        """Everything that the next step depends on."""
        tensors = {f"network/{name}": tensor for name, tensor in self._module.state_dict().items()}
        for name, parameter in self._module.named_parameters():
            for key, value in self._optimiser.state.get(parameter, {}).items():
                if value is not None:
                    tensors[f"optimiser/{name}/{key}"] = value
        if self._scaler is not None:
            tensors |= {f"scaler/{key}": torch.tensor(value) for key, value in self._scaler.state_dict().items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self._module.load_state_dict(section(tensors, "network/"))
        for path, value in section(tensors, "optimiser/").items():
            name, _, key = path.rpartition("/")
            parameter = self._module.get_parameter(name)
            if key == "step":
                restored = value.to(parameter.device if self._optimiser.defaults["fused"] else "cpu", copy=True)
            else:
                # Fused optimisers walk memory in order, so a moment must be laid out as its parameter is.
                restored = torch.empty_like(parameter).copy_(value)
            self._optimiser.state[parameter][key] = restored
        if self._scaler is not None and (scaler := section(tensors, "scaler/")):
            self._scaler.load_state_dict({key: value.item() for key, value in scaler.items()})


def section(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
