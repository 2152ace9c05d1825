"""Mixed precision: emulated on the CPU, in real half on the CPU and on meta, and on a GPU."""

import numpy as np
import pytest
import torch
from helpers import error, noise, same_arrays, small_job

import netwright
from netwright import Trainer
from netwright.engine import precision
from netwright.engine.context import PassContext
from netwright.engine.engine import Engine, as_array
from netwright.engine.gradients import compute_gradients
from netwright.engine.precision import HALF_DTYPES, LossScale, MixedPrecision
from netwright.model.opening import open_model
from netwright.model.weights import InitialWeights

halves = pytest.mark.parametrize("half", HALF_DTYPES)


@netwright.layer("Mixer")
class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.conv(x))


@netwright.layer("Detour")
class Detour(torch.nn.Module):
    """The identity, by way of large values going forward, or large gradients going back."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor * self.factor / self.factor / self.factor


TWICE = {"from": ["conv1", "conv1"]}
IN_HALF = [
    *("relu", "prelu", "elu", "selu", "softsign", "abs", "sigmoid", "tanh", "silu", "gelu", "mish"),
    *("scale", "shift", "batch_norm", "max_pool", "avg_pool", "global_pool", "flatten", "identity"),
    *({kind: TWICE} for kind in ("add", "product", "maximum", "concat", "crop_like", "overlay")),
    {"dropout": 0.25},
    {"deconv": 3},
    {"conv": {"filters": 3, "cudnn": False}},
    {"reshape": [2, -1]},
    {"permute": [0, 2, 1, 3]},
    {"tile": 2},
    {"shuffle": 2},
    {"narrow": {"axes": [1], "starts": [1], "stops": [3]}},
    {"upsample": 2},
    {"space_to_depth": 2},
    {"slice": {"outputs": ["a"]}},
    "Mixer",
]
IN_FP32 = ["softmax", "lrn", "exp", {"binary_conv": 4}, {"relu": {"precision": "fp32"}}]


class Subject:
    def __init__(self, layer):
        layers = [{"conv": 4}, layer, {"dense": 3}, "cross_entropy"]
        self.model = open_model(
            {"inputs": {"x": [2, 2, 4, 4], "label": [2]}, "layers": layers}, "train"
        )
        self.graph = self.model.graph("train")

    def run(self, mixed, kind="tuned", device="cpu"):
        """The type of the layer's output, and the outcome."""
        graph, arrays = self.graph, InitialWeights(self.model).arrays()
        engine, seen = Engine(self.model.parameters, arrays, kind, torch.device(device)), {}
        given = {"x": noise(2, 2, 4, 4), "label": [0, 2]}
        fed = {graph.input_value(name): engine.tensor(x) for name, x in given.items()}
        output, context = graph.nodes[1].outputs[0], PassContext(True, mixed=mixed)
        outcome = compute_gradients(
            engine, graph, [fed], context, scale=64, watched=[output], watch=seen.update
        )
        return seen[output].dtype, outcome


def joined(outcome):
    return np.concatenate([as_array(x).ravel() for x in outcome.gradients.values()])


@pytest.mark.parametrize("layer", IN_HALF + IN_FP32, ids=str)
def test_each_kind_in_real_half_and_emulated(layer):
    subject = Subject(layer)
    want = joined(subject.run(None)[1])
    for half in HALF_DTYPES.values():
        real = MixedPrecision(half, emulated=False)
        ran = subject.run(MixedPrecision(half)), subject.run(real, "reference")
        for dtype, outcome in (*ran, subject.run(real, device="meta")):
            assert dtype == (half if layer in IN_HALF else torch.float32)
            kept = outcome.gradients | outcome.statistics
            assert {x.dtype for x in kept.values()} == {torch.float32}
        assert all(0 < error(joined(got), want) < 16 * torch.finfo(half).eps for _, got in ran)


