"""A backbone, a neck and heads as one module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anysize.geometry import Size, Window, round_up
from anysize.models.parts import Backbone, FeatureSpec, Head, Neck
from anysize.models.settings import LossSettings
from anysize.ops.fields import Field
from anysize.structures.objects import Objects


class Network(nn.Module):
    """Takes normalised images (N, C, H, W) with sides of at least `spec.minimum`."""

    def __init__(
        self, backbone: Backbone, neck: Neck | None, head: Head, auxiliary: Sequence[Head], loss: LossSettings
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.head = head
        self.auxiliary = nn.ModuleList(auxiliary)
        self.loss = loss
        self.spec: FeatureSpec = (neck or backbone).spec

    def features(self, images: Tensor, cached: list[Tensor] | None = None) -> list[Tensor]:
        """`cached` stands in for what a frozen backbone gives on `images`."""
        features = self.backbone(images) if cached is None else cached
        return features if self.neck is None else self.neck(features, images)

    def fields(self, images: Tensor) -> list[Field]:
        """Each image's class scores, of size (H, W), computed when they are read."""
        return self.head.fields(self.features(images), images)

    def objects(self, images: Tensor) -> list[Objects]:
        """Each image's objects, with their scores and box-local masks."""
        return self.head.objects(self.features(images), images)

    def with_higher_limits(self, factor: int) -> "Network":
        """A network on the same weights that gives up to `factor` times as many objects.

        It runs in PyTorch, since the limits of an exported graph are fixed.
        """
        return Network(self.backbone, self.neck, self.head.with_higher_limits(factor), [], self.loss).eval()

    def forward(self, images: Tensor) -> Tensor:
        """All class scores at once, as (N, K, H, W). The predictor uses `fields`, which needs far less memory."""
        return torch.stack([field.read(Window.of(field.size)) for field in self.fields(images)])

    def losses(self, images: Tensor, labels: Any, cached: list[Tensor] | None = None) -> dict[str, Tensor]:
        """Named scalars to be summed, for labels as `Head.losses` takes them."""
        features = self.features(images, cached)
        losses = self.head.losses(features, images, labels, self.loss)
        for index, head in enumerate(self.auxiliary):
            assert isinstance(head, Head)
            terms = head.losses(features, images, labels, self.loss)
            losses |= {f"auxiliary{index}.{name}": loss for name, loss in terms.items()}
        return losses

    def input_size(self, size: Size, *, aligned: bool = True) -> Size:
        """The size to pad an input of `size` to: one that runs and, if `aligned`, that no stride rounds."""
        multiple = self.spec.multiple if aligned else 1
        height, width = (round_up(max(side, self.spec.minimum), multiple) for side in size)
        return height, width
