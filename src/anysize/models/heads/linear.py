"""The lightest head."""

from torch import Tensor

from anysize.models.heads.dense import DenseHead
from anysize.models.parts import FeatureSpec


class LinearHead(DenseHead):
    """Classifies the finest map as it is. It suits a neck that has already merged the levels."""

    def __init__(self, spec: FeatureSpec, classes: int, *, bias: float = 0.0) -> None:
        super().__init__(spec.channels[0], classes, bias=bias, mixed_signs=not bias)
        self.stride = spec.strides[0]

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        return features[0]
