"""Rules for scribbles and for images in which only some objects are outlined."""

from anysize.plan.rules.base import Choice, Draft, Level, TrainingSetup
from anysize.structures.traits import TASK_TRAITS

_ENOUGH_VALIDATION_IMAGES = 5
_ONLY_AT_THE_END = 1_000_000


def choose_settings(draft: Draft, setup: TrainingSetup) -> None:
    traits, schema = TASK_TRAITS[setup.dataset.task], setup.dataset.schema
    if not setup.dataset.is_sparse:
        return
    choices = {}
    if len(setup.dataset.splits["val"]) < _ENOUGH_VALIDATION_IMAGES:
        reason = "So few labels would choose the best weights by chance, so only the last ones are scored."
        choices["train.validate_every"] = Choice(_ONLY_AT_THE_END, reason)
    if traits.class_masks and setup.data.coverage == "scribbles":
        choices["augment.class_centred"] = Choice(0.75, "Most crops are centred on a stroke, so that few are empty.")
    # Several kinds of object may differ in just their size or their brightness.
    if len(schema.classes) - (schema.background is not None) == 1:
        reason = "A few labelled objects show less variety than new images will have."
        choices |= {
            "augment.scale_range": Choice((0.4, 1.7), reason),
            "augment.brightness": Choice(0.5, reason),
            "augment.contrast": Choice((0.4, 1.5), reason),
        }
    draft.choose(Level.SPECIAL_CASE, choices)
