"""Vectors for Numba: LLVM's own, of any width, which it maps to the registers that a CPU has.

The functions here work only within compiled code. Positions count the elements of a contiguous
array, whatever its shape, or the floats from an address on, and are not checked. Float operations
are never fused unless by `multiply_add`, so that they round as PyTorch's separate ones do.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from netwright.kernels.jit import cpu_features, instruction

Floats = int
"""The address of float32 values."""
LANES = 16
"""Of the float kernels' usual vector: one register of AVX-512, two of AVX2, four of NEON."""
_INT = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


register_model(Vector)(_Model)


def _dtype(memory: Any) -> Any:
    return types.float32 if isinstance(memory, types.Integer) else memory.dtype


def _address(context: Any, builder: Any, signature: Any, arguments: Any, of: Any) -> Any:
    if isinstance(signature.args[0], types.Integer):
        data = builder.inttoptr(arguments[0], ir.FloatType().as_pointer())
    elif isinstance(signature.args[0], types.CPointer):
        data = arguments[0]
    else:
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


@instruction
def typed(typing: Any, address: Any, dtype: Any) -> Any:
    """An address at which there are no floats, but numbers of a NumPy type."""
    pointer = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, dtype), emit


@instruction
def element(typing: Any, array: Any, position: Any) -> Any:
    """`array.flat[position]`, without the test for a negative position."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _address(context, builder, signature, arguments, _dtype(array)), align=1
        )

    return _dtype(array)(array, position), emit


@instruction
def load(typing: Any, array: Any, position: Any, lanes: Any) -> Any:
    vector = Vector(_dtype(array), lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, vector), align=1)

    return vector(array, position, lanes), emit


@instruction
def store(typing: Any, array: Any, position: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _address(context, builder, signature, arguments, vector), align=1
        )

    return types.none(array, position, vector), emit


def _partly(builder: Any, count: Any, lanes: int, whole: Any, part: Any) -> None:
    """Masks are slow on some CPUs, so a whole vector goes without."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes)), True) as (yes, no):
        with yes:
            whole()
        with no:
            places = ir.VectorType(ir.IntType(32), lanes)
            limit = _spread(builder, builder.trunc(count, places.element), lanes)
            part(builder.icmp_signed("<", places(list(range(lanes))), limit))


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    return _lanes(builder, builder.insert_element(empty, value, _INT(0)), empty, [0] * lanes)


