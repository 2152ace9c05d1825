"""A training step beside PyTorch's: both passes, and SGD with momentum and decay, in float32."""

import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from racing import NETS, Options, Row, apart, race
from twins import TWINS

import netwright
from netwright.model.opening import open_job

Batch = dict[str, np.ndarray]
UNTUNED = "vgg"


def random_batch(name: str) -> Batch:
    shapes, random = open_job(NETS / f"{name}.yaml", "train").inputs, np.random.default_rng(0)
    labels = {"label": random.integers(10, size=shapes["label"])} if "label" in shapes else {}
    return {"data": random.standard_normal(shapes["data"], np.float32), **labels}


def ours(name: str, batch: Batch, device: str) -> Callable[[], float]:
    return partial(netwright.Trainer(NETS / f"{name}.yaml", device=device).step, batch)


def pytorch(
    name: str, batch: Batch, device: str, *, tuned: bool = False, compiled: bool = False
) -> Callable[[], float]:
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
    ratios = []
    for name in filter(options.wants, TWINS):
        given = name, random_batch(name), options.device
        contenders = {
            "netwright": partial(ours, *given),
            "plain PyTorch": partial(pytorch, *given),
            "PyTorch, channels-last": partial(pytorch, *given, tuned=True),
        }
        if options.compiles:
            contenders["PyTorch, compiled"] = partial(pytorch, *given, tuned=True, compiled=True)
        times = race(contenders, options.rounds, 1.0)
        own, plain, counts = times.pop("netwright"), times.pop("plain PyTorch"), name != UNTUNED
        what, best = f"training step, {name}", min(times, key=times.__getitem__)
        yield Row(what, "plain PyTorch", plain, own, "ms", 1.5 if counts else None)
        yield Row(what, best, times[best], own, "ms", 1.15 if counts else None)
        ratios += [plain / own] * counts
    if len(ratios) > 1:
        mean = statistics.geometric_mean(ratios)
        yield Row("training step, geometric mean", "plain PyTorch", mean, 1, "", 1.8)


def _peak_megabytes(contender: Callable[[], Callable[[], float]]) -> float:
    step = contender()
    for _ in range(3):
        step()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def memory(options: Options) -> Iterator[Row]:
    """The most that the whole process has had resident, after three steps."""
    given = "alexnet", random_batch("alexnet"), "cpu"
    peaks = (apart(_peak_megabytes, partial(each, *given)) for each in (pytorch, ours))
    yield Row("peak memory, alexnet", "plain PyTorch", *peaks, "MB", 1.0)
