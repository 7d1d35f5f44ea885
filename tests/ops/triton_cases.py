"""`interpret` or `compile` the GPU's kernels. Triton chooses between them when it is imported, hence a process each."""

import math
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from anysize.geometry import Window
from anysize.ops import gpu, transformer

CPU = torch.device("cpu")


def attention_inputs(images, count, heads, depth, sizes, points):
    reading = images, count, heads
    shapes = (images, sum(map(math.prod, sizes)), heads, depth), (*reading, len(sizes), points, 2)
    values, offsets, logits = (
        torch.randn(shape, requires_grad=True) for shape in (*shapes, (*reading, len(sizes) * points))
    )
    return values, sizes, torch.rand(count, 2), offsets, logits


def interpret():
    for case in [(2, 3, 2, 5, [(1, 1), (3, 4)], 2), (1, 19, 1, 32, [(5, 2)], 1)]:
        transformer.DEFORMABLE_KERNELS.compare(gpu.deformable_attention, attention_inputs(*case), CPU, gradients=True)
    values, sizes, centres, offsets, logits = attention_inputs(1, 4, 1, 4, [(2, 3)], 1)
    offsets.data[0, :, 0, 0, 0, 0] = torch.tensor([1e30, math.inf, math.nan, 0])
    mixed = gpu.deformable_attention(values, sizes, centres, offsets, logits)[0]
    assert (mixed[0] == 0).all() and mixed[1:3].isnan().all() and mixed[3].isfinite().all()

    for count, classes in [(19, 3), (2, 300)]:
        window = Window(3, 2, 5, 9)
        inputs = torch.rand(count, classes), 4 * torch.randn(count, 3, 4), (8, 13), window
        transformer.BEST_SCORES_KERNELS.compare(gpu.best_scores, inputs, CPU, gradients=False)
        around, weights = torch.rand(classes, 7, 11), torch.rand(window.size)
        expected = around.clone()
        transformer.add_scores(*inputs, weights, expected[:, 1:-1, 1:-1])
        gpu.add_scores(*inputs, weights, around[:, 1:-1, 1:-1])
        torch.testing.assert_close(around, expected)
    inputs = torch.zeros(1, 1, 1), (1, 1), Window.of((1, 1))
    assert gpu.best_scores(torch.tensor([[0.1] + [0.4] * 299]), *inputs)[1] == 1
    assert gpu.best_scores(torch.tensor([[0.1, math.nan, 0.4]]), *inputs)[0].isnan()


def compile_for_a_gpu():
    """The launches of the published model, each compiled for an A100 and not run."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 80, 32),
    )
    triton.runtime.driver.set_active(driver)
    binaries = []

    def launcher(kernel, grid):
        return lambda *arguments, **options: binaries.append(
            kernel.warmup(*arguments, grid=grid, **options).asm["cubin"]
        )

    triton.JITFunction.__getitem__ = launcher
    gpu.deformable_attention(*attention_inputs(1, 9, 8, 32, [(1, 1), (2, 3), (4, 16)], 4)).sum().backward()
    inputs = torch.rand(100, 150), torch.rand(100, 16, 16), (64, 64), Window(0, 0, 8, 64)
    gpu.best_scores(*inputs)
    gpu.add_scores(*inputs, torch.ones(8, 64), torch.ones(150, 8, 64))
    assert len(set(binaries)) == 4


if __name__ == "__main__":
    torch.manual_seed(0)
    {"interpret": interpret, "compile": compile_for_a_gpu}[sys.argv[1]]()
