"""The `inference` section of a plan."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from anysize.geometry import Resize, describe
from anysize.plan.amounts import ByteSetting
from anysize.plan.train_settings import Precision
from anysize.settings import Settings, SizeSetting


class InferenceSettings(Settings):
    tile: SizeSetting = (512, 512)
    """In working pixels. It is cut down to an image that is smaller."""
    stride: SizeSetting | None = None
    """None: it follows from `overlap`, or else is three quarters of the tile."""
    overlap: NonNegativeInt | None = None
    """Where no stride is set: tiles overlap by this, or by a quarter if that is less, and shrink to fit the image."""
    whole: bool = False
    """One pass over the whole image, whatever its size."""
    blend: Literal["smooth", "uniform"] = "smooth"
    """`uniform` is mmsegmentation's plain average of overlapping tiles."""
    halo: NonNegativeInt | None = None
    """The margin of a tile that `smooth` discards where another tile covers it. None: a quarter of the overlap."""
    align: bool = True
    """Pad inputs to the network's multiple. Imported models were run without."""
    pad_multiple: PositiveInt | None = None
    pad_size: SizeSetting | None = None
    """Pad the whole working image, right and below, to a multiple or to a least size before it is tiled."""
    tta: bool = False
    tta_scales: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.75, 1.0, 1.25)
    tta_flip: bool = True
    tta_resize: Resize | None = None
    """The rule whose size or limits `tta_scales` multiply. None: `data.resize`."""
    precision: Precision = "auto"
    memory: ByteSetting | None = None
    """A ceiling on the peak of the process, or of the GPU. None: what is free."""

    @model_validator(mode="after")
    def _leaves_no_gaps(self) -> Self:
        if self.stride and (self.stride[0] > self.tile[0] or self.stride[1] > self.tile[1]):
            raise ValueError(f"a stride of {describe(self.stride)} leaves gaps between tiles of {describe(self.tile)}")
        return self
