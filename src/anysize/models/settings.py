"""The `model` section of a plan."""

from typing import Any, Literal

from pydantic import NonNegativeFloat

from anysize.settings import Settings

PartSettings = dict[str, Any]
"""A `kind`, which names an entry of `models.registry`, and the keyword options of that entry's class."""


class LossSettings(Settings):
    cross_entropy: NonNegativeFloat = 1.0
    """The weight of cross-entropy for per-pixel heads. Mask2Former's loss weights are options of its head."""
    dice: NonNegativeFloat = 0.0
    """The weight of the Dice loss for per-pixel heads."""
    class_weights: tuple[NonNegativeFloat, ...] | None = None
    """A weight for each class of the schema. There is none for "no object"."""
    average: Literal["labelled", "all"] = "labelled"
    """Which pixels cross-entropy is averaged over; mmsegmentation's default counts ignored ones too."""
    reduced: bool = False
    """Compute the loss at the logits' low resolution, from each cell's label counts, which is much faster."""


class ModelSettings(Settings):
    name: str
    """The name that `--model` gave. The network is built from the parts below."""
    backbone: PartSettings
    """The `kind` of the part that computes features, and its options."""
    neck: PartSettings | None = None
    """The same for an optional part between the backbone and the head."""
    head: PartSettings
    """The same for the part that makes the prediction."""
    auxiliary: tuple[PartSettings, ...] = ()
    """Heads that add to the training loss and are not used for prediction."""
    pretrained: str | None = None
    """The backbone's starting weights, as a hub repository or a local file, or None for random weights."""
    loss: LossSettings = LossSettings()
