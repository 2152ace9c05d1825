"""The rows of the benchmark's table, and how they follow from timings."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from harness import OURS, Timings


class Target(NamedTuple):
    """The ratio that a row must reach, and the one that it aims for."""

    must: float
    aim: float | None = None


class Row(NamedTuple):
    """One comparison of netwright with a baseline."""

    label: str
    baseline: str
    ratio: float
    """A speed-up is the baseline's figure over ours. It is NaN if a side has failed."""
    theirs: float | None = None
    ours: float | None = None
    unit: str = "ms"
    target: Target | None = None
    is_cost: bool = False
    """Whether the ratio is our figure over the baseline's instead, so that lower is better."""
    notes: Sequence[str] = ()

    def reaches(self, ratio: float) -> bool:
        """Return whether this row's ratio is at least as good as that one."""
        return self.ratio <= ratio if self.is_cost else self.ratio >= ratio


def figure(value: float | None, unit: str) -> str:
    """Format a measurement with about three significant digits."""
    if value is None:
        return ""
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def speedup(
    label: str, timings: Timings, rivals: Iterable[str], target: Target | None = None
) -> Row:
    """Compare netwright with the fastest of these rivals. The others are listed in the notes."""
    rivals = list(rivals)
    failed = [name for name in (OURS, *rivals) if name in timings.failures]
    failures = [f"{name} FAILED ({timings.failures[name]})" for name in failed]
    timed = [name for name in rivals if name not in failed]
    if OURS in failed or not timed:
        return Row(label, ", ".join(rivals), math.nan, target=target, notes=failures)
    best, *others = sorted(timed, key=lambda name: timings.ratio(name, OURS))
    notes = [f"{name} {figure(timings.median(name), 'ms')}" for name in others] + failures
    times = timings.median(best), timings.median(OURS)
    return Row(label, best, timings.ratio(best, OURS), *times, target=target, notes=notes)


def geometric_mean(label: str, baseline: str, rows: Sequence[Row], target: Target | None) -> Row:
    """Return the geometric mean of these rows' ratios, which is NaN if one of them is."""
    ratio = math.exp(statistics.fmean(math.log(row.ratio) for row in rows))
    return Row(f"{label}, geometric mean", baseline, ratio, target=target)
