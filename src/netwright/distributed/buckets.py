"""Flat buffers of gradients, which are all-reduced in the background as they fill up."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from netwright.distributed.rendezvous import Topology
from netwright.findings import TrainingFault

BUCKET_SIZE = 2**20
"""A bucket is closed once it has this many weights. A tensor is never split."""


class GradientBuckets:
    """The buckets for the gradients of some weights, which are given in the order of the layers.

    The buckets are filled from the last weight to the first, and are always started in that order.
    Their layout follows from the shapes alone, so a resumed run adds in the same order.
    """

    def __init__(self, weights: Mapping[str, Tensor], topology: Topology) -> None:
        self._topology = topology
        self.size = BUCKET_SIZE if weights else None
        """The number of weights in a bucket, or None if there is nothing to send."""
        self.gradients: dict[str, Tensor] = {}
        """Each weight's view of its bucket, in its own layout. The next pass overwrites it."""
        self._members = list(_bucket_members(weights))
        self._buffers: list[Tensor] = []
        for names in self._members:
            sizes = [weights[name].numel() for name in names]
            self._buffers.append(weights[names[0]].new_empty(sum(sizes)))
            for name, part in zip(names, self._buffers[-1].split(sizes), strict=True):
                self.gradients[name] = part.as_strided(weights[name].shape, weights[name].stride())
        self._ready: set[str] = set()
        self._started = 0
        self._blocking_left = 0.0
        self._waits: deque[Callable[[], None]] = deque()
        self._extremes: list[Tensor] = []

    @contextmanager
    def sending(self, blocking_all_reduces: float) -> Iterator[None]:
        """Send the buckets during a backward pass, in which every gradient has to be marked ready.

        `blocking_all_reduces` is an upper bound on the number that the pass makes in the group.
        While any may follow, a bucket starts only right after one, if it is ready on all workers.
        So all workers interleave the two kinds alike. Otherwise NCCL could deadlock, and a worker
        that fails could be left with a bucket which the others never start.
        """
        self.wait()  # an interrupted pass may have left some buckets under way
        self._ready.clear()
        self._extremes.clear()
        self._started = 0
        self._blocking_left = blocking_all_reduces
        try:
            with self._topology.group.after_each_all_reduce(self._after_blocking_all_reduce):
                yield
            self._start(len(self._buffers))
        except BaseException as error:
            with suppress(TrainingFault):
                if not self._blocking_left:  # the others may have started any number of buckets
                    self._start(len(self._buffers))
                if isinstance(error, Exception):
                    self.wait()
            raise

    def mark_ready(self, name: str) -> None:
        """Note that a gradient is in its bucket, and start the buckets that may then start."""
        self._ready.add(name)
        if not self._blocking_left:
            self._start(self._count_ready())

    def wait(self) -> None:
        """Wait until the buckets that were started hold their sums."""
        while self._waits:
            self._waits.popleft()()

    def were_finite(self) -> bool:
        """Return whether this worker's own gradients were finite, before they were summed."""
        return not self._extremes or bool(torch.stack(self._extremes).isfinite().all())

    def _after_blocking_all_reduce(self) -> None:
        self._blocking_left = max(self._blocking_left - 1, 0)
        if not self._blocking_left:
            self._start(self._count_ready())
        elif self._started < len(self._buffers) - 1:  # the last is not ready before the pass ends
            ready_on_all = -self._topology.world.all_reduce_max(-self._count_ready())
            self._start(ready_on_all)

    def _count_ready(self) -> int:
        """Return the number of buckets before the first that still lacks a gradient."""
        count = self._started
        while count < len(self._members) and self._ready.issuperset(self._members[count]):
            count += 1
        return count

    def _start(self, count: int) -> None:
        """Start those of the first `count` buckets that are not under way yet."""
        for buffer in self._buffers[self._started : count]:
            self._extremes += torch.aminmax(buffer)  # the host need not wait for a GPU here
            self._waits.append(self._topology.bucket_group.start_all_reduce(buffer))
            self._started += 1


def _bucket_members(weights: Mapping[str, Tensor]) -> Iterator[list[str]]:
    """Yield the names in each bucket, from the last weight to the first."""
    names: list[str] = []
    size = 0
    for name in reversed(list(weights)):
        names.append(name)
        size += weights[name].numel()
        if size >= BUCKET_SIZE:
            yield names
            names = []
            size = 0
    if names:
        yield names
