"""A whole binary net against ONNX Runtime on its float twin."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import inference
from harness import BEFORE, KEEP_FREED_MEMORY, Contender, Options, our_contenders, time_interleaved
from rows import Row, Target, speedup
from runtimes import onnx_runtime

from netwright.model.opening import open_model
from netwright.spec.layers.activation import Relu
from netwright.spec.layers.binary import BinaryConv, Quantize
from netwright.spec.layers.linear import Conv

_NAME = "resnet18"
_SOURCE = "mxnet/bmxnet/binarized_imagenet-resnet18-64bit-symbol.json"
_RIVAL = "ONNX Runtime, float twin"


def _float_twin(model: inference.Model) -> inference.Model:
    """Return a binary net with float convolutions, and a ReLU in place of each sign."""

    def twin(spec):
        if isinstance(spec, BinaryConv):
            return Conv(**{name: getattr(spec, name) for name in Conv.model_fields})
        return Relu(name=spec.name, inputs=spec.inputs) if isinstance(spec, Quantize) else spec

    job = open_model(model.source, "test", shapes=model.shapes).job
    return model._replace(source=job.with_changes(layers=tuple(map(twin, job.layers))))


def resnet18(options: Options) -> Iterator[Row]:
    """Compare the binary ResNet-18 with its float twin. The two compute different functions."""
    if not options.wants(_NAME):
        return
    model = inference.Model(options.corpus / _SOURCE, 224, ["softmax"])
    with tempfile.TemporaryDirectory() as folder:
        twin = inference.export(_float_twin(model), Path(folder))
        rival = partial(onnx_runtime, twin, model.image(), model.outputs)
        contenders = our_contenders(partial(inference.ours, model), options)
        contenders[_RIVAL] = Contender(rival, KEEP_FREED_MEMORY)
        timings = time_interleaved(contenders, options.rounds)
    label = f"binary inference, {_NAME}"
    yield speedup(label, timings, [_RIVAL], Target(3.5, 6))
    if options.against:
        yield speedup(label, timings, [BEFORE])
