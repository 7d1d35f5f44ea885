"""Non-maximum suppression by torchvision's operator. On a CPU, it runs without importing torchvision.

That import loads PyTorch's compiler, and takes longer than the rest of a small prediction.
"""

from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor


@cache
def _load_compiled_operator() -> bool:
    spec = find_spec("torchvision")
    for library in Path(spec.origin).parent.glob("_C*.so") if spec and spec.origin else ():
        with suppress(OSError):
            torch.ops.load_library(library)
    return hasattr(torch.ops.torchvision, "nms")


def nms(boxes: Tensor, scores: Tensor, max_iou: float) -> Tensor:
    """Return the indices of the boxes (N, 4) that overlap no better one by more than `max_iou`, the best first."""
    is_plain = boxes.is_cpu and boxes.dtype == scores.dtype == torch.float32 and not torch.compiler.is_exporting()
    if is_plain and _load_compiled_operator():
        return torch.ops.torchvision.nms(boxes.detach(), scores.detach(), max_iou)
    import torchvision

    return torchvision.ops.nms(boxes, scores, max_iou)


def nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, max_iou: float, extent: int) -> Tensor:
    """Like `nms`, but only boxes of one class suppress each other. Their coordinates are from 0 to below `extent`."""
    # One call compares all pairs of boxes. An exported graph cannot branch on their number.
    if torch.compiler.is_exporting() or len(boxes) <= (1000 if boxes.is_cpu else 25_000):
        return nms(boxes + classes[:, None] * extent, scores, max_iou)
    groups = ((classes == index).nonzero()[:, 0] for index in classes.unique())
    kept = torch.cat([rows[nms(boxes[rows], scores[rows], max_iou)] for rows in groups]).sort().values
    return kept[scores[kept].argsort(descending=True)]
