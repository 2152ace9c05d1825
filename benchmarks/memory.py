"""The peak memory of training, against PyTorch's.

The figure is a fresh process's peak resident set over three steps, less its resident set after the
imports. It includes the weights, their gradients and momentum, the activations and all scratch
buffers, and any module that is first imported during a step. Kernels come from a warm cache.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import training
from harness import KEEP_FREED_MEMORY, Options, in_subprocess
from rows import Row, Target, figure

_NETS = ["mobilenet-v2", "resnet50"]
_STEPS = 3


class _Peak(NamedTuple):
    """A peak in megabytes."""

    above_imports: float
    whole: float


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6


def _peak(setup: Callable[[], Callable[[], float]]) -> _Peak:
    imported = _megabytes("VmRSS")
    step = setup()
    for _ in range(_STEPS):
        step()
    whole = _megabytes("VmHWM")
    return _Peak(whole - imported, whole)


def _ours(name: str, batch: training.Batch) -> _Peak:
    from netwright import Trainer  # noqa: F401

    return _peak(partial(training.ours, name, batch, "cpu"))


def _pytorch(name: str, batch: training.Batch, variant: str) -> _Peak:
    import torch._dynamo  # noqa: F401  # the optimizer would import it, which is no cost of a step

    return _peak(partial(training.pytorch, name, batch, "cpu", variant))


def peaks(options: Options) -> Iterator[Row]:
    """Compare netwright's peak with the lower of plain and channels-last PyTorch's."""
    for name in filter(options.wants, _NETS):
        batch = training.random_batch(name)
        in_subprocess(partial(_ours, name, batch))  # to fill the kernel cache
        ours = in_subprocess(partial(_ours, name, batch))
        rivals = {
            variant: in_subprocess(partial(_pytorch, name, batch, variant), KEEP_FREED_MEMORY)
            for variant in training.EAGER
        }
        best = min(rivals, key=rivals.__getitem__)
        theirs = rivals[best]
        yield Row(
            f"peak memory, {name}",
            best,
            ours.above_imports / theirs.above_imports,
            theirs.above_imports,
            ours.above_imports,
            "MB",
            Target(0.75, 0.5),
            is_cost=True,
            notes=[f"whole process {figure(theirs.whole, 'MB')} and {figure(ours.whole, 'MB')}"],
        )
