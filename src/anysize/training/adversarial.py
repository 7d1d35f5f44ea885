"""Training Mask R-CNN against discriminators: one forward pass, the network's step, then theirs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anysize.errors import InputError
from anysize.models.heads.maskrcnn.discriminators import Discriminators, Evidence
from anysize.models.heads.maskrcnn.head import MaskRCNNHead
from anysize.models.network import Network
from anysize.plan.plan import Plan
from anysize.training.learner import Learner, section
from anysize.training.team import Team
from anysize.training.update import Batch, SupervisedUpdate

_PREFIX = "discriminators/"


class AdversarialUpdate(SupervisedUpdate):
    """The discriminators are in the checkpoint, and no part of the model. The losses returned are the network's."""

    def __init__(self, network: Network, plan: Plan, team: Team) -> None:
        if not isinstance(head := network.head, MaskRCNNHead):
            cause = f"--adversarial judges Mask R-CNN's boxes and masks, and the model is {plan.model.name}"
            raise InputError(cause, "Leave it out, or train on objects with --model maskrcnn.")
        super().__init__(network, plan, team)
        self._head, self._settings = head, plan.train.discriminators
        self.discriminators = Discriminators(
            head.width,
            head.mask_size,
            self._settings.width or max(head.width // 4, 1),
            self._settings.mask_weight,
            self._settings.box_weight,
        )
        self.discriminators.to(device=team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        slower = plan.train.model_copy(update={"lr": plan.train.lr * self._settings.lr})
        self._opponent = Learner(self.discriminators, slower, team)
        self._shown: list[Evidence] = []

    def __call__(self, batches: Sequence[Batch], rate_factor: float) -> dict[str, float] | None:
        self.discriminators.requires_grad_(False)
        losses = super().__call__(batches, rate_factor)
        self.discriminators.requires_grad_(True)
        shown, self._shown = self._shown, []
        if losses is not None:
            self._opponent.step([partial(self.discriminators.own_losses, evidence) for evidence in shown], rate_factor)
        return losses

    def losses(self, images: Tensor, targets: Any, cached: list[Tensor] | None = None) -> dict[str, Tensor]:
        features = self.network.features(images, cached)
        losses, attempts = self._head.attempt(features, images, targets, self.network.loss)
        evidence = Evidence.of(attempts, self._settings.regions)
        self._shown.append(evidence.detached())
        return losses | self.discriminators.network_losses(evidence)

    def modules(self) -> list[nn.Module]:
        return [self.network, self.discriminators]

    def state(self) -> dict[str, Tensor]:
        return super().state() | {_PREFIX + name: tensor for name, tensor in self._opponent.state().items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        super().restore(tensors)
        self._opponent.restore(section(tensors, _PREFIX))
