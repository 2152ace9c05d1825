"""Why a step went wrong: the data, the weights, the rate, a formula, precision or a fast path."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from netwright.diagnose.faults.nan_replay import Batches, Break, Replay, breaks_alone
from netwright.diagnose.faults.vitals import BURST, GROWN, STIRRED, Growth, Memory, Vitals
from netwright.diagnose.tensors import has_non_finite, largest
from netwright.engine import flags
from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.engine.gradients import Outcome, compute_gradients, read_out, samples_in
from netwright.findings import NOWHERE, Finding, Location, finding, listing
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers import Layer
from netwright.spec.layers.plugin import Plugin

Cause = Literal["data", "weights", "rate", "formula", "precision", "fast path", "unknown"]
Locate = Callable[[Value, int, int], tuple[Location, str]]
"""Names the record behind a sample, given the input, the step's batch and the place in that."""
Holders = Callable[[Sequence[int]], str]
"""Names the workers that had these samples of the step, as the end of a phrase. Empty for one."""

_HUGE = 1e10
"""No healthy net has such values, and their products leave float32's range."""
_ASTRAY, _OUTLIER, _STEEP = 1e1, 1e3, 1e4


class Verdict(NamedTuple):
    cause: Cause
    finding: Finding


class _Blame(NamedTuple):
    cause: Cause
    evidence: str
    fix: str
    layer: Layer | None = None
    at: Location | None = None


