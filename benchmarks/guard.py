"""Time the guard, as a share of a training step.

    python benchmarks/guard.py [NET...] [--seconds S] [--device cuda]

One trainer takes steps with and without the guard in turn, on a random batch in memory and at a
rate of 0, so that all steps are alike. Without it, a step still reads its loss. The difference is
the median over all pairs. As that is smaller than the noise of a busy machine, the time within
the guard is given too: the mean over the guarded steps, which counts its occasional work.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from training import NETS, random_batch

import netwright
from netwright.run.guard import Guard, GuardState, Passed, Step


class Switch:
    """Stands in for a learner's guard."""

    def __init__(self, guard: Guard, now: Callable[[], float]) -> None:
        self._guard, self._now = guard, now
        self.is_on = True
        self.within: list[float] = []

    def run(self, step: Step, state: GuardState) -> Passed:
        if not self.is_on:
            outcome = step.compute(step.during, 1.0)
            return Passed(outcome, outcome.loss.item(), state, [])
        computing = 0.0

        def compute(*arguments: Any) -> Any:
            nonlocal computing
            start, outcome = self._now(), step.compute(*arguments)
            computing += self._now() - start
            return outcome

        timed = step._replace(compute=compute)
        start, passed = self._now(), self._guard.run(timed, state)
        self.within.append(self._now() - start - computing)
        return passed


def measure(name: str, seconds: float, device: str) -> tuple[float, float, float]:
    """In milliseconds: a step without the guard, what it adds, and the time within it."""

    def now() -> float:
        if device != "cpu":
            torch.cuda.synchronize()
        return 1000 * time.perf_counter()

    trainer = netwright.Trainer(NETS / f"{name}.yaml", settings={"solver.lr": 0}, device=device)
    learner, batch = trainer._training().learner, random_batch(name)
    learner.guard = switch = Switch(learner.guard, now)
    for _ in range(2):  # to compile and warm up
        trainer.step(batch)
    switch.within.clear()
    times: dict[bool, list[float]] = {False: [], True: []}
    while sum(map(sum, times.values())) < 1000 * seconds or len(switch.within) < 4:
        for switch.is_on in (False, True, True, False):
            start = now()
            trainer.step(batch)
            times[switch.is_on].append(now() - start)
    added = (on - off for on, off in zip(times[True], times[False], strict=True))
    return statistics.median(times[False]), statistics.median(added), statistics.mean(switch.within)


def main() -> None:
    names = [path.stem for path in sorted(NETS.glob("*.yaml"))]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nets", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--seconds", type=float, default=20, help="for each net")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    print(f"PyTorch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    print("| net | step without, ms | difference | within the guard, ms | share |")
    print("|---|--:|--:|--:|--:|")
    for name in options.nets:
        step, added, within = measure(name, options.seconds, options.device)
        cells = f"{step:.1f} | {added / step:+.1%} | {within:.3f} | {within / step:.1%}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
