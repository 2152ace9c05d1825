"""Depthwise convolution, in which each channel has one filter of its own."""

from collections.abc import Hashable

from netwright.engine.cpu import windows
from netwright.engine.cpu.copies import fill_zeros
from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.engine.cpu.methods.base import Filters, Method, Panels, Problem, add_copies
from netwright.kernels import depthwise
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit import target as cpu
from netwright.kernels.jit.ir import round_up
from netwright.kernels.jit.memory import allocate
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer
from netwright.kernels.sliding import Walk

_STRIP = 7
_MAX_WIDTH = 64
"""The taps of a window's row are unrolled."""


class Depthwise(Method):
    name = "depthwise"

    @staticmethod
    def fits(problem: Problem) -> bool:
        is_narrow = problem.window.width <= _MAX_WIDTH
        return problem.channels == problem.filters == 1 < problem.groups and is_narrow

    @property
    def layout(self) -> Hashable:
        return self.name

    @property
    def packed_size(self) -> int:
        return round_up(self.problem.groups, cpu.lanes()) * self.problem.window.taps

    def pack(self, recorder: Recorder, filters: Filters, packed: Pointer) -> None:
        filters = filters._replace(filter=filters.group)
        self._panels.pack(recorder, self._as_one_group, filters, packed, self.packed_size)

    def convolve(
        self, recorder: Recorder, x: FeatureMap, packed: Pointer, plan: EpiloguePlan
    ) -> None:
        walk, bands, jobs = self._walk(x, sums=bool(plan.code.sums))
        epilogue = plan.epilogue(recorder, bands)
        recorder.launch(depthwise.convolve, jobs)(x, packed, walk, epilogue)

    def weight_gradient(
        self, recorder: Recorder, x: FeatureMap, dy: FeatureMap, gradient: Filters
    ) -> None:
        walk, bands, jobs = self._walk(x, sums=True)
        sums = allocate(bands * self.packed_size)
        fill_zeros(recorder, sums, bands * self.packed_size)
        recorder.launch(depthwise.weight_gradient, jobs)(x, dy, sums, walk)
        add_copies(recorder, sums, bands, self.packed_size, sums)
        gradient = gradient._replace(filter=gradient.group)
        self._panels.unpack(recorder, self._as_one_group, sums, gradient)

    def _walk(self, x: FeatureMap, *, sums: bool) -> tuple[Walk, int, int]:
        outputs, *_, window = self.problem
        return windows.plan_walk(x, window, outputs, self.threads, _STRIP, sums=sums)

    @property
    def _as_one_group(self) -> Problem:
        """The convolution whose packed weights look the same, with one vector as a panel."""
        return self.problem._replace(groups=1, filters=self.problem.groups)

    @property
    def _panels(self) -> Panels:
        return Panels(cpu.lanes(), 0, self.problem.window.taps * cpu.lanes(), cpu.lanes())
