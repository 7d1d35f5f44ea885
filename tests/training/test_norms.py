"""Threads stand in for processes. The oracle is torch's BatchNorm on the batches put together."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.utils.checkpoint import checkpoint

from anysize.models.layers import BatchNorm
from anysize.training.norms import SharedNorms


class Link:
    def __init__(self, rank, posted, barrier):
        self.rank, self.posted, self.barrier, self.world_size = rank, posted, barrier, len(posted)

    def all_gather(self, rows, own):
        self.posted[self.rank] = own
        self.barrier.wait(20)
        for row, other in zip(rows, self.posted, strict=True):
            row.copy_(other)
        self.barrier.wait(20)


class Net(nn.Module):
    """Like a detector: `head` runs on the regions only, if there are any, and `last` on everything again."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), BatchNormAct2d(3))
        self.pooled = BatchNorm(3)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(12, 5, bias=False), nn.BatchNorm1d(5, affine=False))
        self.last = nn.BatchNorm2d(3, track_running_stats=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter, 1)

    def forward(self, images, regions, recompute=False):
        features = checkpoint(self.trunk, images, use_reentrant=False) if recompute else self.trunk(images)
        loss = self.pooled(features.mean((2, 3), keepdim=True)).sin().sum()
        for chosen in regions:
            loss = loss + self.head(features[chosen]).sin().sum()
        return loss + self.last(features).sin().sum()


def run_together(net, jobs):
    posted, barrier = [None] * len(jobs), threading.Barrier(len(jobs))
    copies = [copy.deepcopy(net) for _ in jobs]

    def one(rank):
        norms = SharedNorms([copies[rank]], Link(rank, posted, barrier), torch.device("cpu"))
        with norms.one_pass():
            loss = jobs[rank](copies[rank])
            norms.forward_is_over = True
            loss.backward()

    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(one, range(len(jobs))))
    return copies


def assert_as_one(net, copies):
    for name, parameter in net.named_parameters():
        gradients = [own.get_parameter(name).grad for own in copies]
        torch.testing.assert_close(
            sum(own for own in gradients if own is not None), parameter.grad, atol=2e-4, rtol=1e-3
        )
    for own in copies:
        assert not any("forward" in vars(module) for module in own.modules())
        for name, buffer in net.named_buffers():
            if "running" in name:
                torch.testing.assert_close(own.get_buffer(name), buffer)


@pytest.mark.parametrize("recompute", [False, True])
def test_processes_that_run_a_layer_twice_once_on_nothing_or_never_act_as_one(recompute):
    torch.manual_seed(0)
    net, images = Net(), torch.randn(12, 2, 2, 2) + 3
    parts = images.split([5, 4, 1, 2])
    regions = [[[0, 1], [0, 2, 3, 4]], [[0, 1, 3]], [[]], []]
    jobs = [lambda own, rank=rank: own(parts[rank], regions[rank], recompute) for rank in range(4)]
    copies = run_together(net, jobs)
    net(images, [[0, 1, 5, 6, 8], [0, 2, 3, 4]]).backward()
    assert_as_one(net, copies)


def test_a_process_with_nothing_to_learn_holds_nobody_up():
    torch.manual_seed(0)
    net, images = Net(), torch.randn(5, 2, 2, 2)
    copies = run_together(net, [lambda _: torch.zeros((), requires_grad=True), lambda own: own(images, [[0, 1, 2, 3]])])
    net(images, [[0, 1, 2, 3]]).backward()
    assert_as_one(net, copies)


@pytest.mark.parametrize("each", [1, 2])
def test_a_pooled_branch_counts_the_values_of_all_batches(each):
    torch.manual_seed(0)
    net, images = BatchNorm(3), torch.randn(2 * each, 3, 1, 1)
    copies = run_together(net, [lambda own, part=part: own(part).sin().sum() for part in images.split(each)])
    net(images).sin().sum().backward()
    assert_as_one(net, copies)


def test_half_precision_inputs_get_float32_statistics():
    torch.manual_seed(0)
    net, images = BatchNorm(3), torch.randn(6, 3, 4, 4).bfloat16()
    parts = [part.clone().requires_grad_() for part in images.split(3)]
    copies = run_together(net, [lambda own, part=part: own(part).float().sin().sum() for part in parts])
    net(images.requires_grad_()).float().sin().sum().backward()
    torch.testing.assert_close(torch.cat([part.grad for part in parts]), images.grad, atol=0.02, rtol=0.02)
    torch.testing.assert_close(copies[0].running_var, net.running_var)
