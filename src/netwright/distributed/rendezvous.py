"""Joining the other workers of a run."""

import atexit
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from netwright.distributed.process_group import ProcessGroup, keeping_contact
from netwright.engine.devices import first_usable
from netwright.findings import input_error, note
from netwright.io.environment import Launch
from netwright.spec.job import Cluster


@dataclass(frozen=True)
class Crew:
    """By default, one worker."""

    world: ProcessGroup = field(default_factory=ProcessGroup)
    """All workers. They decide together, on the CPU."""
    group: ProcessGroup = field(default_factory=ProcessGroup)
    """Those that share this one's batch."""
    peers: ProcessGroup = field(default_factory=ProcessGroup)
    """Those in the same place of each group."""
    device: torch.device | None = None
    """This worker's GPU."""


def join(cluster: Cluster, device: str | torch.device) -> Crew:
    """Those that a launcher has started, however many the job asks for."""
    launch, seconds = Launch.of_this_process(), cluster.timeout
    size = launch.size if launch else 1
    if (wanted := cluster.workers * cluster.groups) not in (1, size):
        message = f"the job is written for {wanted} workers, and runs on {size}"
        if size == 1:
            note("single-worker", f"{message}; `netwright train` starts them all", cluster.at())
        else:
            note("workers-changed", message, cluster.at())
    if launch is None or size == 1:
        return Crew()

    gpus = _gpus(cluster, str(device), launch.local_size)
    own = torch.device("cuda", gpus[launch.local_rank % len(gpus)]) if gpus else None
    if own and device == "auto":
        own = first_usable([own.index])
    if on_gpu := own is not None and own.type == "cuda":
        torch.cuda.set_device(own)
    if not dist.is_initialized():
        address = f"file://{launch.meeting}/store" if launch.meeting else "env://"
        with keeping_contact(seconds):
            dist.init_process_group("gloo", address, timedelta(seconds=seconds), size, launch.rank)
        atexit.register(_leave)
    world = ProcessGroup.of((range(size),), "gloo", seconds)
    # NCCL takes no two workers on one GPU.
    lacks_gpu = world.most(not on_gpu or len(set(gpus[: launch.local_size])) < launch.local_size)
    backend = "gloo" if lacks_gpu else "nccl"
    each = size // cluster.groups if size % cluster.groups == 0 else size
    groups = tuple(range(first, first + each) for first in range(0, size, each))
    peers = tuple(range(location, size, each) for location in range(each))
    return Crew(
        world,
        ProcessGroup.of(groups, backend, seconds),
        ProcessGroup.of(peers, backend, seconds),
        own,
    )


def require_alike(process_group: ProcessGroup, own: Mapping[str, object]) -> None:
    """Refuse to go on, on all workers, unless each has the chief's value under each name."""
    broadcast_object = process_group.broadcast_object(own)
    with process_group.together():
        for part in (part for part in own if own[part] != broadcast_object[part]):
            fix = "give each machine the same command and files, and the same run folder to resume"
            raise input_error("workers-differ", f"the {part} is not that of worker 0", fix=fix)


def _gpus(cluster: Cluster, device: str, workers: int) -> list[int]:
    """Those that this machine's workers take in turn: the job's if they exist, or else all."""
    present = list(range(torch.cuda.device_count())) if device in ("auto", "cuda") else []
    return [gpu for gpu in cluster.gpus if gpu in present] or present[:workers]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
