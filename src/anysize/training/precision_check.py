"""Confirming that the bf16 which the planner chose for a CPU costs the trained model no score."""

from collections.abc import Callable

from anysize.findings import count
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.training.validation import Validator

CHECK_SHARE = 0.03
"""The share of `--minutes` that is set aside for both passes. The one in fp32 takes about two thirds of it."""
_MAX_LOSS = 0.5
"""In points of the validation score."""


def needs_precision_check(plan: Plan) -> bool:
    """int16 needs none, since it rounds about ten times as finely."""
    is_chosen = plan.is_automatic("train.precision") and plan.inference.precision == "auto"
    return is_chosen and plan.train.precision == "bf16"


def check_precision(plan: Plan, validator: Validator, make_validator: Callable[[Plan], Validator]) -> Plan:
    """Score a part of the validation images in both precisions. Return the plan with the result as a reason."""
    part = validator.part_that_fits(CHECK_SHARE / 3 * 60 * (plan.train.minutes or 1))
    scores = {}
    for precision in ("bf16", "fp32"):
        train = plan.train.model_copy(update={"precision": precision})
        scorer = make_validator(plan.model_copy(update={"train": train}))
        scorer.limit(part or {record.name: record.region for record in validator.records})
        scores[precision] = scorer.score().primary_metric
    images = count(len(scorer.records), "validation image")
    reason = f"On {images}, the model scores {scores['bf16']:.2f} in bf16 and {scores['fp32']:.2f} in fp32."
    inference = plan.inference
    if scores["fp32"] - scores["bf16"] > _MAX_LOSS:
        say(f"{reason} So it will predict in fp32.")
        inference = inference.model_copy(update={"precision": "fp32"})
    key = "inference.precision"
    automatic = tuple(dict.fromkeys([*plan.automatic, key]))
    return plan.model_copy(
        update={"inference": inference, "automatic": automatic, "reasons": plan.reasons | {key: reason}}
    )
