"""ONNX Runtime as an engine, and int8 through it."""

import json
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import error, noise, refused, same_arrays, small_job, small_job_file, stripes, write

import netwright
from netwright.infer.backends import onnx_runtime, sessions

SEPARABLE = [
    {"conv": {"filters": 8, "depthwise": True}},
    {"conv": {"filters": 8, "kernel": 1}},
    "relu",
]
DEEP = {"inputs": {"x": [1, 8, 12, 12]}, "layers": SEPARABLE * 6}


@netwright.layer("Twice")
class Twice(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def test_auto_is_the_tuned_engine_from_python():
    assert netwright.load(DEEP, device="cpu")._runner().backend.name == "tuned"
    assert netwright.load(DEEP, phase="train")._runner().backend.name == "tuned"


def test_it_does_not_train():
    (fault,) = refused(netwright.Trainer, small_job(), engine="onnxruntime")
    assert "does not train" in fault.message


def test_large_weights_reach_a_session_as_arrays_and_stay_as_they_were():
    layers = [{"conv": 32}, "batch_norm", "relu", "global_pool", {"dense": 200}]
    job = {"inputs": {"x": [1, 32, 6, 6]}, "layers": layers}
    net, reference = (netwright.load(job, engine=name) for name in ("onnxruntime", "reference"))
    for each in (net, reference):
        each.set_weights({"batch_norm1.variance": np.full(32, 4)})
    batch = {"x": noise(2, 32, 6, 6)}
    for name in ("dense1", "relu1"):
        assert (
            error(net.predict(batch, [name])[name], reference.predict(batch, [name])[name]) < 1e-5
        )
    assert same_arrays(net.weights(), reference.weights())


@pytest.mark.parametrize("last", ["Twice", {"crop": 4}], ids=str)
def test_it_gives_the_references_answers_for_any_part_size_and_weights(last, said):
    job = DEEP | {"layers": [*SEPARABLE, last, {"conv": 2}]}
    nets = [netwright.load(job, engine=engine) for engine in ("onnxruntime", "reference")]
    for fed, outputs in (
        ({"x": noise(1, 8, 12, 12)}, None),
        ({"x": noise(3, 8, 9, 20)}, ["conv3", "conv1"]),
        ({"conv1": noise(2, 8, 12, 12)}, ["relu1"]),
    ) * 2:
        got, want = (net.predict(fed, outputs) for net in nets)
        assert all(error(got[name], want[name]) < 1e-5 for name in want)
        for net in nets:
            net.set_weights({"conv2.bias": net.weights()["conv2.bias"] + 0.1})
    assert said == []


@pytest.fixture
def trained(cli):
    cli("train --out run", small_job_file(steps=40))


@pytest.mark.parametrize("options", ["", "--preprocess"])
def test_int8(cli, trained, options):
    result = cli(f"convert run net.onnx --int8 --json {options}").json
    assert result["float"]["accuracy"] == result["int8"]["accuracy"] == 1
    assert 0 < abs(result["int8"]["loss"] - result["float"]["loss"]) < 0.02
    assert (result["samples"], result["speed"] > 0) == (50, True)
    assert {"conv1", "dense1"} <= {each["layer"] for each in result["layers"]}

    model = onnx.load("net.onnx")
    assert any(
        each.data_type == onnx.TensorProto.INT8 and len(each.dims) == 4
        for each in model.graph.initializer
    )
    images, labels = stripes(12, seed=7)
    given = np.float32(images if options else (images - 75.0) / 50)
    (scores,) = onnxruntime.InferenceSession("net.onnx").run(None, {"data": given})
    assert scores.argmax(1).tolist() == labels.tolist()


def test_a_pinned_layer_stays_in_float(cli, trained):
    cli("convert run net.onnx --int8 --no-verify --set layers.conv1.precision=fp32")
    kinds = {len(each.dims): each.data_type for each in onnx.load("net.onnx").graph.initializer}
    assert (kinds[4], kinds[2]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.INT8)


def test_int8_needs_data(cli):
    netwright.load(DEEP).save("net.yaml")
    assert cli("convert net.yaml net.onnx --int8 --json", status=2).codes == ["missing-data"]


@pytest.fixture
def opened(monkeypatch):
    """Weak references to the sessions that the engine opens."""
    references = []

    def open_session(*arguments):
        session = sessions.open_session(*arguments)
        references.append(weakref.ref(session))
        return session

    monkeypatch.setattr(onnx_runtime, "open_session", open_session)
    return references


def test_threads_share_one_session_at_any_mix_of_sizes(opened):
    net, reference = (netwright.load(DEEP, engine=name) for name in ("onnxruntime", "reference"))
    batches = [{"x": noise(1 + size % 3, 8, size, 30 - size)} for size in range(3, 27)] * 4
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(net.predict, batches))
    for batch, answer in zip(batches, answers, strict=True):
        assert error(answer["relu6"], reference.predict(batch)["relu6"]) < 1e-5
    assert len(opened) == 1


