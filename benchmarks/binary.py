"""Time binary inference beside the best float inference.

    python benchmarks/binary.py [SYMBOL PARAMS]

First a 3x3 layer at each of ResNet-18's shapes, from floats to floats with the packing included,
beside PyTorch's float convolution; both on channels-last tensors. Then `net.predict` on the binary
example beside its float twin and, given the files of BMXNet's ImageNet ResNet-18, on that beside
ONNX Runtime with float layers in its place. The contenders take turns, and each time is the median.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import netwright
from netwright.engine.call import Pass
from netwright.kernels.xnor_counts import methods
from netwright.run.model import open_model
from netwright.run.net import start_engine
from netwright.run.weights import Start
from netwright.spec.layers.activation import Relu
from netwright.spec.layers.binary import BinaryConv, Quantize
from netwright.spec.layers.linear import Conv

EXAMPLES = Path(__file__).parents[1] / "examples"
SHAPES = [(64, 56), (128, 28), (256, 14), (512, 7)]
ROUNDS, SECONDS_PER_TURN = 30, 0.1


def race(*contenders: Callable[[], object]) -> list[float]:
    """Milliseconds. A pause between turns lets the last one's threads go to sleep."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for run, own in zip(contenders, times, strict=True):
            time.sleep(0.05)
            run()
            end = time.perf_counter() + SECONDS_PER_TURN
            while (start := time.perf_counter()) < end:
                run()
                own.append(1000 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def print_row(what: str, peer: str, theirs: float, ours: float) -> None:
    print(f"| {what} | {peer} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.1f} |", flush=True)


@torch.no_grad()
def layer(channels: int, side: int) -> list[float]:
    job = {"inputs": {"x": [1, channels, side, side]}, "layers": [{"binary_conv": channels}]}
    model = open_model(job, "test")
    graph, engine = model.graph("test"), start_engine(Start(model), "tuned", "cpu")
    x = engine.tensor(np.random.default_rng(0).standard_normal(job["inputs"]["x"]))
    weight, fed, asked = (
        engine.tensors["binary_conv1.weight"],
        {graph.fed("x"): x},
        graph.ends(scores=False),
    )
    with engine.running():
        return race(
            lambda: torch.nn.functional.conv2d(x, weight, padding=1),
            lambda: engine.forward(graph, fed, asked, Pass()),
        )


def float_twin(symbol: Path, file: Path) -> None:
    """The same net with float convolutions, and ReLU in place of each sign."""

    def twin(own):
        if isinstance(own, BinaryConv):
            return Conv(**{name: getattr(own, name) for name in Conv.model_fields})
        return Relu(name=own.name, inputs=own.inputs) if isinstance(own, Quantize) else own

    job = open_model(symbol, "test", shapes={"data": (1, 3, 224, 224)}).job
    netwright.load(job.but(layers=tuple(map(twin, job.layers)))).save(file)


def whole_net(symbol: Path, params: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        float_twin(symbol, file := Path(folder, "float.onnx"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    net, random = netwright.load(symbol, params, device="cpu"), np.random.default_rng(0)
    one, many = (
        {"data": 60 * random.standard_normal((n, 3, 224, 224), np.float32)} for n in (1, 32)
    )
    theirs, ours, batched = race(
        lambda: session.run(None, one), lambda: net.predict(one), lambda: net.predict(many)
    )
    print_row("ResNet-18, batch 1", "ONNX Runtime", theirs, ours)
    print(f"| ResNet-18, per picture of batch 32 | | | {batched / 32:.2f} | |")


def examples() -> None:
    nets = [
        netwright.load(EXAMPLES / f"fashion-{kind}.yaml", device="cpu")
        for kind in ("float", "binary")
    ]
    batch = {"data": np.random.default_rng(0).standard_normal((128, 1, 28, 28), np.float32)}
    theirs, ours = race(*(functools.partial(net.predict, batch) for net in nets))
    print_row("the Fashion-MNIST example, batch 128", "netwright", theirs, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, help="the symbol and the weights")
    files = parser.parse_args().files
    print(f"{methods()[0]} kernels, {torch.get_num_threads()} threads\n")
    print("| what | float peer | float, ms | binary, ms | ratio |\n|---|---|--:|--:|--:|")
    for channels, side in SHAPES:
        print_row(
            f"3x3 layer, {channels} channels of {side}x{side}", "PyTorch", *layer(channels, side)
        )
    examples()
    if files:
        whole_net(*files)


if __name__ == "__main__":
    main()
