"""Choosing the device, and setting it up for a pass."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from netwright.engine import flags
from netwright.spec.findings import Place, note, refusal
from netwright.spec.job import Cluster

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_device(wanted: str | torch.device, cluster: Cluster) -> torch.device:
    """`auto` is the job's first GPU, else any GPU, else the CPU. Any other device must exist."""
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "auto":
        usable = [gpu for gpu in cluster.gpus if gpu < present]
        device = (
            torch.device("cuda", usable[0] if usable else 0) if present else torch.device("cpu")
        )
        if cluster.gpus and not usable:
            asked = ", ".join(map(str, cluster.gpus))
            message = (
                f"the job asks for GPU {asked}, and this machine has {present}: using {device}"
            )
            note("device-changed", message, cluster.at("gpus"))
        return device

    place, fix = Place("--device"), "use auto, cpu, cuda or cuda:N"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        raise refusal("bad-value", f"'{wanted}' is no device", place, fix=fix) from None
    if device.type == "cuda":
        if (device.index or 0) >= present:
            raise refusal(
                "bad-value", f"{device} is not among this machine's {present} GPU(s)", place
            )
        return torch.device("cuda", device.index or 0)
    if device.type not in ("cpu", "meta"):
        raise refusal("unsupported", f"{device} is not supported", place, fix=fix)
    return device


@contextmanager
def running_on(device: torch.device, *, autotune: bool, tf32: bool) -> Iterator[None]:
    """Hold the settings of a pass. On a CPU they are the calling thread's alone."""
    libraries = nullcontext() if device.type == "cpu" else flags.cuda(autotune=autotune, tf32=tf32)
    with libraries, np.errstate(all="ignore"):  # what is not finite is reported after the step
        yield


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, instead of handing each back to the kernel when it is freed.

    A step frees and allocates the same buffers as the one before, and faulting their pages in anew
    can take longer than the arithmetic on them. This holds for the whole process, so it is left
    out where the user has tuned the allocator through the environment.
    """
    tuned = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
