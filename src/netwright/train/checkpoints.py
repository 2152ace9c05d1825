"""A learner's whole state as one file, and back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from netwright.findings import Location, TrainingFault, finding, listing, warn
from netwright.formats.native import tensors
from netwright.formats.stored import Stored
from netwright.io.files import damaged
from netwright.io.memory_limit import MOST_STEPS
from netwright.model.weights import fits
from netwright.spec.types import FLOAT32_MAX, Arrays
from netwright.train.step import Learner, Progress, Snapshot


def save(learner: Learner, path: Path) -> None:
    """With the states that a rollback can return to, so that a resumed run returns to the same."""
    now = learner.snapshot()
    for name, array in now.weights.items():
        if not np.isfinite(array).all():
            layer = learner.model.parameters[name].layer
            message = f"at step {learner.progress.step} {name} is not finite, so it was not saved"
            raise TrainingFault(finding("non-finite", message, layer.at(), layer=layer.name))
    write(now, path, learner.kept)


def write(now: Snapshot, path: Path, kept: Sequence[Snapshot] = ()) -> None:
    arrays, facts = now.weights | _named("", now.state), asdict(now.progress)
    for number, earlier in enumerate(kept):
        arrays |= _named(f"kept{number}/weights/", earlier.weights)
        arrays |= _named(f"kept{number}/state/", earlier.state)
    facts |= {"kept": [asdict(earlier.progress) for earlier in kept]} if kept else {}
    tensors.write(path, arrays, facts)


def restore(learner: Learner, stored: Stored, path: Path) -> None:
    """Everything but the weights, which the learner's engine was made with."""
    wanted = {key: learner.engine.tensors[key.partition("/")[2]] for key in learner.optimizer.state}
    state = {}
    slots = {str(number): slot for number, slot in enumerate(learner.optimizer.slots)}
    for key, array in stored.state.items():
        slot, _, tensor = key.partition("/")
        name = f"{slots.get(slot, slot)}/{tensor}"
        if name in wanted and fits(array.shape, shape := tuple(wanted[name].shape)):
            state[name] = array.reshape(shape)
    kinds = {key.partition("/")[0] for key in stored.state}
    if any(map(str.isdigit, kinds)) and kinds != set(slots):  # the history of another rule
        state = {}
    learner.optimizer.restore(state)
    facts = stored.facts | {"step": stored.step}
    if missing := [name for name in wanted if name not in state]:
        message = f"it lacks the updater's {listing(missing, 3)}, which start at 0"
        warn("state-reset", message, Location(path))
        facts |= {} if state else {"updates": 0}
    # A checkpoint that does not count what the `write` layers wrote leaves them all they have.
    written: dict[str, Any] = (
        {} if "written" in facts else {"written": learner.sinks.counts_in_files()}
    )
    learner.progress = replace(_progress(facts, path), **written)
    learner.sinks.rewind(learner.progress.written)
    if learner.solver.on_fault == "rollback" and isinstance(kept := facts.get("kept"), list):
        for number, own in enumerate(kept):
            weights = _taken(stored.state, f"kept{number}/weights/", learner.engine.tensors)
            slots_then = _taken(stored.state, f"kept{number}/state/", wanted)
            if weights is not None and slots_then is not None:  # else the job has changed since
                progress = replace(_progress(own, path), **written)
                learner.kept.append(Snapshot(progress, weights, slots_then))


def _progress(facts: Any, path: Path) -> Progress:
    try:
        progress = TypeAdapter(Progress).validate_python(facts)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "kept"
        raise damaged(path, "a checkpoint", f"its '{field}' is no number") from None
    for name in _out_of_range(progress):
        raise damaged(path, "a checkpoint", f"its '{name}' is out of range")
    return progress


def _out_of_range(progress: Progress) -> Iterator[str]:
    guard = progress.guard
    counters = vars(progress) | vars(guard.memory)
    yield from (n for n, x in counters.items() if isinstance(x, int) and not 0 <= x <= MOST_STEPS)
    if min(progress.written.values(), default=0) < 0:
        yield "written"
    if not 0 <= progress.rate_factor <= 1:
        yield "rate_factor"
    if guard.loss_scale and not 0 < guard.loss_scale.factor <= FLOAT32_MAX:
        yield "loss_scale"


def _named(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{tensors.STATE_PREFIX}{prefix}{name}": array for name, array in arrays.items()}


def _taken(state: Arrays, prefix: str, wanted: Mapping[str, Tensor]) -> Arrays | None:
    arrays = {name: state[prefix + name] for name in wanted if prefix + name in state}
    is_whole = all(name in arrays and arrays[name].shape == x.shape for name, x in wanted.items())
    return arrays if is_whole else None
