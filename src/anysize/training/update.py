"""Updating a network on the batches of one step, with its supervised losses alone or also against discriminators."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.inference.tuned import is_3x3, is_tunable
from anysize.models.heads.dense import DenseHead
from anysize.models.layers import BatchNorm
from anysize.models.network import Network
from anysize.ops.devices import get_memory_format, move_to_device, upload
from anysize.ops.precision import emulate_half_precision
from anysize.ops.winograd import conv3x3
from anysize.plan.plan import Plan
from anysize.training.batches import Batch, map_tensors
from anysize.training.optimiser import ModuleOptimiser, select_prefix

_DISCRIMINATOR_PREFIX = "discriminators/"
_MIN_SYNCED_BATCH = 4
"""In a smaller total batch, SyncBatchNorm would normalise a globally pooled branch over too few values."""


class SupervisedUpdate:
    """Moves `network` to `device`, and trains it on the losses of the plan's method."""

    def __init__(self, network: Network, plan: Plan, device: torch.device, world: World) -> None:
        self.network, self._device = move_to_device(network, device), device
        self._method = plan.get_task().method
        network.backbone.set_checkpointing(plan.train.checkpointing)
        self.optimiser = ModuleOptimiser(network, plan.train, device, world)
        self._replacements: dict[nn.Module, nn.Module] = {}
        if device.type == "cpu" and is_tunable(network):
            self._replacements = {conv: _WinogradConv2d(conv) for conv in network.modules() if is_3x3(conv)}
            self._replacements |= {conv: _SubsampledConv2d(conv) for conv in network.modules() if _is_narrow(conv)}
        has_enough_values = plan.train.batch * world.size >= _MIN_SYNCED_BATCH
        if device.type == "cuda" and world.size > 1 and plan.train.sync_norms and has_enough_values:
            self._replacements = make_sync_batch_norms(network, world.tensor_group(device))
        self._momenta: dict[Any, float] = {}
        if plan.train.start_from is None:
            for layer in network.modules():
                if isinstance(layer, nn.BatchNorm2d) and layer.momentum:
                    self._momenta[self._replacements.get(layer, layer)] = layer.momentum

    def __call__(self, batches: Sequence[Batch], lr_factor: float) -> dict[str, float] | None:
        """Take one step on the batches' mean gradient and return the losses, or None if they were not finite."""
        with (
            emulate_half_precision(self._device, self.optimiser.dtype),
            replace_layers(self.network, self._replacements),
        ):
            return self._step(batches, lr_factor)

    def warm_up_norms(self, step: int) -> None:
        """Give BatchNorm a cumulative average in the first steps, so its initial statistics do not bias a short run."""
        for layer, momentum in self._momenta.items():
            layer.momentum = max(momentum, 1 / (step + 1))

    def losses(self, images: Tensor, targets: Any, cached: list[Tensor] | None = None) -> dict[str, Tensor]:
        """Return what the network minimises on one batch of images (N, C, H, W)."""
        return self._method.losses(self.network, images, targets, cached)

    def state_dict(self) -> dict[str, Tensor]:
        return self.optimiser.state_dict()

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.optimiser.load_state_dict(tensors)

    def _step(self, batches: Sequence[Batch], lr_factor: float) -> dict[str, float] | None:
        def compute_losses(batch: Batch) -> dict[str, Tensor]:
            images, targets, *cached = map_tensors(partial(upload, device=self._device), batch)
            images = images.contiguous(memory_format=get_memory_format(self._device))
            return self.losses(images, targets, *map_tensors(Tensor.float, cached))

        return self.optimiser.step([partial(compute_losses, batch) for batch in batches], lr_factor)


