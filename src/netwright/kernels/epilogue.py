"""The epilogue of a kernel: element-wise expressions of its result, which it stores or sums."""

from dataclasses import dataclass
from typing import NamedTuple

from netwright.kernels.expressions import PRIMITIVES
from netwright.kernels.feature_maps import FeatureMap, Pixel
from netwright.kernels.jit.ir import Variable
from netwright.kernels.jit.vectors import Pointer, Vector, multiply_add, splat


class Instruction(NamedTuple):
    """A node of an expression, whose operands are the positions of earlier instructions."""

    op: str
    operands: tuple[int, ...]
    detail: float | None
    """A constant's value, the position of a load's feature map, or a primitive's parameter."""


@dataclass(frozen=True)
class Code:
    """Expressions in the form that a kernel is specialised for."""

    instructions: tuple[Instruction, ...]
    stores: tuple[int, ...]
    sums: tuple[int, ...]
    """The positions of the instructions whose values are stored, and of those that are summed."""


class Epilogue(NamedTuple):
    """The code of an epilogue, and the memory that it works on."""

    code: Code
    inputs: tuple[FeatureMap, ...]
    """One with a `Fixed` number of channels has one, which is repeated for all the others."""
    outputs: tuple[FeatureMap, ...]
    partial_sums: Pointer | None
    """Parts x sums x `pitch`, all 0 at first. No two jobs add to one channel of the same part."""
    pitch: int
    lookahead: int | None
    """For maps that come from far away: how many pixels ahead to prefetch them."""


def _is_repeated(x: FeatureMap) -> bool:
    """Return whether the code can rely on a map being the same for all pixels."""
    return all(isinstance(stride, int) and stride == 0 for stride in x.strides)


class Writer:
    """Applies an epilogue to one vector of channels, at any number of pixels.

    What does not depend on the pixel, such as a bias, is loaded once, when the writer is made.
    """

    def __init__(
        self, epilogue: Epilogue, channel: int, lanes: int, prefetches: bool = True
    ) -> None:
        self._epilogue = epilogue if prefetches else epilogue._replace(lookahead=None)
        self._channel = channel
        self._lanes = lanes
        self._sums = [Variable(splat(0, lanes)) for _ in epilogue.code.sums]
        self._invariants: dict[int, Vector] = {}
        for position, instruction in enumerate(epilogue.code.instructions):
            if self._is_invariant(instruction):
                value = self._evaluate(instruction, self._invariants, Pixel(0, 0, 0))
                self._invariants[position] = value

    def put(self, result: Vector, pixel: Pixel) -> None:
        """Take the kernel's result at one pixel. Lanes beyond the channels are dropped."""
        code = self._epilogue.code
        if (ahead := self._epilogue.lookahead) is not None:
            for x in (*self._epilogue.inputs, *self._epilogue.outputs):
                if not _is_repeated(x):
                    (x.at(*pixel) + self._channel + ahead * x.pixel_stride).prefetch()
        values = dict(self._invariants)
        for position, instruction in enumerate(code.instructions):
            if instruction.op == "variable":
                values[position] = result.resized(self._lanes)
            elif position not in values:
                values[position] = self._evaluate(instruction, values, pixel)
        for position, output in zip(code.stores, self._epilogue.outputs, strict=True):
            (output.at(*pixel) + self._channel).store(values[position])
        for position, total in zip(code.sums, self._sums, strict=True):
            total.value += values[position]

    def close(self, part: int) -> None:
        """Add the sums over the pixels so far to one part of the partial sums."""
        epilogue = self._epilogue
        for index, total in enumerate(self._sums):
            assert epilogue.partial_sums is not None
            row = part * len(self._sums) + index
            at = epilogue.partial_sums + (row * epilogue.pitch + self._channel)
            at.store(at.load(self._lanes) + total.value)

    def _is_invariant(self, instruction: Instruction) -> bool:
        if instruction.op == "load":
            return _is_repeated(self._input(instruction))
        return instruction.op != "variable" and all(
            operand in self._invariants for operand in instruction.operands
        )

    def _input(self, instruction: Instruction) -> FeatureMap:
        return self._epilogue.inputs[int(instruction.detail or 0)]

    def _evaluate(
        self, instruction: Instruction, values: dict[int, Vector], pixel: Pixel
    ) -> Vector:
        op, positions, detail = instruction
        operands = [values[position] for position in positions]
        if op == "constant":
            return splat(detail or 0, self._lanes)
        if op == "load":
            x = self._input(instruction)
            if isinstance(x.channels, int) and x.channels == 1:
                return splat(x.at(*pixel).load(), self._lanes)
            return (x.at(*pixel) + self._channel).load(self._lanes)
        if op == "add":
            for position, addend in zip(positions, operands[::-1], strict=True):
                term = self._epilogue.code.instructions[position]
                if term.op == "multiply":
                    return multiply_add(values[term.operands[0]], values[term.operands[1]], addend)
        return PRIMITIVES[op].function(*operands, *([] if detail is None else [detail]))
