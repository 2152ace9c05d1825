"""Weights and checkpoints: safetensors, with one JSON object as their metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from netwright.formats.files import damaged, reading, replacing
from netwright.formats.stored import Stored
from netwright.spec.findings import Place, refusal
from netwright.spec.graph import Parameter
from netwright.spec.job import FORMAT_VERSION
from netwright.spec.types import Arrays

STATE_PREFIX = "@"
"""Marks a checkpoint's tensors that are not weights, such as `@velocity/conv1.weight`."""


def recognises(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def write(path: Path, arrays: Arrays, facts: Mapping[str, Any] | None = None) -> None:
    # One key, because the library writes several in a random order.
    metadata = {"netwright": json.dumps({"version": FORMAT_VERSION, **(facts or {})})}
    dense = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.numpy.save(dense, metadata))


def read(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """The tensors of a file and its facts, which are empty if another program wrote it."""
    try:
        with reading(path), safetensors.safe_open(path, "numpy") as file:
            facts = dict(json.loads((file.metadata() or {}).get("netwright", "{}")))
            if int(facts.get("version", 0)) > FORMAT_VERSION:
                message = f"it has format version {facts['version']}, newer than this netwright"
                raise refusal("newer-format", message, Place(path), fix="upgrade")
            return {name: file.get_tensor(name) for name in file.keys()}, facts  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise damaged(path, "safetensors", str(error)) from error


def read_weights(path: Path, parameters: Mapping[str, Parameter]) -> Stored:
    arrays, facts = read(path)
    stored = Stored(step=facts.get("step"))
    for name, array in arrays.items():
        if name in parameters:
            stored.arrays[name] = array
        elif not name.startswith(STATE_PREFIX):
            stored.unused[name] = array.shape
    return stored
