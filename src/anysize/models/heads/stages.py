"""Per-pixel heads that compute each class's kernel from the image, in stages: Segmenter and K-Net."""

from collections import deque
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import init_normal, schedule_drop_path
from anysize.models.backbones.vit import GridAttention, ViTLayer
from anysize.models.heads.dense import DenseHead
from anysize.models.heads.levels import Level, get_channels, select_level
from anysize.models.layers import to_maps, without_autocast
from anysize.models.network import build_part
from anysize.models.parts import FeatureSpec
from anysize.models.registry import KNET_BASE
from anysize.models.settings import LossSettings, PartSettings
from anysize.settings import Share

_HEAD_WIDTH = 64
_SCALE = 10.0
"""Turns cosine similarities into logits with which a class can be confident."""


def build_base(base: PartSettings, spec: FeatureSpec, classes: int) -> DenseHead:
    """Build the head whose result another head refines."""
    head = build_part(base, "head.base", spec, classes)
    if not isinstance(head, DenseHead) or type(head).losses is not DenseHead.losses or isinstance(head, _ScoringHead):
        raise ValueError(f"its base must be a head with one fixed classifier, such as 'fcn', not '{base['kind']}'")
    return head


class _ScoringHead(DenseHead):
    """A head whose `embed` gives a score for each class. Its classifier only scales and shifts each score."""

    def __init__(self, classes: int, align_corners: bool, loss_weight: float) -> None:
        super().__init__(classes, classes, align_corners=align_corners, loss_weight=loss_weight)
        self.classifier = nn.Conv2d(classes, classes, 1, groups=classes)
        nn.init.ones_(self.classifier.weight)
        nn.init.zeros_(self.classifier.get_parameter("bias"))


class SegmenterHead(_ScoringHead):
    """Segmenter's mask transformer (Strudel et al., 2021), over the cells of one map and a token for each class.

    A cell's scores are its cosine similarities with the class tokens. `standardise` gives them a mean of 0 and a
    variance of 1 across the classes, as in the paper. By default two classes are only scaled, because standardising
    leaves just the sign of their difference, from which little can be learnt.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        level: Level = -1,
        depth: NonNegativeInt = 2,
        heads: PositiveInt | None = None,
        mlp_ratio: PositiveFloat = 4.0,
        eps: PositiveFloat = 1e-5,
        standardise: bool | None = None,
        drop_path: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(classes, align_corners, loss_weight)
        self.level, self.eps, heads = level, eps, heads or max(width // _HEAD_WIDTH, 1)
        self.standardise = classes > 2 if standardise is None else standardise
        self.dec_proj = nn.Linear(sum(get_channels(spec, level)), width)
        self.cls_emb = nn.Parameter(torch.empty(classes, width).normal_(std=0.02))
        self.layers = nn.ModuleList(
            ViTLayer(width, GridAttention(width, heads, "qkv", None), mlp_ratio, None, eps, rate)
            for rate in schedule_drop_path(drop_path, [depth])[0]
        )
        self.decoder_norm = nn.LayerNorm(width, eps)
        self.patch_proj, self.classes_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
        init_normal(self, nn.Linear)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        feature, classes = select_level(features, self.level, self.align_corners), len(self.cls_emb)
        tokens = torch.cat([self.dec_proj(feature.flatten(2).mT), self.cls_emb.expand(len(feature), -1, -1)], dim=1)
        for layer in self.layers:
            tokens = layer(tokens, feature.shape[2:])
        tokens = self.decoder_norm(tokens)
        cells, kernels = self.patch_proj(tokens[:, :-classes]), self.classes_proj(tokens[:, -classes:])
        with without_autocast(cells):  # Standardising magnifies the rounding errors of similar scores.
            similarities = F.normalize(cells.float(), dim=2) @ F.normalize(kernels.float(), dim=2).mT
        scores = F.layer_norm(similarities, (classes,), eps=self.eps) if self.standardise else _SCALE * similarities
        return to_maps(scores, feature)


class GatedUpdate(nn.Module):
    """Mixes kernels (..., width) with the features that they selected, through a gate for each of the two."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dynamic_layer, self.input_layer = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.update_gate, self.input_gate, self.fc_layer = (nn.Linear(width, width) for _ in range(3))
        self.norm_in, self.input_norm_in = nn.LayerNorm(width), nn.LayerNorm(width)
        self.norm_out, self.input_norm_out, self.fc_norm = (nn.LayerNorm(width) for _ in range(3))

    def forward(self, selected: Tensor, kernels: Tensor) -> Tensor:
        selected_key, selected_value = self.dynamic_layer(selected).chunk(2, dim=-1)
        kernel_key, kernel_value = self.input_layer(kernels).chunk(2, dim=-1)
        product = selected_key * kernel_key
        new = self.norm_in(self.update_gate(product)).sigmoid() * self.norm_out(selected_value)
        old = self.input_norm_in(self.input_gate(product)).sigmoid() * self.input_norm_out(kernel_value)
        return self.fc_norm(self.fc_layer(new + old)).relu()


