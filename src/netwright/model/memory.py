"""Refusing a net that cannot fit in memory, before the allocation that would end the process."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

from netwright.findings import InputError, Location, input_error
from netwright.io import memory_limit
from netwright.io.environment import WorkerEnv
from netwright.io.memory_limit import MemoryLimit, size_text
from netwright.model.footprint import BYTES_PER_VALUE, Footprint, count
from netwright.spec.graph import Node, Parameter
from netwright.spec.registry import Registry
from netwright.spec.types import shape_text
from netwright.spelling import setting

_BYTES_PER_WORKER = 250_000_000
_RESERVE = 500_000_000
"""The bytes that the libraries take once they run: compiled kernels, threads and their heaps."""

DEVICE_MEMORY: Registry[str, Callable[[Any], MemoryLimit]] = Registry()
"""For each type of accelerator, the engine's function that gives a device's memory."""


class Device(Protocol):
    """A device as PyTorch names it."""

    @property
    def type(self) -> str:
        """`cpu`, `cuda` or `meta`."""


def require_memory(
    footprint: Footprint,
    device: Device | None = None,
    samples: int | None = None,
    *,
    tuned: bool = True,
) -> None:
    """Refuse a pass that cannot fit, with so many samples or else a worker's share of the batch."""
    share = max(footprint.batch // footprint.workers, 1) if samples is None else samples
    needed = footprint.lower_bound(share)
    limit = min(_memory_limits(device), default=None)
    if limit is None or needed <= limit.size:
        return
    doing = "training" if footprint.backward else "running"
    if (without_samples := footprint.lower_bound(0)) > limit.size:
        problem = f"{doing} the net needs at least {size_text(without_samples)}"
        raise _blaming_weights(footprint.graph.parameters.values(), problem, limit)

    outputs = ((node.layer, footprint.shapes[v]) for node in footprint.nodes for v in node.outputs)
    layer, shape = max(outputs, key=lambda output: math.prod(output[1]))
    if (one_sample := footprint.lower_bound(1)) > limit.size:
        message = (
            f"with its output of {shape_text(shape)}, {doing} the net on one sample "
            f"needs at least {size_text(one_sample)}, and {limit}"
        )
        raise layer.fault("too-large", message, fix="no batch fits; shrink the input or the net")

    batch = footprint.batch if samples is None else samples
    message = (
        f"{doing} the net on a batch of {batch} needs at least {size_text(needed)}"
        f"{' a worker' * (footprint.workers > 1)}, and {limit}; this layer's output is the largest"
    )
    job = footprint.graph.job
    sources = job.data_sources(footprint.graph.phase)
    location = sources[0].at("batch") if sources else job.at("inputs")
    fix = _smaller_batch(footprint, batch, samples_that_fit(footprint, device, tuned=tuned))
    raise input_error("too-large", message, location, layer=layer.name, fix=fix)


def samples_that_fit(footprint: Footprint, device: Device | None, *, tuned: bool = True) -> int:
    """Return how many samples fit beside what is in use already, with memory to spare."""
    free = (limit.size - limit.taken - _RESERVE for limit in _memory_limits(device))
    return footprint.samples_within(min([*free, 2**63]), tuned=tuned)


def require_memory_for_weights(
    parameters: Collection[Parameter], device: Device | None = None, *, copies: int = 1
) -> None:
    """Refuse a net of whose weights so many copies cannot fit."""
    needed = copies * BYTES_PER_VALUE * count(parameters)
    limit = min(_memory_limits(device), default=None)
    if limit is not None and needed > limit.size:
        raise _blaming_weights(parameters, f"loading the net needs {size_text(needed)}", limit)


def require_memory_for_all(nodes: Iterable[Node], fraction: float) -> None:
    """Refuse a pass that keeps every output and cannot fit, on this fraction of the batch."""
    outputs = [(math.prod(v.shape), v.shape, node.layer) for node in nodes for v in node.outputs]
    needed = BYTES_PER_VALUE * fraction * sum(size for size, _, _ in outputs)
    if needed > (limit := min(_memory_limits(None))).size:
        _, shape, layer = max(outputs, key=lambda output: output[0])
        message = f"with its output of {shape_text(shape)} the net needs {size_text(needed)}"
        raise layer.fault("too-large", f"{message}, and {limit}")


def require_memory_for_workers(workers: int, location: Location) -> None:
    """Refuse more worker processes than this machine can hold, whatever their net."""
    limit = min(limit for limit in memory_limit.limits() if limit.is_shared)
    if (needed := workers * _BYTES_PER_WORKER) > limit.size:
        message = f"{workers} workers need at least {size_text(needed)}, and {limit}"
        fix = "use fewer workers, or spread them over machines with torchrun"
        raise input_error("too-large", message, location, fix=fix)


def _memory_limits(device: Device | None) -> list[MemoryLimit]:
    """Return the limits that hold for this worker. The `meta` device has none."""
    if device and device.type != "cpu":
        memory_of = DEVICE_MEMORY.get(device.type)
        return [memory_of(device)] if memory_of else []
    worker_env = WorkerEnv.of_this_process()
    workers = worker_env.local_world_size if worker_env else 1
    holder = f"each of this machine's {workers} workers has"
    return [
        MemoryLimit(limit.size / workers, limit.taken, holder)
        if limit.is_shared and workers > 1
        else limit
        for limit in memory_limit.limits()
    ]


def _blaming_weights(
    parameters: Iterable[Parameter], problem: str, limit: MemoryLimit
) -> InputError:
    largest = max(parameters, key=lambda parameter: math.prod(parameter.shape))
    message = f"with its {largest.role} of {shape_text(largest.shape)}, {problem}, and {limit}"
    return largest.layer.fault("too-large", message, fix="no batch fits; shrink the net")


def _smaller_batch(footprint: Footprint, batch: int, samples: int) -> str:
    """Return a fix that divides the batch into equal parts of at most so many samples a worker."""
    job, phase = footprint.graph.job, footprint.graph.phase
    parts = max(math.ceil(batch / (max(samples, 1) * footprint.workers)), 2)
    size = max(batch // parts, footprint.workers)
    fits = f"a batch of {size} {'would' if samples else 'may just'} fit"
    if not job.data.of(phase):
        return fits
    fix = f"{fits}: {setting(f'data.{phase}.batch', size)}"
    if phase == "train":
        return (
            f"{fix}, with {setting('solver.accumulate', job.solver.accumulate * parts)} to make up"
        )
    return fix
