"""The XNOR kernels equal the float path exactly, and the gradients are the stated ones."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import error, noise, same_arrays
from torch.utils._python_dispatch import TorchDispatchMode

import netwright
from netwright.engine.context import PassContext
from netwright.engine.cpu import xnor
from netwright.kernels.xnor_counts import methods
from netwright.spec.layers.linear import Window

pytestmark = pytest.mark.usefixtures("any_size")


def signs(x):
    return torch.where(x < 0, -1.0, 1.0)


def with_zeros(*shape, seed):
    """Exact zeros of both signs are among the values."""
    return torch.from_numpy(noise(*shape, seed=seed).round(1))


@pytest.fixture(params=["avx2", "portable"])
def method(request, monkeypatch):
    if request.param not in methods():
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setattr(xnor, "methods", lambda: (request.param,))
    return request.param


@pytest.mark.parametrize("seed", range(60))
def test_a_kernel_equals_the_float_convolution(method, seed):
    random = np.random.default_rng(seed)
    kernel, stride, dilation = (tuple(random.integers(1, most, 2).tolist()) for most in (5, 4, 3))
    window = Window(kernel, stride, tuple(random.integers(3, size=2).tolist()), dilation)
    groups, channels, filters, batch = random.integers(1, [4, 200, 140, 4]).tolist()
    pad_value, size = seed % 3 - 1, np.add(window.extent, random.integers(6, size=2))
    x, weight = (
        with_zeros(batch, groups * channels, *size, seed=seed),
        with_zeros(groups * filters, channels, *kernel, seed=1),
    )
    padded = F.pad(signs(x), np.repeat(window.pad[::-1], 2).tolist(), value=pad_value)
    want = F.conv2d(padded.double(), signs(weight).double(), None, stride, 0, dilation, groups)
    assert torch.equal(xnor.product(x, weight, window, groups, pad_value).double(), want)


@pytest.mark.parametrize("w", [1, -1])
@pytest.mark.parametrize("nibble", [(1, 1, 1, 1), (-1, -1, -1, 1)])
def test_the_longest_sums_do_not_overflow(method, nibble, w):
    terms, window = 50_000, Window((1, 1), (1, 1), (0, 0), (1, 1))
    pattern = torch.tensor(nibble).repeat(terms // 4).float()
    got = xnor.product(pattern.view(1, -1, 1, 1), (w * pattern).view(1, -1, 1, 1), window, 1, 1)
    assert got.item() == w * terms


def net_pair(layers, shape, seed=0):
    """The tuned and the reference net, on random weights and statistics of both signs."""
    job = {"inputs": {"x": list(shape)}, "layers": layers}
    nets = [netwright.load(job, engine=engine, device="cpu") for engine in ("tuned", "reference")]
    arrays = {
        n: 3 * noise(*x.shape, seed=seed + i).round(1)
        for i, (n, x) in enumerate(nets[0].weights().items())
    }
    for net in nets:
        net.set_weights({n: abs(x) if n.endswith("variance") else x for n, x in arrays.items()})
    return nets


def kernels_of(net, x):
    runner, seen = net._runner(), []
    engine, graph = runner.backend, runner.graph
    with torch.no_grad():
        fed = {graph.input_value("x"): engine.tensor(x)}
        engine.forward(
            graph,
            fed,
            graph.outputs(scores=False),
            PassContext(),
            lambda each, _: seen.append(each.kernel),
        )
    return [kernel.partition(",")[0] for kernel in seen]


def block(channels, **options):
    conv = {"binary_conv": {"filters": channels, **options}}
    return [
        "batch_norm",
        {"quantize": {"gradient_only": True}},
        conv,
        "batch_norm",
        {"relu": 0.1},
        conv,
        {"add": "x"},
    ]


@pytest.mark.parametrize("channels", [16, 33, 64, 130])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"count": True, "pad_value": 0},
        {"scale": "filter", "bias": True, "pad_value": -1},
        {"scale": "tensor", "bias": True, "count": True},
    ],
    ids=str,
)
def test_the_fused_plan_equals_the_reference_exactly(method, channels, options):
    tuned, reference = net_pair(
        [*block(channels, **options), {"binary_dense": 7}], (2, channels, 5, 6)
    )
    for x in (noise(2, channels, 5, 6).round(1), noise(3, channels, 5, 6, seed=1)):
        assert kernels_of(tuned, x) == ["packed signs", "XNOR", "XNOR", "XNOR"]
        for outputs in (["add1"], ["binary_dense1"], ["binary_conv1", "binary_conv2"]):
            assert same_arrays(
                tuned.predict({"x": x}, outputs), reference.predict({"x": x}, outputs)
            )


def test_new_weights_reach_the_kernels():
    tuned, reference = net_pair(block(32), (1, 32, 4, 4))
    before = tuned.predict(inputs := {"x": noise(1, 32, 4, 4)})
    for net in (tuned, reference):
        net.set_weights({"binary_conv1.weight": noise(32, 32, 3, 3, seed=9)})
    assert same_arrays(tuned.predict(inputs), reference.predict(inputs))
    assert not same_arrays(tuned.predict(inputs), before)


@pytest.mark.parametrize(
    "spoilt", ["x", "batch_norm1.mean", "batch_norm2.weight", "binary_conv2.weight"]
)
def test_a_nan_is_not_hidden(spoilt, said):
    nets, x = net_pair(block(32), (1, 32, 6, 6)), noise(1, 32, 6, 6)
    for net in nets:
        arrays = net.weights() | {"x": x}
        arrays[spoilt].flat[0] = np.nan
        net.set_weights({name: array for name, array in arrays.items() if name != "x"})
    got, want = (net.predict({"x": x}, ["binary_conv2"])["binary_conv2"] for net in nets)
    assert np.isnan(want).any()
    assert np.array_equal(got, want, equal_nan=True)
    assert spoilt == "binary_conv2.weight" or {f.code for f in said} == {"non-finite"}


def test_a_nan_stops_training():
    job = {
        "inputs": {"x": [4, 32, 6, 6], "label": [4]},
        "layers": [{"binary_conv": 8}, {"dense": 2}, "cross_entropy"],
    }
    with pytest.raises(netwright.TrainingFault):
        netwright.Trainer(job).step({"x": np.full((4, 32, 6, 6), np.nan), "label": np.zeros(4)})


@pytest.mark.parametrize("engine", ["tuned", "reference"])
def test_the_default_gradient_is_the_clipped_straight_through_one(engine):
    layers = [
        {"variable": [4, 32, 5, 5]},
        {"binary_conv": {"filters": 8, "scale": "filter"}},
        {"product": {"from": "dy", "loss_weight": 1}},
    ]
    trainer = netwright.Trainer(
        {"inputs": {"dy": [4, 8, 5, 5]}, "layers": layers, "solver": {"lr": 1}}, engine=engine
    )
    before = {
        "variable1.weight": noise(4, 32, 5, 5),
        "binary_conv1.weight": noise(8, 32, 3, 3, seed=1),
    }
    trainer.net.set_weights(before)
    trainer.step({"dy": (dy := noise(4, 8, 5, 5, seed=2))})

    x, weight = real = [torch.tensor(array, requires_grad=True) for array in before.values()]
    x_signs, weight_signs = (signs(t) + (t.clamp(-1, 1) - t.clamp(-1, 1).detach()) for t in real)
    y = (
        F.conv2d(F.pad(x_signs, [1] * 4, value=1), weight_signs)
        * weight.detach().abs().mean((1, 2, 3))[:, None, None]
    )
    for name, want in zip(
        before, torch.autograd.grad(y, [x, weight], torch.from_numpy(dy)), strict=True
    ):
        assert error(before[name] - trainer.net.weights()[name], want) < 1e-5


@pytest.mark.parametrize("kind", ["conv", "binary_conv"])
def test_cudnn_stays_off_in_both_passes(kind):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if "convolution" in str(function):
                seen.append((str(function), torch.backends.cudnn.enabled))
            return function(*arguments, **keywords or {})

    seen, layers = [], [{kind: {"filters": 2, "cudnn": False, "loss_weight": 1}}]
    trainer = netwright.Trainer(
        {"inputs": {"x": [1, 2, 4, 4]}, "layers": layers}, engine="reference", device="meta"
    )
    with Watch():
        trainer.step({"x": noise(1, 2, 4, 4)})
    assert seen == [
        ("aten.convolution.default", False),
        ("aten.convolution_backward.default", False),
    ]
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("scale", ["none", "filter", "tensor"])
def test_weights_at_one_bit_each_give_the_same_answers(cli, scale):
    net, _ = net_pair(block(64, scale=scale), (1, 64, 4, 4))
    net.save("real.yaml")
    assert cli("convert real.yaml bits.yaml --one-bit --json").json["relative_error"] == 0
    inputs = {"x": noise(2, 64, 4, 4)}
    assert same_arrays(
        netwright.load("bits.yaml", device="cpu").predict(inputs), net.predict(inputs)
    )
    assert Path("bits.safetensors").stat().st_size < Path("real.safetensors").stat().st_size / 20


@pytest.mark.parametrize(
    "layers",
    [
        [{"binary_conv": {"filters": 32, "scale": "filter"}}, {"binary_conv": 8}],
        [{"binary_dense": {"units": 64, "scale": "tensor"}}, {"binary_dense": 8}],
        [{"binary_conv": 32}, "batch_norm", {"binary_conv": 8}],
        [
            {"binary_conv": {"filters": 32, "name": "a"}},
            {"conv": {"filters": 32, "bias": False, "params": {"weight": {"share": "a.weight"}}}},
        ],
    ],
    ids=["scale", "dense", "batch_norm", "shared"],
)
def test_onnx_runtime_gives_the_same_results_after_its_optimisations(layers):
    net = netwright.load({"inputs": {"x": [4, 32, 8, 8]}, "layers": layers}, device="cpu")
    net.save("net.onnx")
    inputs = {"x": noise(4, 32, 8, 8)}
    (got,) = onnxruntime.InferenceSession("net.onnx").run(None, inputs)
    assert error(got, *net.predict(inputs).values()) < 1e-5
