"""What all layers have in common."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from netwright.findings import InputError, input_error, suggestion
from netwright.spec.document import Spec
from netwright.spec.params import Param, Slot
from netwright.spec.types import PHASES, Many, Natural, Phase, Shape, shape_text

Half = Literal["always", "follows", "never"]
Saved = Literal["input", "mask"] | None

KINDS: dict[str, type["Layer"]] = {}
"""Every subclass of Layer that states a `kind`."""


class Layer(Spec):
    """The options of every layer."""

    kind: ClassVar[str]
    arity: ClassVar[tuple[int, float]] = (1, 1)
    """The fewest and the most inputs."""
    half: ClassVar[Half] = "never"
    """When it works in half, under mixed precision. `always` is for products, which round their
    operands and sum in fp32; `follows` is where all of its inputs are half."""
    draws: ClassVar[bool] = False
    """Whether it draws random numbers, at least in training."""
    jumps: ClassVar[bool] = False
    """Whether its output can jump when rounding moves its input."""
    states_gradient: ClassVar[bool] = False
    """Whether its gradient is a formula of its own, and no derivative of its value."""
    only_moves: ClassVar[bool] = False
    """Whether its outputs hold its inputs' values, so that labels stay labels through it."""
    keeps_scale: ClassVar[bool] = False
    """Whether it reorders, drops or averages values, so that logits stay logits through it and
    probabilities stay probabilities. A kind that declares `only_moves` need not say so again."""
    per_channel: ClassVar[bool] = False
    """Whether it applies one fixed function to each channel separately, so that a worker can run it
    on a shard of the channels."""
    is_view: ClassVar[bool] = False
    """Whether some engine runs it without copying its input."""
    saves_for_backward: ClassVar[Saved] = None
    """What every engine keeps for its gradient: its first input, or a mask the size of its output.
    This goes into a lower bound on memory, so None is the safe answer when in doubt."""
    folds_into_product: ClassVar[bool] = False
    """Whether inference runtimes fold it into the convolution or dense layer before it."""

    name: str
    """By default its type with a number: `conv1`, `conv2`."""
    inputs: Many[str] = Field(default=(), alias="from")
    """The values that it reads. By default, the output of the layer before."""
    outputs: Many[str] = ()
    """The names of its outputs. By default, its own name."""
    phases: Many[Phase] = PHASES
    """The nets that it is part of."""
    params: dict[str, Param] = Field(default_factory=dict)
    """Settings for its tensors, by their role or their position."""
    loss_weight: Many[float] = ()
    """For each output: its sum, times this, is added to the loss. 1 for losses, otherwise 0."""
    acts_as: Literal["train", "test"] | None = None
    """Behave as in this phase, whichever runs: `test` freezes batch norm's statistics."""
    detach: Many[Natural] = ()
    """The positions of the inputs that get no gradient from it."""
    precision: Literal["fp32"] | None = None
    """Keeps it in fp32, whatever `solver.precision` is."""
    partition: Literal["sample", "feature"] = "sample"
    """How several workers divide it. It has no effect on the result."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        """The shape of each output. Raises InputError for inputs that do not fit."""
        return [inputs[0]]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        """The tensors that it stores, by role."""
        return {}

    def multiply_adds(self, inputs: Sequence[Shape]) -> int:
        """Those of its matrix products, in one forward pass."""
        return 0

    def is_identity(self, *, training: bool) -> bool:
        """Return whether its options make it pass its input on unchanged in this mode."""
        return False

    def mixes_samples(self, inputs: Sequence[Shape]) -> bool:
        """Whether a sample's result depends on others, though the shape rule does not show it."""
        return False

    def averages_samples(self, inputs: Sequence[Shape]) -> bool:
        """Whether it gives the mean of what each sample would give alone, gradient included."""
        return False

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.outputs or (self.name,)

    def is_loss(self, output: Shape) -> bool:
        """Whether a first output of this shape counts in the loss when `loss_weight` is unset."""
        return False

    def settings_for(self, roles: Sequence[str]) -> dict[str, Param]:
        settings = dict.fromkeys(roles, Param())
        by_position = {str(position): role for position, role in enumerate(roles)}
        for key, param in self.params.items():
            role = by_position.get(key, key)
            if role not in settings:
                message = f"it has no tensor '{key}'"
                raise self.fault("unknown-name", message, "params", fix=suggestion(key, roles))
            settings[role] = param
        return settings

    @property
    def shown_name(self) -> str:
        """What findings call it."""
        return self.at().layer or self.name

    def fault(
        self, code: str, message: str, field: str | None = None, *, fix: str | None = None
    ) -> InputError:
        return input_error(code, message, self.at(field), layer=self.name, fix=fix)

    def misfit(self, message: str, field: str | None = None) -> InputError:
        return self.fault("shape-mismatch", message, field)

    def listing(self, shapes: Sequence[Shape]) -> str:
        """Its inputs with these shapes, for a message."""
        named = zip(self.inputs, shapes, strict=False)
        return " and ".join(f"{name} ({shape_text(shape)})" for name, shape in named)

    def images(self, shape: Shape) -> tuple[int, int, int, int]:
        """An input as batch, channels, height and width."""
        if len(shape) != 4:
            raise self.misfit(f"it needs an input of N x C x H x W, but gets {shape_text(shape)}")
        return shape[0], shape[1], shape[2], shape[3]

    def samples(self, shape: Shape) -> tuple[int, int]:
        """An input as its batch size and the number of values in each sample."""
        if not shape:
            raise self.misfit("it needs a batch, but gets a scalar")
        return shape[0], math.prod(shape[1:])

    def axis_of(self, shape: Shape, axis: int) -> int:
        if not -len(shape) <= axis < len(shape):
            raise self.misfit(f"its input of {shape_text(shape)} has no axis {axis}", "axis")
        return axis % len(shape)
