"""Each CPU kernel against its plain reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anysize.geometry import Window
from anysize.ops import transformer
from anysize.ops.cpu import deformable as cpu_deformable
from anysize.ops.cpu import mlp as cpu_mlp
from anysize.ops.cpu import queries as cpu_queries
from anysize.ops.cpu import windows as cpu_windows
from anysize.ops.memory import allocate, run_in_chunks

CPU = torch.device("cpu")
few = settings(max_examples=25)
counts, depths = st.integers(1, 3), st.sampled_from([1, 5, 16, 32, 40])
sides = st.integers(1, 12)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@few
@given(counts, counts, depths, st.lists(st.tuples(sides, sides), min_size=1, max_size=4), st.integers(1, 6))
def test_deformable_attention_and_its_gradients(images, heads, depth, sizes, points):
    tokens, reading = sum(map(math.prod, sizes)), (images, 7, heads)
    shapes = (images, tokens, heads, depth), (*reading, len(sizes), points, 2), (*reading, len(sizes) * points)
    values, offsets, logits = leaves(*shapes)
    arguments = values, sizes, torch.rand(7, 2), 3 * offsets, 5 * logits
    transformer.DEFORMABLE_KERNELS.compare(cpu_deformable.deformable_attention, arguments, CPU, gradients=True)


@pytest.mark.parametrize("offset", [1e30, -1e30, 3e9, math.inf, -math.inf, math.nan])
def test_a_wild_offset_reads_nothing_and_one_that_is_not_finite_spoils_its_query(offset):
    values, offsets, logits = leaves((1, 6, 1, 4), (1, 2, 1, 1, 1, 2), (1, 2, 1, 1))
    offsets.data.zero_()[0, 0, 0, 0, 0, 1] = offset
    mixed = cpu_deformable.deformable_attention(values, [(2, 3)], torch.tensor([[0.5, 0.25]] * 2), offsets, logits)
    mixed.sum().backward()
    torch.testing.assert_close(mixed[0, 0], torch.full((4,), offset * 0), equal_nan=True)
    torch.testing.assert_close(mixed[0, 1], values[0, 1, 0])


@few
@given(st.data(), counts, counts, depths, st.tuples(sides, sides), st.sampled_from([1, 2, 4, 7, 12]))
def test_window_attention_and_its_gradients(data, images, heads, depth, size, side):
    inputs = leaves((images, *size, 3, heads, depth), (3, heads, depth), (heads, side**2, side**2))
    arguments = *inputs, side, data.draw(st.sampled_from([0, side // 2]))
    transformer.WINDOW_KERNELS.compare(cpu_windows.window_attention, arguments, CPU, gradients=True)


def test_a_score_far_above_the_others_gets_through_the_shifts_mask():
    projected, padding, bias = leaves((1, 4, 4, 3, 1, 8), (3, 1, 8), (1, 16, 16))
    transformer.WINDOW_KERNELS.compare(
        cpu_windows.window_attention, (projected, padding, 80 * bias, 4, 2), CPU, gradients=True
    )


@few
@given(st.data(), st.integers(1, 30), st.integers(1, 12), st.tuples(sides, sides))
def test_class_scores_and_the_best_class(data, count, classes, cells):
    torch.manual_seed(0)
    size = data.draw(st.tuples(st.integers(1, 80), st.integers(1, 150)))
    top, left = (data.draw(st.integers(0, side - 1)) for side in size)
    window = Window(top, left, data.draw(st.integers(1, size[0] - top)), data.draw(st.integers(1, size[1] - left)))
    inputs = torch.rand(count, classes), 8 * torch.randn(count, *cells), size, window
    scores = transformer.class_scores(*inputs)

    around, weights = torch.rand(classes, window.height + 2, window.width + 2), torch.rand(window.size)
    expected = around.clone()
    expected[:, 1:-1, 1:-1] += scores * weights
    cpu_queries.add_scores(*inputs, weights, around[:, 1:-1, 1:-1])
    torch.testing.assert_close(around, expected)

    highest, winners = cpu_queries.best_scores(*inputs)
    torch.testing.assert_close(highest, scores.amax(dim=0))
    torch.testing.assert_close(scores.gather(0, winners[None].long())[0], highest)


def test_the_sigmoid_keeps_its_precision_far_into_its_tail():
    logits = torch.linspace(-86, 200, 1001).view(1, 1, -1)
    highest, _ = cpu_queries.best_scores(torch.ones(1, 1), logits, (1, 1001), Window.of((1, 1001)))
    torch.testing.assert_close(highest, logits[0].double().sigmoid().float(), atol=0, rtol=1e-6)


def test_the_first_of_equal_classes_wins_and_nan_is_not_lost():
    inputs = torch.zeros(1, 2, 2), (2, 2), Window.of((2, 2))
    assert (cpu_queries.best_scores(torch.tensor([[0.1, 0.4, 0.4]]), *inputs)[1] == 1).all()
    assert cpu_queries.best_scores(torch.tensor([[0.1, math.nan, 0.4]]), *inputs)[0].isnan().all()
    assert cpu_queries.best_scores(torch.ones(1, 3), inputs[0] * math.nan, *inputs[1:])[0].isnan().all()


@few
@given(st.integers(1, 150), st.tuples(*[st.integers(1, 60)] * 3), st.booleans())
def test_feed_forward_layers(rows, widths, gelu):
    inputs, hidden, outputs = widths
    tokens, first, first_bias, *second = leaves((rows, inputs), (hidden, inputs), hidden, (outputs, hidden), outputs)
    arguments = tokens, first / 3, first_bias, *second, gelu
    transformer.MLP_KERNELS.compare(cpu_mlp.mlp, arguments, CPU, gradients=False)


@pytest.mark.parametrize("gelu", [False, True])
def test_the_activations_hold_over_their_whole_range_and_keep_nan(gelu):
    values = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e30, 1e30, math.nan])])[:, None]
    arguments = values, *[torch.ones(1, 1), torch.zeros(1)] * 2, gelu
    outcomes = (module.mlp(*arguments) for module in (cpu_mlp, transformer))
    torch.testing.assert_close(*outcomes, atol=2e-6, rtol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 4, 11, 50])
def test_chunks_equal_one_call(rows):
    first, second = torch.randn(2, 11, 3), torch.randn(11, 3)
    with torch.no_grad():
        assert torch.equal(
            run_in_chunks(lambda a, b: (a * b).half(), first, second, rows=rows), (first * second).half()
        )


def test_a_buffer_is_aligned_for_vectors():
    buffer = allocate(3, 5, dtype=torch.bfloat16)
    assert (buffer.shape, buffer.dtype, buffer.data_ptr() % 64) == ((3, 5), torch.bfloat16, 0)
