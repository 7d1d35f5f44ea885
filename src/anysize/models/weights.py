"""Renaming the weights that other libraries save, and matching them strictly to a state dict."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from anysize.errors import InputError

Weights = dict[str, Tensor]
RenameRules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Pairs of a regular expression and its replacement, which are applied in order."""

BATCH_COUNTER = ".num_batches_tracked"
"""The suffix of BatchNorm's step counters, which old checkpoints lack and predictions do not use."""


def rename_key(name: str, rules: RenameRules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def rename(weights: Weights, rules: RenameRules) -> Weights:
    return {rename_key(name, rules): tensor for name, tensor in weights.items()}


def pack_qkv(weights: Weights) -> Weights:
    """Concatenate each `attn.q`, `attn.k` and `attn.v` into `attn.qkv`. A missing key bias counts as zeros."""
    packed = dict(weights)
    for name, query in weights.items():
        match = re.fullmatch(r"(.*\.attn\.)q(\.weight|\.bias)", name)
        if match is None:
            continue
        prefix, suffix = match.groups()
        key, value = weights.get(f"{prefix}k{suffix}"), weights.get(f"{prefix}v{suffix}")
        if key is None and suffix == ".bias":
            key = torch.zeros_like(query)
        if key is not None and value is not None and query.shape == key.shape == value.shape:
            packed[f"{prefix}qkv{suffix}"] = torch.cat([query, key, value])
            for letter in "qkv":
                packed.pop(f"{prefix}{letter}{suffix}", None)
    return packed


def range_pattern(start: int, stop: int = 10) -> str:
    """Return a regular expression that matches the numbers in `range(start, stop)`."""
    alternatives = "|".join(map(str, range(start, stop)))
    return f"({alternatives or '(?!)'})"  # `(?!)` never matches.


def match_weights(
    weights: Weights, expected: Mapping[str, Tensor], target: str, remedy: str, path: str | Path
) -> Weights:
    """Return `weights` in the order and the dtypes of the state dict `expected`, which may be on the meta device.

    Raise an InputError about the file `path` if a weight is missing, unexpected, of the wrong shape, quantised or
    not finite. `target` names the model in that message. Missing BatchNorm step counters are set to zero.
    """
    weights = {name: torch.tensor(0) for name in expected if name.endswith(BATCH_COUNTER)} | weights
    shared = [name for name in expected if name in weights]
    mismatches = {
        "missing": [name for name in expected if name not in weights],
        "unexpected": [name for name in weights if name not in expected],
        "wrong shape": [
            f"{name} ({_format_shape(weights[name])}, not {_format_shape(expected[name])})"
            for name in shared
            if weights[name].shape != expected[name].shape
        ],
        "quantised": [name for name in shared if expected[name].is_floating_point() and weights[name].itemsize < 2],
    }
    if found := [f"{kind}: {abbreviate(names)}" for kind, names in mismatches.items() if names]:
        raise InputError(f"the weights do not fit {target} ({'; '.join(found)})", remedy, path)
    matched = {name: weights[name].to(tensor.dtype).contiguous() for name, tensor in expected.items()}
    for name, tensor in matched.items():
        if not tensor.isfinite().all():
            cause = f"the weight {name} holds NaN or infinity, so its training had diverged"
            raise InputError(cause, "Give an earlier checkpoint.", path)
    return matched


def abbreviate(names: Sequence[str], limit: int = 3) -> str:
    """List the first `limit` names for a message, and count the rest."""
    listed = ", ".join(names[:limit])
    return f"{listed} and {len(names) - limit} more" if len(names) > limit else listed


def _format_shape(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape))
