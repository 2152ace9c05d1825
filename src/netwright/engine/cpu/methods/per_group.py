"""A grouped convolution as one convolution for each group, which lets wide groups use Winograd."""

from collections.abc import Hashable

from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.engine.cpu.methods.base import Filters, Method, Problem
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer

MIN_CHANNELS = 48
"""With narrower groups, the many small launches cost more than Winograd saves."""


class PerGroup(Method):
    def __init__(self, problem: Problem, each: Method) -> None:
        super().__init__(problem, each.threads)
        self._each = each
        self.name = each.name

    @property
    def layout(self) -> Hashable:
        return self._each.layout

    @property
    def packed_size(self) -> int:
        return self.problem.groups * self._each.packed_size

    def cost(self, *, is_frozen: bool) -> float:
        return self.problem.groups * self._each.cost(is_frozen=is_frozen)

    def pack(self, recorder: Recorder, filters: Filters, packed: Pointer) -> None:
        for group in range(self.problem.groups):
            own = filters._replace(data=filters.data + group * filters.group)
            self._each.pack(recorder, own, packed + group * self._each.packed_size)

    def convolve(
        self, recorder: Recorder, x: FeatureMap, packed: Pointer, plan: EpiloguePlan
    ) -> None:
        _, groups, channels, filters, _ = self.problem
        for group in range(groups):
            source = x.channel_slice(group * channels, channels)
            part = plan.channel_slice(group * filters, filters)
            self._each.convolve(recorder, source, packed + group * self._each.packed_size, part)

    def weight_gradient(
        self, recorder: Recorder, x: FeatureMap, dy: FeatureMap, gradient: Filters
    ) -> None:
        _, groups, channels, filters, _ = self.problem
        for group in range(groups):
            own = gradient._replace(data=gradient.data + group * gradient.group)
            source = x.channel_slice(group * channels, channels)
            self._each.weight_gradient(
                recorder, source, dy.channel_slice(group * filters, filters), own
            )
