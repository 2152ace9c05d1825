"""How a job trains: the update rule, its length, and what happens along the way."""

import re
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from netwright.spec.document import Spec, choose
from netwright.spec.schedules import SCHEDULES, Constant, Schedule
from netwright.spec.types import Count, Fraction, Many, Natural, NonNegative, Positive, either

Optimizer = Literal["sgd", "nag", "adagrad", "rmsprop", "adadelta", "adam", "adamw", "adamax"]
OPTIMIZER_STATE: dict[Optimizer, tuple[str, ...]] = {
    "sgd": ("velocity",),
    "nag": ("velocity",),
    "adagrad": ("square",),
    "rmsprop": ("square",),
    "adadelta": ("square", "step_square"),
    "adam": ("average", "square"),
    "adamw": ("average", "square"),
    "adamax": ("average", "peak"),
}
"""The tensors that each optimizer keeps for every weight, by their names in a checkpoint."""

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
OnFault = Literal["stop", "skip", "rollback"]
Span = Annotated[
    Natural | Annotated[str, Field(pattern=r"^\d+(\.\d+)? ?epochs?$")],
    either("a number of steps, or of epochs as in '2 epochs'"),
]


class Cadence(Spec):
    """When something happens: at step `after`, and then `every` so often."""

    shorthand: ClassVar[str] = "every"

    every: Span = 0
    """Steps, or epochs as in `1 epoch`. 0 is never."""
    after: Natural | None = None
    """The first step at which it happens; by default, `every`."""


class Evaluation(Cadence):
    """When the net is measured, and on how much data. A test also follows the last step."""

    batches: Count | None = None
    """Read this many batches, going on where the last time ended. By default, all records once."""


class Checkpoints(Cadence):
    """When checkpoints are saved. Those of the cadence and the last step stay; of others, two."""

    minutes: Positive | None = 10.0
    """Also save one whenever this much time has passed since the last."""


class Monitoring(Spec):
    """Statistics of each layer's outputs, gradients, weights and updates, in `monitor.jsonl`."""

    shorthand: ClassVar[str] = "every"

    every: Natural = 0
    """Steps from one look to the next, starting with the first step. 0 is never."""
    pattern: str = ""
    """A regular expression, sought in the names of layers and of their tensors. By default, all."""

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"is no regular expression: {error}") from None
        return pattern


class Averaging(Spec):
    """A running average of the weights, which at one step takes their place."""

    memory: Fraction
    """The share of the average that each step keeps."""
    start: Natural
    """The step at which it starts from the weights."""
    end: Natural
    """The step at which it replaces them. Training then goes on."""


class MeanPrecision(Spec):
    """How a detector's mAP is measured."""

    overlap: Fraction = 0.5
    """A box is right if its intersection over union with a true one is above this."""
    points: Natural = 0
    """Average the precision at this many recalls: 11 for VOC 2007. 0 takes the whole area."""
    least_score: Fraction = 0.005
    """Boxes that score no more are left out."""
    threshold: Fraction = 0.25
    """The score above which boxes count for precision and recall."""
    coco: bool = False
    """Also give COCO's figures, over overlaps from 0.5 to 0.95."""


class Solver(Spec):
    """The update rule and the course of the run."""

    optimizer: Optimizer = "sgd"
    """The update rule. `nag` is Nesterov's momentum."""
    lr: NonNegative = 0.01
    """The learning rate, before the schedule."""
    schedule: Annotated[Schedule, BeforeValidator(partial(choose, SCHEDULES))] = Field(
        default_factory=Constant
    )
    """How the rate changes: a name such as `cosine`, or `{type: step, every: 1000}`."""
    warmup: Span = 0
    """Raise the rate in a straight line to `lr` over this long, before the schedule starts."""
    warmup_power: NonNegative = 1.0
    """Raise the share of the warm-up that has passed to this power."""
    counts_updates: bool = False
    """The schedule's `t` is the number of the update, from 1, whatever the warm-up."""
    epochs: Positive | None = None
    """How many times to pass over the training data."""
    steps: Natural | None = None
    """The step at which training ends, in place of `epochs`."""
    first_step: Natural | None = None
    """The step to start at. By default 0, or the step of a checkpoint given as the weights."""
    accumulate: Count = 1
    """Batches per step; their gradients are averaged."""
    seed: Natural = 0
    """Decides starting values, the order of the data, augmentation and dropout."""

    weight_decay: NonNegative = 0.0
    """Adds this times the weight to its gradient; `adamw` shrinks the weight directly."""
    decay_by_sign: bool = False
    """Use the weight's sign in place of the weight: an L1 penalty."""
    momentum: NonNegative = 0.0
    """For `sgd` and `nag`."""
    rate_in_velocity: bool = False
    """Multiply by the rate before the momentum, not after. It matters once the rate changes."""
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The memory of the gradient's average, for `adam`, `adamw` and `adamax`."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The memory of the gradient's size, for the same three."""
    bias_correction: bool = True
    """Make up for those two averages starting at 0."""
    rho: Fraction = 0.9
    """The memory of the squared gradient, for `rmsprop` and `adadelta`."""
    epsilon: NonNegative = 1e-8
    """Keeps the divisors of the adaptive rules above 0."""
    epsilon_under_root: bool = False
    """Divide by `sqrt(v + epsilon)` instead of `sqrt(v) + epsilon`."""
    correct_epsilon: bool = False
    """The bias correction of `v` enlarges epsilon too."""
    clip_values: tuple[float, float] | None = None
    """Clamp each element of the gradient to this range."""
    clip_norm: NonNegative | None = None
    """Scale all gradients down together where their joint L2 norm exceeds this."""
    shared_gradients: Literal["sum", "mean"] = "sum"
    """How a shared tensor's gradients from its layers are joined."""

    averaging: Averaging | None = None
    """Keep a running average of the weights."""
    precision: Precision = "fp32"
    """Of products and activations in training. Weights, sums, statistics and losses stay fp32.
    `tf32` is fp32 in which a GPU may round the operands of products to 10 bits."""
    loss_scale: Positive | None = None
    """The first factor on the loss in fp16. By default 65,536."""
    on_fault: OnFault = "stop"
    """What a run does about a step that the guard withholds: end, leave the batch out, or go
    back to an earlier state with a lower rate."""
    check: bool = True
    """Probe the net on a few real samples before a run, and when its loss stays at chance."""
    unsupported: Many[str] = ()
    """What the original's training has and netwright's lacks. Training is refused until this is
    emptied."""

    log: Cadence = Field(default_factory=lambda: Cadence(every=50))
    """When the mean loss since the last time is written to `metrics.jsonl`."""
    monitor: Monitoring = Field(default_factory=Monitoring)
    """When to take statistics of the layers, and of which."""
    tensorboard: bool = False
    """Also write the metrics and the monitor's values as TensorBoard events."""
    test: Evaluation = Field(default_factory=Evaluation)
    """When to measure on `data.test`."""
    validation: Evaluation = Field(default_factory=Evaluation)
    """When to measure on `data.val`."""
    map: MeanPrecision = Field(default_factory=MeanPrecision)
    """How a detector is measured."""
    checkpoint: Checkpoints = Field(default_factory=Checkpoints)
    """When to save a checkpoint. The last step, and a signal that ends the run, always save one."""
    keep_best: bool = True
    """Keep the weights with the best accuracy or mAP, or else loss, as `best.safetensors`: by
    the validation where there is one, otherwise by the test."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("has both 'epochs' and 'steps'; keep one")
        if self.clip_values and self.clip_values[0] >= self.clip_values[1]:
            raise ValueError("needs clip_values as [low, high], with low below high")
        return self
