"""Workers that make each call together, over torch.distributed."""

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
    listening,
    mark_shared,
    overhearing,
)

T = TypeVar("T")
_BUCKET = 2**22
"""The values that are sent at once, if they are of several tensors."""


class ProcessGroup:
    """Each worker has to make the same calls in the same order. The first one is the chief.

    A team without a process group is one worker, and sends nothing.
    """

    def __init__(self, group: Any = None, seconds: float = 0.0) -> None:
        self._group, self._seconds = group, seconds
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    @classmethod
    @functools.cache
    def of(cls, teams: tuple[range, ...], backend: str, seconds: float) -> "ProcessGroup":
        """This worker's, where all of them are divided into teams of these ranks."""
        if len(teams[0]) == 1:
            return cls()
        with keeping_contact(seconds):
            group, _ = dist.new_subgroups_by_enumeration(
                list(map(list, teams)), timedelta(seconds=seconds), backend
            )
        return cls(group, seconds)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def sum(self, x: Tensor) -> Tensor:
        """A new tensor, with the same bits on each worker. Halves are added in fp32."""
        wide = torch.promote_types(x.dtype, torch.float32)
        total = x.detach().to(wide, memory_format=torch.contiguous_format, copy=True)
        self._send(dist.all_reduce, total)
        return total.to(x.dtype)

    def sums(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Of dense tensors of one type, each in its own layout."""
        if self._group is None:
            return list(tensors)
        totals = []
        ends = itertools.accumulate(x.numel() for x in tensors)
        pairs = zip(ends, tensors, strict=True)
        for _, bucket in itertools.groupby(pairs, lambda pair: pair[0] // _BUCKET):
            own = [x.detach() for _, x in bucket]
            self._send(dist.all_reduce, flat := torch.cat(list(map(_in_memory_order, own))))
            for x, part in zip(own, flat.split([x.numel() for x in own]), strict=True):
                totals.append(part.as_strided(x.shape, x.stride()))
        return totals

    def joined(self, x: Tensor, sizes: Sequence[int] | None = None, axis: int = 0) -> Tensor:
        """Each worker's part, side by side. `sizes` are their lengths, where those differ."""
        sizes = sizes or [x.shape[axis]] * self.size
        padded = x.new_zeros(max(sizes), *x.movedim(axis, 0).shape[1:])
        padded[: sizes[self.rank]] = x.detach().movedim(axis, 0)
        parts = [padded if self._group is None else torch.empty_like(padded) for _ in sizes]
        self._send(dist.all_gather, parts, padded)
        cut = (part[:size].movedim(0, axis) for part, size in zip(parts, sizes, strict=True))
        return torch.cat(list(cut), axis)

    def spread(self, x: Tensor, source: int = 0) -> None:
        """Overwrite a dense tensor with that of one worker."""
        self._send(dist.broadcast, _in_memory_order(x.detach()), group_src=source)

    def most(self, number: int) -> int:
        if self._group is None:
            return number
        self._send(dist.all_reduce, largest := torch.tensor(number), dist.ReduceOp.MAX)
        return int(largest)

    def all_gather_object(self, thing: T) -> list[T]:
        things = [thing] * self.size
        self._send(dist.all_gather_object, things, thing)
        return things

    def broadcast_object(self, thing: T) -> T:
        self._send(dist.broadcast_object_list, box := [thing], group_src=0)
        return box[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that each does alone. A finding of any is told, or raised, as that of all."""
        if self._group is None:
            yield
            return
        said: list[Finding] = []
        told: list[Finding] = []
        hearing = overhearing(told.append) if self.is_rank_zero else listening(said.append)
        error = None
        try:
            with self._alone(), hearing:
                yield
        except FindingsError as own:
            error = own
        if self.most(bool(said or error)):
            remarks, errors = zip(*self.all_gather_object((said, error)), strict=True)
            for remark in dict.fromkeys(itertools.chain(*remarks)):
                if remark not in told:
                    emit(remark)
            if any(errors):
                rank = next(rank for rank, each in enumerate(errors) if each)
                first = error if error and rank == self.rank else errors[rank]
                raise mark_shared(_naming(first, rank) if rank else first)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Its result, or its error, for all. Meanwhile the chief is a team of one."""
        with self.together():
            result = [work()] if self.is_rank_zero else []
        return self.broadcast_object(result)[0]

    def all_have(self, error: FindingsError) -> bool:
        """Whether the others are raising it too, so that calls can still be made together."""
        return self._group is None or is_shared(error)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        group, self._group = self._group, None
        try:
            yield
        finally:
            self._group = group

    def _send(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        if self._group is not None:
            with keeping_contact(self._seconds):
                collective(*arguments, group=self._group, **options)


@contextmanager
def keeping_contact(seconds: float) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rpartition("] ")[2]
        message = f"another worker has ended, or was silent for {seconds:g} s ({cause:.200})"
        fix = "see that worker's own messages; if it was only slow, raise cluster.timeout"
        raise TrainingFault(finding("worker-lost", message, fix=fix)) from error


def _in_memory_order(x: Tensor) -> Tensor:
    return x.as_strided([x.numel()], [1])


def _naming(error: FindingsError, rank: int) -> FindingsError:
    error.findings = [replace(f, message=f"{f.message} (on worker {rank})") for f in error.findings]
    return error
