"""One small net in each dialect, into which a test can plant a fault.

It is conv1, relu1, fc1 and a loss, on images of 1 x 8 x 8 in three classes.
"""
# ruff: noqa: E501

from pathlib import Path
from typing import NamedTuple

import numpy as np
from helpers import save_image, stripes, write

_NATIVE = """\
data: {train: train.npz, shape: [1, 8, 8], std: 255, batch: 8}
layers:
  - conv: {name: conv1, filters: 16, kernel: 3, pad: 0}
  - relu: {name: relu1}
  - dense: {name: fc1, units: 3, from: relu1}
  - cross_entropy: {name: loss}
solver: {steps: 10}
"""
_CAFFE = """\
layer { name: "data" type: "ImageData" top: "data" top: "label" transform_param { scale: 0.004 }
        image_data_param { source: "list.txt" batch_size: 8 is_color: false } }
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1" convolution_param {
        num_output: 16 kernel_size: 3 weight_filler { type: "msra" } } }
layer { name: "relu1" type: "ReLU" bottom: "conv1" top: "relu1" }
layer { name: "fc1" type: "InnerProduct" bottom: "relu1" top: "fc1" inner_product_param {
        num_output: 3 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc1" bottom: "label" top: "loss" }
"""
_SINGA = """\
train_steps: 10 train_one_batch { alg: kBP }
updater { type: kSGD learning_rate { type: kFixed base_lr: 0.1 } }
neuralnet {
layer { name: "data" type: kCSVInput store_conf { backend: "textfile" path: "rows.csv"
        batchsize: 8 shape: 1 shape: 8 shape: 8 std_value: 255 } }
layer { name: "conv1" type: kCConvolution srclayers: "data" convolution_conf {
        num_filters: 16 kernel: 3 }
        param { name: "w1" init { type: kGaussian std: 0.4 } } param { name: "b1" init { type: kConstant value: 0 } } }
layer { name: "relu1" type: kReLU srclayers: "conv1" }
layer { name: "fc1" type: kInnerProduct srclayers: "relu1" innerproduct_conf { num_output: 3 }
        param { name: "w2" init { type: kGaussian std: 0.05 } } param { name: "b2" init { type: kConstant value: 0 } } }
layer { name: "loss" type: kSoftmaxLoss srclayers: "fc1" srclayers: "data" }
}
"""
_MXNET = """\
{"nodes": [
{"op": "null", "name": "data", "inputs": []},
{"op": "null", "name": "conv1_weight", "inputs": []},
{"op": "Convolution", "name": "conv1", "inputs": [[0, 0, 0], [1, 0, 0]], "attrs": {"kernel": "(3, 3)", "num_filter": "16", "no_bias": "1"}},
{"op": "Activation", "name": "relu1", "inputs": [[2, 0, 0]], "attrs": {"act_type": "relu"}},
{"op": "null", "name": "fc1_weight", "inputs": []},
{"op": "FullyConnected", "name": "fc1", "inputs": [[3, 0, 0], [4, 0, 0]], "attrs": {"num_hidden": "3", "no_bias": "1"}},
{"op": "null", "name": "label", "inputs": []},
{"op": "SoftmaxOutput", "name": "loss", "inputs": [[5, 0, 0], [6, 0, 0]]}
], "heads": [[7, 0, 0]]}
"""


class Twin(NamedTuple):
    """The net in one dialect."""

    file: str
    text: str
    suffix: str
    """The suffix of the dialect's weights files."""
    settings: dict = {}  # noqa: RUF012

    def written(self, *changes):
        """Write the net and its data. `changes` alternates between old text and new text."""
        images, labels = stripes(12)
        np.savez("train.npz", data=images, label=labels)
        np.savetxt("rows.csv", np.column_stack([labels, images.reshape(12, -1)]), "%d", ",")
        files = [save_image(f"{index}.png", each[0]) for index, each in enumerate(images)]
        write("list.txt", "".join(f"{f} {n}\n" for f, n in zip(files, labels, strict=True)))
        text = self.text
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new, 1)
        return write(self.file, text)

    @property
    def options(self):
        return [f"--set={key}={value}" for key, value in self.settings.items()]

    def line_of(self, words):
        """Return the number of the first line of the written file that has these words."""
        lines = Path(self.file).read_text().split("\n")
        return next(number for number, line in enumerate(lines, 1) if words in line)


_DATA_SETTINGS = {"data.train.source": "train.npz", "data.std": 255, "data.batch": 8}
TWINS = {
    "native": Twin("job.yaml", _NATIVE, ".safetensors"),
    "caffe": Twin("net.prototxt", _CAFFE, ".caffemodel"),
    "singa": Twin("job.conf", _SINGA, ".ckpt"),
    "mxnet": Twin("net-symbol.json", _MXNET, ".params", _DATA_SETTINGS),
}
