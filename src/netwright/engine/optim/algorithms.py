"""The optimizers' algorithms, as formulas over lists of tensors, which PyTorch fuses on CUDA."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from netwright.spec.solver import Optimizer, Solver

Tensors = list[Tensor]


@dataclass(frozen=True)
class Update:
    """The numbers of one update, for the tensors that have them in common."""

    solver: Solver
    lr: float
    decay: float
    count: int
    """The number of updates since the state was 0, this one included."""

    def correction(self, beta: float) -> float:
        """Return the fraction of its true size that a running average has reached."""
        return 1 - beta**self.count if self.solver.bias_correction else 1.0

    @property
    def momentum_factors(self) -> tuple[float, float]:
        """The factors on the gradient as it enters the velocity, and on the velocity as a step."""
        return (self.lr, 1.0) if self.solver.rate_in_velocity else (1.0, self.lr)

    @property
    def epsilons(self) -> tuple[float, float]:
        """The epsilons that are added under the square root and after it."""
        epsilon = self.solver.epsilon
        if self.solver.correct_epsilon:
            power = 1 if self.solver.epsilon_under_root else 0.5
            epsilon /= self.correction(self.solver.beta2) ** power
        return (epsilon, 0.0) if self.solver.epsilon_under_root else (0.0, epsilon)


def _momentum(update: Update, w: Tensors, g: Tensors, velocity: Tensors) -> None:
    inner, outer = update.momentum_factors
    momentum = update.solver.momentum
    torch._foreach_mul_(velocity, momentum)
    torch._foreach_add_(velocity, g, alpha=inner)
    if update.solver.optimizer == "nag":
        torch._foreach_add_(w, g, alpha=-outer * inner)
        torch._foreach_add_(w, velocity, alpha=-outer * momentum)
    else:
        torch._foreach_add_(w, velocity, alpha=-outer)


def _adagrad(update: Update, w: Tensors, g: Tensors, square: Tensors) -> None:
    torch._foreach_addcmul_(square, g, g)
    torch._foreach_addcdiv_(w, g, _root(update, square), -update.lr)


def _rmsprop(update: Update, w: Tensors, g: Tensors, square: Tensors) -> None:
    _average_squares(square, g, update.solver.rho)
    torch._foreach_addcdiv_(w, g, _root(update, square), -update.lr)


def _adadelta(
    update: Update, w: Tensors, g: Tensors, square: Tensors, step_square: Tensors
) -> None:
    solver = update.solver
    _average_squares(square, g, solver.rho)
    steps = list(torch._foreach_add(step_square, solver.epsilon))
    torch._foreach_div_(steps, torch._foreach_add(square, solver.epsilon))
    torch._foreach_sqrt_(steps)
    torch._foreach_mul_(steps, g)
    _average_squares(step_square, steps, solver.rho)
    torch._foreach_add_(w, steps, alpha=-update.lr)


def _adam(update: Update, w: Tensors, g: Tensors, average: Tensors, square: Tensors) -> None:
    solver = update.solver
    if solver.optimizer == "adamw":
        torch._foreach_mul_(w, 1 - update.lr * update.decay)
    torch._foreach_lerp_(average, g, 1 - solver.beta1)
    _average_squares(square, g, solver.beta2)
    divisors = _root(update, square, 1 / update.correction(solver.beta2))
    torch._foreach_addcdiv_(w, average, divisors, -update.lr / update.correction(solver.beta1))


def _adamax(update: Update, w: Tensors, g: Tensors, average: Tensors, peak: Tensors) -> None:
    solver = update.solver
    torch._foreach_lerp_(average, g, 1 - solver.beta1)
    torch._foreach_mul_(peak, solver.beta2)
    torch._foreach_maximum_(peak, torch._foreach_abs(g))
    torch._foreach_add_(peak, solver.epsilon)
    torch._foreach_addcdiv_(w, average, peak, -update.lr / update.correction(solver.beta1))


def _average_squares(average: Tensors, values: Tensors, memory: float) -> None:
    torch._foreach_mul_(average, memory)
    torch._foreach_addcmul_(average, values, values, 1 - memory)


def _root(update: Update, squares: Tensors, factor: float = 1.0) -> Tensors:
    inside, outside = update.epsilons
    roots = list(torch._foreach_mul(squares, factor))
    torch._foreach_add_(roots, inside)
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, outside)
    return roots


ALGORITHMS: dict[Optimizer, Callable[..., None]] = {
    "sgd": _momentum,
    "nag": _momentum,
    "adagrad": _adagrad,
    "rmsprop": _rmsprop,
    "adadelta": _adadelta,
    "adam": _adam,
    "adamw": _adam,
    "adamax": _adamax,
}
"""Each takes the Update, the weights, their gradients with the decay added, then the state."""
