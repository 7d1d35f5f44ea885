"""HRNet (Wang et al., 2020), which keeps maps at strides 4 to 32 side by side and exchanges them repeatedly."""

from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import BlockBackbone, Layers, check_lengths, init_kaiming
from anysize.models.backbones.resnet import ResidualBlock, make_block_convs
from anysize.models.backbones.weight_layouts import load_hrnet
from anysize.models.layers import ConvNormAct, ScaleUp, resize_like
from anysize.models.parts import FeatureSpec


def _make_path(widths: tuple[int, ...], source: int, target: int) -> nn.Module:
    """Return the layers that give the branch `source` the channels and the stride of `target`."""
    if source == target:
        return nn.Identity()
    if source > target:
        # At odd sizes, mmsegmentation's weights expect a whole factor first, and only then the exact size.
        narrow = ConvNormAct(widths[source], widths[target], 1, act=None)
        return nn.Sequential(*narrow, ScaleUp(2 ** (source - target)))
    steps = [ConvNormAct(widths[source], widths[source], stride=2) for _ in range(target - source - 1)]
    return nn.Sequential(*steps, ConvNormAct(widths[source], widths[target], stride=2, act=None))


class ExchangeUnit(nn.Module):
    """Runs `blocks` residual blocks on each branch, and then adds every branch to every other."""

    def __init__(self, widths: tuple[int, ...], blocks: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(*(ResidualBlock(make_block_convs(width, width)) for _ in range(blocks))) for width in widths
        )
        indices = range(len(widths))
        self.fuse_layers = nn.ModuleList(
            nn.ModuleList(_make_path(widths, source, target) for source in indices) for target in indices
        )

    def forward(self, *maps: Tensor) -> list[Tensor]:
        maps = tuple(branch(feature) for branch, feature in zip(self.branches, maps, strict=True))
        fused = []
        for paths, like in zip(self.fuse_layers, maps, strict=True):
            terms = (resize_like(path(feature), like) for path, feature in zip(paths.children(), maps, strict=True))
            fused.append(sum(terms, next(terms)).relu())
        return fused


class HRNet(BlockBackbone):
    """The defaults are HRNetV2-W18. `widths` are the branches' channels, and each stage after the first adds a branch.

    The first stage has `blocks[0]` bottlenecks of `width`. Each later one has its number of `units`, in which each
    branch has that stage's number of `blocks`. `frozen_stages` and `norm_eval` are as for ResNet.
    """

    def __init__(
        self,
        bands: int,
        *,
        widths: tuple[PositiveInt, ...] = (18, 36, 72, 144),
        blocks: tuple[PositiveInt, ...] = (4, 4, 4, 4),
        units: tuple[PositiveInt, ...] = (1, 4, 3),
        width: PositiveInt = 64,
        stem_width: PositiveInt = 64,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        train_norms: bool = True,
    ) -> None:
        super().__init__()
        check_lengths(4, widths=widths, blocks=blocks)
        check_lengths(3, units=units)
        self.stem = nn.Sequential(
            ConvNormAct(bands, stem_width, stride=2), ConvNormAct(stem_width, stem_width, stride=2)
        )
        inputs = [stem_width] + [4 * width] * (blocks[0] - 1)
        self.layer1 = nn.Sequential(*(ResidualBlock(make_block_convs(size, width, expansion=4)) for size in inputs))
        self.narrow = nn.Identity() if 4 * width == widths[0] else ConvNormAct(4 * width, widths[0])
        self.transitions = nn.ModuleList(ConvNormAct(*pair, stride=2) for pair in pairwise((4 * width, *widths[1:])))
        self.stages = nn.ModuleList(
            nn.ModuleList(ExchangeUnit(widths[:stage], blocks[stage - 1]) for _ in range(count))
            for stage, count in enumerate(units, 2)
        )
        init_kaiming(self)
        self.freeze(module for layer in self._group_layers()[: max(frozen_stages + 1, 0)] for module in layer)
        self.freeze_norms(statistics=norm_eval, weights=not train_norms)
        self.spec = FeatureSpec(widths, (4, 8, 16, 32), 32, bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        coarsest = self.run(self.layer1, self.run(self.stem, images))
        maps = [self.narrow(coarsest)]
        for transition, stage in zip(self.transitions, self.stages, strict=True):
            maps = [*maps, transition(coarsest)]
            for unit in stage.children():
                maps = self.run(unit, *maps)
            coarsest = maps[-1]
        return maps

    def load_pretrained(self, source: str) -> None:
        load_hrnet(self, source)

    def _group_layers(self) -> list[list[nn.Module]]:
        first = [self.layer1, self.narrow, self.transitions[0]]
        later = [[self.stages[index], *self.transitions[index + 1 : index + 2].children()] for index in range(3)]
        return [[self.stem], first, *later]

    def list_layers(self) -> Layers:
        return self._group_layers()
