"""The `model` section of a plan."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt

from anysize.settings import Settings, Share

PartSettings = dict[str, Any]
"""A `kind`, which names an entry of `models.registry`, and the keyword options of that entry's class."""


class LossSettings(Settings):
    cross_entropy: NonNegativeFloat = 1.0
    """The weight of cross-entropy for per-pixel heads. Mask2Former's loss weights are options of its head."""
    dice: NonNegativeFloat = 0.0
    """The weight of the Dice loss for per-pixel heads."""
    class_weights: tuple[NonNegativeFloat, ...] | None = None
    """A weight for each class in cross-entropy and the focal loss. There is none for "no object"."""
    average: Literal["labelled", "all", "hard"] = "labelled"
    """Which pixels those two are averaged over; mmsegmentation's default counts ignored ones too."""
    reduced: bool = False
    """Compute plain cross-entropy and Dice at the logits' low resolution, which is much faster."""
    sigmoid: bool = False
    """Use the binary cross-entropy of each class against the rest, in place of the softmax."""
    focal: NonNegativeFloat = 0.0
    """The weight of the sigmoid focal loss."""
    focal_gamma: NonNegativeFloat = 2.0
    """How strongly it lowers the weight of easy pixels."""
    focal_alpha: Share | tuple[Share, ...] = 0.5
    """Its weight for a class's own pixels, against one minus this for the others. One number, or one for each class."""
    tversky: NonNegativeFloat = 0.0
    """The weight of the Tversky loss."""
    tversky_alpha: Share = 0.3
    """Its weight for false positives, against one minus this for false negatives."""
    lovasz: NonNegativeFloat = 0.0
    """The weight of the Lovász-softmax loss."""
    overlap_weights: tuple[NonNegativeFloat, ...] | None = None
    """A weight for each class in the Dice, Tversky and Lovász losses."""
    hard_pixels: NonNegativeInt = 0
    """If not 0, cross-entropy and the focal loss use only the hardest pixels of a batch (OHEM), at least this many."""
    hard_below: Share = 0.7
    """A pixel also counts as hard if its true class has a probability below this."""
    hard_per_image: bool = False
    """Multiply `hard_pixels` by the number of images in the batch."""

    @property
    def terms(self) -> dict[str, float]:
        """The weight of each term that is used."""
        names = ("cross_entropy", "dice", "focal", "tversky", "lovasz")
        return {name: weight for name in names if (weight := getattr(self, name))}

    @property
    def is_plain(self) -> bool:
        """Whether it is only softmax cross-entropy over all pixels, and Dice."""
        return not (self.sigmoid or self.focal or self.tversky or self.lovasz or self.hard_pixels)


def find_misfit_lists(loss: dict[str, Any], classes: int) -> dict[str, int]:
    """Return the lengths of those lists among the keys of `LossSettings` that lack one entry for each class."""
    lists = {key: loss.get(key) for key in ("class_weights", "overlap_weights", "focal_alpha")}
    return {
        key: len(value) for key, value in lists.items() if isinstance(value, list | tuple) and len(value) != classes
    }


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
