"""The heads of DDRNet and PIDNet. Each has a loss on an early detail map, and PIDNet also learns class boundaries."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from anysize.models.heads.dense import DenseHead
from anysize.models.heads.levels import Level, get_channels, select_level
from anysize.models.layers import BatchNorm, NormActConv, resize_like
from anysize.models.parts import FeatureSpec
from anysize.models.settings import LossSettings
from anysize.settings import Share
from anysize.structures import IGNORE

_CONFIDENT_BOUNDARY = 0.8


def _make_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(NormActConv(inputs, width), BatchNorm(width), nn.ReLU(inplace=True))


class DDRNetHead(DenseHead):
    """One convolution on the map `level`. In training, a second classifier on the finest map adds `detail_weight`."""

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 64,
        level: Level = -1,
        detail_weight: NonNegativeFloat = 0.4,
        dropout: Share = 0.0,
        align_corners: bool = False,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners)
        self.level, self.detail_weight = level, detail_weight
        self.layers = _make_layers(sum(get_channels(spec, level)), width)
        self.detail = _make_layers(spec.channels[0], width)
        self.detail_classifier = nn.Conv2d(width, classes, 1)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        return self.layers(select_level(features, self.level, self.align_corners))

    def _compare_detail(self, features: list[Tensor], labels: Tensor, settings: LossSettings) -> dict[str, Tensor]:
        logits = self.detail_classifier(self.detail(features[0]))
        return self.compare(logits, labels, settings, "detail.", self.detail_weight)

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor, settings: LossSettings
    ) -> dict[str, Tensor]:
        return super().losses(features, images, labels, settings) | self._compare_detail(features, labels, settings)


def find_boundaries(labels: Tensor, width: int) -> Tensor:
    """Return (N, H, W) bool: the labelled pixels next to another class in `labels` (N, H, W), widened by `width`."""
    classes = labels[:, None].float()
    labelled = labels != IGNORE
    # A 2x2 window that holds two classes lies on a boundary. Unlabelled pixels count as neither the least nor the most.
    highest, negated_lowest = (
        F.max_pool2d(F.pad(values.where(labelled[:, None], -torch.inf), (0, 1, 0, 1), value=-torch.inf), 2, 1)
        for values in (classes, -classes)
    )
    edges = (highest > -negated_lowest).float()
    before, after = width // 2, (width - 1) // 2
    return F.max_pool2d(F.pad(edges, (before, after, before, after)), width, 1)[:, 0].bool() & labelled


class PIDNetHead(DDRNetHead):
    """PIDNet's head (Xu et al., 2023). In training, it also predicts class boundaries from the second map.

    Boundaries are `boundary_width` pixels wide. Their loss has `boundary_weight`, and the class loss is counted again,
    with `near_boundary_weight`, wherever one is predicted.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 128,
        level: Level = -1,
        detail_weight: NonNegativeFloat = 0.4,
        boundary_weight: NonNegativeFloat = 20.0,
        near_boundary_weight: NonNegativeFloat = 1.0,
        boundary_width: PositiveInt = 4,
        dropout: Share = 0.1,
        align_corners: bool = False,
    ) -> None:
        options = {"detail_weight": detail_weight, "dropout": dropout}
        super().__init__(spec, classes, width=width, level=level, align_corners=align_corners, **options)
        self.boundary_weight, self.near_boundary_weight = boundary_weight, near_boundary_weight
        self.boundary_width = boundary_width
        [inputs] = get_channels(spec, 1)
        self.boundary = _make_layers(inputs, max(inputs // 2, 1))
        self.boundary_classifier = nn.Conv2d(max(inputs // 2, 1), 1, 1)

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor, settings: LossSettings
    ) -> dict[str, Tensor]:
        logits = self(features, images)
        boundary = resize_like(self.boundary_classifier(self.boundary(features[1])).float(), labels, self.align_corners)
        near_boundary = labels.where(boundary[:, 0].sigmoid() > _CONFIDENT_BOUNDARY, IGNORE)
        return (
            self.compare(logits, labels, settings)
            | self._compare_detail(features, labels, settings.model_copy(update={"hard_pixels": 0}))
            | self.compare(logits, near_boundary, settings, "near_boundary.", self.near_boundary_weight)
            | {"boundary": self.boundary_weight * self._compare_boundaries(boundary[:, 0], labels)}
        )

    def _compare_boundaries(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return binary cross-entropy, in which boundaries and the other labelled pixels weigh the same in total."""
        truth, labelled = find_boundaries(labels, self.boundary_width), labels != IGNORE
        count = labelled.sum().clamp(min=1)
        share = truth.sum() / count
        weights = torch.where(truth, 1 - share, share) * labelled
        return F.binary_cross_entropy_with_logits(logits, truth.float(), weights, reduction="sum") / count
