"""One check for every kind of layer: tuned against reference, and that against calculus."""

import numpy as np
import pytest
import torch
from helpers import error

import netwright
from netwright.engine import winograd
from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.run.model import open_model
from netwright.run.samples import random_inputs
from netwright.spec.layers import KINDS


@netwright.layer("Gate")
class Gate(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.mix = torch.nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * self.mix(x).sigmoid()


INPUTS = {"x": [3, 6, 7, 9], "y": [3, 6, 7, 9], "label": [3]}
NETS = [
    [{"conv": 5}],
    [{"conv": {"filters": 4, "kernel": [3, 2], "stride": [2, 1], "pad": [0, 2], "bias": False}}],
    [{"conv": {"filters": 9, "groups": 3, "dilation": 2}}],
    [{"conv": 4}, "relu", {"max_pool": {"kernel": 3, "stride": 2, "rounding": "ceil"}}],
    [{"conv": 4}, {"relu": 0.1}, "max_pool"],
    [{"dense": 5}, "relu"],
    [{"dense": {"units": 5, "transpose": True, "bias": False}}],
    [{"embedding": {"from": "label", "entries": 4, "units": 5}}],
    [{"one_hot": {"from": "label", "entries": 4}}, {"dense": 2}],
    ["max_pool", "relu"],
    [{"max_pool": {"kernel": 3, "stride": 2, "pad": 2}}],
    [{"avg_pool": {"kernel": 3, "stride": 2, "pad": 1, "rounding": "ceil"}}],
    [{"avg_pool": {"kernel": 3, "pad": 2, "count_padding": False}}],
    ["global_pool"],
    [{"global_pool": "max"}],
    ["batch_norm"],
    ["batch_norm", "relu"],
    ["batch_norm", {"add": "y"}, "relu"],
    ["batch_norm", {"add": "x"}],
    [{"dense": 5}, "batch_norm", "relu"],
    [
        {
            "residual": {
                "layers": [{"conv": 4}, "batch_norm"],
                "shortcut": [{"conv": 4}, "batch_norm"],
            }
        }
    ],
    [{"lrn": {"size": 3, "alpha": 0.7}}],
    [{"lrn": {"size": 9, "alpha": 2, "beta": 0.4, "k": 2}}],
    ["relu"],
    [{"relu": -0.5}],
    ["sigmoid"],
    [{"tanh": {"gain": 1.7, "slope": 0.6}}],
    ["silu"],
    ["gelu"],
    [{"multiply": -2.5}],
    ["softmax"],
    [{"softmax": {"axis": None, "groups": 2, "flatten": True}}],
    ["identity", "flatten"],
    [{"add": ["x", "y", "x"]}, "relu"],
    [{"concat": {"from": ["x", "y"], "axis": -1}}],
    [{"slice": {"outputs": ["a", "b"]}}],
    [{"write": "unused.csv"}, "sigmoid"],
    [{"dropout": 0.3}],
    [{"crop": {"size": [4, 5], "flip": True}}],
    [{"noise": [3, 4]}, {"dense": 2}],
    [{"dense": 4}, {"cross_entropy": {"label_smoothing": 0.2}}],
    [{"squared_error": "y"}],
    [{"dense": 4}, {"accuracy": 2}],
    [{"top_classes": 3}],
    [{"Gate": {"channels": 6}}],
]


class Subject:
    """A net with random weights and inputs, and a random weighting of its outputs as the loss."""

    def __init__(self, layers, inputs=INPUTS):
        self.model = open_model({"inputs": inputs, "layers": layers}, "train")
        self.graph, random = self.model.graph("train"), np.random.default_rng(1)
        self.asked = self.graph.ends(scores=True)
        fed = random_inputs(self.graph, self.graph.between((), self.asked)[1])
        self.indices = {value: x for value, x in fed.items() if x.dtype.kind == "i"}
        self.point = {value: x.astype(float) for value, x in fed.items() if x.dtype.kind == "f"}
        for name, parameter in self.model.parameters.items():
            values = random.normal(0, 0.3, parameter.shape)
            self.point[name] = values if parameter.slot.learned else 0.5 + abs(values)
        self.weighting = [random.standard_normal(value.shape) for value in self.asked]

    def run(self, kind, training, point=None, device="cpu", dtype=torch.float64):
        """The loss; its gradients; and the outputs with the new statistics."""
        point, during = point or self.point, Pass(training, seed=3)
        engine = Engine(self.model.parameters, point, kind, torch.device(device), dtype)
        inputs = {
            v: engine.tensor(x).requires_grad_() for v, x in point.items() if type(v) is not str
        }
        fed = inputs | {value: engine.tensor(x) for value, x in self.indices.items()}
        leaves = {key: x for key, x in (inputs | engine.tensors).items() if x.requires_grad}
        with engine.running():
            outputs = engine.forward(self.graph, fed, self.asked, during)
            pairs = zip(outputs, self.weighting, strict=True)
            loss = sum((y * torch.as_tensor(w, device=y.device)).sum() for y, w in pairs)
            found = torch.autograd.grad(loss, list(leaves.values())) if loss.requires_grad else ()
        values = dict(zip(self.asked, outputs, strict=True)) | during.statistics
        gradients = dict(zip(leaves, found, strict=False))
        return loss.item(), *(
            {k: x.detach().cpu().numpy() for k, x in d.items()} for d in (gradients, values)
        )


def check(subject, training, device="cpu"):
    _, gradients, values = subject.run("reference", training)
    assert all(values[value].shape == value.shape for value in subject.asked)
    for dtype, tolerance in ((torch.float64, 1e-10), (torch.float32, 2e-5)):
        _, tuned_gradients, tuned_values = subject.run("tuned", training, None, device, dtype)
        assert tuned_values.keys() == values.keys()
        assert all(error(tuned_values[key], values[key]) < tolerance for key in values)
        assert tuned_gradients.keys() == gradients.keys()
        # Against the largest, since a bias before batch norm has a gradient of rounding alone.
        scale = max(map(np.linalg.norm, gradients.values()), default=0)
        for key, gradient in gradients.items():
            assert np.linalg.norm(tuned_gradients[key] - gradient) <= tolerance * scale, key

    for key, gradient in gradients.items():
        nudge = 1e-7 * np.random.default_rng(2).standard_normal(gradient.shape)
        up, down = (
            subject.run("reference", training, subject.point | {key: subject.point[key] + way})[0]
            for way in (nudge, -nudge)
        )
        assert (up - down) / 2 == pytest.approx(np.sum(gradient * nudge), rel=1e-5, abs=1e-12)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layers", NETS, ids=str)
def test_value_and_gradient(layers, training):
    check(Subject(layers), training)


@pytest.mark.gpu
@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layers", NETS, ids=str)
def test_value_and_gradient_on_cuda(layers, training, cudnn, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    check(Subject(layers), training, "cuda")


@pytest.mark.parametrize("seed", range(12))
def test_winograd(seed, monkeypatch):
    monkeypatch.setattr(winograd, "pays", lambda layer, shape: True)
    monkeypatch.setattr(winograd, "_TILES_AT_ONCE", 10)
    random, kernel = np.random.default_rng(seed), (3, 5)[seed % 2]
    shape = [*random.integers(1, 6, 2).tolist(), *random.integers(kernel, 15, 2).tolist()]
    conv = {"filters": 1 + seed, "kernel": kernel, "pad": random.integers(kernel, size=2).tolist()}
    check(
        Subject([{"conv": conv | {"bias": seed < 8}}, "relu"][: 1 + seed % 3], {"x": shape}), True
    )


def test_every_kind_is_checked():
    assert {layer.kind for net in NETS for layer in Subject(net).model.job.layers} == set(KINDS)


@pytest.mark.parametrize("engine", ["tuned", "reference"])
@pytest.mark.parametrize("layers", NETS, ids=str)
def test_a_whole_step_leaves_no_tensor_on_the_cpu(layers, engine):
    """The meta device refuses to mix with the CPU, as CUDA does."""
    head = [{"dense": {"units": 4, "name": "head"}}, {"cross_entropy": {"name": "loss"}}]
    solver = {"optimizer": "adamw", "clip_norm": 1}
    job = {"inputs": INPUTS, "layers": layers + head, "solver": solver}
    trainer = netwright.Trainer(job, engine=engine, device="meta")
    assert np.isnan(trainer.step({name: np.zeros(shape) for name, shape in INPUTS.items()}))
