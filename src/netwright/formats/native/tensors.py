"""Weights and checkpoints: safetensors, with one JSON object as their metadata."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from netwright.findings import Location, input_error
from netwright.formats.native import signs
from netwright.formats.stored import Layout, Stored
from netwright.io.files import damaged, read_bytes, reading, replacing
from netwright.io.memory_limit import MOST_STEPS, file_size, require_few, require_loadable
from netwright.spec.graph import Parameter
from netwright.spec.job import FORMAT_VERSION
from netwright.spec.types import Array, Arrays, Count

STATE_PREFIX = "@"
"""Marks a checkpoint's tensors that are not weights, such as `@velocity/conv1.weight`."""
_LONGEST_HEADER = 100_000_000
_TYPES = {"BOOL", "F16", "F32", "F64", *(f"{s}{bits}" for s in "IU" for bits in (8, 16, 32, 64))}


class _Facts(BaseModel):
    """Those that are not a run's progress, which is checked when it is resumed."""

    model_config = ConfigDict(defer_build=True, strict=True)

    step: Annotated[int, Field(ge=0, le=MOST_STEPS)] = 0
    scores: dict[str, float] = {}
    signs: dict[str, Annotated[list[Count], Field(max_length=32)]] = {}


def recognises(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def write(path: Path, arrays: Arrays, facts: Mapping[str, Any] | None = None) -> None:
    # One key, because the library writes several in a random order.
    metadata = {"netwright": json.dumps({"version": FORMAT_VERSION, **(facts or {})})}
    dense = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.numpy.save(dense, metadata))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with reading(path), safetensors.safe_open(path, "numpy") as file:
            facts = dict(json.loads((file.metadata() or {}).get("netwright", "{}")))
            if int(facts.pop("version", 0)) > FORMAT_VERSION:
                message = "it has a newer format version than this netwright reads"
                raise input_error("newer-format", message, Location(path), fix="upgrade")
            _Facts.model_validate(facts)
            yield file, facts
    except ValidationError as error:
        cause = f"its '{error.errors()[0]['loc'][0]}' is not as netwright writes it"
        raise damaged(path, "safetensors", cause) from None
    except (
        safetensors.SafetensorError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise damaged(path, "safetensors", _wrong_length(path) or str(error)) from error


def _wrong_length(path: Path) -> str | None:
    """Where the file runs out, or should have ended. Its header gives each tensor's bytes."""
    size, header = path.stat().st_size, 8 + int.from_bytes(read_bytes(path, 8), "little")
    if header > size:
        return f"it has {size:,} bytes, and is cut short in its header, which ends at {header:,}"
    try:
        entries = json.loads(read_bytes(path, min(header, _LONGEST_HEADER))[8:])
        entries.pop("__metadata__", None)
        ends = sorted(
            (header + int(each["data_offsets"][1]), name) for name, each in entries.items()
        )
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        return None
    if not ends or size == ends[-1][0]:
        return None
    lacking = [f", and is cut short in {name}" for end, name in ends if end > size]
    return f"it has {size:,} bytes, where {ends[-1][0]:,} are due{''.join(lacking[:1])}"


def write_weights(path: Path, arrays: Arrays, layout: Layout, *, one_bit: bool = False) -> None:
    arrays, shapes = signs.packed(arrays, layout) if one_bit else (arrays, {})
    write(path, arrays, {"signs": shapes} if shapes else None)


def read_facts(path: Path) -> dict[str, Any]:
    """Empty if another program wrote the file."""
    with _opened(path) as (_, facts):
        return facts


def read_weights(path: Path, parameters: Mapping[str, Parameter]) -> Stored:
    def tensor(name: str) -> Array:
        if (kind := file.get_slice(name).get_dtype()) not in _TYPES:
            raise ValueError(f"{name} is of the type {kind}, which is not supported")
        return np.asarray(file.get_tensor(name))

    require_loadable(path, file_size(path))
    with _opened(path) as (file, facts):
        stored = Stored(step=facts.pop("step", None), facts=facts)
        require_few(path, len(names := list(file.keys())))
        for name in names:
            if name in parameters and name in facts.get("signs", ()):
                bits, sizes = tensor(name), tensor(signs.SIZES_PREFIX + name)
                stored.arrays[name] = signs.unpacked(bits, sizes.ravel(), facts["signs"][name])
            elif name in parameters:
                stored.arrays[name] = tensor(name)
            elif name.startswith(STATE_PREFIX):
                stored.state[name.removeprefix(STATE_PREFIX)] = tensor(name)
            else:
                stored.unused[name] = tuple(file.get_slice(name).get_shape())
    return stored
