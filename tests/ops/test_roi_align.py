import torch
from hypothesis import given
from hypothesis import strategies as st

from anysize.ops.roi_align import RoiAligner


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 3), st.integers(0, 12))
def test_embedding_bag_pooling_equals_torchvision_in_values_and_gradients(seed, size, samples, count):
    torch.manual_seed(seed)
    maps = [torch.randn(2, 3, *shape, requires_grad=True) for shape in ((9, 13), (5, 7), (1, 1))]
    corners = torch.rand(count, 2) * 70 - 20
    boxes = torch.cat([corners, corners + torch.rand(count, 2) * 50], dim=1)
    regions = boxes, torch.randint(2, (count,)), torch.randint(3, (count,)), size, samples
    weights, results = torch.randn(count, 3, size, size), []
    for method in (RoiAligner._pool_embedding_bag, RoiAligner._pool_torchvision):
        pooled = method(RoiAligner(maps, (4, 8, 64)), *regions)
        results.append((pooled, torch.autograd.grad((pooled * weights).sum(), maps, materialize_grads=True)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_gradient_of_a_box_is_the_slope_of_the_map():
    rows, columns = torch.meshgrid(torch.arange(20.0), torch.arange(30.0), indexing="ij")
    boxes = torch.tensor([[13.0, 9.5, 61.0, 50.2]], requires_grad=True)
    first = torch.zeros(1, dtype=torch.long)
    RoiAligner([(8 * columns - 24 * rows)[None, None]], (4,))(boxes, first, first, 7, 2).mean().backward()
    torch.testing.assert_close(boxes.grad, torch.tensor([[1.0, -3.0, 1.0, -3.0]]), atol=1e-4, rtol=0)
