"""Recognising each kind of file by its content, and handing it to its reader or writer."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from netwright.findings import Location, input_error
from netwright.formats.caffe import caffemodel, solverstate
from netwright.formats.caffe import reader as caffe
from netwright.formats.darknet import data_file
from netwright.formats.darknet import reader as darknet
from netwright.formats.darknet import weights as darknet_weights
from netwright.formats.mxnet import params
from netwright.formats.mxnet import reader as mxnet
from netwright.formats.native import reader as native
from netwright.formats.native import tensors
from netwright.formats.singa import checkpoint
from netwright.formats.singa import reader as singa
from netwright.formats.stored import Layout, Stored
from netwright.io.files import exists, read_bytes, read_job_text
from netwright.spec.document import validate
from netwright.spec.job import Job
from netwright.spec.types import Arrays

WEIGHT_WRITERS: dict[str, Callable[[Path, Arrays, Layout], None]] = {
    ".safetensors": tensors.write_weights,
    ".params": params.write,
    ".ckpt": lambda path, arrays, layout: checkpoint.write(path, arrays, layout.parameters),
    ".v1.caffemodel": partial(caffemodel.write, form="v1"),
    ".caffemodel": caffemodel.write,
    ".v1.weights": partial(darknet_weights.write, old_header=True),
    ".weights": darknet_weights.write,
    ".conv.N": darknet_weights.write,
    ".h5": partial(caffemodel.write, form="hdf5"),
}
"""By how the file's name ends. The first that fits is taken, and N is any number."""


def read_job(
    path: Path, path_map: Mapping[str, str] | None = None, texts: Mapping[Path, str] = {}
) -> Job:
    """`path_map` is for the files that have to be read along with it, such as a solver's net.

    `texts` stand in for the files of those resolved paths.
    """
    text = texts.get(path.resolve()) or read_job_text(path)
    if mxnet.recognises(text):
        document = mxnet.read(text, path)
    elif darknet.recognises(text):
        document = darknet.read(text, path)
    elif native.recognises(text):
        document = native.read(text, path)
    elif singa.recognises(text):
        document = singa.read(text, path)
    elif caffe.recognises(text) or path.suffix == ".prototxt":
        document = caffe.read(text, path, path_map or {}, texts=texts)
    elif path.suffix in (".yaml", ".yml"):
        document = native.read(text, path)
    elif path.suffix == ".cfg":
        document = darknet.read(text, path)
    else:
        message = "this is no job or net of netwright, SINGA, Caffe, Darknet or MXNet"
        raise input_error("unknown-format", message, Location(path))
    return validate(Job, document)


def with_data_file(job: Job, path: Path, path_map: Mapping[str, str]) -> Job:
    return data_file.with_data(job, data_file.read(path, path_map))


def read_weights(path: Path, layout: Layout) -> Stored:
    start = read_bytes(path, 16)
    if tensors.recognises(start):
        return tensors.read_weights(path, layout.parameters)
    if start == params.MAGIC:
        return params.read(path, layout)
    if darknet_weights.recognises(start, path):
        return darknet_weights.read(path, layout)
    if solverstate.recognises(path):
        fix = "give its .caffemodel, or resume from it"
        raise input_error(
            "unknown-format", "it is a solver's state, not weights", Location(path), fix=fix
        )
    if caffemodel.recognises(start):
        return caffemodel.read(path, layout)
    return checkpoint.read(path, layout.parameters)


def with_stored_inputs(job: Job) -> Job:
    """In a symbol, only the weights tell a learned tensor that no layer owns from an input."""
    for path in filter(exists, map(Path, job.weights)):
        if len(job.inputs) > 1 and read_bytes(path, 16) == params.MAGIC:
            job = params.with_variables(job, path)
    return job


def read_unshaped(path: Path, job: Job) -> Arrays | None:
    """A file's tensors for a job of unknown shapes, or None if it takes those to read it."""
    return params.read_unshaped(path, job.layers) if read_bytes(path, 16) == params.MAGIC else None


def read_checkpoint(path: Path, layout: Layout) -> Stored:
    """As `read_weights`, for a run that goes on from the file: it has to tell its step."""
    if not tensors.recognises(read_bytes(path, 16)) and solverstate.recognises(path):
        return solverstate.read(path, layout)
    stored = read_weights(path, layout)
    if stored.step is None and (named := checkpoint.FILE_NAME.fullmatch(path.name)):
        stored.step = int(named[1])
    if stored.step is None:
        message, fix = "it holds weights, but no step to resume at", "give it as --weights"
        raise input_error("no-checkpoint", message, Location(path), fix=fix)
    return stored
