"""Local response normalisation across channels."""

from netwright.engine.cpu import budget
from netwright.engine.cpu.steps.base import Shapes, Step
from netwright.engine.cpu.tape import Gradient, Tape
from netwright.kernels import lrn as kernels
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit import target as cpu
from netwright.kernels.jit.ir import ceil_div, round_up
from netwright.kernels.jit.kernel import Fixed
from netwright.kernels.jit.memory import CACHE_LINE
from netwright.spec.graph import Node
from netwright.spec.layers.normalization import Lrn


class ResponseNorm(Step):
    def __init__(self, node: Node) -> None:
        self.nodes = (node,)

    @staticmethod
    def takes(node: Node) -> bool:
        layer = node.layer
        return isinstance(layer, Lrn) and layer.beta == kernels.BETA and not layer.within_channel

    def kernel(self, shapes: Shapes) -> str:
        return "LRN"

    def record(self, tape: Tape) -> None:
        (source,), (value,) = self.nodes[0].inputs, self.nodes[0].outputs
        self._launch(tape, tape.views[source], None, tape.output(value))

        def backward() -> None:
            if tape.has_gradient(value):
                dy, dx = tape.stored_gradient(value), tape.new_map(source)
                self._launch(tape, tape.saved(source), dy, dx)
                tape.add_gradient(source, Gradient([dx]))

        tape.on_backward(backward)

    def _launch(self, tape: Tape, x: FeatureMap, dy: FeatureMap | None, result: FeatureMap) -> None:
        layer = self.nodes[0].layer
        assert isinstance(layer, Lrn)
        pitch = round_up(x.channels, CACHE_LINE) + round_up(layer.size, CACHE_LINE)
        span = budget.items_per_job(x.grid.size, tape.recorder.threads, x.channels, kernels.BLOCK)
        sizes = span, pitch, Fixed(x.channels % cpu.lanes()), Fixed(layer.size)
        options = kernels.Options(*sizes, layer.alpha / layer.size, float(layer.k))
        jobs, scratch = ceil_div(x.grid.size, span), 3 * kernels.BLOCK * pitch
        tape.recorder.launch(kernels.normalise, jobs, scratch)(x, dy, result, options)