@dataclass(frozen=True)
class Case:
    """A step that was withheld, with the weights and the guard's memory from before it."""

    engine: Engine
    graph: Graph
    batches: Batches
    context: Pass
    rate: float
    vitals: Vitals
    memory: Memory
    locate: Locate
    holders: Holders

    def non_finite(self, outcome: Outcome) -> Verdict:
        try:
            blame = self._spoilt_data() or self._spoilt_weights() or self._replayed(outcome)
        except (MemoryError, torch.OutOfMemoryError):  # a replay keeps every layer's output
            blame = self._unknown(outcome, "there is too little memory to replay the step")
        if outcome.reading and outcome.reading.spoilt and blame.cause != "data":
            seen = f"The step's numbers were not finite{outcome.reading.spoilt} alone"
            blame = blame._replace(evidence=f"{blame.evidence}. {seen}")
        return Verdict(blame.cause, finding("non-finite", **self._details(blame)))

    def exploding(self, loss: float, gradient: float, *, diverged: bool) -> Verdict | None:
        """None for a jump that nothing explains, which is then taken for noise."""
        if loss > self.vitals.ceiling / 2:
            sign = f"the loss is {loss:.4g}, at or near its ceiling of {self.vitals.ceiling:g}"
        elif diverged or abs(loss) > 3 * self.memory.level:
            sign = f"the loss is {loss:.4g}, where it began at {self.memory.first_loss:.4g}"
        else:
            before = self.memory.largest_gradient
            sign = f"the gradient's norm is {gradient:.3g}, and was never above {before:.3g}"
        blame = self._outlier(sign) or self._astray(sign, loss, gradient)
        blame = blame or (self._rate(sign) if diverged else self._steep(sign))
        return blame and Verdict(blame.cause, finding("exploding", **self._details(blame)))

    def in_fp32(self, engine: Engine | None = None) -> tuple[float, float]:
        """The loss and the gradient's norm, without mixed precision."""
        engine, context = engine or self.engine, replace(self.context, statistics={}, mixed=None)
        return read_out(engine, compute_gradients(engine, self.graph, self.batches, context))

    def pins(self) -> list[tuple[str, Finding]]:
        """The layers to keep in fp32, for a step that fails in half alone."""
        mixed, pins = self.context.mixed, []
        while mixed and (found := self._replay(self.engine, replace(self.context, mixed=mixed))):
            # A layer in fp32 still hands its gradient to one in half.
            upstream, _ = self.graph.between(self.batches[0], found.site.operation.outputs)
            candidates = [found.site.node, *reversed(upstream)]
            if (node := next(filter(mixed.allows, candidates), None)) is None:
                break
            mixed = replace(mixed, pinned=mixed.pinned | {node.layer.name})
            pins.append((node.layer.name, self._pinned(node, found)))
        return pins

    def _pinned(self, node: Node, found: Break) -> Finding:
        layer, half = node.layer, self.graph.job.solver.precision
        where = "" if node is found.site.node else f" at layer {found.site.node.layer.name},"
        message = (
            f"at step {self.context.step}{where} {self._sign(found)}. The cause is precision: the "
            f"step fails in {half} and is sound in fp32, so this layer stays in fp32 from now on"
        )
        fix = "give the layer `precision: fp32` to start so"
        if growth := self._growth(BURST):
            fix = (
                f"try a lower solver.lr: the weights of {growth.layer} have grown "
                f"{growth.factor:.3g} times since step {growth.since}"
            )
        return finding(
            "half-overflow", message, layer.at(), layer=layer.name, fix=fix, severity="warning"
        )

    def _details(self, blame: _Blame) -> dict[str, Any]:
        layer = blame.layer
        return {
            "message": f"at step {self.context.step} {blame.evidence}",
            "at": blame.at or (layer.at() if layer else NOWHERE),
            "layer": layer and layer.shown_name,
            "fix": blame.fix,
        }

    def _samples(self) -> Iterator[tuple[Value, int, Tensor]]:
        """Each input of each batch, as a row for each sample."""
        for index, fed in enumerate(self.batches):
            for value, x in fed.items():
                if x.numel():
                    yield value, index, x.reshape(len(x) if x.ndim else 1, -1)

    def _spoilt_data(self) -> _Blame | None:
        spoilt = [
            (value, index, sample, rows[sample])
            for value, index, rows in self._samples()
            for sample in _spoilt_rows(rows)
        ]
        if not spoilt:
            return None
        location, record = self.locate(*spoilt[0][:3])
        value, row = spoilt[0][0], spoilt[0][3]
        others = [self.locate(*each[:3])[1] for each in spoilt[1:4]]
        evidence = f"{record} holds {_kind(row)} in the input '{value.name}'"
        if others:
            more = f" and {len(spoilt) - 4} more" if len(spoilt) > 4 else ""
            evidence += f", as do {', '.join(others)}{more}"
        fix = "repair or remove the record; --on-fault skip leaves such batches out"
        if len(spoilt) >= self._sample_count() > 1:
            fix = "every sample is affected, so look at the data's mean and std first"
        return _Blame("data", f"{evidence}. The cause is the data", fix, at=location)

    def _outlier(self, sign: str) -> _Blame | None:
        for value, index, rows in self._samples():
            sizes = rows.abs().amax(1)
            most, usual = float(sizes.max()), float(sizes.median())
            if most > _HUGE or most > _OUTLIER * max(usual, 1):
                location, record = self.locate(value, index, int(sizes.argmax()))
                evidence = f"{sign}. The cause is the data: {record} reaches {most:.3g} in the "
                evidence += f"input '{value.name}', and the batch's median sample {usual:.3g}"
                return _Blame("data", evidence, "repair, rescale or remove the record", at=location)
        return None

    def _spoilt_weights(self) -> _Blame | None:
        for name, parameter in self.graph.parameters.items():
            if has_non_finite(x := self.engine.tensors[name]):
                sign = f"{name} holds {_kind(x)}"
                if parameter.trainable and self._growth(math.inf):
                    return self._rate(f"{sign}, left by the update before")
                evidence = f"{sign} before the forward pass. The cause is the weights"
                fix = "start from other weights, or from an earlier checkpoint"
                return _Blame("weights", evidence, fix, parameter.layer)
        return None

    def _replayed(self, outcome: Outcome) -> _Blame:
        plain, reference = replace(self.context, mixed=None), self.engine.reference()
        with flags.cudnn(allowed=False):
            if found := self._replay(reference, plain):
                return self._own(found)
            loss, gradient = self.in_fp32(reference)
        found = self._replay(self.engine, plain) or self._replay(self.engine, self.context)
        if not found:
            return self._unknown(outcome, "no layer goes wrong when the step is replayed")
        if self.vitals.read(self.memory, self.context.step, loss, gradient, self.rate)[1]:
            if blame := self._outlier(self._sign(found, named=True)):
                return blame
            if self._growth(GROWN):
                return self._rate(self._sign(found, named=True))
        layer = found.site.node.layer
        if found.site.context.mixed:
            evidence = f"{self._sign(found)}. The cause is precision: the step is sound in fp32"
            return _Blame("precision", evidence, "train with --precision fp32", layer)
        return self._fast_path(self._sign(found), found)

    def _astray(self, sign: str, loss: float, gradient: float) -> _Blame | None:
        """For finite numbers that the reference engine does not come near."""
        if not self.engine.tuned and self.engine.device.type != "cuda":
            return None
        plain, reference = replace(self.context, mixed=None), self.engine.reference()
        usual: dict[object, float] = {}
        with flags.cudnn(allowed=False):
            true_loss, true_gradient = self.in_fp32(reference)
            if not (abs(loss) > _ASTRAY * abs(true_loss) or gradient > _ASTRAY * true_gradient):
                return None
            for key, size, _ in Replay(reference, self.graph, self.batches, plain).sizes():
                # Some weights' gradients are rounding alone, as a bias's before batch norm is.
                usual[key] = max(size, usual.get(key, true_gradient if isinstance(key, str) else 0))
        for key, size, found in Replay(self.engine, self.graph, self.batches, plain).sizes():
            if size > _ASTRAY * usual.get(key, math.inf) > 0:
                which = "backward" if found.is_backward else "forward"
                sign = f"{sign}: {found.what} reaches {size:.3g} in the {which} pass"
                return self._fast_path(sign, found)
        return None

    def _fast_path(self, sign: str, found: Break) -> _Blame:
        on_cuda, operation = self.engine.device.type == "cuda", found.site.operation
        names = ", ".join(node.layer.name for node in operation.nodes)
        kernel = "cuDNN" if on_cuda else operation.kernel
        evidence = (
            f"{sign}. The cause is the fast path: the step is sound on the reference engine, "
            f"and fails in the kernel '{kernel}' ({names})"
        )
        fix = "give the layer `cudnn: false`" if on_cuda else "train with --engine reference"
        return _Blame("fast path", evidence, f"{fix}, and report this fault", found.site.node.layer)

    def _own(self, found: Break) -> _Blame:
        """For a step that fails by the plain formulas too."""
        site, named = found.site, self._sign(found, named=True)
        layer, reach = site.node.layer, largest([*site.inputs, *site.incoming])
        if blame := self._outlier(named):
            return blame
        stored = largest(self.engine.stored(site.node).values())
        was_ailing = self.memory.high_steps or max(reach, stored) > _HUGE
        if self._growth(GROWN) if was_ailing else self._growth(BURST) and layer.kind != Plugin.kind:
            return self._rate(named)

        first = site.inputs[0].detach() if site.inputs else None
        span = "" if first is None else f" ({float(first.min()):.3g} to {float(first.max()):.3g})"
        given = f"its inputs{span}" + (" and the gradient that it gets" * found.is_backward)
        evidence = f"{self._sign(found)}. The cause is the layer's own formula: {given} are finite"
        in_float64 = breaks_alone(self.engine.reference(torch.float64), site)
        if in_float64 is False:
            evidence += ", and it overflows float32, though not float64"
            fix = "keep its inner values small, as by subtracting the maximum before an exponential"
        else:
            evidence += ", and it fails in float64 too" if in_float64 else ""
            fix = (
                "keep it away from points without a derivative, as by an epsilon under a root"
                if found.is_backward
                else "look for a logarithm, root or power of a value below 0, a division by 0, "
                "or an exponential of a large value"
            )
        return _Blame("formula", evidence, fix, layer)

    def _steep(self, sign: str) -> _Blame | None:
        plain = replace(self.context, mixed=None)
        gain, found = Replay(self.engine.reference(), self.graph, self.batches, plain).steepest()
        if found is None or gain < _STEEP:
            return None
        sizes = found.tensor.reshape(len(found.tensor), -1).abs().amax(1)
        samples = (sizes > sizes.max() / 100).nonzero().flatten().tolist()
        among = self._among(found, samples if len(sizes) == found.site.batch else [])
        evidence = (
            f"{sign}. The cause is the layer's own formula: its backward pass enlarges the "
            f"gradient {gain:.3g} times{among}"
        )
        fix = "keep it away from its steep points, as by an epsilon, or set solver.clip_norm"
        return _Blame("formula", evidence, fix, found.site.node.layer)

    def _rate(self, sign: str) -> _Blame:
        solver, growth = self.graph.job.solver, self.memory.grew_first or self._growth(STIRRED)
        fix = f"lower solver.lr from {solver.lr:g}, to {solver.lr / 10:g} at first"
        fix += "" if solver.momentum < 1 else ", and solver.momentum to below 1"
        if growth is None:
            layer = self.graph.producers[list(self.graph.losses)[-1]].layer
            evidence = f"{sign}. It has stayed there, as the scores are far too large"
            fix = f"start from smaller weights, or {fix}"
        else:
            own = [p for p in self.graph.parameters.values() if p.layer.name == growth.layer]
            layer, fastest = own[0].layer, max(own, key=lambda p: p.settings.lr_scale)
            extent = f"{growth.factor:.3g} times" if growth.factor < math.inf else "without bound"
            evidence = (
                f"{sign}. The cause is the learning rate: this layer's weights grew first, "
                f"{extent} from step {growth.since} to step {growth.step}"
            )
            if (scale := fastest.settings.lr_scale) > 2:
                fix = f"lower the lr_scale of {fastest.name} from {scale:g}, or {fix}"
        if pixels := self._pixels():
            evidence += f". The input '{pixels.name}' looks like unscaled pixels"
            fix = f"scale the pixels, as with --set data.std=255, or {fix}"
        return _Blame("rate", evidence, fix, layer, solver.at("lr"))

    def _unknown(self, outcome: Outcome, why: str) -> _Blame:
        tensors = outcome.gradients | outcome.statistics
        spoilt = [name for name, x in tensors.items() if has_non_finite(x)]
        if spoilt and not has_non_finite(outcome.loss):
            what = "gradient" if spoilt[-1] in outcome.gradients else "new value"
            sign = f"the {what} of {spoilt[-1]} holds {_kind(tensors[spoilt[-1]])}"
            layer = self.graph.parameters[spoilt[-1]].layer
        else:
            sign, layer = f"the loss is {float(outcome.loss)}", None
        fix = "run with --monitor 1; suspect a plugin that keeps state, or failing hardware"
        return _Blame("unknown", f"{sign}, and {why}", fix, layer)

    def _replay(self, engine: Engine, context: Pass) -> Break | None:
        return Replay(engine, self.graph, self.batches, context).first_break()

    def _growth(self, least: float) -> Growth | None:
        growth = self.vitals.growth(self.memory, self.context.step)
        return growth if growth and growth.factor >= least else None

    def _pixels(self) -> Value | None:
        """A first input whose values run from 0 to something like 255."""
        value, _, rows = next(self._samples(), (None, 0, None))
        is_raw = rows is not None and rows.shape[1] > 1 and rows.min() >= 0 and rows.max() > 100
        return value if is_raw else None

    def _sign(self, found: Break, *, named: bool = False) -> str:
        site, tensor, samples = found.site, found.tensor, []
        if found.by_sample and tensor.ndim and len(tensor) == site.batch:
            samples = _spoilt_rows(tensor.reshape(site.batch, -1))
        elif site.node.is_score:
            samples = [i for i in range(site.batch) if breaks_alone(self.engine, site, i)]
        which = "backward" if found.is_backward else "forward"
        sign = (
            f"{found.what} holds {_kind(tensor)} in the {which} pass{self._among(found, samples)}"
        )
        return f"layer {site.node.layer.name} fails: {sign}" if named else sign

    def _among(self, found: Break, samples: Sequence[int]) -> str:
        count, first = self._sample_count(), found.site.context.first_sample
        if len(samples) == count > 1:
            return f", for all {count} samples{self.holders(samples)}"
        if not samples:
            return ""
        places = [first + sample for sample in samples]
        listed, holders = listing(map(str, places)), self.holders(places)
        return f", for sample{'s' * (len(samples) > 1)} {listed} of {count}{holders}"

    def _sample_count(self) -> int:
        return sum(map(samples_in, self.batches))


def _spoilt_rows(rows: Tensor) -> list[int]:
    return (~rows.isfinite().all(1)).nonzero().flatten().tolist()


def _kind(x: Tensor) -> str:
    return "NaN" if x.isnan().any() else "infinity"
