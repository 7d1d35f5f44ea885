"""Which views of an image a plan asks for, and how each is cut into tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from anysize.geometry import Size, round_up
from anysize.geometry.resize import scaled
from anysize.geometry.tiles import Axis, TileGrid, even_tiles
from anysize.plan.plan import Plan

_SHARES = (3 / 4, 1 / 2, 3 / 8, 1 / 4)
"""Of its side, the smaller tiles that may stand in for an automatic one."""
_SMALLEST_TILE = 128


@dataclass(frozen=True)
class Layout:
    plan: Plan
    multiple: int
    """The network's, on which tiles begin."""

    @property
    def mirrorings(self) -> tuple[bool, ...]:
        return (False, True) if self.plan.inference.tta and self.plan.inference.tta_flip else (False,)

    def resizings(self, size: Size) -> list[tuple[Size, Size]]:
        """For each scale that is run: the size before it is stretched to a multiple, and the working size."""
        data, settings = self.plan.data, self.plan.inference
        rule = (settings.tta_resize or data.resize) if settings.tta else data.resize
        rules = rule.model_copy(update={"multiple": None}), rule
        return [
            (scaled(rules[0].apply(size, ratio), data.scale), scaled(rules[1].apply(size, ratio), data.scale))
            for ratio in (settings.tta_scales if settings.tta else (1.0,))
        ]

    def grid(self, size: Size) -> TileGrid:
        """For a view of the working size `size`."""
        settings, multiple = self.plan.inference, self.multiple
        axes = []
        for axis, side in enumerate(size):
            least = settings.pad_size[axis] if settings.pad_size else 1
            length = round_up(round_up(max(side, least), settings.pad_multiple or 1), multiple)
            tile = length if settings.whole else settings.tile[axis]
            # A stride on the network's own keeps every tile's feature cells on one grid.
            stride = tile * 3 // 4 // multiple * multiple or max(tile * 3 // 4, 1)
            if settings.stride:
                stride = settings.stride[axis]
            elif settings.overlap is not None:
                tile, stride = even_tiles(length, tile, min(settings.overlap, tile // 4), multiple)
            halo = max(tile - stride, 0) // 4 if settings.halo is None else settings.halo
            axes.append(Axis.cover(length, tile, stride, halo if settings.blend == "smooth" else None))
        return TileGrid(*axes)

    def smaller(self) -> Iterator["Layout"]:
        """Layouts with ever smaller tiles. There are none if the user or an imported model set the tile or stride."""
        settings, chosen = self.plan.inference, self.plan.reasons
        if settings.whole or "inference.tile" not in chosen or (settings.stride and "inference.stride" not in chosen):
            return

        def shrunk(sides: Size, share: float) -> Size:
            height, width = (min(round_up(max(int(side * share), 1), self.multiple), side) for side in sides)
            return height, width

        for share in _SHARES:
            if max(tile := shrunk(settings.tile, share)) >= _SMALLEST_TILE:
                update = {"tile": tile, "stride": settings.stride and shrunk(settings.stride, share)}
                yield replace(self, plan=self.plan.model_copy(update={"inference": settings.model_copy(update=update)}))
