"""Memory that an engine keeps from pass to pass, for arenas and for what its kernels return.

The allocator would give large blocks back to the system, and faulting their pages in anew can take
longer than the arithmetic on them.
"""

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from netwright.kernels.jit.memory import aligned
from netwright.spec.types import Array

_SMALL = 16_384
"""The allocator itself reuses a block of fewer floats than this."""
_MOST_WASTE = 2
"""A block serves requests down to this fraction of its size."""


class MemoryPool:
    """Lends blocks of floats. Each comes back once nothing refers to it, so threads can share them.

    When no block fits, the idle ones that the current pass has not used are let go. So the pool
    holds about as much as one pass needs. A pickled or copied pool is empty.
    """

    def __init__(self) -> None:
        self._idle: dict[int, tuple[Array, int]] = {}
        """Each block with the pass that last took it. Taking is one `pop`, which needs no lock."""
        self._pass = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return MemoryPool, ()

    def start_pass(self) -> None:
        self._pass += 1

    def take(self, size: int) -> Array:
        """Return `size` uninitialised floats that start at a cache line."""
        if size < _SMALL:
            return aligned(size)
        block = self._reuse(size)
        if block is None:
            for key, (_, last_pass) in self._idle.copy().items():
                if last_pass != self._pass:
                    self._idle.pop(key, None)
            block = aligned(size)
        # Views of this array refer to it, whereas those of a slice would refer to the block.
        lent: Array = np.frombuffer(block.data, np.float32, size)
        weakref.finalize(
            lent, self._idle.__setitem__, id(block), (block, self._pass)
        ).atexit = False
        return lent

    def tensor(self, shape: Sequence[int]) -> Tensor:
        """Return an uninitialised float32 tensor, channels-last if it has four axes."""
        return as_tensor(self.take(math.prod(shape)), shape)

    def _reuse(self, size: int) -> Array | None:
        sizes = sorted((len(block), key) for key, (block, _) in self._idle.copy().items())
        for length, key in sizes:
            if size <= length <= _MOST_WASTE * size and (entry := self._idle.pop(key, None)):
                return entry[0]
        return None


def as_tensor(floats: Array, shape: Sequence[int]) -> Tensor:
    """View some floats as a tensor, which is channels-last if it has four axes."""
    if len(shape) != 4:
        return torch.from_numpy(floats.reshape(shape))
    return torch.from_numpy(floats.reshape(shape[0], *shape[2:], -1).transpose(0, 3, 1, 2))
