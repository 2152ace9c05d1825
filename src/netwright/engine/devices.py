"""Choosing the device, and setting it up for a pass."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.nn.functional as F

from netwright.engine import flags
from netwright.findings import Location, input_error, note
from netwright.spec.job import Cluster

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_device(wanted: str | torch.device, cluster: Cluster) -> torch.device:
    """`auto` is the job's first usable GPU, else any, else the CPU. Any other device must work."""
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "auto":
        own = [gpu for gpu in cluster.gpus if gpu < present]
        device = first_usable(dict.fromkeys([*own, *range(present)]))
        if cluster.gpus and not own:
            asked = ", ".join(map(str, cluster.gpus))
            message = (
                f"the job asks for GPU {asked}, and this machine has {present}: using {device}"
            )
            note("device-changed", message, cluster.at("gpus"))
        return device

    location, fix = Location("--device"), "use auto, cpu, cuda or cuda:N"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        raise input_error("bad-value", f"'{wanted}' is no device", location, fix=fix) from None
    if device.type == "cuda":
        if (device.index or 0) >= present:
            raise input_error(
                "bad-value", f"{device} is not among this machine's {present} GPU(s)", location
            )
        device = torch.device("cuda", device.index or 0)
        if fault := _fault_of(device):
            raise input_error("bad-value", fault, location, fix="use auto, cpu or another GPU")
        return device
    if device.type not in ("cpu", "meta"):
        raise input_error("unsupported", f"{device} is not supported", location, fix=fix)
    return device


def first_usable(gpus: Iterable[int]) -> torch.device:
    """Return the first of these GPUs that can compute, or else the CPU. The others get a note."""
    for device in (torch.device("cuda", gpu) for gpu in gpus):
        if not (fault := _fault_of(device)):
            return device
        note("device-changed", f"{fault}; it is left out", Location("--device"))
    return torch.device("cpu")


def _fault_of(gpu: torch.device) -> str | None:
    """Try a small convolution, and say why it fails.

    CUDA also counts a GPU that is full, is reserved, or is too old or too new for PyTorch's build.
    """
    try:
        x = torch.ones(1, 8, 3, 3, device=gpu)
        F.conv2d(x, x).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0]
        return f"{gpu} cannot be used ({cause})"
    return None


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
