"""Any of timm's models as a backbone that accepts any input size."""

import logging
import math
from typing import Any

import timm
import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from timm.models import group_parameters
from torch import Tensor, nn

from anysize.errors import InputError, suggest
from anysize.geometry import Size, round_up
from anysize.models.parts import Backbone, FeatureSpec
from anysize.models.pretrained import fetch_weights
from anysize.models.weights import abbreviate
from anysize.settings import Share

# The keywords that let a transformer accept sizes it was not built for. Each family accepts at most one set.
_ANY_SIZE: tuple[dict[str, bool], ...] = (
    {"strict_img_size": False, "always_partition": True},
    {"dynamic_img_size": True},
)


class TimmBackbone(Backbone):
    """Pads inputs to a size that the timm model accepts, which is found by trial, and crops the features back.

    A model that accepts only the size it was built for is run on windows of that size. Without `pad`, one that accepts
    odd sizes gets its input as it is. `out_indices` and `output_stride` are passed to timm.
    """

    def __init__(
        self,
        bands: int,
        *,
        name: str,
        drop_path: Share = 0.0,
        out_indices: tuple[int, ...] | None = None,
        output_stride: PositiveInt | None = None,
        pad: bool = True,
    ) -> None:
        super().__init__()
        if ":" in name or not timm.is_model(name):
            raise InputError(f"timm has no model '{name}'", _suggest_model(name))
        self._name = name
        self._options: dict[str, Any] = {"features_only": True, "in_chans": bands}
        optional = {"drop_path_rate": drop_path, "out_indices": out_indices, "output_stride": output_stride}
        self._options |= {option: value for option, value in optional.items() if value}
        self.body = self._create_for_any_size()
        info: Any = self.body.feature_info
        strides = tuple(info.reduction())
        self._channels_last = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")
        self._multiple = math.lcm(*strides)
        self._min_side = self._find_min_side(bands)
        self._window: Size | None = None
        if self._min_side is None:
            config: Any = self.body.pretrained_cfg
            self._window = tuple(config["input_size"][1:])
            if not self._accepts(bands, self._window):
                raise ValueError(f"timm's '{name}' does not return feature maps for {bands} bands")
        self._min_unpadded_side = None if pad or self._min_side is None else self._find_min_odd_side(bands)
        self.spec = FeatureSpec(tuple(info.channels()), strides, self._multiple, bands=bands)

    def _create(self, **extra: Any) -> nn.Module:
        return timm.create_model(self._name, **self._options, **extra)

    def _create_for_any_size(self) -> nn.Module:
        try:
            body = self._create()
        except (RuntimeError, TypeError, AttributeError, AssertionError, IndexError) as error:
            raise ValueError(f"timm's '{self._name}' returns no feature maps with these options ({error})") from error
        config: Any = body.pretrained_cfg
        for keywords in _ANY_SIZE if config.get("fixed_input_size") else ():
            try:
                body = self._create(**keywords)
            except (TypeError, ValueError, AssertionError):
                continue
            self._options |= keywords
            break
        return body

    def _accepts(self, bands: int, size: Size) -> bool:
        self.body.eval()
        try:
            with torch.no_grad():
                self.body(torch.zeros(1, bands, *size))
        except (RuntimeError, AssertionError, ValueError, IndexError):
            return False
        finally:
            self.body.train()
        return True

    def _find_min_side(self, bands: int) -> int | None:
        step = self._multiple
        # Two different non-square sizes must work, to exclude a model that accepts only one size.
        for side in (step, 2 * step, 4 * step):
            if self._accepts(bands, (side, side + step)) and self._accepts(bands, (side + 2 * step, side)):
                return side
        return None

    def _find_min_odd_side(self, bands: int) -> int | None:
        """Return the smallest side from which the model needs no padding, or None if it fails at odd sizes."""
        assert self._min_side is not None
        if not all(self._accepts(bands, (self._min_side + extra, self._min_side + 3 * extra)) for extra in (1, 6)):
            return None
        return 1 if self._accepts(bands, (1, 2)) else self._min_side

    def _run_body(self, images: Tensor) -> list[Tensor]:
        return [maps.permute(0, 3, 1, 2) if self._channels_last else maps for maps in self.body(images)]

    def forward(self, images: Tensor) -> list[Tensor]:
        count, _, height, width = images.shape
        # Batch normalisation cannot train on one value per channel.
        trainable_side = 2 * self._multiple if self.training and count == 1 else 1
        if self._min_unpadded_side and min(height, width) >= max(self._min_unpadded_side, trainable_side):
            return self._run_body(images)
        if self._window is None:
            min_side = max(self._min_side or 1, trainable_side)
            padded = [round_up(max(side, min_side), self._multiple) for side in (height, width)]
            features = self._run_body(F.pad(images, (0, padded[1] - width, 0, padded[0] - height)))
        else:
            window_height, window_width = self._window
            images = F.pad(images, (0, -width % window_width, 0, -height % window_height))
            rows = images.split(window_height, 2)
            outputs = [[self._run_body(window) for window in row.split(window_width, 3)] for row in rows]
            features = [
                torch.cat([torch.cat([maps[level] for maps in row], 3) for row in outputs], 2)
                for level in range(len(self.spec.strides))
            ]
        strided = zip(features, self.spec.strides, strict=True)
        return [maps[:, :, : math.ceil(height / stride), : math.ceil(width / stride)] for maps, stride in strided]

    def load_pretrained(self, source: str) -> None:
        # Loading through timm applies its key filters and adapts the stem to the band count.
        weights, logger = fetch_weights(source), logging.getLogger("timm")
        level = logger.level
        logger.setLevel(logging.ERROR)  # It would list the classifier's weights as unexpected.
        try:
            # For some families, timm keeps random values for the weights that are missing. Two loads then differ.
            overlays = ({"state_dict": dict(weights), "custom_load": False} for _ in range(2))
            loaded, again = (self._create(pretrained=True, pretrained_cfg_overlay=cfg).state_dict() for cfg in overlays)
            if missing := [name for name in loaded if not torch.equal(loaded[name], again[name])]:
                raise ValueError(f"missing or not finite: {abbreviate(missing)}")
        except (RuntimeError, KeyError, ValueError) as error:
            cause = f"these are not weights of timm's '{self._name}' ({' '.join(str(error).split())[:200]})"
            raise InputError(cause, "Give that model's weights, or use --no-pretrained.", source) from error
        finally:
            logger.setLevel(level)
        self.body.load_state_dict(loaded)

    def set_checkpointing(self, enabled: bool) -> None:
        target: Any = getattr(self.body, "model", self.body)
        try:
            target.set_grad_checkpointing(enabled)
        except (AttributeError, AssertionError) as error:
            if enabled:
                cause = f"timm's '{self._name}' has no gradient checkpointing"
                raise InputError(cause, "Use --set train.checkpointing=false.") from error

    def layer_depths(self) -> dict[str, int]:
        inner: Any = getattr(self.body, "model", None)
        if hasattr(inner, "group_matcher"):
            layers = group_parameters(inner, inner.group_matcher(coarse=False), reverse=True)
            order = {f"body.model.{name}": layer for name, layer in layers.items()}
        else:
            stages = [stage for stage in self.body.children() if list(stage.parameters())]
            stage_of = {id(weight): index for index, stage in enumerate(stages) for weight in stage.parameters()}
            order = {name: stage_of.get(id(weight), 0) for name, weight in self.named_parameters()}
        return {name: max(order.values()) - order.get(name, 0) + 1 for name, _ in self.named_parameters()}


def _suggest_model(name: str) -> str:
    remedy = suggest(name, timm.list_models())
    return remedy if remedy.startswith("Did") else "Give one of the names that timm.list_models() lists."
