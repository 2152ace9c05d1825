"""Layers written by the user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from netwright.findings import suggestion
from netwright.spec.layers.base import Layer
from netwright.spec.params import Slot
from netwright.spec.types import Shape


@dataclass(frozen=True)
class DryRun:
    """What running a plugin once has shown."""

    shapes: list[Shape]
    slots: dict[str, Slot]


PLUGINS: dict[str, Callable[["Plugin", Sequence[Shape]], DryRun]] = {}
"""Filled by `netwright.layer` alone: no file can add to it."""


class Plugin(Layer):
    """A `torch.nn.Module` registered with `@netwright.layer`.

    Its name is a layer type too: `- MyLayer: {gain: 2}`. If it returns a scalar, it is a loss.
    """

    kind = "plugin"
    shorthand = "module"
    arity = (0, float("inf"))
    half = "follows"

    module: str
    """The name that it was registered under."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The keywords that it is built with."""

    def is_loss(self, output: Shape) -> bool:
        return output == ()

    def mixes_samples(self, inputs: Sequence[Shape]) -> bool:
        return True  # nothing is known of its code

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return self._dry_run(inputs).shapes

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        return self._dry_run(inputs).slots

    def _dry_run(self, inputs: Sequence[Shape]) -> DryRun:
        if self.module not in PLUGINS:
            fix = suggestion(self.module, PLUGINS) or "name its file with --plugin"
            message = f"no plugin named '{self.module}' is loaded"
            raise self.fault("unknown-plugin", message, "module", fix=fix)
        return PLUGINS[self.module](self, inputs)
