"""An exported file as a network, for the predictor.

The graph computes a head's raw outputs, such as its embedding or its queries. What follows them, such as resizing to
full resolution, is done by the PyTorch head window by window, so that memory stays bounded.
"""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.interop.onnx.file import Session, fixed_size, per_band, read_file, rebuild_network
from anysize.models.heads.dense import DenseHead
from anysize.models.heads.mask2former.head import Mask2FormerHead
from anysize.models.heads.mask2former.predictions import MIN_PROBABILITY, QueryOutputs
from anysize.models.heads.maskrcnn.head import MaskRCNNHead
from anysize.models.heads.maskrcnn.roi_heads import Detections
from anysize.models.network import Network, resolve_part
from anysize.models.parts import Head
from anysize.plan.plan import Plan
from anysize.progress import say


class GraphOutputs(list[Tensor]):
    """What a graph computed for a batch, passed to the head in place of the feature maps.

    As a list it holds only the coarsest feature map. `raw` has each image's raw outputs of the head.
    """

    def __init__(self, images: Sequence[Sequence[Tensor]]) -> None:
        """`images` has, for each image, the raw outputs followed by the coarsest feature map."""
        super().__init__([torch.cat([tensors[-1] for tensors in images])])
        self.raw = [tensors[:-1] for tensors in images]