class AdversarialUpdate(SupervisedUpdate):
    """Trains Mask R-CNN against discriminators. Their step reuses the RoI outputs of the network's step.

    The discriminators are stored in the checkpoint, but not in the model. Only the network's losses are logged.
    """

    def __init__(self, network: Network, plan: Plan, device: torch.device, world: World) -> None:
        # These load torchvision, which other runs need not wait for.
        from anysize.models.heads.maskrcnn.discriminators import DiscriminatorInputs, Discriminators
        from anysize.models.heads.maskrcnn.head import MaskRCNNHead

        head, settings = network.head, plan.train.discriminators
        if not isinstance(head, MaskRCNNHead):
            cause = f"--adversarial works only with Mask R-CNN, and the model is {plan.model.name}"
            raise InputError(cause, "Leave it out, or train on objects with --model maskrcnn.")
        super().__init__(network, plan, device, world)
        self._head = head
        self._make_inputs = lambda roi_outputs: DiscriminatorInputs.of(roi_outputs, settings.regions)
        self._pending_inputs: list[DiscriminatorInputs] = []
        width = settings.width or max(head.width // 4, 1)
        self.discriminators = Discriminators(
            head.width, head.mask_size, width, settings.mask_weight, settings.box_weight
        )
        move_to_device(self.discriminators, device)
        train = plan.train.model_copy(update={"lr": plan.train.lr * settings.lr})
        self._discriminator_optimiser = ModuleOptimiser(self.discriminators, train, device, world)

    def losses(self, images: Tensor, targets: Any, cached: list[Tensor] | None = None) -> dict[str, Tensor]:
        features = self.network.features(images, cached)
        losses, roi_outputs = self._head.compute_losses_and_rois(features, images, targets, self.network.loss)
        inputs = self._make_inputs(roi_outputs)
        self._pending_inputs.append(inputs.detach())
        return losses | self.discriminators.generator_losses(inputs)

    def state_dict(self) -> dict[str, Tensor]:
        tensors = self._discriminator_optimiser.state_dict()
        return super().state_dict() | {_DISCRIMINATOR_PREFIX + name: tensor for name, tensor in tensors.items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        super().load_state_dict(tensors)
        self._discriminator_optimiser.load_state_dict(select_prefix(tensors, _DISCRIMINATOR_PREFIX))

    def _step(self, batches: Sequence[Batch], lr_factor: float) -> dict[str, float] | None:
        self._pending_inputs = []  # A step that ran out of memory may have left some.
        self.discriminators.requires_grad_(False)
        losses = super()._step(batches, lr_factor)
        self.discriminators.requires_grad_(True)
        pending, self._pending_inputs = self._pending_inputs, []
        if losses is not None:
            functions = [partial(self.discriminators.discriminator_losses, inputs) for inputs in pending]
            self._discriminator_optimiser.step(functions, lr_factor)
        return losses


def build_update(network: Network, plan: Plan, device: torch.device, world: World | None = None) -> SupervisedUpdate:
    update_class = AdversarialUpdate if plan.train.adversarial else SupervisedUpdate
    return update_class(network, plan, device, world or World())


class _WinogradConv2d(nn.Conv2d):
    """Shares a 3x3 convolution's parameters. On a CPU it is up to about twice as fast."""

    def __init__(self, conv: Any) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, padding=1, device="meta")
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, input: Tensor) -> Tensor:
        return conv3x3(input, self.weight, self.bias)


def _is_narrow(conv: nn.Module) -> bool:
    """Return whether a layer is a strided 1x1 convolution whose inputs do not fill whole AVX-512 registers."""
    if type(conv) is not nn.Conv2d or conv.groups != 1 or conv.padding != (0, 0):
        return False
    return conv.kernel_size == (1, 1) and conv.stride != (1, 1) and conv.in_channels % 16 != 0


class _SubsampledConv2d(nn.Conv2d):
    """Shares a narrow convolution's parameters. With AVX-512, torch 2.14 corrupts the heap in the strided form."""

    def __init__(self, conv: Any) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 1, conv.stride, device="meta")
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.conv2d(input[:, :, :: self.stride[0], :: self.stride[1]], self.weight, self.bias)


def make_sync_batch_norms(network: Network, process_group: Any) -> dict[nn.Module, nn.Module]:
    """Return a SyncBatchNorm with the same parameters and buffers for each BatchNorm layer that can have one.

    Every rank must run such a layer in every step, forwards and backwards. What a detection head runs depends on the
    objects in the batch, so there only the backbone is converted. Frozen layers and unknown subclasses are left alone.
    """
    # timm's converter keeps the activation that its BatchNormAct2d includes. Torch's converter would drop it.
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    norm_types = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchNorm, BatchNormAct2d)
    network.train()
    part = network if isinstance(network.head, DenseHead) else network.backbone
    layers = [layer for layer in part.modules() if type(layer) in norm_types and layer.training]
    return {layer: convert_sync_batchnorm(layer, process_group) for layer in layers}


@contextmanager
def replace_layers(network: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> Iterator[None]:
    """Swap layers for the duration of a training step. Prediction, saving and the caller see only the originals."""
    slots = [
        (parent, name, layer)
        for parent in network.modules()
        for name, layer in parent.named_children()
        if layer in replacements
    ]
    try:
        for parent, name, layer in slots:
            setattr(parent, name, replacements[layer])
        yield
    finally:
        for parent, name, layer in slots:
            setattr(parent, name, layer)
