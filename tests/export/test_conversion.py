"""`netwright.convert`, which the command of that name calls."""

import json
from pathlib import Path

import onnx
import pytest
from helpers import CASES, error, noise, refused, small_job

import netwright

CASE = CASES / "caffe" / "sgd_step_lenet"
WEIGHTS = CASE / "final.caffemodel"


@pytest.mark.parametrize(
    ("out", "files"), [("a.yaml", ["a.yaml", "a.safetensors"]), ("a.onnx", ["a.onnx"])]
)
def test_the_result_names_the_files_and_the_error(out, files):
    done = netwright.convert(CASE / "net.prototxt", out, weights=WEIGHTS)
    assert done.files == list(map(Path, files)) and all(file.exists() for file in done.files)
    assert 0 <= done.relative_error < 1e-4
    again = netwright.convert(CASE / "net.prototxt", out, weights=WEIGHTS, verify=False)
    assert again.relative_error is None


def test_it_takes_the_commands_options_as_keywords():
    (net := netwright.load(small_job())).save("net.yaml")
    netwright.convert("net.yaml", "cut.yaml", inputs=["conv1"], outputs="dense1")
    inputs = {"conv1": noise(2, 4, 8, 8)}
    want = net.predict(inputs, "dense1")["dense1"]
    assert error(netwright.load("cut.yaml").predict(inputs)["dense1"], want) < 1e-6

    netwright.convert("net.yaml", "net.onnx", mean=5, names=["x", "y", "z"])
    facts = {each.key: json.loads(each.value) for each in onnx.load("net.onnx").metadata_props}
    assert facts["classes"] == ["x", "y", "z"] and facts["preprocessing"]["mean"] == [5]


def test_int8_is_compared_with_float():
    netwright.load(small_job()).save("net.yaml")
    done = netwright.convert("net.yaml", "net.onnx", int8=True)
    assert done.samples == 50 and done.int8.layers
    assert done.int8.int8_scores["loss"] == pytest.approx(done.int8.float_scores["loss"], rel=0.05)


@pytest.mark.parametrize(
    ("keywords", "flag", "argument"),
    [({"nms": False}, "--no-nms", "nms=False"), ({"fixed": True}, "--fixed", "fixed=True")],
)
def test_a_message_names_the_callers_own_option(keywords, flag, argument, cli):
    netwright.load(small_job()).save("net.yaml")
    (fault,) = refused(netwright.convert, "net.yaml", "copy.yaml", **keywords)
    assert fault.message == f"{argument} is for ONNX files"
    assert f"{flag} is for ONNX files" in cli(f"convert net.yaml copy.yaml {flag}", status=2).err
