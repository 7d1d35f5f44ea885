"""The `train` and `inference` sections of a plan."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from anysize.geometry import Resize, describe
from anysize.settings import Settings, Share, SizeSetting

Precision = Literal["auto", "fp32", "fp16", "bf16", "int16"]


class ParameterRule(Settings):
    """Multipliers on the learning rate and the weight decay of the parameters whose names contain `match`."""

    match: str
    lr: NonNegativeFloat = 1.0
    decay: NonNegativeFloat = 1.0


class DiscriminatorSettings(Settings):
    """The discriminators of adversarial training. The loss weights and the learning rate are the published ones."""

    mask_weight: NonNegativeFloat = 0.5
    """The weight of the mask discriminator's loss, in training both it and the network."""
    box_weight: NonNegativeFloat = 0.025
    """The same weight for the box discriminator."""
    lr: PositiveFloat = 0.2
    """A multiplier on `train.lr`."""
    width: Annotated[int, Field(ge=1, le=512)] | None = None
    """The channels of the first layer. None: a quarter of the head's width."""
    regions: PositiveInt = 64
    """The discriminators see at most this many RoIs of a batch, which bounds their memory."""


class CacheSettings(Settings):
    """A frozen backbone runs once on each of a fixed set of augmented views, and crops are cut from its features."""

    views: Annotated[int, Field(ge=1, le=1_000_000)] = 256
    """The number of augmented views whose features are stored."""
    size: SizeSetting = (512, 512)
    """The size of a view, in working pixels. Prediction should use tiles of this size."""


class TrainSettings(Settings):
    minutes: PositiveFloat | None = None
    """The budget in minutes of the whole command. Give at most one of `minutes`, `steps` and `epochs`."""
    steps: PositiveInt | None = None
    """The budget in optimiser steps."""
    epochs: PositiveFloat | None = None
    """The budget in epochs. An epoch is as many crops as cover the training images once."""
    patience: PositiveInt | None = None
    """The run ends early if this many validations in a row are no better than the same number before them."""
    start_from: str | None = None
    """A model folder whose weights are fine-tuned."""
    batch: PositiveInt = 4
    """The number of crops in a batch, for each process."""
    accumulate: PositiveInt = 1
    """A step averages the gradients of this many batches."""
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    """The optimiser. `muon` orthogonalises the updates of hidden layers, and is AdamW for the other parameters."""
    lr: PositiveFloat = 1e-3
    """The learning rate after the warm-up."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """The decay rates of Adam's two moments."""
    momentum: Share = 0.9
    """Only SGD uses the momentum."""
    weight_decay: NonNegativeFloat = 0.01
    """The strength of weight decay."""
    decay_norms: bool = False
    """Whether weight decay applies to normalisation layers."""
    decay_biases: bool = False
    """Whether weight decay applies to other vectors, such as biases and layer scales."""
    backbone_lr: NonNegativeFloat = 1.0
    """A multiplier on the backbone's rate. 0 freezes it."""
    cache: CacheSettings | None = None
    """The stored features of a frozen backbone. None: the backbone runs at every step."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """A further multiplier on the rate for each backbone layer below the head."""
    rules: tuple[ParameterRule, ...] = ()
    """Further multipliers, as `[{match: TEXT, lr: M, decay: M}]`. A parameter uses the longest match in its name."""
    schedule: Literal["poly", "cosine", "step", "constant"] = "poly"
    """How the learning rate falls during the run."""
    power: PositiveFloat = 0.9
    """The exponent of `poly`."""
    final_lr: Share = 0.0
    """The final learning rate of `poly` and `cosine`, as a fraction of `lr`."""
    milestones: tuple[Share, ...] = ()
    """The shares of the run at which `step` multiplies the rate by `gamma`."""
    gamma: Share = 0.1
    """The factor of `step`."""
    warmup: Share = 0.03
    """The share of the run over which the rate rises linearly."""
    warmup_start: Share = 0.01
    """The share of the rate at which the warm-up starts."""
    clip: PositiveFloat | None = None
    """The largest gradient norm."""
    settle_norms: Share | None = None
    """The share of the run after which BatchNorm's statistics are frozen, as they are in prediction."""
    adversarial: bool = False
    """Train Mask R-CNN against a mask and a box discriminator."""
    discriminators: DiscriminatorSettings = DiscriminatorSettings()
    precision: Precision = "auto"
    """`auto` is mixed precision on a GPU and fp32 elsewhere. `int16` serves frozen transformers on a CPU."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` is a GPU if there is one."""
    devices: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of processes on this machine. Each has one device and one `batch`. Their gradients are averaged."""
    nodes: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of machines that train together, each with `devices` processes."""
    sync_norms: bool = True
    """On several GPUs, BatchNorm takes its statistics over all their batches."""
    checkpointing: bool = False
    """Recompute the backbone's activations in the backward pass: less memory, more time."""
    seed: NonNegativeInt = 0
    """The seed of the random starting weights, crops and augmentation."""
    validate_every: PositiveInt | None = None
    """The steps between validations. None: as often as a small share of the time allows."""
    checkpoint_every: PositiveInt | None = None
    """The steps between checkpoints. None: every two minutes."""

    @property
    def processes(self) -> int:
        return self.devices * self.nodes

    @model_validator(mode="after")
    def _check_one_budget(self) -> Self:
        if sum(budget is not None for budget in (self.minutes, self.steps, self.epochs)) > 1:
            raise ValueError("give only one of minutes, steps and epochs")
        return self


