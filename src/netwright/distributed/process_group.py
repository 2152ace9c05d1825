"""The collectives of torch.distributed: all-reduce, all-gather, broadcast and barrier."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from netwright.findings import (
    Finding,
    FindingsError,
    TrainingFault,
    emit,
    finding,
    is_shared,
    listing,
    mark_shared,
    redirect_findings,
    tee_findings,
)

T = TypeVar("T")
_BUCKET_VALUES = 2**22
"""Tensors are joined into buckets of about this many values, each all-reduced in one call."""


class ProcessGroup:
    """Workers that communicate. Each has to make the same calls in the same order.

    `group` is torch.distributed's process group, and `timeout` is in seconds. Without a group this
    stands for a single worker, and sends nothing.
    """

    def __init__(self, group: Any = None, timeout: float = 0.0) -> None:
        self._group = group
        self._timeout = timeout
        self._after_all_reduce: Callable[[], None] | None = None
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    @classmethod
    @functools.cache
    def of(
        cls, partition: tuple[range, ...], backend: str, timeout: float, purpose: str = ""
    ) -> "ProcessGroup":
        """Split the workers into groups of these ranks, and return the group of this worker.

        Each `purpose` gets connections of its own, whose collectives queue behind no others.
        """
        if len(partition[0]) == 1:
            return cls()
        with detecting_lost_workers(timeout):
            group, _ = dist.new_subgroups_by_enumeration(
                list(map(list, partition)), timedelta(seconds=timeout), backend
            )
        return cls(group, timeout)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, x: Tensor) -> Tensor:
        """All-reduce a tensor: return the sum over the workers, bit for bit the same on each.

        The result is a new tensor. Half precision is added in fp32.
        """
        wide = torch.promote_types(x.dtype, torch.float32)
        total = x.detach().to(wide, memory_format=torch.contiguous_format, copy=True)
        self._collective(dist.all_reduce, total)
        if self._after_all_reduce:
            self._after_all_reduce()
        return total.to(x.dtype)

    @contextmanager
    def after_each_all_reduce(self, callback: Callable[[], None]) -> Iterator[None]:
        """Have `all_reduce` end with a call of `callback`, within this block."""
        self._after_all_reduce = callback
        try:
            yield
        finally:
            self._after_all_reduce = None

    def start_all_reduce(self, x: Tensor) -> Callable[[], None]:
        """Start to all-reduce a contiguous tensor in place, and return a function that waits.

        The tensor must be left alone until that function has returned.
        """
        work = self._collective(dist.all_reduce, x, async_op=True)

        def wait() -> None:
            if work is not None:
                with detecting_lost_workers(self._timeout):
                    work.wait()

        return wait

    def all_reduce_bucketed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """All-reduce many tensors, such as a replica's weights, in buckets.

        The tensors have to be dense and of one dtype. Each sum has the strides of its tensor.
        """
        if self._group is None:
            return list(tensors)
        totals = []
        ends = itertools.accumulate(x.numel() for x in tensors)
        pairs = zip(ends, tensors, strict=True)
        for _, bucket in itertools.groupby(pairs, lambda pair: pair[0] // _BUCKET_VALUES):
            members = [x.detach() for _, x in bucket]
            flat = torch.cat([_flat_view(x) for x in members])
            self._collective(dist.all_reduce, flat)
            for x, part in zip(members, flat.split([x.numel() for x in members]), strict=True):
                totals.append(part.as_strided(x.shape, x.stride()))
        return totals

    def all_gather(self, x: Tensor, sizes: Sequence[int] | None = None, axis: int = 0) -> Tensor:
        """All-gather the workers' shards along an axis. `sizes` are their lengths, if unequal."""
        sizes = sizes or [x.shape[axis]] * self.size
        padded = x.new_zeros(max(sizes), *x.movedim(axis, 0).shape[1:])
        padded[: sizes[self.rank]] = x.detach().movedim(axis, 0)
        parts = [padded if self._group is None else torch.empty_like(padded) for _ in sizes]
        self._collective(dist.all_gather, parts, padded)
        shards = [part[:size].movedim(0, axis) for part, size in zip(parts, sizes, strict=True)]
        return torch.cat(shards, axis)

    def broadcast(self, x: Tensor, source: int = 0) -> None:
        """Broadcast a dense tensor from the rank `source`, overwriting it on the others."""
        self._collective(dist.broadcast, _flat_view(x.detach()), group_src=source)

    def all_reduce_max(self, number: int) -> int:
        """All-reduce a number: return the largest that any worker passes."""
        if self._group is None:
            return number
        largest = torch.tensor(number)
        self._collective(dist.all_reduce, largest, dist.ReduceOp.MAX)
        return int(largest)

    def barrier(self) -> None:
        """Wait until every worker has come this far."""
        self.all_reduce_max(0)  # on the CPU, whereas `dist.barrier` may pick a GPU

    def all_gather_object(self, value: T) -> list[T]:
        """Return every worker's value, in the order of their ranks."""
        values = [value] * self.size
        self._collective(dist.all_gather_object, values, value)
        return values

    def broadcast_object(self, value: T) -> T:
        """Return the value that rank 0 passes."""
        box = [value]
        self._collective(dist.broadcast_object_list, box, group_src=0)
        return box[0]

    @contextmanager
    def sharing_findings(self) -> Iterator[None]:
        """Run a block on each worker alone, and then share its findings among them.

        Within the block the collectives send nothing. After it, a note or warning of any worker is
        emitted on all, and the error of the lowest rank is raised on all.
        """
        if self._group is None:
            yield
            return
        held_back: list[Finding] = []
        emitted: list[Finding] = []
        collecting = (
            tee_findings(emitted.append)
            if self.is_rank_zero
            else redirect_findings(held_back.append)
        )
        error = None
        try:
            with self._alone(), collecting:
                yield
        except FindingsError as raised:
            error = raised
        if self.all_reduce_max(bool(held_back or error)):
            remarks, errors = zip(*self.all_gather_object((held_back, error)), strict=True)
            for remark in dict.fromkeys(itertools.chain(*remarks)):
                if remark not in emitted:
                    emit(remark)
            if any(errors):
                rank = next(rank for rank, each in enumerate(errors) if each)
                first = error if error and rank == self.rank else errors[rank]
                raise mark_shared(_with_rank(first, rank) if rank else first)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give all workers its result or its error."""
        with self.sharing_findings():
            result = [work()] if self.is_rank_zero else []
        return self.broadcast_object(result)[0]

    def is_raised_by_all(self, error: FindingsError) -> bool:
        """Return whether all workers are raising this error, so that collectives still work."""
        return self._group is None or is_shared(error)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        group = self._group
        self._group = None
        try:
            yield
        finally:
            self._group = group

    def _collective(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._group is None:
            return None
        with detecting_lost_workers(self._timeout):
            return collective(*arguments, group=self._group, **options)


@contextmanager
def detecting_lost_workers(timeout: float) -> Iterator[None]:
    """Turn the failure of a collective into a `worker-lost` fault."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rpartition("] ")[2]
        message = f"another worker has ended, or was silent for {timeout:g} s ({cause:.200})"
        fix = "see that worker's own messages; if it was only slow, raise cluster.timeout"
        raise TrainingFault(finding("worker-lost", message, fix=fix)) from error


def on_workers(ranks: Sequence[int]) -> str:
    """Return " on workers 0, 2" for these ranks, to append to a message."""
    return f" on worker{'s' * (len(ranks) > 1)} {listing(map(str, ranks))}"


def _flat_view(x: Tensor) -> Tensor:
    """View a dense tensor as one axis, in the order of its memory."""
    return x.as_strided([x.numel()], [1])


def _with_rank(error: FindingsError, rank: int) -> FindingsError:
    error.findings = [replace(f, message=f"{f.message} (on worker {rank})") for f in error.findings]
    return error
