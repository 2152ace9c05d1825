"""The kinds of file that netwright writes, and how each is recognised by its content.

The tests are narrow on purpose. A downloaded model or someone's own dataset has the format of one
of our outputs, but seldom the details that our writers always produce.
"""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from netwright.data.containers import lmdb, npy
from netwright.data.images.decoding import image_shape
from netwright.data.images.headers import IMAGE_COMMENT
from netwright.formats.caffe import blobs, caffemodel
from netwright.formats.caffe.wire import Net
from netwright.formats.mxnet import params, recordio
from netwright.formats.native import tensors, writer
from netwright.formats.proto.wire import read_message
from netwright.formats.singa import checkpoint
from netwright.formats.stored import Layout
from netwright.io import hdf5
from netwright.io.files import exists, read_bytes, read_job_text
from netwright.model.overwriting import Kind
from netwright.spec.types import Shape

_HEAD_BYTES = 4096


def _starts(pattern: bytes) -> Callable[[Path], bool]:
    """Return a test of whether the head of a file matches a regular expression."""
    return lambda path: re.match(pattern, read_bytes(path, _HEAD_BYTES), re.DOTALL) is not None


def _kvfile_with(key: str) -> Callable[[Path], bool]:
    """Return a test of whether a file is a kvfile whose first record has this key."""
    return _starts(re.escape(len(key).to_bytes(8, "little") + key.encode()))


def _is_converted_job(path: Path) -> bool:
    document = writer.written_document(read_job_text(path), path)
    beside = [f"./{path.with_suffix('.safetensors').name}"]
    return document is not None and document.get("weights", beside) == beside


def _is_converted_safetensors(path: Path) -> bool:
    """A run's weights and checkpoints say in their metadata how far it had come."""
    if not tensors.recognises(start := read_bytes(path, _HEAD_BYTES)):
        return False
    return b'"netwright":' in start and tensors.read_facts(path).keys() <= {"signs"}


def _is_snapshot(path: Path) -> bool:
    state = re.sub(r"\.caffemodel(?=(\.h5)?$)", ".solverstate", path.name)
    return state != path.name and exists(path.with_name(state))


def _is_converted_caffemodel(path: Path) -> bool:
    """Caffe also stores the name of the net, and the type and settings of each layer."""
    if _is_snapshot(path) or read_bytes(path, 2) != b"\x0a\x00":
        return False
    try:
        net = Net.FromString(data := read_message(path, "a caffemodel"))
    except DecodeError:
        return False
    net.DiscardUnknownFields()
    return bool(net.ByteSize() == len(data))


def _is_converted_hdf5(path: Path) -> bool:
    is_candidate = hdf5.recognises(path) and not _is_snapshot(path)
    return is_candidate and bool(caffemodel.read(path, Layout()).unused)


def _is_singa_checkpoint(path: Path) -> bool:
    return bool(checkpoint.read(path, {}).unused)


def _is_packed_lmdb(folder: Path) -> bool:
    if not lmdb.recognises(folder):
        return False
    database = lmdb.Database(folder)
    last = len(database) - 1
    return last >= 0 and all(database.key(index) == b"%010d" % index for index in (0, last))


def _is_written_hdf5(path: Path) -> bool:
    """The datasets of a `write` layer can grow, unlike those that people train on."""
    if not hdf5.recognises(path):
        return False
    with hdf5.opened(path) as file, hdf5.blamed(path):
        can_grow = all(getattr(each, "maxshape", ())[:1] == (None,) for each in file.values())
        return can_grow and "data" in file and set(file) <= {"data", "label"}


def mean_file(suffix: str, shape: Shape) -> Kind:
    """Return the kind of the file that holds a mean of this shape, or of another image size."""

    def is_mean_array(path: Path) -> bool:
        if not read_bytes(path, 16).startswith(npy.MAGICS[0]):
            return False
        (array,) = npy.read(path).values()
        are_images = all(len(each) == 3 and image_shape(each) for each in (array.shape, shape))
        return array.dtype == np.float32 and (array.shape == shape or are_images)

    def is_one_row(path: Path) -> bool:
        if not _starts(rb"[-+.,\dinfae]+\n?\Z")(path):
            return False
        return read_bytes(path).count(b"\n") == 1

    def is_blob(path: Path) -> bool:
        return blobs.recognises(read_bytes(path, 16)) and blobs.read_file(path).size > 0

    tests = {".npy": is_mean_array, ".csv": is_one_row, ".binaryproto": is_blob}
    return Kind("a mean file", tests.get(suffix, _kvfile_with("mean")))


JOB = Kind("a job as netwright converts it", _is_converted_job)
ONNX = Kind("an ONNX file that netwright exported", _starts(rb"\x08.\x12\x09netwright"))
REPORT = Kind(
    "a netwright report", _starts(rb"\s*<!doctype html>.*&middot; netwright report</title>")
)
IMAGE = Kind(
    "an image that netwright drew",
    _starts(rb"(\x89PNG|\xff\xd8).{0,64}" + re.escape(IMAGE_COMMENT.encode())),
)

SAFETENSORS = Kind("a weights file that netwright converted", _is_converted_safetensors)
_CAFFEMODEL = Kind("a caffemodel that netwright converted", _is_converted_caffemodel)
_DARKNET = Kind("a Darknet weights file", _starts(rb"\0{4}(\x02\0{3}\x05|\x01\0{4})\0{3}"))
WEIGHTS = {
    ".safetensors": SAFETENSORS,
    ".params": Kind("an MXNet weights file", _starts(re.escape(params.MAGIC))),
    ".ckpt": Kind("a SINGA weights file", _is_singa_checkpoint),
    ".v1.caffemodel": _CAFFEMODEL,
    ".caffemodel": _CAFFEMODEL,
    ".v1.weights": _DARKNET,
    ".weights": _DARKNET,
    ".conv.N": _DARKNET,
    ".h5": Kind("a Caffe weights file in HDF5, other than a snapshot", _is_converted_hdf5),
}
"""The kinds of weights files, by the suffixes of `dialects.WEIGHT_WRITERS`."""

PACKED = {
    "kvfile": Kind("a kvfile that netwright packed", _kvfile_with("0" * 8)),
    "lmdb": Kind("an LMDB that netwright packed", _is_packed_lmdb, lmdb.DATA_FILE),
    "recordio": Kind(
        "a RecordIO file that netwright packed",
        _starts(re.escape(recordio.MAGIC) + rb".{4}\0{4}.{4}\0{16}\x89PNG"),
    ),
}
"""The kinds of datasets that `data pack` writes, by format."""
RECORDIO_INDEX = Kind("the index of a RecordIO file", _starts(rb"0\t0\r?\n(1\t\d+\r?\n|\Z)"))

_CELL = rb"-?(\d+\.\d{6}|inf|nan)"
WRITTEN = {
    "csv": Kind(
        "the CSV output of a `write` layer",
        _starts(rb"(-?\d+,)?((%b,)*%b\n|(%b,){50})" % (_CELL, _CELL, _CELL)),
    ),
    "kvfile": Kind("the kvfile output of a `write` layer", _kvfile_with("0")),
    "hdf5": Kind("the HDF5 output of a `write` layer", _is_written_hdf5),
}
"""The kinds of files that `write` layers produce, by format."""
