"""An axis that a team divides, and the differentiable ways from its parts to the whole.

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
    process_group: ProcessGroup
    sizes: tuple[int, ...]
    """Of each worker's part."""
    axis: int = 0

    @classmethod
    def of(
        cls, process_group: ProcessGroup, total: int, axis: int = 0, among: int | None = None
    ) -> Self:
        """As evenly as can be; `among` leaves the later workers nothing."""
        each, rest = divmod(total, among := among or process_group.size)
        sizes = (each + (rank < rest) if rank < among else 0 for rank in range(process_group.size))
        return cls(process_group, tuple(sizes), axis)

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def own(self) -> range:
        return self.part_of(self.process_group.rank)

    @property
    def fraction(self) -> float:
        return len(self.own) / self.total

    def part_of(self, rank: int) -> range:
        return range(start := sum(self.sizes[:rank]), start + self.sizes[rank])

    def cut(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.axis, self.own.start, len(self.own))

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.process_group.sum(x)

    def joined(self, part: Tensor) -> Tensor:
        whole: Tensor = _Joined.apply(part, self)  # type: ignore[no-untyped-call]
        return whole

    def mean(self, own: Tensor) -> Tensor:
        """That over the whole batch, from that over this part."""
        return (
            Shard.of(self.process_group, self.process_group.size)
            .joined(own[None] * self.fraction)
            .sum(0)
        )

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the whole batch, from those of this part.

        The backward pass is one `process_group.sum` of the two results' gradients, stacked.
        """
        both: tuple[Tensor, Tensor] = _Moments.apply(mean, variance, self)  # type: ignore[no-untyped-call]
        return both


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, share: Shard) -> Tensor:
        ctx.share = share
        return share.process_group.joined(part, share.sizes, share.axis)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.share.cut(ctx.share.process_group.sum(dy)), None


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor, share: Shard) -> tuple[Tensor, Tensor]:
        means, variances = share.process_group.joined(torch.stack([mean, variance])[None]).unbind(1)
        fractions = means.new_tensor(share.sizes)[:, None] / share.total
        whole = (fractions * means).sum(0)
        ctx.share, ctx.offset = share, mean - whole
        return whole, (fractions * (variances + (means - whole).square())).sum(0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        d_mean, d_variance = ctx.share.fraction * ctx.share.process_group.sum(
            torch.stack(gradients)
        )
        return d_mean + 2 * ctx.offset * d_variance, d_variance, None
