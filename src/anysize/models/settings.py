"""The `model` section of a plan."""

from typing import Any, Literal

from pydantic import NonNegativeFloat

from anysize.settings import Settings

PartSettings = dict[str, Any]
"""`kind`, which names a class in `models.registry`, and the keyword options of that class."""


class LossSettings(Settings):
    cross_entropy: NonNegativeFloat = 1.0
    dice: NonNegativeFloat = 0.0
    """Weights of the two terms for per-pixel heads. Mask2Former has its own, as options of the head."""
    class_weights: tuple[NonNegativeFloat, ...] | None = None
    """One for each class of the schema, and never one for "no object"."""
    average: Literal["labelled", "all"] = "labelled"
    """Which pixels cross-entropy is averaged over; mmsegmentation's default counts ignored ones too."""
    reduced: bool = False
    """Compare at the logits' own resolution, with the share that each class has of a cell. It is much quicker."""


class ModelSettings(Settings):
    name: str
    """For people; the parts below are what is built."""
    backbone: PartSettings
    neck: PartSettings | None = None
    head: PartSettings
    auxiliary: tuple[PartSettings, ...] = ()
    """Heads that only add to the loss."""
    pretrained: str | None = None
    """The backbone's starting weights: a hub repository or a local file. None: random."""
    loss: LossSettings = LossSettings()
