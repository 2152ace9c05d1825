"""Print what several workers gain on this machine, and an estimate for more devices.

    python benchmarks/workers.py [measured] [estimated]

docs/distributed.md has the method.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

from harness import NETS

from netwright.io.environment import WorkerEnv
from netwright.model.opening import open_model
from netwright.spec.graph import Graph

HYBRID = {
    f"layers.{name}.partition": "feature"
    for name in ("dense1", "relu6", "dropout1", "dense2", "relu7", "dropout2", "dense3")
}
MEASURED = [
    ("lenet", {}),
    ("cifar10", {}),
    ("resnet20", {}),
    ("alexnet", {}),
    ("alexnet", HYBRID),
]
ROUNDS, SECONDS = 4, 1.5
SAMPLES_PER_DEVICE = 64
MULTIPLY_ADDS_PER_SECOND, BYTES_PER_SECOND, SECONDS_PER_HOP = 10e12, 12.5e9, 5e-6


def serve(case: int) -> None:
    """Run one worker. For each line that it reads, it steps for a while and prints the times."""
    import torch
    from training import random_batch

    import netwright

    torch.set_num_threads(1)
    name, settings = MEASURED[case]
    trainer = netwright.Trainer(NETS / f"{name}.yaml", settings=settings | {"solver.lr": 0})
    train_step = trainer.train_step
    batch = random_batch(name)
    for _ in sys.stdin:
        times: list[float] = []
        while train_step.process_group.all_reduce_max(sum(times) < SECONDS):
            start = time.perf_counter()
            train_step.run(batch)
            times.append(time.perf_counter() - start)
        print(*times, flush=True)


def measured() -> None:
    """Print the step time of one worker and of two, on this machine."""
    print("| net | one worker | two workers | ratio |\n|---|--:|--:|--:|")
    for case, (name, settings) in enumerate(MEASURED):
        with tempfile.TemporaryDirectory() as rendezvous_dir:
            pair = (
                WorkerEnv(rank, 2, rank, 2, rendezvous_dir=Path(rendezvous_dir))
                for rank in range(2)
            )
            groups = [
                [_start(case, {})],
                [_start(case, worker_env.environment()) for worker_env in pair],
            ]
            turns = [[_turn(workers) for workers in groups] for _ in range(1 + ROUNDS)]
            for worker in (*groups[0], *groups[1]):
                worker.communicate()
        one, two = (
            1000 * statistics.median(chain(*times)) for times in zip(*turns[1:], strict=True)
        )
        label = f"{name}, dense layers by feature" if settings else name
        print(f"| {label} | {one:,.0f} ms | {two:,.0f} ms | {one / two:.2f} |", flush=True)


def _start(case: int, environment: dict[str, str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, __file__, "--serve", str(case)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _turn(workers: list[subprocess.Popen[str]]) -> list[float]:
    """Have the workers step for one turn, and return the step times of rank 0."""
    for worker in workers:
        print(file=worker.stdin, flush=True)
    lines = [worker.stdout.readline() for worker in workers]
    return list(map(float, lines[0].split()))


def estimated(corpus: Path) -> None:
    """Print the speed-ups that a cost model of ring collectives gives for 8 and 64 devices."""
    nets = {
        "AlexNet": open_model(NETS / "alexnet.yaml", "train"),
        "AlexNet, dense layers by feature": open_model(
            NETS / "alexnet.yaml", "train", settings=HYBRID
        ),
        "ResNet-50": open_model(corpus / "caffe/resnet/ResNet-50-deploy.prototxt", "train"),
    }
    print("| net | devices | sent by each | exchanges | computing | sending | speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, model in nets.items():
        graph = model.graph("train")
        batch = next(iter(graph.sources)).shape[0]
        work = sum(n.layer.multiply_adds([v.shape for v in n.inputs]) for n in graph.nodes) / batch
        computing = 3 * work * SAMPLES_PER_DEVICE / MULTIPLY_ADDS_PER_SECOND
        for devices in (8, 64):
            passes = _ring_passes(graph, devices * SAMPLES_PER_DEVICE)
            sent = 4 * sum(passes) * (devices - 1) / devices
            sending = sent / BYTES_PER_SECOND + len(passes) * (devices - 1) * SECONDS_PER_HOP
            print(
                f"| {name} | {devices} | {sent / 1e6:,.0f} MB | {len(passes)} "
                f"| {1000 * computing:.0f} ms | {1000 * sending:.0f} ms "
                f"| {devices * computing / (computing + sending):.1f} |"
            )


def _ring_passes(graph: Graph, batch: int) -> list[int]:
    """Return the floats of each pass round the ring. A gather takes one, and its gradient two."""
    partitioned = [n for n in graph.nodes if n.layer.partition == "feature" and n.params]
    gathered = [n.inputs[0] for n in partitioned[:1]] + [n.outputs[0] for n in partitioned]
    sizes = [batch * math.prod(value.shape[1:]) for value in gathered]
    # Batch norm sends two float64 for each channel.
    sizes += [4 * n.inputs[0].shape[1] for n in graph.nodes if n.layer.kind == "batch_norm"]
    slots = (slot for n in graph.nodes if n not in partitioned for slot in n.slots.values())
    return sizes * 3 + [sum(math.prod(slot.shape) for slot in slots if slot.learned)] * 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["measured", "estimated"])
    parser.add_argument("--corpus", type=Path, default=Path(__file__).parents[2] / "shared/corpus")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve is not None:
        serve(args.serve)
    else:
        if "measured" in args.parts:
            measured()
        if "estimated" in args.parts:
            estimated(args.corpus)
