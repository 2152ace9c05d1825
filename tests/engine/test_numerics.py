"""Formulas against independent ones, and their behaviour at the ends of float32."""

import numpy as np
import pytest
import torch
from helpers import error, noise

import netwright
from netwright.engine.context import PassContext
from netwright.infer.backends.choice import start_engine
from netwright.model.opening import open_model
from netwright.model.weights import InitialWeights

pytestmark = pytest.mark.parametrize("engine", ["tuned", "reference"])
HUGE = np.float32(3e38)


def output(layer, x, engine, phase="test", **others):
    inputs = {"x": x} | others
    job = {"inputs": {name: list(np.shape(a)) for name, a in inputs.items()}, "layers": [layer]}
    (result,) = netwright.load(job, engine=engine, phase=phase).predict(inputs).values()
    return result


def test_softmax_of_huge_scores(engine):
    got = output("softmax", np.array([[HUGE, -HUGE, HUGE], [1000, 0, -1000]]), engine)
    assert got.tolist() == [[0.5, 0, 0.5], [1, 0, 0]]


def test_cross_entropy_of_huge_scores(engine):
    scores = np.array([[1e30, -1e30], [0, 0]])
    assert output("cross_entropy", scores, engine, label=[1, 0]) == pytest.approx(1e30)


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 1e3), (1e18, 0), (5e37, 0), (0, 3e38)])
def test_batch_norm_of_any_finite_input(engine, scale, offset):
    x = (noise(8, 3, 4, 4) * scale + offset).astype(np.float32)
    exact = x.astype(np.float64)
    centred = exact - exact.mean((0, 2, 3), keepdims=True)
    want = centred / np.sqrt(np.square(centred).mean((0, 2, 3), keepdims=True) + 1e-5)
    assert np.abs(output("batch_norm", x, engine, "train") - want).max() < 1e-5


def test_lrn_is_pytorchs(engine):
    x = noise(2, 7, 3, 3)
    want = torch.nn.functional.local_response_norm(torch.from_numpy(x), 5, 0.5, 0.6, 2)
    assert error(output({"lrn": {"alpha": 0.5, "beta": 0.6, "k": 2}}, x, engine), want) < 1e-6


def test_dropout_keeps_the_mean_and_treats_samples_apart(engine):
    got = output({"dropout": 0.25}, np.ones((2, 20_000)), engine, "train")
    assert set(np.unique(got)) == {0, np.float32(1 / 0.75)}
    assert got.mean() == pytest.approx(1, abs=0.01)
    assert abs(np.corrcoef(got)[0, 1]) < 0.03


def test_crop_gives_each_image_its_own_place_and_mirror(engine):
    x = np.broadcast_to(np.arange(36).reshape(6, 6), (400, 1, 6, 6))
    got = output({"crop": {"size": 4, "flip": True}}, x, engine, "train")
    windows = [x[0, 0, top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    possible = {tuple(each.ravel()) for window in windows for each in (window, window[:, ::-1])}
    assert {tuple(image.ravel()) for image in got} == possible


def test_a_wide_convolution_gives_pytorchs_answer(engine):
    x = noise(8, 128, 16, 16)
    net = netwright.load({"inputs": {"x": list(x.shape)}, "layers": [{"conv": 128}]}, engine=engine)
    weight = torch.from_numpy(net.weights()["conv1.weight"])
    want = torch.nn.functional.conv2d(torch.from_numpy(x), weight, padding=1)
    assert error(net.predict({"x": x})["conv1"], want) < 1e-5
    assert error(net.predict({"x": x[:1]})["conv1"], want[:1]) < 1e-5


OPTIMIZERS = {
    "sgd": lambda w: torch.optim.SGD(w, 0.01, momentum=0.9, weight_decay=0.1),
    "nag": lambda w: torch.optim.SGD(w, 0.01, momentum=0.9, weight_decay=0.1, nesterov=True),
    "adagrad": lambda w: torch.optim.Adagrad(w, 0.01, weight_decay=0.1, eps=1e-8),
    "rmsprop": lambda w: torch.optim.RMSprop(w, 0.01, alpha=0.9, weight_decay=0.1),
    "adadelta": lambda w: torch.optim.Adadelta(w, 0.01, eps=1e-8, weight_decay=0.1),
    "adam": lambda w: torch.optim.Adam(w, 0.01, weight_decay=0.1),
    "adamw": lambda w: torch.optim.AdamW(w, 0.01, weight_decay=0.1),
    "adamax": lambda w: torch.optim.Adamax(w, 0.01, weight_decay=0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_update_rules_are_pytorchs(engine, optimizer):
    solver = {"optimizer": optimizer, "momentum": 0.9, "weight_decay": 0.1, "clip_norm": 0.5}
    layers = [{"conv": {"filters": 3, "bias": False}}, "global_pool", "cross_entropy"]
    job = {"inputs": {"x": [4, 2, 5, 5], "label": [4]}, "layers": layers, "solver": solver}
    trainer = netwright.Trainer(job, engine=engine)
    module, labels = trainer.net.module(), torch.tensor([0, 1, 2, 1])
    theirs = OPTIMIZERS[optimizer](module.parameters())
    for step in range(5):
        x = 5 * noise(4, 2, 5, 5, seed=step)
        theirs.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(torch.from_numpy(x)).flatten(1), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        theirs.step()
        assert trainer.step({"x": x, "label": labels}) == pytest.approx(loss.item(), rel=1e-5)
    assert error(trainer.net.weights()["conv1.weight"], module.conv1.weight.detach()) < 1e-5


@pytest.mark.parametrize(
    "x",
    [-1 - abs(noise(8, 3, 5, 5)), np.full((8, 3, 5, 5), -7.3, np.float32), 1e4 + noise(8, 3, 5, 5)],
    ids=["negative", "constant", "far from 0"],
)
def test_caffes_batch_norm_in_training_agrees_with_float64(engine, x):
    layers = [{"batch_norm": {"affine": False, "summed": True}}, "scale"]
    model = open_model({"inputs": {"x": list(x.shape)}, "layers": layers}, "train")
    graph, ours = model.graph("train"), start_engine(InitialWeights(model), engine, "cpu")
    given, dy = ours.tensor(x).requires_grad_(), torch.from_numpy(noise(*x.shape, seed=1))
    with ours.running():
        (y,) = ours.forward(
            graph,
            {graph.input_value("x"): given},
            [graph.output_value("scale1")],
            PassContext(True),
        )
        got = y, *torch.autograd.grad(y, [given, ours.tensors["scale1.weight"]], dy)

    exact, gain = (
        torch.from_numpy(x).double().requires_grad_(),
        torch.ones(3).double().requires_grad_(),
    )
    centred = exact - exact.mean((0, 2, 3), keepdim=True)
    y = (
        centred
        / (centred.square().mean((0, 2, 3), keepdim=True) + 1e-5).sqrt()
        * gain[:, None, None]
    )
    for own, want in zip(
        got, (y, *torch.autograd.grad(y, [exact, gain], dy.double())), strict=True
    ):
        assert (own - want).abs().max() <= 1e-6 * max(want.abs().max(), 1)
