"""Caffe's solver states: the iteration, the update rule's history and the path of the weights."""

import os
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from netwright.findings import Location, input_error, note
from netwright.formats.caffe import blobs, caffemodel
from netwright.formats.caffe.wire import SolverState
from netwright.formats.proto.wire import read_message
from netwright.formats.stored import Layout, Stored
from netwright.io import hdf5
from netwright.io.files import damaged, exists, read_bytes, replacing, require
from netwright.io.memory_limit import MOST_STEPS, require_few
from netwright.io.paths import Finder
from netwright.spec.types import Array, Arrays

_EXPECTED = "a solverstate"


def recognises(path: Path) -> bool:
    if hdf5.recognises(path):
        return "learned_net" in hdf5.names(path)
    return read_bytes(path, 1) == b"\x08"  # the iteration comes first


def read(path: Path, layout: Layout) -> Stored:
    """The history has a blob for each of the training net's tensors, once for each of its kinds."""
    step, written, history = _read_hdf5(path) if hdf5.recognises(path) else _read_message(path)
    if not 0 <= step <= MOST_STEPS:
        raise damaged(path, _EXPECTED, f"its iteration is {step}")
    if not Path(written).name:
        raise damaged(path, _EXPECTED, "it names no caffemodel")
    beside = path.with_name(Path(written).name)
    weights = beside if exists(beside) else Finder({}, path.parent).find(written)
    stored, names = caffemodel.read(require(weights, Location(path)), layout), layout.training
    if not names or len(history) % len(names):
        message = f"its history has {len(history)} blobs, and the net {len(names)}"
        raise input_error("weights-mismatch", message, Location(path))
    for index, array in enumerate(history):
        kind, position = divmod(index, len(names))
        stored.state[f"{kind}/{names[position]}"] = array
    stored.step, stored.facts = step, {"updates": step}
    note(
        "data-restarts",
        "it holds no data position, so the data starts anew, as in Caffe",
        Location(path),
    )
    return stored


def write(
    path: Path, weights: Path, step: int, history: list[Arrays], layout: Layout, rate_changes: int
) -> None:
    """`history` has the tensors of each kind; those that it lacks are written as zeros."""
    shapes = {name: layout.parameters[name].shape for name in layout.training}
    arrays = [own.get(n, np.zeros(s, np.float32)) for own in history for n, s in shapes.items()]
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


def _read_message(path: Path) -> tuple[int, str, list[Array]]:
    try:
        state = SolverState.FromString(read_message(path, _EXPECTED))
        require_few(path, len(state.history))
        return state.iter, os.fsdecode(state.learned_net), list(map(blobs.as_array, state.history))
    except (DecodeError, ValueError):
        raise damaged(path, _EXPECTED, "it is cut short, or of another format") from None


def _read_hdf5(path: Path) -> tuple[int, str, list[Array]]:
    arrays = hdf5.read(path)
    try:
        history = [arrays[f"history/{i}"] for i in range(sum("history/" in key for key in arrays))]
        return int(arrays["iter"].item()), os.fsdecode(arrays["learned_net"].item()), history
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise damaged(path, _EXPECTED, f"it lacks {error}") from None
