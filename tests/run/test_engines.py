"""ONNX Runtime as an engine, and int8 through it."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import error, noise, refused, small_job, small_job_file, stripes

import netwright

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


def test_auto_takes_it_for_many_small_layers_at_inference():
    assert netwright.load(DEEP, device="cpu")._engine.name == "onnxruntime"
    assert netwright.load(DEEP, phase="train")._engine.name == "tuned"
    assert netwright.load(small_job())._engine.name == "tuned"
    assert (
        "does not train" in refused(netwright.Trainer, small_job(), engine="onnxruntime")[0].message
    )


@pytest.mark.parametrize(("kernel", "engine"), [(3, "tuned"), (1, "onnxruntime")])
def test_auto_keeps_large_layers_that_winograd_helps(kernel, engine):
    layers = [{"conv": {"filters": 64, "kernel": kernel}}] * 12
    job = {"inputs": {"x": [1, 64, 160, 160]}, "layers": layers}
    assert netwright.load(job, device="cpu")._engine.name == engine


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
    pictures, labels = stripes(12, seed=7)
    given = np.float32(pictures if options else (pictures - 75.0) / 50)
    (scores,) = onnxruntime.InferenceSession("net.onnx").run(None, {"data": given})
    assert scores.argmax(1).tolist() == labels.tolist()


def test_a_pinned_layer_stays_in_float(cli, trained):
    cli("convert run net.onnx --int8 --no-verify --set layers.conv1.precision=fp32")
    kinds = {len(each.dims): each.data_type for each in onnx.load("net.onnx").graph.initializer}
    assert (kinds[4], kinds[2]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.INT8)


def test_int8_needs_data(cli):
    netwright.load(DEEP).save("net.yaml")
    assert cli("convert net.yaml net.onnx --int8 --json", status=2).codes == ["missing-data"]
