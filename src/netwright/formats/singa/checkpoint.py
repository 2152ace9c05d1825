"""SINGA's checkpoints: tensors by `param` name, without any optimizer state."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from netwright.findings import Location, warn
from netwright.formats.contents import Contents
from netwright.formats.proto.wire import excess, message_bytes, pack_floats, spans, unpack_floats
from netwright.formats.readers import WeightsReader
from netwright.formats.singa.wire import Checkpoint
from netwright.formats.stored import Layout, Stored
from netwright.io.files import replacing
from netwright.io.memory_limit import require_few
from netwright.spec.graph import Parameter, as_matrix
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.types import Array, Arrays, Shape

FILE_NAME = re.compile(r"step(\d{1,14})-worker(\d+)")
_NAME, _BLOB = 4, 5
"""The field numbers of a checkpoint's names and blobs."""


def plain_name(name: str) -> str:
    """Return a name without the unroll index that SINGA puts in front of it since 0.2.0."""
    return name.removeprefix("0#")


def load(contents: Contents, parameters: Mapping[str, Parameter]) -> Stored:
    """Return a checkpoint's tensors by parameter name.

    A file `step<N>-worker<K>` on disk is completed from those of the other workers beside it.
    """
    path = contents.path
    in_file = _read_blobs(contents)
    files = _worker_files(path) if contents.is_on_disk else [path]
    workers = [in_file if file == path else _read_blobs(Contents(file)) for file in files]
    stored = Stored(unused={name: blob.shape for name, blob in in_file.items()})
    for parameter in parameters.values():
        name = _stored_name(parameter)
        parts = [blobs[name] for blobs in workers if name in blobs]
        if parts:
            blob = _fitted(in_file.get(name, parts[0]), parts, parameter.shape)
            stored.arrays[parameter.name] = _from_singa(blob, parameter, path)
            stored.unused.pop(name, None)
    return stored


def _load_with_step(contents: Contents, layout: Layout) -> Stored:
    """Return a checkpoint's tensors with its step, which only the file's name gives."""
    stored = load(contents, layout.parameters)
    if match := FILE_NAME.fullmatch(contents.path.name):
        stored.step = int(match[1])
    return stored


def write(path: Path, arrays: Arrays, parameters: Mapping[str, Parameter], step: int = 1) -> None:
    """Write a checkpoint that holds all the parameters, as a single worker's does."""
    checkpoint = Checkpoint()
    for name, parameter in parameters.items():
        array = _to_singa(arrays[name], parameter)
        checkpoint.name.append(f"0#{_stored_name(parameter)}")
        checkpoint.version.append(max(step, 1))  # SINGA 0.3 skips entries of version 0
        checkpoint.blob.add(shape=array.shape, data=pack_floats(array))
    with replacing(path) as partial:
        partial.write_bytes(checkpoint.SerializeToString())


def _stored_name(parameter: Parameter) -> str:
    return parameter.settings.stored_as or parameter.name


def _worker_files(path: Path) -> list[Path]:
    """Return the files of all workers for the same step, in the order of the workers."""
    if not (match := FILE_NAME.fullmatch(path.name)):
        return [path]
    matches = (FILE_NAME.fullmatch(file.name) for file in path.parent.iterdir())
    numbered = sorted((int(m[2]), m[0]) for m in matches if m and m[1] == match[1])
    return [path.with_name(name) for _, name in numbered]


def _read_blobs(contents: Contents) -> Arrays:
    expected = "weights (safetensors, a caffemodel, .params or a SINGA checkpoint)"
    data = message_bytes(contents, expected)
    try:
        checkpoint = Checkpoint.FromString(data)
    except DecodeError:
        raise contents.damaged(expected, _damage(bytes(data))) from None
    if not checkpoint.blob or len(checkpoint.name) != len(checkpoint.blob):
        cause = f"it has {len(checkpoint.name)} names and {len(checkpoint.blob)} tensors"
        raise contents.damaged(expected, cause)
    require_few(contents.path, len(checkpoint.blob))
    blobs = {}
    for name, blob in zip(checkpoint.name, checkpoint.blob, strict=True):
        try:
            blobs[plain_name(name)] = unpack_floats(blob.data).reshape(blob.shape)
        except (TypeError, ValueError):
            cause = f"the values of {name!r} do not fill its shape, {list(blob.shape)}"
            raise contents.damaged(expected, cause) from None
    return blobs


def _damage(data: bytes) -> str:
    """Describe where a file that does not parse runs out. Its names come before its tensors."""
    names: list[str] = []
    blobs = 0
    for number, start, stop in spans(data):
        if number == _NAME:
            names.append(plain_name(data[start:stop].decode(errors="replace")))
        elif number == _BLOB and stop > len(data) and blobs < len(names):
            where = f"is cut short in {names[blobs]}, which ends at {stop:,}"
            return f"it has {len(data):,} bytes, and {where}"
        blobs += number == _BLOB
    beyond = excess(data, [_BLOB]) if names else None
    return beyond or f"its {len(data):,} bytes are cut short, or of another format"


def _fitted(blob: Array, parts: list[Array], shape: Shape) -> Array:
    """Return the blob, or the workers' shards joined, in the parameter's shape if either fits."""

    def fits(array: Array) -> bool:
        is_vector = len(shape) == 1 and array.squeeze().ndim <= 1 and array.size == shape[0]
        return is_vector or as_matrix(array.shape) == as_matrix(shape)

    if fits(blob):
        return blob.reshape(shape)
    if len({part.shape for part in parts}) == 1:
        for axis in range(blob.ndim):
            if fits(joined := np.concatenate(parts, axis)):
                return joined.reshape(shape)
    return blob


def _from_singa(blob: Array, parameter: Parameter, path: Path) -> Array:
    """Return a blob as our tensor. SINGA's batch norm stores 1 / sqrt(variance + epsilon)."""
    if not (isinstance(parameter.layer, BatchNorm) and parameter.role == "variance"):
        return blob
    if unfilled := int(np.sum(blob <= 0)):
        message = f"{unfilled} of its inverse deviations were never filled, and start at 1"
        warn("unfilled-statistics", message, Location(path), layer=parameter.layer.name)
    inverse = np.where(blob <= 0, 1, blob).astype(np.float64)
    return (inverse**-2 - parameter.layer.epsilon).astype(np.float32)


def _to_singa(array: Array, parameter: Parameter) -> Array:
    if not isinstance(parameter.layer, BatchNorm):
        return array.reshape(as_matrix(array.shape)) if array.ndim > 2 else array
    if parameter.role == "variance":
        array = (array.astype(np.float64) + parameter.layer.epsilon) ** -0.5
    return array.reshape(1, -1, 1, 1)


READER = WeightsReader(
    recognises=lambda _: True,
    read=lambda contents, layout: load(contents, layout.parameters),
    read_checkpoint=_load_with_step,
)
