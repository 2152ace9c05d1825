"""A Crop without `crop_param` cuts at 0 in Caffe 1.0, and aligns itself in the forks."""

import numpy as np
import pytest
from helpers import refused, write

import netwright


def layer(name, kind, bottoms, block=""):
    wiring = " ".join(f'bottom: "{bottom}"' for bottom in bottoms.split())
    return f'layer {{ name: "{name}" type: "{kind}" {wiring} top: "{name}" {block} }}\n'


def conv(name, bottom, kernel, stride=1, pad=0, kind="Convolution"):
    options = f"num_output: 1 kernel_size: {kernel} stride: {stride} pad: {pad} bias_term: false"
    filler = f'weight_filler {{ type: "constant" value: {1 / kernel**2} }}'
    return layer(name, kind, bottom, f"convolution_param {{ {options} {filler} }}")


def net_file(*layers):
    start = 'input: "data" input_shape { dim: 1 dim: 1 dim: 40 dim: 40 }\n'
    return write("net.prototxt", start + "".join(layers))


def down_and_up(pad):
    pool = layer("pool", "Pooling", "conv", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }")
    up = conv("up", "pool", 4, stride=2, kind="Deconvolution")
    return conv("conv", "data", 3, pad=pad), pool, up, layer("crop", "Crop", "up data")


def shift(net, name="crop"):
    """How far a dot moves down on its way to a value."""
    image = np.zeros((1, 1, 40, 40))
    image[..., 18:22, 18:22] = 1
    rows = net.predict({"data": image}, name)[name][0, 0].sum(1)
    return pytest.approx(rows @ np.arange(len(rows)) / rows.sum() - 19.5, abs=1e-4)


def test_a_net_that_pads_for_its_crops_is_aligned(said):
    assert shift(netwright.load(net_file(*down_and_up(pad=10)))) == 0
    assert [found.code for found in said] == ["aligned-crop"]


def test_an_ambiguous_crop_is_refused_with_the_setting_that_chooses():
    path = net_file(*down_and_up(pad=2), layer("again", "Crop", "conv data"))
    (fault,) = refused(netwright.load, path)
    assert (fault.code, fault.layer, fault.line) == ("ambiguous-crop", "crop", 5)
    assert 'settings={"layers.crop.align": True}' in fault.fix
    fork = netwright.load(path, settings={"layers.crop.align": True})
    assert (shift(fork), shift(fork, "again")) == (0, 0)
    caffe = netwright.load(path, settings={"layers.crop.align": False})
    assert (shift(caffe), shift(caffe, "again")) == (2, 1)


def test_the_skip_of_a_u_net_is_cut_from_its_middle():
    path = net_file(conv("a", "data", 3), conv("b", "a", 7), layer("crop", "Crop", "a b"))
    assert refused(netwright.load, path)[0].code == "ambiguous-crop"
    net = netwright.load(path, settings={"layers.crop.align": True})
    assert shift(net) == shift(net, "b").expected
    net.save("saved.yaml")
    assert shift(netwright.load("saved.yaml")) == shift(net).expected


def test_a_crop_param_anywhere_shows_caffe_1(said):
    stated = layer("stated", "Crop", "up data", "crop_param { offset: 10 }")
    assert shift(netwright.load(net_file(*down_and_up(pad=10), stated))) == 10
    assert not said


def test_a_crop_that_lines_up_at_the_corner_needs_no_choice(said):
    assert (
        shift(
            netwright.load(net_file(conv("a", "data", 3, pad=1), layer("crop", "Crop", "a data")))
        )
        == 0
    )
    assert not said
