import pytest
import torch
import torch.nn.functional as F

from anysize.ops import memory


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(2, 12, 5, 7), (1, 12, 1, 9), (3, 12, 1, 1)])
@torch.no_grad()
def test_each_step_equals_torchs_own(shape, layout, monkeypatch):
    monkeypatch.setattr(memory, "CELLS_PER_CHUNK", 4)
    torch.manual_seed(0)
    maps, coarse = (torch.randn(size).contiguous(memory_format=layout) + 3 for size in (shape, (*shape[:2], 3, 2)))
    weight, (scale, shift) = torch.randn(12, 12, 1, 1), torch.randn(2, 12)
    pairs = [
        (memory.conv1x1(maps, weight, shift), F.conv2d(maps, weight, shift)),
        (memory.conv1x1(maps[:, :, :, :4], weight[:1], None), F.conv2d(maps[:, :, :, :4], weight[:1])),
        (memory.group_norm_(maps.clone(), 3, scale, shift, 1e-5), F.group_norm(maps.contiguous(), 3, scale, shift)),
        (memory.add_resized_(maps.clone(), coarse), maps + F.interpolate(coarse, shape[2:], mode="bilinear")),
    ]
    for result, expected in pairs:
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)