@instruction
def load_first(typing: Any, floats: Any, position: Any, lanes: Any, count: Any) -> Any:
    """No more than `count` floats are read, and the other lanes are 0."""
    vector = Vector(types.float32, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, own = (
            _address(context, builder, signature, arguments, vector),
            context.get_value_type(vector),
        )
        result, name = cgutils.alloca_once(builder, own), f"llvm.masked.load.v{vector.lanes}f32.p0"

        def masked(mask: Any) -> None:
            builder.store(_call(builder, name, own, pointer, _INT(4), mask, own(None)), result)

        def whole() -> None:
            builder.store(builder.load(pointer, align=4), result)

        _partly(builder, arguments[3], vector.lanes, whole, masked)
        return builder.load(result)

    return vector(floats, position, lanes, types.int64), emit


@instruction
def store_first(typing: Any, floats: Any, position: Any, vector: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, value = _address(context, builder, signature, arguments, vector), arguments[2]
        name = f"llvm.masked.store.v{vector.lanes}f32.p0"

        def masked(mask: Any) -> None:
            _call(builder, name, ir.VoidType(), value, pointer, _INT(4), mask)

        _partly(
            builder, arguments[3], vector.lanes, lambda: builder.store(value, pointer, 4), masked
        )

    return types.none(floats, position, vector, types.int64), emit


@instruction
def prefetch(typing: Any, floats: Any, position: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _address(context, builder, signature, arguments, types.float32)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(2), _INT(1))

    return types.none(floats, position), emit


@instruction
def multiply_add(typing: Any, left: Any, right: Any, added: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{added.lanes}f32", arguments[2].type, *arguments)

    return added(left, right, added), emit


@instruction
def square_root(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{vector.lanes}f32", arguments[0].type, *arguments)

    return vector(vector), emit


@instruction
def where(typing: Any, left: Any, comparison: Any, right: Any, chosen: Any, other: Any) -> Any:
    """Lane by lane, `chosen` if the comparison holds, such as "<=". With a NaN only "!=" does."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        symbol = comparison.literal_value
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return builder.select(compare(symbol, arguments[0], arguments[2]), *arguments[3:])

    return chosen(left, comparison, right, chosen, other), emit


@instruction
def splat(typing: Any, value: Any, lanes: Any) -> Any:
    vector = Vector(value, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _spread(builder, arguments[0], vector.lanes)

    return vector(value, lanes), emit


@instruction
def resized(typing: Any, vector: Any, dtype: Any) -> Any:
    """Unsigned whole numbers as wider or narrower ones."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        change = (
            builder.zext if vector.dtype.bitwidth < dtype.instance_type.bitwidth else builder.trunc
        )
        return change(arguments[0], context.get_value_type(signature.return_type))

    return Vector(dtype.instance_type, vector.lanes)(vector, dtype), emit


@instruction
def shifted(typing: Any, vector: Any, bits: Any) -> Any:
    """Each two bytes shifted down as one number, since x86 cannot shift single bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = ir.VectorType(ir.IntType(16), vector.lanes // 2)
        by = pairs([bits.literal_value] * pairs.count)
        return builder.bitcast(
            builder.lshr(builder.bitcast(arguments[0], pairs), by), arguments[0].type
        )

    return vector(vector, bits), emit


@instruction
def as_floats(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.uitofp(arguments[0], context.get_value_type(signature.return_type))

    return Vector(types.float32, vector.lanes)(vector), emit


@instruction
def popcount(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.ctpop.v{vector.lanes}i{vector.dtype.bitwidth}"
        return _call(builder, name, arguments[0].type, arguments[0])

    return vector(vector), emit


@instruction
def look_up(typing: Any, table: Any, indices: Any) -> Any:
    """64 bytes from a table of 16, by `vpshufb`. An index with its top bit set gives 0."""
    width, name = (
        (64, "avx512.pshuf.b.512") if "avx512bw" in cpu_features() else (32, "avx2.pshuf.b")
    )

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entries, wanted = arguments
        copies = _lanes(builder, entries, entries, [*range(16)] * (width // 16))
        parts = (
            _lanes(builder, wanted, wanted, range(at, at + width)) for at in range(0, 64, width)
        )
        found = [_call(builder, f"llvm.x86.{name}", x.type, copies, x) for x in parts]
        return _lanes(builder, found[0], found[-1], range(64))

    return indices(table, indices), emit


@instruction
def at_least(typing: Any, values: Any, limits: Any) -> Any:
    """32 comparisons as the bits of one word, the first lowest. A NaN gives 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(">=", *arguments), ir.IntType(32))

    return types.uint32(values, limits), emit


def _define(symbol: Callable[[Any, Any], Any], for_integers: str, for_floats: str) -> None:
    @instruction
    def operation(typing: Any, left: Any, right: Any) -> Any:
        # Numba lets an operation without flags be fused; this flag concerns only divisions.
        is_float = isinstance(left.dtype, types.Float)
        name, flags = (for_floats, ["arcp"]) if is_float else (for_integers, [])

        def emit(context: Any, builder: Any, signature: Any, both: Any) -> Any:
            return getattr(builder, name)(*both, flags=flags)

        return left(left, right), emit

    def implementation(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) and left == right:
            return lambda left, right: operation(left, right)
        return None

    overload(symbol, strict=False)(implementation)


for _symbol in (operator.add, operator.iadd):
    _define(_symbol, "add", "fadd")
_define(operator.mul, "mul", "fmul")
_define(operator.sub, "sub", "fsub")
_define(operator.truediv, "udiv", "fdiv")
_define(operator.xor, "xor", "")
_define(operator.and_, "and_", "")
_define(operator.or_, "or_", "")
_define(operator.lshift, "shl", "")
