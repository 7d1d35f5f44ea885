"""Where each kind of head is cut in two. A graph computes up to the cut, and what follows is done window by window.

Each class here is mixed into a head, and lets the method at the cut return what a graph has already computed.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.models.heads.dense import DenseHead
from anysize.models.heads.mask2former.head import Mask2FormerHead
from anysize.models.heads.mask2former.objects import LEAST_PROBABILITY
from anysize.models.heads.mask2former.predictions import Predictions
from anysize.models.heads.maskrcnn.head import MaskRCNNHead
from anysize.models.heads.maskrcnn.masks import Detections
from anysize.models.parts import Head


class Computed(list[Tensor]):
    """Stands in for a batch's feature maps. It holds the coarsest, and in `cut` each image's tensors at the cut."""

    def __init__(self, images: Sequence[Sequence[Tensor]]) -> None:
        """For each image, the tensors at the cut and then the coarsest map."""
        super().__init__([torch.cat([tensors[-1] for tensors in images])])
        self.cut = [tensors[:-1] for tensors in images]


class Cut(Head):
    names: tuple[str, ...]
    """Of the tensors at the cut, in the graph."""
    tolerance = 1e-3
    """How far two runtimes may differ, as a share of the values' root mean square."""

    @staticmethod
    @abstractmethod
    def tensors(head: Any, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        """The tensors at the cut, for a batch of one."""

    @staticmethod
    @abstractmethod
    def outputs(head: Any, tensors: Sequence[Tensor], size: Size, task: str) -> dict[str, Tensor]:
        """From those, the file's outputs by name, as docs/deploying.md describes them."""


class DenseCut(Cut):
    names = ("embedding",)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        if isinstance(features, Computed):
            planes = [planes for (planes,) in features.cut]
            return planes[0] if len(planes) == 1 else torch.cat(planes)
        return super().embed(features, images)  # type: ignore[misc]

    @staticmethod
    def tensors(head: DenseHead, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        return [head.embed(features, images)]

    @staticmethod
    def outputs(head: DenseHead, tensors: Sequence[Tensor], size: Size, task: str) -> dict[str, Tensor]:
        logits = head.classifier(tensors[0])
        if task == "keypoints":
            return {"heatmaps": F.interpolate(logits.sigmoid(), size, mode="bilinear")}
        return {"scores": F.interpolate(logits, size, mode="bilinear", align_corners=head.align_corners)}


class QueryCut(Cut):
    names = Predictions._fields
    tolerance = 2e-2  # Rounding decides whether a query attends to a cell on the very edge of its mask.

    def forward(self, features: list[Tensor], *arguments: Any, **options: Any) -> Predictions:
        if isinstance(features, Computed):
            logits, embeddings, planes = zip(*features.cut, strict=True)
            return Predictions(torch.cat(logits, dim=1), torch.cat(embeddings, dim=1), torch.cat(planes))
        return super().forward(features, *arguments, **options)  # type: ignore[misc]

    @staticmethod
    def tensors(head: Mask2FormerHead, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        return head(features)

    @staticmethod
    def outputs(head: Mask2FormerHead, tensors: Sequence[Tensor], size: Size, task: str) -> dict[str, Tensor]:
        ((probabilities, masks),) = Predictions(*tensors).by_image()
        queries, classes = probabilities.shape
        if task == "semantic":
            enlarged = F.interpolate(masks[None], size, mode="bilinear").sigmoid()
            return {"scores": (probabilities.T @ enlarged.flatten(2)).unflatten(2, size)}
        scores, pairs = probabilities.flatten().topk(queries)
        boxes = scores.new_tensor([0, 0, size[1], size[0]]).repeat(queries, 1)
        return Detections(boxes, pairs % classes, scores, masks[pairs // classes]).reaching(LEAST_PROBABILITY)._asdict()


class RegionCut(Cut):
    names = tuple(f"region_{name}" for name in Detections._fields)

    def detections(self, features: list[Tensor], images: Tensor) -> list[Detections]:
        if isinstance(features, Computed):
            return [Detections(*tensors) for tensors in features.cut]
        return super().detections(features, images)  # type: ignore[misc]

    @staticmethod
    def tensors(head: MaskRCNNHead, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        return head.detections(features, images)[0]

    @staticmethod
    def outputs(head: MaskRCNNHead, tensors: Sequence[Tensor], size: Size, task: str) -> dict[str, Tensor]:
        return Detections(*tensors).reaching(head.min_score)._asdict()


def cut_of(head: Head) -> type[Cut]:
    for kind, cut in ((DenseHead, DenseCut), (Mask2FormerHead, QueryCut), (MaskRCNNHead, RegionCut)):
        if isinstance(head, kind):
            return cut
    raise InputError(f"a model with a {type(head).__name__} has no ONNX form", "Use its folder.")


def inner_names(head: Head) -> list[str]:
    """The values inside a graph from which `Computed` is made."""
    return [*cut_of(head).names, "coarsest_features"]
