"""Choosing the device, and setting it up for a pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.nn.functional as F

from netwright.engine import flags
from netwright.findings import Location, input_error, note
from netwright.spec.job import Cluster
from netwright.spelling import option


def choose_device(wanted: str | torch.device, cluster: Cluster) -> torch.device:
    """Return the device to run on. A device that is named must work, or it is an input error.

    `auto` is the first usable GPU among the job's, else any usable GPU, else the CPU.
    """
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "auto":
        job_gpus = [gpu for gpu in cluster.gpus if gpu < present]
        device = first_usable(dict.fromkeys([*job_gpus, *range(present)]))
        if cluster.gpus and not job_gpus:
            requested = ", ".join(map(str, cluster.gpus))
            message = (
                f"the job asks for GPU {requested}, and this machine has {present}: using {device}"
            )
            note("device-changed", message, cluster.at("gpus"))
        return device

    location = Location(option("device"))
    fix = "use auto, cpu, cuda or cuda:N"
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
        if problem := _probe(device):
            raise input_error("bad-value", problem, location, fix="use auto, cpu or another GPU")
        return device
    if device.type not in ("cpu", "meta"):
        raise input_error("unsupported", f"{device} is not supported", location, fix=fix)
    return device


def first_usable(gpus: Iterable[int]) -> torch.device:
    """Return the first of these GPUs that can compute, or else the CPU. The others get a note."""
    for device in (torch.device("cuda", gpu) for gpu in gpus):
        if not (problem := _probe(device)):
            return device
        note("device-changed", f"{problem}; it is left out", Location(option("device")))
    return torch.device("cpu")


def _probe(gpu: torch.device) -> str | None:
    """Try a small convolution on a GPU, and return why it fails, or None if it works.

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
    """Apply the library settings of a pass. On a CPU they affect only the calling thread."""
    libraries = nullcontext() if device.type == "cpu" else flags.cuda(autotune=autotune, tf32=tf32)
    with libraries, np.errstate(all="ignore"):  # what is not finite is reported after the step
        yield
