"""Vectors of 16 floats for Numba, whose own vectoriser gives up on short loops over arrays that may overlap.

LLVM maps a vector to the registers that the processor has. Arithmetic takes vectors and numbers alike. Nothing checks
bounds, and an array's last axis must be contiguous.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

# Numba's annotations lack some options, and count an intrinsic's typing context as an argument.
njit: Any = numba.njit
intrinsic: Any = extending.intrinsic

LANES = 16
PRODUCT_ROWS = 6
"""That `multiply` does at a time: their sums fill AVX2's registers."""
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)

helper = njit(error_model="numpy", fastmath={"contract"}, forceinline=True, no_cpython_wrapper=True)
"""Decorates a function that only kernels call."""


class _Vector(types.Type):
    pass


_VECTOR = _Vector("Vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _shuffled(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _VECTOR:
        return value
    number = context.cast(builder, value, kind, types.float32)
    return _shuffled(builder, builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0)), [0] * LANES)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """The code generator that calls `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, value, kind) for value, kind in pairs))

    return generate


def _define(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
    generate = _lanewise(lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"]))
    for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(operation, *kinds)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array_kind, index_kinds = signature.args[:2]
    array = context.make_array(array_kind)(context, builder, values[0])
    pairs = zip(cgutils.unpack_tuple(builder, values[1]), index_kinds, strict=True)
    index = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
    return builder.bitcast(cgutils.get_item_pointer(context, builder, array_kind, array, index), _FLOATS.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The vector that starts at the tuple `index` of a float32 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4, typ=_FLOATS)

    return _VECTOR(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return types.void(array, index, _VECTOR), generate


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _VECTOR(number), _lanewise(lambda builder, vector: vector)


@intrinsic
def if_above(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then` where left > right, and `otherwise` elsewhere, which includes NaN."""
    generate = _lanewise(lambda builder, a, b, *choices: builder.select(builder.fcmp_ordered(">", a, b), *choices))
    return _VECTOR(left, right, then, otherwise), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(builder: Any, rest: Any) -> Any:
        while half := rest.type.count // 2:
            rest = builder.fadd(*(_shuffled(builder, rest, list(range(first, first + half))) for first in (0, half)))
        return builder.extract_element(rest, ir.IntType(32)(0))

    return types.float32(vector), _lanewise(emit)


@intrinsic
def _low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def emit(builder: Any, floats: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(floats, _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)

    return _VECTOR(vector), _lanewise(emit)


_ROUNDER = 1.5 * 2**23 + 127
"""Adding this rounds a float32 to an integer, and leaves that integer plus the exponent's bias in the low bits."""
_LOG_2, _LOG_2_HEAD = math.log(2), 355 / 512


@helper
def exp(x: Any) -> Any:
    """To about 2 units in the last place. It gives 0 below -87 and stops rising at 87, so no result is subnormal."""
    x = if_above(x, 87, 87, x)
    rounded = x * (1 / _LOG_2) + _ROUNDER
    doublings = rounded - _ROUNDER
    rest = x - doublings * _LOG_2_HEAD - doublings * (_LOG_2 - _LOG_2_HEAD)
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * (1 / 120 + rest * (1 / 720))))))
    return if_above(-87, x, 0, series * _low_bits_as_exponent(rounded))


@njit(error_model="numpy", no_cpython_wrapper=True)
def multiply(left: Any, right: Any, out: Any) -> None:
    """out (M, N) = left (M, K) @ right (K, N), for matrices that fit the cache. N is a multiple of LANES."""
    last = len(out) - 1
    for column in range(0, out.shape[1], LANES):
        # Past the end, the last row is repeated.
        for r0 in range(0, last + 1, PRODUCT_ROWS):
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
            s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
            for inner in range(len(right)):
                row = load(right, (inner, column))
                s0 += row * left[r0, inner]
                s1 += row * left[r1, inner]
                s2 += row * left[r2, inner]
                s3 += row * left[r3, inner]
                s4 += row * left[r4, inner]
                s5 += row * left[r5, inner]
            store(out, (r0, column), s0)
            store(out, (r1, column), s1)
            store(out, (r2, column), s2)
            store(out, (r3, column), s3)
            store(out, (r4, column), s4)
            store(out, (r5, column), s5)
