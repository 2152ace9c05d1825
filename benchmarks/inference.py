"""Inference latency at batch size 1, through `net.predict`, against the float runtimes."""

import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from harness import Options, Row, time_interleaved

import netwright
from netwright.engine.context import PassContext
from netwright.export.onnx import Export
from netwright.infer.backends.choice import start_engine
from netwright.model.opening import open_model
from netwright.model.subgraph import Subgraph
from netwright.model.weights import InitialWeights
from netwright.spec.job import Job
from netwright.spec.layers.activation import Relu
from netwright.spec.layers.binary import BinaryConv, Quantize
from netwright.spec.layers.linear import Conv

FLOAT_NETS = {
    "alexnet": ("caffe/bvlc/models/bvlc_alexnet/deploy.prototxt", 227),
    "googlenet": ("caffe/bvlc/models/bvlc_googlenet/deploy.prototxt", 224),
    "resnet50": ("caffe/resnet/ResNet-50-deploy.prototxt", 224),
    "yolov4-tiny": ("darknet/alexeyab/cfg/yolov4-tiny.cfg", 416),
    "yolo-fastest": ("darknet/yolo-fastest/yolo-fastest-1.1.cfg", 320),
}
BINARY_NETS = {
    "resnet18": ("mxnet/bmxnet/binarized_imagenet-resnet18-64bit-symbol.json", 224, 3.5),
    "tiny-yolo_xnor": ("darknet/alexeyab/cfg/tiny-yolo_xnor.cfg", 416, 3.0),
}
BINARY_LAYERS = [(64, 56), (128, 28), (256, 14), (512, 7)]
"""The channels and the side of each feature map, as in ResNet-18."""
_TURN_SECONDS, _ROUNDS_FACTOR = 0.15, 4


def _image(side: int) -> np.ndarray:
    return np.random.default_rng(0).random((1, 3, side, side), np.float32)


def _random_net(model: Path | Job, x: np.ndarray) -> netwright.Net:
    """Load a net with non-zero random weights that keep the activations in range."""
    net = netwright.load(model, shapes={"data": x.shape}, device="cpu")
    random = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) > 1:
            return random.standard_normal(shape, np.float32) * math.prod(shape[1:]) ** -0.5
        return random.normal(0 if name.endswith(("bias", "mean")) else 1, 0.1, shape)

    net.set_weights({name: draw(name, array.shape) for name, array in net.weights().items()})
    return net


def _export(model: Path | Job, x: np.ndarray, file: Path) -> None:
    graph = open_model(model, "test", shapes={"data": x.shape}).graph("test")
    Export(Subgraph.of(graph, None, None), _random_net(model, x).weights(), fixed=True).write(file)


def ours(model: Path, x: np.ndarray) -> Callable[[], object]:
    """Set up netwright's `predict`."""
    return partial(_random_net(model, x).predict, {"data": x})


def float_nets(options: Options) -> Iterator[Row]:
    """Compare each float net with the faster of ONNX Runtime and OpenCV."""
    for name in filter(options.wants, FLOAT_NETS):
        model = options.corpus / FLOAT_NETS[name][0]
        x = _image(FLOAT_NETS[name][1])
        with tempfile.TemporaryDirectory() as folder:
            weights = Path(folder, "net.weights" if model.suffix == ".cfg" else "net.caffemodel")
            _random_net(model, x).save(weights)
            _export(model, x, exported := Path(folder, "net.onnx"))
            contenders = {
                "netwright": partial(ours, model, x),
                "ONNX Runtime": partial(peers.onnx_runtime, exported, x),
                "OpenCV 4": partial(peers.opencv_4, model, weights, x),
            }
            times = time_interleaved(contenders, _ROUNDS_FACTOR * options.rounds, _TURN_SECONDS)
        our_time = times.pop("netwright")
        best = min(times, key=times.__getitem__)
        yield Row(f"inference, {name}", best, times[best], our_time, "ms", 1 / 1.05)


def _float_twin(model: Path, x: np.ndarray) -> Job:
    """Return a binary net's job with float convolutions, and a ReLU in place of each sign."""

    def twin(spec):
        if isinstance(spec, BinaryConv):
            return Conv(**{name: getattr(spec, name) for name in Conv.model_fields})
        return Relu(name=spec.name, inputs=spec.inputs) if isinstance(spec, Quantize) else spec

    job = open_model(model, "test", shapes={"data": x.shape}).job
    return job.with_changes(layers=tuple(map(twin, job.layers)))


def layer(channels: int, side: int, *, binary: bool) -> Callable[[], object]:
    """Set up a 3x3 convolution from channels-last floats to floats. Packing signs is included."""
    job = {"inputs": {"x": [1, channels, side, side]}, "layers": [{"binary_conv": channels}]}
    model = open_model(job, "test")
    graph = model.graph("test")
    engine = start_engine(InitialWeights(model), "tuned", "cpu")
    x = engine.tensor(np.random.default_rng(0).standard_normal(job["inputs"]["x"]))
    torch.set_grad_enabled(False)
    if not binary:
        return partial(
            torch.nn.functional.conv2d, x, engine.tensors["binary_conv1.weight"], padding=1
        )
    with engine.running():
        return partial(
            engine.forward,
            graph,
            {graph.input_value("x"): x},
            graph.outputs(scores=False),
            PassContext(),
        )


def binary_layers(options: Options) -> Iterator[Row]:
    """Compare single binary convolutions with PyTorch's float ones."""
    for channels, side in BINARY_LAYERS:
        contenders = {
            str(kind): partial(layer, channels, side, binary=kind) for kind in (False, True)
        }
        times = time_interleaved(contenders, _ROUNDS_FACTOR * options.rounds, _TURN_SECONDS)
        label = f"binary 3x3 layer, {channels} x {side}x{side}"
        yield Row(label, "PyTorch, float", *times.values(), "ms", 7)


def binary_nets(options: Options) -> Iterator[Row]:
    """Compare each binary net with its float twin on ONNX Runtime."""
    for name in filter(options.wants, BINARY_NETS):
        path, side, target = BINARY_NETS[name]
        model = options.corpus / path
        x = _image(side)
        with tempfile.TemporaryDirectory() as folder:
            _export(_float_twin(model, x), x, twin := Path(folder, "float.onnx"))
            contenders = {
                "float": partial(peers.onnx_runtime, twin, x),
                "ours": partial(ours, model, x),
            }
            times = time_interleaved(contenders, _ROUNDS_FACTOR * options.rounds, _TURN_SECONDS)
        label = f"binary inference, {name}"
        yield Row(label, "ONNX Runtime, float twin", *times.values(), "ms", target)
