"""Vectors and pointers within a kernel.

A vector may have any number of lanes, which LLVM maps to the CPU's registers. Float operations are
fused only by `multiply_add`, so that the others round as PyTorch's separate ones do.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np

from netwright.kernels.jit import target
from netwright.kernels.jit.ir import Condition, Traced, Word, emit, intrinsic, loop, perform, when
from netwright.kernels.jit.ir import word as as_word

Element = Literal["float", "double", "i1", "i8", "i16", "i32", "i64"]
_BITS = {"float": 32, "double": 64, "i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64}


def _operator(
    on_floats: str, on_integers: str, *, swapped: bool = False
) -> Callable[["Vector", "Vector | float"], "Vector"]:
    def method(self: "Vector", other: "Vector | float") -> "Vector":
        left, right = (self.like(other), self) if swapped else (self, self.like(other))
        instruction = on_floats if self.is_float else on_integers
        element = "i1" if "cmp" in instruction else self.element
        return Vector(emit(f"{instruction} {left}, {right.name}"), element, self.lanes)

    return method


class Vector(Traced):
    """A run-time vector. Integers are unsigned, and a comparison gives a mask of `i1`.

    With a NaN, only `!=` holds.
    """

    def __init__(self, name: str, element: Element, lanes: int) -> None:
        self.name = name
        self.element = element
        self.lanes = lanes
        self.type = f"<{lanes} x {element}>"

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__ = _operator("fcmp olt", "icmp ult"), _operator("fcmp ole", "icmp ule")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp ugt"), _operator("fcmp oge", "icmp uge")
    __eq__: Any = _operator("fcmp oeq", "icmp eq")
    __ne__: Any = _operator("fcmp une", "icmp ne")

    def __neg__(self) -> "Vector":
        return self.renamed(emit(f"fneg {self}"))

    def __abs__(self) -> "Vector":
        return self.apply("fabs")

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    def like(self, value: "Vector | float") -> "Vector":
        """Return a number as a vector of this type. A vector of this type stays as it is."""
        return splat(value, self.lanes, self.element)

    def apply(self, name: str, *others: "Vector") -> "Vector":
        """Apply one of LLVM's element-wise intrinsics, such as `sqrt`, `floor` or `ctpop`."""
        suffix = f"v{self.lanes}{'f' if self.is_float else 'i'}{_BITS[self.element]}"
        return self.renamed(intrinsic(f"{name}.{suffix}", self.type, *map(str, (self, *others))))

    def to(self, element: Element) -> "Vector":
        """Convert each lane's number to another type."""
        if element == self.element:
            return self
        result = Vector("", element, self.lanes)
        widens = _BITS[element] > _BITS[self.element]
        if self.is_float:
            instruction = ("fpext" if widens else "fptrunc") if result.is_float else "fptosi"
        else:
            instruction = "sitofp" if result.is_float else "zext" if widens else "trunc"
        return result.renamed(emit(f"{instruction} {self} to {result.type}"))

    def bits_as(self, element: Element) -> "Vector":
        """Read the same bits as lanes of another type."""
        result = Vector("", element, self.lanes * _BITS[self.element] // _BITS[element])
        return result.renamed(emit(f"bitcast {self} to {result.type}"))

    def shuffle(self, indices: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """Pick lanes from this vector and the other, whose lanes are numbered after these."""
        picks = [f"i32 {index}" for index in indices]
        second = self if other is None else other
        name = emit(f"shufflevector {self}, {second}, <{len(picks)} x i32> <{', '.join(picks)}>")
        return Vector(name, self.element, len(picks))

    def resized(self, lanes: int) -> "Vector":
        """Drop the last lanes, or add lanes of 0."""
        if lanes == self.lanes:
            return self
        return self.shuffle((min(lane, self.lanes) for lane in range(lanes)), self.like(0))

    def reduce(self, combine: "Callable[[Vector, Vector], Vector]") -> "Vector":
        """Combine the lanes, whose number is a power of two, into one."""
        if self.lanes == 1:
            return self
        low, high = (self.shuffle(range(at, at + self.lanes // 2)) for at in (0, self.lanes // 2))
        return combine(low, high).reduce(combine)

    def first(self) -> int:
        """Return the first lane of a vector of integers."""
        return Word(emit(f"extractelement {self.resized(1).to('i64')}, i32 0"))

    def any(self) -> bool:
        """Return whether any lane of a mask is set."""
        name = intrinsic(f"vector.reduce.or.v{self.lanes}i1", "i1", str(self))
        return Condition(name)  # type: ignore[return-value]


def splat(value: Vector | float, lanes: int, element: Element = "float") -> Vector:
    """Repeat a constant, a run-time number or a vector's only lane."""
    result = Vector("", element, lanes)
    if isinstance(value, Word):
        value = Vector(emit(f"bitcast {value} to <1 x i64>"), "i64", 1)
    if isinstance(value, Vector):
        value = value.to(element)
        return value if value.lanes == lanes else value.shuffle([0] * lanes)
    if result.is_float:
        with np.errstate(over="ignore"):
            rounded = np.float32(value) if element == "float" else value
        text = "0x" + struct.pack(">d", rounded).hex()
    else:
        text = str(int(value))
    constant = ", ".join([f"{element} {text}"] * lanes)
    return result.renamed(emit(f"bitcast {result.type} <{constant}> to {result.type}"))


def multiply_add(left: Vector, right: Vector | float, addend: Vector | float) -> Vector:
    """Return `left * right + addend`, as one instruction where the CPU has it."""
    return left.apply("fmuladd", left.like(right), left.like(addend))


def where(mask: Vector, chosen: Vector | float, other: Vector | float) -> Vector:
    """Take `chosen` in the lanes where the mask is set, and `other` elsewhere."""
    like = next((x for x in (chosen, other) if isinstance(x, Vector)), None)
    like = splat(0, mask.lanes) if like is None else like
    return like.renamed(emit(f"select {mask}, {like.like(chosen)}, {like.like(other)}"))


class Pointer(Traced):
    """A run-time address. Offsets count its elements, and are not checked against any bounds."""

    type = "ptr"

    def __init__(self, name: str, element: Element = "float") -> None:
        self.name = name
        self.element = element

    def __add__(self, offset: int) -> "Pointer":
        if isinstance(offset, int) and offset == 0:
            return self
        return self.renamed(emit(f"getelementptr {self.element}, {self}, {as_word(offset)}"))

    def of(self, element: Element) -> "Pointer":
        """Return the same address, as that of another type of element."""
        return Pointer(self.name, element)

    def load(self, lanes: int = 1) -> Vector:
        """Load a vector, which need not be aligned."""
        vector = Vector("", self.element, lanes)
        return vector.renamed(emit(f"load {vector.type}, {self}, align 1"))

    def store(self, vector: Vector) -> None:
        """Store a vector, converted to the type of the elements."""
        perform(f"store {vector.to(self.element)}, {self}, align 1")

    def load_word(self) -> int:
        """Load an integer of 64 bits."""
        return Word(emit(f"load i64, {self}"))

    def load_pointer(self) -> "Pointer":
        """Load the address of some floats."""
        return Pointer(emit(f"load ptr, {self}"))

    def prefetch(self) -> None:
        """Prefetch a cache line into L2, for reading."""
        intrinsic("prefetch.p0", "void", str(self), "i32 0", "i32 2", "i32 1")


def vectors(start: int, stop: int, tail: int, lanes: int = 0) -> Iterator[tuple[int, int]]:
    """Loop over a range in vectors, giving the start and the lanes of each.

    Where whole vectors do not fill the range, `tail` elements must be left. That is a constant, so
    the body is traced again for a shorter vector, and no load or store needs a mask.
    """
    lanes = lanes or target.lanes()
    for at in loop(start, stop - (lanes - 1), lanes):
        yield at, lanes
    if tail:
        with when((stop - start) % lanes != 0):
            yield stop - tail, int(tail)


def vectors_then_scalars(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Loop over a long range as `vectors` does, but over what is left one element at a time."""
    yield from vectors(start, stop, 0)
    for at in loop(stop - (stop - start) % target.lanes(), stop):
        yield at, 1
