"""Winograd's transforms, each JIT-compiled with its matrix as constants in the code.

A tile of a convolution's output is `Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A` (Lavin and Gray, 2016). These are the
Toom-Cook matrices, which evaluate polynomials at fixed points and interpolate.
"""

import functools
from typing import Any, Literal

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from netwright.kernels.jit import Array, cpu_features
from netwright.kernels.simd import LANES

LARGEST_TILE = 8
Operand = Literal["inputs", "filters", "outputs"]
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity
_WORD, _VECTOR = ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)
_engines: list[Any] = []
"""Keeps the compiled code alive."""


def _matrix(operand: Operand, tile: int, kernel: int) -> Array:
    """Return `Bᵀ`, `G` or `Aᵀ`, for input tiles and kernels with these sides."""

    def evaluation(terms: int) -> Array:
        powers = np.vander(_POINTS[: tile - 1], terms, increasing=True)
        return np.vstack([powers, np.eye(terms)[-1]])

    if operand == "inputs":
        return np.linalg.inv(evaluation(tile)).T.round(14)
    return evaluation(kernel) if operand == "filters" else evaluation(tile + 1 - kernel).T


@functools.cache
def transform(operand: Operand, tile: int, kernel: int, *, transposed: bool = False) -> int:
    """Return the address of a C function that computes `M X Mᵀ`, for a square `X` of vectors.

    It takes the address, the row stride and the column stride of `X`, and then those of the result.
    """
    matrix = _matrix(operand, tile, kernel)
    module = _module(matrix.T if transposed else matrix)
    features = ",".join(f"+{name}" for name in cpu_features())
    machine = llvm.Target.from_default_triple().create_target_machine(features=features, jit=True)
    _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine))
    engine.finalize_object()
    return int(engine.get_function_address("transform"))


def _module(matrix: Array) -> Any:
    """Build the LLVM module of `transform`, which multiplies the columns and then the rows."""
    module = ir.Module()
    rows, columns = matrix.shape
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * 6), "transform")
    builder = ir.IRBuilder(function.append_basic_block())
    source, row_stride, column_stride, *target = function.args
    intermediate = builder.alloca(_VECTOR, rows * columns)
    intermediate.align = 64
    middle = builder.ptrtoint(intermediate, _WORD)
    line = _WORD(columns * LANES)
    one = _WORD(LANES)

    source_columns = source, column_stride, row_stride
    _emit_products(builder, matrix, columns, source_columns, (middle, one, line))
    _emit_products(builder, matrix, rows, (middle, line, one), target)
    builder.ret_void()
    return module


def _emit_products(builder: Any, matrix: Array, lines: int, source: Any, target: Any) -> None:
    """Emit a loop that multiplies each of `lines` lines of vectors by the matrix.

    `source` and `target` are each an address, a stride between lines and a stride between vectors.
    """
    fused_type = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    fused = cgutils.get_or_insert_function(builder.module, fused_type, f"llvm.fmuladd.v{LANES}f32")
    with cgutils.for_range(builder, _WORD(lines)) as loop:

        def pointer(side: Any, position: int) -> Any:
            at = builder.add(
                builder.mul(loop.index, side[1]), builder.mul(_WORD(position), side[2])
            )
            address = builder.add(side[0], builder.mul(at, _WORD(4)))
            return builder.inttoptr(address, _VECTOR.as_pointer())

        values = [builder.load(pointer(source, i), align=4) for i in range(matrix.shape[1])]
        for position, row in enumerate(matrix.tolist()):
            total = None
            for factor, x in sorted(zip(row, values, strict=True), key=lambda term: term[0] != 1):
                constant = _VECTOR([factor] * LANES)
                if factor and total is None:
                    total = x if factor == 1 else builder.fmul(x, constant)
                elif factor:
                    total = builder.call(fused, [x, constant, total])
            builder.store(total, pointer(target, position), align=4)
