"""Setting up torch.distributed, and the process groups of a run."""

import atexit
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from netwright.distributed.process_group import ProcessGroup, detecting_lost_workers
from netwright.engine.devices import first_usable
from netwright.findings import input_error, note
from netwright.io.environment import WorkerEnv
from netwright.spec.job import Cluster


@dataclass(frozen=True)
class Topology:
    """The process groups that a worker belongs to, and its device. The default is one worker."""

    world: ProcessGroup = field(default_factory=ProcessGroup)
    """All workers. They take their common decisions through it, on the CPU."""
    group: ProcessGroup = field(default_factory=ProcessGroup)
    """The workers that share this one's batch."""
    bucket_group: ProcessGroup = field(default_factory=ProcessGroup)
    """The same workers, for the gradients alone, so that batch norm never queues behind those."""
    peers: ProcessGroup = field(default_factory=ProcessGroup)
    """The workers that have this one's rank in each group."""
    device: torch.device | None = None
    """This worker's GPU."""


def init_distributed(cluster: Cluster, device: str | torch.device) -> Topology:
    """Connect to the workers that the launcher started, however many the job asks for."""
    worker_env = WorkerEnv.of_this_process()
    timeout = cluster.timeout
    size = worker_env.world_size if worker_env else 1
    if (wanted := cluster.workers * cluster.groups) not in (1, size):
        message = f"the job is written for {wanted} workers, and runs on {size}"
        if size == 1:
            note("single-worker", f"{message}; `netwright train` starts them all", cluster.at())
        else:
            note("workers-changed", message, cluster.at())
    if worker_env is None or size == 1:
        return Topology()

    gpus = _local_gpus(cluster, str(device), worker_env.local_world_size)
    local_device = torch.device("cuda", gpus[worker_env.local_rank % len(gpus)]) if gpus else None
    if local_device and device == "auto":
        local_device = first_usable([local_device.index])
    on_gpu = local_device is not None and local_device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(local_device)
    if not dist.is_initialized():
        address = (
            f"file://{worker_env.rendezvous_dir}/store" if worker_env.rendezvous_dir else "env://"
        )
        with detecting_lost_workers(timeout):
            dist.init_process_group(
                "gloo", address, timedelta(seconds=timeout), size, worker_env.rank
            )
        atexit.register(_destroy_process_group)
    world = ProcessGroup.of((range(size),), "gloo", timeout)
    # NCCL takes no two workers on one GPU.
    shares_gpu = len(set(gpus[: worker_env.local_world_size])) < worker_env.local_world_size
    backend = "gloo" if world.all_reduce_max(not on_gpu or shares_gpu) else "nccl"
    group_size = size // cluster.groups if size % cluster.groups == 0 else size
    groups = tuple(range(first, first + group_size) for first in range(0, size, group_size))
    peers = tuple(range(position, size, group_size) for position in range(group_size))
    return Topology(
        world,
        ProcessGroup.of(groups, backend, timeout),
        ProcessGroup.of(groups, backend, timeout, "buckets"),
        ProcessGroup.of(peers, backend, timeout),
        local_device,
    )


def require_identical(process_group: ProcessGroup, values: Mapping[str, object]) -> None:
    """Raise an input error on all workers, unless each has rank 0's value under each name."""
    expected = process_group.broadcast_object(values)
    with process_group.sharing_findings():
        for name in (name for name in values if values[name] != expected[name]):
            fix = "give each machine the same command and files, and the same run folder to resume"
            raise input_error("workers-differ", f"the {name} is not that of worker 0", fix=fix)


def _local_gpus(cluster: Cluster, device: str, workers: int) -> list[int]:
    """Return the GPUs that this machine's workers take in turn: the job's that exist, or any."""
    present = list(range(torch.cuda.device_count())) if device in ("auto", "cuda") else []
    return [gpu for gpu in cluster.gpus if gpu in present] or present[:workers]


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
