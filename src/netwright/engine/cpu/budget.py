"""The sizes that work is cut to. They never depend on a timing, so that every run decides alike."""

from netwright.kernels.jit.ir import ceil_div, round_up

CACHE = 100_000
"""The number of floats that a job should work on, to stay in a core's private cache."""
JOBS_PER_THREAD = 8
SMALLEST_JOB = 4096
"""The number of floats below which it is not worth waking another thread."""
FAR = 500_000
"""The number of floats from which a feature map is not expected in a core's private cache."""
_PREFETCH_DISTANCE = 512
"""In floats, but at least `_PREFETCH_PIXELS` pixels."""
_PREFETCH_PIXELS = 8


def jobs(count: int, threads: int, floats_each: int) -> int:
    """Return how many jobs to make of `count` items, if each is a pass over some floats."""
    wanted = min(threads * JOBS_PER_THREAD, count * floats_each // SMALLEST_JOB, count)
    return wanted // threads * threads or max(wanted, 1)


def items_per_job(count: int, threads: int, floats_each: int, multiple: int = 1) -> int:
    """Return how many items are in each of those jobs."""
    return round_up(ceil_div(count, jobs(count, threads, floats_each)), multiple)


def evenly(count: int, most: int, multiple: int = 1) -> int:
    """Return the size of the fewest equal pieces of `count` that are about `most` or less."""
    return round_up(ceil_div(count, ceil_div(count, max(most, 1))), multiple)


def lookahead(pixels: int, channels: int) -> int | None:
    """Return how many pixels ahead to prefetch a feature map, or None if it is likely cached."""
    return (
        max(_PREFETCH_DISTANCE // channels, _PREFETCH_PIXELS) if pixels * channels >= FAR else None
    )
