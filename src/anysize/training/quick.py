"""Quicker convolutions for the steps of a training on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from anysize.inference.tuned import is_3x3, is_tunable
from anysize.ops.winograd import conv3x3


def plain_convolutions(network: nn.Module) -> list[nn.Module]:
    """The layers that `as_winograd` may take."""
    return list(filter(is_3x3, network.modules())) if is_tunable(network) else []


@contextmanager
def as_winograd(convolutions: list[nn.Module]) -> Iterator[None]:
    """Run these layers, and their gradients, in about half the time wherever the kernel suits them."""
    for conv in convolutions:
        vars(conv)["_conv_forward"] = conv3x3
    try:
        yield
    finally:
        for conv in convolutions:
            del vars(conv)["_conv_forward"]
