"""Recognising each kind of file by its content, and handing it to its reader or writer."""

from collections.abc import Callable, Mapping
from pathlib import Path

from netwright.formats.files import read_bytes, read_text
from netwright.formats.native import reader as native
from netwright.formats.native import tensors
from netwright.formats.singa import checkpoint
from netwright.formats.singa import reader as singa
from netwright.formats.stored import Stored
from netwright.spec.document import validate
from netwright.spec.findings import Place, refusal
from netwright.spec.graph import Parameter
from netwright.spec.job import Job
from netwright.spec.types import Arrays

Parameters = Mapping[str, Parameter]

WEIGHT_WRITERS: dict[str, Callable[[Path, Arrays, Parameters], None]] = {
    ".safetensors": lambda path, arrays, _: tensors.write(path, arrays),
    ".ckpt": checkpoint.write,
}


def read_job(path: Path) -> Job:
    text = read_text(path)
    for dialect in (native, singa):
        if dialect.recognises(text):
            return validate(Job, dialect.read(text, path))
    if path.suffix in (".yaml", ".yml"):
        return validate(Job, native.read(text, path))
    message = "this is neither a native job (which has 'layers:') nor a SINGA one ('neuralnet')"
    raise refusal("unknown-format", message, Place(path))


def read_weights(path: Path, parameters: Parameters) -> Stored:
    if tensors.recognises(read_bytes(path, 16)):
        return tensors.read_weights(path, parameters)
    return checkpoint.read(path, parameters)


def read_checkpoint(path: Path, parameters: Parameters) -> Stored:
    """As `read_weights`, for a run that goes on from the file: it has to tell its step."""
    stored = read_weights(path, parameters)
    if stored.step is None and (named := checkpoint.FILE_NAME.fullmatch(path.name)):
        stored.step = int(named[1])
    if stored.step is None:
        message, fix = "it holds weights, but no step to resume at", "give it as --weights"
        raise refusal("no-checkpoint", message, Place(path), fix=fix)
    return stored
