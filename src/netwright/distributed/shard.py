"""An axis that is sharded over a process group, with differentiable collectives along it.

The workers' losses add up to the true one. So the true gradient of a value that each has whole is
the sum of theirs, and each backward pass here is the plain adjoint of its forward pass.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from netwright.distributed.process_group import ProcessGroup


@dataclass(frozen=True)
class Shard:
    """This worker's part of an axis that is split over a process group."""

    process_group: ProcessGroup
    sizes: tuple[int, ...]
    """The length of each worker's shard, by rank."""
    axis: int = 0

    @classmethod
    def of(
        cls, process_group: ProcessGroup, total: int, axis: int = 0, among: int | None = None
    ) -> Self:
        """Split an axis of length `total` as evenly as possible, over the first `among` ranks."""
        among = among or process_group.size
        each, rest = divmod(total, among)
        sizes = (each + (rank < rest) if rank < among else 0 for rank in range(process_group.size))
        return cls(process_group, tuple(sizes), axis)

    @property
    def total(self) -> int:
        """The length of the whole axis."""
        return sum(self.sizes)

    @property
    def indices(self) -> range:
        """The indices of this worker's shard."""
        return self.indices_of(self.process_group.rank)

    @property
    def fraction(self) -> float:
        """The fraction of the axis that this worker has."""
        return len(self.indices) / self.total

    def indices_of(self, rank: int) -> range:
        """Return the indices of a rank's shard."""
        start = sum(self.sizes[:rank])
        return range(start, start + self.sizes[rank])

    def cut(self, whole: Tensor) -> Tensor:
        """Return this worker's shard of a whole tensor, as a view."""
        return whole.narrow(self.axis, self.indices.start, len(self.indices))

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of a tensor over the workers. It is not differentiable."""
        return self.process_group.all_reduce(x)

    def all_gather(self, part: Tensor) -> Tensor:
        """All-gather the workers' shards into the whole tensor, differentiably."""
        whole: Tensor = _AllGather.apply(part, self)  # type: ignore[no-untyped-call]
        return whole

    def mean(self, local: Tensor) -> Tensor:
        """Return the mean over the whole batch, given the mean over this worker's shard."""
        by_worker = Shard.of(self.process_group, self.process_group.size)
        return by_worker.all_gather(local[None] * self.fraction).sum(0)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of the whole batch, given those of this worker's shard.

        The backward pass is one all-reduce of the two results' gradients, stacked.
        """
        both: tuple[Tensor, Tensor] = _Moments.apply(mean, variance, self)  # type: ignore[no-untyped-call]
        return both


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, shard: Shard) -> Tensor:
        ctx.shard = shard
        return shard.process_group.all_gather(part, shard.sizes, shard.axis)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.shard.cut(ctx.shard.all_reduce(dy)), None


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
        local = torch.stack([mean, variance])[None]  # 1 x 2 x channels
        means, variances = shard.process_group.all_gather(local).unbind(1)
        fractions = means.new_tensor(shard.sizes)[:, None] / shard.total
        whole = (fractions * means).sum(0)
        ctx.shard = shard
        ctx.offset = mean - whole
        return whole, (fractions * (variances + (means - whole).square())).sum(0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        d_mean, d_variance = ctx.shard.fraction * ctx.shard.all_reduce(torch.stack(gradients))
        return d_mean + 2 * ctx.offset * d_variance, d_variance, None