_AMOUNT = re.compile(r"(\d+(?:[.,]\d*)?|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgt])(i?))?(?:b|bytes?)?")


def _parse_bytes(value: Any) -> Any:
    if isinstance(value, float) and math.isfinite(value):
        return int(value)
    if not isinstance(value, str | bool):
        return value
    # A comma before three digits groups thousands; any other is a decimal comma.
    match = _AMOUNT.fullmatch(re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", str(value).strip().lower()[:64]))
    if match is None:
        raise ValueError("an amount of memory is a number with a unit, such as 2GB, 800MB or 1.5GiB")
    number, exponent, prefix, binary = match.groups("")
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return round(float(number.replace(",", ".") + exponent) * unit)


ByteSetting = Annotated[PositiveInt, BeforeValidator(_parse_bytes)]
"""Bytes, given as a number or with a unit. GB is 10^9 bytes, and GiB is 2^30."""


def format_bytes(count: float) -> str:
    """Return a number of bytes, rounded up, as text that `ByteSetting` reads."""
    if count < 1e6:
        return f"{math.ceil(count)} bytes"
    return f"{math.ceil(count / 1e6)}MB" if count < 1e9 else f"{math.ceil(count / 1e7) / 100:g}GB"


class InferenceSettings(Settings):
    tile: SizeSetting = (512, 512)
    """The tile size in working pixels. For a smaller image, the tile is as large as the image."""
    stride: SizeSetting | None = None
    """The step between tiles. None: it follows from `overlap`, or else is three quarters of the tile."""
    overlap: NonNegativeInt | None = None
    """If no stride is set, tiles overlap by this, or by a quarter if that is less, and shrink to fit the image."""
    whole: bool = False
    """Predict in one pass over the whole image, whatever its size."""
    blend: Literal["smooth", "uniform"] = "smooth"
    """How overlapping tiles are weighted. `uniform` is mmsegmentation's plain average."""
    halo: NonNegativeInt | None = None
    """The margin of a tile that `smooth` discards where another tile covers it. None: a quarter of the overlap."""
    align: bool = True
    """Pad inputs to the network's multiple. It is off for imported models, which were run without it."""
    pad_multiple: PositiveInt | None = None
    """Pad the whole working image, right and below, to a multiple of this before it is tiled."""
    pad_size: SizeSetting | None = None
    """Pad it likewise to at least this size."""
    tta: bool = False
    """Test-time augmentation: average the predictions of several views of the image."""
    tta_scales: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.75, 1.0, 1.25)
    """The scales of those views."""
    tta_flip: bool = True
    """Whether each view is also mirrored."""
    tta_resize: Resize | None = None
    """The rule whose size or limits `tta_scales` multiply. None: `data.resize`."""
    precision: Precision = "auto"
    """`auto` is half precision on a GPU. On a CPU it follows what the planner chose for training, if that is faster."""
    memory: ByteSetting | None = None
    """The limit on the peak memory of the process, or of the GPU. None: the free memory."""

    @model_validator(mode="after")
    def _check_stride(self) -> Self:
        if self.stride and (self.stride[0] > self.tile[0] or self.stride[1] > self.tile[1]):
            raise ValueError(f"a stride of {describe(self.stride)} leaves gaps between tiles of {describe(self.tile)}")
        return self
