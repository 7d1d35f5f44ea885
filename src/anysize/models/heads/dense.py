"""The base class of heads that classify each pixel."""

from abc import abstractmethod

from torch import Tensor, nn

from anysize.models.layers import resize_like
from anysize.models.losses import low_resolution_losses, pixel_losses
from anysize.models.parts import Head
from anysize.models.settings import LossSettings
from anysize.ops.fields import Field, ProjectedField, ResizedField, StoredField


class DenseHead(Head):
    """A head that ends in a 1x1 classifier. A subclass implements `embed`, and inherits the losses and the scores.

    `bias` is the classifier's initial bias. `large_init` uses larger initial weights, so that early training does not
    collapse to the majority class.
    """

    stride: int
    """The stride of `embed`'s output. Only the heads that support keypoints need to set it."""

    def __init__(
        self,
        width: int,
        classes: int,
        *,
        dropout: float = 0.0,
        align_corners: bool = False,
        loss_weight: float = 1.0,
        bias: float = 0.0,
        large_init: bool = False,
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.classifier = nn.Conv2d(width, classes, 1)
        nn.init.normal_(self.classifier.weight, std=1.2 / width**0.5 if large_init else 0.01)
        nn.init.constant_(self.classifier.get_parameter("bias"), bias)
        self.align_corners = align_corners
        self.loss_weight = loss_weight

    @abstractmethod
    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        """Return the classifier's input (N, width, h, w), which may have any stride."""

    def forward(self, features: list[Tensor], images: Tensor) -> Tensor:
        """Return logits (N, K, h, w) at the stride of `embed`."""
        return self.classifier(self.dropout(self.embed(features, images)))

    def fields(self, features: list[Tensor], images: Tensor) -> list[Field]:
        """Return each image's logits as a field that is upsampled to (H, W) one window at a time."""
        coarse: list[Field]
        if self.classifier.out_channels > self.classifier.in_channels:
            # With more classes than channels, the embedding uses less memory than the logits.
            weight, bias = self.classifier.weight.flatten(1), self.classifier.get_parameter("bias")
            embeddings = self.embed(features, images)
            coarse = [ProjectedField(StoredField(embedding), weight, bias) for embedding in embeddings]
        else:
            coarse = [StoredField(logits) for logits in self(features, images).contiguous()]
        return [ResizedField(field, (images.shape[2], images.shape[3]), self.align_corners) for field in coarse]

    def dry_run(self, features: list[Tensor], images: Tensor, settings: LossSettings) -> list[Tensor]:
        return list(self.losses(features, images, images[:, 0].new_zeros(images[:, 0].shape), settings).values())

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor, settings: LossSettings
    ) -> dict[str, Tensor]:
        return self.compare(self(features, images), labels, settings)

    def compare(
        self, logits: Tensor, labels: Tensor, settings: LossSettings, prefix: str = "", weight: float = 1.0
    ) -> dict[str, Tensor]:
        """Return the losses of `logits` (N, K, h, w) against `labels` (N, H, W). A further output has a `prefix`."""
        logits, labels = logits.float(), labels.long()
        if settings.reduced and settings.is_plain and logits.shape[2:] != labels.shape[1:]:
            losses = low_resolution_losses(logits, labels, settings)
        else:
            losses = pixel_losses(resize_like(logits, labels, self.align_corners), labels, settings)
        return {prefix + name: weight * self.loss_weight * loss for name, loss in losses.items()}
