"""A training step against PyTorch's: both passes, and SGD with momentum and decay, in float32."""

import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import NETS, Options, Row, in_subprocess, time_interleaved
from twins import TWINS

import netwright
from netwright.model.opening import open_job

Batch = dict[str, np.ndarray]
UNTUNED = "vgg"
"""The net that is reported without a target."""


def random_batch(name: str) -> Batch:
    shapes = open_job(NETS / f"{name}.yaml", "train").inputs
    random = np.random.default_rng(0)
    labels = {"label": random.integers(10, size=shapes["label"])} if "label" in shapes else {}
    return {"data": random.standard_normal(shapes["data"], np.float32), **labels}


def ours(name: str, batch: Batch, device: str) -> Callable[[], float]:
    """Set up netwright's training step."""
    return partial(netwright.Trainer(NETS / f"{name}.yaml", device=device).step, batch)


def pytorch(
    name: str, batch: Batch, device: str, *, tuned: bool = False, compiled: bool = False
) -> Callable[[], float]:
    """Set up PyTorch's step. `tuned` adds channels-last, cuDNN's autotuning and fused SGD."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    torch.backends.cudnn.benchmark = tuned
    torch.backends.cudnn.allow_tf32 = False  # float32, as on our side
    net = TWINS[name]().to(device, memory_format=layout)
    optimizer = torch.optim.SGD(
        net.parameters(), 0.001, 0.9, weight_decay=0.0005, fused=tuned or None
    )
    net = torch.compile(net) if compiled else net

    def step() -> float:
        data, *labels = (torch.from_numpy(array).to(device) for array in batch.values())
        optimizer.zero_grad()
        y = net(data.contiguous(memory_format=layout))
        loss = torch.nn.functional.cross_entropy(y, *labels) if labels else y
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def steps(options: Options) -> Iterator[Row]:
    """Compare each net's step with plain PyTorch, and with its fastest variant."""
    ratios = []
    for name in filter(options.wants, TWINS):
        arguments = name, random_batch(name), options.device
        contenders = {
            "netwright": partial(ours, *arguments),
            "plain PyTorch": partial(pytorch, *arguments),
            "PyTorch, channels-last": partial(pytorch, *arguments, tuned=True),
        }
        if options.compiles:
            contenders["PyTorch, compiled"] = partial(
                pytorch, *arguments, tuned=True, compiled=True
            )
        times = time_interleaved(contenders, options.rounds, 1.0)
        our_time = times.pop("netwright")
        plain = times.pop("plain PyTorch")
        has_target = name != UNTUNED
        label = f"training step, {name}"
        best = min(times, key=times.__getitem__)
        yield Row(label, "plain PyTorch", plain, our_time, "ms", 1.5 if has_target else None)
        yield Row(label, best, times[best], our_time, "ms", 1.15 if has_target else None)
        ratios += [plain / our_time] * has_target
    if len(ratios) > 1:
        mean = statistics.geometric_mean(ratios)
        yield Row("training step, geometric mean", "plain PyTorch", mean, 1, "", 1.8)


def _peak_megabytes(contender: Callable[[], Callable[[], float]]) -> float:
    step = contender()
    for _ in range(3):
        step()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def memory(options: Options) -> Iterator[Row]:
    """Compare the peak resident memory of the whole process, after three steps."""
    arguments = "alexnet", random_batch("alexnet"), "cpu"
    peaks = (
        in_subprocess(_peak_megabytes, partial(contender, *arguments))
        for contender in (pytorch, ours)
    )
    yield Row("peak memory, alexnet", "plain PyTorch", *peaks, "MB", 1.0)
