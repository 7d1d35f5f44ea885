"""A SIMD vector type for the Numba kernels, and the operations on it that are inlined into them.

A vector contains 16 floats, called lanes, and LLVM maps it to the processor's registers. Kernels use vectors explicitly
because Numba does not vectorise short loops over arrays that may overlap. Arithmetic mixes vectors and numbers freely.
Nothing checks bounds, and the last axis of an array must be contiguous.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable
from torch import Tensor

# Numba's annotations lack some options, and count an intrinsic's typing context as an argument.
njit: Any = numba.njit
intrinsic: Any = extending.intrinsic

LANES = 16
PRODUCT_ROWS = 8 if "+avx512f" in get_host_cpu_features() else 6
"""The number of rows that `matmul` computes at a time, which does not change its result. The sums of six fill the
registers of AVX2. With AVX-512 a row is one register, and it takes eight to keep both multipliers busy."""
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)

helper = njit(error_model="numpy", fastmath={"contract"}, forceinline=True, no_cpython_wrapper=True)
"""The decorator for a function that is inlined into kernels, and never called from Python."""


class _Vector(types.Type):
    pass


_VECTOR = _Vector("Vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order))


def _broadcast(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _VECTOR:
        return value
    number = context.cast(builder, value, kind, types.float32)
    return _shuffle(builder, builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0)), [0] * LANES)


def _make_generator(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a Numba code generator that broadcasts its arguments to vectors, and calls `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_broadcast(context, builder, value, kind) for value, kind in pairs))

    return generate


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    """Make a binary Python operator work on two vectors, or on a vector and a number."""
    type_callable(operation)(lambda _: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
    generate = _make_generator(
        lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])
    )
    for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(operation, *kinds)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def _get_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array_kind, index_kinds = signature.args[:2]
    array = context.make_array(array_kind)(context, builder, values[0])
    pairs = zip(cgutils.unpack_tuple(builder, values[1]), index_kinds, strict=True)
    index = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
    pointer = cgutils.get_item_pointer(context, builder, array_kind, array, index)
    return builder.bitcast(pointer, (_HALVES if array_kind.dtype == types.uint16 else _FLOATS).as_pointer())


def _widen(builder: Any, halves: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(halves, _INTEGERS), _INTEGERS([16] * LANES)), _FLOATS)


def _round_to_bfloat16(builder: Any, floats: Any) -> Any:
    """Round to the nearest, with ties to even. NaN is replaced first, as a carry could turn it into a number."""
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    bits = builder.select(is_nan, _INTEGERS([0x7FC00000] * LANES), builder.bitcast(floats, _INTEGERS))
    is_odd = builder.and_(builder.lshr(bits, _INTEGERS([16] * LANES)), _INTEGERS([1] * LANES))
    rounded = builder.add(bits, builder.add(is_odd, _INTEGERS([0x7FFF] * LANES)))
    return builder.trunc(builder.lshr(rounded, _INTEGERS([16] * LANES)), _HALVES)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Read the vector that starts at the tuple `index` of a float32 or bfloat16 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _get_address(context, builder, signature, values)
        if array.dtype == types.uint16:
            return _widen(builder, builder.load(address, align=2, typ=_HALVES))
        return builder.load(address, align=4, typ=_FLOATS)

    return _VECTOR(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector to a float32 or bfloat16 array, starting at the tuple `index`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = _round_to_bfloat16(builder, values[2]) if array.dtype == types.uint16 else values[2]
        builder.store(stored, _get_address(context, builder, signature, values), align=array.dtype.bitwidth // 8)

    return types.void(array, index, _VECTOR), generate


@intrinsic
def to_float(_: Any, element: Any) -> Any:
    """Return an element of a float32 or bfloat16 array as float32."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if element != types.uint16:
            return values[0]
        return builder.bitcast(builder.shl(builder.zext(values[0], ir.IntType(32)), ir.IntType(32)(16)), ir.FloatType())

    return types.float32(element), generate


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""
    return _VECTOR(number), _make_generator(lambda builder, vector: vector)


