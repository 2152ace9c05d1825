"""The float kernels against the reference engine, at seeded random shapes."""

import numpy as np
import pytest
import torch
from helpers import error, noise, same_arrays
from subjects import TOLERANCE, Subject, check

import netwright
from netwright.engine.cpu import dense, methods
from netwright.engine.cpu.methods import Method, Problem, Winograd
from netwright.engine.cpu.tensors import new_map
from netwright.engine.plan.chains import flush_negligible
from netwright.kernels.feature_maps import Window

pytestmark = pytest.mark.usefixtures("any_size")
TAILS = [
    [],
    ["relu"],
    [{"relu": 0.1}, {"max_pool": {"kernel": 3, "stride": 2, "pad": 1}}],
    ["batch_norm", {"relu": 0.1}],
    [{"batch_norm": {"affine": False}}, "scale", "relu", {"max_pool": {"rounding": "ceil"}}],
]


def sizes(random, low, high, count=None):
    return random.integers(low, high, count).tolist()


def check_both(layers, shape):
    for training in (True, False):
        check(Subject(layers, {"x": shape}), training, has_derivative=False)


@pytest.fixture
def divided(monkeypatch):
    """Has the work cut as for a few threads and a small cache, with the given way to convolve."""

    def use(random, side=0):
        threads = sizes(random, 1, 6)
        monkeypatch.setattr(methods, "_CACHE_BUDGET", sizes(random, 200, 20_000))
        monkeypatch.setattr(
            methods,
            "choose",
            lambda problem, _, packed: (
                Winograd(problem, threads, side) if side else Method(problem, threads)
            ),
        )

    return use


@pytest.mark.parametrize("seed", range(30))
def test_direct_convolution(seed, divided):
    divided(random := np.random.default_rng(seed))
    groups, kernel = sizes(random, 1, 3), sizes(random, 1, 6, 2) if seed % 4 else [1, 1]
    conv = {
        "filters": groups * sizes(random, 1, 70),
        "groups": groups,
        "kernel": kernel,
        "bias": seed % 3 > 0,
    }
    conv |= {"stride": sizes(random, 1, 4, 2), "pad": sizes(random, 0, 4, 2)} if seed % 8 else {}
    shape = [sizes(random, 2, 4), groups * sizes(random, 1, 40), *sizes(random, 7, 16, 2)]
    check_both([{"conv": conv}, *TAILS[seed % len(TAILS)]], shape)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("kernel", "side"), [(k, s) for k, sides in methods._TILE_SIDES.items() for s in sides]
)
def test_winograd(kernel, side, seed, divided):
    divided(random := np.random.default_rng([kernel, side, seed]), side)
    conv = {"filters": sizes(random, 1, 70), "kernel": kernel, "pad": sizes(random, 0, 6, 2)}
    shape = [sizes(random, 1, 5), sizes(random, 1, 40), *sizes(random, kernel + 1, 24, 2)]
    check_both([{"conv": conv}, *TAILS[seed % 2]], shape)


@pytest.mark.parametrize("side", [0, 6])
def test_slices_and_shortcuts(side, divided):
    divided(np.random.default_rng(side), side)
    layers = [
        {"narrow": {"axes": [1, 3], "starts": [3, 1], "stops": [23, 12], "name": "part"}},
        *({"conv": 20}, "batch_norm", {"add": "part"}, "relu"),
        *({"conv": 20}, {"add": "part"}, {"relu": 0.2}, {"concat": "relu1"}, "batch_norm"),
    ]
    check_both(layers, [2, 30, 9, 13])


