"""The autograd hooks that put each gradient into its bucket during the backward pass."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from netwright.distributed.buckets import GradientBuckets
from netwright.engine.gradients import GradientAccumulator, gradients_of


class BucketAccumulator(GradientAccumulator):
    """Sums a step's gradients, and sends those that have a bucket during its last backward pass.

    The step has `batch_count` batches and the loss scale `scale`. `blocking_all_reduces` is for
    `GradientBuckets.sending`. A gradient that has a bucket must not be read before its `wait`.
    """

    def __init__(
        self, buckets: GradientBuckets, batch_count: int, scale: float, blocking_all_reduces: float
    ) -> None:
        super().__init__()
        self._buckets = buckets
        self._batches_left = batch_count
        self._divisor = batch_count * scale
        self._blocking_all_reduces = blocking_all_reduces
        self._awaited = set(buckets.gradients)
        self._graph_task: int | None = None

    def backward(self, loss: Tensor, weights: Mapping[str, Tensor]) -> None:
        self._batches_left -= 1
        if self._batches_left or not self._awaited:
            super().backward(loss, weights)
            return
        leaves = _leaf_ids(loss)
        with self._buckets.sending(self._blocking_all_reduces), ExitStack() as hooks:
            if loss.requires_grad:
                hooks.enter_context(loss.register_hook(self._note_graph_task))
            for name in self._buckets.gradients:
                if name in weights and id(weights[name]) in leaves:
                    hooks.enter_context(weights[name].register_hook(partial(self._arrive, name)))
                else:  # it will never arrive, and must not hold up the buckets behind it
                    self._finish(name, None)
            for name, gradient in gradients_of(loss, weights).items():
                if name not in self._buckets.gradients:
                    self._add(name, gradient)
            for name in list(self._awaited):
                self._finish(name, None)

    def mean(self, name: str, weight: Tensor, divisor: float) -> Tensor:
        if name in self._buckets.gradients:
            return self._buckets.gradients[name]
        return super().mean(name, weight, divisor)

    def _note_graph_task(self, gradient: Tensor) -> None:
        self._graph_task = torch._C._current_graph_task_id()

    def _arrive(self, name: str, gradient: Tensor | None) -> Tensor | None:
        """Take a gradient from autograd, and hand back the bucket's copy so that it is freed."""
        if torch._C._current_graph_task_id() != self._graph_task:
            return None  # a layer's own nested backward pass gives only a part of the gradient
        self._finish(name, gradient)
        return None if gradient is None else self._buckets.gradients[name]

    def _finish(self, name: str, last: Tensor | None) -> None:
        """Write a gradient's mean into its bucket, given the last batch's term if it has one."""
        view = self._buckets.gradients[name]
        earlier = self._sums.pop(name, None)
        if earlier is not None and last is not None:
            torch.add(earlier, last, out=view).div_(self._divisor)
        elif (only := earlier if last is None else last) is None:
            view.zero_()
        elif self._divisor == 1:
            view.copy_(only)
        else:
            torch.div(only, self._divisor, out=view)
        self._awaited.remove(name)
        self._buckets.mark_ready(name)


def _leaf_ids(loss: Tensor) -> set[int]:
    """Return the `id` of each leaf tensor that the backward pass of a loss reaches."""
    stack = [loss.grad_fn] if loss.grad_fn else []
    seen = set(stack)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                stack.append(node)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
