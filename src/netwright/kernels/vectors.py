"""Vectors for Numba: LLVM's own, of any width, which it maps to the registers that a CPU has.

The functions here work only within compiled code. Positions count the elements of a contiguous
array, whatever its shape, and are not checked. Float operations are never fused, so that they
round as PyTorch's separate ones do.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


register_model(Vector)(_Model)


def _instruction(typer: Callable[..., Any]) -> Any:
    """`typer` gets the arguments' types, and returns the signature and the code's emitter."""
    return intrinsic(prefer_literal=True)(typer)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, of: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    position = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [position]), context.get_value_type(of).as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def _lanes(builder: Any, first: Any, second: Any, picks: Any) -> Any:
    picks = list(picks)
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(picks))(picks))


@_instruction
def element(typing: Any, array: Any, position: Any) -> Any:
    """`array.flat[position]`, without the test for a negative position."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, array.dtype))

    return array.dtype(array, position), emit


@_instruction
def load(typing: Any, array: Any, position: Any, lanes: Any) -> Any:
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, vector), align=1)

    return vector(array, position, lanes), emit


@_instruction
def store(typing: Any, array: Any, position: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _address(context, builder, signature, arguments, vector), align=1
        )

    return types.none(array, position, vector), emit


@_instruction
def splat(typing: Any, value: Any, lanes: Any) -> Any:
    vector = Vector(value, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty = context.get_value_type(vector)(ir.Undefined)
        one = builder.insert_element(empty, arguments[0], ir.IntType(32)(0))
        return _lanes(builder, one, empty, [0] * vector.lanes)

    return vector(value, lanes), emit


@_instruction
def as_shorts(typing: Any, vector: Any) -> Any:
    """Whole numbers as unsigned ones of 16 bits."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        change = builder.zext if vector.dtype.bitwidth < 16 else builder.trunc
        return change(arguments[0], context.get_value_type(signature.return_type))

    return Vector(types.uint16, vector.lanes)(vector), emit


@_instruction
def as_bytes(typing: Any, number: Any) -> Any:
    """Those of a number, the lowest first."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return Vector(types.uint8, number.bitwidth // 8)(number), emit


@_instruction
def shifted(typing: Any, vector: Any, bits: Any) -> Any:
    """Each two bytes shifted down as one number, since x86 cannot shift single bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = ir.VectorType(ir.IntType(16), vector.lanes // 2)
        by = pairs([bits.literal_value] * pairs.count)
        return builder.bitcast(
            builder.lshr(builder.bitcast(arguments[0], pairs), by), arguments[0].type
        )

    return vector(vector, bits), emit


@_instruction
def as_floats(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.uitofp(arguments[0], context.get_value_type(signature.return_type))

    return Vector(types.float32, vector.lanes)(vector), emit


@_instruction
def popcount(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.ctpop.v{vector.lanes}i{vector.dtype.bitwidth}"
        return _call(builder, name, arguments[0].type, arguments[0])

    return vector(vector), emit


@_instruction
def look_up(typing: Any, table: Any, indices: Any) -> Any:
    """64 bytes from a table of 16, by AVX2's `vpshufb`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entries, wanted = arguments
        twice = _lanes(builder, entries, entries, [*range(16)] * 2)
        halves = (_lanes(builder, wanted, wanted, range(start, start + 32)) for start in (0, 32))
        low, high = (_call(builder, "llvm.x86.avx2.pshuf.b", x.type, twice, x) for x in halves)
        return _lanes(builder, low, high, range(64))

    return indices(table, indices), emit


@_instruction
def at_least(typing: Any, values: Any, limits: Any) -> Any:
    """32 comparisons as the bits of one word, the first lowest. A NaN gives 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(">=", *arguments), ir.IntType(32))

    return types.uint32(values, limits), emit


def _define(symbol: Callable[[Any, Any], Any], for_integers: str, for_floats: str) -> None:
    @_instruction
    def instruction(typing: Any, left: Any, right: Any) -> Any:
        # Numba lets an operation without flags be fused; this flag concerns only divisions.
        is_float = isinstance(left.dtype, types.Float)
        name, flags = (for_floats, ["arcp"]) if is_float else (for_integers, [])

        def emit(context: Any, builder: Any, signature: Any, both: Any) -> Any:
            return getattr(builder, name)(*both, flags=flags)

        return left(left, right), emit

    def implementation(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) and left == right:
            return lambda left, right: instruction(left, right)
        return None

    overload(symbol, strict=False)(implementation)


for _symbol in (operator.add, operator.iadd):
    _define(_symbol, "add", "fadd")
_define(operator.mul, "mul", "fmul")
_define(operator.xor, "xor", "")
