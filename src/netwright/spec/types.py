"""The small types that specs share, and their short forms in a job file."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, ValidationError, WrapValidator

Array = NDArray[Any]
Arrays = dict[str, Array]
Shape = tuple[int, ...]

Phase = Literal["train", "val", "test"]
PHASES: tuple[Phase, ...] = get_args(Phase)

Count = Annotated[int, Field(gt=0, lt=2**63)]
Natural = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]

FLOAT32_MAX = float(np.finfo(np.float32).max)


def _listed(times: int) -> Callable[[Any], Any]:
    """Return a validator that turns a single value into a list of this many."""
    return lambda value: value if isinstance(value, list | tuple) else [value] * times


T = TypeVar("T")
Many = Annotated[tuple[T, ...], BeforeValidator(_listed(1))]
"""A list; a single value stands for a list of one."""
Pair = Annotated[tuple[T, T], BeforeValidator(_listed(2))]
"""Height and width; a single value stands for both."""

QUIRK = object()
Quirk = Annotated[T, QUIRK]
"""A field that exists only to reproduce another framework's behaviour or files. The readers set it,
and the reference pages fold it away."""


def either(forms: str) -> WrapValidator:
    """Return a validator that gives one plain message for a union, and not one for each member."""

    def check(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {forms}, but is {value!r:.60}") from None

    return WrapValidator(check)


def shape_text(shape: Shape) -> str:
    """Format a shape for a message, as in `1x3x224x224`."""
    return "x".join(map(str, shape)) or "scalar"
