"""The rule for lower precision on a CPU."""

from anysize.plan.cpu_precision import find_fastest_precision, measure_precision_speedup
from anysize.plan.rules.base import Choice, Draft, Level, TrainingSetup


def choose_cpu_precision(draft: Draft, setup: TrainingSetup) -> None:
    """Choose the fastest. A budget in steps keeps fp32, so that its plan is the same on every machine."""
    if setup.budget.minutes is None or setup.budget.on_gpu or not setup.is_pretrained:
        return
    if draft.get_level("train.precision") is not Level.UNSET:
        return
    precision = find_fastest_precision(setup.model, ("bf16", "int16") if setup.is_frozen else ("bf16",))
    if precision != "fp32":
        speedup = measure_precision_speedup(setup.model, precision)
        reason = f"On this CPU, such a backbone runs {speedup:.1f} times as fast in {precision} as in fp32."
        draft.choose(Level.DEVICE, {"train.precision": Choice(precision, reason)})
