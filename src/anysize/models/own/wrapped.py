"""A module that takes any height and width."""

from typing import Any

import torch
from torch import Tensor, nn

from anysize.errors import InputError
from anysize.models.own.contract import Contract
from anysize.models.own.fitting import run_fitted
from anysize.models.own.outputs import tensors_in
from anysize.structures import InputSpec


class Wrapped(nn.Module):
    """`module`, padded, tiled and cropped by its `contract`. `anysize.wrap` makes one.

    `input` tells how images from files are normalised for it. `forward` takes tensors as the module itself does.
    """

    def __init__(self, module: nn.Module, contract: Contract, input: InputSpec | None = None) -> None:
        super().__init__()
        self.module = module
        self.contract = contract
        self.input: InputSpec | None = input
        self.training = module.training
        self._has_batch_norm = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in module.modules())

    def forward(self, images: Tensor, *args: Any, **kwargs: Any) -> Any:
        """What the module returns, for images (N, C, H, W) of any size. Other arguments are passed on as they are.

        A module with an output for each pixel gives H x W. One with a stride gives as many cells as it does for
        sizes that it accepts, and otherwise as many as cover the image.
        """
        contract = self.contract
        if images.ndim != 4 or not images.shape[2] * images.shape[3]:
            raise InputError(f"the input has the shape {tuple(images.shape)}", "Give images (N, C, H, W).")
        loses_pixels = any(side.margin and side.stride and side.stride <= 1 for side in contract.sides)
        if contract.accepts((images.shape[2], images.shape[3])) and not loses_pixels:
            return self.module(images, *args, **kwargs)
        return self._fitted(images, args, kwargs, cover=loses_pixels)

    def scores(self, images: Tensor) -> Tensor:
        """The main output as logits (N, K, h, w) that span the images, whatever the module's margin."""
        output = self.contract.output
        scores = tensors_in(self._fitted(images, (), {}, cover=True))
        if output.name not in scores:
            # In training, a module with auxiliary heads may return several tensors in place of one.
            alike = (own for own in scores.values() if own.ndim >= 4 and output.planes in own.shape[1:])
            scores[output.name] = max(alike, key=lambda own: own.shape[-2] * own.shape[-1])
        main = scores[output.name]
        main = main[:, 0] if main.ndim == 5 else main  # deep supervision, stacked with the finest first
        main = main.permute(0, 3, 1, 2) if output.channels_last else main
        main = main.reshape(len(images), -1, *main.shape[-2:])
        if output.squash is None or (self.module.training and output.logits_in_training):
            return main
        if output.squash == "sigmoid" or output.planes == 1:
            return torch.logit(main.float(), 1e-7)
        return main.float().clamp(min=1e-30).log()

    def _fitted(self, images: Tensor, args: Any, kwargs: Any, *, cover: bool) -> Any:
        # At the least size a map may be one cell, from which BatchNorm cannot learn.
        alone = self.training and self._has_batch_norm and len(images) == 1
        least = 1, self.contract.sides[1].minimum + alone
        return run_fitted(
            lambda tile: self.module(tile, *args, **kwargs), images, self.contract, cover=cover, least=least
        )
