"""Kernels whose jobs are shared among the threads.

A kernel is a plain C function of its arguments, a job's number and a thread's. One loop serves
them all, which each of the pool's threads runs. It claims the next jobs when it is free, and no
job's result depends on who ran it. A call shares nothing with the calls of other threads.
"""

import functools
import hashlib
import struct
import threading
import types as python_types
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from netwright.kernels import jit, pool
from netwright.kernels.jit import Array, inner, instruction

A = TypeVar("A", bound=tuple[Any, ...])
LATER = -(2**63)
"""Stands for an address that is given at each call."""
_WORD = ir.IntType(64)
_THREE_WORDS = types.void(types.int64, types.int64, types.int64)
_CLAIMS = 24
"""For each thread. With more, small jobs would fight over the same lines of the cache."""
_LINE = 64
"""Bytes in a line of the cache."""
_COUNTER = bytes(_LINE)
"""The count of claims that starts a call's context, a line away from what is only read."""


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


class _Launch(NamedTuple):
    """What follows the counter in a call's context. The kernel's arguments follow this."""

    function: int
    jobs: int
    run: int
    """The jobs of one claim."""
    room: int
    room_step: int
    """The bytes from one thread's room to the next."""


_LAUNCH = struct.Struct("q" * len(_Launch._fields))
_ARGUMENTS_AT = _LINE + _LAUNCH.size


def _take_jobs(thread: int, stop: int, context: int) -> None:
    """Run jobs until none is left. The pool's part, from `thread` to `stop`, names a room."""
    launch = _read_launch(context + _LINE)
    room = launch.room + thread * launch.room_step
    first = _claim(context) * launch.run
    while first < launch.jobs:
        for job in range(first, min(first + launch.run, launch.jobs)):
            call(launch.function, (context + _ARGUMENTS_AT, job, room))
        first = _claim(context) * launch.run


@functools.cache
def _worker() -> Any:
    return jit.c_function(_take_jobs, _THREE_WORDS)


class _Rooms(threading.local):
    """Memory that a thread reuses from call to call: for each purpose, the most it has needed."""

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
        places = [location for location, leaf in enumerate(leaves) if leaf == LATER]

        def run(*values: int) -> None:
            own = leaves.copy()
            for location, value in zip(places, values, strict=True):
                own[location] = value
            self._run(own, jobs, room)

        return run

    def _run(self, leaves: list[Any], jobs: int, room: int) -> None:
        threads = max(min(pool.size(), jobs), 1)
        start = rooms.take("threads", threads * room) if room else 0
        compiled, worker = self._compiled, _worker()
        run = max(jobs // (_CLAIMS * threads), 1)
        launch = _LAUNCH.pack(compiled.address, jobs, run, start, 4 * room)
        pool.run(worker.address, threads, _COUNTER + launch + self._pack(*leaves))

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
        return jit.c_function(entry, _THREE_WORDS)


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


_read_launch = _reader(_Launch)


def _leaves(values: tuple[Any, ...]) -> list[Any]:
    leaves: list[Any] = []
    for value in values:
        leaves += value if isinstance(value, tuple) else (value,)
    return leaves


@functools.cache
def _digest() -> str:
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.blake2b(b"".join(sources), digest_size=6).hexdigest()
