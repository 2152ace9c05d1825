"""The calling convention of kernels, and their specialisation for compile-time arguments.

A kernel is a function of a `Job` and of further arguments, which may be nested in tuples. Each
`int`, `float` and `Address` among them is passed at run time. Anything else, such as a `Fixed`, a
bool or None, is a constant of the code, and another value of it compiles another variant.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from netwright.kernels.jit import compiler, target
from netwright.kernels.jit.ir import Word, tracing
from netwright.kernels.jit.memory import Address
from netwright.kernels.jit.target import Target
from netwright.kernels.jit.vectors import Pointer

_PARAMETERS = "ptr %words, ptr %bases, i64 %job, ptr %scratch"
BASES = Pointer("%bases", "i64")
"""A kernel's table of base addresses."""


class Fixed(int):
    """An integer that is a constant of the kernel's code."""


class Job(NamedTuple):
    """One work item of a launch."""

    number: int
    scratch: Pointer
    """Memory that belongs to the running thread."""


def signature_of(argument: Any, values: list[int | Address]) -> Any:
    """Append an argument's run-time values to a list, and return the signature of the rest."""
    kind = type(argument)
    if kind is int or kind is Address:
        values.append(argument)
        return kind
    if kind is float:
        values += struct.unpack("q", struct.pack("d", argument))
        return kind
    if isinstance(argument, tuple):
        return kind, tuple([signature_of(each, values) for each in argument])
    return None, argument


def entry_point(kernel: Callable[..., None], signature: Hashable) -> int:
    """Return the address of a kernel's variant, which is compiled on first use."""
    return _entry_point(kernel, signature, target.host())


@functools.cache
def _entry_point(kernel: Callable[..., None], signature: Hashable, cpu: Target) -> int:
    name = f"{kernel.__module__.rpartition('.')[2]}_{kernel.__name__}"
    return compiler.load(trace(kernel, signature), name)


def trace(kernel: Callable[..., None], signature: Hashable) -> str:
    """Return the LLVM module of a kernel's variant.

    Its function takes the run-time values as 64-bit words, of which an address has two: the index
    of a base address in the table `bases`, and an offset from that.
    """
    with tracing() as function:
        words = (Pointer("%words", "i64") + position for position in itertools.count())
        kernel(Job(Word("%job"), Pointer("%scratch")), *_stand_in(signature, words))
    return compiler.module_text(function, _PARAMETERS)


def _stand_in(signature: Any, words: Iterator[Pointer]) -> Any:
    """Rebuild an argument from its signature, with loads in place of its run-time values."""
    if signature is int:
        return next(words).load_word()
    if signature is float:
        return next(words).of("double").load()
    if signature is Address:
        base = (BASES + next(words).load_word()).load_pointer()
        return (base.of("i8") + next(words).load_word()).of("float")
    kind, content = signature
    if kind is None:
        return content
    members = [_stand_in(each, words) for each in content]
    return tuple(members) if kind is tuple else kind(*members)
