"""A learner's whole state as one file, and back."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from netwright.formats.files import damaged
from netwright.formats.native import tensors
from netwright.formats.stored import Stored
from netwright.run.learner import Learner, Progress
from netwright.run.weights import fits, listing
from netwright.spec.findings import Place, TrainingFault, finding, warn


def save(learner: Learner, path: Path) -> None:
    arrays = learner.engine.arrays()
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            layer = learner.model.parameters[name].layer
            message = f"at step {learner.progress.step} {name} is not finite, so it was not saved"
            raise TrainingFault(finding("non-finite", message, layer.at(), layer=layer.name))
    state = {tensors.STATE_PREFIX + name: array for name, array in learner.updater.arrays().items()}
    tensors.write(path, arrays | state, asdict(learner.progress))


def restore(learner: Learner, stored: Stored, path: Path) -> None:
    """Everything but the weights, which the learner's engine was made with."""
    wanted, state = learner.updater.state, {}
    slots = {str(number): slot for number, slot in enumerate(learner.updater.slots)}
    for key, array in stored.state.items():
        slot, _, tensor = key.partition("/")
        name = f"{slots.get(slot, slot)}/{tensor}"
        if name in wanted and fits(array.shape, shape := tuple(wanted[name].shape)):
            state[name] = array.reshape(shape)
    kinds = {key.partition("/")[0] for key in stored.state}
    if any(map(str.isdigit, kinds)) and kinds != set(slots):  # the history of another rule
        state = {}
    learner.updater.restore(state)
    facts = stored.facts | {"step": stored.step}
    if missing := [name for name in wanted if name not in state]:
        message = f"it lacks the updater's {listing(missing, 3)}, which start at 0"
        warn("state-reset", message, Place(path))
        facts |= {} if state else {"updates": 0}
    try:
        learner.progress = TypeAdapter(Progress).validate_python(facts)
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise damaged(path, "a checkpoint", f"its '{field}' is no number") from None
