"""What an exported file holds, and its proof. test_layers.py exports each layer kind."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import CASES, error, noise, small_job_file, write

import netwright
from netwright.formats.onnx.builder import EXPORTERS
from netwright.spec.layers.pooling import MaxPool


@pytest.fixture
def convert(cli):
    """Exports a small trained net, or a reference case."""

    def call(options="", case=None, status=0):
        if case:
            shutil.copytree(CASES / "caffe" / case, ".", dirs_exist_ok=True)
            model = f"net.prototxt --weights {next(Path().glob('net.caffemodel*'))}"
        else:
            netwright.load(small_job_file()).save("net.safetensors")
            model = "small.yaml --weights net.safetensors"
        return cli(f"convert {model} out.onnx --json {options}", status=status)

    return call


def declared(values):
    return {value.name: value.shape for value in values}


def test_the_file_has_standard_operators_own_names_and_metadata(convert):
    assert convert().json["relative_error"] < 1e-6
    model, session = onnx.load("out.onnx"), onnxruntime.InferenceSession("out.onnx")
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 17)]
    assert {"conv1", "batch_norm1", "relu1", "dense1"} <= {node.name for node in model.graph.node}
    assert declared(session.get_inputs()) == {"data": ["batch", 1, 8, 8]}
    assert declared(session.get_outputs()) == {"dense1": ["batch", 3]}
    facts = {prop.key: json.loads(prop.value) for prop in model.metadata_props}
    assert facts["classes"] == ["top", "middle", "bottom"]
    assert facts["preprocessing"].items() >= {"mean": 75, "std": 50, "shape": [1, 8, 8]}.items()


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("--outputs relu1", ["batch", 1, "height", "width"]),
        ("--outputs relu1 --fixed --shape data=2x1x8x8", [2, 1, 8, 8]),
        ("--inputs max_pool1", ["batch", 4, 4, 4]),
    ],
)
def test_cuts_and_sizes(convert, options, shape):
    convert(options)
    assert [given.shape for given in onnxruntime.InferenceSession("out.onnx").get_inputs()] == [
        shape
    ]


def test_preprocessing_in_the_graph(convert):
    convert(
        "--preprocess --mean 10,20,30 --scale 0.5 --outputs score", "weights_hdf5_resized_input"
    )
    rgb = abs(50 * noise(1, 3, 9, 11))
    (got,) = onnxruntime.InferenceSession("out.onnx").run(None, {"data": rgb})
    prepared = (rgb[:, ::-1] - np.reshape([10, 20, 30], (3, 1, 1))) * 0.5
    assert (
        error(
            got,
            netwright.load("net.prototxt", "net.caffemodel.h5").predict(
                {"data": prepared}, ["score"]
            )["score"],
        )
        < 1e-5
    )


def test_a_detector_with_and_without_suppression(convert):
    convert(case="fork_ssd")
    inputs, want = dict(np.load("inputs.npz")), np.load("expected.npz")["detections"]
    inputs["data"] = inputs["data"].astype(np.float32)
    assert error(onnxruntime.InferenceSession("out.onnx").run(None, inputs)[0], want) < 1e-4

    convert("--no-nms", "fork_ssd")
    assert "NonMaxSuppression" not in {node.op_type for node in onnx.load("out.onnx").graph.node}
    session = onnxruntime.InferenceSession("out.onnx")
    boxes, scores = session.run(["detections/boxes", "detections/scores"], inputs)
    for picture, label, score, *corners in want[0, 0]:
        prior = abs(scores[int(picture), :, int(label)] - score).argmin()
        assert boxes[int(picture), prior] == pytest.approx(corners, abs=1e-4)


def test_a_mismatch_names_the_first_layer_that_differs(convert, monkeypatch):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    monkeypatch.setitem(EXPORTERS, MaxPool, lambda layer, b, x: b("AveragePool", x, **window))
    (fault,) = convert(status=1).json["findings"]
    assert (fault["code"], fault["layer"]) == ("conversion-differs", "max_pool1")


def test_what_cannot_be_exported_is_named_and_leaves_no_file(convert):
    (fault,) = convert("--outputs cross_entropy1", status=2).json["findings"]
    assert (fault["code"], fault["layer"]) == ("not-exportable", "cross_entropy1")
    assert not list(Path().glob("*onnx*"))


def test_awkward_names_stay_apart():
    layers = [
        {"conv": {"filters": 2, "name": "a"}},
        {"power": {"name": "a.weight", "scale": 2, "shift": 1}},
    ]
    layers += [{"identity": {"name": "a.weight/Mul"}}, {"relu": {"from": "x", "outputs": "x"}}]
    net = netwright.load(
        write("a.yaml", json.dumps({"inputs": {"x": [1, 1, 3, 3]}, "layers": layers}))
    )
    net.save("a.onnx")
    onnx.checker.check_model("a.onnx", full_check=True)
    inputs = {"x": noise(1, 1, 3, 3)}
    for got, want in zip(
        onnxruntime.InferenceSession("a.onnx").run(None, inputs),
        net.predict(inputs).values(),
        strict=True,
    ):
        assert error(got, want) < 1e-6
