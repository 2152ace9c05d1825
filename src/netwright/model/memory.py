"""Refusing a net that cannot fit in memory, before the allocation that would end the process."""

import math
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from netwright.findings import InputError, Location, input_error
from netwright.io import memory_limit
from netwright.io.environment import Launch
from netwright.io.memory_limit import MemoryLimit, size_text
from netwright.model.footprint import BYTES_PER_VALUE, Footprint, count
from netwright.spec.graph import Node, Parameter
from netwright.spec.types import shape_text

if TYPE_CHECKING:
    from torch import device as Device

_BYTES_PER_WORKER = 250_000_000
_RESERVE = 500_000_000
"""For what the libraries take once they run: compiled kernels, threads and their heaps."""


def require_memory(
    footprint: Footprint,
    device: "Device | None" = None,
    samples: int | None = None,
    *,
    tuned: bool = True,
) -> None:
    """For a worker's share of the batch, or else for so many samples."""
    share = max(footprint.batch // footprint.workers, 1) if samples is None else samples
    needed, limits = footprint.least(share), _memory_limits(device)
    if not limits or needed <= (limit := min(limits)).size:
        return
    doing = "training" if footprint.backward else "running"
    if (alone := footprint.least(0)) > limit.size:
        problem = f"{doing} the net needs at least {size_text(alone)}"
        raise _blaming_weights(footprint.graph.parameters.values(), problem, limit)

    outputs = ((node.layer, footprint.shapes[v]) for node in footprint.nodes for v in node.outputs)
    layer, shape = max(outputs, key=lambda output: math.prod(output[1]))
    need = f"needs at least {size_text(needed)}{' a worker' * (footprint.workers > 1)}, and {limit}"
    if (single := footprint.least(1)) > limit.size:
        message = (
            f"with its output of {shape_text(shape)}, {doing} the net on one sample "
            f"needs at least {size_text(single)}, and {limit}"
        )
        raise layer.fault("too-large", message, fix="no batch fits; shrink the input or the net")
    job, batch = footprint.graph.job, footprint.batch if samples is None else samples
    data_sources = job.data_sources(footprint.graph.phase)
    raise input_error(
        "too-large",
        f"{doing} the net on a batch of {batch} {need}; this layer's output is the largest",
        data_sources[0].at("batch") if data_sources else job.at("inputs"),
        layer=layer.name,
        fix=_smaller_batch(footprint, batch, samples_that_fit(footprint, device, tuned=tuned)),
    )


def samples_that_fit(footprint: Footprint, device: "Device | None", *, tuned: bool = True) -> int:
    """With room to spare, beside what is taken already."""
    left = (limit.size - limit.taken - _RESERVE for limit in _memory_limits(device))
    return footprint.samples_within(min([*left, 2**63]), tuned=tuned)


def require_memory_for_weights(
    parameters: Collection[Parameter], device: "Device | None" = None
) -> None:
    """An engine on the CPU copies the arrays that it is given."""
    copies = 2 if device and device.type == "cpu" else 1
    needed, limits = copies * BYTES_PER_VALUE * count(parameters), _memory_limits(device)
    if limits and needed > (limit := min(limits)).size:
        raise _blaming_weights(parameters, f"loading the net needs {size_text(needed)}", limit)


def require_memory_for_all(nodes: Iterable[Node], share: float) -> None:
    """For a pass that keeps every output, with this share of the declared batch."""
    outputs = [(math.prod(v.shape), v.shape, node.layer) for node in nodes for v in node.outputs]
    needed = BYTES_PER_VALUE * share * sum(output[0] for output in outputs)
    if needed > (limit := min(_memory_limits(None))).size:
        _, shape, layer = max(outputs, key=lambda output: output[0])
        message = f"with its output of {shape_text(shape)} the net needs {size_text(needed)}"
        raise layer.fault("too-large", f"{message}, and {limit}")


def require_memory_for_workers(workers: int, location: Location) -> None:
    limit = min(limit for limit in memory_limit.limits() if limit.is_shared)
    if (needed := workers * _BYTES_PER_WORKER) > limit.size:
        message = f"{workers} workers need at least {size_text(needed)}, and {limit}"
        fix = "give --workers with fewer, or spread them over machines with torchrun"
        raise input_error("too-large", message, location, fix=fix)


def _memory_limits(device: "Device | None") -> list[MemoryLimit]:
    """Those of this worker. The `meta` device has no limit."""
    if device and device.type == "cuda":
        import torch

        free, total = torch.cuda.mem_get_info(device)
        return [MemoryLimit(total, total - free, f"{device} has")]
    if device and device.type != "cpu":
        return []
    launch = Launch.of_this_process()
    workers = launch.local_size if launch else 1
    return [
        MemoryLimit(
            limit.size / workers, limit.taken, f"each of this machine's {workers} workers has"
        )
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
    """The batch in equal parts that each fit."""
    job, phase = footprint.graph.job, footprint.graph.phase
    parts = max(-(-batch // (max(samples, 1) * footprint.workers)), 2)
    size = max(batch // parts, footprint.workers)
    fits = f"a batch of {size} {'would' if samples else 'may just'} fit"
    if not job.data.of(phase):
        return fits
    fix = f"{fits}: --set data.{phase}.batch={size}"
    if phase == "train":
        return f"{fix}, with --set solver.accumulate={job.solver.accumulate * parts} to make up"
    return fix
