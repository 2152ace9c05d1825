"""Winograd's transforms, each compiled to a function that has its matrix in its code.

A tile of a convolution's result is `Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A` (Lavin and Gray, 2016). The three
are Toom-Cook's matrices: they evaluate polynomials at some points, and interpolate.
"""

import functools
from typing import Any, Literal

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from netwright.kernels.jit import Array, cpu_features
from netwright.kernels.vectors import LANES

LARGEST_TILE = 8
Which = Literal["inputs", "filters", "outputs"]
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity
_WORD, _VECTOR = ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)
_engines: list[Any] = []


def _matrix(which: Which, tile: int, kernel: int) -> Array:
    def evaluation(terms: int) -> Array:
        powers = np.vander(_POINTS[: tile - 1], terms, increasing=True)
        return np.vstack([powers, np.eye(terms)[-1]])

    if which == "inputs":
        return np.linalg.inv(evaluation(tile)).T.round(14)
    return evaluation(kernel) if which == "filters" else evaluation(tile + 1 - kernel).T


@functools.cache
def transform(which: Which, tile: int, kernel: int, *, transposed: bool = False) -> int:
    """The address of a function that stores `M X Mᵀ`, for a square `X` of vectors.

    It takes the address of `X` and the floats from row to row and from column to column in it, and
    then the same three for the result.
    """
    matrix = _matrix(which, tile, kernel)
    module = _module(matrix.T if transposed else matrix)
    features = ",".join(f"+{name}" for name in cpu_features())
    machine = llvm.Target.from_default_triple().create_target_machine(features=features, jit=True)
    _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine))
    engine.finalize_object()
    return int(engine.get_function_address("transform"))


def _module(matrix: Array) -> Any:
    module, (after, before) = ir.Module(), matrix.shape
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * 6), "transform")
    builder = ir.IRBuilder(function.append_basic_block())
    source, row_step, column_step, target, target_row_step, target_column_step = function.args
    half = builder.alloca(_VECTOR, after * before)
    half.align = 64
    middle, line, one = builder.ptrtoint(half, _WORD), _WORD(before * LANES), _WORD(LANES)

    _mix(builder, matrix, before, (source, column_step, row_step), (middle, one, line))
    _mix(builder, matrix, after, (middle, line, one), (target, target_row_step, target_column_step))
    builder.ret_void()
    return module


def _mix(builder: Any, matrix: Array, lines: int, source: Any, target: Any) -> None:
    """Multiply each of some lines of vectors by the matrix.

    Both sides are an address, the floats from line to line, and those from vector to vector.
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
