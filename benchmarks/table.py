"""Format the benchmark's rows as a Markdown table, with or without their targets."""

import math
from collections.abc import Sequence

from rows import Row, figure

_MEASURED = {"measurement": -40, "baseline": -24, "its figure": 10, "netwright": 10, "ratio": 16}
_JUDGED = {"must": 7, "aim": 7, "verdict": -7}
"""Each column's heading and width. A negative width aligns it to the left."""


def _columns(*, targets: bool) -> dict[str, int]:
    return _MEASURED | (_JUDGED if targets else {}) | {"notes": -5}


def _line(cells: Sequence[str], *, targets: bool) -> str:
    widths = _columns(targets=targets).values()
    padded = (
        cell.replace("|", "/").ljust(-width).rjust(width)
        for cell, width in zip(cells, widths, strict=True)
    )
    return f"| {' | '.join(padded)} |"


def header(*, targets: bool) -> str:
    """Return the table's first two lines."""
    columns = _columns(targets=targets)
    rules = ["-" * -width if width < 0 else "-" * (width - 1) + ":" for width in columns.values()]
    return f"{_line(list(columns), targets=targets)}\n{_line(rules, targets=targets)}"


def _ratio(row: Row) -> str:
    if math.isnan(row.ratio):
        return "failed"
    return f"{row.ratio:.3f}x as much" if row.is_cost else f"{row.ratio:.2f}x as fast"


def _judgement(row: Row) -> list[str]:
    if row.target is None:
        return ["", "", ""]
    must, aim = row.target
    sign = "<=" if row.is_cost else ">="
    verdict = "aim met" if aim and row.reaches(aim) else "met"
    return [
        f"{sign} {must:.2f}",
        f"{sign} {aim:.2f}" if aim else "",
        verdict if row.reaches(must) else "MISSED",
    ]


def line(row: Row, *, targets: bool) -> str:
    """Return one row of the table."""
    cells = [row.label, row.baseline, figure(row.theirs, row.unit), figure(row.ours, row.unit)]
    judgement = _judgement(row) if targets else []
    return _line([*cells, _ratio(row), *judgement, "; ".join(row.notes)], targets=targets)


def published(rows: Sequence[Row]) -> str:
    """Return the whole table for the docs, which leave the targets out."""
    return "\n".join([header(targets=False), *(line(row, targets=False) for row in rows)]) + "\n"
