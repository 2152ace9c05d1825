"""Proving an ONNX file, by running it in ONNX Runtime beside the reference engine."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from netwright.engine.ops.detection import decoded
from netwright.export.onnx import Export
from netwright.export.verification import (
    TOLERANCE,
    Values,
    mismatch,
    reference,
    relative_error,
    trial_inputs,
)
from netwright.findings import Location, TrainingFault, finding, note
from netwright.infer.backends.sessions import open_session
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory
from netwright.model.random_inputs import random_inputs
from netwright.spec.graph import Value
from netwright.spec.layers.activation import Sigmoid
from netwright.spec.layers.detection import Detections, Suppression
from netwright.spec.types import Array

_SIGMOID_FLOOR = 0.01
"""Below this, a sigmoid's error is taken as absolute."""


def write_verified(export: Export, path: Path) -> float:
    """Verify an export, write it, and return the largest relative error of an output.

    Raises TrainingFault, and leaves `path` as it was, if the export differs from the net.
    """
    footprint = Footprint(export.subgraph.graph, export.subgraph.nodes)
    require_memory(footprint, samples=1 if export.writer.frees_batch else None)
    error = OnnxVerifier(export, path).largest_error()
    export.write(path)
    return error


class OnnxVerifier:
    """Compares an export with its net. `path` is its destination, which messages name."""

    def __init__(self, export: Export, path: Path) -> None:
        self._export, self._path, self._graph = export, path, export.subgraph.graph
        self._outcome = f"{path} is not written"
        self._original = reference(self._graph, export.arrays)
        self._inputs = self._trial_inputs()
        self._given = {value.name: x.astype(np.float32) for value, x in self._inputs.items()}
        if prelude := export.prelude:
            shape = self._inputs[prelude.value].shape
            raw = np.random.default_rng(0).integers(256, size=shape).astype(np.float32)
            self._given[prelude.value.name] = raw
            ordered = raw[:, ::-1] if prelude.reverses else raw
            self._inputs[prelude.value] = (ordered - prelude.mean) / prelude.std

    def _trial_inputs(self) -> Values:
        """Draw inputs, without their signs if the net is not finite on those, as a log is not."""
        part = self._export.subgraph
        if self._export.writer.frees_batch:
            inputs = trial_inputs(part)
        else:
            inputs = random_inputs(part.graph, part.inputs)
        made = [value for node in part.nodes for value in node.outputs if value in part.asked]
        if all(np.isfinite(x).all() for x in self._original(inputs, made).values()):
            return inputs
        return {value: abs(x) for value, x in inputs.items()}

    def largest_error(self) -> float:
        """Raises TrainingFault with the first layer that differs, if an output does."""
        asked = [value for value in self._export.subgraph.asked if value not in self._inputs]
        got = self._run(self._export.model().SerializeToString(), asked)
        errors = self._errors(got, self._inputs)
        largest = max(errors.values())
        return largest if largest <= TOLERANCE else self._explained(errors)

    def _explained(self, errors: dict[Value, float]) -> float:
        """Hold each layer to the reference on the inputs that ONNX Runtime itself gave it."""
        nodes = self._export.subgraph.nodes
        values = [value for node in nodes for value in node.outputs]
        got = self._run(self._export.writer.model(values, {}).SerializeToString(), values)
        theirs = {value: arrays[0] for value, arrays in got.items()} | self._inputs
        alone: dict[Value, float] = {}
        chosen: set[Value] = set()
        for node in nodes:
            fed = {value: theirs[value] for value in node.inputs}
            alone |= self._errors({value: got[value] for value in node.outputs}, fed)
            if (error := max(alone[value] for value in node.outputs)) > TOLERANCE:
                raise mismatch(node, error, self._outcome)
            if (
                node.layer.jumps
                or isinstance(node.layer, Sigmoid)
                or chosen.intersection(node.inputs)
            ):
                chosen.update(node.outputs)

        overall = self._errors(got, self._inputs) | errors
        drifted = [value for value in values if overall[value] > TOLERANCE]
        if not chosen.issuperset(value for value in errors if errors[value] > TOLERANCE):
            raise mismatch(self._graph.producers[drifted[0]], overall[drifted[0]], self._outcome)
        layer = self._graph.producers[drifted[0]].layer
        if not isinstance(layer, Sigmoid):
            message = (
                "rounding tips its choice among near-equal values, so it is proved on equal inputs"
            )
            note("near-ties", message, layer.at(), layer=layer.name)
        return max(alone[value] if value in chosen else errors[value] for value in errors)

    def _errors(self, got: dict[Value, list[Array]], fed: Values) -> dict[Value, float]:
        producers = {value: self._graph.producers[value] for value in got}
        needed = [
            v
            for value, own in got.items()
            for v in (producers[value].inputs if len(own) > 1 else [value])
        ]
        want, errors = self._original(fed, list(dict.fromkeys(needed))), {}
        for value, own in got.items():
            layer, wanted = producers[value].layer, [want.get(value, np.empty(0))]
            if isinstance(layer, Detections) and len(own) > 1:
                offsets, scores, priors = (want[each] for each in producers[value].inputs)
                boxes = decoded(layer, torch.from_numpy(offsets), torch.from_numpy(priors))
                wanted = [boxes[:, :, 0].numpy(), scores.reshape(len(scores), -1, layer.classes)]
            elif len(own) > 1:
                wanted = np.split(np.hstack([want[x] for x in producers[value].inputs]), [4], 2)
            elif isinstance(layer, Suppression):
                wanted = [wanted[0][:, :, wanted[0][0, 0, :, 1] >= 0]]
            elif isinstance(layer, Sigmoid):  # runtimes approximate it within 1e-7, even near 0
                own, wanted = [own[0] + _SIGMOID_FLOOR], [wanted[0] + _SIGMOID_FLOOR]
            errors[value] = max(map(relative_error, own, wanted))
        return errors

    def _run(self, model: bytes, values: Sequence[Value]) -> dict[Value, list[Array]]:
        writer = self._export.writer
        names = [name for value in values for name in writer.names(value)]
        try:
            arrays = iter(open_session(model).run(names, self._given))
        except Exception as error:  # its exceptions have no base of their own
            message = f"it is not written: ONNX Runtime cannot run it: {error}"
            raise TrainingFault(
                finding("conversion-differs", message, Location(self._path))
            ) from error
        return {value: [next(arrays) for _ in writer.names(value)] for value in values}
