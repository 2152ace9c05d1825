"""The float kernels against the reference engine, at seeded random shapes."""

import numpy as np
import pytest
import torch
from helpers import error, noise, same_arrays
from subjects import TOLERANCE, Subject, check

import netwright
from netwright.engine.context import PassContext
from netwright.engine.cpu import budget, methods
from netwright.engine.cpu.formulas import FORMULAS
from netwright.engine.cpu.memory_pool import MemoryPool
from netwright.engine.cpu.methods import Problem, direct, winograd
from netwright.engine.cpu.steps import convolution
from netwright.engine.engine import Engine
from netwright.kernels.feature_maps import Grid, Window
from netwright.kernels.jit import kernel, thread_pool
from netwright.model.denormals import without_denormals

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


def check_both(layers, shape, **others):
    """Check training and inference, and that no layer was left to PyTorch."""
    subject = Subject(layers, {"x": shape, **others})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "formulas", lambda *_: pytest.fail("a region fell back"))
        for training in (True, False):
            check(subject, training, has_derivative=False)
    assert "torch" not in kernels_of(subject)


def plan_of(subject, training=True):
    engine = Engine(subject.model.parameters, subject.point, "tuned", "cpu")
    inputs = {x: engine.tensor(subject.point[x]) for x in subject.point if type(x) is not str}
    with torch.set_grad_enabled(training):
        return engine.plan(subject.graph, inputs, subject.asked, PassContext(training))


def kernels_of(subject):
    return [operation.kernel for operation in plan_of(subject)]


@pytest.fixture
def divided(monkeypatch):
    """Has the work cut as for a few threads and a small cache, with the given way to convolve."""

    def use(random, side=0):
        threads = sizes(random, 1, 6)
        monkeypatch.setattr(thread_pool, "num_threads", lambda: threads)
        monkeypatch.setattr(budget, "CACHE", sizes(random, 200, 20_000))
        monkeypatch.setattr(budget, "SMALLEST_JOB", sizes(random, 1, 500))
        monkeypatch.setattr(direct, "_GRADIENT_SIDE", sizes(random, 100, 200))
        monkeypatch.setattr(direct, "_DEPTH", sizes(random, 5, 100))

        def choose(problem, threads, is_frozen):
            if side:
                return winograd.Winograd(problem, threads, side)
            is_depthwise = methods.Depthwise.fits(problem)
            return (methods.Depthwise if is_depthwise else methods.Direct)(problem, threads)

        monkeypatch.setattr(methods, "choose", choose)

    return use


def random_window(random):
    window = {"stride": sizes(random, 1, 4, 2), "pad": sizes(random, 0, 4, 2)}
    return window | {"dilation": sizes(random, 1, 3, 2)}


@pytest.mark.parametrize("seed", range(20))
def test_direct_convolution(seed, divided):
    divided(random := np.random.default_rng(seed))
    groups, kernel = sizes(random, 1, 3), sizes(random, 1, 6, 2) if seed % 4 else [1, 1]
    conv = {
        "filters": groups * sizes(random, 1, 70),
        "groups": groups,
        "kernel": kernel,
        "bias": seed % 3 > 0,
    }
    conv |= random_window(random) if seed % 8 else {}
    shape = [sizes(random, 2, 4), groups * sizes(random, 1, 40), *sizes(random, 9, 16, 2)]
    check_both([{"conv": conv}, *TAILS[seed % len(TAILS)]], shape)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kernel", "side"), [(k, s) for k, sides in winograd.SIDES.items() for s in sides]
)
def test_winograd(kernel, side, seed, divided):
    divided(random := np.random.default_rng([kernel, side, seed]), side)
    conv = {"filters": sizes(random, 1, 70), "kernel": kernel, "pad": sizes(random, 0, 6, 2)}
    shape = [sizes(random, 1, 5), sizes(random, 1, 40), *sizes(random, kernel + 1, 24, 2)]
    check_both([{"conv": conv}, *TAILS[(side + seed) % 2 * 3]], shape)


@pytest.mark.parametrize("seed", range(12))
def test_depthwise_convolution(seed, divided):
    divided(random := np.random.default_rng(seed))
    channels = sizes(random, 2, 150 if seed % 4 == 0 else 30)
    conv = {"filters": channels, "depthwise": True, "kernel": sizes(random, 1, 6, 2)}
    shape = [sizes(random, 1, 4), channels, sizes(random, 9, 14), sizes(random, 9, 40)]
    check_both([{"conv": conv | random_window(random)}, *TAILS[seed % 2 * 3]], shape)


