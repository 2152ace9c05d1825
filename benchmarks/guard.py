"""The cost of the training guard.

It is smaller than the noise between two processes, so it is timed inside real steps.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from harness import NETS, Options, in_subprocess
from rows import Row, Target
from training import Batch, random_batch

import netwright

_NETS = ["lenet", "cifar10", "alexnet", "mobilenet-v2"]
"""The nets with the shortest steps, with the most weights for their work, and with many tensors."""
_SECONDS = 4


class _TimedGuard:
    """Stands in for a guard, and adds up the time in its methods."""

    def __init__(self, guard: object, now: Callable[[], float]) -> None:
        self._guard = guard
        self._now = now
        self.spent = 0.0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._guard, name)

        def timed(*arguments: Any) -> Any:
            start = self._now()
            result = method(*arguments)
            self.spent += self._now() - start
            return result

        return timed


def _step_times(name: str, batch: Batch, device: str) -> tuple[float, float]:
    """Return the time of the step with the median share for the guard, without it and with it."""

    def now() -> float:
        if device != "cpu":
            torch.cuda.synchronize()
        return 1000 * time.perf_counter()

    trainer = netwright.Trainer(NETS / f"{name}.yaml", settings={"solver.lr": 0}, device=device)
    for _ in range(2):  # to warm up
        trainer.step(batch)
    trainer.train_step.guard = guard = _TimedGuard(trainer.train_step.guard, now)
    steps = []
    end = now() + 1000 * _SECONDS
    while (start := now()) < end:
        guard.spent = 0.0
        trainer.step(batch)
        total = now() - start
        steps.append((total - guard.spent, total))
    return sorted(steps, key=lambda times: times[1] / times[0])[len(steps) // 2]


def cost(options: Options) -> Iterator[Row]:
    """Measure what the guard adds to a training step."""
    for name in filter(options.wants, _NETS):
        bare, guarded = in_subprocess(
            partial(_step_times, name, random_batch(name), options.device)
        )
        yield Row(
            f"step with the guard, {name}",
            "without it",
            guarded / bare,
            bare,
            guarded,
            target=Target(1.02),
            is_cost=True,
        )
