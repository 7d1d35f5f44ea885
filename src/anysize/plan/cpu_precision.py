"""How fast each precision is on this machine's CPU, by kind of network."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F

from anysize.models.settings import ModelSettings
from anysize.ops.linear import linear
from anysize.ops.precision import has_native_half, use_precision
from anysize.ops.timing import measure_speedup
from anysize.ops.transformer import fast_self_attention
from anysize.ops.winograd import conv3x3

_MIN_SPEEDUP = 1.15
"""A smaller gain is within the error of so short a measurement."""
_CPU = torch.device("cpu")
_TOKENS, _WIDTH = 576, 384


def _make_convolution_step() -> Callable[[], object]:
    """A training step of one layer of a ResNet. In float32 it uses the Winograd kernel, as training does."""
    maps = torch.ones(4, 64, 48, 48).contiguous(memory_format=torch.channels_last).requires_grad_()
    weight = torch.ones(64, 64, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()

    def step() -> object:
        output = F.batch_norm(conv3x3(maps, weight), None, None, training=True).relu()
        return torch.autograd.grad(output.sum(), (maps, weight))

    return step


def _make_transformer_pass() -> Callable[[], object]:
    """One layer of DINOv2-S, without gradients."""
    tokens = torch.ones(1, _TOKENS, _WIDTH)
    qkv, projection, first = (torch.ones(factor * _WIDTH, _WIDTH) for factor in (3, 1, 4))
    second = first.view(_WIDTH, -1)

    @torch.no_grad()
    def run() -> object:
        heads = linear(F.layer_norm(tokens, [_WIDTH]), qkv, qkv[:, 0]).unflatten(2, (3, -1, 64))
        attended = linear(fast_self_attention(heads), projection, projection[0])
        hidden = linear(F.layer_norm(tokens + attended, [_WIDTH]), first, first[:, 0])
        return linear(F.gelu(hidden), second, second[:, 0])

    return run


_WORKLOADS = {"resnet": _make_convolution_step, "vit": _make_transformer_pass}
"""By kind of backbone. The others keep float32: depthwise and windowed layers are not alike enough to these."""


def count_layer_flops(tokens: float, width: int) -> float:
    """A transformer's layer has linear layers (24 * width) and attention (4 * tokens)."""
    return tokens * width * (24 * width + 4 * tokens)


def _run_in(precision: str, work: Callable[[], object]) -> None:
    with use_precision(_CPU, precision):
        work()


def measure_transformer_efficiency(precision: str) -> float:
    """Return a frozen transformer's FLOP/s in `precision`, as a multiple of those of a float32 matrix product."""

    def prepare() -> tuple[Callable[[], object], Callable[[], object]]:
        matrix = torch.ones([round((count_layer_flops(_TOKENS, _WIDTH) / 2) ** (1 / 3))] * 2)
        return partial(torch.mm, matrix, matrix), partial(_run_in, precision, _make_transformer_pass())

    return measure_speedup(f"vit in {precision} against matmul", prepare)


def measure_precision_speedup(model: ModelSettings, precision: str) -> float:
    """Return how many times faster `precision` is than float32 for this kind of model, or 1 if it does not apply."""
    kind = model.backbone["kind"]
    applies = has_native_half(torch.bfloat16) if precision == "bf16" else (precision, kind) == ("int16", "vit")
    if kind not in _WORKLOADS or not applies:
        return 1.0

    def prepare() -> tuple[Callable[[], object], Callable[[], object]]:
        work = _WORKLOADS[kind]()
        return partial(_run_in, "fp32", work), partial(_run_in, precision, work)

    return measure_speedup(f"{kind} in {precision}", prepare)


def find_fastest_precision(model: ModelSettings, candidates: Iterable[str]) -> str:
    """Return the candidate that is fastest for this kind of model, or `fp32` if none is clearly faster."""
    speedups = {"fp32": _MIN_SPEEDUP} | {name: measure_precision_speedup(model, name) for name in candidates}
    return max(speedups, key=speedups.__getitem__)
