"""The `train` section of a plan."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from anysize.settings import Settings, Share, SizeSetting

Precision = Literal["auto", "fp32", "fp16", "bf16"]


class ParameterRule(Settings):
    """Multipliers for the parameters whose names contain `match`."""

    match: str
    lr: NonNegativeFloat = 1.0
    decay: NonNegativeFloat = 1.0


class DiscriminatorSettings(Settings):
    """Of adversarial training. The weights and the rate are the published ones."""

    mask_weight: NonNegativeFloat = 0.5
    box_weight: NonNegativeFloat = 0.025
    """Of each discriminator's loss, for the network and for itself."""
    lr: PositiveFloat = 0.2
    """A multiplier on `train.lr`."""
    width: Annotated[int, Field(ge=1, le=512)] | None = None
    """The channels of the first layer. None: a quarter of the head's width."""
    regions: PositiveInt = 64
    """The most regions of a batch that are judged, which bounds the memory."""


class CacheSettings(Settings):
    """A frozen backbone runs once on each of a fixed set of augmented views, and crops are cut from its features."""

    views: Annotated[int, Field(ge=1, le=1_000_000)] = 256
    size: SizeSetting = (512, 512)
    """Of a view, in working pixels. Prediction should use tiles of this size."""


class TrainSettings(Settings):
    minutes: PositiveFloat | None = None
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    """The budget: at most one of the three. An epoch is as many crops as cover the training images once."""
    patience: PositiveInt | None = None
    """When this many validations are no better than as many before them, the rate falls quickly and the run ends."""
    start_from: str | None = None
    """A model folder whose weights are fine-tuned."""
    batch: PositiveInt = 4
    accumulate: PositiveInt = 1
    """A step sums the gradients of this many batches."""
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: PositiveFloat = 1e-3
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    momentum: Share = 0.9
    """Of SGD."""
    weight_decay: NonNegativeFloat = 0.01
    decay_norms: bool = False
    decay_biases: bool = False
    """Whether weight decay reaches normalisation layers; and other vectors, such as biases and layer scales."""
    backbone_lr: NonNegativeFloat = 1.0
    """A multiplier on the backbone's rate. 0 freezes it."""
    cache: CacheSettings | None = None
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """A further multiplier on the rate for each backbone layer below the head."""
    rules: tuple[ParameterRule, ...] = ()
    """Further multipliers. A parameter takes the rule with the longest match."""
    schedule: Literal["poly", "cosine", "step", "constant"] = "poly"
    power: PositiveFloat = 0.9
    final_lr: Share = 0.0
    """The last rate of `poly` and `cosine`, as a share of the first."""
    milestones: tuple[Share, ...] = ()
    gamma: Share = 0.1
    """`step` multiplies the rate by `gamma` at each of these shares of the run."""
    warmup: Share = 0.03
    warmup_start: Share = 0.01
    """The share of the run over which the rate rises linearly, and the share of the rate at which it starts."""
    clip: PositiveFloat | None = None
    """The largest gradient norm."""
    settle_norms: Share | None = None
    """The share of the run after which BatchNorm keeps its statistics, so that training sees what prediction will."""
    adversarial: bool = False
    """Train Mask R-CNN against a mask and a box discriminator."""
    discriminators: DiscriminatorSettings = DiscriminatorSettings()
    precision: Precision = "auto"
    """`auto` is mixed precision on a GPU (bf16 where it has it) and fp32 elsewhere."""
    device: str = "auto"
    devices: Annotated[int, Field(ge=1, le=64)] = 1
    """Processes on this machine, each with a device and a `batch` of its own. Their gradients are averaged."""
    nodes: Annotated[int, Field(ge=1, le=1024)] = 1
    """Machines that train together, each with `devices` processes."""
    sync_norms: bool = True
    """With several processes, BatchNorm takes its statistics over all their batches."""
    checkpointing: bool = False
    """Recompute the backbone's activations in the backward pass: less memory, more time."""
    seed: NonNegativeInt = 0
    validate_every: PositiveInt | None = None
    """In steps. None: as often as a small share of the time allows."""
    checkpoint_every: PositiveInt | None = None
    """In steps. None: every two minutes."""

    @property
    def processes(self) -> int:
        return self.devices * self.nodes

    @model_validator(mode="after")
    def _has_one_budget(self) -> Self:
        if sum(budget is not None for budget in (self.minutes, self.steps, self.epochs)) > 1:
            raise ValueError("give only one of minutes, steps and epochs")
        return self
