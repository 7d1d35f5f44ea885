"""One optimiser step. The loop knows nothing of losses, precision or devices: it only calls an update."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anysize.inference.predictor import place
from anysize.models.network import Network
from anysize.plan.plan import Plan
from anysize.training.learner import Learner
from anysize.training.team import Team

Batch = tuple[Tensor, Any] | tuple[Tensor, Any, list[Tensor]]
"""Images (N, C, H, W), the task's targets and, if they are cached, the frozen backbone's maps."""


class SupervisedUpdate:
    def __init__(self, network: Network, plan: Plan, team: Team) -> None:
        self.network = place(network, team.device)
        self._method = plan.bound_task().method
        network.backbone.set_checkpointing(plan.train.checkpointing)
        self._learner = Learner(network, plan.train, team)

    def __call__(self, batches: Sequence[Batch], rate_factor: float) -> dict[str, float] | None:
        """Take one step on the batches' mean gradient and return the losses, or None if they were not finite."""
        return self._learner.step([partial(self._objective, batch) for batch in batches], rate_factor)

    @property
    def has_updated(self) -> bool:
        """Whether the latest step came as far as changing the network's weights."""
        return self._learner.has_updated

    def settle_norms(self, settled: bool) -> None:
        """Whether the coming steps use the network's running statistics, and leave them as they are."""
        self._learner.norms_are_settled = settled

    def _objective(self, batch: Batch) -> dict[str, Tensor]:
        images, *rest = self._learner.fabric.to_device(batch)
        return self.losses(images.contiguous(memory_format=torch.channels_last), *rest)

    def losses(self, images: Tensor, targets: Any, cached: list[Tensor] | None = None) -> dict[str, Tensor]:
        """What the network minimises on one batch."""
        return self._method.losses(self.network, images, targets, cached)

    def modules(self) -> list[nn.Module]:
        """All that is trained."""
        return [self.network]

    def state(self) -> dict[str, Tensor]:
        """Everything that the next step depends on."""
        return self._learner.state()

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self._learner.restore(tensors)


def build_update(network: Network, plan: Plan, team: Team) -> SupervisedUpdate:
    kind = SupervisedUpdate
    if plan.train.adversarial:
        # It brings in torchvision, which other runs need not wait for.
        from anysize.training.adversarial import AdversarialUpdate

        kind = AdversarialUpdate
    update = kind(network, plan, team)
    if plan.train.sync_norms:
        team.share_norms(update.modules())
    return update
