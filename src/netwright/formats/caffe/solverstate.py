"""Caffe's solver states: the iteration, the optimizer's history and the path of the weights."""

import os
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from netwright.findings import Location, input_error, note
from netwright.formats.caffe import blobs, caffemodel
from netwright.formats.caffe.wire import SolverState
from netwright.formats.contents import Contents
from netwright.formats.proto.wire import message_bytes
from netwright.formats.readers import WeightsReader
from netwright.formats.stored import Layout, Stored
from netwright.io import hdf5
from netwright.io.files import damaged, exists, replacing, require
from netwright.io.memory_limit import MOST_STEPS, require_few
from netwright.io.paths import Finder
from netwright.spec.types import Array, Arrays

_EXPECTED = "a solverstate"


def recognises(contents: Contents) -> bool:
    """Return whether a file is a solver's state, as a protocol buffer or in HDF5."""
    if caffemodel.is_hdf5(contents):
        return "learned_net" in hdf5.names(contents.path)
    return contents.start(1) == b"\x08"  # the iteration comes first


def _refuse_as_weights(contents: Contents, _: Layout) -> Stored:
    message = "it is a solver's state, not weights"
    fix = "give its .caffemodel, or resume from it"
    raise input_error("unknown-format", message, Location(contents.path), fix=fix)


def load(contents: Contents, layout: Layout) -> Stored:
    """Return a solver's state, with the weights of the caffemodel that it names.

    Its history has a blob for each tensor of the training net, once for each kind of state.
    """
    path = contents.path
    is_hdf5 = caffemodel.is_hdf5(contents)
    step, written, history = _read_hdf5(path) if is_hdf5 else _read_message(contents)
    if not 0 <= step <= MOST_STEPS:
        raise contents.damaged(_EXPECTED, f"its iteration is {step}")
    if not Path(written).name:
        raise contents.damaged(_EXPECTED, "it names no caffemodel")
    beside = path.with_name(Path(written).name)
    weights = beside if exists(beside) else Finder({}, path.parent).find(written)
    stored = caffemodel.read(require(weights, Location(path)), layout)
    names = layout.training
    if not names or len(history) % len(names):
        message = f"its history has {len(history)} blobs, and the net {len(names)}"
        raise input_error("weights-mismatch", message, Location(path))
    for index, array in enumerate(history):
        kind, position = divmod(index, len(names))
        stored.state[f"{kind}/{names[position]}"] = array
    stored.step = step
    stored.facts = {"updates": step}
    message = "it holds no data position, so the data starts anew, as in Caffe"
    note("data-restarts", message, Location(path))
    return stored


def write(
    path: Path, weights: Path, step: int, history: list[Arrays], layout: Layout, rate_changes: int
) -> None:
    """Write a solver's state. `history` has the tensors of each kind; missing ones become zeros."""
    shapes = {name: layout.parameters[name].shape for name in layout.training}
    arrays = [
        tensors.get(name, np.zeros(shape, np.float32))
        for tensors in history
        for name, shape in shapes.items()
    ]
    if path.suffix == ".h5":
        counters = {"iter": np.array([step], "i4"), "current_step": np.array([rate_changes], "i4")}
        datasets = {f"history/{index}": array for index, array in enumerate(arrays)}
        hdf5.write(
            path, {**counters, **datasets, "learned_net": np.array(os.fsencode(weights) + b"\0")}
        )
        return
    state = SolverState(iter=step, learned_net=os.fsencode(weights), current_step=rate_changes)
    for array in arrays:
        state.history.add(**blobs.fields_of(array))
    with replacing(path) as partial:
        partial.write_bytes(state.SerializeToString())


def _read_message(contents: Contents) -> tuple[int, str, list[Array]]:
    try:
        state = SolverState.FromString(message_bytes(contents, _EXPECTED))
        require_few(contents.path, len(state.history))
        return state.iter, os.fsdecode(state.learned_net), list(map(blobs.as_array, state.history))
    except (DecodeError, ValueError):
        raise contents.damaged(_EXPECTED, "it is cut short, or of another format") from None


def _read_hdf5(path: Path) -> tuple[int, str, list[Array]]:
    arrays = hdf5.read(path)
    try:
        history = [arrays[f"history/{i}"] for i in range(sum("history/" in key for key in arrays))]
        return int(arrays["iter"].item()), os.fsdecode(arrays["learned_net"].item()), history
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise damaged(path, _EXPECTED, f"it lacks {error}") from None


READER = WeightsReader(recognises, _refuse_as_weights, read_checkpoint=load)
