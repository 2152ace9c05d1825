"""The algorithms of convolution, with their blocking and the choice between them.

The choice comes from a cost model and not from timing, so that every run decides alike.
"""

import functools

from netwright.engine.cpu.methods.base import Filters, Method, Problem
from netwright.engine.cpu.methods.depthwise import Depthwise
from netwright.engine.cpu.methods.direct import Direct
from netwright.engine.cpu.methods.winograd import Winograd

__all__ = ["Depthwise", "Filters", "Method", "Problem", "choose"]


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, threads: int, *, packed: bool = False) -> Method:
    """Return the cheapest method. With `packed`, the weights are packed once for many passes."""
    if Depthwise.fits(problem):
        return Depthwise(problem, threads)
    tiled = (Winograd(problem, threads, side) for side in Winograd.sides(problem))
    return min([Direct(problem, threads), *tiled], key=lambda method: method.cost(packed=packed))
