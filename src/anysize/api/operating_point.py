"""The threshold in `evaluate`: checking the options that choose it, storing it, and knowing which images chose it."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from anysize.api.loading import is_onnx
from anysize.data.dataset import Record
from anysize.data.history import ImageHistory
from anysize.errors import InputError
from anysize.inference.options import apply_task_options
from anysize.inference.predictor import Predictor
from anysize.methods.settings import SemanticSettings
from anysize.plan.files import PLAN_FILE, write_model
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.tiling.regions import find_background


def check_target_recall(target: Any, plan: Plan, threshold: float | None) -> None:
    if not isinstance(target, Real) or not 0 < float(target) <= 1:
        raise InputError(f"--target-recall {target} is not a number above 0 and up to 1", "Give one such as 0.95.")
    if threshold is not None:
        raise InputError("--target-recall chooses the threshold, but --threshold sets it", "Leave one of them out.")
    is_semantic = isinstance(plan.get_task().settings, SemanticSettings)
    if is_semantic and (find_background(plan.labels) is None or len(plan.labels.classes) < 2):
        cause = (
            "--target-recall chooses a threshold between foreground and background, but this model lacks one of them"
        )
        raise InputError(cause, "Leave it out.")


def check_save_folder(folder: Path, source: Path) -> None:
    """Refuse, before any work, to save a model that has no weights, or over anything but the model itself."""
    if is_onnx(source):
        remedy = "Save the threshold in the model that it was exported from, and export that again."
        raise InputError("is an exported file, which --save cannot change", remedy, source)
    is_itself = folder.resolve() == source.resolve() and (folder / PLAN_FILE).is_file()
    if folder.exists() and not is_itself and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError("exists, and is not this model", "Give --save a new folder, or the model's own.", folder)


def save_operating_point(
    folder: Path, predictor: Predictor, stored: Plan, chosen: float | None, records: Sequence[Record]
) -> None:
    """Write the model with the settings that it was scored with, and any threshold that was `chosen` on `records`.

    The tiling and the scale are stored too, since a threshold holds only for those that it was chosen with.
    """
    used = apply_task_options(predictor.plan, chosen, keep_outlines=True)
    history = stored.history
    if used.get_task().settings != stored.get_task().settings or chosen is not None:
        history = (history or ImageHistory()).with_calibration_images(records, keep_earlier=chosen is None)
    changes = {
        "data": stored.data.model_copy(update={"scale": used.data.scale, "resize": used.data.resize}),
        "inference": used.inference.model_copy(update={"memory": stored.inference.memory}),
        "history": history,
    }
    write_model(folder, used.model_copy(update=changes), predictor.network.state_dict())
    say(f"Wrote {folder}, which now predicts with these settings.")


def count_calibration_images(plan: Plan, stored: Plan, history: ImageHistory | None, records: Sequence[Record]) -> int:
    """Return how many of the records had a part in choosing a threshold or a minimum area that `plan` still uses."""
    history = stored.history or history
    settings, before = plan.get_task().settings, stored.get_task().settings
    if history is None:
        return 0
    if history.calibrated:
        is_used = settings.effective_threshold == before.effective_threshold
    else:
        is_used = settings.is_calibrated_as(before)
    return history.count_calibration_images(records) if is_used else 0
