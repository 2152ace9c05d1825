"""Layers that only move values. Where they can, they are views, or are written into place."""

from collections.abc import Iterator
from itertools import accumulate

from netwright.engine.cpu.copies import copy, copy_map, flatten, unflatten
from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.engine.cpu.steps.base import Shapes, Step
from netwright.engine.cpu.steps.pooling import pool
from netwright.engine.cpu.tape import Gradient, Tape, grid_of
from netwright.kernels.feature_maps import FeatureMap, Window
from netwright.kernels.jit.program import Recorder
from netwright.spec.graph import Node, Value
from netwright.spec.layers.reshaping import Narrow, Shuffle
from netwright.spec.layers.routing import Concat, Slice


class _Move(Step):
    def __init__(self, node: Node) -> None:
        self.nodes = (node,)
        self._node = node
        self._input, self._output = node.inputs[0], node.outputs[0]

    def kernel(self, shapes: Shapes) -> str:
        return "copy"


class Alias(_Move):
    """A layer whose outputs are its input."""

    def kernel(self, shapes: Shapes) -> str:
        return "view"

    def place_inputs(self, tape: Tape) -> None:
        if self._output in tape.places:
            tape.places.setdefault(self._input, tape.places[self._output])

    def record(self, tape: Tape) -> None:
        tape.views |= dict.fromkeys(self._node.outputs, tape.views[self._input])

        def backward() -> None:
            for value in self._node.outputs:
                tape.add_gradient(self._input, tape.take_gradient(value))

        tape.on_backward(backward)


class Flattening(_Move):
    """A reshaping of each image into one row."""

    def fits(self, shapes: Shapes) -> bool:
        return super().fits(shapes) and grid_of(shapes[self._output]) == (
            shapes[self._input][0],
            1,
            1,
        )

    def record(self, tape: Tape) -> None:
        tape.views[self._output] = flatten(tape.recorder, tape.views[self._input])

        def backward() -> None:
            if tape.has_gradient(self._output):
                dy, dx = tape.stored_gradient(self._output), tape.new_map(self._input)
                unflatten(tape.recorder, dy, dx)
                tape.add_gradient(self._input, Gradient([dx]))

        tape.on_backward(backward)


class Concatenation(_Move):
    """A concatenation along the channels, whose parts are written straight into it."""

    def kernel(self, shapes: Shapes) -> str:
        return "in place"

    def fits(self, shapes: Shapes) -> bool:
        layer = self._node.layer
        assert isinstance(layer, Concat)
        return super().fits(shapes) and layer.axis_of(shapes[self._output], layer.axis) == 1

    def place_inputs(self, tape: Tape) -> None:
        whole = tape.places.setdefault(self._output, tape.new_map(self._output))
        for value, part in _parts(tape, self._node.inputs, whole):
            tape.places.setdefault(value, part)

    def record(self, tape: Tape) -> None:
        for value, part in _parts(tape, self._node.inputs, tape.output(self._output)):
            copy_map(tape.recorder, tape.views[value], part)

        def backward() -> None:
            if tape.has_gradient(self._output):
                whole = tape.stored_gradient(self._output)
                for value, part in _parts(tape, self._node.inputs, whole):
                    tape.add_gradient(value, Gradient([part]))

        tape.on_backward(backward)


def _parts(
    tape: Tape, values: tuple[Value, ...], whole: FeatureMap
) -> Iterator[tuple[Value, FeatureMap]]:
    sizes = [tape.shapes[value][1] for value in values]
    for value, start, size in zip(values, accumulate(sizes, initial=0), sizes, strict=False):
        yield value, whole.channel_slice(start, size)


class ChannelSlices(_Move):
    """A `slice` or a `narrow` along the channels, whose outputs are views."""

    def kernel(self, shapes: Shapes) -> str:
        return "view"

    def fits(self, shapes: Shapes) -> bool:
        layer, shape = self._node.layer, shapes[self._input]
        assert isinstance(layer, Slice | Narrow)
        axes = [layer.axis] if isinstance(layer, Slice) else layer.axes
        return super().fits(shapes) and {layer.axis_of(shape, axis) for axis in axes} == {1}

    def record(self, tape: Tape) -> None:
        layer, shape = self._node.layer, tape.shapes[self._input]
        start = layer.slices(shape)[1].indices(shape[1])[0] if isinstance(layer, Narrow) else 0
        stop = start + sum(tape.shapes[value][1] for value in self._node.outputs)

        def parts(whole: FeatureMap) -> Iterator[tuple[Value, FeatureMap]]:
            return _parts(tape, self._node.outputs, whole.channel_slice(start, stop - start))

        tape.views.update(parts(tape.views[self._input]))

        def backward() -> None:
            if any(map(tape.has_gradient, self._node.outputs)):
                whole = tape.new_map(self._input)
                copy_map(tape.recorder, None, whole.channel_slice(0, start))
                copy_map(tape.recorder, None, whole.channel_slice(stop, shape[1] - stop))
                for value, part in parts(whole):
                    tape.stored_gradient(value, part)
                tape.add_gradient(self._input, Gradient([whole]))

        tape.on_backward(backward)


class ChannelShuffle(_Move):
    """A channel shuffle, which transposes the groups x channels of each pixel."""

    def record(self, tape: Tape) -> None:
        layer = self._node.layer
        assert isinstance(layer, Shuffle)
        x = tape.views[self._input]
        _shuffle(tape.recorder, x, tape.output(self._output), layer.groups)

        def backward() -> None:
            if tape.has_gradient(self._output):
                dy, dx = tape.stored_gradient(self._output), tape.new_map(self._input)
                _shuffle(tape.recorder, dy, dx, x.channels // layer.groups)
                tape.add_gradient(self._input, Gradient([dx]))

        tape.on_backward(backward)


def _shuffle(recorder: Recorder, x: FeatureMap, y: FeatureMap, groups: int) -> None:
    size = x.channels // groups
    pixels = zip(x.grid, x.strides, y.strides, strict=True)
    copy(recorder, x.data, y.data, [*pixels, (size, 1, groups), (groups, size, 1)])


class Upsampling(_Move):
    """Nearest-neighbour upsampling. A second input gives only the size."""

    def record(self, tape: Tape) -> None:
        x, y = tape.views[self._input], tape.output(self._output)
        down, across = y.height // x.height, y.width // x.width
        axes = [
            (x.images, x.image_stride, y.image_stride),
            (x.height, x.row_stride, down * y.row_stride),
            (down, 0, y.row_stride),
            (x.width, x.pixel_stride, across * y.pixel_stride),
            (across, 0, y.pixel_stride),
            (x.channels, 1, 1),
        ]
        copy(tape.recorder, x.data, y.data, axes)

        def backward() -> None:
            if tape.has_gradient(self._output):
                dy = tape.stored_gradient(self._output)

                def produce(plan: EpiloguePlan) -> None:
                    pool(tape.recorder, dy, Window(down, across, down, across), "sum", plan)

                tape.add_gradient(self._input, Gradient(producer=produce))

        tape.on_backward(backward)
