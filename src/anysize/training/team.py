"""The processes that train one network together. With one process, every method here does nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from lightning_fabric.plugins.collectives import TorchCollective
from torch import Tensor, nn

from anysize.cluster.group import Group
from anysize.training.norms import SharedNorms


@dataclass
class Team:
    """Rank 0 leads: it alone keeps time and writes. The others take the steps that it orders through `group`.

    Gradients are averaged after the backward pass and not by hooks during it, so a process whose batch leaves a
    branch unused (no object, so no mask loss) needs no special care, nor does a second optimiser.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    group: Group = field(default_factory=Group)
    link: TorchCollective | None = None
    norms: SharedNorms | None = None

    @classmethod
    def of(cls, group: Group, device_name: str) -> "Team":
        """Every process of `group` calls it."""
        device = group.device(device_name)
        return cls(device, group.rank, group.size, group, group.link_for(device))

    def share_weights(self, modules: Sequence[nn.Module]) -> None:
        """Give every process the leader's parameters and buffers."""
        if self.link is not None:
            for tensor in (tensor for module in modules for tensor in module.state_dict().values()):
                tensor.copy_(self.link.broadcast(tensor.contiguous(), 0))

    def share_norms(self, modules: Sequence[nn.Module]) -> None:
        """From now on, the modules' BatchNorm layers take their statistics over the batches of all processes."""
        if self.link is not None:
            self.norms = SharedNorms(modules, self.link, self.device)

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Around a batch's forward and backward pass, with `turn_back` between them."""
        if self.norms is None:
            yield
            return
        with self.norms.one_pass():
            yield

    def turn_back(self) -> None:
        if self.norms is not None:
            self.norms.forward_is_over = True

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, which all give the same shapes in the same order."""
        if self.link is None or not tensors:
            return
        flat = self.link.all_reduce(torch.cat([tensor.reshape(-1).float() for tensor in tensors])).div_(self.size)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))

    def average_gradients(self, module: nn.Module) -> None:
        """A gradient that some process lacks counts as zero there. One that all lack stays absent."""
        if self.size == 1:
            return
        parameters = list(module.parameters())
        present = torch.tensor([float(parameter.grad is not None) for parameter in parameters], device=self.device)
        self.average([present])
        for parameter, share in zip(parameters, present.tolist(), strict=True):
            if share and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.average([parameter.grad for parameter in parameters if parameter.grad is not None])
