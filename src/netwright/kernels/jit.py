"""How the kernels are compiled, and how many threads they take."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numpy.typing import NDArray

Array = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

# OpenMP's pool is the one that PyTorch uses; two pools would fight for the cores.
if "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

# Fused multiply-adds only: the other fast-math liberties would hide a NaN.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}


def parallel(function: F) -> F:
    """A kernel whose `prange` loops are shared among the threads."""
    try:
        return cast(F, numba.njit(parallel=True, cache=True, **_OPTIONS)(function))
    except RuntimeError:  # no folder for the cache can be written
        return cast(F, numba.njit(parallel=True, **_OPTIONS)(function))


def serial(function: F) -> F:
    """A part of a kernel, compiled and cached along with it."""
    return cast(F, numba.njit(**_OPTIONS)(function))


def inner(function: F) -> F:
    """A part of a hot loop. It is inlined, allocates nothing, and so counts no references."""
    return cast(F, numba.njit(_nrt=False, forceinline=True, **_OPTIONS)(function))


def cpu_features() -> set[str]:
    """Those that Numba compiles for."""
    stated = numba.config.CPU_FEATURES
    features = numba.core.codegen.get_host_cpu_features() if stated is None else stated
    return {name[1:] for name in features.split(",") if name.startswith("+")}


def set_threads(count: int) -> None:
    numba.set_num_threads(max(1, min(count, numba.config.NUMBA_NUM_THREADS)))


@serial
def share(part: Any, parts: int, count: int) -> range:
    """One of several nearly equal runs of `range(count)`."""
    return range(part * count // parts, (part + 1) * count // parts)
