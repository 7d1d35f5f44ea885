"""The base class of the built-in backbones, and helpers that check their options and initialise their weights."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anysize.errors import InputError
from anysize.models.parts import Backbone

Layers = Sequence[Iterable[nn.Module | nn.Parameter | None]]


class DropPath(nn.Dropout):
    """Stochastic depth: in training, drops a residual branch (N, ...) for whole images at a time."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        return input * super().forward(input.new_ones(len(input), *[1] * (input.ndim - 1)))


class BlockBackbone(Backbone):
    """Implements gradient checkpointing, freezing and layer depths. A subclass calls its blocks through `run`."""

    def __init__(self) -> None:
        super().__init__()
        self._checkpointing = False
        self._frozen: list[nn.Module] = []

    def set_checkpointing(self, enabled: bool) -> None:
        self._checkpointing = enabled

    def run(self, block: nn.Module, *inputs: Any) -> Any:
        if not (self._checkpointing and torch.is_grad_enabled()):
            return block(*inputs)
        contexts = nullcontext(), _keep_running_statistics(block)  # For the forward pass, and for the recomputation.
        return checkpoint(block, *inputs, use_reentrant=False, context_fn=lambda: contexts)

    def load_pretrained(self, source: str) -> None:
        raise InputError(
            "this backbone does not support pretrained weights", "To fine-tune a model, use --from.", source
        )

    def freeze(self, modules: Iterable[nn.Module], *, weights: bool = True) -> None:
        """Keep `modules` in evaluation mode during training. If `weights` is true, also freeze their weights."""
        for module in modules:
            self._frozen.append(module.eval())
            if weights:
                module.requires_grad_(False)

    def freeze_norms(self, *, statistics: bool, weights: bool = False) -> None:
        """Freeze the running statistics of every BatchNorm, or its scales and shifts, or both."""
        norms = [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]
        if statistics:
            self.freeze(norms, weights=False)
        if weights:
            for norm in norms:
                norm.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    @abstractmethod
    def list_layers(self) -> Layers:
        """Return the members of each layer, from the input up. Parameters that are left out count as the top layer."""

    def layer_depths(self) -> dict[str, int]:
        layers = self.list_layers()
        depths = {}
        for index, layer in enumerate(layers):
            for member in layer:
                for parameter in member.parameters() if isinstance(member, nn.Module) else [member]:
                    depths[id(parameter)] = len(layers) - index
        return {name: depths.get(id(parameter), 1) for name, parameter in self.named_parameters()}


@contextmanager
def _keep_running_statistics(block: nn.Module) -> Iterator[None]:
    """Stop BatchNorm from counting the batch a second time while a checkpointed block is recomputed."""
    momenta = {norm: norm.momentum for norm in block.modules() if isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm)}
    try:
        for norm in momenta:
            norm.momentum = 0.0
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum


def check_indices(out_indices: Sequence[int], count: int, what: str) -> None:
    if not out_indices or list(out_indices) != sorted(set(out_indices)) or out_indices[-1] >= count:
        raise ValueError(f"out_indices {list(out_indices)} must rise, and name some of the {what} 0 to {count - 1}")


def check_lengths(count: int, **options: Sequence[object]) -> None:
    for name, values in options.items():
        if len(values) != count:
            raise ValueError(f"{name} needs {count} entries, not {len(values)}")


def schedule_drop_path(last: float, depths: Sequence[int]) -> list[list[float]]:
    """Return the stochastic depth rate of each block in each stage. It grows linearly from 0 to `last`."""
    rates = (last * index / max(sum(depths) - 1, 1) for index in range(sum(depths)))
    return [[next(rates) for _ in range(depth)] for depth in depths]


def init_normal(module: nn.Module, *kinds: type[nn.Linear] | type[nn.Conv2d]) -> None:
    """Give the layers of these `kinds` the small normal weights and zero biases of transformers and ConvNeXt."""
    for layer in module.modules():
        if isinstance(layer, kinds):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def init_kaiming(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
