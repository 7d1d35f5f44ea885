"""A plan in a few lines for people."""

from typing import Any

from anysize.plan.keys import dotted
from anysize.plan.plan import Plan

_ALWAYS = (
    "model.name",
    "model.pretrained",
    "train.start_from",
    "data.scale",
    "augment.crop",
    "train.batch",
    "train.minutes",
    "train.steps",
    "train.epochs",
    "train.lr",
    "inference.tile",
)
_SIZES = ("augment.crop", "inference.tile", "train.cache.size")


def _text(key: str, value: Any) -> str:
    if key in _SIZES:
        return f"{value[0]}x{value[1]} (HxW)"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}: {_text(name, part)}' for name, part in value.items())}}}"
    if isinstance(value, float):
        return f"{value:g}"
    return f"[{', '.join(_text('', part) for part in value)}]" if isinstance(value, list) else str(value)


def main_settings(plan: Plan) -> list[list[str]]:
    """Rows of (key, value, reason) for the settings that matter most and all that were chosen automatically."""
    values = dotted(plan.model_dump(mode="json"))
    keys = [key for key in dict.fromkeys([*_ALWAYS, *plan.reasons]) if values.get(key) is not None]
    return [[key, _text(key, values[key]), plan.reasons.get(key, "")] for key in keys]