class HeadAdapter(Head):
    """A mixin for a head, whose method for the raw outputs then returns those that a graph has computed."""

    names: tuple[str, ...]
    """The names of the raw outputs in the graph."""
    tolerance = 1e-3
    """How far two runtimes may differ, as a share of the values' root mean square."""

    @staticmethod
    @abstractmethod
    def raw_outputs(head: Any, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        """Compute the raw outputs of a head, for a batch of one."""

    @staticmethod
    @abstractmethod
    def file_outputs(head: Any, tensors: Sequence[Tensor], size: Size, task: str) -> dict[str, Tensor]:
        """Turn the raw outputs into the file's named outputs, which docs/deploying.md describes."""


class DenseAdapter(HeadAdapter):
    names = ("embedding",)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        if isinstance(features, GraphOutputs):
            planes = [planes for (planes,) in features.raw]
            return planes[0] if len(planes) == 1 else torch.cat(planes)
        return super().embed(features, images)  # type: ignore[misc]

    @staticmethod
    def raw_outputs(head: DenseHead, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        return [head.embed(features, images)]

    @staticmethod
    def file_outputs(head: DenseHead, tensors: Sequence[Tensor], size: Size, task: str) -> dict[str, Tensor]:
        logits = head.classifier(tensors[0])
        if task == "keypoints":
            return {"heatmaps": F.interpolate(logits.sigmoid(), size, mode="bilinear")}
        return {"scores": F.interpolate(logits, size, mode="bilinear", align_corners=head.align_corners)}


class QueryAdapter(HeadAdapter):
    names = QueryOutputs._fields
    tolerance = 2e-2  # Rounding decides whether a query attends to a cell on the very edge of its mask.

    def forward(self, features: list[Tensor], *arguments: Any, **options: Any) -> QueryOutputs:
        if isinstance(features, GraphOutputs):
            logits, embeddings, planes = zip(*features.raw, strict=True)
            return QueryOutputs(torch.cat(logits, dim=1), torch.cat(embeddings, dim=1), torch.cat(planes))
        return super().forward(features, *arguments, **options)  # type: ignore[misc]

    @staticmethod
    def raw_outputs(head: Mask2FormerHead, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        return head(features)

    @staticmethod
    def file_outputs(head: Mask2FormerHead, tensors: Sequence[Tensor], size: Size, task: str) -> dict[str, Tensor]:
        ((probabilities, masks),) = QueryOutputs(*tensors).split_by_image()
        queries, classes = probabilities.shape
        if task == "semantic":
            enlarged = F.interpolate(masks[None], size, mode="bilinear").sigmoid()
            return {"scores": (probabilities.T @ enlarged.flatten(2)).unflatten(2, size)}
        scores, pairs = probabilities.flatten().topk(queries)
        boxes = scores.new_tensor([0, 0, size[1], size[0]]).repeat(queries, 1)
        return (
            Detections(boxes, pairs % classes, scores, masks[pairs // classes])
            .filter_and_rescore(MIN_PROBABILITY)
            ._asdict()
        )


class RegionAdapter(HeadAdapter):
    names = tuple(f"region_{name}" for name in Detections._fields)

    def detections(self, features: list[Tensor], images: Tensor) -> list[Detections]:
        if isinstance(features, GraphOutputs):
            return [Detections(*tensors) for tensors in features.raw]
        return super().detections(features, images)  # type: ignore[misc]

    @staticmethod
    def raw_outputs(head: MaskRCNNHead, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        return head.detections(features, images)[0]

    @staticmethod
    def file_outputs(head: MaskRCNNHead, tensors: Sequence[Tensor], size: Size, task: str) -> dict[str, Tensor]:
        return Detections(*tensors).filter_and_rescore(head.min_score)._asdict()


def find_adapter(head: Head) -> type[HeadAdapter]:
    for kind, adapter in ((DenseHead, DenseAdapter), (Mask2FormerHead, QueryAdapter), (MaskRCNNHead, RegionAdapter)):
        if isinstance(head, kind):
            return adapter
    raise InputError(f"a model with a {type(head).__name__} has no ONNX form", "Use its folder.")


def raw_output_names(head: Head) -> list[str]:
    """The names of the values inside a graph from which `GraphOutputs` is made."""
    return [*find_adapter(head).names, "coarsest_features"]


class OnnxNetwork(Network):
    """Runs its graph with ONNX Runtime. What the graph cannot take runs in PyTorch, on the same weights.

    Padding a tile to a fixed graph's size would change what a network with attention or pooled context predicts.
    """

    def __init__(self, plan: Plan, model: onnx.ModelProto, path: Path) -> None:
        network = rebuild_network(model, plan, path)
        names = raw_output_names(network.head)
        head_class, options = resolve_part(plan.model.head, "head")
        adapted_class = type(head_class.__name__, (find_adapter(network.head), head_class), {})
        head = adapted_class(network.spec, plan.get_task().method.channels(plan.labels), **options)
        head.load_state_dict(network.head.state_dict())
        super().__init__(network.backbone, network.neck, head, [], network.loss)
        self._path, self._input, self._reported = path, plan.input, set[str]()
        self._size = fixed_size(model)
        self._session = Session(model, names, path)

    def features(self, images: Tensor, cached: list[Tensor] | None = None) -> list[Tensor]:
        # Memory is estimated by watching PyTorch's operations, which a graph would hide.
        if cached is not None or self.training or is_in_torch_dispatch_mode():
            return super().features(images, cached)
        if unsupported := self._find_unsupported(images):
            if unsupported not in self._reported:
                self._reported.add(unsupported)
                say(f"{self._path.name}: {unsupported} run in PyTorch, on the file's weights.")
            return super().features(images)
        pixels = images.detach() * per_band(self._input.std) + per_band(self._input.mean)
        return GraphOutputs([list(self._session(image).values()) for image in pixels.split(1)])

    def _find_unsupported(self, images: Tensor) -> str | None:
        """Describe why the graph cannot take these images, or return None if it can."""
        size: Size = images.shape[2], images.shape[3]
        if images.device.type != "cpu":
            return "without --device cpu, tiles"
        if torch.is_autocast_enabled("cpu"):
            return "tiles in half precision"
        if self._size is not None:
            return None if size == self._size else f"tiles of another size than {describe(self._size)}"
        if size != self.input_size(size):
            return f"tiles whose sides are not multiples of {self.spec.multiple}"
        return None


def read_onnx(path: Path) -> tuple[Plan, Network]:
    plan, model = read_file(path)
    return plan, OnnxNetwork(plan, model, path).eval()
