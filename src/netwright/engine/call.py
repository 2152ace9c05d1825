"""What a layer knows about the pass that it is part of, its random numbers included."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from netwright.engine.precision import Mixed
from netwright.spec.graph import Node


class BatchShard(Protocol):
    """One worker's samples of a batch, and the collectives that a layer needs over all of them."""

    @property
    def total(self) -> int:
        """The number of samples in the whole batch."""

    @property
    def own(self) -> range:
        """The positions of this worker's samples in it."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of a tensor over the workers."""

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of the whole batch, given those of this worker's samples."""


@dataclass
class Pass:
    """One batch going through the net."""

    training: bool = False
    seed: int = 0
    step: int = 0
    first_sample: int = 0
    """The place of the batch's first sample among all those of the step."""
    seen: int = 0
    """The samples of the steps before this one."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """New running statistics. They reach the weights only once the step is known to be sound."""
    mixed: Mixed | None = None
    """Without it, everything runs in the engine's own type."""
    shares: Mapping[Node, BatchShard] = field(default_factory=dict)
    """The nodes that get only this worker's part of the batch."""
    stride: int | None = None
    """From one batch's first sample to the next one's, where that is not the size that is fed."""


@dataclass(frozen=True)
class Call:
    """One layer's part in a pass."""

    node: Node
    context: Pass
    device: torch.device
    dtype: torch.dtype

    @property
    def training(self) -> bool:
        acts_as = self.node.layer.acts_as
        return self.context.training if acts_as is None else acts_as == "train"

    @property
    def share(self) -> BatchShard | None:
        return self.context.shares.get(self.node)

    def keep(self, role: str, statistic: Tensor) -> None:
        self.context.statistics[self.node.params[role]] = statistic.detach().to(self.dtype)

    def key(self) -> int:
        """64 bits that stand for the seed, the step and the layer."""
        text = f"{self.context.seed} {self.context.step} {self.node.layer.name}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    def uniform(self, *shape: int) -> Tensor:
        """Numbers in [0, 1), batch first: a hash of the key, the sample's place and the element's.

        So they are the same on every engine and device, and however a step is cut into batches.
        """
        first = self.context.first_sample + (self.share.own.start if self.share else 0)
        key = self.key()
        samples = torch.arange(first, first + shape[0], dtype=torch.int32, device=self.device)
        elements = torch.arange(math.prod(shape[1:]), dtype=torch.int32, device=self.device)
        rows, columns = _mixed(samples ^ _int32(key)), _mixed(elements ^ _int32(key >> 32))
        bits = _mixed(rows[:, None] + columns)
        return ((bits & 0xFFFFFF).to(self.dtype) / 2**24).reshape(shape)


def _int32(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def _mixed(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in place. The masks make the shifts logical ones."""
    x ^= (x >> 16) & 0xFFFF
    x *= _int32(0x85EBCA6B)
    x ^= (x >> 13) & 0x7FFFF
    x *= _int32(0xC2B2AE35)
    x ^= (x >> 16) & 0xFFFF
    return x
