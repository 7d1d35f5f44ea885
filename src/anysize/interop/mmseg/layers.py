"""Checking the layers that a part of a config asks for: its convolutions, norms and activations."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from anysize.interop.section import ConfigSection

Count = Annotated[int, Field(gt=0, le=64)]
"""A number of layers that is multiplied by another, so that it needs a bound of its own."""
BATCH_NORMS = ("BN", "BN2d", "SyncBN", "MMSyncBN", "BatchNorm2d", "SyncBatchNorm")
LAYER_NORMS = ("LN", "LN2d", "LayerNorm", "LayerNorm2d")


def require_kind(part: ConfigSection, name: str, *kinds: str) -> ConfigSection:
    """Return the section `name` of a model part, after checking that it is missing or has one of the types `kinds`."""
    section = part.section(name)
    if section.kind and section.kind not in kinds:
        raise part.unsupported_error(f"{section.kind} as {section.key}", f"Only {kinds[0]} is supported there.")
    return section


def require_batch_norm(part: ConfigSection, *, by_default: bool) -> ConfigSection:
    """Check that a part uses plain convolutions, BatchNorm and ReLU, and return its `norm_cfg`.

    `by_default` says whether mmsegmentation gives this part BatchNorm when the config has no `norm_cfg`.
    """
    require_kind(part, "conv_cfg", "Conv2d", "Conv")
    require_kind(part, "act_cfg", "ReLU")
    norm = require_kind(part, "norm_cfg", *BATCH_NORMS)
    if not norm and (not by_default or "norm_cfg" in part.values):
        raise part.unsupported_error(f"{part.key} without a norm_cfg", "Only BN and SyncBN are supported there.")
    norm.require(eps=1e-5, affine=True, track_running_stats=True)
    norm.note_unless(momentum=0.1)
    return norm


def read_layer_norm_eps(part: ConfigSection) -> float:
    """Check that a part uses LayerNorm and GELU, and return the norm's epsilon."""
    require_kind(part, "act_cfg", "GELU").require(approximate="none")
    return require_kind(part, "norm_cfg", *LAYER_NORMS).get("eps", PositiveFloat, 1e-5)


def read_out_indices(part: ConfigSection, count: int, default: Any) -> tuple[int, ...]:
    indices = part.get("out_indices", list[int] | int, default)
    indices = [indices] if isinstance(indices, int) else indices
    # mmsegmentation ignores an index that is out of range.
    return tuple(sorted({index % count for index in indices if -count <= index < count}))
