"""Reading the `loss_decode` and the pixel sampler of a per-pixel head as the `model.loss` section of a plan."""

import re
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from anysize.interop.section import ConfigSection
from anysize.models.settings import LossSettings
from anysize.settings import Share

_TERMS = {
    **dict.fromkeys(("CrossEntropyLoss", "OhemCrossEntropy", ""), "cross_entropy"),
    **{"DiceLoss": "dice", "FocalLoss": "focal", "TverskyLoss": "tversky", "LovaszLoss": "lovasz"},
}
_OVERLAP_NAMES = re.compile("dice|tversky|iou|jaccard|lovasz", re.IGNORECASE)
_DEFAULT_HARD_PIXELS = 100_000


def read_loss(head: ConfigSection, terms: list[ConfigSection] | None = None) -> LossSettings:
    """Read the `terms`, by default all of the head's. The lengths of lists are checked later, against the classes."""
    terms = head.sections("loss_decode") if terms is None else terms
    has_one_output = 1 in (head.values.get("out_channels"), head.values.get("num_classes"))
    weights = {"cross_entropy": 0.0 if terms else 1.0}
    options: dict[str, Any] = _read_sampler(head.section("sampler"))
    for term in terms:
        is_overlap = bool(_OVERLAP_NAMES.search(term.kind))
        name = _TERMS.get(term.kind, "dice" if is_overlap else "cross_entropy")
        weights[name] = weights.get(name, 0.0) + term.get("loss_weight", NonNegativeFloat, 1.0)
        found = {"overlap_weights" if is_overlap else "class_weights": read_class_weights(term)}
        if term.kind in _TERMS:
            found |= _read_options(term, has_one_output=has_one_output)
            term.note_unread("loss_name", "ignore_index", "ignore_label")
        else:
            term.note_ignored(f"{term.kind} ({term.key}). It uses {'Dice' if is_overlap else 'cross-entropy'} instead")
        for key, value in found.items():
            if options.setdefault(key, value) != value:
                options[key] = options[key] or value
                term.note(f"The terms of {head.key}.loss_decode differ, but share model.loss.{key} = {options[key]}.")
    return LossSettings.model_validate({"average": "all", **weights, **options})


def read_class_weights(term: ConfigSection) -> tuple[float, ...] | None:
    if isinstance(term.values.get("class_weight"), str):  # The path of a file, which is not read.
        term.note_unless(class_weight=None)
        return None
    return term.get("class_weight", tuple[NonNegativeFloat, ...]) or None


def _read_sampler(sampler: ConfigSection) -> dict[str, Any]:
    if not sampler:
        return {}
    if sampler.kind != "OHEMPixelSampler":
        sampler.note_ignored(f"{sampler.kind} ({sampler.key})")
        return {}
    count = sampler.get("min_kept", PositiveInt, _DEFAULT_HARD_PIXELS)
    return {"hard_pixels": count, "hard_below": sampler.get("thresh", Share, 0.0), "hard_per_image": True}


def _read_options(term: ConfigSection, *, has_one_output: bool) -> dict[str, Any]:
    """Read the options of one term. A head with one output is trained as two classes."""
    if term.kind == "LovaszLoss":
        term.note_unless(loss_type="multi_class", classes="present", per_image=False)
        term.skip("reduction")
        return {}
    term.note_unless(reduction="mean")
    match term.kind:
        case "DiceLoss":
            term.note("DiceLoss becomes a soft Dice loss that is pooled over the batch and averaged over its classes.")
            term.skip("smooth", "exponent", "eps", "naive_dice", "use_sigmoid", "activate")
            return {}
        case "TverskyLoss":
            alpha = term.get("alpha", Share, 0.3)
            term.note_unless(smooth=1, beta=round(1 - alpha, 12))
            return {"tversky_alpha": alpha}
        case "FocalLoss":
            term.note_unless(use_sigmoid=True)
            alpha = term.get("alpha", Share | tuple[Share, ...], 0.5)
            if has_one_output and isinstance(alpha, float):
                alpha = (round(1 - alpha, 12), alpha)
            return {"focal_gamma": term.get("gamma", NonNegativeFloat, 2.0), "focal_alpha": alpha}
        case "OhemCrossEntropy":
            count = max(term.get("min_kept", int, _DEFAULT_HARD_PIXELS), 1)
            return {"hard_pixels": count, "hard_below": term.get("thres", Share, 0.7), "average": "hard"}
    term.note_unless(use_mask=False)
    return {
        # The softmax of two classes is the sigmoid of one output.
        "sigmoid": term.get("use_sigmoid", bool, False) and not has_one_output,
        "average": "labelled" if term.get("avg_non_ignore", bool) else "all",
    }
