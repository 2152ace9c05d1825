"""The softmax over the channels at inference, with which a classifier stays in one program."""

from netwright.engine.cpu import budget
from netwright.engine.cpu.steps.base import Shapes, Step
from netwright.engine.cpu.tape import Tape
from netwright.kernels.jit import target as cpu
from netwright.kernels.jit.ir import ceil_div
from netwright.kernels.jit.kernel import Fixed
from netwright.kernels.softmax import softmax
from netwright.spec.graph import Node
from netwright.spec.layers.activation import Softmax


class ChannelSoftmax(Step):
    def __init__(self, node: Node) -> None:
        self.nodes = (node,)

    def kernel(self, shapes: Shapes) -> str:
        return "softmax"

    def fits(self, shapes: Shapes) -> bool:
        layer, shape = self.nodes[0].layer, shapes[self.nodes[0].inputs[0]]
        assert isinstance(layer, Softmax)
        is_one_pixel = set(shape[2:]) <= {1}
        if layer.groups > 1 or not super().fits(shapes) or (layer.flatten and not is_one_pixel):
            return False
        return is_one_pixel if layer.axis is None else layer.axis_of(shape, layer.axis) == 1

    def record(self, tape: Tape) -> None:
        x, y = tape.views[self.nodes[0].inputs[0]], tape.output(self.nodes[0].outputs[0])
        span = budget.items_per_job(x.grid.size, tape.recorder.threads, x.channels)
        launch = tape.recorder.launch(softmax, ceil_div(x.grid.size, span))
        launch(x, y, span, Fixed(x.channels % cpu.lanes()))
