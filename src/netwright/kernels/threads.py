"""Kernels whose jobs are shared among the threads.

A kernel is a plain C function of its arguments, a job's number and a thread's. One parallel loop
serves them all, since Numba takes far longer to compile such a loop than the work within it. Each
thread claims the next jobs when it is free, and no job's result depends on who ran it.
"""

import functools
import hashlib
import struct
import threading
import types as python_types
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils

from netwright.kernels import jit
from netwright.kernels.jit import Array, inner, instruction, parallel

A = TypeVar("A", bound=tuple[Any, ...])
LATER = -(2**63)
"""Stands for an address that is given at each call."""
_WORD = ir.IntType(64)
_CLAIMS = 24
"""For each thread. With more, small jobs would fight over the same lines of the cache."""
_LINE = 64
"""Bytes in a line of the cache."""


@instruction
def call(typing: Any, address: Any, words: Any) -> Any:
    """Call the C function at an address with a tuple of 64-bit numbers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        given = cgutils.unpack_tuple(builder, arguments[1])
        function_type = ir.FunctionType(ir.VoidType(), [_WORD] * len(given))
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), given)

    return types.none(address, words), emit


@instruction
def _claim(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], _WORD.as_pointer())
        return builder.atomic_rmw("add", counter, _WORD(1), "monotonic")

    return types.int64(address), emit


@parallel
def _launch(function: int, arguments: Array, jobs: int, threads: int, room: int, size: int) -> None:
    """`size` is the bytes from one thread's room to the next."""
    start, claimed = np.int64(arguments.ctypes.data), np.zeros(1, np.int64)
    run = max(jobs // (_CLAIMS * max(threads, 1)), 1)
    for thread in prange(threads):
        counter = np.int64(claimed.ctypes.data)
        first = _claim(counter) * run
        while first < jobs:
            for job in range(first, min(first + run, jobs)):
                call(function, (start, job, room + np.int64(thread) * size))
            first = _claim(counter) * run
    claimed[0] = 0  # keeps it alive until here


class _Rooms(threading.local):
    """Memory that is reused from call to call."""

    def __init__(self) -> None:
        self._arrays: dict[str, tuple[Array, int]] = {}

    def take(self, purpose: str, floats: int) -> int:
        """The address of this many, which are the caller's until that purpose is named again."""
        if purpose not in self._arrays or len(self._arrays[purpose][0]) < floats + _LINE:
            self._arrays.pop(purpose, None)
            array = np.empty(floats + _LINE, np.float32)
            self._arrays[purpose] = array, jit.round_up(array.ctypes.data, _LINE)
        return self._arrays[purpose][1]


rooms = _Rooms()


class Kernel(Generic[A]):
    """Decorates `work(arguments, job, room)`, where the first is a named tuple of ints and floats,
    or of such tuples, and the last is the address of floats that are the thread's own."""

    def __init__(self, work: Callable[[A, int, int], None]) -> None:
        self._work = work
        self._form = next(iter(get_type_hints(work).values()))

    def __call__(self, arguments: A, jobs: int, room: int = 0) -> None:
        """`room` is the number of floats that a job needs."""
        self._run(_leaves(arguments), jobs, jit.round_up(room, _LINE))

    def bound(self, arguments: A, jobs: int, room: int = 0) -> Callable[..., None]:
        """For a call that repeats: a function of just the arguments that are `LATER`, in order.

        After a kernel has swept the caches, Python needs longer to build the arguments anew than
        a small layer needs to run.
        """
        leaves, room = _leaves(arguments), jit.round_up(room, _LINE)
        places = [place for place, leaf in enumerate(leaves) if leaf == LATER]

        def run(*values: int) -> None:
            own = leaves.copy()
            for place, value in zip(places, values, strict=True):
                own[place] = value
            self._run(own, jobs, room)

        return run

    def _run(self, leaves: list[Any], jobs: int, room: int) -> None:
        packed, threads = np.frombuffer(self._pack(*leaves), np.uint8), min(jit.threads(), jobs)
        start = rooms.take("threads", threads * room) if room else 0
        _launch(self._compiled.address, packed, jobs, threads, start, 4 * room)

    @functools.cached_property
    def _pack(self) -> Callable[..., bytes]:
        codes = ("d" if isinstance(x, float) else "q" for x in _leaves(_example(self._form)))
        return struct.Struct("".join(codes)).pack

    @functools.cached_property
    def _compiled(self) -> Any:
        names = {"_work": inner(self._work), "_read": _reader(self._form), "__name__": __name__}
        entry = python_types.FunctionType(_entry.__code__, names)
        # Numba's cache goes by this name and this file, and would not see a change in the others.
        entry.__qualname__ = f"{self._work.__module__}.{self._work.__name__}.{_digest()}"
        return jit.c_function(entry, types.void(types.int64, types.int64, types.int64))


def _entry(address: int, job: int, room: int) -> None:
    _work(_read(address), job, room)  # type: ignore[name-defined]  # noqa: F821 (each kernel's own)


def _reader(form: Any) -> Any:
    own = numba.typeof(_example(form))

    def read(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], context.get_value_type(own).as_pointer())
            return builder.load(pointer, align=1)

        return own(address), emit

    return instruction(read)


def _example(form: Any) -> Any:
    return (
        form(*map(_example, get_type_hints(form).values())) if issubclass(form, tuple) else form()
    )


def _leaves(values: tuple[Any, ...]) -> list[Any]:
    leaves: list[Any] = []
    for value in values:
        leaves += value if isinstance(value, tuple) else (value,)
    return leaves


@functools.cache
def _digest() -> str:
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.blake2b(b"".join(sources), digest_size=6).hexdigest()
