"""The base of heads that end in a 1x1 classifier."""

from abc import abstractmethod

from torch import Tensor, nn

from anysize.models.layers import resize_like
from anysize.models.losses import cell_losses, pixel_losses
from anysize.models.parts import Head
from anysize.models.settings import LossSettings
from anysize.ops.fields import Field, ProjectedField, ResizedField, StoredField


class DenseHead(Head):
    """A subclass gives `embed`; the classifier, the losses and the score fields are the same for all."""

    stride: int
    """Of `embed`. Only the heads that give heatmaps state it."""

    def __init__(
        self,
        width: int,
        classes: int,
        *,
        dropout: float = 0.0,
        align_corners: bool = False,
        loss_weight: float = 1.0,
        bias: float = 0.0,
        mixed_signs: bool = False,
    ) -> None:
        """`bias` is the logit that every pixel starts with.

        `mixed_signs` starts the classifier far from zero. From near zero, the first steps can give every channel to
        the commonest class; after a ReLU, another class is then held under one half until its bias catches up.
        """
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.classifier = nn.Conv2d(width, classes, 1)
        nn.init.normal_(self.classifier.weight, std=1.2 / width**0.5 if mixed_signs else 0.01)
        nn.init.constant_(self.classifier.get_parameter("bias"), bias)
        self.align_corners = align_corners
        self.loss_weight = loss_weight

    @abstractmethod
    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        """(N, width, h, w) for the classifier, at any stride."""

    def forward(self, features: list[Tensor], images: Tensor) -> Tensor:
        """Logits (N, K, h, w) at the stride of `embed`."""
        return self.classifier(self.dropout(self.embed(features, images)))

    def fields(self, features: list[Tensor], images: Tensor) -> list[Field]:
        coarse: list[Field]
        if self.classifier.out_channels > self.classifier.in_channels:
            # With more classes than channels, the embedding is the smaller thing to keep.
            weight, bias = self.classifier.weight.flatten(1), self.classifier.get_parameter("bias")
            coarse = [ProjectedField(StoredField(planes), weight, bias) for planes in self.embed(features, images)]
        else:
            coarse = [StoredField(logits) for logits in self(features, images).contiguous()]
        return [ResizedField(field, (images.shape[2], images.shape[3]), self.align_corners) for field in coarse]

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor, settings: LossSettings
    ) -> dict[str, Tensor]:
        logits = self(features, images).float()
        if settings.reduced and logits.shape[2:] != labels.shape[1:]:
            losses = cell_losses(logits, labels, settings)
        else:
            losses = pixel_losses(resize_like(logits, labels, self.align_corners), labels, settings)
        return {name: self.loss_weight * loss for name, loss in losses.items()}
