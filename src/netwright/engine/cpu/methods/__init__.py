"""The algorithms of convolution, with their blocking and the choice between them.

The choice comes from a cost model and not from timing, so that every run decides alike.
"""

import functools

from netwright.engine.cpu.methods.base import Filters, Method, Problem
from netwright.engine.cpu.methods.depthwise import Depthwise
from netwright.engine.cpu.methods.direct import Direct
from netwright.engine.cpu.methods.per_group import MIN_CHANNELS, PerGroup
from netwright.engine.cpu.methods.winograd import Winograd

__all__ = ["Depthwise", "Filters", "Method", "Problem", "choose"]


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, threads: int, *, is_frozen: bool = False) -> Method:
    """Return the cheapest method. With `is_frozen`, the weights are packed once for many passes."""
    if Depthwise.fits(problem):
        return Depthwise(problem, threads)
    candidates: list[Method] = [Direct(problem, threads)]
    if problem.groups == 1:
        candidates += (Winograd(problem, threads, side) for side in Winograd.sides(problem))
    elif problem.channels >= MIN_CHANNELS:
        each = choose(problem._replace(groups=1), threads, is_frozen=is_frozen)
        if isinstance(each, Winograd):
            candidates.append(PerGroup(problem, each))
    return min(candidates, key=lambda method: method.cost(is_frozen=is_frozen))
