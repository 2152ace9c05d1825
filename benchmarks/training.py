"""Time a training step of netwright beside plain PyTorch.

    python benchmarks/training.py [NET...] [--rounds N] [--device cuda]

A step is the forward pass, the backward pass and SGD with momentum and decay, in float32, on a
random batch in memory. Each contender has a process of its own, so that neither one's threads or
allocator touch the other. They take turns, and each time is the median over all turns.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from twins import TWINS

import netwright

NETS = Path(__file__).parent / "nets"
SECONDS_PER_TURN = 1.0
Step = Callable[[], float]


def random_batch(name: str) -> dict[str, np.ndarray]:
    shapes, random = netwright.load(NETS / f"{name}.yaml").shapes, np.random.default_rng(0)
    data = random.standard_normal(shapes["data"], np.float32)
    return {"data": data, "label": random.integers(10, size=shapes["label"])}


def netwright_step(name: str, batch: dict[str, np.ndarray], device: str) -> Step:
    trainer = netwright.Trainer(NETS / f"{name}.yaml", device=device)
    return lambda: trainer.step(batch)


def pytorch_step(name: str, batch: dict[str, np.ndarray], device: str) -> Step:
    net = TWINS[name]().to(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001, momentum=0.9, weight_decay=0.0005)

    def step() -> float:
        data, labels = (torch.from_numpy(array).to(device) for array in batch.values())
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(net(data), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


CONTENDERS = {"plain PyTorch": pytorch_step, "netwright": netwright_step}


def serve(contender: str, name: str, batch: dict, device: str, pipe: Connection) -> None:
    """Answer each request with the milliseconds of one turn's steps."""
    step = CONTENDERS[contender](name, batch, device)
    while pipe.recv():
        times: list[float] = []
        while sum(times) < 1000 * SECONDS_PER_TURN:
            start = time.perf_counter()
            step()
            if device != "cpu":
                torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start))
        pipe.send(times)


def race(name: str, rounds: int, device: str) -> list[float]:
    context, batch, pipes = multiprocessing.get_context("spawn"), random_batch(name), []
    for contender in CONTENDERS:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(contender, name, batch, device, theirs)).start()
        theirs.close()
        pipes.append(ours)
    times: list[list[float]] = [[] for _ in pipes]
    for round_ in range(-2, rounds):  # two rounds to compile and warm up
        for pipe, own in zip(pipes, times, strict=True):
            pipe.send(True)
            turn = pipe.recv()
            own += turn if round_ >= 0 else []
    for pipe in pipes:
        pipe.send(False)
    return list(map(statistics.median, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nets", nargs="*", default=list(TWINS), help=", ".join(TWINS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    print(f"PyTorch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    print(f"| net | {' | '.join(f'{contender}, ms' for contender in CONTENDERS)} | ratio |")
    print("|---|--:|--:|--:|")
    ratios = []
    for name in options.nets:
        plain, ours = race(name, options.rounds, options.device)
        ratios.append(plain / ours)
        print(f"| {name} | {plain:.1f} | {ours:.1f} | {ratios[-1]:.2f} |", flush=True)
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