@pytest.mark.parametrize("seed", range(24))
def test_pooling(seed):
    random = np.random.default_rng(seed)
    kernel = sizes(random, 1, 6, 2)
    pool = {"kernel": kernel, "stride": sizes(random, 1, 4, 2), "pad": sizes(random, 0, kernel)}
    pool |= {"rounding": ("floor", "ceil")[seed % 2]}
    layer = {"max_pool": pool} if seed % 3 else {"avg_pool": pool | {"count_padding": seed < 12}}
    check_both([layer, *TAILS[seed // 2 % 2]], [2, sizes(random, 1, 50), *sizes(random, 5, 14, 2)])


@pytest.mark.parametrize("seed", range(12))
def test_normalisation(seed):
    random = np.random.default_rng(seed)
    lrn = {"lrn": {"size": 2 * sizes(random, 0, 12) + 1, "alpha": 0.7, "k": 2}}
    shape = [sizes(random, 2, 5), sizes(random, 1, 90), *sizes(random, 3, 20, 2)]
    check_both([lrn, "batch_norm", *TAILS[seed % 3]], shape)


@pytest.mark.parametrize(
    "x",
    [
        1e4 + noise(4, 3, 9, 9),
        1e25 * noise(4, 3, 9, 9),
        np.pad([[[[1e6]]]], [(0, 3), (0, 2), (0, 40), (0, 40)]),
    ],
    ids=["far from 0", "squares that overflow", "an outlier"],
)
def test_batch_norm_keeps_its_digits(x):
    job = {"inputs": {"x": list(x.shape)}, "layers": ["batch_norm"]}
    nets = (netwright.load(job, phase="train", engine=engine) for engine in ("tuned", "reference"))
    assert error(*(net.predict({"x": x})["batch_norm1"] for net in nets)) < TOLERANCE


@pytest.mark.parametrize(
    "layers",
    [[{"conv": 4}, "relu"], ["max_pool", "relu"], ["lrn"], ["batch_norm", "relu"]],
    ids=str,
)
def test_a_nan_is_not_lost(layers):
    x = noise(2, 5, 8, 8)
    x[1, 2, 3, 3] = np.nan
    (y,) = (
        netwright.load({"inputs": {"x": list(x.shape)}, "layers": layers})
        .predict({"x": x})
        .values()
    )
    assert np.isnan(y).any((1, 2, 3)).tolist() == [False, True]


def test_steps_repeat_exactly_on_several_threads():
    layers = [
        {"conv": 32},
        "batch_norm",
        "relu",
        {"conv": 48},
        "max_pool",
        {"dense": 3},
        "cross_entropy",
    ]
    job = {"inputs": {"x": [8, 32, 16, 16], "label": [8]}, "layers": layers}
    before, trainers = torch.get_num_threads(), [netwright.Trainer(job) for _ in range(2)]
    torch.set_num_threads(2)
    try:
        for trainer in trainers * 2:
            trainer.step({"x": noise(8, 32, 16, 16), "label": np.arange(8) % 3})
    finally:
        torch.set_num_threads(before)
    assert same_arrays(*(trainer.net.weights() for trainer in trainers))


@pytest.mark.parametrize("bias", [True, False])
def test_large_dense_layer(bias, monkeypatch):
    monkeypatch.setattr(dense, "MIN_WEIGHTS", 0)
    check_both([{"dense": {"units": 7, "bias": bias}}, {"relu": 0.1}, {"dense": 3}], [4, 3, 5, 5])


def test_a_gradients_buffer_is_reused_only_when_nothing_holds_it():
    buffer, weight = dense.GradientBuffer(), torch.empty(3, 4)
    row = buffer.like(weight)[0]
    start = row.data_ptr()
    assert buffer.like(weight).data_ptr() != start
    del row
    assert buffer.like(weight).data_ptr() == start


def test_large_maps_are_laid_out_as_small_ones():
    for shape in ((2, 3, 4, 5), (2, 30, 400, 50)):
        x = new_map(*shape)
        assert x.shape == shape
        assert x.is_contiguous(memory_format=torch.channels_last)
        assert x.data_ptr() % 64 == 0


def test_winograd_is_chosen_where_it_saves_work():
    def chosen(images, side, channels, stride=1):
        problem = Problem(
            images, side, side, channels, channels, Window(3, 3, stride, stride, 1, 1)
        )
        return methods.choose(problem, 2).name.split()[0]

    assert chosen(32, 28, 128) == "Winograd"
    assert chosen(32, 28, 3) == chosen(1, 4, 512) == chosen(32, 28, 128, stride=2) == "direct"


def test_only_negligible_weights_are_flushed():
    assert flush_negligible(torch.tensor([2, 1e-10, -1e-39])).tolist() == [2, np.float32(1e-10), 0]
    assert flush_negligible(torch.tensor([1e-30, 2e-30])).all()
