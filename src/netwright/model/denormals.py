"""Flushing the weights that would slow inference down."""

import numpy as np

from netwright.spec.types import Array

_NEGLIGIBLE = 1e-18
"""A weight below this fraction of its tensor's largest gives denormal products, which are slow."""
_BLOCK = 1 << 16
"""How many weights are searched for those at a time, so that the search stays in the cache."""


def without_denormals(weights: Array) -> Array:
    """Return the weights with the negligible ones set to 0. Most have none, and are not copied."""
    largest = max(weights.max(), -weights.min())
    limit = _NEGLIGIBLE * largest if np.isfinite(largest) else 0
    values = weights.reshape(-1)
    blocks = (np.abs(values[at : at + _BLOCK]) for at in range(0, len(values), _BLOCK))
    if not any(((sizes > 0) & (sizes < limit)).any() for sizes in blocks):
        return weights
    return np.where(np.abs(weights) < limit, np.float32(0), weights)