@pytest.mark.parametrize("seed", range(6))
def test_transposed_convolution(seed, divided):
    divided(random := np.random.default_rng(seed))
    groups, each = (sizes(random, 1, 3), sizes(random, 1, 20, 2)) if seed % 3 else (5, [1, 1])
    layer = {"filters": groups * each[0], "groups": groups, "kernel": sizes(random, 1, 5, 2)}
    layer |= random_window(random) | {"extra": sizes(random, 0, 3, 2)}
    check_both([{"deconv": layer}, *TAILS[seed % 2]], [2, groups * each[1], 9, 8])


@pytest.mark.parametrize("shape", [[1, 300], [5, 37], [3, 5, 4, 3]], ids=str)
@pytest.mark.parametrize("transpose", [False, True])
def test_dense_layers(shape, transpose, divided):
    divided(np.random.default_rng(len(shape)))
    check_both([{"dense": {"units": 70, "transpose": transpose}}, "relu", {"dense": 1}], shape)


ELEMENTWISE = [
    [{"relu": 2}, {"relu": -0.5}, "abs"],
    [{"clip": {"low": -0.5, "high": 1}}, "softplus", "softsign"],
    ["silu", {"silu": {"slope": 2}}, {"tanh": {"gain": 1.7, "slope": 0.6}}],
    ["mish", {"mish": {"hard": True}}, "stair"],
    ["gelu", {"gelu": {"approximate": True}}, {"elu": 0.3}, "selu"],
    ["prelu", {"prelu": {"shared": True}}, {"scale": {"axes": 0}}, "shift"],
    [{"exp": {"base": 2}}, {"power": -0.5}, {"log": {"base": 10, "shift": 1}}, {"power": 3}],
    [{"leaky_clip": {"high": 1}}, {"dropout": 0.3}, {"batch_norm": {"acts_as": "test"}}],
    [{"maximum": ["conv1", "x", "y"]}, {"add": {"from": "y", "factors": [2, -1]}}],
    ["sigmoid", {"power": {"shift": 1}}, {"quotient": ["x", "power1"]}],
    [{"power": {"shift": 3}}, "clip", {"product": "conv1"}, {"power": {"scale": 1 / 6}}],
]


@pytest.mark.parametrize("first", [[], ["batch_norm"]], ids=str)
@pytest.mark.parametrize("tail", ELEMENTWISE, ids=str)
def test_any_elementwise_chain_is_one_operation(tail, first):
    shape = [2, 11, 5, 6]
    layers = [{"conv": {"filters": 11, "kernel": 1, "name": "product" if first else "conv1"}}]
    layers += [{"batch_norm": {"name": "conv1"}}] * len(first) + tail
    check_both(layers, shape, y=shape)
    assert len(plan_of(Subject(layers, {"x": shape, "y": shape}))) == 1


def test_every_kind_with_a_formula_is_in_those_chains():
    kinds = {next(iter(x)) if isinstance(x, dict) else x for tail in ELEMENTWISE for x in tail}
    assert {kind.kind for kind in FORMULAS} - kinds == {"identity"}


@pytest.mark.parametrize("images", [1, 3])
def test_squeeze_and_excitation(images, divided):
    divided(np.random.default_rng(images))
    layers = [
        *({"conv": 20}, "batch_norm", "silu", "global_pool"),
        *({"conv": {"filters": 5, "kernel": 1}}, "silu", "flatten", {"dense": 20}, "sigmoid"),
        *({"scale": {"from": ["silu1", "sigmoid1"], "axis": 0, "bias": False}}, {"conv": 3}),
    ]
    check_both(layers, [images, 6, 7, 9])


@pytest.mark.parametrize("groups", [2, 3, 6])
def test_shuffles_slices_and_upsampling(groups, divided):
    divided(np.random.default_rng(groups))
    layers = [
        {"slice": {"outputs": ["a", "b", "c"], "points": [5, 11]}},
        {"conv": {"filters": 7, "from": "b"}},
        {"identity": {"outputs": ["d", "e"]}},
        *({"concat": ["a", "d", "a", "d"]}, {"concat": ["concat1", "b"]}, {"shuffle": groups}),
        *("upsample", {"conv": 4}, {"relu": {"from": "e"}}),
    ]
    check_both(layers, [2, 13, 5, 6])


@pytest.mark.parametrize("side", [0, 6])
def test_slices_and_shortcuts(side, divided):
    divided(np.random.default_rng(side), side)
    layers = [
        {"narrow": {"starts": 3, "stops": 23, "name": "part"}},
        *({"conv": 20}, "batch_norm", {"add": "part"}, "relu"),
        *({"conv": 20}, {"add": "part"}, {"relu": 0.2}, {"concat": "relu1"}, "batch_norm"),
    ]
    check_both(layers, [2, 30, 9, 13])


