"""The rule for mixed precision on a CPU."""

from anysize.plan.bfloat16 import is_bf16_faster
from anysize.plan.rules.base import Choice, Draft, Level, TrainingSetup


def choose_cpu_precision(draft: Draft, setup: TrainingSetup) -> None:
    """Choose bf16 where it is faster. A budget in steps keeps fp32, so that its plan is the same on every machine."""
    is_timed_on_cpu = setup.budget.minutes is not None and not setup.budget.on_gpu
    if is_timed_on_cpu and setup.is_pretrained and setup.has_resnet and is_bf16_faster():
        draft.choose(Level.DEVICE, {"train.precision": Choice("bf16", "This CPU is faster in bf16 than in fp32.")})
