"""When kernels run, on which threads, and what happens when they cannot."""

import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import pytest
import torch
from torch._subclasses import FakeTensorMode

from anysize.models.network import build_network
from anysize.models.settings import ModelSettings
from anysize.ops import transformer
from anysize.ops.cpu import runtime
from anysize.ops.tuning import Kernels, plain

ALL = (
    transformer.DEFORMABLE_KERNELS,
    transformer.WINDOW_KERNELS,
    transformer.MLP_KERNELS,
    transformer.ADD_SCORES_KERNELS,
    transformer.BEST_SCORES_KERNELS,
)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    backbone = {"kind": "swin", "width": 8, "depths": (2, 2), "heads": (1, 2), "window": 3, "out_indices": (0, 1)}
    head = {"kind": "mask2former", "queries": 6, "width": 32, "groups": 2, "encoder_layers": 2, "decoder_layers": 1}
    network = build_network(ModelSettings(name="tiny", backbone=backbone, head=head), 3, 4)
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network


def gradients(network):
    torch.manual_seed(1)
    loss = sum(network.train().losses(torch.randn(2, 3, 45, 70), torch.randint(4, (2, 45, 70))).values())
    return torch.cat([value.flatten() for value in torch.autograd.grad(loss, list(network.parameters()))])


def doubling(monkeypatch, kernel):
    monkeypatch.setitem(sys.modules, "trial", SimpleNamespace(kernel=kernel))
    return Kernels("doubling", lambda x: 2 * x, lambda _: (torch.ones(3, requires_grad=True),), cpu="trial:kernel")


@pytest.mark.parametrize("kernels", ALL, ids=lambda kernels: kernels.name)
def test_every_kernel_passes_its_own_check_here(kernels):
    assert kernels.choose(torch.zeros(1)) is not None


def test_a_network_predicts_and_learns_as_it_does_in_plain_pytorch(network, monkeypatch):
    monkeypatch.setattr("anysize.models.backbones.swin._VALUES_AT_ONCE", 0)
    images = torch.randn(2, 3, 97, 130)
    outcomes = []
    for context in (plain, warnings.catch_warnings):
        with context():
            with torch.no_grad():
                scores = network.eval()(images)
            outcomes.append((scores, gradients(network)))
    (scores, slope), (tuned_scores, tuned_slope) = outcomes
    assert not torch.equal(tuned_scores, scores)
    torch.testing.assert_close(tuned_scores, scores, atol=1e-4, rtol=0)
    assert (tuned_slope - slope).norm() < 1e-3 * slope.norm()


def test_training_is_repeatable_on_several_threads(network, threads):
    threads(3)
    assert torch.equal(gradients(network), gradients(network))


@pytest.mark.parametrize("openmp", [True, False])
def test_results_do_not_depend_on_the_threads_or_on_other_callers(openmp, threads, monkeypatch):
    if not openmp:
        monkeypatch.setattr(runtime, "_find_openmp_parallel", lambda: None)

    def outcome(kernels):
        arguments = kernels.example(torch.Generator().manual_seed(0))
        result = kernels.choose(arguments[0])(*arguments)
        inputs = [value for value in arguments if getattr(value, "requires_grad", False)]
        return result, inputs and torch.autograd.grad(result, inputs, result.detach())

    threads(1)
    alone = [outcome(kernels) for kernels in ALL]
    threads(3)
    with ThreadPoolExecutor(3) as callers:
        torch.testing.assert_close(list(callers.map(outcome, ALL * 3)), alone * 3, atol=1e-5, rtol=0)


def test_a_kernel_runs_on_as_many_threads_as_torch_and_their_errors_arrive(threads):
    threads(3)
    meeting = threading.Barrier(3, timeout=60)
    trial = runtime.NumbaKernel(None, "")

    def meet(first, last):
        if meeting.wait() == 0:
            raise MemoryError

    trial._compile = lambda _: meet
    with pytest.raises(MemoryError):
        trial(3)


def test_a_kernel_compiles_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", lambda _: os.mkdir(__file__))  # noqa: PTH102

    @runtime.kernel("f4[::1]")
    def count(first, last, out):
        for piece in range(first, last):
            out[piece] = piece

    count(3, out := torch.zeros(3))
    assert out.tolist() == [0, 1, 2]
    assert [compiled.stats.cache_path for compiled in count._compiled.values()] == [None]


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(lambda x: 3 * x, "not close"), (lambda x: x + x.detach(), "not close"), (lambda x: 1 / 0, "ZeroDivisionError")],
)
def test_a_kernel_that_is_wrong_or_fails_gives_way_with_one_warning(kernel, cause, monkeypatch):
    kernels = doubling(monkeypatch, kernel)
    with pytest.warns(RuntimeWarning, match=f"doubling does not work on cpu.*{cause}") as caught:
        assert [kernels.choose(torch.ones(1)) for _ in range(2)] == [None, None]
    assert len(caught) == 1


def test_the_check_leaves_random_numbers_alone_and_ignores_the_callers_modes(monkeypatch):
    kernels, state = doubling(monkeypatch, lambda x: x @ (2 * torch.eye(3))), torch.get_rng_state()
    with torch.autocast("cpu"):
        assert kernels.choose(torch.ones(1)) is not None
    assert torch.equal(torch.get_rng_state(), state)


def test_no_kernel_is_used_when_switched_off_or_without_data(monkeypatch):
    kernels = doubling(monkeypatch, lambda x: x + x)
    with plain():
        assert kernels.choose(torch.ones(1)) is None
    with FakeTensorMode():
        assert kernels.choose(torch.ones(1)) is None
    assert kernels.choose(torch.ones(1, device="meta")) is None
    assert kernels.choose(torch.ones(1, dtype=torch.float64)) is None
    assert kernels.choose(torch.ones(1)) is not None
    monkeypatch.setenv("ANYSIZE_KERNELS", "off")
    assert kernels.choose(torch.ones(1)) is None


def test_an_exported_block_is_plain_pytorch(network):
    block, (first, second) = network.backbone.stages[0].blocks[1].eval(), torch.randn(2, 1, 5, 7, 8)
    torch.testing.assert_close(torch.export.export(block, (first,)).module()(second), block(second))
