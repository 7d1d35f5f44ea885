import pytest
import torch
from torchvision.ops import batched_nms

from anysize.ops.nms import nms_by_class


@pytest.mark.parametrize("count", [0, 300, 1500])
def test_suppression_by_class_is_that_of_torchvision(count):
    random = torch.Generator().manual_seed(count)
    corners, sides = torch.rand(2, count, 2, generator=random) * 40
    boxes, scores = torch.cat([corners, corners + sides], 1), torch.rand(count, generator=random)
    classes = torch.randint(3, (count,), generator=random)
    assert nms_by_class(boxes, scores, classes, 0.5, 80).tolist() == batched_nms(boxes, scores, classes, 0.5).tolist()