@intrinsic
def if_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where left > right, and `otherwise` in the rest. NaN compares as false."""
    generate = _make_generator(
        lambda builder, a, b, *choices: builder.select(builder.fcmp_ordered(">", a, b), *choices)
    )
    return _VECTOR(left, right, then, otherwise), generate


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(builder: Any, rest: Any) -> Any:
        while half := rest.type.count // 2:
            rest = builder.fadd(*(_shuffle(builder, rest, list(range(first, first + half))) for first in (0, half)))
        return builder.extract_element(rest, ir.IntType(32)(0))

    return types.float32(vector), _make_generator(emit)


@intrinsic
def _low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def emit(builder: Any, floats: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(floats, _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)

    return _VECTOR(vector), _make_generator(emit)


_ROUNDER = 1.5 * 2**23 + 127
"""Adding this rounds a float32 to an integer, and leaves that integer plus the exponent's bias in the low bits."""
_LOG_2, _LOG_2_HEAD = math.log(2), 355 / 512
"""Cody-Waite range reduction: the head approximates log(2) in so few bits that its multiples are exact."""


@helper
def exp(x: Any) -> Any:
    """Return e ** x to about 2 ulp. It is 0 below -87 and constant above 87, so no result is subnormal or infinite."""
    x = if_greater(x, 87, 87, x)
    rounded = x * (1 / _LOG_2) + _ROUNDER
    exponent = rounded - _ROUNDER
    rest = x - exponent * _LOG_2_HEAD - exponent * (_LOG_2 - _LOG_2_HEAD)
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * (1 / 120 + rest * (1 / 720))))))
    return if_greater(-87, x, 0, series * _low_bits_as_exponent(rounded))


@intrinsic
def round_to_words(_: Any, low: Any, high: Any) -> Any:
    """Round two vectors to 16-bit integers, and return them as the low and the high half of each lane's bits."""

    def emit(builder: Any, *vectors: Any) -> Any:
        low, high = (builder.bitcast(builder.fadd(v, _FLOATS([1.5 * 2**23] * LANES)), _INTEGERS) for v in vectors)
        halves = builder.and_(low, _INTEGERS([0xFFFF] * LANES)), builder.shl(high, _INTEGERS([16] * LANES))
        return builder.bitcast(builder.or_(*halves), _FLOATS)

    return _VECTOR(low, high), _make_generator(emit)


_WORDS_LENGTH, _TINY = 32000.0, 1e-20
"""Factors are scaled to this Euclidean length. By the Cauchy-Schwarz inequality, no sum of products then overflows."""


@intrinsic
def _sqrt(_: Any, vector: Any) -> Any:
    def emit(builder: Any, floats: Any) -> Any:
        signature = ir.FunctionType(_FLOATS, [_FLOATS])
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.sqrt.v16f32"), [floats])

    return _VECTOR(vector), _make_generator(emit)


@helper
def to_steps(squares: Any) -> Any:
    """Return the value of one integer step for factors that have these sums of squares."""
    return (_sqrt(squares) + _TINY) / _WORDS_LENGTH


@helper
def quantise_row(rows: Any, row: int, words: Any, target: int) -> float:
    """Round `rows[row]` into `words[target]`, and return the value of one step."""
    squares = splat(0)
    for channel in range(0, rows.shape[1], LANES):
        squares += load(rows, (row, channel)) * load(rows, (row, channel))
    step = (math.sqrt(sum_lanes(squares)) + _TINY) / _WORDS_LENGTH
    for word in range(0, words.shape[1], LANES):
        low, high = load(rows, (row, 2 * word)), load(rows, (row, 2 * word + LANES))
        store(words, (target, word), round_to_words(low * (1 / step), high * (1 / step)))
    return step