@pytest.mark.parametrize("seed", range(18))
def test_pooling(seed):
    random = np.random.default_rng(seed)
    kernel = sizes(random, 1, 6, 2)
    pool = {"kernel": kernel, "stride": sizes(random, 1, 4, 2), "pad": sizes(random, 0, kernel)}
    pool |= {"rounding": ("floor", "ceil")[seed % 2]}
    layer = {"max_pool": pool} if seed % 3 else {"avg_pool": pool | {"count_padding": seed < 9}}
    check_both([layer, *TAILS[seed // 2 % 2]], [2, sizes(random, 1, 50), *sizes(random, 5, 14, 2)])


@pytest.mark.parametrize("seed", range(6))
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
    monkeypatch.setattr(convolution, "MAX_DENSE_WEIGHTS", 0)
    subject = Subject([{"dense": {"units": 7, "bias": bias, "transpose": bias}}, "relu"])
    check(subject, True)
    assert kernels_of(subject)[0] == "torch, reusing"


def test_pooled_memory_is_reused_only_when_nothing_holds_it():
    pool = MemoryPool()
    row = pool.tensor((300, 400))[0]
    start = row.data_ptr()
    held = pool.tensor((300, 400))
    assert held.data_ptr() != start
    del row
    assert pool.tensor((300, 400)).data_ptr() == start


def test_large_maps_are_laid_out_as_small_ones():
    for shape in ((2, 3, 4, 5), (2, 30, 400, 50)):
        x = MemoryPool().tensor(shape)
        assert x.shape == shape
        assert x.is_contiguous(memory_format=torch.channels_last)
        assert x.data_ptr() % 64 == 0


def test_winograd_is_chosen_where_it_saves_work():
    def chosen(images, side, channels, stride=1):
        window = Window(3, 3, stride, stride, 1, 1)
        problem = Problem(Grid(images, side, side), 1, channels, channels, window)
        return methods.choose(problem, 2).name.split()[0]

    assert chosen(32, 28, 128) == "Winograd"
    assert chosen(32, 28, 3) == chosen(1, 4, 512) == chosen(32, 28, 128, stride=2) == "direct"


def test_only_negligible_weights_are_flushed():
    assert without_denormals(np.float32([2, 1e-10, -1e-39])).tolist() == [2, np.float32(1e-10), 0]
    assert without_denormals(np.float32([1e-30, 2e-30])).all()


def test_a_second_backward_pass_gives_the_same_gradients():
    subject = Subject([{"conv": 9}, "batch_norm", "silu", "dropout", {"conv": 4}])
    engine = Engine(subject.model.parameters, subject.point, "tuned", "cpu")
    inputs = {x: engine.tensor(subject.point[x]) for x in subject.point if type(x) is not str}
    (y,) = engine.forward(subject.graph, inputs, subject.asked, PassContext(True))
    weights = [x for x in engine.tensors.values() if x.requires_grad]
    first, second = (torch.autograd.grad(y, weights, y.detach(), True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_shared_weights_and_statistics():
    shared = {role: {"share": f"batch_norm1.{role}"} for role in ("weight", "mean", "variance")}
    conv = {"filters": 6, "params": {"weight": {"share": "conv1.weight"}}}
    layers = [{"conv": 6}, "batch_norm", {"conv": conv}, {"batch_norm": {"params": shared}}]
    check_both(layers, [3, 6, 7, 9])


@pytest.mark.parametrize("seed", range(8))
def test_a_block_runs_band_by_band(seed, divided, monkeypatch):
    divided(random := np.random.default_rng(seed))
    monkeypatch.setattr(budget, "CACHE", sizes(random, 100, 700))
    window = random_window(random) if seed % 2 else {}
    layers = [
        *({"conv": {"filters": 20, "kernel": 1}}, "batch_norm", "clip"),
        {"conv": {"filters": 20, "depthwise": True, "kernel": 3 + seed // 4 * 2, **window}},
        *("silu", {"conv": {"filters": 5, "kernel": 1}}, *([] if window else [{"add": "x"}])),
    ]
    subject = Subject(layers, {"x": [1 + seed % 3, 5, 23, 9]})
    check(subject, False, has_derivative=False)
    assert plan_of(subject, training=False)[0].kernel.startswith("direct + depthwise")


@pytest.mark.parametrize("shape", [[3, 1000], [2, 3, 5, 4], [2, 21, 1, 1]], ids=str)
def test_softmax(shape):
    job, x = {"inputs": {"x": shape}, "layers": ["softmax"]}, 30 * noise(*shape)
    x[0, 1], x[-1, 0] = -np.inf, np.nan
    nets = (netwright.load(job, engine=engine) for engine in ("tuned", "reference"))
    got, want = (net.predict({"x": x})["softmax1"] for net in nets)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-37)
    assert plan_of(Subject(["softmax"], {"x": shape}), training=False)[0].kernel == "softmax"


def test_residual_blocks_whose_outputs_are_computed_again():
    block = {"residual": {"layers": [{"conv": 6}, "batch_norm", "silu", {"conv": 6}, "batch_norm"]}}
    check_both([{"conv": 6}, "batch_norm", *[block, "relu"] * 5, {"conv": 2}], [3, 6, 5, 4])


def test_steps_reuse_one_arena_also_with_several_batches():
    layers = [*[{"conv": 32}, "batch_norm", "relu"] * 4, "global_pool", {"dense": 3}]
    job = {"inputs": {"x": [2, 8, 24, 24], "label": [2]}, "layers": [*layers, "cross_entropy"]}
    trainer = netwright.Trainer(job | {"solver": {"accumulate": 3}})
    blocks = set()
    for _ in range(3):
        trainer.step({"x": noise(6, 8, 24, 24), "label": np.arange(6) % 3})
        blocks |= trainer.train_step.engine.memory._idle.keys()
    assert len(blocks) == 1


@pytest.mark.parametrize(
    "tail", [["batch_norm", "silu"], ["scale", {"power": {"shift": 1}}]], ids=str
)
def test_wide_groups_take_winograd(tail):
    layers, shape = [{"conv": {"filters": 102, "groups": 2}}, *tail], [4, 98, 18, 18]
    check_both(layers, shape)
    assert kernels_of(Subject(layers, {"x": shape}))[0].startswith("Winograd")


@pytest.mark.parametrize("size", [[1, 1], [2, 1], [3, 4]], ids=str)
@pytest.mark.parametrize("window", [{}, {"stride": 2}, {"dilation": 3}, {"groups": 6}], ids=str)
def test_windows_that_are_larger_than_their_input(window, size):
    check_both([{"conv": {"filters": 6, "kernel": 5, **window}}], [2, 6, *size])


def first_update(layers, engine):
    job = {"inputs": {"x": [4, 3, 6, 6], "label": [4]}, "layers": layers}
    trainer = netwright.Trainer(job, engine=engine)
    for _ in range(2):
        trainer.step({"x": noise(4, 3, 6, 6), "label": np.arange(4) % 3})
    return trainer.net.weights()


@netwright.layer("SignOf")
class SignOf(torch.nn.Module):
    def forward(self, x):
        return torch.sgn(x)


@pytest.mark.parametrize(
    "middle",
    [
        ["relu", "SignOf"],
        ["relu", {"power": 0.5}, {"write": "roots.csv"}, {"tanh": {"from": "conv1"}}],
        ["relu", {"power": 0.5}, {"add": {"from": ["power1", "conv1"], "detach": 0}}],
    ],
    ids=["a gradient without memory", "a branch that is written", "a branch that is detached"],
)
def test_outputs_that_get_no_real_gradient(middle):
    layers = [{"conv": 4}, *middle, {"dense": 3}, "cross_entropy"]
    got, want = (first_update(layers, engine) for engine in ("tuned", "reference"))
    assert all(error(got[name], want[name]) < 1e-5 for name in want if want[name].any())


@pytest.mark.parametrize("roles", [("mean", "variance"), ("variance",)], ids=str)
def test_a_frozen_batch_norm_reads_the_statistics_that_it_shares_as_they_are_by_then(roles):
    shared = {role: {"share": f"batch_norm1.{role}"} for role in roles}
    frozen = {"batch_norm": {"acts_as": "test", "params": shared}}
    check(Subject([{"conv": 6}, "batch_norm", {"conv": 6}, frozen]), True, has_derivative=False)


def test_new_widths_soon_compile_nothing():
    layers = [{"conv": {"filters": 16, "depthwise": True}}, {"max_pool": 3}]
    net = netwright.load({"inputs": {"x": [1, 16, 9, 50]}, "layers": layers})
    variants = []
    for widths in (range(150, 156), range(156, 200)):
        for width in widths:
            net.predict({"x": noise(1, 16, 8, width)})
        variants.append(kernel._entry_point.cache_info().currsize)
    assert variants[1] - variants[0] <= 2


@pytest.mark.parametrize(
    "window",
    [
        {"dilation": 6},
        {"dilation": [12, 5], "stride": [1, 2]},
        {"dilation": 7, "pad": 20},
        {"kernel": [3, 21], "depthwise": True},
    ],
    ids=str,
)
def test_very_wide_windows(window):
    check_both([{"conv": {"filters": 9, **window}}, "silu"], [2, 9, 15, 17])
