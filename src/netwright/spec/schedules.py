"""Learning-rate schedules. In the formulas `t` counts steps from the end of the warm-up."""

import math
import random
from typing import ClassVar, Self

from pydantic import model_validator

from netwright.spec.document import Spec
from netwright.spec.types import Count, Many, Natural, NonNegative


def _power(base: float, exponent: float) -> float:
    """Return a power, or infinity on overflow, which the guard explains once it does harm."""
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return math.inf


class Schedule(Spec):
    """A rule that gives the learning rate at each step."""

    kind: ClassVar[str]
    needs_length: ClassVar[bool] = False
    """Whether the rule depends on the total number of steps."""

    def rate(self, lr: float, t: int, length: int) -> float:
        """Return the learning rate at step `t` of `length`, where `lr` is the solver's."""
        raise NotImplementedError


class Constant(Schedule):
    """The learning rate stays at `lr`."""

    kind = "constant"

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr


class Cosine(Schedule):
    """The learning rate falls along half a cosine wave, from `lr` to `final_lr`."""

    kind = "cosine"
    needs_length = True

    final_lr: NonNegative = 0.0
    """The learning rate at the job's last step."""

    def rate(self, lr: float, t: int, length: int) -> float:
        progress = min(t / max(length, 1), 1)
        return self.final_lr + (lr - self.final_lr) * (1 + math.cos(math.pi * progress)) / 2


class Linear(Schedule):
    """The learning rate moves in a straight line from `lr` to `final_lr`, and then stays there."""

    kind = "linear"

    final_lr: NonNegative = 0.0
    """The learning rate at the end of the line."""
    over: Count
    """The number of steps that it takes to get there."""

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr + (self.final_lr - lr) * min(t / self.over, 1)


class Step(Schedule):
    """The learning rate is `lr * gamma ^ floor(t / every)`."""

    kind = "step"

    gamma: NonNegative = 0.1
    """The factor that is applied at each drop."""
    every: Count
    """The number of steps between drops."""

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * _power(self.gamma, t // self.every)


class Exponential(Schedule):
    """The learning rate is `lr * gamma ^ (t / every)`."""

    kind = "exponential"

    gamma: NonNegative
    """The factor by which the learning rate changes over `every` steps."""
    every: Count = 1
    """The number of steps over which it changes by `gamma`."""

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * _power(self.gamma, t / self.every)


class Inverse(Schedule):
    """The learning rate is `lr / (1 + gamma * t) ^ power`."""

    kind = "inverse"

    gamma: NonNegative
    """How fast the divisor grows with each step."""
    power: float = 1.0
    """The exponent of the divisor."""

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * _power(1 + self.gamma * t, -self.power)


class Polynomial(Schedule):
    """The learning rate is `lr * (1 - t / length) ^ power`, which is 0 at the job's last step."""

    kind = "polynomial"
    needs_length = True

    power: NonNegative = 1.0
    """The exponent. 1 gives a straight line."""

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * math.pow(max(1 - t / max(length, 1), 0), self.power)


class Logistic(Schedule):
    """The learning rate is `lr / (1 + exp(-gamma * (t - centre)))`."""

    kind = "logistic"

    gamma: float
    """The steepness of the curve. The learning rate falls if this is negative."""
    centre: Natural
    """The step at which the learning rate is half of `lr`."""

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * (1 + math.tanh(self.gamma * (t - self.centre) / 2)) / 2


class Piecewise(Schedule):
    """The learning rate starts at `lr`, and is `lr * factors[i]` from `steps[i]` on."""

    kind = "piecewise"

    steps: Many[Natural]
    """The steps at which the learning rate changes. The last entry that has been reached
    applies."""
    factors: Many[NonNegative]
    """The factor on `lr` for each of those steps. The factors do not accumulate."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.steps) != len(self.factors):
            raise ValueError(f"has {len(self.steps)} steps but {len(self.factors)} factors")
        return self

    def rate(self, lr: float, t: int, length: int) -> float:
        reached = [f for step, f in zip(self.steps, self.factors, strict=True) if step <= t]
        return lr * (reached[-1] if reached else 1)


class Restarts(Schedule):
    """Cosine annealing with warm restarts: repeated half waves from `lr` down to `final_lr`."""

    kind = "restarts"

    first: Count
    """The number of steps in the first cycle."""
    growth: Count = 2
    """Each cycle is this many times as long as the one before."""
    final_lr: NonNegative = 0.0
    """The learning rate at the end of each cycle."""

    def rate(self, lr: float, t: int, length: int) -> float:
        cycle = self.first
        if self.growth == 1 and t:
            t = (t - 1) % cycle + 1
        while t > cycle:
            t -= cycle
            cycle *= self.growth
        return Cosine(final_lr=self.final_lr).rate(lr, t, cycle)


class Random(Schedule):
    """The learning rate is `lr * u ^ power`, with a new uniform `u` from 0 to 1 at each step."""

    kind = "random"

    power: NonNegative = 1.0
    """The exponent of the random number."""

    def rate(self, lr: float, t: int, length: int) -> float:
        return lr * math.pow(random.Random(t).random(), self.power)


SCHEDULES = {schedule.kind: schedule for schedule in Schedule.__subclasses__()}