@halves
def test_a_product_rounds_its_operands_and_result_and_sums_in_fp32(half):
    job = {"inputs": {"x": [2, 5000]}, "layers": [{"dense": {"units": 3, "bias": False}}]}
    model = open_model(job, "train")
    graph, x, weight = model.graph("train"), 1 + abs(noise(2, 5000)), 1 + abs(noise(3, 5000))
    engine = Engine(model.parameters, {"dense1.weight": weight}, "tuned", torch.device("cpu"))
    fed, context = (
        {graph.input_value("x"): engine.tensor(x)},
        PassContext(True, mixed=MixedPrecision(HALF_DTYPES[half])),
    )
    (got,) = engine.forward(graph, fed, [graph.output_value("dense1")], context)
    x, weight = (torch.from_numpy(array).to(HALF_DTYPES[half]).double() for array in (x, weight))
    assert torch.equal(got, (x @ weight.T).to(HALF_DTYPES[half]))


@halves
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_trains_as_fp32_does(half, device, said):
    trainers = [Trainer(small_job(precision=each), device=device) for each in (half, "fp32")]
    mixed, full = (trainer.run() for trainer in trainers)
    assert mixed["accuracy"] == full["accuracy"] == 1
    got, want = (trainer.net.weights()["conv1.weight"] for trainer in trainers)
    assert got.dtype == np.float32
    assert 0 < error(got, want) < 0.05
    assert not said


@halves
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_accelerator_gets_real_half_operands(half, device, monkeypatch):
    types = []

    def convolution(x, weight, *rest, real=torch.convolution):
        types.append((x.dtype, weight.dtype))
        assert not torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
        return real(x, weight, *rest)

    monkeypatch.setattr(torch, "convolution", convolution)
    Trainer(small_job(precision=half), device=device).step()
    assert set(types) == {(HALF_DTYPES[half], HALF_DTYPES[half])}


def state_of(trainer):
    return trainer.train_step.state.guard


def test_a_try_that_overflows_changes_nothing(said):
    eager = Trainer(small_job(precision="fp16", loss_scale=2.0**30))
    loss = eager.step()
    scale = state_of(eager).loss_scale.factor
    assert scale < 2**20
    modest = Trainer(small_job(precision="fp16", loss_scale=scale))
    assert modest.step() == loss
    assert same_arrays(eager.net.weights(), modest.net.weights())
    assert not said


def test_the_scale_saves_small_gradients():
    def gradient(**solver):
        job = small_job(lr=1e7, momentum=0, **solver)
        job["layers"][-1] = {"cross_entropy": {"loss_weight": 1e-7}}
        trainer = Trainer(job)
        before = trainer.net.weights()["conv1.weight"]
        trainer.step()
        return before - trainer.net.weights()["conv1.weight"]

    assert not gradient(precision="fp16", loss_scale=1).any()
    assert error(gradient(precision="fp16", loss_scale=2.0**24), gradient()) < 0.05


def test_the_scale_grows_back(monkeypatch):
    monkeypatch.setattr(precision, "STEPS_TO_DOUBLE", 3)
    trainer = Trainer(small_job(precision="fp16", loss_scale=4))
    for _ in range(7):
        trainer.step()
    assert state_of(trainer).loss_scale == LossScale(16, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("factor", "which"), [(1e3, "forward"), (1e-4, "backward")])
def test_a_layer_that_overflows_in_fp16_is_pinned(factor, which, device, said):
    job = small_job(precision="fp16", check=False)
    job["layers"].insert(1, {"Detour": {"name": "detour", "factor": factor}})
    assert Trainer(job, device=device).run()["accuracy"] == 1
    (found,) = said
    assert (found.code, found.severity, found.layer) == ("half-overflow", "warning", "detour")
    assert f"{which} pass" in found.message
    assert "The cause is precision" in found.message

    said.clear()
    Trainer(job, settings={"layers.detour.precision": "fp32"}, device=device).step()
    Trainer(job, settings={"solver.precision": "bf16"}, device=device).step()
    assert not said


def test_the_readers_of_a_huge_value_are_pinned_with_its_maker(said):
    job = small_job(precision="fp16", lr=0)
    job["layers"] = [{"conv": 4}, "relu", {"dense": 3}, "batch_norm", {"dense": 3}, "cross_entropy"]
    mixed, full = Trainer(job), Trainer(job, settings={"solver.precision": "fp32"})
    for trainer in (mixed, full):
        trainer.net.set_weights({"conv1.weight": 3e4 * noise(4, 1, 3, 3).clip(-2, 2)})
    assert mixed.step() == pytest.approx(full.step(), rel=1e-2)
    assert [found.layer for found in said] == ["conv1", "dense1"]
