"""Learning-rate schedules. In the formulas `t` counts steps from the end of the warm-up."""

import math
import random
from typing import ClassVar, Self

from pydantic import model_validator

from netwright.spec.document import Spec
from netwright.spec.types import Count, Many, Natural, NonNegative


def _power(base: float, exponent: float) -> float:
    """A rate that grows without bound is for the guard to explain, once it does harm."""
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return math.inf


class Schedule(Spec):
    kind: ClassVar[str]
    needs_length: ClassVar[bool] = False

    def rate(self, lr: float, t: int, length: int) -> float:
        """The rate at step `t` of `length`, where `lr` is the solver's."""
        raise NotImplementedError


class Constant(Schedule):
    """`lr` throughout."""

    kind = "constant"

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr


class Cosine(Schedule):
    """From `lr` down to `final_lr` at the job's last step, along half a cosine wave."""

    kind = "cosine"
    needs_length = True

    final_lr: NonNegative = 0.0

    def rate(self, lr: float, t: int, length: int) -> float:
        progress = min(t / max(length, 1), 1)
        return self.final_lr + (lr - self.final_lr) * (1 + math.cos(math.pi * progress)) / 2


class Linear(Schedule):
    """From `lr` to `final_lr` in a straight line, reached after `over` steps and then kept."""

    kind = "linear"

    final_lr: NonNegative = 0.0
    over: Count

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr + (self.final_lr - lr) * min(t / self.over, 1)


class Step(Schedule):
    """`lr * gamma ^ floor(t / every)`."""

    kind = "step"

    gamma: NonNegative = 0.1
    every: Count

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * _power(self.gamma, t // self.every)


class Exponential(Schedule):
    """`lr * gamma ^ (t / every)`."""

    kind = "exponential"

    gamma: NonNegative
    every: Count = 1

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * _power(self.gamma, t / self.every)


class Inverse(Schedule):
    """`lr / (1 + gamma * t) ^ power`."""

    kind = "inverse"

    gamma: NonNegative
    power: float = 1.0

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * _power(1 + self.gamma * t, -self.power)


class Polynomial(Schedule):
    """`lr * (1 - t / length) ^ power`, which reaches 0 at the job's last step."""

    kind = "polynomial"
    needs_length = True

    power: NonNegative = 1.0

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * math.pow(max(1 - t / max(length, 1), 0), self.power)


class Logistic(Schedule):
    """`lr / (1 + exp(-gamma * (t - centre)))`, which falls if `gamma` is negative."""

    kind = "logistic"

    gamma: float
    centre: Natural

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * (1 + math.tanh(self.gamma * (t - self.centre) / 2)) / 2


class Piecewise(Schedule):
    """`lr * factors[i]` for the last `i` with `steps[i] <= t`, and `lr` before the first."""

    kind = "piecewise"

    steps: Many[Natural]
    factors: Many[NonNegative]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.steps) != len(self.factors):
            raise ValueError(f"has {len(self.steps)} steps but {len(self.factors)} factors")
        return self

    def rate(self, lr: float, t: int, length: int) -> float:
        reached = [f for step, f in zip(self.steps, self.factors, strict=True) if step <= t]
        return lr * (reached[-1] if reached else 1)


class Restarts(Schedule):
    """Half cosine waves from `lr` down to `final_lr`, each `growth` times as long as the last."""

    kind = "restarts"
    first: Count
    """The length of the first."""
    growth: Count = 2
    final_lr: NonNegative = 0.0

    def rate(self, lr: float, t: int, length: int) -> float:
        cycle = self.first
        if self.growth == 1 and t:
            t = (t - 1) % cycle + 1
        while t > cycle:
            t, cycle = t - cycle, cycle * self.growth
        return Cosine(final_lr=self.final_lr).rate(lr, t, cycle)


class Random(Schedule):
    """`lr * u ^ power`, with a uniform `u` from 0 to 1 for each step."""

    kind = "random"
    power: NonNegative = 1.0

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * math.pow(random.Random(t).random(), self.power)


SCHEDULES = {schedule.kind: schedule for schedule in Schedule.__subclasses__()}
