"""How the kernels are compiled, and how many threads they take."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

Array = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

# OpenMP's pool is the one that PyTorch uses; two pools would fight for the cores.
if "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

# Fused multiply-adds only: the other fast-math liberties would hide a NaN.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}
_PART = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_state = threading.local()


def parallel(function: F) -> F:
    """A kernel whose `prange` loops are shared among the threads."""
    try:
        return cast(F, numba.njit(parallel=True, cache=True, **_OPTIONS)(function))
    except RuntimeError:  # no folder for the cache can be written
        return cast(F, numba.njit(parallel=True, **_OPTIONS)(function))


def serial(function: F) -> F:
    """A part of a kernel, compiled and cached along with it."""
    return cast(F, numba.njit(**_OPTIONS)(function))


def outlined(function: F) -> F:
    """As `inner`, for a part that is too large to be copied into each caller."""
    return cast(F, numba.njit(_nrt=False, **_PART)(function))


def inner(function: F) -> F:
    """A part of a hot loop. It is inlined, allocates nothing, and so counts no references."""
    return cast(F, numba.njit(_nrt=False, forceinline=True, **_PART)(function))


def c_function(function: Callable[..., None], signature: Any) -> Any:
    """Compiled at once. It has an `address`."""
    options = {"fastmath": _OPTIONS["fastmath"], "error_model": "numpy"}
    try:
        return numba.cfunc(signature, cache=True, **options)(function)
    except RuntimeError:  # no folder for the cache can be written
        return numba.cfunc(signature, **options)(function)


def instruction(typer: Callable[..., Any]) -> Any:
    """`typer` gets the arguments' types, and returns the signature and the code's emitter."""
    return intrinsic(prefer_literal=True)(typer)


@functools.cache
def cpu_features() -> set[str]:
    """Those that Numba compiles for."""
    stated = numba.config.CPU_FEATURES
    features = numba.core.codegen.get_host_cpu_features() if stated is None else stated
    return {name[1:] for name in features.split(",") if name.startswith("+")}


def set_threads(count: int) -> None:
    if count != getattr(_state, "asked", None):
        _state.asked, _state.threads = count, max(1, min(count, numba.config.NUMBA_NUM_THREADS))
        numba.set_num_threads(_state.threads)


def threads() -> int:
    return getattr(_state, "threads", 1)


@register_jitable(forceinline=True, _nrt=False)  # type: ignore[untyped-decorator]
def parts_of(count: int, size: int) -> int:
    """How many runs of this size it takes to cover `count`."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@serial
def share(part: Any, parts: int, count: int) -> range:
    """One of several nearly equal runs of `range(count)`."""
    return range(part * count // parts, (part + 1) * count // parts)
