"""Launching a kernel's jobs on the thread pool, with dynamic scheduling.

A kernel compiles to a C function of its arguments, a job number and a scratch buffer. Each thread
runs the same worker loop, which claims the next jobs from an atomic counter. No job's result
depends on which thread ran it, and launches from different threads share nothing.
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

from netwright.kernels import jit, thread_pool
from netwright.kernels.jit import Array, inlined, instruction

A = TypeVar("A", bound=tuple[Any, ...])
UNBOUND = -(2**63)
"""A placeholder for an address that is supplied at each call. See `Kernel.bound`."""
_WORD = ir.IntType(64)
_THREE_WORDS = types.void(types.int64, types.int64, types.int64)
_CLAIMS_PER_THREAD = 24
"""With more claims, small jobs would contend for the same cache lines."""
_CACHE_LINE = 64
"""The size of a cache line in bytes."""
_COUNTER = bytes(_CACHE_LINE)
"""The claim counter at the start of a launch's context, padded to a cache line of its own."""


@instruction
def call(typing: Any, address: Any, words: Any) -> Any:
    """Call the C function at an address with a tuple of 64-bit numbers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        operands = cgutils.unpack_tuple(builder, arguments[1])
        function_type = ir.FunctionType(ir.VoidType(), [_WORD] * len(operands))
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), operands)

    return types.none(address, words), emit


@instruction
def _claim(typing: Any, address: Any) -> Any:
    """Increment the counter at an address atomically, and return its old value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], _WORD.as_pointer())
        return builder.atomic_rmw("add", counter, _WORD(1), "monotonic")

    return types.int64(address), emit


class _Launch(NamedTuple):
    """The header of a launch's context, between the counter and the kernel's arguments."""

    function: int
    jobs: int
    grain: int
    """The number of jobs in one claim."""
    scratch: int
    scratch_stride: int
    """The distance in bytes from one thread's scratch buffer to the next."""


_LAUNCH = struct.Struct("q" * len(_Launch._fields))
_ARGUMENTS_AT = _CACHE_LINE + _LAUNCH.size


def _take_jobs(thread: int, stop: int, context: int) -> None:
    """Run jobs until none is left, on the scratch buffer that has the number `thread`."""
    launch = _read_launch(context + _CACHE_LINE)
    scratch = launch.scratch + thread * launch.scratch_stride
    first = _claim(context) * launch.grain
    while first < launch.jobs:
        for job in range(first, min(first + launch.grain, launch.jobs)):
            call(launch.function, (context + _ARGUMENTS_AT, job, scratch))
        first = _claim(context) * launch.grain


@functools.cache
def _worker() -> Any:
    return jit.c_function(_take_jobs, _THREE_WORDS)


class _ScratchBuffers(threading.local):
    """Thread-local scratch buffers, one for each purpose, which only ever grow."""

    def __init__(self) -> None:
        self._arrays: dict[str, tuple[Array, int]] = {}

    def take(self, purpose: str, floats: int) -> int:
        """Return the address of an aligned buffer, valid until `purpose` is taken again."""
        if purpose not in self._arrays or len(self._arrays[purpose][0]) < floats + _CACHE_LINE:
            self._arrays.pop(purpose, None)
            array = np.empty(floats + _CACHE_LINE, np.float32)
            self._arrays[purpose] = array, jit.round_up(array.ctypes.data, _CACHE_LINE)
        return self._arrays[purpose][1]


scratch_buffers = _ScratchBuffers()


class Kernel(Generic[A]):
    """A decorator that makes a parallel kernel of `work(args, job, scratch)`.

    `args` is a named tuple of ints and floats, or of flat named tuples of those. `scratch` is the
    address of the running thread's scratch buffer. The kernel is compiled at its first launch.
    """

    def __init__(self, work: Callable[[A, int, int], None]) -> None:
        self._work = work
        self._args_type = next(iter(get_type_hints(work).values()))

    def __call__(self, arguments: A, jobs: int, scratch: int = 0) -> None:
        """Run all jobs and wait for them. `scratch` is the number of floats that a job needs."""
        self._run(_leaves(arguments), jobs, jit.round_up(scratch, _CACHE_LINE))

    def bound(self, arguments: A, jobs: int, scratch: int = 0) -> Callable[..., None]:
        """Return a launcher that takes only the arguments that are `UNBOUND`, in order.

        This is for launches that repeat. After a kernel has swept the caches, Python needs longer
        to rebuild the arguments than a small layer needs to run.
        """
        leaves = _leaves(arguments)
        scratch = jit.round_up(scratch, _CACHE_LINE)
        unbound = [i for i, leaf in enumerate(leaves) if leaf == UNBOUND]

        def run(*values: int) -> None:
            filled = leaves.copy()
            for i, value in zip(unbound, values, strict=True):
                filled[i] = value
            self._run(filled, jobs, scratch)

        return run

    def _run(self, leaves: list[Any], jobs: int, scratch: int) -> None:
        threads = max(min(thread_pool.num_threads(), jobs), 1)
        start = scratch_buffers.take("threads", threads * scratch) if scratch else 0
        compiled = self._compiled
        worker = _worker()
        grain = max(jobs // (_CLAIMS_PER_THREAD * threads), 1)
        launch = _LAUNCH.pack(compiled.address, jobs, grain, start, 4 * scratch)
        thread_pool.parallel_for(worker.address, threads, _COUNTER + launch + self._pack(*leaves))

    @functools.cached_property
    def _pack(self) -> Callable[..., bytes]:
        codes = ("d" if isinstance(x, float) else "q" for x in _leaves(_example(self._args_type)))
        return struct.Struct("".join(codes)).pack

    @functools.cached_property
    def _compiled(self) -> Any:
        names = {
            "_work": inlined(self._work),
            "_read": _reader(self._args_type),
            "__name__": __name__,
        }
        entry = python_types.FunctionType(_entry.__code__, names)
        # Numba's cache goes by this name and this file, and would not see a change in the others.
        entry.__qualname__ = f"{self._work.__module__}.{self._work.__name__}.{_digest()}"
        return jit.c_function(entry, _THREE_WORDS)


def _entry(address: int, job: int, scratch: int) -> None:
    """The template of a kernel's C entry point. Each kernel copies it with globals of its own."""
    _work(_read(address), job, scratch)  # type: ignore[name-defined]  # noqa: F821 (set per kernel)


def _reader(args_type: Any) -> Any:
    """Return an intrinsic that loads a named tuple of this type from an address."""
    numba_type = numba.typeof(_example(args_type))

    def read(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(
                arguments[0], context.get_value_type(numba_type).as_pointer()
            )
            return builder.load(pointer, align=1)

        return numba_type(address), emit

    return instruction(read)


def _example(args_type: Any) -> Any:
    """Return an instance of an argument type, filled with zeros."""
    if not issubclass(args_type, tuple):
        return args_type()
    return args_type(*map(_example, get_type_hints(args_type).values()))


_read_launch = _reader(_Launch)


def _leaves(values: tuple[Any, ...]) -> list[Any]:
    """Flatten one level of nested tuples."""
    leaves: list[Any] = []
    for value in values:
        leaves += value if isinstance(value, tuple) else (value,)
    return leaves


@functools.cache
def _digest() -> str:
    """Return a hash of all the kernels' sources, so that any edit invalidates the disk cache."""
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.blake2b(b"".join(sources), digest_size=6).hexdigest()
