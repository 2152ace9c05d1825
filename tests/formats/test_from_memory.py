"""Nets and weights that are read from buffers, with no file behind them."""

import mmap
from pathlib import Path

import numpy as np
import pytest
from helpers import refused

from netwright.formats import dialects
from netwright.formats.contents import Contents
from netwright.model.opening import open_model

CAFFE = b"""
input: "data" input_shape { dim: 1 dim: 3 dim: 8 dim: 8 }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 4 kernel_size: 3 } }
"""
DARKNET = b"""
[net]
width=8
height=8
channels=3
[convolutional]
batch_normalize=1
filters=4
size=3
activation=leaky
"""
FORMATS = [
    (CAFFE, ".caffemodel"),
    (CAFFE, ".v1.caffemodel"),
    (CAFFE, ".safetensors"),
    (CAFFE, ".params"),
    (CAFFE, ".ckpt"),
    (DARKNET, ".weights"),
    (DARKNET, ".v1.weights"),
]
each_format = pytest.mark.parametrize(("net", "suffix"), FORMATS, ids=[x for _, x in FORMATS])
NET, WEIGHTS = Path("<net>"), Path("<weights>")


def saved(net, suffix, folder):
    """Return a net's layout, random weights for it, and their bytes in a format."""
    layout = open_model(dialects.load_job(Contents(NET, net)), "test").layout
    random = np.random.default_rng(0)
    arrays = {name: random.random(x.shape, np.float32) for name, x in layout.parameters.items()}
    path = folder / f"saved{suffix}"
    dialects.WEIGHT_WRITERS[suffix](path, arrays, layout)
    data = path.read_bytes()
    path.unlink()
    return layout, arrays, data


def assert_holds(stored, arrays):
    assert len(arrays) >= 2
    assert stored.arrays.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(stored.arrays[name].ravel(), array.ravel())


@each_format
@pytest.mark.parametrize("kind", [bytes, bytearray, lambda x: np.frombuffer(x, np.uint8).data])
def test_a_net_and_its_weights_are_read_from_buffers(net, suffix, kind, tmp_path):
    _, arrays, data = saved(net, suffix, tmp_path)
    model = open_model(dialects.load_job(Contents(NET, kind(net))), "test")
    assert_holds(dialects.load_weights(Contents(WEIGHTS, kind(data)), model.layout), arrays)


@each_format
def test_the_weights_outlive_a_memory_map(net, suffix, tmp_path):
    layout, arrays, data = saved(net, suffix, tmp_path)
    with mmap.mmap(-1, len(data)) as buffer:  # closing fails while an array refers to it
        buffer.write(data)
        stored = dialects.load_weights(Contents(WEIGHTS, buffer), layout)
    assert_holds(stored, arrays)


@each_format
def test_a_buffer_that_is_cut_short_is_refused_as_its_file_is(net, suffix, tmp_path):
    layout, _, data = saved(net, suffix, tmp_path)
    path = tmp_path / "cut"
    from_memory = refused(dialects.load_weights, Contents(path, bytearray(data[:-9])), layout)
    path.write_bytes(data[:-9])
    assert from_memory == refused(dialects.read_weights, path, layout)


def test_hdf5_in_a_buffer_is_refused(tmp_path):
    layout, _, data = saved(CAFFE, ".h5", tmp_path)
    (fault,) = refused(dialects.load_weights, Contents(WEIGHTS, data), layout)
    assert (fault.code, fault.file) == ("unsupported", "<weights>")


def test_a_fault_in_a_buffer_has_its_path_and_line():
    (fault,) = refused(dialects.load_job, Contents(NET, DARKNET.replace(b"size=3", b"size=x")))
    assert (fault.file, fault.line) == ("<net>", 9)


def test_a_binary_buffer_is_no_net():
    (fault,) = refused(dialects.load_job, Contents(NET, bytes(range(256))))
    assert (fault.code, fault.file) == ("not-text", "<net>")


def test_a_solver_in_a_buffer_finds_its_net_beside_its_path(tmp_path):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "net.prototxt").write_bytes(CAFFE)
    solver = b'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 1'
    job = dialects.load_job(Contents(tmp_path / "nets" / "<solver>", solver))
    assert [layer.name for layer in job.layers] == ["conv"]


def test_a_buffer_may_be_in_any_encoding_that_a_file_may():
    job = dialects.load_job(Contents(NET, CAFFE.decode().encode("utf-16")))
    assert [layer.name for layer in job.layers] == ["conv"]
