"""Muon against the singular value decomposition and against PyTorch's own, which takes only matrices."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from anysize.plan.settings import TrainSettings
from anysize.training.muon import orthogonalise
from anysize.training.optimiser import build_optimiser

SETTINGS = TrainSettings(optimizer="muon", lr=0.01, weight_decay=0.1)


def train(module, optimiser, shapes):
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for parameter, shape in zip(module.parameters(), shapes, strict=True):
            gradient = torch.randn(shape, generator=generator).view(parameter.shape)
            parameter.grad = torch.empty_like(parameter).copy_(gradient)
        optimiser.step()


@pytest.mark.parametrize("shape", [(16, 16), (24, 200), (200, 24)])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_singular_values_become_about_one_and_the_vectors_stay(shape, scale):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    values = left.T @ orthogonalise(scale * left * torch.logspace(0, -2, min(shape)) @ right) @ right.T
    assert 0.6 < values.diagonal().min() < values.diagonal().max() < 1.25
    assert (values - values.diagonal().diag()).abs().max() < 0.01


def test_a_gradient_of_low_rank_or_of_zeros_gives_a_bounded_update():
    assert not orthogonalise(torch.zeros(16, 32)).any()
    assert torch.linalg.matrix_norm(orthogonalise(torch.arange(1.0, 257).outer(torch.ones(900))), 2) < 1.25


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_learns_as_its_matrix_does_with_pytorchs_muon(layout):
    conv, linear = nn.Conv2d(16, 24, 3, bias=False).to(memory_format=layout), nn.Linear(144, 24, bias=False)
    start = conv.weight.detach().flatten(1).clone()
    linear.weight.data.copy_(start)
    train(conv, build_optimiser(conv, SETTINGS, fused=True), [(24, 144)])
    options = {"lr": 0.01, "weight_decay": 0.1, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    train(linear, torch.optim.Muon(linear.parameters(), **options), [(24, 144)])
    # PyTorch iterates in bfloat16 from another norm, so its singular values differ within the same bounds.
    found, expected = ((layer.weight.flatten(1) - start).flatten() for layer in (conv, linear))
    assert torch.cosine_similarity(found, expected, 0) > 0.93 and 0.8 < found.norm() / expected.norm() < 1.25


def test_stems_classifiers_depthwise_and_wide_layers_learn_as_with_adamw():
    layers = {"stem": nn.Conv2d(3, 32, 3), "depthwise": nn.Conv2d(32, 32, 5, groups=32), "wide": nn.Linear(257, 257)}
    first = nn.ModuleDict(layers | {"classifier": nn.Conv2d(32, 32, 1)})
    second, shapes = deepcopy(first), [parameter.shape for parameter in first.parameters()]
    train(first, build_optimiser(first, SETTINGS, fused=True), shapes)
    train(second, build_optimiser(second, SETTINGS.model_copy(update={"optimizer": "adamw"}), fused=True), shapes)
    assert all(map(torch.equal, first.parameters(), second.parameters()))
