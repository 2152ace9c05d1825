"""Numba's compiler options, as the decorators that the kernels use."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

Array = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

# Fused multiply-adds only: the other fast-math liberties would hide a NaN.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}
_HELPER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def outlined(function: F) -> F:
    """Compile a helper as `inlined` does, for one that is too large to copy into each caller."""
    return cast(F, numba.njit(_nrt=False, **_HELPER_OPTIONS)(function))


def inlined(function: F) -> F:
    """Compile a helper of a hot loop, which is always inlined and cannot allocate or refcount."""
    return cast(F, numba.njit(_nrt=False, forceinline=True, **_HELPER_OPTIONS)(function))


def c_function(function: Callable[..., None], signature: Any) -> Any:
    """Compile a C-callable function now, or load it from the cache. The result has an `address`."""
    options = {"fastmath": _OPTIONS["fastmath"], "error_model": "numpy"}
    try:
        return numba.cfunc(signature, cache=True, **options)(function)
    except RuntimeError:  # no folder for the cache can be written
        return numba.cfunc(signature, **options)(function)


def instruction(typer: Callable[..., Any]) -> Any:
    """Define a Numba intrinsic. `typer` maps argument types to a signature and an emitter."""
    return intrinsic(prefer_literal=True)(typer)


@functools.cache
def cpu_features() -> set[str]:
    """Return the names of the CPU features that Numba compiles for, such as "avx2"."""
    configured = numba.config.CPU_FEATURES
    features = numba.core.codegen.get_host_cpu_features() if configured is None else configured
    return {name[1:] for name in features.split(",") if name.startswith("+")}


@register_jitable(forceinline=True, _nrt=False)  # type: ignore[untyped-decorator]
def ceil_div(count: int, size: int) -> int:
    """Return `ceil(count / size)`, in Python or in compiled code."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
