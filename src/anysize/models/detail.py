"""A neck that gives a plain transformer's coarse features their outlines back, from the image itself."""

from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from anysize.models.layers import ConvNormAct, resize_like
from anysize.models.parts import FeatureSpec, Neck
from anysize.settings import Share

_PATCH = 16


class DetailNeck(Neck):
    """Gives maps at strides from `finest` to 16. They have `width` channels at stride 4, and `context` at 16.

    Three strided convolutions on the image meet the transformer's features on their way up. The finest map also gets
    those features linearly, without which small classes are learnt far more slowly.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        *,
        width: PositiveInt = 32,
        context: PositiveInt = 128,
        finest: Literal[4, 2] = 4,
        dropout: Share = 0.1,
    ) -> None:
        super().__init__()
        if set(spec.strides) != {_PATCH}:
            raise ValueError(f"it takes maps of stride {_PATCH}, and the backbone gives {list(spec.strides)}")
        widths = {2: max(width // 2, 1), 4: width, 8: 2 * width}
        self.dropout = nn.Dropout2d(dropout)
        self.project = ConvNormAct(sum(spec.channels), context, 1)
        self.mix = nn.Sequential(ConvNormAct(context, context, groups=context), ConvNormAct(context, context, 1))
        below = [spec.bands, *widths.values()]
        self.down = nn.ModuleList(ConvNormAct(below[index], below[index + 1], stride=2) for index in range(3))
        strides = [stride for stride in (8, 4, 2) if stride >= finest]
        # A token knows what lies in each quarter of its patch, so the first step up unfolds it.
        self.unfold = nn.Conv2d(context, 4 * widths[8], 1)
        self.narrow = nn.ModuleList(nn.Conv2d(widths[2 * stride], widths[stride], 1) for stride in strides[1:])
        self.fuse = nn.ModuleList(ConvNormAct(widths[stride], widths[stride]) for stride in strides)
        self.shortcut = nn.Conv2d(context, widths[finest], 1)
        channels = (*(widths[stride] for stride in reversed(strides)), context)
        self.spec = replace(spec, channels=channels, strides=(*reversed(strides), _PATCH))

    def forward(self, features: list[Tensor], images: Tensor | None = None) -> list[Tensor]:
        assert images is not None
        coarse = self.project(self.dropout(torch.cat(features, dim=1)))
        coarse = coarse + self.mix(coarse)
        # The backbone pads or drops a part patch; the details must lie on the same grid.
        below, right = (_PATCH * cells - side for cells, side in zip(coarse.shape[2:], images.shape[2:], strict=True))
        details = [F.pad(images, (0, right, 0, below)) if below or right else images]
        for layer in self.down:
            details.append(layer(details[-1]))
        maps = [self.fuse[0](details.pop() + F.pixel_shuffle(self.unfold(coarse), 2)), coarse]
        for narrow, fuse in zip(self.narrow, self.fuse[1:], strict=True):
            detail = details.pop()
            maps.insert(0, fuse(detail + resize_like(narrow(maps[0]), detail)))
        maps[0] = maps[0] + resize_like(self.shortcut(coarse), maps[0])
        return maps
