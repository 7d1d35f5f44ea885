"""An exported file as a network, for the predictor.

The graph computes a head's raw outputs, such as its embedding or its queries. The PyTorch head does the
post-processing, such as resizing to full resolution, window by window, so that memory stays bounded.
"""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.interop.onnx.file import Session, get_sizes, rebuild_network, to_band_tensor, to_raw_pixels
from anysize.methods.poses import split_outputs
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
    """A graph's outputs for a batch, passed to the head in place of the feature maps.

    As a list it contains only the coarsest feature map. `raw` has each image's raw outputs of the head.
    """

    def __init__(self, per_image: Sequence[Sequence[Tensor]]) -> None:
        """Each item of `per_image` has the raw outputs followed by the coarsest feature map."""
        super().__init__([torch.cat([tensors[-1] for tensors in per_image])])
        self.raw = [tensors[:-1] for tensors in per_image]


class HeadAdapter(Head):
    """A mixin that makes a head use the raw outputs in `GraphOutputs` instead of computing them from feature maps."""

    raw_names: tuple[str, ...]
    """The names of the raw outputs in the graph."""
    tolerance = 1e-3
    """The maximum relative RMS difference between two runtimes."""

    @staticmethod
    @abstractmethod
    def compute_raw_outputs(head: Any, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        """Compute the raw outputs of a head, for a batch of one."""

    @staticmethod
    @abstractmethod
    def compute_file_outputs(head: Any, tensors: Sequence[Tensor], size: Size, plan: Plan) -> dict[str, Tensor]:
        """Turn the raw outputs into the file's named outputs, which docs/how-to/deploying.md describes."""


class DenseAdapter(HeadAdapter):
    raw_names = ("embedding",)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        if isinstance(features, GraphOutputs):
            embeddings = [embedding for (embedding,) in features.raw]
            return embeddings[0] if len(embeddings) == 1 else torch.cat(embeddings)
        return super().embed(features, images)  # type: ignore[misc]

    @staticmethod
    def compute_raw_outputs(head: DenseHead, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        return [head.embed(features, images)]

    @staticmethod
    def compute_file_outputs(head: DenseHead, tensors: Sequence[Tensor], size: Size, plan: Plan) -> dict[str, Tensor]:
        logits = head.classifier(tensors[0])
        if plan.keypoints is not None and plan.keypoints.grouped:
            logits, offsets = split_outputs(logits, plan.keypoints)
            # Each pixel takes the offsets of the cell under its centre, as in `PoseTile`.
            for axis, side in enumerate(size, 2):
                pixels = torch.arange(side, device=offsets.device)
                offsets = offsets.index_select(axis, (2 * pixels + 1) * offsets.shape[axis] // (2 * side))
            return {"heatmaps": F.interpolate(logits.sigmoid(), size, mode="bilinear"), "offsets": offsets}
        if plan.task == "keypoints":
            return {"heatmaps": F.interpolate(logits.sigmoid(), size, mode="bilinear")}
        name = "flows" if plan.task == "instance" else "scores"
        return {name: F.interpolate(logits, size, mode="bilinear", align_corners=head.align_corners)}


class Mask2FormerAdapter(HeadAdapter):
    raw_names = QueryOutputs._fields
    tolerance = 2e-2  # Rounding errors can flip entries of the attention mask at mask boundaries.

    def forward(self, features: list[Tensor], *arguments: Any, **options: Any) -> QueryOutputs:
        if isinstance(features, GraphOutputs):
            logits, embeddings, mask_features = zip(*features.raw, strict=True)
            return QueryOutputs(torch.cat(logits, dim=1), torch.cat(embeddings, dim=1), torch.cat(mask_features))
        return super().forward(features, *arguments, **options)  # type: ignore[misc]

    @staticmethod
    def compute_raw_outputs(head: Mask2FormerHead, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        return head(features)

    @staticmethod
    def compute_file_outputs(
        head: Mask2FormerHead, tensors: Sequence[Tensor], size: Size, plan: Plan
    ) -> dict[str, Tensor]:
        ((probabilities, masks),) = QueryOutputs(*tensors).split_by_image()
        query_count, class_count = probabilities.shape
        if plan.task == "semantic":
            upsampled = F.interpolate(masks[None], size, mode="bilinear").sigmoid()
            return {"scores": (probabilities.T @ upsampled.flatten(2)).unflatten(2, size)}
        # Keep the best (query, class) pairs. Each mask spans the whole image, so its box does too.
        scores, indices = probabilities.flatten().topk(query_count)
        boxes = torch.tensor([0, 0, size[1], size[0]], device=scores.device).float().repeat(query_count, 1)
        # As in `decode_objects`, a mask is scored at the input's size. It is returned at the head's stride.
        masks = masks[indices // class_count]
        upsampled = F.interpolate(masks[None], size, mode="bilinear")[0]
        detections = Detections(boxes, indices % class_count, scores, upsampled).filter_and_rescore(MIN_PROBABILITY)
        return detections._replace(masks=masks[(scores >= MIN_PROBABILITY).nonzero()[:, 0]])._asdict()


class MaskRCNNAdapter(HeadAdapter):
    raw_names = tuple(f"region_{name}" for name in Detections._fields)

    def detections(self, features: list[Tensor], images: Tensor) -> list[Detections]:
        if isinstance(features, GraphOutputs):
            return [Detections(*tensors) for tensors in features.raw]
        return super().detections(features, images)  # type: ignore[misc]

    @staticmethod
    def compute_raw_outputs(head: MaskRCNNHead, features: list[Tensor], images: Tensor) -> Sequence[Tensor]:
        return head.detections(features, images)[0]

    @staticmethod
    def compute_file_outputs(
        head: MaskRCNNHead, tensors: Sequence[Tensor], size: Size, plan: Plan
    ) -> dict[str, Tensor]:
        return Detections(*tensors).filter_and_rescore(head.min_score)._asdict()


def find_adapter(head: Head) -> type[HeadAdapter]:
    adapters = (DenseHead, DenseAdapter), (Mask2FormerHead, Mask2FormerAdapter), (MaskRCNNHead, MaskRCNNAdapter)
    for head_class, adapter in adapters:
        if isinstance(head, head_class):
            return adapter
    raise InputError(f"a model with a {type(head).__name__} cannot be exported to ONNX", "Use the model's folder.")


def get_raw_output_names(head: Head) -> list[str]:
    """Return the names of the graph's intermediate tensors that make up `GraphOutputs`."""
    return [*find_adapter(head).raw_names, "coarsest_features"]


class ExportedModel(nn.Module):
    """The traced module. It maps raw pixels (1, C, H, W) to the file's outputs, followed by the head's raw outputs."""

    mean: Tensor
    std: Tensor

    def __init__(self, plan: Plan, network: Network) -> None:
        super().__init__()
        self.network, self.plan = network, plan
        self.register_buffer("mean", to_band_tensor(plan.input.mean * plan.input.slices))
        self.register_buffer("std", to_band_tensor(plan.input.std * plan.input.slices))

    def forward(self, image: Tensor, limit_factor: Tensor | None = None) -> dict[str, Tensor]:
        head, normalised = self.network.head, (image - self.mean) / self.std
        if limit_factor is not None:
            factor = cast(int, limit_factor.item())
            torch._check(factor >= 1)
            head = head.with_higher_limits(factor)
        features, adapter = self.network.features(normalised), find_adapter(head)
        tensors = adapter.compute_raw_outputs(head, features, normalised)
        # The feature map is copied because it may also be a raw output, and a tensor in a graph has only one name.
        raw = dict(zip(get_raw_output_names(head), [*tensors, features[-1].clone()], strict=True))
        return adapter.compute_file_outputs(head, tensors, (image.shape[2], image.shape[3]), self.plan) | raw


class OnnxNetwork(Network):
    """Runs its graph with ONNX Runtime. Inputs that the graph does not support run in PyTorch, on the same weights.

    Padding a tile to a fixed graph's size would change what a network with attention or pooled context predicts.
    """

    is_exported = True

    def __init__(self, plan: Plan, model: onnx.ModelProto, path: Path) -> None:
        network = rebuild_network(model, plan, path)
        names = get_raw_output_names(network.head)
        head_class, options = resolve_part(plan.model.head, "head")
        adapted_class = type(head_class.__name__, (find_adapter(network.head), head_class), {})
        head = adapted_class(network.spec, plan.get_task().method.channels(plan.labels), **options)
        head.load_state_dict(network.head.state_dict())
        super().__init__(network.backbone, network.neck, head, [], network.loss)
        self._path, self._input_spec = path, plan.input
        self._reported_fallbacks: set[str] = set()
        self._sizes = get_sizes(model, self.spec)
        self._session = Session(model, names, path)

    def features(self, images: Tensor, cached: list[Tensor] | None = None) -> list[Tensor]:
        # Memory is estimated by tracing PyTorch's operations, which a graph would hide.
        if cached is not None or self.training or is_in_torch_dispatch_mode():
            return super().features(images, cached)
        if unsupported := self._find_unsupported(images):
            if unsupported not in self._reported_fallbacks:
                self._reported_fallbacks.add(unsupported)
                say(f"{self._path.name}: {unsupported} run in PyTorch, on the file's weights.")
            return super().features(images)
        pixels = to_raw_pixels(images, self._input_spec)
        return GraphOutputs([list(self._session(image).values()) for image in pixels.split(1)])

    def _find_unsupported(self, images: Tensor) -> str | None:
        """Describe the unsupported kind of tile for a message, or return None if the graph supports `images`."""
        size: Size = images.shape[2], images.shape[3]
        if images.device.type != "cpu":
            return "without --device cpu, tiles"
        if torch.is_autocast_enabled("cpu"):
            return "tiles in half precision"
        return None if size == self._sizes.pad(size) else f"tiles without {self._sizes}"
