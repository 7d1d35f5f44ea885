"""From scores to classes."""

import torch.nn.functional as F
from torch import Tensor

from anysize.errors import InputError
from anysize.ops.tuning import may_tune


def require_finite(values: Tensor, what: str = "scores") -> None:
    """A value that is NaN passes no threshold, so an overflow would look like an image with nothing in it."""
    # The extremes are NaN if any value is, and take one pass with no mask.
    if values.numel() and not (values.amax().isfinite() & values.amin().isfinite()):
        remedy = "Try --precision fp32; if that fails too, the weights are damaged or the training diverged."
        raise InputError(f"the network gave {what} that are not finite", remedy)


def best_class(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Of scores (K, h, w): the highest (h, w), NaN if any is, and the first class (h, w) that has it."""
    if not (scores.is_cpu and may_tune(scores)):
        highest, classes = scores.max(dim=0)
        return highest, classes
    # On a CPU, `max` is a scalar loop. Pooling is vectorised over its channels, so the columns are passed as those.
    count, height, _ = scores.shape
    highest, places = F.max_pool2d(scores.contiguous()[None].permute(0, 3, 1, 2), (count, 1), return_indices=True)
    # A place counts over (class, row). Dividing the middle of its cell is exact, and quicker than in integers.
    return highest[0, :, 0].T, places[0, :, 0].T.double().add_(0.5).div_(height).int()
