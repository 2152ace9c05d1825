"""One engine in a host program: shared by threads, forked, pickled, and leaving the host alone."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from helpers import error, noise

import netwright
from netwright.engine import flags
from netwright.engine.cache import Cache
from netwright.engine.cpu import methods
from netwright.engine.engine import Engine
from netwright.kernels.feature_maps import Grid, Window
from netwright.model.opening import open_model
from netwright.model.weights import InitialWeights

pytestmark = pytest.mark.usefixtures("any_size")


@netwright.layer("ServedGain")
class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return sum(x * self.gain for _ in range(20))


SIDES = 8, 10, 12, 16, 20, 24, 30, 36, 48
POOL = {"avg_pool": {"kernel": 3, "stride": 1, "pad": 1}}
BINARY = {"binary_conv": {"filters": 32, "pad_value": 0}}
NETS = {
    "float": [{"conv": 64}, "batch_norm", "relu", POOL, {"conv": 32}, "lrn"],
    "binary": ["batch_norm", BINARY, "batch_norm", "max_pool", BINARY],
    "plugin": ["ServedGain"],
}


class Served:
    """An engine, and the graph that it runs."""

    def __init__(self, layers, kind="tuned", channels=64):
        model = open_model({"inputs": {"x": [1, channels, 12, 12]}, "layers": layers}, "test")
        self.graph = model.graph("test")
        self.engine = Engine(
            model.parameters, InitialWeights(model).arrays(), kind, torch.device("cpu")
        )

    def __call__(self, x, asked=None):
        asked = asked or self.graph.outputs(scores=False)
        return self.engine.infer(self.graph, {self.graph.input_value("x"): x}, asked)[0]


def tensor_bytes():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu)
    return sum(x.nbytes for x in tensors)


@pytest.mark.parametrize("name", NETS)
def test_threads_at_any_mix_of_sizes_get_the_answers_of_one(name):
    inputs = [noise(1, 64, side, side + 1) for side in SIDES]
    alone, shared = Served(NETS[name]), Served(NETS[name])
    for served in (alone, shared):  # so that they differ from a plugin's own
        served.engine.assign({name: 2 * x for name, x in served.engine.arrays().items()})
    wanted = list(map(alone, inputs))
    order = np.random.default_rng(0).integers(len(inputs), size=200)
    with ThreadPoolExecutor(6) as threads:
        answers = threads.map(shared, (inputs[i] for i in order))
        assert all(error(got, wanted[i]) < 1e-6 for i, got in zip(order, answers, strict=True))


def test_those_sizes_take_several_layouts_of_the_weights():
    grids = (Grid(1, side, side + 1) for side in SIDES)
    problems = (methods.Problem(grid, 1, 64, 64, Window(3, 3, 1, 1, 1, 1)) for grid in grids)
    assert len({methods.choose(problem, 1, is_frozen=True).layout for problem in problems}) > 1


def test_weights_that_are_set_while_a_thread_prepares_the_old_ones_hold(monkeypatch):
    served, x = Served([{"conv": {"filters": 16, "bias": False}}, "batch_norm"]), noise(1, 64, 9, 9)
    stored, has_read, is_set = served.engine.stored, threading.Event(), threading.Event()

    def slow_stored(node, context=None):
        tensors = {role: tensor.clone() for role, tensor in stored(node).items()}
        has_read.set()
        is_set.wait()
        return tensors

    monkeypatch.setattr(served.engine, "stored", slow_stored)
    with ThreadPoolExecutor(1) as threads:
        early = threads.submit(served, x)
        has_read.wait()
        served.engine.assign({"conv1.weight": np.zeros((16, 64, 3, 3))})
        is_set.set()
        assert early.result().any()
    assert not served(x).any()


@pytest.mark.parametrize("name", NETS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_engine_is_copied_without_its_caches(name, duplicate):
    served, x = Served(NETS[name]), noise(1, 64, 24, 24)
    fresh = len(pickle.dumps(served.engine))
    wanted, twin = served(x), duplicate(served)
    assert len(pickle.dumps(served.engine)) < fresh + 1000
    assert np.array_equal(twin(x), wanted)
    assert all(
        x.requires_grad == twin.engine.tensors[n].requires_grad
        for n, x in served.engine.tensors.items()
    )
    twin.engine.assign({name: 0 * array for name, array in twin.engine.arrays().items()})
    assert np.array_equal(served(x), wanted)


def test_sending_an_engine_to_a_process_leaves_its_weights_where_they_are():
    engine = Served(NETS["float"]).engine
    ForkingPickler.dumps(engine)
    assert not any(x.is_shared() for x in engine.tensors.values())


@pytest.mark.parametrize("layers", [[POOL], [BINARY]], ids=str)
def test_memory_does_not_grow_with_the_number_of_sizes(layers, monkeypatch):
    monkeypatch.setattr("netwright.engine.cpu.frozen_region.SHAPES_KEPT", 12)
    served, held = Served(layers, channels=32), []
    for widths in (range(80, 60, -1), range(60, 32, -1)):
        for width in widths:
            served(np.ones((1, 32, 32, width), np.float32))
        held.append(tensor_bytes())
    assert held[1] <= held[0]


def test_memory_does_not_grow_with_the_number_of_plans():
    served, held = Served([{"conv": 64}, *["tanh"] * 40]), []
    values = [node.outputs[0] for node in served.graph.nodes]
    for asked in (values[:20], values[20:]):
        for value in asked:
            served(np.ones((1, 64, 12, 12), np.float32), [value])
        held.append(tensor_bytes())
    assert held[1] <= held[0]


def test_a_cache_keeps_its_latest_values():
    cache, made = Cache(2), []
    for key in "abbaca":
        assert cache.get(key, lambda key: made.append(key) or key.upper(), key) == key.upper()
    assert made == list("abca")


def odd_arrays(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7
    yield from (np.flip(x, axis) for axis in range(x.ndim))
    yield from (x.astype(dtype) for dtype in (">f4", ">i2", "f2", "g", "u8", bool, object))
    yield np.asfortranarray(x)
    yield np.broadcast_to(x.flat[-1], shape)
    yield np.frombuffer(x.tobytes(), np.float32).reshape(shape)
    yield np.frombuffer(bytearray(b"." + x.tobytes()), np.float32, offset=1).reshape(shape)
    yield np.rec.fromarrays([x.astype("u1"), x]).f1
    yield np.ma.masked_array(x)


@pytest.mark.parametrize("kind", ["tuned", "reference"])
@pytest.mark.parametrize("shape", [(1,), (1, 5), (1, 1, 1, 1), (1, 1, 4, 5), (2, 3, 1, 5)])
def test_any_array_is_taken(kind, shape):
    engine = Engine({}, {}, kind, torch.device("cpu"))
    for array in odd_arrays(shape):
        tensor = engine.tensor(array)
        assert (tensor.dtype, tensor.data_ptr() % 4) == (torch.float32, 0)
        assert tensor.tolist() == array.tolist()


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_no_flag_of_the_process_is_set_on_a_cpu(precision, monkeypatch):
    monkeypatch.setattr(flags, "setting", lambda *_, **given: pytest.fail(f"{given} was set"))
    layers = [{"conv": {"filters": 2, "cudnn": False}}, {"binary_conv": 2}, {"dense": 2}]
    job = {"inputs": {"x": [2, 1, 4, 4], "label": [2]}, "layers": [*layers, "cross_entropy"]}
    trainer = netwright.Trainer(job | {"solver": {"precision": precision}}, device="cpu")
    assert np.isfinite(trainer.step({"x": noise(2, 1, 4, 4), "label": [0, 1]}))
    assert trainer.net.predict({"x": noise(2, 1, 4, 4)}, "dense1")["dense1"].shape == (2, 2)


HOST = """
import multiprocessing, os, signal
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch

def settings():
    return torch.get_num_threads(), multiprocessing.get_start_method(True)

torch.set_num_threads(3)
before = settings()
import netwright

job = {"inputs": {"x": [4, 32, 48, 48]}, "layers": [{"conv": 32}, "tanh", {"conv": 2}]}
net = netwright.load(job, engine="tuned", device="cpu")
x = np.random.default_rng(0).normal(size=(4, 32, 48, 48))
wanted = net.predict({"x": x})["conv2"]

def is_right(_=None):
    return np.allclose(net.predict({"x": x})["conv2"], wanted, atol=1e-5)

with ThreadPoolExecutor(3) as threads:
    assert all(threads.map(is_right, range(12)))
if hasattr(os, "fork"):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not (is_right() and torch.get_num_threads() == 3))
    assert os.waitpid(child, 0)[1] == 0
assert is_right() and settings() == before
"""


def test_a_host_on_several_threads_can_fork_and_keeps_its_settings():
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    done = subprocess.run([sys.executable, "-c", HOST], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
