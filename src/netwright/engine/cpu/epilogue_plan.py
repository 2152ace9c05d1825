"""Expressions over a feature map, to be run as a kernel's epilogue or as a pass of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from netwright.engine.cpu import budget
from netwright.engine.cpu.copies import fill_zeros
from netwright.kernels import elementwise
from netwright.kernels.epilogue import Code, Epilogue, Instruction
from netwright.kernels.expressions import RESULT, Expr, nodes_of
from netwright.kernels.feature_maps import FeatureMap, Grid
from netwright.kernels.jit import target as cpu
from netwright.kernels.jit.ir import ceil_div, round_up
from netwright.kernels.jit.kernel import Fixed
from netwright.kernels.jit.memory import CACHE_LINE, Address, Buffer, allocate
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer

_LONGEST_SUM = 2048
"""The most pixels that one part of a pass sums in float32."""


class PartialSums:
    """The sums that launches leave for each channel, as parts x sums x `pitch`."""

    def __init__(self, count: int, channels: int) -> None:
        self.pitch = round_up(channels, CACHE_LINE)
        self._stride = count * self.pitch
        self._buffer = Buffer(0)

    def reserve(self, recorder: Recorder, parts: int) -> Pointer:
        """Return the address of some further parts, which are set to 0."""
        start = Address(self._buffer, self._buffer.size)
        self._buffer.size += parts * self._stride
        fill_zeros(recorder, start, parts * self._stride)
        return start

    def total(self, recorder: Recorder, index: int, plan: "EpiloguePlan") -> None:
        """Give one sum's totals to an epilogue. Its images share the parts equally."""
        count = self._buffer.size // self._stride // plan.grid.images
        add_rows(recorder, Address(self._buffer, index * self.pitch), count, self._stride, plan)

    def exact_totals(self, recorder: Recorder, sums: int) -> Pointer:
        """Return the totals of the first sums, as rows of `pitch` float64."""
        totals = allocate(2 * sums * self.pitch)
        launch = recorder.launch(elementwise.add_rows_exactly, sums * self.pitch // cpu.lanes())
        launch(Address(self._buffer), self._buffer.size // self._stride, self._stride, totals)
        return totals


@dataclass(frozen=True)
class EpiloguePlan:
    """Expressions of `RESULT` and of feature maps, each to be stored or summed over the pixels.

    A launch gets it as a `kernels.epilogue.Epilogue`.
    """

    grid: Grid
    channels: int
    code: Code
    inputs: tuple[FeatureMap, ...]
    outputs: tuple[FeatureMap, ...]
    sums: PartialSums
    first_channel: int = 0
    """Where its channels start in the sums."""

    @classmethod
    def of(
        cls,
        grid: Grid,
        channels: int,
        stores: Sequence[tuple[Expr, FeatureMap]],
        sums: Sequence[Expr] = (),
    ) -> "EpiloguePlan":
        """Number the expressions' nodes. Those that compute the same thing become one."""
        inputs: dict[FeatureMap, int] = {}
        instructions: dict[Instruction, int] = {}
        positions: dict[Expr, int] = {}
        stored = [expr for expr, _ in stores]
        for node in nodes_of([*stored, *sums]):
            detail = node.detail
            if node.op == "load":
                detail = inputs.setdefault(detail.broadcast(grid), len(inputs))
            instruction = Instruction(node.op, tuple(positions[x] for x in node.operands), detail)
            positions[node] = instructions.setdefault(instruction, len(instructions))
        roots = (tuple(positions[expr] for expr in exprs) for exprs in (stored, sums))
        outputs = tuple(output for _, output in stores)
        code = Code(tuple(instructions), *roots)
        return cls(grid, channels, code, tuple(inputs), outputs, PartialSums(len(sums), channels))

    @classmethod
    def storing(cls, output: FeatureMap, expr: Expr = RESULT) -> "EpiloguePlan":
        return cls.of(output.grid, output.channels, [(expr, output)])

    def sliced(self, rows: range, columns: range) -> "EpiloguePlan":
        """Return the same expressions on some of the rows and columns."""
        inputs = tuple(x.sliced(rows, columns) for x in self.inputs)
        outputs = tuple(x.sliced(rows, columns) for x in self.outputs)
        grid = Grid(self.grid.images, len(rows), len(columns))
        return replace(self, grid=grid, inputs=inputs, outputs=outputs)

    def channel_slice(self, first: int, count: int) -> "EpiloguePlan":
        """Return the same expressions on some of the channels."""
        inputs, outputs = (
            tuple(x.channel_slice(first, count) if x.channels == self.channels else x for x in xs)
            for xs in (self.inputs, self.outputs)
        )
        start = self.first_channel + first
        return replace(self, channels=count, inputs=inputs, outputs=outputs, first_channel=start)

    def image(self, index: int) -> "EpiloguePlan":
        """Return the same expressions on one image."""
        inputs, outputs = (tuple(x.image(index) for x in xs) for xs in (self.inputs, self.outputs))
        return replace(self, grid=self.grid._replace(images=1), inputs=inputs, outputs=outputs)

    def merged(self, axes: int) -> "EpiloguePlan | None":
        """Return the same with the last two or three axes as one row, if all strides allow it."""
        maps = [x.merged(axes) for x in (*self.inputs, *self.outputs)]
        if not all(maps):
            return None
        views = tuple(filter(None, maps))
        count = len(self.inputs)
        images = self.grid.images if axes == 2 else 1
        grid = Grid(images, 1, self.grid.size // images)
        return replace(self, grid=grid, inputs=views[:count], outputs=views[count:])

    def epilogue(self, recorder: Recorder, parts: int) -> Epilogue:
        """Return the argument of a launch whose sums have this many parts."""
        sums = self.sums.reserve(recorder, parts) + self.first_channel if self.code.sums else None
        ahead = budget.lookahead(self.grid.size, self.channels)
        inputs = tuple(map(self._specialised, self.inputs))
        return Epilogue(self.code, inputs, self.outputs, sums, self.sums.pitch, ahead)

    def run(self, recorder: Recorder, *, per_image: bool = False) -> None:
        """Run as a pass of its own. With `per_image`, each image has its own parts of the sums."""
        plan = (None if per_image else self.merged(3)) or self.merged(2) or self
        grid = plan.grid
        span = min(
            budget.items_per_job(grid.size, recorder.threads, self.channels, 8), _LONGEST_SUM
        )
        jobs = grid.images * grid.height * ceil_div(grid.width, span)
        epilogue = plan.epilogue(recorder, jobs)
        tail = Fixed(self.channels % cpu.lanes())
        recorder.launch(elementwise.apply, jobs)(grid, span, self.channels, tail, epilogue)

    def _specialised(self, x: FeatureMap) -> FeatureMap:
        """Tell the kernel's code of an input that is the same for all channels, or all pixels."""
        if x.channels < self.channels:
            x = x._replace(channels=Fixed(1))
        if not any(x.strides):
            x = x._replace(image_stride=Fixed(0), row_stride=Fixed(0), pixel_stride=Fixed(0))
        return x


Producer = Callable[[EpiloguePlan], None]
"""Records the launches that compute a feature map, and hand it to an epilogue as `RESULT`."""


def add_rows(
    recorder: Recorder, rows: Pointer, count: int, stride: int, plan: EpiloguePlan
) -> None:
    """Give an epilogue with one pixel per image the sum of each image's `count` rows."""
    images, channels = plan.grid.images, plan.channels
    span = budget.items_per_job(channels, ceil_div(recorder.threads, images), count, CACHE_LINE)
    epilogue = plan.epilogue(recorder, images)
    launch = recorder.launch(elementwise.add_rows, images * ceil_div(channels, span))
    launch(rows, count, stride, span, channels, Fixed(channels % cpu.lanes()), epilogue)
