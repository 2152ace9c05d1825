"""Consecutive convolutions at inference, run band by band so that what lies between stays cached.

That pays in a block which expands its channels, convolves them depthwise and projects them again,
since its inner feature maps are far larger than its input and its output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.cpu import budget
from netwright.engine.cpu.copies import copy_map
from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.engine.cpu.methods import Depthwise, Problem
from netwright.engine.cpu.steps.base import EngineView, Shapes, Step
from netwright.engine.cpu.steps.chain import Chain
from netwright.engine.cpu.steps.convolution import Convolution
from netwright.engine.cpu.tape import Key, Tape
from netwright.kernels.feature_maps import FeatureMap, Grid, Window
from netwright.kernels.jit.ir import ceil_div, share_bounds
from netwright.kernels.jit.program import Recorder
from netwright.spec.layers.linear import Conv


@dataclass
class _Link:
    """One convolution of a pipeline, with its epilogue, as if it ran on whole feature maps."""

    head: Convolution
    problem: Problem
    x: FeatureMap
    plan: EpiloguePlan

    def rows_read(self, rows: range) -> range:
        """Return the rows of the input that some rows of the output need."""
        window = self.problem.window
        top = rows.start * window.stride_y - window.pad_top
        reach, _ = window.reach(Grid(1, len(rows), 1))
        return range(min(max(top, 0), self.x.height), max(min(top + reach, self.x.height), 0))


class _Band:
    """Some consecutive rows of one image of a feature map, at the top of a buffer."""

    def __init__(self, buffer: FeatureMap, rows: range = range(0)) -> None:
        self._buffer = buffer
        self.rows = rows

    def view(self, rows: range) -> FeatureMap:
        start = rows.start - self.rows.start
        return self._buffer.sliced(range(start, start + len(rows)), range(self._buffer.width))

    def move_to(self, recorder: Recorder, rows: range) -> range:
        """Keep those of its rows that are still needed, and return the ones that it lacks.

        They may overlap their new place, which is safe since one thread copies them in order.
        """
        kept = range(rows.start, max(self.rows.stop, rows.start))
        old = self.view(kept)
        self.rows = rows
        copy_map(recorder, old, self.view(kept))
        return range(kept.stop, rows.stop)


class Pipeline(Step):
    """Chains of which each reads only the one before, apart from its element-wise operands."""

    def __init__(self, chains: Sequence[Chain]) -> None:
        self.nodes = tuple(node for chain in chains for node in chain.nodes)
        self._chains = chains

    @staticmethod
    def takes(step: Step | None, shapes: Shapes) -> bool:
        """Return whether a step is a convolution that can run on a band without padding it."""
        head = step.head if isinstance(step, Chain) else None
        if not (isinstance(head, Convolution) and isinstance(head.nodes[0].layer, Conv)):
            return False
        problem = head.problem(shapes)
        return problem.window == Window(1, 1) or Depthwise.fits(problem)

    @staticmethod
    def pays_after(step: Step, shapes: Shapes) -> bool:
        """Return whether one image of a step's output is too large for the private caches."""
        return math.prod(shapes[step.nodes[-1].outputs[0]][1:]) >= 4 * budget.CACHE

    def kernel(self, shapes: Shapes) -> str:
        return " + ".join(chain.kernel(shapes) for chain in self._chains)

    def fits(self, shapes: Shapes) -> bool:
        return all(chain.fits(shapes) for chain in self._chains)

    def tensors(self, engine: EngineView, context: PassContext) -> dict[Key, Tensor]:
        return {k: x for chain in self._chains for k, x in chain.tensors(engine, context).items()}

    def record(self, tape: Tape) -> None:
        """Give each thread its own rows of an image, which it works down with its own buffers."""
        links = []
        for chain in self._chains:
            assert isinstance(chain.head, Convolution)
            x = tape.views[chain.nodes[0].inputs[0]]
            links.append(
                _Link(chain.head, chain.head.problem(tape.shapes), x, chain.epilogue(tape))
            )
        images, height, _ = links[-1].plan.grid
        inner = sum(math.prod(link.x.shape[1:]) for link in links[1:])
        pieces = min(ceil_div(tape.recorder.threads, images), height)
        tasks = []
        for image in range(images):
            for piece in range(pieces):
                rows = range(*share_bounds(piece, pieces, height))
                band = budget.evenly(len(rows), budget.CACHE // 2 * height // inner)
                bands = [rows[first : first + band] for first in range(0, len(rows), band)]
                tasks.append(_task(tape, links, image, bands))
        tape.recorder.launch_tasks(tasks)


def _task(tape: Tape, links: Sequence[_Link], image: int, bands: Sequence[range]) -> Recorder:
    """Record the launches that compute these bands of one image of the last link's output."""
    needs = [list(bands)]
    for link in reversed(links[1:]):
        needs.insert(0, list(map(link.rows_read, needs[0])))
    buffers = [
        _Band(FeatureMap.new(Grid(1, max(map(len, rows)), link.x.width), link.x.channels))
        for link, rows in zip(links[1:], needs, strict=False)
    ]
    sources = [_Band(links[0].x.image(image), range(links[0].x.height)), *buffers]
    recorder = Recorder(threads=1)
    for turn in zip(*needs, strict=True):
        for link, source, target, rows in zip(links, sources, [*buffers, None], turn, strict=True):
            if new := target.move_to(recorder, rows) if target else rows:
                part = link.plan.sliced(new, range(link.plan.grid.width)).image(image)
                part = replace(part, outputs=(target.view(new),)) if target else part
                window = link.problem.window
                pad = window.pad_top + source.rows.start - new.start * window.stride_y
                problem = link.problem._replace(
                    outputs=part.grid, window=window._replace(pad_top=pad)
                )
                link.head.convolve(tape, recorder, problem, source.view(source.rows), part)
    return recorder
