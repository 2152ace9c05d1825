"""SIMD intrinsics for Numba, on LLVM vectors of any width, which LLVM maps to the CPU's registers.

They work only within compiled code. An offset counts the elements of a contiguous array of any
shape, or those from an address on, and is not bounds-checked. Float operations are fused only by
`multiply_add`, so that the others round as PyTorch's separate ones do.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from netwright.kernels.jit import cpu_features, instruction

FloatPtr = int
"""The address of float32 values."""
LANES = 16
"""The floats in the usual vector: one AVX-512 register, two of AVX2 or four of NEON."""
_INT = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of a vector with `lanes` elements of `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        scalar = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(scalar, vector.lanes))


register_model(Vector)(_Model)


def _dtype(memory: Any) -> Any:
    """Return the element type of an array or a pointer. A bare address points to float32."""
    return types.float32 if isinstance(memory, types.Integer) else memory.dtype


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Emit a pointer to `pointee` from an intrinsic's first two arguments, memory and offset."""
    if isinstance(signature.args[0], types.Integer):
        data = builder.inttoptr(arguments[0], ir.FloatType().as_pointer())
    elif isinstance(signature.args[0], types.CPointer):
        data = arguments[0]
    else:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    offset = context.cast(builder, arguments[1], signature.args[1], types.intp)
    pointer_type = context.get_value_type(pointee).as_pointer()
    return builder.bitcast(builder.gep(data, [offset]), pointer_type)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def _shuffle(builder: Any, first: Any, second: Any, indices: Any) -> Any:
    indices = list(indices)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(indices))(indices))


@instruction
def as_pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """Cast an address to a pointer to a NumPy type. A bare address would point to float32."""
    pointer = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, dtype), emit


@instruction
def load_scalar(typing: Any, array: Any, offset: Any) -> Any:
    """Return `array.flat[offset]`, without the test for a negative offset."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _address(context, builder, signature, arguments, _dtype(array)), align=1
        )

    return _dtype(array)(array, offset), emit


@instruction
def load(typing: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Load a vector of `lanes` elements, which need not be aligned."""
    vector = Vector(_dtype(array), lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, vector), align=1)

    return vector(array, offset, lanes), emit


@instruction
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store a vector, which need not be aligned."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _address(context, builder, signature, arguments, vector), align=1
        )

    return types.none(array, offset, vector), emit


def _whole_or_masked(builder: Any, count: Any, lanes: int, whole: Any, masked: Any) -> None:
    """Emit a branch that masks only a partial vector, since masks are slow on some CPUs."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes)), True) as (yes, no):
        with yes:
            whole()
        with no:
            index_type = ir.VectorType(ir.IntType(32), lanes)
            limit = _broadcast(builder, builder.trunc(count, index_type.element), lanes)
            masked(builder.icmp_signed("<", index_type(list(range(lanes))), limit))


def _broadcast(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    return _shuffle(builder, builder.insert_element(empty, value, _INT(0)), empty, [0] * lanes)


@instruction
def load_masked(typing: Any, data: Any, offset: Any, lanes: Any, count: Any) -> Any:
    """Load at most `count` floats, and set the other lanes to 0."""
    vector = Vector(types.float32, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _address(context, builder, signature, arguments, vector)
        vector_type = context.get_value_type(vector)
        result = cgutils.alloca_once(builder, vector_type)
        name = f"llvm.masked.load.v{vector.lanes}f32.p0"

        def masked(mask: Any) -> None:
            value = _call(builder, name, vector_type, pointer, _INT(4), mask, vector_type(None))
            builder.store(value, result)

        def whole() -> None:
            builder.store(builder.load(pointer, align=4), result)

        _whole_or_masked(builder, arguments[3], vector.lanes, whole, masked)
        return builder.load(result)

    return vector(data, offset, lanes, types.int64), emit


@instruction
def store_masked(typing: Any, data: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Store at most the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _address(context, builder, signature, arguments, vector)
        value = arguments[2]
        name = f"llvm.masked.store.v{vector.lanes}f32.p0"

        def masked(mask: Any) -> None:
            _call(builder, name, ir.VoidType(), value, pointer, _INT(4), mask)

        def whole() -> None:
            builder.store(value, pointer, 4)

        _whole_or_masked(builder, arguments[3], vector.lanes, whole, masked)

    return types.none(data, offset, vector, types.int64), emit


@instruction
def prefetch(typing: Any, data: Any, offset: Any) -> Any:
    """Prefetch a cache line into L2, for reading."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _address(context, builder, signature, arguments, types.float32)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(2), _INT(1))

    return types.none(data, offset), emit