def test_only_the_latest_sessions_are_kept(opened):
    net = netwright.load(DEEP, engine="onnxruntime")
    for number in range(1, 13):
        net.predict({"x": noise(1, 8, 4, 4)}, [f"conv{number}"])
    assert len(opened) == 12
    assert sum(session() is not None for session in opened) == sessions.MAX_SESSIONS


def test_a_used_engine_pickles():
    net, batch = netwright.load(DEEP, engine="onnxruntime"), {"x": noise(1, 8, 12, 12)}
    answer = net.predict(batch)
    assert same_arrays(pickle.loads(pickle.dumps(net)).predict(batch), answer)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks a threaded process safely")
def test_a_forked_child_answers_and_exits():
    script = f"""
        import os, signal, numpy as np, torch, netwright
        torch.set_num_threads(2)
        net = netwright.load({DEEP}, engine="onnxruntime")
        batch = dict(x=np.ones((1, 8, 32, 32), "f4"))
        answer = net.predict(batch)["relu6"]
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        signal.alarm(60)
        assert np.array_equal(net.predict(batch)["relu6"], answer)
    """
    subprocess.run([sys.executable, write("fork.py", script)], check=True)


@pytest.mark.parametrize("last", [{"global_pool": "max"}, "max_pool", {"reduce": "max"}], ids=str)
@pytest.mark.parametrize("cause", ["nan input", "-inf input", "weight", "variance"])
def test_a_maximum_does_not_hide_non_finite_values(cause, last):
    job = {"inputs": {"x": [1, 16, 6, 6]}, "layers": ["batch_norm", last]}
    nets = [netwright.load(job, engine=engine) for engine in ("onnxruntime", "reference")]
    x, ones = noise(1, 16, 6, 6), np.ones(15)
    if cause == "nan input":
        x[0, 3, 2, 2] = np.nan
    if cause == "-inf input":
        x[:] = -np.inf
    for net in nets:
        if cause == "weight":
            net.set_weights({"batch_norm1.bias": np.insert(ones, 3, np.nan)})
        if cause == "variance":
            net.set_weights({"batch_norm1.variance": np.insert(ones, 3, -1)})
    (got,), (want,) = (net.predict({"x": x}).values() for net in nets)
    assert not np.isfinite(want).all()
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_onnx_runtime_classifies_without_pytorch():
    netwright.load(small_job()).save("net.yaml")
    program = """
import sys, numpy, netwright
(answers,) = netwright.load("net.yaml", engine="onnxruntime").classify(numpy.zeros((8, 8)))
assert len(answers) == 3
assert not {"torch", "numba"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_bench_times_the_backend_that_is_named(cli, opened):
    job = write("deep.yaml", json.dumps(DEEP))
    timed = cli("bench --repeats 1 --engine onnxruntime --json", job).json
    assert timed["engine"] == "onnxruntime" and len(opened) == 1
    assert timed["forward"] > 0 and timed["operations"]