@intrinsic
def _add_word_products(_: Any, sums: Any, left: Any, right: Any) -> Any:
    """Multiply the 16-bit halves of each lane, and add both products to `sums`, whose bits are 32-bit integers."""

    def emit(builder: Any, sums: Any, *factors: Any) -> Any:
        # LLVM turns this pattern into one or two instructions, such as vpmaddwd or vpdpwssd.
        short, long = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
        products = builder.mul(*(builder.sext(builder.bitcast(factor, short), long) for factor in factors))
        pairs = builder.add(*(_shuffle(builder, products, list(range(first, 2 * LANES, 2))) for first in (0, 1)))
        return builder.bitcast(builder.add(builder.bitcast(sums, _INTEGERS), pairs), _FLOATS)

    return _VECTOR(sums, left, right), _make_generator(emit)


@intrinsic
def _integers_to_floats(_: Any, vector: Any) -> Any:
    return _VECTOR(vector), _make_generator(lambda builder, v: builder.sitofp(builder.bitcast(v, _INTEGERS), _FLOATS))


@helper
def _add_products(sums: Any, left: Any, right: Any, are_words: bool) -> Any:
    return _add_word_products(sums, left, right) if are_words else sums + left * right


@helper
def _store_sums(out: Any, row: int, column: int, sums: Any, are_words: bool) -> None:
    store(out, (row, column), _integers_to_floats(sums) if are_words else sums)


@helper
def _multiply(left: Any, right: Any, out: Any, are_words: bool) -> None:
    last = len(out) - 1
    for column in range(0, out.shape[1], LANES):
        # If M is not a multiple of PRODUCT_ROWS, the last row is computed several times.
        for r0 in range(0, last + 1, PRODUCT_ROWS):
            r1, r2, r3, r4 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last), min(r0 + 4, last)
            r5, r6, r7 = min(r0 + 5, last), min(r0 + 6, last), min(r0 + 7, last)
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
            for inner in range(len(right)):
                row = load(right, (inner, column))
                s0 = _add_products(s0, row, left[r0, inner], are_words)
                s1 = _add_products(s1, row, left[r1, inner], are_words)
                s2 = _add_products(s2, row, left[r2, inner], are_words)
                s3 = _add_products(s3, row, left[r3, inner], are_words)
                s4 = _add_products(s4, row, left[r4, inner], are_words)
                s5 = _add_products(s5, row, left[r5, inner], are_words)
                if PRODUCT_ROWS == 8:
                    s6 = _add_products(s6, row, left[r6, inner], are_words)
                    s7 = _add_products(s7, row, left[r7, inner], are_words)
            _store_sums(out, r0, column, s0, are_words)
            _store_sums(out, r1, column, s1, are_words)
            _store_sums(out, r2, column, s2, are_words)
            _store_sums(out, r3, column, s3, are_words)
            _store_sums(out, r4, column, s4, are_words)
            _store_sums(out, r5, column, s5, are_words)
            if PRODUCT_ROWS == 8:
                _store_sums(out, r6, column, s6, are_words)
                _store_sums(out, r7, column, s7, are_words)


@njit(error_model="numpy", no_cpython_wrapper=True)
def matmul(left: Any, right: Any, out: Any) -> None:
    """Set out (M, N) to left (M, K) @ right (K, N), for matrices that fit the cache. N is a multiple of LANES."""
    _multiply(left, right, out, False)


@njit(error_model="numpy", no_cpython_wrapper=True)
def matmul_words(left: Any, right: Any, out: Any) -> None:
    """Like `matmul`, for factors from `round_to_words`. The sums must fit 32-bit integers."""
    _multiply(left, right, out, True)


def pad_lanes(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `tensor` as contiguous `dtype`, with its last axis padded with zeros to a multiple of LANES."""
    missing = -tensor.shape[-1] % LANES
    return (F.pad(tensor, (0, missing)) if missing else tensor).to(dtype).contiguous()
