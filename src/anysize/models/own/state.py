"""Running a module without leaving a trace in it."""

import random
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


@contextmanager
def borrowed(module: nn.Module, *, training: bool = False) -> Iterator[None]:
    """The module in one mode; afterwards its modes, buffers and attributes are as they were.

    A copy of it would not do: hooks and lambdas go on referring to the original.
    """
    parts = [(part, part.training, dict(vars(part))) for part in module.modules()]
    values = (value for _, _, attributes in parts for value in attributes.values())
    containers = [(value, value.copy()) for value in values if type(value) in (dict, OrderedDict, list)]
    try:
        for part, _, _ in parts:
            part.training = training  # `eval` may be overridden to change weights, as low-rank adapters do
            if isinstance(part._buffers, dict):
                part._buffers.update({name: own.clone() for name, own in part._buffers.items() if own is not None})
        yield
    finally:
        for container, content in containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        for part, mode, attributes in parts:
            vars(part).clear()
            vars(part).update(attributes)
            part.training = mode


@contextmanager
def random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
