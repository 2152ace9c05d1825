"""Checking the arrays that a caller feeds to a net."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netwright.findings import input_error
from netwright.spec.graph import Graph, Value
from netwright.spec.types import Array, shape_text
from netwright.tasks.classes import IndexLimit

_BOX_LABEL = 5
"""The numbers in a box's label: x, y, width, height and class."""


class BadIndex(NamedTuple):
    """A label or an index that a layer has no entry for."""

    sample: int
    problem: str
    layer: str


def as_floats(name: str, values: Any) -> Array:
    """Return any array, nested list or PyTorch tensor as a float32 array."""
    try:
        on_host = values.detach().float().cpu() if hasattr(values, "detach") else values
        return np.asarray(on_host, np.float32)
    except (TypeError, ValueError) as error:
        raise input_error("bad-value", f"'{name}' is no array of numbers: {error}") from None


def checked_inputs(
    graph: Graph, inputs: Mapping[str, ArrayLike], box_limits: Mapping[Value, IndexLimit]
) -> dict[Value, Array]:
    """Return the caller's arrays by value. Samples of the right size get the net's own axes."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"expected a dict of arrays by name, not {type(inputs).__name__}")
    arrays = {}
    for name, values in inputs.items():
        value = graph.input_value(name)
        arrays[value] = array = _as_batch(value, as_floats(name, values))
        if value in box_limits and array.ndim == 3 and array.shape[2] == _BOX_LABEL:
            require_indices({value: array[..., -1]}, box_limits)
    return arrays


def require_indices(arrays: Mapping[Value, Array], limits: Mapping[Value, IndexLimit]) -> None:
    """Refuse the caller's labels, where a layer could not take them."""
    for value, array in arrays.items():
        if bad := first_bad_index(limits.get(value), array):
            message = f"sample {bad.sample} of '{value.name}' {bad.problem}"
            raise input_error("bad-label", message, layer=bad.layer)


def first_bad_index(limit: IndexLimit | None, values: ArrayLike) -> BadIndex | None:
    """Return the first sample of a batch that breaks a limit, if there is one."""
    if limit is None:
        return None
    indices = np.atleast_1d(values)
    if (position := limit.first_breach(indices.ravel())) is None:
        return None
    label = indices.flat[position]
    problem = f"has the label {label:g}, but the layer takes 0 to {limit.entries - 1}"
    return BadIndex(position // indices[0].size, problem, limit.reader.layer.shown_name)


def _as_batch(value: Value, array: Array) -> Array:
    if not value.shape:
        return array
    if not (array.ndim and array.size):
        message = f"'{value.name}' should be a batch, but is {shape_text(array.shape)}"
        raise input_error("shape-mismatch", message)
    if array.ndim != len(value.shape) and array[0].size == math.prod(value.shape[1:]):
        return array.reshape(-1, *value.shape[1:])
    return array
