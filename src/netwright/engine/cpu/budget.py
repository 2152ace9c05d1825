"""The sizes that work is cut to. They never depend on a timing, so that every run decides alike."""

from netwright.kernels.jit.ir import ceil_div, round_up

CACHE = 100_000
"""The number of floats that a job should work on, to stay in a core's private cache."""
JOBS_PER_THREAD = 8
SMALLEST_JOB = 4096
"""The number of floats below which it is not worth waking another thread."""


def share(count: int, threads: int, floats_each: int, multiple: int = 1) -> int:
    """Return how many of `count` items make a job, if each is a pass over some floats."""
    jobs = max(min(threads * JOBS_PER_THREAD, count * floats_each // SMALLEST_JOB), 1)
    return round_up(ceil_div(count, jobs), multiple)


def evenly(count: int, most: int, multiple: int = 1) -> int:
    """Return the size of the fewest equal pieces of `count` that are about `most` or less."""
    return round_up(ceil_div(count, ceil_div(count, max(most, 1))), multiple)