@instruction
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, as an FMA where the CPU has one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{addend.lanes}f32", arguments[2].type, *arguments)

    return addend(left, right, addend), emit


@instruction
def square_root(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{vector.lanes}f32", arguments[0].type, *arguments)

    return vector(vector), emit


@instruction
def where(typing: Any, left: Any, comparison: Any, right: Any, chosen: Any, other: Any) -> Any:
    """Select `chosen` in the lanes where a comparison such as "<=" holds, and `other` elsewhere.

    With a NaN, only "!=" holds.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        symbol = comparison.literal_value
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return builder.select(compare(symbol, arguments[0], arguments[2]), *arguments[3:])

    return chosen(left, comparison, right, chosen, other), emit


@instruction
def splat(typing: Any, value: Any, lanes: Any) -> Any:
    """Broadcast a scalar to a vector."""
    vector = Vector(value, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast(builder, arguments[0], vector.lanes)

    return vector(value, lanes), emit


@instruction
def cast_unsigned(typing: Any, vector: Any, dtype: Any) -> Any:
    """Zero-extend or truncate a vector of unsigned integers to `dtype`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        change = (
            builder.zext if vector.dtype.bitwidth < dtype.instance_type.bitwidth else builder.trunc
        )
        return change(arguments[0], context.get_value_type(signature.return_type))

    return Vector(dtype.instance_type, vector.lanes)(vector, dtype), emit


@instruction
def shift_right_16(typing: Any, vector: Any, bits: Any) -> Any:
    """Shift a vector of bytes right in 16-bit lanes, since x86 cannot shift single bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = ir.VectorType(ir.IntType(16), vector.lanes // 2)
        by = pairs([bits.literal_value] * pairs.count)
        return builder.bitcast(
            builder.lshr(builder.bitcast(arguments[0], pairs), by), arguments[0].type
        )

    return vector(vector, bits), emit


@instruction
def as_floats(typing: Any, vector: Any) -> Any:
    """Convert a vector of unsigned integers to float32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.uitofp(arguments[0], context.get_value_type(signature.return_type))

    return Vector(types.float32, vector.lanes)(vector), emit


@instruction
def popcount(typing: Any, vector: Any) -> Any:
    """Count the set bits in each lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.ctpop.v{vector.lanes}i{vector.dtype.bitwidth}"
        return _call(builder, name, arguments[0].type, arguments[0])

    return vector(vector), emit


@instruction
def shuffle_bytes(typing: Any, table: Any, indices: Any) -> Any:
    """Look 64 bytes up in a table of 16, by `vpshufb`. An index with its top bit set gives 0."""
    width, name = (
        (64, "avx512.pshuf.b.512") if "avx512bw" in cpu_features() else (32, "avx2.pshuf.b")
    )

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entries, selectors = arguments
        copies = _shuffle(builder, entries, entries, [*range(16)] * (width // 16))
        pieces = (
            _shuffle(builder, selectors, selectors, range(at, at + width))
            for at in range(0, 64, width)
        )
        results = [_call(builder, f"llvm.x86.{name}", x.type, copies, x) for x in pieces]
        return _shuffle(builder, results[0], results[-1], range(64))

    return indices(table, indices), emit


@instruction
def greater_equal_bits(typing: Any, values: Any, limits: Any) -> Any:
    """Return `values >= limits` for 32 lanes as a bit mask, with lane 0 lowest. A NaN gives 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(">=", *arguments), ir.IntType(32))

    return types.uint32(values, limits), emit


def _define(symbol: Callable[[Any, Any], Any], for_integers: str, for_floats: str) -> None:
    """Overload an operator for vectors, given its LLVM instructions for integers and for floats."""

    @instruction
    def operation(typing: Any, left: Any, right: Any) -> Any:
        # Numba lets an operation without flags be fused; this flag concerns only divisions.
        is_float = isinstance(left.dtype, types.Float)
        name, flags = (for_floats, ["arcp"]) if is_float else (for_integers, [])

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, name)(*arguments, flags=flags)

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
