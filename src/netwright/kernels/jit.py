"""How the kernels are compiled."""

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
_PART = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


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


@register_jitable(forceinline=True, _nrt=False)  # type: ignore[untyped-decorator]
def parts_of(count: int, size: int) -> int:
    """How many runs of this size it takes to cover `count`."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
