"""Measuring, comparing and disturbing tensors."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")


def plain_copy(x: Tensor) -> Tensor:
    """Return the tensor on the CPU, row-major and detached. It may share the memory."""
    # Through one axis, since `contiguous` keeps channels-last strides where an axis is of length 1.
    return x.detach().to(CPU).reshape(-1).view(x.shape)


def is_finite(x: Tensor) -> bool:
    """Return whether no value is NaN or infinite. A finite sum shows that far more cheaply."""
    return math.isfinite(x.sum()) or bool(x.isfinite().all())


def has_non_finite(x: Tensor | None) -> bool:
    return x is not None and not is_finite(x.detach())


def largest(tensors: Iterable[Tensor | None], below: float = math.inf) -> float:
    """Return the greatest magnitude among the tensors' values that is less than `below`."""
    sizes = (x.detach().abs() for x in tensors if x is not None and x.numel())
    return max((float(x.where(x < below, 0).max()) for x in sizes), default=0.0)


def rms(x: Tensor) -> float:
    """Return the root mean square of the values."""
    norm = float(torch.linalg.vector_norm(x if x.is_floating_point() else x.double()))
    if not 1e-10 < norm < math.inf:  # the squares may have left the range of float32
        norm = float(torch.linalg.vector_norm(x.double()))
    return norm / math.sqrt(max(x.numel(), 1))


def spread(x: Tensor) -> float:
    """Return the RMS difference of the samples from the first. It is exactly 0 for equal ones."""
    return rms(x[1:].float() - x[:1].float())


def distance(actual: Tensor, expected: Tensor) -> float:
    """Return the RMS difference of two tensors, relative to the larger of them.

    It is 0 if `expected` is not finite, and otherwise infinite if `actual` is not or has another
    shape.
    """
    if not math.isfinite(expected_rms := rms(expected)):
        return 0.0
    if actual.shape != expected.shape or not math.isfinite(actual_rms := rms(actual)):
        return math.inf
    return rms(actual.to(expected.dtype) - expected) / (max(actual_rms, expected_rms) or 1)


def noise(like: Tensor, random: torch.Generator) -> Tensor:
    """Return standard normal noise with the shape and dtype of a tensor."""
    return torch.randn(like.shape, generator=random).to(like.dtype)


def jittered(x: Tensor, random: torch.Generator) -> Tensor:
    """Return values near `x` and with its signs, but without its ties, and clear of 0."""
    steps = 0.01 * (rms(x) or 100) * (0.1 + torch.rand(x.shape, generator=random))
    return x + torch.where(x < 0, -steps, steps)


def seeded(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def backward(
    outputs: Sequence[Tensor], incoming: Sequence[Tensor | None], leaves: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return the gradients of the leaves, given the outputs'. One that gets none has None."""
    pairs = zip(outputs, incoming, strict=True)
    # Through a scalar, since passing the incoming gradients makes PyTorch import sympy.
    terms = [(y * dy).sum().double() for y, dy in pairs if dy is not None and y.requires_grad]
    wanted = [x for x in leaves if x.requires_grad]
    if not terms or not wanted:
        return [None] * len(leaves)
    gradients = iter(torch.autograd.grad(torch.stack(terms).sum(), wanted, allow_unused=True))
    return [next(gradients) if x.requires_grad else None for x in leaves]
