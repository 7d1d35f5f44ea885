"""Float32 linear layers through oneDNN, against float64."""

import pytest
import torch
import torch.nn.functional as F

from anysize.inference.tuned import tune
from anysize.models.backbones.swin import Swin
from anysize.ops import timing
from anysize.ops.linear import linear
from anysize.training.muon import orthogonalise

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")


def count_calls(function):
    with torch.profiler.profile() as profile, torch.no_grad():
        result = function()
    return result, {event.key: event.count for event in profile.key_averages()}.get("mkldnn::_linear_pointwise", 0)


@pytest.fixture(autouse=True)
def _onednn_is_faster(monkeypatch):
    monkeypatch.setitem(timing.speedups, "linear layers", 2.0)


@pytest.mark.parametrize("has_bias", [True, False])
def test_views_give_the_same_result_and_a_slower_onednn_is_not_used(has_bias, monkeypatch):
    torch.manual_seed(0)
    tokens, weight = torch.randn(3, 131, 2, 70)[:, :, 1].mT, torch.randn(131, 2, 150)[:, 0].T
    bias = torch.randn(150, 2)[:, 0] if has_bias else None
    found, calls = count_calls(lambda: linear(tokens, weight, bias))
    expected = F.linear(tokens.double(), weight.double(), bias.double() if has_bias else None)
    assert calls and (found - expected).abs().max() < 1e-4
    monkeypatch.setitem(timing.speedups, "linear layers", 1.0)
    assert count_calls(lambda: linear(tokens, weight, bias))[1] == 0


def test_a_tuned_swin_and_muon_use_it():
    torch.manual_seed(0)
    swin, images = Swin(3, width=32, depths=(1,), heads=(1,), out_indices=(0,)).eval(), torch.randn(1, 3, 224, 224)
    (found,), calls = count_calls(lambda: tune(swin)(images))
    assert calls >= 2 and torch.allclose(found, swin(images)[0], atol=1e-4)
    matrix = torch.randn(144, 300)
    found, calls = count_calls(lambda: orthogonalise(matrix))
    assert calls and (found - orthogonalise(matrix.double())).abs().max() < 1e-3
