"""Global self-attention in 16-bit integers, rounded as in `linear`. Each lane of a vector is one query."""

from math import ceil
from typing import Any

import numpy as np
from torch import Tensor

from anysize.ops.cpu.runtime import choose_dtype, kernel
from anysize.ops.cpu.vectors import (
    LANES,
    exp,
    if_greater,
    load,
    matmul_words,
    quantise_row,
    round_to_words,
    splat,
    store,
    to_steps,
)
from anysize.ops.memory import allocate


@kernel("fx[:, :, :, ::1], f4[:, :, ::1], f4[:, ::1], f4[:, :, ::1], f4[:, ::1]")
def _pack(first: int, last: int, qkv: Any, keys: Any, key_steps: Any, values: Any, value_steps: Any) -> None:
    """Round each head of `qkv` (T, 3, heads, D) into `keys` (heads, T, D / 2) and `values` (heads, D, T / 2)."""
    tokens, words = len(qkv), np.empty((1, LANES), np.float32)
    for head in range(first, last):
        for token in range(tokens):
            key_steps[head, token] = quantise_row(qkv[token, 1], head, keys[head], token)
        for channel in range(0, qkv.shape[3], LANES):
            squares = splat(0)
            for token in range(tokens):
                squares += load(qkv, (token, 2, head, channel)) * load(qkv, (token, 2, head, channel))
            steps = to_steps(squares)
            store(value_steps, (head, channel), steps)
            for token in range(0, tokens, 2):
                high = load(qkv, (token + 1, 2, head, channel)) if token + 1 < tokens else splat(0)
                store(words, (0, 0), round_to_words(load(qkv, (token, 2, head, channel)) / steps, high / steps))
                for lane in range(LANES):
                    values[head, channel + lane, token // 2] = words[0, lane]


@kernel("fx[:, :, :, ::1], f4[:, :, ::1], f4[:, ::1], f4[:, :, ::1], f4[:, ::1], f4[:, :, ::1]")
def _attend(
    first: int, last: int, qkv: Any, keys: Any, key_steps: Any, values: Any, value_steps: Any, out: Any
) -> None:
    """Fill `out` (T, heads, D). A work item is LANES queries of one head."""
    tokens, _, depth = out.shape
    words, queries = np.empty((1, depth // 2), np.float32), np.zeros((depth // 2, LANES), np.float32)
    query_steps, sums = np.zeros(LANES, np.float32), np.empty((depth, LANES), np.float32)
    # The extra row stays zero. It completes the last word if the number of tokens is odd.
    scores, weights = np.zeros((tokens + 1, LANES), np.float32), np.empty((values.shape[2], LANES), np.float32)
    for item in range(first, last):
        head, block = divmod(item, -(-tokens // LANES))
        count = min(LANES, tokens - block * LANES)
        for lane in range(count):
            query_steps[lane] = quantise_row(qkv[block * LANES + lane, 0], head, words, 0) / depth**0.5
            for word in range(len(queries)):
                queries[word, lane] = words[0, word]
        matmul_words(keys[head], queries, scores[:tokens])

        scales, highest, total, squares = load(query_steps, (0,)), splat(-np.inf), splat(0), splat(0)
        for token in range(tokens):
            logit = load(scores, (token, 0)) * scales * key_steps[head, token]
            highest = if_greater(logit, highest, logit, highest)
        for token in range(tokens):
            weight = exp(load(scores, (token, 0)) * scales * key_steps[head, token] - highest)
            store(scores, (token, 0), weight)
            total += weight
            squares += weight * weight
        steps = to_steps(squares)
        inverse = 1 / steps
        for word in range(len(weights)):
            low, high = load(scores, (2 * word, 0)), load(scores, (2 * word + 1, 0))
            store(weights, (word, 0), round_to_words(low * inverse, high * inverse))

        matmul_words(values[head], weights, sums)
        for channel in range(depth):
            store(sums, (channel, 0), load(sums, (channel, 0)) * (steps / total) * value_steps[head, channel])
        for lane in range(count):
            for channel in range(depth):
                out[block * LANES + lane, head, channel] = sums[channel, lane]


def self_attention(qkv: Tensor) -> Tensor:
    """Compute `anysize.ops.transformer.self_attention`, without gradients. D is a multiple of twice LANES."""
    images, tokens, _, heads, depth = qkv.shape
    keys, values = allocate(heads, tokens, depth // 2), allocate(heads, depth, ceil(tokens / 2))
    packed = keys, allocate(heads, tokens), values, allocate(heads, depth)
    out = allocate(images, tokens, heads, depth)
    for image, result in zip(qkv.to(choose_dtype(qkv)).contiguous(), out, strict=True):
        _pack(heads, image, *packed)
        _attend(heads * ceil(tokens / LANES), image, *packed, result)
    return out.flatten(2).to(qkv.dtype)
