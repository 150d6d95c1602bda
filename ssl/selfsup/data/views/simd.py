"""A vector of 16 floats for numba.

LLVM maps it to what the CPU has (one AVX-512 register, two AVX2 or four NEON ones), so speed
does not hang on the auto-vectoriser. Nothing here checks bounds.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

LANES = 16

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)
_LEVELS = {
    types.uint8: ir.VectorType(ir.IntType(8), LANES),
    types.uint16: ir.VectorType(ir.IntType(16), LANES),
}

# Untyped, because compiled code calls these functions with other signatures than Python's.
jit: Any = numba.njit
intrinsic: Any = extending.intrinsic
# Functions that only compiled code calls need no wrappers, which shortens compilation.
_NO_WRAPPERS: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inner = jit(error_model="numpy", **_NO_WRAPPERS)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("selfsup_vector")


_vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes)
    )


def _widen(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _vector:
        return value
    number = context.cast(builder, value, kind, types.float32)
    one = builder.insert_element(ir.Constant(_FLOATS, None), number, _INT(0))
    return _shuffle(builder, one, one, [0] * LANES)


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> Any:
    """The signature and code of an operation on vectors, in which numbers fill every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args)
        return emit(builder, *(_widen(context, builder, *pair) for pair in pairs))

    return _vector(*kinds), generate


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a, b: _lanewise(emit, a, b))


def _arithmetic(symbol: Any, instruction: str) -> None:
    # "contract" lets a product and a sum become one fused instruction.
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    overload(symbol, jit_options=_NO_WRAPPERS)(
        lambda a, b: (lambda a, b: apply(a, b)) if _vector in (a, b) else None
    )


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")


def _choose(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _clamp(builder: Any, x: Any, top: Any) -> Any:
    zero = ir.Constant(_FLOATS, None)
    x = _choose(builder, zero, x, x, zero)
    return _choose(builder, x, top, x, top)


def _distance(builder: Any, a: Any, b: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS])
    absolute = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fabs.v{LANES}f32")
    return builder.call(absolute, [builder.fsub(a, b)])


minimum = _binary(lambda builder, a, b: _choose(builder, a, b, a, b))
maximum = _binary(lambda builder, a, b: _choose(builder, b, a, a, b))
clamp = _binary(_clamp)  # clamp(x, top): x held between 0 and top
distance = _binary(_distance)
if_less = intrinsic(lambda typing, a, b, then, other: _lanewise(_choose, a, b, then, other))
splat = intrinsic(lambda typing, number: _lanewise(lambda builder, value: value, number))


def _at(builder: Any, pointer: Any, offset: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer())


@intrinsic
def address(typing: Any, array: Any) -> Any:
    """A pointer to the first element of an array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def advance(typing: Any, pointer: Any, offset: Any) -> Any:
    """The pointer `offset` elements further on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, types.intp), generate


@intrinsic
def load(typing: Any, pointer: Any, offset: Any) -> Any:
    """16 floats or levels, as floats."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _LEVELS.get(pointer.dtype, _FLOATS)
        value = builder.load(_at(builder, values[0], values[1], kind), align=1)
        return value if kind is _FLOATS else builder.uitofp(value, _FLOATS)

    return _vector(pointer, types.intp), generate


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    """Write 16 floats, or 16 levels from values within their range, which are rounded down."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start, index, value = values
        if pointer.dtype == types.uint16:  # here rounding errors can pass the top
            value = _clamp(builder, value, ir.Constant(_FLOATS, [65535.0] * LANES))
        if pointer.dtype in _LEVELS:
            value = builder.trunc(builder.fptosi(value, _INTS), _LEVELS[pointer.dtype])
        builder.store(value, _at(builder, start, index, value.type), align=1)

    return types.void(pointer, types.intp, _vector), generate


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any) -> Any:
    """Ask for the cache line of this element, which is read soon. Any address is allowed."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [place.type, _INT, _INT, _INT])
        ask = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(ask, [place, _INT(0), _INT(2), _INT(1)])  # a read of data, into level 2

    return types.void(pointer, types.intp), generate


@intrinsic
def transpose(typing: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> Any:
    """Transpose a block of 16 by 16 floats. The steps are the distances between its rows."""
    # Values move only within groups of four, which every CPU does quickly. The loads do the rest:
    # a vector holds four columns of one row, and the same columns four rows further down.
    four, eight = (ir.VectorType(ir.FloatType(), count) for count in (4, 8))
    singles = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
    pairs = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def cell(start: Any, step: Any, row: int, column: int, kind: Any) -> Any:
            offset = builder.add(builder.mul(step, step.type(row)), step.type(column))
            return _at(builder, start, offset, kind)

        def two_rows(row: int, column: int) -> Any:
            places = (cell(values[0], values[1], at, column, four) for at in (row, row + 4))
            upper, lower = (builder.load(place, align=4) for place in places)
            return _shuffle(builder, upper, lower, list(range(8)))

        for left, top in itertools.product(range(0, LANES, 4), range(0, LANES, 8)):
            a, b, c, d = (two_rows(top + row, left) for row in range(4))
            mixed = [(_shuffle(builder, a, b, n), _shuffle(builder, c, d, n)) for n in singles]
            columns = [_shuffle(builder, *both, n) for both in mixed for n in pairs]
            for row, value in enumerate(columns, left):
                builder.store(value, cell(values[2], values[3], row, top, eight), align=4)

    return types.void(source, types.intp, target, types.intp), generate
