"""BatchNorm over the batches of all processes, on any device, whichever layers each process happens to run.

torch's SyncBatchNorm hangs unless every process runs the same layers in the same order, and a process whose batch
has no object skips the heads. Here, a layer posts a request at a meeting that all processes attend. The most urgent
request is served, among those who made it, and the others are posted again. A process that has ended its pass keeps
attending until all have. Forward requests come first, by layer; then backward ones, latest first, as autograd runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning_fabric.plugins.collectives import TorchCollective
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anysize.models.layers import BatchNorm

_FORWARD, _BACKWARD, _DONE = range(3)
_HEADER = 4
"""A request's kind, its number, its count of values a channel, and the layer's momentum."""
_FEWEST_VALUES = 4
"""With fewer in all the batches together, the running statistics are used, as `BatchNorm` does alone."""


class _Moments(NamedTuple):
    mean: Tensor
    variance: Tensor
    values: float
    """How many a channel they were taken over."""
    serial: int
    """Among the forward requests that were served in this pass."""


class SharedNorms:
    """The BatchNorm layers of `modules`, which all processes give in the same order."""

    def __init__(self, modules: Sequence[nn.Module], link: TorchCollective, device: torch.device) -> None:
        layers = (layer for module in modules for layer in module.modules())
        self._layers = [layer for layer in layers if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        self._link, self._device = link, device
        self._width = max((layer.num_features for layer in self._layers), default=0)
        self._served = 0
        self._seen: dict[int, list[tuple[Tensor, _Moments]]] = {}
        self.forward_is_over = False
        """Set it before the backward pass. A layer that runs then is being recomputed, and needs no meeting."""

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Around a forward and a backward pass, on every process. Outside it the layers are as they were."""
        live = {index: layer for index, layer in enumerate(self._layers) if layer.training}
        self._served, self._seen, self.forward_is_over = 0, {}, False
        for index, layer in live.items():
            vars(layer)["forward"] = partial(self._run_layer, index, layer.forward)
        try:
            yield
        finally:
            for layer in live.values():
                del layer.forward
        if live:
            self._request(_DONE, 0)

    def _run_layer(self, index: int, forward: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        # A subclass may do more than normalise, as timm's add an activation, so only that one call is replaced.
        with _Replacing(partial(self._batch_norm, index)):
            return forward(*arguments, **options)

    def _batch_norm(
        self,
        index: int,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not input.numel():
            return input
        layer = self._layers[index]
        if training or isinstance(layer, BatchNorm):
            moments = self._moments(index, input, momentum if training else layer.momentum or 0)
            if moments.values >= _FEWEST_VALUES or running_mean is None:
                return _Normalise.apply(input, weight, bias, moments, eps, self)
        return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)

    def _moments(self, index: int, input: Tensor, momentum: float) -> _Moments:
        own = torch.stack(torch.batch_norm_update_stats(input.detach().float(), None, None, 0.0))
        if self.forward_is_over and index in self._seen:
            return min(self._seen[index], key=lambda call: float((call[0] - own).abs().sum()))[1]
        moments = self._request(_FORWARD, index, own, input.numel() // input.shape[1], momentum)
        self._seen.setdefault(index, []).append((own, moments))
        return moments

    def summed(self, moments: _Moments, sums: Tensor) -> Tensor:
        """`sums` (2, C), added up over the processes that took `moments` together."""
        return self._request(_BACKWARD, -moments.serial, sums)

    def _request(self, kind: int, number: int, own: Tensor | None = None, values: int = 0, momentum: float = 0) -> Any:
        """Attend meetings until this request is served. `own` is (2, C)."""
        posted = torch.zeros(_HEADER + 2 * self._width, device=self._device)
        posted[:_HEADER] = torch.tensor([kind, number, values, momentum])
        if own is not None:
            posted[_HEADER:].view(2, -1)[:, : own.shape[1]] = own
        while True:
            table = posted.new_empty(self._link.world_size, len(posted))
            self._link.all_gather(list(table), posted)
            headers = table[:, :_HEADER].tolist()
            urgent = min(header[:2] for header in headers)
            ranks = [rank for rank, header in enumerate(headers) if header[:2] == urgent]
            answer: Any = table[ranks, _HEADER:].view(len(ranks), 2, -1)
            if urgent[0] == _FORWARD:
                answer = self._pooled(int(urgent[1]), answer, [headers[rank] for rank in ranks])
            if urgent == [kind, number]:
                return answer.sum(0)[:, : own.shape[1]] if own is not None and kind == _BACKWARD else answer

    def _pooled(self, index: int, posted: Tensor, headers: list[list[float]]) -> _Moments:
        """Every process updates the running statistics, even one that does not run the layer."""
        layer = self._layers[index]
        means, variances = posted[:, :, : layer.num_features].unbind(1)
        values, momentum = sum(header[2] for header in headers), headers[0][3]
        shares = posted.new_tensor([[header[2] / values] for header in headers])
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean) ** 2)).sum(0)
        if layer.running_mean is not None and layer.running_var is not None and values >= _FEWEST_VALUES:
            layer.running_mean.data.lerp_(mean, momentum)
            layer.running_var.data.lerp_(variance * (values / (values - 1)), momentum)
        self._served += 1
        return _Moments(mean, variance, values, self._served)


class _Replacing(TorchFunctionMode):
    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


class _Normalise(torch.autograd.Function):
    """Normalises by given moments. Its gradient counts what each input added to them, in every process's loss."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, moments: _Moments, eps: float, norms: Any
    ) -> Tensor:
        scale = torch.ones_like(moments.mean) if weight is None else weight
        ctx.save_for_backward(input, scale)
        ctx.others = moments, eps, norms
        return F.batch_norm(input, moments.mean, moments.variance, scale, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (input, scale), (moments, eps, norms) = ctx.saved_tensors, ctx.others
        mean, inverse = moments.mean, (moments.variance + eps).rsqrt()
        of_input, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, input, scale, mean, moments.variance, mean, inverse, False, eps, [True] * 3
        )
        if ctx.needs_input_grad[0]:
            slope, offset = norms.summed(moments, torch.stack([of_weight, of_bias])) * scale * inverse / moments.values
            of_input -= F.batch_norm(input, mean, moments.variance, slope, offset, eps=eps)
        gradients = zip((of_input, of_weight, of_bias), ctx.needs_input_grad, strict=False)
        return *(own if needed else None for own, needed in gradients), None, None, None