class KernelStage(nn.Module):
    """Updates the kernels from the last masks, lets them attend to each other, and predicts new masks."""

    def __init__(self, width: int, update_width: int, heads: int, ffn_width: int, mask_layers: int) -> None:
        super().__init__()
        self.update_width = update_width
        self.feat_transform = nn.Conv2d(width, width, 1)
        self.kernel_update_conv = GatedUpdate(update_width)
        self.attn = GridAttention(width, heads, "qkv", None)
        self.attention_norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.ffn = nn.Sequential(nn.Linear(width, ffn_width), nn.ReLU(), nn.Linear(ffn_width, width))
        self.mask_fcs = nn.Sequential()
        for _ in range(mask_layers):
            self.mask_fcs.extend([nn.Linear(width, width, bias=False), nn.LayerNorm(width), nn.ReLU()])
        self.fc_mask = nn.Linear(width, width)

    def forward(self, feature: Tensor, kernels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Map `feature` (N, C, h, w), `kernels` (N, K, C) and `logits` (N, K, h, w) to new kernels and logits."""
        cells = self.feat_transform(feature).flatten(2)
        with without_autocast(cells):  # A sum over all cells overflows half precision.
            selected = logits.flatten(2).float().softmax(1) @ cells.float().mT
            groups = (tensor.float().unflatten(2, (-1, self.update_width)) for tensor in (selected, kernels))
            kernels = self.kernel_update_conv(*groups).flatten(2)
        kernels = self.attention_norm(kernels + self.attn(kernels, (1, 1)))
        kernels = self.ffn_norm(kernels + self.ffn(kernels))
        return kernels, (self.fc_mask(self.mask_fcs(kernels)) @ cells).view(logits.shape)


class KNetHead(_ScoringHead):
    """K-Net (Zhang et al., 2021): refines the classifier of `base`, another per-pixel head, for each image.

    Every one of the `stages` has a loss. The kernels are updated in groups of `update_width` channels, or else whole.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        base: PartSettings = KNET_BASE,
        stages: PositiveInt = 3,
        update_width: PositiveInt | None = None,
        heads: PositiveInt = 8,
        ffn_width: PositiveInt | None = None,
        mask_layers: NonNegativeInt = 1,
    ) -> None:
        head = build_base(base, spec, classes)
        super().__init__(classes, head.align_corners, head.loss_weight)
        self.classifier.requires_grad_(False)
        self.base, width = head, head.classifier.in_channels
        if update_width and width % update_width:
            raise ValueError(f"the width of its base, {width}, is not a multiple of update_width, {update_width}")
        self.stages = nn.ModuleList(
            KernelStage(width, update_width or width, heads, ffn_width or 4 * width, mask_layers) for _ in range(stages)
        )

    def _predict_stages(self, features: list[Tensor], images: Tensor) -> Iterator[Tensor]:
        feature = self.base.embed(features, images)
        logits = self.base.classifier(self.base.dropout(feature))
        kernels = self.base.classifier.weight.flatten(1).expand(len(feature), -1, -1)
        for stage in self.stages:
            yield logits
            kernels, logits = stage(feature, kernels, logits)
        yield logits

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        return deque(self._predict_stages(features, images), maxlen=1)[0]

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor, settings: LossSettings
    ) -> dict[str, Tensor]:
        *earlier, last = self._predict_stages(features, images)
        losses = self.compare(self.classifier(last), labels, settings)
        for index, logits in enumerate(earlier):
            losses |= self.compare(logits, labels, settings, f"stage{index}.")
        return losses
